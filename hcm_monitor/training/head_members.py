"""Train many versions of one HCM head side by side: each degree of freedom, without each fold."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hcm_monitor.method import Bools, Floats
from hcm_monitor.model.network import Mlp
from hcm_monitor.nn import HCMHead, HCMLoss, HCMOutput, decompose, mixup
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.training.backbone import Backbone, export, parameter_groups, projected
from hcm_monitor.training.loop import Sampler, optimise, to_array, to_tensor
from hcm_monitor.training.problem import FULL_STEPS, Problem, Task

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
