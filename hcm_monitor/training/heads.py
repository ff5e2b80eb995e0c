"""Fit u to the errors on held-out lots: by an HCM head, or for a derived figure from its sites.

Two heads are tried, and the freer one ships only if it surely beats the plain one. Both are cross-fitted:
each list of heads has one without each fold, and then one that saw every lot.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.linalg import block_diag
from scipy.optimize import minimize
from torch import Tensor, nn

from hcm_monitor.model.network import Head, Mlp, disagreement, origin_side_inputs
from hcm_monitor.model.targets import Derivation, Expectation, Sites, relative, roughness
from hcm_monitor.nn import HCMHead, HCMLoss, HCMOutput, decompose, mixup
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.hcm import Scores
from hcm_monitor.stats.metrics import ranks, site_rms
from hcm_monitor.training.folds import (
    FULL_STEPS,
    Problem,
    Task,
    chance_z,
    leading_components,
    lot_z,
    telling_inputs,
)
from hcm_monitor.training.networks import Backbone, Sampler, optimise, projected, to_array, to_tensor
from hcm_monitor.training.teachers import best_ridge
from hcm_monitor.wafers.geometry import Figure

# Until the residuals say otherwise, error grows as these powers of the side inputs.
_MEMORY_POWERS = (0.35, 0.05, 0.2, 0.1, 0.2)
_UNDECIDED_POWER = 0.4  # of how undecided the origin is between classes
_DISAGREEMENT_POWER = 1.0  # of how far a fab's prediction is from our own
_FAINT = 0.05  # how far the powers move log u in the nearly constant head
_HURDLE = 1.0  # standard errors over lots, by which the freer head must beat the plain one

_FALSE_PICK = 0.05  # the chance that screening picks an input where the noise is constant
_MOST_PICKED = 12
_MOST_SCREENED = 20_000  # wafers
_MOST_DIMENSIONS = 32  # of a residual whose direction is learned in full
_DIRECTIONS = 8  # that are learned of a larger one

_WIDTH = 32  # one hidden layer of this size is enough for a noise law
_SHUT_GATE = 0.3  # where a penalised gate starts: near enough to shut in a short run
_OPEN_GATE = 1.5  # where that of a picked input starts: steep enough for a threshold
_PRIOR_WAFERS = 300  # how many residuals it takes to outweigh a prior
_PRIOR_LOTS = 50  # and how many lots to show a direction, since a lot's wafers err the same way
_MOST_BATCH = 512
_LONGEST_DIRECTION = 0.5  # so that u is at least half of R̂

_DRAWS = 32  # wafers, whose errors stand for any wafer's
_POWERS = (0.0, 0.5, 1.0)
_MOST_VALUES = 50_000  # wafers times sites, to fit on
_FEWEST_WAFERS = 300  # however many sites they have
_LARGEST_ERROR = 20  # times the median error: one wafer must not set a slope
_PRIOR_SLOPES = np.array([0.0, 1.0, 0.0])  # u in proportion to the sites' σ̂
_POWER_LAW_PRIOR = 2.0
_TINY = 1e-30


@dataclass(frozen=True)
class _Schedule:
    gate_penalty: float  # on each input that screening did not pick, over √wafers
    steps_per_wafer: int
    steps: tuple[int, int]
    decay: float


# A head that also predicts the target needs more of everything than one that only sizes the error.
_SIZING = _Schedule(gate_penalty=0.3, steps_per_wafer=1, steps=(150, 400), decay=1.0)
_PREDICTING = _Schedule(gate_penalty=0.003, steps_per_wafer=3, steps=(600, FULL_STEPS), decay=0.01)
_PREDICTING_PLAINLY = replace(_PREDICTING, gate_penalty=0.1)


def fit_head(
    problem: Problem, task: Task, origin: Floats, own: Floats | None = None, neighbours: Floats | None = None
) -> tuple[Head, Scores]:
    """Fit a head, and score each wafer by one that never saw its fold.

    All of these are held out: `origin`, our `own` prediction beside a fab's, and the memory's `neighbours`.
    """
    measured = task.measured
    residual = np.tile(task.y - origin, 2 if task.y.shape[1] == 1 else 1)
    scale = max(float(np.linalg.norm(np.nan_to_num(residual[measured]), axis=1).mean()), 1e-9)
    residual /= scale
    side = origin_side_inputs(origin, task.is_class)
    powers = [_UNDECIDED_POWER if task.is_class and not task.published else 0.0] * side.shape[1]
    if own is not None:
        side = np.hstack([side, disagreement(origin, own, scale)])
        powers.append(_DISAGREEMENT_POWER)
    if neighbours is not None:
        side = np.hstack([side, neighbours])
        powers += _MEMORY_POWERS
    no_waves = np.empty((0, problem.x.shape[1] + len(powers)), dtype=np.float32)
    blank = Head(
        layers=Mlp(no_waves, no_waves, weights=[], biases=[]),
        slopes=np.multiply(powers, side.std(0)),
        scale=scale,
        side_centre=side.mean(0),
        side_spread=np.where(side.std(0) > 1e-9, side.std(0), np.inf),
        is_class=task.is_class,
        published=task.published,
        mixed_classes=task.is_class and task.published and problem.settings.mixup > 0,
        trunk_outputs=[],
        memory=None,
    )
    features = blank.features(problem.x, side)

    def held_out(heads: list[Head]) -> Floats:
        by_fold = [heads[fold](features[problem.fold == fold]) for fold in range(problem.folds)]
        return problem.in_row_order(by_fold)

    def losses(raw: Floats) -> Floats:
        out = HCMOutput.from_raw(torch.as_tensor(raw[measured]))
        return _criterion(problem.settings, task).each(out, torch.as_tensor(residual[measured])).numpy()

    if task.published:
        plain = _trained_heads(problem, task, blank, features, residual, _PREDICTING_PLAINLY)
        free = _trained_heads(problem, task, blank, features, residual, _PREDICTING)
    else:
        plain = _nearly_constant_heads(problem, task, blank, features, residual)
        free = _trained_heads(problem, task, blank, features, residual, _SIZING)
    plain_raw = held_out(plain)
    free_raw = held_out(free)
    has_diverged = np.isnan(free_raw).any()  # it is then passed on, so that it is reported
    if has_diverged or lot_z(losses(plain_raw) - losses(free_raw), problem.lot[measured]) > _HURDLE:
        return free[-1], blank.finish(origin, free_raw)
    return plain[-1], blank.finish(origin, plain_raw)


def _criterion(settings: TrainingSettings, task: Task) -> HCMLoss:
    return HCMLoss(
        "power" if settings.loss == "auto" else settings.loss,
        power=settings.power,
        lambda_norm=settings.lambda_norm,
        weighted=task.published,
        gamma=settings.loss == "auto" and not task.published,
    )


def _nearly_constant_heads(
    problem: Problem, task: Task, blank: Head, features: Floats, residual: Floats
) -> list[Head]:
    """Make heads with nothing but faint slopes, and the mean error of the lots that each may see."""
    dims = residual.shape[1]
    side = features[:, -len(blank.slopes) :]
    slopes = blank.slopes * _FAINT / max(float(np.std(side @ blank.slopes)), _FAINT)
    lengths = site_rms(residual) * np.sqrt(dims) / np.exp(side @ slopes)
    weights: list[Floats] = [
        np.zeros((features.shape[1], 1), np.float32),
        np.zeros((1, 1 + dims), np.float32),
    ]
    heads = []
    for seen in problem.outside_fold(task.measured):
        bias = np.zeros(1 + dims, dtype=np.float32)
        bias[0] = np.log(max(lengths[seen].mean(), 1e-9))
        layers = replace(blank.layers, weights=weights, biases=[np.zeros(1, np.float32), bias])
        heads.append(replace(blank, layers=layers, slopes=slopes))
    return heads


def _trained_heads(
    problem: Problem, task: Task, blank: Head, features: Floats, residual: Floats, schedule: _Schedule
) -> list[Head]:
    picked = np.zeros((problem.folds + 1, features.shape[1]), dtype=bool)
    is_used = np.ones(features.shape[1], dtype=bool)
    to_sites = None
    if not task.published:
        picked = _picked(problem, task, features, residual)
        if task.data[-1].view.directions is not None:  # too many inputs to try them all
            is_used[: problem.x.shape[1]] = picked[:, : problem.x.shape[1]].any(0)
        if residual.shape[1] > _MOST_DIMENSIONS:
            residual, to_sites = _few_dimensions(residual)
    members = _Members(problem, task, picked[:, is_used], residual.shape[1], blank.slopes).to(problem.device)
    members.fit(problem, features[:, is_used], residual, schedule)

    from_all = np.equal.outer(np.arange(len(is_used)), np.flatnonzero(is_used)).astype(np.float32)
    heads = []
    for member, slopes in enumerate(to_array(members.slopes[..., 0])):
        layers = members.backbone.export(members.head.linear, member)
        heads.append(replace(blank, layers=projected(layers, first=from_all, last=to_sites), slopes=slopes))
    if task.published or task.is_class or problem.settings.lambda_norm:  # d̂ is then meant to be long
        return heads
    return [_with_short_direction(head, features) for head in heads]


def _with_short_direction(head: Head, features: Floats) -> Head:
    """Keep d̂ well inside the unit sphere. u is zero on it, and no correction of a good origin is so sure."""
    raw = head(features[:: 1 + len(features) // _MOST_SCREENED])
    longest = np.linalg.norm(raw[:, 1:], axis=1).max()
    factors = np.full(raw.shape[1], _LONGEST_DIRECTION / max(longest, _LONGEST_DIRECTION), np.float32)
    factors[0] = 1  # of log R̂
    *weights, last_weight = head.layers.weights
    *biases, last_bias = head.layers.biases
    layers = replace(
        head.layers, weights=[*weights, last_weight * factors], biases=[*biases, last_bias * factors]
    )
    return replace(head, layers=layers)


def _picked(problem: Problem, task: Task, features: Floats, residual: Floats) -> Bools:
    """Mark, as (heads, features), those that plainly change the error's size in the lots that each sees."""
    picked = np.zeros((problem.folds + 1, features.shape[1]), dtype=bool)
    least_z = chance_z(features.shape[1], _FALSE_PICK)
    for member, seen in enumerate(problem.outside_fold(task.measured)):
        rows = problem.some_rows(seen, _MOST_SCREENED)
        # Ranks tame heavy tails, and squaring them attends to the large errors, which say most of the noise.
        size = (ranks(site_rms(residual[rows])) / len(rows)) ** 2
        # Apart, so that the neighbours' errors cannot stand in for the sensor that causes them.
        for columns in np.split(np.arange(features.shape[1]), [problem.x.shape[1]]):
            found = telling_inputs(features[rows][:, columns], size, least_z, _MOST_PICKED, problem.lot[rows])
            picked[member, columns[found]] = True
    picked[-1] |= picked[:-1].sum(0) > 1  # the final head is judged by the folds', so it gets what they had
    return picked


def _few_dimensions(residual: Floats) -> tuple[Floats, Floats]:
    """Reduce many sites to a few components, and one more that keeps each residual's length.

    Also returns the matrix from a head's raw output for those to its raw output for the sites.
    """
    dims = residual.shape[1]
    complete = np.nan_to_num(residual)
    basis = leading_components(complete, _DIRECTIONS)
    along = complete @ basis
    rest = np.sqrt((dims * site_rms(residual) ** 2 - np.square(along).sum(1)).clip(0))
    either_way = np.resize([1, -1], len(rest))  # so that there is no direction to learn in it
    to_sites = block_diag([[1]], np.vstack([basis.T, np.zeros(dims)]))
    return np.column_stack([along, either_way * rest]), to_sites


class _Members(nn.Module):
    """The cross-fitted heads in torch, side by side. `prior` has the slopes from side inputs to log R̂."""

    def __init__(self, problem: Problem, task: Task, picked: Bools, dims: int, prior: Floats) -> None:
        super().__init__()
        self.task = task
        self.picked = picked
        count, features = picked.shape
        width, depth = (problem.settings.width, problem.settings.depth) if task.published else (_WIDTH, 1)
        self.backbone = Backbone(count, features, width, depth)
        self.head = HCMHead(width, dims, members=count)
        self.slopes = nn.Parameter(torch.tensor(prior[:, None], dtype=torch.float32).repeat(count, 1, 1))
        if not task.published:
            gates = np.where(picked, _OPEN_GATE, _SHUT_GATE)
            self.backbone.gate.data = torch.as_tensor(gates[:, None], dtype=torch.float32)
        # A fab's prediction is passed on as it is: d̂ is held at zero, so that u is R̂.
        self.keeps_origin = task.origin is not None and not task.published
        if self.keeps_origin:
            self.head.linear.weight.data[..., 1:] = 0

    def forward(self, x: Tensor) -> HCMOutput:
        out = self.head.forward(self.backbone(x))
        magnitude = out.magnitude * (x[..., -self.slopes.shape[1] :] @ self.slopes)[..., 0].exp()
        direction = out.direction.detach() if self.keeps_origin else out.direction
        return HCMOutput(magnitude.log1p() if self.task.published else magnitude, direction)

    def fit(self, problem: Problem, features: Floats, residual: Floats, schedule: _Schedule) -> None:
        task = self.task
        wafers = int(task.measured.sum())
        lots = len(np.unique(problem.lot[task.measured]))
        penalties = np.where(self.picked, 0, schedule.gate_penalty / np.sqrt(wafers))[:, None]
        x, y, gate_penalty = (to_tensor(values, problem.device) for values in (features, residual, penalties))
        sample = Sampler(problem.outside_fold(task.measured), _MOST_BATCH, problem.device)
        criterion = _criterion(problem.settings, task)
        prior = self.slopes.detach().clone()
        last = self.head.linear
        if task.published:
            last.bias.data[..., 1:] = decompose(y.nan_to_num())[1].sum(0) / wafers

        def loss() -> Tensor:
            rows = sample()
            batch, target = mixup(x[rows], y[rows], problem.settings.mixup, dim=1)
            total = criterion.each(self(batch), target).mean(1).sum()
            total += (gate_penalty * self.backbone.gate.abs()).sum()
            if not task.published:
                total += _PRIOR_WAFERS / wafers * (self.slopes - prior).square().sum()
                # A good origin leaves little direction to learn, and chasing it would blur u.
                direction = last.weight[..., 1:].square().sum() + last.bias[..., 1:].square().sum()
                total += (_PRIOR_WAFERS / wafers + _PRIOR_LOTS / lots) * direction
            return total

        steps = problem.steps(np.clip(schedule.steps_per_wafer * wafers, *schedule.steps))
        optimise(self, loss, steps, rate=0.01, decay=schedule.decay)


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
        value = np.sum(ratio + log_u) + _POWER_LAW_PRIOR * away @ away / 2
        return float(value), (1 - ratio) @ features + _POWER_LAW_PRIOR * away

    bounds = [(-3, 3)] * len(_PRIOR_SLOPES)
    slopes: Floats = minimize(loss, _PRIOR_SLOPES, jac=True, method="L-BFGS-B", bounds=bounds).x
    slopes[0] += np.log(unit)
    return slopes
