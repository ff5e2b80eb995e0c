"""state.json: what a run hands on to the next."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from hcm_monitor.history.incident_records import Case
from hcm_monitor.logs.shapes.layout import LayoutKind


@dataclass(frozen=True)
class FactTable:
    """A table of the logs or the metrology, as it was on some night."""

    metrology: bool
    layout: LayoutKind
    timed: bool
    columns: list[str]  # as the facts files name them


@dataclass(frozen=True)
class LastResult:
    """When a measurement last had a new result."""

    clock: datetime | None
    night: int
    has_come: bool = True  # or else none has, and this is when the wait began


@dataclass(frozen=True, kw_only=True)
class LineState:
    name: str = ""  # the profile's
    clock: datetime | None = None
    clock_jump: timedelta | None = None  # its last, which a later night may undo
    nights: int = 0  # runs that had new wafers, which stand in for time where the logs have none
    tables: list[FactTable] = field(default_factory=list)  # a fact's `table` is a place in this list
    inputs: list[str] = field(default_factory=list)  # with the context
    calibration_run: int | None = None  # the run that holds the calibration, and so the profile, in force
    calibration_hash: str = ""
    model: str = ""  # the id of the one that scored
    last_seen: dict[str, dict[str, datetime]] = field(default_factory=dict)  # by context column and value
    last_results: dict[str, LastResult] = field(default_factory=dict)  # by measurement
    untold: list[tuple[str, str]] = field(default_factory=list)  # blind spots that reached no run folder
    cases: list[Case] = field(default_factory=list)  # those that go on, or ended in the last runs
