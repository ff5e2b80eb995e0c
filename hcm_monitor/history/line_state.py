"""A history as a step's state, and the tables in which that state is stored.

What a history knows of incidents and of its line, for the commands between nights.
"""

from dataclasses import replace
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from hcm_monitor.alerts.life import answered
from hcm_monitor.alerts.lot_means import (
    DOUBTED,
    FAULTS,
    LAST,
    MEANS,
    MOST_LOTS,
    RANGES,
    SCORED_BY,
    array_series,
    in_window,
)
from hcm_monitor.alerts.records import Alert, Incident, as_incident
from hcm_monitor.history.latest import KnownLine
from hcm_monitor.history.open_lots import StoredRecords, standing_in
from hcm_monitor.history.runs import History
from hcm_monitor.model.model import Model
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import as_numbers
from hcm_monitor.scoring import window
from hcm_monitor.scoring.escape_account import WAFERS, EscapeAccount
from hcm_monitor.scoring.ledger import measurement_schema
from hcm_monitor.scoring.state import LineState
from hcm_monitor.scoring.step import Step
from hcm_monitor.scoring.window import JUDGED
from hcm_monitor.table.columns import NETWORK, RESULT_RUN, context_columns, gauge_column
from hcm_monitor.table.reasons import is_doubted
from hcm_monitor.wafers import KEY


def load_state(history: History, step: Step) -> LineState:
    """In the columns of the step's model, whichever models scored before."""
    stored = history.state
    lot_means = _lot_means(history, step)
    measured = history.carried("measured", step.empty_state.measured.schema)
    return replace(
        step.empty_state,
        standing=standing_in(history, KnownLine.of(step.model.calibration)),
        records=StoredRecords(history),
        run=history.next_run,
        clock=stored.clock,
        clock_jump=stored.clock_jump,
        stamp=stored.calibration_hash,
        alerts=history.alerts,
        responses=history.responses,
        escapes=_escape_account(history),
        last_heard=stored.last_heard,
        waiting=history.waiting(),
        lot_means=lot_means,
        measured=_measured_from_runs(history, lot_means, step) if measured is None else measured,
    )


def _escape_account(history: History) -> EscapeAccount:
    account = EscapeAccount(totals=history.state.escapes)
    wafers = history.carried("sampling", WAFERS) if account.totals.months else None
    return account.closed() if wafers is None else replace(account, wafers=wafers)


def _measured_from_runs(history: History, lot_means: pl.DataFrame, step: Step) -> pl.DataFrame:
    empty = step.empty_state.measured
    lots = lot_means["lot"].unique()
    results = history.of_lots("measurements", lots, measurement_schema(step.profile)).tail(
        window.MOST_MEASURED
    )
    added = {*results.columns, RESULT_RUN, NETWORK, *JUDGED} - {*KEY, "time", "run"}
    issued = history.of_runs("predictions", history.runs_with("lot", lots), empty.drop(added).schema)
    predictions = issued.join(results.lazy(), KEY, how="semi", maintain_order="left").collect()
    return window.within(window.updated(empty, [window.with_results(predictions, results, KEY)]), lot_means)


def stored_context(name: str) -> str:
    return f"context_{name}"


def _stored_names(model: Model) -> dict[str, str]:
    return {ours: stored_context(name) for name, ours in context_columns(model.profile).items()} | {
        LAST: "last"
    }


def _mean_columns(model: Model) -> list[str]:
    return [f"mean_{name}" for name in model.encoder.inputs]


def as_stored(lot_means: pl.DataFrame, model: Model) -> pl.DataFrame:
    """With a column for each input's mean, so that a model with other inputs finds its own."""
    means = pl.DataFrame(lot_means[MEANS].to_numpy(), _mean_columns(model), orient="row", nan_to_null=True)
    return lot_means.drop(MEANS).rename(_stored_names(model)).hstack(means)


def _lot_means(history: History, step: Step) -> pl.DataFrame:
    model = step.model.saved.model
    empty = step.empty_state.lot_means
    stored = as_stored(empty, model)
    has_same_inputs = history.state.inputs == [*step.profile.inputs, *step.profile.columns.context]
    carried = history.carried("lot_means", (stored if has_same_inputs else stored.drop(RANGES)).schema)
    if (rows := carried) is None:
        rows = history.every("stays", stored.drop(RANGES).schema).tail(2 * MOST_LOTS).collect()
    key = ["time", "lot", *map(stored_context, step.profile.columns.context)]
    rows = rows.unique(key, keep="last").sort(key)

    means = as_numbers(rows, _mean_columns(model))
    has_any = pl.Series(np.any(~np.isnan(means), axis=1))
    rows = rows.drop(_mean_columns(model)).rename({name: ours for ours, name in _stored_names(model).items()})
    rows = rows.with_columns(pl.when(has_any).then(array_series(MEANS, means)), pl.col(FAULTS).fill_null([]))
    rows = pl.concat([empty, rows], how="diagonal")
    return _with_doubts(in_window(rows, history.state.clock), history) if carried is None else rows


def _with_doubts(rows: pl.DataFrame, history: History) -> pl.DataFrame:
    """Earlier releases did not store which lots were doubted, so their predictions are asked."""
    is_unknown = pl.col(SCORED_BY).is_null() & (
        pl.col("run") >= (history.state.calibration_run or history.next_run)
    )
    schema = pl.Schema({"lot": pl.String(), "reasons": pl.List(pl.String)})
    predictions = history.of_runs("predictions", rows.filter(is_unknown)["run"].unique(), schema)
    doubted = predictions.filter(is_doubted()).select("lot").collect().to_series()
    return rows.with_columns(
        pl.when(is_unknown).then(pl.col("lot").is_in(doubted.implode())).otherwise(DOUBTED).alias(DOUBTED),
        pl.when(is_unknown)
        .then(pl.lit(history.state.calibration_hash))
        .otherwise(SCORED_BY)
        .alias(SCORED_BY),
    )


_AHEAD = timedelta(days=2)  # of the line's clock, that a wafer's time can be and still be right


def alerts_on_record(history: History) -> list[Alert]:
    """Oldest first, with the answers given since the last run."""
    return [answered(alert, history.responses, history.state.clock) for alert in history.alerts]


def incidents_in(history: History, with_ended: bool) -> list[Incident]:
    alerts = (alert for alert in alerts_on_record(history) if with_ended or not alert.is_over)
    return [as_incident(alert, history.next_run - 2) for alert in alerts if alert.is_incident]


def _profile(history: History) -> Profile | None:
    calibration = history.calibration(max(history.runs)) if history.runs else None
    return calibration.profile if calibration else None


def has_times(history: History) -> bool:
    profile = _profile(history)
    return profile is not None and profile.columns.time is not None


def time_zone_of(history: History) -> ZoneInfo | None:
    profile = _profile(history)
    return ZoneInfo(profile.files.time_zone) if profile and profile.files.time_zone else None


def newest_time(history: History) -> datetime | None:
    """Of the wafers near the line's clock, which is a little behind them."""
    clock = history.state.clock
    if clock is None:
        return None
    last = history.every("stays", pl.Schema({"last": pl.Datetime("us")}))
    newest: datetime | None = last.filter(pl.col("last") < clock + _AHEAD).max().collect().item()
    return newest or clock


def _distinct(history: History, table: str, columns: list[str]) -> list[str]:
    rows = history.every(table, pl.Schema(dict.fromkeys(columns, pl.String()))).unique().collect()
    return sorted({value for column in rows for value in column.drop_nulls()})


def values_on_record(history: History) -> dict[str, list[str]]:
    """Of each context column and of the gauge column, in any run."""
    profile = _profile(history)
    if profile is None:
        return {}
    known = {name: _distinct(history, "stays", [stored_context(name)]) for name in profile.columns.context}
    if profile.columns.gauge:
        columns = {gauge_column(profile, name) for name in profile.measurements}
        known[profile.columns.gauge] = _distinct(history, "measurements", [name for name in columns if name])
    return known
