"""The weeks that the charts cover, and what happened on the line in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import pairwise

import polars as pl

from hcm_monitor.alerts.records import Incident, Maintenance
from hcm_monitor.history.lookup.known_line import KnownLine
from hcm_monitor.history.stored_state import NightRecord
from hcm_monitor.method import Floats
from hcm_monitor.reporting.axes import DAY, Axis, seconds_of, time_axis
from hcm_monitor.reporting.chart import Chart
from hcm_monitor.trending.digest import Digest

Place = tuple[tuple[str, str | None], ...]  # context columns and their values; empty for the whole line

_OF_RESULTS = ("process_shift", "gauge_shift")
_LONGEST_IN_DAYS = timedelta(weeks=20)
_SHORTEST_IN_WEEKS = timedelta(weeks=4)
_ENOUGH_IN_A_DAY = 10  # measured wafers


@dataclass(frozen=True)
class ModelChange:
    time: datetime
    model: str


def model_changes(nights: Sequence[NightRecord]) -> list[ModelChange]:
    scoring = [night for night in nights if night.model and night.day]
    return [
        ModelChange(
            datetime.fromisoformat(night.first_wafer or night.scored_at or night.day).replace(tzinfo=None),
            night.model,
        )
        for before, night in pairwise(scoring)
        if night.model != before.model
    ]


def last_weeks(digest: Digest, weeks: int) -> Digest:
    """They end at the newest wafer, so a history that was replayed is charted too."""
    end = digest.lots["time"].max()
    if not isinstance(end, datetime):
        return digest
    return digest.where(pl.col("time").is_between(end - timedelta(weeks=weeks), end, closed="right"))


def seconds(times: pl.Series) -> Floats:
    return times.dt.epoch("s").cast(pl.Float64).to_numpy()


@dataclass(frozen=True, kw_only=True)
class Window:
    line: KnownLine
    digest: Digest  # of its lots alone
    incidents: list[Incident]
    maintenance: list[Maintenance]
    model_changes: list[ModelChange]

    @cached_property
    def axis(self) -> Axis:
        return time_axis(seconds(self.digest.lots["time"]))

    @cached_property
    def period(self) -> str:
        """For shares and errors, "day" or "week": the shorter, if it holds enough wafers."""
        lots = self.digest.lots
        span = timedelta(seconds=self.axis.high - self.axis.low)
        is_sparse = lots["measured"].sum() < _ENOUGH_IN_A_DAY * lots["time"].dt.date().n_unique()
        return "week" if span > (_SHORTEST_IN_WEEKS if is_sparse else _LONGEST_IN_DAYS) else "day"

    @property
    def start_of_period(self) -> pl.Expr:
        return pl.col("time").dt.truncate(f"1{self.period[0]}")

    @cached_property
    def axis_of_periods(self) -> Axis:
        return time_axis(seconds(self.digest.lots.select(self.start_of_period).to_series()), DAY)

    def mark_models(self, chart: Chart) -> None:
        for change in self.model_changes:
            chart.upright(seconds_of(change.time), "new model", "model", f"model {change.model}")

    def mark_events(self, chart: Chart, measurement: str, place: Place, lots: set[str]) -> None:
        """Those that bear on a chart of these lots."""
        for incident in self.incidents:
            is_there = not lots.isdisjoint(incident.lots)
            if incident.since is None or not is_there or not self._bears_on(incident, measurement):
                continue
            is_shift = incident.kind in _OF_RESULTS
            style, label = ("shift", "shift") if is_shift else ("other", "other incident")
            end = seconds_of(incident.until) if incident.until else chart.x.high
            name = f"{incident.id}: {incident.text.partition('. ')[0]}"
            chart.band(seconds_of(incident.since), end, style, label, name)
        for each in self.maintenance:
            if dict(place).get(each.column, each.value) == each.value:
                name = f"maintenance of {each.column} {each.value}\n{each.note}".strip()
                chart.upright(seconds_of(each.time), "maintenance", "maintenance", name)
        self.mark_models(chart)

    def unsteady_lots(self, measurement: str) -> set[str]:
        """Those of a shift that nobody has accepted, which would widen the control limits."""
        lots: set[str] = set()
        for incident in self.incidents:
            is_accepted = incident.answer is not None and incident.answer.judgement == "fine"
            if (
                incident.kind in (*_OF_RESULTS, "input_shift")
                and not is_accepted
                and self._bears_on(incident, measurement)
            ):
                lots.update(incident.lots)
        return lots

    def _bears_on(self, incident: Incident, measurement: str) -> bool:
        """A shift in results is about one measurement, and about those of the same sites."""
        if incident.kind not in _OF_RESULTS:
            return incident.kind != "data_gap"
        profile = self.line.profile

        def gauged(name: str) -> set[str]:
            return {name, *(profile.sources(name) if name in profile.measurements else ())}

        return not gauged(incident.subject).isdisjoint(gauged(measurement))
