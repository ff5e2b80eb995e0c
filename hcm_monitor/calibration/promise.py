"""The limits on novelty and u that leave the promised share of healthy lots, or wafers, unflagged."""

import math
import shlex
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import SettingLot
from hcm_monitor.errors import HcmError
from hcm_monitor.method import Bools, Floats
from hcm_monitor.method.thresholds import conformal_quantile, joint_limits, lot_maxima, needed, outliers
from hcm_monitor.profile import ByContext, Measurement, Profile
from hcm_monitor.table.columns import UNPRECEDENTED, columns_of, lot_codes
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
