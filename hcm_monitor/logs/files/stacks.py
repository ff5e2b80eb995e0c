"""Small files of one layout, put end to end so that the layout is worked out once."""

import re
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from hcm_monitor.logs.column_roles import ColumnRoles
from hcm_monitor.logs.files.formats import format_of, open_table
from hcm_monitor.logs.files.parquet import arrow_table, whole_parquet
from hcm_monitor.logs.files.raw import RawTable, is_fresh
from hcm_monitor.profile import FileSettings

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
