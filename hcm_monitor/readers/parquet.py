"""Parquet files, read with pyarrow, which opens more of them than polars does."""

import base64
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from hcm_monitor.errors import HcmError
from hcm_monitor.readers.raw import RawTable, batch_rows, incomplete

_BUFFER = 1 << 16  # bytes per column; without a buffer, a whole row group is read at once
_DECIMAL_DIGITS = 38  # the most that polars holds


@dataclass(frozen=True)
class RowGroups:
    """Some neighbouring row groups of a large file."""

    numbers: range
    first_row: int


def parquet_size(path: Path) -> tuple[list[int], int]:
    """Count the rows in each group, and the columns."""
    with _open(path) as file:
        metadata = file.metadata
        rows = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
        return rows, metadata.num_columns


def parquet_table(path: Path, row_groups: RowGroups | None = None) -> RawTable:
    """Open a file, or some of its row groups, to be read in batches."""
    with _open(path) as file:
        stored = _stored_names(file.schema_arrow)
        in_utc = _int96_in_utc(file)
        indexes = _range_indexes(file)

    def batches(positions: Sequence[int]) -> Iterator[pl.DataFrame]:
        renamed = {stored[position]: str(position) for position in positions if position < len(stored)}
        to_read = list(renamed) or stored[:1]  # it takes a column to count the rows
        first_row = row_groups.first_row if row_groups else 0
        for batch in _read(path, row_groups.numbers if row_groups else None, to_read):
            arrays = [_for_polars(batch.column(name), name in in_utc) for name in renamed]
            columns = pl.DataFrame(pa.table(arrays, list(renamed.values()))).get_columns()
            for position, index in enumerate(indexes.values(), len(stored)):
                columns.append(pl.Series(str(position), index[first_row : first_row + batch.num_rows]))
            first_row += batch.num_rows
            yield pl.DataFrame(columns)

    return RawTable([*stored, *indexes], batches, format="parquet")


def whole_parquet(path: Path) -> pa.Table | None:
    """Read a small file at once. None if the table alone does not say all that the file does."""
    with _open(path) as file, suppress(pa.ArrowException, OSError):
        table = file.read(use_threads=False)
        may_have_int96 = pa.timestamp("us") in table.schema.types
        needs_metadata = _range_indexes(file) or (may_have_int96 and _int96_in_utc(file))
        if not needs_metadata and len(set(table.schema.names)) == table.num_columns:
            return table
    return None


def arrow_table(table: pa.Table) -> RawTable:
    """Open what `whole_parquet` gave, for one file or several end to end."""
    stored = _stored_names(table.schema)

    def batches(positions: Sequence[int]) -> Iterator[pl.DataFrame]:
        arrays = [_for_polars(_in_one_piece(table.column(stored[position]))) for position in positions]
        yield pl.DataFrame(pa.table(arrays, [str(position) for position in positions]))

    return RawTable(stored, batches, format="parquet")


def _in_one_piece(column: pa.ChunkedArray) -> pa.Array:
    """Each file has a dictionary of its own, and together they may outgrow its index."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return column.combine_chunks()


@contextmanager
def _open(path: Path) -> Iterator[pq.ParquetFile]:
    with pa.OSFile(os.fsencode(path)) as source:  # pyarrow takes a name that is not UTF-8 only as bytes
        try:
            file = pq.ParquetFile(
                source,
                coerce_int96_timestamp_unit="us",
                pre_buffer=False,
                buffer_size=_BUFFER,
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError) as error:
            _refuse_encrypted(error)
            raise incomplete("The Parquet file is cut short or damaged.") from None
        yield file


def _read(path: Path, groups: range | None, names: list[str]) -> Iterator[pa.RecordBatch]:
    with _open(path) as file:
        try:
            yield from file.iter_batches(batch_rows(len(names)), groups, names, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            _refuse_encrypted(error)
            raise HcmError(f"The Parquet data is damaged ({error}).", "Export the file again.") from None
    pa.default_memory_pool().release_unused()  # polars has an allocator of its own, and cannot reuse this


def _refuse_encrypted(error: Exception) -> None:
    if "crypt" in str(error).lower():
        raise HcmError("This is an encrypted Parquet file.", "Export it without encryption.") from None


def _stored_names(schema: pa.Schema) -> list[str]:
    return [name for name in schema.names if not name.startswith("__index_level_")]


def _int96_in_utc(file: pq.ParquetFile) -> set[str]:
    """INT96 names no zone. Spark and Hive mean UTC, and Arrow says in its own schema what it meant."""
    names = {column.path for column in file.schema if column.physical_type == "INT96"}
    stored = (file.metadata.metadata or {}).get(b"ARROW:schema") if names else None
    if stored is None:
        return names
    meant = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))
    return names & {field.name for field in meant if getattr(field.type, "tz", None)}


def _range_indexes(file: pq.ParquetFile) -> dict[str, range]:
    """pandas keeps an evenly spaced index, such as wafers 1, 2, 3, in its metadata only."""
    indexes = {}
    with suppress(TypeError, KeyError, ValueError):  # not written by pandas
        for index in json.loads(file.metadata.metadata[b"pandas"])["index_columns"]:
            if isinstance(index, dict) and index["name"] not in (None, *file.schema_arrow.names):
                stop = index["start"] + index["step"] * file.metadata.num_rows
                indexes[str(index["name"])] = range(index["start"], stop, index["step"])
    return indexes


def _for_polars(array: pa.Array, is_utc: bool = False) -> pa.Array:
    """Cast what polars refuses or panics on."""
    dtype = array.type
    if dtype == pa.uuid():
        ids = array.storage.to_pylist()
        return pa.array([each and str(uuid.UUID(bytes=each)) for each in ids], pa.string())
    if isinstance(dtype, pa.BaseExtensionType):
        return _for_polars(array.storage)
    if pa.types.is_dictionary(dtype):
        return _for_polars(array.dictionary_decode(), is_utc)
    if pa.types.is_timestamp(dtype) and (dtype.tz or is_utc):
        return array.view(pa.timestamp(dtype.unit, "UTC"))
    if pa.types.is_decimal(dtype) and dtype.precision <= _DECIMAL_DIGITS:
        return array.cast(pa.decimal128(dtype.precision, dtype.scale))
    if pa.types.is_decimal(dtype):
        return pl.Series(array.cast(pa.string())).str.replace(r"\.0+$", "").to_arrow()
    if pa.types.is_nested(dtype):
        return pa.nulls(len(array), pa.list_(pa.int8()))  # refused by its type, whatever it holds
    return array
