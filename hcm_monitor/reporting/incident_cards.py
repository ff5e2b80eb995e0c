"""The incidents at the top of the report, each with its lots."""

from collections.abc import Mapping
from dataclasses import dataclass

from hcm_monitor.alerts.records import Incident
from hcm_monitor.alerts.views import answer_in_words, lines_to_copy
from hcm_monitor.reporting.excerpt import Excerpt
from hcm_monitor.reporting.lots import FlaggedLot, LotLine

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
