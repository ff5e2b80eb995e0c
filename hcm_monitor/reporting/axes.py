"""A chart's axes: their range, their ticks, and how a value on them is said."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
from numpy.typing import ArrayLike

from hcm_monitor.method import Floats
from hcm_monitor.reporting.display import rounded
from hcm_monitor.wording import percent

EPOCH = datetime(1970, 1, 1)
DAY = 86400  # seconds
_MOST_STEPS = 6  # between the ticks of a number axis
_TIME_STEPS = (60, 300, 900, 1800, 3600, 7200, 10800, 21600, 43200, DAY, 2 * DAY, 7 * DAY, 14 * DAY)
_RESOLVED = 20  # a value is said to the second figure of this part of the axis


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    labels: dict[float, str]
    say: Callable[[float], str]  # a value, without its unit
    quantity: str = ""
    unit: str = ""

    def share(self, values: ArrayLike) -> Floats:
        """Of the way along it. A value beyond the axis lies at its edge."""
        share = (np.asarray(values, dtype=float) - self.low) / (self.high - self.low)
        return np.asarray(share.clip(0, 1))

    def in_words(self, value: float, up_to: float | None = None) -> str:
        text = self.say(value)
        if up_to is not None and self.say(up_to) != text:
            text += f" to {self.say(up_to)}"
        return f"{self.quantity} {text} {self.unit}".strip()


def _finite(*groups: ArrayLike) -> Floats:
    values = np.concatenate([np.asarray(group, dtype=float).ravel() for group in groups])
    return np.asarray(values[np.isfinite(values)])


def bulk(*groups: ArrayLike) -> Floats:
    """Without the few values so far out that the rest would shrink to a dot."""
    values = _finite(*groups)
    if len(values) < 10:
        return values
    low, high = np.quantile(values, [0.05, 0.95], method="nearest")
    return values[np.abs(values - (low + high) / 2) <= 6 * (high - low)] if high > low else values


def number_axis(quantity: str, *groups: ArrayLike, unit: str = "", is_share: bool = False) -> Axis:
    """Covers every value, with ticks at round numbers."""
    values = _finite(*groups)
    if not len(values):
        values = np.array([0.0, 1.0])
    least = float(values.min())
    most = float(values.max())
    is_flat = most - least <= 1e-12 * abs(most)
    margin = (0.1 * abs(most) or 1.0) if is_flat else 0.06 * (most - least)
    low = least - margin if least else 0.0
    high = most + margin
    power = 10.0 ** math.floor(math.log10((high - low) / _MOST_STEPS))
    round_steps = (power * factor for factor in (1, 2, 5, 10, 20))
    step = next(each for each in round_steps if (high - low) / each <= _MOST_STEPS)
    labels = {at: f"{100 * at:.6g}%" if is_share else f"{at:,.9g}" for at in _multiples(step, low, high)}
    title = f"{quantity} ({unit})" if quantity and unit else quantity or unit

    def say(value: float) -> str:
        return percent(value) if is_share else rounded(value, (high - low) / _RESOLVED)

    return Axis(title, low, high, labels, say, quantity, unit)


def count_axis(quantity: str, *groups: ArrayLike) -> Axis:
    """Its ticks are whole numbers."""
    axis = number_axis(quantity, 0, 3, *groups)
    labels = {at: label for at, label in axis.labels.items() if at == round(at)}
    return Axis(quantity, axis.low, axis.high, labels, lambda value: f"{round(value, 1):,.9g}", quantity)


def _multiples(step: float, low: float, high: float) -> list[float]:
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


def share_axis(quantity: str) -> Axis:
    return Axis(quantity, 0, 1, {at: f"{at:.0%}" for at in (0, 0.25, 0.5, 0.75, 1)}, percent, quantity)


def seconds_of(time: datetime) -> float:
    return (time - EPOCH).total_seconds()


def time_axis(seconds: ArrayLike, least_step: int = 0) -> Axis:
    values = _finite(seconds)
    margin = max(0.02 * float(np.ptp(values)), 60, least_step / 2)
    low = float(values.min()) - margin
    high = float(values.max()) + margin
    span = high - low
    steps = (step for step in _TIME_STEPS if step >= max(span / 5.4, least_step))
    step = next(steps, DAY * math.ceil(span / DAY / 4))
    date_format = "%b %Y" if span > 365 * DAY else "%b %d"
    labels = {}
    for at in _multiples(step, low, high):
        is_midnight = at % DAY == 0
        labels[at] = (EPOCH + timedelta(seconds=at)).strftime(date_format if is_midnight else "%H:%M")

    def say(value: float) -> str:
        time = EPOCH + timedelta(seconds=value)
        return str(time.date()) if least_step >= DAY else time.isoformat(" ", "minutes")

    return Axis("", low, high, labels, say)


def slot_axis(wafers: Sequence[str]) -> Axis:
    """One position per wafer. Names too long for a tick give way to their place in the lot."""
    short = max(map(len, wafers)) <= 4
    shown = range(0, len(wafers), math.ceil(len(wafers) / 9))
    labels = {float(i): wafers[i] if short else str(i + 1) for i in shown}
    title = "wafer" if short else "wafer, in the order above"
    return Axis(title, -0.7, len(wafers) - 0.3, labels, lambda place: wafers[int(place)], "wafer")
