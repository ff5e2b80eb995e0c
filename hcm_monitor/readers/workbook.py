"""Excel workbooks, read as text with every digit of their numbers."""

import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, MergedCellsNotSupported

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.profile import FileSettings, fold
from hcm_monitor.readers import raw
from hcm_monitor.readers.names import ColumnRoles
from hcm_monitor.wording import some

# A workbook is loaded whole, so these bound the memory that it takes.
MAX_UNPACKED = 500_000_000  # bytes
MAX_CELLS = 50_000_000
_SHEET_START_BYTES = 4096  # a sheet's XML states its extent within these


def workbook_table(path: Path, settings: FileSettings, roles: ColumnRoles | None) -> raw.RawTable:
    """Read the sheet that holds the table."""
    _check_size(path)
    try:
        with path.open("rb") as file:
            sheets = _load_sheets(CalamineWorkbook.from_filelike(file), settings.sheet)
    except CalamineError as error:
        cause = f"This cannot be read as a workbook ({str(error).splitlines()[0]})."
        raise HcmError(cause, "Save it as xlsx without a password.") from None
    sheet, header_position = _choose_sheet(sheets, roles)
    text = _read_sheet(sheet)
    with suppress(MergedCellsNotSupported):
        text = _fill_merged_cells(text, sheet, header_position)
    return raw.RawTable(
        header=raw.header_names([cell or "" for cell in text.row(header_position)]),
        batches=raw.frame_table(text.slice(header_position + 1)).batches,
        format="workbook",
        sheet=sheet.name if len(sheets) > 1 else None,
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
        raise raw.incomplete("The workbook is cut short or damaged.") from None


def _check_extent(xml: str) -> None:
    """A sheet is loaded as a full rectangle, so one stray cell far away can take all memory."""
    corner = re.search(r'<dimension ref="\w+:([A-Z]{1,3})(\d{1,8})"', xml)
    if corner is None:
        return
    letters, rows = corner.groups()
    columns = 0
    for letter in letters:  # A is 1, Z is 26 and AA is 27
        columns = 26 * columns + ord(letter) - ord("A") + 1
    if columns * int(rows) > MAX_CELLS:
        cause = f"A sheet reaches cell {letters}{rows}; the limit is {MAX_CELLS:,} cells."
        raise HcmError(cause, "Delete the unused rows and columns, or save it as CSV.")


def _load_sheets(book: CalamineWorkbook, stated: str | None) -> list[CalamineSheet]:
    names = [name for name in book.sheet_names if stated is None or fold(name) == fold(stated)]
    if not names:
        cause = f"There is no sheet {stated!r}, only {some(book.sheet_names)}."
        raise SettingError(cause, "Correct files.sheet.")
    try:
        return [book.get_sheet_by_name(name, load_merged_cells=True) for name in names]
    except MergedCellsNotSupported:  # in OpenDocument
        return [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]


def _choose_sheet(sheets: list[CalamineSheet], roles: ColumnRoles | None) -> tuple[CalamineSheet, int]:
    """Find the sheet that has the profile's columns, or else the largest; and its header's position."""
    filled = {sheet.name: sheet for sheet in sheets if sheet.height}
    if not filled:
        raise raw.incomplete("The workbook is empty.")
    first_rows = {}
    for name, sheet in filled.items():
        raw.check_width(sheet.width)
        first_rows[name] = _first_rows(sheet, raw.SAMPLE_ROWS)
    headers = {name: raw.find_header(rows, roles) for name, rows in first_rows.items()}
    if not any(header.is_certain for header in headers.values()):
        for name, sheet in filled.items():
            depth = raw.search_depth(float in map(type, row) for row in sheet.iter_rows())
            if min(depth, sheet.height) > raw.SAMPLE_ROWS + headers[name].position + 1:
                first_rows[name] = _first_rows(sheet, depth)
                headers[name] = raw.find_header(first_rows[name], roles)
    header_cells = {name: first_rows[name][header.position] for name, header in headers.items()}

    with_id = [name for name, header in headers.items() if header.score]
    with_readings = [name for name in with_id if roles and roles.has_readings(header_cells[name])]
    largest = max(filled, key=lambda name: filled[name].height * filled[name].width)
    name, *others = with_readings or with_id or [largest]
    if others:
        cause = f"The sheets {some([name, *others])} could each be the table."
        raise SettingError(cause, f"Name one in the profile, as in `files: {{sheet: {name}}}`.")
    is_title = not headers[name].has_data and sum(map(bool, header_cells[name])) <= 1
    if is_title and filled[name].height > raw.MAX_HEADER_ROW:
        raise raw.no_header()
    raw.check_single_table(first_rows[name], headers[name].position)
    return filled[name], headers[name].position


def _first_rows(sheet: CalamineSheet, count: int) -> list[Sequence[str]]:
    return [_as_text(row) for row in islice(sheet.iter_rows(), count)]


def _read_sheet(sheet: CalamineSheet) -> pl.DataFrame:
    """Convert a batch at a time, since Python's objects take far more memory than a frame."""
    rows = map(_as_text, sheet.iter_rows())
    schema = dict.fromkeys(map(str, range(sheet.width)), pl.String)
    batches = []
    while batch := list(islice(rows, raw.batch_rows(sheet.width))):
        batches.append(pl.DataFrame(batch, schema, orient="row"))
    return pl.concat(batches).select(pl.all().replace("", None))


def _as_text(row: Iterable[object]) -> Sequence[str]:
    return [_cell_text(cell) for cell in row]


def _cell_text(cell: object) -> str:
    """Write a cell as a CSV file would have it. An error such as #DIV/0! comes as an empty cell."""
    match cell:
        case float() if cell.is_integer():
            return str(int(cell))
        case float() | str() | datetime():
            return str(cell)
        case bool():
            return str(cell).lower()
        case date():
            return f"{cell} 00:00:00"
        case time():
            return f"1899-12-31 {cell}"  # Excel's day zero
        case timedelta():
            return f"{cell.days} days {(datetime.min + cell % timedelta(days=1)).time()}"
    return str(cell)


def _fill_merged_cells(text: pl.DataFrame, sheet: CalamineSheet, header_position: int) -> pl.DataFrame:
    """Give a merged cell's value to all its rows. One that starts above the data stays out of them."""
    _, first_column = sheet.start or (0, 0)  # empty columns before it are not loaded
    source_rows = {}  # by column
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        name = str(left - first_column)
        if name not in source_rows:
            source_rows[name] = np.arange(text.height)
        last = bottom if top > header_position else min(bottom, header_position)
        source_rows[name][top : last + 1] = top
    return text.with_columns(text[name].gather(rows) for name, rows in source_rows.items() if name in text)
