"""Thresholds that keep a promise about lots."""

import math

import numpy as np

from hcm_monitor.method import Floats, Ints

_MANY_LOTS = 100  # from here on, one lot hardly moves the common scale
_UPPER_QUANTILE = 0.9  # the common scale's unit is the distance from the median to here
_LEAST_SPREAD = 0.02  # in logs; keeps that unit above zero for a score that hardly varies
_MOST_GROWTH = 1.5  # with a handful of lots, the scale without one of them is too unsteady to trust
_TINY = 1e-30  # keeps the log of a zero score finite
_CEILING_SLACK = 1e-9  # rounding must not lift a whole number to the next
_LIMIT_SLACK = 1e-6  # rounding must not flag the very lot that set a limit


def needed(level: float) -> int:
    """The fewest calibration values that support a promise at `level`: 19 for 0.95."""
    return math.ceil(level / (1 - level) - _CEILING_SLACK)


def conformal_quantile(values: Floats, level: float) -> float:
    """A new value stays at or below this with probability `level`; the largest if there are too few."""
    rank = math.ceil((len(values) + 1) * level - _CEILING_SLACK)
    rank = min(rank, len(values))
    return float(np.partition(values, rank - 1)[rank - 1])


def lot_maxima(values: Floats, lot: Ints) -> Floats:
    """The worst value of each lot, for lots numbered from 0. NaN is passed over."""
    worst = np.full((lot.max() + 1, *values.shape[1:]), np.nan)
    np.fmax.at(worst, lot, values)
    return worst


def _common_scale(logs: Floats) -> tuple[Floats, Floats]:
    middle = np.median(logs, axis=0)
    upper = np.quantile(logs, _UPPER_QUANTILE, axis=0)
    spread = np.maximum(upper - middle, _LEAST_SPREAD)
    return middle, spread


def _joint_as_if_new(logs: Floats) -> Floats:
    """Each lot's joint score on the scale of all the others."""
    joint = np.empty(len(logs), logs.dtype)
    for lot, own in enumerate(logs):
        middle, spread = _common_scale(np.delete(logs, lot, axis=0))
        scaled = (own - middle) / spread
        joint[lot] = scaled.max()
    return joint


def joint_limits(worst: Floats, level: float) -> tuple[Floats, Floats]:
    """One limit per column of `worst` (lots, scores), so that `level` of new lots pass them all.

    The scores are first put on one scale, so that no one of them uses up the whole allowance.
    Also returns each lot's joint score, whose highest values set the limits.
    """
    logs = np.log(worst.clip(_TINY))
    middle, spread = _common_scale(logs)
    scaled = (logs - middle) / spread
    joint = scaled.max(1)  # (lots,)
    if 1 < len(logs) < _MANY_LOTS:
        # A new lot has no say in the scale, so nor may these.
        unseen = _joint_as_if_new(logs)
        cap = np.maximum(joint, _MOST_GROWTH * joint)  # a joint score may be negative
        joint = np.clip(unseen, joint, cap)
    limits = np.exp(middle + spread * conformal_quantile(joint, level))
    return limits * (1 + _LIMIT_SLACK), joint
