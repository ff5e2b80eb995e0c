"""From issued predictions and whatever was measured, to the verdict on each wafer."""

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.calibration.far_sites import site_surprise
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.logs.quick_frames import repeated, with_series
from hcm_monitor.method import Bools
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.risks import risk_series
from hcm_monitor.scoring.suspect_readings import suspicion_of
from hcm_monitor.table.columns import (
    OUT_AS_MEASURED,
    each_measurement,
    measured_columns,
)
from hcm_monitor.table.reasons import Reason, labels_where, with_labels, worst_severities
from hcm_monitor.table.views import MeasurementView

NEAR_RISK = 0.1  # many sites can add up to this, though the interval of none crosses a limit
_STATUSES = pl.Series("status", ["unflagged", "flagged", "unscored"])


def where_uncertain(table: pl.DataFrame, profile: Profile) -> dict[str, Bools]:
    """By label, in a table of issued predictions."""
    return {Reason.UNCERTAIN.label(view.name): view.u > view.threshold for view in _views(table, profile)}


def as_if_unmeasured(table: pl.DataFrame, calibration: Calibration) -> pl.DataFrame:
    """Issued predictions with their risks, and with the reasons that specs give before any measurement."""
    nothing = [
        repeated(None, table[predicted].dtype, table.height, measured)
        for columns in each_measurement(calibration.profile)
        for predicted, measured in zip(columns.pred, columns.measured, strict=True)
    ]
    return _against_specs(_views(with_series(table, nothing), calibration.profile), calibration)


def with_issued_risks(table: pl.DataFrame, calibration: Calibration) -> pl.DataFrame:
    risks = [columns.risk for columns in each_measurement(calibration.profile)]
    return with_series(table, as_if_unmeasured(table, calibration)[:, [*risks, "risk"]])


def judge(
    table: pl.DataFrame, calibration: Calibration, targets: dict[str, Target], effects: AlertEffects
) -> pl.DataFrame:
    """Adds errors, risks, the reasons that depend on specs, measurements and alerts, status and severity.

    A faulty gauge's readings stay in the table, and count against a spec only if they are grossly out.
    """
    profile = calibration.profile
    suspicion = suspicion_of(table, effects)
    trusted = effects.trusted(table, but_for=suspicion.is_gross)
    corrected = effects.corrected(trusted)
    as_read = _views(table, profile)
    as_trusted = as_read if trusted is table else _views(trusted, profile)
    as_corrected = as_trusted if corrected is trusted else _views(corrected, profile)
    conditions = {}
    for view in as_corrected:
        far_site = calibration.measurements[view.name].far_site
        conditions[Reason.MISPREDICTED.label(view.name)] = _is_mispredicted(
            view, targets[view.name], far_site
        )
    held = effects.held(trusted)
    conditions |= {Reason.SHIFTED.label(name): rows for name, rows in held.items()}
    for name, rows in effects.after_bad_lots(trusted).items():
        conditions[Reason.FOLLOWS_BAD_LOT.label(name)] = rows & ~held[name] if name in held else rows
    for name, rows in suspicion.to_measure_again.items():
        conditions[Reason.SUSPECT_READING.label(name)] = rows

    errors = [view.error_series for view in as_read]
    readings = (
        table[:, list(measured_columns(profile).values())].get_columns() if trusted is not table else []
    )
    table = suspicion.with_risks(_against_specs(as_trusted, calibration), effects)
    reasons = with_labels(table["reasons"], conditions)
    return with_series(table, [*readings, *errors, reasons, *_status_and_severity(table, reasons, profile)])


def _views(table: pl.DataFrame, profile: Profile) -> list[MeasurementView]:
    return [MeasurementView(table, profile, name) for name in profile.measurements]


def _against_specs(every_view: list[MeasurementView], calibration: Calibration) -> pl.DataFrame:
    """The views' table, with what the specs say of it."""
    views = [view for view in every_view if view.settings.has_spec]
    table = every_view[0].table
    table = with_series(table, risk_series(views, table.height, calibration))
    conditions = {}
    for view in views:
        is_out = view.is_out_as_measured | view.is_out_as_predicted
        is_near = table[view.columns.risk].to_numpy() >= NEAR_RISK
        if not calibration.profile.sampling.escapes:  # or else the target says which lower risks matter
            is_near |= _interval_crosses(view)
        conditions[Reason.OUT_OF_SPEC.label(view.name)] = is_out
        conditions[Reason.NEAR_SPEC.label(view.name)] = is_near & ~is_out
    return with_series(table, [_found_out(views, table.height), with_labels(table["reasons"], conditions)])


def views_with_spec(table: pl.DataFrame, profile: Profile) -> list[MeasurementView]:
    return [view for view in _views(table, profile) if view.settings.has_spec]


def out_of_spec(table: pl.DataFrame, profile: Profile) -> Bools | None:
    """As measured. None if nothing has a spec."""
    views = views_with_spec(table, profile)
    return np.asarray(np.any([view.is_out_as_measured for view in views], axis=0)) if views else None


def out_as_measured(table: pl.DataFrame, profile: Profile) -> pl.Series:
    return _found_out(views_with_spec(table, profile), table.height)


def _found_out(views: list[MeasurementView], rows: int) -> pl.Series:
    return labels_where({view.name: view.is_out_as_measured for view in views}, rows).alias(OUT_AS_MEASURED)


def _interval_crosses(view: MeasurementView) -> Bools:
    is_open = np.isnan(view.measured) & ~view.lacks_some_sites[:, None]
    return np.asarray(np.any(is_open & view.interval_crosses_spec, axis=1))


def _is_mispredicted(view: MeasurementView, target: Target, far_site: float) -> Bools:
    too_far = view.error > view.max_error
    if np.isnan(view.error).all():
        return too_far
    if not target.classes:
        has_jumped = site_rms(view.raw_residual) > view.max_raw_error
        return np.asarray(too_far | has_jumped | (site_surprise(view, far_site).max(axis=1) > 1))
    is_known_class = view.measured_class.is_in(target.classes).fill_null(True).to_numpy()
    return np.asarray(too_far | ((view.error > 0) & ~is_known_class))


def _status_and_severity(table: pl.DataFrame, reasons: pl.Series, profile: Profile) -> list[pl.Series]:
    """The severity is that of the worst reason, plus a fraction that breaks ties by u, novelty and risk."""
    worst = worst_severities(reasons)
    status = (worst > 0).astype(np.intp)
    if status.any():
        status += reasons.list.contains(Reason.BAD_DATA.label()).to_numpy()
    nearness = np.fmax.reduce([view.u / view.threshold for view in _views(table, profile)])
    excess = np.nansum([nearness, table["novelty"].to_numpy(), table["risk"].to_numpy() / NEAR_RISK], axis=0)
    return [_STATUSES[status], pl.Series("severity", worst + excess / (1 + excess))]
