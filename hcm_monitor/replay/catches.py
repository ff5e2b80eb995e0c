"""Hold every replayed wafer against its true measurement, whether the replay measured it or not."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.logs import KEY, Wafers
from hcm_monitor.method import Bools
from hcm_monitor.model.targets import Target
from hcm_monitor.nightly.choosing import Budget, choose, shortlist
from hcm_monitor.profile import Profile
from hcm_monitor.replay.backtest import Accuracy, Curve
from hcm_monitor.replay.days import is_among, nightly_budgets
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.table.columns import measured_table
from hcm_monitor.table.quality import defined
from hcm_monitor.table.views import MeasurementView

SHARES = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0)
_LARGEST = 0.05  # the share of errors that count as large where there is no tolerance


def replayed_table(folder: Path, wafers: Wafers, profile: Profile) -> pl.DataFrame:
    """Each prediction as it was issued, beside the truth."""
    issued = scan_parquet(sorted(folder.glob("history/runs/*/predictions.parquet"))).collect()
    return issued.join(measured_table(wafers, profile), KEY, maintain_order="left")


@dataclass(frozen=True)
class _Plans:
    """Which wafers each way of sampling measures."""

    replayed: Bools
    ours: list[Bools]  # at each share
    fixed_slots: list[Bools]

    def curve(self, label: str, is_event: Bools) -> Curve:
        def caught(is_measured: Bools) -> float | None:
            return float(is_measured[is_event].mean()) if is_event.any() else None

        return Curve(
            label=label,
            events=int(is_event.sum()),
            caught=caught(self.replayed),
            ours=[caught(plan) for plan in self.ours],
            fixed_slots=[caught(plan) for plan in self.fixed_slots],
        )


def curves(table: pl.DataFrame, asked: pl.DataFrame, profile: Profile, shares: list[float]) -> list[Curve]:
    plans = _Plans(
        replayed=is_among(table, asked),
        ours=[_our_choice(table, share) for share in shares],
        fixed_slots=[_fixed_slots(table, share) for share in shares],
    )
    views = [MeasurementView(table, profile, name) for name in profile.measurements]
    found = [_large_errors(view, plans) for view in views]
    out_of_spec = [view.outside_spec(view.measured).any(1) for view in views if view.settings.spec]
    if out_of_spec:
        found.append(plans.curve("out-of-spec wafers", np.logical_or.reduce(out_of_spec)))
    return found


def _large_errors(view: MeasurementView, plans: _Plans) -> Curve:
    if view.kind.is_class:
        return plans.curve(f"{view.name}: wrong class", view.error > 0)
    if not np.isnan(view.tolerance).all():
        return plans.curve(f"{view.name}: errors over the tolerance", view.error > view.tolerance)
    measured_share = np.mean(~np.isnan(view.error))
    limit = np.quantile(np.nan_to_num(view.error), 1 - _LARGEST * measured_share)
    return plans.curve(f"{view.name}: the largest {_LARGEST:.0%} of errors", view.error > limit)


def _our_choice(table: pl.DataFrame, share: float) -> Bools:
    nights = table.partition_by("run", maintain_order=True)
    budgets = nightly_budgets([night.height for night in nights], share)
    chosen = [
        choose(shortlist(night, Budget(wafers)), night.height, Budget(wafers))
        for night, wafers in zip(nights, budgets, strict=True)
    ]
    return is_among(table, pl.concat(chosen))


def _fixed_slots(table: pl.DataFrame, share: float) -> Bools:
    """The same evenly spread slots of every lot: the first, the middle, the quarters and so on."""
    slot = table.select(pl.int_range(pl.len()).over("lot")).to_series().to_numpy()
    turn = (slot * (math.sqrt(5) - 1) / 2) % 1  # steps of the golden ratio fill a range evenly
    tie_break = np.random.default_rng(0).random(len(slot))
    place = np.argsort(np.lexsort((tie_break, turn)))
    return np.asarray(place < round(share * len(slot)))


def accuracies(table: pl.DataFrame, profile: Profile, targets: dict[str, Target]) -> dict[str, Accuracy]:
    found = {}
    for name, target in targets.items():
        view = target.sound_rows(MeasurementView(table, profile, name))
        if not len(view):
            continue
        covered = view.covered[~np.isnan(view.covered)]
        found[name] = Accuracy(
            error=defined(view.kind.overall_error(view.error)),
            coverage=float(covered.mean()) if len(covered) else None,
        )
    return found
