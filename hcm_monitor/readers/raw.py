"""A table as a file holds it, before the profile gives its columns a meaning; and where its header is."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median_high
from typing import Literal

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import fold
from hcm_monitor.readers.cells import as_text
from hcm_monitor.readers.names import MAX_COLUMNS, ColumnRoles, name_by_position

Format = Literal["parquet", "workbook", "text"]  # a frame in memory counts as Parquet
Row = Sequence[str]

BATCH_CELLS = 1_000_000  # 8 MB of numbers
MIN_BATCH_ROWS = 100  # fewer would spend their time on the work that each batch needs
MIN_BATCH_WIDTH = 8  # a narrower table still gains columns for its ids
_FRESH_SECONDS = 5
OVERFLOW = "overflow"  # a batch's extra column: true where a line has more cells than the header
AFTER_GAP = "after gap"  # likewise: true where empty lines, which give no row, come before it
MOST_GAPS = 2  # in a batch; more are the layout of one table, and do not end it

SAMPLE_ROWS = 300  # the header is looked for among these
MIN_HEADER_SHARE = 0.8  # of a data row's cells; a title is shorter, and a header may leave a few unnamed
MIN_REPEATED_LABELS = 3  # fewer can recur by chance
_NUMBER_OR_TIME = re.compile(r"\s*[-+]?[\d.,]*\d[\d.,:/\- T]*([eE][-+]?\d+)?\s*")


class IncompleteFileError(HcmError):
    """The file is empty or cut short, as it is while a tool still writes it."""


def incomplete(cause: str) -> IncompleteFileError:
    return IncompleteFileError(cause, "Wait until it is written, export it again, or move it away.")


@dataclass(frozen=True)
class RawTable:
    """`batches(positions)` yields those columns of the header, each named by its position as text."""

    header: list[str]
    batches: Callable[[Sequence[int]], Iterator[pl.DataFrame]]
    format: Format
    encodings: tuple[str, ...] = ()  # more than one if the bytes fit several and nothing tells which
    notes: list[str] = field(default_factory=list)  # grows as the batches are read
    sheet: str | None = None  # if the workbook has several

    def __post_init__(self) -> None:
        check_width(len(self.header))

    @property
    def may_have_clutter(self) -> bool:
        """Whether some rows may be units, totals or notes instead of data."""
        return self.format in ("text", "workbook")


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        cause = f"There are {columns:,} columns; the limit is {MAX_COLUMNS:,}."
        raise HcmError(cause, "Export fewer, and check that wafers are in rows.")


def is_fresh(path: Path) -> bool:
    """Say whether a file changed so lately that it may still be growing."""
    return abs(time.time() - path.stat().st_mtime) < _FRESH_SECONDS


def batch_rows(columns: int) -> int:
    return max(BATCH_CELLS // max(columns, MIN_BATCH_WIDTH), MIN_BATCH_ROWS)


def frame_table(frame: pl.DataFrame) -> RawTable:
    def batches(positions: Sequence[int]) -> Iterator[pl.DataFrame]:
        numbered = frame.clone()
        numbered.columns = [str(position) for position in range(frame.width)]
        chosen = numbered[:, [str(position) for position in positions]]
        yield from chosen.iter_slices(batch_rows(len(positions)))

    return RawTable(frame.columns, batches, format="parquet")


@dataclass(frozen=True)
class HeaderRow:
    position: int
    score: int  # 0 without the wafer id; with it, 1 and a point for each name that the profile knows


def find_header(rows: Sequence[Row], roles: ColumnRoles | None) -> HeaderRow:
    """Find the row with the wafer id and the most of the profile's names, or else the one above the data."""
    with_id = [
        HeaderRow(position, score=1 + roles.count_known(row))
        for position, row in enumerate(rows)
        if roles and roles.has_wafer_id(row)
    ]
    return max(with_id, key=lambda header: header.score) if with_id else HeaderRow(_above_the_data(rows), 0)


def _above_the_data(rows: Sequence[Row]) -> int:
    """Of the rows of words just above the first full row with numbers, the one with the most names."""
    filled = [[cell for cell in row if cell.strip()] for row in rows]
    data_widths = [len(row) for row in filled if has_number(row)]
    usual_width = median_high(data_widths) if data_widths else 0

    word_rows: list[int] = []
    for position, row in enumerate(filled):
        if not row:
            continue
        if not has_number(row):
            word_rows.append(position)
            continue
        is_full = len(row) > usual_width / 2
        has_header = any(len(filled[above]) >= MIN_HEADER_SHARE * usual_width for above in word_rows)
        if is_full and has_header:
            break
        word_rows = []

    def likelihood(position: int) -> tuple[int, int]:
        blank_rows_above = filled[:position].count([])  # a title stands apart, and units do not
        return len(set(filled[position])), blank_rows_above

    return max(word_rows, key=likelihood, default=0)


def has_number(row: Row) -> bool:
    return any(_NUMBER_OR_TIME.fullmatch(cell) for cell in row)


def check_single_table(rows: Sequence[Row], header_position: int) -> None:
    """Refuse a report that repeats a block of labels and readings, as many gauges write for each wafer."""
    header = rows[header_position]
    below = rows[header_position + 1 :]
    if header not in below:
        return
    labels_above = _first_cells(rows[:header_position])
    labels_before_repeat = _first_cells(below[: below.index(header)])
    if len(labels_above & labels_before_repeat) >= MIN_REPEATED_LABELS:
        raise HcmError(
            "This is not a table: it repeats a block of labels and readings, probably one for each wafer.",
            "Export one row per wafer or per site, under a single header, with the wafer id in a column.",
        )


def _first_cells(rows: Sequence[Row]) -> set[str]:
    return {fold(row[0]) for row in rows if row} - {""}


def header_names(row: Row) -> list[str]:
    names = [cell.strip().strip("\ufeff\u200b") for cell in row]
    if names and len(names[0]) > 1:  # some tools write the header as a comment, but a lone # is a name
        names[0] = names[0].removeprefix("#").strip()
    return names


def with_own_names(table: RawTable, roles: ColumnRoles) -> RawTable:
    """Rename the columns that go by an alias.

    A file with both names, as an export across a rename has, gives each row's first value.
    """
    header = [roles.own_name(name) for name in table.header]
    for position, name in enumerate(header):
        if not name.strip() and name_by_position(position) in roles.labels:
            header[position] = name_by_position(position)
    if header == table.header:
        return table
    renamed = [position for position, name in enumerate(table.header) if header[position] != name]
    first_position = {fold(name): position for position, name in enumerate(table.header)}
    fallbacks = defaultdict(list)
    for position in renamed:
        first = first_position.setdefault(fold(header[position]), position)
        if first != position:
            fallbacks[first].append(position)
            header[position] = ""  # a column with no name is never read

    def batches(positions: Sequence[int]) -> Iterator[pl.DataFrame]:
        extra = [other for position in positions for other in fallbacks.get(position, [])]
        for batch in table.batches(sorted({*positions, *extra})):
            for position in fallbacks.keys() & set(positions):
                columns = [batch[str(each)] for each in (position, *fallbacks[position])]
                batch = batch.with_columns(_first_value(columns, header[position]))
            yield batch

    return replace(table, header=header, batches=batches)


def _first_value(columns: list[pl.Series], name: str) -> pl.Series:
    if all(column.dtype.is_numeric() or column.dtype == pl.Null for column in columns):
        columns = [column.fill_nan(None) if column.dtype.is_float() else column for column in columns]
    elif not all(column.dtype.is_temporal() for column in columns):
        columns = [as_text(column, name) for column in columns]
    return pl.select(pl.coalesce(columns)).to_series().alias(columns[0].name)
