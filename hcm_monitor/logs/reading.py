"""The one path from files to wafers."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import polars as pl

from hcm_monitor.cluster import Runner, serial, thread_count
from hcm_monitor.errors import HcmError, NoWafersError
from hcm_monitor.logs.account import Account, build_account
from hcm_monitor.logs.files.formats import SEARCHED_FOR
from hcm_monitor.logs.files.listing import Sources
from hcm_monitor.logs.findings import Findings
from hcm_monitor.logs.names import some
from hcm_monitor.logs.passes.buckets import Buckets
from hcm_monitor.logs.passes.joining import number_tables
from hcm_monitor.logs.passes.pieces import (
    Piece,
    choose_sources,
    count_buckets,
    group_into_tasks,
    split_into_pieces,
)
from hcm_monitor.logs.passes.reduce import BucketReducer, Part
from hcm_monitor.logs.passes.scan import FileScanner
from hcm_monitor.logs.passes.wafer_counts import WaferCounts
from hcm_monitor.logs.shapes.resolve import resolve_patterns
from hcm_monitor.logs.shapes.set_aside import REWORK
from hcm_monitor.logs.shapes.traces import summary_names
from hcm_monitor.logs.wafers import Wafers
from hcm_monitor.profile import Profile

Result = TypeVar("Result")
Progress = Callable[[str, int, int], None]  # stage, steps done, steps in all

# Rework is rare. If it explains most rows, the profile does not describe the table.
MAX_REWORK_PER_ROW_USED = 1.5
REWORK_ALWAYS_ALLOWED = 20  # rows; so few prove nothing


@dataclass(frozen=True)
class Logs:
    """The parts can be loaded until `open_logs` is left."""

    profile: Profile
    parts: list[Part]
    account: Account
    lots_by_file: dict[str, list[str]]


@contextmanager
def open_logs(
    sources: Sources,
    profile: Profile,
    *,
    metrology: Sources | None = None,
    scoring: bool = False,
    keep_unmatched: bool = False,
    skip_incomplete: bool = False,
    only: Callable[[Path], bool] | None = None,
    runner: Runner = serial,
    scratch: Path | None = None,
    progress: Progress | None = None,
) -> Iterator[Logs]:
    """Read logs into parts of whole lots, in memory that does not grow with the input."""
    chosen = choose_sources(sources, metrology, only)
    pieces = split_into_pieces(chosen)
    bucket_count = count_buckets(pieces, thread_count(runner))
    with _scratch_folder(scratch, needed=bucket_count > 1) as folder:
        scanner = FileScanner(
            profile=profile,
            scoring=scoring,
            skip_incomplete=skip_incomplete,
            bucket_count=bucket_count,
            folder=folder,
        )
        findings, buckets = _scan_files(scanner, pieces, runner, progress)

        if profile.traces and findings.signals:
            findings.add_available(summary_names(profile.traces, findings.signals, findings.steps))
        resolved = resolve_patterns(profile, findings, allow_absent=scoring or not buckets)

        reducer = BucketReducer(
            profile=resolved,
            table_numbers=number_tables(buckets, resolved),
            keep_unmatched=keep_unmatched,
            folder=folder,
        )
        parts, counts = _reduce_buckets(reducer, buckets, runner, progress)
        if not scoring:
            _check_one_row_per_wafer(resolved, counts)

        files = [str(source.data) for source in chosen if isinstance(source.data, Path)]
        yield Logs(
            profile=resolved,
            parts=parts,
            account=build_account(resolved, files, findings, counts),
            lots_by_file={file: sorted(lots) for file, lots in findings.lots_by_file.items()},
        )


def read_logs(
    sources: Sources,
    profile: Profile,
    *,
    metrology: Sources | None = None,
    scoring: bool = False,
    keep_unmatched: bool = False,
    skip_incomplete: bool = False,
    only: Callable[[Path], bool] | None = None,
    runner: Runner = serial,
    scratch: Path | None = None,
    progress: Progress | None = None,
) -> tuple[Wafers, Profile, Account]:
    """As `open_logs`, but every wafer at once, in input order."""
    with open_logs(
        sources,
        profile,
        metrology=metrology,
        scoring=scoring,
        keep_unmatched=keep_unmatched,
        skip_incomplete=skip_incomplete,
        only=only,
        runner=runner,
        scratch=scratch,
        progress=progress,
    ) as logs:
        loaded = [part.load() for part in logs.parts]
    if not loaded:
        cause = f"There are no wafers in {some(logs.account.files) or 'the logs'}."
        remedy = f"Check the paths; folders are searched for {SEARCHED_FOR} files."
        raise NoWafersError(" ".join([cause, *logs.account.notes]), remedy)
    return _in_input_order(loaded), logs.profile, logs.account


def _in_input_order(loaded: list[Wafers]) -> Wafers:
    """Empties `loaded` and sorts a column at a time, so that the wafers are never in memory twice."""
    if len(loaded) == 1:
        return loaded[0]
    ids = pl.concat(wafers.ids for wafers in loaded)
    order = ids["row"].arg_sort()
    columns = pl.concat(wafers.values for wafers in loaded).to_dict()
    loaded.clear()
    for name in columns:
        columns[name] = columns[name].alias("").rechunk().gather(order)  # a name like ^P$ would be a regex
    return Wafers(ids[order, :], pl.DataFrame(columns))


@contextmanager
def _scratch_folder(parent: Path | None, needed: bool) -> Iterator[Path | None]:
    if not needed:
        yield None
        return
    try:
        folder = tempfile.TemporaryDirectory(prefix=".hcm-scratch-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        cause = f"No scratch folder can be made ({error.strerror})."
        raise HcmError(cause, "Point TMPDIR at a writable folder.", parent) from None
    with folder as name:
        yield Path(name).absolute()


def _scan_files(
    scanner: FileScanner, pieces: Sequence[Piece], runner: Runner, progress: Progress | None
) -> tuple[Findings, Buckets]:
    tasks = group_into_tasks(pieces, thread_count(runner))
    results = runner(scanner, tasks)
    findings = Findings()
    buckets: Buckets = defaultdict(list)
    for task_findings, task_buckets in _reported(results, progress, stage="Reading", total=len(tasks)):
        findings.merge(task_findings)
        for number, fragments in task_buckets.items():
            buckets[number] += fragments
    return findings, buckets


def _reduce_buckets(
    reducer: BucketReducer, buckets: Buckets, runner: Runner, progress: Progress | None
) -> tuple[list[Part], WaferCounts]:
    """Empties `buckets`, so that their rows are freed while the caller works on the parts."""
    tasks = [buckets.pop(number) for number in sorted(buckets)]
    results = runner(reducer, tasks)
    parts: list[Part] = []
    counts = WaferCounts()
    for bucket_parts, bucket_counts in _reported(results, progress, stage="Joining", total=len(tasks)):
        parts += bucket_parts
        counts.merge(bucket_counts)
    return parts, counts


def _reported(
    results: Iterator[Result], progress: Progress | None, stage: str, total: int
) -> Iterator[Result]:
    for done, result in enumerate(results, 1):
        if progress:
            progress(stage, done, total)
        yield result


def _check_one_row_per_wafer(profile: Profile, counts: WaferCounts) -> None:
    replaced = counts.set_aside[REWORK]
    if replaced > max(REWORK_ALWAYS_ALLOWED, MAX_REWORK_PER_ROW_USED * counts.rows_used):
        raise HcmError(
            f"{replaced:,} rows repeat another's id ({some(profile.columns.wafer)}) with other values.",
            "Complete columns.lot and columns.wafer, or describe the table under traces or long.",
        )
