"""Fit an HCM head to what the origin leaves on unseen lots, as plain a head as those lots allow.

Train many versions of one HCM head side by side: each degree of freedom, without each fold.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor, nn

from hcm_monitor.model.network import Head, Memory, Mlp, disagreement, origin_side_inputs
from hcm_monitor.nn import HCMHead, HCMLoss, HCMOutput, decompose, mixup
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.stats import Bools, Floats, Ints, hcm
from hcm_monitor.stats.metrics import ranks, site_rms
from hcm_monitor.training.folds import chance_z, leading_components, lot_z, telling_inputs
from hcm_monitor.training.networks import (
    Backbone,
    Sampler,
    export,
    optimise,
    parameter_groups,
    projected,
    to_array,
    to_tensor,
)
from hcm_monitor.training.problem import FULL_STEPS, Problem, Task, cross_predict

_WIDTH = 32  # one hidden layer of this size is enough for a noise law
_SHUT_GATE = 0.3  # where a penalised gate starts: near enough to shut in a short run
_OPEN_GATE = 1.5  # where that of a screened input starts: steep enough for a threshold
_PRIOR_WAFERS = 300  # how many residuals it takes to outweigh a prior
_PRIOR_LOTS = 50  # and how many lots to show a direction, since a lot's wafers miss the same way
_MOST_BATCH = 512
_RATE = 0.01


@dataclass(frozen=True)
class Freedom:
    """How much a head may find beyond the inputs that screening picked for it."""

    gate_penalty: float | None  # on each other input, over √wafers; None shuts them out


@dataclass(frozen=True)
class Schedule:
    ladder: tuple[Freedom, ...]  # the plainest first
    steps_per_wafer: int
    steps: tuple[int, int]
    decay: float


# A head that also predicts the target needs more of everything than one that only sizes the error.
_SIZING = Schedule(
    (Freedom(None), Freedom(0.3), Freedom(0.05)), steps_per_wafer=1, steps=(150, 400), decay=1.0
)
_PREDICTING = Schedule((Freedom(0.1), Freedom(0.003)), steps_per_wafer=3, steps=(600, FULL_STEPS), decay=0.01)


def schedule(task: Task) -> Schedule:
    return _PREDICTING if task.published else _SIZING


def criterion(settings: TrainingSettings, published: bool) -> HCMLoss:
    return HCMLoss(
        "power" if settings.loss == "auto" else settings.loss,
        power=settings.power,
        lambda_norm=settings.lambda_norm,
        weighted=published,
        gamma=settings.loss == "auto" and not published,
    )


class Members(nn.Module):
    """For each freedom: a head without each fold, then one that sees every lot."""

    def __init__(self, problem: Problem, task: Task, picked: Bools, dims: int, prior: Floats) -> None:
        """`picked` is (folds + 1, features). `prior` has the slopes from the last features to log R̂."""
        super().__init__()
        device = problem.device
        ladder = schedule(task).ladder
        wafers = int(task.measured.sum())
        count = len(ladder) * len(picked)
        width, depth = (problem.settings.width, problem.settings.depth) if task.published else (_WIDTH, 1)
        self.backbone = Backbone(count, picked.shape[1], width, depth)
        self.head = HCMHead(width, dims, members=count)
        self.published = task.published

        gates = np.where(np.tile(picked, (len(ladder), 1)), _OPEN_GATE, _SHUT_GATE)
        if not task.published:
            self.backbone.gate.data = torch.as_tensor(gates[:, None], dtype=torch.float32)
        admitted = np.vstack([picked | (freedom.gate_penalty is not None) for freedom in ladder])
        penalties = np.vstack([np.where(picked, 0, freedom.gate_penalty or 0) for freedom in ladder])
        self.admitted = to_tensor(admitted[:, None], device)
        self.gate_penalty = to_tensor(penalties[:, None] / np.sqrt(wafers), device)

        self.prior = to_tensor(prior[:, None], device)
        self.slopes = nn.Parameter(self.prior.repeat(count, 1, 1))
        self.pull = 0.0 if task.published else _PRIOR_WAFERS / wafers
        lots = len(np.unique(problem.lot[task.measured]))
        self.direction_pull = 0.0 if task.published else self.pull + _PRIOR_LOTS / lots
        # A wrapped prediction is passed on as it is: d̂ is held at zero, so that u is R̂.
        self.wraps = task.origin is not None and not task.published
        if self.wraps:
            self.head.linear.weight.data[..., 1:] = 0

    def forward(self, x: Tensor) -> HCMOutput:
        out = self.head.forward(self.backbone(x * self.admitted))
        magnitude = out.magnitude * (x[..., -len(self.prior) :] @ self.slopes)[..., 0].exp()
        direction = out.direction.detach() if self.wraps else out.direction
        return HCMOutput(magnitude.log1p() if self.published else magnitude, direction)

    def penalty(self) -> Tensor:
        """A good origin leaves little direction to learn, and chasing it would blur u."""
        last = self.head.linear
        direction = last.weight[..., 1:].square().sum() + last.bias[..., 1:].square().sum()
        slopes = (self.slopes - self.prior).square().sum()
        gates = (self.gate_penalty * self.backbone.gate.abs()).sum()
        return gates + self.pull * slopes + self.direction_pull * direction

    def export(self, member: int) -> tuple[Mlp, Floats]:
        """The layers, and the slopes."""
        layers = export(self.backbone, self.head.linear, member)
        admitted = np.diag(to_array(self.admitted[member, 0]))
        return projected(layers, first=admitted), to_array(self.slopes[member, :, 0])


def train_members(
    problem: Problem, task: Task, features: Floats, residual: Floats, picked: Bools, prior: Floats
) -> Members:
    device = problem.device
    plan = schedule(task)
    wafers = int(task.measured.sum())
    members = Members(problem, task, picked, residual.shape[1], prior).to(device)
    sample = Sampler(np.tile(problem.outside_fold(task.measured), (len(plan.ladder), 1)), _MOST_BATCH, device)
    x = to_tensor(features, device)
    y = to_tensor(residual, device)
    loss_of = criterion(problem.settings, task.published)
    if task.published:
        members.head.linear.bias.data[..., 1:] = decompose(y.nan_to_num())[1].sum(0) / wafers

    def loss() -> Tensor:
        rows = sample()
        batch, target = mixup(x[rows], y[rows], problem.settings.mixup, dim=1)
        return loss_of.each(members(batch), target).mean(1).sum() + members.penalty()

    steps = problem.steps(np.clip(plan.steps_per_wafer * wafers, *plan.steps))
    optimise(parameter_groups(members, plan.decay), loss, steps, _RATE)
    return members


# Until the residuals say otherwise, error grows as these powers of the side inputs.
_MEMORY_POWERS = (0.4, 0.05, 0.1, 0.05, 0.1)
_TORN_POWER = 0.4  # of how torn the origin is between classes
_DISAGREEMENT_POWER = 1.0  # of how far a wrapped prediction is from our own

_FALSE_PICK = 0.05  # the chance that screening picks an input where the noise is constant
_MOST_PICKED = 12
_MOST_SCREENED = 20_000  # wafers
_HURDLE = 1.0  # standard errors over lots, by which a freer head must beat the plainest
_FAINT = 0.05  # how far the powers move log u, until the residuals speak for more
_MOST_DIMENSIONS = 32  # of a residual whose direction is learned in full
_DIRECTIONS = 8  # that are learned of a larger one


@dataclass(frozen=True)
class Recall:
    memory: Memory
    side_inputs: Floats  # of every wafer, from neighbours outside its fold


@dataclass(frozen=True)
class Candidate:
    head: Head
    unseen: hcm.Scores
    losses: Floats  # of each measured wafer, from a head without its fold


def fit_head(
    problem: Problem,
    task: Task,
    origin: Floats,
    outputs: list[int],
    recall: Recall | None = None,
    own: Floats | None = None,
) -> Candidate:
    """`origin`, and our `own` prediction beside a wrapped one, are out of sample."""
    measured = task.measured
    residual = np.tile(task.y - origin, 2 if task.y.shape[1] == 1 else 1)
    scale = max(float(np.linalg.norm(np.nan_to_num(residual[measured]), axis=1).mean()), 1e-9)
    residual /= scale
    side, powers = _side_inputs(task, origin, scale, recall, own)
    blank = Head(
        layers=Mlp(powers, powers, [], []),  # filled in with the slopes, once they are trained
        slopes=powers * side.std(0),
        scale=scale,
        side_centre=side.mean(0),
        side_spread=np.where(side.std(0) > 1e-9, side.std(0), np.inf),
        is_class=task.is_class,
        published=task.published,
        mixed_classes=task.is_class and task.published and problem.settings.mixup > 0,
        trunk_outputs=outputs,
        memory=recall.memory if recall else None,
    )
    features = blank.features(problem.x, side)

    def candidate(heads: list[Head]) -> Candidate:
        raw = cross_predict(problem, list(heads), features)
        out = HCMOutput.from_raw(torch.as_tensor(raw[measured]))
        losses = criterion(problem.settings, task.published).each(out, torch.as_tensor(residual[measured]))
        return Candidate(heads[-1], blank.finish(origin, raw), losses.numpy())

    ladder = _trained(problem, task, blank, features, residual)
    if not task.published:
        spread = float(np.std(features[:, -len(powers) :] @ blank.slopes))
        faint = replace(blank, slopes=blank.slopes * _FAINT / max(spread, _FAINT))
        ladder = [_untrained(problem, task, plain, features, residual) for plain in (faint, blank)] + ladder
    return _choose([candidate(heads) for heads in ladder], problem.lot[measured])


def _choose(candidates: list[Candidate], lot: Ints) -> Candidate:
    """The plainest, unless others surely beat it. One that diverged is passed on, so that it is reported."""
    plainest, *freer = candidates
    for candidate in candidates:
        if np.isnan(candidate.unseen.u).any():
            return candidate
    better = [each for each in freer if lot_z(plainest.losses - each.losses, lot) > _HURDLE]
    return min(better, key=lambda each: float(each.losses.mean()), default=plainest)


def _side_inputs(
    task: Task, origin: Floats, scale: float, recall: Recall | None, own: Floats | None
) -> tuple[Floats, Floats]:
    """(wafers, side inputs), and the power of each."""
    side = [origin_side_inputs(origin, task.is_class)]
    powers = [_TORN_POWER if task.is_class and not task.published else 0.0] * side[0].shape[1]
    if own is not None:
        side.append(disagreement(origin, own, scale))
        powers.append(_DISAGREEMENT_POWER)
    if recall:
        side.append(recall.side_inputs)
        powers += _MEMORY_POWERS
    return np.hstack(side), np.array(powers)


def _untrained(problem: Problem, task: Task, blank: Head, features: Floats, residual: Floats) -> list[Head]:
    """Heads with nothing but their slopes, and the mean error of the lots that each may see."""
    inputs = features.shape[1]
    dims = residual.shape[1]
    lengths = site_rms(residual) * np.sqrt(dims) / np.exp(features[:, -len(blank.slopes) :] @ blank.slopes)
    no_waves = np.empty((0, inputs), dtype=np.float32)
    weights: list[Floats] = [np.zeros((inputs, 1), np.float32), np.zeros((1, 1 + dims), np.float32)]
    heads = []
    for seen in problem.outside_fold(task.measured):
        bias = np.zeros(1 + dims, dtype=np.float32)
        bias[0] = np.log(max(lengths[seen].mean(), 1e-9))
        layers = Mlp(no_waves, no_waves, weights, [np.zeros(1, np.float32), bias])
        heads.append(replace(blank, layers=layers))
    return heads


def _trained(
    problem: Problem, task: Task, blank: Head, features: Floats, residual: Floats
) -> list[list[Head]]:
    """For each freedom, a head without each fold and then one that saw all."""
    picked = _picked(problem, task, features, residual)
    is_used = np.ones(features.shape[1], dtype=bool)
    if task.lessons[-1].view.directions is not None and not task.published:  # too many to try them all
        is_used[:] = picked.any(0)
        is_used[-len(blank.slopes) :] = True
    residual, to_sites = (residual, None) if task.published else _few_dimensions(residual)
    members = train_members(problem, task, features[:, is_used], residual, picked[:, is_used], blank.slopes)

    def head(member: int) -> Head:
        layers, slopes = members.export(member)
        from_all = np.equal.outer(np.arange(len(is_used)), np.flatnonzero(is_used)).astype(np.float32)
        return replace(blank, layers=projected(layers, first=from_all, last=to_sites), slopes=slopes)

    places = np.arange(len(schedule(task).ladder) * len(picked)).reshape(-1, len(picked))
    return [[head(member) for member in row] for row in places]


def _picked(problem: Problem, task: Task, features: Floats, residual: Floats) -> Bools:
    """(folds + 1, features): those that plainly change the error's size in the lots that a head may see."""
    picked = np.zeros((problem.folds + 1, features.shape[1]), dtype=bool)
    if task.published:
        return picked
    least_z = chance_z(features.shape[1], _FALSE_PICK)
    for member, seen in enumerate(problem.outside_fold(task.measured)):
        rows = problem.some_rows(seen, _MOST_SCREENED)
        # Ranks tame heavy tails, and squaring them attends to the large errors, which say most of the noise.
        size = (ranks(site_rms(residual[rows])) / len(rows)) ** 2
        # Apart, so that the neighbours' errors cannot stand in for the sensor that causes them.
        for columns in np.split(np.arange(features.shape[1]), [problem.x.shape[1]]):
            found = telling_inputs(features[rows][:, columns], size, least_z, _MOST_PICKED, problem.lot[rows])
            picked[member, columns[found]] = True
    picked[-1] |= picked[:-1].sum(0) > 1  # the folds vouch for the final head, so it gets what they had
    return picked


def _few_dimensions(residual: Floats) -> tuple[Floats, Floats | None]:
    """Many sites as a few components, and one more that keeps each residual's length.

    Also returns the matrix from a head's raw output for those to its raw output for the sites.
    """
    dims = residual.shape[1]
    if dims <= _MOST_DIMENSIONS:
        return residual, None
    complete = np.nan_to_num(residual)
    basis = leading_components(complete, _DIRECTIONS)
    along = complete @ basis
    rest = np.sqrt((dims * site_rms(residual) ** 2 - np.square(along).sum(1)).clip(0))
    either_way = np.resize([1, -1], len(rest))  # so that there is no direction to learn in it
    to_sites = block_diag([[1]], np.vstack([basis.T, np.zeros(dims)]))
    return np.column_stack([along, either_way * rest]), to_sites
