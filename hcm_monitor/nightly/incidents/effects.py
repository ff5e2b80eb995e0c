"""What incidents, and people's answers to them, mean for wafers.

Tables here are wafer tables, with `lot`, `time`, the context, and the columns that each method names.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.history.incident_records import Case, IncidentKind, Maintenance, Stretch
from hcm_monitor.logs import Wafers
from hcm_monitor.logs.geometry import figure_of
from hcm_monitor.method import Bools, Floats
from hcm_monitor.nightly.blind_spots.sensors import SensorFault
from hcm_monitor.nightly.incidents.of_results import gauged_numbers
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import (
    RESULT_RUN,
    MeasurementColumns,
    columns_of,
    context_columns,
    gauge_column,
    identity,
    site_series,
)

Offsets = dict[str, Floats]  # by measurement: (wafers, sites)
_OF_THE_WAFERS: tuple[IncidentKind, ...] = ("process_shift", "input_shift", "new_context")


@dataclass(frozen=True)
class Excuse:
    """People have accepted this about some wafers, so it does not make them unfamiliar."""

    rows: Bools
    mark: str  # how the marks that it excuses begin
    is_whole: bool = True  # and end


@dataclass(frozen=True)
class Effects:
    profile: Profile
    cases: list[Case] = field(default_factory=list)
    maintenance: list[Maintenance] = field(default_factory=list)

    # Inputs that people have accepted.

    def with_usual_inputs(self, wafers: Wafers) -> Wafers:
        """Accepted shifts are taken out, and a sensor that is known to be frozen is not read."""
        values = wafers.values.to_dict()
        ids = identity(wafers, self.profile)
        for case in self._accepted("input_shift", "new_context"):
            names = [name for name in self.profile.inputs if _has_size(case.in_inputs, name)]
            shifts = _sizes(ids, case.in_inputs, names) * self._is_accepted(ids, case)[:, None]
            values |= {
                name: values[name] - pl.Series(shift) for name, shift in zip(names, shifts.T, strict=True)
            }
        for case in self._accepted("data_gap"):
            if case.gap and case.gap.kind == "frozen_sensor":
                rows = pl.Series(self._is_accepted(ids, case))
                values |= {name: values[name].set(rows, None) for name in case.gap.subjects if name in values}
        return Wafers(wafers.ids, pl.DataFrame(values))

    def with_effect_of_inputs(self, table: pl.DataFrame) -> pl.DataFrame:
        """Gives the network's predictions back what `with_usual_inputs` took from them."""
        offsets: Offsets = {}
        for case in self._accepted("input_shift", "new_context"):
            self._add(
                offsets, table, [Stretch(datetime.min, case.in_predictions)], self._is_accepted(table, case)
            )
        return self._moved(table, offsets, lambda columns: columns.raw_pred)

    def excuses(self, wafers: Wafers) -> Iterator[Excuse]:
        ids = identity(wafers, self.profile)
        for case in self._accepted("new_context", "data_gap"):
            rows = self._is_accepted(ids, case)
            incident = case.incident
            if case.gap is None:
                yield Excuse(rows, f"{incident.column} is {incident.value}", is_whole=bool(incident.value))
                continue
            for name in case.gap.subjects:
                marks = (
                    f"{name} is blank",
                    f"{name} is ",
                    f"{name}: blank_sensor",
                    f"{name}: {case.gap.kind}",
                )
                yield from (Excuse(rows, mark) for mark in marks)

    def unexplained(self, faults: list[SensorFault]) -> list[SensorFault]:
        """An input whose shift is accepted is not implausible for that. A further shift is an incident."""
        cases = self._accepted("input_shift", "new_context")
        stretches = [stretch for case in cases if not case.is_over for stretch in case.in_inputs]
        return [
            fault
            for fault in faults
            if fault.trouble != "implausible_sensor" or not _has_size(stretches, fault.input)
        ]

    # Shifts in the wafers themselves.

    def with_accepted_shifts(self, table: pl.DataFrame) -> pl.DataFrame:
        """The network's predictions, moved by the shifts that people have accepted."""
        offsets: Offsets = {}
        for case in self._accepted(*_OF_THE_WAFERS):
            self._add(offsets, table, case.in_results, self._is_accepted(table, case))
        return self._moved(table, offsets, lambda columns: columns.raw_pred)

    def unexplained_errors(self, table: pl.DataFrame) -> pl.DataFrame:
        """The wafers that can speak of the model, with its predictions moved by every shift."""
        for case in self._of_kind("input_shift", "new_context"):
            table = table.filter(~self._is_under(table, case) | self._is_accepted(table, case))
        offsets: Offsets = {}
        for case in self._of_kind(*_OF_THE_WAFERS):
            self._add(offsets, table, case.in_results, self._is_under(table, case))
        return self._moved(table, offsets, lambda columns: columns.raw_pred)

    def held(self, table: pl.DataFrame) -> dict[str, Bools]:
        """By measurement, the wafers that may have a shift, and lack the result that would tell."""
        held: dict[str, Bools] = {}
        for case in self._of_kind("process_shift"):
            incident = case.incident
            if incident.holds and incident.subject in self.profile.measurements:
                is_in_span = (pl.col("time") <= _time(case.last_wafer)).fill_null(True)
                is_in_span &= (pl.col("time") > _time(case.last_good)).fill_null(True)
                is_open = ~columns_of(self.profile, incident.subject).is_measured
                rows = _rows(
                    table, self._is_at(case) & pl.col("lot").is_in(incident.lots) & is_in_span & is_open
                )
                rows &= ~self._is_accepted(table, case, however_early=True)
                held[incident.subject] = rows | held.get(incident.subject, False)
        return held

    def last_maintenance(self, table: pl.DataFrame) -> dict[str, pl.Series]:
        """By context column, when each wafer's value of it was last serviced before the wafer came."""
        last: dict[str, pl.Series] = {}
        for name, column in context_columns(self.profile).items():
            times = [
                pl.when(pl.col(column) == each.value, pl.col("time") >= each.time).then(_time(each.time))
                for each in self.maintenance
                if each.column == name
            ]
            if times:
                last[name] = table.select(pl.max_horizontal(times)).to_series()
        return last

    # A gauge that has shifted.

    def corrected(self, table: pl.DataFrame) -> pl.DataFrame:
        """Its readings, less its shift."""
        offsets: Offsets = {}
        for case in self._of_kind("gauge_shift"):
            for name in self._shifted(case.in_results):
                sizes = _sizes(table, case.in_results, self.profile.targets(name))
                offsets[name] = offsets.get(name, 0) - sizes * self._was_read(table, case, name)[:, None]
        return self._moved(table, offsets, lambda columns: columns.measured)

    def suspect(self, table: pl.DataFrame) -> dict[str, Bools]:
        """By measurement, derived ones too: the wafers that it read, unless its shift is accepted."""
        suspect: dict[str, Bools] = {}
        for case in self._of_kind("gauge_shift"):
            for source in self._shifted(case.in_results):
                rows = self._was_read(table, case, source) & ~self._is_accepted(table, case)
                for name in self.profile.measurements:
                    if rows.any() and source in (name, *self.profile.sources(name)):
                        suspect[name] = rows | suspect.get(name, False)
        return suspect

    def trusted(self, table: pl.DataFrame) -> pl.DataFrame:
        """As if the suspect readings had not been taken."""
        return table.with_columns(
            table[column].set(pl.Series(rows), None)
            for name, rows in self.suspect(table).items()
            for column in columns_of(self.profile, name).measured
        )

    def _was_read(self, table: pl.DataFrame, case: Case, name: str) -> Bools:
        """A result that comes after the shift has ended is sound, however old its wafer is."""
        gauge = gauge_column(self.profile, name)
        if gauge is None:
            return np.zeros(table.height, dtype=bool)
        was_read = pl.col(gauge).eq_missing(case.incident.value)
        if case.is_over and RESULT_RUN in table.columns:
            was_read &= pl.col(RESULT_RUN).fill_null(0) <= case.ended_run
        return _rows(table, was_read) & self._is_under(table, case)

    # Which wafers a case is about.

    def _of_kind(self, *kinds: IncidentKind) -> list[Case]:
        return [case for case in self.cases if case.incident.kind in kinds]

    def _accepted(self, *kinds: IncidentKind) -> list[Case]:
        return [case for case in self._of_kind(*kinds) if case.is_fine]

    def _is_at(self, case: Case) -> pl.Expr:
        incident = case.incident
        if not incident.column or not incident.value or incident.kind == "gauge_shift":
            return pl.lit(True)
        column = context_columns(self.profile).get(incident.column)
        values = case.gap.values if case.gap else [incident.value]
        return pl.col(column).is_in(values).fill_null(False) if column else pl.lit(False)

    def _is_under(self, table: pl.DataFrame, case: Case) -> Bools:
        incident = case.incident
        is_in_time = pl.col("time") >= _time(incident.since or datetime.min)
        is_in_time &= pl.col("time") < _time(incident.until or datetime.max)
        if case.gap:  # its lots are known only after scoring
            is_in_time = pl.lit(not case.is_over)
        return _rows(table, self._is_at(case) & is_in_time.fill_null(pl.col("lot").is_in(incident.lots)))

    def _is_accepted(self, table: pl.DataFrame, case: Case, however_early: bool = False) -> Bools:
        answer = case.incident.answer
        if answer is None or not case.is_fine:
            return np.zeros(table.height, dtype=bool)
        has_not_lapsed = (pl.col("time") <= _time(answer.until)).fill_null(case.incident.state != "open")
        rows = _rows(table, has_not_lapsed)
        return rows if however_early else rows & self._is_under(table, case)

    # Moving sites.

    def _shifted(self, stretches: list[Stretch]) -> list[str]:
        sites = {site for stretch in stretches for site in stretch.sizes}
        return [name for name in gauged_numbers(self.profile) if sites & set(self.profile.targets(name))]

    def _add(self, offsets: Offsets, table: pl.DataFrame, stretches: list[Stretch], rows: Bools) -> None:
        for name in self._shifted(stretches):
            sizes = _sizes(table, stretches, self.profile.targets(name)) * rows[:, None]
            offsets[name] = sizes + offsets.get(name, 0)

    def _moved(
        self, table: pl.DataFrame, offsets: Offsets, which: Callable[[MeasurementColumns], list[str]]
    ) -> pl.DataFrame:
        """Some columns of each measurement, with the derived figures moved along."""
        if not offsets:
            return table
        columns = {name: which(columns_of(self.profile, name)) for name in self.profile.measurements}
        before = {name: table.select(columns[name]).to_numpy() for name in gauged_numbers(self.profile)}
        after = {name: values + offsets.get(name, 0) for name, values in before.items()}
        moved = {name: after[name] for name in offsets}
        for name in self.profile.measurements:
            if set(self.profile.sources(name)) & set(offsets):
                moved[name] = table.select(columns[name]).to_numpy() + self._change_in(name, before, after)
        return table.with_columns(each for name in moved for each in site_series(columns[name], moved[name]))

    def _change_in(self, name: str, before: Mapping[str, Floats], after: Mapping[str, Floats]) -> Floats:
        figure = figure_of(self.profile, name)
        return np.nan_to_num(figure.of(after) - figure.of(before))


def _has_size(stretches: list[Stretch], name: str) -> bool:
    return any(name in stretch.sizes for stretch in stretches)


def _sizes(table: pl.DataFrame, stretches: list[Stretch], names: Sequence[str]) -> Floats:
    """(wafers, names): of the stretch that each wafer's time lies in, or else of the last."""
    sizes = np.array([[stretch.sizes.get(name, 0.0) for name in names] for stretch in stretches])
    place = np.zeros(table.height, dtype=np.intp)
    for stretch in stretches[1:]:
        place += (table["time"] >= stretch.since).fill_null(True).to_numpy()
    return np.asarray(sizes[place])


def _time(time: datetime | None) -> pl.Expr:
    return pl.lit(time, pl.Datetime("us"))


def _rows(table: pl.DataFrame, condition: pl.Expr) -> Bools:
    return table.select(condition & pl.repeat(True, pl.len())).to_series().to_numpy(writable=True)
