"""Find the rows of a text file or sheet that are not data: blanks, units, totals, notes and other tables."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import fold
from hcm_monitor.readers.cells import NO_READING, STATUS, as_text
from hcm_monitor.wording import some

Cells = Mapping[str, pl.Series]  # by column name
Mask = NDArray[np.bool_]  # one for each row

BLANK_ROW = "blank row"
REPEATED_HEADER = "repeated header"
_USUAL_ROWS = 100  # a doubtful row is compared with this many
_FEWEST_NAMES = 2  # of a header; one word is a title
_LABEL_AND_VALUE = 2  # cells

_PLAIN_ID = r"^([0-9A-Za-z][0-9A-Za-z_./-]*)?[0-9]([_./-]?[A-Za-z])?$"  # 7, L0490.1 or W12-A
_NUMBER = r"^[-+]?[\d.,]+([eE][-+]?\d+)?$"
_NUMBER_OR_BOUND = r"^[-+<>]?[\d.,]+([eE][-+]?\d+)?$"
_STARTS_WITH_NUMBER = r"^[-+<>]?[.,]?\d"
_RULED_LINE = r"^([-=_:+.* ]{3,}|…|```\w*)$"
_END_MARK = r"(?i)^\W*(end|eof|eod)\W*$"
_COMMENT_MARK = r"^(#|//)"
_COMMENTED_OUT = r"^(# |//|#[-\d.,:/ T]{3,}$)"  # unlike #N/A, or a tool called #2

# The labels of rows that sum up wafers, or give their limits.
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


@dataclass(frozen=True)
class _OtherHeader:
    names: list[str]
    columns: NDArray[np.bool_]  # those that it fills


class TableWatch:
    """What a file's batches have shown so far, since a later one may hold only a footer."""

    def __init__(self, own_name: Callable[[str], str] = str) -> None:
        self.own_name = own_name  # of a column that may go by an alias
        self.has_looked_closer = False  # some batch was not plainly of wafers alone
        self.usual: Cells = {}  # the first rows that have all their ids
        self.id_shapes: set[str] = set()  # of the table's own rows
        self.has_rows = False  # since its own header was last seen
        self.other_header: _OtherHeader | None = None  # while that table's rows go on

    def learn_usual_rows(self, cells: Cells, has_ids: Mask) -> None:
        if not self.usual and has_ids.any():
            rows = np.flatnonzero(has_ids)[:_USUAL_ROWS]
            whole = has_ids.all()  # a slice costs far less, which counts in a wide table
            self.usual = {name: cell[: len(rows)] if whole else cell[rows] for name, cell in cells.items()}

    def usually(self, name: str, pattern: str) -> bool:
        """Say whether most of the usual rows have the pattern in this column."""
        if not self.usual:
            return False
        return bool(_matches(as_text(self.usual[name], name), pattern).mean() > 0.5)

    def add_own_rows(self, first_ids: pl.Series) -> None:
        self.has_rows |= len(first_ids) > 0
        self.id_shapes |= _shapes(first_ids)


def find_data_rows(
    cells: Cells,
    *,
    ids: Sequence[str],
    numbers: Sequence[str],
    may_start_with_units: bool,
    watch: TableWatch | None = None,
) -> tuple[pl.Series, Counter[str]]:
    """Say which rows to keep, and how many go for each reason.

    `cells` starts with the file's first column, and `ids` ends with the wafer's. The batches of one file
    share a `watch`.
    """
    watch = watch or TableWatch()
    first = next(iter(cells))
    ids = ids or [first]
    keep = np.ones(len(cells[first]), bool)
    set_aside = Counter[str]()
    if watch.other_header is None and _are_plainly_wafers(cells, ids):
        watch.learn_usual_rows(cells, keep)
        watch.add_own_rows(cells[ids[0]])
        return pl.Series(keep), set_aside

    watch.has_looked_closer = True
    batch = _Batch(cells, ids, numbers, watch)
    watch.learn_usual_rows(cells, ~batch.lacks_id)
    is_blank = batch.rest_is_empty & batch.is_empty(first)
    is_total = _find_totals(batch)
    is_note, is_label = _find_notes(batch)
    is_units = np.zeros_like(keep)
    is_units[:1] = may_start_with_units and _starts_with_units(batch)
    own_header, words = _find_headers(batch, among=~is_blank & ~is_note)
    may_be_data = ~(is_blank | is_note | is_label | is_total | own_header | words)

    reasons = {  # a row counts under the first that fits
        BLANK_ROW: is_blank,
        REPEATED_HEADER: own_header,
        "comment or footer": is_note | is_label,
        "units row": is_units,
        "row of words": words,
        "totals row": is_total,
        "row of another table": _find_other_tables(batch, own_header, words, may_be_data),
    }
    for reason, fits in reasons.items():
        if count := int((keep & fits).sum()):
            set_aside[reason] = count
        keep &= ~fits
    return pl.Series(keep), set_aside


def _are_plainly_wafers(cells: Cells, ids: Sequence[str]) -> bool:
    """Most batches are, and are spared the closer look."""
    if any(character.isdigit() for character in ids[-1]):  # its header would pass for an id
        return False
    patterns = {next(iter(cells)): r"^[0-9A-Za-z].*\d|^\d"} | dict.fromkeys(ids, _PLAIN_ID)
    return all(
        cells[name].dtype == pl.String and cells[name].str.contains(pattern).all(ignore_nulls=False)
        for name, pattern in patterns.items()
    )


class _Batch:
    """A batch's cells as text. A column is converted when it is first asked for."""

    def __init__(self, cells: Cells, ids: Sequence[str], numbers: Sequence[str], watch: TableWatch) -> None:
        self.text = cache(lambda name: as_text(cells[name], name))
        self.names = list(cells)
        self.first = self.names[0]
        self.ids = ids
        self.wafer = ids[-1]
        self.numbers = numbers
        self.watch = watch
        self.lacks_id: Mask = np.logical_or.reduce([self.is_empty(name) for name in ids])
        self.rest_is_empty = np.ones_like(self.lacks_id)
        # The ids go first: they are nearly always filled, which spares a look at the other columns.
        for name in sorted(self.names[1:], key=lambda name: name not in ids):
            if self.rest_is_empty.any():
                self.rest_is_empty &= self.is_empty(name)

    def is_empty(self, name: str) -> Mask:
        return self.text(name).is_null().to_numpy()

    def has(self, name: str, pattern: str) -> Mask:
        return _matches(self.text(name), pattern)

    def any_has(self, names: Sequence[str], pattern: str, among: Mask) -> Mask:
        """Find those `among` the rows that have the pattern in some column."""
        found = np.zeros_like(among)
        for name in names if among.any() else ():
            found |= self.has(name, pattern)
        return among & found

    def filled(self) -> NDArray[np.bool_]:
        """Say which cells hold something: (rows, columns)."""
        return ~np.column_stack([self.is_empty(name) for name in self.names])

    def differs_from_neighbours(self, name: str) -> Mask:
        column = self.text(name)
        return (column.ne_missing(column.shift(1)) & column.ne_missing(column.shift(-1))).to_numpy()

    def detail_columns(self) -> list[str]:
        """List the columns, such as the time and the tool, that wafers fill, but not with numbers."""
        others = [name for name in self.watch.usual if name not in self.ids]
        not_numbers = [name for name in others if not self.watch.usually(name, _NUMBER)]
        return [name for name in not_numbers if self.watch.usually(name, r"\w")]


def _matches(text: pl.Series, pattern: str) -> Mask:
    return text.str.contains(pattern).fill_null(False).to_numpy()


def _find_notes(batch: _Batch) -> tuple[Mask, Mask]:
    """Find titles, comments and footers; and labels with a value, such as `Exported, 2026-03-14`."""
    first = batch.first
    lacks_data = batch.lacks_id & ~batch.any_has(batch.numbers, _NUMBER, among=batch.lacks_id)
    is_sentence = batch.has(first, r"\s") & (batch.rest_is_empty | lacks_data)
    is_comment = batch.has(first, _COMMENT_MARK)
    if is_comment.any() and not batch.watch.usually(first, r"^[^#/]"):  # lots may be called #1, #2
        is_comment = is_comment & (batch.rest_is_empty | batch.lacks_id)
    is_word = batch.has(first, r"^\D+$")
    is_title = is_word & batch.rest_is_empty & batch.lacks_id
    is_end_mark = batch.rest_is_empty & batch.has(first, _END_MARK)
    is_note = is_sentence | is_comment | is_title | is_end_mark | batch.has(first, _RULED_LINE)

    is_label = np.zeros_like(is_note)
    if is_word.any() and batch.watch.usually(first, r"\d"):
        is_label = is_word & batch.has(first, ":$")
        if len(batch.names) > _LABEL_AND_VALUE + 1:
            is_short = batch.filled().sum(axis=1) <= _LABEL_AND_VALUE
            is_label |= is_word & is_short & batch.differs_from_neighbours(first)

    # A row with its ids and a reading is a wafer whatever its first cell holds, unless it is commented out.
    comment = _COMMENT_MARK if first in batch.ids else _COMMENTED_OUT
    is_commented_out = batch.has(first, comment) & ~batch.has(first, NO_READING)
    has_ids = ~batch.lacks_id & batch.has(batch.wafer, r"\d")
    is_wafer = batch.any_has(batch.numbers, _NUMBER, among=(is_note | is_label) & has_ids & ~is_commented_out)
    return is_note & ~is_wafer, is_label & ~is_wafer


def _starts_with_units(batch: _Batch) -> bool:
    """Say whether the first row has words but no number under the numeric headers, and nothing like an id."""
    id_text = "".join(batch.text(name)[0] or "" for name in batch.ids).strip(" -")
    if any(character.isdigit() for character in id_text):
        return False
    units = pl.Series([batch.text(name)[0] or "" for name in batch.numbers], dtype=pl.String)
    if units.str.contains(_NUMBER_OR_BOUND).any():
        return False
    return not units.str.contains(NO_READING).all() if id_text else (units != "").any()


def _find_totals(batch: _Batch) -> Mask:
    """Find the rows that sum up wafers or give their limits, by a known label or by what they leave empty."""
    is_total = batch.any_has([batch.first], _IS_LABEL, among=batch.lacks_id)
    for name in batch.ids:
        is_label = batch.has(name, _IS_LABEL)
        if not is_label.any():
            continue
        is_numbered = batch.watch.usually(name, r"\d")
        is_statistic = batch.has(name, _IS_STATISTIC)
        if name == batch.wafer:
            is_sure = is_numbered | is_statistic | batch.text(name).is_unique().to_numpy()
        else:  # a lot may be called MAX, but then has several rows
            is_odd_one_out = is_numbered and not batch.detail_columns()
            is_sure = (is_statistic | is_odd_one_out) & batch.differs_from_neighbours(name)
        is_total |= is_label & (batch.lacks_id | is_sure)
    return is_total | _lacks_what_wafers_have(batch)


def _lacks_what_wafers_have(batch: _Batch) -> Mask:
    """Find a label in any language, where an id should be, on a row that has no time or tool either."""
    has_label = np.zeros_like(batch.lacks_id)
    for name in batch.ids:
        is_label = batch.has(name, _MENTIONS_STATISTIC)
        if batch.watch.usually(name, r"\d"):
            is_label = is_label | batch.has(name, r"^\D+$")
        if name != batch.wafer:
            is_label = is_label & (batch.lacks_id | batch.differs_from_neighbours(name))
        has_label |= is_label
    if not (has_label | batch.lacks_id).any():
        return has_label

    details = batch.detail_columns()
    if not details:  # so only its name can tell
        return has_label & (batch.lacks_id | batch.has(batch.wafer, _IS_LIMIT))
    has_no_id = np.logical_and.reduce([batch.is_empty(name) for name in batch.ids])
    if has_no_id.sum() == 1:  # several may be sites whose ids are written only once
        has_label |= has_no_id
    has_label |= batch.any_has(details, _IS_STATISTIC, among=has_no_id)
    for name in details:
        has_label &= batch.is_empty(name) | batch.has(name, _IS_STATISTIC)
    return has_label


def _find_headers(batch: _Batch, among: Mask) -> tuple[Mask, Mask]:
    """Find repeats of the table's own header; and rows of words, such as units or another table's header."""
    is_numbered = np.logical_or.reduce([batch.has(name, r"\d") for name in batch.ids])
    wafer_ids = batch.text(batch.wafer).str.to_lowercase()
    names_the_id = wafer_ids.eq_missing(batch.wafer.strip().lower()).to_numpy()
    suspects = among & (~is_numbered | names_the_id)
    if not suspects.any():
        return suspects, suspects

    own_header = suspects
    for name in batch.names:
        if name.strip() and own_header.any():
            cells = batch.text(name).filter(own_header).drop_nulls().unique()
            own = fold(name.lstrip("#"))
            same = [cell for cell in cells if fold(batch.watch.own_name(cell.lstrip("# "))) == own]
            own_header = own_header & batch.text(name).fill_null("").is_in([*same, name.strip()]).to_numpy()

    wafers_are_numbered = is_numbered.any() or any("0" in shape for shape in batch.watch.id_shapes)
    words = suspects & (names_the_id | wafers_are_numbered)
    words &= ~batch.any_has(batch.names, _STARTS_WITH_NUMBER, among=words)
    if not words.any():
        return own_header, words
    is_name = {name: ~batch.is_empty(name) & ~batch.has(name, NO_READING) for name in batch.names}
    words &= np.sum(list(is_name.values()), axis=0) >= _FEWEST_NAMES
    # A dummy wafer has a status or N/A where a header has names.
    readings = batch.numbers or batch.names
    is_dummy = batch.any_has(readings, r"\w", among=words)
    for name in readings:
        is_dummy &= ~is_name[name] | batch.has(name, STATUS)
    return own_header, words & ~is_dummy


def _find_other_tables(batch: _Batch, own_header: Mask, words: Mask, may_be_data: Mask) -> Mask:
    """Find the rows under another table's header. A row that is wider than that table is a wafer again."""
    watch = batch.watch
    first_ids = batch.text(batch.ids[0])
    is_other = np.zeros_like(words)
    headers = np.flatnonzero(own_header | words).tolist()
    filled = cache(batch.filled)
    has_reading = cache(lambda: batch.any_has(batch.numbers or batch.names, _STARTS_WITH_NUMBER, may_be_data))
    start = 0
    for end in [*headers, len(words)]:
        rows = start + np.flatnonzero(may_be_data[start:end])
        if other := watch.other_header:
            is_wider = filled()[rows][:, ~other.columns].any(axis=1)
            is_other[rows] = ~np.logical_or.accumulate(is_wider)
            with_readings = rows[is_other[rows] & has_reading()[rows]]
            if _shapes(first_ids.gather(with_readings)) & watch.id_shapes:
                raise HcmError(
                    f"Another header ({some(other.names)}) comes below the first, "
                    "and the rows under it may be wafers whose columns mean something else.",
                    "Put each table in a file of its own; or, if that row is a note, delete it.",
                )
        own_rows = rows[~is_other[rows]]
        if len(own_rows):
            watch.other_header = None
            watch.add_own_rows(first_ids.gather(own_rows))
        if end == len(words):
            break
        if own_header[end]:
            watch.has_rows = False
            watch.other_header = None
        elif watch.has_rows and first_ids[end] is not None:
            cells = [batch.text(name)[end] for name in batch.names]
            watch.other_header = _OtherHeader([cell for cell in cells if cell], filled()[end])
        start = end + 1
    return is_other


def _shapes(ids: pl.Series) -> set[str]:
    """Give L0 for L17 and L204."""
    return set(ids.unique().drop_nulls().str.replace_all(r"\d+", "0").unique())
