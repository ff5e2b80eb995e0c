"""Charts of one measurement's predictions and u against what was measured, for the report and the card."""

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import MeasurementLimits
from hcm_monitor.profile import ByContext, Measurement, Profile
from hcm_monitor.reports.chart import (
    DAY,
    Chart,
    FigureFolder,
    bulk,
    number_axis,
    seconds,
    share_axis,
    time_axis,
)
from hcm_monitor.stats import Floats, metrics
from hcm_monitor.table.columns import kind_of
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount, percent

if TYPE_CHECKING:
    from hcm_monitor.reports.excerpt import Excerpt

WAFER_NAME = pl.format("lot {}, wafer {}", pl.col("lot").fill_null("?"), pl.col("wafer").fill_null("?"))
MOST_MEASUREMENTS = 12  # with charts
_FEWEST_FOR_CURVE = 30  # wafers
_FEWEST_IN_BIN = 12
_FEWEST_DAYS = 3  # for a chart by day
_MOST_BINS = 8
_MOST_LABELLED_RULES = 4
_MOST_CLASSES = 12


def most_dots(profile: Profile) -> int:
    """Limit the dots of each measurement, so that the page stays small however many there are."""
    return max(100, min(2000, 4000 // len(profile.measurements)))


def measured_wafers(view: MeasurementView) -> pl.DataFrame:
    """Tabulate name, flagged, u and error; and `pred` and `measured`, as a class or a mean over sites."""
    table = view.table.select(name=WAFER_NAME, flagged=pl.col("status") == "flagged")
    table = table.with_columns(u=view.u, error=view.error)
    if view.kind.is_class:
        return table.with_columns(pred=view.predicted_class, measured=view.measured_class)
    predicted = np.where(np.isnan(view.measured), np.nan, view.predicted)
    return table.with_columns(pred=metrics.site_mean(predicted), measured=metrics.site_mean(view.measured))


class Dots:
    """Measured wafers of one origin, from a table with the first columns of `measured_wafers`."""

    def __init__(self, table: pl.DataFrame, label: str, style: str = "plain") -> None:
        self.table = table
        self.label = label
        self.style = style
        self.u = table["u"].to_numpy()
        self.error = table["error"].to_numpy()

    @classmethod
    def at_calibration(cls, limits: MeasurementLimits) -> "Dots":
        table = pl.DataFrame({"u": np.array(limits.points["u"]), "error": np.array(limits.points["error"])})
        return cls(table.with_columns(name=pl.lit(""), flagged=False), "calibration", "past")

    def binned(self) -> tuple[Floats, Floats]:
        """Give the mean u and the mean error of each bin of u."""
        count = max(1, min(_MOST_BINS, len(self.u) // _FEWEST_IN_BIN))
        bins = [rows for rows in np.array_split(np.argsort(self.u), count) if len(rows)]
        mean_u = np.array([self.u[rows].mean() for rows in bins])
        mean_error = np.array([self.error[rows].mean() for rows in bins])
        return mean_u, mean_error

    def draw(self, chart: Chart, x: str, y: str) -> None:
        for is_flagged, style, label in ((False, self.style, self.label), (True, "flagged", "flagged")):
            rows = self.table.filter(self.table["flagged"] == is_flagged)
            chart.dots(rows[x].to_numpy(), rows[y].to_numpy(), style, label, rows["name"].to_list())


@dataclass(frozen=True)
class Confusion:
    """Rows are measured classes and columns predicted ones; the rarest share the last of each."""

    classes: list[str]
    rows: list[list[int]]
    exact: int  # how many of `classes` are single ones


class Accuracy:
    """The charts of the wafers `now`, drawn over those of the `past`. The first chart is against u."""

    def __init__(self, measurement: Measurement, threshold: float | None, now: Dots, past: Dots | None):
        layers = [past, now] if past else [now]
        self.drawn = now.table.height
        self.charts = [_against_u(measurement, threshold, layers), *_error_caught(layers)]
        self.confusion = None
        if self.drawn and kind_of(measurement).is_class:
            self.confusion = _confusion(now.table)
        elif self.drawn:
            self.charts.append(_predicted_against_measured(measurement, now))


def _against_u(measurement: Measurement, threshold: float | None, layers: list[Dots]) -> Chart:
    tolerances = _tolerances(measurement)
    thresholds = tolerances | {threshold: ""} if threshold else tolerances
    unit = measurement.unit
    x = number_axis(0, list(thresholds), bulk(*(dots.u for dots in layers)), quantity="u(x)", unit=unit)
    if kind_of(measurement).is_class:
        help = "Wafers are grouped by u(x). If u(x) works, the share of wrong classes grows to the right."
        chart = Chart("Mistake rate against u(x)", x, share_axis("wrong class"), help)
        for dots in layers:
            if len(dots.u) >= _FEWEST_IN_BIN:
                chart.line(*dots.binned(), dots.style)
                chart.dots(*dots.binned(), f"{dots.style} large", dots.label)
    else:
        errors = bulk(*(dots.error for dots in layers))
        y = number_axis(0, list(tolerances), errors, quantity="error", unit=unit)
        chart = Chart("Error against u(x)", x, y)
        for dots in layers:
            dots.draw(chart, "u", "error")
        mean_u, means = layers[0].binned()
        chart.line(mean_u, means, "trend", f"mean error, {layers[0].label}")
        trend = ""
        if len(means) > 1:
            trend = f": the line goes from {amount(means[0], unit)} to {amount(means[-1], unit)}"
        chart.help = f"Each dot is a measured wafer. If u(x) works, errors grow to the right{trend}."
        for value, label in _labelled("tolerance", tolerances):
            chart.level(value, label)
    for value, label in _labelled("threshold", thresholds):
        chart.upright(value, label)
    return chart


def _tolerances(measurement: Measurement) -> dict[float, str]:
    """Find each distinct tolerance, with the context that it is for if that is a single one."""
    setting = measurement.tolerance
    if not isinstance(setting, ByContext):
        return {} if setting is None else {setting: ""}
    whose: dict[float, str] = {}
    for context, value in setting.values.items():
        whose[value] = "" if value in whose else f" ({context})"
    if setting.default:
        whose[setting.default] = ""
    return whose


def _labelled(name: str, values: dict[float, str]) -> list[tuple[float, str]]:
    if len(values) > _MOST_LABELLED_RULES:
        return [(value, name) for value in sorted(values)]
    return [(value, f"{name} {amount(value)}{values[value]}") for value in sorted(values)]


def _error_caught(layers: list[Dots]) -> list[Chart]:
    """Chart the share of all error in the wafers with the highest u, if there are enough of them."""
    chart = Chart("Error caught against share measured", share_axis("wafers measured"), share_axis("caught"))
    chart.line([0, 1], [0, 1], "chance", "at random")
    shares = np.linspace(0, 1, 41)
    at_a_fifth = []
    for dots in layers:
        if len(dots.u) >= _FEWEST_FOR_CURVE and dots.error.any():
            caught = [metrics.error_caught(dots.u, dots.error, share) for share in shares]
            chart.line(shares, caught, dots.style, dots.label)
            at_a_fifth.append(f"{percent(metrics.error_caught(dots.u, dots.error, 0.2))} ({dots.label})")
    held = " and ".join(at_a_fifth)
    chart.help = f"The 20% of wafers with the highest u(x) hold {held} of all error. Chance: 20%."
    return [chart] if at_a_fifth else []


def _predicted_against_measured(measurement: Measurement, dots: Dots) -> Chart:
    values = bulk(dots.table["pred"], dots.table["measured"])
    x = number_axis(values, quantity="measured", unit=measurement.unit)
    y = number_axis(values, quantity="predicted", unit=measurement.unit)
    each = "a wafer's mean over its measured sites" if len(measurement.columns) > 1 else "a wafer"
    chart = Chart("Predicted against measured", x, y, f"Each dot is {each}. On the diagonal, the two agree.")
    chart.line([x.low, x.high], [y.low, y.high], "chance")
    dots.draw(chart, "measured", "pred")
    return chart


def _confusion(table: pl.DataFrame) -> Confusion:
    counts = pl.concat([table["measured"], table["pred"]]).rename("name").value_counts()
    names = counts.sort("count", "name", descending=[True, False])["name"].to_list()
    place = {name: min(i, _MOST_CLASSES) for i, name in enumerate(names)}
    shown = names if len(names) <= _MOST_CLASSES else [*names[:_MOST_CLASSES], "(rarer classes)"]
    cells = np.zeros((len(shown), len(shown)), dtype=int)
    for measured, predicted in table.select("measured", "pred").iter_rows():
        cells[place[measured], place[predicted]] += 1
    return Confusion(shown, cells.tolist(), exact=min(len(names), _MOST_CLASSES))


class ModelCheck:
    """What a night's report shows of the model."""

    def __init__(self, run: "Excerpt") -> None:
        self.accuracy = {name: _accuracy(run, name) for name in run.profile.measurements}
        self.by_day = {name: _health_by_day(run, name) for name in run.profile.measurements}
        self.charted = dict(list(self.accuracy.items())[:MOST_MEASUREMENTS])

    def add_figures(self, figures: FigureFolder, caption: str) -> None:
        for name, accuracy in self.accuracy.items():
            figures.add(accuracy.charts + self.by_day[name], caption, name)


def _accuracy(run: "Excerpt", name: str) -> Accuracy:
    limits = run.calibration.measurements[name]
    now = Dots(run.measured[name], "this run")
    return Accuracy(run.profile.measurements[name], limits.threshold, now, Dots.at_calibration(limits))


def _health_by_day(run: "Excerpt", name: str) -> list[Chart]:
    health = run.summary.health.measurements.get(name)
    if health is None or len(health.by_day) < _FEWEST_DAYS:
        return []
    days = health.by_day
    x = seconds(pl.Series([datetime.fromisoformat(day.day) for day in days]))
    measurement = run.profile.measurements[name]
    kind = kind_of(measurement)
    usual = run.calibration.measurements[name].quality.error

    def by_day(title: str, values: list[float | None], span: list[float], is_share: bool) -> Chart:
        """Chart the values on an axis that covers at least `span`, so that noise looks flat."""
        y = np.array(values, dtype=float)
        y_axis = number_axis(span, bulk(y), unit="" if is_share else measurement.unit, is_share=is_share)
        chart = Chart(title, time_axis(x, DAY), y_axis)
        chart.line(x, y, "plain")
        chart.dots(x, y, "plain large")
        return chart

    error = by_day(f"{kind.error_title} by day", [day.error for day in days], [0, usual], kind.is_class)
    error.level(usual, "at calibration")
    bias = by_day("Bias by day: measured − predicted", [day.bias for day in days], [-usual, usual], False)
    bias.level(0.0, "")
    coverage = by_day("Inside the interval, by day", [day.coverage for day in days], [0, 1], True)
    coverage.level(run.profile.calibration.coverage, "promised")
    return [chart for chart in (error, bias, coverage) if len(chart.marks) > 1]
