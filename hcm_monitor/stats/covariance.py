"""How the errors of two wafers go together: a sum of ties between them, each fading at several paces.

Places come in groups, (groups, wafers), and every result is for each pair within a group.

Where wafers stand on the line, which decides how much their errors have in common.

The patterns over a wafer's sites in which errors are followed, in bands that share their sizes.
"""

from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Self

import numpy as np

from hcm_monitor.stats import Bools, Floats, Ints


@dataclass(frozen=True, kw_only=True)
class Places:
    """The first axes are those of the wafers. A code stands for a name, and means nothing else."""

    time: Floats  # in days
    lot: Ints
    wafer: Ints  # the same code only for the same wafer of the same lot
    contexts: Ints  # (..., context columns)
    just_serviced: Bools  # (..., context columns)
    gauge: Ints  # 0 if it is not known
    region: Floats  # (..., directions) in the inputs, where two wafers are about 1 apart
    level: Floats  # the network's prediction less the usual value, in typical sigmas
    noise: Floats  # the network's sigma, over a typical wafer's

    def __len__(self) -> int:
        return len(self.time)

    def take(self, rows: Ints) -> Self:
        """`rows` may have any shape."""
        return type(self)(**{field.name: getattr(self, field.name)[rows] for field in fields(self)})


LINE, LOT, REGION, LEVEL, GAUGE, CONTEXTS = range(6)  # the ties; each context column has one


@dataclass(frozen=True)
class Covariance:
    """Variances, of errors that are scaled to about 1."""

    time_scales: Floats  # (paces,) in days
    sizes: Floats  # (ties, paces)
    noise: Floats  # (2,) a wafer's own part: the same for all, and times its squared `noise`

    @property
    def lasting_share(self) -> float:
        """Of a typical wafer's variance, the part that other lots can tell of."""
        sizes = self.sizes.sum(1)
        lasting = sizes[LINE] + sizes[REGION] + sizes[CONTEXTS:].sum()
        return float(lasting / (lasting + sizes[LOT] + self.noise.sum()))

    def between(self, pairs: "Pairs") -> Floats:
        """Without the wafers' own parts."""
        ties = np.flatnonzero(self.sizes.any(1))
        fades = pairs.fades(self.time_scales)
        curves = np.tensordot(self.sizes[ties].astype(np.float32), fades, 1)
        total = np.zeros(fades.shape[1:], dtype=np.float32)
        for tie, curve in zip(ties.tolist(), curves, strict=True):
            curve *= pairs.closeness(tie)
            total += curve
        return total.astype(np.float64)

    def own(self, wafers: Places) -> Floats:
        return np.asarray(self.noise[0] + self.noise[1] * wafers.noise**2)

    def shared(self, wafers: Places) -> Floats:
        """What `between` gives for a wafer and itself, before any gauge has read it."""
        sizes = self.sizes.sum(1)
        return np.asarray(
            sizes[LINE]
            + sizes[CONTEXTS:].sum()
            + (sizes[LOT] + sizes[REGION]) * wafers.noise**2
            + sizes[LEVEL] * wafers.level**2
        )


def usual_covariance(contexts: int) -> Covariance:
    """Of a line with some luck in each lot and a little drift, for want of one that was fitted."""
    sizes = np.zeros((CONTEXTS + contexts, 2))
    sizes[LOT] = [0, 0.25]
    sizes[LINE] = [0.03, 0.03]
    sizes[CONTEXTS:] = 0.03 / max(contexts, 1)
    return Covariance(time_scales=np.array([1.0, 10.0]), sizes=sizes, noise=np.array([0.03, 0.6]))


class Pairs:
    """Of two sets of places. What is worked out for one band is kept for the next."""

    def __init__(self, a: Places, b: Places) -> None:
        self.closeness = cache(partial(_closeness, a, b))
        self._fades = cache(partial(_fading, a, b))

    def fades(self, time_scales: Floats) -> Floats:
        return self._fades(tuple(time_scales))


def _fading(a: Places, b: Places, time_scales: tuple[float, ...]) -> Floats:
    """(paces, groups, a, b): Matérn's 3/2, which is smooth. Several paces together can be rough."""
    apart = np.abs(a.time[:, :, None] - b.time[:, None, :]).astype(np.float32)
    scaled = np.multiply.outer(-1 / np.array(time_scales, dtype=np.float32), apart)
    np.maximum(scaled, -40, out=scaled)  # smaller numbers are slow to work with
    fades = np.exp(scaled)
    fades *= np.subtract(1, scaled, out=scaled)
    return np.asarray(fades)


def _closeness(a: Places, b: Places, tie: int) -> Floats:
    if tie == LINE:
        return np.ones((1, 1, 1), dtype=np.float32)
    if tie == LOT:
        return _same(a.lot, b.lot) * _product(a.noise, b.noise)
    if tie == REGION:
        return np.exp(-_distance(a.region, b.region)) * _product(a.noise, b.noise)
    if tie == LEVEL:
        return _product(a.level, b.level)
    if tie == GAUGE:
        return np.asarray(_same(a.gauge, b.gauge) * (a.gauge != 0)[:, :, None])
    return _same(a.contexts[..., tie - CONTEXTS], b.contexts[..., tie - CONTEXTS])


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


_LEADING = 3  # shapes, which get a band of their own
_MOST_SHAPES = 16
_MOST_WAFERS = 2000  # enough to find the leading shapes
_WILDEST = 5  # typical sigmas
_LEAST_SIZE = 0.02  # of the errors' RMS: a pattern that training never showed may still appear
_INDEPENDENT = 1e-6


def band_patterns(errors: Floats, positions: Floats | None) -> list[Floats]:
    """Each is (modes, sites): the wafer's level, the leading shapes of the errors, then other shapes.

    `errors` is (wafers, sites) with no gaps, and `positions` is (sites, 2) if they are known.
    """
    sites = errors.shape[1]
    errors = errors[:: 1 + len(errors) // _MOST_WAFERS].clip(-_WILDEST, _WILDEST)
    shapes = np.linalg.svd(errors - errors.mean(1, keepdims=True), full_matrices=False)[2][:_MOST_SHAPES]
    # Among many sites, the errors of a healthy line need not span the shape of a fault.
    is_crowded = sites > _MOST_SHAPES + 1
    faults = _usual_faults(positions) if is_crowded and positions is not None else []
    basis = _orthonormal([np.ones(sites), *shapes[:_LEADING], *faults, *shapes[_LEADING:]])
    basis = basis[: 1 + _MOST_SHAPES]

    sizes = np.sqrt(np.square(errors @ basis.T).mean(0))
    least = _LEAST_SIZE * max(float(np.sqrt(np.square(errors).mean())), _LEAST_SIZE)
    bands = np.split(basis * sizes.clip(least)[:, None], [1, 1 + _LEADING])
    return [band for band in bands if len(band)]


def modes_of(patterns: Floats, errors: Floats) -> Floats:
    """(wafers, modes): how much of each pattern the errors have."""
    return np.asarray(errors @ patterns.T / np.square(patterns).sum(1))


def _usual_faults(positions: Floats) -> list[Floats]:
    """A bowl, an edge, a centre, two tilts and two saddles."""
    radius = np.linalg.norm(positions, axis=1)
    x, y = positions.T / max(radius.max(), _INDEPENDENT)
    squared = x**2 + y**2
    return [squared, squared**8, np.exp(-8 * squared), x, y, x * y, x**2 - y**2]


def _orthonormal(patterns: list[Floats]) -> Floats:
    """In order, passing over each that the earlier ones span."""
    basis: Floats = np.empty((0, len(patterns[0])))
    for pattern in patterns:
        new = pattern - basis.T @ (basis @ pattern)
        if np.linalg.norm(new) > _INDEPENDENT:
            basis = np.vstack([basis, new / np.linalg.norm(new)])
    return basis
