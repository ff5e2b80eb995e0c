"""Excel workbooks, read as text with every digit of their numbers."""

import re
import zipfile
import zlib
from pathlib import Path

import fastexcel
import polars as pl

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.logs.column_roles import ColumnRoles
from hcm_monitor.logs.files.header import SAMPLE_ROWS, check_single_table, find_header, header_names
from hcm_monitor.logs.files.raw import RawTable, check_width, frame_table, incomplete
from hcm_monitor.logs.names import some
from hcm_monitor.profile import FileSettings, fold

# A workbook is loaded whole, so these bound the memory that it takes.
MAX_UNPACKED = 500_000_000  # bytes
MAX_CELLS = 50_000_000
_SHEET_START_BYTES = 4096  # a sheet's XML states its extent within these


def workbook_table(path: Path, settings: FileSettings, roles: ColumnRoles | None) -> RawTable:
    _check_size(path)
    try:
        book = fastexcel.read_excel(path.read_bytes())
        sheets = {name: _load_text(book, name) for name in _sheet_names(book, settings.sheet)}
        name, header_position = _choose_sheet(sheets, roles)
        numbers = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="float").to_polars()
    except fastexcel.FastExcelError as error:
        cause = f"This cannot be read as a workbook ({str(error).splitlines()[0]})."
        remedy = "Unpack it if it is a zip file, or save it as xlsx without a password."
        raise HcmError(cause, remedy) from None
    text = sheets[name]
    columns = list(map(_unrounded, text, numbers))
    body = pl.DataFrame(columns).slice(header_position + 1)
    return RawTable(
        header=header_names(_first_rows(text)[header_position]),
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
    if _column_number(letters) * int(row) > MAX_CELLS:
        cause = f"A sheet reaches cell {letters}{row}; the limit is {MAX_CELLS:,} cells."
        raise HcmError(cause, "Delete the unused rows and columns, or save it as CSV.")


def _column_number(letters: str) -> int:
    """A is 1, Z is 26 and AA is 27."""
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number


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
