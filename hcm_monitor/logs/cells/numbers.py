"""Cells to numbers. The decimal mark is decided for a column, never for a cell."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.cells.labels import as_text
from hcm_monitor.logs.files.raw import Format

OVERLOAD = 1e30  # instruments report "out of range" as 9.9e37
NO_READING = (
    r"(?i)^(|n\.?/?a\.?|#n/?a|<na>|-?nan|nat|null|none|nil|missing|no data|\\n|[-–—?.]+|[+-]?inf(inity)?"
    r"|#(div/0!|value!|ref!|name\?|num!|null!))$"
)
_EXPONENT = r"([eE][+-]?\d+)?"
_WRITTEN = {
    ".": rf"^[+-]?((\d+|[1-9]\d{{0,2}}(,\d{{2,3}})*,\d{{3}})(\.\d*)?|\.\d+){_EXPONENT}$",
    ",": rf"^[+-]?((\d+|[1-9]\d{{0,2}}(\.\d{{3}})+)(,\d*)?|,\d+){_EXPONENT}$",
}


class NumberReader:
    """Reads the batches of one file, and remembers the decimal marks that it has seen."""

    def __init__(self, stated: str | None, kind: Format) -> None:
        self.stated, self.kind = stated, kind
        self.marks: dict[str, str] = {}

    def read(self, columns: Mapping[str, pl.Series]) -> dict[str, tuple[pl.Series, pl.Series]]:
        """For each column its numbers, and the cells that hold something else."""
        text = {name: as_text(cells, name) for name, cells in columns.items() if not _is_number(cells, name)}
        plain = {name: cells.cast(pl.Float64, strict=False) for name, cells in text.items()}
        odd = {name: _tidy(text[name]) for name in text if plain[name].null_count() > text[name].null_count()}
        commas = self.stated == "," or "," in self.marks.values()
        if commas or any(cells.str.contains(",", literal=True).any() for cells in odd.values()):
            odd = text | odd
            for name, cells in odd.items():
                self._learn(name, cells)
        nothing = pl.Series(dtype=pl.String)
        return {
            name: _parse(odd[name], self._mark(name, odd[name]))
            if name in odd
            else (plain[name] if name in plain else _widen(cells), nothing)
            for name, cells in columns.items()
        }

    def _learn(self, name: str, cells: pl.Series) -> None:
        point, comma = (cells.str.contains(_WRITTEN[mark]) for mark in ".,")
        proof = {".": cells.filter(point & ~comma), ",": cells.filter(comma & ~point)}
        marks = [mark for mark in proof if len(proof[mark]) or self.marks.get(name) == mark]
        if len(marks) == 2:
            example = " and ".join(repr(found[0]) for found in proof.values() if len(found))
            cause = f"Column {name!r} mixes decimal points and commas ({example})."
            raise HcmError(cause, "Write all of its numbers in one way.")
        if marks:
            self.marks[name] = marks[0]

    def _mark(self, name: str, cells: pl.Series) -> str:
        if self.kind != "text" and not cells.str.contains(",", literal=True).any():
            return "."  # a workbook's own numbers, whatever its language
        if mark := self.marks.get(name, self.stated):
            return mark
        unsure = cells.filter(cells.str.contains(r"^[+-]?[1-9]\d{0,2}[.,]\d{3}" + _EXPONENT + "$"))
        if unsure.is_empty():
            return "."
        others = set(self.marks.values())
        if unsure.str.contains(",").all() and len(others) == 1:
            return others.pop()
        if not unsure.str.contains(",").any() and "," not in others:
            return "."
        raise HcmError(
            f"Column {name!r} has numbers like {unsure[0]!r}, whose mark may be for decimals or thousands.",
            'State it in the profile: `files: {decimal: ","}` or `files: {decimal: "."}`.',
        )


def without_sentinels(numbers: pl.Series, sentinels: Sequence[float]) -> pl.Series:
    """Null for NaN, infinities, overloads and the values that mean "no reading"."""
    values = numbers.to_numpy()
    absent = ~(np.abs(values) < OVERLOAD)
    for sentinel in sentinels:
        absent |= (values == sentinel) | (
            values == float(np.float32(min(max(sentinel, -OVERLOAD), OVERLOAD)))
        )
    if np.count_nonzero(absent) == numbers.null_count():
        return numbers
    return pl.Series(numbers.name, np.where(absent, np.nan, values), nan_to_null=True)


def _is_number(cells: pl.Series, name: str) -> bool:
    kind = cells.dtype
    if kind.is_temporal() and kind != pl.Duration:
        raise HcmError(f"Column {name!r} holds times, not numbers.", "Make it columns.time, or leave it out.")
    return kind.is_numeric() or kind in (pl.Boolean, pl.Null, pl.Duration)


def _widen(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.Float64:
        return cells
    return cells.dt.total_microseconds() / 1e6 if cells.dtype == pl.Duration else cells.cast(pl.Float64)


def _tidy(text: pl.Series) -> pl.Series:
    """Undo what spreadsheets and typists do to a number without changing its meaning."""
    text = text.str.normalize("NFKC").str.replace(r'^="(.*)"$', "$1").str.replace(r"^'", "")
    text = text.str.replace_all("[−–]", "-").str.replace(r"^([\d.,]+)-$|^\(([\d.,]+)\)$", "-$1$2")
    grouped = text.str.contains(r"^[+-]?\d{1,3}([ '’]\d{3})+([.,]\d*)?$").fill_null(False)
    text = text.str.replace_all("[ '’]", "").zip_with(grouped, text)
    return text.str.replace(r"(?i)^true$", "1").str.replace(r"(?i)^false$", "0")


def _parse(text: pl.Series, mark: str) -> tuple[pl.Series, pl.Series]:
    digits = text.str.replace_all("." if mark == "," else ",", "", literal=True).str.replace(",", ".")
    numbers = digits.cast(pl.Float64, strict=False).set(~text.str.contains(_WRITTEN[mark]), None)
    return numbers, text.filter(numbers.is_null() & ~text.str.contains(NO_READING))
