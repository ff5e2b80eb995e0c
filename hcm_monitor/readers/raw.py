"""A table as a file holds it, before the profile gives its columns a meaning; and where its header is."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import islice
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

SAMPLE_ROWS = 300  # the header is looked for among these first
MAX_HEADER_ROW = 5000
FILLER = "-"  # in a cell that holds nothing
MIN_ROWS_BELOW_PREAMBLE = 5  # fewer may be a summary below the table
MIN_HEADER_SHARE = 0.8  # of a data row's cells; a title is shorter, and a header may leave a few unnamed
MIN_REPEATED_LABELS = 3  # fewer can recur by chance
_NUMBER_OR_TIME = re.compile(r"\s*[-+]?[\d.,]*\d[\d.,:/\- T]*([eE][-+]?\d+)?\s*")
_DIGIT = re.compile(r"\d")
_KEY = re.compile(r"\D*$|\D{4}")  # of a setting; an id has a digit sooner
_WAFER = re.compile(r"(?i)wafer|slot")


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
    has_data: bool = True  # False if nothing shows it to be a header
    is_certain: bool = False  # it has several of the profile's names, where a legend has one in each row


def search_depth(has_readings: Iterable[bool]) -> int:
    """Count the rows to search if the first ones leave a doubt: well past the last that may be a header."""
    of_words = [at for at, has_any in enumerate(islice(has_readings, MAX_HEADER_ROW)) if not has_any]
    return max(of_words, default=0) + SAMPLE_ROWS


def no_header() -> HcmError:
    cause = f"No header was found in the first {MAX_HEADER_ROW:,} rows, or the first 1 MB of text."
    return HcmError(cause, "Delete what stands above the table.")


def find_header(rows: Sequence[Row], roles: ColumnRoles | None) -> HeaderRow:
    """Find the row with the wafer id and the most of the profile's names, or else the one above the data."""
    rows_above_limit = list(enumerate(rows[:MAX_HEADER_ROW]))
    if roles and (ids := roles.wafer_ids_among({cell for _, row in rows_above_limit for cell in row})):
        with_id = [at for at, row in rows_above_limit if not ids.isdisjoint(row)]
        known = {at: roles.count_known(rows[at]) for at in with_id}
        position = max(known, key=known.__getitem__)
        # A table that gains a column further down begins at its first header, or its rows would be lost.
        narrower = (at for at in with_id if known[at] > 1 and set(rows[at]) <= set(rows[position]))
        position = next((at for at in narrower if any(map(has_number, rows[at:position]))), position)
        return HeaderRow(position, score=1 + known[position], is_certain=known[position] > 1)
    header = _above_the_data(rows)
    if roles is None:
        return header
    # The wafer's id may be in the file's path.
    named = [at for at, row in rows_above_limit if not has_number(row) and roles.has_readings(row)]
    known = {at: roles.count_known(rows[at]) for at in (header.position, *named)}
    position = max(known, key=known.__getitem__)
    return HeaderRow(position, 0, is_certain=known[position] > 1) if position in named else header


@dataclass
class _Block:
    """Rows with numbers, under a row of words that may be their header."""

    position: int  # of that row
    names: set[str]
    stands_apart: bool  # below an empty row
    is_in_legend: bool  # its names are listed down a column
    rows: list[Row] = field(default_factory=list)

    def goes_on_in(self, later: "_Block") -> bool:
        """Tell whether only a note or a repeat of the header comes between the two."""
        if len(self.names & later.names) > len(later.names) / 2:
            return True
        is_alike = _digit_places(self.rows[-1]) == _digit_places(later.rows[0])
        return is_alike and not (later.stands_apart or later.is_in_legend)

    def is_preamble_of(self, later: "_Block") -> bool:
        """Tell a legend or a list of settings from a table that has a summary or details below it."""
        if later.is_in_legend:
            return not self.is_in_legend
        is_wider = len(later.names) > len(self.names)
        if is_wider and self.numbers_per_row() == 1 and all(_KEY.match(row[0]) for row in self.rows):
            return len(later.rows) >= min(MIN_ROWS_BELOW_PREAMBLE, len(self.rows))
        if self.names_wafers() != later.names_wafers():
            return later.names_wafers() and len(later.rows) > len(self.rows)
        is_much_larger = len(later.rows) * len(later.names) > 2 * len(self.rows) * len(self.names)
        is_as_full = len(later.names) >= len(self.names) or later.numbers_per_row() >= self.numbers_per_row()
        return is_much_larger and is_as_full

    def names_wafers(self) -> bool:
        return any(map(_WAFER.search, self.names))

    def numbers_per_row(self) -> int:
        first_rows = self.rows[:MIN_ROWS_BELOW_PREAMBLE]
        return median_high(sum(has_number([cell]) for cell in row) for row in first_rows)


def _digit_places(row: Row) -> tuple[int, ...]:
    return tuple(place for place, cell in enumerate(row) if _DIGIT.search(cell))


def _above_the_data(rows: Sequence[Row]) -> HeaderRow:
    """Find the header of the first block of numbers that is no preamble of a later one."""
    filled = [[cell for cell in row if cell.strip() not in ("", FILLER)] for row in rows]
    has_numbers = list(map(has_number, filled))
    data_widths = [len(row) for row, is_data in zip(filled, has_numbers, strict=True) if is_data]
    usual_width = median_high(data_widths) if data_widths else 0
    legends = [{row[place] for row in filled if len(row) > place} for place in (0, 1)]

    def block_under(word_rows: list[int], width: int) -> _Block:
        blocks = {}
        breaks = 0  # a title stands apart from the header, and units do not
        for at in word_rows:
            names = set(filled[at])
            stands_apart = at > 0 and not filled[at - 1]
            breaks += stands_apart or len(filled[at - 1]) < MIN_HEADER_SHARE * width
            listed = max(len(names & legend) for legend in legends)
            is_in_legend = listed > 1 and listed >= MIN_HEADER_SHARE * max(len(names), width)
            likelihood = (is_in_legend, min(len(names), width), breaks, len(names), -at)
            blocks[likelihood] = _Block(at, names, stands_apart, is_in_legend)
        return blocks[max(blocks)]

    blocks: list[_Block] = []
    word_rows: list[int] = []
    for position, row in enumerate(filled):
        if not has_numbers[position]:
            word_rows += [position] if row and position < MAX_HEADER_ROW else []
            continue
        width = len(row) if blocks else usual_width  # the usual row may be a preamble's
        is_full = len(row) > (1 if blocks else usual_width / 2)
        if is_full and any(len(filled[above]) >= MIN_HEADER_SHARE * width for above in word_rows):
            block = block_under(word_rows, max(len(row), width))
            block.rows.append(rows[position])
            if not (blocks and blocks[-1].goes_on_in(block)):
                blocks.append(block)
        elif is_full and blocks and len(blocks[-1].names) >= MIN_HEADER_SHARE * len(row):
            blocks[-1].rows.append(rows[position])
        word_rows = []
    if not blocks:
        position = block_under(word_rows, max(map(len, filled))).position if word_rows else 0
        return HeaderRow(position, 0, has_data=False)
    table = reduce(lambda table, later: later if table.is_preamble_of(later) else table, blocks)
    return HeaderRow(table.position, 0)


def has_number(row: Row) -> bool:
    return any(_NUMBER_OR_TIME.fullmatch(cell) for cell in row)


def check_single_table(rows: Sequence[Row], header_position: int) -> None:
    """Refuse a report that repeats a block of labels and readings, as many gauges write for each wafer."""
    header = rows[header_position]
    below = rows[header_position + 1 : header_position + SAMPLE_ROWS]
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
