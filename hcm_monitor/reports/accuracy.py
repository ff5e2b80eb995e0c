"""Charts of one measurement's predictions and u against what was measured, for the report and the card."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from hcm_monitor.profile import ByContext, Measurement, Profile
from hcm_monitor.profile.measurement import setting_in_words
from hcm_monitor.reports.chart import Chart, FigureFolder, bulk, number_axis, share_axis
from hcm_monitor.stats import metrics
from hcm_monitor.table.columns import kind_of
from hcm_monitor.table.u_check import UCheck
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import counted

if TYPE_CHECKING:
    from hcm_monitor.reports.excerpt import Excerpt

WAFER_NAME = pl.format("lot {}, wafer {}", pl.col("lot").fill_null("?"), pl.col("wafer").fill_null("?"))
MOST_MEASUREMENTS = 12  # with charts
_ENOUGH_FOR_A_NIGHT = 300  # results, from which a run can speak for itself
_MOST_CLASSES = 12
_VERDICTS = {
    True: "u works: wafers with a higher u have larger errors.",
    False: "u does not tell large errors from small ones here.",
    None: "It takes more results to tell whether u works.",
}


def most_dots(profile: Profile) -> int:
    """Limit the dots of each measurement, so that the page stays small however many there are."""
    return max(100, min(2000, 4000 // len(profile.measurements)))


def measured_wafers(view: MeasurementView) -> pl.DataFrame:
    """Tabulate lot, name, flagged, u and error; and `pred` and `measured`: a class or a mean over sites."""
    table = view.table.select("lot", name=WAFER_NAME, flagged=pl.col("status") == "flagged")
    table = table.with_columns(u=view.u, error=view.error)
    if view.kind.is_class:
        return table.with_columns(pred=view.predicted_class, measured=view.measured_class)
    predicted = np.where(np.isnan(view.measured), np.nan, view.predicted)
    return table.with_columns(pred=metrics.site_mean(predicted), measured=metrics.site_mean(view.measured))


@dataclass(frozen=True)
class Confusion:
    """Rows are measured classes and columns predicted ones; the rarest share the last of each."""

    classes: list[str]
    rows: list[list[int]]
    exact: int  # how many of `classes` are single ones


class Accuracy:
    """The charts of a table of `measured_wafers`. The first is against u, with the line of `check`."""

    def __init__(
        self, settings: Measurement, limit: float | None, wafers: pl.DataFrame, label: str, check: UCheck
    ) -> None:
        self.settings = settings
        self.wafers = wafers
        self.label = label
        self.check = check
        self.verdict = _VERDICTS[check.works]
        self.kind = kind_of(settings)
        self.confusion = _confusion(wafers) if self.kind.is_class and wafers.height else None
        self.charts = [self._against_u(limit)]
        if wafers.height and not self.kind.is_class:
            self.charts.append(self._predicted_against_measured())

    def _against_u(self, limit: float | None) -> Chart:
        check = self.check
        unit = self.settings.unit
        tolerances = _tolerances(self.settings)
        limits = [*tolerances, limit] if limit else tolerances
        x = number_axis(0, limits, bulk(check.u, self.wafers["u"]), quantity="u(x)", unit=unit)
        if self.kind.is_class:
            chart = Chart("Mistake rate against u(x)", x, share_axis("wrong class"))
        else:
            errors = bulk(check.error, self.wafers["error"])
            y = number_axis(0, tolerances, errors, quantity="error", unit=unit)
            chart = Chart("Error against u(x)", x, y)
            if check.wafers > self.wafers.height:
                chart.dots(np.array(check.u), np.array(check.error), "past", "recent results")
            self._draw(chart, "u", "error")
            for value in tolerances:
                chart.level(value, f"allowed error: {setting_in_words(self.settings.tolerance, unit, 4)}")
        chart.line(check.mean_u, check.mean_error, "trend", "mean error")
        for value in limits:
            chart.upright(value, "flagged if u is higher")
        chart.help = f"From {counted(check.wafers, 'measured wafer')} in {counted(check.lots, 'lot')}."
        if len(check.mean_error) > 1:
            means = [self.kind.error_in_words(mean, unit) for mean in check.mean_error]
            chart.help += f" The line goes from {means[0]} at low u to {means[-1]} at high u."
        return chart

    def _predicted_against_measured(self) -> Chart:
        values = bulk(self.wafers["pred"], self.wafers["measured"])
        x = number_axis(values, quantity="measured", unit=self.settings.unit)
        y = number_axis(values, quantity="predicted", unit=self.settings.unit)
        each = "a wafer's mean over its measured sites" if len(self.settings.columns) > 1 else "a wafer"
        chart = Chart("Predicted against measured", x, y, f"Each dot is {each}. On the diagonal, they agree.")
        chart.line([x.low, x.high], [y.low, y.high], "chance")
        self._draw(chart, "measured", "pred")
        return chart

    def _draw(self, chart: Chart, x: str, y: str) -> None:
        for is_flagged, style, label in ((False, "plain", self.label), (True, "flagged", "flagged")):
            rows = self.wafers.filter(flagged=is_flagged)
            names = rows["name"].to_list()
            chart.dots(rows[x].to_numpy(), rows[y].to_numpy(), style, label, names, rows["lot"].to_list())


def _tolerances(measurement: Measurement) -> list[float]:
    setting = measurement.tolerance
    values = [*setting.values.values(), setting.default] if isinstance(setting, ByContext) else [setting]
    return sorted(set(filter(None, values)))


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
        self.charted = dict(list(self.accuracy.items())[:MOST_MEASUREMENTS])

    def add_figures(self, figures: FigureFolder, caption: str) -> None:
        for name, accuracy in self.accuracy.items():
            figures.add(accuracy.charts[:1], f"{accuracy.verdict} {caption}", name)
            figures.add(accuracy.charts[1:], caption, name)


def _accuracy(run: "Excerpt", name: str) -> Accuracy:
    """Check u on the run's own results, or on recent ones if those are too few to tell."""
    wafers = run.measured[name]
    check = UCheck.of(wafers.filter(pl.col("error") <= bulk(wafers["error"]).max(initial=0)))  # no outlier
    health = run.summary.health.measurements.get(name)
    is_enough = check.wafers >= _ENOUGH_FOR_A_NIGHT and check.works is not None
    if not is_enough and health and health.u_check and health.u_check.wafers > check.wafers:
        check = health.u_check
    limit = run.calibration.measurements[name].threshold
    return Accuracy(run.profile.measurements[name], limit, wafers, "this run", check)
