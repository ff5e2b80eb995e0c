"""Let recent measured errors set the width of tonight's intervals, and correct bias if that has helped."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from hcm_monitor.method import Floats, metrics
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import context_columns, lot_codes
from hcm_monitor.table.views import MeasurementView

_WIDTH_WINDOW = 100  # measured wafers
_BIAS_WINDOW = 20
_TRIAL_WINDOW = 200  # on which the corrections must have helped
_OWN_WIDTH = 60  # measured wafers that give a context a width of its own
_PRIOR = 5  # imagined wafers that say the calibration is right
_NARROWEST = 0.5
_WIDEST = 20
_TRIAL_LOTS = 10
_SURE = 2.5  # standard errors


@dataclass(frozen=True)
class Adjustment:
    """For each wafer."""

    widen: Floats  # the factor on its interval
    offered: Floats  # the correction for bias
    shift: Floats  # the same if corrections are applied, or else 0


@dataclass(frozen=True)
class Feedback:
    widen: float = 1.0
    widen_by_group: dict[str, float] = field(default_factory=dict)
    bias_by_group: dict[str, float] = field(default_factory=dict)
    corrects: bool = False

    def for_groups(self, groups: pl.Series) -> Adjustment:
        widen = groups.replace_strict(self.widen_by_group, default=self.widen, return_dtype=pl.Float64)
        bias = groups.replace_strict(self.bias_by_group, default=0.0, return_dtype=pl.Float64).to_numpy()
        return Adjustment(
            widen.to_numpy(), offered=bias, shift=bias if self.corrects else np.zeros_like(bias)
        )


def context_groups(table: pl.DataFrame, profile: Profile) -> pl.Series:
    """Each wafer's combination of context values."""
    values = [pl.col(name).fill_null("") for name in context_columns(profile).values()]
    start = pl.repeat("", pl.len())  # so that there is a group without any context too
    return table.select(pl.concat_str(start, *values, separator="\x1f")).to_series()


def learn_feedback(recent: MeasurementView, target: Target) -> Feedback:
    """`recent` holds this model's measured predictions as issued, oldest first."""
    view = target.sound_rows(recent)
    if view.kind.is_class or not len(view):
        return Feedback()
    # Both as they would have been without the feedback of their own night.
    calibrated_half_width = view.half_width / view.widen[:, None]
    error_ratio = np.abs(view.residual) / (calibrated_half_width + 1e-30)
    level = metrics.site_mean(view.residual) + view.shift

    coverage = view.profile.calibration.coverage
    groups = context_groups(view.table, view.profile)
    widen_by_group = {}
    bias_by_group = {}
    for group in groups.unique():
        rows = np.flatnonzero(groups == group)
        bias_by_group[group] = _bias(level[rows[-_BIAS_WINDOW:]])
        if len(rows) >= _OWN_WIDTH:
            widen_by_group[group] = _width(error_ratio[rows[-_WIDTH_WINDOW:]], coverage)
    return Feedback(
        widen=_width(error_ratio[-_WIDTH_WINDOW:], coverage),
        widen_by_group=widen_by_group,
        bias_by_group=bias_by_group,
        corrects=_has_helped(view, level),
    )


def _bias(level: Floats) -> float:
    return float(np.median(level) * len(level) / (len(level) + _PRIOR))


def _width(error_ratio: Floats, coverage: float) -> float:
    wafers = len(error_ratio)
    needed = np.nanquantile(error_ratio, min(1.0, coverage * (1 + 1 / wafers)))
    # A few lucky wafers must not narrow an interval as fast as a few bad ones widen it.
    prior = _PRIOR if needed > 1 else 10 * _PRIOR
    trust = wafers / (wafers + prior)
    return float(np.clip(needed, _NARROWEST, _WIDEST) ** trust)


def _has_helped(view: MeasurementView, level: Floats) -> bool:
    """Would the corrections that were on offer when these were issued have lowered their errors?"""
    gain = np.abs(level) - np.abs(level - view.offered)
    by_lot = metrics.group_mean(gain[-_TRIAL_WINDOW:], lot_codes(view.table.tail(_TRIAL_WINDOW)))
    if len(by_lot) < _TRIAL_LOTS:
        return False
    standard_error = by_lot.std() / np.sqrt(len(by_lot) - 1)
    return bool(by_lot.mean() > _SURE * standard_error)
