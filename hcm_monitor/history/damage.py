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


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """run.json."""

    out: str | None  # where the run's folder belongs
    staged: str | None  # where it waited
    sizes: dict[str, int]  # in bytes, of the run's other files
    committed_at: str | None = None  # in UTC


def damaged(run: Path, name: str, trouble: str) -> HcmError:
    mark = f"an empty file {run / GIVEN_UP}"
    what = mark if name else f"its folder again, with {mark}"
    return HcmError(
        f"The history is damaged: this {trouble}.",
        f"Restore it from a backup; or, to go on without that night, make {what}.",
        run / name,
    )


def checked_record(run: Path) -> RunRecord:
    """Sizes are enough to tell a file that is gone or cut short."""
    try:
        found = {entry.name: entry.stat().st_size for entry in os.scandir(run)}
    except FileNotFoundError:
        raise damaged(run, "", "run's folder is missing") from None
    record = _read_record(run)
    for name, size in record.sizes.items():
        if found.get(name) != size:
            raise damaged(run, name, "file is cut short or changed" if name in found else "file is missing")
    return record


def _read_record(run: Path) -> RunRecord:
    try:
        content = read_json(run / "run.json", "history run")
        return RunRecord(
            out=content["out"],
            staged=content["staged"],
            sizes=content["sizes"],
            committed_at=content.get("committed_at"),
        )
    except NewerFormatError:
        raise
    except (FileNotFoundError, HcmError, KeyError):
        raise damaged(run, "run.json", "file is missing or unreadable") from None


def find_unreadable(runs: Iterable[Path]) -> HcmError | None:
    """Reads every table, so it is only for explaining a failure."""
    for run in runs:
        for path in sorted(run.glob("*.parquet")):
            try:
                scan_parquet(path).collect()
            except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
                return damaged(run, path.name, "file cannot be read")
    return None
