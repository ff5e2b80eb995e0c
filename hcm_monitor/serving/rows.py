"""The body of a posted run, as the frames that `score` takes."""

import io
from collections import defaultdict

import polars as pl
import pyarrow.parquet as pq
from pydantic import BaseModel, ConfigDict

from hcm_monitor.errors import UsageError

MOST_BYTES = 16 * 2**20
_MOST_CELLS = 20_000_000  # of Parquet, which can be far larger than its file
_MOST_UNPACKED = 20 * MOST_BYTES
_MOST_TABLES = 50

Row = dict[str, str | bool | int | float | None]


class Rows(BaseModel):
    """Rows with the columns of the files. Those that have the same keys are one table."""

    model_config = ConfigDict(extra="forbid", strict=True)

    logs: list[Row] = []
    metrology: list[Row] = []


def frames_of(rows: list[Row]) -> list[pl.DataFrame]:
    tables = defaultdict(list)
    for row in filter(None, rows):
        tables[frozenset(row)].append(row)
    if len(tables) > _MOST_TABLES:
        cause = f"The rows have over {_MOST_TABLES} different sets of keys."
        raise UsageError(cause, "Give each row of a table all of its keys, with null for a gap.")
    return [
        pl.DataFrame([_column(name, [row[name] for row in table]) for name in table[0]])
        for table in tables.values()
    ]


def _column(name: str, values: list[str | bool | int | float | None]) -> pl.Series:
    """Make a column of numbers, or else of text. A long integer is an id, and must keep every digit."""
    if all(
        each is None or type(each) is float or (type(each) is int and abs(each) < 2**53) for each in values
    ):
        has_fractions = any(type(each) is float for each in values)
        return pl.Series(name, values, pl.Float64 if has_fractions else pl.Int64)
    return pl.Series(name, [None if each is None else str(each) for each in values], pl.String)


def frame_in(parquet: bytes) -> pl.DataFrame:
    try:
        about = pq.read_metadata(io.BytesIO(parquet))
        groups = [about.row_group(number) for number in range(about.num_row_groups)]
        cells = sum(group.column(each).num_values for group in groups for each in range(about.num_columns))
        if cells > _MOST_CELLS or sum(group.total_byte_size for group in groups) > _MOST_UNPACKED:
            raise UsageError("This table is too large for one request.", "Post fewer lots, or use `score`.")
        return pl.read_parquet(parquet)
    except (
        ValueError,
        OSError,
        NotImplementedError,
        pl.exceptions.PolarsError,
        pl.exceptions.PanicException,
    ):
        raise UsageError("The body is not a whole Parquet file.", "Send one, or send JSON.") from None
