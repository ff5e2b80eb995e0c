"""Charts as plain data for templates/charts.html.

Positions run from 0 to SIZE on both axes. The browser stretches that square to any width, while text
and dots keep their size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import numpy as np
from numpy.typing import ArrayLike

from hcm_monitor.method import Floats

SIZE = 1000
EPOCH = datetime(1970, 1, 1)
DAY = 86400  # seconds
_MOST_STEPS = 6  # between the ticks of a number axis
_TIME_STEPS = (60, 300, 900, 1800, 3600, 7200, 10800, 21600, 43200, DAY, 2 * DAY, 7 * DAY, 14 * DAY)


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    labels: dict[float, str]

    def place(self, values: ArrayLike) -> Floats:
        """A value beyond the axis lies at its edge."""
        share = (np.asarray(values, dtype=float) - self.low) / (self.high - self.low)
        return np.asarray(SIZE * share.clip(0, 1))

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Percent along the axis, and the label."""
        return [(round(float(self.place(at)) * 100 / SIZE, 1), label) for at, label in self.labels.items()]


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


def number_axis(title: str, *groups: ArrayLike, percent: bool = False) -> Axis:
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
    labels = {at: f"{100 * at:.6g}%" if percent else f"{at:,.9g}" for at in _multiples(step, low, high)}
    return Axis(title, low, high, labels)


def _multiples(step: float, low: float, high: float) -> list[float]:
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


def share_axis(title: str) -> Axis:
    return Axis(title, 0, 1, {at: f"{at:.0%}" for at in (0, 0.25, 0.5, 0.75, 1)})


def time_axis(seconds: ArrayLike, least_step: int = 0) -> Axis:
    values = _finite(seconds)
    margin = max(0.02 * float(np.ptp(values)), 60)
    low = float(values.min()) - margin
    high = float(values.max()) + margin
    span = high - low
    steps = (step for step in _TIME_STEPS if step >= max(span / 4.6, least_step))
    step = next(steps, DAY * math.ceil(span / DAY / 4))
    date_format = "%b %Y" if span > 365 * DAY else "%b %d"
    labels = {}
    for at in _multiples(step, low, high):
        is_midnight = at % DAY == 0
        labels[at] = (EPOCH + timedelta(seconds=at)).strftime(date_format if is_midnight else "%H:%M")
    return Axis("", low, high, labels)


def slot_axis(wafers: Sequence[str]) -> Axis:
    """One position per wafer. Names too long for a tick give way to their place in the lot."""
    short = max(map(len, wafers)) <= 4
    shown = range(0, len(wafers), math.ceil(len(wafers) / 9))
    labels = {float(i): wafers[i] if short else str(i + 1) for i in shown}
    return Axis("wafer" if short else "wafer, in the order above", -0.7, len(wafers) - 0.3, labels)


@dataclass(frozen=True)
class Mark:
    style: str  # CSS classes
    path: str
    label: str  # for the legend

    @property
    def on_top(self) -> bool:
        """No label may hide one of these."""
        return self.style in ("dots flagged", "dots measured", "line trend")


@dataclass(frozen=True)
class Rule:
    upright: bool
    at: float  # percent
    label: str


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    help: str = ""
    marks: list[Mark] = field(default_factory=list)
    rules: list[Rule] = field(default_factory=list)
    beyond: int = 0  # dots drawn at the edge

    def _points(self, x: ArrayLike, *ys: ArrayLike) -> list[list[int]]:
        points = np.column_stack([self.x.place(x), *(SIZE - self.y.place(y) for y in ys)])
        return list(points[~np.isnan(points).any(1)].round().astype(int).tolist())

    def _add(self, style: str, path: str, label: str) -> None:
        if path:
            self.marks.append(Mark(style, path, label))

    def dots(self, x: Floats, y: Floats, style: str, label: str = "") -> None:
        outside = (x < self.x.low) | (x > self.x.high) | (y < self.y.low) | (y > self.y.high)
        self.beyond += int((outside & ~np.isnan(x + y)).sum())
        path = "".join(dict.fromkeys(f"M{a} {b}h.1" for a, b in self._points(x, y)))
        self._add(f"dots {style}", path, label)

    def line(self, x: ArrayLike, y: ArrayLike, style: str, label: str = "") -> None:
        points = self._points(x, y)
        if len(points) > 1:
            self._add(f"line {style}", "M" + " ".join(f"{a} {b}" for a, b in points), label)

    def spans(self, x: ArrayLike, low: ArrayLike, high: ArrayLike, style: str, label: str = "") -> None:
        path = "".join(f"M{a} {b}V{c - 0.1}" for a, b, c in self._points(x, low, high))
        self._add(f"spans {style}", path, label)

    def rule(self, value: float, label: str, upright: bool = False) -> None:
        share = float(self.x.place(value) if upright else SIZE - self.y.place(value)) / SIZE
        self.rules.append(Rule(upright, round(100 * share, 1), label))
