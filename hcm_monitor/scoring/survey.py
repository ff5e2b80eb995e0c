"""The first look at a run's lots: their means, their new results, and the earlier lots that those bear on.

A wafer's verdict may draw on other parts' sensors and results, so all are surveyed before any is scored.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.alerts import lot_means
from hcm_monitor.alerts.effects import AlertEffects, lots_affected_differently
from hcm_monitor.alerts.lot_means import FAULTS, LAST
from hcm_monitor.alerts.records import Alert
from hcm_monitor.alerts.sensors import with_faults
from hcm_monitor.calibration.record import CalibratedModel, Calibration
from hcm_monitor.model.model import Model
from hcm_monitor.model.outputs import evidence_table
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.escape_policy import lots_lost_to_account
from hcm_monitor.scoring.state import (
    PASS,
    VERDICTS,
    WAFER_NUMBER,
    Ledger,
    LineState,
    Records,
    fingerprint_of,
    new_results,
    rows_for,
)
from hcm_monitor.scoring.tracking import MOST_QUALIFYING
from hcm_monitor.scoring.verdicts import out_as_measured
from hcm_monitor.scoring.window import have_every_input, with_results
from hcm_monitor.stats.covariance import LOTS_AHEAD
from hcm_monitor.storage.tables import ParkedFrame, fetch, park
from hcm_monitor.table.columns import OUT_AS_MEASURED, OUTLIERS, RESULT_RUN, context_columns
from hcm_monitor.table.reasons import labels_where
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY, Part, Wafers

_MOST_EVIDENCE = 50_000  # wafers of one run, so that its memory stays bounded
_FEWEST_OF_LOT = 3
_MOST_TIME_APART = timedelta(days=7)  # between a result and a lot that it has scored again
_NO_LOTS = pl.Series("lot", [], pl.String)


@dataclass(frozen=True, kw_only=True)
class NewResults:
    """One part's results that the history lacks, or has with other values."""

    to_record: ParkedFrame  # rows for the history
    of_earlier_wafers: ParkedFrame  # rows for the window
    lots: pl.DataFrame  # that have one, each with its earliest such `time`
    lots_read: list[str]  # those with a new reading, unlike one whose result a rework has withdrawn
    names: set[str]  # of the measurements with a new reading
    unfamiliar: Wafers  # the latest that may be unfamiliar, and so could earn trust for others
    without_inputs: pl.DataFrame  # the ids of the wafers whose inputs the history did not keep


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What one part shows before it is scored."""

    lots: pl.Series
    lot_means: ParkedFrame
    evidence: ParkedFrame  # the measured wafers with their raw scores; see `evidence_table`
    earlier_metrology: pl.DataFrame  # for a model that takes it as an input
    results: NewResults | None  # None without a history


@dataclass(frozen=True, kw_only=True)
class SurveyJob:
    """Surveys one part. It can run on another machine, and run twice."""

    model: Model
    model_id: str
    calibration: Calibration
    effects: AlertEffects  # of the alerts known before this run
    records: Records | None
    schema: pl.Schema  # in which to read the records' predictions
    run: int
    wafers_in_run: int
    absent: list[str]
    scratch: Path | None

    @property
    def profile(self) -> Profile:
        return self.calibration.profile

    def __call__(self, part: Part) -> Survey:
        wafers = usable = part.load()
        lots = wafers.ids["lot"].unique()
        ledger = None
        if self.records:
            ledger = Ledger(self.records, wafers, lots, self.profile, self.schema, self.run)
            last = rows_for(ledger.wafer_number.to_frame(), ledger.last_predictions)
            wafers = self._marked_if_mended(wafers, last)
            usable = self._with_every_input(wafers, last)
        means = lot_means.lot_means_in(wafers, self.model).sort("time", maintain_order=True)
        means = lot_means.with_arrays_of_latest(with_faults(means, self.model, self.absent))
        measured = self.effects.with_usual_inputs(self._measured(usable))
        evidence = self.effects.with_effect_of_inputs(evidence_table(self.model, measured, self.profile))
        if ledger:
            runs = ledger.measured_now.select(*PASS, pl.col("run").alias(RESULT_RUN)).unique(PASS)
            evidence = evidence.join(runs, PASS, how="left", nulls_equal=True, maintain_order="left")
        else:
            evidence = evidence.with_columns(pl.lit(self.run, pl.Int64).alias(RESULT_RUN))
        parked_means, parked_evidence = park([means, evidence], self.scratch)
        return Survey(
            lots=lots,
            lot_means=parked_means,
            evidence=parked_evidence,
            earlier_metrology=self.model.known_from(wafers.take(wafers.ids["logged"].to_numpy())),
            results=self._new_results(ledger, wafers, means) if ledger else None,
        )

    def _marked_if_mended(self, wafers: Wafers, last: pl.DataFrame) -> Wafers:
        """Mark as revised the wafers that this model `last` scored with other inputs, as after an alias."""
        if wafers.ids["revised"].all():
            return wafers
        has_other_inputs = last["fingerprint"] != fingerprint_of(wafers, self.model.encoder)
        is_mended = (has_other_inputs & (last["model"] == self.model_id)).fill_null(False)
        revised = pl.col("revised") | (is_mended & wafers.ids["logged"])
        return Wafers(wafers.ids.with_columns(revised=revised), wafers.values)

    def _with_every_input(self, wafers: Wafers, last: pl.DataFrame) -> Wafers:
        """Leave out the wafers that another model `last` scored, if they lack one of this model's inputs."""
        is_foreign = (last["model"] != self.model_id).fill_null(False)
        if not is_foreign.any() or have_every_input(wafers.where(is_foreign), self.model):
            return wafers
        return wafers.where(~is_foreign)

    def _measured(self, wafers: Wafers) -> Wafers:
        """Pick the measured wafers; in a very large run, only some of each lot's."""
        is_measured = pl.col("measured") & pl.col("logged")
        most = (pl.len() * _MOST_EVIDENCE / max(self.wafers_in_run, 1)).clip(_FEWEST_OF_LOT)
        turn = pl.when(is_measured).then(pl.col("wafer").hash()).rank("min")
        ids = wafers.ids.with_columns(measured=wafers.has_any(self.profile.all_targets()))
        return wafers.take(ids.select((turn <= most).over("lot")).to_series().fill_null(False).to_numpy())

    def _new_results(self, ledger: Ledger, wafers: Wafers, means: pl.DataFrame) -> NewResults:
        profile = self.profile
        changes = ledger.changes
        is_outlier = {
            name: target.wild(MeasurementView(changes, profile, name).measured)
            for name, target in self.model.targets.items()
        }
        rows = changes.with_columns(labels_where(is_outlier, changes.height).alias(OUTLIERS))
        late = with_results(ledger.predictions, changes, [WAFER_NUMBER])
        to_record, of_earlier_wafers = park([rows.drop(WAFER_NUMBER), late.drop(WAFER_NUMBER)], self.scratch)

        is_read = new_results(changes, rows_for(changes, ledger.measured_before), profile)
        lots_read = changes["lot"].filter(np.any(list(is_read.values()), axis=0))
        is_new = ledger.wafer_number.is_in(changes[WAFER_NUMBER].implode()) & wafers.ids["revised"]
        return NewResults(
            to_record=to_record,
            of_earlier_wafers=of_earlier_wafers,
            lots=changes.group_by("lot").agg(pl.col("time").min()),
            lots_read=lots_read.drop_nulls().unique().to_list(),
            names={name for name in is_read if is_read[name].any() and profile.measurements[name].columns},
            unfamiliar=self._unfamiliar(wafers.where(is_new & wafers.has_any(profile.all_targets())), means),
            without_inputs=wafers.ids.filter(ledger.lacks_inputs(ledger.wafer_number))[:, KEY],
        )

    def _unfamiliar(self, wafers: Wafers, means: pl.DataFrame) -> Wafers:
        if not len(wafers):
            return wafers
        encoder = self.model.encoder
        x = wafers.numbers(encoder.inputs)
        is_odd = encoder.novelty_scores(x, encoder.levels(wafers)).index > self.calibration.novelty_limit
        with_fault = means["lot"].filter(means[FAULTS].list.len() > 0)
        is_odd |= encoder.unprecedented(wafers, x) | wafers.ids["lot"].is_in(with_fault.implode()).to_numpy()
        return wafers.take(np.flatnonzero(is_odd)[-MOST_QUALIFYING:])


def all_lot_means(
    state: LineState, surveys: list[Survey], model: CalibratedModel, clock: datetime | None, now: datetime
) -> pl.DataFrame:
    """Join the window's lot means and this run's, with the sensor faults that only both together show."""
    new = state.lot_means.clear()
    for survey in surveys:
        new = pl.concat([new, fetch(survey.lot_means)], how="diagonal")
        new = lot_means.with_arrays_of_latest(new.sort("time", maintain_order=True))
    if new.is_empty():
        return state.lot_means
    has_times = model.profile.columns.time is not None
    newest = new.select(pl.col(LAST).max()).item() if has_times else None
    new = lot_means.on_clock(new, state.clock, clock or newest or now, has_times)
    new = new.with_columns(run=pl.lit(state.run, pl.Int64))
    return with_faults(lot_means.merged(state.lot_means, new, model.profile), model.saved.model)


@dataclass(frozen=True, kw_only=True)
class Revisit:
    """The earlier lots to score again."""

    judged_again: pl.Series  # their verdict may change with no new prediction
    near: pl.Series  # lots close to one with a new result
    since: datetime | None = None  # a wafer from before this is of an older lot that had the same id

    @property
    def has_wafer(self) -> pl.Expr:
        is_recent = (pl.col("time") >= pl.lit(self.since, pl.Datetime("us"))).fill_null(True)
        lot = pl.col("lot")
        return (lot.is_in(self.near.implode()) & is_recent) | lot.is_in(self.judged_again.implode())


def lots_to_revisit(
    state: LineState,
    model: CalibratedModel,
    alerts: list[Alert],
    results: list[NewResults],
    means: pl.DataFrame,
    measured: pl.DataFrame,
) -> Revisit:
    """Find the earlier lots that a late result, a changed alert or a new spec bears on."""
    if state.records is None:
        return Revisit(judged_again=_NO_LOTS, near=_NO_LOTS)
    lots = lots_affected_differently(state.alerts, alerts).union(lots_lost_to_account(state))
    if state.stamp != model.stamp:
        lots.update(_newly_failing(measured, state.records, model.profile))
    judged_again = pl.Series("lot", sorted(lots), pl.String)
    if not any(each.lots.height for each in results):
        return Revisit(judged_again=judged_again, near=_NO_LOTS)
    with_result = pl.concat(each.lots for each in results)
    return Revisit(
        judged_again=judged_again,
        near=_lots_near(with_result["lot"], means, measured["lot"], model.profile),
        since=with_result.select(pl.col("time").min() - _MOST_TIME_APART).item(),
    )


def _newly_failing(measured: pl.DataFrame, records: Records, profile: Profile) -> pl.Series:
    """Find the window's lots with a result that is out of spec, though its last verdict did not say so."""
    failing = measured.select(*PASS, now=out_as_measured(measured, profile))
    failing = failing.filter(pl.col("now").list.len() > 0)
    verdicts = records.of_lots("verdicts", failing["lot"].unique(), VERDICTS)
    failing = failing.join(verdicts.unique(PASS, keep="last"), PASS, how="left", nulls_equal=True)
    unreported = pl.col("now").list.set_difference(pl.col(OUT_AS_MEASURED).fill_null([]))
    return failing.filter(unreported.list.len() > 0)["lot"]


def _lots_near(lots: pl.Series, means: pl.DataFrame, measured: pl.Series, profile: Profile) -> pl.Series:
    """Add to `lots` those a few `measured` lots away in time, along the line and within each context."""
    contexts = [pl.col(name).fill_null("") for name in context_columns(profile).values()]
    is_new = pl.col("lot").is_in(lots.implode())
    is_measured = is_new | pl.col("lot").is_in(measured.implode())
    is_close = (pl.col("place") - pl.col("new_place")).abs() <= LOTS_AHEAD
    is_recent = (pl.col("time") - pl.col("new_time")).abs() <= _MOST_TIME_APART
    found = [lots]
    for group in [*contexts, pl.lit("")]:
        rows = means.select("lot", time=LAST, group=group, is_new=is_new, is_measured=is_measured)
        place = pl.col("is_measured").cum_sum().over("group").cast(pl.Int64)
        rows = rows.sort("time", "lot").with_columns(place=place)
        new = rows.filter("is_new").select("group", "time", new_time="time", new_place="place")
        pairs = rows.join_asof(new, on="time", by="group", strategy="nearest", check_sortedness=False)
        found.append(pairs.filter(is_close & is_recent)["lot"])
    return pl.concat(found).unique()
