"""The report of a run, and its charts as files.

The line as a whole: flags over time and by context, and the model's health by day.
"""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.reports import headline, lots
from hcm_monitor.reports.accuracy import MOST_MEASUREMENTS, AccuracyCharts, accuracy_charts, at_calibration
from hcm_monitor.reports.chart import DAY, Chart, bulk, count_axis, number_axis, seconds_of, time_axis
from hcm_monitor.reports.display import period
from hcm_monitor.reports.excerpt import Excerpt, read_excerpt
from hcm_monitor.reports.figure_files import Exhibit, write_figures
from hcm_monitor.reports.lots import incident_cards, listing_of
from hcm_monitor.reports.search import earlier_nights, run_search
from hcm_monitor.reports.templating import write_page
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.table.columns import kind_of

_MOST_CONTEXT_VALUES = 20
_FEWEST_DAYS = 3
_HIGHEST_SHOWN = 5  # times the limit: one wild sensor would flatten the rest


@dataclass(frozen=True)
class ContextRow:
    value: str | None
    wafers: int
    share: float  # flagged or unscored
    doubt: float | None  # the mean of u over its threshold


@dataclass(frozen=True)
class ContextTable:
    name: str
    value_count: int
    rows: list[ContextRow]  # those with the highest share


def timelines(run: Excerpt) -> list[Chart]:
    table = run.timeline
    if table.is_empty():
        return []
    x = table["time"].dt.epoch("s").cast(pl.Float64).to_numpy()
    if np.isnan(x).any() or np.ptp(x) == 0:
        x = table["row"].to_numpy() + 1.0
        x_axis = count_axis("wafer, in the order of the logs", x)
    else:
        x_axis = time_axis(x)
    flagged = table["flagged"].to_numpy()

    def timeline(title: str, column: str, limit: float, label: str, is_share: bool = False) -> Chart:
        y = table[column].to_numpy()
        y_axis = number_axis("", 0, limit, np.minimum(y, _HIGHEST_SHOWN * limit), is_share=is_share)
        chart = Chart(title, x_axis, y_axis)
        for rows, style, kind in (
            (~flagged, "plain", "unflagged wafer"),
            (flagged, "flagged", "flagged, for any reason"),
        ):
            chart.dots(x[rows], y[rows], f"{style} small", kind, table["name"].filter(rows).to_list())
        chart.level(limit, label)
        return chart

    novelty_limit = run.summary.calibration.novelty_limit
    return [
        timeline("u(x) as a share of its threshold", "doubt", 1.0, "uncertain above this", is_share=True),
        timeline("Novelty of the inputs", "novelty", novelty_limit, "unfamiliar above this"),
    ]


def by_context(run: Excerpt) -> list[ContextTable]:
    scored = pl.col("wafers") - pl.col("unscored")
    share = (pl.col("flagged") + pl.col("unscored")) / pl.col("wafers")
    mean_doubt = pl.when(scored > 0).then(pl.col("doubt") / scored)
    tables = []
    for name, totals in run.by_context.items():
        values = totals.select("value", "wafers", share=share, doubt=mean_doubt)
        worst = values.sort("share", "value", descending=[True, False]).head(_MOST_CONTEXT_VALUES)
        rows = [ContextRow(**row) for row in worst.iter_rows(named=True)]
        tables.append(ContextTable(name, values.height, rows))
    return tables


def health_by_day(run: Excerpt, name: str) -> list[Chart]:
    health = run.summary.health.measurements.get(name)
    if health is None or len(health.by_day) < _FEWEST_DAYS:
        return []
    days = health.by_day
    x = np.array([seconds_of(datetime.fromisoformat(day.day)) for day in days])
    measurement = run.profile.measurements[name]
    kind = kind_of(measurement)
    usual = run.noise(name)

    def by_day(title: str, values: list[float | None], span: list[float], is_share: bool) -> Chart:
        """The axis covers at least `span`, so that noise looks flat."""
        y = np.array(values, dtype=float)
        y_axis = number_axis("", span, bulk(y), unit="" if is_share else measurement.unit, is_share=is_share)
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


def write(folder: Path, page: Path, figures: Path | None) -> None:
    run = read_excerpt(RunFolder(folder))
    lines = lots.lot_lines(run)
    flagged = lots.flagged_lots(run, lines)
    charted = list(run.profile.measurements)[:MOST_MEASUREMENTS]
    earlier = earlier_nights(run.summary, folder, page)
    write_page(
        page,
        "report.html",
        s=run.summary,
        profile=run.profile,
        headline=headline.of_run(run),
        age=headline.model_age(run.summary),
        not_proven=headline.not_proven(run),
        search=run_search(run, earlier) if lines else None,
        lots=lines,
        flagged=flagged,
        earlier=earlier,
        listing=listing_of(run.open_lots, run.summary.closed_lots.lines, run.summary.history or ""),
        incidents=incident_cards(run, lines, flagged),
        chosen=None if run.chosen is None else run.chosen.height,
        measure_next=lots.measure_next(run),
        updated=run.updated.to_dicts(),
        timelines=timelines(run),
        on_timeline=run.timeline.height,
        groups=by_context(run),
        measurements={name: _accuracy(run, name) for name in charted},
        health_by_day={name: health_by_day(run, name) for name in charted},
    )
    if figures:
        _write_figures(run, figures)


def _accuracy(run: Excerpt, name: str) -> AccuracyCharts:
    limits = run.summary.calibration.measurements[name]
    return accuracy_charts(
        run.profile.measurements[name],
        run.measured[name],
        label="this run",
        threshold=limits.threshold,
        past=at_calibration(limits),
    )


def _write_figures(run: Excerpt, folder: Path) -> None:
    when = period(run.summary.period) or f"run of {run.summary.created_at[:10]}"
    tonight = ", ".join(filter(None, [run.profile.name, when])) + "."
    recently = ", ".join(filter(None, [run.profile.name, "recent nights"])) + "."
    exhibits = [Exhibit(chart, "", tonight) for chart in timelines(run)]
    for name in run.profile.measurements:
        exhibits += [Exhibit(chart, name, tonight) for chart in _accuracy(run, name).charts]
        exhibits += [Exhibit(chart, name, recently) for chart in health_by_day(run, name)]
    write_figures(exhibits, folder)
