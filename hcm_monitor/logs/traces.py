"""Sensor traces to statistics per wafer and per step.

The sums run in numpy over sorted rows, so that the result does not depend on how rows were batched.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.logs.names import slot
from hcm_monitor.profile import Traces

Floats = NDArray[np.float64]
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
    index, clock = rows["index"].to_numpy(), rows["clock"].to_numpy()
    dwell = _dwell(rows)
    for step in (None, *rows["label"].drop_nulls().unique().sort()):
        chosen = (
            np.arange(rows.height)
            if step is None
            else np.flatnonzero((rows["label"] == step).fill_null(False))
        )
        if (name := slot(_name("duration", step))) in slots:
            yield _Runs(index[chosen], dwell[chosen], clock[chosen]).column(name, "total", wafers)
        for column in (name for name in rows.columns if name.startswith("~")):
            names = {slot(_name(column[1:], step, statistic)): statistic for statistic in traces.statistics}
            if wanted := [name for name in names if name in slots]:
                runs = _Runs(index[chosen], rows[column].to_numpy()[chosen], clock[chosen])
                yield from (runs.column(name, names[name], wafers) for name in wanted)


def _dwell(rows: pl.DataFrame) -> Floats:
    """The seconds from each row to the wafer's next."""
    same = pl.col("index").shift(-1) == pl.col("index")
    interval = pl.col("interval")
    usual = pl.when(interval > 0).then(interval).median().over("index")
    intervals = rows.select("index", interval=pl.when(same).then(pl.col("clock").shift(-1) - pl.col("clock")))
    dwell = pl.when(interval > GAP * usual).then(usual).otherwise(interval).fill_null(0)
    return intervals.select(dwell).to_series().to_numpy()


class _Runs:
    """One signal's readings, with each wafer's in one run. Each statistic is (wafers with a reading,)."""

    def __init__(self, index: NDArray[np.int64], values: Floats, clock: Floats) -> None:
        present = ~np.isnan(values)
        self.index, self.values, self.clock = index[present], values[present], clock[present]
        self.starts = np.flatnonzero(np.diff(self.index.astype(np.int64), prepend=-1))
        self.counts = np.diff(self.starts, append=len(self.index))

    def column(self, name: str, statistic: str, wafers: int) -> pl.Series:
        result = np.full(wafers, np.nan)
        if len(self.starts):
            result[self.index[self.starts]] = getattr(self, statistic)()
        return pl.Series(name, np.where(np.isfinite(result), result, np.nan), nan_to_null=True)

    def _average(self, values: Floats) -> Floats:
        return np.asarray(np.add.reduceat(values, self.starts) / self.counts)

    def _from_first(self, values: Floats) -> Floats:
        """Working from the first reading keeps a constant's spread at exactly zero."""
        return values - np.repeat(values[self.starts], self.counts)

    def _centred(self, values: Floats) -> Floats:
        shifted = self._from_first(values)
        return shifted - np.repeat(self._average(shifted), self.counts)

    @cached_property
    def _deviations(self) -> Floats:
        return self._centred(self.values)

    def total(self) -> Floats:
        return np.add.reduceat(self.values, self.starts)

    def mean(self) -> Floats:
        return self.first() + self._average(self._from_first(self.values))

    def std(self) -> Floats:
        return np.sqrt(self._average(self._deviations**2))

    def min(self) -> Floats:
        return np.minimum.reduceat(self.values, self.starts)

    def max(self) -> Floats:
        return np.maximum.reduceat(self.values, self.starts)

    def first(self) -> Floats:
        return self.values[self.starts]

    def last(self) -> Floats:
        return self.values[self.starts + self.counts - 1]

    def median(self) -> Floats:
        ordered = self.values[np.lexsort((self.values, self.index))]
        below, above = self.starts + (self.counts - 1) // 2, self.starts + self.counts // 2
        return np.asarray((ordered[below] + ordered[above]) / 2)

    def slope(self) -> Floats:
        seconds = self._centred(self.clock)
        with np.errstate(invalid="ignore", divide="ignore"):
            return self._average(seconds * self._deviations) / self._average(seconds**2)
