"""One night, step by step: from logs to the tables of the run folder and of the history's draft."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import compress
from pathlib import Path
from typing import TypeVar

import numpy as np
import polars as pl

from hcm_monitor import __version__
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.cluster import Runner, serial
from hcm_monitor.history.runs import History
from hcm_monitor.logs import KEY, Account, Logs, Part, Progress, empty_part
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.facts import Period
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.nightly import counting
from hcm_monitor.nightly.choosing import RANDOM, choose
from hcm_monitor.nightly.feedback import learn_feedback
from hcm_monitor.nightly.health.check import Health, check_health
from hcm_monitor.nightly.health.inputs import drifted_inputs, flag_rate
from hcm_monitor.nightly.issuing import Predictor
from hcm_monitor.nightly.parts import MetrologyJob, PartResult, ScoringJob
from hcm_monitor.nightly.recent import as_wafers, recent_in_history, recent_in_run
from hcm_monitor.nightly.revisions import Recorder
from hcm_monitor.nightly.run_folder import RunFolder, write_tables
from hcm_monitor.nightly.summary import ModelUsed, RunSummary, write_summary
from hcm_monitor.storage.scratch import fetch
from hcm_monitor.storage.tables import write_excel_csv, write_frames
from hcm_monitor.table.columns import context_columns
from hcm_monitor.table.views import MeasurementView

Result = TypeVar("Result")
_USUALLY_READ = 0.2  # an input with gaps in a larger share of training is not missed
_FEWEST_FOR_SILENCE = 10  # wafers


@dataclass(frozen=True, kw_only=True)
class Night:
    saved: SavedModel
    calibration: Calibration
    history: History | None = None
    capacity: int = 0  # wafers to list for measuring
    runner: Runner = serial
    progress: Progress | None = None
    started: datetime = field(default_factory=lambda: datetime.now(UTC))

    def run(self, logs: Logs, folder: RunFolder, scratch: Path, carry: RunFolder | None = None) -> RunSummary:
        """`carry` is a run from earlier the same night, whose wafers stay in."""
        spill = scratch if len(logs.parts) > 1 else None  # one part fits in memory
        predictor = self._predictor(logs, spill)
        recorder = self._recorder(predictor)
        job = ScoringJob(predictor, recorder, self.capacity, spill)
        parts = self._on_each_part(job, logs, "Scoring")
        if not parts:
            parts = [job(empty_part(logs.profile))]  # so that the tables have their columns

        shortlisted = pl.concat(part.shortlist for part in parts)
        chosen = choose(shortlisted, sum(part.candidate_count for part in parts), self.capacity)
        if self.history:
            _record_predictions(self.history, parts, chosen)
        write_tables(folder, parts, self.calibration.profile, carry)
        if self.capacity:
            write_excel_csv(folder.measure_next, chosen)

        summary = self._summary(folder, logs.account, self._health(folder, parts, recorder))
        write_summary(folder, summary)
        return summary

    def _on_each_part(self, job: Callable[[Part], Result], logs: Logs, stage: str) -> list[Result]:
        results = []
        for result in self.runner(job, logs.parts):
            results.append(result)
            if self.progress:
                self.progress(stage, len(results), len(logs.parts))
        return results

    def _recorder(self, predictor: Predictor) -> Recorder | None:
        if self.history is None:
            return None
        return Recorder(predictor, self.history, self.saved.id, self.started)

    def _predictor(self, logs: Logs, spill: Path | None) -> Predictor:
        """Tell the model of tonight's measurements and the history's, and record tonight's."""
        model = self.saved.model
        silent = _silent_inputs(model.encoder, logs)
        uninformed = Predictor(model, self.calibration, model.tail, silent_inputs=silent)
        recorder = self._recorder(uninformed)
        if recorder is None and model.earlier is None:
            return uninformed

        job = MetrologyJob(model, self.history, spill)
        metrology = self._on_each_part(job, logs, "Collecting measurements")
        tonight = [part.known for part in metrology]
        if recorder is None:
            return replace(uninformed, known=model.tail_with(tonight))

        write_frames(recorder.history.draft_table("measurements"), (fetch(part.news) for part in metrology))
        recent = recent_in_history(recorder)
        past = model.known_from(as_wafers(recent.measured, model.profile))
        own = recent.of_model(self.saved.id).measured
        feedback = {
            name: learn_feedback(MeasurementView(own, self.calibration.profile, name), target)
            for name, target in model.targets.items()
        }
        return replace(uninformed, known=model.tail_with([past, *tonight]), feedback=feedback)

    def _health(self, folder: RunFolder, parts: list[PartResult], recorder: Recorder | None) -> Health:
        model = self.saved.model
        if recorder:
            recent = recent_in_history(recorder).of_model(self.saved.id)
        else:
            recent = recent_in_run(folder, model.profile, self.started)
        lots = sum(part.lots.height for part in parts)
        scored = sum(part.scored_count for part in parts)
        mean_departure = np.sum([part.departure for part in parts], axis=0) / max(scored, 1)
        return check_health(
            recent.measured,
            flag_rate=flag_rate(recent.issued, lots, self.calibration),
            drifted=drifted_inputs(model.encoder.inputs, mean_departure, lots),
            calibration=self.calibration,
            targets=model.targets,
        )

    def _summary(self, folder: RunFolder, account: Account, health: Health) -> RunSummary:
        profile = self.calibration.profile
        counts = counting.count_run(folder, profile)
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
            lots_by_reason=counting.lots_by_reason(folder),
            expected_by_chance=self.calibration.chance_rate * counts.lots,
            period=Period.of(folder.new_wafers()),
            model=model,
            history_run=self.history.next_run if self.history else None,
            context_columns=context_columns(profile),
            unchecked=counting.without_spec(folder, profile),
            metrics={name: counting.metrics_of(folder, profile, name) for name in profile.measurements},
            health=health,
            logs=account,
            calibration=self.calibration,
        )


def _silent_inputs(encoder: Encoder, logs: Logs) -> list[str]:
    """The inputs that the model relies on, and that no wafer has a reading of tonight."""
    is_usable = pl.col("problem").is_null() & pl.col("logged")
    wafers = sum(fetch(part.ids).select(is_usable.sum()).item() for part in logs.parts)
    relied_on = (encoder.gap_share < _USUALLY_READ) & np.isfinite(encoder.scale)
    silent = []
    for name in compress(encoder.inputs, relied_on):
        gaps = logs.account.missing.get(name, 0)
        if name in logs.account.absent or gaps >= max(wafers, _FEWEST_FOR_SILENCE):
            silent.append(name)
    return silent


def _record_predictions(history: History, parts: list[PartResult], chosen: pl.DataFrame) -> None:
    how = pl.when("random").then(pl.lit(RANDOM)).otherwise(pl.lit("priority"))
    marks = chosen.select(*KEY, how.alias("chosen"), "chance")
    issued = (fetch(part.issued).drop("row") for part in parts)
    marked = (rows.join(marks, KEY, how="left", maintain_order="left") for rows in issued)
    write_frames(history.draft_table("predictions"), marked)
