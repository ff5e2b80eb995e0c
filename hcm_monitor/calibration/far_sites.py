"""Single sites that lie far outside their own interval, and that the RMS of many sites would hide."""

from statistics import NormalDist

import numpy as np

from hcm_monitor.method import Floats
from hcm_monitor.table.views import MeasurementView

_FAR = 8  # half-widths: 13 standard deviations at the usual coverage, which leaves room for heavy tails
_USUAL_COVERAGE = 0.9
_TINY = 1e-30  # keeps a divisor above zero


def site_surprise(view: MeasurementView) -> Floats:
    """(wafers, sites): above 1 for a site that is far out, and 0 where that is unknown."""
    coverage = view.profile.calibration.coverage
    # Narrow intervals that were asked for must not make ordinary sites look far out.
    narrowing = min(1.0, _sigmas(coverage) / _sigmas(_USUAL_COVERAGE))
    limit = _FAR * view.half_width / narrowing
    surprise: Floats = np.abs(view.residual) / np.maximum(limit, _TINY)
    return np.nan_to_num(surprise)


def _sigmas(coverage: float) -> float:
    """The half-width of a Gaussian's interval."""
    return NormalDist().inv_cdf((1 + coverage) / 2)
