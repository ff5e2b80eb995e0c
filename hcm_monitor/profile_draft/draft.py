"""The choices that make up a drafted profile.

Its sections are dicts, since a key is written out only if it was set, and in the order it was set.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from hcm_monitor.profile_draft.column_types import Placeholder
from hcm_monitor.profile_draft.layout import Ids
from hcm_monitor.readers.names import Selection

POSITION_INPUT = "position_in_lot"
_PLACEHOLDER_INPUT = "(no input)"  # a profile needs one to be valid


class MeasurementSection(TypedDict):
    columns: list[str]
    kind: NotRequired[str]
    unit: NotRequired[str]
    sites: NotRequired[dict[str, list[float]]]


class TracesSection(TypedDict, total=False):
    clock: str
    step: str
    signals: list[str]


class SitesSection(TypedDict, total=False):
    name: str
    x: str
    y: str
    unit: str
    values: list[str]


class LongSection(TypedDict, total=False):
    sites: SitesSection
    parameters: dict[str, str]
    repeats: str


@dataclass
class Draft:
    ids: Ids
    time: str | None = None
    context: list[str] = field(default_factory=list)
    join: str | None = None
    measured_at: str | None = None
    time_of_day: dict[str, str] = field(default_factory=dict)  # by the column with its date
    gauge: str | None = None
    inputs: list[str] = field(default_factory=list)  # every candidate, until `screen_inputs`
    measurements: dict[str, MeasurementSection] = field(default_factory=dict)
    missing: dict[str, list[float]] = field(default_factory=dict)
    placeholders: dict[str, Placeholder] = field(default_factory=dict)  # by column; for the user to confirm
    files: dict[str, str] = field(default_factory=dict)
    derived: dict[str, dict[str, str]] = field(default_factory=dict)
    traces: TracesSection = field(default_factory=TracesSection)
    long: LongSection = field(default_factory=LongSection)

    layouts: list[str] = field(default_factory=list)  # each table's, in words
    left_out: dict[str, str] = field(default_factory=dict)  # column to reason
    commented_out: list[str] = field(default_factory=list)  # inputs that may not be known in time
    upstream: list[str] = field(default_factory=list)  # columns of the steps before the last
    spare_metrology: list[str] = field(default_factory=list)  # readings that are no target
    comments: dict[str, str] = field(default_factory=dict)  # on the keys under `columns`
    question: str | None = None  # on the ids; `columns.wafer` is commented out until it is answered
    notes: list[str] = field(default_factory=list)
    all_columns: list[str] = field(default_factory=list)  # to check patterns against

    def targets(self) -> Selection:
        return Selection(name for section in self.measurements.values() for name in section["columns"])

    def columns_section(self) -> dict[str, object]:
        wafer = self.ids.wafer[0] if len(self.ids.wafer) == 1 else list(self.ids.wafer)
        keys = {
            "lot": self.ids.lot,
            "wafer": wafer,
            "join": self.join,
            "time": self._with_time_of_day(self.time),
            "context": self.context,
            "measured_at": self._with_time_of_day(self.measured_at),
            "gauge": self.gauge,
        }
        return {key: value for key, value in keys.items() if value}

    def _with_time_of_day(self, time: str | None) -> str | list[str] | None:
        return [time, self.time_of_day[time]] if time and time in self.time_of_day else time

    def optional_sections(self) -> dict[str, Mapping[str, object]]:
        """Those that are not empty, in the order in which they are written."""
        sections: dict[str, Mapping[str, object]] = {
            "missing": self.missing,
            "files": self.files,
            "derived": self.derived,
            "traces": self.traces,
            "long": self.long,
        }
        return {name: section for name, section in sections.items() if section}

    def missing_if_confirmed(self, name: str) -> list[float]:
        return [*self.missing.get(name, []), *self.placeholders[name].values]

    def as_data(self) -> dict[str, object]:
        """The profile to screen inputs with. A target's placeholders would hide a leak, so they are gaps."""
        targets = self.targets()
        of_targets = [name for name in self.placeholders if name in targets or f"{name}_*" in targets]
        return {
            "columns": self.columns_section(),
            "inputs": self.inputs or [_PLACEHOLDER_INPUT],
            "measurements": self.measurements,
            **self.optional_sections(),
            "missing": self.missing | {name: self.missing_if_confirmed(name) for name in of_targets},
        }
