"""Figures of errors: their means, and how well a score ranks them. An undefined figure is NaN."""

import numpy as np

from hcm_monitor.stats import Floats, Ints

_FEWEST_TO_CORRELATE = 3  # two points always lie on a line


def site_rms(residual: Floats) -> Floats:
    """Take each wafer's RMS over the sites that it has: (wafers, sites) to (wafers,)."""
    present = ~np.isnan(residual)
    with np.errstate(invalid="ignore", over="ignore"):
        squares = np.square(np.where(present, residual, 0))
        mean_square = squares.sum(1) / present.sum(1)
        return np.asarray(np.sqrt(mean_square))


def site_mean(values: Floats) -> Floats:
    """Take each wafer's mean over the sites that it has: (wafers, sites) to (wafers,)."""
    present = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(values, axis=1) / present.sum(1))


def group_mean(values: Floats, group: Ints) -> Floats:
    """Take the mean of each group, for groups numbered from 0 without gaps."""
    return np.bincount(group, values) / np.bincount(group)


def ranks(values: Floats) -> Floats:
    """Rank values from 1; ties share their mean."""
    _, position, counts = np.unique(values, return_inverse=True, return_counts=True)
    mean_rank = np.cumsum(counts) - (counts - 1) / 2  # of each distinct value
    return np.asarray(mean_rank[position])


def pearson(a: Floats, b: Floats) -> float:
    if len(a) < _FEWEST_TO_CORRELATE or np.ptp(a) == 0 or np.ptp(b) == 0:
        return float("nan")
    return float(np.corrcoef(a, b)[0, 1])


def spearman(a: Floats, b: Floats) -> float:
    return pearson(ranks(a), ranks(b))


def _sorted_by(u: Floats, error: Floats) -> Floats:
    """Sort errors by rising u. Ties share their mean, so that row order cannot flatter a constant u."""
    _, position, counts = np.unique(u, return_inverse=True, return_counts=True)
    return np.repeat(group_mean(error, position), counts)


def error_caught(u: Floats, error: Floats, share: float) -> float:
    """Give the share of all error that lies in the `share` of wafers with the highest u."""
    by_falling_u = _sorted_by(u, error)[::-1]
    running = np.concatenate([[0], np.cumsum(by_falling_u)])  # the error in the first 0, 1, ... wafers
    total = running[-1]
    if total == 0:
        return float("nan")
    caught = np.interp(share * len(u), np.arange(len(running)), running)
    return float(caught / total)


def aurc(u: Floats, error: Floats) -> float:
    """Give the mean error of the wafers kept, averaged over every share that u could flag."""
    kept = np.arange(1, len(u) + 1)
    return float(np.mean(np.cumsum(_sorted_by(u, error)) / kept))
