"""A chart as plain data in its axes' own units, drawn as SVG paths for a page, or as PNG and PDF files.

In a path, positions run from 0 to SIZE on both axes. The browser stretches that square to any width,
while text and dots keep their size. templates/tips.js reads the points back from the paths.
matplotlib is imported only to draw a file.
"""

import logging
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from hcm_monitor.stats import Floats
from hcm_monitor.wording import as_text, counted, percent, rounded

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes


SIZE = 1000
DAY = 86400  # seconds
_EPOCH = datetime(1970, 1, 1)
_MOST_STEPS = 6  # between the ticks of a number axis
_TIME_STEPS = (60, 300, 900, 1800, 3600, 7200, 10800, 21600, 43200, DAY, 2 * DAY, 7 * DAY, 14 * DAY)
_RESOLVED = 20  # a value is shown to the second figure of this part of the axis
_FRONT = ("flagged", "measured", "trend", "out")  # styles that nothing may hide

Tip = tuple[str, int]  # a text, and the length of the id in it. The id itself would add a quarter
Shape = Literal["dots", "line", "spans", "level", "upright", "band"]

_INCHES = (7.2, 4.8)
_DOTS_PER_INCH = 200
_CAPTION_WIDTH = 105  # characters
_LONGEST_NAME = 60
_INK = "#1b2430"
_GREY = "#aab2bb"
_BLUE = "#0072b2"
# As in templates/style.css. Any other style is drawn in ink.
_COLOURS = {"plain": _BLUE, "flagged": "#d55e00", "past": _GREY, "chance": _GREY}
# matplotlib brings the first. The others, where they are installed, add Chinese, Japanese and Korean.
_FONTS = ("DejaVu Sans", "Noto Sans CJK JP", "Malgun Gothic", "Microsoft YaHei", "Yu Gothic", "PingFang SC")


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    labels: dict[float, str]  # of the ticks, by their values
    format: Callable[[float], str]  # a value, without its unit
    title: str = ""
    quantity: str = ""
    unit: str = ""

    def share(self, values: ArrayLike) -> Floats:
        """Place values from 0 to 1 along the axis. One beyond it lies at its edge."""
        share = (np.asarray(values, dtype=float) - self.low) / (self.high - self.low)
        return np.asarray(share.clip(0, 1))

    def ticks(self) -> list[tuple[float, str]]:
        """List each tick's percent along the axis, and its label."""
        return [(round(100 * float(self.share(at)), 1), label) for at, label in self.labels.items()]

    def in_words(self, value: float, up_to: float | None = None) -> str:
        text = self.format(value)
        if up_to is not None and up_to != value and self.format(up_to) != text:
            text += f" to {self.format(up_to)}"
        return f"{self.quantity} {text} {self.unit}".strip()


def number_axis(*groups: ArrayLike, quantity: str = "", unit: str = "", is_share: bool = False) -> Axis:
    """Make an axis that covers every value, with ticks at round numbers."""
    values = _finite(*groups)
    least, most = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    is_flat = most - least <= 1e-12 * abs(most)
    margin = (0.1 * abs(most) or 1.0) if is_flat else 0.06 * (most - least)
    low = least - margin if least else 0.0
    high = most + margin
    power = 10.0 ** math.floor(math.log10((high - low) / _MOST_STEPS))
    round_steps = (power * factor for factor in (1, 2, 5, 10, 20))
    step = next(each for each in round_steps if (high - low) / each <= _MOST_STEPS)
    labels = {at: f"{100 * at:.6g}%" if is_share else f"{at:,.9g}" for at in _multiples(step, low, high)}
    title = f"{quantity} ({unit})" if quantity and unit else quantity or unit
    format = percent if is_share else lambda value: rounded(value, (high - low) / _RESOLVED)
    return Axis(low, high, labels, format, title=title, quantity=quantity, unit=unit)


def count_axis(counts: ArrayLike, quantity: str = "") -> Axis:
    """Make an axis with ticks at whole numbers."""
    axis = number_axis(0, 3, counts)
    labels = {at: label for at, label in axis.labels.items() if at == round(at)}
    return Axis(axis.low, axis.high, labels, lambda value: f"{round(value, 1):,.9g}", quantity, quantity)


def share_axis(quantity: str = "") -> Axis:
    return Axis(0, 1, {at: f"{at:.0%}" for at in (0, 0.25, 0.5, 0.75, 1)}, percent, quantity, quantity)


def time_axis(seconds: ArrayLike, least_step: int = 0) -> Axis:
    values = _finite(seconds)
    margin = max(0.02 * float(np.ptp(values)), 60, least_step / 2)
    low = float(values.min()) - margin
    high = float(values.max()) + margin
    span = high - low
    steps = (step for step in _TIME_STEPS if step >= max(span / 5.4, least_step))
    step = next(steps, DAY * math.ceil(span / DAY / 4))

    def formatted(value: float, pattern: str) -> str:
        return (_EPOCH + timedelta(seconds=value)).strftime(pattern)

    at_midnight = "%b %Y" if span > 365 * DAY else "%b %d"
    labels = {at: formatted(at, "%H:%M" if at % DAY else at_midnight) for at in _multiples(step, low, high)}
    in_full = "%Y-%m-%d" if least_step >= DAY else "%Y-%m-%d %H:%M"
    return Axis(low, high, labels, lambda value: formatted(value, in_full))


def bulk(*groups: ArrayLike) -> Floats:
    """Drop the few values so far out that the rest would shrink to a dot."""
    values = _finite(*groups)
    if len(values) < 10:
        return values
    low, high = np.quantile(values, [0.05, 0.95], method="nearest")
    return values[np.abs(values - (low + high) / 2) <= 6 * (high - low)] if high > low else values


def seconds(times: pl.Series) -> Floats:
    return times.dt.epoch("s").cast(pl.Float64).to_numpy()


def seconds_of(time: datetime) -> float:
    return (time - _EPOCH).total_seconds()


def _finite(*groups: ArrayLike) -> Floats:
    values = np.concatenate([np.asarray(group, dtype=float).ravel() for group in groups])
    return np.asarray(values[np.isfinite(values)])


def _multiples(step: float, low: float, high: float) -> list[float]:
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


@dataclass(frozen=True)
class Mark:
    shape: Shape
    style: str  # its colour's name, and then perhaps `small` or `large`
    label: str  # for the legend, where no dot can hide it
    points: Floats  # (points, 3): x, y, and the y at which a span ends. A band has its two corners
    names: Sequence[str]  # of the points
    lots: Sequence[str]  # to which they lead, and then their names begin "lot ID"; empty for nowhere


@dataclass(frozen=True)
class SvgPath:
    classes: str
    outline: str
    tips: list[Tip]  # one for each point, or none


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    help: str = ""
    marks: list[Mark] = field(default_factory=list)
    beyond: int = 0  # dots drawn at the edge

    def dots(
        self,
        x: Floats,
        y: Floats,
        style: str,
        label: str = "",
        names: Sequence[str] = (),
        lots: Sequence[str] = (),
    ) -> None:
        outside = (x < self.x.low) | (x > self.x.high) | (y < self.y.low) | (y > self.y.high)
        self.beyond += int((outside & ~np.isnan(x + y)).sum())
        self._add("dots", style, label, [x, y, y], names, lots)

    def line(self, x: ArrayLike, y: ArrayLike, style: str, label: str = "") -> None:
        self._add("line", style, label, [x, y, y])

    def spans(self, x: ArrayLike, low: ArrayLike, high: ArrayLike, style: str, label: str = "") -> None:
        self._add("spans", style, label, [x, low, high])

    def level(self, y: float, label: str, style: str = "rule") -> None:
        self.steps(np.zeros(1), np.array([y]), label, style)

    def steps(self, x: Floats, y: Floats, label: str, style: str = "rule") -> None:
        """Draw a level across the chart that is `y` at each `x`, and changes half-way to the next."""
        changes = np.flatnonzero(np.diff(y))
        middles = (x[changes] + x[changes + 1]) / 2
        ends = np.concatenate([[self.x.low], np.repeat(middles, 2), [self.x.high]])
        heights = np.repeat(np.append(y[changes], y[-1]), 2)
        self._add("level", style, label, [ends, heights, heights])

    def upright(self, x: float, label: str, style: str = "rule", name: str = "") -> None:
        if self.x.low <= x <= self.x.high:
            self._add("upright", style, label, [[x], [self.y.low], [self.y.high]], [name])

    def band(self, start: float, end: float, style: str, label: str, name: str) -> None:
        if start <= self.x.high and end >= self.x.low:
            heights = [self.y.low, self.y.high]
            self._add("band", style, label, [[start, end], heights, heights], [name, name])

    def _add(
        self,
        shape: Shape,
        style: str,
        label: str,
        columns: Sequence[ArrayLike],
        names: Sequence[str] = (),
        lots: Sequence[str] = (),
    ) -> None:
        points = np.column_stack([np.asarray(column, dtype=float) for column in columns])
        is_known = ~np.isnan(points).any(1)
        if is_known.sum() >= (2 if shape == "line" else 1):
            known_names = list(compress(names or [""] * len(points), is_known))
            known_lots = list(compress(lots or [""] * len(points), is_known))
            self.marks.append(Mark(shape, style, label, points[is_known], known_names, known_lots))

    @property
    def back_to_front(self) -> list[Mark]:
        return sorted(self.marks, key=lambda mark: (mark.shape != "band", mark.style.startswith(_FRONT)))

    @property
    def legend(self) -> list[Mark]:
        """One mark for each label."""
        return list({mark.label: mark for mark in self.marks if mark.label}.values())

    @property
    def caption(self) -> str:
        beyond = f"Beyond the axes, and drawn at the edge: {counted(self.beyond, 'dot')}."
        return f"{self.help} {beyond}".strip() if self.beyond else self.help

    def svg_paths(self) -> list[SvgPath]:
        return [self._path(mark) for mark in self.back_to_front]

    def _path(self, mark: Mark) -> SvgPath:
        shares = np.column_stack([self.x.share(mark.points[:, 0]), 1 - self.y.share(mark.points[:, 1:])])
        places = (SIZE * shares).round().astype(int).tolist()
        tips = [] if mark.shape == "level" or mark.style == "chance" else self._tips(mark)
        match mark.shape:
            case "dots":
                distinct = dict(zip((f"M{x} {y}h.1" for x, y, _ in places), tips, strict=True))
                outline = "".join(distinct)
                tips = list(distinct.values())
            case "line":
                outline = "M" + "L".join(f"{x} {y}" for x, y, _ in places)
            case "level":
                outline = "M0 " + "V".join(f"{y}H{x}" for x, y, _ in places[1::2])
            case "spans" | "upright":
                outline = "".join(f"M{x} {y}V{end - 0.1}" for x, y, end in places)
            case "band":
                start, end = (place[0] for place in places)
                outline = f"M{start} 0V{SIZE}H{max(end, start + 2)}V0z"
                tips = tips[:1]
        return SvgPath(f"{mark.shape} {mark.style}", outline, tips)

    def _tips(self, mark: Mark) -> list[Tip]:
        tips = []
        for name, lot, (x, y, end) in zip(mark.names, mark.lots, mark.points.tolist(), strict=True):
            value = "" if mark.shape in ("upright", "band") else self.y.in_words(y, end)
            lines = filter(None, [name or mark.label, self.x.in_words(x), value])
            tips.append(("\n".join(lines), len(lot or "")))
        return tips


class FigureFolder:
    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.names: set[str] = set()

    def add(self, charts: list[Chart], source: str, measurement: str = "") -> None:
        """Write each chart. Its caption ends with `source`, since a figure travels without its page."""
        for chart in charts:
            words = f"{measurement[:_LONGEST_NAME]} {chart.title.replace('u(x)', 'u')}"
            name = "_".join(re.findall(r"[^\W_]+", words.lower()))
            if name in self.names:
                name += f"_{len(self.names)}"
            self.names.add(name)
            title = f"{measurement}: {chart.title}" if measurement else chart.title
            with _own_settings():
                _write(chart, title, f"{chart.caption} {source}".strip(), self.path / name)


@contextmanager
def _own_settings() -> Iterator[None]:
    """Overrule the user's matplotlibrc, and silence matplotlib's complaints of no home or no glyph."""
    log = logging.getLogger("matplotlib")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        import matplotlib.style
        from matplotlib.font_manager import get_font_names

        fonts = [font for font in _FONTS if font in get_font_names()]
        ours = {"font.family": fonts, "text.parse_math": False, "pdf.fonttype": 42, "font.size": 10}
        with matplotlib.style.context(["default", ours]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            yield
    finally:
        log.setLevel(level)


def _write(chart: Chart, title: str, caption: str, stem: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=_INCHES, layout="constrained")
    axes = figure.add_subplot(xlim=(chart.x.low, chart.x.high), ylim=(chart.y.low, chart.y.high))
    axes.set_title(textwrap.fill(as_text(title), 70), loc="left", fontweight="bold")
    for axis, ours in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        axis.set_ticks(list(ours.labels), [as_text(label) for label in ours.labels.values()])
        axis.set_label_text(as_text(ours.title))
    axes.grid(axis="y", color="#edf0f3")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)

    drawn = {mark.label: _draw(axes, chart, mark) for mark in chart.back_to_front}
    if chart.legend:
        artists = [drawn[mark.label] for mark in chart.legend]
        labels = [as_text(mark.label) for mark in chart.legend]
        axes.legend(artists, labels, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=3)
    caption = textwrap.fill(as_text(caption), _CAPTION_WIDTH)
    figure.supxlabel(caption, x=0.01, ha="left", fontsize=8, color="#566170")
    figure.savefig(stem.with_suffix(".png"), dpi=_DOTS_PER_INCH)
    figure.set_layout_engine("none")  # the layout is half of the work, and holds for the next file
    figure.savefig(stem.with_suffix(".pdf"), dpi=_DOTS_PER_INCH)


def _draw(axes: "Axes", chart: Chart, mark: Mark) -> "Artist":
    x = mark.points[:, 0].clip(chart.x.low, chart.x.high)
    y = mark.points[:, 1].clip(chart.y.low, chart.y.high)
    name, _, size = mark.style.partition(" ")
    colour = _COLOURS.get(name, _INK)
    match mark.shape:
        case "dots":
            area = {"small": 7, "large": 28}.get(size, 12)
            marker = "s" if name == "flagged" else "o"
            return axes.scatter(x, y, area, colour, marker=marker, alpha=0.8, linewidths=0, clip_on=False)
        case "line":
            return axes.plot(x, y, color=colour, linestyle=":" if name == "chance" else "-")[0]
        case "level":
            return axes.plot(x, y, color=colour, linestyle="--", linewidth=1)[0]
        case "upright":
            return axes.axvline(x[0], color=colour, linestyle="-.", linewidth=1)
    raise NotImplementedError(f"A figure file cannot show {mark.shape}, which no chart of a whole run has.")
