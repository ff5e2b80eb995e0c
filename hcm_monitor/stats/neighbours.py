"""Choosing the few measured wafers on which each lot's Gaussian process is conditioned.

That keeps the cost linear in the number of lots.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.covariance import Places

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
    by_value = [_rows_by_value(column[line], line) for column in measured.contexts.T]
    no_rows = line[:0]
    found = []
    for group in _groups(wafers):
        first = group[0]
        known = int(np.searchsorted(measured.time, until[first], "right"))
        own = by_lot.get(wafers.lot[first], no_rows)
        queues = [
            rows.get(value, no_rows) for rows, value in zip(by_value, wafers.contexts[first], strict=True)
        ]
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
    """Yield the wafers of each lot and context in time order, and a long lot in pieces."""
    order = np.lexsort((wafers.wafer, wafers.time, *wafers.contexts.T, wafers.lot))
    keys = np.column_stack([wafers.lot, wafers.contexts])[order]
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
