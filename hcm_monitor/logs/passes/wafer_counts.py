"""What became of the rows, once they were reduced to wafers."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from hcm_monitor.logs.passes.ordering_warnings import ODD_WAFERS, OrderingWarning
from hcm_monitor.logs.wafers import ID_SCHEMA, KEY

IDS = pl.Schema({name: ID_SCHEMA[name] for name in KEY})
WAITING = pl.Schema({**IDS, "since": ID_SCHEMA["time"]})


def result_sums(wafers: pl.DataFrame, name: str, sites: Sequence[pl.Series]) -> pl.DataFrame:
    """For each wafer with a result of one measurement, a `sum` by which that is known from another."""
    if sites[0].dtype == pl.String:  # a class
        sites = [sites[0].map_elements(lambda label: zlib.crc32(label.encode()), pl.Int64)]
    values = np.column_stack([site.cast(pl.Float64).to_numpy() for site in sites])
    results = wafers.select(*KEY, measurement=pl.lit(name), sum=np.nansum(values, axis=1))
    return results.filter(~np.isnan(values).all(axis=1))


@dataclass
class WaferCounts:
    rows_used: int = 0
    set_aside: Counter[str] = field(default_factory=Counter)  # rows, by reason
    wafers: int = 0  # those with a problem included
    usable: int = 0  # logged wafers with no problem
    missing: Counter[str] = field(default_factory=Counter)  # usable wafers with no value, by column
    recalled_columns: set[str] = field(default_factory=set)  # folded: those that the history supplied
    matched: int = 0  # measured wafers that are in the logs
    unmatched: pl.DataFrame = field(default_factory=IDS.to_frame().clone)  # those that are not
    unmatched_results: list[pl.DataFrame] = field(default_factory=list)  # theirs, as `result_sums`
    odd: pl.DataFrame = field(default_factory=ODD_WAFERS.to_frame().clone)
    unread: dict[str, str] = field(default_factory=dict)  # of long tables: folded names, each with a lot
    waiting: pl.DataFrame = field(default_factory=WAITING.to_frame().clone)

    def with_warning(self, warning: OrderingWarning) -> pl.DataFrame:
        return self.odd.filter(warning=warning.value)

    def merge(self, other: "WaferCounts") -> None:
        self.rows_used += other.rows_used
        self.set_aside.update(other.set_aside)
        self.wafers += other.wafers
        self.usable += other.usable
        self.missing.update(other.missing)
        self.recalled_columns |= other.recalled_columns
        self.matched += other.matched
        self.unmatched = self.unmatched.vstack(other.unmatched)
        self.unmatched_results += other.unmatched_results
        self.odd = self.odd.vstack(other.odd)
        self.unread = other.unread | self.unread
        self.waiting = self.waiting.vstack(other.waiting)
