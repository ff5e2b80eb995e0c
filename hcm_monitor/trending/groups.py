"""The weeks that the charts cover, and what happened on the line in them.

The lots of one measurement in the groups that get a chart, a map and a row of capability.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import pairwise

import polars as pl

from hcm_monitor.alerts.records import Incident, Maintenance
from hcm_monitor.history.latest import KnownLine
from hcm_monitor.history.state_files import NightRecord
from hcm_monitor.profile import ByContext, Profile, fold
from hcm_monitor.reports.chart import DAY, Axis, Chart, seconds_of, time_axis
from hcm_monitor.stats import Floats
from hcm_monitor.trending.lot_sums import Digest, context_keys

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


_APART = 0.8  # of the variance between lots: values that explain more would make two clouds on one chart
_LOTS_FOR_EACH_VALUE = 4
_MOST_FAMILIES = 12  # on a page
_MOST_VALUES = 16  # of one column in a family
_MOST_IN_ALL = 80


@dataclass(frozen=True)
class Group:
    family: Place  # the values that part it from lots with another spec or level
    within: Place  # one more column's value, or none

    @property
    def place(self) -> Place:
        return self.family + self.within

    @property
    def panel_title(self) -> str:
        parts = [place_in_words(self.family)] if self.family or not self.within else []
        title = ", ".join([*parts, *(f"by {column}" for column, _ in self.within)])
        return title if self.family else title[0].upper() + title[1:]

    def rows_of(self, table: pl.DataFrame, profile: Profile) -> pl.DataFrame:
        keys = context_keys(profile)
        return table.filter(True, *(pl.col(keys[name]).eq_missing(value) for name, value in self.place))


def place_in_words(place: Place) -> str:
    return ", ".join(f"{name} {value or '(blank)'}" for name, value in place) or "whole line"


def groups_of(table: pl.DataFrame, profile: Profile, measurement: str) -> Iterator[Group]:
    """Each family, the largest first, and after it the values of each other column that varies in it."""
    keys = context_keys(profile)
    parting = _with_own_spec(profile, measurement) or _with_own_level(table, profile)
    for family in _places(table, {name: keys[name] for name in parting}):
        whole = Group(family, ())
        yield whole
        rows = whole.rows_of(table, profile)
        for name, key in keys.items():
            if rows[key].n_unique() > 1:
                yield from (Group(family, within) for within in _places(rows, {name: key}))


def in_panels(groups: list[Group]) -> list[list[Group]]:
    """A panel is a family, or the values of one column in it. The largest, as many as a page can take."""
    panels: dict[tuple[Place, str], list[Group]] = defaultdict(list)
    families = [group.family for group in groups if not group.within][:_MOST_FAMILIES]
    room = _MOST_IN_ALL
    for group in groups:
        panel = panels[group.family, group.panel_title]
        if group.family in families and (not group.within or (room and len(panel) < _MOST_VALUES)):
            panel.append(group)
            room -= bool(group.within)
    return [
        sorted(panel, key=lambda group: place_in_words(group.within)) for panel in panels.values() if panel
    ]


def _places(table: pl.DataFrame, keys: dict[str, str]) -> list[Place]:
    if not keys:
        return [()] if table.height else []
    counts = table.group_by(*keys.values()).len().sort(pl.col("len").cast(pl.Int64).neg(), *keys.values())
    return [tuple(zip(keys, values, strict=True)) for values in counts.drop("len").iter_rows()]


def _with_own_spec(profile: Profile, measurement: str) -> list[str]:
    settings = profile.measurements[measurement]
    specs = [settings.spec, *(zone.spec for zone in settings.zones.values())]
    deciding = {fold(spec.by) for spec in specs if isinstance(spec, ByContext)}
    return [name for name in profile.columns.context if fold(name) in deciding]


def _with_own_level(table: pl.DataFrame, profile: Profile) -> list[str]:
    """The column, if there is one, whose values have levels far apart: products of two thicknesses, say."""
    if "all_level_mean" not in table.columns:
        return []
    level = pl.col("all_level_mean").list.first()
    left_over = {}
    for name, key in context_keys(profile).items():
        if table["lot"].n_unique() >= _LOTS_FOR_EACH_VALUE * table[key].n_unique():
            within = ((level - level.mean().over("zone", key)) ** 2).sum()
            in_all = ((level - level.mean().over("zone")) ** 2).sum()
            left_over[name] = table.select(within / in_all).item()
    apart = [name for name in left_over if left_over[name] < 1 - _APART]
    return sorted(apart, key=left_over.__getitem__)[:1]
