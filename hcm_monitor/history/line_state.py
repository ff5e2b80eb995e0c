"""A history as a step's state, and the tables in which that state is stored."""

from dataclasses import replace

import numpy as np
import polars as pl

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
from hcm_monitor.history.lookup.known_line import KnownLine
from hcm_monitor.history.open_lots import standing_in
from hcm_monitor.history.runs import History
from hcm_monitor.history.stored_records import StoredRecords
from hcm_monitor.logs import KEY
from hcm_monitor.logs.quick_frames import as_numbers
from hcm_monitor.model.model import Model
from hcm_monitor.scoring import window
from hcm_monitor.scoring.escape_account import WAFERS, EscapeAccount
from hcm_monitor.scoring.ledger import measurement_schema
from hcm_monitor.scoring.risk_check import JUDGED
from hcm_monitor.scoring.state import LineState
from hcm_monitor.scoring.step import Step
from hcm_monitor.table.columns import NETWORK, RESULT_RUN, context_columns
from hcm_monitor.table.reasons import is_doubted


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
