"""One table's rows to one row per wafer: the rules for reused ids, duplicates, rework and re-measurement.

A row's `index` says which wafer it is of, and `rows` how many rows of tonight's files it stands for. Rows
are in order of `instant`, then of `rank`. Those that are not used are counted in `set_aside`.
"""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Literal

import polars as pl

from hcm_monitor.readers.frames import first_rows, without
from hcm_monitor.readers.names import per_wafer_columns, varying_columns
from hcm_monitor.wafers import long
from hcm_monitor.wafers.table import DUPLICATE, KEY, NOT_IN_PROFILE, REMEASURED, REWORK
from hcm_monitor.wafers.typed_cells import to_utc


def wafer_numbers(rows: pl.DataFrame, identity: list[str], reused_after: timedelta) -> pl.Series:
    """Number each row's wafer. `rows` has the ids and `time`, and with a history `arrived`.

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


def instants(rows: pl.DataFrame, zone: str | None, if_unknown: Literal["earliest", "latest"]) -> pl.Series:
    """Give times that are in their true order when the clocks go back: in UTC, if the line has a zone."""
    if zone is None:
        return rows["time"]
    if "fold" not in rows.columns:
        return to_utc(rows["time"], zone, if_unknown)
    first = to_utc(rows["time"], zone, "earliest")
    second = to_utc(rows["time"], zone, "latest")
    return second.zip_with(rows["fold"].fill_null(if_unknown == "latest"), first)


def from_wide(rows: pl.DataFrame, *, metrology: bool, set_aside: Counter[str]) -> pl.DataFrame:
    """Keep a log's latest row whole, or the metrology's latest value of each column."""
    if rows["index"].n_unique() < rows.height:
        is_repeated = rows["index"].is_duplicated()
        repeats = _without_duplicates(rows.filter(is_repeated), set_aside)
        if metrology:  # a second visit to the gauge may cover some of the columns only
            latest = repeats.group_by("index").agg(pl.all().drop_nulls().last())
        else:
            latest = repeats.unique("index", keep="last")
        set_aside[REMEASURED if metrology else REWORK] += count_rows(repeats) - count_rows(latest)
        rows = pl.concat([rows.filter(~is_repeated), latest], how="diagonal")
    return without(rows, "rank")


def from_long(
    rows: pl.DataFrame, *, average: bool, wanted: Mapping[str, pl.DataType], set_aside: Counter[str]
) -> pl.DataFrame:
    """Spread the wanted sites or parameters into columns, with the mean or the last of repeated readings."""
    used = rows.filter(pl.col("label").is_in(long.used_labels(rows, wanted)))
    set_aside[NOT_IN_PROFILE] += count_rows(rows) - count_rows(used)
    values = varying_columns(rows.columns)
    if average:
        rows = used.sort("instant", "rank")
        combined = [_last(name) if name == long.TEXT else _mean(name) for name in values]
        combined += [pl.col("rows").sum(), pl.col("time", "instant").min()]
    else:
        rows = _without_duplicates(used, set_aside)
        combined = [_last(name) for name in (*values, "rows", "time", "instant")]
    index = rows["index"].unique().sort()
    rows = densely_indexed(rows)
    readings = rows.group_by("index", "label").agg(combined)
    set_aside[REMEASURED] += count_rows(rows) - count_rows(readings)

    standing = readings.group_by("index").agg(pl.col("time", "instant").min(), pl.col("rows").sum())
    wafers = one_row_per_wafer(rows, *map(_last, per_wafer_columns(rows.columns)))
    wafers = wafers.with_columns(*standing.sort("index").drop("index"), index=index)
    return pl.DataFrame(wafers.to_dict() | long.spread(readings, wafers.height, wanted))


def _without_duplicates(rows: pl.DataFrame, set_aside: Counter[str]) -> pl.DataFrame:
    """Sort the oldest first. Of equal rows the last stands, at the first one's place in the input."""
    ordered = rows.sort("instant", "rank")
    content = ordered.drop("row", "rank", "rows").hash_rows()
    distinct = ordered.with_columns(content=content).with_columns(pl.col("row").min().over("content"))
    distinct = distinct.filter(content.is_last_distinct()).drop("content")
    set_aside[DUPLICATE] += count_rows(rows) - count_rows(distinct)
    return distinct


def _last(name: str) -> pl.Expr:
    return pl.col(name).drop_nulls().last()


def _mean(name: str) -> pl.Expr:
    """Average by a running sum of sorted readings, which gives the same bits however rows were batched."""
    return pl.col(name).drop_nulls().sort().cum_sum().last() / pl.col(name).count()


def count_rows(rows: pl.DataFrame) -> int:
    """Count the rows of tonight's files that these stand for."""
    return int(rows["rows"].sum())


def densely_indexed(rows: pl.DataFrame) -> pl.DataFrame:
    """Number the wafers from 0, in the same order."""
    return rows.with_columns(pl.col("index").rank("dense") - 1)


def one_row_per_wafer(rows: pl.DataFrame, *more: pl.Expr) -> pl.DataFrame:
    """Aggregate the ids and `more`, in order of `index`."""
    return rows.group_by("index").agg(*map(_last, KEY), pl.col("row").min(), *more).sort("index")
