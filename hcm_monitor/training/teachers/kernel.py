"""A Gaussian-process teacher, which also finds how much each input counts in a distance."""

import math

import numpy as np
import torch
from scipy.linalg.lapack import sposv
from torch import Tensor, nn

from hcm_monitor.method import Floats
from hcm_monitor.training.lessons import Lesson
from hcm_monitor.training.loop import full_precision, optimise, to_array, to_tensor
from hcm_monitor.training.problem import Problem
from hcm_monitor.training.teachers.member import Member

MOST_WAFERS = 8192  # the cost grows with their cube
_BLOCK = 320  # wafers in one step of tuning
_STEPS = 70
_FOLD_BLOCK = 192  # a fold's member is only there to be judged
_FOLD_STEPS = 40
_RATE = 0.2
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

    optimise([{"params": list(kernel.parameters())}], loss, steps, _RATE)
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
