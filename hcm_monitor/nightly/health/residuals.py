"""What each recently measured wafer says about one measurement."""

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import MeasurementLimits
from hcm_monitor.calibration.restating import is_restatable, restated_half_width
from hcm_monitor.method.metrics import site_mean, site_rms
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import context_columns
from hcm_monitor.table.views import MeasurementView


def grouping_columns(profile: Profile) -> dict[str, str]:
    """Each context column's name in the table of residuals, where no name of a user's can be in the way."""
    return {name: f"by_{place}" for place, name in enumerate(profile.columns.context)}


def residuals_of(view: MeasurementView, limits: MeasurementLimits) -> pl.DataFrame:
    """One row per wafer, oldest first. A class has only `error` and `error_over_u`."""
    # Alarms go by today's calibration, and by the predictions before tracking, which would hide a drift.
    raw_residual = view.raw_residual
    is_inside = np.abs(raw_residual) <= restated_half_width(view, limits)
    raw_covered = np.where(np.isnan(raw_residual), np.nan, is_inside)
    raw_error = view.error if view.kind.is_class else site_rms(raw_residual)
    figures = {
        "error": view.error,
        "error_over_u": raw_error / np.maximum(view.raw_u, limits.u_floor),
        "bias": site_mean(view.residual),
        "covered": site_mean(view.covered),
        "raw_covered": site_mean(raw_covered),
    }
    ours = context_columns(view.profile)
    context = [pl.col(ours[name]).alias(column) for name, column in grouping_columns(view.profile).items()]
    day = pl.coalesce(pl.col("time").dt.date(), pl.col("issued_at").dt.date())
    table = view.table.select("lot", "chance", "issued_at", *context, day=day, restatable=is_restatable(view))
    return table.with_columns(pl.Series(name, values, nan_to_null=True) for name, values in figures.items())
