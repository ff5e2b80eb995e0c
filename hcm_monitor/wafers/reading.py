"""The pipeline from files to wafers, in memory that does not grow with the input.

1. `first_pass` reads the files as typed `rows`, and sorts those into `buckets` that hold whole wafers.
2. `resolve` completes the profile from what the files turned out to have.
3. `reduce` takes one bucket at a time: it adds a history's rows of the same wafers (`recall`), applies the
   rules that make wafers of rows (`derive`), and divides the wafers into parts of whole lots.

Steps 1 and 3 are independent tasks, which may run on a cluster.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from hcm_monitor.cluster import Runner, Threads, serial, thread_count
from hcm_monitor.errors import HcmError, NoWafersError
from hcm_monitor.profile import Profile
from hcm_monitor.readers.cells import Spellings
from hcm_monitor.readers.formats import SEARCHED_FOR
from hcm_monitor.readers.listing import Listing, Sources, make_listing
from hcm_monitor.storage.tables import FrameOnDisk, ParkedFrame, discard
from hcm_monitor.wafers.account import Account, Findings, WaferCounts, build_account
from hcm_monitor.wafers.batches import REVISITED, Batches, check_wafer_ids
from hcm_monitor.wafers.buckets import OF_BATCHES, Buckets, Fragment, find_tables, split_by_hash
from hcm_monitor.wafers.first_pass import FileScanner, choose_files, plan_tasks
from hcm_monitor.wafers.layout import RowSchema
from hcm_monitor.wafers.ordering import SpecCheck
from hcm_monitor.wafers.recall import Past, Recaller
from hcm_monitor.wafers.reduce import BucketReducer
from hcm_monitor.wafers.resolve import context_spellings, may_wait, resolve_profile, with_last_step
from hcm_monitor.wafers.table import REWORK, Part, Wafers, in_input_order
from hcm_monitor.wording import some

Result = TypeVar("Result")
Progress = Callable[[str, int, int], None]  # stage, steps done, steps in all

# Rework is rare. If it explains most rows, the profile does not describe the table.
MAX_REWORK_PER_ROW_USED = 1.5
REWORK_ALWAYS_ALLOWED = 20  # rows; so few prove nothing
_PARTS_PER_BUCKET = 4  # a bucket has up to about this many times the wafers of a part


@dataclass(frozen=True)
class Logs:
    """The wafers that were read, in parts that can be loaded until `open_logs` is left."""

    profile: Profile
    parts: list[Part]
    account: Account
    listing: Listing = field(default_factory=Listing)  # of logs and metrology together
    findings: Findings = field(default_factory=Findings)
    counts: WaferCounts = field(default_factory=WaferCounts)
    facts: dict[RowSchema, list[ParkedFrame]] = field(default_factory=dict)  # the rows for a history to store
    lots_of_batches: Callable[[], set[str]] = set  # finds those that the rows of lots and runs are for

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
    """Read logs into parts of whole lots.

    `only` picks among the files; frames are always read.
    With `past`, each wafer that tonight's files mention is made from the history's rows of it too.
    With `is_out`, a result that fails is replaced only by one that is known to be later.
    A context's value that differs only in its spaces from one in `trained_on` is taken for that one.
    """
    log_listing = make_listing(sources)
    metrology_listing = make_listing(metrology)
    files = choose_files(log_listing, metrology_listing, only)
    if runner is serial and profile.maps and any(file.path for file in files):
        runner = Threads()
    tasks, bucket_count = plan_tasks(files, thread_count(runner))
    with _scratch_folder(scratch, needed=bucket_count > 1 or bool(profile.maps and files)) as folder:
        scanner = FileScanner(
            profile=profile,
            scoring=scoring,
            skip_incomplete=skip_incomplete,
            bucket_count=bucket_count,
            folder=folder,
        )
        findings = Findings()
        buckets: Buckets = defaultdict(list)
        for task_findings, task_buckets in _run("Reading", scanner, tasks, runner, progress):
            findings.merge(task_findings)
            for number, fragments in task_buckets.items():
                buckets[number] += fragments

        schemas = {fragment.schema for fragments in buckets.values() for fragment in fragments}
        of_batches = buckets.pop(OF_BATCHES, [])
        check_wafer_ids(of_batches, schemas, past.schemas if past else None, files, profile)
        schemas.update(past.schemas if past else ())
        profile = resolve_profile(profile, findings, buckets, allow_absent=scoring or not buckets)
        if buckets and not scoring:
            profile = with_last_step(profile, schemas, buckets[min(buckets)], of_batches)
        tables = find_tables(schemas, profile)
        recaller = Recaller.for_files(past, profile, files, findings) if past else None
        counts = WaferCounts()
        batches = Batches.read(of_batches, tables, profile, recaller, counts)
        if (revisited := batches.revisited()).height:
            for number, ids in split_by_hash(revisited, profile.columns.identity[0], bucket_count).items():
                buckets[number].append(Fragment(REVISITED, ids))

        splits_lots = profile.columns.join == "wafer" and bucket_count > 1
        reducer = BucketReducer(
            profile=profile,
            tables=tables,
            batches=batches,
            may_wait=may_wait(profile, tables, findings),
            keep_unmatched=keep_unmatched,
            lot_groups=_PARTS_PER_BUCKET * bucket_count if splits_lots else None,
            recaller=recaller,
            is_out=is_out,
            spellings=context_spellings(profile, findings, trained_on or {}),
            folder=folder,
        )
        parts, new_rows = _reduce(reducer, buckets, counts, runner, progress)
        new_rows |= batches.rows_to_store

        listing = log_listing.together_with(metrology_listing)
        names = [file.name for file in files if file.path]
        account = build_account(profile, names, listing, findings, counts)
        logs = Logs(profile, parts, account, listing, findings=findings, counts=counts, facts=new_rows)
        logs = replace(logs, lots_of_batches=batches.lots_named)
        if logs.is_mostly_rework and not scoring:
            remedy = "Complete columns.lot and columns.wafer, or describe the table under traces or long."
            raise HcmError(logs.describe_rework(), remedy)
        yield logs


def read_logs(sources: Sources, profile: Profile, **options: Any) -> tuple[Wafers, Profile, Account]:
    """Read every wafer at once, in input order. The options are those of `open_logs`."""
    with open_logs(sources, profile, **options) as logs:
        loaded = [part.load() for part in logs.parts]
    if not loaded:
        cause = f"There are no wafers in {some(logs.account.files) or 'the logs'}."
        remedy = f"Check the paths; folders are searched for {SEARCHED_FOR} files."
        raise NoWafersError(" ".join([cause, *logs.account.notes]), remedy)
    return in_input_order(loaded), logs.profile, logs.account


def _reduce(
    reducer: BucketReducer, buckets: Buckets, counts: WaferCounts, runner: Runner, progress: Progress | None
) -> tuple[list[Part], dict[RowSchema, list[ParkedFrame]]]:
    """Reduce the buckets and empty them, so that their rows are freed while the caller works on the parts."""
    tasks = [buckets.pop(number) for number in sorted(buckets)]
    shares = defaultdict(list)  # of each part, from several buckets if those split the lots
    new_rows = defaultdict(list)
    for bucket, reduced in enumerate(_run("Joining", reducer, tasks, runner, progress)):
        for number, part in reduced.parts.items():
            shares[number if reducer.lot_groups else (bucket, number)].append(part)
        counts.merge(reduced.counts)
        for schema, rows in reduced.new_rows.items():
            new_rows[schema].append(rows)
    list(runner(discard, {rows.path for task in tasks for _, rows in task if isinstance(rows, FrameOnDisk)}))
    parts = [replace(first, rest=tuple(rest)) for first, *rest in shares.values()]
    return parts, dict(new_rows)


def _run(
    stage: str, work: Callable[[Any], Result], tasks: Sequence[Any], runner: Runner, progress: Progress | None
) -> Iterator[Result]:
    for done, result in enumerate(runner(work, tasks), 1):
        if progress:
            progress(stage, done, len(tasks))
        yield result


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
