"""σ̂ bands on simulated curves: y = x³ under three kinds of noise, and y = ±√x.

The noise laws, the number of points, the layers and the batch size are those of the authors' toy example.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import polars as pl
import torch
from matplotlib.figure import Figure
from paper_training import BLUE, GREY, ORANGE, LinearLengthHead, fit, relu_layers
from torch import nn
from torch.nn.functional import gaussian_nll_loss, mse_loss, softplus

from hcm_monitor.nn import HCMHead, HCMLoss, MemberLinear, duplicate

REPEATS, POINTS, STEPS, WIDTH, BATCH = 3, 4000, 2000, 100, 64
LEAST_SIGMA = 0.01  # of the residuals' standard deviation


class Curve(NamedTuple):
    name: str
    low: float
    high: float
    mean: Callable
    sd: Callable
    noise: Callable  # a draw of y less its mean, at each x


def signs(x):
    return torch.randint_like(x, 2) * 2 - 1


def ramp(x):
    """From 0 at x = −2 to 5 at x = 2, and 0 outside."""
    return 1.25 * (x + 2) * (x.abs() <= 2)


def laplace(x):
    return signs(x) * torch.empty_like(x).exponential_(math.sqrt(2))


def two_modes(x):
    return 3 * signs(x) + torch.randn_like(x)


def cubic(name, draw, sd=1.0):
    """`draw` has mean 0 and standard deviation `sd`, and the ramp scales it."""
    return Curve(f"x³, {name}", -4, 4, lambda x: x**3, lambda x: sd * ramp(x), lambda x: ramp(x) * draw(x))


def branch_sd(x):
    return 0.2 + 0.075 * x


def either_root(x):
    return signs(x) * x.sqrt() + branch_sd(x) * torch.randn_like(x)


CURVES = [
    cubic("Gaussian", torch.randn_like),
    cubic("Laplace", laplace),
    cubic("two modes", two_modes, math.sqrt(10)),
    Curve("±√x", 0, 4, torch.zeros_like, lambda x: (x + branch_sd(x) ** 2).sqrt(), either_root),
]
MEMBERS = CURVES * REPEATS  # each has its own noise and weights


def evenly(points):
    return torch.stack([torch.linspace(c.low, c.high, points) for c in MEMBERS])


def sample():
    x = evenly(POINTS)
    return x, torch.stack([c.mean(v) + c.noise(v) for c, v in zip(MEMBERS, x, strict=True)])


def trained(head, criterion, x, y):
    network = nn.Sequential(*relu_layers(len(MEMBERS), 1, WIDTH, WIDTH, WIDTH), head)
    return fit(network, criterion, x, y, steps=STEPS, batch=BATCH, dim=1)


# A method takes x (members, points, 1) and y (members, points), and returns x -> (prediction, sigma).
def hcm_at_zero(x, y, head=HCMHead):
    network = trained(head(WIDTH, 2, members=len(MEMBERS)), HCMLoss(), x, duplicate(y))

    def predict(x):
        out = network(x)
        return out.prediction.mean(-1), out.sigma

    return predict


def gaussian_at_zero(x, y):
    """Where the noise is zero, the likelihood has no maximum and its gradient no bound.

    So σ̂ has a floor, and each point is weighted by its σ̂², which leaves the best σ̂ at each x as it is.
    """

    def sigma_of(raw):
        return softplus(raw[..., 0]) + LEAST_SIGMA

    def criterion(raw, target):
        variance = sigma_of(raw).square()
        each = gaussian_nll_loss(torch.zeros_like(target), target, variance, reduction="none")
        return (variance.detach() * each).mean()

    network = trained(MemberLinear(len(MEMBERS), WIDTH, 1), criterion, x, y)
    return lambda x: (0, sigma_of(network(x)))


def at_prediction(method, x, y):
    """Least squares first, then the method on its training residuals."""
    origin = trained(MemberLinear(len(MEMBERS), WIDTH, 1), mse_loss, x, y[..., None])
    residual = y - origin(x)[..., 0]
    scale = residual.std(1, keepdim=True)
    rest = method(x, residual / scale)
    return lambda x: (origin(x)[..., 0] + scale * rest(x)[0], scale * rest(x)[1])


METHODS = {
    "HCM, authors' head": partial(hcm_at_zero, head=LinearLengthHead),
    "HCM, origin at zero": hcm_at_zero,
    "HCM, origin at a prediction": partial(at_prediction, hcm_at_zero),
    "Gaussian likelihood": partial(at_prediction, gaussian_at_zero),
}


def in_own_units(method, x, y):
    """Scaling leaves the origin of y where it is."""
    centre, spread, scale = x.mean(1, keepdim=True), x.std(1, keepdim=True), y.std(1, keepdim=True)
    predict = method(((x - centre) / spread)[..., None], y / scale)
    return lambda x: [scale * part for part in predict(((x - centre) / spread)[..., None])]


def figures(curve, x, y, prediction, sigma):
    """σ̂ is judged where there is noise, both as it is and divided by √2."""
    sd, error = curve.sd(x), (y - prediction).abs()
    noisy = sd > 0
    row = {"RMSE to the mean": (prediction - curve.mean(x)).square().mean().sqrt()}
    for name, band in (("σ̂", sigma), ("σ̂/√2", sigma / math.sqrt(2))):
        row[f"{name} over σ"] = band[noisy].mean() / sd[noisy].mean()
        row[f"within 2{name}"] = (error <= 2 * band)[noisy].float().mean()
    row["σ̂ where σ = 0"] = sigma[~noisy].mean()
    return {name: float(value) for name, value in row.items()}


def table(models, x, y):
    bands = {name: model(x) for name, model in models.items()}
    rows = [
        {"data": curve.name, "method": name, **figures(curve, x[i], y[i], prediction[i], sigma[i])}
        for i, curve in enumerate(MEMBERS)
        for name, (prediction, sigma) in bands.items()
    ]
    means = pl.DataFrame(rows).group_by("data", "method", maintain_order=True).mean()
    duplicated = pl.col("method").str.starts_with("HCM")
    return means.fill_nan(None).with_columns(pl.when(duplicated).then(pl.col("^.*√2.*$")))


def draw_band(axes, x, y, grid, prediction, sigma):
    axes.plot(x[::6], y[::6], ".", color=GREY, markersize=2, label="simulated data")
    for k, alpha in ((1, 0.35), (2, 0.18)):
        edges = prediction - k * sigma, prediction + k * sigma
        axes.fill_between(grid, *edges, color=BLUE, alpha=alpha, linewidth=0, label=f"±{k}σ̂", zorder=2)
    axes.plot(grid, prediction, color=BLUE, linewidth=1, label="prediction")


def draw_sigmas(axes, curve, grid, sigmas):
    for (name, sigma), colour in zip(sigmas.items(), ("seagreen", ORANGE, BLUE, GREY), strict=True):
        axes.plot(grid, sigma, color=colour, linewidth=1.2, label=name)
    axes.plot(grid, curve.sd(grid), ":", color="black", label="true σ")
    axes.set(xlabel="x", ylim=(0, None))


def draw(models, x, y):
    figure = Figure((9.5, 9.6))
    panels = figure.subplots(len(models) + 1, len(CURVES), sharex="col")
    grid = evenly(300)
    bands = {name: model(grid) for name, model in models.items()}
    for i, (column, curve) in enumerate(zip(panels.T, CURVES, strict=True)):
        column[0].set_title(f"y = {curve.name}")
        for axes, (prediction, sigma) in zip(column[:-1], bands.values(), strict=True):
            draw_band(axes, x[i], y[i], grid[i], prediction[i], sigma[i])
        draw_sigmas(column[-1], curve, grid[i], {name: sigma[i] for name, (_, sigma) in bands.items()})
    for axes, name in zip(panels[:, 0], [*models, "σ̂"], strict=True):
        axes.set_ylabel(name)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.legend(*panels[-1, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


def run():
    torch.manual_seed(0)
    train, test = sample(), sample()
    models = {name: in_own_units(method, *train) for name, method in METHODS.items()}
    return [table(models, *test)], draw(models, *test)
