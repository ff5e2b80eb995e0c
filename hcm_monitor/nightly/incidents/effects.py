"""What incidents, and people's answers to them, mean for wafers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.history.incident_records import Case, IncidentKind, Maintenance, Stretch
from hcm_monitor.logs import Wafers
from hcm_monitor.method import Bools
from hcm_monitor.nightly.blind_spots.sensors import SensorFault
from hcm_monitor.nightly.incidents.offsets import Offsets, shifted_measurements, sizes_at, with_figures
from hcm_monitor.nightly.incidents.reach import Reach
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import columns_of, context_columns, identity

_OF_INPUTS: tuple[IncidentKind, ...] = ("input_shift", "new_context")
_OF_WAFERS: tuple[IncidentKind, ...] = ("process_shift", *_OF_INPUTS)


@dataclass(frozen=True)
class Excuse:
    """People have accepted a column's new value, or an input's gap, on some wafers."""

    rows: Bools
    name: str


@dataclass(frozen=True)
class Effects:
    profile: Profile
    cases: list[Case] = field(default_factory=list)
    maintenance: list[Maintenance] = field(default_factory=list)

    def _each(self, table: pl.DataFrame, *kinds: IncidentKind) -> Iterator[tuple[Case, Reach]]:
        return (
            (case, Reach(case, table, self.profile)) for case in self.cases if case.incident.kind in kinds
        )

    def _accepted(self, table: pl.DataFrame, *kinds: IncidentKind) -> Iterator[tuple[Case, Bools]]:
        return ((case, reach.accepted) for case, reach in self._each(table, *kinds) if case.was_accepted)

    # Inputs that people have accepted.

    def with_usual_inputs(self, wafers: Wafers) -> Wafers:
        """Accepted shifts are taken out, and a sensor that is known to be frozen is not read."""
        if not self.cases:
            return wafers
        values = wafers.values.to_dict()
        ids = identity(wafers, self.profile)
        for case, rows in self._accepted(ids, *_OF_INPUTS):
            for name in _moved_inputs(case) & set(self.profile.inputs):
                values[name] = values[name] - pl.Series(sizes_at(ids, case.in_inputs, [name])[:, 0] * rows)
        for case, rows in self._accepted(ids, "data_gap"):
            if case.gap and case.gap.kind == "frozen_sensor":
                for name in set(case.gap.subjects) & set(self.profile.inputs):
                    values[name] = values[name].set(pl.Series(rows), None)
        return Wafers(wafers.ids, pl.DataFrame(values))

    def with_effect_of_inputs(self, table: pl.DataFrame) -> pl.DataFrame:
        """Gives the network's predictions back what `with_usual_inputs` took from them."""
        offsets = Offsets(table, self.profile)
        for case, rows in self._accepted(table, *_OF_INPUTS):
            offsets.add([Stretch(datetime.min, case.in_predictions)], rows)
        return offsets.on_predictions()

    def excuses(self, wafers: Wafers) -> Iterator[Excuse]:
        for case, rows in self._accepted(identity(wafers, self.profile), "new_context", "data_gap"):
            names = case.gap.subjects if case.gap else [case.incident.column]
            yield from (Excuse(rows, name) for name in names)

    def unexplained(self, faults: list[SensorFault]) -> list[SensorFault]:
        """An input whose shift is accepted is not implausible for that. A further shift is an incident."""
        accepted = {
            name for case in self.cases if case.incident.state == "fine" for name in _moved_inputs(case)
        }
        return [each for each in faults if each.trouble != "implausible_sensor" or each.input not in accepted]

    # Shifts in the wafers themselves.

    def with_accepted_shifts(self, table: pl.DataFrame) -> pl.DataFrame:
        """The network's predictions, moved by the shifts that people have accepted."""
        offsets = Offsets(table, self.profile)
        for case, rows in self._accepted(table, *_OF_WAFERS):
            offsets.add(case.in_results, rows)
        return offsets.on_predictions()

    def unexplained_errors(self, table: pl.DataFrame) -> pl.DataFrame:
        """The wafers that can speak of the model, with its predictions moved by every shift."""
        if unfamiliar := [reach.shifted & ~reach.accepted for _, reach in self._each(table, *_OF_INPUTS)]:
            table = table.filter(~np.any(unfamiliar, axis=0))
        offsets = Offsets(table, self.profile)
        for case, reach in self._each(table, *_OF_WAFERS):
            offsets.add(case.in_results, reach.shifted)
        return offsets.on_predictions()

    def held(self, table: pl.DataFrame) -> dict[str, Bools]:
        """By measurement, the wafers that may have a shift, and lack the result that would tell."""
        held: dict[str, Bools] = {}
        for case, reach in self._each(table, *_OF_WAFERS):
            name = case.holds_for
            if case.incident.holds and name in self.profile.measurements:
                is_measured = table.select(columns_of(self.profile, name).is_measured).to_series().to_numpy()
                held[name] = (reach.in_doubt & ~is_measured) | held.get(name, False)
        return held

    def last_maintenance(self, table: pl.DataFrame) -> dict[str, pl.Series]:
        """By context column, when each wafer's value of it was last serviced before the wafer came."""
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

    # A gauge that has shifted.

    def corrected(self, table: pl.DataFrame, times: float = 1) -> pl.DataFrame:
        """Its readings, less so many times its shift."""
        offsets = Offsets(table, self.profile)
        for case, reach in self._each(table, "gauge_shift"):
            for name in shifted_measurements(case.in_results, self.profile):
                offsets.add_to(name, case.in_results, reach.read(name) * -float(times))
        return offsets.on_readings()

    def misread(self, table: pl.DataFrame, *, accepted_too: bool = False) -> dict[str, Bools]:
        """By measurement, derived ones too: the wafers that it read."""
        misread: dict[str, Bools] = {}
        for case, reach in self._each(table, "gauge_shift"):
            for source in shifted_measurements(case.in_results, self.profile):
                rows = reach.read(source) & (accepted_too | ~reach.accepted)
                for name in with_figures(source, self.profile) if rows.any() else ():
                    misread[name] = rows | misread.get(name, False)
        return misread

    def trusted(self, table: pl.DataFrame, but_for: Bools | None = None) -> pl.DataFrame:
        """As if it had read nothing, unless its shift is accepted."""
        blanked = [
            table[column].set(pl.Series(rows if but_for is None else rows & ~but_for), None)
            for name, rows in self.misread(table).items()
            for column in columns_of(self.profile, name).measured
        ]
        return table.with_columns(blanked) if blanked else table


def _moved_inputs(case: Case) -> set[str]:
    return {name for stretch in case.in_inputs for name in stretch.sizes}
