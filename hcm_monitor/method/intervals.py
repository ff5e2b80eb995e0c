"""Conformal intervals per site, scaled by the network's noise estimate."""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats

_FLOOR_SHARE = 0.25  # of the median σ̂
_IMAGINED_WAFERS = 5  # of average error; they steady the scale of a site that was seldom measured
_TINY = 1e-12  # keeps a divisor above zero


@dataclass(frozen=True)
class Intervals:
    floor: float  # under σ̂, which is zero wherever d̂ happens to reach the unit sphere
    temperature: float
    site_factors: Floats  # half-width of each site's interval, in reported sigmas

    @property
    def typical_sigma(self) -> float:
        """That of the median calibration wafer."""
        return self.temperature * self.floor / _FLOOR_SHARE

    def sigma(self, raw: Floats) -> Floats:
        return self.temperature * np.maximum(raw, self.floor)


def fit_intervals(residual: Floats, raw_sigma: Floats, coverage: float) -> Intervals:
    """`residual` is (wafers, sites) and out of sample, with NaN for a missing site."""
    floor = max(_FLOOR_SHARE * float(np.median(raw_sigma)), _TINY)
    ratio = np.abs(residual) / np.maximum(raw_sigma, floor)[:, None]  # (wafers, sites)
    rms_ratio = float(np.sqrt(np.nanmean(ratio**2)))
    temperature = max(rms_ratio, _TINY)
    site_scale = _site_scale(ratio)
    # The finite-sample correction counts wafers, since a wafer's sites are not independent.
    level = min(1.0, coverage * (1 + 1 / len(ratio)))
    quantile = np.nanquantile(ratio / site_scale, level, method="higher")
    return Intervals(floor, temperature, site_factors=quantile * site_scale / temperature)


def _site_scale(ratio: Floats) -> Floats:
    """(wafers, sites) to (sites,): each site's mean, drawn towards the mean of all sites."""
    overall = max(float(np.nanmean(ratio)), _TINY)
    total = np.nansum(ratio, axis=0) + _IMAGINED_WAFERS * overall
    wafers = (~np.isnan(ratio)).sum(0) + _IMAGINED_WAFERS
    return np.asarray(total / wafers)
