"""Rows of words inside a table, and the rows of another table that such a row may be the header of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.cells.labels import as_text
from hcm_monitor.logs.cells.parsed import NO_READING, STATUS
from hcm_monitor.logs.files.usual_rows import Cells, UsualRows
from hcm_monitor.logs.names import some
from hcm_monitor.profile import fold

Mask = npt.NDArray[np.bool_]

_STARTS_WITH_NUMBER = r"^[-+<>]?[.,]?\d"
_FEWEST_NAMES = 2  # of a header; one word is a title


@dataclass(frozen=True)
class StrayRows:
    own_header: pl.Series
    words: pl.Series  # units, descriptions, or another table's header
    other_table: pl.Series


@dataclass(frozen=True)
class _OtherHeader:
    names: list[str]
    columns: Mask  # those that it fills


@dataclass(frozen=True)
class _Batch:
    first_ids: pl.Series
    filled: Mask  # (rows, columns)
    is_data: Mask
    has_reading: Mask


class TableWatch:
    """Follows one file from batch to batch."""

    def __init__(self, own_name: Callable[[str], str] = str) -> None:
        self.usual = UsualRows()
        self.has_looked_closer = False  # some batch was not plainly of wafers alone
        self._own_name = own_name  # of a column that may go by an alias
        self._id_shapes: set[str] = set()  # of the table's own rows
        self._has_rows = False  # since its own header was last seen
        self._other: _OtherHeader | None = None  # while that table's rows go on

    @property
    def is_in_other_table(self) -> bool:
        return self._other is not None

    def find(
        self,
        cells: Cells,
        ids: Cells,
        numbers: Sequence[str],
        may_be_header: pl.Series,
        may_be_data: pl.Series,
    ) -> StrayRows:
        """`ids` are text. The masks leave out clutter of the plainer kinds."""
        id_table = _side_by_side(ids)
        first_ids = id_table.to_series(0)
        is_numbered = _has_cell(id_table, r"\d")
        says_id = id_table.to_series(-1).str.to_lowercase() == [*ids][-1].strip().lower()
        suspects = may_be_header & (~is_numbered | says_id.fill_null(False))
        if self._other is None and not suspects.any():
            self.add_own_rows(first_ids.filter(may_be_data))
            return StrayRows(own_header=suspects, words=suspects, other_table=suspects)

        text = _side_by_side({name: as_text(column, name) for name, column in cells.items()})
        own_header = suspects & self._is_own_header(text, list(cells), suspects)
        wafers_are_numbered = is_numbered.any() or any("0" in shape for shape in self._id_shapes)
        words = suspects & _has_only_words(text) & (says_id.fill_null(False) | wafers_are_numbered)
        readings = text.select(str(at) for at, name in enumerate(cells) if name in numbers or not numbers)
        words &= ~_has_only_gaps(readings)
        batch = _Batch(
            first_ids=first_ids,
            filled=text.select(pl.all().is_not_null()).to_numpy(),
            is_data=(may_be_data & ~own_header & ~words).to_numpy(),
            has_reading=_has_cell(readings, _STARTS_WITH_NUMBER).to_numpy(),
        )
        is_other = np.zeros(text.height, bool)
        start = 0
        for header in (own_header | words).arg_true():
            is_other[self._other_rows(batch, start, header)] = True
            if own_header[header]:
                self._has_rows = False
                self._other = None
            elif self._has_rows and first_ids[header] is not None:
                self._other = _OtherHeader(list(filter(None, text.row(header))), batch.filled[header])
            start = header + 1
        is_other[self._other_rows(batch, start, text.height)] = True
        return StrayRows(own_header=own_header, words=words, other_table=pl.Series(is_other))

    def _is_own_header(self, text: pl.DataFrame, names: Sequence[str], suspects: pl.Series) -> pl.Series:
        fits = suspects
        for column, name in zip(text, names, strict=True):
            if name.strip() and fits.any():
                spellings = column.filter(fits).drop_nulls().unique()
                same = [
                    each
                    for each in spellings
                    if fold(self._own_name(each.lstrip("# "))) == fold(name.lstrip("#"))
                ]
                fits = fits & column.fill_null("").is_in([*same, name.strip()])
        return fits

    def _other_rows(self, batch: _Batch, start: int, end: int) -> npt.NDArray[np.intp]:
        """Of the rows between two headers. A row that is wider than the other table is a wafer again."""
        rows = start + np.flatnonzero(batch.is_data[start:end])
        count = 0
        if other := self._other:
            is_wider = batch.filled[rows][:, ~other.columns].any(axis=1)
            count = int(is_wider.argmax()) if is_wider.any() else len(rows)
            with_readings = rows[:count][batch.has_reading[rows[:count]]]
            if _shapes(batch.first_ids.gather(with_readings)) & self._id_shapes:
                raise HcmError(
                    f"Another header ({some(other.names)}) comes below the first, "
                    "and the rows under it may be wafers whose columns mean something else.",
                    "Put each table in a file of its own; or, if that row is a note, delete it.",
                )
        if count < len(rows):
            self._other = None
            self.add_own_rows(batch.first_ids.gather(rows[count:]))
        return rows[:count]

    def add_own_rows(self, first_ids: pl.Series) -> None:
        self._has_rows |= len(first_ids) > 0
        self._id_shapes |= _shapes(first_ids)


def _shapes(ids: pl.Series) -> set[str]:
    """L0 for L17 and L204."""
    return set(ids.unique().drop_nulls().str.replace_all(r"\d+", "0").unique())


def _side_by_side(cells: Cells) -> pl.DataFrame:
    return pl.DataFrame([column.alias(str(at)) for at, column in enumerate(cells.values())])


def _has_cell(text: pl.DataFrame, pattern: str) -> pl.Series:
    return text.select(pl.any_horizontal(pl.all().str.contains(pattern)).fill_null(False)).to_series()


def _has_only_gaps(readings: pl.DataFrame) -> pl.Series:
    """A dummy wafer has a status or N/A where a header has names."""
    is_gap = (pl.all().str.contains(NO_READING) | pl.all().str.contains(STATUS)).fill_null(True)
    return readings.select(pl.all_horizontal(is_gap)).to_series() & _has_cell(readings, r"\w")


def _has_only_words(text: pl.DataFrame) -> pl.Series:
    words = text.select(pl.sum_horizontal(~pl.all().str.contains(NO_READING))).to_series()
    return (words >= _FEWEST_NAMES) & ~_has_cell(text, _STARTS_WITH_NUMBER)
