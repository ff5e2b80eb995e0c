"""From reported predictions and whatever was measured, to each wafer's risk, reasons and action."""

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.calibration.record import Calibration, ClassOdds, Slack, site_surprise
from hcm_monitor.disposition.records import ACTIONS
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import repeated, with_series
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.conformal import Crossings, ResampledErrors
from hcm_monitor.stats.metrics import site_rms
from hcm_monitor.table import limits
from hcm_monitor.table.columns import (
    OUT_AS_MEASURED,
    columns_of,
    context_columns,
    each_measurement,
    measured_columns,
    risk_columns,
)
from hcm_monitor.table.reasons import (
    Reason,
    has_label,
    has_reason,
    labels_where,
    with_labels,
    worst_severities,
)
from hcm_monitor.table.views import MeasurementView, views_of

NEAR_RISK = 0.1  # many sites can add up to this, though the interval of none crosses a limit
HOLD_RISK = 0.9
_EVEN_CHANCE = 0.5
_STATUSES = pl.Series("status", ["unflagged", "flagged", "unscored"])
# Added to the severity of a lot whose every wafer is flagged. Such a lot outranks a worse kind of flag on
# one wafer, unless that is out of spec.
_WHOLE_LOT = 3


def judge(
    table: pl.DataFrame, calibration: Calibration, targets: dict[str, Target], effects: AlertEffects
) -> pl.DataFrame:
    """Add errors, risks, the reasons that depend on specs, measurements and alerts, status and severity.

    A faulty gauge's readings stay in the table, and count against a spec only if they are grossly out.
    """
    profile = calibration.profile
    faulty = _faulty_readings(table, effects)
    trusted = effects.trusted(table, but_for=faulty.is_gross)
    corrected = effects.corrected(trusted)
    as_read = views_of(table, profile)  # views cache their arrays, so they are shared where they can be
    as_trusted = as_read if trusted is table else views_of(trusted, profile)
    as_corrected = as_trusted if corrected is trusted else views_of(corrected, profile)

    conditions = {}
    for view in as_corrected:
        is_far = _is_mispredicted(view, targets[view.name], calibration.measurements[view.name].far_site)
        conditions[Reason.MISPREDICTED.label(view.name)] = is_far
    held = effects.held(trusted)
    conditions |= {Reason.SHIFTED.label(name): rows for name, rows in held.items()}
    for name, rows in effects.after_bad_lots(trusted).items():
        conditions[Reason.FOLLOWS_BAD_LOT.label(name)] = rows & ~held[name] if name in held else rows
    conditions |= {Reason.SUSPECT_READING.label(name): rows for name, rows in faulty.to_repeat.items()}

    judged = _against_specs(as_trusted, calibration)
    for name, rows in faulty.likely_out.items():  # for which the prediction's risk is too low
        least = pl.when(pl.Series(rows)).then(_EVEN_CHANCE)
        risks = [columns_of(profile, name).risk, "risk"]
        judged = judged.with_columns(pl.max_horizontal(risk, least).alias(risk) for risk in risks)
    if trusted is not table:
        judged = with_series(judged, table[:, list(measured_columns(profile).values())])
    errors = [view.error_series for view in as_read]
    reasons = with_labels(judged["reasons"], conditions)
    return with_series(judged, [*errors, reasons, *_status_and_severity(judged, reasons, profile)])


def where_uncertain(table: pl.DataFrame, profile: Profile) -> dict[str, Bools]:
    """Find, by label, the predictions whose u is over its threshold."""
    views = views_of(table, profile)
    return {Reason.UNCERTAIN.label(view.name): view.u > view.threshold for view in views}


def as_if_unmeasured(table: pl.DataFrame, calibration: Calibration) -> pl.DataFrame:
    """Add to predictions the risks and reasons that the specs give before any measurement."""
    nothing = [
        repeated(None, table[predicted].dtype, table.height, measured)
        for columns in each_measurement(calibration.profile)
        for predicted, measured in zip(columns.pred, columns.measured, strict=True)
    ]
    return _against_specs(views_of(with_series(table, nothing), calibration.profile), calibration)


def _against_specs(every_view: list[MeasurementView], calibration: Calibration) -> pl.DataFrame:
    """Add to the views' table what the specs say of it."""
    views = [view for view in every_view if view.settings.has_spec]
    table = every_view[0].table
    table = with_series(table, _risk_series(views, table.height, calibration))
    conditions = {}
    for view in views:
        is_out = view.is_out_as_measured | view.is_out_as_predicted
        is_near = table[view.columns.risk].to_numpy() >= NEAR_RISK
        if not calibration.profile.sampling.escapes:  # or else the target says which lower risks matter
            is_open = np.isnan(view.measured) & ~view.lacks_some_sites[:, None]
            is_near |= np.any(is_open & view.interval_crosses_spec, axis=1)
        conditions[Reason.OUT_OF_SPEC.label(view.name)] = is_out
        conditions[Reason.NEAR_SPEC.label(view.name)] = is_near & ~is_out
    return with_series(table, [_found_out(views, table.height), with_labels(table["reasons"], conditions)])


def views_with_spec(table: pl.DataFrame, profile: Profile) -> list[MeasurementView]:
    return [view for view in views_of(table, profile) if view.settings.has_spec]


def out_of_spec(table: pl.DataFrame, profile: Profile) -> Bools | None:
    """Say which wafers were measured out of any spec. None if nothing has one."""
    views = views_with_spec(table, profile)
    return np.asarray(np.any([view.is_out_as_measured for view in views], axis=0)) if views else None


def out_as_measured(table: pl.DataFrame, profile: Profile) -> pl.Series:
    return _found_out(views_with_spec(table, profile), table.height)


def _found_out(views: list[MeasurementView], rows: int) -> pl.Series:
    return labels_where({view.name: view.is_out_as_measured for view in views}, rows).alias(OUT_AS_MEASURED)


def _is_mispredicted(view: MeasurementView, target: Target, far_site: float) -> Bools:
    too_far = view.error > view.max_error
    if np.isnan(view.error).all():
        return too_far
    if not target.classes:
        has_stepped = site_rms(view.raw_residual) > view.max_raw_error
        return np.asarray(too_far | has_stepped | (site_surprise(view, far_site).max(axis=1) > 1))
    is_known_class = view.measured_class.is_in(target.classes).fill_null(True).to_numpy()
    return np.asarray(too_far | ((view.error > 0) & ~is_known_class))


def _status_and_severity(table: pl.DataFrame, reasons: pl.Series, profile: Profile) -> list[pl.Series]:
    """Give both columns. A severity is the worst reason's, plus a fraction by u, novelty and risk."""
    worst = worst_severities(reasons)
    status = (worst > 0).astype(np.intp)
    if status.any():
        status += reasons.list.contains(Reason.BAD_DATA.label()).to_numpy()
    nearness = np.fmax.reduce([view.u / view.threshold for view in views_of(table, profile)])
    excess = np.nansum([nearness, table["novelty"].to_numpy(), table["risk"].to_numpy() / NEAR_RISK], axis=0)
    return [_STATUSES[status], pl.Series("severity", worst + excess / (1 + excess))]


@dataclass(frozen=True)
class _FaultyReadings:
    """What the readings of a stuck or shifted gauge may still say about a spec."""

    to_repeat: dict[str, Bools]  # by measurement
    likely_out: dict[str, Bools]  # likewise, once the shift is taken out
    is_gross: Bools  # out of spec on a stuck gauge; or even if a shift is nothing, or twice what it seems


def _faulty_readings(table: pl.DataFrame, effects: AlertEffects) -> _FaultyReadings:
    def is_out(wafers: pl.DataFrame, name: str) -> Bools:
        return MeasurementView(wafers, effects.profile, name).is_out_as_measured

    is_gross = np.zeros(table.height, dtype=bool)
    to_repeat = effects.stuck(table)
    for name, rows in to_repeat.items():  # a gauge repeats itself at the end of its range too
        is_gross |= rows & is_out(table, name)
    to_repeat = {name: rows & ~is_gross for name, rows in to_repeat.items()}
    misread = effects.misread(table, accepted_too=True)
    if not misread:
        return _FaultyReadings(to_repeat, {}, is_gross)

    unaccepted = effects.misread(table)
    tables = [table, effects.corrected(table), effects.corrected(table, times=2)]
    unclear = {}
    likely_out = {}
    for name, rows in misread.items():
        as_read, corrected, twice = (is_out(each, name) for each in tables)
        is_gross |= rows & as_read & corrected & twice
        likely_out[name] = rows & corrected
        unclear[name] = (rows & corrected & ~as_read) | (unaccepted.get(name, False) & as_read)
    for name, rows in unclear.items():
        to_repeat[name] = (rows & ~is_gross) | to_repeat.get(name, False)
    return _FaultyReadings(to_repeat, likely_out, is_gross)


# Risks.


@dataclass(frozen=True)
class _Risk:
    """The chance of being out of spec in one measurement."""

    chance: Floats  # 0 where there is no limit, and NaN for a wafer that is neither predicted nor measured
    has_limit: Bools
    crossings: Crossings | None  # None for a class


def _risk_series(views: list[MeasurementView], rows: int, calibration: Calibration) -> list[pl.Series]:
    """Give the risk in each measurement, and in any. Null where there is no spec, or nothing to go by."""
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


def _of_number(view: MeasurementView, scenarios: ResampledErrors, past_wafers: int, slack: Slack) -> _Risk:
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
    """Combine risks. Numbers share their resampled errors, and so correlate; a class is independent."""
    apart = [risk.chance for risk in risks if risk.crossings is None]
    if numbers := [risk.crossings for risk in risks if risk.crossings is not None]:
        apart.append(reduce(operator.or_, numbers).chance)
    each = np.array([risk.chance for risk in risks])
    chance = np.maximum(1 - np.prod(1 - np.array(apart), axis=0), each.max(0))  # NaN if one is unknown
    chance[(each == 1).any(0)] = 1
    return np.where(np.any([risk.has_limit for risk in risks], axis=0), chance, np.nan)


# Actions, as expressions on a table of judged wafers.


def known_risk(profile: Profile) -> pl.Expr:
    """Give a wafer's risk. If that of one measurement is unknown, the others' still set a floor."""
    return pl.max_horizontal(risk_columns(profile))


def is_surely_out(profile: Profile) -> pl.Expr:
    return (pl.col(OUT_AS_MEASURED).list.len() > 0) | (known_risk(profile) >= HOLD_RISK).fill_null(False)


def holds_its_lot(profile: Profile) -> pl.Expr:
    return is_surely_out(profile) | has_reason(Reason.SHIFTED)


def verdicts_differ(one: pl.DataFrame, other: pl.DataFrame, profile: Profile) -> pl.Series:
    """Compare two tables of wafers, row for row, in all that people must be told of again if it changes."""
    if one.is_empty():  # as for a new lot, where the query would only cost time
        return pl.Series(dtype=pl.Boolean)
    lists = pl.col("reasons", OUT_AS_MEASURED).list.sort()
    verdict = pl.struct(lists, holds=is_surely_out(profile), is_open=is_open(profile))
    return one.select(verdict).to_series() != other.select(verdict).to_series()


def is_open(profile: Profile) -> pl.Expr:
    """Test whether measuring a wafer could settle a flag. A warning takes one site, and a spec all."""
    names = [name for name, each in profile.measurements.items() if each.columns]
    gauged = {name: columns_of(profile, name).is_measured for name in names}
    questions = [(pl.col("reasons").list.len() > 0) & ~pl.any_horizontal(gauged.values())]
    questions += map(has_reason, (Reason.SHIFTED, Reason.SUSPECT_READING, Reason.FOLLOWS_BAD_LOT))
    for name in profile.measurements:
        has_result = pl.all_horizontal(gauged[source] for source in profile.sources(name) or [name])
        questions.append(has_label(Reason.UNCERTAIN.label(name)) & ~has_result)
        may_be_out = has_label(Reason.NEAR_SPEC.label(name)) | has_label(Reason.OUT_OF_SPEC.label(name))
        questions.append(may_be_out & ~pl.col(OUT_AS_MEASURED).list.contains(pl.lit(name)))
    return pl.any_horizontal(questions)


def wafer_action(profile: Profile) -> pl.Expr:
    """Give the action that a wafer calls for by itself, whatever stood against it before."""
    return (
        pl.when(holds_its_lot(profile))
        .then(pl.lit("hold"))
        .when(is_open(profile))
        .then(pl.lit("measure"))
        .when(pl.col("status") != "unflagged")
        .then(pl.lit("review"))
        .otherwise(pl.lit("none"))
    ).cast(pl.Enum(ACTIONS))


def of_specs(profile: Profile) -> list[pl.Expr]:
    """Aggregate wafers into the last columns of a table of lots."""
    risk = known_risk(profile)
    return [
        wafer_action(profile).min().cast(pl.String).alias("action"),
        pl.when(risk.count() > 0).then(risk.sum()).alias("expected_out"),
        pl.col("risk").null_count().alias("unrated_wafers"),
        pl.col(OUT_AS_MEASURED).explode().drop_nulls().unique().sort(),
    ]


def judge_lots(wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Make the table of lots. One is flagged if any of its wafers is flagged or unscored."""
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
        *of_specs(profile),
    )


def lot_urgency() -> pl.Expr:
    """Rank a table of lots: by action, and then by severity."""
    steps = {action: step for step, action in enumerate(reversed(ACTIONS))}
    severity = pl.col("severity")
    return pl.col("action").replace_strict(steps, return_dtype=pl.Float64) + severity / (1 + severity)
