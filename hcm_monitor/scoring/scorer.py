"""Predictions as they are issued: everything that can be said of a wafer before it is measured."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.faults.sensors import SensorFault
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.logs import Wafers
from hcm_monitor.logs.quick_frames import repeated, with_series
from hcm_monitor.method import Bools, Floats
from hcm_monitor.model.blocks import blas_on_one_thread
from hcm_monitor.model.model import Model
from hcm_monitor.model.outputs import network_table
from hcm_monitor.scoring import hints
from hcm_monitor.scoring.drift import DriftCorrector
from hcm_monitor.scoring.sampling import priorities
from hcm_monitor.scoring.trust import NO_MARKS, QUALIFIED, Qualification, marks_of
from hcm_monitor.scoring.verdicts import judge, where_uncertain, with_issued_risks
from hcm_monitor.table.columns import MARKS, STATE, identity, measured_series
from hcm_monitor.table.reasons import Reason, labels_where


@dataclass(frozen=True)
class WaferScorer:
    """A calibrated model, with what it knows of the line."""

    drift: DriftCorrector
    sensor_faults: list[SensorFault] = field(default_factory=list)
    qualification: Qualification | None = None

    @property
    def model(self) -> Model:
        return self.drift.model

    @property
    def calibration(self) -> Calibration:
        return self.drift.calibration

    @property
    def effects(self) -> AlertEffects:
        return self.drift.effects

    def judge(self, table: pl.DataFrame) -> pl.DataFrame:
        return judge(table, self.calibration, self.model.targets, self.effects)

    def judge_as_new(self, predictions: pl.DataFrame, wafers: Wafers) -> pl.DataFrame:
        """With the results that they bring."""
        table = with_series(predictions, measured_series(wafers, self.calibration.profile))
        return self.judge(table).hstack([repeated(False, pl.Boolean(), table.height, "updated")])

    def issue(self, wafers: Wafers) -> pl.DataFrame:
        """With the risks and priorities that a history keeps, and by which wafers are chosen to measure."""
        table = with_issued_risks(self.predict(wafers), self.calibration)
        return table.with_columns(priorities(table, self.calibration))

    @blas_on_one_thread()
    def predict(self, wafers: Wafers) -> pl.DataFrame:
        wafers = self.effects.with_usual_inputs(wafers)
        encoder = self.model.encoder
        x = wafers.numbers(encoder.inputs)
        refusal = self.model.refusals(wafers, x)
        scored = refusal.is_null().to_numpy() if refusal.count() else np.ones(len(x), dtype=bool)
        x[~scored] = encoder.median  # a stand-in, of which no result is kept
        levels = encoder.levels(wafers)
        strangeness = encoder.strangeness(x, levels)

        is_odd = strangeness.index > self.calibration.novelty_limit
        marks = NO_MARKS.new_from_index(0, len(wafers))
        note = repeated(None, pl.String(), len(wafers))
        profile = self.calibration.profile
        faults = [(fault, fault.applies_to(wafers, profile)) for fault in self.sensor_faults]
        faults = [(fault, rows) for fault, rows in faults if rows.any()]
        if faults or encoder.unprecedented(wafers, x).any():
            marks = marks_of(encoder, wafers, x, faults, self.effects.waivers(wafers))
            note = hints.unprecedented_in_words(encoder, wafers, x, faults)
            is_odd |= (marks.list.len() > 0).to_numpy()
        is_odd &= scored
        states = encoder.novelty.standardise(x[is_odd], levels[is_odd])
        is_qualified = self._qualified(wafers, is_odd, marks, states)
        table = self._scores(wafers, x, strangeness.index, scored)
        reasons = where_uncertain(table, profile) | {
            Reason.UNFAMILIAR.label(): is_odd & ~is_qualified,
            Reason.BAD_DATA.label(): ~scored,
        }

        is_flagged = np.any(list(reasons.values()), axis=0)
        note = note.scatter(np.flatnonzero(is_qualified), QUALIFIED)
        explanations = [
            labels_where(reasons, table.height).alias("reasons"),
            wafers.ids["row"],
            refusal.zip_with(pl.Series(~scored), note),
            hints.unusual_inputs(encoder, x, levels, strangeness.furthest, scored),
            hints.raises_u(self.model, wafers, x, table, np.flatnonzero(is_flagged & scored)),
            marks.alias(MARKS),
            _states_for(is_odd, states),
        ]
        return with_series(table, explanations)

    def _scores(self, wafers: Wafers, x: Floats, novelty: Floats, scored: Bools) -> pl.DataFrame:
        """With nulls for a wafer that cannot be scored."""
        table = network_table(self.model, wafers, x).hstack([pl.Series("novelty", novelty)])
        table = self.effects.with_effect_of_inputs(table)
        if scored.all():
            return self.drift.correct(table)
        ids = identity(wafers, self.calibration.profile)
        scores = self.drift.correct(table.filter(scored)).drop(ids.columns)
        return ids.with_columns(_only_for(scored, series) for series in scores)

    def _qualified(self, wafers: Wafers, is_odd: Bools, marks: pl.Series, states: Floats) -> Bools:
        qualified = np.zeros(len(is_odd), dtype=bool)
        if self.qualification and is_odd.any():
            novelty = self.model.encoder.novelty
            limit = self.calibration.novelty_limit
            odd = wafers.ids[:, ["lot", "time"]].hstack([marks.alias(MARKS)]).filter(is_odd)
            qualified[is_odd] = self.qualification.is_qualified(odd, states, novelty, limit)
        return qualified


def _states_for(is_odd: Bools, states: Floats) -> pl.Series:
    if not is_odd.any():
        return repeated(None, pl.List(pl.Float32), len(is_odd), STATE)
    return _only_for(is_odd, pl.Series(STATE, states.astype(np.float32)).arr.to_list())


def _only_for(rows: Bools, values: pl.Series) -> pl.Series:
    """`values` in those rows, and null in the others."""
    return values.gather(pl.Series(rows.cumsum() - 1).set(pl.Series(~rows), None))
