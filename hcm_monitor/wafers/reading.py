"""The one path from files to wafers."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import polars as pl

from hcm_monitor.cluster import Runner, serial, thread_count
from hcm_monitor.errors import HcmError, NoWafersError
from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import Profile, fold
from hcm_monitor.profile.forms import plainly_spaced
from hcm_monitor.readers.cells import Spellings, by_plain_spelling
from hcm_monitor.readers.formats import SEARCHED_FOR
from hcm_monitor.readers.listing import Listing, Sources, make_listing
from hcm_monitor.readers.names import per_wafer_columns, some, without_prefix
from hcm_monitor.storage.scratch import FrameOnDisk, ParkedFrame, discard
from hcm_monitor.wafers.account import Account, build_account
from hcm_monitor.wafers.buckets import Buckets, Fragment, RowSchema, gather_points, with_max_offset
from hcm_monitor.wafers.failing_results import SpecCheck
from hcm_monitor.wafers.findings import Findings
from hcm_monitor.wafers.geometry import resolve_patterns
from hcm_monitor.wafers.joining import Table, WaferCounts, find_tables, with_last_step
from hcm_monitor.wafers.recall import Past, Recaller
from hcm_monitor.wafers.reduce import BucketReducer
from hcm_monitor.wafers.scan import (
    FileScanner,
    Piece,
    choose_sources,
    count_buckets,
    group_into_tasks,
    split_into_pieces,
)
from hcm_monitor.wafers.table import REWORK, Part, Wafers
from hcm_monitor.wafers.traces import summary_names

Result = TypeVar("Result")
Progress = Callable[[str, int, int], None]  # stage, steps done, steps in all

# Rework is rare. If it explains most rows, the profile does not describe the table.
MAX_REWORK_PER_ROW_USED = 1.5
REWORK_ALWAYS_ALLOWED = 20  # rows; so few prove nothing
_PARTS_PER_BUCKET = 4  # a bucket has up to about this many times the wafers of a part


@dataclass(frozen=True)
class Logs:
    """The parts can be loaded until `open_logs` is left."""

    profile: Profile
    parts: list[Part]
    account: Account
    listing: Listing = field(default_factory=Listing)  # of logs and metrology together
    findings: Findings = field(default_factory=Findings)
    counts: WaferCounts = field(default_factory=WaferCounts)
    facts: dict[RowSchema, list[ParkedFrame]] = field(default_factory=dict)  # what a history lacks, by table

    @property
    def lots_by_file(self) -> dict[str, list[str]]:
        return {file: sorted(lots) for file, lots in self.findings.lots_by_file.items()}

    @property
    def is_mostly_rework(self) -> bool:
        most = max(REWORK_ALWAYS_ALLOWED, MAX_REWORK_PER_ROW_USED * self.counts.rows_used)
        return self.counts.set_aside[REWORK] > most

    def describe_rework(self) -> str:
        ids = some(self.profile.columns.wafer)
        return f"{self.counts.set_aside[REWORK]:,} rows repeat another's id ({ids}) with other values."


@contextmanager
def open_logs(
    sources: Sources | Listing,
    profile: Profile,
    *,
    metrology: Sources | Listing | None = None,
    scoring: bool = False,
    keep_unmatched: bool = False,
    skip_incomplete: bool = False,
    only: Callable[[Path], bool] | None = None,
    runner: Runner = serial,
    scratch: Path | None = None,
    progress: Progress | None = None,
    past: Past | None = None,
    is_out: SpecCheck | None = None,
    trained_on: Spellings | None = None,
) -> Iterator[Logs]:
    """Read logs into parts of whole lots, in memory that does not grow with the input.

    With `past`, each wafer that tonight's files mention is made from the history's rows of it too.
    With `is_out`, a result that fails is replaced only by one that is known to be later.
    A context's value that differs only in its spaces from one in `trained_on` is taken for that one.
    """
    log_listing = make_listing(sources)
    metrology_listing = make_listing(metrology)
    chosen = choose_sources(log_listing, metrology_listing, only)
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
        if findings.sites:
            profile = with_max_offset(profile, _first_with_sites(buckets))
            gather_points(findings, profile)
        resolved = resolve_patterns(profile, findings, allow_absent=scoring or not buckets)

        schemas = {fragment.schema for fragments in buckets.values() for fragment in fragments}
        schemas.update(past.schemas if past else ())
        if not scoring and buckets:
            resolved = with_last_step(resolved, find_tables(schemas, resolved), buckets[min(buckets)])
        tables = find_tables(schemas, resolved)
        is_by_wafer = resolved.columns.join == "wafer" and bucket_count > 1
        reducer = BucketReducer(
            profile=resolved,
            tables=tables,
            may_wait=_may_wait(tables, findings, resolved),
            keep_unmatched=keep_unmatched,
            lot_groups=_PARTS_PER_BUCKET * bucket_count if is_by_wafer else None,
            recaller=_recaller(past, pieces, findings, resolved) if past else None,
            is_out=is_out,
            spellings=_spellings(resolved, trained_on or {}, findings),
            folder=folder,
        )
        parts, counts, facts = _reduce_buckets(reducer, buckets, runner, progress)

        listing = log_listing.together_with(metrology_listing)
        files = [as_utf8(source.data) for source in chosen if isinstance(source.data, Path)]
        logs = Logs(
            profile=resolved,
            parts=parts,
            account=build_account(resolved, files, listing, findings, counts),
            listing=listing,
            findings=findings,
            counts=counts,
            facts=facts,
        )
        if logs.is_mostly_rework and not scoring:
            remedy = "Complete columns.lot and columns.wafer, or describe the table under traces or long."
            raise HcmError(logs.describe_rework(), remedy)
        yield logs


def _spellings(profile: Profile, trained_on: Spellings, findings: Findings) -> Spellings:
    """The model's values of each context; then one spelling of each that a spec or the training logs have."""
    stated: dict[str, list[str]] = defaultdict(list)
    for measurement in profile.measurements.values():
        for setting in measurement.by_context.values():
            stated[fold(setting.by)] += setting.values
    found: dict[str, list[str]] = defaultdict(list)
    for column, values in findings.categories.items():
        found[fold(column)] += values

    spellings = {}
    for column in profile.columns.context:
        plainest_first = sorted(
            found[fold(column)], key=lambda value: (value != plainly_spaced(value), value)
        )
        first = by_plain_spelling([*stated[fold(column)], *plainest_first])
        spellings[column] = [*trained_on.get(column, ()), *first.values()]
    return spellings


def _first_with_sites(buckets: Buckets) -> list[Fragment]:
    in_order = (buckets[number] for number in sorted(buckets))
    return next((bucket for bucket in in_order if any(each.schema.kind == "long" for each in bucket)), [])


def _may_wait(tables: Sequence[Table], findings: Findings, profile: Profile) -> bool:
    """False if the tables at hand have every input and none has the time: that column is just missing."""
    if profile.columns.time is None:
        return False
    if any(table.is_last_step for table in tables):
        return True
    present = {without_prefix(name) for table in tables for name in per_wafer_columns(table.schema.columns)}
    present.update(findings.available)
    return any(fold(name) not in present for name in profile.inputs)


def _recaller(past: Past, pieces: Sequence[Piece], findings: Findings, profile: Profile) -> Recaller:
    by_rank = {piece.provenance.rank: piece.provenance for piece in pieces}
    sources = [by_rank[rank] for rank in sorted(by_rank)]
    return Recaller(
        past=past,
        identity=profile.columns.identity,
        sources=[
            as_utf8(source.path) if source.path else f"run {past.run}, {source.name}" for source in sources
        ],
        arrived=past.clock.after(findings.newest_times).now,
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
) -> tuple[list[Part], WaferCounts, dict[RowSchema, list[ParkedFrame]]]:
    """Empties `buckets`, so that their rows are freed while the caller works on the parts."""
    tasks = [buckets.pop(number) for number in sorted(buckets)]
    files = list({rows.path for task in tasks for _, rows in task if isinstance(rows, FrameOnDisk)})
    results = _reported(runner(reducer, tasks), progress, stage="Joining", total=len(tasks))
    pieces = defaultdict(list)  # of each part
    counts = WaferCounts()
    facts = defaultdict(list)
    for bucket, reduced in enumerate(results):
        for number, part in reduced.parts.items():
            pieces[number if reducer.lot_groups else (bucket, number)].append(part)
        counts.merge(reduced.counts)
        for schema, rows in reduced.facts.items():
            facts[schema].append(rows)
    threads = min(thread_count(runner), len(files))
    list(runner(discard, [files[first::threads] for first in range(threads)]))
    parts = [replace(first, rest=tuple(rest)) for first, *rest in pieces.values()]
    return parts, counts, dict(facts)


def _reported(
    results: Iterator[Result], progress: Progress | None, stage: str, total: int
) -> Iterator[Result]:
    for done, result in enumerate(results, 1):
        if progress:
            progress(stage, done, total)
        yield result
