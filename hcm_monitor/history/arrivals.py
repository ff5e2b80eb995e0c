"""Which files a night with a history has to read."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from hcm_monitor.cluster import Runner
from hcm_monitor.history.fact_files import FactSource
from hcm_monitor.history.runs import FILES, History
from hcm_monitor.logs import Logs, Progress, Sources, open_logs
from hcm_monitor.logs.cells.labels import Spellings
from hcm_monitor.logs.clock import LineClock
from hcm_monitor.logs.files.listing import Listing, Stamp, make_listing, stamp_of, without_files
from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import Profile
from hcm_monitor.table.views import is_out_as_measured

_PASSED_OVER = "passed over"  # the settings of a file that is of no kind that we read


@dataclass(frozen=True)
class Arrivals:
    logs: Logs  # its findings leave out what was told of the same files on an earlier night
    files: pl.DataFrame  # their entries for the history
    is_from_known_folder: bool  # some log file lies where the history has read before


@contextmanager
def open_arrivals(
    history: History,
    sources: Sources,
    profile: Profile,
    *,
    metrology: Sources | None,
    trained_on: Spellings,
    clock: LineClock,
    runner: Runner,
    scratch: Path,
    progress: Progress | None,
) -> Iterator[Arrivals]:
    """Read the files that are new, have changed, or were last read with other settings.

    An unchanged file is read too if a trace of the same lots began in it, since a summary needs it whole.
    """
    recorded = history.files
    settings = _settings_hash(profile)
    is_done = (pl.col("settings") == settings) & (pl.col("lots").list.len() == 0)
    done = recorded.filter(is_done)
    read_before = dict(zip(done["path"], done[:, ["size", "modified"]].rows(), strict=True))
    results = make_listing(metrology, read_before)
    logs = make_listing(sources, read_before)
    of_logs = set(_stamps(logs.files).values())  # a skipped file of results may be one of them, by a link
    alike = [Path(path) for path in results.skipped if read_before[path] in of_logs]
    logs = replace(logs, found=without_files(logs.found, [*results.found, *alike]))
    # Stamped before reading, so that a file which grows meanwhile counts as changed next time.
    stamps = _stamps([*logs.files, *logs.passed_over, *results.files, *results.passed_over])
    listed = recorded.filter(pl.col("path").is_in(list(stamps))).select(
        "path", "size", "modified", "settings"
    )
    unchanged = {path: read_with for path, *stamp, read_with in listed.rows() if stamps[path] == tuple(stamp)}
    wanted = {path for path in stamps if unchanged.get(path, "") != settings}
    past = FactSource(history=history, profile=profile, clock=clock, unchanged_files=frozenset(unchanged))
    while True:
        with open_logs(
            _without_told(logs, unchanged),
            profile,
            metrology=_without_told(results, unchanged),
            scoring=True,
            keep_unmatched=True,
            skip_incomplete=True,
            only=lambda path: _full(path) in wanted,
            runner=runner,
            scratch=scratch,
            progress=progress,
            past=past,
            is_out=is_out_as_measured,
            trained_on=trained_on,
        ) as read:
            related = _sharing_lots(recorded, read) & set(stamps)
            if related <= wanted:
                entries = _entries(read, stamps, settings)
                _forget_told_losses(read, recorded)
                yield Arrivals(read, entries, _has_known_folder(logs, recorded))
                return
        wanted.update(related)


def _full(path: Path | str) -> str:
    return as_utf8(Path(path).absolute())


def _settings_hash(profile: Profile) -> str:
    """Of what decides the rows that a file gives. A new model with the same columns reads nothing again."""
    reading = {"columns", "inputs", "missing", "aliases", "files", "derived", "traces", "long"}
    measurements = [(each.columns, each.kind, each.origin) for each in profile.measurements.values()]
    text = profile.model_dump_json(include=reading) + repr(measurements)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _stamps(paths: list[Path]) -> dict[str, Stamp]:
    return {_full(path): stamp_of(path.stat()) for path in paths}


def _without_told(listing: Listing, unchanged: dict[str, str | None]) -> Listing:
    """A file of another kind is named on the night that it comes, not for ever after."""
    return replace(
        listing, passed_over=[path for path in listing.passed_over if _full(path) not in unchanged]
    )


def _forget_told_losses(logs: Logs, recorded: pl.DataFrame) -> None:
    """A growing file shows its old faults again each night."""
    told = dict(recorded.filter(pl.col("lost_checksum") > 0).select("path", "lost_checksum").iter_rows())
    for file, checksum in logs.findings.lost_checksum.items():
        if checksum == told.get(_full(file)):
            logs.findings.lost_results[file] = 0


def _sharing_lots(recorded: pl.DataFrame, logs: Logs) -> set[str]:
    lots = pl.Series([lot for of_file in logs.lots_by_file.values() for lot in of_file], dtype=pl.String)
    sharing = recorded.explode("lots").filter(pl.col("lots").is_in(lots.implode()))
    return set(sharing["path"])


def _has_known_folder(logs: Listing, recorded: pl.DataFrame) -> bool:
    folders = {_full(path.parent) for path in logs.files}
    return bool(logs.skipped) or any(str(Path(path).parent) in folders for path in recorded["path"])


def _entries(logs: Logs, stamps: dict[str, Stamp], settings: str) -> pl.DataFrame:
    lots_by_file = logs.lots_by_file
    read_with = dict.fromkeys(logs.account.files, settings)
    read_with |= {str(path): _PASSED_OVER for path in logs.listing.passed_over}
    entries = [
        {
            "path": _full(file),
            "size": stamps[_full(file)][0],
            "modified": stamps[_full(file)][1],
            "lots": lots_by_file.get(file, []),
            "settings": read_with[file],
            "lost_checksum": logs.findings.lost_checksum[file],
        }
        for file in read_with
    ]
    return pl.DataFrame(entries, schema=FILES)
