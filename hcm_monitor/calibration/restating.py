"""Past predictions as today's calibration would have issued them, without tracking.

The history keeps the network's own scores for this. Rows of format 1 lack them, and are taken as issued.
"""

from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration, MeasurementLimits
from hcm_monitor.method import Floats
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import columns_of
from hcm_monitor.table.kinds import kind_of
from hcm_monitor.table.views import MeasurementView


def with_raw_scores(past: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Where the network's own u and prediction are not given, they are worked back from those issued."""
    worked_back: dict[str, pl.Expr] = {}
    for name, measurement in profile.measurements.items():
        columns = columns_of(profile, name)
        worked_back[columns.raw_u] = pl.col(columns.u)
        for raw, issued in zip(columns.raw_pred, columns.pred, strict=True):
            is_class = kind_of(measurement).is_class
            worked_back[raw] = pl.col(issued) if is_class else pl.col(issued) - pl.col(columns.shift)
    return past.with_columns(pl.coalesce(name, value) for name, value in worked_back.items())


def as_network_table(past: pl.DataFrame, calibration: Calibration) -> pl.DataFrame:
    """The same with sigma too, which is only right if the calibration has not changed since."""
    sigmas = []
    for name, limits in calibration.measurements.items():
        columns = columns_of(calibration.profile, name)
        issued = pl.col(columns.sigma) / pl.col(columns.widen) / limits.temperature
        sigmas.append(pl.coalesce(columns.raw_sigma, issued))
    return with_raw_scores(past, calibration.profile).with_columns(sigmas)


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
