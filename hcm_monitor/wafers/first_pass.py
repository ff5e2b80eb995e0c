"""The first pass: share the files out into tasks, and read each task's files into buckets of typed rows.

Small files with one header are stacked and read as one table, which for a CSV file per lot is some twenty
times faster. A stack is accepted only if it gives just what reading each of its files alone does.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path

import polars as pl
import pyarrow as pa

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import Profile
from hcm_monitor.readers.formats import (
    SmallFile,
    format_by_name,
    format_of,
    naming_file_in_errors,
    open_table,
    small_file,
    stacked,
)
from hcm_monitor.readers.listing import Listing, partition_values, without_files
from hcm_monitor.readers.names import ColumnRoles, natural_order
from hcm_monitor.readers.parquet import RowGroups, parquet_size
from hcm_monitor.readers.raw import BATCH_CELLS, IncompleteFileError, RawTable, frame_table, with_own_names
from hcm_monitor.readers.s3 import AT_ONCE, S3Path, Store, on_disk
from hcm_monitor.wafers.account import Findings
from hcm_monitor.wafers.buckets import Buckets, BucketSorter
from hcm_monitor.wafers.rows import Batch, Piece, RowReader

BUCKET_CELLS = 3_000_000  # a bucket is reduced in memory, with several copies of its rows
TASK_CELLS = 8_000_000  # more than a bucket, since a task holds only a batch and a buffer at a time
TASKS_PER_THREAD = 2  # so that a thread that is done early has more to take
MIN_WIDTH = 16  # a row's ids weigh about as much as this many numbers
# To estimate the cells of a file that does not state them.
_BYTES_PER_CELL = {"text": 7, "workbook": 4, "compressed": 7 / 6, "parquet": 1}

SMALL_CELLS = 100_000  # in a larger file, the cells cost more than finding the layout
_MOST_STACKED = 512  # files in memory at once
_SPLIT_WAYS = 8  # of a rejected stack: one odd file costs little, and so do files that are all odd
_FOR_A_TRAINED_MODEL = (
    " Then give it to the model with `hcm-monitor calibrate --model DIR --profile FILE`, "
    "which does not train again."
)

Stack = list[tuple[Piece, SmallFile]]


def choose_files(logs: Listing, metrology: Listing, only: Callable[[Path], bool] | None) -> list[Piece]:
    """Make a piece of each whole file or frame: the logs first, then the metrology."""

    def chosen(listing: Listing) -> list[Path | pl.DataFrame]:
        return [each for each in listing.found if only is None or not isinstance(each, Path) or only(each)]

    results = chosen(metrology)
    log_data = without_files(chosen(logs), results)
    files = []
    for number, data in enumerate([*log_data, *results]):
        name = as_utf8(data) if isinstance(data, Path) else f"frame {number + 1}"
        located = data.absolute() if isinstance(data, Path) else data  # workers run in other folders
        files.append(Piece(located, name, number=number, metrology=number >= len(log_data)))
    by_name = sorted(files, key=lambda file: natural_order(str(file.path or file.name)))
    ranks = {file.number: rank for rank, file in enumerate(by_name)}
    return [replace(file, rank=ranks[file.number]) for file in files]


def plan_tasks(files: Sequence[Piece], threads: int) -> tuple[list[list[Piece]], int]:
    """Give the tasks and the number of buckets. Small files share a task, as each writes to every bucket."""
    with ThreadPoolExecutor(AT_ONCE) as pool:
        objects = [file.data for file in files if isinstance(file.data, S3Path)]
        estimates = dict(zip(objects, pool.map(partial(_cells_of_object, Store()), objects), strict=True))
    pieces = [piece for file in files for piece in _sized(file, estimates)]
    total = sum(piece.cells for piece in pieces)
    bucket_count = max(math.ceil(total / BUCKET_CELLS), 1)
    full = TASK_CELLS
    if threads > 1:
        bucket_count = max(bucket_count, TASKS_PER_THREAD * threads)
        full = min(full, total // (TASKS_PER_THREAD * threads))
    tasks: list[list[Piece]] = []
    cells = 0
    for piece in pieces:
        if not tasks or cells >= full:
            tasks.append([])
            cells = 0
        tasks[-1].append(piece)
        cells += piece.cells
    return tasks, bucket_count


def _cells_of_object(store: Store, path: S3Path) -> int:
    """Estimate an object's cells without fetching it. They also bound the bytes that a task has on disk."""
    size, _ = path.stamp
    file_format = format_by_name(path)
    if file_format != "parquet" or size <= SMALL_CELLS:
        return int(size / _BYTES_PER_CELL[file_format])
    rows, columns = store.parquet_size(path)
    return max(rows * max(columns, MIN_WIDTH), int(size / _BYTES_PER_CELL["text"]))


def _sized(file: Piece, estimates: dict[S3Path, int]) -> list[Piece]:
    """Estimate a file's cells, and split a large Parquet file so that several workers can share it."""
    data = file.data
    if isinstance(data, pl.DataFrame):
        return [replace(file, cells=data.height * max(data.width, MIN_WIDTH))]
    if isinstance(data, S3Path):
        return [replace(file, cells=estimates[data])]
    try:
        file_format = format_of(data)
        if file_format == "parquet":
            return list(_by_row_groups(file, *parquet_size(data)))
        return [replace(file, cells=int(data.stat().st_size / _BYTES_PER_CELL[file_format]))]
    except (HcmError, OSError):
        return [file]  # reading it will say what is wrong


def _by_row_groups(file: Piece, group_rows: list[int], columns: int) -> Iterator[Piece]:
    width = max(columns, MIN_WIDTH)
    starts = [0, *accumulate(group_rows)]
    if starts[-1] * width <= TASK_CELLS:
        yield replace(file, cells=starts[-1] * width)
        return
    first = 0
    for end in range(1, len(starts)):
        cells = (starts[end] - starts[first]) * width
        if cells >= TASK_CELLS or end == len(group_rows):
            yield replace(file, cells=cells, row_groups=RowGroups(range(first, end), starts[first]))
            first = end


@dataclass(frozen=True, kw_only=True)
class FileScanner:
    """Reads one task's files at each call, perhaps on a worker."""

    profile: Profile
    scoring: bool
    skip_incomplete: bool
    bucket_count: int
    folder: Path | None  # for scratch files; without one, rows stay in memory

    def __call__(self, pieces: Sequence[Piece]) -> tuple[Findings, Buckets]:
        findings = Findings()
        sorter = BucketSorter(self.bucket_count, self.profile.columns.identity[0], self.folder)
        with on_disk(piece.data for piece in pieces):
            for each in self._into_stacks(pieces):
                if isinstance(each, Piece):
                    batches = self._read(each, findings)
                else:
                    batches = self._read_stack(each, findings)
                for schema, rows in batches:
                    sorter.add(schema, rows)
        return findings, sorter.flush()

    def _read(self, piece: Piece, findings: Findings) -> Iterator[Batch]:
        with naming_file_in_errors(piece.name):
            try:
                if table := self._open(piece, findings):
                    yield from self._reader(table, {0: piece}, findings).batches()
            except SettingError as error:
                if self.scoring:
                    error.remedy += _FOR_A_TRAINED_MODEL
                raise

    def _open(self, piece: Piece, findings: Findings) -> RawTable | None:
        if isinstance(piece.data, pl.DataFrame):
            return frame_table(piece.data) if piece.data.width else None
        try:
            table = open_table(
                piece.data,
                self.profile.files,
                roles=self._roles(piece),
                may_be_growing=self.skip_incomplete,
                row_groups=piece.row_groups,
            )
        except IncompleteFileError:
            if not self.skip_incomplete:
                raise
            findings.incomplete.append(piece.name)
            return None
        is_of_an_empty_frame = table.format == "parquet" and not table.header
        return None if is_of_an_empty_frame else table

    def _reader(self, table: RawTable, pieces: dict[int, Piece], findings: Findings) -> RowReader:
        roles = self._roles(pieces[0])
        table = with_own_names(table, roles)
        if roles.is_gauge_table(table.header):
            roles = self._metrology_roles
        return RowReader(
            table, pieces, roles=roles, scoring=self.scoring, findings=findings, scratch=self.folder
        )

    def _roles(self, piece: Piece) -> ColumnRoles:
        return self._metrology_roles if piece.metrology else self._log_roles

    @cached_property
    def _log_roles(self) -> ColumnRoles:
        return ColumnRoles(self.profile, metrology=False)

    @cached_property
    def _metrology_roles(self) -> ColumnRoles:
        return ColumnRoles(self.profile, metrology=True)

    def _into_stacks(self, pieces: Sequence[Piece]) -> Iterator[Piece | Stack]:
        """Gather the small files that are alike. Any other piece comes as it is."""
        stacks: dict[Hashable, Stack] = defaultdict(list)
        cells = 0
        for piece in pieces:
            file = None
            if len(pieces) > 1 and piece.path and piece.cells <= SMALL_CELLS and not piece.row_groups:
                with suppress(HcmError, OSError):  # reading it alone will say what is wrong
                    file = small_file(piece.path, self.skip_incomplete)
            if file is None or piece.path is None:
                yield piece
                continue
            stacks[piece.metrology, file.layout, tuple(partition_values(piece.path))].append((piece, file))
            cells += piece.cells
            if cells >= BATCH_CELLS or sum(map(len, stacks.values())) >= _MOST_STACKED:
                yield from stacks.values()
                stacks.clear()
                cells = 0
        yield from stacks.values()

    def _read_stack(self, stack: Stack, findings: Findings) -> Iterator[Batch]:
        """Read the files as one, or else split the stack until the file that needs attention is alone."""
        pieces, files = zip(*stack, strict=True)
        if len(stack) == 1:
            yield from self._read(pieces[0], findings)
            return
        found = Findings()
        if batches := self._read_as_one(pieces, files, found):
            findings.merge(found)
            yield from batches
            return
        size = math.ceil(len(stack) / _SPLIT_WAYS)
        for start in range(0, len(stack), size):
            yield from self._read_stack(stack[start : start + size], findings)

    def _read_as_one(
        self, pieces: Sequence[Piece], files: Sequence[SmallFile], found: Findings
    ) -> list[Batch]:
        """Read stacked files. Gives nothing if that may differ from reading each alone."""
        *starts, height = accumulate((file.height for file in files), initial=0)
        try:
            with stacked(files, self.profile.files, self._roles(pieces[0])) as table:
                reader = self._reader(table, dict(zip(starts, pieces, strict=True)), found)
                batches = list(reader.batches())
        except (HcmError, OSError, pa.ArrowException):
            return []
        is_as_alone = found.rows_read == height and not reader.has_inferred and _is_uneventful(found, batches)
        return batches if is_as_alone else []


def _is_uneventful(findings: Findings, batches: Sequence[Batch]) -> bool:
    """Check that nothing has to be said of any one file, or depends on which rows share a file."""
    if findings.set_aside or findings.unreadable or findings.notes or findings.lost_results:
        return False
    if len(findings.logs_by_zone) > 1 or len(findings.results_by_zone) > 1:
        return False
    for schema, rows in batches:
        # A file of results that are all at midnight has dates alone, which count as the ends of their days.
        may_be_dates = schema.metrology and (rows["time"] == rows["time"].dt.truncate("1d")).any()
        if may_be_dates or rows["problem"].count():
            return False
    return True
