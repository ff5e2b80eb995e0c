"""The line's state as a history has it: for the next run, and for the commands between runs.

Most of it is read from what the last run carried. Where that is lost, or an earlier release never stored it,
it is worked out from the runs' tables.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from hcm_monitor.alerts import lot_means
from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.evidence import Evidence
from hcm_monitor.alerts.records import Alert, Incident, answered
from hcm_monitor.disposition.book import LotBook, RunFacts
from hcm_monitor.disposition.changes import WaferVerdict
from hcm_monitor.disposition.records import Flag, HoldCause, Standing
from hcm_monitor.history.folder import carried_standing
from hcm_monitor.history.incidents import incidents_among
from hcm_monitor.history.latest import NOT_RECORDED, KnownLine, line_on, standing_wafers
from hcm_monitor.history.records import EVIDENCE
from hcm_monitor.history.runs import History
from hcm_monitor.model.model import Model
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import as_numbers
from hcm_monitor.scoring import window
from hcm_monitor.scoring.escape_account import WAFERS, EscapeAccount
from hcm_monitor.scoring.sampling import EARLIER
from hcm_monitor.scoring.standing import (
    HAS_NEW_LOGS,
    IS_NEW_PASS,
    LOT_RECORDS,
    FlagMaker,
    book_with,
    name_incidents,
    stored_records,
    under,
)
from hcm_monitor.scoring.state import WAFER_NUMBER, Entries, LineState, entries_of, measurement_schema
from hcm_monitor.scoring.step import Step
from hcm_monitor.storage.documents import from_text
from hcm_monitor.table.columns import (
    NETWORK,
    OUT_AS_MEASURED,
    RESULT_RUN,
    columns_of,
    context_columns,
    gauge_column,
)
from hcm_monitor.table.reasons import is_doubted
from hcm_monitor.wafers import KEY

_LOTS_AT_ONCE = 600  # in memory
_MOST_AHEAD = timedelta(days=2)  # of the line's clock, that a wafer's time can be and still be right


def load_state(history: History, step: Step) -> LineState:
    """Load the state for the next run, in the columns of the step's model, whichever models scored before."""
    stored = history.state
    means = _lot_means(history, step)
    measured = history.carried("measured", step.empty_state.measured.schema)
    escapes = EscapeAccount(totals=stored.escapes)
    sampled = history.carried("sampling", WAFERS) if stored.escapes.months else None
    return replace(
        step.empty_state,
        standing=standing_in(history, KnownLine.of(step.model.calibration)),
        records=history,
        run=history.next_run,
        clock=stored.clock,
        clock_jump=stored.clock_jump,
        stamp=stored.calibration_hash,
        alerts=history.alerts,
        responses=history.responses,
        escapes=escapes.closed() if sampled is None else replace(escapes, wafers=sampled),
        last_heard=stored.last_heard,
        waiting=history.waiting(),
        lot_means=means,
        measured=_measured_from_runs(history, means, step) if measured is None else measured,
    )


# The window


def as_stored(means: pl.DataFrame, model: Model) -> pl.DataFrame:
    """Give lot means a column for each input's mean, so that a model with other inputs finds its own."""
    values = means[lot_means.MEANS].to_numpy()
    by_input = pl.DataFrame(values, _mean_columns(model), orient="row", nan_to_null=True)
    return means.drop(lot_means.MEANS).rename(_stored_names(model)).hstack(by_input)


def _stored_names(model: Model) -> dict[str, str]:
    contexts = {ours: f"context_{name}" for name, ours in context_columns(model.profile).items()}
    return contexts | {lot_means.LAST: "last"}


def _mean_columns(model: Model) -> list[str]:
    return [f"mean_{name}" for name in model.encoder.inputs]


def _lot_means(history: History, step: Step) -> pl.DataFrame:
    model = step.model.saved.model
    context = step.profile.columns.context
    empty = step.empty_state.lot_means
    stored = as_stored(empty, model)
    without_ranges = stored.drop(lot_means.RANGES).schema
    has_same_inputs = history.state.inputs == [*step.profile.inputs, *context]
    rows = history.carried("lot_means", stored.schema if has_same_inputs else without_ranges)
    is_carried = rows is not None
    if rows is None:
        rows = history.every("stays", without_ranges).tail(2 * lot_means.MOST_LOTS).collect()
    key = ["time", "lot", *(f"context_{name}" for name in context)]
    rows = rows.unique(key, keep="last").sort(key)

    # Undo `as_stored`.
    values = as_numbers(rows, _mean_columns(model))
    has_any = pl.Series(np.any(~np.isnan(values), axis=1))
    means = pl.when(has_any).then(lot_means.array_series(lot_means.MEANS, values))
    rows = rows.drop(_mean_columns(model)).rename({name: ours for ours, name in _stored_names(model).items()})
    rows = rows.with_columns(means, pl.col(lot_means.FAULTS).fill_null([]))
    rows = pl.concat([empty, rows], how="diagonal")
    return rows if is_carried else _with_warnings(lot_means.in_window(rows, history.state.clock), history)


def _with_warnings(means: pl.DataFrame, history: History) -> pl.DataFrame:
    """Mark the lots whose predictions had a warning, which earlier releases did not store with the means."""
    is_under_calibration = pl.col("run") >= (history.state.calibration_run or history.next_run)
    is_unknown = pl.col(lot_means.SCORED_BY).is_null() & is_under_calibration
    schema = pl.Schema({"lot": pl.String(), "reasons": pl.List(pl.String)})
    predictions = history.of_runs("predictions", means.filter(is_unknown)["run"].unique(), schema)
    warned = predictions.filter(is_doubted()).select("lot").collect().to_series()
    found = {
        lot_means.HAD_WARNING: pl.col("lot").is_in(warned.implode()),
        lot_means.SCORED_BY: pl.lit(history.state.calibration_hash),
    }
    return means.with_columns(
        pl.when(is_unknown).then(value).otherwise(name).alias(name) for name, value in found.items()
    )


def _measured_from_runs(history: History, means: pl.DataFrame, step: Step) -> pl.DataFrame:
    empty = step.empty_state.measured
    lots = means["lot"].unique()
    results = history.of_lots("measurements", lots, measurement_schema(step.profile))
    results = results.tail(window.MOST_MEASURED)
    added = {*results.columns, RESULT_RUN, NETWORK, *window.JUDGED} - {*KEY, "time", "run"}
    reported = history.of_runs("predictions", history.runs_with("lot", lots), empty.drop(added).schema)
    predictions = reported.join(results.lazy(), KEY, how="semi", maintain_order="left").collect()
    return window.within(window.updated(empty, [window.with_results(predictions, results, KEY)]), means)


# The open lots


def book_on_record(history: History, lots: Sequence[str] = ()) -> LotBook:
    """Return the open lots after every decision so far, with all that was ever recorded of `lots`."""
    return book_with(standing_in(history), history, lots)


def standing_in(history: History, today: KnownLine | None = None) -> Standing:
    """Return the open lots as the last run left them. `today` has the specs for runs that recorded none."""
    if not history.runs:
        return Standing()
    if carried := carried_standing(history.folder, history.runs[-1]):
        return carried
    if history.state.standing is None:
        book = LotBook.of(_standing_from_verdicts(history, today))
    else:
        records = stored_records(history.every("lot_records", LOT_RECORDS).collect())
        book = LotBook.of(replace(history.state.standing, records=records))
    name_incidents(book, history.alerts)
    return book.now_standing


def _standing_from_verdicts(history: History, today: KnownLine | None) -> Standing:
    """Work out the open lots for a release that kept none.

    A hold stands, and so does a failure that never passed, and a request that would not have lapsed.
    """
    profile = line_on(history, today=today).profile
    book = LotBook.of(under(Standing(is_upgraded=True), profile))
    for (run,), opened in _once_open(history).sort("run", "lot").group_by("run", maintain_order=True):
        facts = RunFacts(run=run, now=_line_time(history, run), model=history.night(run).model)
        for batch in opened.iter_slices(_LOTS_AT_ONCE):
            line = line_on(history, history.runs_with("lot", batch["lot"])[-1], today)
            book.judge(_verdicts_on_record(history, line, batch["lot"], run), facts)

    oldest = _line_time(history, history.runs[-1]) - profile.route.requests_lapse_after
    records = book.now_standing.records
    kept = [each for each in records if each.action == "hold" or (each.since and each.since > oldest)]
    return replace(book.standing, records=kept)


def _once_open(history: History) -> pl.DataFrame:
    """Return the lots that are open, were ever held, or have no verdict, with the run in which that began."""
    schema = pl.Schema({"lot": pl.String(), "action": pl.String(), "run": pl.Int64()})
    verdicts = history.every("lot_verdicts", schema).collect()
    action = pl.col("action")
    changes = verdicts.filter(action.ne_missing(action.shift()).over("lot"))
    is_wanted = (action.last() != "none") | (action == "hold").any()
    judged = changes.filter(is_wanted.over("lot"), action != "none").unique("lot", keep="last")
    unjudged = history.lots.group_by("lot").agg(pl.col("run").max()).join(verdicts, "lot", how="anti")
    return pl.concat([judged[:, ["lot", "run"]], unjudged]).drop_nulls()


def _line_time(history: History, run: int) -> datetime:
    return history.state_of(run).clock or datetime.fromisoformat(history.night(run).day or "1970-01-01")


def _verdicts_on_record(history: History, line: KnownLine, lots: pl.Series, run: int) -> list[WaferVerdict]:
    entries = entries_of(history, lots, line.profile, line.prediction_schema)
    wafers = standing_wafers(entries, line.profile)
    is_flagged = (pl.col("reasons").list.len() > 0) | (pl.col(OUT_AS_MEASURED).list.len() > 0)
    flagged = wafers.filter(is_flagged).with_columns(
        pl.col("status").replace(NOT_RECORDED, "flagged"),
        pl.lit(None, pl.String).alias("why"),
        *(pl.lit(False).alias(name) for name in (HAS_NEW_LOGS, IS_NEW_PASS)),
    )
    maker = FlagMaker(AlertEffects(line.profile, history.alerts), run, history.state.calibration_hash)
    return [*_withdrawn_failures(wafers, entries, line.profile, run), *maker.verdicts(flagged, {}, {})]


def _withdrawn_failures(
    wafers: pl.DataFrame, entries: Entries, profile: Profile, run: int
) -> Iterator[WaferVerdict]:
    """Hold the wafers whose failing result a later log row took away, and that have had none since."""
    for name in profile.measurements:
        failed = entries.verdicts.filter(pl.col(OUT_AS_MEASURED).list.contains(pl.lit(name)))
        unmeasured = wafers.filter(~columns_of(profile, name).is_measured)
        withdrawn = unmeasured.join(failed, WAFER_NUMBER, how="semi")
        flag = Flag(action="hold", reason=EARLIER, causes=(HoldCause("failed", name),), run=run, is_kept=True)
        for lot, wafer, time in withdrawn.select("lot", "wafer", "time").iter_rows():
            yield WaferVerdict(lot=lot, wafer=wafer, time=time, flag=flag)


# For the commands between runs


def alerts_on_record(history: History) -> list[Alert]:
    """Return the alerts, oldest first, with the answers given since the last run."""
    return [answered(alert, history.responses, history.state.clock) for alert in history.alerts]


def incidents_in(history: History, with_ended: bool) -> list[Incident]:
    actions = book_on_record(history).open_actions if history.alerts else {}
    return incidents_among(alerts_on_record(history), with_ended, history.next_run - 1, actions)


def last_evidence(history: History, incident: str) -> Evidence | None:
    """Read an incident's evidence as the last run had it, or the run in which it ended."""
    ended = next(alert.ended_run for alert in history.alerts if alert.id == incident)
    runs = [run for run in history.runs if run <= (ended or run)][-1:]
    rows = history.of_runs("evidence", runs, EVIDENCE).filter(incident=incident).collect()
    return from_text(Evidence, rows["evidence"][0]) if rows.height else None


def has_times(history: History) -> bool:
    profile = _last_profile(history)
    return profile is not None and profile.columns.time is not None


def time_zone_of(history: History) -> ZoneInfo | None:
    profile = _last_profile(history)
    return ZoneInfo(profile.files.time_zone) if profile and profile.files.time_zone else None


def newest_time(history: History) -> datetime | None:
    """Return the time of the newest wafer that is near the line's clock, which runs a little behind it."""
    clock = history.state.clock
    if clock is None:
        return None
    last = history.every("stays", pl.Schema({"last": pl.Datetime("us")}))
    newest: datetime | None = last.filter(pl.col("last") < clock + _MOST_AHEAD).max().collect().item()
    return newest or clock


def values_on_record(history: History) -> dict[str, list[str]]:
    """Return every value that any run has seen of each context column, and of the gauge column."""
    profile = _last_profile(history)
    if profile is None:
        return {}
    known = {name: _distinct(history, "stays", [f"context_{name}"]) for name in profile.columns.context}
    if profile.columns.gauge:
        columns = {gauge_column(profile, name) for name in profile.measurements}
        known[profile.columns.gauge] = _distinct(history, "measurements", [name for name in columns if name])
    return known


def _distinct(history: History, table: str, columns: list[str]) -> list[str]:
    rows = history.every(table, pl.Schema(dict.fromkeys(columns, pl.String()))).unique().collect()
    return sorted({value for column in rows for value in column.drop_nulls()})


def _last_profile(history: History) -> Profile | None:
    calibration = history.calibration(history.runs[-1]) if history.runs else None
    return calibration.profile if calibration else None
