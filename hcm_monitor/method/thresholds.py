"""Thresholds that keep a promise about lots."""

import math

import numpy as np

from hcm_monitor.method import Floats, Ints

_MANY_LOTS = 100  # from here on, one lot hardly moves the common scale


def needed(level: float) -> int:
    """The fewest calibration values that support a promise at `level`: 19 for 0.95."""
    return math.ceil(level / (1 - level) - 1e-9)


def conformal_quantile(values: Floats, level: float) -> float:
    """A new value stays at or below this with probability `level`; the largest if there are too few."""
    rank = min(math.ceil((len(values) + 1) * level - 1e-9), len(values))
    return float(np.partition(values, rank - 1)[rank - 1])


def lot_maxima(values: Floats, lot: Ints) -> Floats:
    """The worst value of each lot, for lots numbered from 0. NaN is passed over."""
    worst = np.full((lot.max() + 1, *values.shape[1:]), np.nan)
    np.fmax.at(worst, lot, values)
    return worst


def _common_scale(logs: Floats) -> tuple[Floats, Floats]:
    middle = np.median(logs, axis=0)
    return middle, np.maximum(np.quantile(logs, 0.9, axis=0) - middle, 0.02)


def joint_limits(worst: Floats, level: float) -> tuple[Floats, Floats]:
    """One limit per column of `worst` (lots, scores), so that `level` of new lots pass them all.

    The scores are first put on one scale, so that no one of them uses up the whole allowance.
    Also returns each lot's joint score, whose highest values set the limits.
    """
    logs = np.log(worst.clip(1e-30))
    middle, spread = _common_scale(logs)
    joint = ((logs - middle) / spread).max(1)
    if 1 < len(logs) < _MANY_LOTS:
        # A new lot has no say in the scale, so nor may these. The cap is for a handful of lots,
        # whose scale without one of them is too unsteady to trust.
        others = (_common_scale(np.delete(logs, i, axis=0)) for i in range(len(logs)))
        unseen = [((own - centre) / unit).max() for own, (centre, unit) in zip(logs, others, strict=True)]
        joint = np.clip(unseen, joint, np.maximum(joint, 1.5 * joint))
    limits = np.exp(middle + spread * conformal_quantile(joint, level))
    return limits * (1 + 1e-6), joint  # rounding must not flag the very lot that set a limit
