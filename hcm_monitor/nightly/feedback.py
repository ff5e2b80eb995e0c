"""Let recent measured errors set the width of tonight's intervals, and correct bias if that has helped."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.calibration.restating import is_current, is_restatable, restated_half_width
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
    latest: MeasurementView | None = None  # the measured wafers that set the widths, oldest first
    bias_by_group: dict[str, float] = field(default_factory=dict)
    corrects: bool = False

    def for_groups(self, groups: pl.Series, calibration: Calibration) -> Adjustment:
        widen = np.ones(len(groups)) if self.latest is None else _widths(self.latest, groups, calibration)
        bias = groups.replace_strict(self.bias_by_group, default=0.0, return_dtype=pl.Float64).to_numpy()
        return Adjustment(widen, offered=bias, shift=bias if self.corrects else np.zeros_like(bias))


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
    level = metrics.site_mean(view.residual) + view.shift  # without the correction of its own night

    groups = context_groups(view.table, view.profile)
    sets_width = np.zeros(len(view), dtype=bool)
    bias_by_group = {}
    for group in groups.unique():
        rows = np.flatnonzero(groups == group)
        bias_by_group[group] = _bias(level[rows[-_BIAS_WINDOW:]])
        sets_width[rows[-_WIDTH_WINDOW:]] = True
    return Feedback(view.filter(sets_width), bias_by_group, corrects=_has_helped(view, level))


def _widths(latest: MeasurementView, groups: pl.Series, calibration: Calibration) -> Floats:
    """For each of `groups`, the factor by which today's intervals would have covered the latest wafers."""
    past = latest.filter(is_current(is_restatable(latest), calibration))
    if not len(past):
        return np.ones(len(groups))
    half_width = restated_half_width(past, calibration.measurements[past.name])
    error_ratio = np.abs(past.residual) / (half_width + 1e-30)

    coverage = calibration.profile.calibration.coverage
    past_groups = context_groups(past.table, past.profile)
    own = {}
    for group in groups.unique():
        rows = np.flatnonzero(past_groups == group)
        if len(rows) >= _OWN_WIDTH:
            own[group] = _width(error_ratio[rows], coverage)
    shared = _width(error_ratio[-_WIDTH_WINDOW:], coverage)
    return groups.replace_strict(own, default=shared, return_dtype=pl.Float64).to_numpy()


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
