"""Which reader a file needs, and how much it holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.files.listing import PARQUET, WORKBOOKS
from hcm_monitor.logs.files.raw import Format, RawTable, incomplete
from hcm_monitor.logs.shapes.layout import Wanted
from hcm_monitor.profile import FileSettings


def format_of(path: Path) -> Format:
    """Go by the first bytes, since exports are often given the wrong extension."""
    if not path.is_file() and path.exists():
        raise HcmError("This is not a regular file.", "Save the data to a file first.")
    with path.open("rb") as file:
        start = file.read(4)
    if not start:
        raise incomplete("The file is empty.")
    if start.startswith(b"\x1f\x8b"):
        raise HcmError("The file is compressed with gzip.", "Unpack it first.")
    if start == b"PAR1" or path.suffix.lower() in PARQUET:
        return "parquet"
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or (len(start) < 4 and path.suffix.lower() in WORKBOOKS):
        return "workbook"
    return "text"


def open_sheet(path: Path, settings: FileSettings, wanted: Wanted | None, growing: bool = False) -> RawTable:
    """A text file or a workbook. Their readers are imported here, as a night of Parquet needs neither."""
    if format_of(path) == "workbook":
        from hcm_monitor.logs.files.workbook import workbook_table

        return workbook_table(path, settings, wanted)
    from hcm_monitor.logs.files.delimited import text_table

    return text_table(path, settings, wanted, growing)


@contextmanager
def naming(where: object) -> Iterator[None]:
    """Put the file's name on whatever goes wrong while it is read."""
    try:
        yield
    except HcmError as error:
        raise type(error)(error.cause, error.remedy, error.where or where) from None
    except OSError as error:
        cause = f"The file cannot be read ({error.strerror or error})."
        raise HcmError(cause, "Check that it exists and that you may read it.", where) from None
