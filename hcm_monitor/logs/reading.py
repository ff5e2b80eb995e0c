"""The one path from files to wafers."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

from hcm_monitor.cluster import Runner, serial, slots
from hcm_monitor.errors import HcmError, NoWafersError
from hcm_monitor.logs.account import Account, settle
from hcm_monitor.logs.files.listing import Sources, list_sources
from hcm_monitor.logs.findings import Findings
from hcm_monitor.logs.names import some
from hcm_monitor.logs.passes.buckets import Buckets
from hcm_monitor.logs.passes.reduce import Part, Reduce, Tally, find_tables
from hcm_monitor.logs.passes.scan import Scan, count_buckets, cut, share_out
from hcm_monitor.logs.shapes.repeats import REWORK
from hcm_monitor.logs.shapes.resolve import resolve
from hcm_monitor.logs.shapes.traces import summary_names
from hcm_monitor.logs.wafers import Wafers
from hcm_monitor.profile import Profile

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[str, int, int], None]  # stage, steps done, steps in all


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
    chosen = _choose(sources, metrology, only)
    pieces = cut(chosen)
    count = count_buckets(pieces, slots(runner))
    with _scratch_folder(scratch, needed=count > 1) as folder:
        scan = Scan(profile, scoring, skip_incomplete, count, folder)
        found, buckets = _gather(_run(scan, share_out(pieces, slots(runner)), runner, "Reading", progress))
        if profile.traces and found.signals:
            found.offer(summary_names(profile.traces, found.signals, found.steps))
        profile = resolve(profile, found, scoring or not buckets)
        tables = find_tables({shape for bucket in buckets.values() for shape, _ in bucket}, profile)
        reduce = Reduce(profile, tables, keep_unmatched, folder)
        parts, tally = list[Part](), Tally()
        for made, more in _run(
            reduce, [buckets.pop(at) for at in sorted(buckets)], runner, "Joining", progress
        ):
            parts += made
            tally.absorb(more)
        if not scoring:
            _check_one_row_per_wafer(profile, tally)
        files = [str(source) for source, _ in chosen if isinstance(source, Path)]
        lots = {file: sorted(lots) for file, lots in found.lots_by_file.items()}
        yield Logs(profile, parts, settle(profile, files, found, tally), lots)


def read_logs(sources: Sources, profile: Profile, **options: Any) -> tuple[Wafers, Profile, Account]:
    """Every wafer at once, in input order. Takes the options of `open_logs`."""
    with open_logs(sources, profile, **options) as logs:
        loaded = [part.load() for part in logs.parts]
    if not loaded:
        account = logs.account
        cause = f"There are no wafers in {some(account.files) or 'the logs'}."
        remedy = "Check the paths; folders are searched for Parquet, CSV, TSV, txt and xlsx files."
        raise NoWafersError(" ".join([cause, *account.notes]), remedy)
    return (loaded[0] if len(loaded) == 1 else _in_input_order(loaded)), logs.profile, logs.account


def _in_input_order(loaded: list[Wafers]) -> Wafers:
    """A column at a time, so that the wafers are never in memory twice."""
    ids = pl.concat(wafers.ids for wafers in loaded)
    order = ids["row"].arg_sort()
    columns = pl.concat(wafers.values for wafers in loaded).to_dict()
    loaded.clear()
    for name in columns:
        columns[name] = columns[name].alias("").rechunk().gather(order)  # a name like ^P$ would be a regex
    return Wafers(ids[order, :], pl.DataFrame(columns))


def _choose(
    sources: Sources, metrology: Sources | None, only: Callable[[Path], bool] | None
) -> list[tuple[Path | pl.DataFrame, bool]]:
    """Each source with whether it is metrology, which may lie in the logs' folder."""
    tables = list_sources(metrology)
    paths = {table.resolve() for table in tables if isinstance(table, Path)}
    logs = [
        log
        for log in list_sources(sources)
        if not (paths and isinstance(log, Path) and log.resolve() in paths)
    ]
    both = [(log, False) for log in logs] + [(table, True) for table in tables]
    return [
        (source, role)
        for source, role in both
        if only is None or not isinstance(source, Path) or only(source)
    ]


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


def _run(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    runner: Runner,
    stage: str,
    progress: Progress | None,
) -> Iterator[Result]:
    for done, result in enumerate(runner(function, items), 1):
        if progress:
            progress(stage, done, len(items))
        yield result


def _gather(results: Iterator[tuple[Findings, Buckets]]) -> tuple[Findings, Buckets]:
    found = Findings()
    buckets: Buckets = defaultdict(list)
    for more, dealt in results:
        found.absorb(more)
        for bucket, fragments in dealt.items():
            buckets[bucket] += fragments
    return found, buckets


def _check_one_row_per_wafer(profile: Profile, tally: Tally) -> None:
    """Rework is rare. If it explains most rows, the profile does not describe the table."""
    replaced = tally.set_aside[REWORK]
    if replaced > max(20, 1.5 * tally.counts["rows_used"]):
        raise HcmError(
            f"{replaced:,} rows repeat another's id ({some(profile.columns.wafer)}) with other values.",
            "Complete columns.lot and columns.wafer, or describe the table under traces or long.",
        )
