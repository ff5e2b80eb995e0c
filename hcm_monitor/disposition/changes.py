"""The rules by which a wafer's new verdict, or a person's decision, changes what stands against a lot."""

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


def flag_after(old: Flag | None, verdict: WaferVerdict, *, has_results: bool, is_accepted: bool) -> Flag:
    """Give a wafer's next flag. A hold keeps each cause until a result or a person ends it.

    `has_results` is whether the run brought any wafer's, and `is_accepted` whether the lot's shift is.
    """
    new = verdict.flag
    if old is None:
        return new
    is_news = _is_news(old, verdict)
    passed_by_faulty_gauge = [cause for cause in old.passed if cause.measurement in verdict.suspect]
    if old.is_waived and not passed_by_faulty_gauge:  # a waiver lasts until there is news
        return replace(new, passed=old.passed) if is_news else old

    def is_refuted(cause: HoldCause) -> bool:
        """Say whether other wafers' results or an answer end it. The new verdict may raise it again."""
        if cause.kind == "failed":
            return cause.measurement in verdict.suspect and not cause.is_reread
        if old.is_kept or verdict.has_new_logs:
            return False
        is_same_model = old.stamp == new.stamp
        return (has_results and is_same_model) or (cause.kind == "shifted" and is_accepted)

    causes = {cause.key: cause for cause in new.causes}
    passed = [cause for cause in old.passed if cause not in passed_by_faulty_gauge]
    in_force = () if old.is_waived else old.causes
    is_kept = False
    for cause in (*in_force, *passed_by_faulty_gauge):
        if cause.kind == "failed" and cause.measurement in verdict.reread:
            cause = replace(cause, is_reread=True)
        left = _unanswered(cause, verdict)
        if cause.kind == "failed" and cause.key in causes:  # each site that has failed must pass
            sites = {*causes[cause.key].sites, *(left.sites if left else ())}
            causes[cause.key] = replace(cause, sites=tuple(sorted(sites)))
        elif cause.kind == "failed" and left is None:
            passed.append(cause)
        elif cause.key not in causes and left and not is_refuted(cause):
            causes[cause.key] = left
            is_kept = True
    run = new.run if is_news or passed_by_faulty_gauge else old.run
    flag = replace(new, causes=tuple(causes.values()), passed=tuple(dict.fromkeys(passed)), run=run)
    return replace(flag, action="hold", why="", stamp=old.stamp, is_kept=True) if is_kept else flag


def _unanswered(cause: HoldCause, verdict: WaferVerdict) -> HoldCause | None:
    """Give what new readings leave of a cause. Ending it takes all failed sites, or most shifted ones."""
    if cause.measurement not in verdict.results:
        return cause
    unread = tuple(site for site in cause.sites if site not in verdict.results[cause.measurement])
    is_enough = not unread or (cause.kind == "shifted" and 2 * len(unread) < len(cause.sites))
    return None if is_enough else replace(cause, sites=unread)


def _is_news(old: Flag, verdict: WaferVerdict) -> bool:
    """Say whether a person who knew the old flag has not seen this. A new pass only repeats a failure."""
    new = verdict.flag
    known = {cause.key for cause in old.causes}
    for cause in new.causes:
        is_anew = _unanswered(cause, verdict) != cause if cause.kind == "failed" else verdict.is_new_pass
        if is_anew or cause.key not in known:
            return True
    is_request = new.action in ("measure", "review")
    return is_more_urgent(new.action, old.action) or (is_request and verdict.is_new_pass)


def decided(record: LotRecord, decision: Decision, target: Target) -> LotRecord:
    """Apply a decision. A release covers only the flags whose evidence was on record when it was made."""
    wafers = target.wafers
    is_whole = target.is_whole_lot
    if decision.verb == "hold":
        hold = ManualHold(wafers=wafers, is_whole_lot=is_whole, by=decision.by, note=decision.note)
        scrapped = [wafer for wafer in record.scrapped if wafer not in target.unscrapped]
        return replace(record, holds=[*record.holds, hold], scrapped=scrapped)

    holds = []
    for hold in record.holds:
        others = [wafer for wafer in hold.wafers if wafer not in wafers]
        if not is_whole and (others or hold.is_whole_lot):
            holds.append(replace(hold, wafers=others))
    if decision.verb == "scrap":
        return replace(record, holds=holds, scrapped=sorted({*record.scrapped, *wafers}))

    def released(flags: list[Flag]) -> list[Flag]:
        own = by_wafer(flags)
        for wafer, flag in own.items():
            if (is_whole or wafer in wafers) and flag.run <= decision.run and wafer not in record.scrapped:
                own[wafer] = replace(flag, is_waived=True)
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


class MovedWafers:
    """Wafers that are known by their own ids, and change lots. What stands against one goes with it."""

    def __init__(self, records: list[LotRecord]) -> None:
        self._lots: dict[str, list[LotRecord]] = defaultdict(list)
        for record in records:
            for wafer in record.marked_wafers:
                self._lots[wafer].append(record)

    def other_lots(self, verdict: WaferVerdict) -> list[LotRecord]:
        """Find the other lots in which a wafer was flagged, held or scrapped before this run."""
        return [record for record in self._lots.get(verdict.wafer, ()) if record.lot != verdict.lot]

    def manual_holds(self, verdict: WaferVerdict, record: LotRecord) -> list[ManualHold]:
        """List the holds that a wafer brings into `record`, each once. A scrapped wafer brings one too."""
        wafer = verdict.wafer
        holds = []
        for other in self.other_lots(verdict) if verdict.has_new_logs else ():
            if wafer in other.scrapped and wafer not in record.scrapped:
                holds.append(ManualHold(wafers=[wafer], by="", note=f"it was scrapped in lot {other.lot}"))
            for hold in (each for each in other.holds if wafer in each.wafers):
                holds.append(ManualHold(wafers=[wafer], by=hold.by, note=f"{hold.note} (in lot {other.lot})"))
        return [hold for hold in holds if hold not in record.brought]

    def flag_on_arrival(self, verdict: WaferVerdict, own: Flag | None, run: int) -> Flag | None:
        """Give a wafer its hold from another lot, if that is later than its `own` flag in this one."""
        for other in self.other_lots(verdict) if verdict.has_new_logs else ():
            for flag in other.open_flags:
                if flag.causes and verdict.wafer in flag.wafers and (own is None or flag.run > own.run):
                    own = replace(flag, wafers=(), run=run)
        return own


def has_passed(verdict: WaferVerdict, left_behind: Flag, present: Flag | None) -> bool:
    """Say whether a wafer's results end its flag in a lot that it left. `present` is that where it is."""
    if present and present.action == "hold":
        return False
    passed = {cause.key for cause in present.passed} if present else set()
    return not any(_unanswered(cause, verdict) for cause in left_behind.causes if cause.key not in passed)
