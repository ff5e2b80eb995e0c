"""Finding what is missing from a history, so that it is never taken for something that did not happen."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.storage.documents import NewerFormatError, read_json
from hcm_monitor.storage.tables import scan_parquet

GIVEN_UP = "LOST"  # a file by which the user says that a run cannot be restored
_FORMAT_1_TABLES = ("files.parquet", "lots.parquet", "predictions.parquet")
_PARQUET_END = b"PAR1"


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """run.json."""

    out: str | None  # where the run's folder belongs
    staged: str | None  # where it waited
    sizes: dict[str, int] | None  # in bytes, of the run's other files; format 1 did not keep them


def damaged(run: Path, name: str, trouble: str) -> HcmError:
    mark = f"an empty file {run / GIVEN_UP}"
    what = mark if name else f"its folder again, with {mark}"
    return HcmError(
        f"The history is damaged: this {trouble}.",
        f"Restore it from a backup; or, to go on without that night, make {what}.",
        run / name,
    )


def checked_record(run: Path) -> RunRecord | None:
    """None for a run that was given up. Sizes are enough to tell a file that is gone or cut short."""
    try:
        found = {entry.name: entry.stat().st_size for entry in os.scandir(run)}
    except FileNotFoundError:
        raise damaged(run, "", "run's folder is missing") from None
    if GIVEN_UP in found:
        return None
    record = _read_record(run)
    for name in record.sizes or _FORMAT_1_TABLES:
        if name not in found:
            raise damaged(run, name, "file is missing")
    for name, size in found.items():
        if record.sizes is None:
            is_whole = not name.endswith(".parquet") or _has_its_end(run / name, size)
        else:
            is_whole = record.sizes.get(name, size) == size
        if not is_whole:
            raise damaged(run, name, "file is cut short or changed")
    return record


def _read_record(run: Path) -> RunRecord:
    try:
        content = read_json(run / "run.json", "history run")
        return RunRecord(out=content["out"], staged=content["staged"], sizes=content["sizes"])
    except NewerFormatError:
        raise
    except (FileNotFoundError, HcmError, KeyError):
        raise damaged(run, "run.json", "file is missing or unreadable") from None


def _has_its_end(path: Path, size: int) -> bool:
    with path.open("rb") as file:
        file.seek(max(size - len(_PARQUET_END), 0))
        return size > 2 * len(_PARQUET_END) and file.read() == _PARQUET_END


def find_unreadable(runs: Iterable[Path]) -> HcmError | None:
    """Reads every table, so it is only for explaining a failure."""
    for run in runs:
        for path in sorted(run.glob("*.parquet")):
            try:
                scan_parquet(path).collect()
            except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
                return damaged(run, path.name, "file cannot be read")
    return None
