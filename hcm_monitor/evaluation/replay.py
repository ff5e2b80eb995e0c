"""A line in memory, that is given past wafers and their results a night at a time.

What one model would have issued for some lots, night by night, with the results that were in by then.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Self

import numpy as np
import polars as pl

from hcm_monitor.alerts.records import Alert, Responses
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.disposition.records import Decision
from hcm_monitor.history.runs import History
from hcm_monitor.profile import Profile
from hcm_monitor.readers.clock import NEWEST_ROWS
from hcm_monitor.scoring.ledger import PREDICTION_IDS
from hcm_monitor.scoring.sampling import Budget
from hcm_monitor.scoring.state import PASS, LineState, RecordTable
from hcm_monitor.scoring.step import Decisions, Step
from hcm_monitor.scoring.verdicts import as_if_unmeasured
from hcm_monitor.stats import Bools
from hcm_monitor.table.columns import measured_columns, measured_series
from hcm_monitor.wafers import KEY, Account, Logs, Part, Wafers
from hcm_monitor.wafers.findings import Findings


@dataclass(frozen=True)
class RecordsInMemory:
    """See `Records`."""

    wafers: Wafers
    tables: dict[RecordTable, pl.DataFrame] = field(default_factory=dict)
    runs_without_inputs: frozenset[int] = frozenset()

    def of_lots(self, name: RecordTable, lots: pl.Series, schema: pl.Schema) -> pl.DataFrame:
        rows = self.tables.get(name, schema.to_frame()).filter(pl.col("lot").is_in(lots.implode()))
        return pl.concat([schema.to_frame(), rows], how="diagonal")[:, schema.names()]

    def decisions(self, after: int) -> list[Decision]:
        return []

    def recall(self, ids: pl.DataFrame, profile: Profile) -> Wafers:
        return self.wafers.take(is_among(self.wafers.ids, ids))

    def after(self, decisions: Decisions) -> Self:
        tables = dict(self.tables)
        for name, frames in decisions.tables().items():
            for rows in frames:
                tables[name] = pl.concat([tables.get(name, pl.DataFrame()), rows], how="diagonal")
        return replace(self, tables=tables)


@dataclass(frozen=True)
class Replay:
    step: Step
    state: LineState
    records: RecordsInMemory  # whose wafers are those of all nights, with their true results

    @classmethod
    def of(cls, model: CalibratedModel, wafers: Wafers, alerts: list[Alert] | None = None) -> Self:
        """The line begins with these alerts, and their answers."""
        step = Step(model=model)
        alerts = alerts or []
        state = replace(
            step.empty_state,
            run=1 + max((alert.ended_run or alert.opened_run for alert in alerts), default=0),
            alerts=alerts,
            responses=Responses([alert.answer for alert in alerts if alert.answer]),
        )
        return cls(step, state, RecordsInMemory(wafers))

    def night(self, is_new: Bools, is_due: Bools, budget: Budget | None = None) -> tuple[Self, Decisions]:
        """One step on the logs that are new and the results that are due. This line stays as it is."""
        rows = is_new | is_due
        wafers = self.as_seen(rows, is_due)
        logs = as_logs(
            Wafers(wafers.ids.with_columns(revised=pl.Series(is_new[rows])), wafers.values), self.step.model
        )
        decisions = self.step.run(replace(self.state, records=self.records), logs, budget=budget)
        return replace(self, state=decisions.state, records=self.records.after(decisions)), decisions

    def as_seen(self, rows: Bools, has_result: Bools) -> Wafers:
        wafers = self.records.wafers.take(rows)
        columns = wafers.values.to_dict()
        for site in measured_columns(self.step.profile):
            columns[site] = wafers.column(site).set(pl.Series(~has_result[rows]), None)
        return Wafers(wafers.ids, pl.DataFrame(columns))

    @property
    def predictions(self) -> pl.DataFrame:
        """As they were first issued."""
        return self.records.tables["predictions"]


def is_among(wafers: pl.DataFrame, chosen: pl.DataFrame) -> Bools:
    keys = chosen.select(pl.struct(KEY)).to_series()
    return np.asarray(wafers.select(pl.struct(KEY).is_in(keys.implode())).to_series().to_numpy())


def as_logs(wafers: Wafers, model: CalibratedModel) -> Logs:
    """No file is read as such, but the columns that the line's files have are known."""
    findings = Findings()
    findings.add_times(wafers.ids["time"].filter(wafers.ids["revised"]).top_k(NEWEST_ROWS))
    account = Account(
        files=[],
        rows_read=len(wafers),
        rows_used=len(wafers),
        set_aside={},
        wafers=len(wafers),
        missing={},
        absent=[],
        incomplete=[],
        metrology_matched=0,
        metrology_unmatched=0,
        notes=[],
        unread_columns=model.saved.training.logs.unread_columns,
    )
    parts = [Part(wafers.ids, wafers.values)] if len(wafers) else []
    return Logs(profile=model.profile, parts=parts, account=account, findings=findings)


TableOf = Callable[[RecordTable], pl.LazyFrame]  # the ids, time and run of every row in one of the records
_MOST_NIGHTS = 200


def tables_in(history: History | None) -> TableOf | None:
    return (lambda name: history.every(name, PREDICTION_IDS)) if history else None


@dataclass(frozen=True)
class Arrival:
    """Nights are numbers that rise. Both are row for row with some wafers."""

    night: pl.Series
    result_night: pl.Series  # null if there is none

    @classmethod
    def of(cls, wafers: Wafers, profile: Profile, table_of: TableOf | None) -> "Arrival":
        """As the records have it, if they have every wafer; or else by day, with the profile's delay."""
        is_measured = wafers.has_any(profile.all_targets())
        if table_of:
            night = _first_runs(table_of("predictions"), wafers, PASS)
            result_night = _first_runs(table_of("measurements"), wafers, KEY, night)
            if not night.has_nulls() and not result_night.filter(is_measured).has_nulls():
                return cls(night, result_night.set(~is_measured, None))
        day = wafers.ids["time"].dt.epoch("d").cast(pl.Int64).forward_fill().backward_fill()
        delay = math.ceil(profile.earlier_metrology.delay / timedelta(days=1))
        return cls(day.fill_null(0), (day + delay).fill_null(0).set(~is_measured, None))

    def in_fewer_nights(self) -> "Arrival":
        """Runs that are very many are taken several at a time. No result comes sooner than it did."""
        nights = self.night.unique().sort()
        ends = nights.reverse().gather_every(1 + len(nights) // _MOST_NIGHTS).reverse()
        if len(ends) == len(nights):
            return self
        night, result_night = (
            ends.search_sorted(each).cast(pl.Int64) for each in (self.night, self.result_night)
        )
        is_later = (result_night == night) & (self.result_night > self.night)
        return Arrival(night, (result_night + is_later).set(self.result_night.is_null(), None))


def _first_runs(
    rows: pl.LazyFrame, wafers: Wafers, key: list[str], since: pl.Series | None = None
) -> pl.Series:
    ids = wafers.ids.select(key).with_row_index().with_columns(since=0 if since is None else since)
    found = ids.lazy().join(rows, key, nulls_equal=True).filter(pl.col("run") >= pl.col("since"))
    first = found.group_by("index").agg(pl.col("run").min()).collect()
    return ids.join(first, "index", how="left", maintain_order="left")["run"]


def reissue(
    model: CalibratedModel, wafers: Wafers, arrival: Arrival, is_judged: pl.Series, accepted: list[Alert]
) -> pl.DataFrame:
    """The judged wafers, in their order, with their results but the reasons that came before those.

    The other wafers are only evidence. `accepted` are the incidents that the model is helped with.
    """
    arrival = arrival.in_fewer_nights()
    line = Replay.of(model, wafers, accepted)
    done = -math.inf
    for night in arrival.night.filter(is_judged).unique().sort():
        is_new, is_due = (
            ((each > done) & (each <= night)).fill_null(False).to_numpy()
            for each in (arrival.night, arrival.result_night)
        )
        line, _ = line.night(is_new, is_due)
        done = night
    judged = wafers.where(is_judged)
    table = judged.ids[:, [*PASS, "row"]].join(
        line.predictions.unique(PASS), PASS, "left", nulls_equal=True, maintain_order="left"
    )
    return (
        as_if_unmeasured(table, model.calibration)
        .with_columns(measured_series(judged, model.profile))
        .sort("row")
    )
