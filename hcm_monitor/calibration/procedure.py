"""From a table of held-out predictions to a calibration.

The limits on novelty and u leave the promised share of healthy lots, or wafers, unflagged. Notes tell of
specs and tolerances that will not do what their author meant.
"""

import difflib
import math
import shlex
from collections.abc import Iterator, Sequence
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
    fit_far_site,
    fit_odds,
    thresholds,
)
from hcm_monitor.errors import HcmError, check_excluded_lots
from hcm_monitor.profile import ByContext, Profile, exceeds, fold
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
from hcm_monitor.table.columns import HAS_NEW_CONDITION, columns_of, lot_codes
from hcm_monitor.table.limits import deciding_column
from hcm_monitor.table.quality import assess, count_misses, defined
from hcm_monitor.table.u_check import rounded
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount, counted

_USUAL_PERCENTILE = 95
_LISTED_LOTS = (3, 10)  # that set the limits
_ROUGH_LOTS = 10
_TOO_TIGHT = 0.2  # the share of wafers from which a tolerance gets a note
_MOST_BELOW_MINIMUM = 0.05  # of the measured wafers: a few may be faulty records
_U_FLOOR = 0.25  # of the median u: error over u would explode where u happens to be near zero
_PREDICTED_WELL = 0.99  # the share of healthy lots that have no mispredicted wafer
_CHART_POINTS = 600


@dataclass(frozen=True)
class _FlagLimits:
    percentile: float
    by_column: dict[str, float]  # `novelty`, and u where some wafer has no tolerance
    setting_lots: list[SettingLot]
    notes: list[str]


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
    """Set the thresholds, intervals and risks from wafers that were scored as new."""
    notes = [*notes, *_unmatched_context_notes(table, profile)]
    check_excluded_lots(excluded_lots, table["lot"].unique(), "among those to calibrate on")
    table = table.filter(~pl.col("lot").is_in(list(excluded_lots)))
    if table.is_empty():
        raise HcmError("No wafer is left to calibrate on.", "Give other logs, or exclude fewer lots.")
    flags = _flag_limits(table, profile)
    views = [MeasurementView(table, profile, name) for name in profile.measurements]

    is_flagged = (table[HAS_NEW_CONDITION] | (table["novelty"] > flags.by_column["novelty"])).to_numpy()
    for view in views:
        is_flagged = is_flagged | (view.u > thresholds(view, flags.by_column.get(view.columns.u)))
    lots = table["lot"].n_unique()
    flagged_lots = table["lot"].filter(is_flagged).n_unique()
    per_lot = profile.calibration.per == "lot"
    limits = {view.name: _limits(view, flags.by_column.get(view.columns.u), is_flagged) for view in views}
    return Calibration(
        weights_hash=weights_hash,
        calibrated_at=datetime.now(UTC).isoformat(timespec="seconds"),
        source=source,
        profile=profile,
        base_profile=base_profile,
        lots=lots,
        wafers=table.height,
        percentile=flags.percentile,
        novelty_limit=flags.by_column["novelty"],
        measurements=limits,
        chance_rate=1 - flags.percentile / 100 if per_lot else flagged_lots / lots,
        flagged_lots=flagged_lots,
        setting_lots=flags.setting_lots,
        excluded_lots=list(excluded_lots),
        notes=[*flags.notes, *_tolerance_notes(views), *_reject_notes(views), *notes],
        odds=fit_odds(table, profile, {name: own.intervals for name, own in limits.items()}),
    )


def _flag_limits(table: pl.DataFrame, profile: Profile) -> _FlagLimits:
    """Set the limits on novelty and u together, at the profile's percentile."""
    per_lot = profile.calibration.per == "lot"

    def size(rows: pl.DataFrame) -> int:
        return rows["lot"].n_unique() if per_lot else rows.height

    percentile, notes = _percentile(profile, size(table))
    # What training never saw is flagged outright, and uses up part of the allowance.
    is_flagged = pl.col(HAS_NEW_CONDITION).any().over("lot") if per_lot else pl.col(HAS_NEW_CONDITION)
    ordinary = table.filter(~is_flagged)
    if 2 * size(ordinary) < size(table):
        ordinary = table
    level = min(1.0, percentile / 100 * size(table) / size(ordinary))

    columns = ["novelty"]
    for name, measurement in profile.measurements.items():
        tolerance = measurement.tolerance
        if tolerance is None or (isinstance(tolerance, ByContext) and tolerance.default is None):
            columns.append(columns_of(profile, name).u)
    scores = ordinary.select(columns).to_numpy()
    worst = lot_maxima(scores, lot_codes(ordinary))  # (lots, columns)
    limits, joint_scores = joint_limits(worst, level)
    if not per_lot:
        limits = np.array([conformal_quantile(column, level) for column in scores.T])

    lots = ordinary["lot"].unique().sort()
    is_outlier = outliers(worst)
    # An outlier lifts its own limit with it, so it need not be its lot's score that is nearest to one.
    nearest = np.where(is_outlier, np.inf, worst / limits).argmax(1)
    listed = int(np.clip((1 - level) * len(worst) + 1, *_LISTED_LOTS))
    setting_lots = []
    for row in np.argsort(-joint_scores)[:listed].tolist():
        values = worst[:, nearest[row]]
        value = float(values[row])
        typical = float(np.median(values))
        setting_lots.append(
            SettingLot(lot=lots[row], score=columns[nearest[row]], value=value, typical=typical)
        )
    for column, values, is_out in zip(columns, worst.T, is_outlier.T, strict=True):
        if is_out.any():
            notes.append(_outlier_note(column, lots, values, is_out))
    return _FlagLimits(percentile, dict(zip(columns, limits.tolist(), strict=True)), setting_lots, notes)


def _percentile(profile: Profile, count: int) -> tuple[float, list[str]]:
    """Take the percentile asked for, or else the highest that `count` lots or wafers allow; with notes."""
    units = f"{profile.calibration.per}s"
    percentile = profile.calibration.percentile
    highest = math.floor(100 * count / (count + 1))
    usually_needed = needed(_USUAL_PERCENTILE / 100)
    notes = []
    if percentile is None:
        percentile = min(highest, _USUAL_PERCENTILE)
        if percentile < _USUAL_PERCENTILE:
            notes.append(
                f"Only {count} calibration {units}, so the percentile is {percentile}; "
                f"{_USUAL_PERCENTILE} needs {usually_needed} {units}."
            )
    elif count < (fewest := needed(percentile / 100)):
        remedies = ["give logs with more", f"ask for --percentile {highest} or less", "set a --tolerance"]
        if units == "lots":
            remedies.append("use --per wafer")
        cause = f"Percentile {percentile:g} needs {fewest} calibration {units}, and there are {count}."
        raise HcmError(cause, f"You can {', '.join(remedies[:-1])}, or {remedies[-1]}.")
    if units == "lots" and count < 2 * usually_needed:
        notes.append(
            "With so few lots the worst one sets the thresholds. If it was an excursion, use --exclude-lot."
        )
    if units == "lots" and count < _ROUGH_LOTS:
        notes.append("Below ten lots the percentile is rough: twice as many healthy lots may be flagged.")
    return percentile, notes


def _outlier_note(column: str, lots: pl.Series, values: Floats, is_outlier: Bools) -> str:
    count = int(is_outlier.sum())
    highest = np.argsort(-values)[: min(count, max(_LISTED_LOTS))].tolist()
    named = ", ".join(f"{lots[row]} ({amount(values[row])})" for row in highest)
    options = " ".join(f"--exclude-lot {shlex.quote(lots[row])}" for row in highest)
    return (
        f"In {column}, the other lots stay within {amount(values[~is_outlier].max())}, and "
        f"{counted(count, 'lot')} stood far above them: {named}. "
        f"An excursion can blind that limit; if this was one, use {options}."
    )


def _limits(every_wafer: MeasurementView, threshold: float | None, is_flagged: Bools) -> MeasurementLimits:
    """Fit one measurement's intervals, and the errors from which a measured wafer is mispredicted."""
    view = every_wafer.with_sound_labels()
    _check_measured(view)
    if view.kind.is_class:
        intervals = Intervals(floor=0, temperature=1, site_factors=np.empty(0))
        level = view.error
    else:
        intervals = fit_intervals(view.residual, view.sigma, view.profile.calibration.coverage)
        level = metrics.site_mean(view.residual) / intervals.sigma(view.sigma)
    lot = lot_codes(view.table)
    u_floor = max(_U_FLOOR * float(np.median(view.u)), 1e-12)
    worst_ratios = lot_maxima(view.error / np.maximum(view.u, u_floor), lot)
    charted = np.random.default_rng(0).permutation(len(view))[:_CHART_POINTS]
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
        outcome=_effect(view, threshold, is_flagged[~np.isnan(every_wafer.baseline)]),
        points=Points(u=rounded(view.u[charted]), error=rounded(view.error[charted])),
    )


def _check_measured(view: MeasurementView) -> None:
    """Refuse too few wafers, and a `minimum` that many are below, since it would hide their risk."""
    coverage = view.profile.calibration.coverage
    if len(view) < needed(coverage):
        raise HcmError(
            f"{coverage:.0%} intervals need {needed(coverage)} measured wafers, "
            f"and {view.name} has {len(view)}.",
            "Give logs with more measurements (--metrology, if they are apart), or no logs at all.",
        )
    below = exceeds(view.minimum, view.measured).any(1).sum()
    if below > _MOST_BELOW_MINIMUM * len(view):
        raise HcmError(
            f"{below:,} of {len(view):,} measured wafers have a {view.name} below its minimum "
            f"of {view.minimum:g}, down to {np.nanmin(view.measured):g}.",
            "Correct or remove `minimum` in the profile. List a value that means no reading under `missing`.",
        )


def _lot_share(level: Floats, lot: Ints) -> float:
    """Estimate the correlation between two wafers of one lot; a half if no lot has two."""
    sizes = np.bincount(lot)
    pairs = np.sum(sizes * (sizes - 1))
    squares = np.sum(level**2)
    if not pairs or not squares:
        return 0.5
    covariance = (np.sum(np.bincount(lot, level) ** 2) - squares) / pairs
    variance = squares / len(level)
    return float(np.clip(covariance / variance, 0.05, 1))


def _effect(view: MeasurementView, threshold: float | None, is_flagged: Bools) -> Effect:
    is_uncertain = view.u > thresholds(view, threshold)
    unflagged = view.table.with_columns(view.error_series).filter(~is_flagged)
    error = view.error
    return Effect(
        flagged_share=float(is_uncertain.mean()),
        flagged_error_share=defined(error[is_uncertain].sum() / error.sum()) if error.any() else None,
        unflagged_over_tolerance=count_misses(unflagged.lazy(), view.profile, view.name).share,
    )


def _tolerance_notes(views: list[MeasurementView]) -> Iterator[str]:
    for view in views:
        share = np.mean(view.u > view.tolerance)
        if share > _TOO_TIGHT:
            text = f"The allowed error (`tolerance`) of {view.name} flags {share:.0%} of wafers"
            yield f"{text}: the model is seldom that accurate."


def _reject_notes(views: list[MeasurementView]) -> Iterator[str]:
    for view in [view for view in views if view.kind.is_class]:
        seen = view.measured_class.drop_nulls().unique().sort().to_list()
        rejected = dict.fromkeys(label for limits in view.settings.all_limits for label in limits.reject)
        unmatched = [_with_nearest(label, seen) for label in rejected if fold(label) not in map(fold, seen)]
        if unmatched:
            text = f"The spec of {view.name} rejects a class that no calibration wafer has"
            yield f"{text}: {', '.join(unmatched)}. Only a measurement can find it."


def _unmatched_context_notes(table: pl.DataFrame, profile: Profile) -> Iterator[str]:
    for name, measurement in profile.measurements.items():
        for key, setting in measurement.by_context.items():
            seen = table[deciding_column(setting.by, profile)].drop_nulls().unique().sort().to_list()
            unmatched = [_with_nearest(value, seen) for value in setting.values if value not in seen]
            if unmatched:
                text = f"The {key} of {name} names a {setting.by} that no calibration wafer has"
                yield f"{text}: {', '.join(unmatched)}."


def _with_nearest(value: str, seen: list[str]) -> str:
    spelled = {fold(other): other for other in seen}
    nearest = difflib.get_close_matches(fold(value), spelled, n=1, cutoff=0)
    return f"{value!r} (the nearest is {spelled[nearest[0]]!r})" if nearest else repr(value)
