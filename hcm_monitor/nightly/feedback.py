"""Let recent measured errors set the width of tonight's intervals, and correct bias if that has helped."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from hcm_monitor.method import Floats, metrics
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile
from hcm_monitor.table import columns

WINDOW = 100  # measured wafers
_OWN_WIDTH = 60  # measured wafers that give a context a width of its own
_PRIOR = 5  # imagined wafers that say the calibration is right
_BIAS_WINDOW = 20


def groups(table: pl.DataFrame, profile: Profile) -> pl.Series:
    """Each wafer's combination of context values."""
    parts = (pl.col(name).fill_null("") for name in columns.context_columns(profile).values())
    return table.with_columns(group_=pl.concat_str(pl.lit(""), *parts, separator="\x1f"))["group_"]


@dataclass(frozen=True)
class Feedback:
    widen: float = 1.0
    widen_by_group: dict[str, float] = field(default_factory=dict)
    bias_by_group: dict[str, float] = field(default_factory=dict)
    corrects: bool = False

    def of(self, group: pl.Series) -> tuple[Floats, Floats, Floats]:
        """Per wafer: the factor on its interval, the correction on offer, and the one applied."""
        widen = group.replace_strict(
            self.widen_by_group, default=self.widen, return_dtype=pl.Float64
        ).to_numpy()
        offered = group.replace_strict(self.bias_by_group, default=0.0, return_dtype=pl.Float64).to_numpy()
        return widen, offered, offered * self.corrects


def sound_rows(recent: pl.DataFrame, target: Target) -> pl.DataFrame:
    """The wafers that were scored, and measured with a plausible result."""
    if target.classes:
        return recent.drop_nulls([f"{kind}_{target.columns[0]}" for kind in ("pred", "measured")])
    values = target.tame(columns.matrix(recent, "measured", target.columns))
    return recent.filter(
        ~np.isnan(metrics.site_mean(values - columns.matrix(recent, "pred", target.columns)))
    )


def learn(recent: pl.DataFrame, profile: Profile, name: str, target: Target) -> Feedback:
    """`recent` holds this model's measured predictions as issued, oldest first."""
    if target.classes or (recent := sound_rows(recent, target)).is_empty():
        return Feedback()
    measured, pred, upper = (
        columns.matrix(recent, kind, target.columns) for kind in ("measured", "pred", "upper")
    )
    ratio = np.abs(measured - pred) / ((upper - pred) / recent[f"widen_{name}"].to_numpy()[:, None] + 1e-30)
    level = metrics.site_mean(measured - pred) + recent[f"shift_{name}"].to_numpy()  # before any correction
    group, coverage = groups(recent, profile), profile.calibration.coverage
    members = {value: np.flatnonzero(group == value) for value in group.unique()}
    return Feedback(
        _width(ratio[-WINDOW:], coverage),
        {
            value: _width(ratio[rows[-WINDOW:]], coverage)
            for value, rows in members.items()
            if len(rows) >= _OWN_WIDTH
        },
        {
            value: float(np.median(last := level[rows[-_BIAS_WINDOW:]]) * len(last) / (len(last) + _PRIOR))
            for value, rows in members.items()
        },
        _has_helped(recent.tail(2 * WINDOW), level[-2 * WINDOW :], name),
    )


def _width(ratio: Floats, coverage: float) -> float:
    wafers = len(ratio)
    quantile = np.nanquantile(ratio, min(1.0, coverage * (1 + 1 / wafers)))
    # A few lucky wafers must not narrow an interval as fast as a few bad ones widen it.
    prior = _PRIOR if quantile > 1 else 10 * _PRIOR
    return float(np.clip(quantile, 0.5, 20) ** (wafers / (wafers + prior)))


def _has_helped(recent: pl.DataFrame, level: Floats, name: str) -> bool:
    """Would the corrections that were on offer when these were issued have lowered their errors?"""
    gain = np.abs(level) - np.abs(level - recent[f"offered_{name}"].to_numpy())
    by_lot = metrics.group_mean(gain, columns.lot_codes(recent))
    return bool(len(by_lot) >= 10 and by_lot.mean() > 2.5 * by_lot.std() / np.sqrt(len(by_lot) - 1))
