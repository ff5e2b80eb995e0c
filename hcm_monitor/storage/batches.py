"""A run's Parquet tables, read a little at a time however large they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from hcm_monitor.errors import HcmError

_BATCH_ROWS = 8192
_BATCH_CELLS = 1_000_000


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16) as file:
            yield file
    except (OSError, pa.ArrowException):
        raise HcmError("This file is missing or damaged.", "Score the wafers again.", path) from None


def read_batches(path: Path, columns: list[str] | None = None) -> Iterator[pl.DataFrame]:
    """At least one, so that an empty table still has its columns."""
    with _opened(path) as file:
        if not file.metadata.num_rows:
            yield pl.DataFrame(file.read(columns))
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False):
                yield pl.DataFrame(batch)
            pa.default_memory_pool().release_unused()  # polars cannot reuse it


def read_rows(path: Path, rows: NDArray[np.intp]) -> pl.DataFrame:
    """Whole rows, by rising number, read a few columns at a time."""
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
