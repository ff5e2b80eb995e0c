"""What became of the rows, once they were reduced to wafers."""

from collections import Counter
from dataclasses import dataclass, field

MAX_UNMATCHED_IDS = 3  # enough to show how the ids are written


@dataclass
class WaferCounts:
    rows_used: int = 0
    set_aside: Counter[str] = field(default_factory=Counter)  # rows, by reason
    wafers: int = 0  # those with a problem included
    usable: int = 0  # logged wafers with no problem
    missing: Counter[str] = field(default_factory=Counter)  # usable wafers with no value, by column
    matched: int = 0  # measured wafers that are in the logs
    unmatched: int = 0  # and those that are not
    unmatched_ids: list[str] = field(default_factory=list)  # the first few in the alphabet

    def merge(self, other: "WaferCounts") -> None:
        self.rows_used += other.rows_used
        self.set_aside.update(other.set_aside)
        self.wafers += other.wafers
        self.usable += other.usable
        self.missing.update(other.missing)
        self.matched += other.matched
        self.unmatched += other.unmatched
        self.unmatched_ids = sorted(self.unmatched_ids + other.unmatched_ids)[:MAX_UNMATCHED_IDS]
