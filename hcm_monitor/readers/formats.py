"""The file formats: how each is recognised, and which reader it needs.

Small files of one layout, put end to end so that the layout is worked out once.

A compressed file, unpacked into a temporary one that any reader can open.
"""

import bz2
import gzip
import lzma
import os
import re
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Literal, cast

import pyarrow as pa

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import FileSettings
from hcm_monitor.readers.names import ColumnRoles, some
from hcm_monitor.readers.parquet import RowGroups, arrow_table, parquet_table, whole_parquet
from hcm_monitor.readers.raw import Format, RawTable, incomplete, is_fresh

PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
MAX_UNPACKED = 1_000_000_000  # bytes
# Logs shrink far less, so a file that swells like this is refused without waiting for the limit above.
MAX_RATIO = 1000
_TELLING_START = 50_000_000  # bytes, unpacked, from which the ratio counts
_FORECAST_MARGIN = 1.25  # since the rest of a file may shrink less than its start
_USUAL_RATIO = 6
_BLOCK_BYTES = 1 << 20
_UNPACK_IT = "If it is sound, unpack it first: a plain file may be of any size."
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh\d(1AY|\x17rE)",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "zip": rb"PK\x03\x04",
}


def compression_of(path: Path) -> str | None:
    """A workbook is a zip file too, but does not count."""
    with path.open("rb") as file:
        start = file.read(8)
    compression = next((name for name, mark in _SIGNATURES.items() if re.match(mark, start)), None)
    return None if compression == "zip" and _is_workbook(path) else compression


def _is_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.startswith(("xl/", "content.xml")) for name in archive.namelist())
    except zipfile.BadZipFile:
        return path.suffix.lower() != ".zip"


def unpacked_name(path: Path) -> Path:
    """day.csv for day.csv.gz."""
    return path.with_suffix("") if path.suffix.lower() in PACKED_SUFFIXES else path


def likely_size(path: Path) -> int:
    """Once unpacked."""
    return _USUAL_RATIO * path.stat().st_size


def unpacked_table(path: Path, open_plain: Callable[[Path], RawTable]) -> RawTable:
    """The temporary file lasts as long as the table's rows can be asked for."""
    with ExitStack() as cleanup:
        handle, name = tempfile.mkstemp(prefix=".hcm-unpacked-")
        cleanup.callback(Path(name).unlink, missing_ok=True)
        with os.fdopen(handle, "wb", buffering=0) as target:
            _unpack(path, target)
        table = open_plain(Path(name))
        weakref.finalize(table.batches, cleanup.pop_all().close)
    return table


def _unpack(path: Path, target: IO[bytes]) -> None:
    packed_size = path.stat().st_size
    most = min(MAX_UNPACKED, max(_TELLING_START, MAX_RATIO * packed_size))
    compression = compression_of(path)
    try:
        with path.open("rb") as file, _unpacking(file, compression, most) as source:
            while block := source.read(_BLOCK_BYTES):
                _check_size(target.tell() + len(block), most)
                _write(block, target)
                _check_forecast(target.tell(), share_read=file.tell() / packed_size)
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile):
        raise incomplete(f"The {compression} file is cut short or damaged.") from None


def _write(block: bytes, target: IO[bytes]) -> None:
    try:
        while block:
            block = block[target.write(block) :]
    except OSError as error:
        cause = f"The file cannot be unpacked ({error.strerror})."
        raise HcmError(cause, "Point TMPDIR at a folder with more space.") from None


def _check_size(size: int, most: int) -> None:
    if size > most:
        limit = f"{MAX_UNPACKED:,} bytes" if most == MAX_UNPACKED else f"{MAX_RATIO:,} times its size"
        cause = f"The file unpacks to more than {limit}, which is the limit."
        raise HcmError(cause, _UNPACK_IT)


def _check_forecast(size: int, share_read: float) -> None:
    """Unpacking all that the limit allows can take most of a minute."""
    if size > _TELLING_START and size > _FORECAST_MARGIN * MAX_UNPACKED * share_read:
        cause = (
            f"Going by its start, the file unpacks to more than {MAX_UNPACKED:,} bytes, which is the limit."
        )
        raise HcmError(cause, _UNPACK_IT)


def _unpacking(file: IO[bytes], compression: str | None, most: int) -> IO[bytes]:
    match compression:
        case "gzip":
            return cast(IO[bytes], gzip.open(file))
        case "bzip2":
            return bz2.open(file)
        case "xz":
            return lzma.open(file)
        case "zstd":
            return cast(IO[bytes], pa.CompressedInputStream(file, "zstd"))
    return _only_member(zipfile.ZipFile(file), most)


def _only_member(archive: zipfile.ZipFile, most: int) -> IO[bytes]:
    members = [each for each in archive.infolist() if not each.is_dir() and "__MACOSX/" not in each.filename]
    if len(members) != 1:
        cause = f"This zip file holds {len(members):,} files ({some(each.filename for each in members)})."
        raise HcmError(cause, "Unpack it, and name the folder.")
    _check_size(members[0].file_size, most)
    try:
        return archive.open(members[0])
    except RuntimeError:
        raise HcmError("This zip file is encrypted, or packed in a rare way.", "Unpack it first.") from None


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
    if signature == _PARQUET:
        return "parquet"
    _refuse_other_formats(start)
    if compression_of(path):
        return "compressed"

    by_suffix = SUFFIXES.get(path.suffix.lower())
    cut_short = len(signature) < _SIGNATURE_BYTES
    if by_suffix == "parquet":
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
            from hcm_monitor.readers.workbook import workbook_table

            return workbook_table(path, settings, roles)
        case "text":
            from hcm_monitor.readers.text import text_table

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


_DELIMITED = re.compile(rb"[,;\t|]")


@dataclass(frozen=True)
class SmallFile:
    layout: Hashable  # the same in files that can be stacked
    content: bytes | pa.Table  # of text, the lines below the header
    height: int  # of text, at most


def small_file(path: Path, may_be_growing: bool) -> SmallFile | None:
    """None for a file that has to be read alone."""
    match format_of(path):
        case "parquet":
            table = whole_parquet(path)
            return SmallFile(table.schema.remove_metadata(), table, table.num_rows) if table else None
        case "text":
            return _small_text(path, may_be_growing)
    return None


def _small_text(path: Path, may_be_growing: bool) -> SmallFile | None:
    text = path.read_bytes().replace(b"\r\n", b"\n")
    header, _, lines = text.partition(b"\n")
    if last_line := lines.rpartition(b"\n")[2]:
        if (may_be_growing and is_fresh(path)) or _DELIMITED.findall(last_line) != _DELIMITED.findall(header):
            return None
        lines += b"\n"
    is_plain = b"\r" not in text and b"\0" not in text and text.count(b'"') % 2 == 0
    if not (is_plain and lines and _DELIMITED.search(header) and (lines.isascii() or _is_utf8(text))):
        return None
    return SmallFile(header + b"\n", lines, lines.count(b"\n"))


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


@contextmanager
def stacked(files: Sequence[SmallFile], settings: FileSettings, roles: ColumnRoles) -> Iterator[RawTable]:
    """Text goes through a temporary file, and so through the very reader that a lone file meets."""
    header = files[0].layout
    contents = [file.content for file in files]
    if not isinstance(header, bytes):
        yield arrow_table(pa.concat_tables(contents))
        return
    with tempfile.TemporaryDirectory(prefix="hcm-") as folder:
        path = Path(folder, "stack.csv")
        path.write_bytes(b"".join([header, *contents]))
        yield open_table(path, settings, roles=roles)
