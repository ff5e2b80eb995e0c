"""Figures of errors: their means, how well a score ranks them, and the inputs that explain them.

An undefined figure is NaN.
"""

import numpy as np

from hcm_monitor.stats import Floats, Ints

_FEWEST_TO_CORRELATE = 3  # two points always lie on a line

Term = tuple[int, ...]  # the product of these features; the empty one is the level
_MOST_TERMS = 8
_MOST_FACTORS = 3
_PATTERNS = 3  # of the sites: the largest ones are searched
_MARGIN = 1.0  # standard errors, beyond the largest that chance gives among so many terms
_LEAST_SURE = 3.5
_TINY = 1e-9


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


def values_of(terms: list[Term], features: Floats) -> Floats:
    """Evaluate the terms, as (wafers, terms)."""
    return np.column_stack([features[:, list(term)].prod(1, dtype=np.float64) for term in terms])


def find_terms(features: Floats, errors: Floats, lot: Ints) -> list[Term]:
    """Select the terms that explain errors significantly, by forward selection. `errors` is (wafers, sites).

    Each is a feature, or its product with an earlier term.
    """
    errors = np.nan_to_num(errors)
    patterns = np.linalg.svd(errors - errors.mean(0), full_matrices=False)[2][:_PATTERNS]
    errors = errors @ patterns.T
    terms: list[Term] = [()]
    while len(terms) <= _MOST_TERMS:
        basis = np.linalg.qr(values_of(terms, features))[0]
        left = _without(basis, errors)
        parents = [term for term in terms if len(term) < _MOST_FACTORS]
        by_chance = np.sqrt(2 * np.log(len(parents) * features.shape[1] * len(patterns)))
        sure = max(by_chance + _MARGIN, _LEAST_SURE)
        candidates = (_without(basis, values_of([parent], features) * features) for parent in parents)
        gains = np.array([_gains(each, left, lot, sure) for each in candidates])  # (parents, features)
        if not gains.any():
            break
        parent, feature = np.unravel_index(gains.argmax(), gains.shape)
        terms.append((*parents[parent], int(feature)))
    return terms


def _without(basis: Floats, values: Floats) -> Floats:
    return np.asarray(values - basis @ (basis.T @ values))


def _gains(candidates: Floats, errors: Floats, lot: Ints, sure: float) -> Floats:
    """Give the squared error that each would remove, if the lots agree on it by `sure` standard errors."""
    names, place = np.unique(lot, return_inverse=True)
    sizes = (candidates**2).sum(0)
    gains = np.zeros(candidates.shape[1])
    for error in errors.T:
        by_lot = np.zeros((len(names), candidates.shape[1]))
        np.add.at(by_lot, place, candidates * error[:, None])
        total = by_lot.sum(0)
        is_sure = (np.abs(total) > sure * np.sqrt(len(names)) * by_lot.std(0)) & (sizes > _TINY * len(lot))
        gains += is_sure * total**2 / (sizes + _TINY)
    return gains


def weights_of(values: Floats, errors: Floats) -> Floats:
    """Fit (terms, sites) by least squares over the wafers that have each site."""
    is_read = ~np.isnan(errors)
    squares = np.einsum("wi,wj,ws->sij", values, values, is_read, optimize=True)
    products = values.T @ np.nan_to_num(errors)
    return np.asarray(np.einsum("sij,js->is", np.linalg.pinv(squares, hermitian=True), products))
