"""Copy the blended teachers into one network, on real wafers and on mixtures of neighbours."""

import numpy as np
import torch
from torch import Tensor

from hcm_monitor.method import Floats
from hcm_monitor.model.memory import distances
from hcm_monitor.model.network import Mlp
from hcm_monitor.training.backbone import Regressor, parameter_groups
from hcm_monitor.training.loop import optimise, to_tensor
from hcm_monitor.training.problem import Problem


def mixtures(x: Floats, metric: Floats, count: int, seed: int) -> Floats:
    """Plausible new wafers: each moves part of the way to a neighbour, along a line or input by input,
    and some borrow a few inputs from any wafer, as a new lot might."""
    rng, (n, inputs) = np.random.default_rng(seed), x.shape
    points, most = x * metric, min(13, n)
    blocks = np.array_split(points, 1 + n // 512)
    near = np.vstack([np.argpartition(distances(rows, points), most - 1)[:, :most].copy() for rows in blocks])
    start = rng.integers(n, size=count)
    end = near[start, rng.integers(most, size=count)]
    end = np.where(rng.random(count) < 0.15, rng.integers(n, size=count), end)

    def draw(columns: int) -> Floats:
        return rng.random((count, columns), dtype=np.float32)

    share = 0.6 * draw(1)
    step = np.where(draw(1) < 0.5, share, draw(inputs) < share)
    borrowed = x[rng.integers(n, size=(count, inputs), dtype=np.int32), np.arange(inputs)]
    return np.where(draw(inputs) < 0.3 * draw(1) ** 2, borrowed, x[start] + step * (x[end] - x[start]))


def distil(problem: Problem, x: Floats, y: Floats, real: int, error: Floats, rough: bool) -> Mlp:
    """The first `real` rows are real wafers. `error` is the teacher's own error in each output,
    which says how closely that output must be copied."""
    device, inputs = problem.device, x.shape[1]
    waves = int(np.clip(256 // inputs, 4, 64)) if rough else 0
    net = Regressor(1, inputs, y.shape[1], problem.settings, waves, pitch=(2.0, max(waves**2 / 4, 40.0))).to(
        device
    )
    rows_x, rows_y, unit = (to_tensor(values, device) for values in (x, y, error))

    def loss() -> Tensor:
        rows = torch.cat(
            [torch.randint(real, (1, 48), device=device), torch.randint(len(x), (1, 208), device=device)], 1
        )
        miss = (net(rows_x[rows]) - rows_y[rows]) / unit
        fit = torch.nn.functional.huber_loss(miss, torch.zeros_like(miss), delta=0.3)
        return fit + 2e-5 * net.backbone.gate_penalty().sum()

    optimise(parameter_groups(net, 0.01), loss, problem.steps(np.clip(10 * real, 1500, 4000)), 0.015)
    return net.export(0)
