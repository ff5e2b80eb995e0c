"""What a person's decision does to a lot's record."""

from dataclasses import replace

from hcm_monitor.disposition.records import (
    Decision,
    Flag,
    LogEntry,
    LotRecord,
    ManualHold,
    Target,
    by_wafer,
    grouped,
)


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
