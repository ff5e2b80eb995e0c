"""Wafers that are known by their own ids, and change lots. What stands against one goes with it."""

from collections import defaultdict
from dataclasses import dataclass, replace

from hcm_monitor.disposition.flags import WaferVerdict, unanswered
from hcm_monitor.disposition.records import Flag, LotRecord, ManualHold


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
