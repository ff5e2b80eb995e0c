"""Adding a night to the history and putting its run folder in place, so that neither happens alone.

1. The run folder is finished under a hidden name, beside the place that it is meant for.
2. The history's draft becomes its next run, by one rename. This is the commit.
3. The run folder is moved into place.

A kill before the commit changes nothing. After it, `recover` makes the move on the next run.
"""

import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hcm_monitor.history.runs import LOTS, History
from hcm_monitor.storage.atomic import flush_folder, fresh_folder, publish
from hcm_monitor.storage.documents import read_json, read_record, to_json, write_json
from hcm_monitor.storage.tables import scan_parquet


@dataclass(frozen=True)
class _Move:
    """run.json: where a run's folder waited, and where it belongs."""

    out: str | None
    staged: str | None


@contextmanager
def pending_folder(history: History, out: Path) -> Iterator[Path]:
    """The hidden folder of step 1. Each history has a name of its own for it."""
    folder = fresh_folder(out.with_name(f".pending-{zlib.crc32(bytes(history.folder)):08x}"))
    try:
        yield folder
    finally:
        is_committed = not history.draft.exists()
        if not is_committed:  # or else the next run needs the folder, to finish the move
            shutil.rmtree(folder, ignore_errors=True)


def commit(
    history: History, files: pl.DataFrame, out: Path | None = None, staged: Path | None = None
) -> None:
    """Steps 2 and 3. `files` are those that were read, and `staged` the finished run folder, if any."""
    _index_lots(history)
    files.write_parquet(history.draft / "files.parquet")
    move = _Move(out=str(out) if out else None, staged=str(staged) if staged else None)
    write_json(history.draft / "run.json", "history run", to_json(move))
    flush_folder(history.draft)
    if staged:
        flush_folder(staged)
    history.draft.rename(history.folder / "runs" / f"{history.next_run:06}")
    if staged and out:
        publish(staged, out)


def _index_lots(history: History) -> None:
    lots = [LOTS.to_frame().lazy().select("lot")]
    for path in (history.draft_table("predictions"), history.draft_table("measurements")):
        if path.exists():
            lots.append(scan_parquet(path).select("lot"))
    index = pl.concat(lots).unique().with_columns(run=pl.lit(history.next_run, pl.Int64))
    index.collect().write_parquet(history.draft / "lots.parquet")


def recover(history: History) -> Path | None:
    """Finish a run that was killed between steps 2 and 3, and return its run folder."""
    if not history.runs:
        return None
    last_run = max(history.runs)
    move = read_record(history.runs[last_run] / "run.json", "history run", _Move, "Restore it from a backup.")
    if not move.staged or not move.out:
        return None
    staged = Path(move.staged)
    if not (staged / "summary.json").exists():
        return None
    if read_json(staged / "summary.json", "run").get("history_run") != last_run:
        shutil.rmtree(staged)  # the swap was made, and this is the folder that it replaced
        return None
    publish(staged, Path(move.out))
    return Path(move.out)
