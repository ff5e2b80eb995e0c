"""Recognise a file's format, unpack it if need be, and open it with that format's reader."""

import os
import re
import tempfile
import weakref
import zipfile
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import pyarrow as pa

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import FileSettings
from hcm_monitor.readers.names import ColumnRoles
from hcm_monitor.readers.parquet import RowGroups, arrow_table, parquet_table, whole_parquet
from hcm_monitor.readers.raw import Format, RawTable, incomplete, is_fresh
from hcm_monitor.wording import some

# What a folder is searched for, and the same in words.
SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), "workbook"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "text"),
}
SEARCHED_FOR = "Parquet, CSV, TSV, txt and xlsx"
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")

# How files start.
_START_BYTES = 512
_PARQUET = b"PAR1"
_ZIP = b"PK\x03\x04"  # xlsx too
_XLS = b"\xd0\xcf\x11\xe0"
_TEXT_START = rb"(?i)(\xef\xbb\xbf)?\s*"
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh\d(1AY|\x17rE)",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "zip": _ZIP,
}
_ARCHIVES = {
    "a tar": rb"(?s).{257}ustar(\x00|  \x00)",
    "a 7z": rb"7z\xbc\xaf",
    "a RAR": rb"Rar!\x1a",
    "an LZ4": rb"\x04\x22\x4d\x18",
    "a Unix compress": rb"\x1f\x9d",
}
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

MAX_UNPACKED = 1_000_000_000  # bytes
# Logs shrink far less, so a file that swells like this is refused without waiting for the limit above.
MAX_RATIO = 1000
_RATIO_FROM = 50_000_000  # bytes, unpacked, from which the ratio counts
_FORECAST_MARGIN = 1.25  # since the rest of a file may shrink less than its start
_BLOCK_BYTES = 1 << 20
_UNPACK_IT = "If it is sound, unpack it first: a plain file may be of any size."


def open_table(
    path: Path,
    settings: FileSettings,
    *,
    roles: ColumnRoles | None = None,
    may_be_growing: bool = False,
    row_groups: RowGroups | None = None,
) -> RawTable:
    """Open a file of any format. `roles` help to find the header.

    `may_be_growing` says that a tool may be writing the file at this moment.
    """
    # The other readers are imported late, since a night of Parquet needs none of them.
    match format_of(path):
        case "compressed":
            return _unpacked_table(path, settings, roles)
        case "parquet":
            return parquet_table(path, row_groups)
        case "workbook":
            from hcm_monitor.readers.workbook import workbook_table

            return workbook_table(path, settings, roles)
        case "text":
            from hcm_monitor.readers.text import text_table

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


def format_of(path: Path) -> Format | Literal["compressed"]:
    """Tell the format by the first bytes, since exports are often given the wrong extension."""
    if not path.is_file() and path.exists():
        raise HcmError("This is not a regular file.", "Save the data to a file first.")
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if not start:
        raise incomplete("The file is empty.")
    if start.startswith(_PARQUET):
        return "parquet"
    if name := _recognise(start, _ARCHIVES):
        raise HcmError(f"This is {name} archive.", "Unpack it, and name the folder.")
    if name := _recognise(start, _NOT_READ):
        raise HcmError(f"This is {name} file.", "Export the table as plain Parquet, CSV or xlsx.")
    if _recognise(start, _COMPRESSIONS) and not (start.startswith(_ZIP) and _is_workbook(path)):
        return "compressed"

    by_suffix = SUFFIXES.get(path.suffix.lower())
    is_cut_short = len(start) < len(_ZIP)
    if by_suffix == "parquet":
        return "parquet"
    if start.startswith((_ZIP, _XLS)) or (is_cut_short and by_suffix == "workbook"):
        return "workbook"
    return "text"


def _recognise(start: bytes, signatures: dict[str, bytes]) -> str | None:
    return next((name for name, signature in signatures.items() if re.match(signature, start)), None)


def _is_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.startswith(("xl/", "content.xml")) for name in archive.namelist())
    except zipfile.BadZipFile:
        return path.suffix.lower() != ".zip"


# Compressed files


def unpacked_name(path: Path) -> Path:
    """Give day.csv for day.csv.gz."""
    return path.with_suffix("") if path.suffix.lower() in PACKED_SUFFIXES else path


def format_by_name(path: Path) -> Format | Literal["compressed"]:
    """Guess the format of a file that would cost too much to open."""
    suffix = path.suffix.lower()
    return "compressed" if suffix in PACKED_SUFFIXES else SUFFIXES.get(suffix, "parquet")  # as Hive names it


def _unpacked_table(path: Path, settings: FileSettings, roles: ColumnRoles | None) -> RawTable:
    """Unpack into a temporary file, which lasts as long as the table's rows can be asked for."""
    with ExitStack() as cleanup:
        handle, name = tempfile.mkstemp(prefix=".hcm-unpacked-")
        plain = Path(name)
        cleanup.callback(plain.unlink, missing_ok=True)
        try:
            with os.fdopen(handle, "wb") as target:
                target.writelines(_unpacked_blocks(path))
        except OSError as error:
            cause = f"The file cannot be unpacked ({error.strerror})."
            raise HcmError(cause, "Point TMPDIR at a folder with more space.") from None
        if format_of(plain) == "compressed":
            raise HcmError("The file is compressed twice.", "Unpack it first.")
        table = open_table(plain, settings, roles=roles)
        weakref.finalize(table.batches, cleanup.pop_all().close)
    return table


def _unpacked_blocks(path: Path) -> Iterator[bytes]:
    from xopen import xopen

    packed_size = path.stat().st_size
    size = 0
    # xopen would go by a file's extension, so it gets one that has no name.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
        compression = _recognise(file.peek(), _COMPRESSIONS)
        try:
            with _only_member(file) if compression == "zip" else xopen(file, "rb", threads=0) as source:
                while block := source.read(_BLOCK_BYTES):
                    size += len(block)
                    _check_size(size, packed_size, share_read=file.tell() / packed_size)
                    yield block
        except HcmError:
            raise
        except Exception:  # each decompressor has errors of its own
            raise incomplete(f"The {compression} file is cut short or damaged.") from None


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    members = [each for each in archive.infolist() if not each.is_dir() and "__MACOSX/" not in each.filename]
    if len(members) != 1:
        cause = f"This zip file holds {len(members):,} files ({some(each.filename for each in members)})."
        raise HcmError(cause, "Unpack it, and name the folder.")
    _check_size(members[0].file_size, os.fstat(file.fileno()).st_size, share_read=1)
    try:
        return archive.open(members[0])
    except RuntimeError:
        raise HcmError("This zip file is encrypted, or packed in a rare way.", "Unpack it first.") from None


def _check_size(size: int, packed_size: int, share_read: float) -> None:
    most = min(MAX_UNPACKED, max(_RATIO_FROM, MAX_RATIO * packed_size))
    limit = f"{MAX_UNPACKED:,} bytes"
    if size > most:
        limit = limit if most == MAX_UNPACKED else f"{MAX_RATIO:,} times its size"
        raise HcmError(f"The file unpacks to more than {limit}, which is the limit.", _UNPACK_IT)
    # Unpacking all that the limit allows can take most of a minute.
    if size > _RATIO_FROM and size > _FORECAST_MARGIN * MAX_UNPACKED * share_read:
        cause = f"Going by its start, the file unpacks to more than {limit}, which is the limit."
        raise HcmError(cause, _UNPACK_IT)


# Small files of one layout are put end to end, so that the layout is worked out once.


@dataclass(frozen=True)
class SmallFile:
    layout: Hashable  # the same in files that can be stacked
    content: bytes | pa.Table  # of text, the lines below the header
    height: int  # of text, at most


def small_file(path: Path, may_be_growing: bool) -> SmallFile | None:
    """Load a file to be stacked. None for one that has to be read alone."""
    match format_of(path):
        case "parquet" if table := whole_parquet(path):
            return SmallFile(table.schema.remove_metadata(), table, table.num_rows)
        case "text":
            return _small_text(path, may_be_growing)
    return None


def _small_text(path: Path, may_be_growing: bool) -> SmallFile | None:
    text = path.read_bytes().replace(b"\r\n", b"\n")
    header, _, lines = text.partition(b"\n")
    delimiters = re.findall(rb"[,;\t|]", header)
    if last_line := lines.rpartition(b"\n")[2]:  # with no line end, it may be cut short
        if (may_be_growing and is_fresh(path)) or re.findall(rb"[,;\t|]", last_line) != delimiters:
            return None
        lines += b"\n"
    is_plain = b"\r" not in text and b"\0" not in text and text.count(b'"') % 2 == 0
    # Rows in another encoding would change how those of the other files are read.
    is_utf8 = lines.isascii() or text.decode(errors="ignore").encode() == text
    if not (lines and delimiters and is_plain and is_utf8):
        return None
    return SmallFile(header + b"\n", lines, lines.count(b"\n"))


@contextmanager
def stacked(files: Sequence[SmallFile], settings: FileSettings, roles: ColumnRoles) -> Iterator[RawTable]:
    """Open the files as one table. Text goes through a temporary file, and so through the usual reader."""
    header = files[0].layout
    contents = [file.content for file in files]
    if not isinstance(header, bytes):
        yield arrow_table(pa.concat_tables(contents))
        return
    with tempfile.TemporaryDirectory(prefix="hcm-") as folder:
        path = Path(folder, "stack.csv")
        path.write_bytes(b"".join([header, *contents]))
        yield open_table(path, settings, roles=roles)
