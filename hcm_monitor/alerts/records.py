"""An alert, people's responses to one, and the forms in which users see it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

IncidentKind = Literal["process_shift", "gauge_shift", "input_shift", "new_context", "data_gap"]
State = Literal["open", "fine", "real", "ended"]
Judgement = Literal["fine", "real"]

# Where an alert is shown. A data gap is both an incident and a blind spot. `retrain` and `recalibrate` are
# findings of the model's health. `flag` shows only in the reasons of its wafers.
ShownAs = Literal["incident", "data_gap", "blind_spot", "retrain", "recalibrate", "flag"]

_FEWEST_LOTS = 3


@dataclass(frozen=True, kw_only=True)
class Answer:
    incident: str
    judgement: Judgement
    by: str
    at: datetime  # in UTC
    note: str = ""
    until: datetime | None = None  # on the line's clock, when it lapses
    is_maintenance: bool = False  # nobody answered, but the shift began at a maintenance


@dataclass(frozen=True, kw_only=True)
class Maintenance:
    column: str
    value: str
    time: datetime  # on the line's clock
    by: str
    at: datetime  # when it was recorded, in UTC
    note: str = ""


@dataclass(frozen=True)
class Responses:
    """All that people have told a history, oldest first."""

    answers: list[Answer] = field(default_factory=list)
    maintenance: list[Maintenance] = field(default_factory=list)


@dataclass(frozen=True)
class Place:
    """A context value, a gauge, or with neither field set the whole line."""

    column: str = ""
    value: str = ""

    def __str__(self) -> str:
        return f"{self.column} {self.value}" if self.column else "the whole line"


@dataclass(frozen=True)
class Segment:
    """Some time for which a shift had one size. It lasts until the next one begins."""

    since: datetime
    sizes: dict[str, float]  # by site or input, in its unit
    lots: int = 0  # from which they are known


@dataclass(frozen=True)
class Alert:
    """One thing that is wrong. A check says what and where, and `life` fills in the rest."""

    kind: str  # users' scripts hold it, so it never changes
    text: str = ""  # what is wrong, and for a blind spot what to do
    shown_as: ShownAs = "data_gap"
    is_event: bool = False  # it is about the rows that one run read, and does not last

    subjects: list[str] = field(default_factory=list)  # inputs or measurements
    column: str = ""  # of the context or the gauge; empty for the whole line
    values: list[str] = field(default_factory=list)  # of that column
    sites: list[str] = field(default_factory=list)  # that showed it, so only their results can end it
    lots: list[str] = field(default_factory=list)
    since: datetime | None = None
    until: datetime | None = None
    last_wafer: datetime | None = None  # of its lots

    id: str = ""
    state: State = "open"
    answer: Answer | None = None  # the last
    opened_run: int = 0
    found_run: int = 0  # the last in which its check yielded it
    ended_run: int | None = None

    reading: dict[str, float] = field(default_factory=dict)  # that a stuck gauge repeats, by site

    # Of a shift or a new context.
    size: float | None = None
    unit: str = ""
    holds_for: list[str] = field(default_factory=list)  # the measurements that moved enough to hold lots
    in_results: list[Segment] = field(default_factory=list)  # measured, less the network's prediction
    in_inputs: list[Segment] = field(default_factory=list)
    in_predictions: dict[str, float] = field(default_factory=dict)  # what the inputs' shift does to those
    rivals: list[Place] = field(default_factory=list)  # that explain it as well
    last_good: datetime | None = None  # the last lot before it that showed nothing
    has_bad_wafers: bool = False  # measured out of spec, in what has shifted
    model: str = ""  # the id of the one against which its sizes stand
    is_carried_over: bool = False  # it was open when another model came

    @property
    def is_incident(self) -> bool:
        return self.shown_as in ("incident", "data_gap")

    @property
    def is_over(self) -> bool:
        return self.ended_run is not None

    @property
    def was_accepted(self) -> bool:
        """Whether the last answer is `fine`, though it may have lapsed or the alert ended."""
        return self.answer is not None and self.answer.judgement == "fine"

    @property
    def is_accepted_throughout(self) -> bool:
        """It was answered as fine, and that has not lapsed while it lasted."""
        if self.answer is None or not self.was_accepted or self.state == "open":
            return False
        return not (self.answer.until and self.until and self.answer.until < self.until)

    @property
    def holds(self) -> bool:
        return bool(self.holds_for) and not self.is_accepted_throughout

    @property
    def lacks_results(self) -> bool:
        """Of an input shift: too few of its lots are measured to say what it does to the wafers."""
        return all(last.lots < _FEWEST_LOTS and not last.sizes for last in self.in_results[-1:])

    @property
    def place(self) -> Place:
        """Of a shift, which has one value at most."""
        return Place(self.column, self.values[0] if len(self.values) == 1 else "")


@dataclass(frozen=True, kw_only=True)
class Incident:
    """An alert as `incidents` and incidents.csv give it. The fields' names are public."""

    id: str
    kind: IncidentKind
    column: str = ""  # with `value`, where it is; both are empty for the whole line
    value: str = ""
    subject: str = ""  # the measurement or input
    since: datetime | None = None
    until: datetime | None = None
    size: float | None = None
    unit: str = ""
    state: State = "open"
    change: Literal["new", "continuing", "ended"] = "new"  # in the run that gives it
    lots: list[str] = field(default_factory=list)
    holds: bool = False  # its lots
    text: str = ""
    action: str = ""
    rivals: list[str] = field(default_factory=list)  # other places that explain it as well
    answer: Answer | None = None  # the last

    @property
    def is_unaccepted(self) -> bool:
        """It goes on, and nobody has said that it is fine."""
        return self.state in ("open", "real")


@dataclass(frozen=True)
class BlindSpot:
    """An alert as the terminal, the report and summary.json give it. The fields' names are public."""

    kind: str
    text: str
    subjects: tuple[str, ...] = ()
    column: str = ""
    values: tuple[str, ...] = ()
    lots: tuple[str, ...] = ()
    incident: str | None = None  # the id under which a history follows it
