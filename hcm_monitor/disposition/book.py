"""The life of a lot's action: opened by a verdict, and ended by a result, a person or a lapse."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from hcm_monitor.disposition import changes
from hcm_monitor.disposition.changes import MovedWafers, WaferVerdict
from hcm_monitor.disposition.records import (
    Action,
    Decision,
    Flag,
    LogEntry,
    LotRecord,
    Standing,
    Target,
    Verb,
    by_wafer,
    grouped,
    is_more_urgent,
    most_urgent,
)
from hcm_monitor.disposition.words import named, wafers_to_measure, why_open
from hcm_monitor.wording import listed

LAPSE_LOTS = 200  # after which a request lapses, where the logs have no times
MEASUREMENT = "measurement"  # in the place of a person's name


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """What the book needs to know of a run."""

    run: int
    now: datetime  # on the line's clock
    model: str  # its id
    measured_lots: list[str] = field(default_factory=list)  # that got a result
    # By lot: who accepted the shift that held it, and how.
    accepted: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    @property
    def by_model(self) -> str:
        return f"model {self.model}"


@dataclass
class LotBook:
    """The open lots, and any closed ones that are needed, while a run or a reader works on them."""

    standing: Standing  # its records are those from before
    by_lot: dict[str, list[LotRecord]]  # more than one if an id came round again
    entries: list[LogEntry] = field(default_factory=list)
    changed: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, standing: Standing, stored: Iterable[LotRecord] = ()) -> "LotBook":
        """Open a book on `standing`, and `recall` the records in `stored`."""
        book = cls(standing, {})
        for record in standing.records:
            book.by_lot.setdefault(record.lot, []).append(record)
        book.recall(stored)
        return book

    def recall(self, stored: Iterable[LotRecord]) -> None:
        """Add the last records of closed lots. Open lots count as `standing` has them."""
        for record in stored:
            own = self.by_lot.setdefault(record.lot, [])
            if record.action == "none" and all(other.time != record.time for other in own):
                own.append(record)

    def action_of(self, lot: str) -> Action:
        return most_urgent(record.action for record in self.by_lot.get(lot, ()))

    def version_of(self, lot: str) -> str:
        """Give a text that changes with all that stands against a lot, or did."""
        marks = [(each.flags, each.needed, each.holds, each.scrapped) for each in self.by_lot.get(lot, ())]
        return f"{zlib.crc32(repr(marks).encode()):08x}"

    @property
    def now_standing(self) -> Standing:
        records = (record for own in self.by_lot.values() for record in own)
        kept = [record for record in records if record.action != "none" or self._may_come_back(record)]
        return replace(self.standing, records=kept)

    @property
    def open_actions(self) -> dict[str, Action]:
        """The action of each open lot."""
        return {record.lot: self.action_of(record.lot) for record in self.now_standing.open_records}

    def _may_come_back(self, record: LotRecord) -> bool:
        """Say whether it has a scrapped wafer that would be known again in another lot."""
        if not (self.standing.wafers_change_lots and record.scrapped):
            return False
        return record.is_near(self.standing.now, self.standing.ids_reused_after)

    def record_of(self, lot: str, time: datetime | None) -> LotRecord:
        """Find the record of the lot that had this id at this time, or make an empty one."""
        for record in self.by_lot.get(lot, ()):
            if record.is_near(time, self.standing.ids_reused_after):
                return record
        return LotRecord(lot=lot, time=time)

    def _put(self, old: LotRecord, new: LotRecord, now: datetime, has_news: bool = False) -> None:
        """Replace a record. A request has its whole time to lapse from its start, and from any news."""
        if new.action != old.action:
            new = replace(new, since=now)
        if new.action != old.action or has_news:
            after = self.standing.lapse_after
            new = replace(new, lapses=now + after if after else self.standing.lots_seen + LAPSE_LOTS)
        others = [each for each in self.by_lot.get(old.lot, ()) if each is not old]
        self.by_lot[old.lot] = [*others, new]
        self.changed.add(old.lot)

    def _log(self, old: LotRecord, new: Action, wafers: Iterable[str], by: str, note: str) -> None:
        entry = LogEntry(kind="verdict", subject=old.lot, wafers=sorted(wafers), old=old.action, new=new)
        self.entries.append(replace(entry, by=by, note=note))

    # People.

    def records_meant(self, verb: Verb, target: Target) -> list[LotRecord]:
        """Find the records that a decision is about. If an id came round again, the old lot may be open."""
        own = self.by_lot.get(target.lot, [])
        if verb == "release":
            return list(own)
        latest = self.record_of(target.lot, target.time)
        has_flag = [each for each in own if by_wafer(each.open_flags).keys() & target.wafers]
        return has_flag if verb == "scrap" and has_flag and latest not in has_flag else [latest]

    def decide(self, decision: Decision) -> None:
        for target in decision.targets:
            before = self.action_of(target.lot)
            records = self.records_meant(decision.verb, target)
            for record in records:
                self._put(record, changes.decided(record, decision, target), decision.line_time)
            entry = changes.entry_of(decision, replace(target, old=before, new=self.action_of(target.lot)))
            self.entries.append(entry)
            if any(record.run > decision.run for record in records):  # neither entry knows of the other
                note = f"New data came for the lot while {decision.by} decided on it. Both were applied."
                self.entries.append(replace(entry, time=None, kind="verdict", wafers=[], note=note))
        self.standing = replace(self.standing, decisions=decision.number)

    # Runs.

    def judge(self, verdicts: Sequence[WaferVerdict], facts: RunFacts) -> None:
        """Apply a run's verdicts on wafers to their lots, and to any lots that those wafers have left."""
        moved = MovedWafers(self.now_standing.records if self.standing.wafers_change_lots else [])
        gap = self.standing.ids_reused_after
        by_lot = defaultdict(list)
        for verdict in verdicts:
            by_lot[verdict.lot].append(verdict)
        for lot, rest in by_lot.items():
            while rest:  # one run may bring two lots that had the same id
                record = self.record_of(lot, rest[0].time)
                own = [each for each in rest if record.is_near(each.time, gap)]
                rest = [each for each in rest if not record.is_near(each.time, gap)]
                self._judge_lot(record, own, moved, facts)
        for verdict in verdicts:
            for other in moved.other_lots(verdict) if verdict.results else ():
                self._settle_left_behind(self.record_of(other.lot, other.time), verdict, facts)

    def _judge_lot(
        self, record: LotRecord, verdicts: list[WaferVerdict], moved: MovedWafers, facts: RunFacts
    ) -> None:
        if holds := [hold for each in verdicts for hold in moved.manual_holds(each, record)]:
            held = replace(record, holds=record.holds + holds, brought=record.brought + holds, run=facts.run)
            self._put(record, held, facts.now)
            wafers = {wafer for hold in holds for wafer in hold.wafers}
            note = why_open(LotRecord(lot=record.lot, holds=holds))
            self._log(record, "hold", wafers, by=holds[0].by, note=note)
            record = self.record_of(record.lot, record.time)
        flags = record.by_wafer
        has_results = bool(facts.measured_lots)
        is_accepted = record.lot in facts.accepted
        for verdict in verdicts:
            before = moved.flag_on_arrival(verdict, flags.get(verdict.wafer), facts.run)
            after = changes.flag_after(before, verdict, has_results=has_results, is_accepted=is_accepted)
            flags[verdict.wafer] = after
        self._put_flags(record, flags, verdicts, facts)

    def _settle_left_behind(self, record: LotRecord, verdict: WaferVerdict, facts: RunFacts) -> None:
        """Waive a wafer's flag in a lot that it has left, once it passes in its new one."""
        flags = record.by_wafer
        flag = flags.get(verdict.wafer)
        present = self.record_of(verdict.lot, verdict.time).by_wafer.get(verdict.wafer)
        if flag and not flag.is_waived and changes.has_passed(verdict, flag, present):
            self._put_flags(record, flags | {verdict.wafer: replace(flag, is_waived=True)}, [verdict], facts)

    def _put_flags(
        self, old: LotRecord, flags: dict[str, Flag], verdicts: list[WaferVerdict], facts: RunFacts
    ) -> None:
        """Store a lot's flags, and log any change of its action, or news of a lot on hold."""
        flags = {wafer: flag for wafer, flag in flags.items() if flag.action != "none" or flag.passed}
        if flags == old.by_wafer:
            return
        new = replace(old, flags=grouped(flags), time=old.time or verdicts[0].time, run=facts.run)
        raised = [flag for flag in new.action_flags if flag.run == facts.run]
        self._put(old, new, facts.now, has_news=bool(raised))

        if is_more_urgent(old.action, new.action):
            wafers = by_wafer(old.action_flags)
            by, note = _what_ended(old, [each for each in verdicts if each.wafer in wafers], facts)
            self._log(old, new.action, wafers, by=by, note=note)
        elif raised and (new.action != old.action or new.action == "hold"):
            wafers = by_wafer(raised)
            by = _what_began(raised, [each for each in verdicts if each.wafer in wafers], facts)
            note = why_open(replace(new, flags=raised, holds=[], needed=[]))
            self._log(old, new.action, wafers, by=by, note=note)

    def wait_for(self, needed: Iterable[WaferVerdict], facts: RunFacts) -> None:
        """Make these all the wafers that the escape target needs measured, in place of those that it did."""
        wanted: dict[tuple[str, datetime | None], dict[str, Flag]] = {
            (record.lot, record.time): {} for record in self.now_standing.records if record.needed
        }
        for each in needed:
            record = self.record_of(each.lot, each.time)
            if record not in self.by_lot.setdefault(each.lot, []):
                self.by_lot[each.lot].append(record)
            wanted.setdefault((each.lot, record.time), {})[each.wafer] = each.flag
        for (lot, time), flags in wanted.items():
            self._put_needed(self.record_of(lot, time), flags, facts)

    def _put_needed(self, old: LotRecord, flags: dict[str, Flag], facts: RunFacts) -> None:
        before = by_wafer(flag for flag in old.needed if not flag.is_waived)
        if flags.keys() == before.keys() == by_wafer(old.needed).keys():
            return
        needed = grouped({wafer: before.get(wafer, flag) for wafer, flag in flags.items()})
        new = replace(old, needed=needed, run=facts.run)
        self._put(old, new, facts.now, has_news=new.action == "measure" and not flags.keys() <= before.keys())
        if new.action == old.action:
            return
        if new.action == "measure":
            self._log(old, new.action, flags, by=facts.by_model, note=why_open(new))
        else:
            by = MEASUREMENT if facts.measured_lots else facts.by_model
            self._log(old, new.action, before, by=by, note="The escape target needs no more of its results.")

    def is_overdue(self, record: LotRecord) -> bool:
        if isinstance(record.lapses, datetime):
            return self.standing.now is not None and self.standing.now >= record.lapses
        return self.standing.lots_seen >= (record.lapses or 0)

    def lapse(self, facts: RunFacts) -> None:
        """End the requests that nobody has followed in time. A hold never lapses."""
        for record in self.now_standing.open_records:
            if record.action == "hold" or not self.is_overdue(record):
                continue
            flags = [replace(flag, is_waived=True) for flag in record.flags]
            needed = [replace(flag, is_waived=True) for flag in record.needed]
            self._put(record, replace(record, flags=flags, needed=needed, run=facts.run), facts.now)
            what = "Nobody had reviewed it"
            if record.action == "measure":
                what = "Let go unmeasured: the results had not arrived"
                self.standing = replace(self.standing, lapsed=self.standing.lapsed + 1)
            entry = LogEntry(
                kind="lapse",
                subject=record.lot,
                wafers=wafers_to_measure(record),
                old=record.action,
                new="none",
                note=f"{what} by {facts.now:%Y-%m-%d %H:%M}.",
            )
            self.entries.append(entry)


def _what_began(flags: list[Flag], verdicts: list[WaferVerdict], facts: RunFacts) -> str:
    if not any(flag.has_failed for flag in flags):
        return facts.by_model
    return MEASUREMENT if any(verdict.results for verdict in verdicts) else f"an earlier {MEASUREMENT}"


def _what_ended(record: LotRecord, verdicts: list[WaferVerdict], facts: RunFacts) -> tuple[str, str]:
    """Say who or what ended an action, and how. Only a request can come to the last two cases."""
    flags = record.by_wafer
    notes = []
    by = ""
    if measured := [verdict.wafer for verdict in verdicts if verdict.results]:
        by = MEASUREMENT
        notes.append(f"Results arrived for {named(measured)}.")
    others = [verdict for verdict in verdicts if not verdict.results]
    if any(verdict.suspect for verdict in others):
        by = MEASUREMENT
        notes.append("Other results show that its gauge was faulty.")
    elif others and record.lot in facts.accepted:
        by, how = facts.accepted[record.lot]
        notes.append(how)
    elif any(verdict.has_new_logs for verdict in others):
        notes.append("It was scored again, from new logs.")
    elif any(flags[verdict.wafer].stamp == verdict.flag.stamp for verdict in others) and facts.measured_lots:
        by = MEASUREMENT
        notes.append(f"Its risk was worked out again from the results of {listed(facts.measured_lots, 6)}.")
    elif others:
        notes.append("It was judged again with the present model and specs.")
    return by or facts.by_model, " ".join(notes)
