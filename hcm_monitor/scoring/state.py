"""What a step knows of its line: the state that the last one handed on, and the records of earlier lots."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal, Protocol

import polars as pl

from hcm_monitor.alerts.observations import LastHeard
from hcm_monitor.alerts.records import Alert, Responses
from hcm_monitor.disposition.records import Decision, Standing
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.escape_account import EscapeAccount
from hcm_monitor.wafers import KEY, Wafers
from hcm_monitor.wafers.joining import WAITING

PASS = [*KEY, "time"]  # what identifies one trip of a wafer through the last step
RecordTable = Literal[
    "predictions", "revisions", "measurements", "verdicts", "lot_verdicts", "decisions", "lot_records"
]


class Records(Protocol):
    """All that earlier steps have decided. It is too much to hold, so a step asks for the lots it needs."""

    @property
    def runs_without_inputs(self) -> frozenset[int]:
        """The runs of format 1, whose wafers cannot be recalled."""

    def of_lots(self, name: RecordTable, lots: pl.Series, schema: pl.Schema) -> pl.DataFrame:
        """Read some lots' rows, oldest first, in the columns of `schema` whatever each run's model had."""

    def decisions(self, after: int) -> list[Decision]:
        """Read the decisions that people have made since the one of that number."""

    def recall(self, ids: pl.DataFrame, profile: Profile) -> Wafers:
        """Read the latest pass of those of these wafers that are on record, with inputs and results."""


@dataclass(frozen=True, kw_only=True)
class LineState:
    lot_means: pl.DataFrame  # the window; see `alerts.lot_means`
    measured: pl.DataFrame  # its measured wafers; see `scoring.window`
    records: Records | None = None  # None without a history, when every wafer is new
    run: int = 0  # the number of the next one; 0 without a history
    clock: datetime | None = None
    clock_jump: timedelta | None = None  # its last, which a later run may undo
    stamp: str = ""  # of the model and calibration that scored last
    alerts: list[Alert] = field(default_factory=list)  # every incident so far, and the recent other alerts
    responses: Responses = field(default_factory=Responses)
    standing: Standing = field(default_factory=Standing)
    escapes: EscapeAccount = field(default_factory=EscapeAccount)
    last_heard: LastHeard = field(default_factory=LastHeard)
    waiting: pl.DataFrame = field(default_factory=WAITING.to_frame().clone)  # for their last step


def is_among(wafers: pl.DataFrame, key: list[str] = KEY) -> pl.Expr:
    return pl.struct(key).is_in(wafers.select(pl.struct(key)).to_series().implode())


def latest_inputs(
    ids: pl.DataFrame, parts: Iterable[Wafers], records: Records, profile: Profile
) -> list[Wafers]:
    """Take these wafers from a run's own parts, which may have more columns, or else from the records."""
    is_wanted = pl.col("logged") & is_among(ids)
    found = [wafers.where(is_wanted) for wafers in parts]
    rest = ids[:, KEY].join(pl.concat([ids[:0, KEY], *(each.ids[:, KEY] for each in found)]), KEY, how="anti")
    return [*found, records.recall(rest, profile)] if rest.height or not found else found
