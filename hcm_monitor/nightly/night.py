"""One night, step by step: from logs to the tables of the run folder and of the history's draft."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import polars as pl

from hcm_monitor import __version__
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.cluster import Runner, serial
from hcm_monitor.history.fact_files import recall_wafers
from hcm_monitor.history.runs import VERDICTS, History
from hcm_monitor.history.transaction import Transaction
from hcm_monitor.logs import KEY, Logs, Progress, empty_part
from hcm_monitor.logs.clock import LineClock
from hcm_monitor.logs.quick_frames import without
from hcm_monitor.model.blocks import blas_on_one_thread
from hcm_monitor.model.facts import Period
from hcm_monitor.model.model import Model
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.nightly import counting
from hcm_monitor.nightly.blind_spots.of_wafers import of_counts
from hcm_monitor.nightly.blind_spots.sensors import SensorFault, find_sensor_faults
from hcm_monitor.nightly.blind_spots.spot import BlindSpot
from hcm_monitor.nightly.blind_spots.watch import Watch, Watched
from hcm_monitor.nightly.choosing import RANDOM, Budget, choose
from hcm_monitor.nightly.follower import Follower, trackers_in_use
from hcm_monitor.nightly.health.check import Health, check_health
from hcm_monitor.nightly.health.inputs import drifted_inputs, flag_rate
from hcm_monitor.nightly.incidents.effects import Effects
from hcm_monitor.nightly.incidents.incident_tables import incident_table
from hcm_monitor.nightly.incidents.inquiry import Inquiry
from hcm_monitor.nightly.incidents.of_inputs import without_dead_sensors
from hcm_monitor.nightly.incidents.stays import input_keys, stay_schema, timed
from hcm_monitor.nightly.informing import all_evidence
from hcm_monitor.nightly.issuing import Issuer
from hcm_monitor.nightly.nearby import lots_near
from hcm_monitor.nightly.parts import PartResult, PartSurvey, Portion, ScoringJob, SurveyJob
from hcm_monitor.nightly.recent import Recent, as_wafers, recent_in_history, recent_in_run
from hcm_monitor.nightly.rescoring import Recall, Rescored, rescore
from hcm_monitor.nightly.revisions import Reconciler, prediction_schema
from hcm_monitor.nightly.run_folder import RunFolder, write_tables
from hcm_monitor.nightly.summary import ModelUsed, RunSummary, read_summary, write_summary
from hcm_monitor.nightly.trust import witnesses_in
from hcm_monitor.profile import Profile
from hcm_monitor.storage.scratch import fetch
from hcm_monitor.storage.tables import scan_parquet, write_excel_csv
from hcm_monitor.table.columns import context_columns

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class NightResult:
    summary: RunSummary
    issued: int  # wafers that were given a prediction, for the first time or again
    chosen: pl.DataFrame  # the list to measure
    overruled: pl.DataFrame  # see `Judged`


@dataclass(frozen=True, kw_only=True)
class Informed:
    """All that is known before any wafer is scored."""

    surveys: list[PartSurvey]
    past: Recent | None
    evidence: pl.DataFrame
    stays: pl.DataFrame  # without their inputs
    inquiry: Inquiry
    issuer: Issuer


@dataclass(frozen=True, kw_only=True)
class Night:
    saved: SavedModel
    calibration: Calibration
    transaction: Transaction | None = None  # None without a history
    consulted: History | None = None  # in place of a transaction, to be read and not added to
    budget: Budget = field(default_factory=Budget)
    recall: Recall | None = None  # in place of the history's facts, of which a backtest has none
    runner: Runner = serial
    progress: Progress | None = None
    started: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def profile(self) -> Profile:
        return self.calibration.profile

    @property
    def history(self) -> History | None:
        return self.transaction.history if self.transaction else self.consulted

    @property
    def clock(self) -> LineClock:
        """Before tonight's logs."""
        trained_until = self.saved.training.period.last
        return LineClock(
            now=self.history.state.clock if self.history else None,
            trained_until=datetime.fromisoformat(trained_until) if trained_until else None,
            last_jump=self.history.state.clock_jump if self.history else None,
        )

    @blas_on_one_thread()
    def run(
        self,
        logs: Logs,
        folder: RunFolder,
        scratch: Path,
        *,
        earlier_run: RunFolder | None = None,
        blind_spots: Sequence[BlindSpot] = (),
    ) -> NightResult:
        """`earlier_run` is of the same night, and its wafers stay in. `blind_spots` are known already."""
        parking = scratch if len(logs.parts) > 1 else None  # one part fits in memory
        known = self.inform(logs, parking)
        inquiry = known.inquiry
        stays = known.stays
        parts = self._scored(known, logs, parking)
        shortlisted = pl.concat(part.shortlist for part in parts)
        chosen = choose(shortlisted, sum(part.candidate_count for part in parts), self.budget)

        issued, watched = self._watched(logs, known, parts)
        every_spot = [*watched.blind_spots, *(replace(spot, incident=None) for spot in blind_spots)]
        inquiry, every_spot = inquiry.with_gaps(list(dict.fromkeys(every_spot)), stays, watched.state.clock)
        watched = replace(watched, blind_spots=every_spot, state=replace(watched.state, cases=inquiry.cases))

        incidents = inquiry.incidents(read_summary(earlier_run).incidents if earlier_run else [])
        every_incident = [case.incident for case in inquiry.cases]
        write_tables(folder, parts, every_incident, self.profile, earlier_run)
        write_excel_csv(folder.incidents, incident_table(incidents))
        if self.budget.wafers:
            write_excel_csv(folder.measure_next, chosen)
        if self.transaction:
            self._record(self.transaction, logs, parts, chosen, watched)

        recent = self._recent(folder, known.evidence, inquiry.effects)
        health = self._health(recent, parts, watched, inquiry)
        summary = self._summary(folder, logs, health, watched, issued)
        outlook = counting.outlook_of(folder, self.calibration, recent.measured if self.history else None)
        summary = replace(summary, risk=outlook, incidents=incidents)
        write_summary(folder, summary)
        return NightResult(summary, issued, chosen, pl.concat(part.overruled for part in parts))

    def inform(self, logs: Logs, parking: Path | None) -> Informed:
        inquiry = Inquiry.begin(self.saved, self.calibration, self.history)
        self._take_over(inquiry.effects)
        survey_job = SurveyJob(self._model, inquiry.effects, self.history, logs.account.wafers, parking)
        surveys = self._on_each(survey_job, logs.parts, "Checking sensors and measurements")
        if self.transaction:
            self.transaction.add("measurements", (fetch(survey.measurements) for survey in surveys))

        past = self._recent_in_history()
        recorded = past.of_model(self.saved.id).measured if past else None
        evidence = all_evidence(self.saved, self.calibration, recorded, (fetch(s.evidence) for s in surveys))
        faults = find_sensor_faults([each.sensors for each in surveys], logs.account.absent, self._model)
        now = self.clock.after(logs.findings.newest_times).now
        stays = self._stays(surveys, faults, now)
        inquiry = inquiry.with_shifts(stays, evidence, now)
        if self.transaction:
            self.transaction.add("stays", [stays])
        stays = without(stays, *input_keys(self.saved.model))

        issuer = self._informed_issuer(surveys, recorded, evidence, faults, inquiry.effects)
        return Informed(
            surveys=surveys, past=past, evidence=evidence, stays=stays, inquiry=inquiry, issuer=issuer
        )

    def _on_each(self, job: Callable[[Item], Result], items: Sequence[Item], stage: str) -> list[Result]:
        results = []
        for result in self.runner(job, items):
            results.append(result)
            if self.progress:
                self.progress(stage, len(results), len(items))
        return results

    def _take_over(self, effects: Effects) -> None:
        history = self.history
        if self.transaction and history and history.state.model not in ("", self.saved.id):
            recall = self.recall or partial(recall_wafers, history, self.profile)
            self.transaction.add(
                "rescored", [rescore(history, recall, self.saved, self._uninformed(effects))]
            )

    def _uninformed(self, effects: Effects) -> Issuer:
        return Issuer(Follower(self.saved.model, self.calibration, {}, pl.DataFrame(), effects))

    @cached_property
    def _model(self) -> Model:
        """With the history's measurements, if it is of format 1 and takes them as inputs."""
        model = self.saved.model
        past = self._recent_in_history() if model.earlier else None
        return model.knowing([model.known_from(as_wafers(past.measured, self.profile))]) if past else model

    def _stays(
        self, surveys: list[PartSurvey], faults: list[SensorFault], now: datetime | None
    ) -> pl.DataFrame:
        """Logs without times take that of the run."""
        model = self.saved.model
        stays = pl.concat([stay_schema(model).to_frame(), *(fetch(survey.stays) for survey in surveys)])
        run = self.history.next_run if self.history else 0
        now = now or stays.select(pl.col("last").max()).item() or self.started.replace(tzinfo=None)
        stays = timed(stays, run, self.clock.now, now)
        return without_dead_sensors(stays, faults, model)

    def _informed_issuer(
        self,
        surveys: list[PartSurvey],
        recorded: pl.DataFrame | None,
        evidence: pl.DataFrame,
        faults: list[SensorFault],
        effects: Effects,
    ) -> Issuer:
        """One that knows of tonight's sensors, measurements and incidents, and of the history's."""
        model = self._model.knowing([survey.earlier_metrology for survey in surveys])
        trackers = trackers_in_use(self.saved, self.calibration, has_history=recorded is not None)
        evidence = effects.with_accepted_shifts(effects.corrected(evidence))
        return Issuer(
            Follower(model, self.calibration, trackers, evidence, effects),
            effects.unexplained(faults),
            None if recorded is None else witnesses_in(recorded, self.calibration, model.targets, effects),
        )

    def _scored(self, known: Informed, logs: Logs, parking: Path | None) -> list[PartResult]:
        """Tonight's parts, and the earlier lots that lie near tonight's results or that incidents touch."""
        issuer = known.issuer
        surveys = known.surveys
        near = pl.Series("lot", [], pl.String)
        reconciler = None
        if self.transaction and known.past:
            in_incidents = known.inquiry.lots_to_judge_again()
            own = known.past.of_model(self.saved.id)
            news = pl.concat([survey.news for survey in surveys] or [pl.DataFrame({"lot": near})])
            nearby = lots_near(news, own.issued, own.measured, self.profile)
            near = pl.concat([nearby.lots, in_incidents]).unique()
            schema = self._prediction_schema
            rescored = self._rescored(self.transaction.with_tonight())
            history = self.transaction.history
            reconciler = Reconciler(issuer, history, schema, rescored, self.started, nearby, in_incidents)
        for survey in surveys:
            near = near.filter(~near.is_in(survey.lots.implode()))
        first, *others = logs.parts or [empty_part(self.profile)]  # so that the tables have their columns
        portions = [Portion(first, near), *(Portion(part, near.clear()) for part in others)]
        job = ScoringJob(issuer, reconciler, self.budget, len(portions), parking)
        return self._on_each(job, portions, "Scoring")

    def _watched(self, logs: Logs, known: Informed, parts: list[PartResult]) -> tuple[int, Watched]:
        """After the number of wafers that were given a prediction."""
        issued = pl.concat(fetch(part.issued_ids) for part in parts)
        with_results = {name for survey in known.surveys for name in survey.with_results}
        watch = Watch(logs=logs, saved=self.saved, history=self.history, clock=self.clock)
        return issued.height, watch.over(issued, known.issuer.sensor_faults, with_results)

    @cached_property
    def _prediction_schema(self) -> pl.Schema:
        return prediction_schema(self._uninformed(Effects(self.profile)))

    def _rescored(self, history: History) -> Rescored:
        return Rescored.of(history, self.saved.id, self._prediction_schema, self.profile)

    def _recent_in_history(self) -> Recent | None:
        history = self.transaction.with_tonight() if self.transaction else self.consulted
        if history is None:
            return None
        return recent_in_history(history, self._prediction_schema, self.profile, self._rescored(history))

    def _recent(self, folder: RunFolder, evidence: pl.DataFrame, effects: Effects) -> Recent:
        """This model's predictions, tonight's included, with a faulty gauge's readings put right."""
        if recent := self._recent_in_history():
            recent = recent.of_model(self.saved.id)
        else:
            recent = recent_in_run(
                folder, self.profile, self.started, evidence.clear() if self._model.earlier else evidence
            )
        return replace(recent, measured=effects.corrected(recent.measured))

    def _record(
        self,
        transaction: Transaction,
        logs: Logs,
        parts: list[PartResult],
        chosen: pl.DataFrame,
        watched: Watched,
    ) -> None:
        transaction.state = replace(watched.state, model=self.saved.id)
        transaction.add_facts(logs.facts)
        transaction.add_calibration(self.calibration)
        transaction.add("waiting", [watched.waiting])

        how = pl.when("random").then(pl.lit(RANDOM)).otherwise(pl.lit("priority"))
        marks = chosen.select(*KEY, how.alias("chosen"), "chance")
        predictions = (fetch(part.predictions).drop("row") for part in parts)
        transaction.add(
            "predictions", (rows.join(marks, KEY, how="left", maintain_order="left") for rows in predictions)
        )

        revisions = (fetch(part.revisions) for part in parts)
        transaction.add("revisions", (rows for rows in revisions if rows.height))

        run = pl.lit(transaction.history.next_run, pl.Int64)
        shown = (fetch(rows).with_columns(run=run) for part in parts for rows in part.wafers)
        transaction.add("verdicts", (rows.select(VERDICTS.names()) for rows in shown))
        transaction.add("lot_verdicts", (part.lots.with_columns(run=run) for part in parts))

    def _health(self, recent: Recent, parts: list[PartResult], watched: Watched, inquiry: Inquiry) -> Health:
        model = self.saved.model
        lots = sum(part.lots.height for part in parts)
        scored = sum(part.scored for part in parts)
        mean_departure = np.sum([part.departure for part in parts], axis=0) / max(scored, 1)
        others = recent.issued.filter(~pl.col("lot").is_in(inquiry.lots_explained()))
        others = others.filter(model=self.saved.id) if self.history else others
        return check_health(
            recent.measured,
            unexplained=inquiry.effects.unexplained_errors(recent.measured),
            flag_rate=flag_rate(others, lots, self.calibration),
            drifted=drifted_inputs(model.encoder.inputs, mean_departure, lots),
            stale=[*watched.quiet, *recent.stale(self.profile, watched.state.clock, watched.stale_after)],
            calibration=self.calibration,
            targets=model.targets,
        )

    def _summary(
        self, folder: RunFolder, logs: Logs, health: Health, watched: Watched, issued: int
    ) -> RunSummary:
        profile = self.profile
        targets = self.saved.model.targets
        counts = counting.count_run(folder, profile, waiting=watched.waiting.height)
        model = ModelUsed(
            id=self.saved.id,
            folder=str(self.saved.folder),
            trained_at=self.saved.training.trained_at,
            period=self.saved.training.period,
        )
        return RunSummary(
            version=__version__,
            created_at=self.started.isoformat(timespec="seconds"),
            outcome=counting.outcome_of(counts),
            counts=counts,
            blind_spots=[*watched.blind_spots, *of_counts(counts, issued)],
            lots_by_reason=counting.lots_by_reason(folder),
            lots_by_action=counting.lots_by_action(scan_parquet(folder.lots)),
            expected_by_chance=self.calibration.chance_rate * counts.lots,
            period=Period.of(folder.new_wafers()),
            model=model,
            history_run=self.history.next_run if self.history else None,
            history=str(self.history.folder) if self.history else None,
            context_columns=context_columns(profile),
            unchecked=counting.without_spec(folder, self.calibration),
            metrics={
                name: counting.metrics_of(folder, profile, name, targets[name])
                for name in profile.measurements
            },
            health=health,
            logs=logs.account,
            calibration=self.calibration,
        )
