"""What is kept of a model's training, for its card."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

import polars as pl
from typing_extensions import TypedDict

from hcm_monitor.logs import Account
from hcm_monitor.table.quality import Quality


@dataclass(frozen=True)
class Period:
    """The first and last time of some wafers, as `2026-03-13 02:00:00`; None if they have no times."""

    first: str | None
    last: str | None

    @classmethod
    def of(cls, wafers: pl.LazyFrame) -> Self:
        ends = wafers.select(first=pl.col("time").min(), last=pl.col("time").max())
        first, last = ends.collect(engine="streaming").row(0)
        return cls(None, None) if first is None else cls(str(first), str(last))


class WildValue(TypedDict):
    """A measurement so far from the rest that it was set aside. Users' programs read it as a dict."""

    lot: str
    wafer: str
    measurement: str
    value: float


@dataclass(frozen=True, kw_only=True)
class TrainingFacts:
    device: str
    too_sparse: int  # wafers left out for lacking over half of their inputs
    teachers: dict[str, dict[str, float]]  # by measurement, each teacher's weight
    wild: list[WildValue]
    importance: dict[str, dict[str, float]]  # by measurement, the shares of the inputs that matter most
    trained_at: str
    wafers: int
    lots: int
    period: Period
    quality: dict[str, Quality]
    logs: Account
    notes: list[str]
    # What `retrain` keeps to as well.
    learned_since: dict[str, datetime] = field(default_factory=dict)  # by measurement; nothing earlier counts
    excluded_lots: list[str] = field(default_factory=list)

    @property
    def speaks_from(self) -> datetime:
        """Earlier wafers may be of a state of the line that it was not meant to learn."""
        return max(self.learned_since.values(), default=datetime.min)
