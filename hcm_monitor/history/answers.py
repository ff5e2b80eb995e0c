"""What people have told a history. Each record is a file of its own, so none waits for a run's lock."""

import os
from pathlib import Path
from typing import TypeVar

from hcm_monitor.alerts.records import Answer, Maintenance, Responses
from hcm_monitor.storage.documents import read_record, to_json, write_json

Response = TypeVar("Response", Answer, Maintenance)
_KINDS = {Answer: "answer", Maintenance: "maintenance"}


def read_responses(history: Path) -> Responses:
    return Responses(_read(history, Answer), _read(history, Maintenance))


def _read(history: Path, record_type: type[Response]) -> list[Response]:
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
