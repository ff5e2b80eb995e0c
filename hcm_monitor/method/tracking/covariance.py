"""How the errors of two wafers go together: a sum of ties between them, each fading at several paces.

Places come in groups, (groups, wafers), and every result is for each pair within a group.
"""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from hcm_monitor.method import Floats, Ints
from hcm_monitor.method.tracking.places import Places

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
