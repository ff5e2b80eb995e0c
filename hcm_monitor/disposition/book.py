"""The life of a lot's action: opened by a verdict, and ended by a result, a person or a lapse."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from hcm_monitor.disposition.changes import (
    LineEvidence,
    MarkedWafers,
    WaferVerdict,
    decided,
    entry_of,
    flag_after,
    has_passed,
)
from hcm_monitor.disposition.records import (
    Action,
    Decision,
    Flag,
    LogEntry,
    LotRecord,
    ManualHold,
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
    accepted: Mapping[str, tuple[str, str]] = field(
        default_factory=dict
    )  # by lot: who took its shift, and how


@dataclass(frozen=True, kw_only=True)
class NeededWafer:
    """A wafer whose lot is to wait, for the sake of the escape target."""

    lot: str
    wafer: str
    time: datetime | None
    reason: str  # its label on the list to measure
    why: str


@dataclass
class LotBook:
    """The open lots, and any closed ones that are needed, while a run or a reader works on them."""

    standing: Standing  # its records are those from before
    by_lot: dict[str, list[LotRecord]]  # more than one if an id came round again
    entries: list[LogEntry] = field(default_factory=list)
    changed: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, standing: Standing, stored: Iterable[LotRecord] = ()) -> "LotBook":
        """`stored` has the last records of any lots. Those that are open count as `standing` has them."""
        book = cls(standing, {})
        for record in standing.records:
            book.by_lot.setdefault(record.lot, []).append(record)
        book.recall(stored)
        return book

    def recall(self, stored: Iterable[LotRecord]) -> None:
        for record in stored:
            own = self.by_lot.setdefault(record.lot, [])
            if record.action == "none" and all(other.time != record.time for other in own):
                own.append(record)

    def action_of(self, lot: str) -> Action:
        return most_urgent(record.action for record in self.by_lot.get(lot, ()))

    @property
    def now_standing(self) -> Standing:
        records = (record for own in self.by_lot.values() for record in own)
        kept = [record for record in records if record.action != "none" or self._may_come_back(record)]
        return replace(self.standing, records=kept)

    def _may_come_back(self, record: LotRecord) -> bool:
        """Whether it has a scrapped wafer that would be known again in another lot."""
        standing = self.standing
        return (
            standing.wafers_change_lots
            and bool(record.scrapped)
            and record.is_near(standing.now, standing.ids_reused_after)
        )

    def record_of(self, lot: str, time: datetime | None) -> LotRecord:
        """An empty one, if nothing was ever said of that lot."""
        near = (
            each for each in self.by_lot.get(lot, ()) if each.is_near(time, self.standing.ids_reused_after)
        )
        return next(near, LotRecord(lot=lot, time=time))

    def _put(self, old: LotRecord, new: LotRecord, now: datetime, has_news: bool = False) -> None:
        """A request has its whole time to lapse from its start, and again from any news."""
        if new.action != old.action:
            new = replace(new, since=now)
        if new.action != old.action or has_news:
            after = self.standing.lapse_after
            new = replace(new, lapses=now + after if after else self.standing.lots_seen + LAPSE_LOTS)
        others = [each for each in self.by_lot.get(old.lot, ()) if each is not old]
        self.by_lot[old.lot] = [*others, new]
        self.changed.add(old.lot)

    # People.

    def records_meant(self, verb: Verb, target: Target) -> list[LotRecord]:
        """Where an id came round again, the old lot may still be open."""
        own = self.by_lot.get(target.lot, [])
        if verb == "release":
            return list(own)
        latest = self.record_of(target.lot, target.time)
        has_flag = [
            each for each in own if any(set(flag.wafers) & set(target.wafers) for flag in each.open_flags)
        ]
        return has_flag if verb == "scrap" and has_flag and latest not in has_flag else [latest]

    def decide(self, decision: Decision) -> None:
        for target in decision.targets:
            before = self.action_of(target.lot)
            records = self.records_meant(decision.verb, target)
            for record in records:
                self._put(record, decided(record, decision, target), decision.line_time)
            entry = entry_of(decision, replace(target, old=before, new=self.action_of(target.lot)))
            self.entries.append(entry)
            if any(record.run > decision.run for record in records):  # neither entry knows of the other
                note = (
                    f"A run judged the lot while {decision.by} decided on it. This action follows from both."
                )
                self.entries.append(replace(entry, time=None, kind="verdict", wafers=[], note=note))
        self.standing = replace(self.standing, decisions=decision.number)

    # Runs.

    def judge(self, verdicts: Sequence[WaferVerdict], facts: RunFacts) -> None:
        marked = MarkedWafers.of(self.now_standing.records if self.standing.wafers_change_lots else [])
        by_lot = defaultdict(list)
        for verdict in verdicts:
            by_lot[verdict.lot].append(verdict)
        for lot, own in by_lot.items():
            line = LineEvidence(
                has_results=bool(facts.measured_lots), is_shift_accepted=lot in facts.accepted
            )
            for record, of_record in self._by_record(lot, own):
                if holds := [hold for each in of_record for hold in marked.manual_holds(each, record)]:
                    record = self._with_holds(record, holds, facts)
                flags = record.by_wafer
                for verdict in of_record:
                    before = marked.flag_on_arrival(verdict, flags.get(verdict.wafer), facts.run)
                    flags[verdict.wafer] = flag_after(before, verdict, line)
                self._put_flags(record, flags, of_record, facts)
        for verdict in verdicts:
            for other in marked.other_lots(verdict) if verdict.results else ():
                self._settle_left_behind(self.record_of(other.lot, other.time), verdict, facts)

    def _by_record(
        self, lot: str, verdicts: list[WaferVerdict]
    ) -> Iterator[tuple[LotRecord, list[WaferVerdict]]]:
        """One run may bring two lots that had the same id."""
        gap = self.standing.ids_reused_after
        while verdicts:
            record = self.record_of(lot, verdicts[0].time)
            yield record, [each for each in verdicts if record.is_near(each.time, gap)]
            verdicts = [each for each in verdicts if not record.is_near(each.time, gap)]

    def _with_holds(self, old: LotRecord, holds: list[ManualHold], facts: RunFacts) -> LotRecord:
        new = replace(old, holds=[*old.holds, *holds], brought=[*old.brought, *holds], run=facts.run)
        self._put(old, new, facts.now)
        wafers = sorted({wafer for hold in holds for wafer in hold.wafers})
        entry = LogEntry(kind="verdict", subject=old.lot, wafers=wafers, old=old.action, new="hold")
        self.entries.append(
            replace(entry, by=holds[0].by, note=why_open(LotRecord(lot=old.lot, holds=holds)))
        )
        return self.record_of(old.lot, old.time)

    def _settle_left_behind(self, record: LotRecord, verdict: WaferVerdict, facts: RunFacts) -> None:
        """A wafer that has changed lots keeps its old one open too, until it passes in the new one."""
        flags = record.by_wafer
        flag = flags.get(verdict.wafer)
        now = self.record_of(verdict.lot, verdict.time).by_wafer.get(verdict.wafer)
        if flag and not flag.is_waived and has_passed(verdict, flag, now):
            self._put_flags(record, flags | {verdict.wafer: replace(flag, is_waived=True)}, [verdict], facts)

    def _put_flags(
        self, old: LotRecord, flags: dict[str, Flag], verdicts: list[WaferVerdict], facts: RunFacts
    ) -> None:
        """With an entry in the log if the lot's action changes, or there is news of a lot on hold."""
        flags = {wafer: flag for wafer, flag in flags.items() if flag.action != "none" or flag.passed}
        if flags == old.by_wafer:
            return
        new = replace(old.with_flags(flags), time=old.time or verdicts[0].time, run=facts.run)
        news = replace(
            new, flags=[flag for flag in new.action_flags if flag.run == facts.run], holds=[], needed=[]
        )
        self._put(old, new, facts.now, has_news=bool(news.flags))

        if is_more_urgent(old.action, new.action):
            wafers = {wafer for flag in old.action_flags for wafer in flag.wafers}
            by, note = _what_ended(old, [each for each in verdicts if each.wafer in wafers], facts)
        elif news.flags and (new.action != old.action or new.action == "hold"):
            wafers = set(news.by_wafer)
            by = _what_began(news, [each for each in verdicts if each.wafer in wafers], facts)
            note = why_open(news)
        else:
            return
        entry = LogEntry(
            kind="verdict", subject=old.lot, wafers=sorted(wafers), old=old.action, new=new.action
        )
        self.entries.append(replace(entry, by=by, note=note))

    def wait_for(self, wafers: Iterable[NeededWafer], facts: RunFacts) -> None:
        """Make these all the wafers that the escape target needs, in place of those that it did."""
        wanted: dict[tuple[str, datetime | None], dict[str, Flag]] = {
            (record.lot, record.time): {} for record in self.now_standing.records if record.needed
        }
        for each in wafers:
            record = self.record_of(each.lot, each.time)
            if record not in self.by_lot.setdefault(each.lot, []):
                self.by_lot[each.lot].append(record)
            flag = Flag(action="measure", why=each.why, reason=each.reason, run=facts.run)
            wanted.setdefault((each.lot, record.time), {})[each.wafer] = flag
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
        entry = LogEntry(kind="verdict", subject=old.lot, old=old.action, new=new.action)
        if new.action == "measure":
            entry = replace(entry, wafers=sorted(flags), by=f"model {facts.model}", note=why_open(new))
        else:
            by = MEASUREMENT if facts.measured_lots else f"model {facts.model}"
            entry = replace(
                entry, wafers=sorted(before), by=by, note="The escape target needs no more of its results."
            )
        self.entries.append(entry)

    def is_overdue(self, record: LotRecord) -> bool:
        if isinstance(record.lapses, datetime):
            return self.standing.now is not None and self.standing.now >= record.lapses
        return self.standing.lots_seen >= (record.lapses or 0)

    def lapse(self, facts: RunFacts) -> None:
        """End the requests that nobody has followed in time. A hold never lapses."""
        for record in self.now_standing.open_records:
            if record.action == "hold" or not self.is_overdue(record):
                continue
            flags, needed = (
                [replace(flag, is_waived=True) for flag in own] for own in (record.flags, record.needed)
            )
            self._put(record, replace(record, flags=flags, needed=needed, run=facts.run), facts.now)
            is_unmeasured = record.action == "measure"
            self.standing = replace(self.standing, lapsed=self.standing.lapsed + is_unmeasured)
            what = "Let go unmeasured: nobody followed the request" if is_unmeasured else "Nobody reviewed it"
            entry = LogEntry(
                kind="lapse",
                subject=record.lot,
                wafers=wafers_to_measure(record),
                old=record.action,
                new="none",
                note=f"{what} by {facts.now:%Y-%m-%d %H:%M}.",
            )
            self.entries.append(entry)


def _what_began(news: LotRecord, verdicts: list[WaferVerdict], facts: RunFacts) -> str:
    if not any(flag.has_failed for flag in news.flags):
        return f"model {facts.model}"
    return MEASUREMENT if any(verdict.results for verdict in verdicts) else f"an earlier {MEASUREMENT}"


def _what_ended(record: LotRecord, verdicts: list[WaferVerdict], facts: RunFacts) -> tuple[str, str]:
    """Who or what, and in which way. Only a request to measure or review can come to the last two."""
    flags = record.by_wafer
    notes = []
    by = ""
    if measured := [verdict.wafer for verdict in verdicts if verdict.results]:
        by = MEASUREMENT
        notes.append(f"Results came for {named(measured)}.")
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
        notes.append(f"It was judged again on the results of {listed(facts.measured_lots, 6)}.")
    elif others:
        notes.append("It was judged again by today's model and specs.")
    return by or f"model {facts.model}", " ".join(notes)
