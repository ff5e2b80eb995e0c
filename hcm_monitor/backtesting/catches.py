"""Hold every replayed wafer against its true measurement, whether the replay measured it or not."""

import numpy as np
import polars as pl

from hcm_monitor.backtesting.plans import Plans
from hcm_monitor.backtesting.record import Accuracy, Curve
from hcm_monitor.logs import KEY, Wafers
from hcm_monitor.method import Bools
from hcm_monitor.profile import Profile, exceeds
from hcm_monitor.scoring.verdicts import out_of_spec
from hcm_monitor.table.columns import measured_table
from hcm_monitor.table.quality import defined
from hcm_monitor.table.views import MeasurementView

_LARGEST = 0.05  # the share of errors that count as large where there is no tolerance


def replayed_table(issued: pl.DataFrame, wafers: Wafers, profile: Profile) -> pl.DataFrame:
    """Each prediction as it was issued, beside the truth."""
    return issued.join(measured_table(wafers, profile), KEY, maintain_order="left")


def large_errors(table: pl.DataFrame, profile: Profile) -> dict[str, Bools]:
    """In each measurement, under words for what counts as large."""
    return dict(_large_errors(MeasurementView(table, profile, name)) for name in profile.measurements)


def _large_errors(view: MeasurementView) -> tuple[str, Bools]:
    if view.kind.is_class:
        return f"{view.name}: wrong class", view.error > 0
    if not np.isnan(view.tolerance).all():
        return f"{view.name}: errors over the tolerance", exceeds(view.error, view.tolerance)
    measured_share = np.mean(~np.isnan(view.error))
    limit = np.quantile(np.nan_to_num(view.error), 1 - _LARGEST * measured_share)
    return f"{view.name}: the largest {_LARGEST:.0%} of errors", view.error > limit


def curves(table: pl.DataFrame, profile: Profile, plans: Plans, share: float) -> list[Curve]:
    """`share` is that of the replay."""
    events = large_errors(table, profile)
    if (is_out := out_of_spec(table, profile)) is not None:
        events["out-of-spec wafers"] = is_out
    return [_curve(label, is_event, plans, share) for label, is_event in events.items()]


def _curve(label: str, is_event: Bools, plans: Plans, share: float) -> Curve:
    def caught(is_measured: Bools) -> float | None:
        return float(is_measured[is_event].mean()) if is_event.any() else None

    ours = [caught(plan) for plan in plans.ours]
    return Curve(
        label=label,
        events=int(is_event.sum()),
        caught=ours[plans.shares.index(share)],
        ours=ours,
        fixed_slots=[caught(plan) for plan in plans.fixed_slots],
    )


def accuracy_of(view: MeasurementView, ewma_error: float | None) -> Accuracy:
    covered = view.covered[~np.isnan(view.covered)]
    return Accuracy(
        error=defined(view.kind.overall_error(view.error)),
        coverage=float(covered.mean()) if len(covered) else None,
        ewma_error=ewma_error,
    )
