"""Incidents as people get them: in tables, and in a line of text."""

import shlex
from collections.abc import Sequence

import polars as pl

from hcm_monitor.history.incident_records import Answer, Incident

_TEXT = pl.String()
_TIME = pl.Datetime("us")
_OWN: dict[str, pl.DataType] = {
    "id": _TEXT,
    "kind": _TEXT,
    "column": _TEXT,
    "value": _TEXT,
    "subject": _TEXT,
    "since": _TIME,
}
_OWN |= {"size": pl.Float64(), "state": _TEXT, "lots": pl.List(_TEXT), "action": _TEXT, "unit": _TEXT}
_OWN |= {"until": _TIME, "change": _TEXT, "holds": pl.Boolean(), "text": _TEXT, "rivals": pl.List(_TEXT)}
_OF_ANSWER = {"answered_by": _TEXT, "answered_at": pl.Datetime("us", "UTC"), "note": _TEXT}


def incident_table(incidents: Sequence[Incident]) -> pl.DataFrame:
    """As incidents.csv has it."""
    rows = []
    for incident in incidents:
        answer = incident.answer
        answered = (answer.by, answer.at, answer.note) if answer else (None, None, None)
        rows.append((*(getattr(incident, name) for name in _OWN), *answered))
    table = pl.DataFrame(rows, schema=pl.Schema(_OWN | _OF_ANSWER), orient="row")
    table = table.with_columns(pl.col("lots", "rivals").list.join("; "))
    return table.with_columns(pl.col(pl.String).replace("", None))


def with_incidents(lots: pl.DataFrame, incidents: Sequence[Incident]) -> pl.DataFrame:
    """A table of lots, with the ids of each one's incidents."""
    pairs = [(lot, incident.id) for incident in incidents for lot in incident.lots]
    ids = pl.DataFrame(pairs, schema={"lot": _TEXT, "incidents": _TEXT}, orient="row")
    lots = lots.join(ids.group_by("lot").agg("incidents"), "lot", how="left", maintain_order="left")
    return lots.with_columns(pl.col("incidents").fill_null([]))


def in_one_line(incident: Incident) -> str:
    standing = (
        incident.change if incident.state in ("open", "ended") else f"{incident.change}, {incident.state}"
    )
    return f"{incident.id} ({standing}): {incident.text} Action: {incident.action}"


def answer_in_words(answer: Answer) -> str:
    what = (
        "Expected after the maintenance recorded"
        if answer.is_maintenance
        else f"Answered as {answer.judgement}"
    )
    lapse = f", until {answer.until:%Y-%m-%d %H:%M}" if answer.until else ""
    why = f": {answer.note}" if answer.note else "."
    return f"{what} by {answer.by} on {answer.at:%Y-%m-%d %H:%M} UTC{lapse}{why}"


def lines_to_copy(incident: Incident, history: str) -> dict[str, str]:
    """The commands that would change its state, each under what it says."""
    given = incident.answer.judgement if incident.answer and incident.state != "open" else None
    start = ["hcm-monitor", "ack", incident.id, "--history", history, "--as"]
    says = {"real": "It is real", "fine": "It is fine"}
    return {says[each]: shlex.join([*start, each, "--note", ""]) for each in says if each != given}
