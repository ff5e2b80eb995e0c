"""CSV, TSV and the like, read as text in chunks.

Text whose columns are kept apart by spaces, as programs print them.

Which encodings a text file's bytes allow.
"""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TextIO

import polars as pl
import pyarrow as pa
import pyarrow.csv

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.profile import FileSettings
from hcm_monitor.readers.names import MAX_QUOTED, ColumnRoles
from hcm_monitor.readers.raw import (
    AFTER_GAP,
    MOST_GAPS,
    OVERFLOW,
    SAMPLE_ROWS,
    RawTable,
    check_single_table,
    find_header,
    has_number,
    header_names,
    incomplete,
    is_fresh,
    without_long_titles,
)

Span = tuple[int, int]

_QUOTED = r'"[^"]*"'
_WORD = rf"{_QUOTED}|\S+"
_DATE_AND_CLOCK = r"\d+[-/.]\w+[-/.]\d+ \d\d?:\d\d\S*(?: [AaPp][Mm]\b)?"
_ROW_COUNT = re.compile(r"\s*\(?\d+ rows?\b")  # as databases end their output
# What one cell may be: words with single spaces between them, a word, or a word unless it is a time.
CELL_PATTERNS = (rf"{_QUOTED}|\S+(?: \S+)*", _WORD, rf"{_DATE_AND_CLOCK}|{_WORD}")


@dataclass(frozen=True)
class AlignedColumns:
    cell_pattern: str
    width: int = 0  # 0 until the header is known
    headings: tuple[Span, ...] = ()  # where each name stands, if cells keep under their names

    def under(self, lines: Sequence[str]) -> Self:
        """Given the header and some lines below it."""
        header, *below = (self._spans(line) for line in lines)
        placed = replace(self, width=len(header), headings=tuple(header))
        full_rows = [spans for spans in below if len(spans) == len(header)]
        in_place = sum(placed._positions(spans) is not None for spans in full_rows)
        return placed if in_place >= len(full_rows) / 2 else replace(placed, headings=())

    def split(self, line: str) -> list[str]:
        """An empty cell leaves no mark, so only the places of the others can tell which it is."""
        cells = _cells(self.cell_pattern, line)
        if not self.width or not cells:
            return cells
        if _ROW_COUNT.match(line):
            return [line.strip()]
        if len(cells) == self.width:  # which a cell of two words and an empty one are too
            return replace(self, cell_pattern=CELL_PATTERNS[0])._with_gaps(line) or cells
        if placed := self._with_gaps(line):
            return placed
        words = _cells(CELL_PATTERNS[-1], line)
        if len(words) == self.width:  # a long value has come close to its neighbour
            return words
        if len(cells) > self.width:
            return cells
        has_digit = [bool(re.search(r"\d", word)) for word in words]
        if len(words) > 1 and (has_digit[0] or sum(has_digit) > len(words) / 2):
            raise HcmError(
                f"The line {line.strip()[:MAX_QUOTED]!r} lacks a cell, and its spaces do not show which.",
                "Write NA in empty cells, or export with commas or tabs.",
            )
        return [line.strip()]  # a note

    def _with_gaps(self, line: str) -> list[str] | None:
        cells = _cells(self.cell_pattern, line)
        positions = self._positions(self._spans(line)) if len(cells) < self.width else None
        if not positions:
            return None
        by_position = dict(zip(positions, cells, strict=True))
        return [by_position.get(position, "") for position in range(self.width)]

    def _spans(self, line: str) -> list[Span]:
        return [
            found.span() for found in re.finditer(self.cell_pattern, _without_comment_mark(line).expandtabs())
        ]

    def _positions(self, spans: Sequence[Span]) -> list[int] | None:
        """None unless each cell is under one name, and has it to itself."""
        positions: list[int] = []
        for start, end in spans:
            above = [at for at, (left, right) in enumerate(self.headings) if start < right and left < end]
            if len(above) != 1 or above == positions[-1:]:
                return None
            positions += above
        return positions


def _without_comment_mark(line: str) -> str:
    """numpy and gnuplot write `# ` before the header."""
    return f" {line[1:]}" if line.startswith("# ") else line


def _cells(pattern: str, line: str) -> list[str]:
    cells = re.findall(pattern, _without_comment_mark(line))
    return [cell.strip('"') for cell in cells] if '"' in line else cells


REMEDY = "Save it as UTF-8, or state it in the profile, as in `files: {encoding: cp949}`."
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's mark, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LEGACY = ("cp1252", "cp949", "cp932", "gbk", "cp950")  # Western, Korean, Japanese and both Chinese
_START_BYTES = 4096
_BLOCK_BYTES = 1 << 20
_MAX_STRAY_ZEROS = 4  # with more zero bytes at its start, a file is binary


def possible_encodings(path: Path, stated: str | None) -> list[str]:
    """A byte-order mark or valid UTF-8 settles it, since neither happens by accident."""
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return [encoding]
    if utf16 := _unmarked_utf16(start):
        return [utf16]
    if start.count(0) > _MAX_STRAY_ZEROS:
        cause = "This is not a Parquet, xlsx or text file."
        raise HcmError(cause, "Export the table in one of those formats.")
    if _decodes(path, "utf-8"):
        return ["utf-8"]
    if stated:
        return [stated]
    fitting = [encoding for encoding in _LEGACY if _decodes(path, encoding)]
    if not fitting:
        raise SettingError("The file's encoding is not recognised.", REMEDY)
    return fitting


def _unmarked_utf16(start: bytes) -> str | None:
    """In UTF-16 each digit and Latin letter has a zero byte, always on the same side."""
    zeros_before = start[0::2].count(0)
    zeros_after = start[1::2].count(0)
    fewer, more = sorted([zeros_before, zeros_after])
    frequent = more > len(start) // 8
    one_sided = more > 4 * fewer
    if not (frequent and one_sided):
        return None
    return "utf-16-le" if zeros_after > zeros_before else "utf-16-be"


def _decodes(path: Path, encoding: str) -> bool:
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                decoder.decode(block)
    except UnicodeDecodeError:
        return False
    return True


CHUNK_CHARACTERS = 8 << 20  # about a batch of cells
SAMPLE_CHARACTERS = 1 << 20  # the delimiter and the header are looked for in these
MAX_QUOTED_LINES = 1000  # a quote that is open for longer is a stray one

# The last line is judged against the full rows just before it.
_TAIL_BYTES = 1 << 17
_TAIL_LINES = 20
_ROWS_BEFORE_LAST = 5

_DELIMITERS = ",;\t|"
_END_OF_FILE = "\x1a"  # as DOS programs write it
_WIDEST_CHARACTER = 4  # bytes, in UTF-32

Delimiter = str | AlignedColumns


@dataclass(frozen=True, order=True)
class _Fit:
    """How well a dialect suits a file. The fields are compared in this order."""

    header_score: int
    full_rows: int  # as wide as the header
    width: int


@dataclass(frozen=True)
class _Dialect:
    """One way to read a file, and its first rows when read that way."""

    encoding: str
    delimiter: Delimiter
    first_rows: list[list[str]]
    header_position: int
    fit: _Fit

    @property
    def header(self) -> list[str]:
        return self.first_rows[self.header_position]


def text_table(
    path: Path, settings: FileSettings, roles: ColumnRoles | None, *, may_be_growing: bool
) -> RawTable:
    possible = possible_encodings(path, settings.encoding)
    candidates = [_sniff(path, encoding, settings.delimiter, roles) for encoding in possible]
    dialect = _best(candidates)
    check_single_table(dialect.first_rows, dialect.header_position)
    _check_last_line(path, dialect, may_be_growing)
    equally_good = [other for other in candidates if other.fit.header_score == dialect.fit.header_score]
    notes: list[str] = []

    def batches(positions: Sequence[int]) -> Iterator[pl.DataFrame]:
        with _opened(path, dialect.encoding) as file:
            is_aligned = isinstance(dialect.delimiter, AlignedColumns)
            rows = file if is_aligned else _split(file, dialect.delimiter)
            for _ in range(dialect.header_position + 1):
                next(rows, None)
            for chunk in _chunks(file):
                batch = _read_regular(chunk, dialect, positions)
                if batch is None:
                    batch = _read_ragged(chunk, dialect, positions, notes)
                yield batch

    return RawTable(
        header=header_names(dialect.header),
        batches=batches,
        format="text",
        encodings=tuple(other.encoding for other in equally_good),
        notes=notes,
    )


@contextmanager
def _opened(path: Path, encoding: str) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding) as file:  # any line end reads as \n
            yield file
    except UnicodeError:
        raise SettingError(f"The file is not valid {encoding}.", REMEDY) from None
    except csv.Error as error:
        cause = f"A quote is misplaced or never closed ({error})."
        raise HcmError(cause, "Mend it, or export again.") from None


def _split(lines: Iterable[str], delimiter: Delimiter, strict: bool = False) -> Iterator[list[str]]:
    if isinstance(delimiter, AlignedColumns):
        return map(delimiter.split, lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _best(dialects: Sequence[_Dialect]) -> _Dialect:
    return max(dialects, key=lambda dialect: dialect.fit)


def _sniff(path: Path, encoding: str, stated_delimiter: str | None, roles: ColumnRoles | None) -> _Dialect:
    """The best dialect with this encoding."""
    with _opened(path, encoding) as file:
        lines = file.readlines(SAMPLE_CHARACTERS)[:SAMPLE_ROWS]
        if not any(line.strip() for line in lines):
            raise incomplete("The file is empty.")
        usable = []
        for delimiter in _possible_delimiters(lines, stated_delimiter):
            try:
                usable.append(_try_dialect(lines, encoding, delimiter, roles))
            except csv.Error as error:  # split by the wrong delimiter, a wide line is one huge cell
                failure = error
        if not usable:
            raise failure
    best = _best(usable)
    most_rows_are_full = best.fit.full_rows > len(lines) / 2
    if stated_delimiter or best.fit.header_score > 1 or most_rows_are_full:
        return best
    candidates = [_try_aligned(lines, encoding, pattern, roles) for pattern in CELL_PATTERNS]
    aligned = max(candidates, key=_fit_of_readings)
    if aligned.fit.full_rows > 1:
        return _best([best, aligned])
    if aligned.fit > best.fit and any(map(_has_row_names, candidates)):
        raise HcmError(
            "Each row has one cell more than the header, as when R or pandas adds row names.",
            "Give the extra column a name in the header, or export without row names.",
        )
    return best


def _fit_of_readings(dialect: _Dialect) -> _Fit:
    """A title that splits into as many words as there are columns must not count as one more full row."""
    below = dialect.first_rows[dialect.header_position + 1 :]
    full_rows = [row for row in below if len(row) == dialect.fit.width > 1]
    return replace(dialect.fit, full_rows=sum(map(has_number, full_rows)))


def _has_row_names(dialect: _Dialect) -> bool:
    below = dialect.first_rows[dialect.header_position + 1 :]
    return sum(len(row) == len(dialect.header) + 1 for row in below) > len(below) / 2


def _try_aligned(lines: list[str], encoding: str, cell_pattern: str, roles: ColumnRoles | None) -> _Dialect:
    columns = AlignedColumns(cell_pattern)
    dialect = _try_dialect(lines, encoding, columns, roles)
    return replace(dialect, delimiter=columns.under(lines[dialect.header_position :]))


def _possible_delimiters(lines: Sequence[str], stated: str | None) -> list[str]:
    if declared := re.match(r'"?sep=(.)', lines[0], re.IGNORECASE):  # Excel's convention
        return [declared[1]]
    if stated:
        return [stated]
    text = "".join(lines)
    return [delimiter for delimiter in _DELIMITERS if delimiter in text] or [","]


def _try_dialect(
    lines: list[str], encoding: str, delimiter: Delimiter, roles: ColumnRoles | None
) -> _Dialect:
    rows = list(_split(lines, delimiter))
    is_aligned = isinstance(delimiter, AlignedColumns)
    header = find_header(without_long_titles(rows) if is_aligned else rows, roles)
    width = len(rows[header.position])
    full_rows = sum(len(row) == width for row in rows[header.position :]) if width > 1 else 0
    return _Dialect(
        encoding=encoding,
        delimiter=delimiter,
        first_rows=rows,
        header_position=header.position,
        fit=_Fit(header.score, full_rows, width),
    )


def _check_last_line(path: Path, dialect: _Dialect, may_be_growing: bool) -> None:
    """A file that does not end in a line end may have been cut short."""
    lines = _last_lines(path, dialect.encoding)
    if not lines[-1].strip(" \t" + _END_OF_FILE):
        return
    if may_be_growing and is_fresh(path):
        raise incomplete("The file is still being written.")

    delimiter = dialect.delimiter
    if isinstance(delimiter, AlignedColumns):
        delimiter = AlignedColumns(delimiter.cell_pattern)  # without a header, it fills in no cells
    whole_lines = lines[1:]  # the first may start anywhere
    rows = [next(_split([line], delimiter)) for line in whole_lines[-_TAIL_LINES:] if line.strip()]
    if len(rows) < 2:
        return
    *before, last = rows
    width = len(dialect.header)
    others_are_full = all(len(row) >= width for row in before[-_ROWS_BEFORE_LAST:])
    starts_like_data = _without_numbers(before[-1][0]).startswith(_without_numbers(last[0]))  # not a footer
    if len(last) < width and others_are_full and starts_like_data:
        raise incomplete(f"The last line is cut short: it has {len(last)} of {width} cells.")


def _without_numbers(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _last_lines(path: Path, encoding: str) -> list[str]:
    with path.open("rb") as file:
        byte_order_mark = file.read(_WIDEST_CHARACTER) if encoding in ("utf-16", "utf-32") else b""
        start = path.stat().st_size - _TAIL_BYTES
        start -= start % _WIDEST_CHARACTER
        file.seek(max(start, len(byte_order_mark)))
        tail = byte_order_mark + file.read()
    return re.split(r"\r\n?|\n", tail.decode(encoding, errors="ignore"))


def _chunks(file: TextIO) -> Iterator[str]:
    """Whole lines, and whole quoted cells as far as the quotes pair up."""
    while chunk := file.read(CHUNK_CHARACTERS):
        line = file.readline()
        parts = [chunk, line]
        quotes = chunk.count('"') + line.count('"')
        while quotes % 2 and line and len(parts) < MAX_QUOTED_LINES:
            line = file.readline()
            parts.append(line)
            quotes += line.count('"')
        yield "".join(parts).rstrip(_END_OF_FILE)


def _has_open_quote(chunk: str) -> bool:
    return chunk.count('"') % 2 == 1


def _read_regular(chunk: str, dialect: _Dialect, positions: Sequence[int]) -> pl.DataFrame | None:
    """The fast way, for a chunk whose lines all have the header's width. None for any other."""
    if isinstance(dialect.delimiter, AlignedColumns):
        return None
    spaces_matter = dialect.delimiter == " " or f'{dialect.delimiter} "' in chunk  # pyarrow skips none
    has_gap = "\n\n" in chunk and 0 < len(re.findall("\n\n+", chunk.strip("\n"))) <= MOST_GAPS
    if spaces_matter or has_gap or _has_open_quote(chunk):
        return None
    every = [str(position) for position in range(len(dialect.header))]
    chosen = [str(position) for position in positions]
    as_text = dict.fromkeys(chosen, pa.string())
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(chunk.encode()),
            pyarrow.csv.ReadOptions(column_names=every, block_size=8 * CHUNK_CHARACTERS),  # one block
            pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=as_text, include_columns=chosen),
        )
    except (pa.ArrowInvalid, ValueError):
        return None
    return pl.DataFrame(table)


def _read_ragged(chunk: str, dialect: _Dialect, positions: Sequence[int], notes: list[str]) -> pl.DataFrame:
    width = len(dialect.header)
    lines = list(_split(io.StringIO(chunk), dialect.delimiter, _has_open_quote(chunk)))
    rows = [row for row in lines if row]
    after_gap = [at > 0 and not lines[at - 1] for at, row in enumerate(lines) if row]
    short = sum(width // 2 < len(row) < width for row in rows)  # shorter ones are notes, not data
    if short:
        notes.append(f"{short:,} lines have fewer cells than the header; their last columns count as empty.")
    columns = []
    for position in positions:
        cells = [row[position] if position < len(row) else None for row in rows]
        columns.append(pl.Series(str(position), cells, pl.String))
    overflows = [any(cell.strip() for cell in row[width:]) for row in rows]
    marks = [pl.Series(OVERFLOW, overflows, pl.Boolean), pl.Series(AFTER_GAP, after_gap, pl.Boolean)]
    return pl.DataFrame([*columns, *marks])
