"""The verbs by which people decide on lots: `hold`, `release` and `scrap`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from hcm_monitor.api import PathLike, author, now_on_line, one_or_several, storable, takes_local_paths
from hcm_monitor.disposition.book import LotBook
from hcm_monitor.disposition.records import Decision, LogEntry, OpenLot, Target, Verb
from hcm_monitor.disposition.words import by_action, open_lots
from hcm_monitor.errors import OutOfDateError, UsageError, explains_system_errors
from hcm_monitor.history.folder import add_decision, check_is_history, locked_decisions, read_decisions
from hcm_monitor.history.line_state import standing_in, time_zone_of
from hcm_monitor.history.lot_search import LotOrWafer, find_exactly, wafers_of, where_they_are_now
from hcm_monitor.history.runs import History, read_history
from hcm_monitor.scoring.standing import book_with

_LIST = "`hcm-monitor lots` lists the open lots. Nothing was recorded."


@dataclass(frozen=True)
class DecisionResult:
    entries: list[LogEntry]  # one for each lot, with its action before and after
    still_open: list[OpenLot]  # of those lots
    open_lots: dict[str, int]  # of the whole line, by action


@takes_local_paths
@explains_system_errors
def hold(ids: str | Sequence[str], *, history: PathLike, note: str, by: str | None = None) -> DecisionResult:
    """Hold lots until a person releases them. This also takes back a scrap.

    Args:
        ids: One id or several, each LOT or LOT/WAFER.
        history: The folder that `score` keeps its history in.
        note: Why, for the record.
        by: Who goes on record; by default the login.

    Example:
        >>> hcm_monitor.hold("L00241", history="record", note="dropped cassette").entries[0].new
        'hold'
    """
    return decide("hold", ids, Path(history), note, by)


@takes_local_paths
@explains_system_errors
def release(
    ids: str | Sequence[str], *, history: PathLike, note: str, by: str | None = None
) -> DecisionResult:
    """Let open lots or wafers move on. New evidence opens them again.

    Args:
        ids: One id or several, each LOT or LOT/WAFER.
        history: The folder that `score` keeps its history in.
        note: Why, for the record.
        by: Who goes on record; by default the login.

    Example:
        >>> hcm_monitor.release("L00263", history="record", note="waiver 118").still_open
        []
    """
    return decide("release", ids, Path(history), note, by)


@takes_local_paths
@explains_system_errors
def scrap(ids: str | Sequence[str], *, history: PathLike, note: str, by: str | None = None) -> DecisionResult:
    """Take wafers out of their lot's decision. They stay in the yield and the charts.

    Args:
        ids: One id or several, each LOT or LOT/WAFER.
        history: The folder that `score` keeps its history in.
        note: Why, for the record.
        by: Who goes on record; by default the login.

    Example:
        >>> hcm_monitor.scrap("L00263/02", history="record", note="too thin").entries[0].kind
        'scrap'
    """
    return decide("scrap", ids, Path(history), note, by)


def decide(
    verb: Verb, ids: str | Sequence[str], folder: Path, note: str, by: str | None, version: str | None = None
) -> DecisionResult:
    """Record a decision on all of the ids, or on none. `version` is the first lot's, as the caller saw it."""
    if not (note or "").strip():
        raise UsageError(f"A {verb} needs a reason.", "Give one with --note.")
    if not ids:
        raise UsageError(f"There is nothing to {verb}.", "Name a lot, or LOT/WAFER.")
    check_is_history(folder)
    with locked_decisions(folder), read_history(folder) as history:
        wanted = [find_exactly(history, str(id)) for id in one_or_several(ids)]
        standing = standing_in(history)
        if verb != "release" and standing.wafers_change_lots:
            wanted += where_they_are_now(history, wanted)
        book = book_with(standing, history, (each.lot for each in wanted))
        if version is not None and version != book.version_of(wanted[0].lot):
            cause = f"Lot {wanted[0].lot} has changed since you looked at it."
            raise OutOfDateError(cause, "Look again. Nothing was recorded.")
        targets = [
            _target(verb, lot, wanted, book, history) for lot in dict.fromkeys(each.lot for each in wanted)
        ]
        for target in targets:
            _check(verb, target, book, history)
        decision = Decision(
            number=book.standing.decisions + 1,
            verb=verb,
            targets=targets,
            by=author(by),
            note=storable(note.strip()),
            at=datetime.now(UTC),
            line_time=now_on_line(time_zone_of(history), history.state.clock),
            run=history.next_run - 1,
        )
        book.entries.clear()
        book.decide(decision)
        told = [replace(target, new=book.action_of(target.lot)) for target in targets]
        add_decision(history.folder, replace(decision, targets=told))
    every = open_lots(book.now_standing)
    named = {target.lot for target in targets}
    return DecisionResult(book.entries, [lot for lot in every if lot.lot in named], by_action(every))


def _target(verb: Verb, lot: str, wanted: list[LotOrWafer], book: LotBook, history: History) -> Target:
    """Find the wafers of a lot that are meant. A hold takes back their scrap, or that of the whole lot."""
    named = {each.wafer for each in wanted if each.lot == lot}
    every, time = wafers_of(history, lot)
    scrapped = set(book.record_of(lot, time).scrapped)
    is_whole = None in named or (verb == "scrap" and set(every) <= named | scrapped)
    wafers = every if is_whole else sorted(filter(None, named))
    takes_back = verb == "hold" and (not is_whole or scrapped.issuperset(every))
    return Target(
        lot=lot,
        wafers=wafers,
        is_whole_lot=is_whole,
        time=time,
        unscrapped=sorted(scrapped.intersection(wafers)) if takes_back else [],
        old=book.action_of(lot),
    )


def _check(verb: Verb, target: Target, book: LotBook, history: History) -> None:
    """Refuse a decision that would change nothing, which is most likely a slip in the id."""
    records = book.records_meant(verb, target)
    if verb == "scrap" and all(
        set(target.wafers) <= set(each.scrapped) and not each.holds for each in records
    ):
        what = f"Lot {target.lot}" if target.is_whole_lot else f"{target.lot}/{target.wafers[0]}"
        raise UsageError(f"{what} is scrapped already.", "Nothing was recorded.", history.folder)
    if verb != "release":
        return
    if book.action_of(target.lot) == "none" and not (target.is_whole_lot and _follows_scrap(target, history)):
        raise UsageError(f"Lot {target.lot} is not held, and waits for nothing.", _LIST, history.folder)
    is_open = {wafer for each in records for flag in each.open_flags for wafer in flag.wafers}
    is_open |= {
        wafer for each in records for held in each.holds if not held.is_whole_lot for wafer in held.wafers
    }
    for wafer in () if target.is_whole_lot else target.wafers:
        if wafer not in is_open:
            cause = f"Wafer {wafer} is not what keeps lot {target.lot} open."
            raise UsageError(cause, f"Release the lot, or other wafers. {_LIST}", history.folder)


def _follows_scrap(target: Target, history: History) -> bool:
    """Say whether a scrap has just closed the lot, in which case a release of the rest is still recorded."""
    for decision in reversed(read_decisions(history.folder)):
        for earlier in decision.targets:
            if earlier.lot == target.lot:
                return decision.verb == "scrap" and earlier.old != "none" and not earlier.is_whole_lot
    return False
