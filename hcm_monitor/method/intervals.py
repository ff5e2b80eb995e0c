"""Conformal intervals per site, scaled by the network's noise estimate."""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats


@dataclass(frozen=True)
class Intervals:
    floor: float  # under σ̂, which is zero wherever d̂ happens to reach the unit sphere
    temperature: float
    site_factors: Floats  # half-width of each site's interval, in reported sigmas

    def sigma(self, raw: Floats) -> Floats:
        return self.temperature * np.maximum(raw, self.floor)


def fit_intervals(residual: Floats, raw_sigma: Floats, coverage: float) -> Intervals:
    """`residual` is (wafers, sites) and out of sample, with NaN for a missing site."""
    floor = max(0.25 * float(np.median(raw_sigma)), 1e-12)
    ratio = np.abs(residual) / np.maximum(raw_sigma, floor)[:, None]
    temperature = max(float(np.sqrt(np.nanmean(ratio**2))), 1e-12)
    # Five imagined average wafers steady the scale of a site that was seldom measured.
    overall = max(float(np.nanmean(ratio)), 1e-12)
    site = (np.nansum(ratio, axis=0) + 5 * overall) / ((~np.isnan(ratio)).sum(0) + 5)
    # The finite-sample correction counts wafers, since a wafer's sites are not independent.
    level = min(1.0, coverage * (1 + 1 / len(ratio)))
    quantile = np.nanquantile(ratio / site, level, method="higher")
    return Intervals(floor, temperature, quantile * site / temperature)
