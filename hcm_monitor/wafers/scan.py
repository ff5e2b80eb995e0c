"""The first pass: one task's files to typed rows in buckets.

Which of a task's files are read as one table, and when that gives just what reading each alone does.

Before the passes: choose the files, size them up, and share them out into tasks.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

import polars as pl
import pyarrow as pa

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import Profile
from hcm_monitor.readers.formats import (
    SmallFile,
    format_of,
    likely_size,
    naming_file_in_errors,
    open_table,
    small_file,
    stacked,
)
from hcm_monitor.readers.listing import Listing, partition_values, without_files
from hcm_monitor.readers.names import ColumnRoles, natural_order
from hcm_monitor.readers.parquet import RowGroups, parquet_size
from hcm_monitor.readers.raw import BATCH_CELLS, IncompleteFileError, RawTable, frame_table, with_own_names
from hcm_monitor.wafers.buckets import Buckets, BucketSorter, RowSchema
from hcm_monitor.wafers.findings import Findings
from hcm_monitor.wafers.rows import Provenance, RowReader

BUCKET_CELLS = 3_000_000  # a bucket is reduced in memory, with several copies of its rows
TASK_CELLS = 8_000_000  # more than a bucket, since a task holds only a batch and a buffer at a time
TASKS_PER_THREAD = 2  # so that a thread that is done early has more to take
MIN_WIDTH = 16  # a row's ids weigh about as much as this many numbers

# To estimate the cells of a file that does not state them.
_BYTES_PER_TEXT_CELL = 7
_BYTES_PER_PACKED_CELL = 4


@dataclass(frozen=True)
class ChosenSource:
    data: Path | pl.DataFrame
    metrology: bool


@dataclass(frozen=True)
class Piece:
    """A file, a frame, or some row groups of a large Parquet file."""

    data: Path | pl.DataFrame
    metrology: bool
    provenance: Provenance
    cells: int = 0  # an estimate
    row_groups: RowGroups | None = None


def choose_sources(
    logs: Listing, metrology: Listing, only: Callable[[Path], bool] | None
) -> list[ChosenSource]:
    """The logs, then the metrology. `only` picks among the files; frames are always read."""
    metrology_data = _picked(metrology.found, only)
    log_data = without_files(_picked(logs.found, only), metrology_data)
    sources = [ChosenSource(data, metrology=False) for data in log_data]
    sources += [ChosenSource(data, metrology=True) for data in metrology_data]
    return sources


def _picked(
    sources: list[Path | pl.DataFrame], only: Callable[[Path], bool] | None
) -> list[Path | pl.DataFrame]:
    return [source for source in sources if only is None or not isinstance(source, Path) or only(source)]


def split_into_pieces(sources: Sequence[ChosenSource]) -> list[Piece]:
    names = [_name(source, number) for number, source in enumerate(sources)]
    by_name = sorted(
        range(len(sources)), key=lambda number: natural_order(_full_name(sources[number], names[number]))
    )
    ranks = {number: rank for rank, number in enumerate(by_name)}
    pieces: list[Piece] = []
    for number, source in enumerate(sources):
        path = source.data.absolute() if isinstance(source.data, Path) else None  # workers run elsewhere
        provenance = Provenance(name=names[number], path=path, number=number, rank=ranks[number])
        pieces += _sized(Piece(path or source.data, source.metrology, provenance))
    return pieces


def _name(source: ChosenSource, number: int) -> str:
    return as_utf8(source.data) if isinstance(source.data, Path) else f"frame {number + 1}"


def _full_name(source: ChosenSource, name: str) -> str:
    """Files rank alike from whichever folder the command is run."""
    return str(source.data.absolute()) if isinstance(source.data, Path) else name


def _sized(whole: Piece) -> list[Piece]:
    data = whole.data
    if isinstance(data, pl.DataFrame):
        return [replace(whole, cells=data.height * max(data.width, MIN_WIDTH))]
    try:
        file_format = format_of(data)
        if file_format == "parquet":
            group_rows, columns = parquet_size(data)
            return list(_by_row_groups(whole, group_rows, width=max(columns, MIN_WIDTH)))
        if file_format == "compressed":
            return [replace(whole, cells=likely_size(data) // _BYTES_PER_TEXT_CELL)]
        bytes_per_cell = _BYTES_PER_TEXT_CELL if file_format == "text" else _BYTES_PER_PACKED_CELL
        return [replace(whole, cells=data.stat().st_size // bytes_per_cell)]
    except (HcmError, OSError):
        return [whole]  # reading it will say what is wrong


def _by_row_groups(whole: Piece, group_rows: list[int], width: int) -> Iterator[Piece]:
    cells = sum(group_rows) * width
    if cells <= TASK_CELLS:
        yield replace(whole, cells=cells)
        return
    first_group = 0
    first_row = 0
    rows = 0
    for end_group, more_rows in enumerate(group_rows, 1):
        rows += more_rows
        if rows * width >= TASK_CELLS or end_group == len(group_rows):
            row_groups = RowGroups(range(first_group, end_group), first_row)
            yield replace(whole, cells=rows * width, row_groups=row_groups)
            first_group = end_group
            first_row += rows
            rows = 0


def count_buckets(pieces: Sequence[Piece], threads: int) -> int:
    cells = sum(piece.cells for piece in pieces)
    at_least = 1 if threads == 1 else TASKS_PER_THREAD * threads
    return max(math.ceil(cells / BUCKET_CELLS), at_least)


def group_into_tasks(pieces: Sequence[Piece], threads: int) -> list[list[Piece]]:
    """Neighbouring small files go together, since each task writes to every bucket."""
    full = TASK_CELLS
    if threads > 1:
        even_share = sum(piece.cells for piece in pieces) // (TASKS_PER_THREAD * threads)
        full = min(full, even_share)
    tasks: list[list[Piece]] = []
    cells = 0
    for piece in pieces:
        if not tasks or cells >= full:
            tasks.append([])
            cells = 0
        tasks[-1].append(piece)
        cells += piece.cells
    return tasks


SMALL_CELLS = 100_000  # in a larger file, the cells cost more than the layout
_MOST_WAITING = 512  # files
_WAYS = 8  # so that one odd file costs little, and so do files that are all odd


@dataclass(frozen=True)
class Stack:
    pieces: list[Piece] = field(default_factory=list)
    files: list[SmallFile] = field(default_factory=list)

    def split(self) -> Iterator["Stack"]:
        size = math.ceil(len(self.pieces) / _WAYS)
        for start in range(0, len(self.pieces), size):
            yield Stack(self.pieces[start : start + size], self.files[start : start + size])


def into_stacks(pieces: Sequence[Piece], may_be_growing: bool) -> Iterator[Piece | Stack]:
    """A piece that cannot be stacked comes as it is."""
    stacks: dict[Hashable, Stack] = defaultdict(Stack)
    cells = 0
    files = 0
    for piece in pieces:
        file = _small(piece, may_be_growing) if len(pieces) > 1 else None
        if file is None or not isinstance(piece.data, Path):
            yield piece
            continue
        stack = stacks[piece.metrology, file.layout, tuple(partition_values(piece.data))]
        stack.pieces.append(piece)
        stack.files.append(file)
        cells += piece.cells
        files += 1
        if cells >= BATCH_CELLS or files >= _MOST_WAITING:
            yield from stacks.values()
            stacks.clear()
            cells = 0
            files = 0
    yield from stacks.values()


def _small(piece: Piece, may_be_growing: bool) -> SmallFile | None:
    if isinstance(piece.data, Path) and piece.cells <= SMALL_CELLS and piece.row_groups is None:
        with suppress(HcmError, OSError):  # reading it alone will say what is wrong
            return small_file(piece.data, may_be_growing)
    return None


def is_uneventful(findings: Findings, batches: Iterable[tuple[RowSchema, pl.DataFrame]]) -> bool:
    """Nothing has to be said of any file, or depends on which rows share one."""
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


_FOR_A_TRAINED_MODEL = (
    " Then give it to the model with `hcm-monitor calibrate --model DIR --profile FILE`, "
    "which does not train again."
)


@dataclass(frozen=True)
class FileScanner:
    """Is called once for each task, perhaps on a worker."""

    profile: Profile
    scoring: bool
    skip_incomplete: bool
    bucket_count: int
    folder: Path | None  # for scratch files; without one, rows stay in memory

    def __call__(self, pieces: Sequence[Piece]) -> tuple[Findings, Buckets]:
        scan = _Scan(self)
        for each in into_stacks(pieces, may_be_growing=self.skip_incomplete):
            if isinstance(each, Stack):
                scan.add_stack(each)
            else:
                scan.add_piece(each)
        return scan.findings, scan.sorter.finish()


class _Scan:
    def __init__(self, scanner: FileScanner) -> None:
        profile = scanner.profile
        self.findings = Findings()
        self.sorter = BucketSorter(scanner.bucket_count, profile.columns.identity[0], scanner.folder)
        self._scanner = scanner
        self._log_roles = ColumnRoles(profile, metrology=False)
        self._metrology_roles = ColumnRoles(profile, metrology=True)

    def add_stack(self, stack: Stack) -> None:
        """Whatever is to be said or decided of a file, is so with that file alone."""
        if len(stack.pieces) == 1:
            self.add_piece(stack.pieces[0])
            return
        read = None
        with suppress(HcmError, OSError, pa.ArrowException):
            read = self._read_if_uneventful(stack)
        if read is None:
            for smaller in stack.split():
                self.add_stack(smaller)
            return
        findings, batches = read
        self.findings.merge(findings)
        for schema, rows in batches:
            self.sorter.add(schema, rows)

    def add_piece(self, piece: Piece) -> None:
        with naming_file_in_errors(piece.provenance.name):
            try:
                self._add_piece(piece)
            except SettingError as error:
                if self._scanner.scoring:
                    error.remedy += _FOR_A_TRAINED_MODEL
                raise

    def _read_if_uneventful(
        self, stack: Stack
    ) -> tuple[Findings, list[tuple[RowSchema, pl.DataFrame]]] | None:
        *starts, height = accumulate((file.height for file in stack.files), initial=0)
        sources = [
            replace(piece.provenance, first_row=start)
            for piece, start in zip(stack.pieces, starts, strict=True)
        ]
        roles = self._roles_of(stack.pieces[0])
        findings = Findings()
        with stacked(stack.files, self._scanner.profile.files, roles) as table:
            reader = self._reader(table, sources, roles, findings)
            batches = list(_with_schemas(reader, first_row=0))
        if reader.has_inferred or findings.rows_read != height or not is_uneventful(findings, batches):
            return None
        return findings, batches

    def _add_piece(self, piece: Piece) -> None:
        roles = self._roles_of(piece)
        try:
            table = self._open(piece, roles)
        except IncompleteFileError:
            if not self._scanner.skip_incomplete:
                raise
            self.findings.incomplete.append(piece.provenance.name)
            return
        if table.format == "parquet" and not table.header:  # an empty frame, or a file written from one
            return
        reader = self._reader(table, [piece.provenance], roles, self.findings)
        for schema, rows in _with_schemas(reader, piece.row_groups.first_row if piece.row_groups else 0):
            self.sorter.add(schema, rows)

    def _roles_of(self, piece: Piece) -> ColumnRoles:
        return self._metrology_roles if piece.metrology else self._log_roles

    def _reader(
        self, table: RawTable, sources: list[Provenance], roles: ColumnRoles, findings: Findings
    ) -> RowReader:
        table = with_own_names(table, roles)
        if not roles.metrology and roles.is_gauge_table(table.header):
            roles = self._metrology_roles
        return RowReader(table, sources, roles=roles, scoring=self._scanner.scoring, findings=findings)

    def _open(self, piece: Piece, roles: ColumnRoles) -> RawTable:
        if isinstance(piece.data, pl.DataFrame):
            return frame_table(piece.data)
        return open_table(
            piece.data,
            roles.profile.files,
            roles=roles,
            may_be_growing=self._scanner.skip_incomplete,
            row_groups=piece.row_groups,
        )


def _with_schemas(reader: RowReader, first_row: int) -> Iterator[tuple[RowSchema, pl.DataFrame]]:
    for rows in reader.batches(first_row):
        schema = RowSchema(
            metrology=reader.roles.metrology,
            kind=reader.layout.kind,
            columns=tuple(sorted(rows.columns)),
            timed=reader.layout.time is not None,
        )
        yield schema, rows
