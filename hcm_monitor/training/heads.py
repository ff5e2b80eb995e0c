"""Fit an HCM head to what the origin leaves on unseen lots."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from hcm_monitor.method import Floats, hcm
from hcm_monitor.model.memory import Memory
from hcm_monitor.model.network import Head, Mlp, disagreement, origin_side_inputs
from hcm_monitor.nn import HCMHead, HCMLoss, HCMOutput, decompose, mixup
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.training.backbone import Backbone, export, parameter_groups
from hcm_monitor.training.loop import Sampler, optimise, to_array, to_tensor
from hcm_monitor.training.problem import Problem, Task, cross_predict

# Over √wafers; the folds choose among them. A head that also predicts the target gets lighter ones.
_GATE_PENALTIES = {False: (3.0, 0.6, 0.1), True: (0.1, 0.003)}
# Until the residuals say otherwise, error grows as these powers of the memory's side inputs.
_MEMORY_POWERS = (0.4, 0.05, 0.1, 0.05, 0.1)
_PRIOR_WAFERS = 300  # how many residuals it takes to outweigh a prior


@dataclass(frozen=True)
class Candidate:
    head: Head
    unseen: hcm.Scores
    loss: float  # per wafer, on unseen lots


class Members(nn.Module):
    """For each gate penalty: a head per fold, then one that sees every lot."""

    def __init__(self, problem: Problem, task: Task, features: int, dims: int, prior: Floats) -> None:
        super().__init__()
        penalties, wafers = _GATE_PENALTIES[task.published], int(task.measured.sum())
        self.variants, self.each = len(penalties), problem.folds + 1
        count, settings = self.variants * self.each, problem.settings
        width, depth = (settings.width, settings.depth) if task.published else (32, 1)
        self.backbone = Backbone(count, features, width, depth)
        self.backbone.gate.data.fill_(1.0 if task.published else 0.3)  # near enough to shut in a short run
        self.head = HCMHead(width, dims, members=count)
        self.prior = to_tensor(prior[:, None], problem.device)
        self.slopes = nn.Parameter(self.prior.repeat(count, 1, 1))
        self.gate_penalty = to_tensor(np.repeat(penalties, self.each) / np.sqrt(wafers), problem.device)
        self.published = task.published
        # A wrapped prediction is passed on as it is: d̂ is held at zero, so that u is R̂.
        self.wraps = task.origin is not None and not task.published
        if self.wraps:
            self.head.linear.weight.data[..., 1:] = 0
        self.pull = 0.0 if task.published else _PRIOR_WAFERS / wafers

    def forward(self, x: Tensor) -> HCMOutput:
        out = self.head.forward(self.backbone(x))
        magnitude = out.magnitude * (x[..., -len(self.prior) :] @ self.slopes)[..., 0].exp()
        direction = out.direction.detach() if self.wraps else out.direction
        return HCMOutput(magnitude.log1p() if self.published else magnitude, direction)

    def penalty(self) -> Tensor:
        """A good origin leaves little direction to learn, and chasing it would blur u."""
        away = self.head.linear.weight[..., 1:].square().sum() + (self.slopes - self.prior).square().sum()
        return (self.gate_penalty * self.backbone.gate_penalty()).sum() + self.pull * away

    def export(self, blank: Head, variant: int, fold: int) -> Head:
        member = variant * self.each + fold
        layers = export(self.backbone, self.head.linear, member)
        return replace(blank, layers=layers, slopes=to_array(self.slopes[member, :, 0]))


def _loss(settings: TrainingSettings, published: bool) -> HCMLoss:
    return HCMLoss(
        "power" if settings.loss == "auto" else settings.loss,
        power=settings.power,
        lambda_norm=settings.lambda_norm,
        weighted=published,
        gamma=settings.loss == "auto" and not published,
    )


def train_members(problem: Problem, task: Task, features: Floats, residual: Floats, prior: Floats) -> Members:
    device, n = problem.device, int(task.measured.sum())
    members = Members(problem, task, features.shape[1], residual.shape[1], prior).to(device)
    allowed = np.tile(problem.outside_fold(task.measured, members.each), (members.variants, 1))
    sample = Sampler(allowed, int(np.clip(n // 60, min(n, 128), 512)), device)
    x, y = to_tensor(features, device), to_tensor(residual, device)
    criterion = _loss(problem.settings, task.published)
    if task.published:
        members.head.linear.bias.data[..., 1:] = decompose(y.nan_to_num())[1].sum(0) / n

    def loss() -> Tensor:
        rows = sample()
        batch, target = mixup(x[rows], y[rows], problem.settings.mixup, dim=1)
        return criterion.each(members(batch), target).mean(1).sum() + members.penalty()

    steps, decay = (np.clip(3 * n, 600, 2500), 0.01) if task.published else (np.clip(n, 150, 400), 1.0)
    optimise(parameter_groups(members, decay), loss, problem.steps(steps), 0.01)
    return members


def fit_head(
    problem: Problem,
    task: Task,
    origin: Floats,
    outputs: list[int],
    memory: tuple[Memory, Floats] | None = None,
    own: Floats | None = None,
) -> Candidate:
    """`origin`, the memory's side inputs, and our `own` prediction beside a wrapped one are out of sample."""
    measured = task.measured
    residual = np.tile(task.y - origin, 2 if task.y.shape[1] == 1 else 1)
    scale = max(float(np.linalg.norm(np.nan_to_num(residual[measured]), axis=1).mean()), 1e-9)
    side = origin_side_inputs(origin, task.is_class)
    powers = np.full(side.shape[1], 0.4 if task.is_class and not task.published else 0.0)
    if own is not None:
        side = np.hstack([side, disagreement(origin, own, scale)])
        powers = np.append(powers, 1.0)
    if memory:
        side = np.hstack([side, memory[1]])
        powers = np.concatenate([powers, _MEMORY_POWERS])
    blank = Head(
        layers=Mlp(powers, powers, [], []),  # filled in with the slopes, once they are trained
        slopes=powers,
        scale=scale,
        side_centre=side.mean(0),
        side_spread=np.where(side.std(0) > 1e-9, side.std(0), np.inf),
        is_class=task.is_class,
        published=task.published,
        trunk_outputs=outputs,
        memory=memory[0] if memory else None,
    )
    features = blank.features(problem.x, side)
    members = train_members(problem, task, features, residual / scale, powers * side.std(0))

    def candidate(variant: int) -> Candidate:
        member = partial(members.export, blank, variant)
        raw = cross_predict(problem, [member(fold) for fold in range(problem.folds)], features)
        out, target = (
            HCMOutput.from_raw(torch.as_tensor(raw[measured])),
            torch.as_tensor(residual[measured] / scale),
        )
        loss = float(_loss(problem.settings, task.published)(out, target))
        return Candidate(member(problem.folds), blank.finish(origin, raw), loss)

    # A freer head must gain more than chance would give it.
    found, hurdle = [candidate(variant) for variant in range(members.variants)], 2 / measured.sum()
    return found[int(np.argmin([each.loss + hurdle * i for i, each in enumerate(found)]))]
