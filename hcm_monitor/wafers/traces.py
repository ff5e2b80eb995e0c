"""Sensor traces to statistics per wafer and per step.

The sums run in numpy over sorted rows, so that the result does not depend on how rows were batched.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

import numpy as np
import polars as pl

from hcm_monitor.profile import Profile, Traces
from hcm_monitor.readers.names import (
    per_wafer_columns,
    per_wafer_name,
    reader_types,
    varying_columns,
    without_prefix,
)
from hcm_monitor.stats import Floats
from hcm_monitor.wafers.repeats import densely_indexed, one_row_per_wafer, wafer_numbers
from hcm_monitor.wafers.table import DUPLICATE, REWORK

GAP_FACTOR = 10  # an interval this many times the wafer's median is a gap in the record, not time in a step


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
