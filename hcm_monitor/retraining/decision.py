"""Whether a candidate may replace the model, and why.

Signs that a candidate which predicts well has learned a fault.

How far back to learn from, and which lots to hold out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.alerts.faults.signals import usual_error
from hcm_monitor.alerts.records import Alert
from hcm_monitor.calibration.record import CalibratedModel, Calibration
from hcm_monitor.evaluation.compare import Side
from hcm_monitor.evaluation.comparison import (
    Comparison,
    MeasurementFigures,
    as_share_right,
    change_in_words,
)
from hcm_monitor.model.outputs import unseen_table
from hcm_monitor.profile import Profile
from hcm_monitor.readers.names import some
from hcm_monitor.stats import Floats
from hcm_monitor.table.columns import columns_of, context_columns
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import Wafers

MOST_WORSE = 0.05
_GROWN = 1.2  # times the error at calibration
# Results on the wrong wafers add to the squared error, and a model that learns them removes up to half of
# that, by predicting less. One that learns a real change removes nearly all.
_MOST_LEFT = 1 / 3


@dataclass(frozen=True)
class Decision:
    promotes: bool
    reasons: list[str]


def decide(
    comparison: Comparison,
    calibration: Calibration,
    gains: list[str],
    news: list[str],
    known_objections: list[str],
) -> Decision:
    """`gains` are the measurements in which it is better, and `news` is what else it knows, in words."""
    found = comparison.overall.measurements
    objections = list(known_objections)
    for name, limits in calibration.measurements.items():
        if name not in found:
            objections.append(f"No held-out wafer has a sound result in {name}.")
        elif objection := _objection(name, found[name], limits.quality.error, name in comparison.classes):
            objections.append(objection)
    merits = [
        f"In {name}, the candidate's {_change(found[name], name in comparison.classes)}." for name in gains
    ]
    merits += news
    if not merits:
        return Decision(
            False, ["The candidate is clearly better in nothing, and knows nothing new.", *objections]
        )
    if objections:
        return Decision(False, [*objections, *merits])
    return Decision(
        True, [*merits, f"It is shown to be no more than {MOST_WORSE:.0%} worse in any measurement."]
    )


def _objection(name: str, found: MeasurementFigures, calibrated: float, is_class: bool) -> str | None:
    error = found.error
    power = 1 if is_class else 2
    usual = max(calibrated, 1 / found.wafers) if is_class else calibrated
    is_mostly_left = error.second**power - usual**power > _MOST_LEFT * (error.first**power - usual**power)
    if error.second > _GROWN * usual and is_mostly_left and not _is_chance(found, usual, is_class):
        times = error.second / max(usual, 1e-12)
        return (
            f"In {name} even the candidate errs {times:.1f} times as much as the model "
            "did at calibration. Check the gauges, and that each result is on its own wafer. "
            "If the line has changed, more lots will show it."
        )
    if error.high is None or error.high > 1 + MOST_WORSE:
        return (
            f"In {name} the candidate is not shown to be within {MOST_WORSE:.0%}: "
            f"its {_change(found, is_class)}."
        )
    if is_class and error.low is not None and error.low > 1:  # 5% of the wafers may be all of the scrap
        return f"In {name} the candidate makes clearly more mistakes: its {_change(found, is_class)}."
    return None


def _change(found: MeasurementFigures, is_class: bool) -> str:
    if is_class:
        return f"share right changes by {change_in_words(as_share_right(found.error))}"
    return f"error changes by {change_in_words(found.error)}"


def _is_chance(found: MeasurementFigures, usual: float, is_class: bool) -> bool:
    """A few more mistakes than expected are."""
    return is_class and (found.error.second - usual) ** 2 < 4 * usual / found.wafers


_SHRUNK = 2 / 3
_LEARNED_SHIFT = 1.5  # times the usual error; a shift holds lots from 2 on
_MOST_WAFERS = 5_000


def results_gone_quiet(current: Side, comparison: Comparison) -> Iterator[str]:
    """A gauge that loses its gain is easier to predict than the wafers ever were."""
    model = current.model
    for name, found in comparison.overall.measurements.items():
        if found.error.second >= _SHRUNK * model.calibration.measurements[name].quality.error:
            continue
        past = MeasurementView(model.saved.unseen(), model.profile, name)
        usual = _mean_moving_range(past.with_sound_labels())
        now = _mean_moving_range(current.view(name))
        if now < _SHRUNK * usual:
            yield (
                f"The latest results in {name} vary only {now / usual:.0%} as much as in training. "
                "Check the gauge. If the line has truly become steadier, "
                "give --since with the day on which it did."
            )


def _mean_moving_range(view: MeasurementView) -> float:
    """How far each result is from the next, on average, which a drift does not add to."""
    view = view.filter(view.columns.is_measured)
    if view.kind.is_class:
        steps = (view.measured_class != view.measured_class.shift()).drop_nulls().to_numpy()
    else:
        steps = np.abs(np.diff(view.measured, axis=0))
    steps = steps[~np.isnan(steps)]
    return float(steps.mean()) if len(steps) else np.nan


def learns_held_shift(
    alert: Alert, model: CalibratedModel, candidate: CalibratedModel, wafers: Wafers
) -> bool:
    """Whether it would end a hold that nobody has answered, by taking the shift for normal.

    A shift that came only from inputs which act in a new way leaves the older wafers' level as it was.
    """
    names = [name for name in alert.holds_for if name in model.profile.measurements]
    is_holding = bool(alert.id and alert.holds)
    return is_holding and any(_has_learned(name, alert, model, candidate, wafers) for name in names)


def _has_learned(
    name: str, alert: Alert, model: CalibratedModel, candidate: CalibratedModel, wafers: Wafers
) -> bool:
    is_earlier = (wafers.ids["time"] < alert.since).fill_null(False)
    is_earlier &= wafers.has_any(model.profile.targets(name))
    earlier = wafers.take(is_earlier.arg_true().tail(_MOST_WAFERS).cast(pl.Int64).to_numpy())
    if not len(earlier):
        return True
    network = candidate.saved.model
    table = unseen_table(network.knowing([network.known_from(earlier)]), earlier)
    residual = MeasurementView(table, candidate.profile, name).residual
    level = pl.DataFrame(residual, orient="row").fill_nan(None).median().fill_null(0).to_numpy()
    return bool(np.abs(level).max() >= _LEARNED_SHIFT * usual_error(model.calibration, name))


_FEWEST_HELD_OUT = 8  # measured lots
_MOST_HELD_OUT = 100
_HELD_OUT = 0.4  # of the lots that are new, or since a change
_FEWEST_EACH_SIDE = 12  # measured lots, of a change
_SURE = 4  # standard errors, for the largest of many steps
_LEAST_STEP = 1.15  # in error
_TINY = 1e-12


def changes_in(wafers: Wafers, model: CalibratedModel) -> dict[str, datetime]:
    """By measurement, when the model's errors took a step, up or down, if they did.

    Whatever makes older wafers unfit to learn from also changes how well they are predicted.
    """
    saved = model.saved
    profile = model.profile
    measured = wafers.where(wafers.has_any(profile.all_targets()) & wafers.ids["time"].is_not_null())
    table = unseen_table(saved.model.knowing([saved.model.known_from(measured)]), measured)
    key = ["lot", "wafer", "time"]
    learned = saved.unseen().join(table, key, how="semi")
    changes = {}
    for name in (name for name, each in profile.measurements.items() if each.columns):
        columns = columns_of(profile, name)
        before = learned.filter(columns.has_baseline)
        later = table.filter(columns.has_baseline).join(before, key, how="anti")
        lots = pl.concat(
            _squared_errors(MeasurementView(_of_known(each, model), profile, name))
            for each in (before, later)
        )
        lots = lots.group_by("lot").agg(pl.col("time").min(), pl.col("square").mean()).sort("time", "lot")
        squares = lots["square"].to_numpy()
        floor = max(float(squares.mean()), 1e-30) / 100 if len(squares) else 0
        if (place := _step_in(np.log(squares + floor) / 2)) is not None:
            changes[name] = lots["time"][place]
    for name in profile.measurements:
        if of_sources := [changes[source] for source in profile.sources(name) if source in changes]:
            changes[name] = max(of_sources)
    return changes


def _of_known(table: pl.DataFrame, model: CalibratedModel) -> pl.DataFrame:
    """A new product's errors say nothing against the older lots."""
    known = model.saved.model.encoder.context
    names = context_columns(model.profile)
    return table.filter(
        True, *(pl.col(names[name]).fill_null("").is_in(values) for name, values in known.items())
    )


def _squared_errors(view: MeasurementView) -> pl.DataFrame:
    """In units of u, so that a noisy segment which the model expects is no step."""
    error = view.error if view.kind.is_class else view.error / view.u.clip(min=_TINY)
    return view.table.select("lot", "time", square=pl.Series(error**2, dtype=pl.Float64))


def _step_in(values: Floats) -> int | None:
    """The place from which the mean is another, by the largest two-sample t."""
    count = len(values)
    places = np.arange(_FEWEST_EACH_SIDE, count - _FEWEST_EACH_SIDE + 1)
    if not len(places) or not np.ptp(values):
        return None
    before = np.cumsum(values - values.mean())[places - 1]
    weights = places * (count - places) / count
    explained = before**2 / weights
    best = int(explained.argmax())
    variance = (count * values.var() - explained[best]) / (count - 2)
    is_large = abs(before[best]) / weights[best] > np.log(_LEAST_STEP)
    return int(places[best]) if is_large and explained[best] > _SURE**2 * variance else None


def too_few_lots(wafers: Wafers, is_new: pl.Series, profile: Profile, since: datetime | None) -> list[str]:
    """Why no test is possible, if it is not."""
    counts = {
        name: wafers.ids["lot"].filter(is_new & wafers.has_any(profile.targets(name))).n_unique()
        for name in profile.measurements
    }
    lacking = [f"{name} has {count}" for name, count in counts.items() if count < _FEWEST_HELD_OUT]
    if not lacking:
        return []
    after = " and after --since" if since else ""
    reasons = [f"A test needs {_FEWEST_HELD_OUT} measured lots, new to the model{after}: {some(lacking)}."]
    if min(counts.values()) == 0 and max(counts.values()) >= _FEWEST_HELD_OUT:
        reasons.append("If a measurement is no longer taken, train a model without it.")
    return reasons


def held_out(wafers: Wafers, is_new: pl.Series, changes: dict[str, datetime], profile: Profile) -> pl.Series:
    """The latest new lots. Of a measurement that is seldom taken, also earlier lots that have it."""
    lots = wafers.ids.select("time", start=pl.col("row").min().over("lot"))
    latest = []
    for name in profile.measurements:
        new = lots.filter(is_new & wafers.has_any(profile.targets(name))).unique("start", maintain_order=True)
        since_change = new.filter(pl.col("time") >= max(changes.values())).height if changes else new.height
        count = int(np.clip(_HELD_OUT * since_change, _FEWEST_HELD_OUT, _MOST_HELD_OUT))
        latest.append(new["start"].sort().tail(count))
    first: int = max(starts[0] for starts in latest)
    return is_new & ((lots["start"] >= first) | lots["start"].is_in(pl.concat(latest).implode()))
