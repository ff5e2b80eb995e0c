"""The stored records: what stands against a lot, what people have decided, and the line's log."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from hcm_monitor.storage.atomic import write_text
from hcm_monitor.wording import FORMULA_START, counted, listed

Action = Literal["hold", "measure", "review", "none"]
ACTIONS: tuple[Action, ...] = get_args(Action)  # the most urgent first
Verb = Literal["hold", "release", "scrap"]
EntryKind = Literal["verdict", "lapse", Verb, "answer", "maintenance", "model", "calibration", "spec"]
_MOST_NAMED = 30  # lots, in a sentence


def most_urgent(actions: Iterable[Action]) -> Action:
    return min(actions, key=ACTIONS.index, default="none")


def is_more_urgent(action: Action, other: Action) -> bool:
    return ACTIONS.index(action) < ACTIONS.index(other)


@dataclass(frozen=True)
class HoldCause:
    """One reason for which a wafer holds its lot. A result in that measurement can end it."""

    kind: Literal["failed", "predicted", "shifted"]
    measurement: str
    sites: tuple[str, ...] = ()  # that failed or shifted; none if the measurement has only one
    is_reread: bool = False  # there is another reading beside the one that failed

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.measurement


@dataclass(frozen=True, kw_only=True)
class Flag:
    """What stands against some wafers of one lot."""

    wafers: tuple[str, ...] = ()
    action: Action
    why: str = ""  # of a request to measure or review
    reason: str = ""  # its label on the list to measure
    causes: tuple[HoldCause, ...] = ()  # of a hold
    passed: tuple[HoldCause, ...] = ()  # earlier failures, in case the gauge that passed them proves faulty
    run: int = 0  # that brought its latest evidence
    stamp: str = ""  # of the model and calibration that raised it
    is_kept: bool = False  # the wafer has since been judged otherwise, with no result to show for it
    is_waived: bool = False  # by a release, a lapse, or a result in the lot that the wafer went to

    @property
    def has_failed(self) -> bool:
        return any(cause.kind == "failed" for cause in self.causes)


@dataclass(frozen=True, kw_only=True)
class ManualHold:
    wafers: list[str]  # of a whole lot, those that it had then
    is_whole_lot: bool = False
    by: str
    note: str


@dataclass(frozen=True, kw_only=True)
class LotRecord:
    """All that stands against one lot, or did."""

    lot: str
    time: datetime | None = None  # of one of its wafers, which tells apart two lots that had the same id
    since: datetime | None = None  # on the line's clock: when it took its action
    lapses: datetime | int | None = None  # a time; or where the logs have none, a count of the line's lots
    run: int = 0  # the last that changed it
    flags: list[Flag] = field(default_factory=list)
    needed: list[Flag] = field(default_factory=list)  # what an escape target needs measured, flagged or not
    holds: list[ManualHold] = field(default_factory=list)
    scrapped: list[str] = field(default_factory=list)
    brought: list[ManualHold] = field(default_factory=list)  # by wafers from other lots, released or not
    incidents: list[str] = field(default_factory=list)
    holding_incidents: list[str] = field(default_factory=list)

    @cached_property
    def open_flags(self) -> list[Flag]:
        """The flags in force, and then what an escape target needs of the other wafers."""
        flags = _in_force(self.flags, self.scrapped)
        if not self.needed:
            return flags
        asked = [wafer for flag in flags if flag.action != "review" for wafer in flag.wafers]
        return flags + _in_force(self.needed, [*self.scrapped, *asked])

    @property
    def is_flagged(self) -> bool:
        """Whether it is open for more than an escape target."""
        return bool(self.holds or _in_force(self.flags, self.scrapped))

    @cached_property
    def action(self) -> Action:
        return "hold" if self.holds else most_urgent(flag.action for flag in self.open_flags)

    @property
    def action_flags(self) -> list[Flag]:
        """The open flags that call for its action."""
        action = self.action
        return [flag for flag in self.open_flags if flag.action == action]

    @property
    def marked_wafers(self) -> set[str]:
        """The wafers that have an open flag, are held by a person, or are scrapped."""
        marks: list[Flag | ManualHold] = [*self.open_flags, *self.holds]
        return {wafer for mark in marks for wafer in mark.wafers} | set(self.scrapped)

    @property
    def by_wafer(self) -> dict[str, Flag]:
        return by_wafer(self.flags)

    def is_near(self, time: datetime | None, ids_reused_after: timedelta) -> bool:
        """Say whether a wafer of that time, with this lot's id, is of this lot."""
        return self.time is None or time is None or abs(time - self.time) <= ids_reused_after


def by_wafer(flags: Iterable[Flag]) -> dict[str, Flag]:
    found: dict[str, Flag] = {}
    for flag in flags:
        found |= dict.fromkeys(flag.wafers, replace(flag, wafers=()))
    return found


def grouped(flags: Mapping[str, Flag]) -> list[Flag]:
    """Undo `by_wafer`: give one flag to all the wafers that have the same."""
    alike = defaultdict(list)
    for wafer in sorted(flags):
        alike[flags[wafer]].append(wafer)
    return [replace(flag, wafers=tuple(own)) for flag, own in alike.items()]


def _in_force(flags: list[Flag], but_for: list[str]) -> list[Flag]:
    """Keep the flags that are not waived, without the wafers in `but_for`."""
    found = []
    for flag in flags:
        wafers = tuple(wafer for wafer in flag.wafers if wafer not in but_for)
        if wafers and not flag.is_waived and flag.action != "none":
            found.append(flag if wafers == flag.wafers else replace(flag, wafers=wafers))
    return found


@dataclass(frozen=True, kw_only=True)
class Standing:
    """A line's open lots, as one run hands them to the next."""

    records: list[LotRecord] = field(default_factory=list)  # also of recent scraps, if wafers change lots
    decisions: int = 0  # the number of the last one by a person that is taken in
    lots_seen: int = 0
    lapsed: int = 0  # requests to measure, ever
    now: datetime | None = None  # that most of the latest lots have reached, by which requests lapse
    is_upgraded: bool = False  # it is from the verdicts of an earlier release, and no run has stored it yet

    # Of the profile.
    measurements: list[str] = field(default_factory=list)
    lapse_after: timedelta | None = None  # None where the logs have no times
    ids_reused_after: timedelta = timedelta(days=90)
    wafers_change_lots: bool = False  # they are known by their own ids

    @property
    def open_records(self) -> list[LotRecord]:
        return [record for record in self.records if record.action != "none"]

    def unread_measurements(self, record: LotRecord) -> list[str]:
        """List the measurements that hold a lot, and that the model in use lacks."""
        names = {cause.measurement for flag in record.open_flags for cause in flag.causes}
        return sorted(names.difference(self.measurements))


@dataclass(frozen=True, kw_only=True)
class Target:
    """The part of a decision that is about one lot."""

    lot: str
    wafers: list[str]  # those that were named, or all that the lot has
    is_whole_lot: bool  # was named
    time: datetime | None  # of its latest wafer
    unscrapped: list[str] = field(default_factory=list)  # by a hold
    old: Action = "none"  # the lot's, as the person was told
    new: Action = "none"


@dataclass(frozen=True, kw_only=True)
class Decision:
    """One `hold`, `release` or `scrap`."""

    number: int  # from 1, in a history
    verb: Verb
    targets: list[Target]
    by: str
    note: str
    at: datetime  # in UTC
    line_time: datetime
    run: int  # the last that was on record, and so what the person could know


@dataclass(frozen=True, kw_only=True)
class LogEntry:
    """One line of the log. The fields' names are public, as the columns of `log --out`."""

    time: datetime | None = None  # in UTC; None until its run is committed
    run: int | None = None  # that made it
    kind: EntryKind
    subject: str  # a lot, an incident, a tool or a setting
    wafers: list[str] = field(default_factory=list)
    old: str = ""
    new: str = ""
    by: str = ""
    note: str = ""

    @property
    def is_of_a_lot(self) -> bool:
        return self.kind in ("verdict", "lapse", *get_args(Verb))

    @property
    def is_whole_scrap(self) -> bool:
        return self.kind == "scrap" and not self.wafers


@dataclass(frozen=True, kw_only=True)
class OpenLot:
    """A lot whose action is not `none`. The fields' names are public, as the columns of open_lots.csv."""

    lot: str
    action: Action
    since: datetime | None
    why: str
    ends_when: str
    wafers_to_measure: list[str]
    incidents: list[str]


@dataclass(frozen=True, kw_only=True)
class ClosedLots:
    """The lots that some entries of the log closed. The fields' names are keys of summary.json."""

    released: list[str] = field(default_factory=list)  # from a hold
    scrapped: list[str] = field(default_factory=list)  # whole
    lapsed: list[str] = field(default_factory=list)  # let go unmeasured

    @classmethod
    def of(cls, entries: Iterable[LogEntry], held: Collection[str]) -> "ClosedLots":
        """Sum up the entries, but for those of the lots that are `held` at present."""
        entries = [entry for entry in entries if entry.subject not in held]
        by_people = {each.subject: each for each in entries if each.kind in get_args(Verb)}
        scrapped = [lot for lot, last in by_people.items() if last.is_whole_scrap]
        released = [each.subject for each in entries if each.old == "hold" and each.subject not in scrapped]
        lapsed = [each.subject for each in entries if each.kind == "lapse" and each.old == "measure"]
        return cls(released=[*dict.fromkeys(released)], scrapped=scrapped, lapsed=[*dict.fromkeys(lapsed)])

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
            "Let go unmeasured, because the results did not arrive in time": self.lapsed,
        }
        return [f"{heading}: {listed(lots, _MOST_NAMED)}." for heading, lots in lists.items() if lots]


def write_sheet(path: Path, row_type: type[OpenLot | LogEntry], rows: Sequence[OpenLot | LogEntry]) -> None:
    """Write a CSV atomically, so that an MES never reads half a list. polars is too slow to import."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in fields(row_type))
    writer.writerows(map(_cell, vars(row).values()) for row in rows)
    write_text(path, "\ufeff" + text.getvalue())


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    if value is None:
        return ""
    text = "; ".join(value) if isinstance(value, list) else str(value)
    return f"'{text}" if re.match(FORMULA_START, text) else text
