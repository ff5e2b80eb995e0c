"""Cells in which to look for shifts, and the way from alerts to the search's arrays and back."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import compress

import numpy as np
import polars as pl

from hcm_monitor.alerts.faults.evidence import GAUGE
from hcm_monitor.alerts.lot_means import is_at, row_numbers
from hcm_monitor.alerts.records import Alert, Place, Segment
from hcm_monitor.method import Bools, Floats
from hcm_monitor.method.shifts.explaining import Level, Shift
from hcm_monitor.method.shifts.features import ShiftFeatures
from hcm_monitor.method.shifts.search import Cells, Scope
from hcm_monitor.method.shifts.sequence import Sequence
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import context_columns, lot_codes

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_MOST_VALUES = 100  # of a column, the commonest
# Where the cells cannot decide, the wafers get the blame before the gauge, which is the safer mistake.
_LINE_FAVOUR = -0.5
_GAUGE_FAVOUR = -1.5


@dataclass(frozen=True, kw_only=True)
class FoundShift:
    """A shift in an alert's own terms."""

    place: Place
    segments: list[Segment]
    until: datetime | None
    rivals: list[Place]
    last_good: datetime | None
    sites: list[str]

    def placing(self, alert: Alert) -> Alert:
        """The alert with this place and these times."""
        last_good = self.last_good
        if alert.is_carried_over and alert.last_good and alert.last_good < self.segments[0].since:
            last_good = max(
                alert.last_good, last_good or datetime.min
            )  # the new model may have learned that lot
        return replace(
            alert,
            column=self.place.column,
            values=[self.place.value] if self.place.column else [],
            since=self.segments[0].since,
            until=self.until,
            rivals=self.rivals,
            last_good=last_good,
        )


@dataclass(frozen=True, kw_only=True)
class Signal:
    ids: pl.DataFrame  # of each cell, oldest first: `lot`, `time`, the context and GAUGE
    is_new: Bools  # in this run
    values: Floats  # (cells, features), NaN for none
    variances: Floats  # on a healthy line
    has_site: Bools | None = None  # (cells, names), for results
    features: ShiftFeatures
    names: list[str]  # the sites or the inputs
    to_features: Callable[[Floats], Floats]  # from a size for each name, in its unit
    to_units: Callable[[Floats], Floats]
    profile: Profile

    def follow(
        self, known: list[tuple[Alert, list[Segment]]], own_kinds: Collection[str]
    ) -> list[FoundShift]:
        """Each known shift as it is now, and then the new ones. Alerts of other kinds keep their times."""
        places = list(dict.fromkeys([*(alert.place for alert, _ in known), *self._places()]))
        is_known = np.isfinite(self.values) & np.isfinite(self.variances)
        cells = Cells(
            time=self.ids["time"].dt.epoch("us").to_numpy().astype(float),
            lot=lot_codes(self.ids),
            values=np.where(is_known, self.values, 0),
            weights=np.where(is_known, 1 / self.variances, 0),
        )
        way = [GAUGE, *context_columns(self.profile).values()]
        previous = self.ids.select(pl.int_range(pl.len()).alias("(row)"), *way)
        previous = previous.select(pl.col("(row)").shift(fill_value=-1).over(way))
        scopes = [self._scope(place) for place in places]
        sequence = Sequence(cells, scopes, self.features, previous.to_series().to_numpy(), self.has_site)
        shifts = [self._shift(alert, segments, places, own_kinds) for alert, segments in known]
        return [self._found(shift, places) for shift in sequence.follow(shifts, self.is_new)]

    def _places(self) -> list[Place]:
        """A context value that all cells have is the whole line."""
        columns = context_columns(self.profile)
        columns = {name: ours for name, ours in columns.items() if self.ids[ours].n_unique() > 1}
        if self.profile.columns.gauge:
            columns[self.profile.columns.gauge] = GAUGE
        places = [Place()]
        for name, ours in columns.items():
            counts = self.ids.group_by(value=ours).len().drop_nulls().sort("len", "value", descending=True)
            places += [Place(name, value) for value in counts["value"].head(_MOST_VALUES).sort()]
        return places

    def _scope(self, place: Place) -> Scope:
        if place.column == self.profile.columns.gauge:
            return Scope(row_numbers(self.ids, pl.col(GAUGE).eq_missing(place.value)), _GAUGE_FAVOUR)
        rows = row_numbers(self.ids, is_at(place.column, [place.value], self.profile))
        return Scope(rows, 0 if place.column else _LINE_FAVOUR)

    def _shift(
        self, alert: Alert, segments: list[Segment], places: list[Place], own_kinds: Collection[str]
    ) -> Shift:
        is_answered = alert.answer is not None and not alert.answer.is_maintenance
        # An answer covers the effect that was known; or that the wafers did not follow a faulty sensor.
        is_fixed = is_answered and alert.state == "fine" and segments is alert.in_results
        return Shift(
            scope=places.index(alert.place),
            levels=[
                Level(_as_number(each.since), self._features(each.sizes), each.lots) for each in segments
            ],
            until=_as_number(alert.until) if alert.until else np.inf,
            last_good=_as_number(alert.last_good) if alert.last_good else None,
            rivals=[places.index(rival) for rival in alert.rivals if rival in places],
            sites=np.isin(self.names, alert.sites),
            is_pinned=alert.kind not in own_kinds,
            is_answered=is_answered,
            is_accepted=alert.state == "fine",
            harmless=-self._features(alert.in_predictions) if is_fixed else None,
        )

    def _features(self, sizes: dict[str, float]) -> Floats:
        return self.to_features(np.array([sizes.get(name, 0.0) for name in self.names]))

    def _found(self, shift: Shift, places: list[Place]) -> FoundShift:
        segments = []
        for level in shift.levels:
            sizes = zip(self.names, self.to_units(level.size).tolist(), strict=True)
            segments.append(
                Segment(_as_time(level.since), {name: size for name, size in sizes if size}, level.lots)
            )
        return FoundShift(
            place=places[shift.scope],
            segments=segments,
            until=None if shift.until == np.inf else _as_time(shift.until),
            rivals=[places[scope] for scope in shift.rivals],
            last_good=None if shift.last_good is None else _as_time(shift.last_good),
            sites=[] if shift.sites is None else list(compress(self.names, shift.sites)),
        )


def _as_number(time: datetime) -> float:
    return (time - _EPOCH) / _MICROSECOND


def _as_time(number: float) -> datetime:
    return min(_EPOCH + round(number) * _MICROSECOND, datetime.max)
