"""Alerts as people get them: as incidents and blind spots, in tables, and in a line of text."""

import shlex
from collections.abc import Iterable, Sequence
from typing import Literal, cast

import polars as pl

from hcm_monitor.alerts.records import Alert, Answer, BlindSpot, Incident, IncidentKind
from hcm_monitor.wording import counted

_CHANGES = ("new", "continuing", "ended")
# By kind, for an incident that goes on, is not accepted, and holds no lot.
_ACTIONS = {
    "gauge_shift": "Check the gauge. Use another to measure the wafers that are flagged for its reading.",
    "process_shift": "Check {place}. The shift is too small to hold lots for.",
    "input_shift": "Check the sensor and its setting. If the change is meant, answer that it is fine.",
    "frozen_sensor": "Check the sensor. If it is no longer in use, answer that it is fine.",
    "new_context": "Measure these lots, and retrain once you have some ten of them.",
}
_MEND_GAP = "Find out why these data are missing. If that is meant, answer that it is fine."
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


def as_incident(alert: Alert, shown_run: int) -> Incident:
    """Its `change` is since `shown_run`."""
    is_gap = alert.shown_as == "data_gap"
    change: Literal["new", "continuing", "ended"] = "new" if alert.opened_run > shown_run else "continuing"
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
        action=_action(alert),
        rivals=[str(place) for place in alert.rivals],
        answer=alert.answer,
    )


def _action(alert: Alert) -> str:
    lots = counted(len(alert.lots), "lot")
    if alert.is_accepted_throughout and alert.kind == "gauge_shift":
        return "None: it is accepted, so its readings count against the specs as they are read."
    if alert.is_accepted_throughout:
        return "None: it is accepted. Specs still apply."
    if alert.holds and alert.is_over:
        return f"Keep its {lots} on hold until they are measured in full, or answer that it was fine."
    if alert.holds:
        since = "run since then"
        if alert.kind == "process_shift":
            since = (
                "run since its last good measurement" if alert.last_good else "as none is known to be good"
            )
        return f"Check {alert.place}, and hold its {lots}, {since}."
    if alert.is_over:
        has_misread = alert.kind in ("gauge_shift", "stuck_gauge") and alert.lots
        return "Measure again any wafer that is flagged for its reading." if has_misread else "None."
    if alert.kind == "input_shift" and alert.lacks_results:
        return (
            "Check the sensor and its setting, and measure a few of its lots. If the change is meant, "
            "answer that it is fine once their results are in."
        )
    kind = "gauge_shift" if alert.kind == "stuck_gauge" else alert.kind
    return _ACTIONS.get(kind, _MEND_GAP).format(place=alert.place)


def incidents_since(alerts: Iterable[Alert], shown_run: int) -> list[Incident]:
    """Those that go on or have ended since that run, the most pressing first."""
    incidents = [
        as_incident(alert, shown_run)
        for alert in alerts
        if alert.is_incident and (alert.ended_run is None or alert.ended_run > shown_run)
    ]
    return sorted(
        incidents, key=lambda each: (_CHANGES.index(each.change), each.state == "fine", not each.holds)
    )


def blind_spots_since(alerts: Iterable[Alert], shown_run: int, run: int) -> list[BlindSpot]:
    """Those that last or that `run` found, and the events since `shown_run`."""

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


def with_incidents(lots: pl.DataFrame, alerts: Sequence[Alert]) -> pl.DataFrame:
    """A table of lots, with the ids of each one's incidents."""
    pairs = [(lot, alert.id) for alert in alerts if alert.is_incident for lot in alert.lots]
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
