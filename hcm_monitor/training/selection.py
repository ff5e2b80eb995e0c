"""Which of the logs' wafers and results to learn from."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import datetime

import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.profile import Profile


@dataclass(frozen=True, kw_only=True)
class Selection:
    since: dict[str, datetime] = field(default_factory=dict)  # by measurement
    until: datetime | None = None
    excluded_lots: Collection[str] = ()  # by the user
    screen: Callable[[Wafers], Wafers] | None = None  # what a line's alerts leave to learn from

    def of(self, wafers: Wafers, profile: Profile) -> Wafers:
        """A wafer that is too early for only some measurements stays, without those results."""
        is_kept = pl.col("problem").is_null() & ~pl.col("lot").is_in(list(self.excluded_lots))
        if self.until:
            is_kept &= pl.col("time") < self.until
        if set(self.since) == set(profile.measurements):
            is_kept &= pl.col("time") >= min(self.since.values())
        wafers = self.screen(wafers.where(is_kept)) if self.screen else wafers.where(is_kept)
        values = wafers.values.to_dict()
        for name, since in self.since.items():
            is_early = (wafers.ids["time"] < since).fill_null(True)
            values |= {site: values[site].set(is_early, None) for site in profile.targets(name)}
        return Wafers(wafers.ids, pl.DataFrame(values))
