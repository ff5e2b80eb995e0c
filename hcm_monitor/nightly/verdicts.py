"""From issued predictions and whatever was measured, to the verdict on each wafer."""

import numpy as np
import polars as pl

from hcm_monitor.calibration.far_sites import site_surprise
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.method import Bools
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.model.targets import Target
from hcm_monitor.nightly.incidents.effects import Effects
from hcm_monitor.nightly.risks import risk_series
from hcm_monitor.nightly.suspect_readings import suspicion_of
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import (
    OUT_AS_MEASURED,
    each_measurement,
    measured_columns,
    worst_u_over_threshold,
)
from hcm_monitor.table.reasons import Reason, has_label, labels_where, worst_severity
from hcm_monitor.table.views import MeasurementView

NEAR_RISK = 0.1


def where_uncertain(profile: Profile) -> dict[str, pl.Expr]:
    """By label, the condition on a table of issued predictions."""
    return {
        Reason.UNCERTAIN.label(name): pl.col(columns.u) > pl.col(columns.threshold)
        for name, columns in zip(profile.measurements, each_measurement(profile), strict=True)
    }


def as_if_unmeasured(table: pl.DataFrame, calibration: Calibration) -> pl.DataFrame:
    """Issued predictions with their risks, and with the reasons that specs give before any measurement."""
    nothing = [
        table[predicted].clear(table.height).alias(measured)
        for columns in each_measurement(calibration.profile)
        for predicted, measured in zip(columns.pred, columns.measured, strict=True)
    ]
    return _against_specs(table.with_columns(nothing), calibration)


def with_issued_risks(table: pl.DataFrame, calibration: Calibration) -> pl.DataFrame:
    risks = [columns.risk for columns in each_measurement(calibration.profile)]
    return table.with_columns(as_if_unmeasured(table, calibration).select(*risks, "risk"))


def judge(
    table: pl.DataFrame, calibration: Calibration, targets: dict[str, Target], effects: Effects
) -> pl.DataFrame:
    """Adds errors, risks, the reasons that depend on specs, measurements and incidents, status and severity.

    A faulty gauge's readings stay in the table, and count against a spec only if they are grossly out.
    """
    profile = calibration.profile
    suspicion = suspicion_of(table, effects)
    trusted = effects.trusted(table, but_for=suspicion.is_gross)
    corrected = effects.corrected(trusted)
    conditions = {}
    for name, target in targets.items():
        view = MeasurementView(corrected, profile, name)
        far_site = calibration.measurements[name].far_site
        conditions[Reason.MISPREDICTED.label(name)] = _is_mispredicted(view, target, far_site)
    conditions |= {
        Reason.SHIFTED.label(name): pl.Series(rows) for name, rows in effects.held(trusted).items()
    }
    for name, rows in suspicion.to_measure_again.items():
        conditions[Reason.SUSPECT_READING.label(name)] = pl.Series(rows)

    errors = [MeasurementView(table, profile, name).error_series for name in targets]
    as_read = table.select(measured_columns(profile).values())
    table = _against_specs(trusted, calibration).with_columns(*as_read, *errors)
    table = suspicion.with_risks(table, effects)
    table = table.with_columns(reasons=pl.concat_list("reasons", labels_where(conditions)))
    return table.with_columns(status=_status(), severity=_severity(profile))


def _against_specs(table: pl.DataFrame, calibration: Calibration) -> pl.DataFrame:
    profile = calibration.profile
    table = table.with_columns(risk_series(table, calibration))
    conditions = {}
    for view in views_with_spec(table, profile):
        is_out = view.is_out_as_measured | view.is_out_as_predicted
        conditions[Reason.OUT_OF_SPEC.label(view.name)] = pl.Series(is_out)
        conditions[Reason.NEAR_SPEC.label(view.name)] = pl.Series(_is_near_spec(view) & ~is_out)
    reasons = pl.concat_list("reasons", labels_where(conditions))
    return table.with_columns(out_as_measured(table, profile), reasons=reasons)


def views_with_spec(table: pl.DataFrame, profile: Profile) -> list[MeasurementView]:
    return [
        MeasurementView(table, profile, name) for name, each in profile.measurements.items() if each.has_spec
    ]


def out_of_spec(table: pl.DataFrame, profile: Profile) -> Bools | None:
    """As measured. None if nothing has a spec."""
    views = views_with_spec(table, profile)
    return np.asarray(np.any([view.is_out_as_measured for view in views], axis=0)) if views else None


def out_as_measured(table: pl.DataFrame, profile: Profile) -> pl.Expr:
    conditions = {view.name: pl.Series(view.is_out_as_measured) for view in views_with_spec(table, profile)}
    return labels_where(conditions).alias(OUT_AS_MEASURED)


def _is_near_spec(view: MeasurementView) -> Bools:
    """Many sites can add up to a high risk, though the interval of none crosses a limit."""
    interval_crosses = (view.lower < view.lower_spec) | (view.upper > view.upper_spec)
    is_open = np.isnan(view.measured) & ~view.lacks_some_sites[:, None]
    return np.asarray(np.any(is_open & interval_crosses, axis=1) | (view.risk >= NEAR_RISK))


def _is_mispredicted(view: MeasurementView, target: Target, far_site: float) -> pl.Series:
    too_far = pl.Series(view.error > view.max_error)
    if not target.classes:
        has_jumped = site_rms(view.raw_residual) > view.max_raw_error
        return too_far | pl.Series(has_jumped | (site_surprise(view, far_site).max(axis=1) > 1))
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
    """That of the worst reason, plus a fraction that breaks ties by u, novelty and risk."""
    excess = worst_u_over_threshold(profile).fill_null(0) + pl.col("novelty").fill_null(0)
    excess += pl.col("risk").fill_null(0) / NEAR_RISK
    return worst_severity() + excess / (1 + excess)
