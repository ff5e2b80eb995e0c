"""The tests on one measurement's residuals. Each counts lots, since a lot's wafers move together."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration, MeasurementLimits
from hcm_monitor.calibration.restating import is_current
from hcm_monitor.method import Floats
from hcm_monitor.nightly.health.residuals import grouping_columns
from hcm_monitor.profile import Profile
from hcm_monitor.table.kinds import kind_of

# Every night tests each tool, product and measurement again, so one test must be very strict.
SURE = 4.6  # standard errors
FEWEST_LOTS = 5
_RECENT_WAFERS = 300
_LONGER_WINDOWS = (50, 100)  # lots: 300 wafers can be 12 lots, too few to prove any but a gross fault
_LOT_WINDOWS = (5, 10, 20, 40)
_SMALLEST_STEP = 0.6  # standard deviations of a wafer's mean residual
_MOST_STEPS = 3
_MOST_CONTEXT_VALUES = 200
_WHOLE_LINE = "the whole line"


@dataclass(frozen=True)
class Alarm:
    remedy: Literal["recalibrate", "retrain"]
    text: str


@dataclass(frozen=True, order=True)
class _Step:
    """A shift in the residuals of the latest lots."""

    sureness: float = 0.0  # standard errors
    size: float = 0.0  # in the measurement's unit
    lots: int = 0


def alarms_of(residuals: pl.DataFrame, calibration: Calibration, name: str) -> list[Alarm]:
    """Of the first test that fails: a step also makes errors grow, and that lowers the coverage."""
    profile = calibration.profile
    limits = calibration.measurements[name]
    if kind_of(profile.measurements[name]).is_class:
        mistakes = _windows(residuals, pl.col("error").mean())
        return _first(_more_mistakes(rates, limits.quality.error, name) for rates in mistakes)
    current = residuals.filter(is_current(pl.col("restatable"), calibration))
    errors = _windows(residuals, pl.col("error_over_u").median())
    coverages = _windows(current, pl.col("raw_covered").mean())
    return (
        _steps(current, limits, profile, name)
        or _first(_grown_errors(error_over_u, limits, name) for error_over_u in errors)
        or _first(_low_coverage(covered, profile.calibration.coverage, name) for covered in coverages)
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


def _steps(residuals: pl.DataFrame, limits: MeasurementLimits, profile: Profile, name: str) -> list[Alarm]:
    """Name the surest step, set its wafers aside, and look again: one tool is not blamed on a product."""
    alarms: list[Alarm] = []
    while residuals.height and len(alarms) < _MOST_STEPS:
        scopes = _scopes(residuals, profile)
        steps = {scope: _surest_step(residuals.filter(rows), limits) for scope, rows in scopes.items()}
        scope = max(steps, key=lambda each: steps[each].sureness)
        if steps[scope].sureness < SURE:
            break
        elsewhere = _surest_step(residuals.filter(~scopes[scope]), limits)
        if steps[_WHOLE_LINE].sureness >= SURE and _moved_along(elsewhere, steps[scope]):
            scope = _WHOLE_LINE
        alarms.append(_step_alarm(steps[scope], scope, name, profile.measurements[name].unit))
        residuals = residuals.filter(~scopes[scope])
    return alarms


def _scopes(residuals: pl.DataFrame, profile: Profile) -> dict[str, pl.Expr]:
    """The rows of each context value, and of the whole line, by their name in a message."""
    scopes = {}
    for name, column in grouping_columns(profile).items():
        counts = residuals[column].drop_nulls().value_counts(sort=True)
        for value in counts[column].head(_MOST_CONTEXT_VALUES).sort():
            scopes[f"{name} {value}"] = pl.col(column).eq_missing(value)
    scopes[_WHOLE_LINE] = pl.lit(True)
    return scopes


def _surest_step(residuals: pl.DataFrame, limits: MeasurementLimits) -> _Step:
    by_lot = residuals.group_by("lot", maintain_order=True)
    lots = by_lot.agg(pl.col("raw_z", "raw_bias").mean(), wafers=pl.len())
    surest = _Step()
    if lots.height < FEWEST_LOTS:
        return surest
    for window in _LOT_WINDOWS:
        latest = lots.tail(window)
        z = latest["raw_z"].to_numpy()
        if abs(np.median(z)) <= _SMALLEST_STEP:
            continue
        spread = np.sqrt(limits.lot_share + (1 - limits.lot_share) / latest["wafers"].to_numpy())
        evidence = (z / spread).clip(-3, 3)  # one bad lot is not a step
        step = _Step(
            sureness=float(abs(evidence.sum()) / np.sqrt(len(z))),
            size=float(np.median(latest["raw_bias"].to_numpy())),
            lots=len(z),
        )
        surest = max(surest, step)
    return surest


def _moved_along(others: _Step, step: _Step) -> bool:
    """Whether the other wafers went the same way, and over half as far."""
    return others.sureness > 3 and others.size * step.size > 0.5 * step.size**2


def _step_alarm(step: _Step, scope: str, name: str, unit: str) -> Alarm:
    size = f"{abs(step.size):.2g} {unit}".rstrip()
    side = "above" if step.size > 0 else "below"
    text = (
        f"On {scope}, {name} measures {size} {side} its prediction over the last {step.lots} measured lots."
    )
    return Alarm("retrain", text)
