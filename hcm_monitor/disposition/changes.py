"""What a wafer's new verdict does to the flag that stands against it.

What a person's decision does to a lot's record.

Wafers that are known by their own ids, and change lots. What stands against one goes with it.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime

from hcm_monitor.disposition.records import (
    Decision,
    Flag,
    HoldCause,
    LogEntry,
    LotRecord,
    ManualHold,
    Target,
    by_wafer,
    grouped,
    is_more_urgent,
)


@dataclass(frozen=True, kw_only=True)
class WaferVerdict:
    """One wafer as a run judged it, with no regard for what was said before."""

    lot: str
    wafer: str
    time: datetime | None
    flag: Flag  # whose action may be `none`
    results: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by measurement, the sites newly read
    reread: list[str] = field(default_factory=list)  # the measurements with any new reading, sound or not
    suspect: list[str] = field(default_factory=list)  # the measurements read on a faulty gauge
    has_new_logs: bool = False
    is_new_pass: bool = False


@dataclass(frozen=True, kw_only=True)
class LineEvidence:
    """What a run brought beside a wafer's own results."""

    has_results: bool = False  # of any wafer
    is_shift_accepted: bool = False  # a person has accepted an incident of this lot


def flag_after(old: Flag | None, verdict: WaferVerdict, line: LineEvidence) -> Flag:
    """A hold keeps each cause until a result or a person ends it. A waiver lasts until there is news."""
    new = verdict.flag
    if old is None:
        return new
    is_news = _is_news(old, verdict)
    in_doubt = [cause for cause in old.passed if cause.measurement in verdict.suspect]
    if old.is_waived and not in_doubt:
        return replace(new, passed=old.passed) if is_news else old

    causes = {(cause.kind, cause.measurement): cause for cause in new.causes}
    passed = [cause for cause in old.passed if cause not in in_doubt]
    is_kept = False
    for cause in in_doubt if old.is_waived else [*old.causes, *in_doubt]:
        key = (cause.kind, cause.measurement)
        if cause.kind == "failed" and cause.measurement in verdict.reread:
            cause = replace(cause, is_reread=True)
        left = unanswered(cause, verdict)
        if cause.kind == "failed" and key in causes:  # each site that has failed must pass
            sites = {*causes[key].sites, *(left.sites if left else ())}
            causes[key] = replace(cause, sites=tuple(sorted(sites)))
        elif cause.kind == "failed" and left is None:
            passed.append(cause)
        elif key not in causes and left and not _is_refuted(cause, old, verdict, line):
            causes[key] = left
            is_kept = True
    flag = replace(new, causes=tuple(causes.values()), passed=tuple(dict.fromkeys(passed)))
    flag = replace(flag, run=new.run if is_news or in_doubt else old.run)
    return replace(flag, action="hold", why="", stamp=old.stamp, is_kept=True) if is_kept else flag


def unanswered(cause: HoldCause, verdict: WaferVerdict) -> HoldCause | None:
    """What new readings leave of a cause. Ending it takes each site that failed, or most that shifted."""
    if cause.measurement not in verdict.results:
        return cause
    unread = tuple(site for site in cause.sites if site not in verdict.results[cause.measurement])
    is_enough = not unread or (cause.kind == "shifted" and 2 * len(unread) < len(cause.sites))
    return None if is_enough else replace(cause, sites=unread)


def _is_refuted(cause: HoldCause, flag: Flag, verdict: WaferVerdict, line: LineEvidence) -> bool:
    """By other wafers' results, or an answer. The new verdict may still raise it again."""
    if cause.kind == "failed":
        return cause.measurement in verdict.suspect and not cause.is_reread
    if flag.is_kept or verdict.has_new_logs:
        return False
    is_same_model = flag.stamp == verdict.flag.stamp
    return (line.has_results and is_same_model) or (cause.kind == "shifted" and line.is_shift_accepted)


def _is_news(old: Flag, verdict: WaferVerdict) -> bool:
    """Whether a person who knew of the old flag has not seen this. A new pass only repeats an old failure."""
    new = verdict.flag
    known = {(cause.kind, cause.measurement) for cause in old.causes}
    for cause in new.causes:
        if (cause.kind, cause.measurement) not in known:
            return True
        if unanswered(cause, verdict) != cause if cause.kind == "failed" else verdict.is_new_pass:
            return True
    is_request = new.action in ("measure", "review")
    return is_more_urgent(new.action, old.action) or (is_request and verdict.is_new_pass)


def decided(record: LotRecord, decision: Decision, target: Target) -> LotRecord:
    """A release covers only the flags whose evidence was on record when it was made."""
    wafers = target.wafers
    is_whole = target.is_whole_lot
    if decision.verb == "hold":
        hold = ManualHold(wafers=wafers, is_whole_lot=is_whole, by=decision.by, note=decision.note)
        scrapped = [wafer for wafer in record.scrapped if wafer not in target.unscrapped]
        return replace(record, holds=[*record.holds, hold], scrapped=scrapped)

    holds = []
    for hold in () if is_whole else record.holds:
        others = [wafer for wafer in hold.wafers if wafer not in wafers]
        holds += [replace(hold, wafers=others)] if others or hold.is_whole_lot else []
    if decision.verb == "scrap":
        return replace(record, holds=holds, scrapped=sorted({*record.scrapped, *wafers}))

    def released(flags: list[Flag]) -> list[Flag]:
        own = by_wafer(flags)
        for wafer in own if is_whole else own.keys() & wafers:
            if own[wafer].run <= decision.run and wafer not in record.scrapped:
                own[wafer] = replace(own[wafer], is_waived=True)
        return grouped(own)

    return replace(record, flags=released(record.flags), needed=released(record.needed), holds=holds)


def entry_of(decision: Decision, target: Target) -> LogEntry:
    return LogEntry(
        time=decision.at,
        kind=decision.verb,
        subject=target.lot,
        wafers=[] if target.is_whole_lot else target.wafers,
        old=target.old,
        new=target.new,
        by=decision.by,
        note=decision.note,
    )


@dataclass(frozen=True)
class MarkedWafers:
    """For each wafer, the lots in which it was flagged, held or scrapped before a run."""

    lots: dict[str, list[LotRecord]]

    @classmethod
    def of(cls, records: list[LotRecord]) -> "MarkedWafers":
        lots = defaultdict(list)
        for record in records:
            for wafer in record.marked_wafers:
                lots[wafer].append(record)
        return cls(lots)

    def other_lots(self, verdict: WaferVerdict) -> list[LotRecord]:
        return [record for record in self.lots.get(verdict.wafer, ()) if record.lot != verdict.lot]

    def manual_holds(self, verdict: WaferVerdict, record: LotRecord) -> list[ManualHold]:
        """Those that a wafer brings into `record`, each only once. A scrapped wafer should not be there."""
        wafer = verdict.wafer
        holds = []
        for other in self.other_lots(verdict) if verdict.has_new_logs else ():
            if wafer in other.scrapped and wafer not in record.scrapped:
                holds.append(ManualHold(wafers=[wafer], by="", note=f"it was scrapped in lot {other.lot}"))
            for hold in (each for each in other.holds if wafer in each.wafers):
                holds.append(ManualHold(wafers=[wafer], by=hold.by, note=f"{hold.note} (in lot {other.lot})"))
        return [hold for hold in holds if hold not in record.brought]

    def flag_on_arrival(self, verdict: WaferVerdict, own: Flag | None, run: int) -> Flag | None:
        """A hold from another lot, if it is later than what this lot knew of the wafer."""
        for other in self.other_lots(verdict) if verdict.has_new_logs else ():
            for flag in other.open_flags:
                if flag.causes and verdict.wafer in flag.wafers and (own is None or flag.run > own.run):
                    own = replace(flag, wafers=(), run=run)
        return own


def has_passed(verdict: WaferVerdict, left_behind: Flag, now: Flag | None) -> bool:
    """Whether its results end the flag in a lot that it has left. `now` is its flag where it is."""
    if now and now.action == "hold":
        return False
    passed = {(cause.kind, cause.measurement) for cause in now.passed} if now else set()
    causes = (cause for cause in left_behind.causes if (cause.kind, cause.measurement) not in passed)
    return not any(unanswered(cause, verdict) for cause in causes)
