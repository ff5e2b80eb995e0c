"""Predictions as they are issued: everything that can be said of a wafer before it is measured.

Why a wafer stands out. These are hints from correlations, not causes.

`x` is the raw inputs, (wafers, inputs), and `levels` is the context, one-hot.

Which earlier lots a late result says something of, and how their predictions are revised.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.faults.sensors import SensorFault
from hcm_monitor.alerts.lot_means import LAST
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.model import Block, Model
from hcm_monitor.model.network import BLOCK, Head, blas_on_one_thread
from hcm_monitor.model.outputs import network_table
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import repeated, with_series
from hcm_monitor.scoring.drift import DriftCorrector
from hcm_monitor.scoring.sampling import priorities
from hcm_monitor.scoring.trust import NO_MARKS, QUALIFIED, Qualification, marks_of
from hcm_monitor.scoring.verdicts import judge, where_uncertain, with_issued_risks
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.metrics import site_rms
from hcm_monitor.stats.neighbours import LOTS_AHEAD
from hcm_monitor.table.columns import (
    MARKS,
    STATE,
    columns_of,
    context_columns,
    each_measurement,
    identity,
    measured_series,
)
from hcm_monitor.table.reasons import Reason, has_label, labels_where
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import Wafers

_MOST_HINTS = 3  # of each kind, per wafer
_UNUSUAL = 3.3  # standard deviations; a little more where there are many inputs
_TIE = 0.75  # standard deviations
_NEVER_VARIED = 1e12  # stands for the distance of an input that was constant in training
_RAISES = 1.1  # times the u that the wafer would have with the input at its median
_READING = {"input": pl.String(), "value": pl.Float64(), "low": pl.Float64(), "high": pl.Float64()}
_UNUSUAL_INPUTS = pl.List(pl.Struct({**_READING, "sigmas": pl.Float64}))
_RAISES_U = pl.List(pl.Struct({**_READING, "measurement": pl.String, "factor": pl.Float64}))


def unusual_inputs(encoder: Encoder, x: Floats, levels: Floats, furthest: Floats, scored: Bools) -> pl.Series:
    """The inputs furthest from what the context and the other inputs imply, or from their usual range."""
    least = _UNUSUAL + 0.15 * np.log(x.shape[1])
    is_changed = encoder.changed_constants(x)
    shown = np.flatnonzero(scored & ((furthest >= least) | is_changed.any(1)))
    if not len(shown):
        return repeated(None, _UNUSUAL_INPUTS, len(x), "unusual_inputs")
    z = encoder.novelty.standardise(x[shown], levels[shown])
    distance = np.maximum(np.abs(encoder.novelty.surprise(z)), np.abs(z))
    distance[is_changed[shown]] = _NEVER_VARIED
    distance[np.isnan(x[shown]) | (distance < least)] = 0

    # One bad sensor makes its partners look about as wrong. Of those, name first the one that the
    # others pin down most tightly: the smallest fault would explain it.
    worst = distance.max(1, keepdims=True)
    is_tied = (distance > worst - _TIE) & (distance > 0)
    suspicion = np.where(is_tied, worst + np.diag(encoder.novelty.precision), distance)
    rows, inputs = _highest(suspicion, above=0)

    sigmas = distance[rows, inputs]
    sigmas[sigmas == _NEVER_VARIED] = np.nan
    found = _readings(encoder, x, shown[rows], inputs).with_columns(
        sigmas=pl.Series(sigmas, nan_to_null=True)
    )
    return _list_per_wafer(found, len(x)).alias("unusual_inputs")


def raises_u(model: Model, wafers: Wafers, x: Floats, table: pl.DataFrame, rows: Ints) -> pl.Series:
    """For these rows of `table`, the inputs that raise u most, in the measurement nearest its threshold."""
    if not len(rows):
        return repeated(None, _RAISES_U, len(x), "raises_u")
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
    """(wafers, inputs): u as it is, over u with that input at its median."""
    u = head.finish(origin, head(features)).u
    at_median = np.empty(len(features) * inputs)
    for start in range(0, len(at_median), BLOCK):
        wafer, changed = np.divmod(np.arange(start, min(start + BLOCK, len(at_median))), inputs)
        trials = features[wafer]
        trials[np.arange(len(trials)), changed] = 0  # the median, once encoded
        at_median[start : start + BLOCK] = head.finish(origin[wafer], head(trials)).u
    return np.asarray(u[:, None] / at_median.reshape(-1, inputs).clip(1e-30))


def unprecedented_in_words(
    encoder: Encoder, wafers: Wafers, x: Floats, faults: list[tuple[SensorFault, Bools]]
) -> pl.Series:
    """The first thing about each wafer that training never saw; null if there is none."""
    notes = [pl.lit(None, pl.String)]
    for name, is_new in encoder.new_context(wafers).items():
        value = pl.lit(wafers.column(name)).fill_null("(none)")
        notes.append(pl.when(pl.Series(is_new)).then(pl.lit(f"{name} ") + value + " is new to the model"))
    by_input = {
        " changed, and was constant in training": encoder.changed_constants(x),
        " has no reading, and always had one in training": encoder.new_gaps(x),
    }
    for text, applies in by_input.items():
        if applies.any():
            first_input = pl.lit(pl.Series(encoder.inputs).gather(applies.argmax(1)))
            notes.append(pl.when(pl.Series(np.any(applies, axis=1))).then(first_input + text))
    for fault, rows in faults:
        notes.append(pl.when(pl.Series(rows)).then(pl.lit(fault.note)))
    return wafers.ids.with_columns(note=pl.coalesce(notes))["note"]


def _highest(scores: Floats, above: float) -> tuple[Ints, Ints]:
    """Row and column of each row's few highest scores, highest first."""
    rows = np.flatnonzero((scores > above).any(1))
    best = np.argsort(-scores[rows], axis=1, kind="stable")[:, :_MOST_HINTS]
    which_row, place = np.nonzero(np.take_along_axis(scores[rows], best, 1) > above)
    return rows[which_row], best[which_row, place]


def _readings(encoder: Encoder, x: Floats, rows: Ints, inputs: Ints) -> pl.DataFrame:
    """One line for each pair of a row and an input."""
    readings = {
        "row": rows,
        "input": pl.Series(encoder.inputs, dtype=pl.String).gather(inputs),
        "value": x[rows, inputs],
        "low": encoder.low[inputs],
        "high": encoder.high[inputs],
    }
    return pl.DataFrame(readings, nan_to_null=True)


def _list_per_wafer(readings: pl.DataFrame, wafers: int) -> pl.Series:
    """Each wafer's readings as a list of structs; null where it has none."""
    lists = readings.group_by("row").agg(hints=pl.struct(pl.exclude("row")))
    places = repeated(None, pl.Int64(), wafers).scatter(lists["row"], np.arange(lists.height))
    return lists["hints"].gather(places)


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
            note = unprecedented_in_words(encoder, wafers, x, faults)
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
            unusual_inputs(encoder, x, levels, strangeness.furthest, scored),
            raises_u(self.model, wafers, x, table, np.flatnonzero(is_flagged & scored)),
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


_MOST_TIME_APART = timedelta(days=7)
# Less than this is no news, and would only make a borderline verdict flap.
_LEAST_MOVE = 0.5  # sigmas
_LEAST_FACTOR = 1.25  # on u


def _no_lots() -> pl.Series:
    return pl.Series("lot", [], pl.String)


@dataclass(frozen=True)
class Revisit:
    """The earlier lots to score again."""

    near: pl.Series = field(default_factory=_no_lots)  # a new result
    since: datetime | None = None  # a wafer from before this is of an older lot that had the same id
    judged_again: pl.Series = field(
        default_factory=_no_lots
    )  # their verdict may change with no new prediction

    @property
    def lots(self) -> pl.Series:
        return pl.concat([self.near, self.judged_again]).unique().sort()

    @property
    def has_wafer(self) -> pl.Expr:
        is_recent = (pl.col("time") >= pl.lit(self.since, pl.Datetime("us"))).fill_null(True)
        lot = pl.col("lot")
        return (lot.is_in(self.near.implode()) & is_recent) | lot.is_in(self.judged_again.implode())


def lots_near(
    news: list[pl.DataFrame], lot_means: pl.DataFrame, measured: pl.Series, profile: Profile
) -> Revisit:
    """The lots of `news`, which have new results, and those around them on the line and in each context."""
    if not any(lots.height for lots in news):
        return Revisit()
    lots = pl.concat(news)
    contexts = context_columns(profile).values()
    groupings = {f"by_{place}": pl.col(name).fill_null("") for place, name in enumerate(contexts)}
    groupings["line"] = pl.lit("")
    is_new = pl.col("lot").is_in(lots["lot"].implode())
    is_measured = is_new | pl.col("lot").is_in(measured.implode())
    rows = lot_means.select("lot", time=LAST, **groupings, is_new=is_new, is_measured=is_measured)
    near = [_near_along(rows.sort("time", "lot"), grouping) for grouping in groupings]
    return Revisit(
        pl.concat([lots["lot"], *near]).unique(), lots.select(pl.col("time").min() - _MOST_TIME_APART).item()
    )


def _near_along(rows: pl.DataFrame, grouping: str) -> pl.Series:
    """Within each value of one column, in the order of time."""
    rows = rows.with_columns(place=pl.col("is_measured").cum_sum().over(grouping).cast(pl.Int64))
    new = rows.filter("is_new").select(grouping, new_time="time", new_place="place")
    pairs = rows.join_asof(
        new, left_on="time", right_on="new_time", by=grouping, strategy="nearest", check_sortedness=False
    )
    is_close = (pl.col("place") - pl.col("new_place")).abs() <= LOTS_AHEAD
    is_recent = (pl.col("time") - pl.col("new_time")).abs() <= _MOST_TIME_APART
    return pairs.filter(is_close & is_recent)["lot"]


def revised(
    before: pl.DataFrame,
    now: pl.DataFrame,
    results: pl.DataFrame,
    has_results: pl.Series,
    scorer: WaferScorer,
) -> pl.DataFrame:
    """Those of some predictions that `now` changes, with the new ones. The three tables are row for row.

    `results` are those from before this run: a measurement that had one keeps its prediction. A lot that
    `has_results` in this run is predicted as if they had come with it, but not doubted for a slight change.
    """
    profile = scorer.calibration.profile
    has_moved = np.zeros(now.height, dtype=bool)
    turns_uncertain = has_moved.copy()
    kept = []
    for name in profile.measurements:
        old = MeasurementView(before, profile, name)
        new = MeasurementView(now, profile, name)
        is_open = ~results.select(old.columns.is_measured).to_series()
        has_shifted = site_rms(new.predicted - old.predicted) > _LEAST_MOVE * old.sigma
        has_other_u = np.maximum(new.u, old.u) > _LEAST_FACTOR * np.minimum(new.u, old.u)
        has_moved |= is_open.to_numpy() & (has_shifted | has_other_u)
        turns_uncertain |= (new.u > new.threshold) & ~(old.u > old.threshold)
        kept += [now[column].zip_with(is_open, before[column]) for column in columns_of(profile, name).issued]
    has_moved |= has_results.to_numpy() & ~turns_uncertain

    # Only trust clears a wafer that was unfamiliar. To another model, inputs may be missing that never were.
    unfamiliar = Reason.UNFAMILIAR.label()
    was_unfamiliar, is_unfamiliar = (each.select(has_label(unfamiliar)).to_series() for each in (before, now))
    is_own = before["model"] == now["model"]
    is_unfamiliar |= was_unfamiliar & now["note"].ne_missing(QUALIFIED)
    is_unfamiliar = is_unfamiliar.zip_with(is_own, was_unfamiliar)
    note = pl.coalesce(pl.when(is_own).then("note"), before["note"])

    table = now.with_columns(*kept, note.alias("note"))
    doubts = where_uncertain(table, profile) | {unfamiliar: is_unfamiliar.to_numpy()}
    others = before["reasons"].list.filter(~pl.element().is_in(list(doubts)))
    table = table.with_columns(reasons=labels_where(doubts, table.height).list.concat(others))
    table = table.filter(has_moved | (is_unfamiliar != was_unfamiliar).to_numpy())
    table = with_issued_risks(table, scorer.calibration)
    return table.with_columns(priorities(table, scorer.calibration))
