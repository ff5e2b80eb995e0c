"""Values as a reader should see them: no more digits than a measurement resolves."""

import math
from collections.abc import Sequence
from datetime import datetime

import polars as pl

from hcm_monitor.model.facts import Period
from hcm_monitor.profile import ByContext, Limits, Measurement, SpecLimits
from hcm_monitor.table.kinds import kind_of

Setting = float | Limits | ByContext[float] | ByContext[SpecLimits] | None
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


def listed(texts: Sequence[str], most: int = 4) -> str:
    """The first few, whole, and how many more there are."""
    shown = ", ".join(texts[:most])
    return f"{shown} and {len(texts) - most:,} more" if len(texts) > most else shown


def setting_in_words(setting: Setting, unit: str) -> str:
    """A spec or a tolerance, which can differ by context."""
    if setting is None:
        return "none"
    if isinstance(setting, ByContext):
        each = [f"{value}: {setting_in_words(own, unit)}" for value, own in setting.values.items()]
        return f"by {setting.by}. {listed(each, 8)}; others: {setting_in_words(setting.default, unit)}"
    if not isinstance(setting, Limits):
        return f"{setting:.10g} {unit}".rstrip()
    if isinstance(setting, SpecLimits) and setting.reject:
        return f"rejects {listed(setting.reject)}"
    if setting.lower is None:
        return "none" if setting.upper is None else f"at most {setting_in_words(setting.upper, unit)}"
    if setting.upper is None:
        return f"at least {setting_in_words(setting.lower, unit)}"
    return f"{setting.lower:.10g} to {setting_in_words(setting.upper, unit)}"


def specs_in_words(measurement: Measurement) -> list[str]:
    """Its own, and then its zones'."""
    specs = {"": measurement.spec} | {f"{name}: ": zone.spec for name, zone in measurement.zones.items()}
    return [label + setting_in_words(spec, measurement.unit) for label, spec in specs.items() if spec]


def spec_between(lower: float | None, upper: float | None, unit: str) -> str:
    return (
        "none"
        if lower is None and upper is None
        else setting_in_words(Limits(lower=lower, upper=upper), unit)
    )


def health_in_words(verdict: str) -> str:
    words = {"healthy": "healthy", "recalibrate": "needs recalibrating", "retrain": "needs retraining"}
    return words.get(verdict, "too few measurements to tell")
