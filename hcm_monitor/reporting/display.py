"""Values as a reader should see them: no more digits than a measurement resolves."""

import math
from datetime import datetime

import polars as pl

from hcm_monitor.model.facts import Period
from hcm_monitor.profile import Limits, Measurement
from hcm_monitor.profile.words import setting_in_words
from hcm_monitor.table.kinds import kind_of

WAFER_NAME = pl.format("lot {}, wafer {}", pl.col("lot").fill_null("?"), pl.col("wafer").fill_null("?"))


def decimals_for(noise: float) -> int | None:
    """Those that reach its second significant figure. None where only an exponent will do."""
    return max(0, 1 - math.floor(math.log10(noise))) if 1e-5 <= noise < 1e9 else None


def rounded(value: float | None, noise: float, unit: str = "") -> str:
    """To the second significant figure of `noise`."""
    if value is None or not math.isfinite(value):
        return "-"
    decimals = decimals_for(noise)
    if decimals is not None and abs(value) < 1e12:
        text = f"{round(value, decimals) + 0.0:,.{decimals}f}"  # adding zero turns -0.0 into 0.0
    else:
        text = f"{value:.6g}"
    return f"{text} {unit}".rstrip()


def error_in_words(error: float | None, measurement: Measurement) -> str:
    return kind_of(measurement).error_in_words(error, measurement.unit)


def moment(time: datetime | str | None) -> str:
    """To the minute."""
    return "" if time is None else str(time).replace("T", " ")[:16]


def period(times: Period) -> str:
    first = moment(times.first)
    last = moment(times.last)
    if first.endswith(" 00:00") and last.endswith(" 00:00"):  # the logs have dates alone
        first = first.removesuffix(" 00:00")
        last = last.removesuffix(" 00:00")
    return first if first == last else f"{first} to {last}"


def spec_between(lower: float | None, upper: float | None, unit: str) -> str:
    return (
        "none"
        if lower is None and upper is None
        else setting_in_words(Limits(lower=lower, upper=upper), unit)
    )


def health_in_words(verdict: str) -> str:
    words = {"healthy": "healthy", "recalibrate": "needs recalibrating", "retrain": "needs retraining"}
    return words.get(verdict, "too few measurements to tell")
