"""One measurement's predictions and u against what was measured: for the report and the model card."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import MeasurementLimits
from hcm_monitor.profile import ByContext, Measurement, Profile
from hcm_monitor.reports.chart import Chart, bulk, number_axis, share_axis
from hcm_monitor.reports.display import WAFER_NAME
from hcm_monitor.stats import Bools, Floats, metrics
from hcm_monitor.table.columns import kind_of
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount, percent

MOST_MEASUREMENTS = 12  # with charts
_FEWEST_FOR_CURVE = 30  # wafers
_FEWEST_IN_BIN = 12
_MOST_BINS = 8
_MOST_LABELLED_RULES = 4
_MOST_CLASSES = 12


@dataclass(frozen=True, kw_only=True)
class Dots:
    """Measured wafers of one origin."""

    label: str
    style: str
    u: Floats
    error: Floats
    flagged: Bools
    names: list[str]  # empty if they are not known

    def binned(self) -> tuple[Floats, Floats]:
        """The mean u and mean error of each group of like u."""
        count = max(1, min(_MOST_BINS, len(self.u) // _FEWEST_IN_BIN))
        bins = [rows for rows in np.array_split(np.argsort(self.u), count) if len(rows)]
        mean_u = np.array([self.u[rows].mean() for rows in bins])
        mean_error = np.array([self.error[rows].mean() for rows in bins])
        return mean_u, mean_error

    def draw(self, chart: Chart, x: Floats, y: Floats) -> None:
        for rows, style, label in (
            (~self.flagged, self.style, self.label),
            (self.flagged, "flagged", "flagged"),
        ):
            chart.dots(x[rows], y[rows], style, label, list(compress(self.names, rows)))


@dataclass(frozen=True)
class Confusion:
    """Rows are measured classes and columns predicted ones; the rarest share the last of each."""

    classes: list[str]
    rows: list[list[int]]
    exact: int  # how many of `classes` are single ones


@dataclass(frozen=True)
class AccuracyCharts:
    charts: list[Chart]  # the first is against u
    confusion: Confusion | None
    drawn: int  # wafers


def most_dots(profile: Profile) -> int:
    """Per measurement, so that the page stays small however many there are."""
    return max(100, min(2000, 4000 // len(profile.measurements)))


def measured_wafers(view: MeasurementView) -> pl.DataFrame:
    """name, u, error, flagged, and the predicted and measured class or mean over the measured sites."""
    table = pl.DataFrame({"u": view.u, "error": view.error, "flagged": view.table["status"] == "flagged"})
    table = table.with_columns(view.table.select(name=WAFER_NAME))
    if view.kind.is_class:
        return table.with_columns(pred=view.predicted_class, measured=view.measured_class)
    predicted = np.where(np.isnan(view.measured), np.nan, view.predicted)
    return table.with_columns(pred=metrics.site_mean(predicted), measured=metrics.site_mean(view.measured))


def at_calibration(limits: MeasurementLimits) -> Dots:
    u = np.array(limits.points["u"])
    error = np.array(limits.points["error"])
    unflagged = np.zeros(len(u), dtype=bool)
    return Dots(label="calibration", style="past", u=u, error=error, flagged=unflagged, names=[])


def accuracy_charts(
    measurement: Measurement, table: pl.DataFrame, *, label: str, threshold: float | None, past: Dots | None
) -> AccuracyCharts:
    """`table` is from `measured_wafers`, and is drawn over `past`."""
    now = Dots(
        label=label,
        style="plain",
        u=table["u"].to_numpy(),
        error=table["error"].to_numpy(),
        flagged=table["flagged"].to_numpy(),
        names=table["name"].to_list(),
    )
    layers = [past, now] if past else [now]
    charts = [_against_u(measurement, threshold, layers)]
    if caught := _error_caught(layers):
        charts.append(caught)
    if table.is_empty():
        return AccuracyCharts(charts, None, 0)
    if kind_of(measurement).is_class:
        return AccuracyCharts(charts, _confusion(table), table.height)
    return AccuracyCharts([*charts, _predicted_against_measured(measurement, table, now)], None, table.height)


def _tolerances(measurement: Measurement) -> dict[float, str]:
    """Each distinct tolerance, rising, with the context that it is for if that is a single one."""
    setting = measurement.tolerance
    if not isinstance(setting, ByContext):
        return {} if setting is None else {setting: ""}
    whose: dict[float, str] = {}
    for context, value in setting.values.items():
        whose[value] = "" if value in whose else f" ({context})"
    if setting.default:
        whose[setting.default] = ""
    return dict(sorted(whose.items()))


def _labelled(name: str, values: dict[float, str]) -> list[tuple[float, str]]:
    are_few = len(values) <= _MOST_LABELLED_RULES
    return [
        (value, f"{name} {amount(value)}{values[value]}" if are_few else name) for value in sorted(values)
    ]


def _against_u(measurement: Measurement, threshold: float | None, layers: list[Dots]) -> Chart:
    tolerances = _tolerances(measurement)
    thresholds = tolerances | {threshold: ""} if threshold else tolerances
    unit = measurement.unit
    x = number_axis("u(x)", 0, list(thresholds), bulk(*(dots.u for dots in layers)), unit=unit)
    if kind_of(measurement).is_class:
        chart = Chart("Mistake rate against u(x)", x, share_axis("wrong class"))
        _draw_mistake_rates(chart, layers)
    else:
        y = number_axis("error", 0, list(tolerances), bulk(*(dots.error for dots in layers)), unit=unit)
        chart = Chart("Error against u(x)", x, y)
        _draw_errors(chart, layers, unit)
        for value, label in _labelled("tolerance", tolerances):
            chart.level(value, label)
    for value, label in _labelled("threshold", thresholds):
        chart.upright(value, label)
    return chart


def _draw_errors(chart: Chart, layers: list[Dots], unit: str) -> None:
    for dots in layers:
        dots.draw(chart, dots.u, dots.error)
    mean_u, mean_error = layers[0].binned()
    chart.line(mean_u, mean_error, "trend", f"mean error, {layers[0].label}")
    chart.help = "Each dot is a measured wafer. If u(x) works, errors grow to the right"
    if len(mean_error) > 1:
        chart.help += f": the line goes from {amount(mean_error[0], unit)} to {amount(mean_error[-1], unit)}"
    chart.help += "."


def _draw_mistake_rates(chart: Chart, layers: list[Dots]) -> None:
    chart.help = "Wafers are grouped by u(x). If u(x) works, the share of wrong classes grows to the right."
    for dots in layers:
        if len(dots.u) >= _FEWEST_IN_BIN:
            mean_u, share_wrong = dots.binned()
            chart.line(mean_u, share_wrong, dots.style)
            chart.dots(mean_u, share_wrong, f"{dots.style} large", dots.label)


def _error_caught(layers: list[Dots]) -> Chart | None:
    layers = [dots for dots in layers if len(dots.u) >= _FEWEST_FOR_CURVE and dots.error.any()]
    if not layers:
        return None
    chart = Chart("Error caught against share measured", share_axis("wafers measured"), share_axis("caught"))
    chart.line([0, 1], [0, 1], "chance", "at random")
    shares = np.linspace(0, 1, 41)
    at_a_fifth = []
    for dots in layers:
        caught = [metrics.error_caught(dots.u, dots.error, share) for share in shares]
        chart.line(shares, caught, dots.style, dots.label)
        at_a_fifth.append(f"{percent(metrics.error_caught(dots.u, dots.error, 0.2))} ({dots.label})")
    held = " and ".join(at_a_fifth)
    chart.help = f"The 20% of wafers with the highest u(x) hold {held} of all error. Chance: 20%."
    return chart


def _predicted_against_measured(measurement: Measurement, table: pl.DataFrame, dots: Dots) -> Chart:
    predicted = table["pred"].to_numpy()
    measured = table["measured"].to_numpy()
    values = bulk(predicted, measured)
    x = number_axis("measured", values, unit=measurement.unit)
    y = number_axis("predicted", values, unit=measurement.unit)
    each = "a wafer's mean over its measured sites" if len(measurement.columns) > 1 else "a wafer"
    chart = Chart("Predicted against measured", x, y, f"Each dot is {each}. On the diagonal, the two agree.")
    chart.line([x.low, x.high], [y.low, y.high], "chance")
    dots.draw(chart, measured, predicted)
    return chart


def _confusion(table: pl.DataFrame) -> Confusion:
    counts = pl.concat([table["measured"], table["pred"]]).rename("name").value_counts()
    names = counts.sort("count", "name", descending=[True, False])["name"].to_list()
    place = {name: min(i, _MOST_CLASSES) for i, name in enumerate(names)}
    shown = names[:_MOST_CLASSES]
    if len(names) > _MOST_CLASSES:
        shown.append("(rarer classes)")
    cells = np.zeros((len(shown), len(shown)), dtype=int)
    for measured, predicted, wafers in table.group_by("measured", "pred").len().iter_rows():
        cells[place[measured], place[predicted]] += wafers
    return Confusion(shown, cells.tolist(), exact=min(len(names), _MOST_CLASSES))
