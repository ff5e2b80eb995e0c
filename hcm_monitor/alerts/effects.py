"""What alerts, and people's answers to them, mean for wafers.

`AffectedWafers` selects the wafers of one alert, and `AlertEffects` applies all alerts to a table of wafers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from hcm_monitor.alerts.lot_means import WRONG_DATE, is_at
from hcm_monitor.alerts.records import Alert, Maintenance, Segment
from hcm_monitor.profile import Profile
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.table.columns import (
    RESULT_RUN,
    MeasurementColumns,
    columns_of,
    context_columns,
    gauge_column,
    gauged_numbers,
    identity,
    measured_columns,
    site_series,
)
from hcm_monitor.wafers import Wafers
from hcm_monitor.wafers.geometry import figure_of

_OF_INPUTS = ("input_shift", "new_context")
_OF_WAFERS = ("process_shift", *_OF_INPUTS)
_OF_MISSING_INPUTS = ("blank_sensor", "frozen_sensor", "absent_column")
_OF_GAUGES = ("gauge_shift", "stuck_gauge")


def shifted_measurements(segments: list[Segment], profile: Profile) -> list[str]:
    sites = {site for segment in segments for site in segment.sizes}
    return [name for name in gauged_numbers(profile) if sites & set(profile.targets(name))]


def with_figures(name: str, profile: Profile) -> list[str]:
    """List a measurement, and those that are derived from it."""
    return [other for other in profile.measurements if name in (other, *profile.sources(other))]


def sizes_at(table: pl.DataFrame, segments: list[Segment], names: Sequence[str]) -> Floats:
    """Give (wafers, names): the sizes of the segment that each wafer's time lies in, or else of the last."""
    sizes = np.array([[segment.sizes.get(name, 0.0) for name in names] for segment in segments])
    number = np.zeros(table.height, dtype=np.intp)
    for segment in segments[1:]:
        number += (table["time"] >= segment.since).fill_null(True).to_numpy()
    return np.asarray(sizes[number])


@dataclass
class Offsets:
    """Collects shifts, and adds them to the sites of a wafer table. The derived figures move along."""

    table: pl.DataFrame
    profile: Profile
    by_name: dict[str, Floats] = field(default_factory=dict)  # (wafers, sites)

    def add(self, segments: list[Segment], factors: Bools | Floats) -> None:
        for name in shifted_measurements(segments, self.profile):
            self.add_to(name, segments, factors)

    def add_to(self, name: str, segments: list[Segment], factors: Bools | Floats) -> None:
        sizes = sizes_at(self.table, segments, self.profile.targets(name)) * factors[:, None]
        self.by_name[name] = sizes + self.by_name.get(name, 0)

    def on_predictions(self) -> pl.DataFrame:
        return self._on(lambda columns: columns.raw_pred)

    def on_readings(self) -> pl.DataFrame:
        return self._on(lambda columns: columns.measured)

    def _on(self, which: Callable[[MeasurementColumns], list[str]]) -> pl.DataFrame:
        table, profile = self.table, self.profile
        if not self.by_name:
            return table
        columns = {name: which(columns_of(profile, name)) for name in profile.measurements}
        before = {name: table.select(columns[name]).to_numpy() for name in gauged_numbers(profile)}
        after = {name: values + self.by_name.get(name, 0) for name, values in before.items()}
        moved = {name: after[name] for name in self.by_name}
        for name in profile.measurements:
            if set(profile.sources(name)) & set(self.by_name):
                figure = figure_of(profile, name)
                change = np.nan_to_num(figure.of(after) - figure.of(before))
                moved[name] = table.select(columns[name]).to_numpy() + change
        return table.with_columns(each for name in moved for each in site_series(columns[name], moved[name]))


@dataclass(frozen=True)
class AffectedWafers:
    """The wafers of a table that an alert is about. The table has `lot`, `time` and the context."""

    alert: Alert
    table: pl.DataFrame
    profile: Profile

    @property
    def during(self) -> Bools:
        """Those at its place, from its first evidence to its end."""
        is_in_time = pl.col("time") >= _time(self.alert.since or datetime.min)
        is_in_time &= pl.col("time") < _time(self.alert.until or datetime.max)
        if self.alert.shown_as == "data_gap":
            is_in_time = self._is_in_lots | (not self.alert.is_over)
        return self._rows(self._is_at_place & is_in_time.fill_null(self._is_in_lots))

    @property
    def in_doubt(self) -> Bools:
        """Those of its lots, back to the last good one, that no answer covers."""
        before = _time(self.alert.last_good) - pl.col("time")
        after = pl.col("time") - _time(self.alert.last_wafer)
        is_other_pass = before.is_between(timedelta(0), WRONG_DATE).fill_null(False)
        is_other_pass |= after.is_between(timedelta(0), WRONG_DATE, closed="right").fill_null(False)
        return self._rows(self._is_at_place & self._is_in_lots & ~is_other_pass & ~self._is_answered_fine)

    @property
    def at_place(self) -> Bools:
        """Those at its place, at any time."""
        return self._rows(self._is_at_place)

    @property
    def accepted(self) -> Bools:
        """Those of `during` that an answer of `fine` covers."""
        return self.during & self._rows(self._is_answered_fine)

    def read(self, name: str) -> Bools:
        """Select those that the shifted gauge read. A result that comes after the alert's end is sound."""
        gauge = gauge_column(self.profile, name)
        was_read = pl.col(gauge).eq_missing(self.alert.place.value) if gauge else self._is_in_lots
        if self.alert.is_over and RESULT_RUN in self.table.columns:
            was_read &= pl.col(RESULT_RUN).fill_null(0) <= self.alert.ended_run
        return self._rows(was_read) & self.during

    def stuck(self, name: str) -> Bools:
        """Select those whose result, at the sites that it has, is the reading which a gauge repeats."""
        columns = measured_columns(self.profile)
        reading = self.alert.reading
        sites = self.profile.targets(name)
        is_same = [pl.col(columns[site]) == reading[site] for site in sites if site in reading]
        if not is_same:
            return self._rows(pl.lit(False))
        is_stuck = pl.any_horizontal(is_same) & pl.all_horizontal(each.fill_null(True) for each in is_same)
        gauge = gauge_column(self.profile, name)
        if gauge and self.alert.values:
            is_stuck &= pl.col(gauge).is_in(self.alert.values)
        until = self.alert.until or datetime.max
        is_during = pl.col("time").is_between(_time(self.alert.since), _time(until))
        is_stuck &= self._is_in_lots | is_during.fill_null(not self.alert.is_over)
        return self._rows(is_stuck.fill_null(False) & ~self._is_answered_fine)

    def lack_result(self, name: str) -> Bools:
        """Select those that are not measured at most of the sites which showed the alert."""
        columns = measured_columns(self.profile)
        sites = [columns[site] for site in self.profile.targets(name) if site in self.alert.sites]
        if not sites:
            return self._rows(~columns_of(self.profile, name).is_measured)
        return self._rows(2 * pl.sum_horizontal(pl.col(sites).is_not_null()) <= len(sites))

    @property
    def _is_in_lots(self) -> pl.Expr:
        return pl.col("lot").is_in(self.alert.lots)

    @property
    def _is_at_place(self) -> pl.Expr:
        column = "" if self.alert.kind in _OF_GAUGES else self.alert.column
        return is_at(column, self.alert.values, self.profile)

    @property
    def _is_answered_fine(self) -> pl.Expr:
        answer = self.alert.answer
        if answer is None or not self.alert.was_accepted:
            return pl.lit(False)
        return (pl.col("time") <= _time(answer.until)).fill_null(self.alert.state != "open")

    def _rows(self, condition: pl.Expr) -> Bools:
        return self.table.select(condition & pl.repeat(True, pl.len())).to_series().to_numpy(writable=True)


def _time(time: datetime | None) -> pl.Expr:
    return pl.lit(time, pl.Datetime("us"))


@dataclass(frozen=True)
class Waiver:
    """People have accepted a column's new value, or an input's gap, on some wafers."""

    rows: Bools
    name: str


@dataclass(frozen=True)
class AlertEffects:
    """Applies the alerts in force to wafers: corrects inputs, predictions and readings, and finds holds."""

    profile: Profile
    alerts: list[Alert] = field(default_factory=list)
    maintenance: list[Maintenance] = field(default_factory=list)

    def _each(self, table: pl.DataFrame, *kinds: str) -> Iterator[tuple[Alert, AffectedWafers]]:
        for alert in self.alerts:
            if alert.kind in kinds:
                yield alert, AffectedWafers(alert, table, self.profile)

    def _accepted(self, table: pl.DataFrame, *kinds: str) -> Iterator[tuple[Alert, Bools]]:
        return ((alert, wafers.accepted) for alert, wafers in self._each(table, *kinds) if alert.was_accepted)

    # Inputs that people have accepted.

    def with_usual_inputs(self, wafers: Wafers) -> Wafers:
        """Take accepted shifts out of the inputs, and blank a sensor that is known to be frozen."""
        if not any(alert.was_accepted for alert in self.alerts):
            return wafers
        values = wafers.values.to_dict()
        ids = identity(wafers, self.profile)
        for alert, rows in self._accepted(ids, *_OF_INPUTS):
            for name in moved_inputs(alert) & set(self.profile.inputs):
                values[name] = values[name] - pl.Series(sizes_at(ids, alert.in_inputs, [name])[:, 0] * rows)
        for alert, rows in self._accepted(ids, "frozen_sensor"):
            for name in set(alert.subjects) & set(self.profile.inputs):
                values[name] = values[name].set(pl.Series(rows), None)
        return Wafers(wafers.ids, pl.DataFrame(values))

    def with_effect_of_inputs(self, table: pl.DataFrame) -> pl.DataFrame:
        """Give the network's predictions back what `with_usual_inputs` took from them."""
        offsets = Offsets(table, self.profile)
        for alert, rows in self._accepted(table, *_OF_INPUTS):
            offsets.add(alert.predicted_segments, rows)
        return offsets.on_predictions()

    def waivers(self, wafers: Wafers) -> Iterator[Waiver]:
        for alert, rows in self._accepted(identity(wafers, self.profile), "new_context", *_OF_MISSING_INPUTS):
            names = [alert.column] if alert.kind == "new_context" else alert.subjects
            yield from (Waiver(rows, name) for name in names)

    # Shifts in the wafers themselves.

    def with_accepted_shifts(self, table: pl.DataFrame) -> pl.DataFrame:
        """Move the network's predictions by the shifts that people have accepted."""
        offsets = Offsets(table, self.profile)
        for alert, rows in self._accepted(table, *_OF_WAFERS):
            offsets.add(alert.in_results, rows)
        return offsets.on_predictions()

    def unexplained_errors(self, table: pl.DataFrame) -> pl.DataFrame:
        """Drop the wafers whose inputs have an open incident, and move the predictions by every shift."""
        if unfamiliar := [wafers.during & ~wafers.accepted for _, wafers in self._each(table, *_OF_INPUTS)]:
            table = table.filter(~np.any(unfamiliar, axis=0))
        offsets = Offsets(table, self.profile)
        for alert, wafers in self._each(table, *_OF_WAFERS):
            offsets.add(alert.in_results, wafers.during)
        return offsets.on_predictions()

    def held(self, table: pl.DataFrame) -> dict[str, Bools]:
        """Select by measurement the wafers that may have a shift, and lack the result that would tell."""
        holding = [(alert, name) for alert in self.alerts if alert.holds for name in alert.holds_for]
        return self._lacking_results(table, holding)

    def after_bad_lots(self, table: pl.DataFrame) -> dict[str, Bools]:
        """Likewise select those that followed a bad lot."""
        ongoing = [alert for alert in self.alerts if alert.kind == "bad_lot" and not alert.is_over]
        return self._lacking_results(table, [(alert, alert.subjects[0]) for alert in ongoing])

    def _lacking_results(self, table: pl.DataFrame, wanted: list[tuple[Alert, str]]) -> dict[str, Bools]:
        found: dict[str, Bools] = {}
        for alert, name in wanted:
            if name in self.profile.measurements:
                wafers = AffectedWafers(alert, table, self.profile)
                found[name] = (wafers.in_doubt & wafers.lack_result(name)) | found.get(name, False)
        return found

    def last_maintenance(self, table: pl.DataFrame) -> dict[str, pl.Series]:
        """Give by context column the time at which each wafer's tool was last serviced before it."""
        last: dict[str, pl.Series] = {}
        for name, column in context_columns(self.profile).items():
            times = [
                pl.when(pl.col(column) == each.value, pl.col("time") >= each.time).then(each.time)
                for each in self.maintenance
                if each.column == name
            ]
            if times:
                last[name] = table.select(pl.max_horizontal(times)).to_series()
        return last

    # Gauges that are stuck or have shifted.

    def stuck(self, table: pl.DataFrame) -> dict[str, Bools]:
        """Select by measurement, derived ones too, the wafers that a stuck gauge read."""
        return self._with_figures(
            (name, wafers.stuck(name))
            for alert, wafers in self._each(table, "stuck_gauge")
            for name in alert.subjects
            if name in self.profile.measurements
        )

    def misread(self, table: pl.DataFrame, *, accepted_too: bool = False) -> dict[str, Bools]:
        """Likewise select those that a shifted gauge read."""
        return self._with_figures(
            (name, wafers.read(name) & (accepted_too | ~wafers.accepted))
            for alert, wafers in self._each(table, "gauge_shift")
            for name in shifted_measurements(alert.in_results, self.profile)
        )

    def _with_figures(self, rows_by_source: Iterator[tuple[str, Bools]]) -> dict[str, Bools]:
        found: dict[str, Bools] = {}
        for source, rows in rows_by_source:
            for name in with_figures(source, self.profile) if rows.any() else ():
                found[name] = rows | found.get(name, False)
        return found

    def without_stuck_readings(self, table: pl.DataFrame) -> pl.DataFrame:
        return self._blanked(table, self.stuck(table))

    def corrected(self, table: pl.DataFrame, times: float = 1) -> pl.DataFrame:
        """Blank stuck readings, and take so many times a gauge's shift from its readings."""
        table = self.without_stuck_readings(table)
        offsets = Offsets(table, self.profile)
        for alert, wafers in self._each(table, "gauge_shift"):
            for name in shifted_measurements(alert.in_results, self.profile):
                offsets.add_to(name, alert.in_results, wafers.read(name) * -float(times))
        return offsets.on_readings()

    def trusted(self, table: pl.DataFrame, but_for: Bools | None = None) -> pl.DataFrame:
        """Blank the readings of a faulty gauge, unless that is accepted."""
        for faulty in (self.stuck(table), self.misread(table)):
            if but_for is not None:
                faulty = {name: rows & ~but_for for name, rows in faulty.items()}
            table = self._blanked(table, faulty)
        return table

    def _blanked(self, table: pl.DataFrame, rows_by_name: dict[str, Bools]) -> pl.DataFrame:
        blanked = [
            table[column].set(pl.Series(rows), None)
            for name, rows in rows_by_name.items()
            for column in columns_of(self.profile, name).measured
        ]
        return table.with_columns(blanked) if blanked else table


def moved_inputs(alert: Alert) -> set[str]:
    return {name for segment in alert.in_inputs for name in segment.sizes}


def lots_affected_differently(before: list[Alert], after: list[Alert]) -> set[str]:
    """Find the lots that an alert has begun or ceased to hold, to flag, or to distrust the readings of."""
    known = {alert.id: alert for alert in before}
    changed = (alert for alert in after if alert != known.get(alert.id))
    return {lot for alert in changed for lot, _ in _effects(alert) ^ _effects(known.get(alert.id))}


def _effects(alert: Alert | None) -> set[tuple[str, str]]:
    """Give its lots, each with what the alert does to it."""
    if alert is None:
        return set()
    if alert.kind in _OF_GAUGES:
        return {(lot, f"{alert.values} {alert.was_accepted}") for lot in alert.lots}
    if alert.kind.endswith("_sensor") or (alert.kind == "bad_lot" and not alert.is_over):
        return {(lot, alert.kind) for lot in alert.lots}
    return {(lot, f"{alert.holds_for} {alert.place}") for lot in alert.lots if alert.holds}
