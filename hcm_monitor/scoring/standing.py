"""Between a step's tables and the book of open lots: verdicts go in, and actions and requests come out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from statistics import median_low

import polars as pl

from hcm_monitor.alerts.records import Alert
from hcm_monitor.disposition.book import LotBook, RunFacts
from hcm_monitor.disposition.changes import WaferVerdict
from hcm_monitor.disposition.records import ACTIONS, Flag, LogEntry, LotRecord, Standing, by_wafer
from hcm_monitor.disposition.words import wafers_to_measure, why_open
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.sampling import Requests, why_in_words
from hcm_monitor.scoring.state import LineState, Records
from hcm_monitor.storage.documents import from_text, to_text
from hcm_monitor.table.reasons import Reason, code_of, has_label
from hcm_monitor.wafers import KEY
from hcm_monitor.wording import chance

_TEXT = pl.String()
_FEWEST_LOTS = 5  # that say how late it is
_NO_FLAG = Flag(action="none")
_MARKED = pl.Schema({"lot": _TEXT, "wafer": _TEXT, "needs_result": pl.Boolean(), "has_failed": pl.Boolean()})
LOT_RECORDS = pl.Schema({"lot": _TEXT, "records": _TEXT})  # all that have that id, as JSON
_CHANGE = dict.fromkeys(["old", "new", "by", "note"], _TEXT)
ENTRIES = pl.Schema({"lot": _TEXT, "run": pl.Int64(), "kind": _TEXT, "wafers": pl.List(_TEXT), **_CHANGE})


def under(standing: Standing, profile: Profile) -> Standing:
    """Copy in the settings of a profile, so that `lots` need not load one."""
    return replace(
        standing,
        measurements=list(profile.measurements),
        lapse_after=profile.route.requests_lapse_after if profile.columns.time else None,
        ids_reused_after=profile.route.ids_reused_after,
        wafers_change_lots=profile.columns.join == "wafer",
    )


def advanced(
    standing: Standing, profile: Profile, lot_means: pl.DataFrame, new_lots: int, now: datetime
) -> Standing:
    """Move on the count and the time by which requests lapse.

    The time is at most the median of the lots that came last, which a wrong date on a few does not move.
    """
    lots = lot_means.group_by("lot", "run").agg(pl.col("time").min())
    is_recent = pl.col("run") >= pl.col("run").top_k(_FEWEST_LOTS).min()
    if times := lots.filter(is_recent)["time"].drop_nulls().to_list():
        now = min(now, median_low(times))
    return replace(under(standing, profile), lots_seen=standing.lots_seen + new_lots, now=now)


def marked_wafers(state: LineState) -> pl.DataFrame:
    """List the wafers that something stands against, whether a result is to end that, and if they failed."""
    book = book_with(state.standing, state.records) if state.records else LotBook.of(state.standing)
    rows = []
    for record in book.now_standing.records:
        flags = {wafer: flag for wafer, flag in record.by_wafer.items() if not flag.is_waived}
        needed = by_wafer(record.needed)
        for wafer in record.marked_wafers | flags.keys():
            flag = flags.get(wafer, _NO_FLAG)
            rows.append((record.lot, wafer, flag.action == "hold" or wafer in needed, flag.has_failed))
    return pl.DataFrame(rows, _MARKED, orient="row")


def stored_records(rows: pl.DataFrame) -> list[LotRecord]:
    """Parse each lot's last row in a table of LOT_RECORDS that is oldest first."""
    last = rows.unique("lot", keep="last", maintain_order=True)
    return [record for text in last["records"] for record in from_text(list[LotRecord], text)]


def book_with(standing: Standing, records: Records, lots: Iterable[str] = ()) -> LotBook:
    """Open a book with people's decisions since `standing`, and with the closed records of `lots`."""
    decisions = records.decisions(standing.decisions)
    decided = (target.lot for decision in decisions for target in decision.targets)
    wanted = pl.Series(list({*decided, *lots}), dtype=_TEXT)
    book = LotBook.of(standing, stored_records(records.of_lots("lot_records", wanted, LOT_RECORDS)))
    for decision in decisions:
        book.decide(decision)
    return book


def book_after(
    standing: Standing, records: Records, verdicts: list[WaferVerdict], facts: RunFacts
) -> LotBook:
    """Apply people's decisions, which knew nothing of this run; then its verdicts; then the lapses.

    The decisions are read anew, so that one made while the wafers were scored is in this run's lists.
    """
    book = book_with(replace(standing, is_upgraded=False), records, (verdict.lot for verdict in verdicts))
    if standing.is_upgraded:
        book.changed.update(record.lot for record in standing.records)
        book.entries[:0] = map(_brought_along, standing.records)
    book.judge(verdicts, facts)
    book.lapse(facts)
    return book


def _brought_along(record: LotRecord) -> LogEntry:
    note = f"It was open before this log began. {why_open(record)}"
    return LogEntry(kind="verdict", subject=record.lot, new=record.action, note=note)


def newly_accepted(before: list[Alert], now: list[Alert]) -> dict[str, tuple[str, str]]:
    """Say, by lot, who has accepted the shift that held it, and how."""
    held = {alert.id: alert.lots for alert in before if alert.holds}
    accepted: dict[str, tuple[str, str]] = {}
    for alert in now:
        if alert.id in held and alert.answer and alert.was_accepted:
            how = "began at a recorded maintenance" if alert.answer.is_maintenance else "was answered as fine"
            accepted |= dict.fromkeys(held[alert.id], (alert.answer.by, f"Incident {alert.id} {how}."))
    return accepted


def name_incidents(book: LotBook, alerts: Sequence[Alert]) -> None:
    """Note in each open lot's records the incidents that have the lot."""
    of_lot: dict[str, list[Alert]] = {record.lot: [] for record in book.now_standing.open_records}
    for alert in alerts:
        for lot in of_lot.keys() & alert.lots if alert.is_incident else ():
            of_lot[lot].append(alert)
    for lot, own in of_lot.items():
        every = [alert.id for alert in own]
        holding = [alert.id for alert in own if alert.holds]
        records = book.by_lot[lot]
        book.by_lot[lot] = [replace(each, incidents=every, holding_incidents=holding) for each in records]


def entries_in(rows: pl.DataFrame) -> list[LogEntry]:
    return [LogEntry(**row) for row in rows.rename({"lot": "subject"}).iter_rows(named=True)]


def record_rows(book: LotBook) -> pl.DataFrame:
    rows = [(lot, to_text(list[LotRecord], book.by_lot[lot])) for lot in sorted(book.changed)]
    return pl.DataFrame(rows, LOT_RECORDS, orient="row")


def entry_rows(entries: list[LogEntry], run: int) -> pl.DataFrame:
    rows = [vars(entry) | {"lot": entry.subject, "run": run} for entry in entries]
    return pl.DataFrame([{name: row[name] for name in ENTRIES} for row in rows], ENTRIES)


def with_standing_actions(lots: pl.DataFrame, book: LotBook) -> pl.DataFrame:
    """In a table of lots, put the actions that stand in place of those that their wafers call for."""
    actions = {lot: book.action_of(lot) for lot in book.by_lot}
    flagged = [lot for lot, records in book.by_lot.items() if any(each.is_flagged for each in records)]
    own = pl.col("action")
    standing = pl.col("lot").replace_strict(actions, default=pl.lit("none"), return_dtype=_TEXT)
    standing = pl.when(pl.col("lot").is_null()).then(own).otherwise(standing)
    is_flagged = pl.col("lot").is_in(flagged).fill_null(own != "none")
    on_hold = Reason.ON_HOLD.label()
    others = pl.col("reasons").list.filter(pl.element() != on_hold)
    is_still_held = (standing == "hold") & ((own != "hold") | has_label(on_hold))
    return lots.with_columns(
        action=standing,
        status=pl.when(is_flagged).then(pl.lit("flagged")).otherwise(pl.lit("unflagged")),
        reasons=pl.when(is_still_held).then(pl.concat_list(pl.lit(on_hold), others)).otherwise(others),
    )


def requests_in(book: LotBook, has_repeats: bool = True) -> Requests:
    """List the wafers that the open lots ask for, and those that are settled.

    A failed wafer that is not reworked has the request `repeat`, or after a long wait `neglected`.
    """
    requested = []
    for record in sorted(book.now_standing.open_records, key=_turn):
        own = replace(record, needed=[])
        can_be_ended = own.action != "review" and not book.standing.unread_measurements(own)
        for flag in own.action_flags if can_be_ended else ():
            request: str = flag.action
            if flag.has_failed and not flag.is_kept:
                request = "neglected" if book.is_overdue(record) else "repeat"
            if request in ACTIONS or has_repeats:
                requested += [(record.lot, wafer, flag.reason, request) for wafer in flag.wafers]
    settled: dict[tuple[str, str], bool] = {}
    for lot, records in book.by_lot.items():
        for record in records:
            flags = by_wafer([*record.flags, *record.needed])
            waived = (wafer for wafer, flag in flags.items() if flag.is_waived)
            settled |= {(lot, wafer): False for wafer in waived}
            settled |= {(lot, wafer): True for wafer in record.scrapped}
    rows = [(*key, is_scrapped) for key, is_scrapped in settled.items()]
    return Requests(
        pl.DataFrame(requested, dict.fromkeys([*KEY, "reason", "request"], _TEXT), orient="row"),
        pl.DataFrame(rows, {**dict.fromkeys(KEY, _TEXT), "is_scrapped": pl.Boolean()}, orient="row"),
    )


def ask_for(needed: pl.DataFrame, book: LotBook, records: Records, facts: RunFacts) -> None:
    """Have lots wait for the wafers of `Plan.needed`, and for no others."""
    unknown = pl.Series(sorted(set(needed["lot"]) - book.by_lot.keys()), dtype=_TEXT)
    book.recall(stored_records(records.of_lots("lot_records", unknown, LOT_RECORDS)))
    highest = pl.when(code_of(pl.col("why")) == "spec_risk").then(pl.col("risk").max().over("lot", "why"))
    wafers = []
    for lot, wafer, time, reason, risk in needed.with_columns(risk=highest).iter_rows():
        why = why_in_words(reason) + (f", up to {chance(risk)}" if risk else "")
        flag = Flag(action="measure", why=why, reason=reason, run=facts.run)
        wafers.append(WaferVerdict(lot=lot, wafer=wafer, time=time, flag=flag))
    book.wait_for(wafers, facts)


def _turn(record: LotRecord) -> tuple[int, datetime, str]:
    """Put first the lots that take the fewest results, so that a short list frees the most."""
    return len(wafers_to_measure(record)), record.since or datetime.min, record.lot
