"""The lots that some entries of the log have closed, as every verdict tells of them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import get_args

from hcm_monitor.disposition.records import LogEntry, Verb
from hcm_monitor.wording import counted, listed

_MOST_NAMED = 30


@dataclass(frozen=True, kw_only=True)
class ClosedLots:
    """The fields' names are public, as keys of summary.json."""

    released: list[str] = field(default_factory=list)  # from a hold
    scrapped: list[str] = field(default_factory=list)  # whole
    lapsed: list[str] = field(default_factory=list)  # let go unmeasured

    @classmethod
    def of(cls, entries: Iterable[LogEntry], held: Collection[str]) -> "ClosedLots":
        """`held` are the lots on hold now."""
        entries = [entry for entry in entries if entry.subject not in held]
        by_people = {each.subject: each for each in entries if each.kind in get_args(Verb)}
        scrapped = [lot for lot, last in by_people.items() if last.is_whole_scrap]
        released = dict.fromkeys(
            each.subject for each in entries if each.old == "hold" and each.subject not in scrapped
        )
        lapsed = dict.fromkeys(
            each.subject for each in entries if (each.kind, each.old) == ("lapse", "measure")
        )
        return cls(released=list(released), scrapped=scrapped, lapsed=list(lapsed))

    @property
    def total(self) -> str:
        """As in "2 lots released from hold, 1 lot scrapped". Empty if there is none."""
        lists = {
            "released from hold": self.released,
            "scrapped": self.scrapped,
            "let go unmeasured": self.lapsed,
        }
        return ", ".join(f"{counted(len(lots), 'lot')} {what}" for what, lots in lists.items() if lots)

    @property
    def lines(self) -> list[str]:
        lists = {
            "No longer held": self.released,
            "Scrapped": self.scrapped,
            "Let go unmeasured, as nobody followed the request": self.lapsed,
        }
        return [f"{heading}: {listed(lots, _MOST_NAMED)}." for heading, lots in lists.items() if lots]
