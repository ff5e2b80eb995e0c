"""Cells to numbers. The decimal mark is decided for a column, never for a cell."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
import polars as pl

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.logs.cells.durations import duration_seconds
from hcm_monitor.logs.cells.labels import EXCEL_QUOTED, as_text
from hcm_monitor.logs.cells.parsed import NO_READING, Parsed

OVERLOAD = 1e30  # instruments report "out of range" as 9.9e37
MICROS_PER_SECOND = 1e6
_EXPONENT = r"([eE][+-]?\d+)?"
# A number with each decimal mark, and perhaps the other mark between its thousands.
_NUMBER_WITH = {
    ".": rf"^[+-]?((\d+|[1-9]\d{{0,2}}(,\d{{2,3}})*,\d{{3}})(\.\d*)?|\.\d+){_EXPONENT}$",
    ",": rf"^[+-]?((\d+|[1-9]\d{{0,2}}(\.\d{{3}})+)(,\d*)?|,\d+){_EXPONENT}$",
}
_AMBIGUOUS = rf"^[+-]?[1-9]\d{{0,2}}[.,]\d{{3}}{_EXPONENT}$"  # 1,234 or 1.234
_SPACED_THOUSANDS = r"^[+-]?\d{1,3}([ '’]\d{3})+([.,]\d*)?$"  # 1 234,5 or 1'234.5
_ACCOUNTANTS_MINUS = r"^([\d.,]+)-$|^\(([\d.,]+)\)$"  # 12- or (12)


class NumberReader:
    """Reads the batches of one file, and remembers the decimal marks that it has seen."""

    def __init__(
        self, stated_mark: str | None, *, text_file: bool, known_to_be_numbers: bool = False
    ) -> None:
        """Only where columns are `known_to_be_numbers` is 08:30:00 a duration, and no time of day."""
        self.known_to_be_numbers = known_to_be_numbers
        self.stated_mark = stated_mark
        self.text_file = text_file
        self.marks: dict[str, str] = {}  # by column

    def read(self, columns: Mapping[str, pl.Series]) -> dict[str, Parsed]:
        """Columns are read together, since one's decimal mark can decide another's."""
        text = {name: as_text(cells, name) for name, cells in columns.items() if not _is_numeric(cells, name)}
        cast = {name: cells.cast(pl.Float64, strict=False) for name, cells in text.items()}
        cast_failed = [name for name in text if cast[name].null_count() > text[name].null_count()]
        to_parse = {name: _tidy(text[name]) for name in cast_failed}
        if self._has_commas(to_parse.values()):
            to_parse = text | to_parse  # 1.234 casts well, but may now mean 1234
            for name, cells in to_parse.items():
                self._learn_mark(name, cells)

        none_unreadable = pl.Series(dtype=pl.String)
        parsed = {}
        for name, cells in columns.items():
            if name in to_parse:
                mark = self._choose_mark(name, to_parse[name])
                parsed[name] = _parse(to_parse[name], mark, self.known_to_be_numbers)
            elif name in cast:
                parsed[name] = Parsed(cast[name], none_unreadable)
            else:
                parsed[name] = Parsed(_as_float(cells), none_unreadable)
        return parsed

    def read_one(self, cells: pl.Series, name: str) -> Parsed:
        return self.read({name: cells})[name]

    def _has_commas(self, columns: Iterable[pl.Series]) -> bool:
        if self.stated_mark == "," or "," in self.marks.values():
            return True
        return any(_has_comma(cells) for cells in columns)

    def _learn_mark(self, name: str, cells: pl.Series) -> None:
        """A cell that is a number with only one of the marks proves that mark."""
        fits_point = cells.str.contains(_NUMBER_WITH["."])
        fits_comma = cells.str.contains(_NUMBER_WITH[","])
        proofs = {
            ".": cells.filter(fits_point & ~fits_comma),
            ",": cells.filter(fits_comma & ~fits_point),
        }
        proven = [mark for mark, proof in proofs.items() if len(proof) or self.marks.get(name) == mark]
        if len(proven) > 1:
            examples = " and ".join(repr(proof[0]) for proof in proofs.values() if len(proof))
            cause = f"Column {name!r} mixes decimal points and commas ({examples})."
            raise HcmError(cause, "Write all of its numbers in one way.")
        if proven:
            self.marks[name] = proven[0]

    def _choose_mark(self, name: str, cells: pl.Series) -> str:
        if not self.text_file and not _has_comma(cells):
            return "."  # a workbook's own numbers, whatever its language
        if known := self.marks.get(name, self.stated_mark):
            return known
        ambiguous = cells.filter(cells.str.contains(_AMBIGUOUS))
        if ambiguous.is_empty():
            return "."
        marks_elsewhere = set(self.marks.values())
        with_comma = ambiguous.str.contains(",")
        if with_comma.all() and len(marks_elsewhere) == 1:
            return marks_elsewhere.pop()
        if not with_comma.any() and "," not in marks_elsewhere:
            return "."
        example = ambiguous[0]
        raise SettingError(
            f"Column {name!r} has numbers like {example!r}, whose mark may be for decimals or thousands.",
            'State it in the profile: `files: {decimal: ","}` or `files: {decimal: "."}`.',
        )


def without_sentinels(numbers: pl.Series, sentinels: Sequence[float] = ()) -> pl.Series:
    """Null for NaN, infinities, overloads and the values that mean "no reading"."""
    if _are_all_readings(numbers, sentinels):
        return numbers
    values = numbers.to_numpy()
    absent = ~(np.abs(values) < OVERLOAD)  # true for NaN too
    for sentinel in sentinels:
        absent |= values == sentinel
        absent |= values == _as_stored_in_float32(sentinel)
    if np.count_nonzero(absent) == numbers.null_count():
        return numbers
    return pl.Series(numbers.name, np.where(absent, np.nan, values), nan_to_null=True)


def _are_all_readings(numbers: pl.Series, sentinels: Sequence[float]) -> bool:
    """Going by their range alone, which copies nothing."""
    lowest = numbers.min()
    highest = numbers.max()
    if not isinstance(lowest, float) or not isinstance(highest, float):
        return True  # every cell is empty
    for sentinel in sentinels:
        if lowest <= sentinel <= highest or lowest <= _as_stored_in_float32(sentinel) <= highest:
            return False
    return lowest > -OVERLOAD and highest < OVERLOAD and not math.isnan(numbers.sum())  # min skips NaN


@lru_cache
def _as_stored_in_float32(number: float) -> float:
    within_range = min(max(number, -OVERLOAD), OVERLOAD)
    return float(np.float32(within_range))


def _is_numeric(cells: pl.Series, name: str) -> bool:
    dtype = cells.dtype
    if dtype.is_temporal() and dtype != pl.Duration:
        raise HcmError(f"Column {name!r} holds times, not numbers.", "Make it columns.time, or leave it out.")
    return dtype.is_numeric() or dtype in (pl.Boolean, pl.Null, pl.Duration)


def _as_float(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.Float64:
        return cells
    if cells.dtype == pl.Duration:
        return cells.dt.total_microseconds() / MICROS_PER_SECOND
    return cells.cast(pl.Float64)


def _has_comma(text: pl.Series) -> bool:
    return text.str.contains(",", literal=True).any()


def _tidy(text: pl.Series) -> pl.Series:
    """Undo what spreadsheets and typists do to a number without changing its meaning."""
    text = text.str.normalize("NFKC")
    text = text.str.replace(EXCEL_QUOTED, "$1")
    text = text.str.replace(r"^'", "")
    text = text.str.replace_all("[−–]", "-")
    text = text.str.replace(_ACCOUNTANTS_MINUS, "-$1$2")
    is_spaced = text.str.contains(_SPACED_THOUSANDS).fill_null(False)
    text = text.str.replace_all("[ '’]", "").zip_with(is_spaced, text)
    text = text.str.replace(r"(?i)^true$", "1")
    return text.str.replace(r"(?i)^false$", "0")


def _parse(text: pl.Series, decimal_mark: str, known_to_be_numbers: bool) -> Parsed:
    thousands_mark = "." if decimal_mark == "," else ","
    digits = text.str.replace_all(thousands_mark, "", literal=True).str.replace(",", ".")
    well_formed = text.str.contains(_NUMBER_WITH[decimal_mark])
    numbers = digits.cast(pl.Float64, strict=False).set(~well_formed, None)
    if text.str.contains(":", literal=True).any():
        numbers = numbers.fill_null(duration_seconds(text, needs_days=not known_to_be_numbers))
    unreadable = text.filter(numbers.is_null() & ~text.str.contains(NO_READING))
    return Parsed(numbers, unreadable)
