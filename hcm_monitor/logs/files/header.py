"""Which of a sheet's first rows is the header."""

import re
from collections.abc import Sequence

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.shapes.layout import Wanted
from hcm_monitor.profile import fold

SAMPLE_ROWS = 300
Row = Sequence[str]
_DATA = re.compile(r"\s*[-+]?[\d.,]*\d[\d.,:/\- T]*([eE][-+]?\d+)?\s*")


def find_header(rows: Sequence[Row], wanted: Wanted | None) -> tuple[int, int]:
    """The header's position, and how many of the profile's names it has if the wafer id is among them."""
    if wanted is not None:
        named = [(wanted.count_names(row), -at) for at, row in enumerate(rows) if wanted.has_id(row)]
        if named:
            return -max(named)[1], max(named)[0]
    return _above_the_data(rows), 0


def _above_the_data(rows: Sequence[Row]) -> int:
    """Of the rows of words just above the first full row with numbers, the one with the most names."""
    filled = [[cell for cell in row if cell.strip()] for row in rows]
    numbers = [sum(bool(_DATA.fullmatch(cell)) for cell in row) for row in filled]
    widths = sorted(len(row) for row, count in zip(filled, numbers, strict=True) if count)
    usual = widths[len(widths) // 2] if widths else 0
    words: list[int] = []
    for at, row in enumerate(filled):
        if row and not numbers[at]:
            words.append(at)
        elif (
            row
            and words
            and max(len(filled[above]) for above in words) >= 0.8 * usual
            and 2 * len(row) > usual
        ):
            break
        elif row:
            words = []
    return max(words, key=lambda at: len(set(filled[at])), default=0)


def check_single_table(rows: Sequence[Row], header: int) -> None:
    """Refuse a report that repeats a block of labels and readings, as many gauges write for each wafer."""
    again = next((at for at in range(header + 1, len(rows)) if rows[at] == rows[header]), None)
    if again is None:
        return
    before = {fold(row[0]) for row in rows[:header] if row} - {""}
    between = {fold(row[0]) for row in rows[header + 1 : again] if row}
    if len(before & between) >= 3:
        raise HcmError(
            "This is not a table: it repeats a block of labels and readings, probably one for each wafer.",
            "Export one row per wafer or per site, under a single header, with the wafer id in a column.",
        )


def header_names(row: Row) -> list[str]:
    names = [cell.strip().strip("\ufeff\u200b") for cell in row]
    return [name.removeprefix("#").strip() if at == 0 and name[1:] else name for at, name in enumerate(names)]
