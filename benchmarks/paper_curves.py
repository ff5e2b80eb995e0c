"""σ̂ bands on simulated curves: y = x³ under three kinds of noise, and y = ±√x."""

import math
from collections.abc import Callable
from typing import NamedTuple

import polars as pl
import torch
from matplotlib.figure import Figure
from paper_training import BLUE, GREY, ORANGE, fit
from torch import nn
from torch.nn.functional import gaussian_nll_loss, mse_loss

from hcm_monitor.nn import HCMHead, HCMLoss, MemberLinear, duplicate

REPEATS, POINTS, STEPS, WIDTH, NOISE = 3, 2000, 2000, 48, 6.0


class Curve(NamedTuple):
    name: str
    low: float
    high: float
    mean: Callable
    sd: Callable
    noise: Callable  # like its argument, with mean 0 and variance 1


def signs(x):
    return torch.randint_like(x, 2) * 2 - 1


def cubic(name, noise):
    return Curve(f"x³, {name}", -4, 4, lambda x: x**3, lambda x: torch.full_like(x, NOISE), noise)


CURVES = [
    cubic("Gaussian", torch.randn_like),
    cubic("Laplace", lambda x: signs(x) * torch.empty_like(x).exponential_(math.sqrt(2))),
    cubic("two modes", lambda x: 0.96 * signs(x) + 0.28 * torch.randn_like(x)),
    Curve("±√x", 0, 4, torch.zeros_like, torch.sqrt, signs),
]
MEMBERS = CURVES * REPEATS  # each has its own data and weights; they train together for speed


def sample():
    x = torch.stack([torch.empty(POINTS).uniform_(c.low, c.high) for c in MEMBERS])
    return x, torch.stack([c.mean(v) + c.sd(v) * c.noise(v) for c, v in zip(MEMBERS, x, strict=True)])


def trained(head, criterion, x, y):
    first, second = (MemberLinear(len(MEMBERS), inputs, WIDTH) for inputs in (1, WIDTH))
    return fit(nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), head), criterion, x, y, steps=STEPS, dim=1)


# A method takes x (members, points, 1) and y (members, points), and returns x -> (prediction, sigma).
def hcm_at_zero(x, y):
    network = trained(HCMHead(WIDTH, 2, members=len(MEMBERS)), HCMLoss(), x, duplicate(y))
    # Both copies carry the same noise, so σ̂ is √2 times the noise of one.
    return lambda x: (network(x).prediction.mean(-1), network(x).sigma / math.sqrt(2))


def hcm_at_prediction(x, y):
    origin = trained(MemberLinear(len(MEMBERS), WIDTH, 1), mse_loss, x, y[..., None])
    residual = y - origin(x)[..., 0]
    scale = residual.std(1, keepdim=True)
    rest = hcm_at_zero(x, residual / scale)
    return lambda x: (origin(x)[..., 0] + scale * rest(x)[0], scale * rest(x)[1])


def gaussian(x, y):
    def criterion(out, target):
        return gaussian_nll_loss(out[..., 0], target, (2 * out[..., 1]).exp())

    network = trained(MemberLinear(len(MEMBERS), WIDTH, 2), criterion, x, y)
    return lambda x: (network(x)[..., 0], network(x)[..., 1].exp())


METHODS = {
    "HCM, origin at zero": hcm_at_zero,
    "HCM, origin at a prediction": hcm_at_prediction,
    "Gaussian likelihood": gaussian,
}


def in_own_units(method, x, y):
    """Scaling leaves the origin of y where it is."""
    centre, spread, scale = x.mean(1, keepdim=True), x.std(1, keepdim=True), y.std(1, keepdim=True)
    predict = method(((x - centre) / spread)[..., None], y / scale)
    return lambda x: [scale * part for part in predict(((x - centre) / spread)[..., None])]


def figures(curve, x, y, prediction, sigma):
    error = (y - prediction).abs()
    return {
        "RMSE": float(error.square().mean().sqrt()),
        "median σ̂/σ": float((sigma / curve.sd(x)).median()),
        **{f"within {k}σ̂": float((error <= k * sigma).float().mean()) for k in (1, 2, 3)},
    }


def table(models, x, y):
    bands = {name: model(x) for name, model in models.items()}
    rows = [
        {"data": curve.name, "method": name, **figures(curve, x[i], y[i], prediction[i], sigma[i])}
        for i, curve in enumerate(MEMBERS)
        for name, (prediction, sigma) in bands.items()
    ]
    return pl.DataFrame(rows).group_by("data", "method", maintain_order=True).mean()


def draw_band(axes, x, y, grid, prediction, sigma):
    axes.plot(x[:500], y[:500], ".", color=GREY, markersize=2, label="simulated data")
    for k, alpha in ((1, 0.35), (2, 0.18)):
        edges = prediction - k * sigma, prediction + k * sigma
        axes.fill_between(grid, *edges, color=BLUE, alpha=alpha, linewidth=0, label=f"±{k}σ̂", zorder=2)
    axes.plot(grid, prediction, color=BLUE, linewidth=1, label="prediction")


def draw_sigmas(axes, curve, grid, sigmas):
    for (name, sigma), colour in zip(sigmas.items(), (ORANGE, BLUE, GREY), strict=True):
        axes.plot(grid, sigma, color=colour, linewidth=1.2, label=name)
    axes.plot(grid, curve.sd(grid), ":", color="black", label="true σ")
    axes.set(xlabel="x", ylim=(0, None))


def draw(models, x, y):
    figure = Figure((9.5, 8.4))
    panels = figure.subplots(len(models) + 1, len(CURVES), sharex="col")
    grid = torch.stack([torch.linspace(c.low, c.high, 300) for c in MEMBERS])
    bands = {name: model(grid) for name, model in models.items()}
    for i, (column, curve) in enumerate(zip(panels.T, CURVES, strict=True)):
        column[0].set_title(f"y = {curve.name}")
        for axes, (prediction, sigma) in zip(column[:-1], bands.values(), strict=True):
            draw_band(axes, x[i], y[i], grid[i], prediction[i], sigma[i])
        draw_sigmas(column[-1], curve, grid[i], {name: sigma[i] for name, (_, sigma) in bands.items()})
    for axes, name in zip(panels[:, 0], [*models, "σ̂"], strict=True):
        axes.set_ylabel(name)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.legend(*panels[-1, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def run():
    torch.manual_seed(0)
    train, test = sample(), sample()
    models = {name: in_own_units(method, *train) for name, method in METHODS.items()}
    return table(models, *test), draw(models, *test)
