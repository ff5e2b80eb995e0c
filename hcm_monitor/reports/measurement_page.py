"""One measurement's page: its control charts, capability and wafer maps, and the model's error.

Lots that have one spec and one level are a chart group. Each group is charted as a whole, and then by
the values of each other context column that varies in it.
"""

from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from typing import Literal

import numpy as np
import polars as pl
import polars.selectors as cs

from hcm_monitor.profile import ByContext, fold
from hcm_monitor.reports.capability import CapabilityRow, Track
from hcm_monitor.reports.chart import Axis, Chart
from hcm_monitor.reports.lot_sums import ZoneSums, context_keys
from hcm_monitor.reports.site_charts import (
    Place,
    Window,
    class_chart,
    control_chart,
    model_charts,
    shared_axis,
)
from hcm_monitor.reports.wafer_map import Layout, WaferMap, WorstSiteMap, difference_maps, mapped_sites
from hcm_monitor.stats import Floats
from hcm_monitor.stats.metrics import site_mean
from hcm_monitor.table.columns import kind_of
from hcm_monitor.table.limits import sites_by_zone
from hcm_monitor.wording import counted

Axes = dict[str, Axis]  # by zone

_APART = 0.8  # of the variance between lots: values that explain more would make two clouds on one chart
_LOTS_FOR_EACH_VALUE = 4
_MOST_GROUPS = 12  # that are charted
_MOST_VALUES = 16  # of one column in a group
_MOST_IN_ALL = 80  # such values
_MOST_CLASSES = 3
_MOST_IN_OVERVIEW = 12  # rows of capability
_FEWEST_MEASURED = 5  # wafers, for a map without predictions
_RECENT = timedelta(weeks=2)  # for maps, in which older wafers would dilute a new fault


@dataclass(frozen=True)
class Selection:
    """The lots of a chart group, or those of them that have one value in a further column."""

    place: Place
    label: str  # that column and value; or of a whole group, its place
    rows: pl.DataFrame  # of the lot sums
    tracks: list[Track]  # one for each zone; none for a class


@dataclass(frozen=True)
class Panel:
    title: str
    is_whole: bool  # of a chart group, and not by a column
    is_open: bool
    charts: dict[str, Chart]  # by id
    maps: list[WaferMap]
    worst_sites: list[WorstSiteMap]


class MeasurementPage:
    def __init__(self, window: Window, name: str, file: str) -> None:
        self.window = window
        self.name = name
        self.file = file
        self.settings = window.profile.measurements[name]
        self.noise = window.noise[name]
        self.keys = context_keys(window.profile)
        kind = kind_of(self.settings)
        self.is_class = kind.is_class
        self.table = (window.sums.classes if kind.is_class else window.sums.zones).filter(measurement=name)
        self.shifted = window.lots_in(name, "process_shift", "gauge_shift", "input_shift")
        self.misread = window.lots_in(name, "gauge_shift")

        self.rows: list[CapabilityRow] = []
        self.panels: list[Panel] = []
        self.not_charted: list[str] = []
        self.anchors: dict[str, str] = {}  # the id of the first chart of each place, such as "tool DSP-1"
        self._ids = (f"chart-{number}" for number in count(1))
        self._room = _MOST_IN_ALL
        groups = self._split(self.table, {}, self._columns_with_own_spec() or self._column_with_own_level())
        for number, group in enumerate(groups):
            self._add_group(group, is_charted=number < _MOST_GROUPS)
        self.group_rows = [track.row for group in groups for track in group.tracks]
        of_tools = [row for row in self.rows if row not in self.group_rows and row.least_index < np.inf]
        self.worst_place = min(of_tools, key=lambda row: row.least_index, default=None)
        self.group_rows += [self.worst_place] if self.worst_place else []
        least_capable = sorted(self.group_rows, key=lambda row: row.least_index)[:_MOST_IN_OVERVIEW]
        self.in_overview = [row for row in self.group_rows if row in least_capable]

        self.model_charts = model_charts(window, name)
        sums = window.sums.errors.filter(measurement=name).select(cs.numeric().sum()).row(0, named=True)
        self.error = (sums["squares"] / sums["wafers"]) ** kind.error_exponent if sums["wafers"] else None
        self.coverage = sums["covered"] / sums["intervals"] if sums["intervals"] else None
        self.measured = sums["wafers"]
        self.outliers = sums["wild"]
        self.faulty = sums["faulty"]

    def _columns_with_own_spec(self) -> list[str]:
        specs = [self.settings.spec, *(zone.spec for zone in self.settings.zones.values())]
        deciding = {fold(spec.by) for spec in specs if isinstance(spec, ByContext)}
        return [column for column in self.keys if fold(column) in deciding]

    def _column_with_own_level(self) -> list[str]:
        """Find the column, if any, whose values have levels far apart: products of two thicknesses, say."""
        level = pl.col("all_level_mean").list.first()
        in_all = ((level - level.mean().over("zone")) ** 2).sum()
        unexplained = {}
        for column, key in self.keys.items():
            has_enough = self.table["lot"].n_unique() >= _LOTS_FOR_EACH_VALUE * self.table[key].n_unique()
            if has_enough and not self.is_class:
                within = ((level - level.mean().over("zone", key)) ** 2).sum()
                unexplained[column] = self.table.select(within / in_all).item()
        apart = [column for column, share in unexplained.items() if share < 1 - _APART]
        return sorted(apart, key=unexplained.__getitem__)[:1]

    def _split(self, table: pl.DataFrame, place: Place, columns: list[str]) -> list[Selection]:
        """Split the rows of a place by the values of some columns, the largest part first."""
        if keys := [self.keys[column] for column in columns]:
            parts = table.sort(keys, maintain_order=True).partition_by(keys, as_dict=True)
        else:
            parts = {(): table} if table.height else {}
        selections = []
        for values, rows in parts.items():
            own = dict(zip(columns, values, strict=True))
            zones = [] if self.is_class else rows.partition_by("zone")
            where = _in_words(place | own)
            tracks = [Track(zone, where, self.shifted, self.window.profile) for zone in zones]
            selections.append(Selection(place | own, _in_words(own), rows, tracks))
        return sorted(selections, key=lambda selection: -selection.rows.height)

    def _add_group(self, group: Selection, is_charted: bool) -> None:
        self.rows += [track.row for track in group.tracks]
        by_column = {}
        for column, key in self.keys.items():
            parts = self._split(group.rows, group.place, [column]) if group.rows[key].n_unique() > 1 else []
            self.rows += [track.row for part in parts for track in part.tracks]
            if is_charted:
                shown = parts[: min(_MOST_VALUES, self._room)]
                self._room -= len(shown)
                self.not_charted += [_in_words(part.place) for part in parts[len(shown) :]]
                if shown:
                    by_column[column] = sorted(shown, key=lambda part: part.label)
        if is_charted:
            self._add_panels(group, by_column)
        else:
            self.not_charted.append(group.label)

    def _add_panels(self, group: Selection, by_column: dict[str, list[Selection]]) -> None:
        of_parts = [track for parts in by_column.values() for part in parts for track in part.tracks]
        axes = {}
        for whole in group.tracks:
            of_zone = [track for track in of_parts if track.row.zone == whole.row.zone]
            axes[whole.row.zone] = shared_axis([whole, *of_zone], self.settings.unit)
        self._add_panel(group.label if group.place else "Whole line", [group], axes, is_whole=True)
        for column, parts in by_column.items():
            self._add_panel(f"{group.label}, by {column}" if group.place else f"By {column}", parts, axes)

    def _add_panel(self, title: str, parts: list[Selection], axes: Axes, is_whole: bool = False) -> None:
        in_trouble = {f"{each.column} {each.value}" for each in self.window.incidents if each.is_unaccepted}
        is_open = is_whole or any(part.label in in_trouble for part in parts)
        charts = {id: chart for part in parts for id, chart in self._charts(part, axes, is_whole).items()}
        maps = self._maps(parts, is_whole) if mapped_sites(self.settings) else []
        self.panels.append(Panel(title, is_whole, is_open, charts, maps, self._worst_sites(parts)))

    def _charts(self, lots: Selection, axes: Axes, is_whole: bool) -> dict[str, Chart]:
        window = self.window
        prefix = "" if is_whole else f"{lots.label}: "
        charts = {}
        for track in lots.tracks:
            zone = track.row.zone
            title = prefix + (f"{self.name}, {zone}" if zone else self.name)
            charts[next(self._ids)] = control_chart(title, track, window.axis, axes[zone], self.misread)
        for label in self._charted_classes() if self.is_class else []:
            subject = "rejected" if label is None else f"of “{label}”"
            title = f"{prefix}share {subject}, by {window.period}"
            charts[next(self._ids)] = class_chart(title, lots.rows, label, window)
        for id, chart in charts.items():
            window.mark_events(chart, self.name, lots.place, is_whole)
            for words in (lots.label, _in_words(lots.place)) if lots.place else ():
                self.anchors.setdefault(words, id)
        return charts

    def _charted_classes(self) -> list[str | None]:
        """Choose the rejects, which None stands for; or with no spec, the commonest after the usual class."""
        if self.settings.has_spec:
            return [None]
        counts = self.table.group_by("label").agg(pl.sum("measured", "predicted"))
        usual, *others = counts.sort("measured", "predicted", "label", descending=True)["label"]
        return others[:_MOST_CLASSES] or [usual]

    def _maps(self, parts: list[Selection], is_whole: bool) -> list[WaferMap]:
        """Map a group's recent mean wafer, or its parts' shapes. Results come before predictions."""
        means = {}
        notes = {}
        for part in parts:
            rows = part.rows.filter(pl.col("time") > self.table["time"][-1] - _RECENT)
            values, measured = self._mean_wafer(rows, "measured")
            notes[part.label] = counted(measured, "measured wafer")
            if measured < _FEWEST_MEASURED:
                values, wafers = self._mean_wafer(rows, "all")
                notes[part.label] = f"{counted(wafers, 'wafer')}, {wafers - measured:,} only predicted"
            if not np.isnan(values[mapped_sites(self.settings)]).all():
                means[part.label] = values
        if is_whole:
            layout = Layout(self.settings, self.noise)
            shown = {label: values[mapped_sites(self.settings)] for label, values in means.items()}
            maps = [WaferMap(layout, label, values, values) for label, values in shown.items()]
        else:
            maps = difference_maps(self.settings, self.noise, _shapes_against_others(means))
        for each in maps:
            each.note = notes[each.title]
        return maps

    def _worst_sites(self, parts: list[Selection]) -> list[WorstSiteMap]:
        maps = []
        for part in parts:
            is_there = [pl.col(self.keys[column]).eq_missing(value) for column, value in part.place.items()]
            sites = self.window.sums.worst_sites.filter(*is_there, measurement=self.name)
            if sites.height:
                maps.append(WorstSiteMap(part.label, sites, self.window.profile, self.name, self.noise))
        return maps

    def _mean_wafer(self, rows: pl.DataFrame, kind: Literal["measured", "all"]) -> tuple[Floats, int]:
        """Give each site's mean, and the most wafers that any site has."""
        counts, totals = np.zeros((2, len(self.settings.columns)))
        for zone_rows in rows.partition_by("zone"):
            lots = ZoneSums(zone_rows).subgroups(kind)
            sites = sites_by_zone(self.settings)[zone_rows["zone"][0]]
            counts[sites] = lots.count.sum(axis=0)
            totals[sites] = (lots.count * lots.mean).sum(axis=0)
        return totals / np.where(counts > 0, counts, np.nan), int(counts.max())


def _shapes_against_others(means: dict[str, Floats]) -> dict[str, Floats]:
    """Take out of each mean wafer its level, and the median shape or that of the only other one."""
    if len(means) < 2:
        return {}
    wafers = np.array(list(means.values()))
    shapes = wafers - site_mean(wafers)[:, None]
    median = pl.DataFrame(shapes, orient="row").fill_nan(None).median().to_numpy()
    differences = shapes - (shapes[::-1] if len(means) == 2 else median)
    return dict(zip(means, differences - site_mean(differences)[:, None], strict=True))  # some may lack sites


def _in_words(place: Place) -> str:
    return ", ".join(f"{column} {value or '(blank)'}" for column, value in place.items()) or "whole line"
