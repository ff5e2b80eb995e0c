"""How well a score ranks errors. A figure that is undefined for the data is NaN."""

import numpy as np

from hcm_monitor.method import Floats, Ints


def site_rms(residual: Floats) -> Floats:
    """(wafers, sites) to (wafers,), over the sites present; NaN if there are none."""
    present = ~np.isnan(residual)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(np.sqrt(np.square(np.where(present, residual, 0)).sum(1) / present.sum(1)))


def site_mean(values: Floats) -> Floats:
    """(wafers, sites) to (wafers,), over the sites present; NaN if there are none."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(values, axis=1) / (~np.isnan(values)).sum(1))


def group_mean(values: Floats, group: Ints) -> Floats:
    """The mean of each group, for groups numbered from 0 without gaps."""
    return np.bincount(group, values) / np.bincount(group)


def ranks(values: Floats) -> Floats:
    """Ranks from 1; ties share their mean."""
    _, position, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[position])


def pearson(a: Floats, b: Floats) -> float:
    if len(a) < 3 or np.ptp(a) == 0 or np.ptp(b) == 0:
        return float("nan")
    return float(np.corrcoef(a, b)[0, 1])


def spearman(a: Floats, b: Floats) -> float:
    return pearson(ranks(a), ranks(b))


def _sorted_by(u: Floats, error: Floats) -> Floats:
    """Errors by rising u. Ties share their mean, so that row order cannot flatter a constant u."""
    _, position, counts = np.unique(u, return_inverse=True, return_counts=True)
    return np.repeat(group_mean(error, position), counts)


def error_caught(u: Floats, error: Floats, share: float) -> float:
    """The share of all error that lies in the `share` of wafers with the highest u."""
    total = np.concatenate([[0], np.cumsum(_sorted_by(u, error)[::-1])])
    if total[-1] == 0:
        return float("nan")
    return float(np.interp(share * len(u), np.arange(len(total)), total) / total[-1])
