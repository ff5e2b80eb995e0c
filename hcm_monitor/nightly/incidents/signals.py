"""Cells in which to look for shifts, and the way from stored cases to the search's arrays and back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from hcm_monitor.history.incident_records import Case, Stretch
from hcm_monitor.method import Floats
from hcm_monitor.method.shifts.explaining import Level, Shift, explain
from hcm_monitor.method.shifts.lenses import Lens
from hcm_monitor.method.shifts.search import MEDIAN_SQUARE, Cells, Scope
from hcm_monitor.nightly.incidents.stays import Where, context_keys, is_at
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import lot_codes

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_MOST_VALUES = 100  # of a column, the commonest
# Where the cells cannot decide, the wafers get the blame before the gauge, which is the safer mistake.
_LINE_FAVOUR = -0.5
_GAUGE_FAVOUR = -1.5
_FEWEST_PAIRS = 10
_LATEST_PAIRS = 40
_BY_CHANCE = 1.4  # a variance from so few pairs may be this much too high


@dataclass(frozen=True, kw_only=True)
class Course:
    """A shift in a case's own terms."""

    where: Where
    stretches: list[Stretch]
    until: datetime | None
    rivals: list[Where]
    last_good: datetime | None


@dataclass(frozen=True, kw_only=True)
class Signal:
    ids: pl.DataFrame  # of each cell, oldest first: as a stay's, and its `gauge`
    values: Floats  # (cells, features), NaN for none
    variances: Floats  # on a healthy line
    lens: Lens
    names: list[str]  # the sites or the inputs
    to_features: Callable[[Floats], Floats]  # from a size for each name, in its unit
    to_units: Callable[[Floats], Floats]
    profile: Profile

    def follow(self, known: list[tuple[Case, list[Stretch]]], own_kinds: Iterable[str]) -> list[Course]:
        """The course of each known case, then of each new shift. Cases of other kinds keep their times."""
        places = [Where(case.incident.column, case.incident.value) for case, _ in known]
        places = list(dict.fromkeys([*places, *self._places()]))
        scopes = [self._scope(where) for where in places]
        shifts = [self._shift(case, stretches, places, own_kinds) for case, stretches in known]
        return [self._course(shift, places) for shift in explain(self._cells(), scopes, self.lens, shifts)]

    def _places(self) -> list[Where]:
        """A context value that all cells have is the whole line."""
        keys = context_keys(self.profile)
        keys = {name: key for name, key in keys.items() if self.ids[key].n_unique() > 1}
        if self.profile.columns.gauge:
            keys[self.profile.columns.gauge] = "gauge"
        places = [Where()]
        for name, key in keys.items():
            counts = self.ids.group_by(value=key).len().drop_nulls().sort("len", "value", descending=True)
            places += [Where(name, value) for value in counts["value"].head(_MOST_VALUES).sort()]
        return places

    def _scope(self, where: Where) -> Scope:
        rows = self.ids.select(is_at(where, self.profile)).to_series().arg_true().cast(pl.Int64).to_numpy()
        if where.column in self.profile.columns.context:
            return Scope(rows)
        return Scope(rows, _GAUGE_FAVOUR if where.column else _LINE_FAVOUR)

    def _cells(self) -> Cells:
        is_known = np.isfinite(self.values) & np.isfinite(self.variances)
        weights = np.where(is_known, 1 / (self.variances * self._growth()), 0)
        time = self.ids["time"].dt.epoch("us").to_numpy().astype(float)
        return Cells(time, lot_codes(self.ids), np.where(is_known, self.values, 0), weights)

    def _growth(self) -> Floats:
        """(features,): how much more than expected like cells differ from the next, which is not a shift."""
        row = pl.col("index")
        way = ["gauge", *context_keys(self.profile).values()]
        pairs = self.ids.with_row_index().select(row, earlier=row.shift().over(way)).drop_nulls()
        later, earlier = pairs.cast(pl.Int64).to_numpy().T
        squares = (self.values[later] - self.values[earlier]) ** 2
        squares /= MEDIAN_SQUARE * _BY_CHANCE * (self.variances[later] + self.variances[earlier])
        growth = np.ones(self.values.shape[1])
        for some in (squares, squares[-_LATEST_PAIRS:]):
            is_enough = np.isfinite(some).sum(0) >= _FEWEST_PAIRS
            if is_enough.any():
                growth[is_enough] = np.maximum(growth[is_enough], np.nanmedian(some[:, is_enough], axis=0))
        return growth

    def _shift(
        self, case: Case, stretches: list[Stretch], places: list[Where], own_kinds: Iterable[str]
    ) -> Shift:
        incident = case.incident
        levels = []
        for stretch in stretches:
            levels.append(Level(_as_number(stretch.since), self._features(stretch.sizes), stretch.lots))
        # An answer covers the effect that was known; or that the wafers did not follow a faulty sensor.
        is_covered = (
            incident.answer is not None and incident.state == "fine" and not incident.answer.is_maintenance
        )
        is_fixed = is_covered and stretches is case.in_results
        rivals = [Where(*rival) for rival in case.rivals]
        return Shift(
            scope=places.index(Where(incident.column, incident.value)),
            levels=levels,
            until=_as_number(incident.until) if incident.until else np.inf,
            rivals=[places.index(rival) for rival in rivals if rival in places],
            is_pinned=incident.kind not in own_kinds,
            is_answered=incident.answer is not None and not incident.answer.is_maintenance,
            is_accepted=incident.state == "fine",
            harmless=-self._features(case.in_predictions) if is_fixed else None,
        )

    def _features(self, sizes: dict[str, float]) -> Floats:
        return self.to_features(np.array([sizes.get(name, 0.0) for name in self.names]))

    def _course(self, shift: Shift, places: list[Where]) -> Course:
        stretches = []
        for level in shift.levels:
            sizes = zip(self.names, self.to_units(level.size).tolist(), strict=True)
            stretches.append(
                Stretch(_as_time(level.since), {name: size for name, size in sizes if size}, level.lots)
            )
        return Course(
            where=places[shift.scope],
            stretches=stretches,
            until=None if shift.until == np.inf else _as_time(shift.until),
            rivals=[places[scope] for scope in shift.rivals],
            last_good=None if shift.last_good is None else _as_time(shift.last_good),
        )


def on_course(case: Case, course: Course) -> Case:
    """With the place and times that the search found."""
    since = course.stretches[0].since
    where = course.where
    incident = replace(case.incident, column=where.column, value=where.value, since=since, until=course.until)
    has_left_the_window = course.last_good is None and since == case.incident.since
    return replace(
        case,
        incident=incident,
        rivals=[(rival.column, rival.value) for rival in course.rivals],
        last_good=case.last_good if has_left_the_window else course.last_good,
    )


def _as_number(time: datetime) -> float:
    return (time - _EPOCH) / _MICROSECOND


def _as_time(number: float) -> datetime:
    return min(_EPOCH + round(number) * _MICROSECOND, datetime.max)
