"""Two simulated moons: where u and class_u are high, and where ŷ lies against the unit circle.

The noise, the number of training points, the layers and the batch size are those of the authors' example.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from contourpy import contour_generator
from matplotlib.figure import Figure
from paper_training import BLUE, GREY, ORANGE, LinearLengthHead, fit, mean_and_sd, paired, relu_layers
from sklearn.datasets import make_moons
from sklearn.metrics import pairwise_distances_argmin_min, roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from hcm_monitor.nn import HCMHead, HCMLoss, HCMOutput, MemberLinear
from hcm_monitor.stats.metrics import spearman

REPEATS, POINTS, TEST_POINTS, NOISE = 10, 800, 2000, 0.2
STEPS, WIDTH, BATCH = 4000, 16, 32
MESH = np.meshgrid(np.linspace(-1.8, 2.8, 230), np.linspace(-1.4, 1.9, 165))
GRID = np.stack(MESH, -1).reshape(-1, 2)


class Reading(NamedTuple):
    classes: np.ndarray  # ŷ, or the probabilities
    doubts: dict[str, np.ndarray]


def zero_line(values):
    """The points at which values over GRID change sign."""
    return np.vstack(contour_generator(*MESH, values.reshape(MESH[0].shape)).lines(0))


def true_boundary():
    """Points where the simulator's two classes are equally likely. No network has a say in them."""
    arcs, label = make_moons(400, noise=0, shuffle=False)
    density = rbf_kernel(GRID, arcs, gamma=0.5 / NOISE**2)
    odds = np.log(density[:, label == 1].sum(1) / density[:, label == 0].sum(1))
    return zero_line(odds)


def softmax_head(in_features, dims, members):
    return MemberLinear(members, in_features, dims)


def softmax_loss(logits, y):
    return cross_entropy(logits.flatten(0, 1), y.flatten(0, 1))


def authors_loss(out, y):
    """Their loss on the moons: R̂ is fitted only through the prediction."""
    return mse_loss(out.prediction, y) + mse_loss(out.direction, y)


METHODS = {  # head, loss, alpha
    "HCM": (HCMHead, HCMLoss(), 0.0),
    "HCM mix": (HCMHead, HCMLoss(), 1.0),
    "authors' head and loss": (LinearLengthHead, authors_loss, 0.0),
    "softmax": (softmax_head, softmax_loss, 0.0),
}


def train(head, criterion, alpha):
    """A member for each run, with its own data and weights."""
    samples = [make_moons(POINTS, noise=NOISE, random_state=seed) for seed in range(REPEATS)]
    x, label = (torch.tensor(np.stack(part)) for part in zip(*samples, strict=True))
    torch.manual_seed(0)
    network = nn.Sequential(*relu_layers(REPEATS, 2, WIDTH, WIDTH), head(WIDTH, 2, members=REPEATS))
    return fit(
        network, criterion, x.float(), torch.eye(2)[label], steps=STEPS, batch=BATCH, alpha=alpha, dim=1
    )


def read(network, member, points):
    out = network(torch.tensor(points).float().expand(REPEATS, -1, -1))
    if isinstance(out, HCMOutput):
        doubts = {"u": out.u[member].numpy(), "class_u": out.class_u[member].numpy()}
        return Reading(out.prediction[member].numpy(), doubts)
    chance = out[member].double().softmax(1).numpy()
    return Reading(chance, {"1 − max": chance.min(1)})


def unseen(seed):
    return make_moons(TEST_POINTS, noise=NOISE, random_state=REPEATS + seed)


def distance_to(boundary, x):
    return pairwise_distances_argmin_min(x, boundary)[1]


def figures(network, member, boundary):
    """A row for each score of one run."""
    x, label = unseen(member)
    reading = read(network, member, x)
    wrong = reading.classes.argmax(1) != label
    plane = read(network, member, GRID).classes
    to_truth = distance_to(boundary, x)
    to_own = distance_to(zero_line(plane[:, 1] - plane[:, 0]), x)
    for score, doubt in reading.doubts.items():
        yield {
            "score": score,
            "accuracy": 1 - wrong.mean(),
            "Spearman, true": spearman(doubt, to_truth),
            "Spearman, own": spearman(doubt, to_own),
            "AUROC of mistakes": roc_auc_score(wrong, doubt),
        }


def tables(networks, boundary):
    signs = {"Spearman, true": -1, "Spearman, own": -1, "AUROC of mistakes": 1}
    summaries, gains = [], []
    for name, network in networks.items():
        runs = pl.DataFrame([row for member in range(REPEATS) for row in figures(network, member, boundary)])
        by_score = {part["score"][0]: part.drop("score") for part in runs.partition_by("score")}
        for score, part in by_score.items():
            cells = {column.name: mean_and_sd(column.to_numpy(), 3) for column in part}
            summaries.append({"method": name, "score": score, **cells})
        if "u" in by_score:
            gains.append(paired(name, by_score["u"], by_score["class_u"], signs))
    return pl.DataFrame(summaries), pl.DataFrame(gains)


def draw_map(axes, doubt, x, colour, boundary):
    levels = np.linspace(0, 0.3, 7)
    shade = axes.contourf(*MESH, doubt.reshape(MESH[0].shape), levels, cmap="Greys", alpha=0.7, extend="max")
    axes.scatter(*x[:600].T, 3, colour[:600], linewidths=0)
    axes.plot(*boundary.T, "--", color="crimson", linewidth=1, label="true boundary")
    axes.set(xlabel="x₁", ylabel="x₂")
    return shade


def draw_circle(axes, prediction, colour):
    angle = np.linspace(-0.15, np.pi / 2 + 0.15, 100)
    axes.plot(np.cos(angle), np.sin(angle), color=GREY, linewidth=1)
    axes.scatter(*prediction.T, 5, colour, linewidths=0, zorder=2)
    axes.set(xlabel="ŷ₁", ylabel="ŷ₂", aspect="equal", title="ŷ and the unit circle")


def draw(networks, boundary):
    figure = Figure((9.5, 5.4))
    x, label = unseen(0)
    colour = np.where(label, ORANGE, BLUE)
    panels = figure.subplots(2, 3, width_ratios=(1.35, 1.35, 1))
    for (*areas, circle), name in zip(panels, ("HCM", "HCM mix"), strict=True):
        doubts = read(networks[name], 0, GRID).doubts
        for area, (score, doubt) in zip(areas, doubts.items(), strict=True):
            shade = draw_map(area, doubt, x, colour, boundary)
            area.set_title(f"{name} on simulated moons: {score}")
        figure.colorbar(shade, ax=areas[-1])
        draw_circle(circle, read(networks[name], 0, x).classes, colour)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center")
    return figure


def run():
    boundary = true_boundary()
    networks = {name: train(*how) for name, how in METHODS.items()}
    return tables(networks, boundary), draw(networks, boundary)
