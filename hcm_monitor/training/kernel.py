"""A Gaussian-process teacher, which also finds how much each input counts in a distance."""

import math
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.training.loop import optimise, to_array, to_tensor
from hcm_monitor.training.problem import Predictor, Problem, Teacher, cross_predict

_BLOCK = 320
_WAFERS_PER_INPUT = 40


class Kernel(nn.Module):
    """A rough (Laplace) and a smooth (Gaussian) term over one weighted distance."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.log_metric = nn.Parameter(torch.full((inputs,), -0.5 * math.log(inputs) - 1))
        self.logs = nn.Parameter(torch.tensor([-1.0, 0.0, 0.0, -3.0, -3.0]))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        rough, smooth, pace = self.logs[:3].exp()
        a, b = a * self.log_metric.exp(), b * self.log_metric.exp()
        squared = (a @ (-2 * b.mT)).add_(a.square().sum(-1)[..., None]).add_(b.square().sum(-1)[..., None, :])
        squared = squared.clamp_min(1e-5)
        k: Tensor = torch.addcmul(
            rough * (-squared.sqrt()).exp_(), smooth, (-pace * squared).clamp_min_(-50).exp_()
        )
        return k

    def with_noise(self, x: Tensor, lot: Tensor) -> Tensor:
        """Adds noise per wafer and per lot, so that a lot's luck is not put down to its inputs."""
        wafer_noise, lot_noise = self.logs[3:].exp()
        k: Tensor = self.forward(x, x) + lot_noise * (lot[..., None] == lot[..., None, :])
        k.diagonal(dim1=-2, dim2=-1).add_(wafer_noise + 2e-4 * (1 + self.logs[:2].exp().sum()))
        return k


def _inverse(k: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky_ex(k).L)


def tune(x: Tensor, y: Tensor, lot: Tensor, steps: int) -> Kernel:
    """Marginal likelihood on small blocks: a random one for the trend, a tight one for the detail."""
    size, kernel = min(_BLOCK, len(x)), Kernel(x.shape[1]).to(x.device)

    def loss() -> Tensor:
        with torch.no_grad():
            rows = torch.randperm(len(x), device=x.device)[None, :size]
            if size < len(x):
                away = ((x - x[rows[0, :1]]) * kernel.log_metric.exp()).square().sum(1)
                rows = torch.cat([rows, away.topk(size, largest=False).indices[None]])
        k = kernel.with_noise(x[rows], lot[rows])
        with torch.no_grad():  # the likelihood's gradient in k, which is cheaper than autograd's
            inverse = _inverse(k)
            alpha = inverse @ y[rows]
            slope = (inverse - alpha @ alpha.mT / y.shape[1]).nan_to_num(0, 0, 0)
        prior = (kernel.log_metric - kernel.log_metric.mean()).square().sum()
        return (slope * k).sum() / rows.numel() + 0.3 * prior / len(x)

    optimise([{"params": list(kernel.parameters())}], loss, steps, 0.2)
    return kernel.requires_grad_(False)


def _predict(kernel: Kernel, x: Tensor, alpha: Tensor, rows: Floats) -> Floats:
    blocks = torch.split(to_tensor(rows, x.device), 64 if x.device.type == "cpu" else 4096)
    return to_array(torch.cat([kernel(block, x) @ alpha for block in blocks]))


def kernel_teacher(problem: Problem, y: Floats, rows: Ints) -> tuple[Teacher, Floats]:
    """The teacher and its metric. `y` is complete and belongs to `rows`."""
    device, fold = problem.device, problem.fold[rows]
    x, target = to_tensor(problem.x[rows], device), to_tensor(y, device)
    lot = torch.as_tensor(problem.lot[rows]).to(device)

    def where(chosen: Bools) -> Tensor:
        return torch.as_tensor(np.flatnonzero(chosen)).to(device)

    members: list[Predictor] = []
    if len(rows) < _WAFERS_PER_INPUT * x.shape[1]:
        # A metric with this many weights learns the wafers that it is tuned on, so each fold gets its own.
        kernels = []
        for seen in (where(fold != k) for k in range(problem.folds)):
            kernels.append(own := tune(x[seen], target[seen], lot[seen], problem.steps(60)))
            members.append(
                partial(_predict, own, x[seen], _inverse(own.with_noise(x[seen], lot[seen])) @ target[seen])
            )
        kernel = deepcopy(kernels[0])
        for name, mean in kernel.named_parameters():
            mean.copy_(torch.stack([own.get_parameter(name) for own in kernels]).mean(0))
    else:
        kernel = tune(x, target, lot, problem.steps(80))
    inverse = _inverse(kernel.with_noise(x, lot))
    alpha = inverse @ target
    for held in (where(fold == k) for k in range(len(members), problem.folds)):  # in closed form
        miss = torch.linalg.solve_ex(inverse[held][:, held], alpha[held]).result
        members.append(partial(_predict, kernel, x, alpha - inverse[held].T @ miss))
    teacher = Teacher(cross_predict(problem, members, problem.x), partial(_predict, kernel, x, alpha))
    return teacher, to_array(kernel.log_metric.exp())
