"""All that can be said of a wafer before it is measured: predictions, warnings, and hints at their causes.

`x` is the raw inputs, (wafers, inputs), and `levels` is the context, one-hot.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.sensors import SensorFault
from hcm_monitor.calibration.record import CalibratedModel, Calibration
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.model import Block, Model
from hcm_monitor.model.network import BLOCK, Head, blas_on_one_thread
from hcm_monitor.model.outputs import network_table
from hcm_monitor.readers.frames import repeated, with_series
from hcm_monitor.scoring.sampling import with_risks_and_priorities
from hcm_monitor.scoring.tracking import (
    NO_CONDITIONS,
    QUALIFIED,
    DriftCorrector,
    Qualification,
    new_conditions,
    qualification_from,
)
from hcm_monitor.scoring.verdicts import judge, where_uncertain
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.metrics import site_rms
from hcm_monitor.table.columns import (
    RAISES_U,
    STATE,
    UNUSUAL_INPUTS,
    each_measurement,
    identity,
    measured_series,
)
from hcm_monitor.table.reasons import Reason, labels_where
from hcm_monitor.table.views import views_of
from hcm_monitor.wafers import Wafers

# A smaller change than these would only make a borderline verdict go back and forth.
_LEAST_MOVE = 0.5  # sigmas
_LEAST_FACTOR = 1.25  # on u

_MOST_HINTS = 3  # of each kind, per wafer
_UNUSUAL = 3.3  # standard deviations; a little more where there are many inputs
_AS_FAR = 0.75  # standard deviations, within which two inputs count as equally far out
_NEVER_VARIED = 1e12  # stands for the distance of an input that was constant in training
_RAISES = 1.1  # times the u that the wafer would have with the input at its median


@dataclass(frozen=True)
class WaferScorer:
    """A calibrated model, with what it knows of the line."""

    drift: DriftCorrector
    sensor_faults: list[SensorFault] = field(default_factory=list)
    qualification: Qualification | None = None

    @classmethod
    def untracked(cls, model: CalibratedModel, effects: AlertEffects) -> Self:
        """Make one that knows of no measurement."""
        return cls(DriftCorrector(model.saved.model, model.calibration, {}, pl.DataFrame(), effects))

    def qualified_by(self, window: pl.DataFrame, unfamiliar: list[Wafers], model: CalibratedModel) -> Self:
        """Let measured wafers earn trust. New `unfamiliar` ones count as they would in a later run."""
        tables = [window]
        for wafers in filter(len, unfamiliar):
            tables.append(self.predict(wafers).with_columns(measured_series(wafers, model.profile)))
        return replace(self, qualification=qualification_from(tables, model, self.effects))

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
        """Judge predictions with the results that their wafers bring."""
        table = with_series(predictions, measured_series(wafers, self.calibration.profile))
        return self.judge(table).hstack([repeated(False, pl.Boolean(), table.height, "updated")])

    def predict_with_risks(self, wafers: Wafers) -> pl.DataFrame:
        return with_risks_and_priorities(self.predict(wafers), self.calibration)

    @blas_on_one_thread()
    def predict(self, wafers: Wafers) -> pl.DataFrame:
        """Give each wafer its predictions, and the reasons and hints that follow from its inputs."""
        wafers = self.effects.with_usual_inputs(wafers)
        encoder = self.model.encoder
        x = wafers.numbers(encoder.inputs)
        refusal = self.model.refusals(wafers, x)
        scored = refusal.is_null().to_numpy() if refusal.count() else np.ones(len(x), dtype=bool)
        x[~scored] = encoder.median  # a stand-in, of which no result is kept
        levels = encoder.levels(wafers)
        novelty_scores = encoder.novelty_scores(x, levels)

        is_odd = novelty_scores.index > self.calibration.novelty_limit
        conditions = NO_CONDITIONS.new_from_index(0, len(wafers))
        note = repeated(None, pl.String(), len(wafers))
        profile = self.calibration.profile
        faults = [(fault, fault.applies_to(wafers, profile)) for fault in self.sensor_faults]
        faults = [(fault, rows) for fault, rows in faults if rows.any()]
        if faults or encoder.unprecedented(wafers, x).any():
            conditions, note = new_conditions(encoder, wafers, x, faults, self.effects.waivers(wafers))
            is_odd |= (conditions.list.len() > 0).to_numpy()
        is_odd &= scored
        states = encoder.novelty.standardise(x[is_odd], levels[is_odd])
        is_qualified = np.zeros(len(wafers), dtype=bool)
        if self.qualification and is_odd.any():
            odd = wafers.ids[:, ["lot", "time"]].hstack([conditions]).filter(is_odd)
            limit = self.calibration.novelty_limit
            is_qualified[is_odd] = self.qualification.is_qualified(odd, states, encoder.novelty, limit)

        table = self._scores(wafers, x, novelty_scores.index, scored)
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
            _unusual_inputs(encoder, x, levels, novelty_scores.furthest, scored),
            _raises_u(self.model, wafers, x, table, np.flatnonzero(is_flagged & scored)),
            conditions,
            _states_for(is_odd, states),
        ]
        return with_series(table, explanations)

    def _scores(self, wafers: Wafers, x: Floats, novelty: Floats, scored: Bools) -> pl.DataFrame:
        """Run the network and the tracker. A wafer that cannot be scored gets nulls."""
        table = network_table(self.model, wafers, x).hstack([pl.Series("novelty", novelty)])
        table = self.effects.with_effect_of_inputs(table)
        if scored.all():
            return self.drift.correct(table)
        ids = identity(wafers, self.calibration.profile)
        scores = self.drift.correct(table.filter(scored)).drop(ids.columns)
        return ids.with_columns(_only_for(scored, series) for series in scores)

    def revised(
        self, before: pl.DataFrame, now: pl.DataFrame, results: pl.DataFrame, has_results: pl.Series
    ) -> pl.DataFrame:
        """Keep those of the predictions `now` that moved far enough from `before`. All are row for row.

        `results` are from before this run: a measurement that had one keeps its prediction. A lot that
        `has_results` in this run is predicted as if they came with it, but a slight change adds no warning.
        """
        profile = self.calibration.profile
        has_moved = np.zeros(now.height, dtype=bool)
        turns_uncertain = has_moved.copy()
        kept = []
        for old, new in zip(views_of(before, profile), views_of(now, profile), strict=True):
            is_open = ~results.select(old.columns.is_measured).to_series()
            has_shifted = site_rms(new.predicted - old.predicted) > _LEAST_MOVE * old.sigma
            has_other_u = np.maximum(new.u, old.u) > _LEAST_FACTOR * np.minimum(new.u, old.u)
            has_moved |= is_open.to_numpy() & (has_shifted | has_other_u)
            turns_uncertain |= (new.u > new.threshold) & ~(old.u > old.threshold)
            kept += [now[column].zip_with(is_open, before[column]) for column in old.columns.reported]
        has_moved |= has_results.to_numpy() & ~turns_uncertain

        # Only trust clears an unfamiliar wafer. To another model, inputs may be missing that never were.
        unfamiliar = Reason.UNFAMILIAR.label()
        was_unfamiliar = before["reasons"].list.contains(unfamiliar)
        is_unfamiliar = now["reasons"].list.contains(unfamiliar)
        is_unfamiliar |= was_unfamiliar & now["note"].ne_missing(QUALIFIED)
        is_own = before["model"] == now["model"]
        is_unfamiliar = is_unfamiliar.zip_with(is_own, was_unfamiliar)

        table = now.with_columns(*kept, note=pl.coalesce(pl.when(is_own).then("note"), before["note"]))
        warnings = where_uncertain(table, profile) | {unfamiliar: is_unfamiliar.to_numpy()}
        others = before["reasons"].list.filter(~pl.element().is_in(list(warnings)))
        table = table.with_columns(reasons=labels_where(warnings, table.height).list.concat(others))
        table = table.filter(has_moved | (is_unfamiliar != was_unfamiliar).to_numpy())
        return with_risks_and_priorities(table, self.calibration)


def _states_for(is_odd: Bools, states: Floats) -> pl.Series:
    if not is_odd.any():
        return repeated(None, pl.List(pl.Float32), len(is_odd), STATE)
    return _only_for(is_odd, pl.Series(STATE, states.astype(np.float32)).arr.to_list())


def _only_for(rows: Bools, values: pl.Series) -> pl.Series:
    """Spread `values` over those rows, with null in the others."""
    return values.gather(pl.Series(rows.cumsum() - 1).set(pl.Series(~rows), None))


# Hints at why a wafer stands out. They come from correlations, and are no proof of a cause.


def _unusual_inputs(
    encoder: Encoder, x: Floats, levels: Floats, furthest: Floats, scored: Bools
) -> pl.Series:
    """List the inputs furthest from what the context and the other inputs imply, or from their range."""
    least = _UNUSUAL + 0.15 * np.log(x.shape[1])
    is_changed = encoder.changed_constants(x)
    shown = np.flatnonzero(scored & ((furthest >= least) | is_changed.any(1)))
    if not len(shown):
        return repeated(None, UNUSUAL_INPUTS, len(x), "unusual_inputs")
    z = encoder.novelty.standardise(x[shown], levels[shown])
    distance = np.maximum(np.abs(encoder.novelty.residuals(z)), np.abs(z))
    distance[is_changed[shown]] = _NEVER_VARIED
    distance[np.isnan(x[shown]) | (distance < least)] = 0

    # One bad sensor makes its partners look about as wrong. Of those, name first the one that the
    # others pin down most tightly: the smallest fault would explain it.
    worst = distance.max(1, keepdims=True)
    is_as_far = (distance > worst - _AS_FAR) & (distance > 0)
    suspicion = np.where(is_as_far, worst + np.diag(encoder.novelty.precision), distance)
    rows, inputs = _highest(suspicion, above=0)

    sigmas = distance[rows, inputs]
    sigmas[sigmas == _NEVER_VARIED] = np.nan
    found = _readings(encoder, x, shown[rows], inputs)
    found = found.with_columns(sigmas=pl.Series(sigmas, nan_to_null=True))
    return _list_per_wafer(found, len(x)).alias("unusual_inputs")


def _raises_u(model: Model, wafers: Wafers, x: Floats, table: pl.DataFrame, rows: Ints) -> pl.Series:
    """List for these rows the inputs that raise u most, in the measurement nearest its threshold."""
    if not len(rows):
        return repeated(None, RAISES_U, len(x), "raises_u")
    names = list(model.targets)
    nearness = table[rows, :].select(columns.u_over_threshold for columns in each_measurement(model.profile))
    nearest = nearness.to_numpy().argmax(1)  # (rows,) a place in `names`

    factors = np.ones((len(rows), x.shape[1]))

    def fill_in(block: Block) -> None:
        head_inputs = model.network.head_inputs(block.features, block.given_origins)
        for place in np.unique(nearest[block.rows]):
            name = model.head_behind(names[place])
            chosen = nearest[block.rows] == place
            features = head_inputs[name].features[chosen]
            origin = head_inputs[name].origin[chosen]
            factors[block.rows][chosen] = _u_factors(model.network.heads[name], origin, features, x.shape[1])

    model.on_blocks(fill_in, wafers.take(rows), x[rows])
    places, inputs = _highest(factors, above=_RAISES)
    found = _readings(model.encoder, x, rows[places], inputs).with_columns(
        measurement=pl.Series(names).gather(nearest[places]),
        factor=pl.Series(factors[places, inputs], nan_to_null=True),
    )
    return _list_per_wafer(found, len(x)).alias("raises_u")


def _u_factors(head: Head, origin: Floats, features: Floats, inputs: int) -> Floats:
    """Divide u by the u with each input at its median, as (wafers, inputs)."""
    u = head.finish(origin, head(features)).u
    at_median = np.empty(len(features) * inputs)
    for start in range(0, len(at_median), BLOCK):
        wafer, changed = np.divmod(np.arange(start, min(start + BLOCK, len(at_median))), inputs)
        trials = features[wafer]
        trials[np.arange(len(trials)), changed] = 0  # the median, once encoded
        at_median[start : start + BLOCK] = head.finish(origin[wafer], head(trials)).u
    return np.asarray(u[:, None] / at_median.reshape(-1, inputs).clip(1e-30))


def _highest(scores: Floats, above: float) -> tuple[Ints, Ints]:
    """Give the row and column of each row's few highest scores, highest first."""
    rows = np.flatnonzero((scores > above).any(1))
    best = np.argsort(-scores[rows], axis=1, kind="stable")[:, :_MOST_HINTS]
    which_row, place = np.nonzero(np.take_along_axis(scores[rows], best, 1) > above)
    return rows[which_row], best[which_row, place]


def _readings(encoder: Encoder, x: Floats, rows: Ints, inputs: Ints) -> pl.DataFrame:
    """Make one row for each pair of a wafer and an input."""
    readings = {
        "row": rows,
        "input": pl.Series(encoder.inputs, dtype=pl.String).gather(inputs),
        "value": x[rows, inputs],
        "low": encoder.low[inputs],
        "high": encoder.high[inputs],
    }
    return pl.DataFrame(readings, nan_to_null=True)


def _list_per_wafer(readings: pl.DataFrame, wafers: int) -> pl.Series:
    """Gather each wafer's readings into a list of structs; null where it has none."""
    lists = readings.group_by("row").agg(hints=pl.struct(pl.exclude("row")))
    places = repeated(None, pl.Int64(), wafers).scatter(lists["row"], np.arange(lists.height))
    return lists["hints"].gather(places)
