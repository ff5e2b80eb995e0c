"""The first pass: share the files out into tasks, and read each task's rows into buckets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.files import parquet
from hcm_monitor.logs.files.formats import format_of, naming, open_sheet
from hcm_monitor.logs.files.raw import IncompleteFileError, RawTable, frame_table
from hcm_monitor.logs.findings import Findings
from hcm_monitor.logs.names import natural
from hcm_monitor.logs.passes.buckets import Buckets, Shape, Sorter
from hcm_monitor.logs.shapes.layout import Wanted
from hcm_monitor.logs.shapes.rows import Place, RowReader
from hcm_monitor.profile import Profile

BUCKET_CELLS = 3_000_000
TASK_CELLS = 8_000_000
NARROWEST = 16  # a row's ids weigh about as much as this many numbers


@dataclass(frozen=True)
class Piece:
    """A file, a frame, or some row groups of a large Parquet file. `cells` is an estimate."""

    source: Path | pl.DataFrame
    place: Place
    metrology: bool
    cells: int = 0
    groups: range | None = None


@dataclass(frozen=True)
class Scan:
    """What every task of one reading shares."""

    profile: Profile
    scoring: bool
    skip_incomplete: bool
    buckets: int
    folder: Path | None

    def __call__(self, pieces: Sequence[Piece]) -> tuple[Findings, Buckets]:
        found, sorter = Findings(), Sorter(self.buckets, self.folder)
        wanted = {metrology: Wanted(self.profile, metrology) for metrology in (False, True)}
        for piece in pieces:
            with naming(piece.place.name):
                if table := self._open(piece, wanted[piece.metrology], found):
                    reader = RowReader(table, piece.place, wanted[piece.metrology], self.scoring, found)
                    for rows in reader:
                        sorter.add(
                            Shape(piece.metrology, reader.layout.kind, tuple(sorted(rows.columns))), rows
                        )
        return found, sorter.finish()

    def _open(self, piece: Piece, wanted: Wanted, found: Findings) -> RawTable | None:
        if isinstance(piece.source, pl.DataFrame):
            return frame_table(piece.source) if piece.source.width else None
        try:
            if format_of(piece.source) == "parquet":
                table = parquet.parquet_table(piece.source, piece.groups, piece.place.first_row)
                return table if table.header else None
            return open_sheet(piece.source, self.profile.files, wanted, self.skip_incomplete)
        except IncompleteFileError:
            if not self.skip_incomplete:
                raise
            found.incomplete.append(piece.place.name)
            return None


def cut(sources: Sequence[tuple[Path | pl.DataFrame, bool]]) -> list[Piece]:
    """Size up the sources, each given with whether it is metrology."""
    names = [
        str(source) if isinstance(source, Path) else f"frame {at + 1}"
        for at, (source, _) in enumerate(sources)
    ]
    ranks = {at: rank for rank, at in enumerate(sorted(range(len(names)), key=lambda at: natural(names[at])))}
    pieces: list[Piece] = []
    for at, (source, metrology) in enumerate(sources):
        path = source.absolute() if isinstance(source, Path) else None  # a worker runs in another folder
        pieces += _sized(Piece(path or source, Place(names[at], path, at, ranks[at]), metrology))
    return pieces


def _sized(piece: Piece) -> list[Piece]:
    source = piece.source
    if isinstance(source, pl.DataFrame):
        return [replace(piece, cells=source.height * max(source.width, NARROWEST))]
    try:
        kind = format_of(source)
        if kind == "parquet":
            return list(_by_row_groups(piece, *parquet.row_groups(source)))
        return [replace(piece, cells=source.stat().st_size // (7 if kind == "text" else 4))]
    except (HcmError, OSError):
        return [piece]  # reading it will say what is wrong


def _by_row_groups(piece: Piece, groups: list[int], columns: int) -> Iterator[Piece]:
    columns = max(columns, NARROWEST)
    if sum(groups) * columns <= TASK_CELLS:
        yield replace(piece, cells=sum(groups) * columns)
        return
    first = row = rows = 0
    for end, size in enumerate(groups, 1):
        rows += size
        if rows * columns >= TASK_CELLS or end == len(groups):
            place = replace(piece.place, first_row=row)
            yield replace(piece, place=place, cells=rows * columns, groups=range(first, end))
            first, row, rows = end, row + rows, 0


def count_buckets(pieces: Sequence[Piece], slots: int) -> int:
    count = math.ceil(sum(piece.cells for piece in pieces) / BUCKET_CELLS)
    return max(count, 1 if slots == 1 else 2 * slots)


def share_out(pieces: Sequence[Piece], slots: int) -> list[list[Piece]]:
    """Neighbouring small files go together, since each task writes to every bucket."""
    most = min(TASK_CELLS, sum(piece.cells for piece in pieces) // (2 * slots)) if slots > 1 else TASK_CELLS
    tasks: list[list[Piece]] = []
    cells = math.inf
    for piece in pieces:
        if cells >= most:
            tasks.append([])
            cells = 0
        tasks[-1].append(piece)
        cells += piece.cells
    return tasks
