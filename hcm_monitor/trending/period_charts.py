"""Charts by day or week: how much was measured, what was found, and how well the model did."""

import numpy as np
import polars as pl

from hcm_monitor.method import Floats
from hcm_monitor.reporting.axes import Axis, bulk, count_axis, number_axis, share_axis
from hcm_monitor.reporting.chart import Chart
from hcm_monitor.table.kinds import kind_of
from hcm_monitor.trending.charted_weeks import Window, seconds


def _by_period(window: Window, table: pl.DataFrame, **figures: pl.Expr) -> dict[str, Floats]:
    periods = table.group_by(window.start_of_period, maintain_order=True).agg(**figures)
    return {"time": seconds(periods["time"])} | {
        name: periods[name].cast(pl.Float64).to_numpy() for name in figures
    }


def _chart(title: str, window: Window, y: Axis, times: Floats, values: Floats, label: str = "") -> Chart:
    chart = Chart(f"{title}, by {window.period}", window.axis_of_periods, y)
    chart.line(times, values, "plain", label)
    chart.dots(times, values, "plain")
    return chart


def sampling_charts(window: Window) -> list[Chart]:
    found = _by_period(
        window,
        window.digest.lots,
        share=pl.col("measured").sum() / pl.col("wafers").list.len().sum(),
        out=pl.col("out").sum(),
        escaped=pl.col("escaped").sum(),
    )
    times = found["time"]
    shares = number_axis("", [0, 0.01], found["share"], is_share=True)
    share = _chart("Share of wafers measured", window, shares, times, found["share"])
    share.help = "By when a wafer was processed, so the newest results may be still to come."
    has_spec = any(measurement.has_spec for measurement in window.line.profile.measurements.values())
    if not has_spec and not found["out"].any():
        return [share]
    out = _chart(
        "Wafers measured out of spec", window, count_axis("", found["out"]), times, found["out"], "all"
    )
    has_escapes = found["escaped"] > 0
    out.dots(times[has_escapes], found["escaped"][has_escapes], "flagged", "with no warning before")
    return [share, out]


def model_charts(window: Window, name: str) -> list[Chart]:
    """Of the predictions as they were issued."""
    profile = window.line.profile
    measurement = profile.measurements[name]
    kind = kind_of(measurement)
    errors = window.digest.errors.filter(pl.col("wafers") > 0, measurement=name)
    if errors.is_empty():
        return []
    wafers = pl.col("wafers").sum()
    found = _by_period(
        window,
        errors,
        error=(pl.col("squares").sum() / wafers) ** kind.error_exponent,
        claimed=(pl.col("claimed").sum() / wafers).sqrt(),
        coverage=pl.col("covered").sum() / pl.col("intervals").sum(),
    )
    times = found["time"]
    unit = "" if kind.is_class else measurement.unit
    usual = window.line.noise[name]
    y = number_axis("", [0, usual], bulk(found["error"]), unit=unit, is_share=kind.is_class)
    charts = [_chart(kind.error_title, window, y, times, found["error"], "on measured wafers")]
    if not kind.is_class:
        charts[0].line(times, np.minimum(found["claimed"], y.high), "foreseen", "as the model expected: u(x)")
        charts.append(_chart("Inside the interval", window, share_axis(""), times, found["coverage"]))
        charts[1].level(profile.calibration.coverage, "promised")
    for chart in charts:
        window.mark_models(chart)
    return charts
