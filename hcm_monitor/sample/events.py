"""Things that go wrong on a simulated line for a while, and what each does to the truth and to the logs."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

import polars as pl

Happening = Literal[
    "wafers move",  # and no input shows it
    "gauge misreads",
    "sensor misreads",
    "setting moves",  # the simulator must pass that on to the wafers
    "sensor goes blank",
]


@dataclass(frozen=True, kw_only=True)
class Event:
    what: Happening
    columns: tuple[str, ...]  # sites or sensors
    size: float = 0  # in their unit
    where: tuple[str, str] | None = None  # a column and its value; None for the whole line
    since: datetime
    until: datetime = datetime.max
    grows_for: timedelta = timedelta(0)

    @property
    def touches(self) -> pl.Expr:
        is_in_time = pl.col("processed_at").is_between(self.since, self.until, closed="left")
        return is_in_time & (pl.col(self.where[0]) == self.where[1]) if self.where else is_in_time

    @property
    def shift(self) -> pl.Expr:
        grown = (pl.col("processed_at") - self.since) / self.grows_for if self.grows_for else pl.lit(1.0)
        return self.size * grown.clip(0, 1) * self.touches


def in_truth(truth: pl.DataFrame, events: Sequence[Event]) -> pl.DataFrame:
    return _shifted(truth, [event for event in events if event.what == "wafers move"])


def in_logs(logs: pl.DataFrame, events: Sequence[Event]) -> pl.DataFrame:
    """Of a table with sensors, results or both."""
    shown = [event for event in events if event.what in ("wafers move", "gauge misreads", "sensor misreads")]
    logs = _shifted(logs, shown)
    for event in events:
        if event.what == "sensor goes blank":
            logs = logs.with_columns(pl.when(~event.touches).then(name) for name in _among(event, logs))
    return logs


def _shifted(table: pl.DataFrame, events: Sequence[Event]) -> pl.DataFrame:
    for event in events:
        table = table.with_columns(pl.col(name) + event.shift for name in _among(event, table))
    return table


def _among(event: Event, table: pl.DataFrame) -> list[str]:
    return [name for name in event.columns if name in table.columns]
