"""Which files a night with a history has to read."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from hcm_monitor.history.runs import FILES, History
from hcm_monitor.logs import Logs, Sources, list_files, open_logs
from hcm_monitor.profile import Profile


@contextmanager
def open_arrivals(
    history: History, logs: Sources, metrology: Sources | None, profile: Profile, **options: Any
) -> Iterator[tuple[Logs, pl.DataFrame]]:
    """The new and changed files, and their entries for the history.

    A wafer's trace may have begun in an unchanged file, which is then read again too.
    """
    known = history.files()
    # Stamped before reading, so that a file which grows meanwhile counts as changed next time.
    paths = [*list_files(logs), *list_files([] if metrology is None else metrology)]
    stamps = {
        str(path.absolute()): (stat.st_size, stat.st_mtime_ns) for path in paths for stat in [path.stat()]
    }
    before = {path: (size, modified) for path, size, modified in known.drop("lots").iter_rows()}
    wanted = {path for path, stamp in stamps.items() if before.get(path) != stamp}
    options |= {"metrology": metrology, "scoring": True, "keep_unmatched": True, "skip_incomplete": True}
    options["only"] = lambda path: str(path.absolute()) in wanted
    with ExitStack() as stack:
        while True:
            read = stack.enter_context(open_logs(logs, profile, **options))
            lots = pl.Series([lot for found in read.lots_by_file.values() for lot in found], dtype=pl.String)
            related = set(known.explode("lots").filter(pl.col("lots").is_in(lots.implode()))["path"]) & set(
                stamps
            )
            if related <= wanted:
                break
            wanted |= related
            stack.close()
        entries = [
            (str(Path(f).absolute()), *stamps[str(Path(f).absolute())], read.lots_by_file.get(f, []))
            for f in read.account.files
        ]
        yield read, pl.DataFrame(entries, schema=FILES, orient="row")
