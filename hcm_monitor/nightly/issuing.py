"""Predictions as they are issued: everything that can be said of a wafer before it is measured."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration, thresholds
from hcm_monitor.logs import Wafers
from hcm_monitor.method import Bools, Floats
from hcm_monitor.method.hcm import Scores
from hcm_monitor.model.model import Model
from hcm_monitor.model.outputs import interval_series, score_series
from hcm_monitor.nightly import hints
from hcm_monitor.nightly.blind_spots.sensors import SensorFault
from hcm_monitor.nightly.choosing import priorities
from hcm_monitor.nightly.feedback import Feedback, context_groups
from hcm_monitor.table.columns import columns_of, identity
from hcm_monitor.table.reasons import Reason, labels_where
from hcm_monitor.table.views import MeasurementView

_FURTHEST = 4  # standard deviations: one wild reading must not look like drift
_ROUNDING = 1e-6  # must not flag the very wafer that set a limit


@dataclass(frozen=True)
class Issued:
    table: pl.DataFrame  # one row per wafer
    departure: Floats  # (inputs,) from usual, in standard deviations, summed over the scored wafers


@dataclass(frozen=True)
class Issuer:
    """A calibrated model, with what it knows tonight."""

    model: Model
    calibration: Calibration
    known: pl.DataFrame  # earlier metrology
    feedback: dict[str, Feedback] = field(default_factory=dict)
    sensor_faults: list[SensorFault] = field(default_factory=list)

    def issue(self, wafers: Wafers) -> Issued:
        encoder = self.model.encoder
        x = wafers.numbers(encoder.inputs)
        refusal = self.model.refusals(wafers, x)
        scored = refusal.is_null().to_numpy()
        x[~scored] = encoder.median  # a stand-in, whose results are blanked below
        z = encoder.novelty.standardise(x, encoder.levels(wafers))

        table = identity(wafers, self.calibration.profile)
        results = [pl.Series("novelty", encoder.novelty.index(z))]
        for name, scores in self.model.predict(wafers, x, self.known).items():
            results += self._of_measurement(table, name, scores)
        if not scored.all():
            results = [series.set(refusal.is_not_null(), None) for series in results]
        table = table.with_columns(results).with_columns(reasons=self._reasons(wafers, x, scored))

        flagged = (table["reasons"].list.len() > 0).to_numpy()
        table = table.with_columns(
            wafers.ids["row"],
            refusal.fill_null(hints.unprecedented_in_words(encoder, wafers, x, self.sensor_faults)),
            hints.unusual_inputs(encoder, x, z, scored),
            hints.raises_u(self.model, wafers, x, self.known, table, np.flatnonzero(flagged & scored)),
        )
        table = table.with_columns(priorities(table, self.calibration))
        return Issued(table, z[scored].clip(-_FURTHEST, _FURTHEST).sum(0))

    def _reasons(self, wafers: Wafers, x: Floats, scored: Bools) -> pl.Expr:
        """The reasons that follow from the inputs alone. `verdicts.judge` adds the others."""
        conditions: dict[str, pl.Expr | pl.Series] = {}
        for name in self.model.targets:
            columns = columns_of(self.calibration.profile, name)
            conditions[Reason.UNCERTAIN.label(name)] = pl.col(columns.u) > pl.col(columns.threshold)
        unprecedented = self.model.encoder.unprecedented(wafers, x)
        for fault in self.sensor_faults:
            unprecedented = unprecedented | fault.applies_to(wafers)
        is_novel = pl.col("novelty") > self.calibration.novelty_limit
        conditions[Reason.UNFAMILIAR.label()] = is_novel | pl.Series(unprecedented & scored)
        conditions[Reason.BAD_DATA.label()] = pl.Series(~scored)
        return labels_where(conditions)

    def _of_measurement(self, table: pl.DataFrame, name: str, raw: Scores) -> list[pl.Series]:
        """The network's scores, calibrated and adjusted by feedback, and the limits on them."""
        view = MeasurementView(table, self.calibration.profile, name)
        columns = view.columns
        target = self.model.targets[name]
        limits = self.calibration.measurements[name]
        feedback = self.feedback.get(name, Feedback())
        adjustment = feedback.for_groups(context_groups(table, view.profile), self.calibration)

        sigma = limits.intervals.sigma(raw.sigma) * adjustment.widen
        if view.kind.is_class:
            sigma[:] = np.nan
        scores = replace(raw, prediction=raw.prediction + adjustment.shift[:, None], sigma=sigma)
        max_error = limits.error_ratio * np.maximum(scores.u, limits.u_floor) * (1 + _ROUNDING)
        return [
            *score_series(columns, target, scores),
            *interval_series(columns, target, scores, limits.intervals),
            pl.Series(columns.raw_sigma, raw.sigma, dtype=pl.Float64, nan_to_null=True),
            pl.Series(columns.threshold, thresholds(view, limits.threshold)),
            pl.Series(columns.max_error, max_error),
            pl.Series(columns.widen, adjustment.widen),
            pl.Series(columns.shift, adjustment.shift),
            pl.Series(columns.offered, adjustment.offered),
        ]
