"""Where a history keeps what.

What people have told a history. Each record is a file of its own, so none waits for a run's lock.

People's decisions on lots, and the open lots as the last run left them. Neither needs polars.

Each decision is a numbered file of its own. A run takes in those that it finds at its start, and a reader
adds the rest, so that a decision counts at once and never waits for a run.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from hcm_monitor.alerts.records import Answer, Maintenance, Responses
from hcm_monitor.disposition.book import LotBook
from hcm_monitor.disposition.records import Decision, Standing
from hcm_monitor.errors import HcmError
from hcm_monitor.storage.atomic import locked
from hcm_monitor.storage.documents import NewerFormatError, read_record, to_json, write_json

CARRIED = "carried"  # in the last run's folder: what sums up all runs, so that none need be opened


def check_is_history(folder: Path) -> None:
    if not (folder / "history.json").is_file():
        raise HcmError("There is no history here.", "Name the folder that `score --history` writes.", folder)


def run_path(folder: Path, run: int) -> Path:
    return folder / "runs" / f"{run:06}"


def receipt_path(folder: Path, run: int) -> Path:
    """An empty file for each commit, by which the loss of even the last run shows."""
    return folder / "receipts" / f"{run:06}"


def last_run_in(folder: Path) -> int:
    """0 if there is none."""
    places = [place for place in (folder / "runs", folder / "receipts") if place.is_dir()]
    names = (name for place in places for name in os.listdir(place))  # noqa: PTH208 (thousands of them)
    return max(map(int, filter(str.isdecimal, names)), default=0)


Response = TypeVar("Response", Answer, Maintenance)
_KINDS = {Answer: "answer", Maintenance: "maintenance"}


def read_responses(history: Path) -> Responses:
    return Responses(_read_answers(history, Answer), _read_answers(history, Maintenance))


def _read_answers(history: Path, record_type: type[Response]) -> list[Response]:
    kind = _KINDS[record_type]
    paths = sorted((history / "answers").glob(f"[!.]*-{kind}.json"))
    return [
        read_record(path, kind, record_type, "Restore it, or delete it and answer again.") for path in paths
    ]


def add_response(history: Path, record: Answer | Maintenance) -> None:
    kind = _KINDS[type(record)]
    path = history / "answers" / f"{record.at:%Y%m%dT%H%M%S%f}-{os.getpid()}-{kind}.json"
    path.parent.mkdir(exist_ok=True)
    write_json(path, kind, to_json(record))


STANDING = "standing.json"  # in CARRIED
_FOLDER = "decisions"
_MOST_WAIT = 30  # seconds, for another person's decision


def _path(history: Path, number: int) -> Path:
    return history / _FOLDER / f"{number:06}.json"


def read_decisions(history: Path, after: int = 0, known: int = 0) -> list[Decision]:
    """Oldest first. A gap among them is damage, and so is the loss of any of the `known` first ones."""
    folder = history / _FOLDER
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 (thousands of them)
    stems = (name.removesuffix(".json") for name in names)
    last = max(map(int, filter(str.isdecimal, stems)), default=0)
    paths = [_path(history, number) for number in range(after + 1, max(last, known) + 1)]
    return [_read(path) for path in paths]


def _read(path: Path) -> Decision:
    try:
        return read_record(path, "decision", Decision, "")
    except NewerFormatError:
        raise
    except (FileNotFoundError, HcmError):
        cause = "The history is damaged: this decision is missing or unreadable."
        raise HcmError(cause, "Restore it from a backup.", path) from None


@contextmanager
def deciding(history: Path) -> Iterator[None]:
    """People take turns, so that each sees what the last one decided. A run takes no part in that."""
    with locked(history / _FOLDER / ".lock", history, wait=_MOST_WAIT):
        yield


def add_decision(history: Path, decision: Decision) -> None:
    write_json(_path(history, decision.number), "decision", to_json(decision))


def carried_standing(history: Path, run: int) -> Standing | None:
    """None if that run did not hand it on, or it cannot be read."""
    try:
        return read_record(run_path(history, run) / CARRIED / STANDING, "open lots", Standing, "")
    except (OSError, HcmError):
        return None


def carried_book(history: Path) -> LotBook | None:
    """The open lots with the decisions since. None if that takes the history's tables too."""
    standing = carried_standing(history, last_run_in(history))
    if standing is None:
        return None
    book = LotBook.of(standing)
    for decision in read_decisions(history, standing.decisions):
        if any(target.unscrapped for target in decision.targets):
            return None
        book.decide(decision)
    return book
