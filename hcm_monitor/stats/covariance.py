"""The drift tracker's Gaussian process: its kernel, its patterns over the sites, and each lot's neighbours.

The covariance of two wafers' errors is a sum of terms. Each is a kernel on where the wafers are on the line,
times a mix of Matérn kernels in time. Wafers come as (groups, wafers), and pairs are within a group.
A lot is conditioned on a few measured wafers only, which keeps the cost linear in the number of lots.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Self

import numpy as np

from hcm_monitor.stats import Bools, Floats, Ints

# The kernel terms. From CONTEXTS on, each context column has one, and then each batch column.
LINE, LOT, REGION, LEVEL, GAUGE, CONTEXTS = range(6)

_LEADING_SHAPES = 3  # which get a kernel of their own
_MOST_SHAPES = 16
_MOST_WAFERS = 2000  # enough to find the leading shapes
_WINSORISE_AT = 5  # typical sigmas
_LEAST_SIZE = 0.02  # of the errors' RMS: a pattern that training never showed may still appear
_INDEPENDENT = 1e-6

LOTS_AHEAD = 2  # measured ones, on the line or in a context, that a wafer may see
MOST_DAYS = 90  # between a wafer and its evidence
_MOST_IN_GROUP = 32  # wafers that share a neighbourhood
_MOST_OF_OWN_LOT = 32
_MOST_OF_OTHER_LOTS = 32
_MOST_OF_EACH_OTHER = 8  # or one fully measured lot would crowd out the rest
_REACH = 400  # measured wafers, along the line or in one context
_NEARLY_ALL = 0.9
_DAYS_AHEAD = 1
_GROUPS_AT_ONCE = 40  # their matrices fit in a processor's cache
# Ranks in a queue by distance in time: all of the nearest, and then ever fewer.
_STEPS = np.arange(_MOST_OF_OTHER_LOTS)
_THINNED = (_STEPS + (_REACH - _MOST_OF_OTHER_LOTS) * (_STEPS / _MOST_OF_OTHER_LOTS) ** 4).astype(np.intp)


@dataclass(frozen=True, kw_only=True)
class Places:
    """The kernel's inputs. The first axes are those of the wafers. A code only stands for a name."""

    time: Floats  # in days
    lot: Ints
    wafer: Ints  # the same code only for the same wafer of the same lot
    contexts: Ints  # (..., context columns)
    batches: Ints  # (..., batch columns)
    just_serviced: Bools  # (..., context columns)
    gauge: Ints  # 0 if it is not known
    region: Floats  # (..., directions) in the inputs, where two wafers are about 1 apart
    level: Floats  # the network's prediction less the baseline, in typical sigmas
    noise: Floats  # the network's sigma, over a typical wafer's

    def __len__(self) -> int:
        return len(self.time)

    @property
    def shared(self) -> Ints:
        """All that wafers can have in common beside their lot: (..., context and batch columns)."""
        return np.concatenate([self.contexts, self.batches], axis=-1)

    def take(self, rows: Ints) -> Self:
        """Select some wafers. `rows` may have any shape."""
        return type(self)(**{field.name: getattr(self, field.name)[rows] for field in fields(self)})


class Pairs:
    """The kernels between two sets of places. They are cached, since every group of patterns needs them."""

    def __init__(self, a: Places, b: Places) -> None:
        self.closeness = cache(partial(_term_kernel, a, b))  # from a term to (groups, a, b)
        self._matern = cache(partial(_matern, a, b))

    def fades(self, time_scales: Floats) -> Floats:
        """Give the kernels in time, as (time scales, groups, a, b)."""
        return self._matern(tuple(time_scales))


def _matern(a: Places, b: Places, time_scales: tuple[float, ...]) -> Floats:
    """Matérn 3/2, which is smooth. A mix of time scales can be rough."""
    apart = np.abs(a.time[:, :, None] - b.time[:, None, :]).astype(np.float32)
    scaled = np.multiply.outer(-1 / np.array(time_scales, dtype=np.float32), apart)
    np.maximum(scaled, -40, out=scaled)  # subnormal numbers are slow
    kernel = np.exp(scaled)
    kernel *= np.subtract(1, scaled, out=scaled)
    return np.asarray(kernel)


def _term_kernel(a: Places, b: Places, term: int) -> Floats:
    if term == LINE:
        return np.ones((1, 1, 1), dtype=np.float32)
    if term == LOT:
        return _same(a.lot, b.lot) * _product(a.noise, b.noise)
    if term == REGION:
        return np.exp(-_distance(a.region, b.region)) * _product(a.noise, b.noise)
    if term == LEVEL:
        return _product(a.level, b.level)
    if term == GAUGE:
        return np.asarray(_same(a.gauge, b.gauge) * (a.gauge != 0)[:, :, None])
    return _same(a.shared[..., term - CONTEXTS], b.shared[..., term - CONTEXTS])


def _same(a: Ints, b: Ints) -> Floats:
    return np.asarray(a[:, :, None] == b[:, None, :], dtype=np.float32)


def _product(a: Floats, b: Floats) -> Floats:
    return a.astype(np.float32)[:, :, None] * b.astype(np.float32)[:, None, :]


def _distance(a: Floats, b: Floats) -> Floats:
    a = a.astype(np.float64)  # or a wafer is not at zero from itself
    b = b.astype(np.float64)
    squared = a @ (-2 * b.mT)
    squared += np.square(a).sum(-1)[:, :, None]
    squared += np.square(b).sum(-1)[:, None, :]
    return np.asarray(np.sqrt(np.abs(squared, dtype=np.float32)))


@dataclass(frozen=True)
class Covariance:
    """The kernel's parameters, for errors that are scaled to about 1."""

    time_scales: Floats  # (time scales,) in days
    sizes: Floats  # (terms, time scales) variances
    noise: Floats  # (2,) variances of white noise: the same for all wafers, and times their squared `noise`

    @property
    def lasting_share(self) -> float:
        """The share of a typical wafer's variance that other lots can predict."""
        sizes = self.sizes.sum(1)
        lasting = sizes[LINE] + sizes[REGION] + sizes[CONTEXTS:].sum()
        return float(lasting / (lasting + sizes[LOT] + self.noise.sum()))

    def between(self, pairs: Pairs) -> Floats:
        """Give the covariance of each pair without the white noise, as (groups, a, b)."""
        terms = np.flatnonzero(self.sizes.any(1))
        fades = pairs.fades(self.time_scales)
        by_term = np.tensordot(self.sizes[terms].astype(np.float32), fades, 1)  # (terms, groups, a, b)
        total = np.zeros(fades.shape[1:], dtype=np.float32)
        for term, kernel in zip(terms.tolist(), by_term, strict=True):
            kernel *= pairs.closeness(term)
            total += kernel
        return total.astype(np.float64)

    def own(self, wafers: Places) -> Floats:
        """Give each wafer's variance from white noise."""
        return np.asarray(self.noise[0] + self.noise[1] * wafers.noise**2)

    def shared(self, wafers: Places) -> Floats:
        """Give the rest of its prior variance: that of `between` with itself, before a gauge has read it."""
        sizes = self.sizes.sum(1)
        return np.asarray(
            sizes[LINE]
            + sizes[CONTEXTS:].sum()
            + (sizes[LOT] + sizes[REGION]) * wafers.noise**2
            + sizes[LEVEL] * wafers.level**2
        )


def usual_covariance(contexts: int) -> Covariance:
    """Make the default for a model that fitted none: some variation between lots, and a little drift."""
    sizes = np.zeros((CONTEXTS + contexts, 2))
    sizes[LOT] = [0, 0.25]
    sizes[LINE] = [0.03, 0.03]
    sizes[CONTEXTS:] = 0.03 / max(contexts, 1)
    return Covariance(time_scales=np.array([1.0, 10.0]), sizes=sizes, noise=np.array([0.03, 0.6]))


def pattern_groups(errors: Floats, positions: Floats | None) -> list[Floats]:
    """Find orthogonal patterns in groups of (modes, sites): the level, the leading shapes, and other shapes.

    `errors` is (wafers, sites) with no gaps, and `positions` is (sites, 2) if they are known.
    """
    sites = errors.shape[1]
    errors = errors[:: 1 + len(errors) // _MOST_WAFERS].clip(-_WINSORISE_AT, _WINSORISE_AT)
    shapes = np.linalg.svd(errors - errors.mean(1, keepdims=True), full_matrices=False)[2][:_MOST_SHAPES]
    # Among many sites, the errors of a healthy line need not span the shape of a fault.
    faults = _common_faults(positions) if sites > _MOST_SHAPES + 1 and positions is not None else []
    basis = _gram_schmidt([np.ones(sites), *shapes[:_LEADING_SHAPES], *faults, *shapes[_LEADING_SHAPES:]])
    basis = basis[: 1 + _MOST_SHAPES]

    sizes = np.sqrt(np.square(errors @ basis.T).mean(0))
    least = _LEAST_SIZE * max(float(np.sqrt(np.square(errors).mean())), _LEAST_SIZE)
    groups = np.split(basis * sizes.clip(least)[:, None], [1, 1 + _LEADING_SHAPES])
    return [group for group in groups if len(group)]


def modes_of(patterns: Floats, errors: Floats) -> Floats:
    """Project errors on orthogonal patterns: (wafers, sites) to (wafers, modes)."""
    return np.asarray(errors @ patterns.T / np.square(patterns).sum(1))


def _common_faults(positions: Floats) -> list[Floats]:
    """A bowl, an edge, a centre, two tilts and two saddles."""
    radius = np.linalg.norm(positions, axis=1)
    x, y = positions.T / max(radius.max(), _INDEPENDENT)
    squared = x**2 + y**2
    return [squared, squared**8, np.exp(-8 * squared), x, y, x * y, x**2 - y**2]


def _gram_schmidt(patterns: list[Floats]) -> Floats:
    """Unlike QR, this passes over a pattern that the earlier ones span."""
    basis: Floats = np.empty((0, len(patterns[0])))
    for pattern in patterns:
        new = pattern - basis.T @ (basis @ pattern)
        if np.linalg.norm(new) > _INDEPENDENT:
            basis = np.vstack([basis, new / np.linalg.norm(new)])
    return basis


@dataclass(frozen=True)
class Neighbourhoods:
    """Several groups of wafers, each with its neighbours. Both are rows, padded with -1."""

    wafers: Ints  # (groups, wafers)
    neighbours: Ints  # (groups, neighbours), oldest first

    @property
    def is_neighbour(self) -> Bools:
        return self.neighbours >= 0

    def only(self, is_kept: Bools) -> "Neighbourhoods":
        """Drop the measured wafers that are not kept, and number the rest anew."""
        stays = self.is_neighbour & is_kept[self.neighbours]
        rows = np.where(stays, is_kept.cumsum()[self.neighbours] - 1, -1)
        return Neighbourhoods(self.wafers, np.take_along_axis(rows, (~stays).argsort(1, kind="stable"), 1))


class NeighbourFinder:
    """Finds some wafers' neighbours, for one measurement after another.

    One that was taken on nearly all the wafers of an earlier one, and on no others, reuses its neighbours.
    """

    def __init__(self, wafers: Places, until: Floats | None = None) -> None:
        """A wafer sees no measured wafer that is later than its `until`."""
        self.until = np.full(len(wafers), np.inf) if until is None else until
        self._wafers = wafers
        self._earlier: list[tuple[Ints, list[Neighbourhoods]]] = []

    def among(self, measured: Places) -> list[Neighbourhoods]:
        """Find them among `measured`, which is oldest first, with no wafer twice in a lot."""
        if not len(measured):
            return []
        codes = measured.wafer ^ measured.lot
        for earlier_codes, found in self._earlier:
            is_kept = np.isin(earlier_codes, codes)
            if len(codes) >= _NEARLY_ALL * len(is_kept) and np.array_equal(earlier_codes[is_kept], codes):
                return [each.only(is_kept) for each in found]
        found = list(_neighbourhoods(self._wafers, measured, self.until))
        self._earlier.append((codes, found))
        return found


def horizon(wafers: Places, measured: Places) -> Floats:
    """Give each wafer the time of the last result that it may see: a day on, or a few measured lots on.

    A late result brings back the lots as far before it, so a wafer ends up with the same evidence whether
    it is scored at once or weeks later.
    """
    until = wafers.time + _DAYS_AHEAD
    if not len(measured) or measured.time.max() <= until.min(initial=np.inf):
        return until
    newest_first = measured.time.argsort()[::-1]
    lines = [np.zeros(len(each), dtype=np.intp) for each in (wafers, measured)]
    for own, theirs in [lines, *zip(wafers.contexts.T, measured.contexts.T, strict=True)]:
        asking = _rows_by_value(own, np.arange(len(own)))
        for value, rows in _rows_by_value(theirs[newest_first], newest_first).items():
            if value in asking:
                ends = np.sort(measured.time[rows[np.unique(measured.lot[rows], return_index=True)[1]]])
                place = ends.searchsorted(wafers.time[asking[value]]) + LOTS_AHEAD
                until[asking[value]] = np.maximum(until[asking[value]], ends[place.clip(max=len(ends) - 1)])
    return until


def _neighbourhoods(wafers: Places, measured: Places, until: Floats) -> Iterator[Neighbourhoods]:
    line = _spread_over_lots(measured.lot)
    of_own_lots = np.flatnonzero(np.isin(measured.lot, wafers.lot))
    by_lot = _rows_by_value(measured.lot[of_own_lots], of_own_lots)
    by_value = [_rows_by_value(column[line], line) for column in measured.shared.T]
    shared = wafers.shared
    no_rows = line[:0]
    found = []
    for group in _groups(wafers):
        first = group[0]
        known = int(np.searchsorted(measured.time, until[first], "right"))
        own = by_lot.get(wafers.lot[first], no_rows)
        queues = [rows.get(value, no_rows) for rows, value in zip(by_value, shared[first], strict=True)]
        own, *queues = (rows[: rows.searchsorted(known)] for rows in (own, line, *queues))
        neighbours = _neighbours(group, wafers, measured, own, queues)
        if len(neighbours):
            found.append((group, neighbours))
    found.sort(key=lambda each: len(each[1]))  # so that there is little padding
    for start in range(0, len(found), _GROUPS_AT_ONCE):
        groups, their_neighbours = zip(*found[start : start + _GROUPS_AT_ONCE], strict=True)
        yield Neighbourhoods(_padded(groups), _padded(their_neighbours))


def _rows_by_value(codes: Ints, rows: Ints) -> dict[int, Ints]:
    order = np.argsort(codes, kind="stable")
    values, starts = np.unique(codes[order], return_index=True)
    return dict(zip(values.tolist(), np.split(rows[order], starts[1:]), strict=False))


def _spread_over_lots(lots: Ints) -> Ints:
    """Choose the rows that other lots may see: a few of each lot, from its first to its last."""
    order = lots.argsort(kind="stable")
    _, starts, counts = np.unique(lots[order], return_index=True, return_counts=True)
    places = np.linspace(0, counts - 1, _MOST_OF_EACH_OTHER, dtype=int)  # all of a small lot, some twice
    return np.unique(order[starts + places])


def _groups(wafers: Places) -> Iterator[Ints]:
    """Yield the wafers of each lot, context and run in time order, and a long lot in pieces."""
    order = np.lexsort((wafers.wafer, wafers.time, *wafers.shared.T, wafers.lot))
    keys = np.column_stack([wafers.lot, wafers.shared])[order]
    starts = np.flatnonzero((keys[1:] != keys[:-1]).any(1)) + 1
    for rows in np.split(order, starts):
        for start in range(0, len(rows), _MOST_IN_GROUP):
            yield rows[start : start + _MOST_IN_GROUP]


def _neighbours(group: Ints, wafers: Places, measured: Places, own: Ints, queues: list[Ints]) -> Ints:
    """Take the lot's own measured wafers; then, by turns, the nearest in each queue and in the inputs."""
    middle = (wafers.time[group[0]] + wafers.time[group[-1]]) / 2
    split = measured.time.searchsorted(middle, "right")

    def nearest(rows: Ints, most: int) -> Ints:
        at = int(rows.searchsorted(split))
        latest_first = rows[max(at - most, 0) : at + most][::-1]
        apart = np.abs(measured.time[latest_first] - middle)
        order = apart.argsort(kind="stable")[:most]
        return np.asarray(latest_first[order[apart[order] <= MOST_DAYS]])

    queues = [nearest(rows, _REACH + _MOST_OF_EACH_OTHER) for rows in queues]
    queues = [rows[measured.lot[rows] != wafers.lot[group[0]]][:_REACH] for rows in queues]
    turns = np.full((_MOST_OF_OTHER_LOTS, len(queues) + 1), -1)
    for column, rows in enumerate(queues):
        thinned = rows[_THINNED[: _THINNED.searchsorted(len(rows))]]
        turns[: len(thinned), column] = thinned
    line = queues[0]
    away = measured.region.take(line, 0) - wafers.region[group].mean(0)
    distance = np.einsum("nd,nd->n", away, away)
    alike = line[distance.argsort(kind="stable")[: _MOST_OF_OTHER_LOTS // 2]]
    turns[: 2 * len(alike) : 2, -1] = alike

    taken, first_turn = np.unique(turns[turns >= 0], return_index=True)
    taken = taken[first_turn.argsort()]
    is_other_wafer = (measured.wafer[taken, None] != wafers.wafer[group]).all(1)  # not an earlier pass
    others: Ints = taken[is_other_wafer][:_MOST_OF_OTHER_LOTS]
    return np.sort(np.concatenate([nearest(own, _MOST_OF_OWN_LOT), others]))


def _padded(rows: tuple[Ints, ...]) -> Ints:
    padded = np.full((len(rows), max(map(len, rows))), -1)
    for line, own in zip(padded, rows, strict=True):
        line[: len(own)] = own
    return padded
