"""Hold every replayed wafer against its true measurement, whether the replay measured it or not."""

import numpy as np
import polars as pl

from hcm_monitor.backtesting.peers import fixed_slots
from hcm_monitor.backtesting.record import Accuracy, Caught
from hcm_monitor.logs import KEY, Wafers
from hcm_monitor.method import Bools
from hcm_monitor.profile import Profile, exceeds
from hcm_monitor.table.columns import measured_table
from hcm_monitor.table.quality import defined
from hcm_monitor.table.views import MeasurementView

_LARGEST = 0.05  # the share of errors that count as large where there is no tolerance


def replayed_table(issued: pl.DataFrame, wafers: Wafers, profile: Profile) -> pl.DataFrame:
    """Each prediction as it was issued, beside the truth, in the order of time."""
    return issued.join(measured_table(wafers, profile), KEY).sort("time", *KEY)


def large_errors(table: pl.DataFrame, profile: Profile, is_measured: Bools) -> list[Caught]:
    in_fixed_slots = fixed_slots(table, float(is_measured.mean()))
    found = []
    for name in profile.measurements:
        label, is_large = _large_errors(MeasurementView(table, profile, name))
        ours, theirs = (
            float(each[is_large].mean()) if is_large.any() else None for each in (is_measured, in_fixed_slots)
        )
        found.append(Caught(label=label, events=int(is_large.sum()), ours=ours, fixed_slots=theirs))
    return found


def _large_errors(view: MeasurementView) -> tuple[str, Bools]:
    """With words for what counts as large."""
    if view.kind.is_class:
        return f"{view.name}: wrong class", view.error > 0
    if not np.isnan(view.tolerance).all():
        return f"{view.name}: errors over the tolerance", exceeds(view.error, view.tolerance)
    measured_share = np.mean(~np.isnan(view.error))
    limit = np.quantile(np.nan_to_num(view.error), 1 - _LARGEST * measured_share)
    return f"{view.name}: the largest {_LARGEST:.0%} of errors", view.error > limit


def accuracy_of(view: MeasurementView, ewma_error: float | None) -> Accuracy:
    covered = view.covered[~np.isnan(view.covered)]
    return Accuracy(
        error=defined(view.kind.overall_error(view.error)),
        coverage=float(covered.mean()) if len(covered) else None,
        ewma_error=ewma_error,
    )
