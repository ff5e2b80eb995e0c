"""Two columns from which a figure follows by a formula that is no weighted sum. On bare arrays."""

from collections.abc import Callable

import numpy as np

from hcm_monitor.drafting.exact_fits import KEPT_SHARE, MAX_SEARCHED, Floats, Rounded, as_term

PROBES = 3  # rows on which every pair is tried; a pair must fit two, as one may have been mistyped
MIN_STEPS_IN_SPREAD = 5  # a figure that is rounded more coarsely fits by chance
MAX_SHARE_ALIKE = 0.5  # of the rows; likewise a figure that mostly has one value

_FORMULAS: tuple[Callable[[Floats, Floats], Floats], ...] = (
    np.maximum,
    np.minimum,
    lambda one, other: np.abs(one - other),
    lambda one, other: np.abs(one) + np.abs(other),  # as warp is of the two largest deviations
    lambda one, other: np.maximum(np.abs(one), np.abs(other)),
    np.hypot,  # as a misalignment is of its two axes
    lambda one, other: 100 * np.abs(one - other) / (np.abs(one + other) + 1e-30),  # non-uniformity in %
)


def find_pair(figure: Rounded, columns: Floats) -> list[int]:
    """The positions of two columns, or of one if it takes no more; or none. `columns` has no gaps."""
    values = figure.values
    _, counts = np.unique(values, return_counts=True)
    if values.std() < MIN_STEPS_IN_SPREAD * figure.step or counts.max() > MAX_SHARE_ALIKE * len(values):
        return []
    coarsest = values.std() / MIN_STEPS_IN_SPREAD
    steps = np.array([as_term(column, figure).step for column in columns.T[:MAX_SEARCHED]])
    firsts, seconds = np.triu_indices(len(steps))
    tolerances = np.minimum(coarsest, (figure.step + steps[firsts] + steps[seconds]) / 2)  # (pairs,)

    probes = np.linspace(0, len(values) - 1, PROBES, dtype=int)
    found = []
    for formula in _FORMULAS:
        probed = formula(columns[probes][:, firsts], columns[probes][:, seconds])  # (probes, pairs)
        fits = np.abs(probed - values[probes, None]) <= tolerances
        for pair in np.flatnonzero(fits.sum(axis=0) >= PROBES - 1):
            errors = np.abs(formula(columns[:, firsts[pair]], columns[:, seconds[pair]]) - values)
            if np.mean(errors <= tolerances[pair]) >= KEPT_SHARE:
                found.append(sorted({int(firsts[pair]), int(seconds[pair])}))
    return min(found, key=len, default=[])
