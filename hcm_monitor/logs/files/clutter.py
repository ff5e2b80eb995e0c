"""Rows of a text file or sheet that are not data: blanks, units, totals, notes and repeated headers."""

from collections import Counter
from collections.abc import Mapping, Sequence

import polars as pl

from hcm_monitor.logs.cells.labels import as_text
from hcm_monitor.logs.cells.parsed import NO_READING

Cells = Mapping[str, pl.Series]  # by column name

BLANK_ROW = "blank row"
_TOTAL = (
    r"(?i)^(((grand|sub) ?)?totals?|sum|summe|gesamt|mean|average|avg|median|min|max|std\.? ?(dev)?"
    r"|stdev|count|합계|총계|평균|合計|合计|平均):?$|^\S+ total$"
)
_RULED_LINE = r"^([-=_:+ ]{3,}|```\w*)$"
_COMMENT_MARK = r"^(#|//)"
_NUMBER = r"^\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*$"
_NUMBER_OR_BOUND = r"^[-+<>]?[\d.,]+([eE][-+]?\d+)?$"


def find_data_rows(
    cells: Cells, *, ids: Sequence[str], numbers: Sequence[str], may_start_with_units: bool
) -> tuple[pl.Series, Counter[str]]:
    """Which rows to keep, and how many go for each reason. `cells` starts with the file's first column."""
    first = next(iter(cells))
    ids = ids or [first]
    text = {name: as_text(cells[name], name) for name in {first, *ids}}
    first_cell = text[first]
    height = len(first_cell)

    lacks_id = pl.repeat(False, height, eager=True)
    for name in ids:
        lacks_id |= text[name].is_null()
    rest_is_empty = _empty_after_first_cell(cells, ids, height)

    is_total = first_cell.str.contains(_TOTAL) & lacks_id
    for name in ids:
        says_total = text[name].str.contains(_TOTAL)
        is_total |= says_total if len(set(ids)) == 1 else says_total & lacks_id

    lacks_data = lacks_id & ~_has_number(cells, numbers, lacks_id)
    is_sentence = first_cell.str.contains(r"\s") & (rest_is_empty | lacks_data)
    is_comment = first_cell.str.contains(_COMMENT_MARK) & (rest_is_empty | lacks_id)
    is_ruled_line = first_cell.str.contains(_RULED_LINE)

    is_units = pl.repeat(False, height, eager=True)
    if may_start_with_units and _starts_with_units(cells, ids, numbers):
        is_units = pl.int_range(height, eager=True) == 0

    clutter = {  # a row counts under the first reason that fits
        BLANK_ROW: rest_is_empty & first_cell.is_null(),
        "repeated header": text[ids[-1]].str.to_lowercase() == ids[-1].strip().lower(),
        "totals row": is_total,
        "comment or footer": is_sentence | is_ruled_line | is_comment,
        "units row": is_units,
    }
    keep = pl.repeat(True, height, eager=True)
    set_aside = Counter[str]()
    for reason, fits in clutter.items():
        dropped = keep & fits.fill_null(False)
        if dropped.any():
            set_aside[reason] = int(dropped.sum())
            keep &= ~dropped
    return keep, set_aside


def _empty_after_first_cell(cells: Cells, ids: Sequence[str], height: int) -> pl.Series:
    """The ids go first: they are nearly always filled, which spares a look at the other columns."""
    _, *rest = cells
    empty = pl.repeat(True, height, eager=True)
    for name in sorted(rest, key=lambda name: name not in ids):
        if not empty.any():
            break
        empty &= as_text(cells[name], name).is_null()
    return empty


def _has_number(cells: Cells, numbers: Sequence[str], in_doubt: pl.Series) -> pl.Series:
    """Whether each row has a number; not worked out if no row is in doubt."""
    found = pl.repeat(False, len(in_doubt), eager=True)
    if in_doubt.any():
        for name in numbers:
            found |= cells[name].cast(pl.String).str.contains(_NUMBER).fill_null(False)
    return found


def _starts_with_units(cells: Cells, ids: Sequence[str], numbers: Sequence[str]) -> bool:
    """Words but no number under the numeric headers, and nothing like an id."""
    units = pl.Series([_top_cell(cells[name]).strip() for name in numbers], dtype=pl.String)
    id_text = "".join(_top_cell(cells[name]) for name in ids).strip(" -")
    if units.str.contains(_NUMBER_OR_BOUND).any() or any(character.isdigit() for character in id_text):
        return False
    if id_text:
        return not units.str.contains(NO_READING).all()
    return (units != "").any()


def _top_cell(column: pl.Series) -> str:
    return str(column[0] or "")
