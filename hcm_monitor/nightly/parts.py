"""The work on one part of a night's lots. Each job can run on another machine, and run twice."""

from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from hcm_monitor.history.runs import History
from hcm_monitor.logs import KEY, Part, Wafers
from hcm_monitor.method import Floats
from hcm_monitor.model.model import Model
from hcm_monitor.nightly.choosing import candidates, shortlist
from hcm_monitor.nightly.issuing import Predictor
from hcm_monitor.nightly.revisions import Judged, Recorder, has_sound_ids
from hcm_monitor.nightly.verdicts import judge, judge_lots
from hcm_monitor.storage.scratch import ParkedFrame, park
from hcm_monitor.table.columns import measured_series, measured_table, public_columns

SLICE_ROWS = 1024


@dataclass(frozen=True)
class PartMetrology:
    known: pl.DataFrame  # as the model takes it for an input
    news: ParkedFrame  # the measurements that the history does not have yet


@dataclass(frozen=True)
class MetrologyJob:
    """Comes before any scoring, since a wafer's prediction may draw on other parts' measurements."""

    model: Model
    history: History | None
    scratch: Path | None

    def __call__(self, part: Part) -> PartMetrology:
        wafers = part.load()
        measured = measured_table(wafers, self.model.profile).filter(has_sound_ids(wafers))
        news = _new_to(self.history, measured) if self.history else measured.clear()
        (parked,) = park([news], self.scratch)
        return PartMetrology(self.model.known_from(wafers), parked)


def _new_to(history: History, measured: pl.DataFrame) -> pl.DataFrame:
    recorded = history.measurements(measured["lot"], measured.schema)
    recorded = measured.select(KEY).join(recorded, KEY, how="left", maintain_order="left")
    is_news = pl.any_horizontal(
        values.is_not_null() & values.ne_missing(recorded[values.name]) for values in measured.drop(KEY)
    )
    return measured.filter(is_news).with_columns(run=pl.lit(history.next_run, pl.Int64))


@dataclass(frozen=True, kw_only=True)
class PartResult:
    wafers: list[ParkedFrame]  # slices of wafers.parquet, with `row`
    issued: ParkedFrame  # rows for the history, with `row`
    measured_late: ParkedFrame
    lots: pl.DataFrame
    shortlist: pl.DataFrame
    candidate_count: int
    scored_count: int  # of the new wafers
    departure: Floats


@dataclass(frozen=True)
class ScoringJob:
    predictor: Predictor
    recorder: Recorder | None  # None without a history
    capacity: int
    scratch: Path | None

    def __call__(self, part: Part) -> PartResult:
        profile = self.predictor.calibration.profile
        wafers = part.load()
        judged = self.recorder.judge(wafers) if self.recorder else self._judge_alone(wafers)
        new = judged.shown.filter(~pl.col("updated"))
        measurable = candidates(new, profile)

        public = judged.shown.select("row", *public_columns(profile))
        slices = list(public.iter_slices(SLICE_ROWS)) if self.scratch and public.height else [public]
        late = judged.measured_late.select(public_columns(profile))
        issued, parked_late, *parked_slices = park([judged.issued.table, late, *slices], self.scratch)
        return PartResult(
            wafers=parked_slices,
            issued=issued,
            measured_late=parked_late,
            lots=judge_lots(judged.whole_lots, profile),
            shortlist=shortlist(measurable, self.capacity),
            candidate_count=measurable.height,
            scored_count=int((new["status"] != "unscored").sum()),
            departure=judged.issued.departure,
        )

    def _judge_alone(self, wafers: Wafers) -> Judged:
        """Without a history every wafer is new, and nothing is recorded."""
        profile = self.predictor.calibration.profile
        issued = self.predictor.issue(wafers)
        table = issued.table.with_columns(measured_series(wafers, profile))
        table = judge(table, profile, self.predictor.model.targets).with_columns(updated=False)
        return Judged(
            issued=replace(issued, table=issued.table.clear()),
            shown=table,
            whole_lots=table,
            measured_late=table.clear(),
        )
