"""The standing decisions within a step: what the run's verdicts do to them, and they to its tables."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime

import polars as pl

from hcm_monitor.alerts.records import Alert
from hcm_monitor.disposition.book import LotBook, RunFacts
from hcm_monitor.disposition.flags import WaferVerdict
from hcm_monitor.disposition.records import LogEntry, LotRecord, Standing
from hcm_monitor.disposition.words import wafers_to_measure
from hcm_monitor.logs import KEY
from hcm_monitor.scoring.state import LineState, Records
from hcm_monitor.storage.documents import from_text, to_text
from hcm_monitor.table.reasons import Reason, has_label

_TEXT = pl.String()
LOT_RECORDS = pl.Schema({"lot": _TEXT, "records": _TEXT})  # all that have that id, as JSON
ENTRIES = pl.Schema(
    {
        "lot": _TEXT,
        "run": pl.Int64(),
        "kind": _TEXT,
        "wafers": pl.List(_TEXT),
        **dict.fromkeys(["old", "new", "by", "note"], _TEXT),
    }
)


def open_wafers(standing: Standing) -> pl.DataFrame:
    """Those that a flag stands against, and whether it is a hold."""
    rows = [
        (record.lot, wafer, flag.action == "hold")
        for record in standing.records
        for flag in record.flags
        if not flag.is_waived
        for wafer in flag.wafers
    ]
    return pl.DataFrame(rows, {"lot": _TEXT, "wafer": _TEXT, "is_held": pl.Boolean()}, orient="row")


def stored_records(rows: pl.DataFrame) -> list[LotRecord]:
    """Of a table of LOT_RECORDS that is oldest first."""
    last = rows.unique("lot", keep="last", maintain_order=True)
    return [record for text in last["records"] for record in from_text(list[LotRecord], text)]


def book_with(standing: Standing, records: Records, lots: Iterable[str]) -> LotBook:
    """It knows what was released, scrapped or let go in these lots too."""
    wanted = pl.Series(list(set(lots)), dtype=_TEXT)
    return LotBook.of(standing, stored_records(records.of_lots("lot_records", wanted, LOT_RECORDS)))


def book_after(
    state: LineState, standing: Standing, verdicts: list[WaferVerdict], alerts: list[Alert], facts: RunFacts
) -> LotBook:
    """First come people's decisions, which were made before this run knew anything."""
    assert state.records is not None
    decided = (target.lot for decision in state.decisions for target in decision.targets)
    known = {record.lot for record in standing.records}
    book = book_with(standing, state.records, {*decided, *known, *(verdict.lot for verdict in verdicts)})
    if not state.standing.lots_seen:  # those brought along from an earlier release are not stored yet
        book.changed |= known
    for decision in state.decisions:
        book.decide(decision)
    book.judge(verdicts, replace(facts, accepted=_newly_accepted(state.alerts, alerts)))
    book.lapse(facts)
    return book


def _newly_accepted(before: list[Alert], now: list[Alert]) -> dict[str, tuple[str, str]]:
    held = {alert.id: alert.lots for alert in before if alert.holds}
    return {
        lot: (alert.answer.by, alert.id)
        for alert in now
        if alert.id in held and alert.answer and alert.was_accepted
        for lot in held[alert.id]
    }


def name_incidents(book: LotBook, alerts: Sequence[Alert]) -> None:
    of_lot: dict[str, list[Alert]] = {record.lot: [] for record in book.now_standing.records}
    for alert in alerts:
        for lot in of_lot.keys() & alert.lots if alert.is_incident else ():
            of_lot[lot].append(alert)
    for lot, own in of_lot.items():
        every = [alert.id for alert in own]
        holding = [alert.id for alert in own if alert.holds]
        book.by_lot[lot] = [
            replace(record, incidents=every, holding_incidents=holding) for record in book.by_lot[lot]
        ]


def record_rows(book: LotBook) -> pl.DataFrame:
    rows = [(lot, to_text(list[LotRecord], book.by_lot[lot])) for lot in sorted(book.changed)]
    return pl.DataFrame(rows, LOT_RECORDS, orient="row")


def entry_rows(entries: list[LogEntry], run: int) -> pl.DataFrame:
    rows = [vars(entry) | {"lot": entry.subject, "run": run} for entry in entries]
    return pl.DataFrame([{name: row[name] for name in ENTRIES} for row in rows], ENTRIES)


def with_standing_actions(lots: pl.DataFrame, book: LotBook) -> pl.DataFrame:
    """A table of lots, with the actions that stand in place of those that their wafers call for today."""
    actions = {lot: book.action_of(lot) for lot in book.by_lot}
    today = pl.col("action")
    standing = pl.col("lot").replace_strict(actions, default=pl.lit("none"), return_dtype=_TEXT)
    standing = pl.when(pl.col("lot").is_null()).then(today).otherwise(standing)
    on_hold = Reason.ON_HOLD.label()
    others = pl.col("reasons").list.filter(pl.element() != on_hold)
    is_still_held = (standing == "hold") & ((today != "hold") | has_label(on_hold))
    return lots.with_columns(
        action=standing,
        status=pl.when(standing == "none").then(pl.lit("unflagged")).otherwise(pl.lit("flagged")),
        reasons=pl.when(is_still_held).then(pl.concat_list(pl.lit(on_hold), others)).otherwise(others),
    )


def requested_wafers(book: LotBook) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Those whose results would end a lot's action, in their turn; and those waived or scrapped."""
    requested = []
    for record in sorted(book.now_standing.records, key=_turn):
        for flag in record.action_flags if record.action != "review" else ():
            has_failed = any(cause.kind == "failed" for cause in flag.causes)
            action = "repeat" if has_failed and not flag.is_kept else flag.action
            requested += [(record.lot, wafer, flag.reason, action) for wafer in flag.wafers]
    settled: list[tuple[str, str]] = []
    for lot, records in book.by_lot.items():
        for record in records:
            waived = (wafer for flag in record.flags if flag.is_waived for wafer in flag.wafers)
            settled += [(lot, wafer) for wafer in [*record.scrapped, *waived]]
    return (
        pl.DataFrame(requested, dict.fromkeys([*KEY, "why", "action"], _TEXT), orient="row"),
        pl.DataFrame(settled, dict.fromkeys(KEY, _TEXT), orient="row"),
    )


def _turn(record: LotRecord) -> tuple[int, datetime, str]:
    """The lots that take the fewest results go first, so that a short list frees the most."""
    return len(wafers_to_measure(record)), record.since or datetime.min, record.lot
