"""One night, step by step: from logs to the tables of the run folder and of the history's draft."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import polars as pl

from hcm_monitor import __version__
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.cluster import Runner, serial
from hcm_monitor.history.runs import VERDICTS, History
from hcm_monitor.history.transaction import Transaction
from hcm_monitor.logs import KEY, Logs, Progress, empty_part
from hcm_monitor.logs.clock import LineClock
from hcm_monitor.model.facts import Period
from hcm_monitor.model.model import Model
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.nightly import counting
from hcm_monitor.nightly.blind_spots.of_wafers import of_counts
from hcm_monitor.nightly.blind_spots.sensors import find_sensor_faults
from hcm_monitor.nightly.blind_spots.spot import BlindSpot
from hcm_monitor.nightly.blind_spots.watch import Watch, Watched
from hcm_monitor.nightly.choosing import RANDOM, Budget, choose
from hcm_monitor.nightly.follower import Follower, trackers_in_use
from hcm_monitor.nightly.health.check import Health, check_health
from hcm_monitor.nightly.health.inputs import drifted_inputs, flag_rate
from hcm_monitor.nightly.informing import all_evidence
from hcm_monitor.nightly.issuing import Issuer
from hcm_monitor.nightly.nearby import lots_near
from hcm_monitor.nightly.parts import PartResult, PartSurvey, Portion, ScoringJob, SurveyJob
from hcm_monitor.nightly.recent import Recent, as_wafers, recent_in_history, recent_in_run
from hcm_monitor.nightly.revisions import Reconciler, prediction_schema
from hcm_monitor.nightly.run_folder import RunFolder, write_tables
from hcm_monitor.nightly.summary import ModelUsed, RunSummary, write_summary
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
class Night:
    saved: SavedModel
    calibration: Calibration
    transaction: Transaction | None = None  # None without a history
    budget: Budget = field(default_factory=Budget)
    runner: Runner = serial
    progress: Progress | None = None
    started: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def profile(self) -> Profile:
        return self.calibration.profile

    @property
    def history(self) -> History | None:
        return self.transaction.history if self.transaction else None

    @property
    def clock(self) -> LineClock:
        """Before tonight's logs."""
        trained_until = self.saved.training.period.last
        return LineClock(
            now=self.history.state.clock if self.history else None,
            trained_until=datetime.fromisoformat(trained_until) if trained_until else None,
            last_jump=self.history.state.clock_jump if self.history else None,
        )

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
        survey_job = SurveyJob(self._model, self.profile, self.history, logs.account.wafers, parking)
        surveys = self._on_each(survey_job, logs.parts, "Checking sensors and measurements")
        if self.transaction:
            self.transaction.add("measurements", (fetch(survey.measurements) for survey in surveys))

        past = self._recent_in_history()
        issuer = self._informed_issuer(logs, surveys, past)
        parts = self._scored(issuer, logs, surveys, past, parking)
        shortlisted = pl.concat(part.shortlist for part in parts)
        chosen = choose(shortlisted, sum(part.candidate_count for part in parts), self.budget)
        write_tables(folder, parts, self.profile, earlier_run)
        if self.budget.wafers:
            write_excel_csv(folder.measure_next, chosen)

        issued = pl.concat(part.issued_ids for part in parts)
        with_results = {name for survey in surveys for name in survey.with_results}
        watch = Watch(logs=logs, saved=self.saved, history=self.history, clock=self.clock)
        watched = watch.over(issued, issuer.sensor_faults, with_results)
        if self.transaction:
            self._record(self.transaction, logs, parts, chosen, watched)

        recent = self._recent(issuer, folder)
        health = self._health(recent, parts, watched)
        every_spot = list(dict.fromkeys([*watched.blind_spots, *blind_spots]))
        summary = self._summary(folder, logs, health, replace(watched, blind_spots=every_spot), issued.height)
        outlook = counting.outlook_of(folder, self.calibration, recent.measured if self.history else None)
        summary = replace(summary, risk=outlook)
        write_summary(folder, summary)
        return NightResult(summary, issued.height, chosen, pl.concat(part.overruled for part in parts))

    def _on_each(self, job: Callable[[Item], Result], items: Sequence[Item], stage: str) -> list[Result]:
        results = []
        for result in self.runner(job, items):
            results.append(result)
            if self.progress:
                self.progress(stage, len(results), len(items))
        return results

    @cached_property
    def _model(self) -> Model:
        """With the history's measurements, if it is of format 1 and takes them as inputs."""
        model = self.saved.model
        past = self._recent_in_history() if model.earlier else None
        return model.knowing([model.known_from(as_wafers(past.measured, self.profile))]) if past else model

    def _informed_issuer(self, logs: Logs, surveys: list[PartSurvey], past: Recent | None) -> Issuer:
        """One that knows of tonight's sensors and measurements, and of the history's recent ones."""
        model = self._model.knowing([survey.earlier_metrology for survey in surveys])
        recorded = past.of_model(self.saved.id).measured if past else None
        trackers = trackers_in_use(self.saved, self.calibration, has_history=past is not None)
        tonight = [survey.evidence for survey in surveys if trackers]
        evidence = all_evidence(self.saved, self.calibration, recorded, tonight)
        return Issuer(
            Follower(model, self.calibration, trackers, evidence),
            find_sensor_faults([survey.sensors for survey in surveys], logs.account.absent, model),
            None if recorded is None else witnesses_in(recorded, self.calibration, model.targets),
        )

    def _scored(
        self, issuer: Issuer, logs: Logs, surveys: list[PartSurvey], past: Recent | None, parking: Path | None
    ) -> list[PartResult]:
        """Tonight's parts, and the earlier lots that lie near tonight's results."""
        near = pl.Series("lot", [], pl.String)
        reconciler = None
        if self.history and past:
            own = past.of_model(self.saved.id)
            news = pl.concat([survey.news for survey in surveys] or [pl.DataFrame({"lot": near})])
            nearby = lots_near(news, own.issued, own.measured, self.profile)
            near = nearby.lots
            schema = self._prediction_schema
            reconciler = Reconciler(issuer, self.history, schema, self.saved.id, self.started, nearby)
        for survey in surveys:
            near = near.filter(~near.is_in(survey.lots.implode()))
        first, *others = logs.parts or [empty_part(self.profile)]  # so that the tables have their columns
        portions = [Portion(first, near), *(Portion(part, near.clear()) for part in others)]
        return self._on_each(ScoringJob(issuer, reconciler, self.budget, parking), portions, "Scoring")

    @cached_property
    def _prediction_schema(self) -> pl.Schema:
        uninformed = Follower(self.saved.model, self.calibration, trackers={}, evidence=pl.DataFrame())
        return prediction_schema(Issuer(uninformed))

    def _recent_in_history(self) -> Recent | None:
        if self.transaction is None:
            return None
        return recent_in_history(self.transaction.with_tonight(), self._prediction_schema, self.profile)

    def _recent(self, issuer: Issuer, folder: RunFolder) -> Recent:
        """This model's predictions, tonight's included."""
        if recent := self._recent_in_history():
            return recent.of_model(self.saved.id)
        return recent_in_run(folder, self.profile, self.started, issuer.follower.evidence)

    def _record(
        self,
        transaction: Transaction,
        logs: Logs,
        parts: list[PartResult],
        chosen: pl.DataFrame,
        watched: Watched,
    ) -> None:
        transaction.state = watched.state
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

    def _health(self, recent: Recent, parts: list[PartResult], watched: Watched) -> Health:
        model = self.saved.model
        lots = sum(part.lots.height for part in parts)
        scored = sum(part.issued_ids["novelty"].count() for part in parts)
        mean_departure = np.sum([part.departure for part in parts], axis=0) / max(scored, 1)
        return check_health(
            recent.measured,
            flag_rate=flag_rate(recent.issued, lots, self.calibration),
            drifted=drifted_inputs(model.encoder.inputs, mean_departure, lots),
            stale=[*watched.quiet, *recent.stale(self.profile, watched.state.clock, watched.stale_after)],
            calibration=self.calibration,
            targets=model.targets,
        )

    def _summary(
        self, folder: RunFolder, logs: Logs, health: Health, watched: Watched, issued: int
    ) -> RunSummary:
        profile = self.profile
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
            context_columns=context_columns(profile),
            unchecked=counting.without_spec(folder, self.calibration),
            metrics={name: counting.metrics_of(folder, profile, name) for name in profile.measurements},
            health=health,
            logs=logs.account,
            calibration=self.calibration,
        )
