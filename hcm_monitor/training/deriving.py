"""Fit a derived figure to what the network says of its sites. It needs no teacher and no head."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from hcm_monitor.model.targets import Derivation, Expectation, Roughness, Sites, relative
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.hcm import Scores
from hcm_monitor.training.problem import Problem, in_row_order
from hcm_monitor.training.teachers import best_ridge
from hcm_monitor.wafers.geometry import Figure

_DRAWS = 32  # wafers, whose errors stand for any wafer's
_POWERS = (0.0, 0.5, 1.0)
_MOST_CELLS = 50_000  # wafers times sites, to fit on
_FEWEST_WAFERS = 300  # however many sites they have
_WILDEST = 20  # times the median error: one wafer must not set a slope
_USUAL_U_SLOPES = np.array([1.0, 0.0])  # in proportion to the sites' σ̂
_PULL = 2.0  # towards those, in wafers
_TINY = 1e-30


@dataclass(frozen=True)
class _Examples:
    sites: Sites  # out of sample
    measured: Floats  # (wafers, sites)
    fold: Ints

    def take(self, rows: Ints | Bools) -> "_Examples":
        sites = Sites(self.sites.prediction[rows], self.sites.sigma[rows], self.sites.features[rows])
        return _Examples(sites, self.measured[rows], self.fold[rows])


def fit_derivation(
    problem: Problem, figure: Figure, sites: Sites, measured: Floats
) -> tuple[Derivation, Scores]:
    """And each wafer's scores from a fit without its fold. `measured` is NaN where it is not to be used."""
    every = _Examples(sites, measured, problem.fold)
    is_whole = ~np.isnan((measured - sites.prediction).sum(1))
    most = max(_MOST_CELLS // len(figure.sites), _FEWEST_WAFERS)
    usable = [rows if rows.any() else is_whole for rows in problem.outside_fold(is_whole)]
    seen = [problem.some_rows(rows, most) for rows in usable]
    *by_fold, final = (_fit(figure, every.take(rows)) for rows in seen)
    unseen = [each(figure, every.take(problem.fold == fold).sites) for fold, each in enumerate(by_fold)]
    return final, Scores(
        prediction=in_row_order(problem, [scores.prediction for scores in unseen]),
        u=in_row_order(problem, [scores.u for scores in unseen]),
        sigma=in_row_order(problem, [scores.sigma for scores in unseen]),
    )


def _fit(figure: Figure, examples: _Examples) -> Derivation:
    sites = examples.sites
    truth = figure.formula(examples.measured)
    usual_sigma = float(np.median(sites.sigma)) + _TINY
    noise = relative(sites.sigma, usual_sigma)
    expectation = None if figure.is_linear else _expectation(figure, examples, noise)
    derivation = Derivation(usual_sigma, float(np.median(truth)) + _TINY, expectation, u_slopes=np.empty(0))
    value = derivation.value(figure, sites)
    return replace(derivation, u_slopes=_u_slopes(derivation.clues(sites, value), np.abs(truth - value)))


def _expectation(figure: Figure, examples: _Examples, noise: Floats) -> Expectation:
    prediction = examples.sites.prediction
    residual = examples.measured - prediction
    excess = figure.formula(examples.measured) - figure.formula(prediction)
    candidates = [_roughness(figure, residual / noise[:, None] ** power, power) for power in _POWERS]
    left = [excess - roughness.added(figure, prediction, noise) for roughness in candidates]
    best = np.argmin([each.var() for each in left])
    slopes, intercept = best_ridge(examples.sites.features, left[best][:, None], examples.fold)
    return Expectation(candidates[best], slopes[:, 0], intercept.item())


def _roughness(figure: Figure, errors: Floats, power: float) -> Roughness:
    """From wafers that are spread evenly from the smoothest to the roughest."""
    order = np.argsort(figure.formula(errors))
    places = (np.arange(_DRAWS) + 0.5) * len(errors) / _DRAWS
    return Roughness(errors[order[places.astype(np.intp)]], power)


def _u_slopes(clues: Floats, error: Floats) -> Floats:
    """By the gamma deviance, so that u is the mean error."""
    error = error.clip(max=_WILDEST * np.median(error) or np.inf)
    unit = error.mean() + _TINY
    usual = np.concatenate([[0], _USUAL_U_SLOPES])

    def loss(slopes: Floats) -> tuple[float, Floats]:
        log_u = clues @ slopes
        ratio = error / unit * np.exp(-log_u)
        away = slopes - usual
        return float(np.sum(ratio + log_u) + _PULL * away @ away / 2), (1 - ratio) @ clues + _PULL * away

    slopes: Floats = minimize(loss, usual, jac=True, method="L-BFGS-B", bounds=[(-3, 3)] * len(usual)).x
    slopes[0] += np.log(unit)
    return slopes
