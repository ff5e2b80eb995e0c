"""Predictions as they are issued: everything that can be said of a wafer before it is measured."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.logs import Wafers
from hcm_monitor.method import Bools, Floats
from hcm_monitor.model.model import Model
from hcm_monitor.model.outputs import network_table
from hcm_monitor.nightly import hints
from hcm_monitor.nightly.blind_spots.sensors import SensorFault
from hcm_monitor.nightly.choosing import priorities
from hcm_monitor.nightly.follower import Follower
from hcm_monitor.nightly.incidents.effects import Effects
from hcm_monitor.nightly.trust import VOUCHED_FOR, Witnesses, marks_of
from hcm_monitor.nightly.verdicts import judge, where_uncertain, with_issued_risks
from hcm_monitor.table.columns import MARKS, STATE, identity, measured_series
from hcm_monitor.table.reasons import Reason, labels_where

_FURTHEST = 4  # standard deviations: one wild reading must not look like drift


@dataclass(frozen=True)
class Issued:
    table: pl.DataFrame  # one row per wafer
    departure: Floats  # (inputs,) from usual, in standard deviations, summed over the scored wafers


@dataclass(frozen=True)
class Issuer:
    """A calibrated model, with what it knows tonight."""

    follower: Follower
    sensor_faults: list[SensorFault] = field(default_factory=list)
    witnesses: Witnesses | None = None

    @property
    def model(self) -> Model:
        return self.follower.model

    @property
    def calibration(self) -> Calibration:
        return self.follower.calibration

    @property
    def effects(self) -> Effects:
        return self.follower.effects

    def judge(self, table: pl.DataFrame) -> pl.DataFrame:
        return judge(table, self.calibration, self.model.targets, self.effects)

    def judge_as_new(self, issued: Issued, wafers: Wafers) -> pl.DataFrame:
        """With the results that they bring."""
        table = issued.table.with_columns(measured_series(wafers, self.calibration.profile))
        return self.judge(table).with_columns(updated=False)

    def issue(self, wafers: Wafers) -> Issued:
        """With the risks and priorities that a history keeps, and by which wafers are chosen to measure."""
        issued = self.predict(wafers)
        table = with_issued_risks(issued.table, self.calibration)
        return replace(issued, table=table.with_columns(priorities(table, self.calibration)))

    def predict(self, wafers: Wafers) -> Issued:
        wafers = self.effects.with_usual_inputs(wafers)
        encoder = self.model.encoder
        x = wafers.numbers(encoder.inputs)
        refusal = self.model.refusals(wafers, x)
        scored = refusal.is_null().to_numpy()
        x[~scored] = encoder.median  # a stand-in, of which no result is kept
        z = encoder.novelty.standardise(x, encoder.levels(wafers))
        novelty = encoder.novelty.index(z)

        marks = marks_of(encoder, wafers, x, self.sensor_faults, self.effects.excuses(wafers))
        is_odd = scored & ((novelty > self.calibration.novelty_limit) | (marks.list.len() > 0).to_numpy())
        is_vouched_for = self._vouched_for(is_odd, marks, z)
        reasons = where_uncertain(self.calibration.profile) | {
            Reason.UNFAMILIAR.label(): pl.lit(pl.Series(is_odd & ~is_vouched_for)),
            Reason.BAD_DATA.label(): pl.lit(pl.Series(~scored)),
        }
        table = self._scores(wafers, x, novelty, scored).with_columns(reasons=labels_where(reasons))

        flagged = (table["reasons"].list.len() > 0).to_numpy()
        note = hints.unprecedented_in_words(encoder, wafers, x, self.sensor_faults)
        table = table.with_columns(
            wafers.ids["row"],
            refusal.fill_null(note.set(pl.Series(is_vouched_for), VOUCHED_FOR)),
            hints.unusual_inputs(encoder, x, z, scored),
            hints.raises_u(self.model, wafers, x, table, np.flatnonzero(flagged & scored)),
            marks.alias(MARKS),
            _only_for(is_odd, pl.Series(STATE, z[is_odd].astype(np.float32)).arr.to_list()),
        )
        return Issued(table, z[scored].clip(-_FURTHEST, _FURTHEST).sum(0))

    def _scores(self, wafers: Wafers, x: Floats, novelty: Floats, scored: Bools) -> pl.DataFrame:
        """With nulls for a wafer that cannot be scored."""
        table = network_table(self.model, wafers, x).with_columns(novelty=pl.Series(novelty))
        table = self.effects.with_effect_of_inputs(table)
        if scored.all():
            return self.follower.follow(table)
        ids = identity(wafers, self.calibration.profile)
        scores = self.follower.follow(table.filter(scored)).drop(ids.columns)
        return ids.with_columns(_only_for(scored, series) for series in scores)

    def _vouched_for(self, is_odd: Bools, marks: pl.Series, z: Floats) -> Bools:
        vouched = np.zeros(len(z), dtype=bool)
        if self.witnesses and is_odd.any():
            novelty = self.model.encoder.novelty
            limit = self.calibration.novelty_limit
            vouched[is_odd] = self.witnesses.vouch_for(marks.filter(is_odd), z[is_odd], novelty, limit)
        return vouched


def _only_for(rows: Bools, values: pl.Series) -> pl.Series:
    """`values` in those rows, and null in the others."""
    return values.gather(pl.Series(rows.cumsum() - 1).set(pl.Series(~rows), None))
