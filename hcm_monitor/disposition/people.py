"""What a person's decision does to a lot's record."""

from dataclasses import replace

from hcm_monitor.disposition.records import Decision, LogEntry, LotRecord, ManualHold, Target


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
    flags = record.by_wafer
    for wafer in flags if is_whole else flags.keys() & wafers:
        if flags[wafer].run <= decision.run and wafer not in record.scrapped:
            flags[wafer] = replace(flags[wafer], is_waived=True)
    return replace(record.with_flags(flags), holds=holds)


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
