"""One step, from a line's state and new wafers to decisions and the next state.

`score`, `predict`, `backtest`, `compare` and `retrain` all take it. It opens no file itself and changes
nothing: wafers come in parts, earlier lots come from the state's records, and what does not fit in memory
waits in `scratch`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import polars as pl

from hcm_monitor.alerts import lot_means, watch
from hcm_monitor.alerts.effects import AlertEffects, lots_affected_differently
from hcm_monitor.alerts.escape_rate import SamplingSummary
from hcm_monitor.alerts.faults import sensors, shifts
from hcm_monitor.alerts.health import Health, RiskCheck
from hcm_monitor.alerts.life import AlertLog, LineEvidence
from hcm_monitor.alerts.lot_means import DOUBTED, LAST, SCORED_BY
from hcm_monitor.alerts.observations import (
    NewColumns,
    Observations,
    UsualPauses,
    still_waiting,
    training_wafers,
)
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.cluster import Runner, serial
from hcm_monitor.disposition.book import LotBook, RunFacts
from hcm_monitor.model.model import Model
from hcm_monitor.model.network import blas_on_one_thread
from hcm_monitor.profile import Profile
from hcm_monitor.readers.clock import LineClock
from hcm_monitor.scoring import standing, window
from hcm_monitor.scoring.decisions import Batch, Decider, DecisionJob, PartDecisions, prediction_schema
from hcm_monitor.scoring.drift import DriftCorrector, all_evidence, trackers_in_use
from hcm_monitor.scoring.escape_policy import Plan, list_to_measure
from hcm_monitor.scoring.ledger import VERDICTS
from hcm_monitor.scoring.sampling import NO_LIST, RANDOM, Budget
from hcm_monitor.scoring.scorer import Revisit, WaferScorer, lots_near
from hcm_monitor.scoring.state import PASS, LineState, Records, RecordTable
from hcm_monitor.scoring.survey import Changes, Survey, SurveyJob
from hcm_monitor.scoring.trust import qualification_from
from hcm_monitor.scoring.verdicts import out_as_measured
from hcm_monitor.scoring.window import as_judged, check_risks
from hcm_monitor.storage.scratch import fetch
from hcm_monitor.table.columns import (
    FRESH,
    OUT_AS_MEASURED,
    context_columns,
    measured_columns,
    measured_series,
)
from hcm_monitor.wafers import KEY, Logs, Progress, Wafers, empty_part

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_EARLIER_LOTS = 1000  # in one batch


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """All that is known before any wafer is scored."""

    surveys: list[Survey]
    clock: LineClock
    lot_means: pl.DataFrame  # of the window and this run
    measured: pl.DataFrame  # the window, with the late results of earlier wafers
    log: AlertLog
    revisit: Revisit
    scorer: WaferScorer

    @property
    def changes(self) -> list[Changes]:
        return [survey.changes for survey in self.surveys if survey.changes]

    @property
    def lots_with_results(self) -> set[str]:
        """New ones. A result that a rework has withdrawn is none."""
        return {lot for each in self.changes for lot in each.with_results}


@dataclass(frozen=True, kw_only=True)
class Decisions:
    run: int
    parts: list[PartDecisions]
    changes: list[Changes]
    lots: pl.DataFrame  # of the parts, with the actions that stand
    book: LotBook | None  # None without a history
    chosen: pl.DataFrame | None  # the list to measure, if there is a capacity or an escape target
    sampling: SamplingSummary | None  # None without such a target
    scored: int  # wafers that were given a prediction, for the first time or again
    lot_means: pl.DataFrame  # those that this run added or changed
    health: Health
    risk_check: RiskCheck
    state: LineState  # the next. Its records are still those from before this run

    def tables(self) -> dict[RecordTable, Iterator[pl.DataFrame]]:
        """What the records gain, a part at a time."""
        run = pl.lit(self.run, pl.Int64)
        how = pl.when("random").then(pl.lit(RANDOM)).otherwise(pl.lit("priority"))
        listed = (NO_LIST if self.chosen is None else self.chosen).select(*KEY, how.alias("chosen"), "chance")
        predictions = (fetch(part.predictions) for part in self.parts)
        shown = (fetch(rows).with_columns(run=run) for part in self.parts for rows in part.wafers)
        books = [self.book] if self.book else []
        return {
            "predictions": (
                rows.join(listed, KEY, how="left", maintain_order="left") for rows in predictions
            ),
            "revisions": (rows for part in self.parts if (rows := fetch(part.revisions)).height),
            "measurements": (fetch(each.measurements) for each in self.changes),
            "verdicts": (rows.select(VERDICTS.names()) for rows in shown),
            "lot_verdicts": iter([self.lots.with_columns(run=run)]),
            "decisions": (standing.entry_rows(book.entries, self.run) for book in books if book.entries),
            "lot_records": (standing.record_rows(book) for book in books if book.changed),
        }


@dataclass(frozen=True, kw_only=True)
class Step:
    model: CalibratedModel
    runner: Runner = serial
    progress: Progress | None = None

    @blas_on_one_thread()
    def run(
        self,
        state: LineState,
        logs: Logs,
        *,
        budget: Budget | None = None,
        scratch: Path | None = None,
        started: datetime | None = None,
    ) -> Decisions:
        budget = budget or Budget()
        started = started or datetime.now(UTC)
        scratch = scratch if len(logs.parts) > 1 else None  # one part fits in memory

        known = self.assess(state, logs, scratch, started)
        parts = self._decide(state, logs, known, budget, scratch, started)
        facts = self._facts(state, known)
        book = self._book(state, state.records, known, parts, facts) if state.records else None
        lots = pl.concat(part.lots for part in parts)
        scored = pl.concat(fetch(part.candidates) for part in parts)
        scored = scored.with_columns(pl.col("is_new") | pl.col("lot").is_in(_lots_lost_to_account(state)))
        requests = standing.requests_in(book, budget) if book and self._has_list(budget) else None
        plan = list_to_measure(self.model.calibration, budget, state.escapes, scored, requests, lots, facts)
        if book and state.records:
            standing.ask_for(plan.needed, book, state.records, facts)
        seen = self._observe(state, logs, known, parts, plan)
        watch.run_checks(known.log, seen.observations)
        if book:
            standing.name_incidents(book, known.log.alerts)
        return Decisions(
            run=state.run,
            parts=parts,
            changes=known.changes,
            lots=standing.with_standing_actions(lots, book) if book else plan.with_actions(lots),
            book=book,
            chosen=plan.chosen if self._has_list(budget) else None,
            sampling=plan.summary,
            scored=seen.observations.scored.height,
            lot_means=seen.lot_means.filter(run=state.run),
            health=watch.health_of(known.log, seen.observations),
            risk_check=seen.risk_check,
            state=replace(self._next_state(state, known, seen, book), escapes=plan.account),
        )

    def _has_list(self, budget: Budget) -> bool:
        return bool(budget.wafers or self.profile.sampling.escapes)

    def assess(self, state: LineState, logs: Logs, scratch: Path | None, started: datetime) -> Assessment:
        """Survey the new wafers, find the faults, and make a scorer that knows of both."""
        clock = self.clock_of(state).after(logs.findings.newest_times)
        log = AlertLog.of(
            state.alerts, state.responses, state.run, clock.now or _in_place_of_time(state, started)
        )
        shifts.carry_over(log, self.model)
        effects_before = log.effects(self.profile, state.lot_means)
        network = self._network_knowing(state.measured)
        surveys = self._survey(state, logs, network, effects_before, scratch)
        changes = [survey.changes for survey in surveys if survey.changes]

        # Bring the window up to date: the means of the new lots, and the results that came late.
        means = self._lot_means(state, surveys, clock, log.now)
        measured = window.updated(state.measured, (fetch(each.of_earlier_wafers) for each in changes))
        if state.records:
            plain = self._plain_scorer(effects_before)
            measured = window.with_own_scores(measured, logs.parts, state.records, plain, self.model.saved)

        # The network's errors, on those wafers and on this run's, show the faults and the drift.
        errors = all_evidence(self.model, measured, (fetch(survey.evidence) for survey in surveys))
        watch.find_faults(log, self._line_evidence(state, logs, means, errors))
        revisit = self._revisit(state, log, means, measured, changes)
        lots = chain(revisit.judged_again, *(survey.lots for survey in surveys))
        effects = log.effects(self.profile, means, set(lots) if state.alerts else ())
        drift = DriftCorrector(
            network.knowing([survey.earlier_metrology for survey in surveys]),
            self.model.calibration,
            trackers_in_use(self.model, has_history=state.records is not None),
            effects.with_accepted_shifts(effects.corrected(errors)),
            effects,
        )
        scorer = WaferScorer(drift, sensors.unaccepted(sensors.faults_in(means, self.profile), effects))
        return Assessment(
            surveys=surveys,
            clock=clock,
            lot_means=means,
            measured=measured,
            log=log,
            revisit=revisit,
            scorer=_with_trust(scorer, self.model, measured, changes),
        )

    def _survey(
        self, state: LineState, logs: Logs, network: Model, effects: AlertEffects, scratch: Path | None
    ) -> list[Survey]:
        job = SurveyJob(
            model=network,
            model_id=self.model.saved.id,
            calibration=self.model.calibration,
            effects=effects,
            records=state.records,
            issued_schema=window.issued_schema(self._prediction_schema),
            run=state.run,
            wafers_in_run=logs.account.wafers,
            absent=logs.account.absent,
            scratch=scratch,
        )
        return self._on_each(job, logs.parts, "Checking sensors and measurements")

    def _line_evidence(
        self, state: LineState, logs: Logs, means: pl.DataFrame, errors: pl.DataFrame
    ) -> LineEvidence:
        new_columns = NewColumns(self.model.saved.training.logs.unread_columns)
        return LineEvidence(
            model=self.model,
            run=state.run,
            absent=logs.account.absent,
            rename_advice=partial(new_columns.advice, unread=logs.account.unread_columns or []),
            lot_means=means,
            results=lot_means.with_lot_times(errors.filter(FRESH), means, self.profile),
        )

    def _decide(
        self,
        state: LineState,
        logs: Logs,
        known: Assessment,
        budget: Budget,
        scratch: Path | None,
        started: datetime,
    ) -> list[PartDecisions]:
        """Score this run's parts, and again the earlier lots that its results or alerts bear on."""
        earlier = known.revisit.lots
        for survey in known.surveys:
            earlier = earlier.filter(~earlier.is_in(survey.lots.implode()))
        no_wafers = empty_part(self.profile)
        first, *others = logs.parts or [no_wafers]  # so that the tables have their columns
        batches = [Batch(first, earlier.head(_MOST_EARLIER_LOTS))]
        batches += [Batch(part, earlier.clear()) for part in others]
        for start in range(_MOST_EARLIER_LOTS, len(earlier), _MOST_EARLIER_LOTS):
            batches.append(Batch(no_wafers, earlier.slice(start, _MOST_EARLIER_LOTS)))
        book = (
            standing.book_with(state.standing, state.records) if state.records else LotBook.of(state.standing)
        )
        decider = Decider(
            scorer=known.scorer,
            model_id=self.model.saved.id,
            run=state.run,
            issued_at=started,
            schema=self._prediction_schema,
            revisit=known.revisit,
            stamp=self.model.stamp,
            marked_wafers=standing.marked_wafers(book),
        )
        job = DecisionJob(
            decider, state.records, state.measured.columns, self._has_list(budget), len(batches), scratch
        )
        return self._on_each(job, batches, "Scoring")

    def _facts(self, state: LineState, known: Assessment) -> RunFacts:
        return RunFacts(
            run=state.run,
            now=known.log.now,
            model=self.model.saved.id,
            measured_lots=sorted(known.lots_with_results),
            accepted=standing.newly_accepted(state.alerts, known.log.alerts),
        )

    def _book(
        self,
        state: LineState,
        records: Records,
        known: Assessment,
        parts: list[PartDecisions],
        facts: RunFacts,
    ) -> LotBook:
        """The standing decisions, after people's and this run's."""
        lots_seen = state.standing.lots_seen + _new_lots(state, known.lot_means)
        now = min(facts.now, standing.time_of_most_lots(known.lot_means) or facts.now)
        before = replace(standing.under(state.standing, self.profile), lots_seen=lots_seen, now=now)
        return standing.book_after(before, records, [each for part in parts for each in part.verdicts], facts)

    def _observe(
        self,
        state: LineState,
        logs: Logs,
        known: Assessment,
        parts: list[PartDecisions],
        plan: Plan,
    ) -> "_Observed":
        """Add what was scored to the window, and gather all that the checks look at."""
        scored = pl.concat(fetch(part.scored) for part in parts)
        listed = plan.chosen[:, [*KEY, "chance"]]
        new_rows = (fetch(part.measured).join(listed, KEY, how="left") for part in parts)
        measured = window.updated(known.measured, new_rows)
        means = _with_doubts(known.lot_means, scored, state.run, self.model.stamp)
        recent = lot_means.in_window(means, known.clock.now)
        measured = window.within(measured, recent) if state.records else measured

        effects = known.scorer.effects
        corrected = effects.corrected(measured)
        measured = as_judged(measured, corrected, self.model) if state.records else measured
        all_risks, unexplained_risks = check_risks(measured, effects)
        new = means.filter(run=state.run)
        last_heard = state.last_heard.after(
            new.select(*context_columns(self.profile).values(), time=LAST),
            new_lots=_new_lots(state, means),
            with_results={name for each in known.changes for name in each.names},
            now=known.clock.now,
            pauses=self._pauses,
            profile=self.profile,
        )
        unmatched = logs.counts.unmatched
        for each in known.changes if unmatched.height else ():
            unmatched = unmatched.join(each.without_logs, self.profile.columns.identity, how="anti")
        clocks = (state.clock, known.clock.now)
        observations = Observations(
            model=self.model,
            run=state.run,
            logs=logs,
            scored=scored,
            unmatched=unmatched,
            lot_means=means,
            as_read=measured,
            measured=corrected,
            risk_check=unexplained_risks,
            sampling=plan.summary,
            effects=effects,
            clock_before=self.clock_of(state),
            now=known.clock.now,
            waiting_before=state.waiting,
            waiting=still_waiting(state.waiting, logs.counts.waiting, scored, clocks, self.profile),
            last_heard=last_heard,
            pauses=self._pauses,
            trained_on=self._trained_on,
        )
        return _Observed(observations, means, recent, measured, all_risks)

    def _next_state(
        self, state: LineState, known: Assessment, seen: "_Observed", book: LotBook | None
    ) -> LineState:
        if seen.recent.height:
            known.log.tidy(seen.recent["time"][0])
        return replace(
            state,
            run=state.run + 1,
            clock=known.clock.now,
            clock_jump=known.clock.last_jump,
            stamp=self.model.stamp,
            alerts=known.log.alerts,
            standing=book.now_standing if book else state.standing,
            last_heard=seen.observations.last_heard,
            waiting=seen.observations.waiting,
            lot_means=seen.recent,
            measured=seen.measured,
        )

    def _lot_means(
        self, state: LineState, surveys: list[Survey], clock: LineClock, now: datetime
    ) -> pl.DataFrame:
        """Those of the window and of this run, with the sensor faults that only both together show."""
        new = state.lot_means.clear()
        for survey in surveys:
            new = pl.concat([new, fetch(survey.lot_means)], how="diagonal")
            new = lot_means.with_arrays_of_latest(new.sort("time", maintain_order=True))
        if new.is_empty():
            return state.lot_means
        has_times = self.profile.columns.time is not None
        now = clock.now or (has_times and new.select(pl.col(LAST).max()).item()) or now
        new = lot_means.on_clock(new, state.clock, now, has_times).with_columns(
            run=pl.lit(state.run, pl.Int64)
        )
        return sensors.with_faults(
            lot_means.merged(state.lot_means, new, self.profile), self.model.saved.model
        )

    def _revisit(
        self,
        state: LineState,
        log: AlertLog,
        means: pl.DataFrame,
        measured: pl.DataFrame,
        changes: list[Changes],
    ) -> Revisit:
        """A late result, an alert that changes and a new spec all mean that some lots are scored again."""
        if state.records is None:
            return Revisit()
        lots = lots_affected_differently(state.alerts, log.alerts)
        if state.stamp != self.model.stamp:
            failing = measured.select(*PASS, now=out_as_measured(measured, self.profile)).filter(
                pl.col("now").list.len() > 0
            )
            verdicts = state.records.of_lots("verdicts", failing["lot"].unique(), VERDICTS)
            failing = failing.join(verdicts.unique(PASS, keep="last"), PASS, how="left", nulls_equal=True)
            untold = pl.col("now").list.set_difference(pl.col(OUT_AS_MEASURED).fill_null([]))
            lots.update(failing.filter(untold.list.len() > 0)["lot"])
        lots.update(_lots_lost_to_account(state))
        near = lots_near([each.lots for each in changes], means, measured["lot"], self.profile)
        return replace(near, judged_again=pl.Series("lot", sorted(lots), pl.String))

    def _on_each(self, job: Callable[[Item], Result], items: Sequence[Item], stage: str) -> list[Result]:
        results = []
        for result in self.runner(job, items):
            results.append(result)
            if self.progress:
                self.progress(stage, len(results), len(items))
        return results

    # What follows from the model alone.

    @property
    def profile(self) -> Profile:
        return self.model.profile

    @cached_property
    def empty_state(self) -> LineState:
        """Of a line without a history. A history's tables are read in the columns of these."""
        return LineState(
            lot_means=lot_means.lot_means_schema(self.model.saved.model).to_frame(),
            measured=window.window_schema(self._prediction_schema, self.model).to_frame(),
        )

    def clock_of(self, state: LineState) -> LineClock:
        last = self.model.saved.training.period.last
        return LineClock(state.clock, datetime.fromisoformat(last) if last else None, state.clock_jump)

    def _plain_scorer(self, effects: AlertEffects) -> WaferScorer:
        """One that knows of no measurement."""
        return WaferScorer(
            DriftCorrector(self.model.saved.model, self.model.calibration, {}, pl.DataFrame(), effects)
        )

    def _network_knowing(self, measured: pl.DataFrame) -> Model:
        """With the window's measurements, if it takes any as inputs."""
        network = self.model.saved.model
        if network.earlier is None or measured.is_empty():
            return network
        ours = context_columns(self.profile) | measured_columns(self.profile)
        wafers = Wafers(measured, pl.DataFrame({name: measured[column] for name, column in ours.items()}))
        return network.knowing([network.known_from(wafers)])

    @cached_property
    def _prediction_schema(self) -> pl.Schema:
        return prediction_schema(self._plain_scorer(AlertEffects(self.profile)))

    @cached_property
    def _trained_on(self) -> pl.DataFrame:
        return training_wafers(self.model.saved, self.profile)

    @cached_property
    def _pauses(self) -> UsualPauses:
        return UsualPauses.of(self._trained_on, self.profile)


@dataclass(frozen=True)
class _Observed:
    observations: Observations
    lot_means: pl.DataFrame  # of the window and this run
    recent: pl.DataFrame  # those of them that stay in the window
    measured: pl.DataFrame  # likewise, as they were read
    risk_check: RiskCheck


def _lots_lost_to_account(state: LineState) -> list[str]:
    """Those that wait for an escape target whose table is lost. They are sampled anew, and not let go."""
    if state.escapes.wafers.height:
        return []
    return [record.lot for record in state.standing.records if record.needed]


def _new_lots(state: LineState, means: pl.DataFrame) -> int:
    is_known = pl.col("lot").is_in(state.lot_means["lot"].implode())
    return means.filter(~is_known, run=state.run)["lot"].n_unique()


def _in_place_of_time(state: LineState, started: datetime) -> datetime:
    """For logs without times: the computer's, but after every lot so far."""
    last = [time + timedelta(microseconds=1) for time in state.lot_means[LAST].tail(1)]
    return max([started.replace(tzinfo=None), *last])


def _with_trust(
    scorer: WaferScorer, model: CalibratedModel, measured: pl.DataFrame, changes: list[Changes]
) -> WaferScorer:
    """Unfamiliar wafers that come with their results count as they would in a later run."""
    tables = [measured]
    for wafers in (each.unfamiliar for each in changes if len(each.unfamiliar)):
        tables.append(scorer.predict(wafers).with_columns(measured_series(wafers, model.profile)))
    return replace(scorer, qualification=qualification_from(tables, model, scorer.effects))


def _with_doubts(means: pl.DataFrame, scored: pl.DataFrame, run: int, stamp: str) -> pl.DataFrame:
    is_new = pl.col("run") == run
    is_doubted = pl.col("lot").is_in(scored["lot"].filter(scored[DOUBTED]).implode())
    return means.with_columns(
        pl.when(is_new).then(is_doubted | pl.col(DOUBTED).fill_null(False)).otherwise(DOUBTED).alias(DOUBTED),
        pl.when(is_new).then(pl.lit(stamp)).otherwise(SCORED_BY).alias(SCORED_BY),
    )
