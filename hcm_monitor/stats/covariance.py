"""The kernel of the drift tracker's Gaussian process, and the patterns over the sites that it is applied to.

The covariance of two wafers' errors is a sum of terms. Each is a kernel on where the wafers are on the line,
times a mix of Matérn kernels in time. Wafers come as (groups, wafers), and pairs are within a group.
"""

from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Self

import numpy as np

from hcm_monitor.stats import Bools, Floats, Ints

LINE, LOT, REGION, LEVEL, GAUGE, CONTEXTS = range(6)  # the kernel terms; each context column has one

_LEADING_SHAPES = 3  # which get a kernel of their own
_MOST_SHAPES = 16
_MOST_WAFERS = 2000  # enough to find the leading shapes
_WINSORISE_AT = 5  # typical sigmas
_LEAST_SIZE = 0.02  # of the errors' RMS: a pattern that training never showed may still appear
_INDEPENDENT = 1e-6


@dataclass(frozen=True, kw_only=True)
class Places:
    """The kernel's inputs. The first axes are those of the wafers. A code only stands for a name."""

    time: Floats  # in days
    lot: Ints
    wafer: Ints  # the same code only for the same wafer of the same lot
    contexts: Ints  # (..., context columns)
    just_serviced: Bools  # (..., context columns)
    gauge: Ints  # 0 if it is not known
    region: Floats  # (..., directions) in the inputs, where two wafers are about 1 apart
    level: Floats  # the network's prediction less the baseline, in typical sigmas
    noise: Floats  # the network's sigma, over a typical wafer's

    def __len__(self) -> int:
        return len(self.time)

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
    return _same(a.contexts[..., term - CONTEXTS], b.contexts[..., term - CONTEXTS])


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
