"""An alert, people's responses to one, and the forms in which users get it: incidents and blind spots.

This module imports no polars, so that `incidents` starts fast.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal, cast, get_args

from hcm_monitor.wording import listed

IncidentKind = Literal["process_shift", "gauge_shift", "input_shift", "new_context", "data_gap"]
State = Literal["open", "fine", "real", "ended"]
Judgement = Literal["fine", "real"]
Change = Literal["new", "continuing", "ended"]

# Where an alert is shown. A data gap is both an incident and a blind spot. `retrain` and `recalibrate` are
# findings of the model's health. `flag` shows only in the reasons of its wafers.
ShownAs = Literal["incident", "data_gap", "blind_spot", "retrain", "recalibrate", "flag"]

_AFTER_MAINTENANCE = timedelta(days=2)  # within which a shift is expected
_FEWEST_LOTS = 3  # measured, to say what an input shift does to the wafers
_LOTS_TO_RETRAIN = 10  # measured, of a new context
_MOST_STRAY = 2  # failing wafers, that may be chance if they are under this share of the measured ones:
_STRAY_SHARE = 0.1
_NO_ACTION = "None"  # how the advice begins if there is nothing to do
_GAP_TITLES = {  # where the name of the kind does not say it
    "absent_batch": "a lot or run is missing from its table",
    "absent_column": "a column is missing",
    "absent_measurement": "results are missing",
    "early_metrology": "results are dated too early",
    "empty_pattern": "no file matches a pattern",
    "implausible_time": "some times seem wrong",
    "quiet_context": "no wafers are coming",
    "quiet_gauge": "no results are coming",
    "quiet_metrology": "no results are coming",
    "unmatched_metrology": "measured wafers have no log",
    "unmeasured_context": "its lots are not measured",
}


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

    @property
    def values(self) -> list[str]:
        """The value, as an alert has it."""
        return [self.value] if self.column else []


@dataclass(frozen=True)
class Segment:
    """Some time for which a shift had one size. It lasts until the next one begins."""

    since: datetime
    sizes: dict[str, float]  # by site or input, in its unit
    lots: int = 0  # from which they are known


@dataclass(frozen=True)
class SpecCount:
    """How many of an incident's measured wafers fail one measurement's spec."""

    name: str
    measured: int
    out: int
    # To compare with: the other wafers of that time, or for a gauge the same ones without its offset.
    other_measured: int
    other_out: int

    @property
    def is_unusual(self) -> bool:
        """Whether they fail over twice as often as the others, and it is not a stray wafer or two."""
        share = self.out / self.measured
        is_stray = self.out <= _MOST_STRAY and share < _STRAY_SHARE
        return share > 2 * self.other_out / max(self.other_measured, 1) and not is_stray


@dataclass(frozen=True)
class Alert:
    """One thing that is wrong. A check says what and where, and `AlertLog` fills in the rest."""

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
    claim: str = ""  # what moved, in a few words
    usual: float | None = None  # with `present`, the value of what moved
    present: float | None = None
    specs: list[SpecCount] = field(default_factory=list)  # the one that most wafers fail comes first
    measured_lots: int = 0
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
        """Whether it was answered as fine, and that has not lapsed while it lasted."""
        if self.answer is None or not self.was_accepted or self.state == "open":
            return False
        return not (self.answer.until and self.until and self.answer.until < self.until)

    @property
    def holds(self) -> bool:
        return bool(self.holds_for) and not self.is_accepted_throughout

    @property
    def lacks_results(self) -> bool:
        """Whether too few lots of an input shift are measured to say what it does to the wafers."""
        return all(last.lots < _FEWEST_LOTS and not last.sizes for last in self.in_results[-1:])

    @property
    def failing(self) -> list[str]:
        """The measurements whose spec its wafers fail more often than others do."""
        return [each.name for each in self.specs if each.is_unusual and self.kind != "gauge_shift"]

    @property
    def place(self) -> Place:
        """Where it is. The value is empty if it has several, which a shift never has."""
        return Place(self.column, self.values[0] if len(self.values) == 1 else "")

    @property
    def predicted_segments(self) -> list[Segment]:
        """`in_predictions`, as one segment for all time."""
        return [Segment(datetime.min, self.in_predictions)]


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
    change: Change = "new"  # in the run that gives it
    lots: list[str] = field(default_factory=list)
    holds: bool = False  # its lots
    text: str = ""
    action: str = ""
    rivals: list[str] = field(default_factory=list)  # other places that explain it as well
    answer: Answer | None = None  # the last
    title: str = ""  # where, and what moved

    def __post_init__(self) -> None:
        if not self.title:  # an earlier release stored it
            object.__setattr__(self, "title", _title(self.kind, self.column, self.value, self.subject, ""))

    @property
    def is_unaccepted(self) -> bool:
        """Whether it goes on, and nobody has said that it is fine."""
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


def answered(alert: Alert, responses: Responses, now: datetime | None) -> Alert:
    """Give an alert its last answer and its state. Unanswered, a shift at a maintenance is accepted."""
    expected = [
        Answer(
            incident=alert.id, judgement="fine", by=each.by, at=each.at, note=each.note, is_maintenance=True
        )
        for each in responses.maintenance
        if _began_at(alert, each)
    ]
    given = [answer for answer in responses.answers if answer.incident == alert.id]
    answer = next(reversed([*expected, *given]), None)
    state: State = "open"
    if alert.is_over:
        state = "ended"
    elif answer and not (answer.until and now and now > answer.until):
        state = answer.judgement
    is_unchanged = (answer, state) == (alert.answer, alert.state)
    return alert if is_unchanged else replace(alert, answer=answer, state=state)


def _began_at(alert: Alert, maintenance: Maintenance) -> bool:
    """Not one that began before it, which may be why the tool was serviced, nor one that spoils wafers."""
    if alert.kind not in ("process_shift", "input_shift") or alert.since is None or alert.has_bad_wafers:
        return False
    is_there = (alert.column, alert.values) == (maintenance.column, [maintenance.value])
    earliest = max(alert.last_good or datetime.min, alert.since - _AFTER_MAINTENANCE)
    return is_there and earliest <= maintenance.time <= alert.since


def as_incident(alert: Alert, shown_run: int, actions: Mapping[str, str]) -> Incident:
    """Describe an alert as an incident, whose `change` is since `shown_run`. `actions` are the open lots'."""
    open_lots = Counter(actions[lot] for lot in alert.lots if lot in actions)
    is_gap = alert.shown_as == "data_gap"
    change: Change = "new" if alert.opened_run > shown_run else "continuing"
    return Incident(
        id=alert.id,
        kind="data_gap" if is_gap else cast(IncidentKind, alert.kind),
        column=alert.column,
        value=", ".join(alert.values) if is_gap else alert.place.value,
        subject=", ".join(alert.subjects),
        since=alert.since,
        until=alert.until,
        size=alert.size,
        unit=alert.unit,
        state=alert.state,
        change="ended" if alert.is_over else change,
        lots=alert.lots,
        holds=alert.holds,
        text=alert.text,
        action=with_holds(_advice(alert, open_lots), open_lots["hold"]),
        rivals=[str(place) for place in alert.rivals],
        answer=alert.answer,
        title=_title(
            alert.kind, alert.column, listed(alert.values, 2), listed(alert.subjects, 2), alert.claim
        ),
    )


def _title(kind: str, column: str, value: str, subject: str, claim: str) -> str:
    if kind == "new_context":
        claim = "new to the model"
    elif kind.endswith("_shift"):
        claim = claim or f"{subject} has moved"
    else:
        claim = _GAP_TITLES.get(kind, kind.replace("_", " ")) + (f" ({subject})" if subject else "")
    if column:
        return f"{column} {value}".strip() + f": {claim}"
    return f"The whole line: {claim}" if kind.endswith("_shift") else claim[0].upper() + claim[1:]


def _advice(alert: Alert, open_lots: Counter[str]) -> str:
    """Say what to do about the cause as things stand, and about the lots that it holds."""
    is_of_gauge = alert.kind in ("gauge_shift", "stuck_gauge")
    has_flags = open_lots["measure"] > 0
    if alert.is_accepted_throughout and alert.kind == "gauge_shift":
        return "None: the incident is accepted, so its readings count against the specs as they are read."
    if alert.is_accepted_throughout and (alert.is_over or not alert.failing):
        if open_lots["hold"]:
            return "The incident is accepted. Look at any lot that stays on hold after a run."
        return "None: the incident is accepted. Specs still apply."
    if alert.is_over and alert.holds and open_lots["hold"] and not any(each.out for each in alert.specs):
        return "The incident is over. Measure the held lots in full, or answer that it was fine."
    if alert.is_over and is_of_gauge and has_flags:
        return "The incident is over. Measure again any wafer that is flagged for its reading."
    if alert.is_over:
        return "None: the incident is over."
    if is_of_gauge:
        again = " Use another to measure the wafers that are flagged for its reading." if has_flags else ""
        return f"Check the gauge.{again}"
    holding = " Measure the held lots in full." if alert.holds and open_lots["hold"] else ""
    if alert.failing:
        return f"Check {alert.place}: its wafers fail the spec of {listed(alert.failing)}.{holding}"
    if alert.holds:
        return f"Check {alert.place}.{holding}"
    return _advice_if_harmless(alert)


def _advice_if_harmless(alert: Alert) -> str:
    if_meant = "" if alert.state == "real" else " If the change is intended, answer that it is fine."
    check_input = f"Check the setting and the sensor of {listed(alert.subjects)} on {alert.place}."
    match alert.kind:
        case "process_shift":
            return f"Check {alert.place}. The change is too small to hold lots for."
        case "input_shift" if alert.lacks_results:
            later = if_meant.replace("fine.", "fine once their results are in.")
            return f"{check_input} Measure a few of its lots.{later}"
        case "input_shift":
            return check_input + if_meant
        case "new_context" if alert.measured_lots >= _LOTS_TO_RETRAIN:
            return f"Retrain the model: {alert.measured_lots:,} of these lots are measured, which is enough."
        case "new_context":
            return f"Measure these lots. Retrain once {_LOTS_TO_RETRAIN} lots are measured."
        case "frozen_sensor":
            return "Check the sensor. If it is no longer in use, answer that it is fine."
    return f"Find out why these data are missing or wrong.{if_meant}"


def with_holds(advice: str, held: int) -> str:
    """Add how many of an incident's lots are on hold. While one is, the advice is never to do nothing."""
    if not held or re.search("of its lots (is|are) on hold", advice):
        return advice
    holds = f"{held:,} of its lots {'is' if held == 1 else 'are'} on hold."
    if advice.startswith(_NO_ACTION):
        why = advice.removeprefix(_NO_ACTION).lstrip(":. ")
        return f"{holds} Measure, rework, release or scrap each one. {why[:1].upper()}{why[1:]}".strip()
    return f"{holds} {advice}"


def incidents_since(alerts: Iterable[Alert], shown_run: int, actions: Mapping[str, str]) -> list[Incident]:
    """List the incidents that go on or have ended since that run, the most pressing first."""
    incidents = [
        as_incident(alert, shown_run, actions)
        for alert in alerts
        if alert.is_incident and (alert.ended_run is None or alert.ended_run > shown_run)
    ]
    changes = get_args(Change)
    return sorted(
        incidents, key=lambda each: (changes.index(each.change), each.state == "fine", not each.holds)
    )


def blind_spots_since(alerts: Iterable[Alert], shown_run: int, run: int) -> list[BlindSpot]:
    """List the blind spots that last or that `run` found, and the events since `shown_run`."""

    def is_current(alert: Alert) -> bool:
        if alert.is_event:
            return alert.found_run > shown_run
        return not alert.is_over or alert.found_run == run

    return [
        BlindSpot(
            kind=alert.kind,
            text=alert.text,
            subjects=tuple(alert.subjects),
            column=alert.column,
            values=tuple(alert.values),
            lots=tuple(alert.lots),
            incident=alert.id if alert.is_incident else None,
        )
        for alert in alerts
        if alert.shown_as in ("data_gap", "blind_spot") and is_current(alert)
    ]


def in_one_line(incident: Incident) -> str:
    judgement = "" if incident.state in ("open", "ended") else f", {incident.state}"
    return f"{incident.id} ({incident.change}{judgement}): {incident.text} Action: {incident.action}"


def answer_in_words(answer: Answer) -> str:
    what = f"Answered as {answer.judgement}"
    if answer.is_maintenance:
        what = "Expected after the maintenance recorded"
    lapse = f", until {answer.until:%Y-%m-%d %H:%M}" if answer.until else ""
    why = f": {answer.note}" if answer.note else "."
    return f"{what} by {answer.by} on {answer.at:%Y-%m-%d %H:%M} UTC{lapse}{why}"


def lines_to_copy(incident: Incident, history: str) -> dict[str, str]:
    """Give the commands that would change an incident's state, each under what it says."""
    given = incident.answer.judgement if incident.answer and incident.state != "open" else None
    start = ["hcm-monitor", "ack", incident.id, "--history", history, "--as"]
    return {
        f"It is {each}": shlex.join([*start, each, "--note", ""])
        for each in ("real", "fine")
        if each != given
    }
