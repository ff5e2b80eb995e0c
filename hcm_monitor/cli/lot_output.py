"""What `lots`, `log` and the decisions print. It imports no polars, so that `lots` starts fast."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import hcm_monitor as api
from hcm_monitor.cli.terminal import Printout
from hcm_monitor.disposition.records import LogEntry, OpenLot
from hcm_monitor.disposition.words import by_action, entry_in_words, total_in_words
from hcm_monitor.wording import counted


def show_open_lot(lot: OpenLot) -> Printout:
    since = f" since {lot.since:%Y-%m-%d %H:%M}" if lot.since else ""
    incidents = f" ({', '.join(lot.incidents)})" if lot.incidents else ""
    yield f"{lot.lot}: {lot.action}{since}{incidents}"
    yield f"  Why: {lot.why}"
    yield f"  {lot.ends_when}"
    if lot.wafers_to_measure:
        yield f"  Wafers to measure: {', '.join(lot.wafers_to_measure)}"


def show_lots(lots: Sequence[OpenLot], action: str | None, out: Path | None) -> Printout:
    for lot in () if out else lots:
        yield from show_open_lot(lot)
    nothing = f"No lot has the action {action}" if action else "No lot is open"
    yield f"{total_in_words(by_action(lots)) or nothing}."
    if out:
        yield f"Wrote {out}"


def show_decision(result: api.DecisionResult) -> Printout:
    yield from show_entries(result.entries)
    for lot in result.still_open:
        yield from show_open_lot(lot)
    yield f"Open now: {total_in_words(result.open_lots) or 'no lot'}."


def show_entries(entries: Sequence[LogEntry]) -> Printout:
    for entry in entries:
        yield f"{f'{entry.time:%Y-%m-%d %H:%M} UTC' if entry.time else 'Undated'}  {entry_in_words(entry)}"


def show_log(entries: Sequence[LogEntry], out: Path | None) -> Printout:
    if out:
        yield f"Wrote {counted(len(entries), 'row')} to {out}"
    else:
        yield from show_entries(entries) if entries else ["Nothing is on record for that time."]
