"""Signs that a candidate which predicts well has learned a fault."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from hcm_monitor.alerts.faults.result_signal import usual_error
from hcm_monitor.alerts.records import Alert
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.evaluation.comparison import Comparison
from hcm_monitor.evaluation.pairing import Side
from hcm_monitor.logs import Wafers
from hcm_monitor.model.outputs import unseen_table
from hcm_monitor.table.views import MeasurementView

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
