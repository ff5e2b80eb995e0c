"""The file formats: how each is recognised, and which reader it needs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.column_roles import ColumnRoles
from hcm_monitor.logs.files.compressed import compression_of, unpacked_table
from hcm_monitor.logs.files.parquet import RowGroups, parquet_table
from hcm_monitor.logs.files.raw import Format, RawTable, incomplete
from hcm_monitor.profile import FileSettings

# What a folder is searched for, and the same in words.
SUFFIXES: dict[str, Format] = {
    ".parquet": "parquet",
    ".parq": "parquet",
    ".pq": "parquet",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
    ".xls": "workbook",
    ".csv": "text",
    ".tsv": "text",
    ".tab": "text",
    ".txt": "text",
}
SEARCHED_FOR = "Parquet, CSV, TSV, txt and xlsx"

_SIGNATURE_BYTES = 4
_START_BYTES = 512
_PARQUET = b"PAR1"
_XLSX = b"PK\x03\x04"
_XLS = b"\xd0\xcf\x11\xe0"
_TO_UNPACK = {
    "a tar": rb"(?s).{257}ustar(\x00|  \x00)",
    "a 7z": rb"7z\xbc\xaf",
    "a RAR": rb"Rar!\x1a",
    "an LZ4": rb"\x04\x22\x4d\x18",
    "a Unix compress": rb"\x1f\x9d",
}
_TEXT_START = rb"(?i)(\xef\xbb\xbf)?\s*"
_NOT_READ = {
    "an encrypted Parquet": rb"PARE[\x00-\xff]{0,3}\x00",
    "an Arrow": rb"ARROW1\x00",
    "an Avro": rb"Obj\x01",
    "an ORC": rb"ORC[\x00-\x08\x0b\x0c\x0e-\x1f]",
    "an SQLite": rb"SQLite format 3\x00",
    "an HDF5": rb"\x89HDF",
    "a PDF": rb"%PDF-",
    "an HTML": _TEXT_START + rb"<(!doctype html|html|table)[\s>]",  # web systems call these .xls
    "an XML": _TEXT_START + rb"<\?xml ",
}


def format_of(path: Path) -> Format | Literal["compressed"]:
    """Go by the first bytes, since exports are often given the wrong extension."""
    if not path.is_file() and path.exists():
        raise HcmError("This is not a regular file.", "Save the data to a file first.")
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    signature = start[:_SIGNATURE_BYTES]
    if not signature:
        raise incomplete("The file is empty.")
    _refuse_other_formats(start)
    if compression_of(path):
        return "compressed"

    by_suffix = SUFFIXES.get(path.suffix.lower())
    cut_short = len(signature) < _SIGNATURE_BYTES
    if signature == _PARQUET or by_suffix == "parquet":
        return "parquet"
    if signature in (_XLSX, _XLS) or (cut_short and by_suffix == "workbook"):
        return "workbook"
    return "text"


def _refuse_other_formats(start: bytes) -> None:
    for name, mark in _TO_UNPACK.items():
        if re.match(mark, start):
            raise HcmError(f"This is {name} archive.", "Unpack it, and name the folder.")
    for name, mark in _NOT_READ.items():
        if re.match(mark, start):
            raise HcmError(f"This is {name} file.", "Export the table as plain Parquet, CSV or xlsx.")


def open_table(
    path: Path,
    settings: FileSettings,
    *,
    roles: ColumnRoles | None = None,
    may_be_growing: bool = False,
    row_groups: RowGroups | None = None,
) -> RawTable:
    """`roles` help to find the header. `may_be_growing` says that a tool may be writing the file now."""
    # The other readers are imported late, since a night of Parquet needs none of them.
    match format_of(path):
        case "compressed":
            return unpacked_table(path, partial(_open_unpacked, settings=settings, roles=roles))
        case "parquet":
            return parquet_table(path, row_groups)
        case "workbook":
            from hcm_monitor.logs.files.workbook import workbook_table

            return workbook_table(path, settings, roles)
        case "text":
            from hcm_monitor.logs.files.delimited import text_table

            return text_table(path, settings, roles, may_be_growing=may_be_growing)


def _open_unpacked(path: Path, settings: FileSettings, roles: ColumnRoles | None) -> RawTable:
    if compression_of(path):
        raise HcmError("The file is compressed twice.", "Unpack it first.")
    return open_table(path, settings, roles=roles)


@contextmanager
def naming_file_in_errors(where: object) -> Iterator[None]:
    """Put the file's name on whatever goes wrong while it is read."""
    try:
        yield
    except HcmError as error:
        raise type(error)(error.cause, error.remedy, error.where or where) from None
    except OSError as error:
        cause = f"The file cannot be read ({error.strerror or error})."
        raise HcmError(cause, "Check that it exists and that you may read it.", where) from None
