"""Which rows are of one wafer: those with its ids, unless the ids have come round again."""

from datetime import datetime, timedelta

import polars as pl

from hcm_monitor.logs.quick_frames import first_rows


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
