"""Two simulated moons: where u is high, and where d̂ lies against the unit circle."""

import numpy as np
import polars as pl
import torch
from contourpy import contour_generator
from matplotlib.figure import Figure
from paper_training import BLUE, GREY, ORANGE, classifier, mean_and_sd
from sklearn.datasets import make_moons
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.metrics.pairwise import rbf_kernel
from torch import nn

from hcm_monitor.method.metrics import pearson, spearman

REPEATS, POINTS, STEPS, WIDTH, NOISE = 5, 2000, 1500, 64, 0.2
METHODS = {"HCM": (True, 0.0), "HCM mix": (True, 1.0), "max softmax": (False, 0.0)}  # HCM head, alpha
MESH = np.meshgrid(np.linspace(-1.8, 2.8, 230), np.linspace(-1.4, 1.9, 165))
GRID = np.stack(MESH, -1).reshape(-1, 2)


def true_boundary():
    """Points where the simulator's two classes are equally likely. No network has a say in them."""
    arcs, label = make_moons(400, noise=0, shuffle=False)
    density = rbf_kernel(GRID, arcs, gamma=0.5 / NOISE**2)
    odds = np.log(density[:, label == 1].sum(1) / density[:, label == 0].sum(1))
    return np.vstack(contour_generator(*MESH, odds.reshape(MESH[0].shape)).lines(0))


def train(seed, hcm, alpha):
    x, label = make_moons(POINTS, noise=NOISE, random_state=seed)
    torch.manual_seed(seed)
    backbone = nn.Sequential(nn.Linear(2, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
    x, y = torch.tensor(x).float(), torch.eye(2)[label]
    network = classifier(backbone, WIDTH, x, y, hcm=hcm, alpha=alpha, steps=STEPS)

    def predict(points):
        """d̂ and u, or the probabilities and one less the largest."""
        out = network(torch.tensor(points).float())
        if hcm:
            return out.direction.numpy(), out.u.numpy()
        chance = out.double().softmax(1).numpy()
        return chance, chance.min(1)

    return predict


def unseen(seed, boundary):
    x, label = make_moons(POINTS, noise=NOISE, random_state=REPEATS + seed)
    return x, label, pairwise_distances_argmin_min(x, boundary)[1]


def figures(predict, x, label, distance):
    direction, u = predict(x)
    return {
        "accuracy": np.mean(direction.argmax(1) == label),
        "Pearson": pearson(u, distance),
        "Spearman": spearman(u, distance),
        "distance, top 5% of u": distance[u >= np.quantile(u, 0.95)].mean(),
        "distance, all": distance.mean(),
    }


def summary(name, models, boundary):
    runs = pl.DataFrame([figures(model, *unseen(seed, boundary)) for seed, model in enumerate(models)])
    return {"method": name, **{column.name: mean_and_sd(column.to_numpy(), 3) for column in runs}}


def draw_map(axes, predict, x, colour, boundary):
    u = predict(GRID)[1].reshape(MESH[0].shape)
    shade = axes.contourf(*MESH, u, np.linspace(0, 0.3, 7), cmap="Greys", alpha=0.7, extend="max")
    axes.scatter(*x[:600].T, 3, colour[:600], linewidths=0)
    axes.plot(*boundary.T, "--", color="crimson", linewidth=1, label="true boundary")
    axes.set(xlabel="x₁", ylabel="x₂")
    axes.legend(loc="lower right")
    axes.figure.colorbar(shade, ax=axes, label="u")


def draw_circle(axes, direction, colour):
    angle = np.linspace(-0.15, np.pi / 2 + 0.15, 100)
    axes.plot(np.cos(angle), np.sin(angle), color=GREY, linewidth=1)
    axes.scatter(*direction.T, 5, colour, linewidths=0, zorder=2)
    axes.set(xlabel="d̂₁", ylabel="d̂₂", aspect="equal", title="d̂ and the unit circle")


def draw(models, boundary):
    figure = Figure((9.5, 5.6))
    x, label, distance = unseen(0, boundary)
    colour = np.where(label, ORANGE, BLUE)
    panels = figure.subplots(2, 3, width_ratios=(1.35, 1, 1))
    for (area, circle, trend), name in zip(panels, ("HCM", "HCM mix"), strict=True):
        direction, u = models[name][0](x)
        draw_map(area, models[name][0], x, colour, boundary)
        area.set_title(f"{name} on simulated moons")
        draw_circle(circle, direction, colour)
        trend.scatter(distance, u, 4, colour, linewidths=0)
        trend.set(xlabel="distance to the true boundary", ylabel="u", title="u against distance")
    return figure


def run():
    boundary = true_boundary()
    models = {name: [train(seed, *how) for seed in range(REPEATS)] for name, how in METHODS.items()}
    return pl.DataFrame([summary(name, models[name], boundary) for name in models]), draw(models, boundary)
