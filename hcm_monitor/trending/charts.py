"""One group of lots over time: the mean of each lot, or the share of a class.

Charts by day or week: how much was measured, what was found, and how well the model did.

The mean wafer of each tool, on one scale of colour.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from hcm_monitor.profile import Measurement
from hcm_monitor.reports.chart import Axis, Chart, bulk, count_axis, number_axis, share_axis
from hcm_monitor.reports.wafer_map import LEVEL, WaferMap, WaferOutline, mapped_sites
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.capability import FEWEST_LOTS, share_limits
from hcm_monitor.table.columns import kind_of
from hcm_monitor.table.limits import sites_by_zone
from hcm_monitor.trending.capability import Track
from hcm_monitor.trending.groups import Group, Window, place_in_words, seconds
from hcm_monitor.trending.lot_sums import LotSums
from hcm_monitor.wording import counted

_MOST_DOTS = 2_000  # of one kind
_SPEC_IN_SIGHT = 4  # times the lots' range; a limit further off would flatten them
_MOST_CLASSES = 3


def shared_axis(tracks: list[Track], unit: str) -> Axis:
    """Make one axis for the charts of a family and zone, so that they can be compared by eye."""
    limits = [track.dots[side].drop_nulls().to_numpy() for track in tracks for side in ("lower", "upper")]
    shown = np.concatenate([bulk(tracks[0].dots["level"].to_numpy()), *limits])
    specs = np.array([tracks[0].row.lower_spec, tracks[0].row.upper_spec], dtype=float)
    is_near = np.abs(specs - shown.mean()) <= _SPEC_IN_SIGHT * np.ptp(shown)
    return number_axis("", shown, specs[is_near], unit=unit)


def control_chart(title: str, track: Track, window: Window, y: Axis) -> Chart:
    """Draw one dot for each lot, with its control limits and the spec."""
    chart = Chart(title, window.axis, y)
    lots = track.dots
    times = seconds(lots["time"])
    levels = lots["level"].to_numpy()
    names = lots.select(pl.format("lot {}, {} of {} measured", "lot", "measured", "wafers")).to_series()
    is_measured = (lots["measured"] > 0).to_numpy()
    is_out = (lots["out"] > 0).to_numpy()
    is_beyond = lots["is_beyond"].to_numpy()

    remarks = []
    for rows, style, label in (
        (~is_measured, "foreseen", "predicted lot"),
        (is_measured & ~is_beyond & ~is_out, "plain", "measured lot"),
        (is_beyond & ~is_out, "flagged", "measured, beyond the control limits"),
        (is_out, "out large", "has a wafer measured out of spec"),
    ):
        drawn = _thinned(rows)
        chart.dots(times[drawn], levels[drawn], style, label, names.gather(drawn).to_list())
        if len(drawn) < rows.sum():
            remarks.append(f"Drawn as “{label}”: {len(drawn):,} of {counted(int(rows.sum()), 'lot')}.")
    remarks += _draw_limits(chart, track)
    chart.help = " ".join(remarks)
    return chart


def _thinned(rows: Bools) -> list[int]:
    places: list[int] = np.flatnonzero(rows).tolist()
    return places[:: math.ceil(len(places) / _MOST_DOTS) or 1]


def _draw_limits(chart: Chart, track: Track) -> list[str]:
    """Draw the control limits and the spec, and return what must be said in place of a line."""
    row = track.row
    remarks = []
    if limits := row.limits:
        ends = f"{chart.y.say(limits.lower)} to {chart.y.say(limits.upper)}"
        label = f"control limits {ends} with {counted(limits.wafers, 'wafer')} measured"
        chart.level(limits.centre, f"centre line {chart.y.say(limits.centre)}", "centre")
        measured = track.dots.drop_nulls("lower")
        for side in ("lower", "upper"):
            chart.steps(seconds(measured["time"]), measured[side].to_numpy(), label)
        if not row.has_steady_limits:
            remarks.append("The control limits come from lots of a shift, since too few lie outside it.")
    else:
        remarks.append(f"Control limits take {FEWEST_LOTS} measured lots.")
    for side, limit in (("lower", row.lower_spec), ("upper", row.upper_spec)):
        if limit is not None and chart.y.low <= limit <= chart.y.high:
            chart.level(limit, "spec", "spec")
        elif limit is not None:
            remarks.append(f"The {side} spec, {limit:.10g}, is off the chart.")
    return remarks


def charted_classes(classes: pl.DataFrame) -> list[str]:
    """Where none is rejected: the commonest after the usual one."""
    counts = classes.group_by("label").agg(pl.col("measured", "predicted").sum())
    usual, *others = counts.sort("measured", "predicted", "label", descending=True)["label"].to_list()
    return others[:_MOST_CLASSES] or [usual]


def class_chart(title: str, classes: pl.DataFrame, label: str | None, window: Window) -> Chart:
    """A p chart of one class, or of all rejects. Its upper limit follows the number of wafers measured."""
    is_counted = pl.col("rejected") if label is None else pl.col("label") == label
    foreseen = pl.col("risk") if label is None else pl.col("predicted").filter(is_counted)
    periods = classes.group_by(window.start_of_period, maintain_order=True).agg(
        measured=pl.col("measured").filter(is_counted).sum() / pl.col("measured").sum(),
        predicted=foreseen.sum() / pl.col("predicted").sum(),
        wafers=pl.col("measured").sum(),
    )
    times = seconds(periods["time"])
    measured, predicted, wafers = periods.drop("time").to_numpy().T
    has_results = wafers > 0
    usual, upper = share_limits(measured[has_results], wafers[has_results])
    is_beyond = np.zeros(len(times), dtype=bool)
    is_beyond[has_results] = measured[has_results] > upper

    y = number_axis("", [0, 0.01], measured, predicted, upper, is_share=True)
    chart = Chart(title, window.axis_of_periods, y)
    foreseen_as = (
        "expected of all wafers" if label is None else "predicted as likeliest: too low if it is rare"
    )
    chart.dots(times, predicted, "foreseen large", foreseen_as)
    chart.dots(times[~is_beyond], measured[~is_beyond], "plain large", "of measured wafers")
    chart.dots(times[is_beyond], measured[is_beyond], "flagged", "measured, beyond the control limit")
    if has_results.any():
        chart.level(usual, f"centre line {y.say(usual)}", "centre")
        chart.line(times[has_results], upper, "rule", "control limit")
    return chart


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


_FEWEST_MEASURED = 5  # wafers


@dataclass(frozen=True)
class MeanMap:
    drawing: WaferMap
    note: str


def mean_maps(window: Window, name: str, groups: list[Group]) -> list[MeanMap]:
    """From measured wafers where there are a few, since a prediction shows only what the model knows."""
    profile = window.line.profile
    measurement = profile.measurements[name]
    mapped = mapped_sites(measurement)
    zones = window.digest.zones.filter(measurement=name)
    if not mapped or zones.is_empty():
        return []
    means = []
    notes = []
    for group in groups:
        rows = group.rows_of(zones, profile)
        values, measured = _mean_wafer(rows, measurement, "measured")
        note = f"mean of {counted(measured, 'measured wafer')}"
        if measured < _FEWEST_MEASURED:
            values, wafers = _mean_wafer(rows, measurement, "all")
            note = f"mean of {counted(wafers, 'wafer')}, {wafers - measured:,} only predicted"
        means.append(values[mapped])
        notes.append(note)
    if np.isnan(means).all():
        return []
    outline = WaferOutline(measurement, window.line.noise[name])
    ends = np.array([np.nanmin(means), np.nanmax(means)])
    return [
        MeanMap(outline.draw(place_in_words(group.within or group.family), values, ends, LEVEL), note)
        for group, values, note in zip(groups, means, notes, strict=True)
        if not np.isnan(values).all()
    ]


def _mean_wafer(
    rows: pl.DataFrame, measurement: Measurement, kind: Literal["measured", "all"]
) -> tuple[Floats, int]:
    """Give each site's mean, and the most wafers that any site has."""
    counts, totals = np.zeros((2, len(measurement.columns)))
    sites_of = sites_by_zone(measurement)
    for zone_rows in rows.partition_by("zone"):
        lots = LotSums(zone_rows).subgroups(kind)
        sites = sites_of[zone_rows["zone"][0]]
        counts[sites] = lots.count.sum(axis=0)
        totals[sites] = (lots.count * lots.mean).sum(axis=0)
    return totals / np.where(counts > 0, counts, np.nan), int(counts.max())
