"""From the values at a wafer's sites to one figure.

Each takes (..., sites). All but the partial range give NaN if a site is NaN.
"""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.stats import Floats


@dataclass(frozen=True)
class WeightedSum:
    weights: Floats

    def __call__(self, values: Floats) -> Floats:
        return np.asarray((values * self.weights).sum(-1))


@dataclass(frozen=True)
class Deviation:
    def __call__(self, values: Floats) -> Floats:
        return np.asarray(values.std(-1, ddof=1))


@dataclass(frozen=True)
class Range:
    def __call__(self, values: Floats) -> Floats:
        return np.asarray(np.ptp(values, axis=-1))


@dataclass(frozen=True)
class PartialRange:
    """The range of the sites that are not NaN, which the whole range cannot be below."""

    def __call__(self, values: Floats) -> Floats:
        return np.asarray(np.fmax.reduce(values, axis=-1) - np.fmin.reduce(values, axis=-1))


@dataclass(frozen=True)
class Flatness:
    """The range about the least-squares plane."""

    positions: Floats  # (sites, 2)

    def __call__(self, values: Floats) -> Floats:
        planes = np.column_stack([np.ones(len(self.positions)), self.positions])
        fitted = values @ np.linalg.pinv(planes).T @ planes.T
        return np.asarray(np.ptp(values - fitted, axis=-1))


Formula = WeightedSum | Deviation | Range | PartialRange | Flatness
