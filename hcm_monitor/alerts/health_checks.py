"""Checks on the model: its errors, intervals, flags and risks. Each test counts lots, and not wafers."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from hcm_monitor.alerts.health import are_enough
from hcm_monitor.alerts.observations import SLOW_GAUGE, Observations
from hcm_monitor.alerts.records import Alert
from hcm_monitor.stats import Floats
from hcm_monitor.table.columns import columns_of, kind_of
from hcm_monitor.wording import ppm

KINDS = (
    "more_mistakes",
    "grown_errors",
    "low_coverage",
    "flag_rate",
    "underestimated_risk",
    "escapes_found",
    "escapes_expected",
)
_SIGNIFICANT = 4.6  # standard errors. Every run tests each measurement again, so one test must be strict
_RECENT_WAFERS = 300
_LONGER_WINDOWS = (50, 100)  # lots: 300 wafers can be 12 lots, too few to prove any but a gross fault
_FEWEST_LOTS = 10  # for a flag rate
_SMALLEST_EXCESS = 0.15  # of the lots, likewise
_MOST_NAMED = 3
_RETRAIN = "Measure more wafers, and run `hcm-monitor retrain`."
_RECALIBRATE = "Run `hcm-monitor calibrate` with recent logs."
_WITHOUT_RESULTS = ("quiet_metrology", "quiet_gauge", "unmeasured_context", "stuck_gauge")


def grown_errors(seen: Observations) -> Iterator[Alert]:
    """Name each measurement's first test that fails, since errors that grow lower the coverage too."""
    for name, residuals in seen.residuals.items():
        if are_enough(residuals) and (alert := _first_failed_test(residuals, name, seen)):
            yield alert


def has_enough_results(alert: Alert, seen: Observations) -> bool:
    (name,) = alert.subjects
    return name not in seen.residuals or are_enough(seen.residuals[name])


def _first_failed_test(residuals: pl.DataFrame, name: str, seen: Observations) -> Alert | None:
    limits = seen.model.calibration.measurements[name]
    if kind_of(seen.profile.measurements[name]).is_class:
        usual = limits.quality.error
        for rates in _windows(residuals, pl.col("error").mean()):
            if _is_significant(rates - usual, at_least=max(0.05, usual / 2), sd=np.sqrt(usual * (1 - usual))):
                text = f"The model gets {name} wrong on {rates.mean():.0%} of recent wafers."
                text += f" In training it was {usual:.0%}. {_RETRAIN}"
                return Alert("more_mistakes", text, "retrain", subjects=[name])
        return None

    at_calibration = np.array(limits.points["error"]) / np.maximum(limits.points["u"], limits.u_floor)
    usual = max(float(np.median(at_calibration)), 1e-9)
    for error_over_u in _windows(residuals, pl.col("error_over_u").median()):
        log_growth = np.log((error_over_u / usual).clip(1 / 5, 5))  # one bad lot is not a trend
        if _is_significant(log_growth, at_least=np.log(2), sd=0.8):
            growth = np.exp(log_growth.mean())
            text = f"The model's errors in {name} are {growth:.1f} times as large as in training. {_RETRAIN}"
            return Alert("grown_errors", text, "retrain", subjects=[name])

    promised = seen.profile.calibration.coverage  # but not for a new tool or product
    familiar = residuals.filter("is_known_context").drop_nulls("raw_covered")
    for covered in _windows(familiar, pl.col("raw_covered").mean()):
        if _is_significant(promised - covered, at_least=0.08, sd=np.sqrt(promised * (1 - promised))):
            text = (
                f"The predicted intervals of {name} are too narrow: they hold {covered.mean():.0%} "
                f"of the results, and should hold {promised:.0%}. {_RECALIBRATE}"
            )
            return Alert("low_coverage", text, "recalibrate", subjects=[name])
    return None


def _windows(residuals: pl.DataFrame, figure: pl.Expr) -> list[Floats]:
    """Give a figure for each lot of the recent wafers; then for more lots, if those fill only a few."""

    def by_lot(wafers: pl.DataFrame) -> Floats:
        return wafers.group_by("lot", maintain_order=True).agg(figure=figure)["figure"].to_numpy()

    if residuals.is_empty():
        return []
    recent = by_lot(residuals.tail(_RECENT_WAFERS))
    every_lot = by_lot(residuals)
    return [recent, *(every_lot[-lots:] for lots in _LONGER_WINDOWS if lots > len(recent))]


def _is_significant(excess_by_lot: Floats, *, at_least: float, sd: float) -> bool:
    """Tell whether the mean is large enough to matter, and too large for chance. `sd` is one lot's."""
    return bool(excess_by_lot.mean() > max(at_least, _SIGNIFICANT * sd / np.sqrt(len(excess_by_lot))))


def flag_rate(seen: Observations) -> Iterator[Alert]:
    """Look for far more uncertain or unfamiliar lots than promised. This needs no measurement."""
    rate = seen.flag_rate
    if rate.lots < _FEWEST_LOTS:
        return
    variance = rate.expected * (1 - rate.expected)
    standard_error = np.sqrt(variance * (1 / rate.lots + 1 / seen.model.calibration.lots))
    if rate.observed - rate.expected <= max(_SMALLEST_EXCESS, _SIGNIFICANT * standard_error):
        return
    text = (
        f"The model was unsure of {rate.observed:.0%} of the last {rate.lots} lots, "
        f"against the usual {rate.expected:.0%}."
    )
    if drifted := ", ".join(each.input for each in seen.drifted_inputs[:_MOST_NAMED]):
        text += f" These inputs have moved since training: {drifted}. If that is intended, retrain the model."
        yield Alert("flag_rate", text, "retrain")
    else:
        yield Alert("flag_rate", f"{text} {_RECALIBRATE}", "recalibrate")


def underestimated_risk(seen: Observations) -> Iterator[Alert]:
    """Look for far more unflagged wafers out of spec than their risks allow."""
    risks = seen.risk_check
    if risks.is_alarming:
        text = f"The model underestimates the risk. {risks.in_words} Measure more, and find the cause."
        yield Alert("underestimated_risk", text, "recalibrate")


def escapes(seen: Observations) -> Iterator[Alert]:
    """Look for more out-of-spec wafers that leave unmeasured than the escape target allows."""
    sampling = seen.sampling
    if sampling is None:
        return
    target = f"the target of {ppm(sampling.target_ppm)}"
    if sampling.is_contradicted:
        text = (
            f"Wafers with a low risk are found out of spec too often for {target}. "
            f"The regular sample puts the escapes at {sampling.estimate_in_words}. "
            "More wafers are now listed to measure. Look for a cause that no input shows."
        )
        yield Alert("escapes_found", text, "blind_spot")
    elif sampling.is_missed:
        text = (
            f"Escapes are expected to be {ppm(sampling.expected_ppm)}, against {target}. Wafers that "
            "needed a result did not get one. "
            "Measure the whole list, raise --capacity, or allow more escapes."
        )
        yield Alert("escapes_expected", text, "blind_spot")


def unchecked_measurements(ongoing: list[Alert], seen: Observations) -> list[str]:
    """Name those whose results are too few, have stopped or are stuck, or are too old to speak for today."""
    without_results = {
        name
        for alert in ongoing
        if alert.kind in _WITHOUT_RESULTS and (alert.state != "fine" or alert.kind == "quiet_metrology")
        for name in alert.subjects
    }

    def is_stale(name: str) -> bool:
        is_measured = columns_of(seen.profile, name).is_measured
        newest = seen.measured.select(pl.col("time").filter(is_measured).max()).item()
        return bool(seen.now and newest and seen.now - newest > seen.pauses.results[name] + SLOW_GAUGE)

    return [
        name
        for name in seen.model.saved.model.targets
        if not are_enough(seen.residuals[name]) or name in without_results or is_stale(name)
    ]
