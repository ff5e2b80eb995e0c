"""The site's charts: control charts of lots and classes, and shares and errors by day or week."""

import math
from datetime import datetime, timedelta
from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl

from hcm_monitor.alerts.records import Incident
from hcm_monitor.history.latest import KnownLine
from hcm_monitor.history.line_state import incidents_in
from hcm_monitor.history.records import NightRecord
from hcm_monitor.history.runs import History
from hcm_monitor.reports.capability import Track
from hcm_monitor.reports.chart import (
    DAY,
    Axis,
    Chart,
    bulk,
    count_axis,
    number_axis,
    seconds,
    seconds_of,
    share_axis,
    time_axis,
)
from hcm_monitor.reports.lot_sums import LotSums
from hcm_monitor.stats.capability import FEWEST_LOTS, share_limits
from hcm_monitor.table.columns import kind_of
from hcm_monitor.wording import counted

Place = dict[str, str | None]  # context columns and their values; empty for the whole line

_OF_RESULTS = ("process_shift", "gauge_shift")
_BANDS = {"process_shift": ("shift", "the wafers changed"), "gauge_shift": ("gauge", "a gauge read wrong")}
_LONGEST_IN_DAYS = timedelta(weeks=20)
_SHORTEST_IN_WEEKS = timedelta(weeks=4)
_ENOUGH_IN_A_DAY = 10  # measured wafers
_MOST_DOTS = 2_000  # of one kind
_SPEC_IN_SIGHT = 4  # times the lots' range; a limit further off would flatten them


class Window:
    """The weeks that the charts cover, and what happened on the line.

    They end at the newest wafer, so a history that was replayed is charted too.
    """

    def __init__(
        self, history: History, line: KnownLine, nights: list[NightRecord], sums: LotSums, weeks: int
    ):
        end = sums.lots["time"].max()
        if isinstance(end, datetime):
            sums = sums.where(pl.col("time") > end - timedelta(weeks=weeks))
        self.sums = sums
        self.profile = line.profile
        self.noise = line.noise
        self.incidents = incidents_in(history, with_ended=True)  # oldest first
        self.maintenance = history.responses.maintenance
        self.model_changes = []  # the time, and the new model
        for before, night in pairwise(night for night in nights if night.model and night.day):
            if night.model != before.model:
                time = datetime.fromisoformat(night.first_wafer or night.scored_at or night.day)
                self.model_changes.append((time.replace(tzinfo=None), night.model))

    @cached_property
    def axis(self) -> Axis:
        return time_axis(seconds(self.sums.lots["time"]))

    @cached_property
    def period(self) -> str:
        """For shares and errors, "day" or "week": the shorter, if it holds enough wafers."""
        lots = self.sums.lots
        span = timedelta(seconds=self.axis.high - self.axis.low)
        is_sparse = lots["measured"].sum() < _ENOUGH_IN_A_DAY * lots["time"].dt.date().n_unique()
        return "week" if span > (_SHORTEST_IN_WEEKS if is_sparse else _LONGEST_IN_DAYS) else "day"

    @cached_property
    def axis_of_periods(self) -> Axis:
        return time_axis(self.by_period(self.sums.lots)["time"], DAY)

    def by_period(self, table: pl.DataFrame, **figures: pl.Expr) -> pl.DataFrame:
        """Work out some figures for each day or week, whose `time` is its start in seconds."""
        start = pl.col("time").dt.truncate("1w" if self.period == "week" else "1d").dt.epoch("s")
        return table.group_by(start, maintain_order=True).agg(**figures).cast(pl.Float64)

    def line_chart(self, title: str, y: Axis, periods: pl.DataFrame, column: str, label: str = "") -> Chart:
        chart = Chart(f"{title}, by {self.period}", self.axis_of_periods, y)
        chart.line(periods["time"], periods[column], "plain", label)
        chart.dots(periods["time"].to_numpy(), periods[column].to_numpy(), "plain")
        return chart

    def mark_events(self, chart: Chart, measurement: str, place: Place, is_whole: bool) -> None:
        """Mark a place's incidents, maintenance and models. A whole group gets those of its tools."""

        def is_here(column: str, value: str) -> bool:
            return place[column] == value if column in place else is_whole or not column

        incidents = self._incidents_in(measurement)
        for incident in sorted(incidents, key=lambda each: each.kind == "process_shift"):  # those in front
            if incident.since and is_here(incident.column, incident.value):
                style, label = _BANDS.get(incident.kind, ("other", "other incident"))
                end = seconds_of(incident.until) if incident.until else chart.x.high
                chart.band(seconds_of(incident.since), end, style, label, f"{incident.id}: {incident.title}")
        for each in self.maintenance:
            if is_here(each.column, each.value):
                name = f"maintenance of {each.column} {each.value}\n{each.note}".strip()
                chart.upright(seconds_of(each.time), "maintenance", "maintenance", name)
        self.mark_models(chart)

    def mark_models(self, chart: Chart) -> None:
        for time, model in self.model_changes:
            chart.upright(seconds_of(time), "new model", "model", f"model {model}")

    def lots_in(self, measurement: str, *kinds: str) -> set[str]:
        """Find the lots of the incidents of these kinds that nobody has accepted."""
        lots: set[str] = set()
        for incident in self._incidents_in(measurement):
            is_accepted = incident.answer and incident.answer.judgement == "fine"
            if incident.kind in kinds and not is_accepted:
                lots.update(incident.lots)
        return lots

    def _incidents_in(self, measurement: str) -> list[Incident]:
        """Drop gaps in the data, and shifts in the results of a measurement that has other sites."""

        def with_sources(name: str) -> set[str]:
            return {name, *(self.profile.sources(name) if name in self.profile.measurements else ())}

        def bears_on_it(incident: Incident) -> bool:
            if incident.kind in _OF_RESULTS:
                return not with_sources(incident.subject).isdisjoint(with_sources(measurement))
            return incident.kind != "data_gap"

        return list(filter(bears_on_it, self.incidents))


def shared_axis(tracks: list[Track], unit: str) -> Axis:
    """Make one axis for the first track and some parts of it, so that they can be compared by eye."""
    limits = [track.dots[side].drop_nulls().to_numpy() for track in tracks for side in ("lower", "upper")]
    shown = np.concatenate([bulk(tracks[0].dots["level"]), *limits])
    specs = np.array([tracks[0].row.lower_spec, tracks[0].row.upper_spec], dtype=float)
    is_near = np.abs(specs - shown.mean()) <= _SPEC_IN_SIGHT * np.ptp(shown)
    return number_axis(shown, specs[is_near], unit=unit)


def control_chart(title: str, track: Track, x: Axis, y: Axis, misread: set[str]) -> Chart:
    """Draw one dot for each lot, with its control limits and the spec."""
    chart = Chart(title, x, y)
    dots = track.dots.with_columns(name=pl.format("lot {}, {} of {} measured", "lot", "measured", "wafers"))
    is_measured = dots["measured"] > 0
    is_out = dots["out"] > 0
    is_misread = is_measured & ~is_out & dots["lot"].is_in(misread)
    is_sound = is_measured & ~is_out & ~is_misread
    remarks = []
    for rows, style, label in (
        (~is_measured, "foreseen", "predicted lot"),
        (is_sound & ~dots["is_beyond"], "plain", "measured lot"),
        (is_misread, "gauge", "read on a faulty gauge"),
        (is_sound & dots["is_beyond"], "flagged", "beyond the control limits"),
        (is_out, "out large", "has a wafer measured out of spec"),
    ):
        lots = dots.filter(rows)
        drawn = lots[:: math.ceil(lots.height / _MOST_DOTS) or 1]
        names, ids = (column.to_list() for column in drawn["name", "lot"])
        chart.dots(seconds(drawn["time"]), drawn["level"].to_numpy(), style, label, names, ids)
        if drawn.height < lots.height:
            remarks.append(f"Only {drawn.height:,} of the {lots.height:,} dots for “{label}” are drawn.")

    if limits := track.row.limits:
        chart.level(limits.centre, f"centre line {y.format(limits.centre)}", "centre")
        ends = f"{y.format(limits.lower)} to {y.format(limits.upper)}"
        label = f"control limits {ends} with {counted(limits.wafers, 'wafer')} measured"
        measured = dots.drop_nulls("lower")
        for side in ("lower", "upper"):
            chart.steps(seconds(measured["time"]), measured[side].to_numpy(), label)
        if not track.row.has_steady_limits:
            remarks.append("The control limits include lots of an incident, since there are too few others.")
    else:
        remarks.append(f"Control limits need {FEWEST_LOTS} measured lots.")
    for side, limit in (("lower", track.row.lower_spec), ("upper", track.row.upper_spec)):
        if limit is not None and y.low <= limit <= y.high:
            chart.level(limit, "spec", "spec")
        elif limit is not None:
            remarks.append(f"The {side} spec, {limit:.10g}, is off the chart.")
    chart.help = " ".join(remarks)
    return chart


def class_chart(title: str, classes: pl.DataFrame, label: str | None, window: Window) -> Chart:
    """Draw a p chart of one class, or of all rejects. Its limit follows the number of wafers measured."""
    if label is None:
        is_counted = pl.col("rejected")
        expected = pl.col("risk")
        legend = "expected of all wafers"
    else:
        is_counted = pl.col("label") == label
        expected = pl.col("predicted").filter(is_counted)
        legend = "predicted as likeliest: too low if it is rare"
    periods = window.by_period(
        classes,
        measured=pl.col("measured").filter(is_counted).sum() / pl.sum("measured"),
        predicted=expected.sum() / pl.sum("predicted"),
        wafers=pl.sum("measured"),
    )
    times, measured, _, wafers = periods.filter(pl.col("wafers") > 0).to_numpy().T
    centre, upper = share_limits(measured, wafers)
    is_beyond = measured > upper

    y = number_axis([0, 0.01], measured, periods["predicted"], upper, is_share=True)
    chart = Chart(title, window.axis_of_periods, y)
    chart.dots(periods["time"].to_numpy(), periods["predicted"].to_numpy(), "foreseen large", legend)
    chart.dots(times[~is_beyond], measured[~is_beyond], "plain large", "of measured wafers")
    chart.dots(times[is_beyond], measured[is_beyond], "flagged", "measured, beyond the control limit")
    if len(times):
        chart.level(centre, f"centre line {y.format(centre)}", "centre")
        chart.line(times, upper, "rule", "control limit")
    return chart


def sampling_charts(window: Window) -> list[Chart]:
    """Chart the share of wafers that were measured, and how many were out of spec."""
    share = pl.sum("measured") / pl.col("wafers").list.len().sum()
    periods = window.by_period(window.sums.lots, share=share, out=pl.sum("out"), escaped=pl.sum("escaped"))
    y = number_axis([0, 0.01], periods["share"], is_share=True)
    measured = window.line_chart("Share of wafers measured", y, periods, "share")
    measured.help = "By when a wafer was processed, so the newest results may be still to come."
    has_spec = any(measurement.has_spec for measurement in window.profile.measurements.values())
    if not periods["share"].sum() or not (has_spec or periods["out"].sum()):
        return [measured]
    periods = periods.filter(pl.col("share") > 0)  # no result is not the same as no failure
    out = window.line_chart("Wafers measured out of spec", count_axis(periods["out"]), periods, "out", "all")
    escapes = periods.filter(pl.col("escaped") > 0)
    out.dots(escapes["time"].to_numpy(), escapes["escaped"].to_numpy(), "flagged", "with no warning before")
    return [measured, out]


def model_charts(window: Window, name: str) -> list[Chart]:
    """Chart the error and the coverage of a measurement's predictions, as they were reported."""
    measurement = window.profile.measurements[name]
    kind = kind_of(measurement)
    errors = window.sums.errors.filter(pl.col("wafers") > 0, measurement=name)
    if errors.is_empty():
        return []
    periods = window.by_period(
        errors,
        error=(pl.sum("squares") / pl.sum("wafers")) ** kind.error_exponent,
        claimed=(pl.sum("claimed") / pl.sum("wafers")).sqrt(),
        coverage=pl.sum("covered") / pl.sum("intervals"),
    )
    unit = "" if kind.is_class else measurement.unit
    y = number_axis([0, window.noise[name]], bulk(periods["error"]), unit=unit, is_share=kind.is_class)
    charts = [window.line_chart(kind.error_title, y, periods, "error", "on measured wafers")]
    if not kind.is_class:
        claimed = periods["claimed"].clip(upper_bound=y.high)
        charts[0].line(periods["time"], claimed, "foreseen", "as the model expected (u)")
        charts.append(window.line_chart("Inside the interval", share_axis(), periods, "coverage"))
        charts[1].level(window.profile.calibration.coverage, "promised")
    for chart in charts:
        window.mark_models(chart)
    return charts
