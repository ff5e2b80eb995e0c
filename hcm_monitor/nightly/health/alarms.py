"""The tests on one measurement's residuals. Each counts lots, since a lot's wafers move together."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration, MeasurementLimits
from hcm_monitor.calibration.restating import is_current
from hcm_monitor.method import Floats
from hcm_monitor.table.kinds import kind_of

# Every night tests each measurement again, so one test must be very strict.
SURE = 4.6  # standard errors
FEWEST_LOTS = 5
_RECENT_WAFERS = 300
_LONGER_WINDOWS = (50, 100)  # lots: 300 wafers can be 12 lots, too few to prove any but a gross fault


@dataclass(frozen=True)
class Alarm:
    remedy: Literal["recalibrate", "retrain"]
    text: str


def alarms_of(residuals: pl.DataFrame, calibration: Calibration, name: str) -> list[Alarm]:
    """Of the first test that fails, since errors that grow lower the coverage too."""
    profile = calibration.profile
    limits = calibration.measurements[name]
    if kind_of(profile.measurements[name]).is_class:
        mistakes = _windows(residuals, pl.col("error").mean())
        return _first(_more_mistakes(rates, limits.quality.error, name) for rates in mistakes)
    current = residuals.filter(is_current(pl.col("restatable"), calibration))
    errors = _windows(residuals, pl.col("error_over_u").median())
    coverages = _windows(current, pl.col("raw_covered").mean())
    grown = _first(_grown_errors(error_over_u, limits, name) for error_over_u in errors)
    return grown or _first(
        _low_coverage(covered, profile.calibration.coverage, name) for covered in coverages
    )


def _windows(residuals: pl.DataFrame, figure: pl.Expr) -> list[Floats]:
    """A figure for each lot of the recent wafers; then for more lots, if those wafers fill only a few."""
    if residuals.is_empty():
        return []
    recent = _by_lot(residuals.tail(_RECENT_WAFERS), figure)
    every_lot = _by_lot(residuals, figure)
    return [recent, *(every_lot[-lots:] for lots in _LONGER_WINDOWS if lots > len(recent))]


def _by_lot(residuals: pl.DataFrame, figure: pl.Expr) -> Floats:
    return residuals.group_by("lot", maintain_order=True).agg(figure=figure)["figure"].to_numpy()


def _first(findings: Iterable[list[Alarm]]) -> list[Alarm]:
    return next((alarms for alarms in findings if alarms), [])


def _is_clear(excess_by_lot: Floats, *, at_least: float, spread: float) -> bool:
    """Whether the mean is large enough to matter, and too large for chance. `spread` is one lot's."""
    by_chance = SURE * spread / np.sqrt(len(excess_by_lot))
    return bool(excess_by_lot.mean() > max(at_least, by_chance))


def _more_mistakes(rates: Floats, usual: float, name: str) -> list[Alarm]:
    if not _is_clear(rates - usual, at_least=max(0.05, usual / 2), spread=np.sqrt(usual * (1 - usual))):
        return []
    text = f"{name} is wrong for {rates.mean():.0%} of wafers, against {usual:.0%} at calibration."
    return [Alarm("retrain", text)]


def _grown_errors(error_over_u: Floats, limits: MeasurementLimits, name: str) -> list[Alarm]:
    at_calibration = np.array(limits.points["error"]) / np.maximum(limits.points["u"], limits.u_floor)
    usual = max(float(np.median(at_calibration)), 1e-9)
    log_growth = np.log((error_over_u / usual).clip(1 / 5, 5))  # one bad lot is not a trend
    if not _is_clear(log_growth, at_least=np.log(2), spread=0.8):
        return []
    text = f"Errors in {name} are {np.exp(log_growth.mean()):.1f} times what they were at calibration."
    return [Alarm("retrain", text)]


def _low_coverage(covered: Floats, promised: float, name: str) -> list[Alarm]:
    if not _is_clear(promised - covered, at_least=0.08, spread=np.sqrt(promised * (1 - promised))):
        return []
    text = f"As calibrated, the {promised:.0%} intervals of {name} cover only {covered.mean():.0%}."
    return [Alarm("recalibrate", text)]
