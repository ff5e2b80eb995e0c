"""What is usual for a wafer before any sensor is read: the offsets of its context, and a fair baseline."""

import numpy as np
from scipy import sparse

from hcm_monitor.method import Floats, Ints
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.model.baseline import Baseline, setting_marks

_ROUNDS = 12  # at most
_SETTLED = 0.05  # a change in the penalties that no prediction shows
_PENALTY_RANGE = (1e-6, 1e6)  # the levels of two contexts are collinear, so some penalty must stay
_FILL_ROUNDS = 3  # missing sites pull the first estimate towards zero
_MOST_VALUES = 12  # an input with more is a sensor, and not a setting such as a chamber's number
_MOST_SETTINGS = 3  # a baseline with more would not be simple
_LEAST_GAIN = 0.1  # of the variance that is left, for a setting to join the baseline
_TRIED_SETTINGS = 5  # those that explain most on their own


def fit_usual(y: Floats, contexts: list[Floats], lot: Ints) -> tuple[Floats, Floats]:
    """The mean of each site, and each level's offset from it. `contexts` are one-hot, one for each column.

    An offset is shrunk by how much of it the luck of its lots could explain.
    """
    is_present = ~np.isnan(y)
    mean = np.nansum(y, axis=0) / np.maximum(is_present.sum(0), 1)
    mean[~is_present.any(0)] = np.nanmean(y)
    if not contexts:
        return mean, np.zeros((0, y.shape[1]))

    rows = is_present.any(1)
    levels = np.hstack(contexts)[rows].astype(float)
    column = np.repeat(np.arange(len(contexts)), [context.shape[1] for context in contexts])
    cell_means = _cell_averager([lot[rows], *(context[rows].argmax(1) for context in contexts)])
    offsets: Floats = np.zeros((levels.shape[1], y.shape[1]))
    for _ in range(1 if is_present[rows].all() else _FILL_ROUNDS):
        departure = np.where(is_present[rows], y[rows] - mean, levels @ offsets)
        offsets = _shrunk_offsets(cell_means @ departure, cell_means @ levels, column)
    return mean, offsets


def _cell_averager(keys: list[Ints]) -> sparse.csr_array:
    """(cells, wafers). Wafers of one lot and context share their luck, so together they count once."""
    cell = np.zeros(len(keys[0]), dtype=np.intp)
    for key in keys:
        cell = np.unique(cell * (key.max() + 1) + key, return_inverse=True)[1]
    return sparse.csr_array((1 / np.bincount(cell)[cell], (cell, np.arange(len(cell)))))


def _shrunk_offsets(y: Floats, levels: Floats, column: Ints) -> Floats:
    """Ridge regression with a penalty for each context column, set by MacKay's evidence updates."""
    gram = levels.T @ levels
    totals = levels.T @ y
    squares = float(np.square(y).sum())
    penalty = np.ones(len(column))
    for _ in range(_ROUNDS):
        inverse = np.linalg.inv(gram + np.diag(penalty))
        offsets = inverse @ totals
        freedom = np.bincount(column, 1 - penalty * np.diag(inverse)).clip(1e-9)  # that each column uses up
        left = squares - np.sum(offsets * (2 * totals - gram @ offsets))
        luck = max(left, 0) / max(len(y) - freedom.sum(), 1e-9)
        spread = np.bincount(column, np.square(offsets).sum(1)) / freedom
        before = penalty
        penalty = (luck / spread.clip(1e-300)).clip(*_PENALTY_RANGE)[column]
        if np.allclose(penalty, before, rtol=_SETTLED):
            break
    return np.asarray(np.linalg.solve(gram + np.diag(penalty), totals))


def few_valued(x: Floats) -> dict[int, Floats]:
    """The values of each input that looks like a setting."""
    values = {i: np.unique(column[~np.isnan(column)]) for i, column in enumerate(x.T)}
    return {i: found for i, found in values.items() if 1 < len(found) <= _MOST_VALUES}


def fit_baseline(
    y: Floats, x: Floats, contexts: list[Floats], lot: Ints, settings: dict[int, Floats]
) -> Baseline:
    """Means by context, and by those of the `settings` among the inputs `x` that explain much more."""
    levels = np.hstack([np.empty((len(y), 0), dtype=np.float32), *contexts])

    def fitted(inputs: list[int]) -> Baseline:
        marks = [setting_marks(x[:, i], settings[i]) for i in inputs]
        mean, offsets = fit_usual(y, contexts + marks, lot)
        return Baseline(inputs, [settings[i] for i in inputs], mean, offsets)

    def variance_left(baseline: Baseline) -> float:
        return float(np.nanmean(site_rms(y - baseline(x, levels)) ** 2))

    best = fitted([])
    for _ in range(_MOST_SETTINGS):
        left = np.nan_to_num(y - best(x, levels))
        others = [i for i in settings if i not in best.inputs]
        others.sort(key=lambda i: -_explained(left, setting_marks(x[:, i], settings[i])))
        tried = [fitted([*best.inputs, i]) for i in others[:_TRIED_SETTINGS]]
        better = min(tried, key=variance_left, default=best)
        if variance_left(better) >= (1 - _LEAST_GAIN) * variance_left(best):
            break
        best = better
    return best


def _explained(y: Floats, marks: Floats) -> float:
    """The sum of squares between the groups."""
    return float(np.sum(np.square(marks.T @ y).sum(1) / np.maximum(marks.sum(0), 1)))
