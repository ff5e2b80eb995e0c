"""What `score` and `report` print, and the commands about incidents."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

import hcm_monitor as api
from hcm_monitor.alerts.records import Incident, Maintenance, answer_in_words, lines_to_copy
from hcm_monitor.cli.terminal import Printout, marked, quoted, table
from hcm_monitor.readers.names import some
from hcm_monitor.run_folder.summary import Counts
from hcm_monitor.table.reasons import in_words, worst_first
from hcm_monitor.wording import counted, expected

_MOST_ROWS = 8
_MOST_REASONS = 2
_MOST_LOTS = 6


def show_score(result: api.ScoreResult) -> Printout:
    summary = result.record
    has_wafers = summary.outcome != "empty"
    yield summary.verdict
    yield summary.headline.advice
    yield from summary.closed_lots.lines
    yield from show_of_night(summary.incidents, summary.history)
    if summary.counts.flagged_lots:
        yield from flagged_lots(result)
    for spot in summary.blind_spots:
        yield f"Blind spot: {spot.text}" + (f" ({spot.incident})" if spot.incident else "")
    if has_wafers or summary.counts.measured or summary.counts.waiting:
        yield _wafer_counts(summary.counts)
    if summary.sampling and summary.outcome == "flagged":
        yield f"{summary.lots_by_action['none']:,} of {counted(summary.counts.lots, 'lot')} may move on."
    if summary.sampling:
        yield from summary.sampling.lines
    elif summary.risk and (has_wafers or summary.counts.measured):
        yield from summary.risk.lines
    if has_wafers and summary.unchecked:
        yield f"Not checked against a spec: {', '.join(summary.unchecked)}"
    if has_wafers or summary.health.findings:
        yield f"Model health: {summary.health.verdict}."
        yield from (f"  {finding}" for finding in summary.health.findings)
    yield from marked("Note", summary.other_notes)
    if sent := [each.address for each in result.deliveries if each.outcome == "sent"]:
        yield f"Notified: address {', '.join(map(str, sent))}."
    if summary.history and any((summary.open_lots or {}).values()):
        yield f"To list the open lots: hcm-monitor lots --history {shlex.quote(summary.history)}"
    if has_wafers and result.report:
        yield f"Next: open {result.report}"
    elif has_wafers and result.out:
        yield f"Next: hcm-monitor report {quoted(result.out)}"


def flagged_lots(result: api.ScoreResult) -> Printout:
    rows = []
    for lot in result.lots().filter(status="flagged").head(_MOST_ROWS).iter_rows(named=True):
        wafers = f"{lot['flagged_wafers'] + lot['unscored_wafers']} of {lot['wafers']}"
        why = _worst_reasons(lot["reasons"], lot["out_as_measured"])
        bad_wafers = expected(lot["expected_out"], lot["unrated_wafers"])
        incidents = f" ({', '.join(lot['incidents'])})" if lot["incidents"] else ""
        rows.append([lot["lot"], lot["action"], wafers, bad_wafers, why + incidents])
    yield table(["lot", "action", "flagged", "expected out", "why"], rows)
    if result.record.counts.flagged_lots > _MOST_ROWS:
        yield "  The rest are in flagged_lots.csv."


def _worst_reasons(labels: list[str], out_as_measured: list[str]) -> str:
    worst = worst_first(labels, out_as_measured)[:_MOST_REASONS]
    words = [in_words(label, out_as_measured) for label in worst]
    if len(labels) > _MOST_REASONS:
        words.append(f"{len(labels) - _MOST_REASONS} more")
    return "; ".join(words)


def _wafer_counts(counts: Counts) -> str:
    text = f"Wafers: {counts.scored:,} scored, {counts.unscored:,} not scored, {counts.measured:,} measured"
    if counts.measured_late:
        text += f" ({counts.measured_late:,} from earlier runs)"
    if counts.updated:
        text += f", {counted(counts.updated, 'earlier verdict')} updated"
    if counts.waiting:
        text += f", {counts.waiting:,} waiting for their last step"
    return f"{text}."


def show_report(page: Path, figures: Path | None = None) -> Printout:
    yield f"Wrote {page}"
    if figures:
        yield f"Its main charts are in {figures}, as PNG and PDF."


def show_of_night(incidents: Sequence[Incident], history: str | None) -> Printout:
    """List a night's incidents. A data gap is left to its blind spot, and an accepted one gets a mention."""
    accepted = [each for each in incidents if each.state == "fine" and each.change == "continuing"]
    told = [each for each in incidents if each not in accepted and (each.kind != "data_gap" or each.until)]
    for incident in told[:_MOST_ROWS]:
        yield from _described(incident, f"{incident.change.capitalize()} incident")
    if len(told) > _MOST_ROWS:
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
