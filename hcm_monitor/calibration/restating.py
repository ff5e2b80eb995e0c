"""Past predictions as today's calibration would have issued them, without feedback.

The history keeps the network's own sigma for this. Rows of format 1 lack it, and can only be taken as issued.
"""

from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration, MeasurementLimits
from hcm_monitor.method import Floats
from hcm_monitor.table.views import MeasurementView


def restated_sigma(past: MeasurementView, limits: MeasurementLimits) -> Floats:
    """(wafers,). It is right for the rows that `is_current` keeps."""
    as_issued = past.sigma / past.widen
    if past.columns.raw_sigma not in past.table.columns:
        return as_issued
    return np.where(np.isnan(past.raw_sigma), as_issued, limits.intervals.sigma(past.raw_sigma))


def restated_half_width(past: MeasurementView, limits: MeasurementLimits) -> Floats:
    """(wafers, sites)."""
    if past.kind.is_class:
        return past.half_width
    return restated_sigma(past, limits)[:, None] * limits.intervals.site_factors


def is_restatable(past: MeasurementView) -> pl.Expr:
    if past.columns.raw_sigma not in past.table.columns:  # a run folder's wafers, which are tonight's
        return pl.lit(True)
    return pl.col(past.columns.raw_sigma).is_not_null()


def is_current(restatable: pl.Expr, calibration: Calibration) -> pl.Expr:
    """Whether a row's interval under `calibration` is known."""
    return restatable | (pl.col("issued_at") > datetime.fromisoformat(calibration.calibrated_at))
