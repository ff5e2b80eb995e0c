"""Figures of uncertainty that only the benchmarks report."""

import numpy as np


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
