"""Parquet files, read with pyarrow, which opens more of them than polars does."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.files.raw import RawTable, batch_rows, incomplete


def row_groups(path: Path) -> tuple[list[int], int]:
    """The rows in each group, and the number of columns."""
    with _open(path) as file:
        metadata = file.metadata
        return [
            metadata.row_group(at).num_rows for at in range(metadata.num_row_groups)
        ], metadata.num_columns


def parquet_table(path: Path, groups: range | None = None, first_row: int = 0) -> RawTable:
    with _open(path) as file:
        schema = file.schema_arrow
    stored = [name for name in schema.names if not name.startswith("__index_level_")]
    counters = _range_indexes(schema)

    def batches(positions: Sequence[int]) -> Iterator[pl.DataFrame]:
        names = {stored[at]: str(at) for at in positions if at < len(stored)}
        row = first_row
        for batch in _read(path, groups, list(names) or stored[:1]):
            columns = [_plain(batch.column(name)) for name in names]
            series = pl.DataFrame(pa.RecordBatch.from_arrays(columns, list(names.values()))).get_columns()
            for at, (_, start, step) in enumerate(counters, len(stored)):
                counted = pl.int_range(row, row + batch.num_rows, eager=True) * step + start
                series.append(counted.alias(str(at)))
            row += batch.num_rows
            yield pl.DataFrame(series)

    return RawTable(stored + [name for name, _, _ in counters], batches)


def _open(path: Path) -> Any:
    try:
        return pq.ParquetFile(path, coerce_int96_timestamp_unit="us", pre_buffer=False, buffer_size=1 << 16)
    except (PermissionError, FileNotFoundError):
        raise
    except (pa.ArrowException, OSError):
        raise incomplete("The Parquet file is cut short or damaged.") from None


def _read(path: Path, groups: range | None, names: list[str]) -> Iterator[Any]:
    with _open(path) as file:
        try:
            yield from file.iter_batches(batch_rows(len(names)), groups, names, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise HcmError(f"The Parquet data is damaged ({error}).", "Export the file again.") from None
    pa.default_memory_pool().release_unused()  # polars has an allocator of its own, and cannot reuse this


def _plain(array: Any) -> Any:
    """Cast what polars refuses or panics on."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(array.storage)
    if pa.types.is_dictionary(kind):
        return _plain(array.dictionary_decode())
    if pa.types.is_timestamp(kind) and kind.tz:
        return array.view(pa.timestamp(kind.unit, "UTC"))
    if pa.types.is_decimal(kind) and not pa.types.is_decimal128(kind):
        return array.cast(pa.string())
    if pa.types.is_nested(kind):
        return pa.nulls(len(array), pa.list_(pa.int8()))  # refused by its type, whatever it holds
    return array


def _range_indexes(schema: Any) -> list[tuple[str, int, int]]:
    """pandas keeps an evenly spaced index, such as wafers 1, 2, 3, in its metadata only."""
    try:
        indexes = json.loads(schema.metadata[b"pandas"])["index_columns"]
        ranges = [index for index in indexes if isinstance(index, dict) and index["name"] is not None]
        return [
            (str(r["name"]), int(r["start"]), int(r["step"])) for r in ranges if r["name"] not in schema.names
        ]
    except (TypeError, KeyError, ValueError):
        return []
