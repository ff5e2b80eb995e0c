"""One table's rows to one row per wafer: the rules for duplicates, rework and re-measurement.

A row's `index` says which wafer it is of, and `rows` how many rows of tonight's files it stands for. Rows
are in order of `instant`, then of `rank`. Each function returns `index`, `row`, `lot`, `wafer`, `time`,
`rows` and the value columns, and counts the rows that it does not use in `set_aside`.

Which rows are of one wafer: those with its ids, unless the ids have come round again.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

import polars as pl

from hcm_monitor.profile import Traces
from hcm_monitor.readers.frames import first_rows, without
from hcm_monitor.readers.names import per_wafer_columns, varying_columns
from hcm_monitor.wafers import long, traces
from hcm_monitor.wafers.table import DUPLICATE, KEY, NOT_IN_PROFILE, REMEASURED, REWORK

ColumnTypes = Mapping[str, pl.DataType]  # by `per_wafer_name`


def from_wide(rows: pl.DataFrame, *, metrology: bool, set_aside: Counter[str]) -> pl.DataFrame:
    if rows["index"].n_unique() < rows.height:
        is_repeated = rows["index"].is_duplicated()
        repeats = _without_duplicates(rows.filter(is_repeated), set_aside)
        if metrology:  # a second visit to the gauge may cover some of the columns only
            latest = repeats.group_by("index").agg(pl.all().drop_nulls().last())
        else:
            latest = repeats.unique("index", keep="last")
        set_aside[REMEASURED if metrology else REWORK] += _count(repeats) - _count(latest)
        rows = pl.concat([rows.filter(~is_repeated), latest], how="diagonal")
    return without(rows, "rank")


def from_trace(
    rows: pl.DataFrame, settings: Traces, *, wanted: ColumnTypes, set_aside: Counter[str]
) -> pl.DataFrame:
    """Also keeps `rank`, since a summary goes on as a row of a wide table."""
    every_pass = _densely_indexed(rows)
    rows = traces.latest_pass(every_pass, settings, set_aside)
    wafers = _one_row_per_wafer(
        rows,
        pl.col("time").min(),
        pl.col("rank").max(),
        pl.col(per_wafer_columns(rows.columns)).drop_nulls().first(),
        pl.len().cast(pl.Int64).alias("rows"),
    )
    summaries = traces.summarise(rows, settings, wafers=wafers.height, wanted=wanted)
    return pl.concat([_with_series(wafers, summaries), _replaced_passes(every_pass, wafers)], how="diagonal")


def _replaced_passes(rows: pl.DataFrame, wafers: pl.DataFrame) -> pl.DataFrame:
    """A row with no values for each reworked wafer's first pass, to which a result may belong."""
    first = _one_row_per_wafer(rows, pl.col("time", "rank").min())
    return first.filter(first["time"] < wafers["time"]).with_columns(rows=pl.lit(0, pl.Int64))


def from_long(
    rows: pl.DataFrame, *, average: bool, wanted: ColumnTypes, set_aside: Counter[str]
) -> pl.DataFrame:
    """Repeated readings of a site or parameter are averaged, or else the last one stands."""
    used = rows.filter(pl.col("label").is_in(long.used_labels(rows, wanted)))
    set_aside[NOT_IN_PROFILE] += _count(rows) - _count(used)
    values = varying_columns(rows.columns)
    if average:
        rows = _oldest_first(used)
        combined = [_last(name) if name == long.TEXT else _mean(name) for name in values]
        combined += [pl.col("rows").sum(), pl.col("time", "instant").min()]
    else:
        rows = _without_duplicates(used, set_aside)
        combined = [_last(name) for name in (*values, "rows", "time", "instant")]
    wafer_numbers = rows["index"].unique().sort()
    rows = _densely_indexed(rows)
    readings = rows.group_by("index", "label").agg(combined)
    set_aside[REMEASURED] += _count(rows) - _count(readings)

    standing = readings.group_by("index").agg(pl.col("time", "instant").min(), pl.col("rows").sum())
    wafers = _one_row_per_wafer(rows, pl.col(per_wafer_columns(rows.columns)).drop_nulls().last())
    wafers = wafers.with_columns(*standing.sort("index").drop("index"), index=wafer_numbers)
    return _with_series(wafers, long.spread(readings, wafers.height, wanted))


def _count(rows: pl.DataFrame) -> int:
    return int(rows["rows"].sum())


def _last(name: str) -> pl.Expr:
    return pl.col(name).drop_nulls().last()


def _mean(name: str) -> pl.Expr:
    """A running sum of sorted readings gives the same bits however the rows were batched."""
    total = pl.col(name).drop_nulls().sort().cum_sum().last()
    return total / pl.col(name).count()


def _oldest_first(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.sort("instant", "rank")


def _without_duplicates(rows: pl.DataFrame, set_aside: Counter[str]) -> pl.DataFrame:
    """Oldest first. Of equal rows the last stands, at the first one's place in the input."""
    ordered = _oldest_first(rows)
    content = ordered.drop("row", "rank", "rows").hash_rows()
    first_place = pl.col("row").min().over("content")
    distinct = ordered.with_columns(content=content).with_columns(row=first_place)
    distinct = distinct.filter(content.is_last_distinct()).drop("content")
    set_aside[DUPLICATE] += _count(rows) - _count(distinct)
    return distinct


def _densely_indexed(rows: pl.DataFrame) -> pl.DataFrame:
    """Number the wafers from 0, in the same order."""
    return rows.with_columns(pl.col("index").rank("dense") - 1)


def _one_row_per_wafer(rows: pl.DataFrame, *more: pl.Expr) -> pl.DataFrame:
    wafers = rows.group_by("index").agg(pl.col(KEY).drop_nulls().last(), pl.col("row").min(), *more)
    return wafers.sort("index")


def _with_series(wafers: pl.DataFrame, columns: Iterable[pl.Series]) -> pl.DataFrame:
    return pl.DataFrame(wafers.to_dict() | {column.name: column for column in columns})


def wafer_numbers(rows: pl.DataFrame, identity: list[str], reused_after: timedelta) -> pl.Series:
    """A number for each row's wafer. `rows` has the ids and `time`, and with a history `arrived`.

    Rows with the same ids are of another wafer once their times have a gap of over `reused_after`. A row
    with no time is of the latest such wafer whose rows arrived near its own.
    """
    ids = first_rows(rows[:, identity])
    if all(_span(rows[name]) <= reused_after for name in ("time", "arrived") if name in rows.columns):
        return ids

    arrived = pl.col("arrived") if "arrived" in rows.columns else pl.lit(None, rows["time"].dtype)
    rows = rows.select("time", arrived=arrived, ids=ids).with_row_index("position")
    timed = rows.drop_nulls("time").sort("ids", "time")
    is_another = (pl.col("ids").diff() != 0) | (pl.col("time").diff() > reused_after)
    timed = timed.with_columns(number=rows.height + is_another.fill_null(True).cum_sum().cast(pl.Int64))
    wafers = timed.group_by("ids", "number").agg(
        earliest=pl.col("arrived").min() - reused_after,
        latest=pl.col("arrived").max() + reused_after,
    )
    candidates = rows.filter(pl.col("time").is_null()).join(wafers, "ids")
    is_near = pl.col("arrived").is_between("earliest", "latest").fill_null(True)
    untimed = candidates.filter(is_near).group_by("position").agg(pl.col("number").max())

    placed = pl.concat([timed.select("position", "number"), untimed])
    numbered = rows.join(placed, "position", how="left", maintain_order="left")
    return numbered["number"].fill_null(numbered["ids"])


def _span(times: pl.Series) -> timedelta:
    first = times.min()
    last = times.max()
    return last - first if isinstance(first, datetime) and isinstance(last, datetime) else timedelta(0)
