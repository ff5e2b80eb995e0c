"""Charts as PNG and PDF files. Only this module imports matplotlib, and only when it draws."""

import logging
import re
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hcm_monitor.reports.chart import Chart, Mark
from hcm_monitor.wording import as_text

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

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
