"""CSV, TSV and the like, read as text in chunks."""

import csv
import io
import re
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import polars as pl
import pyarrow as pa
import pyarrow.csv

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.files import encodings
from hcm_monitor.logs.files.header import SAMPLE_ROWS, check_single_table, find_header, header_names
from hcm_monitor.logs.files.raw import OVERFLOW, RawTable, incomplete
from hcm_monitor.logs.shapes.layout import Wanted
from hcm_monitor.profile import FileSettings

CHUNK = 8 << 20  # characters
SAMPLE = 1 << 20
FRESH_SECONDS = 5
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class _Dialect:
    encoding: str
    delimiter: str
    rows: list[list[str]]  # the first few
    header: int
    fit: tuple[float, ...]


def text_table(path: Path, settings: FileSettings, wanted: Wanted | None, growing: bool) -> RawTable:
    """`growing` says that a tool may be writing the file now."""
    possible = encodings.possible_encodings(path, settings.encoding)
    dialects = [_sniff(path, encoding, settings.delimiter, wanted) for encoding in possible]
    dialect = max(dialects, key=lambda each: each.fit)
    check_single_table(dialect.rows, dialect.header)
    _check_last_line(path, dialect, growing)
    tied = tuple(each.encoding for each in dialects if each.fit[0] == dialect.fit[0])
    notes: list[str] = []

    def batches(positions: Sequence[int]) -> Iterator[pl.DataFrame]:
        width = len(dialect.rows[dialect.header])
        with _opened(path, dialect.encoding) as file:
            deque(islice(_reader(file, dialect.delimiter), dialect.header + 1), maxlen=0)
            for chunk in _chunks(file):
                regular = _regular(chunk, dialect.delimiter, width, positions)
                yield (
                    _ragged(chunk, dialect.delimiter, width, positions, notes) if regular is None else regular
                )

    return RawTable(header_names(dialect.rows[dialect.header]), batches, "text", tied, notes)


@contextmanager
def _opened(path: Path, encoding: str) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding) as file:  # any line end reads as \n
            yield file
    except UnicodeError:
        raise HcmError(f"The file is not valid {encoding}.", encodings.REMEDY) from None
    except csv.Error as error:
        raise HcmError(
            f"A quote is misplaced or never closed ({error}).", "Mend it, or export again."
        ) from None


def _reader(lines: Any, delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _sniff(path: Path, encoding: str, stated: str | None, wanted: Wanted | None) -> _Dialect:
    with _opened(path, encoding) as file:
        lines = file.readlines(SAMPLE)[:SAMPLE_ROWS]
        if not any(line.strip() for line in lines):
            raise incomplete("The file is empty.")
        declared = re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)
        present = [mark for mark in _DELIMITERS if any(mark in line for line in lines)]
        marks = declared[1] if declared else [stated] if stated else present or [","]
        usable = []
        for mark in marks:
            try:
                usable.append(_dialect(lines, encoding, mark, wanted))
            except csv.Error as error:  # split by the wrong mark, a wide line is one huge cell
                failure = error
        if not usable:
            raise failure
        return max(usable, key=lambda each: each.fit)


def _dialect(lines: list[str], encoding: str, delimiter: str, wanted: Wanted | None) -> _Dialect:
    rows = list(_reader(lines, delimiter))
    header, names = find_header(rows, wanted)
    width = len(rows[header])
    alike = sum(len(row) == width for row in rows[header:]) if width > 1 else 0
    return _Dialect(encoding, delimiter, rows, header, (names, alike, width))


def _check_last_line(path: Path, dialect: _Dialect, growing: bool) -> None:
    lines = _tail(path, dialect.encoding)
    if not lines[-1].strip(" \t\x1a"):
        return
    if growing and abs(time.time() - path.stat().st_mtime) < FRESH_SECONDS:
        raise incomplete("The file is still being written.")
    *before, last = [
        row for line in lines[1:][-20:] for row in _reader([line], dialect.delimiter) if row
    ] or [[]]
    width = len(dialect.rows[dialect.header])
    if before and len(last) < width and all(len(row) >= width for row in before[-5:]):
        outline, previous = (re.sub(r"\d+", "0", row[0]) for row in (last, before[-1]))
        if previous.startswith(outline):  # or else it is a footer
            raise incomplete(f"The last line is cut short: it has {len(last)} of {width} cells.")


def _tail(path: Path, encoding: str) -> list[str]:
    with path.open("rb") as file:
        mark = file.read(4) if encoding in ("utf-16", "utf-32") else b""
        file.seek(max(len(mark), (path.stat().st_size - (1 << 17)) // 4 * 4))
        return re.split(r"\r\n?|\n", (mark + file.read()).decode(encoding, errors="ignore"))


def _chunks(file: TextIO) -> Iterator[str]:
    """Whole lines, and whole quoted cells as far as the quotes pair up."""
    while chunk := file.read(CHUNK):
        lines = [chunk, file.readline()]
        quotes = chunk.count('"') + lines[1].count('"')
        while quotes % 2 and lines[-1] and len(lines) < 1000:
            lines.append(file.readline())
            quotes += lines[-1].count('"')
        yield "".join(lines).rstrip("\x1a")


def _regular(chunk: str, delimiter: str, width: int, positions: Sequence[int]) -> pl.DataFrame | None:
    """The fast way, for a chunk whose lines all have the header's width."""
    if chunk.count('"') % 2 or f'{delimiter} "' in chunk or delimiter == " ":
        return None
    names = [str(at) for at in positions]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(chunk.encode()),
            pyarrow.csv.ReadOptions(column_names=[str(at) for at in range(width)], block_size=8 * CHUNK),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=names),
        )
    except (pa.ArrowInvalid, ValueError):
        return None
    return pl.DataFrame(table)


def _ragged(
    chunk: str, delimiter: str, width: int, positions: Sequence[int], notes: list[str]
) -> pl.DataFrame:
    rows = [row for row in _reader(io.StringIO(chunk), delimiter, strict=chunk.count('"') % 2 == 1) if row]
    if short := Counter(width // 2 < len(row) < width for row in rows)[True]:
        notes.append(f"{short:,} lines have fewer cells than the header; their last columns count as empty.")
    columns = [
        pl.Series(str(at), [row[at] if at < len(row) else None for row in rows], pl.String)
        for at in positions
    ]
    overflow = pl.Series(OVERFLOW, [any(cell.strip() for cell in row[width:]) for row in rows], pl.Boolean)
    return pl.DataFrame([*columns, overflow])
