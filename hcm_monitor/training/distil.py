"""Copy the blended teachers into one network, on real wafers and on mixtures of neighbours.

Take from a network with waves the features that its gates have all but shut, which makes it quicker.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor
from torch.nn.functional import huber_loss

from hcm_monitor.model.network import Mlp, distances
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.training.blend import Blend
from hcm_monitor.training.folds import Projection, site_weights
from hcm_monitor.training.networks import Regressor, optimise, parameter_groups, projected, to_tensor
from hcm_monitor.training.problem import Problem, Task

_MOST_CHANGE = 0.02  # in any output, as an RMS, of the error that it has anyway
_FEWEST_DROPPED = 128  # fewer would save next to nothing
_MOST_EXAMPLES = 20_000


def pruned(mlp: Mlp, x: Floats, errors: Floats) -> Mlp:
    """A feature that goes has weights of zero, and its mean is in the bias. `errors` is (outputs,)."""
    if not mlp.phase.size:
        return mlp
    x = x[np.random.default_rng(0).permutation(len(x))[:_MOST_EXAMPLES]]
    features = mlp.features(x)
    means = features.mean(0)
    weakest_first = np.argsort(features.std(0) * np.linalg.norm(mlp.weights[0], axis=1))
    before = mlp(x)

    def without(count: int) -> Mlp:
        dropped = weakest_first[:count]
        weight = mlp.weights[0].copy()
        bias = mlp.biases[0] + means[dropped] @ weight[dropped]
        weight[dropped] = 0
        return replace(mlp, weights=[weight, *mlp.weights[1:]], biases=[bias, *mlp.biases[1:]])

    def shows(count: int) -> bool:
        change = np.sqrt(np.square(without(count)(x) - before).mean(0))
        return bool((change > _MOST_CHANGE * errors).any())

    count = bisect_left(range(len(weakest_first)), True, key=shows) - 1
    return without(count) if count >= _FEWEST_DROPPED else mlp


_MOST_REAL = 30_000  # wafers
_MOST_ANCHORS = 8192  # wafers that mixtures start from; finding their neighbours costs their square
_MIXTURES_PER_WAFER = 40
_FEWEST_MIXTURES = 10_000
_MOST_MIXTURES = {False: 15_000, True: 70_000}  # by roughness: steps take more points to pin down
_NEIGHBOURS = 13  # the wafer itself and a dozen
_FAR_SHARE = 0.15  # of the mixtures, which move towards any wafer
_FURTHEST_STEP = 0.6  # of the way there
_MOST_BORROWED = 0.3  # of a mixture's inputs

_ROUGH = 0.35  # the weight of rough teachers from which the network gets periodic features
_WAVE_FEATURES = 256  # over all inputs, which bounds the cost of the first layer
_WAVES = (4, 64)  # for each input
_SLOWEST = 2.0  # radians for each standard deviation
_FASTEST = 40.0  # at least; more waves reach further

_REAL_IN_BATCH = 48
_ANY_IN_BATCH = 208
_STEPS_PER_WAFER = 0.5  # more would copy the teachers' noise, and predict no better
_STEPS_AT_UNIT_ERROR = 900  # teachers that err less have to be copied more closely
_STEPS = (1500, 4000)
_RATE = 0.015
_DECAY = 0.01
_HUBER_BEND = 0.3  # of the teachers' own error: past that, a miss is a step that cannot be copied
_GATE_PENALTY = 2e-5
_LEAST_ERROR = 0.02  # of the target's spread, so that a noise-free target does not take all the effort


@dataclass(frozen=True)
class Examples:
    x: Floats  # the real wafers first
    y: Floats
    real: int
    unit: Floats  # the teachers' own error in each output, which says how closely it must be copied


def fit_trunk(problem: Problem, tasks: list[Task], blends: list[Blend]) -> Mlp:
    every = np.ones(len(problem.x), dtype=bool)
    real = problem.x[problem.some_rows(every, _MOST_REAL)]
    anchors = problem.x[problem.some_rows(every, _MOST_ANCHORS)]
    finals = [task.lessons[-1] for task in tasks]
    view = _with_slopes(finals[0].view, blends, real.mean(0))
    is_rough = view.directions is None and max(blend.roughness for blend in blends) > _ROUGH

    metric = np.mean([blend.metrics[-1] for blend in blends], axis=0)
    count = np.clip(_MIXTURES_PER_WAFER * len(real), _FEWEST_MIXTURES, _MOST_MIXTURES[is_rough])
    x = np.vstack([real, mixtures(anchors, metric, problem.steps(count), problem.settings.seed)])
    widths = [lesson.y.shape[1] for lesson in finals]
    errors = [np.sqrt(np.nanmean((b.unseen - task.y) ** 2)) for b, task in zip(blends, tasks, strict=True)]
    examples = Examples(
        x=view(x),
        y=np.hstack([blend.predict(x) for blend in blends]),
        real=len(real),
        unit=(np.repeat(errors, widths) + _LEAST_ERROR) / site_weights(widths),
    )
    to_sites = block_diag(*(lesson.sites.back(np.eye(lesson.y.shape[1])) for lesson in finals))
    trunk = projected(distil(problem, examples, is_rough), first=view.directions, last=to_sites)
    return pruned(trunk, x, np.repeat(errors, [task.y.shape[1] for task in tasks]))


def _with_slopes(view: Projection, blends: list[Blend], centre: Floats) -> Projection:
    """A narrow view, widened by the blends' slopes, since a teacher may use inputs that it leaves out."""
    if view.directions is None:
        return view
    steps = np.eye(len(centre), dtype=np.float32)
    slopes = np.hstack([blend.predict(centre + steps) - blend.predict(centre - steps) for blend in blends])
    return Projection(np.hstack([view.directions, slopes / 2], dtype=np.float32))


def mixtures(x: Floats, metric: Floats, count: int, seed: int) -> Floats:
    """Plausible new wafers: each moves part of the way to a neighbour, along a line or input by input,
    and some borrow a few inputs from any wafer, as a new lot might."""
    rng = np.random.default_rng(seed)
    wafers, inputs = x.shape
    near = _nearest(x * metric, min(_NEIGHBOURS, wafers))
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


def _nearest(points: Floats, count: int) -> Ints:
    blocks = np.array_split(points, 1 + len(points) // 512)
    return np.vstack(
        [np.argpartition(distances(rows, points), count - 1)[:, :count].copy() for rows in blocks]
    )


def distil(problem: Problem, examples: Examples, is_rough: bool) -> Mlp:
    device = problem.device
    inputs = examples.x.shape[1]
    waves = int(np.clip(_WAVE_FEATURES // inputs, *_WAVES)) if is_rough else 0
    pitch = (_SLOWEST, max(waves**2 / 4, _FASTEST))
    net = Regressor(1, inputs, examples.y.shape[1], problem.settings, waves, pitch).to(device)
    x, y, unit = (to_tensor(values, device) for values in (examples.x, examples.y, examples.unit))

    def loss() -> Tensor:
        real = torch.randint(examples.real, (1, _REAL_IN_BATCH), device=device)
        rows = torch.cat([real, torch.randint(len(x), (1, _ANY_IN_BATCH), device=device)], 1)
        miss = (net(x[rows]) - y[rows]) / unit
        fit = huber_loss(miss, torch.zeros_like(miss), delta=_HUBER_BEND)
        return fit + _GATE_PENALTY * net.backbone.gate_penalty().sum()

    wanted = max(_STEPS_PER_WAFER * examples.real, _STEPS_AT_UNIT_ERROR / examples.unit.mean())
    steps = problem.steps(np.clip(wanted, *_STEPS))
    optimise(parameter_groups(net, _DECAY), loss, steps, _RATE)
    return net.export(0)
