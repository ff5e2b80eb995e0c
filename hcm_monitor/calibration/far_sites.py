"""Single sites that lie far outside their own interval, and that the RMS of many sites would hide."""

from statistics import NormalDist

import numpy as np

from hcm_monitor.method import Floats
from hcm_monitor.method.intervals import Intervals
from hcm_monitor.method.thresholds import conformal_quantile, lot_maxima
from hcm_monitor.table.columns import lot_codes
from hcm_monitor.table.views import MeasurementView

# In half-widths of an interval at the usual coverage.
ALWAYS_FAR = 8.0  # 13 standard deviations, which leaves room for heavy tails
_NEVER_FAR = 3.6  # six, which Gaussian errors do not reach at thousands of sites
_ORDINARY_LOTS = 0.99
_MARGIN = 1.4  # over the worst site of those
_USUAL_COVERAGE = 0.9
_TINY = 1e-30  # keeps a divisor above zero


def fit_far_site(view: MeasurementView, intervals: Intervals) -> float:
    """From how far out a site is a surprise, given the tails of these unseen wafers' errors."""
    if len(view.sites) == 1:  # the wafer's error tells all
        return ALWAYS_FAR
    half_width = intervals.sigma(view.sigma)[:, None] * intervals.site_factors
    worst = lot_maxima(_half_widths_off(view, half_width).max(1), lot_codes(view.table))
    return float(np.clip(_MARGIN * conformal_quantile(worst, _ORDINARY_LOTS), _NEVER_FAR, ALWAYS_FAR))


def site_surprise(view: MeasurementView, far_site: float) -> Floats:
    """(wafers, sites): above 1 for a site that is far out, and 0 where that is unknown."""
    return _half_widths_off(view, view.half_width) / far_site


def _half_widths_off(view: MeasurementView, half_width: Floats) -> Floats:
    # Narrow intervals that were asked for must not make ordinary sites look far out.
    narrowing = min(1.0, _sigmas(view.profile.calibration.coverage) / _sigmas(_USUAL_COVERAGE))
    distance: Floats = np.abs(view.residual) / np.maximum(half_width / narrowing, _TINY)
    return np.nan_to_num(distance)


def _sigmas(coverage: float) -> float:
    """The half-width of a Gaussian's interval."""
    return NormalDist().inv_cdf((1 + coverage) / 2)
