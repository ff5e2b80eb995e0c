"""Older results as they would be today, after a change in how some inputs act.

Dropping them would also drop all that they teach of the inputs and sites that did not change. A candidate
is then worse in whatever is derived from those sites, and is never promoted.
"""

from collections.abc import Mapping
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.model.model import Model
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.table.columns import lot_codes
from hcm_monitor.wafers import Wafers

Term = tuple[int, ...]  # the product of these features; the empty one is the level

_MOST_WAFERS = 5_000  # since the change: the latest
_MOST_TERMS = 8
_MOST_FACTORS = 3
_PATTERNS = 3  # of the sites: the largest ones are searched
_MARGIN = 1.0  # standard errors, beyond the largest that chance gives among so many terms
_LEAST_SURE = 3.5
_TINY = 1e-9


def restate(
    wafers: Wafers, model: Model, changes: Mapping[str, datetime]
) -> tuple[Wafers, dict[str, datetime]]:
    """Move the results from before each measurement's change by it, and say which were moved.

    `wafers` are oldest first. A change of level alone is left to incidents.
    """
    if not changes:
        return wafers, {}
    x = wafers.numbers(model.encoder.inputs)
    features = model.encoder.features(x, model.encoder.levels(wafers))
    scores = model.knowing([model.known_from(wafers)]).predict(wafers, x).scores
    is_refused = model.refusals(wafers, x).is_not_null().to_numpy()
    is_strange = np.any([is_refused, *model.encoder.new_context(wafers).values()], 0)
    values = wafers.values.to_dict()
    moved = {}
    for name, time in changes.items():
        sites = model.profile.measurements[name].columns
        target = model.targets[name]
        if not sites or target.classes:
            continue
        errors = target.without_outliers(target.read(wafers)) - scores[name].prediction
        errors[is_strange] = np.nan
        is_early = (wafers.ids["time"] < time).fill_null(True).to_numpy()
        moves = _moves(features, errors, is_early, lot_codes(wafers.ids))
        if moves is not None:
            for site, move in zip(sites, moves.T, strict=True):
                values[site] += pl.Series(move * is_early)
            moved[name] = time
    return Wafers(wafers.ids, pl.DataFrame(values)), moved


def _moves(features: Floats, errors: Floats, is_early: Bools, lot: Ints) -> Floats | None:
    """Estimate what the change does to each wafer and site; None if no input explains it."""
    is_read = ~np.isnan(errors).all(1)
    late = np.flatnonzero(is_read & ~is_early)[-_MOST_WAFERS:]
    early = np.flatnonzero(is_read & is_early)
    if not len(late) or not len(early):
        return None
    features = features.clip(features[late].min(0), features[late].max(0))  # nothing is known beyond
    terms = _find_terms(features[late], errors[late], lot[late])
    if len(terms) == 1:
        return None
    values = _values_of(terms, features)
    return values @ (_weights_of(values[late], errors[late]) - _weights_of(values[early], errors[early]))


def _values_of(terms: list[Term], features: Floats) -> Floats:
    return np.column_stack([features[:, list(term)].prod(1, dtype=np.float64) for term in terms])


def _find_terms(features: Floats, errors: Floats, lot: Ints) -> list[Term]:
    """Select terms stepwise, each a feature or its product with an earlier term."""
    errors = np.nan_to_num(errors)
    patterns = np.linalg.svd(errors - errors.mean(0), full_matrices=False)[2][:_PATTERNS]
    errors = errors @ patterns.T
    terms: list[Term] = [()]
    while len(terms) <= _MOST_TERMS:
        basis = np.linalg.qr(_values_of(terms, features))[0]
        left = _residuals(basis, errors)
        parents = [term for term in terms if len(term) < _MOST_FACTORS]
        by_chance = np.sqrt(2 * np.log(len(parents) * features.shape[1] * len(patterns)))
        sure = max(by_chance + _MARGIN, _LEAST_SURE)
        candidates = (_residuals(basis, _values_of([each], features) * features) for each in parents)
        gains = np.array([_gains(each, left, lot, sure) for each in candidates])
        if not gains.any():
            break
        parent, feature = np.unravel_index(gains.argmax(), gains.shape)
        terms.append((*parents[parent], int(feature)))
    return terms


def _residuals(basis: Floats, values: Floats) -> Floats:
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


def _weights_of(values: Floats, errors: Floats) -> Floats:
    """Fit (terms, sites), by least squares over the wafers that have each site."""
    is_read = ~np.isnan(errors)
    squares = np.einsum("wi,wj,ws->sij", values, values, is_read, optimize=True)
    products = values.T @ np.nan_to_num(errors)
    return np.asarray(np.einsum("sij,js->is", np.linalg.pinv(squares, hermitian=True), products))
