"""From a table of out-of-sample predictions to a whole calibration.

The limits on novelty and u that leave the promised share of healthy lots, or wafers, unflagged.

Checks on specs, tolerances and minimums that will not do what their author meant.
"""

import difflib
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import (
    Calibration,
    Effect,
    MeasurementLimits,
    Points,
    SettingLot,
    Source,
    thresholds,
)
from hcm_monitor.calibration.risk import fit_far_site, fit_odds
from hcm_monitor.errors import HcmError, check_excluded_lots
from hcm_monitor.profile import ByContext, Measurement, Profile, exceeds, fold
from hcm_monitor.stats import Bools, Floats, Ints, metrics
from hcm_monitor.stats.conformal import (
    Intervals,
    conformal_quantile,
    fit_intervals,
    joint_limits,
    lot_maxima,
    needed,
    outliers,
)
from hcm_monitor.table.columns import UNPRECEDENTED, columns_of, lot_codes
from hcm_monitor.table.limits import deciding_column
from hcm_monitor.table.quality import assess, count_misses, defined
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount, counted

_USUAL_PERCENTILE = 95
_FEWEST_LISTED = 3  # lots that set the limits
_MOST_LISTED = 10
_ROUGH_LOTS = 10


@dataclass(frozen=True)
class Promise:
    percentile: float
    limits: dict[str, float]  # by column: `novelty`, and u where some wafer has no tolerance
    setting_lots: list[SettingLot]
    notes: list[str]


def keep_promise(table: pl.DataFrame, profile: Profile) -> Promise:
    """`table` is out of sample."""
    per_lot = profile.calibration.per == "lot"

    def size(rows: pl.DataFrame) -> int:
        return rows["lot"].n_unique() if per_lot else rows.height

    percentile = _percentile(profile, size(table))
    # What training never saw is flagged outright, and uses up part of the allowance.
    is_flagged = pl.col(UNPRECEDENTED).any().over("lot") if per_lot else pl.col(UNPRECEDENTED)
    ordinary = table.filter(~is_flagged)
    if 2 * size(ordinary) < size(table):
        ordinary = table
    level = min(1.0, percentile / 100 * size(table) / size(ordinary))

    columns = ["novelty"]
    columns += [columns_of(profile, name).u for name, m in profile.measurements.items() if _needs_limit(m)]
    scores = ordinary.select(columns).to_numpy()
    worst = lot_maxima(scores, lot_codes(ordinary))  # (lots, columns)
    limits, joint_scores = joint_limits(worst, level)
    if not per_lot:
        limits = np.array([conformal_quantile(column, level) for column in scores.T])

    listed = int(np.clip((1 - level) * len(worst) + 1, _FEWEST_LISTED, _MOST_LISTED))
    lots = ordinary["lot"].unique().sort()
    highest = np.argsort(-joint_scores)[:listed].tolist()
    is_outlier = outliers(worst)
    # An outlier lifts its own limit with it, so it need not be its lot's score that is nearest to one.
    nearness = np.where(is_outlier, np.inf, worst / limits)
    setting_lots = [_setting_lot(lots[at], worst[at], worst, nearness[at], columns) for at in highest]
    return Promise(
        percentile=percentile,
        limits=dict(zip(columns, limits.tolist(), strict=True)),
        setting_lots=setting_lots,
        notes=_notes(profile, percentile, size(table)) + _outlier_notes(lots, worst, is_outlier, columns),
    )


def _needs_limit(measurement: Measurement) -> bool:
    tolerance = measurement.tolerance
    return tolerance is None or (isinstance(tolerance, ByContext) and tolerance.default is None)


def _setting_lot(lot: str, own: Floats, worst: Floats, nearness: Floats, columns: list[str]) -> SettingLot:
    nearest = int(nearness.argmax())
    typical = float(np.median(worst[:, nearest]))
    return SettingLot(lot=lot, score=columns[nearest], value=float(own[nearest]), typical=typical)


def _outlier_notes(lots: pl.Series, worst: Floats, is_outlier: Bools, columns: list[str]) -> list[str]:
    """One for each score that has outliers."""
    notes = []
    for column, values, is_out in zip(columns, worst.T, is_outlier.T, strict=True):
        count = int(is_out.sum())
        if not count:
            continue
        highest = np.argsort(-values)[: min(count, _MOST_LISTED)].tolist()
        named = ", ".join(f"{lots[at]} ({amount(values[at])})" for at in highest)
        options = " ".join(f"--exclude-lot {shlex.quote(lots[at])}" for at in highest)
        notes.append(
            f"In {column}, the other lots stay within {amount(values[~is_out].max())}, and "
            f"{counted(count, 'lot')} stood far above them: {named}. "
            f"An excursion can blind that limit; if this was one, use {options}."
        )
    return notes


def _percentile(profile: Profile, count: int) -> float:
    """The one asked for, or else the highest that `count` lots or wafers allow, up to the usual one."""
    asked = profile.calibration.percentile
    highest = math.floor(100 * count / (count + 1))
    if asked is None:
        return min(highest, _USUAL_PERCENTILE)
    fewest = needed(asked / 100)
    if count >= fewest:
        return asked
    remedies = ["give logs with more", f"ask for --percentile {highest} or less", "set a --tolerance"]
    if profile.calibration.per == "lot":
        remedies.append("use --per wafer")
    raise HcmError(
        f"Percentile {asked:g} needs {fewest} calibration {profile.calibration.per}s, and there are {count}.",
        f"You can {', '.join(remedies[:-1])}, or {remedies[-1]}.",
    )


def _notes(profile: Profile, percentile: float, count: int) -> list[str]:
    units = f"{profile.calibration.per}s"
    usually_needed = needed(_USUAL_PERCENTILE / 100)
    notes = []
    if profile.calibration.percentile is None and percentile < _USUAL_PERCENTILE:
        notes.append(
            f"Only {count} calibration {units}, so the percentile is {percentile}; "
            f"{_USUAL_PERCENTILE} needs {usually_needed} {units}."
        )
    if units == "lots" and count < 2 * usually_needed:
        notes.append(
            "With so few lots the worst one sets the thresholds. If it was an excursion, use --exclude-lot."
        )
    if units == "lots" and count < _ROUGH_LOTS:
        notes.append("Below ten lots the percentile is rough: twice as many healthy lots may be flagged.")
    return notes


_TOO_TIGHT = 0.2  # the share of wafers from which a tolerance gets a note
_MOST_BELOW_MINIMUM = 0.05  # of the measured wafers: a few may be faulty records


def tolerance_notes(views: list[MeasurementView]) -> list[str]:
    notes = []
    for view in views:
        share = np.mean(view.u > view.tolerance)
        if share > _TOO_TIGHT:
            text = f"The tolerance of {view.name} flags {share:.0%} of wafers"
            notes.append(f"{text}: the model is seldom that accurate.")
    return notes


def check_minimum(view: MeasurementView) -> None:
    """Refuses a stated minimum that many wafers are below, since it would hide such wafers' risk."""
    is_below = exceeds(view.minimum, view.measured).any(1)
    if is_below.sum() > _MOST_BELOW_MINIMUM * len(view):
        raise HcmError(
            f"{is_below.sum():,} of {len(view):,} measured wafers have a {view.name} below its minimum "
            f"of {view.minimum:g}, down to {np.nanmin(view.measured):g}.",
            "Correct or remove `minimum` in the profile. List a value that means no reading under `missing`.",
        )


def reject_notes(views: list[MeasurementView]) -> list[str]:
    """One for each class whose spec rejects a label that no wafer has."""
    notes = []
    for view in [view for view in views if view.kind.is_class]:
        seen = view.measured_class.drop_nulls().unique().sort().to_list()
        rejected = dict.fromkeys(label for limits in view.settings.all_limits for label in limits.reject)
        unmatched = [_with_nearest(label, seen) for label in rejected if fold(label) not in map(fold, seen)]
        if unmatched:
            text = f"The spec of {view.name} rejects a class that no calibration wafer has"
            notes.append(f"{text}: {', '.join(unmatched)}. Only a measurement can find it.")
    return notes


def unmatched_context_notes(table: pl.DataFrame, profile: Profile) -> list[str]:
    """One for each spec or tolerance that is keyed by a context value which no wafer has."""
    notes = []
    for name, measurement in profile.measurements.items():
        for key, setting in measurement.by_context.items():
            seen = table[deciding_column(setting.by, profile)].drop_nulls().unique().sort().to_list()
            unmatched = [_with_nearest(value, seen) for value in setting.values if value not in seen]
            if unmatched:
                text = f"The {key} of {name} names a {setting.by} that no calibration wafer has"
                notes.append(f"{text}: {', '.join(unmatched)}.")
    return notes


def _with_nearest(value: str, seen: list[str]) -> str:
    spelled = {fold(other): other for other in seen}
    nearest = difflib.get_close_matches(fold(value), spelled, n=1, cutoff=0)
    return f"{value!r} (the nearest is {spelled[nearest[0]]!r})" if nearest else repr(value)


_POINTS = 600
_U_FLOOR = 0.25  # of the median u: error over u would explode where u happens to be near zero
_PREDICTED_WELL = 0.99  # the share of healthy lots that have no mispredicted wafer


def _without_lots(table: pl.DataFrame, lots: Sequence[str]) -> pl.DataFrame:
    check_excluded_lots(lots, table["lot"].unique(), "among those to calibrate on")
    table = table.filter(~pl.col("lot").is_in(list(lots)))
    if table.is_empty():
        raise HcmError("No wafer is left to calibrate on.", "Give other logs, or exclude fewer lots.")
    return table


def calibrate_table(
    table: pl.DataFrame,
    *,
    profile: Profile,
    base_profile: Profile,
    notes: list[str],
    excluded_lots: Sequence[str],
    source: Source,
    weights_hash: str,
) -> Calibration:
    notes = notes + unmatched_context_notes(table, profile)
    table = _without_lots(table, excluded_lots)
    promise = keep_promise(table, profile)
    views = [MeasurementView(table, profile, name) for name in profile.measurements]

    doubted = (table[UNPRECEDENTED] | (table["novelty"] > promise.limits["novelty"])).to_numpy()
    for view in views:
        doubted = doubted | (view.u > thresholds(view, promise.limits.get(view.columns.u)))
    lots = table["lot"].n_unique()
    doubted_lots = table["lot"].filter(doubted).n_unique()
    per_lot = profile.calibration.per == "lot"
    limits = {view.name: _limits(view, promise.limits.get(view.columns.u), doubted) for view in views}
    return Calibration(
        weights_hash=weights_hash,
        calibrated_at=datetime.now(UTC).isoformat(timespec="seconds"),
        source=source,
        profile=profile,
        base_profile=base_profile,
        lots=lots,
        wafers=table.height,
        percentile=promise.percentile,
        novelty_limit=promise.limits["novelty"],
        measurements=limits,
        chance_rate=1 - promise.percentile / 100 if per_lot else doubted_lots / lots,
        flagged_lots=doubted_lots,
        setting_lots=promise.setting_lots,
        excluded_lots=list(excluded_lots),
        notes=promise.notes + tolerance_notes(views) + reject_notes(views) + notes,
        odds=fit_odds(table, profile, {name: own.intervals for name, own in limits.items()}),
    )


def _limits(every_wafer: MeasurementView, threshold: float | None, doubted: Bools) -> MeasurementLimits:
    view = every_wafer.with_sound_labels()
    coverage = view.profile.calibration.coverage
    if len(view) < needed(coverage):
        raise HcmError(
            f"{coverage:.0%} intervals need {needed(coverage)} measured wafers, "
            f"and {view.name} has {len(view)}.",
            "Give logs with more measurements (--metrology, if they are apart), or no logs at all.",
        )
    check_minimum(view)
    if view.kind.is_class:
        intervals = Intervals(floor=0, temperature=1, site_factors=np.empty(0))
        level = view.error
    else:
        intervals = fit_intervals(view.residual, view.sigma, coverage)
        level = metrics.site_mean(view.residual) / intervals.sigma(view.sigma)
    lot = lot_codes(view.table)
    u_floor = max(_U_FLOOR * float(np.median(view.u)), 1e-12)
    worst_ratios = lot_maxima(view.error / np.maximum(view.u, u_floor), lot)
    return MeasurementLimits(
        threshold=threshold,
        sigma_floor=intervals.floor,
        temperature=intervals.temperature,
        site_factors=intervals.site_factors.tolist(),
        u_floor=u_floor,
        error_ratio=conformal_quantile(worst_ratios, _PREDICTED_WELL),
        far_site=fit_far_site(view, intervals),
        level_spread=max(float(np.sqrt(np.mean(level**2))), 1e-6),
        lot_share=_lot_share(level, lot),
        quality=assess(every_wafer),
        outcome=_effect(view, threshold, doubted[~np.isnan(every_wafer.baseline)]),
        points=_points(view),
    )


def _lot_share(level: Floats, lot: Ints) -> float:
    """The correlation between two wafers of one lot; a half if no lot has two."""
    sizes = np.bincount(lot)
    pairs = np.sum(sizes * (sizes - 1))
    squares = np.sum(level**2)
    if not pairs or not squares:
        return 0.5
    lot_sums = np.bincount(lot, level)
    covariance = (np.sum(lot_sums**2) - squares) / pairs
    variance = squares / len(level)
    return float(np.clip(covariance / variance, 0.05, 1))


def _effect(view: MeasurementView, threshold: float | None, doubted: Bools) -> Effect:
    uncertain = view.u > thresholds(view, threshold)
    undoubted = view.table.with_columns(view.error_series).filter(~doubted)
    error = view.error
    return Effect(
        flagged_share=float(uncertain.mean()),
        flagged_error_share=defined(error[uncertain].sum() / error.sum()) if error.any() else None,
        unflagged_over_tolerance=count_misses(undoubted.lazy(), view.profile, view.name).share,
    )


def _points(view: MeasurementView) -> Points:
    rows = np.random.default_rng(0).permutation(len(view))[:_POINTS]

    def short(values: Floats) -> list[float]:
        return [float(f"{value:.4g}") for value in values[rows]]

    return Points(u=short(view.u), error=short(view.error))
