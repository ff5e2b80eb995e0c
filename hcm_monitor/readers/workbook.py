"""Excel workbooks, read as text with every digit of their numbers.

What a workbook's XML says and its reader does not: merged cells, and Excel's newer errors.
"""

import io
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import fastexcel
import numpy as np
import numpy.typing as npt
import polars as pl

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.profile import FileSettings, fold
from hcm_monitor.readers.cells import as_duration_text
from hcm_monitor.readers.names import ColumnRoles, some
from hcm_monitor.readers.raw import (
    SAMPLE_ROWS,
    RawTable,
    check_single_table,
    check_width,
    find_header,
    frame_table,
    header_names,
    incomplete,
)

_MERGED = rb'<(?:\w+:)?mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"'
_ERROR_VALUE = rb"(<(?:\w+:)?v>)#[^<\s]+[!?]<"


@dataclass(frozen=True)
class MergedRows:
    """Counted from 0. The value is in the first row."""

    column: int
    rows: range


def column_number(letters: str) -> int:
    """A is 1, Z is 26 and AA is 27."""
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number


def merged_rows(content: bytes, sheet: str) -> list[MergedRows]:
    """None are found in the older format, which has no XML."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            xml = archive.read(_part_name(archive, sheet))
    except (zipfile.BadZipFile, KeyError, ElementTree.ParseError):
        return []
    after_cells = xml[xml.rfind(b"sheetData>") :]
    merges = []
    for letters, first, last in re.findall(_MERGED, after_cells):
        rows = range(int(first) - 1, int(last))
        if len(rows) > 1:
            merges.append(MergedRows(column_number(letters.decode()) - 1, rows))
    return merges


def _part_name(archive: zipfile.ZipFile, sheet: str) -> str:
    book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    sheets = {each.get("name"): each.attrib for each in book.iterfind(".//{*}sheet")}
    link = next((value for key, value in sheets[sheet].items() if key.endswith("}id")), None)
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {each.get("Id"): each.get("Target", "") for each in links}[link]
    return target[1:] if target.startswith("/") else f"xl/{target}"


def with_plain_errors(content: bytes) -> bytes:
    """The workbook with #N/A for errors such as #SPILL!, at which its reader gives up."""
    mended = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as archive, zipfile.ZipFile(mended, "w") as copy:
        for name in archive.namelist():
            copy.writestr(name, re.sub(_ERROR_VALUE, rb"\1#N/A<", archive.read(name)))
    return mended.getvalue()


# A workbook is loaded whole, so these bound the memory that it takes.
MAX_UNPACKED = 500_000_000  # bytes
MAX_CELLS = 50_000_000
_SHEET_START_BYTES = 4096  # a sheet's XML states its extent within these
_NEAR_DAY_ZERO = r"^(1899|1900|1904)-\d\d-\d\d "


def workbook_table(path: Path, settings: FileSettings, roles: ColumnRoles | None) -> RawTable:
    _check_size(path)
    try:
        return _read_despite_errors(path.read_bytes(), settings, roles)
    except fastexcel.FastExcelError as error:
        cause = f"This cannot be read as a workbook ({str(error).splitlines()[0]})."
        remedy = "Save it as xlsx without a password."
        raise HcmError(cause, remedy) from None


def _read_despite_errors(content: bytes, settings: FileSettings, roles: ColumnRoles | None) -> RawTable:
    try:
        return _read(content, settings, roles)
    except fastexcel.CalamineError as error:
        if "cell error value" not in str(error):
            raise
    return _read(with_plain_errors(content), settings, roles)


def _read(content: bytes, settings: FileSettings, roles: ColumnRoles | None) -> RawTable:
    book = fastexcel.read_excel(content)
    sheets = {name: _load_text(book, name) for name in _sheet_names(book, settings.sheet)}
    name, header_position = _choose_sheet(sheets, roles)
    text = sheets[name]
    numbers = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="float")
    columns = list(map(_unrounded, text, numbers.to_polars()))
    first_column = numbers.selected_columns[0].absolute_index  # empty ones before it are not loaded
    columns = _with_durations(columns, book, name, first_column)
    columns = _filled_down(columns, merged_rows(content, name), first_column, header_position)
    header = _first_rows(pl.DataFrame(columns))[header_position]
    body = pl.DataFrame(columns).slice(header_position + 1)
    return RawTable(
        header=header_names(header),
        batches=frame_table(body).batches,
        format="workbook",
        sheet=name if len(sheets) > 1 else None,
    )


def _check_size(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(2) == b"\xd0\xcf":  # the older format, which is not packed
            return
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
            if size > MAX_UNPACKED:
                cause = f"The workbook unpacks to {size:,} bytes; the limit is {MAX_UNPACKED:,}."
                raise HcmError(cause, "Save it as CSV or Parquet.")
            for name in archive.namelist():
                if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
                    with archive.open(name) as sheet:
                        _check_extent(sheet.read(_SHEET_START_BYTES).decode(errors="ignore"))
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError):
        raise incomplete("The workbook is cut short or damaged.") from None


def _check_extent(xml: str) -> None:
    """A sheet is loaded as a full rectangle, so one stray cell far away can take all memory."""
    corner = re.search(r'<dimension ref="\w+:([A-Z]{1,3})(\d{1,8})"', xml)
    if corner is None:
        return
    letters, row = corner.groups()
    if column_number(letters) * int(row) > MAX_CELLS:
        cause = f"A sheet reaches cell {letters}{row}; the limit is {MAX_CELLS:,} cells."
        raise HcmError(cause, "Delete the unused rows and columns, or save it as CSV.")


def _sheet_names(book: fastexcel.ExcelReader, stated: str | None) -> list[str]:
    names = [name for name in book.sheet_names if stated is None or fold(name) == fold(stated)]
    if not names:
        cause = f"There is no sheet {stated!r}, only {some(book.sheet_names)}."
        raise SettingError(cause, "Correct files.sheet.")
    return names


def _load_text(book: fastexcel.ExcelReader, name: str) -> pl.DataFrame:
    sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
    check_width(sheet.width)
    return sheet.to_polars()


def _first_rows(text: pl.DataFrame) -> list[list[str]]:
    return [[cell or "" for cell in row] for row in text.head(SAMPLE_ROWS).iter_rows()]


def _choose_sheet(sheets: dict[str, pl.DataFrame], roles: ColumnRoles | None) -> tuple[str, int]:
    """The sheet that has the profile's columns, or else the largest; and its header's position."""
    first_rows = {name: _first_rows(text) for name, text in sheets.items() if text.height}
    if not first_rows:
        raise incomplete("The workbook is empty.")
    headers = {name: find_header(rows, roles) for name, rows in first_rows.items()}
    header_cells = {name: first_rows[name][header.position] for name, header in headers.items()}

    with_id = [name for name, header in headers.items() if header.score]
    with_readings = [name for name in with_id if roles and roles.has_readings(header_cells[name])]
    largest = max(first_rows, key=lambda name: sheets[name].height * sheets[name].width)
    fitting = with_readings or with_id or [largest]
    if len(fitting) > 1:
        cause = f"The sheets {some(fitting)} could each be the table."
        raise SettingError(cause, f"Name one in the profile, as in `files: {{sheet: {fitting[0]}}}`.")
    name = fitting[0]
    check_single_table(first_rows[name], headers[name].position)
    return name, headers[name].position


def _unrounded(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """As text, a number comes rounded to nine decimals. A text cell equals its number, and so stays."""
    was_rounded = (text.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    return numbers.cast(pl.String).zip_with(was_rounded, text).alias(text.name)


def _with_durations(
    columns: list[pl.Series], book: fastexcel.ExcelReader, name: str, first_column: int
) -> list[pl.Series]:
    """As text, [h]:mm:ss looks like a time of day near Excel's day zero. Its type tells them apart."""
    suspects = [column.str.contains(_NEAR_DAY_ZERO).fill_null(False) for column in columns]
    first_rows = {at: suspect.arg_true()[0] for at, suspect in enumerate(suspects) if suspect.any()}
    if not first_rows:
        return columns
    durations = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="duration").to_polars()
    mended = list(columns)
    for row in set(first_rows.values()):
        positions = [at for at, first in first_rows.items() if first == row]
        typed = book.load_sheet(
            name,
            header_row=None,
            skip_rows=row,
            n_rows=1,
            use_columns=[first_column + at for at in positions],
        )
        for at, cell in zip(positions, typed.to_polars(), strict=True):
            if cell.dtype == pl.Duration:
                written = as_duration_text(durations.to_series(at))
                mended[at] = written.zip_with(suspects[at], columns[at]).alias(columns[at].name)
    return mended


def _filled_down(
    columns: list[pl.Series], merges: list[MergedRows], first_column: int, header_position: int
) -> list[pl.Series]:
    """A merged cell's value holds for all its rows. One that starts above the data stays out of them."""
    height = len(columns[0])
    source_rows: dict[int, npt.NDArray[np.int64]] = {}  # by column
    for merge in merges:
        position = merge.column - first_column
        first = merge.rows.start
        end = merge.rows.stop if first > header_position else min(merge.rows.stop, header_position + 1)
        if position not in source_rows:
            source_rows[position] = np.arange(height)
        source_rows[position][first:end] = first
    return [
        column.gather(source_rows[at]) if at in source_rows else column for at, column in enumerate(columns)
    ]
