"""From issued predictions and whatever was measured, to the verdict on each wafer and lot."""

import numpy as np
import polars as pl

from hcm_monitor.calibration.far_sites import site_surprise
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import context_columns, each_measurement, worst_u_over_threshold
from hcm_monitor.table.reasons import Reason, has_label, labels_where, worst_severity
from hcm_monitor.table.views import MeasurementView

# Added to the severity of a lot whose every wafer is flagged. Such a lot outranks a worse kind of flag on
# one wafer, unless that is out of spec.
_WHOLE_LOT = 3


def where_uncertain(profile: Profile) -> dict[str, pl.Expr]:
    """By label, the condition on a table of issued predictions."""
    return {
        Reason.UNCERTAIN.label(name): pl.col(columns.u) > pl.col(columns.threshold)
        for name, columns in zip(profile.measurements, each_measurement(profile), strict=True)
    }


def judge(table: pl.DataFrame, profile: Profile, targets: dict[str, Target]) -> pl.DataFrame:
    """Add the errors, the reasons that depend on specs and measurements, the status and the severity."""
    conditions: dict[str, pl.Expr | pl.Series] = {}
    errors = []
    for name, target in targets.items():
        view = MeasurementView(table, profile, name)
        errors.append(view.error_series)
        if view.settings.spec:
            conditions |= _against_spec(view)
        conditions[Reason.MISPREDICTED.label(name)] = _is_mispredicted(view, target)
    table = table.with_columns(errors)
    table = table.with_columns(reasons=pl.concat_list("reasons", labels_where(conditions)))
    return table.with_columns(status=_status(), severity=_severity(profile))


def _against_spec(view: MeasurementView) -> dict[str, pl.Series]:
    is_out = np.any(view.outside_spec(view.best_known), axis=1)
    interval_crosses = (view.lower < view.lower_spec) | (view.upper > view.upper_spec)
    is_near = np.any(np.isnan(view.measured) & interval_crosses, axis=1)
    return {
        Reason.OUT_OF_SPEC.label(view.name): pl.Series(is_out),
        Reason.NEAR_SPEC.label(view.name): pl.Series(is_near & ~is_out),
    }


def _is_mispredicted(view: MeasurementView, target: Target) -> pl.Series:
    too_far = pl.Series(view.error > view.max_error)
    if not target.classes:
        has_jumped = site_rms(view.raw_residual) > view.max_raw_error
        return too_far | pl.Series(has_jumped | (site_surprise(view).max(axis=1) > 1))
    is_new_class = pl.Series(view.error > 0) & ~view.measured_class.is_in(target.classes)
    return too_far | is_new_class


def _status() -> pl.Expr:
    return (
        pl.when(has_label(Reason.BAD_DATA.label()))
        .then(pl.lit("unscored"))
        .when(pl.col("reasons").list.len() > 0)
        .then(pl.lit("flagged"))
        .otherwise(pl.lit("unflagged"))
    )


def _severity(profile: Profile) -> pl.Expr:
    """That of the worst reason, plus a fraction that breaks ties by u and novelty."""
    excess = worst_u_over_threshold(profile).fill_null(0) + pl.col("novelty").fill_null(0)
    return worst_severity() + excess / (1 + excess)


def judge_lots(wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """A lot is flagged if any of its wafers is flagged or unscored."""
    status = pl.col("status")
    needs_review = status != "unflagged"
    measurements = each_measurement(profile)
    is_measured = pl.any_horizontal(columns.is_measured for columns in measurements)
    context = [pl.col(name).drop_nulls().unique().sort() for name in context_columns(profile).values()]
    worst = [pl.col(columns.u, columns.error).max() for columns in measurements]
    return wafers.group_by("lot").agg(
        pl.when(needs_review.any()).then(pl.lit("flagged")).otherwise(pl.lit("unflagged")).alias("status"),
        pl.col("reasons").explode().drop_nulls().unique().sort(),
        pl.len().alias("wafers"),
        (status == "flagged").sum().alias("flagged_wafers"),
        (status == "unscored").sum().alias("unscored_wafers"),
        is_measured.sum().alias("measured_wafers"),
        pl.col("time").min().alias("first_time"),
        pl.col("time").max().alias("last_time"),
        *(values.str.join(", ") for values in context),
        pl.col("severity").max() + _WHOLE_LOT * needs_review.mean(),
        pl.col("novelty").max(),
        *worst,
    )
