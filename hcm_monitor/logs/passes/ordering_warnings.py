"""Wafers whose rows the rules can order, though perhaps not as things happened."""

from enum import StrEnum, auto

import polars as pl

from hcm_monitor.logs.clock import CLOCK_LAG
from hcm_monitor.logs.names import per_wafer_columns
from hcm_monitor.logs.passes.joining import Table
from hcm_monitor.logs.wafers import ID_SCHEMA, KEY

ODD_WAFERS = pl.Schema({name: ID_SCHEMA[name] for name in KEY} | {"warning": pl.String()})


class OrderingWarning(StrEnum):
    TOO_EARLY = auto()  # a result precedes every pass
    UNORDERED = auto()  # one result has a time, and another has none
    CONFLICTING = auto()  # a result is out of spec, and another that may be later is not
    HIDDEN = auto()  # a new result is overruled by one dated after the line's present
    RESENT = auto()  # a pass came again with another time and the very same readings
    OUTDATED = auto()  # a pass that is new to the history precedes one that it has


def is_fresh(rows: pl.DataFrame) -> pl.Expr:
    """Without a history, every row is."""
    return pl.col("fresh") if "fresh" in rows.columns else pl.lit(True)


def marked(rows: pl.DataFrame, warning: OrderingWarning) -> pl.DataFrame:
    """One row for each wafer."""
    return rows.unique("index").select(*KEY, warning=pl.lit(warning.value))


def warnings_in(table: Table, rows: pl.DataFrame) -> list[pl.DataFrame]:
    if not rows["time"].count() or rows["index"].n_unique() == rows.height:
        return []
    rows = rows.with_columns(fresh=is_fresh(rows))
    if table.schema.metrology:
        return [
            marked(_unordered(rows), OrderingWarning.UNORDERED),
            marked(_hidden(rows), OrderingWarning.HIDDEN),
        ]
    if table.is_last_step and table.schema.kind != "long":
        return [
            marked(_resent(rows), OrderingWarning.RESENT),
            marked(_outdated(rows), OrderingWarning.OUTDATED),
        ]
    return []


def _unordered(rows: pl.DataFrame) -> pl.DataFrame:
    same_reading = ["index", "label"] if "label" in rows.columns else ["index"]
    has_no_time = pl.col("time").is_null()
    return rows.filter("fresh", has_no_time.any().over(same_reading), ~has_no_time.all().over(same_reading))


def _hidden(rows: pl.DataFrame) -> pl.DataFrame:
    if "arrived" not in rows.columns:
        return rows.clear()
    is_from_the_future = _newest_known() > pl.col("arrived") + CLOCK_LAG
    return rows.filter("fresh", pl.col("time") < _newest_known(), is_from_the_future)


def _resent(rows: pl.DataFrame) -> pl.DataFrame:
    """Readings that other wafers share are set points, which a true rework repeats too."""
    values = per_wafer_columns(rows.columns)
    if not values:
        return rows.clear()
    rows = rows.with_columns(readings=rows.select(values).hash_rows()).drop_nulls("time")
    is_of_one_wafer = pl.col("index").n_unique().over("readings") == 1
    has_several_times = pl.col("time").n_unique().over("readings") > 1
    return rows.filter("fresh", is_of_one_wafer, has_several_times)


def _outdated(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.filter("fresh", pl.col("time") < _newest_known())


def _newest_known() -> pl.Expr:
    """The time of the wafer's latest row from earlier nights."""
    return pl.col("time").filter(~pl.col("fresh")).max().over("index")
