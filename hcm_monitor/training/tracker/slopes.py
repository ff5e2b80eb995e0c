"""Fit the tracked head to replays, so that u and the intervals are honest however metrology arrives."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from hcm_monitor.method import Floats
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.method.thresholds import lot_maxima
from hcm_monitor.method.tracking.estimate import Estimate, Evidence
from hcm_monitor.method.tracking.head import LEAST_HEADROOM, USUAL_SLOPES, Clues, TrackedHead, clues_of
from hcm_monitor.training.tracker.replays import Replay

_RIDGE = 0.01  # towards the usual slopes
_U_FLOOR = 0.25  # of the median u
_WILDEST = 10  # times the usual error: one wafer must not set a slope
_MOST_SITES = 16
_SMOOTHING = 0.05  # of the quantile's loss, in logs
_QUANTILE_WEIGHT = 4  # makes that loss about as steep as u's, so that one ridge suits both
_HIGH_LOTS = 0.98  # about where one score's limit lies, when several share the usual percentile
_TINY = 1e-9

Loss = Callable[[Floats], tuple[Floats, Floats]]  # from log factors to each wafer's loss and its slope


@dataclass(frozen=True)
class Scored:
    """The measured wafers of training, out of sample."""

    evidence: Evidence
    u: Floats
    half_width: Floats  # (wafers, sites) in typical sigmas
    coverage: float


def fit_tracked_head(scored: Scored, replays: list[Replay], estimates: list[Estimate]) -> TrackedHead:
    places = scored.evidence.places
    rows = np.concatenate([replay.rows for replay in replays])
    each = [clues_of(found, places.noise[r.rows]) for r, found in zip(replays, estimates, strict=True)]
    clues = Clues(np.vstack([one.values for one in each]), np.concatenate([one.sure for one in each]))
    frozen = scored.evidence.errors[rows]
    tracked = frozen - np.vstack([found.shift for found in estimates])

    u = np.maximum(scored.u, _U_FLOOR * np.median(scored.u) + _TINY)[rows]
    u_slopes = _slopes(clues, _mean_loss(site_rms(tracked) / u, site_rms(frozen) / u))

    sites = slice(None, None, 1 + frozen.shape[1] // _MOST_SITES)
    half_width = scored.half_width[rows, sites] + _TINY
    ratios = [np.abs(errors[:, sites]) / half_width for errors in (tracked, frozen)]
    width_slopes = _slopes(clues, _quantile_loss(ratios[0], ratios[1], scored.coverage))

    sizes = [len(replay.rows) for replay in replays]
    is_late = np.repeat([replay.is_late for replay in replays], sizes)
    which_replay = np.repeat(np.arange(len(replays)), sizes)
    lot = np.unique([which_replay, places.lot[rows]], axis=1, return_inverse=True)[1]
    both = np.column_stack([u * clues.factor(u_slopes), u])
    highs = [
        np.nanquantile(lot_maxima(both[is_late == late], lot[is_late == late]), _HIGH_LOTS, axis=0)
        for late in np.unique(is_late)
    ]
    return TrackedHead(
        u_slopes, width_slopes, headroom=max(LEAST_HEADROOM, *(float(a / b) for a, b in highs))
    )


def _mean_loss(tracked: Floats, frozen: Floats) -> Loss:
    """Least where the factor is the mean of `tracked`, in units in which that of `frozen` is 1."""
    wildest = _WILDEST * np.median(frozen) + _TINY
    ratio = tracked.clip(max=wildest) / (frozen.clip(max=wildest).mean() + _TINY)

    def loss(log_factor: Floats) -> tuple[Floats, Floats]:
        left = ratio * np.exp(-log_factor.clip(-20))
        return left + log_factor, 1 - left

    return loss


def _quantile_loss(tracked: Floats, frozen: Floats, coverage: float) -> Loss:
    """The same for a quantile. Both are (wafers, sites)."""
    log_ratio = np.log(tracked + _TINY) - np.log(np.quantile(frozen, coverage) + _TINY)

    def loss(log_factor: Floats) -> tuple[Floats, Floats]:
        over = (log_ratio - log_factor[:, None]) / _SMOOTHING
        value = _SMOOTHING * np.logaddexp(0, over).mean(1) + (1 - coverage) * log_factor
        return _QUANTILE_WEIGHT * value, _QUANTILE_WEIGHT * (1 - coverage - expit(over).mean(1))

    return loss


def _slopes(clues: Clues, loss: Loss) -> Floats:
    def total(slopes: Floats) -> tuple[float, Floats]:
        values, gradients = loss(clues.log_factor(slopes))
        away = slopes - USUAL_SLOPES
        value = values.mean() + _RIDGE * away @ away
        return float(value), gradients @ clues.values / len(values) + 2 * _RIDGE * away

    return np.asarray(minimize(total, USUAL_SLOPES, jac=True, method="L-BFGS-B").x)
