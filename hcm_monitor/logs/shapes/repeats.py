"""One table's rows to one row per wafer: the rules for duplicates, rework and re-measurement.

Each function returns `row`, `lot`, `wafer`, `time`, `rows` (how many were used) and value columns.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import polars as pl

from hcm_monitor.logs.shapes import long, traces
from hcm_monitor.logs.wafers import KEY
from hcm_monitor.profile import Traces

DUPLICATE = "exact duplicate"
REWORK = "replaced by a later pass (rework)"
REMEASURED = "replaced by a later measurement"
Slots = Mapping[str, pl.DataType]


def from_wide(rows: pl.DataFrame, metrology: bool, set_aside: Counter[str]) -> pl.DataFrame:
    repeated = rows.select(KEY).is_duplicated()
    if repeated.any():
        again = _distinct(rows.filter(repeated), set_aside)
        if metrology:  # a second visit to the gauge may cover some of the columns only
            latest = again.group_by(KEY).agg(pl.all().drop_nulls().last())
        else:
            latest = again.unique(KEY, keep="last")
        set_aside[REMEASURED if metrology else REWORK] += again.height - latest.height
        rows = pl.concat([rows.filter(~repeated), latest], how="diagonal")
    return rows.drop("rank").with_columns(rows=pl.lit(1, pl.Int64))


def from_trace(rows: pl.DataFrame, settings: Traces, slots: Slots, set_aside: Counter[str]) -> pl.DataFrame:
    rows = traces.latest_pass(_indexed(rows), settings, set_aside)
    wafers = _per_wafer(rows, pl.col("time").min(), pl.col(_constants(rows)).drop_nulls().first())
    return _beside(wafers, list(traces.summarise(rows, wafers.height, settings, slots)))


def from_long(rows: pl.DataFrame, mean: bool, slots: Slots, set_aside: Counter[str]) -> pl.DataFrame:
    used = rows.filter(pl.col("label").is_in(long.used_labels(rows, slots)))
    set_aside["site or parameter not in the profile"] += rows.height - used.height
    rows = _indexed(_in_order(used) if mean else _distinct(used, set_aside))
    values = [name for name in rows.columns if name.startswith("~")]
    picks = [
        _mean(name) if mean and name != long.TEXT else pl.col(name).drop_nulls().last() for name in values
    ]
    readings = rows.group_by("index", "label").agg(*picks, rows=pl.len() if mean else pl.lit(1))
    wafers = _per_wafer(rows, pl.col("time").min(), pl.col(_constants(rows)).drop_nulls().last())
    counts = readings.group_by("index").agg(pl.col("rows").sum().cast(pl.Int64)).sort("index")["rows"]
    set_aside[REMEASURED] += rows.height - int(counts.sum())
    return _beside(wafers.with_columns(counts), long.spread(readings, wafers.height, slots))


def _mean(name: str) -> pl.Expr:
    """A running sum of sorted readings gives the same bits however the rows were batched."""
    return pl.col(name).drop_nulls().sort().cum_sum().last() / pl.col(name).count()


def _in_order(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.sort("time", "rank")


def _distinct(rows: pl.DataFrame, set_aside: Counter[str]) -> pl.DataFrame:
    """Oldest first. Of equal rows the last stands, at the first one's place in the input."""
    ordered = _in_order(rows)
    content = ordered.drop("row", "rank").hash_rows()
    distinct = ordered.with_columns(content=content).with_columns(pl.col("row").min().over("content"))
    distinct = distinct.filter(content.is_last_distinct()).drop("content")
    set_aside[DUPLICATE] += rows.height - distinct.height
    return distinct


def _indexed(rows: pl.DataFrame) -> pl.DataFrame:
    """Number the wafers from 0."""
    wafers = rows.select(KEY).unique().with_row_index("index")
    return rows.with_columns(
        rows.select(KEY).join(wafers, on=KEY, how="left", maintain_order="left")["index"]
    )


def _constants(rows: pl.DataFrame) -> list[str]:
    return [name for name in rows.columns if name.startswith("=")]


def _per_wafer(rows: pl.DataFrame, *more: pl.Expr) -> pl.DataFrame:
    counted = pl.len().cast(pl.Int64)
    wafers = rows.group_by("index").agg(pl.col(KEY).first(), pl.col("row").min(), *more, rows=counted)
    return wafers.sort("index").drop("index")


def _beside(wafers: pl.DataFrame, columns: Sequence[pl.Series]) -> pl.DataFrame:
    return pl.DataFrame(wafers.to_dict() | {column.name: column for column in columns})
