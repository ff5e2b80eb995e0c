"""All that is known of a lot. The fields' names are public, as the keys of `lot --json`."""

from dataclasses import dataclass
from datetime import datetime

from hcm_monitor.alerts.records import Incident
from hcm_monitor.disposition.records import LogEntry, OpenLot
from hcm_monitor.history.lookup.route import Step

Value = float | str | None  # a number, a class, or neither


@dataclass(frozen=True, kw_only=True)
class Predicted:
    """One measurement of one wafer."""

    value: Value  # the mean of its sites
    lower: float | None  # the lowest end of any site's interval
    upper: float | None
    u: float | None
    risk: float | None  # of being out of spec
    sites: dict[str, Value]


@dataclass(frozen=True, kw_only=True)
class Prediction:
    run: int
    day: str
    is_revision: bool  # of the one before, on other wafers' results; or else the wafer was scored
    model: str
    time: datetime | None  # of the pass
    values: dict[str, Predicted]


@dataclass(frozen=True)
class Measured:
    value: Value
    sites: dict[str, Value]


@dataclass(frozen=True, kw_only=True)
class Result:
    """Every measurement that a wafer had after some run."""

    run: int
    day: str
    values: dict[str, Measured]


@dataclass(frozen=True, kw_only=True)
class WaferVerdict:
    run: int
    day: str
    status: str
    reasons: list[str]
    text: str


@dataclass(frozen=True, kw_only=True)
class WaferStory:
    """The first fields say how it stands. The lists are oldest first."""

    wafer: str
    status: str
    verdict: str
    risk: float | None
    predictions: list[Prediction]
    results: list[Result]
    verdicts: list[WaferVerdict]


@dataclass(frozen=True, kw_only=True)
class LotVerdict:
    run: int
    day: str
    action: str | None
    wafers: int
    flagged_wafers: int  # with those that could not be scored
    reasons: list[str]
    text: str
    report: str | None  # its path, if it is still there


@dataclass(frozen=True, kw_only=True)
class Scale:
    """How to read a measurement's values."""

    unit: str
    usual_error: float


@dataclass(frozen=True, kw_only=True)
class Basis:
    """What was in force, and what was known, when a run gave the lot its last action."""

    run: int
    day: str
    models: list[str]  # that predicted its wafers
    calibrated_at: str | None
    calibrated_by: str
    specs: dict[str, str]  # by measurement
    wafers: int
    unmeasured_wafers: int
    highest_risk: float | None  # among those
    expected_out: float | None


@dataclass(frozen=True, kw_only=True)
class LotStory:
    lot: str
    wafer: str | None  # if only that one was asked for
    action: str  # now. The last lot with an id is stopped too if an earlier one is still open
    open: OpenLot | None
    decisions: list[LogEntry]
    scrapped: list[str]
    basis: Basis | None
    route: list[Step]
    verdicts: list[LotVerdict]
    incidents: list[Incident]
    wafers: list[WaferStory]
    waiting: list[str]  # wafers that have not reached their last step
    measurements: dict[str, Scale]
    is_partly_recorded: bool  # in runs that kept no route and no verdict
