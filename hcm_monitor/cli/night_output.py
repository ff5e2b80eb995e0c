"""What `score` and `report` print."""

from __future__ import annotations

import shlex
from pathlib import Path

import hcm_monitor as api
from hcm_monitor.cli.incident_output import show_of_night
from hcm_monitor.cli.terminal import Printout, marked, quoted, table
from hcm_monitor.run_folder.summary import Counts
from hcm_monitor.table.reasons import in_words, worst_first
from hcm_monitor.wording import counted, expected

_MOST_ROWS = 8
_MOST_REASONS = 2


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
