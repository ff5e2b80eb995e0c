"""A table's many rows for one wafer to one row: reused ids, duplicates, rework, re-measurement and traces.

A row's `index` says which wafer it is of, and `rows` how many rows of tonight's files it stands for. Rows
are in order of `instant`, then of `rank`. Those that are not used are counted in `set_aside`.
A trace's sums run in numpy over sorted rows, so that the result does not depend on how rows were batched.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from hcm_monitor.profile import Profile, Traces
from hcm_monitor.readers.frames import first_rows, without
from hcm_monitor.readers.names import (
    per_wafer_columns,
    per_wafer_name,
    reader_types,
    varying_columns,
    without_prefix,
)
from hcm_monitor.stats import Floats
from hcm_monitor.wafers import long
from hcm_monitor.wafers.table import DUPLICATE, KEY, NOT_IN_PROFILE, REMEASURED, REWORK
from hcm_monitor.wafers.typed_cells import to_utc

GAP_FACTOR = 10  # an interval this many times the wafer's median is a gap in the record, not time in a step
LONGEST_RUN = timedelta(hours=12)  # rows with one run id that are further apart are of two runs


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


def summary_names(traces: Traces, signals: Collection[str], steps: Iterable[str]) -> Iterator[str]:
    """Name every summary that the profile's inputs can choose among."""
    for step in (None, *steps):  # None is the whole trace
        yield _name("duration", step)
        yield from (_name(signal, step, statistic) for signal in signals for statistic in traces.statistics)


def _name(*parts: str | None) -> str:
    return "_".join(part for part in parts if part is not None)


def summarise_traces(rows: pl.DataFrame, profile: Profile, set_aside: Counter[str]) -> pl.DataFrame:
    """Summarise each wafer's latest pass as a row of a wide table.

    A reworked wafer also gets a row with no values for its first pass, to which a result may belong.
    """
    assert profile.traces is not None
    index = wafer_numbers(rows, profile.columns.identity, profile.route.ids_reused_after)
    every_pass = densely_indexed(rows.with_columns(index=index))
    latest = _latest_pass(every_pass, profile.traces, set_aside)
    wafers = one_row_per_wafer(
        latest,
        pl.col("time").min(),
        pl.col("rank").max(),
        pl.col(per_wafer_columns(latest.columns)).drop_nulls().first(),
        pl.len().cast(pl.Int64).alias("rows"),
    )
    summaries = _summaries(latest, profile.traces, wafers.height, wanted=reader_types(profile))
    first = one_row_per_wafer(every_pass, pl.col("time", "rank").min())
    replaced = first.filter(first["time"] < wafers["time"]).with_columns(rows=pl.lit(0, pl.Int64))
    return pl.concat([pl.DataFrame(wafers.to_dict() | summaries), replaced], how="diagonal").drop("index")


def _latest_pass(rows: pl.DataFrame, traces: Traces, set_aside: Counter[str]) -> pl.DataFrame:
    """Sort the rows by wafer and time, and drop duplicates and the passes that a rework replaced."""
    compared = sorted(set(rows.columns) - {"row", "rank", "index"})
    keys = rows.select("index", "clock", "label", "row", content=rows.select(compared).hash_rows())
    keys = keys.with_row_index("position").sort("index", "clock", "content", "row", nulls_last=True)
    distinct = keys.filter(pl.col("content").ne_missing(pl.col("content").shift()))
    set_aside[DUPLICATE] += keys.height - distinct.height

    clock = pl.col("clock")
    starts_again = clock.diff() > traces.rework_gap.total_seconds()
    last_start = pl.when(starts_again).then(clock).max().over("index", "label")
    kept = distinct.filter((clock >= last_start).fill_null(True))
    set_aside[REWORK] += distinct.height - kept.height
    return rows[kept["position"], :]


def _summaries(
    rows: pl.DataFrame, traces: Traces, wafers: int, wanted: Collection[str]
) -> dict[str, pl.Series]:
    rows = rows.with_columns(dwell=_dwell(rows))
    summaries = {}
    for step in (None, *rows["label"].drop_nulls().unique().sort()):
        in_step = rows if step is None else rows.filter(pl.col("label") == step)
        duration = per_wafer_name(_name("duration", step))
        if duration in wanted:
            summaries[duration] = _Signal(in_step, "dwell").summary("total", wafers)
        for column in varying_columns(rows.columns):
            signal = _Signal(in_step, column)
            for statistic in traces.statistics:
                name = per_wafer_name(_name(without_prefix(column), step, statistic))
                if name in wanted:
                    summaries[name] = signal.summary(statistic, wafers)
    return summaries


def _dwell(rows: pl.DataFrame) -> pl.Series:
    """Give the seconds from each row to the wafer's next. A gap counts as a usual interval."""
    same_wafer = pl.col("index").shift(-1) == pl.col("index")
    to_next_row = pl.col("clock").shift(-1) - pl.col("clock")
    intervals = rows.select("index", "clock", interval=pl.when(same_wafer).then(to_next_row))
    interval = pl.col("interval")
    usual = pl.when(interval > 0).then(interval).median().over("index")
    dwell = pl.when(interval > GAP_FACTOR * usual).then(usual).otherwise(interval).fill_null(0)
    return intervals.select(pl.when(pl.col("clock").is_not_null()).then(dwell)).to_series()


class _Signal:
    """One signal's readings, with each wafer's together. Statistics are (wafers with a reading,)."""

    def __init__(self, rows: pl.DataFrame, column: str) -> None:
        if rows[column].has_nulls():
            rows = rows.select("index", "clock", column).drop_nulls(column)
        self._rows = rows
        self._values: Floats = rows[column].to_numpy()
        self._index = rows["index"].to_numpy()
        is_first = np.ones(rows.height, dtype=bool)
        is_first[1:] = self._index[1:] != self._index[:-1]
        self._starts = np.flatnonzero(is_first)
        self._counts = np.diff(self._starts, append=rows.height)

    def summary(self, statistic: str, wafers: int) -> pl.Series:
        """Give (wafers,), with null for a wafer that has no reading."""
        result = np.full(wafers, np.nan)
        if len(self._values):
            result[self._index[self._starts]] = self._statistic(statistic)
        return pl.Series(np.where(np.isfinite(result), result, np.nan), nan_to_null=True)

    def _statistic(self, name: str) -> Floats:
        values = self._values
        match name:
            case "total" | "min" | "max":
                operation = {"total": np.add, "min": np.minimum, "max": np.maximum}[name]
                return np.asarray(operation.reduceat(values, self._starts))
            case "first":
                return values[self._starts]
            case "last":
                return values[self._starts + self._counts - 1]
            case "mean":
                return self._mean
            case "std":
                deviations = self._less(values, self._mean)
                return np.sqrt(self._average(np.square(deviations, out=deviations)))
            case "median":
                readings = pl.DataFrame({"index": self._index, "value": values})
                return readings.group_by("index").median().sort("index")["value"].to_numpy()
            case _:  # the slope per second, by least squares
                clock = self._rows["clock"].to_numpy()
                seconds = self._less(clock, clock[self._starts])
                seconds = self._less(seconds, self._average(seconds))
                with np.errstate(invalid="ignore", divide="ignore"):
                    return self._average(seconds * self._less(values, self._mean)) / self._average(seconds**2)

    @cached_property
    def _mean(self) -> Floats:
        first = self._values[self._starts]  # working from it keeps a constant's spread at exactly zero
        return first + self._average(self._less(self._values, first))

    def _average(self, per_row: Floats) -> Floats:
        return np.asarray(np.add.reduceat(per_row, self._starts) / self._counts)

    def _less(self, per_row: Floats, per_wafer: Floats) -> Floats:
        repeated = np.repeat(per_wafer, self._counts)
        return np.subtract(per_row, repeated, out=repeated)  # on a Dask worker, each new array is slow
