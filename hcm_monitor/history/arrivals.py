"""Which files a night with a history has to read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hcm_monitor.cluster import Runner
from hcm_monitor.history.runs import FILES, History
from hcm_monitor.logs import Logs, Progress, Sources, list_files, open_logs
from hcm_monitor.profile import Profile


@dataclass(frozen=True)
class Arrivals:
    logs: Logs
    files: pl.DataFrame  # their entries for the history


@dataclass(frozen=True)
class _Stamp:
    size: int
    modified: int


@contextmanager
def open_arrivals(
    history: History,
    sources: Sources,
    profile: Profile,
    *,
    metrology: Sources | None,
    runner: Runner,
    scratch: Path,
    progress: Progress | None,
) -> Iterator[Arrivals]:
    """Read the new and changed files, and any unchanged one in which a trace of the same lots began."""
    known = history.files()
    before = {path: _Stamp(size, modified) for path, size, modified in known.drop("lots").iter_rows()}
    # Stamped before reading, so that a file which grows meanwhile counts as changed next time.
    stamps = _stamps(sources) | _stamps([] if metrology is None else metrology)
    wanted = {path for path, stamp in stamps.items() if before.get(path) != stamp}
    while True:
        with open_logs(
            sources,
            profile,
            metrology=metrology,
            scoring=True,
            keep_unmatched=True,
            skip_incomplete=True,
            only=lambda path: str(path.absolute()) in wanted,
            runner=runner,
            scratch=scratch,
            progress=progress,
        ) as logs:
            related = _sharing_lots(known, logs) & set(stamps)
            if related <= wanted:
                yield Arrivals(logs, _entries(logs, stamps))
                return
        wanted.update(related)


def _stamps(sources: Sources) -> dict[str, _Stamp]:
    stamps = {}
    for path in list_files(sources):
        status = path.stat()
        stamps[str(path.absolute())] = _Stamp(status.st_size, status.st_mtime_ns)
    return stamps


def _sharing_lots(known: pl.DataFrame, logs: Logs) -> set[str]:
    lots = pl.Series([lot for of_file in logs.lots_by_file.values() for lot in of_file], dtype=pl.String)
    sharing = known.explode("lots").filter(pl.col("lots").is_in(lots.implode()))
    return set(sharing["path"])


def _entries(logs: Logs, stamps: dict[str, _Stamp]) -> pl.DataFrame:
    entries = []
    for file in logs.account.files:
        path = str(Path(file).absolute())
        entries.append((path, stamps[path].size, stamps[path].modified, logs.lots_by_file.get(file, [])))
    return pl.DataFrame(entries, schema=FILES, orient="row")
