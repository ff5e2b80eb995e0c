"""Networks as teachers. A fold's measurements share one, and the folds' networks train side by side."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from hcm_monitor.method import Floats
from hcm_monitor.model.network import Mlp
from hcm_monitor.training.backbone import Regressor, parameter_groups
from hcm_monitor.training.lessons import Lesson, column_ranges, site_weights
from hcm_monitor.training.loop import Sampler, optimise, to_tensor
from hcm_monitor.training.problem import FULL_STEPS, Problem
from hcm_monitor.training.teachers.member import Member

_WAVE_FEATURES = 160  # over all inputs, which bounds the cost of the first layer
_WAVES = (1, 4)  # for each input
_PITCH = (1.0, 6.0)  # radians for each standard deviation: slow enough not to fit the noise
_STEPS_PER_WAFER = 8.5  # over √inputs: with more inputs, a network starts to fit the noise sooner
_FEWEST_STEPS = 400
_MOST_BATCH = 1024
_RATE = 0.01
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
    optimise(parameter_groups(net, _DECAY), loss, steps, _RATE)
    return [net.export(member) for member in range(len(x))]
