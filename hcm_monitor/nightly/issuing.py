"""Predictions as they are issued: everything that can be said of a wafer before it is measured."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration, thresholds
from hcm_monitor.logs import Wafers
from hcm_monitor.method import Floats
from hcm_monitor.method.hcm import Scores
from hcm_monitor.model.model import Model
from hcm_monitor.nightly import hints
from hcm_monitor.nightly.choosing import priorities
from hcm_monitor.nightly.feedback import Feedback, groups
from hcm_monitor.nightly.verdicts import reason_list
from hcm_monitor.table import columns


@dataclass(frozen=True)
class Scorer:
    model: Model
    calibration: Calibration
    record: pl.DataFrame  # earlier metrology
    feedback: dict[str, Feedback]
    silent: list[str]  # inputs that usually have readings and have none tonight

    def issue(self, wafers: Wafers) -> tuple[pl.DataFrame, Floats]:
        """One row per wafer, and the sum over scored wafers of each input's departure from usual."""
        model, profile, encoder = self.model, self.calibration.profile, self.model.encoder
        x = wafers.numbers(encoder.inputs)
        note = model.refusals(wafers, x)
        scored = note.is_null().to_numpy()
        x[~scored] = encoder.median
        z = encoder.novelty.standardise(x, encoder.levels(wafers))
        table = columns.identity(wafers, profile)
        numbers = [pl.Series("novelty", encoder.novelty.index(z))]
        for name, scores in model.predict(wafers, x, self.record).items():
            numbers += self._measurement(table, name, scores)
        table = table.with_columns(
            numbers if scored.all() else (s.set(note.is_not_null(), None) for s in numbers)
        )

        odd = (encoder.unprecedented(wafers, x) | bool(self.silent)) & scored
        reasons = {
            f"uncertain:{name}": pl.col(f"u_{name}") > pl.col(f"threshold_{name}") for name in model.targets
        }
        reasons["unfamiliar"] = (pl.col("novelty") > self.calibration.novelty_limit) | pl.Series(odd)
        table = table.with_columns(reasons=reason_list(reasons | {"bad_data": pl.lit(note.is_not_null())}))
        doubted = np.flatnonzero((table["reasons"].list.len() > 0).to_numpy() & scored)
        table = table.with_columns(
            wafers.ids["row"],
            note.fill_null(hints.unprecedented_in_words(encoder, wafers, x, self.silent)),
            hints.unusual_inputs(encoder, x, z, scored),
            hints.raises_u(model, wafers, x, self.record, table, doubted),
        )
        return table.with_columns(priorities(table, self.calibration)), z[scored].clip(-4, 4).sum(0)

    def _measurement(self, table: pl.DataFrame, name: str, scores: Scores) -> list[pl.Series]:
        target, limits, profile = (
            self.model.targets[name],
            self.calibration.measurements[name],
            self.calibration.profile,
        )
        widen, offered, shift = self.feedback.get(name, Feedback()).of(groups(table, profile))
        sigma = limits.intervals.sigma(scores.sigma) * widen * (np.nan if target.classes else 1)
        prediction = scores.prediction + shift[:, None]
        series = columns.score_series(name, target, Scores(prediction, scores.u, sigma))
        if target.classes:
            none = pl.repeat(None, table.height, dtype=pl.String, eager=True)
            series += [none.alias(f"{side}_{target.columns[0]}") for side in ("lower", "upper")]
        else:
            half = sigma[:, None] * limits.intervals.site_factors
            series += columns.series("lower", target.columns, prediction - half)
            series += columns.series("upper", target.columns, prediction + half)
        extra = {
            "threshold": thresholds(table, profile, name, limits.threshold),
            "max_error": limits.error_ratio * np.maximum(scores.u, limits.u_floor) * (1 + 1e-6),
            "widen": widen,
            "shift": shift,
            "offered": offered,
        }
        return series + [pl.Series(f"{kind}_{name}", values) for kind, values in extra.items()]
