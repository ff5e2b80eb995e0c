"""How far back to learn from, and which lots to hold out."""

from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.logs import Wafers
from hcm_monitor.logs.names import some
from hcm_monitor.method import Floats
from hcm_monitor.model.outputs import unseen_table
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import columns_of, context_columns
from hcm_monitor.table.views import MeasurementView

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
