"""The work on one part of a night's lots. Each job can run on another machine, and run twice."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hcm_monitor.history.ledger import PREDICTION_IDS, WHICH, Ledger, look_up
from hcm_monitor.history.runs import History
from hcm_monitor.logs import KEY, Part, Wafers
from hcm_monitor.method import Floats
from hcm_monitor.model.model import Model
from hcm_monitor.nightly.actions import judge_lots
from hcm_monitor.nightly.blind_spots.sensors import SensorSurvey, survey_sensors
from hcm_monitor.nightly.choosing import NO_CANDIDATES, Budget, candidates, shortlist
from hcm_monitor.nightly.incidents.effects import Effects
from hcm_monitor.nightly.incidents.stays import stays_in
from hcm_monitor.nightly.informing import evidence_in
from hcm_monitor.nightly.issuing import Issuer
from hcm_monitor.nightly.revisions import OVERRULED, Judged, Reconciler
from hcm_monitor.profile import Profile
from hcm_monitor.storage.scratch import ParkedFrame, park
from hcm_monitor.table.columns import (
    URGENCY,
    WILD,
    WORTH,
    columns_of,
    context_columns,
    public_columns,
)
from hcm_monitor.table.reasons import labels_where
from hcm_monitor.table.views import MeasurementView

_MERGED_ROWS = 12_000  # in a slice of every part, which are in memory together
_FEWEST_IN_SLICE = 512


@dataclass(frozen=True, kw_only=True)
class PartSurvey:
    sensors: SensorSurvey
    lots: pl.Series
    stays: ParkedFrame
    evidence: ParkedFrame  # for the tracker
    news: pl.DataFrame  # the ids of those wafers of it whose results the history lacks
    earlier_metrology: pl.DataFrame  # as a model of format 1 takes it for an input
    measurements: ParkedFrame  # rows for the history
    with_results: set[str]  # the measurements that have a result which the history lacks


@dataclass(frozen=True)
class SurveyJob:
    """Comes before any scoring, since a wafer's verdict may draw on other parts' sensors and results."""

    model: Model
    effects: Effects  # of the incidents known before tonight
    history: History | None
    wafers_tonight: int
    scratch: Path | None

    @property
    def profile(self) -> Profile:
        return self.effects.profile

    def __call__(self, part: Part) -> PartSurvey:
        wafers = part.load()
        lots = wafers.ids["lot"].unique()
        ledger = look_up(self.history, wafers, self.profile, PREDICTION_IDS, lots) if self.history else None
        evidence = evidence_in(wafers, self.model, self.effects, self.wafers_tonight)
        news = evidence.join(ledger.changes, KEY, how="semi") if ledger else evidence.clear()
        to_record = self._to_record(ledger) if ledger else pl.DataFrame()
        stays, parked_evidence = park([stays_in(wafers, self.model), evidence], self.scratch)
        return PartSurvey(
            sensors=survey_sensors(wafers, self.model),
            lots=lots,
            stays=stays,
            evidence=parked_evidence,
            news=news.select(*KEY, "time", *context_columns(self.profile).values()),
            earlier_metrology=self.model.known_from(wafers.take(wafers.ids["logged"].to_numpy())),
            measurements=park([to_record], self.scratch)[0] if ledger else to_record,
            with_results=_with_new_results(ledger, self.profile) if ledger else set(),
        )

    def _to_record(self, ledger: Ledger) -> pl.DataFrame:
        changes = ledger.changes
        is_wild = {
            name: target.wild(MeasurementView(changes, self.profile, name).measured)
            for name, target in self.model.targets.items()
        }
        return changes.drop(WHICH).with_columns(labels_where(is_wild, changes.height).alias(WILD))


def _with_new_results(ledger: Ledger, profile: Profile) -> set[str]:
    now = ledger.changes
    before = now.select(WHICH).join(ledger.measured_before, WHICH, how="left", maintain_order="left")

    def has_news(column: str) -> bool:
        return (now[column].is_not_null() & now[column].ne_missing(before[column])).any()

    gauged = [name for name, measurement in profile.measurements.items() if measurement.columns]
    return {name for name in gauged if any(map(has_news, columns_of(profile, name).measured))}


@dataclass(frozen=True, kw_only=True)
class PartResult:
    wafers: list[ParkedFrame]  # slices of wafers.parquet, with `row`
    predictions: ParkedFrame  # rows for the history, with `row`
    revisions: ParkedFrame  # likewise
    issued_ids: ParkedFrame  # with time, context and `is_new`, of the wafers that were given a prediction
    measured_late: ParkedFrame
    overruled: pl.DataFrame
    lots: pl.DataFrame
    shortlist: pl.DataFrame
    candidate_count: int
    scored: int  # of `issued_ids`
    departure: Floats  # summed over those


@dataclass(frozen=True)
class Portion:
    part: Part
    earlier_lots: pl.Series  # to reconsider, of which no part has a wafer


@dataclass(frozen=True)
class ScoringJob:
    issuer: Issuer
    reconciler: Reconciler | None  # None without a history
    budget: Budget
    parts: int  # of the night
    scratch: Path | None

    def __call__(self, portion: Portion) -> PartResult:
        profile = self.issuer.calibration.profile
        wafers = portion.part.load()
        lots = pl.concat([wafers.ids["lot"].unique(), portion.earlier_lots])
        judged = self.reconciler.reconcile(wafers, lots) if self.reconciler else self._judge_alone(wafers)
        issued = judged.issued.table
        new = judged.shown.filter(~pl.col("updated"))
        is_new = pl.col("row").is_in(new["row"].implode())
        lot_verdicts = judge_lots(judged.whole_lots, profile)
        has_use_for_candidates = self.reconciler or self.budget.wafers
        measurable = (
            candidates(judged.whole_lots, lot_verdicts, profile) if has_use_for_candidates else NO_CANDIDATES
        )

        public = judged.shown.select("row", *public_columns(profile))
        slice_rows = max(_MERGED_ROWS // self.parts, _FEWEST_IN_SLICE)
        slices = list(public.iter_slices(slice_rows)) if self.scratch and public.height else [public]
        late = judged.measured_late.select(public_columns(profile))
        to_record = issued if self.reconciler else issued.clear()
        to_record = to_record.join(
            measurable.select(*KEY, URGENCY, WORTH), KEY, "left", maintain_order="left"
        )
        ids = issued.select(*KEY, "time", *context_columns(profile).values(), is_new=is_new)
        tables = [to_record, judged.revised, ids, late, *slices]
        predictions, revisions, issued_ids, parked_late, *parked_slices = park(tables, self.scratch)
        return PartResult(
            wafers=parked_slices,
            predictions=predictions,
            revisions=revisions,
            issued_ids=issued_ids,
            measured_late=parked_late,
            overruled=judged.overruled,
            lots=lot_verdicts,
            shortlist=shortlist(measurable, self.budget),
            candidate_count=measurable.height,
            scored=issued["novelty"].count(),
            departure=judged.issued.departure,
        )

    def _judge_alone(self, wafers: Wafers) -> Judged:
        """Without a history every wafer is new."""
        issued = self.issuer.issue(wafers) if self.budget.wafers else self.issuer.predict(wafers)
        table = self.issuer.judge_as_new(issued, wafers)
        return Judged(
            issued=issued,
            revised=pl.DataFrame(),
            shown=table,
            whole_lots=table,
            measured_late=table.clear(),
            overruled=OVERRULED.to_frame(),
        )
