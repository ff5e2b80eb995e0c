"""Read a column's cells as labels (ids, context values, steps and classes) or as numbers."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.profile import Derived, Limits, fold
from hcm_monitor.profile.forms import plainly_spaced
from hcm_monitor.readers.frames import distinct

Spellings = Mapping[str, Sequence[str]]  # the known values of each context column

# Such as #DIV/0!, #SPILL! or #WERT!, in any language; and ####, from a column that was too narrow.
_SPREADSHEET_ERROR = r"#[^\s#]+[!?]|#(n/?[adv]|getting_data)|##+|err:\d{3}"
# How tools, spreadsheets and people write that there is no reading. Such a cell is missing, not unreadable.
NO_READING = (
    r"(?i)^(|n\.?/?a\.?|<na>|-?nan|nat|null|none|nil|missing|no data|\\n|[-–—?.]+|[+-]?inf(inity)?"
    rf"|{_SPREADSHEET_ERROR}|-?1\.#(inf|ind|qnan)0*)$"
)
# What a historian or an OPC server writes in place of a reading. Such a cell is missing too, but is counted.
STATUS = (
    r"(?i)^[\[(]-\d+[\])] ?\p{L}|^-\d+:? \p{L}+ \p{L}+ \p{L}|^0x[48][0-9a-f]{7}$|^e(rr)?[ -]?\d+$"
    r"|^(bad|uncertain|err|invalid|shutdown|configure|pt created|scan off|intf shut|arc off-line)"
    r"|no (good )?(data|sample|result)|time ?out|(comm|calc|i/o|sensor) (fail|err|fault)"
    r"|(over|under|out of) ?(range|serv)|not connect"
)
_EXCEL_QUOTED = r'^="(.*)"$'  # how an export keeps Excel from dropping leading zeros
_PADDING = " \0\t\r\n\u00a0\u202f\u3000\u200b\ufeff"

_NO_LABEL = ["", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "\\N"]
_BOOLEANS = {"TRUE": "true", "True": "true", "FALSE": "false", "False": "false"}
_PLAIN_WORDS = re.compile(r"[\w./+-]+(?: [\w./+-]+)*(?<!\.0)", re.ASCII)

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

WITH_DAYS = r"^\d+ days?,? "  # 1 days 01:30:00, as pandas writes them and as a workbook's are given
EXCEL_DAY_ZERO = r"^1899-12-3[01] "  # a workbook's h:mm:ss comes with this date
_DURATION = r"^(?:(?<days>\d+) days?,? )?(?<hours>\d+):(?<minutes>[0-5]\d):(?<seconds>[0-5]\d(?:[.,]\d+)?)$"
_SECONDS_PER = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


@dataclass(frozen=True)
class Parsed:
    """A column read as numbers or times, and the text of the cells that hold something else."""

    values: pl.Series  # one per cell; null where it is empty or unreadable
    unreadable: pl.Series = field(default_factory=lambda: pl.Series(dtype=pl.String))


def as_text(cells: pl.Series, name: str) -> pl.Series:
    """Give stripped text, with null for an empty cell."""
    if cells.dtype.is_nested() or cells.dtype == pl.Object:
        cause = f"Column {name!r} holds lists or objects."
        raise HcmError(cause, "Export one value per cell, or leave it out.")
    try:
        text = cells.cast(pl.String).str.strip_chars(_PADDING)
    except pl.exceptions.PolarsError:
        raise HcmError(f"Column {name!r} cannot be read as text.", "Export it as UTF-8 text.") from None
    return text.set(text == "", None)


def to_labels(cells: pl.Series, name: str) -> pl.Series:
    """Give text in which 7, 7.0 and "7" agree, while 007 and 12345.10 stay as they are."""
    if cells.dtype.is_integer() or (cells.dtype == pl.String and _are_standard(cells)):
        return cells.cast(pl.String)
    if cells.dtype.is_float():
        whole = cells.cast(pl.Int64, strict=False)
        is_whole = (whole == cells).fill_null(False)
        return whole.cast(pl.String).zip_with(is_whole, cells.fill_nan(None).cast(pl.String))
    text = as_text(cells, name)
    if cells.dtype == pl.Decimal:
        return text.str.replace(r"\.0+$", "")
    spellings = text.unique().drop_nulls()
    standard = _standard_spelling(spellings)
    return text if standard.equals(spellings) else text.replace(spellings, standard)


def _are_standard(text: pl.Series) -> bool:
    """Most labels are, and each pattern that polars is spared costs more than a lot's labels do here."""
    labels = {label for label in distinct(text) if label is not None}
    return labels.isdisjoint([*_NO_LABEL, *_BOOLEANS]) and all(map(_PLAIN_WORDS.fullmatch, labels))


def _standard_spelling(text: pl.Series) -> pl.Series:
    text = text.str.normalize("NFC")
    text = text.str.replace(_EXCEL_QUOTED, "$1")
    text = text.str.replace(r"^(-?\d+)\.0$", "$1").replace(_BOOLEANS)
    is_empty = text.is_in(_NO_LABEL)
    if text.str.contains("[#:]").any():  # far cheaper than the pattern, which few ids need
        is_empty |= text.str.contains(f"(?i)^({_SPREADSHEET_ERROR})$")
    return text.set(is_empty, None)


def by_plain_spelling(labels: Sequence[str]) -> dict[str, str]:
    """Find the first of each group of labels that differ only in their spaces."""
    return {plainly_spaced(label): label for label in reversed(labels)}


def spelt_as(labels: pl.Series, known: Sequence[str]) -> pl.Series:
    """Give a new label the spelling of the first known one from which only its spaces differ."""
    spellings = by_plain_spelling(known)
    new = {label: plainly_spaced(label) for label in distinct(labels).difference(known) if label}
    changes = {label: spellings[plain] for label, plain in new.items() if plain in spellings}
    return labels.replace(changes) if changes else labels


def fold_labels(labels: pl.Series) -> pl.Series:
    """Fold labels as column names are folded, since they become part of one."""
    spellings = labels.drop_nulls().unique()
    return labels.replace(spellings, pl.Series([fold(label) for label in spellings], dtype=pl.String))


def group_names(rule: Derived, labels: pl.Series, numbers: pl.Series | None) -> pl.Series:
    """Name the first group that fits each cell. With lists only, a value in no group stays as it is."""
    choices = []
    for name, group in rule.groups.items():
        if isinstance(group, Limits):
            lower = -math.inf if group.lower is None else group.lower
            upper = math.inf if group.upper is None else group.upper
            fits = pl.lit(numbers).is_between(lower, upper, closed="left")
        else:
            members = _standard_spelling(pl.Series(group, dtype=pl.String))
            fits = pl.lit(labels).is_in(members.to_list())
        choices.append(pl.when(fits).then(pl.lit(name)))
    ungrouped = labels if numbers is None else None
    return pl.select(pl.coalesce(*choices, ungrouped)).to_series()


class NumberReader:
    """Reads the batches of one file. The decimal mark is decided for a column, never for a cell."""

    def __init__(self, stated_mark: str | None, *, text_file: bool, known_to_be_numbers: bool = False):
        self.stated_mark = stated_mark
        self.text_file = text_file
        self.known_to_be_numbers = known_to_be_numbers  # only then is 08:30:00 a duration, and no time of day
        self.marks: dict[str, str] = {}  # those seen so far, by column

    def read(self, columns: Mapping[str, pl.Series]) -> dict[str, Parsed]:
        """Read columns together, since one's decimal mark can decide another's."""
        text = {name: cells for name, cells in columns.items() if not _is_numeric(cells, name)}
        text |= {name: as_text(cells, name) for name, cells in text.items() if cells.dtype != pl.String}
        numbers = {name: _as_float(text.get(name, cells)) for name, cells in columns.items()}
        to_parse = {}
        for name in [name for name in text if numbers[name].count() < text[name].count()]:
            text[name] = as_text(text[name], name)  # which few columns need
            numbers[name] = _as_float(text[name])
            if numbers[name].count() < text[name].count():
                to_parse[name] = _tidy(text[name])
        if "," in (self.stated_mark, *self.marks.values()) or any(map(_has_comma, to_parse.values())):
            to_parse = text | to_parse  # 1.234 casts well, but may mean 1234
            for name, cells in to_parse.items():
                self._learn_mark(name, cells)
        return {
            name: self._parse(name, to_parse[name]) if name in to_parse else Parsed(numbers[name])
            for name in columns
        }

    def read_one(self, cells: pl.Series, name: str) -> Parsed:
        return self.read({name: cells})[name]

    def _learn_mark(self, name: str, cells: pl.Series) -> None:
        """A cell that is a number with only one of the marks proves that mark."""
        fits_point = cells.str.contains(_NUMBER_WITH["."])
        fits_comma = cells.str.contains(_NUMBER_WITH[","])
        proofs = {".": cells.filter(fits_point & ~fits_comma), ",": cells.filter(fits_comma & ~fits_point)}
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
        marks_elsewhere = set(self.marks.values())
        with_comma = ambiguous.str.contains(",")
        if ambiguous.is_empty() or (not with_comma.any() and "," not in marks_elsewhere):
            return "."
        if with_comma.all() and len(marks_elsewhere) == 1:
            return marks_elsewhere.pop()
        example = ambiguous[0]
        raise SettingError(
            f"Column {name!r} has numbers like {example!r}, whose mark may be for decimals or thousands.",
            'State it in the profile: `files: {decimal: ","}` or `files: {decimal: "."}`.',
        )

    def _parse(self, name: str, text: pl.Series) -> Parsed:
        decimal_mark = self._choose_mark(name, text)
        thousands_mark = "." if decimal_mark == "," else ","
        digits = text.str.replace_all(thousands_mark, "", literal=True).str.replace(",", ".")
        numbers = _as_float(digits).set(~text.str.contains(_NUMBER_WITH[decimal_mark]), None)
        if text.str.contains(":", literal=True).any():
            numbers = numbers.fill_null(_duration_seconds(text, needs_days=not self.known_to_be_numbers))
        return Parsed(numbers, text.filter(numbers.is_null() & ~text.str.contains(NO_READING)))


def _is_numeric(cells: pl.Series, name: str) -> bool:
    dtype = cells.dtype
    if dtype.is_temporal() and dtype != pl.Duration:
        raise HcmError(f"Column {name!r} holds times, not numbers.", "Make it columns.time, or leave it out.")
    return dtype.is_numeric() or dtype in (pl.Boolean, pl.Null, pl.Duration)


def _as_float(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.Duration:
        return cells.dt.total_microseconds() / MICROS_PER_SECOND
    return cells.cast(pl.Float64, strict=False)


def _has_comma(text: pl.Series) -> bool:
    return text.str.contains(",", literal=True).any()


def _tidy(text: pl.Series) -> pl.Series:
    """Undo what spreadsheets and typists do to a number without changing its meaning."""
    text = text.str.normalize("NFKC")
    text = text.str.replace(_EXCEL_QUOTED, "$1")
    text = text.str.replace(r"^'", "")
    text = text.str.replace_all("[−–]", "-")
    text = text.str.replace(_ACCOUNTANTS_MINUS, "-$1$2")
    is_spaced = text.str.contains(_SPACED_THOUSANDS).fill_null(False)
    text = text.str.replace_all("[ '’]", "").zip_with(is_spaced, text)
    text = text.str.replace(r"(?i)^true$", "1")
    return text.str.replace(r"(?i)^false$", "0")


def _duration_seconds(text: pl.Series, *, needs_days: bool) -> pl.Series:
    """Null for other text. 08:30:00 may be a time of day, which `needs_days` rules out."""
    parts = text.str.replace(EXCEL_DAY_ZERO, "").str.extract_groups(_DURATION).struct.unnest()
    numbers = parts.select(pl.all().str.replace(",", ".").cast(pl.Float64, strict=False))
    seconds = pl.sum_horizontal(pl.col(part) * size for part, size in _SECONDS_PER.items())
    is_duration = pl.col("days" if needs_days else "hours").is_not_null()
    return numbers.select(pl.when(is_duration).then(seconds)).to_series()


def without_sentinels(numbers: pl.Series, sentinels: Sequence[float] = ()) -> pl.Series:
    """Put null for NaN, infinities, overloads and the values that mean "no reading"."""
    values = numbers.to_numpy()
    absent = ~(np.abs(values) < OVERLOAD)  # true for NaN too
    for sentinel in sentinels:
        if abs(sentinel) < OVERLOAD:
            absent |= (values == sentinel) | (values == np.float32(sentinel))  # as a file may have stored it
    if np.count_nonzero(absent) == numbers.null_count():
        return numbers
    return pl.Series(numbers.name, np.where(absent, np.nan, values), nan_to_null=True)
