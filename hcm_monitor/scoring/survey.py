"""The first look at one part of a run's lots. It can run on another machine, and run twice.

A wafer's verdict may draw on other parts' sensors and results, so all are surveyed before any is scored.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.faults.sensors import with_faults
from hcm_monitor.alerts.lot_means import FAULTS, lot_means_in, with_arrays_of_latest
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.model.model import Model
from hcm_monitor.model.outputs import evidence_table
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.ledger import WAFER_NUMBER, Ledger, fingerprint_of, look_up, new_results
from hcm_monitor.scoring.state import PASS, Records
from hcm_monitor.scoring.trust import MOST_QUALIFYING
from hcm_monitor.scoring.window import have_every_input, with_results
from hcm_monitor.storage.scratch import ParkedFrame, park
from hcm_monitor.table.columns import OUTLIERS, RESULT_RUN
from hcm_monitor.table.reasons import labels_where
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY, Part, Wafers

_MOST_EVIDENCE = 50_000  # wafers of one run, so that its memory stays bounded
_FEWEST_OF_LOT = 3


@dataclass(frozen=True, kw_only=True)
class Survey:
    lots: pl.Series
    lot_means: ParkedFrame
    evidence: ParkedFrame  # the measured wafers with the network's own scores; see `model.evidence`
    earlier_metrology: pl.DataFrame  # for a model that takes it as an input
    changes: "Changes | None"  # None without a history


@dataclass(frozen=True, kw_only=True)
class Changes:
    """The results that the history lacks."""

    measurements: ParkedFrame  # rows for the history
    of_earlier_wafers: ParkedFrame  # rows for the window
    names: set[str]  # of the measurements that have one
    lots: pl.DataFrame  # that have one, each with its earliest such `time`
    with_results: list[str]  # those of them in which it is a new reading
    unfamiliar: Wafers  # the latest of them that may be, and so could earn trust for others
    without_logs: pl.DataFrame  # the ids of those that belong to a wafer whose inputs were not kept


@dataclass(frozen=True, kw_only=True)
class SurveyJob:
    model: Model
    model_id: str
    calibration: Calibration
    effects: AlertEffects  # of the alerts known before this run
    records: Records | None
    issued_schema: pl.Schema
    run: int
    wafers_in_run: int
    absent: list[str]
    scratch: Path | None

    @property
    def profile(self) -> Profile:
        return self.calibration.profile

    def __call__(self, part: Part) -> Survey:
        wafers = part.load()
        lots = wafers.ids["lot"].unique()
        ledger = None
        if self.records:
            ledger = look_up(self.records, wafers, lots, self.profile, self.issued_schema, self.run)
            wafers = self._with_mended_inputs(wafers, ledger)
        lot_means = lot_means_in(wafers, self.model).sort("time", maintain_order=True)
        lot_means = with_arrays_of_latest(with_faults(lot_means, self.model, self.absent))
        measured = self.effects.with_usual_inputs(self._measured(self._with_all_inputs(wafers, ledger)))
        evidence = self.effects.with_effect_of_inputs(evidence_table(self.model, measured, self.profile))
        changes = None
        if ledger:
            changes = self._changes(ledger, wafers, lot_means)
            runs = ledger.measured_now.select(*PASS, pl.col("run").alias(RESULT_RUN)).unique(PASS)
            evidence = evidence.join(runs, PASS, how="left", nulls_equal=True, maintain_order="left")
        else:
            evidence = evidence.with_columns(pl.lit(self.run, pl.Int64).alias(RESULT_RUN))
        parked_means, parked_evidence = park([lot_means, evidence], self.scratch)
        return Survey(
            lots=lots,
            lot_means=parked_means,
            evidence=parked_evidence,
            earlier_metrology=self.model.known_from(wafers.take(wafers.ids["logged"].to_numpy())),
            changes=changes,
        )

    def _with_mended_inputs(self, wafers: Wafers, ledger: Ledger) -> Wafers:
        """Those that this model scored with other inputs count as revised, as after a new alias."""
        if wafers.ids["revised"].all():
            return wafers
        own = ledger.predictions.unique(WAFER_NUMBER, keep="last").filter(model=self.model_id)
        before = ledger.wafer_number.to_frame().join(own, WAFER_NUMBER, how="left", maintain_order="left")[
            "fingerprint"
        ]
        differs = (before != fingerprint_of(wafers, self.model.encoder)).fill_null(False) & wafers.ids[
            "logged"
        ]
        return Wafers(wafers.ids.with_columns(revised=pl.col("revised") | differs), wafers.values)

    def _with_all_inputs(self, wafers: Wafers, ledger: Ledger | None) -> Wafers:
        if ledger is None or (ledger.predictions["model"] == self.model_id).all():
            return wafers
        foreign = ledger.predictions.unique(WAFER_NUMBER, keep="last").filter(
            pl.col("model") != self.model_id
        )
        is_foreign = ledger.wafer_number.is_in(foreign[WAFER_NUMBER].implode())
        return wafers if have_every_input(wafers.where(is_foreign), self.model) else wafers.where(~is_foreign)

    def _measured(self, wafers: Wafers) -> Wafers:
        """In a very large run, only some of each lot's measured wafers count."""
        is_measured = pl.col("measured") & pl.col("logged")
        most = (pl.len() * _MOST_EVIDENCE / max(self.wafers_in_run, 1)).clip(_FEWEST_OF_LOT)
        turn = pl.when(is_measured).then(pl.col("wafer").hash()).rank("min")
        ids = wafers.ids.with_columns(measured=wafers.has_any(self.profile.all_targets()))
        return wafers.take(ids.select((turn <= most).over("lot")).to_series().fill_null(False).to_numpy())

    def _changes(self, ledger: Ledger, wafers: Wafers, lot_means: pl.DataFrame) -> Changes:
        changes = ledger.changes
        is_wild = {
            name: target.wild(MeasurementView(changes, self.profile, name).measured)
            for name, target in self.model.targets.items()
        }
        to_record = changes.drop(WAFER_NUMBER).with_columns(
            labels_where(is_wild, changes.height).alias(OUTLIERS)
        )
        late = with_results(ledger.predictions, changes, [WAFER_NUMBER]).drop(WAFER_NUMBER)
        measurements, of_earlier_wafers = park([to_record, late], self.scratch)
        is_new = ledger.wafer_number.is_in(changes[WAFER_NUMBER].implode()) & wafers.ids["revised"]
        new = wafers.where(is_new & wafers.has_any(self.profile.all_targets()))
        has_prediction = ledger.wafer_number.is_in(ledger.without_inputs[WAFER_NUMBER].implode())
        before = changes.select(WAFER_NUMBER).join(
            ledger.measured_before, WAFER_NUMBER, "left", maintain_order="left"
        )
        has_result = new_results(changes, before, self.profile)
        return Changes(
            measurements=measurements,
            of_earlier_wafers=of_earlier_wafers,
            names={
                name
                for name, rows in has_result.items()
                if rows.any() and self.profile.measurements[name].columns
            },
            lots=changes.group_by("lot").agg(pl.col("time").min()),
            with_results=changes["lot"]
            .filter(np.any(list(has_result.values()), axis=0))
            .drop_nulls()
            .unique()
            .to_list(),
            unfamiliar=self._unfamiliar(new, lot_means),
            without_logs=wafers.ids.filter(has_prediction)[:, KEY],
        )

    def _unfamiliar(self, wafers: Wafers, lot_means: pl.DataFrame) -> Wafers:
        if not len(wafers):
            return wafers
        encoder = self.model.encoder
        x = wafers.numbers(encoder.inputs)
        is_odd = encoder.strangeness(x, encoder.levels(wafers)).index > self.calibration.novelty_limit
        with_fault = lot_means["lot"].filter(lot_means[FAULTS].list.len() > 0)
        is_odd |= encoder.unprecedented(wafers, x) | wafers.ids["lot"].is_in(with_fault.implode()).to_numpy()
        return wafers.take(np.flatnonzero(is_odd)[-MOST_QUALIFYING:])
