"""The list of teachers.

The one signature that every teacher has.

A ridge-regression teacher. It is cheap enough to see every input, however many there are.

A Gaussian-process teacher, which also finds how much each input counts in a distance.

Networks as teachers. A fold's measurements share one, and the folds' networks train side by side.

Two teachers made of trees, which learn the leading components of the sites.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.linalg.lapack import sposv
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from torch import Tensor, nn
from torch.nn.functional import huber_loss

from hcm_monitor.model.network import Mlp
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.training.folds import Lesson, column_ranges, leading_components, site_weights
from hcm_monitor.training.networks import (
    Regressor,
    Sampler,
    full_precision,
    optimise,
    parameter_groups,
    to_array,
    to_tensor,
)
from hcm_monitor.training.problem import FULL_STEPS, Predictor, Problem


@dataclass(frozen=True)
class Member:
    """What a teacher has learned from one lesson."""

    predict: Predictor  # from rows like `problem.x` to rows like `lesson.y`
    metric: Floats | None = None  # how much each input counts in a distance, if the teacher finds that out


Teach = Callable[[Problem, list[Lesson]], list[Member]]


def one_by_one(fit: Callable[[Problem, Lesson], Member]) -> Teach:
    """For a teacher that gains nothing from having several lessons at once."""
    return lambda problem, lessons: [fit(problem, lesson) for lesson in lessons]


_PENALTIES = np.array([0.01, 0.1, 1, 10, 100, 1000, 10_000])
_MOST_RIDGE_WAFERS = 40_000  # the slopes have settled by then


def fit_ridge(problem: Problem, lesson: Lesson) -> Member:
    lesson = lesson.at_most(_MOST_RIDGE_WAFERS, problem.settings.seed)
    slopes, intercept = best_ridge(problem.x[lesson.rows], lesson.filled, problem.fold[lesson.rows])
    return Member(lambda rows: rows @ slopes + intercept)


def best_ridge(x: Floats, y: Floats, fold: Ints) -> tuple[Floats, Floats]:
    """Slopes and intercept, at the penalty that is best on the folds, each held out in turn."""
    best = held_out_errors(x, y, fold).argmin()
    [(slopes, intercept)] = _ridge_path(x, y, _PENALTIES[[best]])
    return slopes.astype(np.float32), intercept


def held_out_errors(x: Floats, y: Floats, fold: Ints) -> Floats:
    """The sum of squared errors at each penalty."""
    errors = np.zeros(len(_PENALTIES))
    for held in fold == np.unique(fold)[:, None]:
        if not held.all():
            path = _ridge_path(x[~held], y[~held], _PENALTIES)
            errors += [np.square(x[held] @ slopes + intercept - y[held]).sum() for slopes, intercept in path]
    return errors


def _ridge_path(x: Floats, y: Floats, penalties: Floats) -> list[tuple[Floats, Floats]]:
    """Slopes and intercept for each penalty, from the smaller of the two Gram matrices."""
    centre = x.mean(0, dtype=float)
    x = x - centre
    if len(x) >= x.shape[1]:
        strengths, directions = np.linalg.eigh(x.T @ x)
        along = directions.T @ (x.T @ y)
    else:
        strengths, by_wafer = np.linalg.eigh(x @ x.T)
        directions = x.T @ by_wafer
        along = by_wafer.T @ (y - y.mean(0))
    paths = [directions @ (along / (strengths[:, None] + penalty)) for penalty in penalties]
    return [(slopes, y.mean(0) - centre @ slopes) for slopes in paths]


MOST_WAFERS = 8192  # the cost grows with their cube
_BLOCK = 320  # wafers in one step of tuning
_STEPS = 70
_FOLD_BLOCK = 192  # a fold's member is only there to be judged
_FOLD_STEPS = 40
_KERNEL_RATE = 0.2
_METRIC_PRIOR = 0.3  # draws the inputs' weights together, as much as this many wafers would pull them apart
_JITTER = 2e-4  # of the signal's variance: the least noise that float32 can factorise
_RETRIES = 4  # of a failed factorisation, each with ten times the jitter
_IN_PLACE = 2500  # wafers, from which torch's copy of the matrix costs as much as factorising it
_ROWS_AT_ONCE = {"cpu": 64, "cuda": 4096}  # on a processor, as many as fit in its cache


class Kernel(nn.Module):
    """A rough (Laplace) and a smooth (Gaussian) term over one weighted distance."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.log_metric = nn.Parameter(torch.full((inputs,), -0.5 * math.log(inputs) - 1))
        # The sizes of the two terms, the smooth one's pace, then the noise of a wafer and of a lot.
        self.logs = nn.Parameter(torch.tensor([-1.0, 0.0, 0.0, -3.0, -3.0]))

    def place(self, x: Tensor) -> Tensor:
        return x * self.log_metric.exp()

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """Between points that `place` gave."""
        rough, smooth, pace = self.logs[:3].exp()
        squared = (a @ (-2 * b.mT)).add_(a.square().sum(-1)[..., None]).add_(b.square().sum(-1)[..., None, :])
        squared = squared.clamp_min(1e-5)  # rounding can take it below zero
        near = (-squared.sqrt()).exp_()
        far = (-pace * squared).clamp_min_(-50).exp_()  # smaller numbers are slow to compute with
        return torch.addcmul(rough * near, smooth, far)

    def with_lot_noise(self, a: Tensor, b: Tensor, lot_a: Tensor, lot_b: Tensor) -> Tensor:
        """So that a lot's luck is not put down to its inputs."""
        same_lot = lot_a[..., None] == lot_b[..., None, :]
        return self.forward(a, b) + self.logs[4].exp() * same_lot

    def wafer_noise(self, jitter: float) -> Tensor:
        return self.logs[3].exp() + jitter * (1 + self.logs[:2].exp().sum())


def _tune(x: Tensor, y: Tensor, lot: Tensor, block: int, steps: int) -> Kernel:
    """Marginal likelihood on small blocks: a random one for the trend, a tight one for the detail."""
    size = min(block, len(x))
    kernel = Kernel(x.shape[1]).to(x.device)

    def loss() -> Tensor:
        with torch.no_grad():
            rows = torch.randperm(len(x), device=x.device)[None, :size]
            if size < len(x):
                away = kernel.place(x - x[rows[0, :1]]).square().sum(1)
                rows = torch.cat([rows, away.topk(size, largest=False).indices[None]])
        points = kernel.place(x[rows])
        k = kernel.with_lot_noise(points, points, lot[rows], lot[rows])
        k.diagonal(dim1=-2, dim2=-1).add_(kernel.wafer_noise(_JITTER))
        with torch.no_grad():  # the likelihood's gradient in k, which is cheaper than autograd's
            factor, failed = torch.linalg.cholesky_ex(k)
            diagonal = factor.diagonal(dim1=-2, dim2=-1)
            diagonal.masked_fill_(failed[:, None] > 0, 1)  # so that it can be inverted, and then ignored
            inverse = torch.cholesky_inverse(factor)
            alpha = inverse @ y[rows]
            slope = inverse.sub_(alpha @ alpha.mT / y.shape[1]).nan_to_num_(0, 0, 0)
            slope.masked_fill_(failed[:, None, None] > 0, 0)
        prior = (kernel.log_metric - kernel.log_metric.mean()).square().sum()
        return (slope * k).sum() / rows.numel() + _METRIC_PRIOR * prior / len(x)

    optimise([{"params": list(kernel.parameters())}], loss, steps, _KERNEL_RATE)
    return kernel.requires_grad_(False)


def _solve(kernel: Kernel, points: Tensor, lot: Tensor, y: Tensor) -> Tensor:
    """Each wafer's weight in a prediction; NaN, which no blend takes, if no jitter is enough."""
    size = _ROWS_AT_ONCE.get(points.device.type, len(points))
    k = points.new_zeros(len(points), len(points))
    for retry in range(_RETRIES + 1):
        for start in range(0, len(points), size):  # a factorisation reads only one triangle
            rows = slice(start, start + size)
            k[rows, start:] = kernel.with_lot_noise(points[rows], points[start:], lot[rows], lot[start:])
        k.diagonal().add_(kernel.wafer_noise(_JITTER * 10**retry))
        weights = _cholesky_solve(k.T, y)
        if weights is not None:
            return weights
    return torch.full_like(y, torch.nan)


def _cholesky_solve(lower: Tensor, y: Tensor) -> Tensor | None:
    """None if the factorisation fails. `lower` may be overwritten."""
    if lower.is_cpu and len(lower) > _IN_PLACE:
        _, solution, status = sposv(lower.numpy(), y.numpy(), lower=True, overwrite_a=True)
        return None if status else torch.from_numpy(solution)
    factor, failed = torch.linalg.cholesky_ex(lower)
    if to_array(failed):
        return None
    halfway = torch.linalg.solve_triangular(factor, y, upper=False)
    solved: Tensor = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
    return solved


@full_precision()
def fit_process(problem: Problem, lesson: Lesson) -> Member:
    device = problem.device
    lesson = lesson.at_most(MOST_WAFERS, problem.settings.seed)
    x = to_tensor(lesson.view(problem.x[lesson.rows]), device)
    y = to_tensor(lesson.filled, device)
    lot = torch.as_tensor(problem.lot[lesson.rows]).to(device)
    block, steps = (_BLOCK, _STEPS) if lesson.is_final else (_FOLD_BLOCK, _FOLD_STEPS)
    kernel = _tune(x, y, lot, block, problem.steps(steps))
    points = kernel.place(x)
    weights = _solve(kernel, points, lot, y)

    @full_precision()
    def predict(rows: Floats) -> Floats:
        asked = kernel.place(to_tensor(lesson.view(rows), device))
        blocks = torch.split(asked, _ROWS_AT_ONCE.get(device.type, len(asked)))
        return to_array(torch.cat([kernel(block, points) @ weights for block in blocks]))

    metric = to_array(kernel.log_metric.exp())
    if lesson.view.directions is not None:
        metric = np.linalg.norm(lesson.view.directions * metric, axis=1)
    return Member(predict, metric)


_WAVE_FEATURES = 160  # over all inputs, which bounds the cost of the first layer
_WAVES = (1, 4)  # for each input
_PITCH = (1.0, 6.0)  # radians for each standard deviation: slow enough not to fit the noise
_STEPS_PER_WAFER = 8.5  # over √inputs: with more inputs, a network starts to fit the noise sooner
_FEWEST_STEPS = 400
_MOST_BATCH = 1024
_NETWORK_RATE = 0.01
_DECAY = 0.05
_HUBER_BEND = 0.5  # of the target's spread: a larger miss may be a bad reading
_GATE_PENALTY = 1e-4


def fit_networks(problem: Problem, lessons: list[Lesson], periodic: bool) -> list[Member]:
    """Every fold among the `lessons` has the same measurements, in the same order."""
    folds = list(dict.fromkeys(lesson.fold for lesson in lessons))
    by_fold = [[lesson for lesson in lessons if lesson.fold == fold] for fold in folds]
    rows = np.unique(np.concatenate([lesson.rows for lesson in lessons]))
    x = np.stack([together[0].view(problem.x[rows]) for together in by_fold])
    widths = [lesson.y.shape[1] for lesson in by_fold[0]]
    y = np.full((len(folds), len(rows), sum(widths)), np.nan, dtype=np.float32)
    for member, together in enumerate(by_fold):
        for lesson, columns in zip(together, column_ranges(widths), strict=True):
            y[member, np.searchsorted(rows, lesson.rows), columns] = lesson.y

    waves = int(np.clip(_WAVE_FEATURES // x.shape[2], *_WAVES)) if periodic else 0
    networks = _train(problem, x, y, site_weights(widths), waves)
    members = {}
    for network, together in zip(networks, by_fold, strict=True):
        for lesson, columns in zip(together, column_ranges(widths), strict=True):
            members[id(lesson)] = Member(partial(_predict, network, lesson, columns))
    return [members[id(lesson)] for lesson in lessons]


def _predict(network: Mlp, lesson: Lesson, columns: slice, x: Floats) -> Floats:
    return network(lesson.view(x))[:, columns]


def _train(problem: Problem, x: Floats, y: Floats, weights: Floats, waves: int) -> list[Mlp]:
    """`x` and `y` are (members, wafers, columns), and `y` has NaN for what a member may not see."""
    device = problem.device
    allowed = np.asarray(~np.isnan(y).all(2))
    wafers = int(allowed.sum(1).max())
    net = Regressor(len(x), x.shape[2], y.shape[2], problem.settings, waves, _PITCH).to(device)
    sample = Sampler(allowed, _MOST_BATCH, device)
    inputs, targets, weight = (to_tensor(values, device) for values in (x, y, weights**2))
    member = torch.arange(len(x), device=device)[:, None]

    def loss() -> Tensor:
        rows = sample()
        target = targets[member, rows]
        miss = torch.where(target.isnan(), 0, net(inputs[member, rows]) - target)
        fit = weight * huber_loss(miss, torch.zeros_like(miss), reduction="none", delta=_HUBER_BEND)
        return len(x) * fit.mean() + _GATE_PENALTY * net.backbone.gate_penalty().sum()

    wanted = _STEPS_PER_WAFER * wafers / np.sqrt(x.shape[2])
    steps = problem.steps(np.clip(wanted, _FEWEST_STEPS, FULL_STEPS))
    optimise(parameter_groups(net, _DECAY), loss, steps, _NETWORK_RATE)
    return [net.export(member) for member in range(len(x))]


_MOST_WAFERS = 20_000  # past that, the networks win
_FOLD_EFFORT = 0.4  # of the final fit's trees: a fold's member is only there to be judged

_FOREST_COMPONENTS = 12
_FOREST_WORK = 4_500_000  # trees times wafers times inputs tried, which bounds the cost
_FOREST_TREES = (40, 250)
_FOREST_TRIES = 20  # inputs for each split, but at least this share of them:
_FOREST_SHARE = 0.3

_BOOSTED_COMPONENTS = 3  # each takes a model of its own
_BOOSTED_CLASSES = 12
_ROUNDS = (100, 500)  # one for each wafer, within this range
_ROUNDS_FOR_MANY = 150  # at most, if there are more than two components
_LARGE_LESSON = 3000  # wafers, from which the rounds grow again
_MOST_ROUNDS = 900
_RATE = 0.05  # of the final fit
_WAFERS_PER_LEAF = 60
_LEAVES = (12, 40)
_BOOSTING_TRIES = 8
_BOOSTING_SHARE = (0.15, 0.5)


def _inputs_and_components(problem: Problem, lesson: Lesson, most: int) -> tuple[Floats, Floats, Floats]:
    lesson = lesson.at_most(_MOST_WAFERS, problem.settings.seed)
    basis = leading_components(lesson.filled, most)
    return lesson.view(problem.x[lesson.rows]), lesson.filled @ basis, basis


def _effort(lesson: Lesson) -> float:
    return 1.0 if lesson.is_final else _FOLD_EFFORT


def fit_forest(problem: Problem, lesson: Lesson) -> Member:
    x, y, basis = _inputs_and_components(problem, lesson, _FOREST_COMPONENTS)
    share = float(np.clip(_FOREST_TRIES / x.shape[1], _FOREST_SHARE, 1))
    forest = ExtraTreesRegressor(
        problem.steps(_effort(lesson) * np.clip(_FOREST_WORK / (share * x.size), *_FOREST_TREES)),
        max_features=share,
        random_state=problem.settings.seed,
        n_jobs=torch.get_num_threads(),
    )
    forest.fit(x, y if y.shape[1] > 1 else y[:, 0])
    forest.set_params(n_jobs=1)  # threads would add the trees up in any order
    return Member(lambda rows: forest.predict(lesson.view(rows)).reshape(len(rows), -1) @ basis.T)


def fit_boosting(problem: Problem, lesson: Lesson) -> Member:
    most = _BOOSTED_CLASSES if lesson.is_class else _BOOSTED_COMPONENTS
    x, y, basis = _inputs_and_components(problem, lesson, most)
    rounds = np.clip(len(x), *_ROUNDS)
    if y.shape[1] > 2:
        rounds = min(rounds, _ROUNDS_FOR_MANY)
    rounds = min(rounds * max(1, len(x) / _LARGE_LESSON) ** 0.7, _MOST_ROUNDS)
    model = HistGradientBoostingRegressor(
        max_iter=problem.steps(_effort(lesson) * rounds),
        learning_rate=_RATE / (_effort(lesson) * problem.effort),  # fewer rounds take longer strides
        max_leaf_nodes=int(np.clip(len(x) // _WAFERS_PER_LEAF, *_LEAVES)),
        min_samples_leaf=5,
        max_features=float(np.clip(_BOOSTING_TRIES / x.shape[1], *_BOOSTING_SHARE)),
        early_stopping=False,
        random_state=problem.settings.seed,
    )
    models = [clone(model).fit(x, component) for component in y.T]

    def predict(rows: Floats) -> Floats:
        seen = lesson.view(rows)
        return np.asarray(np.column_stack([each.predict(seen) for each in models]) @ basis.T)

    return Member(predict)


@dataclass(frozen=True)
class Teacher:
    name: str
    teach: Teach
    price: float  # the share of the blend's squared error that it must take away to be worth its time
    rough: bool = False  # has steps or ripples, which take periodic features to copy
    averages: bool = False  # the mean of its folds' members is as good as one more fit to all lots
    kept_below: int = 0  # wafers, with which it is too cheap to drop on the word of one fold
    trial_effort: float = 1.0  # the share of its steps that shows what it is worth
    hurried_from: int = 0  # wafers; with fewer, its trial takes all its steps

    def effort(self, wafers: int) -> float:
        return self.trial_effort if wafers >= self.hurried_from else 1.0


def _trees(name: str, teach: Teach, price: float) -> Teacher:
    return Teacher(name, teach, price, rough=True, trial_effort=0.4, hurried_from=2500)


def _networks(name: str, periodic: bool) -> Teacher:
    teach = partial(fit_networks, periodic=periodic)
    return Teacher(name, teach, price=0.02, rough=periodic, averages=True, trial_effort=0.4)


# The cheapest first: of two that do equally well, the later one is dropped. The first is never dropped.
TEACHERS = [
    Teacher("linear", one_by_one(fit_ridge), price=0),
    Teacher("kernel", one_by_one(fit_process), price=0.01, kept_below=2500),
    _trees("extra trees", one_by_one(fit_forest), price=0.006),
    _trees("boosting", one_by_one(fit_boosting), price=0.01),
    _networks("networks", periodic=False),
    _networks("periodic networks", periodic=True),
]
