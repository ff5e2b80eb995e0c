"""The file formats: how each is recognised, and which reader it needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.column_roles import ColumnRoles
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
_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"
_XLSX = b"PK\x03\x04"
_XLS = b"\xd0\xcf\x11\xe0"


def format_of(path: Path) -> Format:
    """Go by the first bytes, since exports are often given the wrong extension."""
    if not path.is_file() and path.exists():
        raise HcmError("This is not a regular file.", "Save the data to a file first.")
    with path.open("rb") as file:
        signature = file.read(_SIGNATURE_BYTES)
    if not signature:
        raise incomplete("The file is empty.")
    if signature.startswith(_GZIP):
        raise HcmError("The file is compressed with gzip.", "Unpack it first.")

    by_suffix = SUFFIXES.get(path.suffix.lower())
    cut_short = len(signature) < _SIGNATURE_BYTES
    if signature == _PARQUET or by_suffix == "parquet":
        return "parquet"
    if signature in (_XLSX, _XLS) or (cut_short and by_suffix == "workbook"):
        return "workbook"
    return "text"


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
        case "parquet":
            return parquet_table(path, row_groups)
        case "workbook":
            from hcm_monitor.logs.files.workbook import workbook_table

            return workbook_table(path, settings, roles)
        case "text":
            from hcm_monitor.logs.files.delimited import text_table

            return text_table(path, settings, roles, may_be_growing=may_be_growing)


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
