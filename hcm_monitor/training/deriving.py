"""Fit a derived figure to what the network says of its sites. It needs no teacher and no head."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from hcm_monitor.model.targets import Derivation, Expectation, Sites, relative, roughness
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.stats.hcm import Scores
from hcm_monitor.training.folds import Problem
from hcm_monitor.training.teachers import best_ridge
from hcm_monitor.wafers.geometry import Figure

_DRAWS = 32  # wafers, whose errors stand for any wafer's
_POWERS = (0.0, 0.5, 1.0)
_MOST_VALUES = 50_000  # wafers times sites, to fit on
_FEWEST_WAFERS = 300  # however many sites they have
_LARGEST_ERROR = 20  # times the median error: one wafer must not set a slope
_PRIOR_SLOPES = np.array([0.0, 1.0, 0.0])  # u in proportion to the sites' σ̂
_PRIOR_WAFERS = 2.0
_TINY = 1e-30


def fit_derivation(
    problem: Problem, figure: Figure, sites: Sites, measured: Floats
) -> tuple[Derivation, Scores]:
    """Fit a figure, and score each wafer by a fit without its fold. `measured` is NaN if unusable."""

    def take(rows: Ints) -> Sites:
        return Sites(sites.prediction[rows], sites.sigma[rows], sites.features[rows])

    is_whole = ~np.isnan((measured - sites.prediction).sum(1))
    most = max(_MOST_VALUES // len(figure.sites), _FEWEST_WAFERS)
    fits = []
    for seen in problem.outside_fold(is_whole):
        rows = problem.some_rows(seen if seen.any() else is_whole, most)
        fits.append(_fit(figure, take(rows), measured[rows], problem.fold[rows]))
    by_fold = [
        fits[fold](figure, take(np.flatnonzero(problem.fold == fold))) for fold in range(problem.folds)
    ]
    return fits[-1], Scores(
        prediction=problem.in_row_order([scores.prediction for scores in by_fold]),
        u=problem.in_row_order([scores.u for scores in by_fold]),
        sigma=problem.in_row_order([scores.sigma for scores in by_fold]),
    )


def _fit(figure: Figure, sites: Sites, measured: Floats, fold: Ints) -> Derivation:
    truth = figure.formula(measured)
    usual_sigma = float(np.median(sites.sigma)) + _TINY
    expectation = None if figure.is_linear else _expectation(figure, sites, measured, fold, usual_sigma)
    derivation = Derivation(usual_sigma, float(np.median(truth)) + _TINY, expectation, u_slopes=np.empty(0))
    value = derivation.value(figure, sites)
    return replace(derivation, u_slopes=_u_slopes(derivation.u_features(sites, value), np.abs(truth - value)))


def _expectation(
    figure: Figure, sites: Sites, measured: Floats, fold: Ints, usual_sigma: float
) -> Expectation:
    """Choose the power of σ̂ that best explains the sites' roughness, and fit a ridge to the rest."""
    noise = relative(sites.sigma, usual_sigma)
    excess = figure.formula(measured) - figure.formula(sites.prediction)
    places = ((np.arange(_DRAWS) + 0.5) * len(measured) / _DRAWS).astype(np.intp)
    draws = {}
    left = {}
    for power in _POWERS:
        errors = (measured - sites.prediction) / noise[:, None] ** power
        draws[power] = errors[np.argsort(figure.formula(errors))[places]]  # from smoothest to roughest
        left[power] = excess - roughness(figure, sites.prediction, draws[power], noise**power)
    best = min(_POWERS, key=lambda power: left[power].var())
    slopes, intercept = best_ridge(sites.features, left[best][:, None], fold)
    return Expectation(draws[best], best, slopes[:, 0], intercept.item())


def _u_slopes(features: Floats, error: Floats) -> Floats:
    """Fit log u by the gamma deviance, so that u is the mean error."""
    error = error.clip(max=_LARGEST_ERROR * np.median(error) or np.inf)
    unit = error.mean() + _TINY

    def loss(slopes: Floats) -> tuple[float, Floats]:
        log_u = features @ slopes
        ratio = error / unit * np.exp(-log_u)
        away = slopes - _PRIOR_SLOPES
        value = np.sum(ratio + log_u) + _PRIOR_WAFERS * away @ away / 2
        return float(value), (1 - ratio) @ features + _PRIOR_WAFERS * away

    bounds = [(-3, 3)] * len(_PRIOR_SLOPES)
    slopes: Floats = minimize(loss, _PRIOR_SLOPES, jac=True, method="L-BFGS-B", bounds=bounds).x
    slopes[0] += np.log(unit)
    return slopes
