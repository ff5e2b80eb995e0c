"""Figures of uncertainty that only the benchmarks report."""

import numpy as np

from hcm_monitor.method.metrics import group_mean


def aurc(u, error):
    """Mean error of the wafers kept, averaged over every share flagged."""
    # Ties share their mean error, so that row order cannot flatter a constant u.
    _, position, counts = np.unique(u, return_inverse=True, return_counts=True)
    by_rising_u = np.repeat(group_mean(error, position), counts)
    kept = np.arange(1, len(u) + 1)
    return float(np.mean(np.cumsum(by_rising_u) / kept))


def calibration_error(sigma, error, bins=10):
    """Mean gap between RMS sigma and RMS error over equal bins of sigma, relative to the RMSE."""
    parts = np.array_split(np.argsort(sigma), min(bins, len(sigma)))
    gaps = [_rms(sigma[part]) - _rms(error[part]) for part in parts]
    return float(np.mean(np.abs(gaps)) / _rms(error))


def fpr_at_95_tpr(score, positive):
    """The share of negatives flagged by the highest threshold that flags over 95% of the positives."""
    threshold = np.quantile(score[positive], 0.05, method="lower")
    return float(np.mean(score[~positive] >= threshold))


def _rms(values):
    return np.sqrt(np.mean(values**2))
