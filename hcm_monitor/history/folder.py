"""Where a history keeps its runs, its open lots and people's decisions, and the check that a run is whole.

Each decision is a numbered file of its own. A run takes in those that it finds at its start, and a reader
adds the rest, so that a decision counts at once and never waits for a run.

This module imports no polars, so that `lots` starts fast.
"""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from hcm_monitor.disposition.book import LotBook
from hcm_monitor.disposition.records import Decision, Standing
from hcm_monitor.errors import HcmError
from hcm_monitor.storage.atomic import locked
from hcm_monitor.storage.documents import NewerFormatError, read_record, to_json, write_json

Record = TypeVar("Record")

CARRIED = "carried"  # in the last run's folder: what sums up all runs, so that none need be opened
STANDING = "standing.json"  # in CARRIED: the open lots
GIVEN_UP = "LOST"  # a file by which the user says that a run cannot be restored
_CHECKED_RUNS = 24  # the latest, and as many older ones in turn. Any other is checked when it is opened
_MOST_WAIT = 30  # seconds, for another person's decision


def check_is_history(folder: Path) -> None:
    if not (folder / "history.json").is_file():
        raise HcmError("There is no history here.", "Name the folder that `score --history` writes.", folder)


def run_path(folder: Path, run: int) -> Path:
    return folder / "runs" / f"{run:06}"


def last_run_in(folder: Path) -> int:
    """Return the last run's number, or 0. Each run leaves a receipt, so one whose folder is lost counts."""
    return max(_last_number(folder / "runs"), _last_number(folder / "receipts"))


def runs_in(folder: Path) -> tuple[list[int], list[int]]:
    """List the runs that count, and those that were given up."""
    every_run = range(1, last_run_in(folder) + 1)
    place = os.fspath(folder / "runs")  # as text, since there may be thousands of runs
    lost = [run for run in every_run if os.access(f"{place}/{run:06}/{GIVEN_UP}", os.F_OK)]
    return sorted(set(every_run) - set(lost)), lost


def runs_to_check(runs: list[int]) -> list[int]:
    turn = _CHECKED_RUNS * (len(runs) % (1 + len(runs) // _CHECKED_RUNS))
    return sorted({*runs[turn : turn + _CHECKED_RUNS], *runs[-_CHECKED_RUNS:]})


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """run.json."""

    out: str | None  # where the run folder belongs
    staged: str | None  # where it waited
    sizes: dict[str, int]  # in bytes, of the run's other files
    committed_at: str | None = None  # in UTC


def checked_record(run: Path) -> RunRecord:
    """Read run.json, and check by their sizes that none of the run's files is gone or cut short."""
    try:
        found = {entry.name: entry.stat().st_size for entry in os.scandir(run)}
    except FileNotFoundError:
        raise damaged(run, "", "run's folder is missing") from None
    damage = damaged(run, "run.json", "file is missing or unreadable")
    record = read_or_raise(run / "run.json", "history run", RunRecord, damage)
    for name, size in record.sizes.items():
        if found.get(name) != size:
            raise damaged(run, name, "file is cut short or changed" if name in found else "file is missing")
    return record


def damaged(run: Path, name: str, trouble: str) -> HcmError:
    mark = f"an empty file {run / GIVEN_UP}"
    what = mark if name else f"its folder again, with {mark}"
    remedy = f"Restore it from a backup; or, to go on without that night, make {what}."
    return HcmError(f"The history is damaged: this {trouble}.", remedy, run / name)


def changes_in(folder: Path) -> tuple[int, int, int]:
    """Count the runs, the decisions and the answers. None is ever taken away."""
    answers = sum(1 for _ in (folder / "answers").glob("[!.]*.json"))
    return last_run_in(folder), _last_number(folder / "decisions", ".json"), answers


def _last_number(folder: Path, suffix: str = "") -> int:
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 (thousands of them)
    stems = (name.removesuffix(suffix) for name in names)
    return max((int(stem) for stem in stems if stem.isdecimal()), default=0)


def read_or_raise(path: Path, kind: str, record_type: type[Record], damage: HcmError) -> Record:
    """Read a record, and raise `damage` if its file is missing or unreadable."""
    try:
        return read_record(path, kind, record_type, "")
    except NewerFormatError:
        raise
    except (FileNotFoundError, HcmError):
        raise damage from None


def read_or_none(path: Path, kind: str, record_type: type[Record]) -> Record | None:
    """Read a record that can be worked out again if it is lost."""
    try:
        return read_record(path, kind, record_type, "")
    except (OSError, HcmError):
        return None


def read_decisions(history: Path, after: int = 0, known: int = 0) -> list[Decision]:
    """Read the decisions, oldest first. A gap is damage, as is the loss of any of the `known` first ones."""
    last = max(_last_number(history / "decisions", ".json"), known)
    cause = "The history is damaged: this decision is missing or unreadable."
    decisions = []
    for number in range(after + 1, last + 1):
        path = _decision_path(history, number)
        damage = HcmError(cause, "Restore it from a backup.", path)
        decisions.append(read_or_raise(path, "decision", Decision, damage))
    return decisions


def locked_decisions(history: Path) -> AbstractContextManager[None]:
    """Lock the decisions, so that each person sees what the last one decided. Runs do not take this lock."""
    return locked(history / "decisions" / ".lock", history, wait=_MOST_WAIT)


def add_decision(history: Path, decision: Decision) -> None:
    write_json(_decision_path(history, decision.number), "decision", to_json(decision))


def _decision_path(history: Path, number: int) -> Path:
    return history / "decisions" / f"{number:06}.json"


def carried_standing(history: Path, run: int) -> Standing | None:
    """Read the open lots as that run left them, if it still has them."""
    return read_or_none(run_path(history, run) / CARRIED / STANDING, "open lots", Standing)


def carried_book(history: Path, last_run: int) -> LotBook | None:
    """Return the open lots with the decisions since the last run, or None if that takes the tables too."""
    standing = carried_standing(history, last_run)
    if standing is None or (run_path(history, last_run) / GIVEN_UP).exists():
        return None
    book = LotBook.of(standing)
    for decision in read_decisions(history, standing.decisions):
        if any(target.unscrapped for target in decision.targets):
            return None
        book.decide(decision)
    return book
