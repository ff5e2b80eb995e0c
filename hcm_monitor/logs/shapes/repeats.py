"""One table's rows to one row per wafer: the rules for duplicates, rework and re-measurement.

Each function returns `row`, `lot`, `wafer`, `time`, `rows` (how many were used) and value columns, and
counts the other rows in `set_aside`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

import polars as pl

from hcm_monitor.logs.names import per_wafer_columns, varying_columns
from hcm_monitor.logs.shapes import long, traces
from hcm_monitor.logs.shapes.set_aside import DUPLICATE, NOT_IN_PROFILE, REMEASURED, REWORK
from hcm_monitor.logs.wafers import KEY
from hcm_monitor.profile import Traces

ColumnTypes = Mapping[str, pl.DataType]  # by `per_wafer_name`


def from_wide(rows: pl.DataFrame, *, metrology: bool, set_aside: Counter[str]) -> pl.DataFrame:
    is_repeated = rows.select(KEY).is_duplicated()
    if is_repeated.any():
        repeats = _without_duplicates(rows.filter(is_repeated), set_aside)
        if metrology:  # a second visit to the gauge may cover some of the columns only
            latest = repeats.group_by(KEY).agg(pl.all().drop_nulls().last())
            set_aside[REMEASURED] += repeats.height - latest.height
        else:
            latest = repeats.unique(KEY, keep="last")
            set_aside[REWORK] += repeats.height - latest.height
        rows = pl.concat([rows.filter(~is_repeated), latest], how="diagonal")
    return rows.drop("rank").with_columns(rows=pl.lit(1, pl.Int64))


def from_trace(
    rows: pl.DataFrame, settings: Traces, *, wanted: ColumnTypes, set_aside: Counter[str]
) -> pl.DataFrame:
    rows = traces.latest_pass(_with_wafer_index(rows), settings, set_aside)
    first_values = pl.col(per_wafer_columns(rows.columns)).drop_nulls().first()
    wafers = _one_row_per_wafer(rows, first_values)
    summaries = traces.summarise(rows, settings, wafers=wafers.height, wanted=wanted)
    return _with_series(wafers, summaries)


def from_long(
    rows: pl.DataFrame, *, average: bool, wanted: ColumnTypes, set_aside: Counter[str]
) -> pl.DataFrame:
    """Repeated readings of a site or parameter are averaged, or else the last one stands."""
    used = rows.filter(pl.col("label").is_in(long.used_labels(rows, wanted)))
    set_aside[NOT_IN_PROFILE] += rows.height - used.height
    values = varying_columns(rows.columns)
    if average:
        rows = _with_wafer_index(_oldest_first(used))
        combined = [_last(name) if name == long.TEXT else _mean(name) for name in values]
        rows_per_reading = pl.len()
    else:
        rows = _with_wafer_index(_without_duplicates(used, set_aside))
        combined = [_last(name) for name in values]
        rows_per_reading = pl.lit(1)
    readings = rows.group_by("index", "label").agg(*combined, rows=rows_per_reading)
    rows_per_wafer = readings.group_by("index").agg(pl.col("rows").sum().cast(pl.Int64))
    rows_used = rows_per_wafer.sort("index")["rows"]
    set_aside[REMEASURED] += rows.height - int(rows_used.sum())

    last_values = pl.col(per_wafer_columns(rows.columns)).drop_nulls().last()
    wafers = _one_row_per_wafer(rows, last_values).with_columns(rows=rows_used)
    return _with_series(wafers, long.spread(readings, wafers.height, wanted))


def _last(name: str) -> pl.Expr:
    return pl.col(name).drop_nulls().last()


def _mean(name: str) -> pl.Expr:
    """A running sum of sorted readings gives the same bits however the rows were batched."""
    total = pl.col(name).drop_nulls().sort().cum_sum().last()
    return total / pl.col(name).count()


def _oldest_first(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.sort("time", "rank")


def _without_duplicates(rows: pl.DataFrame, set_aside: Counter[str]) -> pl.DataFrame:
    """Oldest first. Of equal rows the last stands, at the first one's place in the input."""
    ordered = _oldest_first(rows)
    content = ordered.drop("row", "rank").hash_rows()
    first_place = pl.col("row").min().over("content")
    distinct = ordered.with_columns(content=content).with_columns(row=first_place)
    distinct = distinct.filter(content.is_last_distinct()).drop("content")
    set_aside[DUPLICATE] += rows.height - distinct.height
    return distinct


def _with_wafer_index(rows: pl.DataFrame) -> pl.DataFrame:
    """Add `index`, which numbers the wafers from 0."""
    ids = rows.select(KEY)
    wafers = ids.unique().with_row_index("index")
    index = ids.join(wafers, on=KEY, how="left", maintain_order="left")["index"]
    return rows.with_columns(index)


def _one_row_per_wafer(rows: pl.DataFrame, values: pl.Expr) -> pl.DataFrame:
    wafers = rows.group_by("index").agg(
        pl.col(KEY).first(),
        pl.col("row").min(),
        pl.col("time").min(),
        values,
        rows=pl.len().cast(pl.Int64),
    )
    return wafers.sort("index").drop("index")


def _with_series(wafers: pl.DataFrame, columns: Iterable[pl.Series]) -> pl.DataFrame:
    return pl.DataFrame(wafers.to_dict() | {column.name: column for column in columns})
