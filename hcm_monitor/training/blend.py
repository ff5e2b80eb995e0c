"""Try the teachers, cross-fit and blend those that earn their cost, and copy the blend into one network."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import torch
from scipy.linalg import block_diag
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

from hcm_monitor.model.network import Mlp
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.training.folds import Problem, Projection, Task, site_weights
from hcm_monitor.training.networks import Regressor, huber, optimise, projected, to_tensor
from hcm_monitor.training.teachers import TEACHERS, GaussianProcess, Predictor, Teacher

_SMALL_TABLE = 12_000  # values, with which every teacher is cheap, and one fold too noisy to drop any
_LEAST_WEIGHT = 0.04  # a teacher with less is left out
_DRAWS = 32  # resamplings of the lots
_MOST_GROUPS = 500  # of lots, that are resampled
_SIMPLEX_STEPS = 300
_ROWS_AT_ONCE = 4096  # bounds the memory of a prediction
_BROKEN = 100  # times the squared error of predicting no departure: such a fit has failed
_CHECKED_WAFERS = 256

_MOST_REAL = 30_000  # wafers
_MOST_ANCHORS = 8192  # wafers that mixtures start from; finding their neighbours costs their square
_MIXTURES_PER_WAFER = 40
_FEWEST_MIXTURES = 10_000
_MOST_MIXTURES = {False: 15_000, True: 70_000}  # by roughness: steps take more points to pin down
_NEIGHBOURS = 13  # the wafer itself and a dozen
_FAR_SHARE = 0.15  # of the mixtures, which move towards any wafer
_FURTHEST_STEP = 0.6  # of the way there
_MOST_BORROWED = 0.3  # of a mixture's inputs

_ROUGH = 0.35  # the weight from which rough teachers get periodic features, and stepped ones the full width
_WAVE_FEATURES = 256  # over all inputs, which bounds the cost of the first layer
_WAVES = (4, 64)  # for each input
_SLOWEST = 2.0  # radians for each standard deviation
_FASTEST = 40.0  # at least; more waves reach further

_REAL_IN_BATCH = 48
_ANY_IN_BATCH = 208
_STEPS_PER_WAFER = 0.5  # more would copy the teachers' noise, and predict no better
_STEPS_AT_UNIT_ERROR = 900  # teachers that err less have to be copied more closely
_STEPS = (1500, 4000)
_HUBER_BEND = 0.3  # of the teachers' own error: past that, it is a step that cannot be copied
_GATE_PENALTY = 2e-5
_CROSSES = 2000  # wafers on which the two widths are compared
_CLOSE_COPY = 0.02  # of the teachers' own squared error, in any output
_LEAST_ERROR = 0.02  # of the target's spread, so that a noise-free target does not take all the effort


@dataclass(frozen=True)
class _Fits:
    """One teacher's fits to one measurement, by the fold that each was denied."""

    teacher: Teacher
    task: Task
    by_fold: dict[int, Predictor] = field(default_factory=dict)

    def held_out(self, problem: Problem, fold: int) -> Floats:
        predicted = _in_blocks(self.by_fold[fold], problem.x[problem.fold == fold])
        return self.task.data[fold].sites.back(predicted)

    def predict(self, x: Floats) -> Floats:
        """Predict by the final fit, or else by the mean of the others; with the final one's sites."""
        final = self.task.data[-1]
        if final.fold in self.by_fold:
            return _in_blocks(self.by_fold[final.fold], x)
        total = np.zeros((len(x), final.y.shape[1]))
        for fold, predict in self.by_fold.items():
            own_components = self.task.data[fold].sites.back(np.eye(total.shape[1]))  # over the sites
            total += _in_blocks(predict, x) @ final.sites(own_components)
        return total / len(self.by_fold)


def _in_blocks(predict: Predictor, x: Floats) -> Floats:
    return np.concatenate([predict(block) for block in np.array_split(x, 1 + len(x) // _ROWS_AT_ONCE)])


@dataclass(frozen=True)
class Blend:
    """The weighted mean of the teachers of one measurement."""

    task: Task
    fits: list[_Fits]
    weights: Floats
    held_out: Floats  # (wafers, sites): each from fits and weights that never saw its fold
    metrics: Floats  # (folds + 1, inputs): how much each counts in a distance, without each fold and with all

    @property
    def named_weights(self) -> dict[str, float]:
        return {each.teacher.name: float(w) for each, w in zip(self.fits, self.weights, strict=True)}

    def weight_of(self, counts: Callable[[Teacher], bool]) -> float:
        return float(self.weights @ [counts(each.teacher) for each in self.fits])

    def predict(self, x: Floats) -> Floats:
        return np.tensordot(self.weights, np.stack([each.predict(x) for each in self.fits]), 1)


def teach(problem: Problem, tasks: dict[str, Task], progress: Callable[[str], None]) -> dict[str, Blend]:
    """Try every teacher on one fold, cross-fit those that earn their cost, and blend them."""
    progress("Trying several kinds of model")
    fewest = np.min([np.bincount(problem.fold, task.measured) for task in tasks.values()], axis=0)
    trial = int(np.flatnonzero(fewest == fewest.max())[-1])  # the latest of the best measured folds
    tried = [[_Fits(teacher, task) for teacher in TEACHERS] for task in tasks.values()]
    _add_fits(problem, tried, [trial])

    progress("Testing the best of them on held-out lots")
    kept = [_worth_their_cost(problem, fits, trial) for fits in tried]
    _add_fits(problem, kept, [fold for fold in range(problem.folds) if fold != trial])

    progress("Blending them")
    return {name: _blend(problem, kept[i], tried[i]) for i, name in enumerate(tasks)}


def _add_fits(problem: Problem, by_measurement: list[list[_Fits]], folds: list[int]) -> None:
    """Fit without each of these folds. A teacher gets all its folds and measurements at once."""
    for teacher in TEACHERS:
        own = [each for fits in by_measurement for each in fits if each.teacher is teacher]
        if wanted := [(each, fold) for fold in folds for each in own]:
            predictors = teacher.fit(problem, [each.task.data[fold] for each, fold in wanted])
            for (each, fold), predict in zip(wanted, predictors, strict=True):
                each.by_fold[fold] = predict


def _worth_their_cost(problem: Problem, fits: list[_Fits], fold: int) -> list[_Fits]:
    """Drop, the dearest first, each teacher that the others can stand in for on this fold."""
    task = fits[0].task
    held = problem.fold == fold
    wafers = task.measured.sum()
    fits, predictions = _sound(fits, [each.held_out(problem, fold) for each in fits], task.y[held])
    if wafers * (problem.x.shape[1] + task.y.shape[1]) < _SMALL_TABLE:
        return fits
    grams = _error_grams(predictions, task.y[held], problem.lot[held], task.measured[held])

    def blend_error(chosen: list[int]) -> float:
        own = grams[:, chosen][:, :, chosen]
        weights = _simplex_weights(own)
        return float(np.einsum("da,dab,db->d", weights, own, weights).mean())

    kept = list(range(len(fits)))
    for dearest in reversed(kept[1:]):
        rest = [i for i in kept if i != dearest]
        teacher = fits[dearest].teacher
        if wafers >= teacher.kept_below and blend_error(rest) < (1 + teacher.price) * blend_error(kept):
            kept = rest
    return [fits[i] for i in kept]


def _sound(fits: list[_Fits], predictions: list[Floats], y: Floats) -> tuple[list[_Fits], Floats]:
    """Keep the fits that did not fail, and stack their predictions as (wafers, teachers, sites)."""
    is_kept = [True, *(not _has_failed(each, y) for each in predictions[1:])]  # a ridge cannot fail
    return list(compress(fits, is_kept)), np.stack(list(compress(predictions, is_kept)), 1)


def _has_failed(predictions: Floats, y: Floats) -> bool:
    limit = _BROKEN * (np.nansum(np.square(y)) + y.size)
    return bool(not np.isfinite(predictions).all() or np.nansum(np.square(predictions - y)) > limit)


def _blend(problem: Problem, fits: list[_Fits], tried: list[_Fits]) -> Blend:
    task = fits[0].task
    by_fold = [[each.held_out(problem, fold) for fold in range(problem.folds)] for each in fits]
    fits, predictions = _sound(fits, [problem.in_row_order(own) for own in by_fold], task.y)
    weights = np.empty((problem.folds + 1, len(fits)))  # without each fold, and then with all
    for fold, rows in enumerate(problem.outside_fold(task.measured)):
        weights[fold] = _simplex_weights(_error_grams(predictions, task.y, problem.lot, rows)).mean(0)
    weights[weights < _LEAST_WEIGHT] = 0
    weights /= weights.sum(1, keepdims=True)

    is_used = weights[-1] > 0
    used = list(compress(fits, is_used))
    _add_fits(problem, [[each for each in used if not each.teacher.averages]], [problem.folds])
    some = task.data[-1].at_most(_CHECKED_WAFERS, problem.settings.seed)
    for each in used:  # no fold can judge a final fit, so it must at least reproduce some of its own wafers
        if _has_failed(each.predict(problem.x[some.rows]), some.y):
            each.by_fold.pop(problem.folds, None)
    held_out = np.einsum("wt,wts->ws", weights[problem.fold], predictions)
    return Blend(task, used, weights[-1, is_used], held_out, _metrics(problem, tried))


def _metrics(problem: Problem, tried: list[_Fits]) -> Floats:
    """Take the Gaussian process's, scaled to one spread. A fold that has none takes the mean of all."""
    every = [item for each in tried for item in each.by_fold.items()]
    found = {fold: fit.metric for fold, fit in every if isinstance(fit, GaussianProcess)}
    mean = np.exp(np.log(np.array(list(found.values())).clip(1e-20)).mean(0))
    metrics = np.array([found.get(fold, mean) for fold in range(problem.folds)] + [mean])
    spreads = np.linalg.norm(metrics * problem.x.std(0), axis=1, keepdims=True)
    return np.asarray(metrics / spreads.clip(1e-20))


def _error_grams(predictions: Floats, y: Floats, lot: Ints, rows: Bools) -> Floats:
    """Resample the lots into (draws, teachers, teachers): with weights w, the squared error is wᵀ·this·w.

    Weights that are averaged over the draws are nearly even when lots are few.
    """
    errors = np.nan_to_num(predictions[rows] - y[rows, None])
    group = np.unique(lot[rows], return_inverse=True)[1] % _MOST_GROUPS
    by_group = np.zeros((group.max(initial=0) + 1, errors.shape[1], errors.shape[1]))
    np.add.at(by_group, group, errors @ errors.mT)
    draws = np.random.default_rng(0).exponential(size=(_DRAWS, len(by_group)))
    return np.tensordot(draws, by_group, 1)


def _simplex_weights(grams: Floats) -> Floats:
    """Find for each matrix the positive weights that sum to 1 and err least, by Frank-Wolfe steps."""
    each = np.arange(len(grams))
    weights = np.full(grams.shape[:2], 1 / grams.shape[1])
    for step in range(_SIMPLEX_STEPS):
        best = np.einsum("dab,db->da", grams, weights).argmin(1)
        weights *= 1 - 2 / (step + 3)
        weights[each, best] += 2 / (step + 3)
    return weights


@dataclass(frozen=True)
class Examples:
    x: Floats  # the real wafers first
    y: Floats
    real: int
    unit: Floats  # the teachers' own error in each output, which says how closely it must be copied


def fit_trunk(problem: Problem, blends: list[Blend]) -> Mlp:
    """Fit the network that predicts every site of every blend."""
    every = np.ones(len(problem.x), dtype=bool)
    real = problem.x[problem.some_rows(every, _MOST_REAL)]
    anchors = problem.x[problem.some_rows(every, _MOST_ANCHORS)]
    finals = [blend.task.data[-1] for blend in blends]

    def predict(x: Floats) -> Floats:
        return np.hstack([blend.predict(x) for blend in blends])

    view = finals[0].view
    if view.directions is not None:  # a teacher may use inputs that a narrow view leaves out
        steps = np.eye(real.shape[1], dtype=np.float32)
        slopes = (predict(real.mean(0) + steps) - predict(real.mean(0) - steps)) / 2
        view = Projection(np.hstack([view.directions, slopes], dtype=np.float32))
    roughness = max(blend.weight_of(lambda teacher: teacher.rough) for blend in blends)
    is_rough = view.directions is None and roughness > _ROUGH

    count = np.clip(_MIXTURES_PER_WAFER * len(real), _FEWEST_MIXTURES, _MOST_MIXTURES[is_rough])
    metric = np.mean([blend.metrics[-1] for blend in blends], axis=0)
    x = np.vstack([real, _mixtures(anchors, metric, problem.steps(count), problem.settings.seed)])
    widths = [data.y.shape[1] for data in finals]
    errors = [np.sqrt(np.nanmean((blend.held_out - blend.task.y) ** 2)) for blend in blends]
    unit = (np.repeat(errors, widths) + _LEAST_ERROR) / site_weights(widths)
    examples = Examples(view(x), predict(x), len(real), unit)
    if max(blend.weight_of(lambda teacher: teacher.stepped) for blend in blends) > _ROUGH:
        network = distil(problem, examples, is_rough)
    else:
        crosses = _crosses(real, problem.settings.seed)
        network = _cheapest_copy(problem, examples, is_rough, view(crosses), predict(crosses))
    to_sites = block_diag(*(data.sites.back(np.eye(data.y.shape[1])) for data in finals))
    return projected(network, first=view.directions, last=to_sites)


def _mixtures(x: Floats, metric: Floats, count: int, seed: int) -> Floats:
    """Make plausible new wafers, by moving real ones part of the way to a neighbour.

    Half move along a line, and half input by input. Some borrow inputs from any wafer, as a new lot might.
    """
    rng = np.random.default_rng(seed)
    wafers, inputs = x.shape
    search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, wafers)).fit(x * metric)
    near = search.kneighbors(x * metric, return_distance=False)
    start = rng.integers(wafers, size=count)
    end = near[start, rng.integers(near.shape[1], size=count)]
    end = np.where(rng.random(count) < _FAR_SHARE, rng.integers(wafers, size=count), end)

    def draw(columns: int) -> Floats:
        return rng.random((count, columns), dtype=np.float32)

    share = _FURTHEST_STEP * draw(1)
    step = np.where(draw(1) < 0.5, share, draw(inputs) < share)
    moved = x[start] + step * (x[end] - x[start])
    borrowed = x[rng.integers(wafers, size=(count, inputs), dtype=np.int32), np.arange(inputs)]
    return np.where(draw(inputs) < _MOST_BORROWED * draw(1) ** 2, borrowed, moved)


def _crosses(x: Floats, seed: int) -> Floats:
    """Make wafers that are far from any real one, by taking each input from either of two at random."""
    rng = np.random.default_rng(seed)
    one, other = (x[rng.integers(len(x), size=_CROSSES)] for _ in range(2))
    return np.where(rng.random(one.shape) < 0.5, one, other)


def _cheapest_copy(problem: Problem, examples: Examples, is_rough: bool, x: Floats, y: Floats) -> Mlp:
    """Distil into half the width, which scores twice as fast, unless the full width copies `y` better.

    That is judged far from the real wafers, since near them a wide network gains by copying their noise.
    """

    def miss(network: Mlp) -> Floats:
        return np.asarray(np.square((network(x) - y) / examples.unit).mean(0))

    half = problem.settings.model_copy(update={"width": problem.settings.width // 2})
    narrow = distil(replace(problem, settings=half), examples, is_rough=False)
    if miss(narrow).max() <= _CLOSE_COPY:
        return narrow
    wide = distil(problem, examples, is_rough)
    return narrow if (miss(narrow) - miss(wide)).max() <= _CLOSE_COPY else wide


def distil(problem: Problem, examples: Examples, is_rough: bool) -> Mlp:
    device = problem.device
    inputs = examples.x.shape[1]
    waves = int(np.clip(_WAVE_FEATURES // inputs, *_WAVES)) if is_rough else 0
    frequencies = (_SLOWEST, max(waves**2 / 4, _FASTEST))
    net = Regressor(1, inputs, examples.y.shape[1], problem.settings, waves, frequencies).to(device)
    x, y, unit = (to_tensor(values, device) for values in (examples.x, examples.y, examples.unit))

    def loss() -> Tensor:
        real = torch.randint(examples.real, (1, _REAL_IN_BATCH), device=device)
        rows = torch.cat([real, torch.randint(len(x), (1, _ANY_IN_BATCH), device=device)], 1)
        error = (net(x[rows]) - y[rows]) / unit
        return huber(error, _HUBER_BEND).mean() + _GATE_PENALTY * net.gate_penalty()

    wanted = max(_STEPS_PER_WAFER * examples.real, _STEPS_AT_UNIT_ERROR / examples.unit.mean())
    optimise(net, loss, problem.steps(np.clip(wanted, *_STEPS)), rate=0.015, decay=0.01)
    return net.export(0)
