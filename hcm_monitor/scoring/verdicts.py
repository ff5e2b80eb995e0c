"""From issued predictions and whatever was measured, to the verdict on each wafer.

Each wafer's chance of being out of spec, from its predictions and whatever was measured.

What the readings of a faulty gauge may still say about a spec.
"""

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.calibration.risk import ClassOdds, Slack, site_surprise
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import repeated, with_series
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.metrics import site_rms
from hcm_monitor.stats.risk import Crossings, Scenarios
from hcm_monitor.table import limits
from hcm_monitor.table.columns import (
    OUT_AS_MEASURED,
    columns_of,
    each_measurement,
    measured_columns,
)
from hcm_monitor.table.reasons import Reason, labels_where, with_labels, worst_severities
from hcm_monitor.table.views import MeasurementView


@dataclass(frozen=True)
class _Risk:
    """Of one measurement."""

    chance: Floats  # 0 where there is no limit, and NaN for a wafer that is neither predicted nor measured
    has_limit: Bools
    crossings: Crossings | None  # None for a class


def risk_series(views: list[MeasurementView], rows: int, calibration: Calibration) -> list[pl.Series]:
    """That of each measurement, and of any. Null where there is no spec, or nothing to go by."""
    profile = calibration.profile
    odds = calibration.odds
    assert odds is not None, "only a summary leaves them out"
    scenarios = odds.scenarios(profile)
    risks = {}
    for view in views:
        name = view.name
        if name in scenarios:
            risks[view.columns.risk] = _of_number(view, scenarios[name], odds.wafers[name], odds.slack[name])
        elif name in odds.classes:
            risks[view.columns.risk] = _of_class(view, odds.classes[name], calibration.wafers)

    unknown = np.full(rows, np.nan)
    chances = {columns.risk: unknown for columns in each_measurement(profile)}
    chances |= {column: np.where(risk.has_limit, risk.chance, np.nan) for column, risk in risks.items()}
    chances["risk"] = _of_any(list(risks.values())) if risks else unknown
    return [pl.Series(column, values, nan_to_null=True) for column, values in chances.items()]


def _of_number(view: MeasurementView, scenarios: Scenarios, past_wafers: int, slack: Slack) -> _Risk:
    centre = view.best_known if view.settings.derivation else view.completed
    sigma = (view.sigma * np.sqrt(1 - view.share_measured))[:, None]
    is_open = np.isnan(view.measured) & view.has_limit

    def room(distance: Floats, more: float) -> Floats:
        distance /= np.fmax(sigma, 1e-30)
        distance += more
        distance[np.isnan(distance) | ~is_open] = np.inf
        return distance

    above = scenarios.crossings(room(view.upper_spec - centre, slack.upper), past_wafers)
    below = scenarios.mirrored.crossings(room(centre - view.reachable_lower_spec, slack.lower), past_wafers)
    either = above | below
    chance = np.where((is_open & np.isnan(centre)).any(1), np.nan, either.chance)
    has_limit = np.asarray(view.has_limit.any(1))
    return _Risk(np.where(view.is_out_as_measured, 1, chance), has_limit, either)


def _of_class(view: MeasurementView, by_predicted: dict[str, ClassOdds], past_wafers: int) -> _Risk:
    # This stands for a class that was never predicted at calibration.
    chance = view.is_rejected(view.predicted_class) / 2
    for predicted, odds in by_predicted.items():
        rows = view.predicted_class.eq_missing(predicted).to_numpy()
        chance[rows] = 0
        for label, shares in odds.shares.items():
            is_rejected = limits.rejects(view.table, view.profile, view.name, label)
            chance += rows * is_rejected * np.interp(np.nan_to_num(view.u), odds.u, shares)
    has_limit = view.has_limit[:, 0]
    least = 1 / (2 * past_wafers + 2)  # only a measurement is certain
    chance = chance.clip(least, 1 - least) * has_limit
    chance[has_limit & view.predicted_class.is_null().to_numpy()] = np.nan
    is_measured = view.measured_class.is_not_null().to_numpy()
    return _Risk(np.where(is_measured, view.is_out_as_measured, chance), has_limit, None)


def _of_any(risks: list[_Risk]) -> Floats:
    """Numbers share their scenarios, and so their ties. A class is taken to be independent of the rest."""
    apart = [risk.chance for risk in risks if risk.crossings is None]
    if numbers := [risk.crossings for risk in risks if risk.crossings is not None]:
        apart.append(reduce(operator.or_, numbers).chance)
    each = np.array([risk.chance for risk in risks])
    chance = np.maximum(1 - np.prod(1 - np.array(apart), axis=0), each.max(0))  # NaN if one is unknown
    chance[(each == 1).any(0)] = 1
    return np.where(np.any([risk.has_limit for risk in risks], axis=0), chance, np.nan)


_EVEN_CHANCE = 0.5


@dataclass(frozen=True)
class Suspicion:
    """Each is by measurement, but for `is_gross`."""

    to_measure_again: dict[str, Bools]
    likely_out: dict[str, Bools]  # once the shift is taken out
    is_gross: Bools  # out of spec on a stuck gauge; or even if a shift is nothing, or twice what it seems

    def with_risks(self, table: pl.DataFrame, effects: AlertEffects) -> pl.DataFrame:
        """A prediction's risk is too low where the corrected reading is out of spec."""
        for name, rows in self.likely_out.items():
            risks = [columns_of(effects.profile, name).risk, "risk"]
            least = pl.when(pl.Series(rows)).then(_EVEN_CHANCE)
            table = table.with_columns(pl.max_horizontal(risk, least).alias(risk) for risk in risks)
        return table


def suspicion_of(table: pl.DataFrame, effects: AlertEffects) -> Suspicion:
    is_gross = np.zeros(table.height, dtype=bool)
    stuck = effects.stuck(table)
    for name, rows in stuck.items():  # a gauge repeats itself at the end of its range too
        is_gross |= rows & MeasurementView(table, effects.profile, name).is_out_as_measured
    stuck = {name: rows & ~is_gross for name, rows in stuck.items()}
    misread = effects.misread(table, accepted_too=True)
    if not misread:
        return Suspicion(stuck, {}, is_gross)

    unaccepted = effects.misread(table)
    tables = [table, effects.corrected(table), effects.corrected(table, times=2)]
    doubtful = {}
    likely_out = {}
    for name, rows in misread.items():
        as_read, corrected, twice = (
            MeasurementView(each, effects.profile, name).is_out_as_measured for each in tables
        )
        is_gross |= rows & as_read & corrected & twice
        likely_out[name] = rows & corrected
        doubtful[name] = (rows & corrected & ~as_read) | (unaccepted.get(name, False) & as_read)
    again = stuck | {name: (rows & ~is_gross) | stuck.get(name, False) for name, rows in doubtful.items()}
    return Suspicion(again, likely_out, is_gross)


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
