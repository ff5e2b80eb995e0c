"""The lists of lots: a line for each, what to do about the flagged ones, and what to measure next.

The inputs that a lot's wafers name as unusual, or as raising u, in words.

The incidents at the top of the report, each with its lots.

The list of open lots, as the report and the site show it.
"""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NotRequired, TypedDict

from hcm_monitor.alerts.records import Incident, answer_in_words, lines_to_copy
from hcm_monitor.disposition.records import OpenLot
from hcm_monitor.profile import Profile
from hcm_monitor.readers.names import unit_of_input
from hcm_monitor.reports.display import rounded
from hcm_monitor.reports.excerpt import MOST_FLAGGED, Excerpt
from hcm_monitor.reports.lot_detail import LotDetail, lot_detail
from hcm_monitor.scoring.sampling import HOLD_RISK, RANDOM, is_open, is_surely_out, why_in_words
from hcm_monitor.table.columns import OUT_AS_MEASURED, columns_of, context_columns
from hcm_monitor.table.reasons import Reason, labels_where, reason_of
from hcm_monitor.wording import expected, listed

_MOST_HINTS = 3
_IN_RANGE = "in range, but at odds with other inputs"


class Reading(TypedDict):
    """An entry of a wafer's `unusual_inputs` or `raises_u`, as polars gives it."""

    input: str
    value: float | None
    low: float | None
    high: float | None
    sigmas: NotRequired[float | None]  # in `unusual_inputs`
    measurement: NotRequired[str]  # these two in `raises_u`
    factor: NotRequired[float]


@dataclass(frozen=True, kw_only=True)
class InputHint:
    input: str
    wafers: int
    value: str
    usual: str
    remark: str

    @property
    def is_in_range(self) -> bool:
        return self.remark == _IN_RANGE


def commonest_hints(by_wafer: list[list[Reading] | None], profile: Profile) -> list[InputHint]:
    """The inputs named most often and earliest over a lot's wafers, each on its median wafer."""
    readings = defaultdict(list)
    votes = defaultdict[str, float](float)
    for named in by_wafer:
        for place, reading in enumerate(named or [], start=1):
            readings[reading["input"]].append(reading)
            votes[reading["input"]] += 1 / place
    commonest = sorted(votes, key=lambda name: -votes[name])
    return [_hint(readings[name], unit_of_input(profile, name)) for name in commonest[:_MOST_HINTS]]


def _hint(readings: list[Reading], unit: str) -> InputHint:
    by_size = sorted(readings, key=lambda reading: reading.get("factor") or reading.get("sigmas") or 0)
    typical = by_size[len(by_size) // 2]
    low = typical["low"]
    high = typical["high"]
    noise = 0 if low is None or high is None else (high - low) / 5  # the range is about five sigmas
    usual_from = rounded(low, noise)
    usual_to = rounded(high, noise)
    usual = usual_from if usual_from == usual_to else f"{usual_from} to {usual_to}"
    return InputHint(
        input=typical["input"],
        wafers=len(readings),
        value="no reading" if typical["value"] is None else rounded(typical["value"], noise, unit),
        usual=usual if low is None else f"{usual} {unit}".rstrip(),
        remark=_remark(typical),
    )


def _remark(reading: Reading) -> str:
    if "factor" in reading:
        return f"u(x) of {reading['measurement']} × {reading['factor']:.1f}"
    value = reading["value"]
    if value is None or reading["low"] is None or reading["high"] is None or reading["sigmas"] is None:
        return "never changed in training"
    if value > reading["high"]:
        return "above its usual range"
    return "below its usual range" if value < reading["low"] else _IN_RANGE


_MOST_SUGGESTED = 3  # wafers of a lot
_MOST_PICKS = 6  # of those that are on the list to measure


@dataclass(frozen=True, kw_only=True)
class LotLine:
    lot: str
    status: str
    action: str
    reasons: list[str]
    out_as_measured: list[str]
    expected_out: str
    wafers: int
    flagged_wafers: int
    unscored_wafers: int
    measured_wafers: int
    first_time: datetime | None
    context: list[str]


@dataclass(frozen=True, kw_only=True)
class Slot:
    """One wafer of a flagged lot."""

    wafer: str
    status: str
    reasons: list[str]
    severity: float
    updated: bool
    note: str | None
    unusual_inputs: list[Reading] | None
    raises_u: list[Reading] | None
    measured: list[str]  # the measurements that it has
    out_as_measured: list[str]
    is_surely_out: bool
    is_open: bool  # whether a measurement could still settle one of its flags


@dataclass(frozen=True, kw_only=True)
class FlaggedLot:
    line: LotLine
    slots: list[Slot]
    wafers_in_run: int
    advice: str
    is_flagged_earlier: bool  # in wafers that only an earlier report has
    hint: str  # the one that fits on the lot's line
    unusual: list[InputHint]
    raising_u: list[InputHint]
    detail: LotDetail | None


@dataclass(frozen=True)
class Pick:
    """The wafers of one lot that are on the list for one reason."""

    lot: str
    action: str | None  # the lot's, if it has a line
    why: str
    wafers: list[str]
    random: bool


def lot_lines(run: Excerpt) -> list[LotLine]:
    context = context_columns(run.profile).values()
    return [
        LotLine(
            lot=row["lot"],
            status=row["status"],
            action=row["action"],
            reasons=row["reasons"],
            out_as_measured=row[OUT_AS_MEASURED],
            expected_out=expected(row["expected_out"], row["unrated_wafers"]),
            wafers=row["wafers"],
            flagged_wafers=row["flagged_wafers"],
            unscored_wafers=row["unscored_wafers"],
            measured_wafers=row["measured_wafers"],
            first_time=row["first_time"],
            context=[row[name] or "" for name in context],
        )
        for row in run.lots.iter_rows(named=True)
    ]


def measure_next(run: Excerpt) -> list[Pick]:
    """In the order of their best rank."""
    if run.chosen is None:
        return []
    actions = {lot.lot: lot.action for lot in run.open_lots} | dict(
        run.lots.select("lot", "action").iter_rows()
    )
    picks = run.chosen.group_by("lot", "reason", maintain_order=True).agg("wafer")
    return [
        Pick(lot, actions.get(lot), why_in_words(why), wafers, why == RANDOM)
        for lot, why, wafers in picks.iter_rows()
    ]


def flagged_lots(run: Excerpt, lines: list[LotLine]) -> list[FlaggedLot]:
    slots_by_lot = _slots_by_lot(run)
    flagged_lines = [line for line in lines if line.status == "flagged"]
    found = []
    for place, line in enumerate(flagged_lines[:MOST_FLAGGED]):
        slots = slots_by_lot[line.lot]
        flagged = [slot for slot in slots if slot.reasons]
        unusual = commonest_hints([slot.unusual_inputs for slot in flagged], run.profile)
        chosen = None if run.chosen is None else run.chosen.filter(lot=line.lot)["wafer"].to_list()
        detail = None
        if place < _most_detailed(run.profile) and slots:
            named = _named_first(line.action, flagged, chosen)
            detail = lot_detail(run, line.lot, line.reasons, line.out_as_measured, named)
        found.append(
            FlaggedLot(
                line=line,
                slots=slots,
                wafers_in_run=run.wafers_in_run[line.lot],
                advice=_advice(
                    line.action, flagged, chosen, detail.lead if detail else None, _if_unlisted(run)
                ),
                is_flagged_earlier=len(flagged) < line.flagged_wafers + line.unscored_wafers
                and line.wafers > run.wafers_in_run[line.lot],
                hint=_one_hint(flagged, unusual),
                unusual=unusual,
                raising_u=commonest_hints([slot.raises_u for slot in flagged], run.profile),
                detail=detail,
            )
        )
    return found


def _most_detailed(profile: Profile) -> int:
    """Many measurements take the room, in a page that must stay under 1 MB."""
    return min(max(80 // len(profile.measurements), 8), 20)


def _slots_by_lot(run: Excerpt) -> dict[str, list[Slot]]:
    is_measured = {
        name: run.wafers.select(columns_of(run.profile, name).is_measured).to_series().to_numpy()
        for name in run.profile.measurements
    }
    kept = ("lot", "wafer", "status", "reasons", "severity", "updated", "note", "unusual_inputs", "raises_u")
    slots = defaultdict(list)
    wafers = run.wafers.select(
        *kept,
        OUT_AS_MEASURED,
        measured=labels_where(is_measured, run.wafers.height),
        is_surely_out=is_surely_out(run.profile),
        is_open=is_open(run.profile),
    )
    for row in wafers.iter_rows(named=True):
        lot = row.pop("lot")
        slots[lot].append(Slot(**row))
    return slots


def _named_first(action: str, flagged: list[Slot], chosen: list[str] | None) -> list[str]:
    """The wafers with which the advice may begin."""
    measured_out = [slot.wafer for slot in flagged if slot.out_as_measured]
    surely_out = [slot.wafer for slot in flagged if slot.is_surely_out]
    if action == "review" or surely_out:
        return measured_out or surely_out
    return chosen or [slot.wafer for slot in flagged if slot.is_open]


def _if_unlisted(run: Excerpt) -> str:
    """The end of the advice to measure a flagged wafer that is not on the list."""
    if run.summary.sampling and not run.summary.sampling.did_not_fit:
        return " to settle it now; the escape target does not need that yet"
    return "" if run.chosen is None else " if capacity allows"


def _advice(
    action: str, flagged: list[Slot], chosen: list[str] | None, lead: str | None, if_unlisted: str
) -> str:
    """`chosen` holds the lot's wafers in measure_next.csv, if there is one. Each list begins with `lead`."""
    flagged = sorted(flagged, key=lambda slot: (slot.wafer != lead, -slot.severity))
    picks = sorted(chosen or [], key=lambda wafer: wafer != lead)
    steps = []
    if action == "hold":
        steps.append(f"Hold the lot{_why_held(flagged)}.")
    elif action == "review" and flagged:
        steps.append(f"Review {_named([slot.wafer for slot in flagged])}, already measured.")

    still_open = [slot.wafer for slot in flagged if slot.is_open]
    if picks and action == "review":
        steps.append(f"On the list to measure: {_named(picks, _MOST_PICKS)}.")
    elif picks:
        steps.append(f"Measure {_named(picks, _MOST_PICKS)}.")
    elif still_open:
        steps.append(f"Measure {_named(still_open[:_MOST_SUGGESTED])}{if_unlisted}.")

    if any(slot.status == "unscored" for slot in flagged):
        steps.append("Check its logs.")
    return " ".join(steps)


def _why_held(flagged: list[Slot]) -> str:
    """Nothing, if the wafers that hold it are in an earlier report."""
    if measured := [slot.wafer for slot in flagged if slot.out_as_measured]:
        return f": {_named(measured)} measured out of spec"
    if predicted := [slot.wafer for slot in flagged if slot.is_surely_out]:
        return f": {_named(predicted)} predicted out of spec, at a risk of {HOLD_RISK:.0%} or more"
    if any(reason_of(label) is Reason.SHIFTED for slot in flagged for label in slot.reasons):
        return ": it ran during a shift"
    return ""


def _named(wafers: list[str], most: int = _MOST_SUGGESTED) -> str:
    noun = "wafers" if len(wafers) > 1 else "wafer"
    return f"{noun} {listed(wafers, most)}"


def _one_hint(flagged: list[Slot], unusual: list[InputHint]) -> str:
    note = next((slot.note for slot in flagged if slot.note), "")
    if not unusual:
        return note
    first = unusual[0]
    if note and not note.startswith(first.input):  # the note is about something else, and comes first
        return note
    if first.is_in_range:
        return f"{listed([hint.input for hint in unusual])}: at odds with other inputs"
    return f"{first.input} at {first.value}, usually {first.usual}"


MOST_CARDS = 12
_MOST_LOTS = 40
_KINDS = {
    "process_shift": "The wafers have shifted",
    "gauge_shift": "A gauge has shifted",
    "input_shift": "An input has shifted",
    "new_context": "New to the model",
    "data_gap": "A gap in the data",
}


@dataclass(frozen=True)
class LotChip:
    lot: str
    action: str | None  # if it is in this run, or open
    detail: int | None  # its number on the page


@dataclass(frozen=True, kw_only=True)
class IncidentCard:
    incident: Incident
    title: str
    lots: list[LotChip]  # the newest first
    more_lots: int
    answer: str
    commands: dict[str, str]


def incident_cards(run: Excerpt, lines: list[LotLine], flagged: list[FlaggedLot]) -> list[IncidentCard]:
    summary = run.summary
    actions: dict[str, str] = {lot.lot: lot.action for lot in run.open_lots}
    actions |= {line.lot: line.action for line in lines}
    if summary.open_lots is None:  # the folder does not know of other nights' lots
        actions = {lot: "hold" for each in summary.incidents if each.holds for lot in each.lots} | actions
    details = {lot.line.lot: number for number, lot in enumerate(flagged, start=1) if lot.detail}
    incidents = summary.incidents[:MOST_CARDS]
    return [card_of(incident, summary.history, actions, details) for incident in incidents]


def card_of(
    incident: Incident,
    history: str | None,
    actions: Mapping[str, str],
    details: Mapping[str, int] | None = None,
) -> IncidentCard:
    """`actions` and `details` are by lot."""
    lots = incident.lots[::-1][:_MOST_LOTS]
    return IncidentCard(
        incident=incident,
        title=_KINDS[incident.kind],
        lots=[LotChip(lot, actions.get(lot), (details or {}).get(lot)) for lot in lots],
        more_lots=len(incident.lots[_MOST_LOTS:]),
        answer=answer_in_words(incident.answer) if incident.answer else "",
        commands=lines_to_copy(incident, history) if history else {},
    )


_MOST_ROWS = 100


@dataclass(frozen=True)
class Listing:
    rows: Sequence[OpenLot]
    more: int
    news: list[str]  # of the lots that are no longer open
    command: str  # that releases one


def listing_of(lots: Sequence[OpenLot], news: list[str], history: str) -> Listing:
    command = shlex.join(["hcm-monitor", "release", "LOT", "--history", history, "--note", ""])
    return Listing(lots[:_MOST_ROWS], len(lots[_MOST_ROWS:]), news, command)
