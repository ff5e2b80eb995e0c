"""Before the passes: choose the files, size them up, and share them out into tasks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.files.compressed import likely_size
from hcm_monitor.logs.files.formats import format_of
from hcm_monitor.logs.files.listing import Listing, without_files
from hcm_monitor.logs.files.parquet import RowGroups, parquet_size
from hcm_monitor.logs.names import natural_order
from hcm_monitor.logs.shapes.rows import Provenance
from hcm_monitor.paths import as_utf8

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
