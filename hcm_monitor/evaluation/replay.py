"""A line in memory, that is given past wafers and their results a night at a time."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

from hcm_monitor.alerts.records import Alert, Responses
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.disposition.records import Decision
from hcm_monitor.logs import KEY, Account, Logs, Part, Wafers
from hcm_monitor.logs.clock import NEWEST_ROWS
from hcm_monitor.logs.findings import Findings
from hcm_monitor.method import Bools
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.sampling import Budget
from hcm_monitor.scoring.state import LineState, RecordTable
from hcm_monitor.scoring.step import Decisions, Step
from hcm_monitor.table.columns import measured_columns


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
