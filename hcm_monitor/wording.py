"""Words that are alike in the terminal, the reports and messages."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

MAX_QUOTED = 60  # characters of a name or a cell that a message shows
FORMULA_START = r"[=+\-@\t\r]"  # Excel runs a cell that starts with one of these
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def as_text(text: str) -> str:
    """Escape control characters, with which a name could move the cursor or forge a line."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    plural = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural}"


def listed(texts: Sequence[str], most: int | None = 4) -> str:
    """List the first few, whole, and say how many more there are."""
    shown = ", ".join(texts[:most])
    return f"{shown} and {len(texts) - most:,} more" if most and len(texts) > most else shown


def some(names: Iterable[object], most: int = 5) -> str:
    """List the first few names, for a message."""
    return listed([str(name)[:MAX_QUOTED] for name in names], most)


def moment(time: datetime | str | None) -> str:
    """Format a time to the minute."""
    return "" if time is None else str(time).replace("T", " ")[:16]


def amount(value: float | None, unit: str = "") -> str:
    """Write an error or a threshold to three significant figures."""
    if value is None:
        return "-"
    digits = f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return f"{digits} {unit}".rstrip()


def decimals_for(noise: float) -> int | None:
    """Count the decimals down to the second significant figure of `noise`. None if it needs an exponent."""
    return max(0, 1 - math.floor(math.log10(noise))) if 1e-5 <= noise < 1e9 else None


def rounded(value: float | None, noise: float, unit: str = "", sign: str = "") -> str:
    """Format a value to the second significant figure of `noise`, which is all that is resolved."""
    if value is None or not math.isfinite(value):
        return "-"
    decimals = decimals_for(noise)
    if decimals is not None and abs(value) < 1e12:
        text = f"{round(value, decimals) + 0.0:{sign},.{decimals}f}"  # adding zero turns -0.0 into 0.0
    else:
        text = f"{value:{sign}.6g}"
    return f"{text} {unit}".rstrip()


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:.1%}" if 0 < share < 0.095 else f"{share:.0%}"


def ppm(rate: float, unit: str = "ppm") -> str:
    """Write a rate in parts per million, to three significant figures."""
    return f"{float(f'{rate:.3g}'):,.0f} {unit}".rstrip()


def coefficient(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def what_to_do(lots_by_action: Mapping[str, int], lots: int) -> str:
    """Sum up the actions, as in "Hold 2 of 40 lots, measure 5, review 1". Empty if there are none."""
    steps = [f"{action} {count:,}" for action, count in lots_by_action.items() if count and action != "none"]
    if steps:
        steps[0] = f"{steps[0].capitalize()} of {counted(lots, 'lot')}"
    return ", ".join(steps)


def could_not_score(unscored: int, wafers: int, held_lots: int) -> str:
    """Say how many wafers could not be scored, after any lots to hold."""
    failure = f"Could not score {unscored:,} of {counted(wafers, 'wafer')}"
    return f"Hold {counted(held_lots, 'lot')}. {failure}" if held_lots else failure


def chance(risk: float) -> str:
    """Write a predicted risk, which is never shown as certain."""
    if risk < 0.001:
        return ppm(float(f"{1e6 * risk:.1g}")) if risk >= 1e-6 else "under 1 ppm"
    return "over 99%" if risk > 0.99 else percent(risk)


def risk_in_words(risk: float | None) -> str:
    """Write a risk. Only a measurement makes it exactly 0 or 1."""
    if risk is None:
        return "unknown"
    return f"{risk:.0%}, as measured" if risk in (0, 1) else chance(risk)


def expected(wafers: float | None, unrated: int = 0) -> str:
    """Write a sum of risks, which leaves out `unrated` wafers."""
    if wafers is None or (unrated and wafers < 0.1):
        return "unknown"
    if wafers < 0.1:
        return f"{wafers:.1g}" if wafers >= 0.0001 else "under 0.0001"
    number = f"{wafers:,.1f}" if wafers < 100 else f"{wafers:,.0f}"
    return f"at least {number}" if unrated else number
