"""A compressed file, unpacked into a temporary one that any reader can open."""

import bz2
import gzip
import lzma
import os
import re
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, cast

import pyarrow as pa

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.files.raw import RawTable, incomplete
from hcm_monitor.logs.names import some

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
