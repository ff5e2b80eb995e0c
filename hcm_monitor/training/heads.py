"""Fit an HCM head to what the origin leaves on unseen lots."""

from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from hcm_monitor.method import Floats, hcm
from hcm_monitor.model.memory import CLUES, Memory
from hcm_monitor.model.network import Head, Mlp, origin_clues
from hcm_monitor.nn import HCMHead, HCMLoss, HCMOutput, decompose, mixup
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.training.loop import Sampler, optimise, to_tensor
from hcm_monitor.training.network import Backbone, export, parameter_groups
from hcm_monitor.training.problem import Problem, Task, cross_predict

_GATE_PENALTIES = (0.03, 0.15, 0.6)  # over √wafers; the folds choose among them
_MEMORY_GAIN = 0.002  # in loss per wafer; the memory slows scoring, so it has to pay


def _loss(settings: TrainingSettings, published: bool) -> HCMLoss:
    return HCMLoss(
        "power" if settings.loss == "auto" else settings.loss,
        power=settings.power,
        lambda_norm=settings.lambda_norm,
        weighted=published,
        gamma=settings.loss == "auto" and not published,
    )


def train_members(
    problem: Problem, task: Task, features: Floats, residual: Floats, penalty: Floats, visible: Floats
) -> tuple[Backbone, HCMHead]:
    """For each variant (a row of `penalty` and `visible`): a member per fold, then one on all lots."""
    settings, device, each = problem.settings, problem.device, problem.folds + 1
    members, n = each * len(penalty), int(task.measured.sum())
    width, depth = (settings.width, settings.depth) if task.published else (32, 1)
    backbone = Backbone(members, features.shape[1], width, depth).to(device)
    head = HCMHead(width, residual.shape[1], members=members).to(device)
    allowed = np.tile(problem.outside_fold(task.measured, each), (len(penalty), 1))
    sample, criterion = (
        Sampler(allowed, int(np.clip(n // 60, min(n, 128), 512)), device),
        _loss(settings, task.published),
    )
    x, y = to_tensor(features, device), to_tensor(residual, device)
    strength, shown = (to_tensor(np.repeat(a, each, axis=0), device) for a in (penalty, visible[:, None]))
    if task.published:
        head.linear.bias.data[..., 1:] = decompose(y.nan_to_num())[1].sum(0) / n

    def loss() -> Tensor:
        rows = sample()
        batch, target = mixup(x[rows] * shown, y[rows], settings.mixup, dim=1)
        total = criterion.each(head(backbone(batch)), target).mean(1) + strength * backbone.gate_penalty()
        if not task.published:  # a good origin leaves little direction to learn, and chasing it blurs u
            total = total + 300 / n * head.linear.weight[..., 1:].square().sum((1, 2))
        return total.sum()

    steps = np.clip(3 * n, 600, 2500) if task.published else np.clip(n, 150, 400)
    decay = 0.01 if task.published else 1.0
    optimise(parameter_groups(nn.ModuleList([backbone, head]), decay), loss, problem.steps(steps), 0.01)
    backbone.gate.data.mul_(shown)
    return backbone, head


def fit_head(
    problem: Problem, task: Task, origin: Floats, outputs: list[int], memory: Memory | None, near: Floats
) -> tuple[Head, hcm.Scores]:
    """The head, and its scores on unseen lots. `origin` and the memory's clues `near` are out of sample."""
    measured, folds = task.measured, problem.folds
    residual = np.tile(task.y - origin, 2 if task.y.shape[1] == 1 else 1)
    scale = max(float(np.linalg.norm(np.nan_to_num(residual[measured]), axis=1).mean()), 1e-9)
    clues = np.hstack([origin_clues(origin, task.is_class), near])
    spread = np.where(clues.std(0) > 1e-9, clues.std(0), np.inf)
    nothing = Mlp(np.empty(0), np.empty(0), [], [])
    head = Head(nothing, scale, clues.mean(0), spread, task.is_class, outputs, memory)
    features = head.features(problem.x, clues)

    variants = list(product((0.0,) if task.published else _GATE_PENALTIES, {False, memory is not None}))
    visible = np.ones((len(variants), features.shape[1]))
    visible[[memory is not None and not recalls for _, recalls in variants], -CLUES:] = 0
    penalty = np.array([strength for strength, _ in variants]) / np.sqrt(measured.sum())
    backbone, last = train_members(problem, task, features, residual / scale, penalty, visible)

    def unseen(variant: int) -> Floats:
        members = [export(backbone, last.linear, variant * (folds + 1) + k) for k in range(folds)]
        return cross_predict(problem, list(members), features)

    def cost(variant: int) -> float:
        out = HCMOutput.from_raw(torch.as_tensor(unseen(variant)[measured]))
        loss = _loss(problem.settings, task.published)(out, torch.as_tensor(residual[measured] / scale))
        return float(loss) + _MEMORY_GAIN * variants[variant][1]

    best = min(range(len(variants)), key=cost)
    head = replace(head, layers=export(backbone, last.linear, best * (folds + 1) + folds))
    return head, head.finish(origin, unseen(best))


def reads_memory(head: Head) -> bool:
    return bool(head.layers.weights[0][-CLUES:].any())


def without_memory(head: Head) -> Head:
    layers, kept = head.layers, slice(None, -CLUES)
    layers = Mlp(
        layers.frequency[:, kept],
        layers.phase[:, kept],
        [layers.weights[0][kept], *layers.weights[1:]],
        layers.biases,
    )
    return replace(
        head,
        layers=layers,
        clue_centre=head.clue_centre[kept],
        clue_spread=head.clue_spread[kept],
        memory=None,
    )
