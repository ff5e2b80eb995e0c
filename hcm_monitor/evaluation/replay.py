"""The replay under `backtest`, `compare` and `retrain`: past wafers through the step, a night at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np
import polars as pl

from hcm_monitor.alerts.records import Alert, Responses
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.disposition.records import Decision
from hcm_monitor.profile import Profile
from hcm_monitor.readers.times import NEWEST_ROWS
from hcm_monitor.scoring.sampling import Budget
from hcm_monitor.scoring.state import PASS, PREDICTION_IDS, Records, RecordTable
from hcm_monitor.scoring.step import Decisions, Step
from hcm_monitor.scoring.verdicts import as_if_unmeasured
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.table.columns import measured_columns, measured_series
from hcm_monitor.wafers import KEY, Account, Logs, Part, Wafers
from hcm_monitor.wafers.account import Findings

_MOST_NIGHTS = 200


@dataclass(frozen=True)
class Arrival:
    """The night on which each of some wafers comes, and that of its result. Nights are numbers that rise."""

    night: Floats
    result_night: Floats  # infinite if there is none

    @classmethod
    def of(cls, wafers: Wafers, profile: Profile, records: Records | None) -> "Arrival":
        """Go by the runs on record, if they have every wafer; or else by day, with the profile's delay."""
        is_measured = wafers.has_any(profile.all_targets()).to_numpy()
        if records:
            night = _first_runs(records, "predictions", wafers, PASS, since=np.zeros(len(wafers)))
            result_night = _first_runs(records, "measurements", wafers, KEY, since=night)
            if np.isfinite(night).all() and np.isfinite(result_night[is_measured]).all():
                return cls(night, np.where(is_measured, result_night, np.inf))
        day = wafers.ids["time"].dt.epoch("d").cast(pl.Float64).forward_fill().backward_fill()
        due = day + math.ceil(profile.earlier_metrology.delay / timedelta(days=1))
        return cls(day.fill_null(0).to_numpy(), np.where(is_measured, due.fill_null(0), np.inf))

    def in_fewer_nights(self) -> "Arrival":
        """Take very many nights several at a time. No result comes sooner than it did."""
        nights = np.unique(self.night)
        together = 1 + len(nights) // _MOST_NIGHTS
        if together == 1:
            return self
        ends = nights[(len(nights) - 1) % together :: together]  # with the last night among them
        night = ends.searchsorted(self.night).astype(float)
        result_night = ends.searchsorted(self.result_night).astype(float)
        result_night[(result_night == night) & (self.result_night > self.night)] += 1
        return Arrival(night, np.where(np.isinf(self.result_night), np.inf, result_night))


def _first_runs(
    records: Records, table: RecordTable, wafers: Wafers, key: list[str], since: Floats
) -> Floats:
    """Find the first run from `since` on in which each wafer has a row of that table; infinite if none."""
    rows = records.of_lots(table, wafers.ids["lot"].unique(), PREDICTION_IDS)
    ids = wafers.ids.select(key).with_row_index().with_columns(since=since)
    found = ids.join(rows, key, nulls_equal=True).filter(pl.col("run") >= pl.col("since"))
    first = np.full(len(wafers), np.inf)
    np.minimum.at(first, found["index"].to_numpy(), found["run"].to_numpy())
    return first


class Replay:
    """A line in memory, which is given wafers and results as they arrive. It is its own `Records`."""

    runs_without_inputs: frozenset[int] = frozenset()

    def __init__(
        self, model: CalibratedModel, wafers: Wafers, arrival: Arrival, alerts: Sequence[Alert] = ()
    ) -> None:
        """`wafers` have their true results. The line begins with `alerts`, and their answers."""
        self.step = Step(model=model)
        self.wafers = wafers
        self.arrival = arrival
        self.has_logs = np.zeros(len(wafers), dtype=bool)
        self.has_result = np.zeros(len(wafers), dtype=bool)
        self.tables: dict[RecordTable, pl.DataFrame] = {}
        self.state = replace(
            self.step.empty_state,
            records=self,
            run=1 + max((alert.ended_run or alert.opened_run for alert in alerts), default=0),
            alerts=list(alerts),
            responses=Responses([alert.answer for alert in alerts if alert.answer]),
        )

    def run(self, night: float, budget: Budget | None = None) -> Decisions:
        """Take one step on all that has arrived by that night, and record it."""
        decisions = self.dry_run(night, budget)
        self.state = decisions.state
        self.has_logs |= self.arrival.night <= night
        self.has_result |= self.arrival.result_night <= night
        for name, frames in decisions.tables().items():
            self.tables[name] = pl.concat([self.tables.get(name, pl.DataFrame()), *frames], how="diagonal")
        return decisions

    def dry_run(self, night: float, budget: Budget | None) -> Decisions:
        is_new = (self.arrival.night <= night) & ~self.has_logs
        is_due = self.is_due(night)
        rows = is_new | is_due
        wafers = self.as_seen(rows, has_result=is_due)
        wafers = Wafers(wafers.ids.with_columns(revised=is_new[rows]), wafers.values)
        return self.step.run(self.state, as_logs(wafers, self.step.model), budget=budget)

    def is_due(self, night: float) -> Bools:
        """Mark the wafers whose results have arrived by that night, and that the line lacks."""
        return (self.arrival.result_night <= night) & ~self.has_result

    def as_seen(self, rows: Bools, has_result: Bools) -> Wafers:
        """Return these wafers, without the results that `has_result` does not mark."""
        wafers = self.wafers.take(rows)
        columns = wafers.values.to_dict()
        for site in measured_columns(self.step.profile):
            columns[site] = wafers.column(site).set(pl.Series(~has_result[rows]), None)
        return Wafers(wafers.ids, pl.DataFrame(columns))

    def of_lots(self, name: RecordTable, lots: pl.Series, schema: pl.Schema) -> pl.DataFrame:
        rows = pl.concat([schema.to_frame(), self.tables.get(name, pl.DataFrame())], how="diagonal")
        return rows[:, schema.names()].filter(pl.col("lot").is_in(lots.implode()))

    def decisions(self, after: int) -> list[Decision]:
        return []

    def recall(self, ids: pl.DataFrame, profile: Profile) -> Wafers:
        return self.wafers.take(is_among(self.wafers.ids, ids))


def replay_predictions(
    model: CalibratedModel, wafers: Wafers, arrival: Arrival, is_judged: Bools, accepted: Sequence[Alert] = ()
) -> pl.DataFrame:
    """Return what a model would first have reported of the judged wafers, beside their later results.

    The other wafers are only evidence. `accepted` are the incidents that the model is helped with.
    """
    arrival = arrival.in_fewer_nights()
    line = Replay(model, wafers, arrival, accepted)
    for night in np.unique(arrival.night[is_judged]):
        line.run(night)
    judged = wafers.take(is_judged)
    predictions = line.tables["predictions"].unique(PASS)
    table = judged.ids[:, [*PASS, "row"]].join(
        predictions, PASS, "left", nulls_equal=True, maintain_order="left"
    )
    table = as_if_unmeasured(table, model.calibration)
    return table.with_columns(measured_series(judged, model.profile)).sort("row")


def is_among(wafers: pl.DataFrame, chosen: pl.DataFrame) -> Bools:
    keys = chosen.select(pl.struct(KEY)).to_series()
    return np.asarray(wafers.select(pl.struct(KEY).is_in(keys.implode())).to_series().to_numpy())


def as_logs(wafers: Wafers, model: CalibratedModel) -> Logs:
    """Present wafers as logs that were read from no file, but have the columns of the line's files."""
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
