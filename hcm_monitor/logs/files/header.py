"""Which of a sheet's first rows is the header."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.column_roles import ColumnRoles
from hcm_monitor.profile import fold

Row = Sequence[str]

SAMPLE_ROWS = 300  # the header is looked for among these
MIN_HEADER_SHARE = 0.8  # of a data row's cells; a title is shorter, and a header may leave a few unnamed
MIN_REPEATED_LABELS = 3  # fewer can recur by chance
_NUMBER_OR_TIME = re.compile(r"\s*[-+]?[\d.,]*\d[\d.,:/\- T]*([eE][-+]?\d+)?\s*")


@dataclass(frozen=True)
class HeaderRow:
    position: int
    score: int  # 0 without the wafer id; with it, 1 and a point for each name that the profile knows


def find_header(rows: Sequence[Row], roles: ColumnRoles | None) -> HeaderRow:
    if roles is not None:
        with_id = [
            HeaderRow(position, score=1 + roles.count_known(row))
            for position, row in enumerate(rows)
            if roles.has_wafer_id(row)
        ]
        if with_id:
            return max(with_id, key=lambda header: header.score)
    return HeaderRow(_above_the_data(rows), score=0)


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


def without_long_titles(rows: Sequence[Row]) -> list[Row]:
    """Split at its spaces, a title may have more words than the header below it."""
    width = max(map(len, rows[len(rows) // 2 :]))
    fitting = [at for at, row in enumerate(rows) if len(row) == width]
    if has_number(rows[fitting[0]]):
        return list(rows)
    return [[] if at < fitting[0] and len(row) > width else row for at, row in enumerate(rows)]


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
