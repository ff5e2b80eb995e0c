"""The line as a whole: flags over time and by context, and the model's health by day."""

from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor.profile import Measurement
from hcm_monitor.reporting.chart import DAY, EPOCH, Chart, bulk, number_axis, time_axis
from hcm_monitor.reporting.excerpt import Run

MOST_GROUPS = 20
FEWEST_DAYS = 3


def timelines(run: Run) -> list[Chart]:
    table = run.timeline
    if table.is_empty():
        return []
    at = table["time"].dt.epoch("s").cast(pl.Float64).to_numpy()
    if np.isnan(at).any() or np.ptp(at) == 0:
        at = table["row"].to_numpy() + 1.0
        x = number_axis("wafer, in the order of the logs", at)
    else:
        x = time_axis(at)
    flagged, charts = table["flagged"].to_numpy(), []
    panels = {
        "doubt": ("u(x) as a share of its threshold", 1.0, "uncertain above this"),
        "novelty": (
            "Novelty of the inputs",
            run.summary["calibration"]["novelty_limit"],
            "unfamiliar above this",
        ),
    }
    for column, (title, limit, label) in panels.items():
        y = table[column].to_numpy()
        shown = np.minimum(y, 5 * limit)  # one wild sensor would flatten the rest
        chart = Chart(title, x, number_axis("", 0, limit, shown, percent=column == "doubt"))
        chart.dots(at[~flagged], y[~flagged], "plain small", "unflagged wafer")
        chart.dots(at[flagged], y[flagged], "flagged small", "flagged, for any reason")
        chart.rule(limit, label)
        charts.append(chart)
    return charts


def by_context(run: Run) -> list[dict[str, Any]]:
    """Per context column, the values with the highest share of flagged or unscored wafers."""
    scored = pl.col("wafers") - pl.col("unscored")
    found = []
    for name, totals in run.groups.items():
        table = totals.with_columns(
            share=(pl.col("flagged") + pl.col("unscored")) / pl.col("wafers"),
            doubt=pl.when(scored > 0).then(pl.col("doubt") / scored),
        ).sort("share", "value", descending=[True, False])
        found.append({"name": name, "values": table.height, "rows": table.head(MOST_GROUPS).to_dicts()})
    return found


def health_by_day(
    days: list[dict[str, Any]], measurement: Measurement, usual: float, promised: float
) -> list[Chart]:
    if len(days) < FEWEST_DAYS:
        return []
    at = np.array([(datetime.fromisoformat(day["day"]) - EPOCH).total_seconds() for day in days])
    is_class, charts = measurement.kind == "class", []
    panels = {
        "error": ("Mistake rate by day" if is_class else "Error by day", usual, "at calibration"),
        "bias": ("Bias by day: measured − predicted", 0.0, ""),
        "coverage": ("Inside the interval, by day", promised, "promised"),
    }
    for key, (title, reference, label) in panels.items():
        y, share = np.array([day[key] for day in days], dtype=float), is_class or key == "coverage"
        if not np.isnan(y).all():
            frame = [-usual * (key == "bias"), 1 if key == "coverage" else usual]  # so noise looks flat
            axis = number_axis("" if share else measurement.unit, frame, bulk(y), percent=share)
            charts.append(chart := Chart(title, time_axis(at, DAY), axis))
            chart.line(at, y, "plain")
            chart.dots(at, y, "plain large")
            chart.rule(reference, label)
    return charts
