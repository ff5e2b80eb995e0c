"""CSV, TSV and columns kept apart by spaces: find how a file is written, then read it as text in chunks."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import median_high
from typing import NamedTuple, Self, TextIO

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.profile import FileSettings
from hcm_monitor.readers import raw
from hcm_monitor.readers.names import ColumnRoles
from hcm_monitor.wording import MAX_QUOTED

CHUNK_CHARACTERS = 8 << 20  # about a batch of cells
SAMPLE_CHARACTERS = 1 << 20  # the delimiter and the header are looked for in these
MAX_QUOTED_LINES = 1000  # a quote that is open for longer is a stray one
_DELIMITERS = ",;\t|"
_LAST_ROWS = 20  # of those searched; they are the table's, however long the preamble
_SENTENCE_END = re.compile(r"[a-z]{4}[.:]$")  # longer than an abbreviation
_END_OF_FILE = "\x1a"  # as DOS programs write it

# The last line is judged against the full rows just before it.
_TAIL_BYTES = 1 << 17
_ROWS_BEFORE_LAST = 5
_WIDEST_CHARACTER = 4  # bytes, in UTF-32

# With "ascii" among its candidates, charset-normalizer would stop at the first that looks likely.
_NARROW = ["utf_8", "cp1252", "cp949", "cp932", "gbk", "cp950"]  # Western, Korean, Japanese and both Chinese
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_START_BYTES = 4096
_MAX_STRAY_ZEROS = 4  # with more zero bytes at its start, a file is in a wide encoding, or binary
_FIRST_LINES = 50
_SAMPLE_BYTES = 4 << 20
_NOT_ASCII = bytes(range(0x80, 0x100))
_EAST_ASIAN_WORD = rb"[\x80-\xff]{2}"
_ENCODING_REMEDY = "Save it as UTF-8, or state it in the profile, as in `files: {encoding: cp949}`."

_LINE = re.compile(r".*\n|.+")
_QUOTED = r'"[^"]*"'
_DATE_AND_CLOCK = r"\d+[-/.]\w+[-/.]\d+ \d\d?:\d\d\S*(?: [AaPp][Mm]\b)?"
# What one cell may be among spaces.
_WORDS = rf"{_QUOTED}|\S+(?: \S+)*"  # with single spaces between them
_WORD = rf"{_QUOTED}|\S+"
_WORD_OR_TIME = rf"{_DATE_AND_CLOCK}|{_WORD}"
_HEADER_MARK = re.compile(r"^#(?= )")  # as numpy and gnuplot write it
_READING = re.compile(r'(?:^|[,;\t|])[ "]*[-+]?\d[\d.]*\b|\d +[-+]?\d')  # whatever the delimiter
_ROW_COUNT = re.compile(r"\s*\(?\d+ rows?\b")  # as databases end their output

Span = tuple[int, int]


class _Fit(NamedTuple):
    """How well a dialect suits a file. The fields are compared in this order."""

    header_score: int
    full_rows: int  # as wide as the header
    width: int


@dataclass(frozen=True)
class _Dialect:
    """One way to split a file, and its first rows when split that way."""

    delimiter: "str | _AlignedColumns"
    first_rows: list[list[str]]
    header: raw.HeaderRow
    fit: _Fit

    @property
    def header_position(self) -> int:
        return self.header.position

    @property
    def rows_below_header(self) -> list[list[str]]:
        return self.first_rows[self.header_position + 1 :]

    @property
    def is_regular(self) -> bool:
        return self.fit.full_rows > 1 + len(self.rows_below_header) / 2

    @property
    def end(self) -> int:
        """The position after the last row that is as wide as the header."""
        return max(at for at, row in enumerate(self.first_rows, 1) if len(row) == self.fit.width)

    def is_preamble_of(self, other: "_Dialect") -> bool:
        """Tell whether this splits only what stands above a wider table."""
        is_wider = other.header.has_data and (other.fit.width > self.fit.width or not self.header.has_data)
        is_long = other.fit.full_rows > raw.MIN_ROWS_BELOW_PREAMBLE
        return is_wider and is_long and not self.header.is_certain and self.end <= other.header_position


def text_table(
    path: Path, settings: FileSettings, roles: ColumnRoles | None, *, may_be_growing: bool
) -> raw.RawTable:
    """Open a text file in the way that shows the most of the profile's columns."""
    encodings = _possible_encodings(path, settings.encoding)
    dialects = {encoding: _find_dialect(path, encoding, settings.delimiter, roles) for encoding in encodings}
    encoding = max(encodings, key=lambda each: dialects[each].fit)
    dialect = dialects[encoding]
    raw.check_single_table(dialect.first_rows, dialect.header_position)
    _check_last_line(path, encoding, dialect, may_be_growing)
    notes: list[str] = []

    def batches(positions: Sequence[int]) -> Iterator[pl.DataFrame]:
        with _opened(path, encoding) as file:
            rows = _split(file, dialect.delimiter) if isinstance(dialect.delimiter, str) else file
            for _ in range(dialect.header_position + 1):
                next(rows, None)
            for chunk in _chunks(file):
                batch = _read_regular(chunk, dialect, positions)
                yield _read_ragged(chunk, dialect, positions, notes) if batch is None else batch

    equally_good = [each for each in encodings if dialects[each].fit.header_score == dialect.fit.header_score]
    header = raw.header_names(dialect.first_rows[dialect.header_position])
    return raw.RawTable(header, batches, format="text", encodings=tuple(equally_good), notes=notes)


def _possible_encodings(path: Path, stated: str | None) -> list[str]:
    """Ask charset-normalizer which encodings the bytes allow, the likeliest first.

    A log has too few letters for its first choice to be trusted, so all are kept. Unicode does not
    happen by accident, and goes before the stated encoding.
    """
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if start.startswith(_WIDE_MARKS):
        return ["utf-32" if start.startswith(codecs.BOM_UTF32_LE) else "utf-16"]
    is_wide = start.count(0) > _MAX_STRAY_ZEROS
    sample = start if is_wide else _sample_lines(path)
    if not is_wide and (sample.isascii() or sample.startswith(codecs.BOM_UTF8)):
        return ["utf-8-sig"]

    from charset_normalizer import from_bytes

    # Tables look messy to the library. Its limit on that serves only to tell wide text from binary data.
    candidates, most_mess = (_WIDE, 1.0) if is_wide else (_NARROW, math.inf)
    matches = from_bytes(sample, cp_isolation=candidates, threshold=most_mess)
    fitting = [name.replace("_", "-") for match in matches for name in match.could_be_from_charset]
    if unicode := [name for name in fitting if name.startswith("utf")]:
        return unicode[:1]
    if is_wide:
        raise HcmError(
            "This is not a Parquet, xlsx or text file.", "Export the table in one of those formats."
        )
    if not (stated or fitting):
        raise SettingError("The file's encoding is not recognised.", _ENCODING_REMEDY)
    if not re.search(_EAST_ASIAN_WORD, sample):  # or the library would read µm as one Korean letter
        fitting.sort(key=lambda name: name != "cp1252")
    return [stated] if stated else fitting


def _sample_lines(path: Path) -> bytes:
    """Take the first lines and those beyond ASCII, since a file may not fit in memory."""
    with path.open(encoding="latin-1", newline="") as file:  # bytes as they are, split at any line end
        sample = "".join(islice(file, _FIRST_LINES)).encode("latin-1")
        while len(sample) < _SAMPLE_BYTES and (block := file.read(SAMPLE_CHARACTERS) + file.readline()):
            if not block.isascii():
                lines = block.encode("latin-1").splitlines(keepends=True)
                sample += b"".join(line for line in lines if not line.isascii())
    trimmed = sample.rstrip(_NOT_ASCII)  # a file that is cut short may end in half a character
    return sample if trimmed.isascii() else trimmed


@contextmanager
def _opened(path: Path, encoding: str) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding) as file:  # any line end reads as \n
            yield file
    except UnicodeError:
        raise SettingError(
            f"The file is not valid {encoding.removesuffix('-sig')}.", _ENCODING_REMEDY
        ) from None
    except csv.Error as error:
        cause = f"A quote is misplaced or never closed ({error})."
        raise HcmError(cause, "Mend it, or export again.") from None


def _split(
    lines: Iterable[str], delimiter: "str | _AlignedColumns", strict: bool = False
) -> Iterator[list[str]]:
    if isinstance(delimiter, str):
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return map(delimiter.split, lines)


def _find_dialect(path: Path, encoding: str, stated: str | None, roles: ColumnRoles | None) -> _Dialect:
    """Search the first lines, and further down if they leave a doubt."""
    with _opened(path, encoding) as file:
        text = file.read(SAMPLE_CHARACTERS) + file.readline()
        if not text or text.isspace():
            raise raw.incomplete("The file is empty.")
        first_lines = [line[0] for line in islice(_LINE.finditer(text), raw.SAMPLE_ROWS)]
        dialect = _best_dialect(first_lines, stated, roles)
        if dialect.header.is_certain:
            return dialect
        lines = _LINE.findall(text)
        depth = raw.search_depth(map(bool, map(_READING.search, lines)))
        if min(depth, len(lines)) > raw.SAMPLE_ROWS + dialect.header_position + 1:
            dialect = _best_dialect(lines[:depth], stated, roles)
        has_ids = isinstance(dialect.delimiter, str) and re.search(r"\d", lines[len(lines) // 2])
        is_table = dialect.header.has_data or (dialect.is_regular and has_ids)
        if not is_table and (len(lines) > raw.MAX_HEADER_ROW or file.read(1)):
            raise raw.no_header()
    return dialect


def _best_dialect(lines: list[str], stated: str | None, roles: ColumnRoles | None) -> _Dialect:
    """Try each delimiter, and spaces if none gives a table."""
    text = "".join(lines)
    declared = re.match(r'"?sep=(.)', text, re.IGNORECASE)  # Excel's convention
    present = "".join(delimiter for delimiter in _DELIMITERS if delimiter in text)
    delimited = []
    for delimiter in declared[1] if declared else stated or present or ",":
        try:
            delimited.append(_try_dialect(lines, delimiter, roles))
        except csv.Error as error:  # split by the wrong delimiter, a wide line is one huge cell
            failure = error
    if not delimited:
        raise failure
    best = max(_without_preambles(delimited), key=lambda dialect: dialect.fit)
    reaches_the_end = len(best.first_rows) - best.end <= raw.MIN_ROWS_BELOW_PREAMBLE
    if stated or best.fit.header_score > 2 or (best.fit.full_rows > len(lines) / 2 and reaches_the_end):
        return best

    spaced = [_try_dialect(lines, _AlignedColumns(cell), roles) for cell in (_WORDS, _WORD, _WORD_OR_TIME)]
    aligned = max(_without_preambles(spaced), key=_fit_of_readings)
    if best.is_preamble_of(aligned):
        return aligned
    is_enough = best.fit.header_score > 1 or best.fit.full_rows > len(lines) / 2
    if is_enough or aligned.fit <= best.fit or aligned.is_preamble_of(best):
        return best
    if aligned.fit.full_rows > 1:
        return aligned
    if any(map(_has_row_names, spaced)):
        raise HcmError(
            "Each row has one cell more than the header, as when R or pandas adds row names.",
            "Give the extra column a name in the header, or export without row names.",
        )
    return best


def _without_preambles(dialects: list[_Dialect]) -> list[_Dialect]:
    return [dialect for dialect in dialects if not any(map(dialect.is_preamble_of, dialects))]


def _try_dialect(lines: list[str], delimiter: "str | _AlignedColumns", roles: ColumnRoles | None) -> _Dialect:
    rows = list(_split(lines, delimiter))
    if isinstance(delimiter, str):
        header = raw.find_header(rows, roles)
    else:
        header = raw.find_header(_without_sentences(rows), roles)
        delimiter = delimiter.under(lines[header.position :])
    names = rows[header.position]
    spare_cells = rows[(header.position + len(rows)) // 2][len(names) :]
    if set(spare_cells) == {raw.FILLER}:  # a controller's unused channels, which have no names
        names += [""] * len(spare_cells)
    width = len(names)
    full_rows = sum(len(row) == width for row in rows[header.position :]) if width > 1 else 0
    return _Dialect(delimiter, rows, header, _Fit(header.score, full_rows, width))


def _without_sentences(rows: list[list[str]]) -> list[list[str]]:
    """Empty the lines of prose above a header. Split at their spaces, they may have more words than it."""
    width = median_high([len(row) for row in rows if raw.has_number(row)][-_LAST_ROWS:] or [0])
    fitting = [at for at, row in enumerate(rows) if len(row) == width and not raw.has_number(row)]
    last = max(fitting, default=0)
    is_sentence = [len(row) > width or _SENTENCE_END.search(" ".join(row)) for row in rows[:last]]
    return [[] if at < last and is_sentence[at] else row for at, row in enumerate(rows)]


def _fit_of_readings(dialect: _Dialect) -> _Fit:
    """A title that splits into as many words as there are columns must not count as one more full row."""
    full_rows = [row for row in dialect.rows_below_header if len(row) == dialect.fit.width > 1]
    return dialect.fit._replace(full_rows=sum(map(raw.has_number, full_rows)))


def _has_row_names(dialect: _Dialect) -> bool:
    rows = dialect.rows_below_header
    return sum(len(row) == dialect.fit.width + 1 for row in rows) > len(rows) / 2


def _check_last_line(path: Path, encoding: str, dialect: _Dialect, may_be_growing: bool) -> None:
    """Refuse a file that lacks its last line end, if it seems to have been cut short."""
    with path.open("rb") as file:
        byte_order_mark = file.read(_WIDEST_CHARACTER) if encoding in ("utf-16", "utf-32") else b""
        start = path.stat().st_size - _TAIL_BYTES
        file.seek(max(start - start % _WIDEST_CHARACTER, len(byte_order_mark)))
        tail = byte_order_mark + file.read()
    text = tail.decode(encoding, errors="ignore")
    if text.rstrip(" \t" + _END_OF_FILE)[-1:] in ("", "\r", "\n"):
        return
    if may_be_growing and raw.is_fresh(path):
        raise raw.incomplete("The file is still being written.")

    delimiter = dialect.delimiter
    if isinstance(delimiter, _AlignedColumns):
        delimiter = _AlignedColumns(delimiter.cell_pattern)  # without a header, it fills in no cells
    lines = re.split(r"\r\n?|\n", text)
    whole_lines = [line for line in lines[1:] if line.strip()]  # the first may start anywhere
    if len(whole_lines) < 2:
        return
    *before, last = (next(_split([line], delimiter)) for line in whole_lines[-_ROWS_BEFORE_LAST - 1 :])
    width = dialect.fit.width
    others_are_full = all(len(row) >= width for row in before)
    usual_start, last_start = (re.sub(r"\d+", "0", row[0]) for row in (before[-1], last))
    if len(last) < width and others_are_full and usual_start.startswith(last_start):  # so not a footer
        raise raw.incomplete(f"The last line is cut short: it has {len(last)} of {width} cells.")


def _chunks(file: TextIO) -> Iterator[str]:
    """Yield whole lines, and whole quoted cells as far as the quotes pair up."""
    while chunk := file.read(CHUNK_CHARACTERS):
        line = file.readline()
        parts = [chunk, line]
        is_open = _has_open_quote(chunk) != _has_open_quote(line)
        while is_open and line and len(parts) < MAX_QUOTED_LINES:
            line = file.readline()
            parts.append(line)
            is_open ^= _has_open_quote(line)
        yield "".join(parts).rstrip(_END_OF_FILE)


def _has_open_quote(chunk: str) -> bool:
    return '"' in chunk and chunk.count('"') % 2 == 1  # finding none is many times faster than counting


def _read_regular(chunk: str, dialect: _Dialect, positions: Sequence[int]) -> pl.DataFrame | None:
    """Read a chunk the fast way. None unless its lines all have the header's width."""
    if not isinstance(dialect.delimiter, str):
        return None
    spaces_matter = dialect.delimiter == " " or ('"' in chunk and f'{dialect.delimiter} "' in chunk)
    data = chunk.encode()
    is_line_end = np.frombuffer(data, np.uint8) == ord("\n")
    has_empty_line = (is_line_end[1:] & is_line_end[:-1]).any()  # several times faster than `in`
    has_gap = has_empty_line and 0 < len(re.findall("\n\n+", chunk.strip("\n"))) <= raw.MOST_GAPS
    if spaces_matter or has_gap or _has_open_quote(chunk):  # pyarrow skips no spaces
        return None
    every = [str(position) for position in range(dialect.fit.width)]
    chosen = [str(position) for position in positions]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=every, block_size=8 * CHUNK_CHARACTERS),  # one block
            pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(chosen, pa.string()), include_columns=chosen
            ),
        )
    except ValueError:
        return None
    return pl.DataFrame(table)


def _read_ragged(chunk: str, dialect: _Dialect, positions: Sequence[int], notes: list[str]) -> pl.DataFrame:
    """Read any chunk, with marks on the lines that are too long or come after an empty one."""
    width = dialect.fit.width
    lines = list(_split(io.StringIO(chunk), dialect.delimiter, strict=_has_open_quote(chunk)))
    rows = [row for row in lines if row]
    short = sum(width // 2 < len(row) < width and raw.has_number(row) for row in rows)  # others are notes
    if short:
        notes.append(f"{short:,} lines have fewer cells than the header; their last columns count as empty.")
    columns = []
    for position in positions:
        cells = [row[position] if position < len(row) else None for row in rows]
        columns.append(pl.Series(str(position), cells, pl.String))
    overflows = [any(cell.strip() for cell in row[width:]) for row in rows]
    after_gap = [at > 0 and not lines[at - 1] for at, row in enumerate(lines) if row]
    marks = [pl.Series(raw.OVERFLOW, overflows, pl.Boolean), pl.Series(raw.AFTER_GAP, after_gap, pl.Boolean)]
    return pl.DataFrame([*columns, *marks])


@dataclass(frozen=True)
class _AlignedColumns:
    """Splits lines whose cells are kept apart by spaces, as programs print them."""

    cell_pattern: str
    width: int = 0  # 0 until the header is known
    headings: tuple[Span, ...] = ()  # where each name stands, if cells keep under their names

    def under(self, lines: Sequence[str]) -> Self:
        """Learn the columns' places from the header and some lines below it."""
        header, *below = (_spans(self.cell_pattern, line) for line in lines)
        placed = replace(self, width=len(header), headings=tuple(header))
        full_rows = [spans for spans in below if len(spans) == len(header)]
        in_place = sum(placed._positions(spans) is not None for spans in full_rows)
        return placed if in_place >= len(full_rows) / 2 else replace(placed, headings=())

    def split(self, line: str) -> list[str]:
        """Split a line. An empty cell leaves no mark, so only the others' places can tell which it is."""
        cells = _cells(self.cell_pattern, line)
        if not self.width or not cells:
            return cells
        if _ROW_COUNT.match(line):
            return [line.strip()]
        if len(cells) == self.width:  # which a cell of two words and an empty one are too
            return self._with_gaps(_WORDS, line) or cells
        if placed := self._with_gaps(self.cell_pattern, line):
            return placed
        words = _cells(_WORD_OR_TIME, line)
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

    def _with_gaps(self, pattern: str, line: str) -> list[str] | None:
        cells = _cells(pattern, line)
        positions = self._positions(_spans(pattern, line)) if len(cells) < self.width else None
        if not positions:
            return None
        by_position = dict(zip(positions, cells, strict=True))
        return [by_position.get(position, "") for position in range(self.width)]

    def _positions(self, spans: Sequence[Span]) -> list[int] | None:
        """Find each cell's column. None unless each is under one name, and has it to itself."""
        positions: list[int] = []
        for start, end in spans:
            above = [at for at, (left, right) in enumerate(self.headings) if start < right and left < end]
            if len(above) != 1 or above == positions[-1:]:
                return None
            positions += above
        return positions


def _cells(pattern: str, line: str) -> list[str]:
    return [cell.strip('"') for cell in re.findall(pattern, _HEADER_MARK.sub(" ", line))]


def _spans(pattern: str, line: str) -> list[Span]:
    return [found.span() for found in re.finditer(pattern, _HEADER_MARK.sub(" ", line).expandtabs())]
