"""The teachers: the kinds of model whose blend the network learns to copy. None of them is stored."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import torch
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from torch import Tensor, nn

from hcm_monitor.model.network import Mlp
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.training.folds import (
    FULL_STEPS,
    FoldData,
    Problem,
    column_ranges,
    leading_components,
    site_weights,
)
from hcm_monitor.training.networks import Regressor, Sampler, huber, optimise, to_array, to_tensor

Predictor = Callable[[Floats], Floats]  # from rows like `Problem.x` to rows like `FoldData.y`
Fit = Callable[[Problem, list[FoldData]], list[Predictor]]

_PENALTIES = np.array([0.01, 0.1, 1, 10, 100, 1000, 10_000])
_MOST_FOR_PENALTY = 5000  # wafers; the best penalty hardly changes with their number
_MOST_FOR_RIDGE = 40_000  # the slopes have settled by then

_MOST_FOR_KERNEL = 8192  # wafers; the cost grows with their cube
_TUNING = (320, 70)  # wafers in a step, and steps
_FOLD_TUNING = (192, 40)  # a fold's fit is only there to be judged
_METRIC_PRIOR = 0.3  # draws the inputs' weights together, as much as this many wafers would pull them apart
_JITTER = 2e-4  # of the signal's variance: the least noise that float32 can factorise
_RETRIES = 4  # of a failed factorisation, each with ten times the jitter
_KERNEL_ROWS = {"cpu": 64, "cuda": 4096}  # at once; on a processor, as many as fit in its cache

_MOST_FOR_TREES = 20_000  # wafers; past that, the networks win
_FOLD_EFFORT = 0.4  # of the final fit's trees
_FOREST_COMPONENTS = 12  # of the sites
_FOREST_WORK = 4_500_000  # trees times wafers times inputs tried, which bounds the cost
_FOREST_TREES = (40, 250)
_FOREST_TRIES = 20  # inputs for each split, but at least this share of them:
_FOREST_SHARE = 0.3

_BOOSTED_COMPONENTS = 3  # each takes a model of its own
_BOOSTED_CLASSES = 12
_ROUNDS = (100, 500)  # one for each wafer, within this range
_ROUNDS_FOR_MANY = 150  # at most, if there are more than two components
_MORE_ROUNDS_FROM = 3000  # wafers
_MOST_ROUNDS = 900
_BOOSTING_RATE = 0.05  # of the final fit
_WAFERS_PER_LEAF = 60
_LEAVES = (12, 40)
_BOOSTING_TRIES = 8
_BOOSTING_SHARE = (0.15, 0.5)

_WAVE_FEATURES = 160  # over all inputs, which bounds the cost of the first layer
_WAVES = (1, 4)  # for each input
_FREQUENCIES = (1.0, 6.0)  # radians for each standard deviation: slow enough not to fit the noise
_STEPS_PER_WAFER = 8.5  # over √inputs: with more inputs, a network starts to fit the noise sooner
_FEWEST_STEPS = 400
_MOST_BATCH = 1024
_HUBER_BEND = 0.5  # of the target's spread: a larger error may be a bad reading
_GATE_PENALTY = 1e-4


def best_ridge(x: Floats, y: Floats, fold: Ints) -> tuple[Floats, Floats]:
    """Fit slopes and intercepts, at the penalty that is best on the folds, each held out in turn."""
    x = x.astype(float)
    is_tried = np.arange(len(x)) % (1 + len(x) // _MOST_FOR_PENALTY) == 0
    copies = np.tile(y[is_tried], len(_PENALTIES))  # one for each penalty, so that one SVD serves them all
    path = Ridge(np.repeat(_PENALTIES, y.shape[1]), solver="svd")
    errors = np.zeros(copies.shape[1])
    for held in fold[is_tried] == np.unique(fold[is_tried])[:, None]:
        if not held.all():
            path.fit(x[is_tried][~held], copies[~held])
            errors += np.square(path.predict(x[is_tried][held]) - copies[held]).sum(0)
    penalty = _PENALTIES[errors.reshape(len(_PENALTIES), -1).sum(1).argmin()]
    best = Ridge(penalty).fit(x, y.astype(float))
    return best.coef_.reshape(y.shape[1], -1).T.astype(np.float32), best.intercept_


def _fit_ridge(problem: Problem, data: FoldData) -> Predictor:
    """Fit to every input, however many there are: this teacher is cheap enough to need no narrow view."""
    data = data.at_most(_MOST_FOR_RIDGE, problem.settings.seed)
    slopes, intercept = best_ridge(problem.x[data.rows], data.filled, problem.fold[data.rows])
    return lambda rows: rows @ slopes + intercept


@contextmanager
def _full_precision() -> Iterator[None]:
    """Turn off TF32, whose ten bits of mantissa break a Cholesky factorisation on a GPU."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class GaussianProcess(nn.Module):
    """A rough (Laplace) and a smooth (Gaussian) kernel over one distance, with a weight for each input."""

    @_full_precision()
    def __init__(self, problem: Problem, data: FoldData) -> None:
        super().__init__()
        data = data.at_most(_MOST_FOR_KERNEL, problem.settings.seed)
        self.view = data.view
        self.device = problem.device
        x = to_tensor(data.view(problem.x[data.rows]), self.device)
        y = to_tensor(data.filled, self.device)
        lot = torch.as_tensor(problem.lot[data.rows]).to(self.device)
        self.log_metric = nn.Parameter(x.new_full(x.shape[1:], -0.5 * math.log(x.shape[1]) - 1))
        # The sizes of the two kernels, the smooth one's decay, then the noise of a wafer and of a lot.
        self.logs = nn.Parameter(to_tensor(np.array([-1, 0, 0, -3, -3]), self.device))
        block, steps = _TUNING if data.is_final else _FOLD_TUNING
        optimise(self, lambda: self._loss(x, y, lot, block), problem.steps(steps), rate=0.2, decay=0)
        self.requires_grad_(False)
        self.points = x * self.log_metric.exp()
        self.weights = self._solve(y, lot)

    @_full_precision()
    def forward(self, rows: Floats) -> Floats:
        asked = to_tensor(self.view(rows), self.device) * self.log_metric.exp()
        blocks = torch.split(asked, _KERNEL_ROWS.get(self.device.type, len(asked)))
        return to_array(torch.cat([self._kernel(block, self.points) @ self.weights for block in blocks]))

    @property
    def metric(self) -> Floats:
        """How much each input counts in a distance."""
        weights = to_array(self.log_metric.exp())
        directions = self.view.directions
        return weights if directions is None else np.linalg.norm(directions * weights, axis=1)

    def _kernel(self, a: Tensor, b: Tensor) -> Tensor:
        rough, smooth, decay = self.logs[:3].exp()
        squared = (a @ (-2 * b.mT)).add_(a.square().sum(-1)[..., None]).add_(b.square().sum(-1)[..., None, :])
        squared = squared.clamp_min(1e-5)  # rounding can take it below zero
        near = (-squared.sqrt()).exp_()
        far = (-decay * squared).clamp_min_(-50).exp_()  # smaller numbers are slow to compute with
        return torch.addcmul(rough * near, smooth, far)

    def _lot_noise(self, a: Tensor, b: Tensor) -> Tensor:
        """Give the variance that a lot's wafers share, so that it is not put down to their inputs."""
        return self.logs[4].exp() * (a[..., None] == b[..., None, :])

    def _wafer_noise(self, jitter: float) -> Tensor:
        return self.logs[3].exp() + jitter * (1 + self.logs[:2].exp().sum())

    def _loss(self, x: Tensor, y: Tensor, lot: Tensor, block: int) -> Tensor:
        """Follow the marginal likelihood of two blocks: one at random for the trend, one tight for detail."""
        with torch.no_grad():
            rows = torch.randperm(len(x), device=x.device)[None, :block]
            if block < len(x):
                away = ((x - x[rows[0, :1]]) * self.log_metric.exp()).square().sum(1)
                rows = torch.cat([rows, away.topk(block, largest=False).indices[None]])
        points = x[rows] * self.log_metric.exp()
        k = self._kernel(points, points) + self._lot_noise(lot[rows], lot[rows])
        k.diagonal(dim1=-2, dim2=-1).add_(self._wafer_noise(_JITTER))
        with torch.no_grad():  # the likelihood's gradient in k, which is cheaper than autograd's
            factor, failed = torch.linalg.cholesky_ex(k)
            diagonal = factor.diagonal(dim1=-2, dim2=-1)
            diagonal.masked_fill_(failed[:, None] > 0, 1)  # so that it can be inverted, and then ignored
            identity = torch.eye(k.shape[-1], device=k.device)  # `cholesky_inverse` would wait for a GPU
            root = torch.linalg.solve_triangular(factor, identity, upper=False)
            inverse: Tensor = root.mT @ root
            alpha = inverse @ y[rows]
            slope = inverse.sub_(alpha @ alpha.mT / y.shape[1]).nan_to_num_(0, 0, 0)
            slope.masked_fill_(failed[:, None, None] > 0, 0)
        prior = (self.log_metric - self.log_metric.mean()).square().sum()
        return (slope * k).sum() / rows.numel() + _METRIC_PRIOR * prior / len(x)

    def _solve(self, y: Tensor, lot: Tensor) -> Tensor:
        """Find each wafer's weight in a prediction; NaN, which no blend takes, if no jitter is enough."""
        points = self.points
        size = _KERNEL_ROWS.get(self.device.type, len(points))
        k = points.new_zeros(len(points), len(points))
        for retry in range(_RETRIES + 1):
            for start in range(0, len(points), size):  # a factorisation reads only one triangle
                rows = slice(start, start + size)
                k[rows, start:] = self._kernel(points[rows], points[start:])
                k[rows, start:] += self._lot_noise(lot[rows], lot[start:])
            k.diagonal().add_(self._wafer_noise(_JITTER * 10**retry))
            factor, failed = torch.linalg.cholesky_ex(k.T)
            if not to_array(failed):
                halfway = torch.linalg.solve_triangular(factor, y, upper=False)
                weights: Tensor = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
                return weights
        return torch.full_like(y, torch.nan)


def _fit_forest(problem: Problem, data: FoldData) -> Predictor:
    data = data.at_most(_MOST_FOR_TREES, problem.settings.seed)
    x = data.view(problem.x[data.rows])
    basis = leading_components(data.filled, _FOREST_COMPONENTS)
    y = data.filled @ basis
    share = float(np.clip(_FOREST_TRIES / x.shape[1], _FOREST_SHARE, 1))
    effort = 1 if data.is_final else _FOLD_EFFORT
    trees = problem.steps(effort * np.clip(_FOREST_WORK / (share * x.size), *_FOREST_TREES))
    forest = ExtraTreesRegressor(trees, max_features=share, random_state=problem.settings.seed)
    forest.set_params(n_jobs=torch.get_num_threads()).fit(x, y if y.shape[1] > 1 else y[:, 0])
    forest.set_params(n_jobs=1)  # threads would add the trees up in any order
    return lambda rows: forest.predict(data.view(rows)).reshape(len(rows), -1) @ basis.T


def _fit_boosting(problem: Problem, data: FoldData) -> Predictor:
    data = data.at_most(_MOST_FOR_TREES, problem.settings.seed)
    x = data.view(problem.x[data.rows])
    basis = leading_components(data.filled, _BOOSTED_CLASSES if data.is_class else _BOOSTED_COMPONENTS)
    rounds = np.clip(len(x), *_ROUNDS)
    if basis.shape[1] > 2:
        rounds = min(rounds, _ROUNDS_FOR_MANY)
    rounds = min(rounds * max(1, len(x) / _MORE_ROUNDS_FROM) ** 0.7, _MOST_ROUNDS)
    effort = 1 if data.is_final else _FOLD_EFFORT
    model = HistGradientBoostingRegressor(
        max_iter=problem.steps(effort * rounds),
        learning_rate=_BOOSTING_RATE / effort,  # fewer rounds take larger steps
        max_leaf_nodes=int(np.clip(len(x) // _WAFERS_PER_LEAF, *_LEAVES)),
        min_samples_leaf=5,
        max_features=float(np.clip(_BOOSTING_TRIES / x.shape[1], *_BOOSTING_SHARE)),
        early_stopping=False,
        random_state=problem.settings.seed,
    )
    models = [clone(model).fit(x, component) for component in (data.filled @ basis).T]
    return lambda rows: np.column_stack([each.predict(data.view(rows)) for each in models]) @ basis.T


def fit_networks(problem: Problem, datasets: list[FoldData], periodic: bool) -> list[Predictor]:
    """Train a network for each fold, side by side. A fold's measurements come together, and share one."""
    by_fold = [list(group) for _, group in groupby(datasets, key=lambda data: data.fold)]
    widths = [data.y.shape[1] for data in by_fold[0]]
    rows = np.unique(np.concatenate([data.rows for data in datasets]))
    x = np.stack([together[0].view(problem.x[rows]) for together in by_fold])  # (members, wafers, inputs)
    y = np.full((len(by_fold), len(rows), sum(widths)), np.nan)  # NaN for what a member may not see
    for member, together in enumerate(by_fold):
        for data, columns in zip(together, column_ranges(widths), strict=True):
            y[member, np.searchsorted(rows, data.rows), columns] = data.y

    device = problem.device
    waves = int(np.clip(_WAVE_FEATURES // x.shape[2], *_WAVES)) if periodic else 0
    net = Regressor(len(x), x.shape[2], y.shape[2], problem.settings, waves, _FREQUENCIES).to(device)
    allowed = np.asarray(~np.isnan(y).all(2))
    sample = Sampler(allowed, _MOST_BATCH, device)
    inputs, targets, weight = (to_tensor(values, device) for values in (x, y, site_weights(widths) ** 2))
    members = torch.arange(len(x), device=device)[:, None]

    def loss() -> Tensor:
        batch = sample()
        target = targets[members, batch]
        error = torch.where(target.isnan(), 0, net(inputs[members, batch]) - target)
        return len(x) * (weight * huber(error, _HUBER_BEND)).mean() + _GATE_PENALTY * net.gate_penalty()

    wanted = _STEPS_PER_WAFER * allowed.sum(1).max() / np.sqrt(x.shape[2])
    optimise(net, loss, problem.steps(np.clip(wanted, _FEWEST_STEPS, FULL_STEPS)), rate=0.01, decay=0.05)

    def predictor(network: Mlp, data: FoldData, columns: slice) -> Predictor:
        return lambda rows: network(data.view(rows))[:, columns]

    return [
        predictor(net.export(member), data, columns)
        for member, together in enumerate(by_fold)
        for data, columns in zip(together, column_ranges(widths), strict=True)
    ]


@dataclass(frozen=True)
class Teacher:
    name: str
    fit: Fit
    price: float  # the share of the blend's squared error that it must take away to be worth its time
    rough: bool = False  # has steps or ripples, which take periodic features to copy
    stepped: bool = False  # has steps, which take a wide network too
    averages: bool = False  # the mean of its folds' fits is as good as one more fit to all lots
    kept_below: int = 0  # wafers, with which it is too cheap to drop on the evidence of one fold


def _one_by_one(fit: Callable[[Problem, FoldData], Predictor]) -> Fit:
    return lambda problem, datasets: [fit(problem, data) for data in datasets]


# The cheapest first: of two that do equally well, the later one is dropped. The first is never dropped.
TEACHERS = [
    Teacher("linear", _one_by_one(_fit_ridge), price=0),
    Teacher("kernel", _one_by_one(GaussianProcess), price=0.01, kept_below=2500),
    Teacher("extra trees", _one_by_one(_fit_forest), price=0.006, rough=True, stepped=True),
    Teacher("boosting", _one_by_one(_fit_boosting), price=0.01, rough=True, stepped=True),
    Teacher("networks", partial(fit_networks, periodic=False), price=0.02, averages=True),
    Teacher("periodic networks", partial(fit_networks, periodic=True), price=0.02, rough=True, averages=True),
]
