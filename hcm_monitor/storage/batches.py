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
    """Whole rows, by rising number, read a column at a time."""
    with _opened(path) as file:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        starts = np.cumsum([0, *sizes])
        group_of = np.searchsorted(starts, rows, "right") - 1
        by_group = {int(group): rows[group_of == group] - starts[group] for group in np.unique(group_of)}
        columns = {field.name: _read_cells(file, field, by_group) for field in file.schema_arrow}
    pa.default_memory_pool().release_unused()
    return pl.DataFrame(pa.table(columns))


def _read_cells(
    file: pq.ParquetFile, field: pa.Field, rows_by_group: dict[int, NDArray[np.intp]]
) -> pa.Array:
    chunks = []
    for group, rows in rows_by_group.items():
        column = file.read_row_group(group, [field.name], use_threads=False).column(0)
        chunks += column.take(rows).chunks
    return pa.chunked_array(chunks, field.type).combine_chunks()
