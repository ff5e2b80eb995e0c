"""Sensor traces to statistics per wafer and per step.

The sums run in numpy over sorted rows, so that the result does not depend on how rows were batched.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.profile import Traces
from hcm_monitor.readers.names import per_wafer_name, varying_columns, without_prefix
from hcm_monitor.wafers.table import DUPLICATE, REWORK

Floats = NDArray[np.float64]
Indexes = NDArray[np.int64]
GAP_FACTOR = 10  # an interval this many times the wafer's median is a gap in the record, not time in a step


def summary_names(traces: Traces, signals: Collection[str], steps: Iterable[str]) -> Iterator[str]:
    for step in (None, *steps):  # None is the whole trace
        yield _summary_name("duration", step)
        for signal in signals:
            for statistic in traces.statistics:
                yield _summary_name(signal, step, statistic)


def _summary_name(*parts: str | None) -> str:
    return "_".join(part for part in parts if part is not None)


def latest_pass(rows: pl.DataFrame, traces: Traces, set_aside: Counter[str]) -> pl.DataFrame:
    """The rows in order of wafer and time, without duplicates or passes that a rework replaced."""
    compared = sorted(set(rows.columns) - {"row", "rank", "index"})
    keys = rows.select("index", "clock", "label", "row", content=rows.select(compared).hash_rows())
    keys = keys.with_row_index("position")
    keys = keys.sort("index", "clock", "content", "row", nulls_last=True)
    distinct = keys.filter(pl.col("content").ne_missing(pl.col("content").shift()))
    set_aside[DUPLICATE] += keys.height - distinct.height

    clock = pl.col("clock")
    starts_again = clock.diff() > traces.rework_gap.total_seconds()
    last_start = pl.when(starts_again).then(clock).max().over("index", "label")
    kept = distinct.filter((clock >= last_start).fill_null(True))
    set_aside[REWORK] += distinct.height - kept.height
    return rows[kept["position"], :]


def summarise(
    rows: pl.DataFrame, traces: Traces, *, wafers: int, wanted: Collection[str]
) -> Iterator[pl.Series]:
    """The wanted summaries of rows from `latest_pass`."""
    rows = rows.with_columns(dwell=_dwell(rows))
    steps = rows["label"].drop_nulls().unique().sort()
    for step in (None, *steps):
        in_step = rows if step is None else rows.filter(pl.col("label") == step)
        blocks = _WaferBlocks.of(in_step["index"].to_numpy(), in_step["clock"].to_numpy())
        duration = per_wafer_name(_summary_name("duration", step))
        if duration in wanted:
            yield _Signal(in_step["dwell"], blocks).summary("total", wafers).alias(duration)
        for column in varying_columns(rows.columns):
            statistics = _wanted_statistics(without_prefix(column), step, traces, wanted)
            if statistics:
                signal = _Signal(in_step[column], blocks)
                for name, statistic in statistics.items():
                    yield signal.summary(statistic, wafers).alias(name)


def _wanted_statistics(
    signal: str, step: str | None, traces: Traces, wanted: Collection[str]
) -> dict[str, str]:
    """From a summary's column to its statistic."""
    statistics: dict[str, str] = {}
    for statistic in traces.statistics:
        name = per_wafer_name(_summary_name(signal, step, statistic))
        if name in wanted:
            statistics[name] = statistic
    return statistics


def _dwell(rows: pl.DataFrame) -> pl.Series:
    """The seconds from each row to the wafer's next. A gap counts as a usual interval."""
    same_wafer = pl.col("index").shift(-1) == pl.col("index")
    to_next_row = pl.col("clock").shift(-1) - pl.col("clock")
    intervals = rows.select("index", interval=pl.when(same_wafer).then(to_next_row))

    interval = pl.col("interval")
    usual = pl.when(interval > 0).then(interval).median().over("index")
    dwell = pl.when(interval > GAP_FACTOR * usual).then(usual).otherwise(interval).fill_null(0)
    has_clock = rows["clock"].is_not_null()
    return intervals.select(pl.when(has_clock).then(dwell)).to_series()


@dataclass(frozen=True)
class _WaferBlocks:
    """Rows with each wafer's together. Work is done in place: on a Dask worker, each new array is slow."""

    index: Indexes  # (rows,)
    clock: Floats  # (rows,)
    starts: Indexes  # (blocks,)
    counts: Indexes  # (blocks,)

    @classmethod
    def of(cls, index: Indexes, clock: Floats) -> Self:
        starts = np.flatnonzero(np.diff(index.astype(np.int64), prepend=-1))
        counts = np.diff(starts, append=len(index))
        return cls(index=index, clock=clock, starts=starts, counts=counts)

    def average(self, values: Floats) -> Floats:
        """(rows,) to (blocks,)."""
        return np.asarray(np.add.reduceat(values, self.starts) / self.counts)

    def subtract(self, values: Floats, per_block: Floats) -> Floats:
        """(rows,) less (blocks,)."""
        repeated = np.repeat(per_block, self.counts)
        return np.subtract(values, repeated, out=repeated)


class _Signal:
    """One signal's readings. Each statistic is the method of its name, and is (wafers with a reading,)."""

    def __init__(self, readings: pl.Series, blocks: _WaferBlocks) -> None:
        self.values: Floats = readings.drop_nulls().to_numpy()
        if readings.null_count():
            present = readings.is_not_null().to_numpy()
            blocks = _WaferBlocks.of(blocks.index[present], blocks.clock[present])
        self.blocks = blocks

    def summary(self, statistic: str, wafers: int) -> pl.Series:
        """(wafers,), with null for a wafer that has no reading."""
        result = np.full(wafers, np.nan)
        if len(self.values):
            with_readings = self.blocks.index[self.blocks.starts]
            result[with_readings] = getattr(self, statistic)()
        return pl.Series(np.where(np.isfinite(result), result, np.nan), nan_to_null=True)

    @cached_property
    def _mean(self) -> Floats:
        """Working from the first reading keeps a constant's spread at exactly zero."""
        from_first = self.blocks.subtract(self.values, self.first())
        return self.first() + self.blocks.average(from_first)

    def total(self) -> Floats:
        return np.add.reduceat(self.values, self.blocks.starts)

    def mean(self) -> Floats:
        return self._mean

    def std(self) -> Floats:
        deviations = self.blocks.subtract(self.values, self._mean)
        squares = np.square(deviations, out=deviations)
        return np.sqrt(self.blocks.average(squares))

    def min(self) -> Floats:
        return np.minimum.reduceat(self.values, self.blocks.starts)

    def max(self) -> Floats:
        return np.maximum.reduceat(self.values, self.blocks.starts)

    def first(self) -> Floats:
        return self.values[self.blocks.starts]

    def last(self) -> Floats:
        return self.values[self.blocks.starts + self.blocks.counts - 1]

    def median(self) -> Floats:
        readings = pl.DataFrame({"index": self.blocks.index, "value": self.values})
        return readings.group_by("index").median().sort("index")["value"].to_numpy()

    def slope(self) -> Floats:
        """Per second, by least squares."""
        blocks = self.blocks
        seconds = blocks.subtract(blocks.clock, blocks.clock[blocks.starts])
        seconds = blocks.subtract(seconds, blocks.average(seconds))
        with np.errstate(invalid="ignore", divide="ignore"):
            covariance = blocks.average(seconds * blocks.subtract(self.values, self._mean))
            return covariance / blocks.average(seconds**2)
