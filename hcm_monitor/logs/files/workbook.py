"""Excel workbooks, read as text with every digit of their numbers."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import fastexcel
import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.files.header import SAMPLE_ROWS, check_single_table, find_header, header_names
from hcm_monitor.logs.files.raw import RawTable, check_width, frame_table, incomplete
from hcm_monitor.logs.names import some
from hcm_monitor.logs.shapes.layout import Wanted
from hcm_monitor.profile import FileSettings, fold

MAX_UNPACKED = 500_000_000
MAX_CELLS = 50_000_000


def workbook_table(path: Path, settings: FileSettings, wanted: Wanted | None) -> RawTable:
    _check_size(path)
    try:
        book = fastexcel.read_excel(path.read_bytes())
        sheets = {name: _text(book, name) for name in _candidates(book, settings.sheet)}
        name, header = _choose(sheets, wanted)
        text = sheets[name]
        exact = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="float").to_polars()
    except fastexcel.FastExcelError as error:
        cause = f"This cannot be read as a workbook ({str(error).splitlines()[0]})."
        raise HcmError(
            cause, "Unpack it if it is a zip file, or save it as xlsx without a password."
        ) from None
    body = pl.DataFrame(list(map(_unrounded, text, exact))).slice(header + 1)

    def batches(positions: Sequence[int]) -> Iterator[pl.DataFrame]:
        return frame_table(body).batches(positions)

    return RawTable(
        header_names(_sample(text)[header]), batches, "workbook", sheet=name if len(sheets) > 1 else None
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
                        _check_extent(sheet.read(4096).decode(errors="ignore"))
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError):
        raise incomplete("The workbook is cut short or damaged.") from None


def _check_extent(xml: str) -> None:
    """A sheet is loaded as a full rectangle, so one stray cell far away can take all memory."""
    if corner := re.search(r'<dimension ref="\w+:([A-Z]{1,3})(\d{1,8})"', xml):
        columns = sum(26**place * (ord(letter) - 64) for place, letter in enumerate(reversed(corner[1])))
        if columns * int(corner[2]) > MAX_CELLS:
            cause = f"A sheet reaches cell {corner[1]}{corner[2]}; the limit is {MAX_CELLS:,} cells."
            raise HcmError(cause, "Delete the unused rows and columns, or save it as CSV.")


def _candidates(book: fastexcel.ExcelReader, stated: str | None) -> list[str]:
    names = [name for name in book.sheet_names if stated is None or fold(name) == fold(stated)]
    if not names:
        raise HcmError(
            f"There is no sheet {stated!r}, only {some(book.sheet_names)}.", "Correct files.sheet."
        )
    return names


def _text(book: fastexcel.ExcelReader, name: str) -> pl.DataFrame:
    sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
    check_width(sheet.width)
    return sheet.to_polars()


def _sample(text: pl.DataFrame) -> list[list[str]]:
    return [[cell or "" for cell in row] for row in text.head(SAMPLE_ROWS).iter_rows()]


def _choose(sheets: dict[str, pl.DataFrame], wanted: Wanted | None) -> tuple[str, int]:
    """The sheet that has the profile's columns, or else the largest; and its header row."""
    samples = {name: _sample(text) for name, text in sheets.items() if text.height}
    if not samples:
        raise incomplete("The workbook is empty.")
    headers = {name: find_header(rows, wanted) for name, rows in samples.items()}
    fitting = [
        name
        for name, (at, count) in headers.items()
        if count and wanted and wanted.has_value(samples[name][at])
    ]
    fitting = fitting or [name for name, (_, count) in headers.items() if count]
    fitting = fitting or [max(samples, key=lambda name: sheets[name].height * sheets[name].width)]
    if len(fitting) > 1:
        cause = f"The sheets {some(fitting)} could each be the table."
        raise HcmError(cause, f"Name one in the profile, as in `files: {{sheet: {fitting[0]}}}`.")
    name = fitting[0]
    check_single_table(samples[name], headers[name][0])
    return name, headers[name][0]


def _unrounded(text: pl.Series, exact: pl.Series) -> pl.Series:
    """As text, a number comes rounded to nine decimals. A text cell equals its number, and so stays."""
    rounded = (text.cast(pl.Float64, strict=False) != exact).fill_null(False)
    return exact.cast(pl.String).zip_with(rounded, text).alias(text.name)
