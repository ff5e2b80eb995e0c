"""What the commands print about incidents. It imports no polars, so that `incidents` starts fast."""

from collections.abc import Sequence

from hcm_monitor.alerts.records import Incident, Maintenance, answer_in_words, lines_to_copy
from hcm_monitor.cli.terminal import Printout
from hcm_monitor.wording import some

_MOST_INCIDENTS = 8
_MOST_LOTS = 6


def show_of_night(incidents: Sequence[Incident], history: str | None) -> Printout:
    """List a night's incidents. A data gap is left to its blind spot, and an accepted one gets a mention."""
    accepted = [each for each in incidents if each.state == "fine" and each.change == "continuing"]
    told = [each for each in incidents if each not in accepted and (each.kind != "data_gap" or each.until)]
    for incident in told[:_MOST_INCIDENTS]:
        yield from _described(incident, f"{incident.change.capitalize()} incident")
    if len(told) > _MOST_INCIDENTS:
        yield "The other incidents are in incidents.csv."
    if accepted:
        yield f"Accepted as fine, and continuing: {some(each.id for each in accepted)}."
    yield from _how_to_answer(incidents, history)


def show_incidents(incidents: Sequence[Incident], history: str, with_ended: bool) -> Printout:
    if not incidents:
        yield (
            "No incident is on record."
            if with_ended
            else "No incident is going on. --all lists ended ones too."
        )
    for incident in incidents:
        yield from _described(incident, f"[{incident.state}] Incident")
    yield from _how_to_answer(incidents, history)


def _described(incident: Incident, label: str) -> Printout:
    yield f"{label} {incident.id}: {incident.text}"
    yield f"  Action: {incident.action}"
    if incident.lots:
        yield f"  Lots: {some(incident.lots[::-1], _MOST_LOTS)}"
    if incident.answer:
        yield f"  {answer_in_words(incident.answer)}"


def _how_to_answer(incidents: Sequence[Incident], history: str | None) -> Printout:
    for incident in incidents if history else ():
        if incident.state == "open" or (
            incident.change == "new" and incident.answer and incident.answer.is_maintenance
        ):
            yield f"To answer {incident.id}, or another in the same way:"
            yield from (f"  {says}: {line}" for says, line in lines_to_copy(incident, str(history)).items())
            return


def show_ack(incident: Incident) -> Printout:
    assert incident.answer is not None
    yield f"{incident.id}: {incident.text}"
    yield answer_in_words(incident.answer)
    if incident.answer.judgement == "fine" and incident.kind == "gauge_shift":
        yield "From the next run on, its readings count against the specs as they are read."
    elif incident.answer.judgement == "fine":
        yield "From the next run on, this flags no lot. A further change and anything out of spec still do."
    else:
        yield "Its lots stay flagged. With this --history, `retrain`, `train` and `calibrate` skip them."


def show_maintenance(record: Maintenance) -> Printout:
    yield f"Recorded a maintenance of {record.column} {record.value} at {record.time:%Y-%m-%d %H:%M}."
    yield "A step in the wafers that begins there is expected, unless one is measured out of spec."
    yield "If such a step holds lots, the next run releases them in your name."
