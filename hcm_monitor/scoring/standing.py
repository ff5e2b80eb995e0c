"""Between a step's tables and the book of open lots: verdicts go in, and actions and requests come out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import compress
from statistics import median_low

import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.records import Alert
from hcm_monitor.disposition.book import LotBook, RunFacts
from hcm_monitor.disposition.changes import WaferVerdict
from hcm_monitor.disposition.records import (
    ACTIONS,
    Action,
    Flag,
    HoldCause,
    LogEntry,
    LotRecord,
    Standing,
    by_wafer,
)
from hcm_monitor.disposition.words import wafers_to_measure, why_open
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile, exceeds
from hcm_monitor.scoring.sampling import EARLIER, Requests, why_in_words, why_listed
from hcm_monitor.scoring.state import LineState, Records, new_readings
from hcm_monitor.scoring.verdicts import HOLD_RISK, is_surely_out, wafer_action
from hcm_monitor.stats import Bools
from hcm_monitor.storage.documents import from_text, to_text
from hcm_monitor.table.columns import OUT_AS_MEASURED
from hcm_monitor.table.reasons import Reason, code_of, has_label, measurement_of, reason_of, verdict_in_words
from hcm_monitor.table.views import MeasurementView, views_of
from hcm_monitor.wafers import KEY
from hcm_monitor.wording import chance

_TEXT = pl.String()
_FEWEST_LOTS = 5  # that say how late it is
_LONG_GAP = timedelta(days=7)  # which would end every request at once, and so takes more lots to believe:
_LOTS_AFTER_GAP = 40
_NO_FLAG = Flag(action="none")
_MARKED = pl.Schema({"lot": _TEXT, "wafer": _TEXT, "needs_result": pl.Boolean(), "has_failed": pl.Boolean()})
LOT_RECORDS = pl.Schema({"lot": _TEXT, "records": _TEXT})  # all that have that id, as JSON
_CHANGE = dict.fromkeys(["old", "new", "by", "note"], _TEXT)
ENTRIES = pl.Schema({"lot": _TEXT, "run": pl.Int64(), "kind": _TEXT, "wafers": pl.List(_TEXT), **_CHANGE})

# What a run has brought of a wafer.
HAS_NEW_LOGS = "(has new logs)"
IS_NEW_PASS = "(is new pass)"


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

    def reached_by(count: int) -> datetime:
        is_recent = pl.col("run") >= pl.col("run").top_k(count).min()
        return min(now, median_low(lots.filter(is_recent)["time"].drop_nulls().to_list() or [now]))

    reached = reached_by(_FEWEST_LOTS)
    if standing.now and reached - standing.now > _LONG_GAP:
        reached = min(reached, reached_by(_LOTS_AFTER_GAP))
    return replace(under(standing, profile), lots_seen=standing.lots_seen + new_lots, now=reached)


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


def sound_new_readings(
    wafers: pl.DataFrame, known: Sequence[pl.DataFrame], effects: AlertEffects, targets: Mapping[str, Target]
) -> dict[str, Bools]:
    """Find the `new_readings` but for those that can clear nothing.

    Those are of a faulty gauge; or in spec and yet an outlier, below the minimum, or of an unknown class.
    """
    found = new_readings(effects.trusted(wafers), known, effects.profile)
    for name, target in targets.items():
        view = MeasurementView(wafers, effects.profile, name)
        if target.classes:
            is_odd = ~view.measured_class.is_in(target.classes).fill_null(True).to_numpy()
        else:
            is_odd = target.wild(view.measured) | exceeds(view.minimum, view.measured).any(1)
        found[name] &= (view.is_out_as_measured | ~is_odd)[:, None]
    return found


@dataclass(frozen=True, kw_only=True)
class _Row:
    """One judged wafer."""

    lot: str
    wafer: str
    time: datetime | None
    status: str
    reasons: list[str]
    note: str | None
    out_as_measured: list[str]
    action: Action
    why_listed: str
    is_surely_out: bool
    has_new_logs: bool
    is_new_pass: bool


@dataclass(frozen=True)
class FlagMaker:
    """Turns a table of judged wafers into the verdicts that a `LotBook` takes."""

    effects: AlertEffects
    run: int
    stamp: str

    @property
    def profile(self) -> Profile:
        return self.effects.profile

    def verdicts(
        self, wafers: pl.DataFrame, is_read: Mapping[str, Bools], is_reread: Mapping[str, Bools]
    ) -> list[WaferVerdict]:
        """Give a verdict on each pass. Of two rows for one, the more urgent counts.

        By measurement, `is_read` has the sites with a sound new reading, and `is_reread` the wafers with any.
        """
        rows = wafers.select(
            pl.col("lot", "time", "status", "reasons", "note"),
            OUT_AS_MEASURED,
            pl.col("wafer").fill_null(""),
            action=wafer_action(self.profile),
            why_listed=why_listed().fill_null(EARLIER),
            has_new_logs=HAS_NEW_LOGS,
            is_new_pass=IS_NEW_PASS,
            is_surely_out=is_surely_out(self.profile),
        )
        views = views_of(wafers, self.profile)
        is_out = {view.name: view.is_site_out_as_measured for view in views}
        is_sure = {view.name: view.risk >= HOLD_RISK for view in views}

        verdicts = []
        for place, row in enumerate(_Row(**values) for values in rows.iter_rows(named=True)):
            failures = [
                HoldCause("failed", name, self._sites(name, is_out[name][place]) if name in is_out else ())
                for name in row.out_as_measured
            ]
            others = self._unmeasured_causes(row, [name for name in is_sure if is_sure[name][place]])
            causes = (*failures, *others)
            why = "" if causes else verdict_in_words(row.status, row.reasons, [], row.note)
            flag = Flag(action=row.action, why=why, reason=row.why_listed, causes=causes)
            read = {name: sites[place] for name, sites in is_read.items() if sites[place].any()}
            verdict = WaferVerdict(
                lot=row.lot,
                wafer=row.wafer,
                time=row.time,
                flag=replace(flag, run=self.run, stamp=self.stamp),
                results={name: self._sites(name, sites) for name, sites in read.items()},
                reread=[name for name in is_reread if is_reread[name][place]],
                suspect=_measurements(row.reasons, Reason.SUSPECT_READING),
                has_new_logs=row.has_new_logs,
                is_new_pass=row.is_new_pass,
            )
            verdicts.append(verdict)
        verdicts.sort(key=lambda each: -ACTIONS.index(each.flag.action))
        by_pass = {(each.lot, each.wafer, each.time): each for each in verdicts}
        return sorted(by_pass.values(), key=lambda each: each.lot)

    def _unmeasured_causes(self, row: _Row, surely_out: list[str]) -> Iterator[HoldCause]:
        if row.is_surely_out and not surely_out and not row.out_as_measured:  # several risks add up to it
            surely_out = _measurements(row.reasons, Reason.OUT_OF_SPEC, Reason.NEAR_SPEC)
        yield from (HoldCause("predicted", name) for name in surely_out if name not in row.out_as_measured)
        for name in _measurements(row.reasons, Reason.SHIFTED):
            alerts = [each for each in self.effects.alerts if name in each.holds_for and row.lot in each.lots]
            sites = self.profile.targets(name) if name in self.profile.measurements else ()
            has_shifted = [any(site in alert.sites for alert in alerts) for site in sites]
            yield HoldCause("shifted", name, self._sites(name, has_shifted) if sites else ())

    def _sites(self, name: str, is_meant: Bools | list[bool]) -> tuple[str, ...]:
        """Name the sites meant; none, for a measurement that has only one."""
        sites = self.profile.targets(name)
        return tuple(compress(sites, is_meant)) if len(sites) > 1 else ()


def _measurements(labels: list[str], *reasons: Reason) -> list[str]:
    return list(dict.fromkeys(measurement_of(label) for label in labels if reason_of(label) in reasons))
