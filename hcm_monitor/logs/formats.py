"""Which reader a file needs, and how much it holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.listing import PARQUET, WORKBOOKS
from hcm_monitor.logs.raw import incomplete


def format_of(path: Path) -> Literal["parquet", "workbook", "text"]:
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
