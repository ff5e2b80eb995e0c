"""One night: score the parts of the logs, and write the tables of the run folder and the history."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.cluster import Runner, serial
from hcm_monitor.history.runs import History, latest_values, scan
from hcm_monitor.logs import Logs, Progress, Wafers
from hcm_monitor.model.earlier import merge_records
from hcm_monitor.model.folder import Stored
from hcm_monitor.nightly import feedback, run_folder
from hcm_monitor.nightly.choosing import choose
from hcm_monitor.nightly.health import check_health, drifted_inputs
from hcm_monitor.nightly.issuing import Scorer
from hcm_monitor.nightly.parts import Score, Scored, Survey, measured_table
from hcm_monitor.nightly.summary import summarise
from hcm_monitor.nightly.verdicts import has_reason
from hcm_monitor.storage.scratch import fetch
from hcm_monitor.table import columns
from hcm_monitor.table.columns import KEY

_MOST_RECENT = 20_000  # measured wafers that feedback and health look at


@dataclass(frozen=True)
class Night:
    stored: Stored
    calibration: Calibration
    history: History | None = None
    capacity: int | None = None
    runner: Runner = serial
    progress: Progress | None = None

    def run(self, logs: Logs, folder: Path, scratch: Path, carry: Path | None = None) -> dict[str, Any]:
        """Fill `folder` and the history's draft, and return the summary. `carry` is a run folder
        from earlier the same night, whose wafers stay in."""
        model, now = self.stored.model, datetime.now(UTC)
        spill = scratch if len(logs.parts) > 1 else None
        scorer = Scorer(model, self.calibration, model.tail, {}, self._silent(logs))
        score = Score(scorer, self.stored.id, now, self.history, self.capacity or 0, spill)
        blank = run_folder.empty_part(model.profile)
        schema = score.schema(blank.load())
        schema.update({"chosen": pl.String(), "chance": pl.Float64()})
        if self.history or model.earlier:
            score = replace(score, scorer=self._informed(scorer, logs, schema, spill))
        parts = self._each(score, logs, "Scoring") or [score(blank)]
        shortlisted = pl.concat(part.shortlist for part in parts)
        chosen = choose(shortlisted, sum(part.candidates for part in parts), self.capacity or 0)
        if self.history:
            run_folder.write_predictions(self.history.draft / "predictions.parquet", parts, chosen)
        fresh = any(part.shown for part in parts)
        run_folder.write_tables(folder, parts, chosen if self.capacity else None, carry if fresh else None)
        health = self._health(folder, parts, schema, now)
        return summarise(folder, self.stored, self.calibration, logs.account, health, self.history, now)

    def _each(self, work: Callable[[Any], Any], logs: Logs, stage: str) -> list[Any]:
        results = []
        for result in self.runner(work, logs.parts):
            results.append(result)
            if self.progress:
                self.progress(stage, len(results), len(logs.parts))
        return results

    def _silent(self, logs: Logs) -> list[str]:
        encoder, account = self.stored.model.encoder, logs.account
        sound = sum(
            fetch(part.ids).select((pl.col("problem").is_null() & pl.col("logged")).sum()).item()
            for part in logs.parts
        )
        used = (
            name
            for name, gaps, scale in zip(encoder.inputs, encoder.gap_share, encoder.scale, strict=True)
            if gaps < 0.2 and scale < float("inf")
        )
        return [
            name for name in used if name in account.absent or account.missing.get(name, 0) >= max(sound, 10)
        ]

    def _informed(self, scorer: Scorer, logs: Logs, schema: pl.Schema, spill: Path | None) -> Scorer:
        """The scorer, once it knows tonight's measurements and the history's."""
        model, profile = self.stored.model, self.calibration.profile
        surveyed = self._each(Survey(model, self.history, spill), logs, "Collecting measurements")
        records, learned = [model.tail], {}
        if self.history:
            run_folder.write_frames(
                self.history.draft / "measurements.parquet", (fetch(news) for _, news in surveyed)
            )
            recent = self._recent(self.history.with_draft(), schema)
            own = recent.filter(pl.col("model") == self.stored.id)
            learned = {
                name: feedback.learn(own, profile, name, target) for name, target in model.targets.items()
            }
            ours = columns.context_columns(profile)
            ours |= {c: f"measured_{c}" for target in model.targets.values() for c in target.columns}
            values = pl.DataFrame({name: recent[column] for name, column in ours.items()})
            records.append(model.record(Wafers(recent, values)))
        record = merge_records([*records, *(found for found, _ in surveyed)]) if model.earlier else model.tail
        return replace(scorer, record=record, feedback=learned)

    def _recent(self, history: History, schema: pl.Schema) -> pl.DataFrame:
        """Recent predictions that have been measured since, oldest first."""
        profile = self.stored.model.profile
        measured = history.recent(
            "measurements", measured_table(run_folder.empty_part(profile).load(), profile).schema
        )
        measured = latest_values(measured.tail(_MOST_RECENT))
        issued = history.recent("predictions", schema).drop("unusual_inputs", "raises_u")
        table = issued.join(measured, KEY).collect(engine="streaming").sort("run", "time", *KEY)
        return table.unique(KEY, keep="last", maintain_order=True)

    def _health(self, folder: Path, parts: list[Scored], schema: pl.Schema, now: datetime) -> dict[str, Any]:
        model, tonight = self.stored.model, scan(folder / "wafers.parquet")
        if self.history:
            own = pl.col("model") == self.stored.id
            recent = self._recent(self.history.with_draft(), schema).filter(own)
            issued = self.history.with_draft().recent("predictions", schema).filter(own)
        else:
            measured = pl.any_horizontal(pl.col(f"error_{name}").is_not_null() for name in model.targets)
            recent = run_folder.thinned(tonight.filter(measured), _MOST_RECENT).sort(
                "time", maintain_order=True
            )
            recent, issued = recent.with_columns(chance=pl.lit(None, pl.Float64), issued_at=now), tonight
        by_lot = issued.group_by("lot", maintain_order=True).agg(has_reason("uncertain", "unfamiliar").any())
        lots = sum(part.lots.height for part in parts)
        doubted = by_lot.collect(engine="streaming")["reasons"].tail(max(lots, 100))
        departure = np.sum([part.departure for part in parts], axis=0) / max(
            sum(part.scored for part in parts), 1
        )
        recent = recent.with_columns(day=pl.coalesce(pl.col("time").dt.date(), pl.col("issued_at").dt.date()))
        return check_health(
            recent, doubted, drifted_inputs(model.encoder, departure, lots), self.calibration, model.targets
        )
