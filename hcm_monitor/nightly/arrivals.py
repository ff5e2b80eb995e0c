"""Which files a run with a history has to read, and whether they are of that history's line."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.history.records import FILES
from hcm_monitor.history.runs import History, StoredRows
from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import Profile
from hcm_monitor.readers.listing import Listing, Stamp, make_listing, stamp_of, without_files
from hcm_monitor.readers.times import LineClock
from hcm_monitor.scoring.step import Decisions, Step
from hcm_monitor.table.views import is_out_as_measured
from hcm_monitor.wafers import Logs, Sources, open_logs
from hcm_monitor.wafers.account import OrderingWarning

_PASSED_OVER = "passed over"  # the settings of a file that is of no kind that we read
_OWN_HISTORY = "Give each line a --history of its own."


def reader_for(step: Step, scratch: Path | None = None) -> Callable[..., AbstractContextManager[Logs]]:
    """Return `open_logs`, set up to read the wafers that this step is to score."""
    return partial(
        open_logs,
        profile=step.profile,
        scoring=True,
        runner=step.runner,
        scratch=scratch,
        progress=step.progress,
        is_out=is_out_as_measured,
        trained_on=step.model.saved.model.encoder.context,
    )


@dataclass(frozen=True)
class Arrivals:
    logs: Logs  # its findings leave out what an earlier run reported of the same files
    files: pl.DataFrame  # their entries for the history
    is_from_known_folder: bool  # some log file lies where the history has read before


@contextmanager
def open_arrivals(
    history: History,
    step: Step,
    *,
    sources: Sources,
    metrology: Sources | None,
    clock: LineClock,
    scratch: Path,
) -> Iterator[Arrivals]:
    """Read the files that are new, have changed, or were last read with other settings.

    An unchanged file is read too if a trace of the same lots began in it, since a summary needs it whole.
    """
    recorded = history.files
    settings = _settings_hash(step.profile)
    logs, results = _listings(sources, metrology, recorded.filter(settings=settings))
    # Stamped before reading, so that a file which grows meanwhile counts as changed next time.
    stamps = _stamps([*logs.files, *logs.passed_over, *results.files, *results.passed_over])
    listed = recorded.filter(pl.col("path").is_in(list(stamps)))[:, ["path", "size", "modified", "settings"]]
    unchanged = {path: read_with for path, *stamp, read_with in listed.rows() if stamps[path] == tuple(stamp)}
    wanted = {path for path in stamps if unchanged.get(path) != settings}
    while True:
        with reader_for(step, scratch)(
            _without_reported(logs, unchanged),
            metrology=_without_reported(results, unchanged),
            keep_unmatched=True,
            skip_incomplete=True,
            only=lambda path: _full(path) in wanted,
            past=StoredRows(history, step.profile, clock, frozenset(unchanged)),
        ) as read:
            related = _sharing_lots(recorded, read) & set(stamps)
            if related <= wanted:
                entries = _entries(read, stamps, settings)
                _forget_reported_losses(read, recorded)
                yield Arrivals(read, entries, _has_known_folder(logs, recorded))
                return
        wanted.update(related)


def _settings_hash(profile: Profile) -> str:
    """Hash what decides the rows that a file gives. A new model with the same columns reads nothing again."""
    reading = {"columns", "inputs", "missing", "aliases", "files", "derived", "traces", "long"}
    measurements = [(each.columns, each.kind, each.origin) for each in profile.measurements.values()]
    text = profile.model_dump_json(include=reading) + repr(measurements)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _listings(sources: Sources, metrology: Sources | None, read: pl.DataFrame) -> tuple[Listing, Listing]:
    """List the logs and the results, skipping the files that are as they were `read` and hold no trace."""
    done = read.filter(pl.col("lots").list.len() == 0)
    stamps = dict(zip(done["path"], done[:, ["size", "modified"]].rows(), strict=True))
    results = make_listing(metrology, stamps)
    logs = make_listing(sources, stamps)
    of_logs = set(_stamps(logs.files).values())  # a skipped file of results may be one of them, by a link
    alike = [Path(path) for path in results.skipped if stamps[path] in of_logs]
    return replace(logs, found=without_files(logs.found, [*results.found, *alike])), results


def _full(path: Path | str) -> str:
    return as_utf8(Path(path).absolute())


def _stamps(paths: list[Path]) -> dict[str, Stamp]:
    return {_full(path): stamp_of(path.stat()) for path in paths}


def _without_reported(listing: Listing, unchanged: dict[str, str | None]) -> Listing:
    """Name a file of another kind on the night that it comes, and not for ever after."""
    new = [path for path in listing.passed_over if _full(path) not in unchanged]
    return replace(listing, passed_over=new)


def _forget_reported_losses(logs: Logs, recorded: pl.DataFrame) -> None:
    """Stop a growing file from showing its old faults again each night."""
    reported = dict(recorded.filter(pl.col("lost_checksum") > 0).select("path", "lost_checksum").iter_rows())
    for file, checksum in logs.findings.lost_checksum.items():
        if checksum == reported.get(_full(file)):
            logs.findings.lost_results[file] = 0


def _sharing_lots(recorded: pl.DataFrame, logs: Logs) -> set[str]:
    lots = pl.Series([lot for of_file in logs.lots_by_file.values() for lot in of_file], dtype=pl.String)
    return set(recorded.explode("lots").filter(pl.col("lots").is_in(lots.implode()))["path"])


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


def check_same_line(history: History, arrivals: Arrivals, decisions: Decisions) -> None:
    """Refuse another line's logs, whose wafers the history would take for its own.

    A new model, a new name or a new folder is ordinary, so it takes two signs.
    """
    known_as = history.state.name
    name = arrivals.logs.profile.name
    is_renamed = bool(known_as and name) and known_as != name
    is_elsewhere = not arrivals.is_from_known_folder
    if is_renamed and is_elsewhere and arrivals.logs.parts:
        raise HcmError(
            f"This is the history of the line {known_as!r}, and the model and logs are of {name!r}.",
            f"{_OWN_HISTORY} If they are one line, give the model that name with `calibrate --profile`.",
            history.folder,
        )
    # In files from a known folder, or in frames, another time is a sign of rework and not of another line.
    is_in_strange_files = is_elsewhere and bool(arrivals.logs.account.files)
    overruled = pl.concat(part.overruled for part in decisions.parts)
    outdated = arrivals.logs.counts.with_warning(OrderingWarning.OUTDATED)
    if is_in_strange_files:
        clashing = pl.concat([overruled["lot"], outdated["lot"]])
        wafers = decisions.scored + outdated.height
    else:
        clashing = overruled.filter(is_later_pass=False)["lot"]
        wafers = decisions.scored
    is_most = 2 * len(clashing) > wafers and clashing.n_unique() > 1
    if is_most and (is_renamed or is_elsewhere):
        raise HcmError(
            f"{len(clashing):,} of these wafers are in the history with other inputs, from other files, "
            "so they seem to be of another line.",
            f"{_OWN_HISTORY} If they are corrections, put them in the folder of the first logs.",
            history.folder,
        )
