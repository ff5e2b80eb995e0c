"""Which rows are of one wafer: those with its ids, unless the ids have come round again."""

from datetime import timedelta

import numpy as np
import polars as pl


def wafer_numbers(rows: pl.DataFrame, identity: list[str], reused_after: timedelta) -> pl.Series:
    """A number for each row's wafer. `rows` has the ids and `time`, and with a history `arrived`.

    Rows with the same ids are of another wafer once their times have a gap of over `reused_after`. A row
    with no time is of the latest such wafer whose rows arrived near its own.
    """
    if rows[:, identity].hash_rows().n_unique() == rows.height:  # each row is a wafer
        return pl.Series(np.arange(rows.height))
    arrived = pl.col("arrived") if "arrived" in rows.columns else pl.lit(None, rows["time"].dtype)
    rows = rows.select(*identity, "time", arrived=arrived).with_row_index("position")
    rows = rows.with_columns(ids=pl.col("position").min().over(identity).cast(pl.Int64))
    spans = rows.select(pl.col("time", "arrived").max() - pl.col("time", "arrived").min()).row(0)
    if all(span is None or span <= reused_after for span in spans):
        return rows["ids"]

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
