"""Rows of a text file or sheet that are not data: blanks, units, totals, notes, headers and other tables.

Rows of words inside a table, and the rows of another table that such a row may be the header of.

Rows that sum up wafers or give their limits: known by their label, or by what they leave empty.

What a file's wafers look like, so that a doubtful row can be held against them.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import fold
from hcm_monitor.readers.cells import NO_READING, STATUS, as_text
from hcm_monitor.readers.names import some

Cells = Mapping[str, pl.Series]  # by column name

NUMBER = r"^\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*$"
_MOST_ROWS = 100


class UsualRows:
    """Keeps a file's first rows that have all their ids, since a later batch may hold only a footer."""

    def __init__(self) -> None:
        self._cells: dict[str, pl.Series] = {}

    def learn(self, cells: Cells, has_ids: pl.Series) -> None:
        if self._cells or not has_ids.any():
            return
        if not has_ids.all():
            cells = {name: column.filter(has_ids) for name, column in cells.items()}
        self._cells = {name: column.head(_MOST_ROWS) for name, column in cells.items()}

    def mostly(self, name: str, pattern: str) -> bool:
        if not self._cells:
            return False
        fits = as_text(self._cells[name], name).str.contains(pattern)
        return fits.sum() > len(fits) / 2

    def details(self, ids: Sequence[str]) -> list[str]:
        """Columns such as the time and the tool, which wafers fill with something other than a number."""
        others = [name for name in self._cells if name not in ids]
        return [name for name in others if not self.mostly(name, NUMBER) and self.mostly(name, r"\w")]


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


_STATISTIC = (
    r"((grand|sub)[ -]?)?totals?|sum|mean|average|av[eg]\.?|median|variance|stdev"
    r"|st(d\.?|andard) ?dev(iation)?|summe|gesamt|mittelwert|moyenne|promedio|итого|среднее"
    r"|합계|총계|소계|평균|표준편차|[合小総總总][計计]|平均[値值]?|標準偏差"
)
_MAY_BE_A_NAME = (  # of a recipe, a corner or a tool
    r"m(in|ax)(imum)?|std\.?|s\.?d\.?|(null_)?count|r(ange)?|[-+±]?\d? ?(sigma|σ)|cpk?|cv ?%?|\d\d?%"
    r"|[ul][sc]l|target|nominal|all|summary|(upper|lower|high|low) ?(spec|limit)|최[대소]|最[大小][値值]?"
)
_SIDE = r"([ulh]|up(per)?|lo(w(er)?)?|hi(gh)?|min|max|obere?|untere?|[+-])"
_LIMIT = r"((lim(its?)?|spec(ification)?|tol(erance|eranz)?|control|warn(ing)?|grenz(e|wert))[ _.-]?){1,2}"
_IS_LIMIT = (
    rf"(?i)^({_SIDE}[ _.-]?{_LIMIT}|{_LIMIT}\(?{_SIDE}\)?"
    rf"|[ul][wt]l|[ou](gw|[set]g)|[上下]限[値值]?|[상하]한):?$"
)
_IS_STATISTIC = rf"(?i)^(lot )?({_STATISTIC})( ?\(.*\))?:?$|^\S+ total$"
_IS_LABEL = rf"{_IS_STATISTIC}|^(lot )?({_MAY_BE_A_NAME}):?$"
_MENTIONS_STATISTIC = rf"(?i)(^|\s)({_STATISTIC})(\s|$)"


def find_totals(cells: Cells, ids: Cells, lacks_id: pl.Series, usual: UsualRows) -> pl.Series:
    """`ids` are text, with the wafer's last."""
    is_total = pl.repeat(False, len(lacks_id), eager=True)
    if lacks_id.any():
        first = next(iter(cells))
        is_total = lacks_id & _has(as_text(cells[first], first), _IS_LABEL)
    for name in ids:
        is_total |= _has_label_as_id(name, ids, lacks_id, usual)
    return is_total | _lacks_what_wafers_have(cells, ids, lacks_id, usual)


def _has_label_as_id(name: str, ids: Cells, lacks_id: pl.Series, usual: UsualRows) -> pl.Series:
    column = ids[name]
    is_label = _has(column, _IS_LABEL)
    if not is_label.any():
        return is_label
    if name != [*ids][-1]:  # a lot may be called MAX, but then has several rows
        is_odd_one_out = usual.mostly(name, r"\d") and not usual.details(list(ids))
        is_sure = _has(column, _IS_STATISTIC) | is_odd_one_out
        return is_label & (lacks_id | (is_sure & differs_from_neighbours(column)))
    if usual.mostly(name, r"\d"):
        return is_label
    return is_label & (lacks_id | column.is_unique() | _has(column, _IS_STATISTIC))


def _lacks_what_wafers_have(cells: Cells, ids: Cells, lacks_id: pl.Series, usual: UsualRows) -> pl.Series:
    """A label in any language, where an id should be, on a row that has no time or tool either."""
    *others, wafer = ids
    has_label = _reads_as_label(ids[wafer], wafer, usual)
    for name in others:
        has_label |= _reads_as_label(ids[name], name, usual) & (lacks_id | differs_from_neighbours(ids[name]))
    if not (has_label | lacks_id).any():
        return has_label

    details = usual.details(list(ids))
    if not details:  # so only its name can tell
        return has_label & (lacks_id | _has(ids[wafer], _IS_LIMIT))
    has_no_id = _all_null(list(ids.values()))
    detail_text = [as_text(cells[name], name) for name in details]
    for column in detail_text:
        has_label |= has_no_id & _has(column, _IS_STATISTIC)
    if has_no_id.sum() == 1:  # several may be sites whose ids are written only once
        has_label |= has_no_id
    without_labels = [column.set(_has(column, _IS_STATISTIC), None) for column in detail_text]
    return has_label & _all_null(without_labels)


def _reads_as_label(column: pl.Series, name: str, usual: UsualRows) -> pl.Series:
    is_word = _has(column, r"^\D+$")
    mentions_statistic = _has(column, _MENTIONS_STATISTIC)
    if is_word.any() and usual.mostly(name, r"\d"):
        return is_word | mentions_statistic
    return mentions_statistic


def _all_null(columns: Sequence[pl.Series]) -> pl.Series:
    return pl.select(pl.all_horizontal(column.is_null() for column in columns)).to_series()


def _has(column: pl.Series, pattern: str) -> pl.Series:
    return column.str.contains(pattern).fill_null(False)


def differs_from_neighbours(column: pl.Series) -> pl.Series:
    return column.ne_missing(column.shift(1)) & column.ne_missing(column.shift(-1))


BLANK_ROW = "blank row"
REPEATED_HEADER = "repeated header"
_RULED_LINE = r"^([-=_:+.* ]{3,}|…|```\w*)$"
_END_MARK = r"(?i)^\W*(end|eof|eod)\W*$"
_PLAIN_ID = r"^([0-9A-Za-z][0-9A-Za-z_./-]*)?[0-9]([_./-]?[A-Za-z])?$"  # 7, L0490.1 or W12-A
_LABEL_AND_VALUE = 2  # cells
_COMMENT_MARK = r"^(#|//)"
_COMMENTED_OUT = r"^(# |//|#[-\d.,:/ T]{3,}$)"  # unlike #N/A, or a tool called #2
_NUMBER_OR_BOUND = r"^[-+<>]?[\d.,]+([eE][-+]?\d+)?$"


def find_data_rows(
    cells: Cells,
    *,
    ids: Sequence[str],
    numbers: Sequence[str],
    may_start_with_units: bool,
    watch: TableWatch | None = None,
) -> tuple[pl.Series, Counter[str]]:
    """Which rows to keep, and how many go for each reason. `cells` starts with the file's first column.

    The batches of one file share a `watch`.
    """
    watch = watch or TableWatch()
    first = next(iter(cells))
    ids = ids or [first]
    if not watch.is_in_other_table and _are_plainly_wafers(cells, ids):
        every_row = pl.repeat(True, len(cells[first]), eager=True)
        watch.usual.learn(cells, every_row)
        watch.add_own_rows(cells[ids[0]])
        return every_row, Counter()

    watch.has_looked_closer = True
    text = {name: as_text(cells[name], name) for name in {first, *ids}}
    id_text = {name: text[name] for name in ids}
    first_cell = text[first]
    height = len(first_cell)

    lacks_id = pl.repeat(False, height, eager=True)
    for name in ids:
        lacks_id |= text[name].is_null()
    watch.usual.learn(cells, ~lacks_id)
    rest_is_empty = _empty_after_first_cell(cells, ids, height)
    is_total = find_totals(cells, id_text, lacks_id, watch.usual)

    lacks_data = lacks_id & ~_has_number(cells, numbers, lacks_id)
    is_sentence = first_cell.str.contains(r"\s") & (rest_is_empty | lacks_data)
    is_comment = first_cell.str.contains(_COMMENT_MARK)
    if is_comment.any() and not watch.usual.mostly(first, r"^[^#/]"):  # lots may be called #1, #2
        is_comment &= rest_is_empty | lacks_id
    is_title = rest_is_empty & lacks_id & ~first_cell.str.contains(r"\d")
    is_end_mark = rest_is_empty & first_cell.str.contains(_END_MARK)
    is_ruled_line = first_cell.str.contains(_RULED_LINE)

    is_units = pl.repeat(False, height, eager=True)
    if may_start_with_units and _starts_with_units(cells, ids, numbers):
        is_units = pl.int_range(height, eager=True) == 0

    is_blank = rest_is_empty & first_cell.is_null()
    is_note = is_sentence | is_ruled_line | is_comment | is_title | is_end_mark
    is_label = _is_label_and_value(cells, first_cell, watch.usual)
    is_wafer = _is_wafer_anyway(cells, id_text, numbers, in_doubt=(is_note | is_label) & ~lacks_id)
    is_note &= ~is_wafer
    is_label &= ~is_wafer
    may_be_header = ~(is_blank | is_note).fill_null(False)
    may_be_data = may_be_header & ~(is_total | is_label).fill_null(False)
    stray = watch.find(cells, id_text, numbers, may_be_header, may_be_data)

    clutter = {  # a row counts under the first reason that fits
        BLANK_ROW: is_blank,
        REPEATED_HEADER: stray.own_header,
        "comment or footer": is_note | is_label,
        "units row": is_units,
        "row of words": stray.words,
        "totals row": is_total,
        "row of another table": stray.other_table,
    }
    keep = pl.repeat(True, height, eager=True)
    set_aside = Counter[str]()
    for reason, fits in clutter.items():
        dropped = keep & fits.fill_null(False)
        if dropped.any():
            set_aside[reason] = int(dropped.sum())
            keep &= ~dropped
    return keep, set_aside


def _is_wafer_anyway(cells: Cells, ids: Cells, numbers: Sequence[str], in_doubt: pl.Series) -> pl.Series:
    """It has its ids and a reading, whatever its first cell holds, unless it is commented out."""
    first = next(iter(cells))
    first_cell = as_text(cells[first], first)
    is_commented_out = first_cell.str.contains(_COMMENT_MARK if first in ids else _COMMENTED_OUT)
    is_commented_out &= ~first_cell.str.contains(NO_READING)
    is_numbered = [*ids.values()][-1].str.contains(r"\d")
    in_doubt = (in_doubt & is_numbered & ~is_commented_out).fill_null(False)
    return in_doubt & _has_number(cells, numbers, in_doubt)


def _are_plainly_wafers(cells: Cells, ids: Sequence[str]) -> bool:
    """Most batches are, and are spared the closer look."""
    first = next(iter(cells))
    if first not in ids and not _all_match(cells[first], r"^[0-9A-Za-z].*\d|^\d"):
        return False
    if any(character.isdigit() for character in ids[-1]):  # its header would pass for an id
        return False
    return all(_all_match(cells[name], _PLAIN_ID) for name in ids)


def _all_match(column: pl.Series, pattern: str) -> bool:
    return bool(column.dtype == pl.String and column.str.contains(pattern).all(ignore_nulls=False))


def _is_label_and_value(cells: Cells, first_cell: pl.Series, usual: UsualRows) -> pl.Series:
    """Such as `Exported, 2026-03-14` or `Checked by:`, in a table whose first cells have a digit."""
    is_word = ~first_cell.str.contains(r"\d").fill_null(True)
    if not is_word.any() or not usual.mostly(next(iter(cells)), r"\d"):
        return pl.repeat(False, len(is_word), eager=True)
    is_label = first_cell.str.ends_with(":")
    if len(cells) > _LABEL_AND_VALUE + 1:
        filled = sum(as_text(column, name).is_not_null().cast(pl.Int32) for name, column in cells.items())
        is_label |= (filled <= _LABEL_AND_VALUE) & differs_from_neighbours(first_cell)
    return is_word & is_label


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
            found |= cells[name].cast(pl.String).str.contains(NUMBER).fill_null(False)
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
