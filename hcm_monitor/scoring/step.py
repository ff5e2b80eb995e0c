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
import polars.selectors as cs

from hcm_monitor.alerts import lot_means, observations, sensors, shifts, watch
from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.escape_rate import SamplingSummary
from hcm_monitor.alerts.health import Health, RiskCheck
from hcm_monitor.alerts.lifecycle import AlertLog, LineEvidence
from hcm_monitor.alerts.lot_means import HAD_WARNING, LAST, SCORED_BY
from hcm_monitor.alerts.observations import Observations, UsualPauses
from hcm_monitor.alerts.records import Alert
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.cluster import Runner, serial
from hcm_monitor.disposition.book import LotBook, RunFacts
from hcm_monitor.model.explaining import Explainer
from hcm_monitor.model.network import blas_on_one_thread
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import no_rows
from hcm_monitor.readers.times import LineClock
from hcm_monitor.scoring import standing, survey, window
from hcm_monitor.scoring.decisions import DecisionJob, PartDecisions, batches_of, prediction_schema
from hcm_monitor.scoring.escape_policy import Plan, has_list, list_to_measure
from hcm_monitor.scoring.sampling import NO_LIST, RANDOM, Budget
from hcm_monitor.scoring.scorer import WaferScorer
from hcm_monitor.scoring.state import VERDICTS, LineState, RecordTable
from hcm_monitor.scoring.survey import NewResults, Revisit, SurveyJob
from hcm_monitor.scoring.tracking import DriftCorrector, trackers_in_use
from hcm_monitor.storage.tables import fetch
from hcm_monitor.table.columns import FRESH, context_columns
from hcm_monitor.wafers import KEY, Logs, Progress

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """All that is known before any wafer is scored."""

    surveys: list[survey.Survey]
    results: list[NewResults]  # of those; none without a history
    clock: LineClock
    lot_means: pl.DataFrame  # of the window and this run
    new_lots: int  # that the window did not have
    measured: pl.DataFrame  # the window, with the late results of earlier wafers
    log: AlertLog
    revisit: Revisit
    scorer: WaferScorer


@dataclass(frozen=True, kw_only=True)
class Decisions:
    """The outcome of a step."""

    run: int
    parts: list[PartDecisions]
    results: list[NewResults]
    lots: pl.DataFrame  # of the parts, with the actions that stand
    book: LotBook | None  # None without a history
    chosen: pl.DataFrame | None  # the list to measure, if there is a capacity or an escape target
    sampling: SamplingSummary | None  # None without such a target
    scored: int  # wafers that were given a prediction, for the first time or again
    lot_means: pl.DataFrame  # those that this run added or changed
    health: Health
    risk_check: RiskCheck
    state: LineState  # the next. Its records are still those from before this run

    @property
    def causes(self) -> pl.DataFrame:
        return pl.concat(part.causes for part in self.parts)

    def tables(self) -> dict[RecordTable, Iterator[pl.DataFrame]]:
        """Give the rows that a history's records gain, a part at a time."""
        run = pl.lit(self.run, pl.Int64)
        how = pl.when("random").then(pl.lit(RANDOM)).otherwise(pl.lit("priority"))
        listed = (NO_LIST if self.chosen is None else self.chosen).select(*KEY, how.alias("chosen"), "chance")
        predicted = (fetch(part.predictions) for part in self.parts)
        shown = (fetch(rows).with_columns(run=run) for part in self.parts for rows in part.wafers)
        books = [self.book] if self.book else []
        return {
            "predictions": (rows.join(listed, KEY, how="left", maintain_order="left") for rows in predicted),
            "revisions": (rows for part in self.parts if (rows := fetch(part.revisions)).height),
            "measurements": (fetch(each.to_record) for each in self.results),
            "verdicts": (
                rows.select(cs.by_name(VERDICTS.names()) | cs.starts_with("risk_") & cs.float())
                for rows in shown
            ),
            "lot_verdicts": iter([self.lots.with_columns(run=run)]),
            "decisions": (standing.entry_rows(book.entries, self.run) for book in books if book.entries),
            "lot_records": (standing.record_rows(book) for book in books if book.changed),
            "causes": filter(len, [self.causes]),
        }


@dataclass(frozen=True, kw_only=True)
class Step:
    model: CalibratedModel
    runner: Runner = serial
    progress: Progress | None = None
    explains: bool = False  # whether to find each lot's causes
    has_report: bool = True  # or else nobody reads the figures behind the model's health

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
        """Find the faults, score the wafers, decide on the lots, list what to measure, and run the checks."""
        budget = budget or Budget()
        started = started or datetime.now(UTC)
        scratch = scratch if len(logs.parts) > 1 else None  # one part fits in memory
        is_listing = has_list(budget, self.profile)

        known = self.assess(state, logs, scratch, started)
        log = known.log
        batches = batches_of(logs.parts, known.surveys, known.revisit, self.profile)
        job = DecisionJob(
            scorer=known.scorer,
            explainer=self.explainer(known.scorer) if self.explains else None,
            model_id=self.model.saved.id,
            stamp=self.model.stamp,
            run=state.run,
            started=started,
            records=state.records,
            schema=self._prediction_schema,
            window_columns=state.measured.columns,
            revisit=known.revisit,
            marked_wafers=standing.marked_wafers(state),
            has_list=is_listing,
            batches=len(batches),
            scratch=scratch,
        )
        parts = self._on_each(job, batches, "Scoring")

        facts = RunFacts(
            run=state.run,
            now=log.now,
            model=self.model.saved.id,
            measured_lots=sorted({lot for each in known.results for lot in each.lots_read}),
            accepted=standing.newly_accepted(state.alerts, log.alerts),
        )
        book = None
        if state.records:
            before = standing.advanced(state.standing, self.profile, known.lot_means, known.new_lots, log.now)
            verdicts = [verdict for part in parts for verdict in part.verdicts]
            book = standing.book_after(before, state.records, verdicts, facts)
        lots = pl.concat(part.lots for part in parts)
        candidates = pl.concat(fetch(part.candidates) for part in parts)
        plan = list_to_measure(self.model.calibration, budget, state, book, candidates, lots, facts)

        seen, recent = self._observe(state, logs, known, parts, plan)
        watch.run_checks(log, seen)
        health = watch.health_of(log, seen, self.has_report)
        if book:
            standing.name_incidents(book, log.alerts)
        if recent.height:
            log.tidy(recent["time"][0])
        risks = window.check_risks(seen.as_read)
        next_state = replace(
            state,
            run=state.run + 1,
            clock=known.clock.now,
            clock_jump=known.clock.last_jump,
            stamp=self.model.stamp,
            alerts=log.alerts,
            standing=book.now_standing if book else state.standing,
            escapes=plan.account,
            last_heard=seen.last_heard,
            waiting=seen.waiting,
            lot_means=recent,
            measured=seen.as_read,
        )
        return Decisions(
            run=state.run,
            parts=parts,
            results=known.results,
            lots=standing.with_standing_actions(lots, book) if book else plan.with_actions(lots),
            book=book,
            chosen=plan.chosen if is_listing else None,
            sampling=plan.summary,
            scored=seen.scored.height,
            lot_means=seen.lot_means.filter(run=state.run),
            health=health,
            risk_check=replace(risks, in_incidents=risks.found - seen.risk_check.found),
            state=next_state,
        )

    def assess(self, state: LineState, logs: Logs, scratch: Path | None, started: datetime) -> Assessment:
        """Survey the new wafers, find the faults, and make a scorer that knows of both."""
        model = self.model
        clock = self.clock_of(state).after(logs.findings.newest_times)
        log = AlertLog.of(state.alerts, state.responses, state.run, clock.now or _untimed_now(state, started))
        shifts.carry_over(log, model)
        effects_before = log.effects(self.profile, state.lot_means)
        network = window.network_knowing(state.measured, model)
        job = SurveyJob(
            model=network,
            model_id=model.saved.id,
            calibration=model.calibration,
            effects=effects_before,
            records=state.records,
            schema=window.reported_schema(self._prediction_schema),
            run=state.run,
            wafers_in_run=logs.account.wafers,
            absent=logs.account.absent,
            scratch=scratch,
        )
        surveys = self._on_each(job, logs.parts, "Checking sensors and measurements")
        results = [each.results for each in surveys if each.results]

        # Bring the window up to date: the means of the new lots, and the results that came late.
        means = survey.all_lot_means(state, surveys, model, clock.now, log.now)
        is_new_lot = ~pl.col("lot").is_in(state.lot_means["lot"].implode())
        measured = window.updated(state.measured, (fetch(each.of_earlier_wafers) for each in results))
        if state.records:
            plain = WaferScorer.untracked(model, effects_before)
            measured = window.with_own_scores(measured, logs.parts, state.records, plain, model.saved)

        # The network's errors, on those wafers and on this run's, show the faults and the drift.
        errors = window.all_evidence(model, measured, (fetch(each.evidence) for each in surveys))
        new_columns = observations.NewColumns(model.saved.training.logs.unread_columns)
        line = LineEvidence(
            model=model,
            run=state.run,
            absent=logs.account.absent,
            rename_advice=partial(new_columns.advice, unread=logs.account.unread_columns or []),
            lot_means=means,
            results=lot_means.with_lot_times(errors.filter(FRESH), means, self.profile),
        )
        watch.find_faults(log, line)

        revisit = survey.lots_to_revisit(state, model, log.alerts, results, means, measured)
        lots = chain(revisit.judged_again, *(each.lots for each in surveys))
        effects = log.effects(self.profile, means, set(lots) if state.alerts else ())
        drift = DriftCorrector(
            model=network.knowing([each.earlier_metrology for each in surveys]),
            calibration=model.calibration,
            trackers=trackers_in_use(model, has_history=state.records is not None),
            evidence=effects.with_accepted_shifts(effects.corrected(errors)),
            effects=effects,
        )
        scorer = WaferScorer(drift, sensors.unaccepted(sensors.faults_in(means, self.profile), effects))
        return Assessment(
            surveys=surveys,
            results=results,
            clock=clock,
            lot_means=means,
            new_lots=means.filter(is_new_lot, run=state.run)["lot"].n_unique(),
            measured=measured,
            log=log,
            revisit=revisit,
            scorer=scorer.qualified_by(measured, [each.unfamiliar for each in results], model),
        )

    def explainer(self, scorer: WaferScorer) -> Explainer:
        contexts = self._trained_on[:, list(context_columns(self.profile).values())]
        return Explainer(scorer.model, self.profile, contexts)

    def _observe(
        self, state: LineState, logs: Logs, known: Assessment, parts: list[PartDecisions], plan: Plan
    ) -> tuple[Observations, pl.DataFrame]:
        """Add what was scored to the window. Give all that the checks look at, and the lot means to keep."""
        now = known.clock.now
        effects = known.scorer.effects
        scored = pl.concat(fetch(part.scored) for part in parts)
        means = _with_warnings(known.lot_means, scored, state.run, self.model.stamp)
        means = _without_accepted_warnings(means, state.alerts, known.log)
        recent = lot_means.in_window(means, now)

        listed = plan.chosen[:, [*KEY, "chance"]]
        new_rows = (fetch(part.measured).join(listed, KEY, how="left") for part in parts)
        measured = window.updated(known.measured, new_rows)
        measured = window.within(measured, recent) if state.records else measured
        corrected = effects.corrected(measured)
        measured = window.as_judged(measured, corrected, self.model) if state.records else measured

        last_heard = state.last_heard.after(
            means.filter(run=state.run).select(*context_columns(self.profile).values(), time=LAST),
            new_lots=known.new_lots,
            with_results={name for each in known.results for name in each.names},
            now=now,
            pauses=self._pauses,
            profile=self.profile,
        )
        unmatched = logs.counts.unmatched
        for each in known.results if unmatched.height else ():
            unmatched = unmatched.join(each.without_inputs, self.profile.columns.identity, how="anti")
        clocks = (state.clock, now)
        waiting = observations.still_waiting(state.waiting, logs.counts.waiting, scored, clocks, self.profile)
        seen = Observations(
            model=self.model,
            run=state.run,
            logs=logs,
            scored=scored,
            unmatched=unmatched,
            lot_means=means,
            as_read=measured,
            measured=corrected,
            risk_check=window.check_risks(measured, explained_by=effects.alerts),
            sampling=plan.summary,
            effects=effects,
            clock_before=self.clock_of(state),
            now=now,
            waiting_before=state.waiting,
            waiting=waiting,
            last_heard=last_heard,
            pauses=self._pauses,
            trained_on=self._trained_on,
        )
        return seen, recent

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
        """The state of a line without a history. A history's tables are read in the columns of these."""
        return LineState(
            lot_means=lot_means.lot_means_schema(self.model.saved.model).to_frame(),
            measured=no_rows(window.window_schema(self._prediction_schema, self.model)),
        )

    def clock_of(self, state: LineState) -> LineClock:
        last = self.model.saved.training.period.last
        return LineClock(state.clock, datetime.fromisoformat(last) if last else None, state.clock_jump)

    @cached_property
    def _prediction_schema(self) -> pl.Schema:
        return prediction_schema(WaferScorer.untracked(self.model, AlertEffects(self.profile)))

    @cached_property
    def _trained_on(self) -> pl.DataFrame:
        return observations.training_wafers(self.model.saved, self.profile)

    @cached_property
    def _pauses(self) -> UsualPauses:
        return UsualPauses.of(self._trained_on, self.profile)


def _untimed_now(state: LineState, started: datetime) -> datetime:
    """Give the time for logs that have none: the computer's, but after every lot so far."""
    last = [time + timedelta(microseconds=1) for time in state.lot_means[LAST].tail(1)]
    return max([started.replace(tzinfo=None), *last])


def _with_warnings(means: pl.DataFrame, scored: pl.DataFrame, run: int, stamp: str) -> pl.DataFrame:
    """Note in this run's lot means which lots had a warning, and which calibration scored them."""
    is_new = pl.col("run") == run
    has_warning = pl.col("lot").is_in(scored["lot"].filter(scored[HAD_WARNING]).implode())
    has_warning |= pl.col(HAD_WARNING).fill_null(False)
    return means.with_columns(
        pl.when(is_new).then(has_warning).otherwise(HAD_WARNING).alias(HAD_WARNING),
        pl.when(is_new).then(pl.lit(stamp)).otherwise(SCORED_BY).alias(SCORED_BY),
    )


def _without_accepted_warnings(means: pl.DataFrame, before: list[Alert], log: AlertLog) -> pl.DataFrame:
    """Forget the warnings that an incident gave until it was accepted. They say nothing against the model."""
    accepted = {alert.id for alert in log.alerts if alert.was_accepted}
    lots = [lot for alert in before if alert.id in accepted and not alert.was_accepted for lot in alert.lots]
    return means.with_columns(pl.col(HAD_WARNING) & ~pl.col("lot").is_in(lots)) if lots else means
