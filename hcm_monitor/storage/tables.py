"""Tables on disk, written and read a little at a time however large they are.

These are our own Parquet and CSV files, and the scratch files in which frames wait between two steps.
"""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import polars.selectors as cs
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from hcm_monitor.errors import HcmError, not_utf8
from hcm_monitor.paths import as_utf8
from hcm_monitor.wording import FORMULA_START

_ROW_GROUP = 16_384  # a report reads one group at a time
_BATCH_ROWS = 8192
_BATCH_CELLS = 1_000_000


def scan_parquet(paths: Path | Sequence[Path]) -> pl.LazyFrame:
    """Scan files, taking each path literally, whatever brackets or equals signs it has."""
    listed = [paths] if isinstance(paths, Path) else list(paths)
    check_utf8(listed)
    return pl.scan_parquet(listed, glob=False, hive_partitioning=False)


def check_utf8(paths: Sequence[Path]) -> None:
    """Refuse a path that is not UTF-8, for which polars would raise a TypeError."""
    for path in paths:
        if as_utf8(path) != str(path):
            raise not_utf8(path)


def write_frames(path: Path, frames: Iterable[pl.DataFrame], compression: str = "zstd") -> None:
    """Write frames of one schema as one Parquet file. With no frames there is no file."""
    with ExitStack() as cleanup:
        writer = None
        for frame in frames:
            table = frame.to_arrow(compat_level=pl.CompatLevel.oldest())
            if writer is None:
                text = frame.select(cs.string()).columns
                writer = pq.ParquetWriter(
                    path, table.schema, use_dictionary=text, write_statistics=text, compression=compression
                )
                cleanup.enter_context(writer)
            writer.write_table(table, row_group_size=_ROW_GROUP)


def write_excel_csv(path: Path, table: pl.DataFrame) -> None:
    """Write a table for Excel, to five significant figures."""
    write_long_csv(path, [table.with_columns(cs.float().round_sig_figs(5))])


def write_long_csv(path: Path, tables: Iterable[pl.DataFrame]) -> None:
    """Write one CSV file with a byte-order mark, and an apostrophe before text that Excel would run.

    Numbers keep the seven figures of a float32, which is all that a gauge resolves.
    """
    with path.open("wb") as file:
        for number, table in enumerate(tables):
            table = pl.DataFrame([_for_excel(column) for column in table])
            table.columns = _as_text(pl.Series(table.columns)).to_list()
            is_first = number == 0
            table.write_csv(
                file, include_bom=is_first, include_header=is_first, datetime_format="%Y-%m-%d %H:%M:%S"
            )


def _for_excel(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        return _as_text(column.alias("")).alias(column.name)  # polars reads a name like ^P$ as a pattern
    return column.cast(pl.Float32) if column.dtype.is_float() else column


def _as_text(cells: pl.Series) -> pl.Series:
    formula = f"^({FORMULA_START})"
    return cells.str.replace(formula, "'$1") if cells.str.contains(formula).any() else cells


def read_excel_csv(path: Path) -> pl.DataFrame:
    """Read every cell as text, without the apostrophes that `write_excel_csv` added."""
    table = pl.read_csv(path.read_bytes(), infer_schema=False)
    return table.with_columns(pl.all().fill_null("").str.replace(f"^'({FORMULA_START})", "$1"))


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16) as file:
            yield file
    except (OSError, pa.ArrowException):
        raise HcmError("This file is missing or damaged.", "Score the wafers again.", path) from None


def read_batches(path: Path, columns: list[str] | None = None) -> Iterator[pl.DataFrame]:
    """Read a file in batches: at least one, so that an empty table still has its columns."""
    with _opened(path) as file:
        if not file.metadata.num_rows:
            yield pl.DataFrame(file.read(columns))
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False):
                yield pl.DataFrame(batch)
            pa.default_memory_pool().release_unused()  # polars cannot reuse it


def read_rows(path: Path, rows: NDArray[np.intp]) -> pl.DataFrame:
    """Read whole rows, given by rising number, a few columns at a time."""
    with _opened(path) as file:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        starts = np.cumsum([0, *sizes])
        group_of = np.searchsorted(starts, rows, "right") - 1
        found = [
            _read_from(file, group, rows[group_of == group] - starts[group]) for group in np.unique(group_of)
        ]
        table = pl.concat(found) if found else pl.DataFrame(file.read_row_groups([]))
    pa.default_memory_pool().release_unused()
    return table


def _read_from(file: pq.ParquetFile, group: int, rows: NDArray[np.intp]) -> pl.DataFrame:
    names = file.schema_arrow.names
    width = max(_BATCH_CELLS // file.metadata.row_group(group).num_rows, 1)
    columns = []
    for start in range(0, len(names), width):
        some = file.read_row_group(group, names[start : start + width], use_threads=False)
        columns += pl.DataFrame(some)[rows, :].get_columns()
    return pl.DataFrame(columns)


class FrameOnDisk(NamedTuple):
    """Some bytes of a scratch file. A cluster passes tens of thousands of these around."""

    path: Path
    start: int
    size: int


ParkedFrame = pl.DataFrame | FrameOnDisk


def park(frames: Iterable[pl.DataFrame], folder: Path | None) -> list[ParkedFrame]:
    """Write frames to a scratch file in `folder`. Without a folder, they stay in memory.

    Each call writes a file of its own, so a task that runs twice spoils nothing.
    """
    if folder is None:
        return list(frames)
    path = folder / f"{uuid.uuid4().hex}.arrow"
    parked: list[ParkedFrame] = []
    try:
        with path.open("wb", buffering=0) as file:
            for frame in frames:
                start = file.tell()
                frame.write_ipc(file)
                parked.append(FrameOnDisk(path, start, file.tell() - start))
    except OSError as error:
        raise _unusable(error, folder) from None
    return parked


def fetch(frame: ParkedFrame) -> pl.DataFrame:
    if isinstance(frame, pl.DataFrame):
        return frame
    try:
        with frame.path.open("rb") as file:
            file.seek(frame.start)
            return pl.read_ipc(file.read(frame.size))
    except OSError as error:
        raise _unusable(error, frame.path) from None


def park_array(values: ArrayLike, folder: Path) -> str:
    """Write an array to a scratch file of its own, and give its path."""
    path = folder / f"{uuid.uuid4().hex}.npy"
    try:
        np.save(path, values)
    except OSError as error:
        raise _unusable(error, folder) from None
    return str(path)


def fetch_array(path: str) -> NDArray[np.float64]:
    """Map an array into memory, so that only the part which is used is read."""
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except OSError as error:
        raise _unusable(error, Path(path)) from None


def discard(path: Path) -> None:
    """Delete a scratch file. One that cannot be deleted yet goes with its folder."""
    with suppress(OSError):
        path.unlink()


def _unusable(error: OSError, where: Path) -> HcmError:
    remedy = "Point TMPDIR at a folder with room, which every Dask worker can see too."
    return HcmError(f"The scratch folder cannot be used ({error.strerror or error}).", remedy, where)
