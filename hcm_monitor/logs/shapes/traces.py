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

from hcm_monitor.logs.names import slot
from hcm_monitor.profile import Traces

Floats = NDArray[np.float64]
Indexes = NDArray[np.int64]
GAP = 10  # an interval this many times the wafer's median is a gap in the record, not time in a step


def summary_names(traces: Traces, signals: Iterable[str], steps: Iterable[str]) -> Iterator[str]:
    for step in (None, *steps):
        yield _name("duration", step)
        yield from (_name(signal, step, statistic) for signal in signals for statistic in traces.statistics)


def _name(*parts: str | None) -> str:
    return "_".join(part for part in parts if part is not None)


def latest_pass(rows: pl.DataFrame, traces: Traces, set_aside: Counter[str]) -> pl.DataFrame:
    """The rows in order of wafer and time, without duplicates or passes that a rework replaced."""
    content = sorted(set(rows.columns) - {"row", "rank", "index"})
    keys = rows.select(
        "index", "clock", "label", "row", content=rows.select(content).hash_rows()
    ).with_row_index("at")
    keys = keys.sort("index", "clock", "content", "row", nulls_last=True)
    distinct = keys.filter(pl.col("content").ne_missing(pl.col("content").shift()))
    set_aside["exact duplicate"] += keys.height - distinct.height
    clock = pl.col("clock")
    restart = (
        pl.when(clock.diff() > traces.rework_gap.total_seconds()).then(clock).max().over("index", "label")
    )
    kept = distinct.filter((clock >= restart).fill_null(True))
    set_aside["replaced by a later pass (rework)"] += distinct.height - kept.height
    return rows[kept["at"], :]


def summarise(rows: pl.DataFrame, wafers: int, traces: Traces, slots: Collection[str]) -> Iterator[pl.Series]:
    """The wanted summaries of rows from `latest_pass`."""
    rows = rows.with_columns(dwell=_dwell(rows))
    for step in (None, *rows["label"].drop_nulls().unique().sort()):
        chosen = rows if step is None else rows.filter(pl.col("label") == step)
        runs = _Runs.of(chosen["index"].to_numpy(), chosen["clock"].to_numpy())
        if (name := slot(_name("duration", step))) in slots:
            yield _Signal(chosen["dwell"], runs).column(name, "total", wafers)
        for column in (name for name in rows.columns if name.startswith("~")):
            names = {slot(_name(column[1:], step, statistic)): statistic for statistic in traces.statistics}
            if wanted := [name for name in names if name in slots]:
                signal = _Signal(chosen[column], runs)
                yield from (signal.column(name, names[name], wafers) for name in wanted)


def _dwell(rows: pl.DataFrame) -> pl.Series:
    """The seconds from each row to the wafer's next."""
    same = pl.col("index").shift(-1) == pl.col("index")
    interval = pl.col("interval")
    usual = pl.when(interval > 0).then(interval).median().over("index")
    intervals = rows.select("index", interval=pl.when(same).then(pl.col("clock").shift(-1) - pl.col("clock")))
    dwell = pl.when(interval > GAP * usual).then(usual).otherwise(interval).fill_null(0)
    return intervals.select(pl.when(rows["clock"].is_not_null()).then(dwell)).to_series()


@dataclass(frozen=True)
class _Runs:
    """Rows with each wafer's in one run. Work is done in place: on a Dask worker, each new array is slow."""

    index: Indexes  # (rows,)
    clock: Floats  # (rows,)
    starts: Indexes  # (runs,)
    counts: Indexes  # (runs,)

    @classmethod
    def of(cls, index: Indexes, clock: Floats) -> Self:
        starts = np.flatnonzero(np.diff(index.astype(np.int64), prepend=-1))
        return cls(index, clock, starts, np.diff(starts, append=len(index)))

    def average(self, values: Floats) -> Floats:
        return np.asarray(np.add.reduceat(values, self.starts) / self.counts)

    def minus(self, values: Floats, per_run: Floats) -> Floats:
        repeated = np.repeat(per_run, self.counts)
        return np.subtract(values, repeated, out=repeated)


class _Signal:
    """One signal's readings. Each statistic is (wafers with a reading,)."""

    def __init__(self, readings: pl.Series, runs: _Runs) -> None:
        self.values: Floats = readings.drop_nulls().to_numpy()
        if readings.null_count():
            present = readings.is_not_null().to_numpy()
            runs = _Runs.of(runs.index[present], runs.clock[present])
        self.runs = runs

    def column(self, name: str, statistic: str, wafers: int) -> pl.Series:
        result = np.full(wafers, np.nan)
        if len(self.values):
            result[self.runs.index[self.runs.starts]] = getattr(self, statistic)()
        return pl.Series(name, np.where(np.isfinite(result), result, np.nan), nan_to_null=True)

    @cached_property
    def _mean(self) -> Floats:
        """Working from the first reading keeps a constant's spread at exactly zero."""
        return self.first() + self.runs.average(self.runs.minus(self.values, self.first()))

    def total(self) -> Floats:
        return np.add.reduceat(self.values, self.runs.starts)

    def mean(self) -> Floats:
        return self._mean

    def std(self) -> Floats:
        deviations = self.runs.minus(self.values, self._mean)
        return np.sqrt(self.runs.average(np.square(deviations, out=deviations)))

    def min(self) -> Floats:
        return np.minimum.reduceat(self.values, self.runs.starts)

    def max(self) -> Floats:
        return np.maximum.reduceat(self.values, self.runs.starts)

    def first(self) -> Floats:
        return self.values[self.runs.starts]

    def last(self) -> Floats:
        return self.values[self.runs.starts + self.runs.counts - 1]

    def median(self) -> Floats:
        readings = pl.DataFrame({"index": self.runs.index, "value": self.values})
        return readings.group_by("index").median().sort("index")["value"].to_numpy()

    def slope(self) -> Floats:
        runs = self.runs
        seconds = runs.minus(runs.clock, runs.clock[runs.starts])
        seconds = runs.minus(seconds, runs.average(seconds))
        with np.errstate(invalid="ignore", divide="ignore"):
            return runs.average(seconds * runs.minus(self.values, self._mean)) / runs.average(seconds**2)
