"""Values as a reader should see them: no more digits than a measurement resolves."""

import math
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from hcm_monitor.nightly.verdicts import SEVERITY
from hcm_monitor.profile import ByContext, Limits
from hcm_monitor.wording import amount, percent


def rounded(value: float | None, noise: float, unit: str = "") -> str:
    """To the second significant figure of `noise`."""
    if value is None or not math.isfinite(value):
        return "-"
    if 1e-5 <= noise < 1e9 and abs(value) < 1e12:
        decimals = max(0, 1 - math.floor(math.log10(noise)))
        text = f"{round(value, decimals) + 0.0:,.{decimals}f}"  # adding zero turns -0.0 into 0.0
    else:
        text = f"{value:.6g}"
    return f"{text} {unit}".rstrip()


def error_in_words(error: float | None, unit: str, is_class: bool) -> str:
    return f"{percent(error)} wrong" if is_class and error is not None else amount(error, unit)


def moment(time: datetime | str | None) -> str:
    return "" if time is None else str(time).replace("T", " ")[:16]


def period(times: dict[str, Any]) -> str:
    first, last = moment(times["first"]), moment(times["last"])
    if first.endswith(" 00:00") and last.endswith(" 00:00"):
        first, last = first[:10], last[:10]
    return first if first == last else f"{first} to {last}"


def some(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def worst_first(reasons: Sequence[str]) -> list[str]:
    return sorted(reasons, key=lambda reason: -SEVERITY[reason.partition(":")[0]])


def setting_in_words(setting: Any, unit: str) -> str:
    """A spec or a tolerance, which can differ by context."""
    if isinstance(setting, ByContext):
        each = [f"{value}: {setting_in_words(own, unit)}" for value, own in setting.values.items()]
        return f"by {setting.by}. {some(each, 8)}; others: {setting_in_words(setting.default, unit)}"
    if not isinstance(setting, Limits):
        return "none" if setting is None else f"{setting:.10g} {unit}".rstrip()
    if setting.lower is None:
        return "none" if setting.upper is None else f"at most {setting_in_words(setting.upper, unit)}"
    if setting.upper is None:
        return f"at least {setting_in_words(setting.lower, unit)}"
    return f"{setting.lower:.10g} to {setting_in_words(setting.upper, unit)}"
