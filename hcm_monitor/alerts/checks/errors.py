"""Errors that have grown, or intervals that cover too little. Each test counts lots, and not wafers."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from hcm_monitor.alerts.health import SURE, are_enough
from hcm_monitor.alerts.observations import Observations
from hcm_monitor.alerts.records import Alert
from hcm_monitor.calibration.record import MeasurementLimits
from hcm_monitor.stats import Floats
from hcm_monitor.table.columns import kind_of

KINDS = ("more_mistakes", "grown_errors", "low_coverage")
_RECENT_WAFERS = 300
_LONGER_WINDOWS = (50, 100)  # lots: 300 wafers can be 12 lots, too few to prove any but a gross fault


def check(seen: Observations) -> Iterator[Alert]:
    """For each measurement the first test that fails, since errors that grow lower the coverage too."""
    for name, residuals in seen.residuals.items():
        if are_enough(residuals) and (alert := next(_failed_tests(residuals, name, seen), None)):
            yield alert


def is_over(alert: Alert, seen: Observations) -> bool:
    (name,) = alert.subjects
    return name not in seen.residuals or are_enough(seen.residuals[name])


def _failed_tests(residuals: pl.DataFrame, name: str, seen: Observations) -> Iterator[Alert]:
    limits = seen.model.calibration.measurements[name]
    if kind_of(seen.profile.measurements[name]).is_class:
        for rates in _windows(residuals, pl.col("error").mean()):
            yield from _more_mistakes(rates, limits.quality.error, name)
        return
    for error_over_u in _windows(residuals, pl.col("error_over_u").median()):
        yield from _grown_errors(error_over_u, limits, name)
    # No calibration has promised anything for a new tool or product.
    for covered in _windows(
        residuals.filter("is_known_context").drop_nulls("raw_covered"), pl.col("raw_covered").mean()
    ):
        yield from _low_coverage(covered, seen.profile.calibration.coverage, name)


def _windows(residuals: pl.DataFrame, figure: pl.Expr) -> list[Floats]:
    """A figure for each lot of the recent wafers; then for more lots, if those wafers fill only a few."""
    if residuals.is_empty():
        return []
    recent = _by_lot(residuals.tail(_RECENT_WAFERS), figure)
    if len(recent) >= max(_LONGER_WINDOWS):
        return [recent]
    every_lot = _by_lot(residuals, figure)
    return [recent, *(every_lot[-lots:] for lots in _LONGER_WINDOWS if lots > len(recent))]


def _by_lot(residuals: pl.DataFrame, figure: pl.Expr) -> Floats:
    return residuals.group_by("lot", maintain_order=True).agg(figure=figure)["figure"].to_numpy()


def _is_clear(excess_by_lot: Floats, *, at_least: float, spread: float) -> bool:
    """Whether the mean is large enough to matter, and too large for chance. `spread` is one lot's."""
    by_chance = SURE * spread / np.sqrt(len(excess_by_lot))
    return bool(excess_by_lot.mean() > max(at_least, by_chance))


def _more_mistakes(rates: Floats, usual: float, name: str) -> Iterator[Alert]:
    if _is_clear(rates - usual, at_least=max(0.05, usual / 2), spread=np.sqrt(usual * (1 - usual))):
        text = f"{name} is wrong for {rates.mean():.0%} of wafers, against {usual:.0%} at calibration."
        yield Alert("more_mistakes", text, "retrain", subjects=[name])


def _grown_errors(error_over_u: Floats, limits: MeasurementLimits, name: str) -> Iterator[Alert]:
    at_calibration = np.array(limits.points["error"]) / np.maximum(limits.points["u"], limits.u_floor)
    usual = max(float(np.median(at_calibration)), 1e-9)
    log_growth = np.log((error_over_u / usual).clip(1 / 5, 5))  # one bad lot is not a trend
    if _is_clear(log_growth, at_least=np.log(2), spread=0.8):
        text = f"Errors in {name} are {np.exp(log_growth.mean()):.1f} times what they were at calibration."
        yield Alert("grown_errors", text, "retrain", subjects=[name])


def _low_coverage(covered: Floats, promised: float, name: str) -> Iterator[Alert]:
    if _is_clear(promised - covered, at_least=0.08, spread=np.sqrt(promised * (1 - promised))):
        text = f"As calibrated, the {promised:.0%} intervals of {name} cover only {covered.mean():.0%}."
        yield Alert("low_coverage", text, "recalibrate", subjects=[name])
