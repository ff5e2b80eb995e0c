"""Unfamiliar input: a small CNN learns six of scikit-learn's ten digits, and must flag the other four.

Every network has the same backbone, data, optimiser and steps. No setting is tuned on any result.
"""

import time
from functools import partial

import numpy as np
import polars as pl
import torch
from matplotlib.figure import Figure
from paper_training import BLUE, GREY, classifier, mean_and_sd, paired
from sklearn.covariance import LedoitWolf
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.functional import dropout, normalize
from uncertainty_metrics import fpr_at_95_tpr

SPLITS, KNOWN, STEPS, FEATURES, DROPOUT = 5, 6, 600, 64, 0.2
NEIGHBOURS, PASSES, ENSEMBLE, ALPHA = 5, 20, 5, 1.0


def split(seed):
    """Familiar images with one-hot labels; then unseen images, whose label is -1 if unfamiliar."""
    images, digit = load_digits(return_X_y=True)
    x = torch.tensor(images / 16).float().reshape(-1, 1, 8, 8)
    label = np.random.default_rng(seed).permutation(10)[digit]
    label[label >= KNOWN] = -1
    train, test = train_test_split(np.arange(len(x)), test_size=0.4, stratify=digit, random_state=seed)
    train = train[label[train] >= 0]
    return x[train], torch.eye(KNOWN)[label[train]], x[test], label[test]


def train(x, y, seed, hcm=False, alpha=0.0):
    torch.manual_seed(seed)
    first = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()
    second = nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()
    dense = nn.Flatten(), nn.Linear(32 * 4 * 4, FEATURES), nn.ReLU()
    backbone = nn.Sequential(*first, *second, *dense, nn.Dropout(DROPOUT))
    return classifier(backbone, FEATURES, x, y, hcm=hcm, alpha=alpha, steps=STEPS, batch=64, rate=0.005)


# A detector takes images and returns (class scores, doubt).
def hcm_u(network, x):
    out = network(x)
    return out.direction, out.u


def hcm_class_u(network, x):
    out = network(x)
    return out.direction, out.class_u


def hcm_direction(network, x):
    """Ranks images as the confidence in the authors' CIFAR-10 script does."""
    out = network(x)
    norm = out.direction.norm(dim=-1)
    return out.direction, norm.log().abs()


def max_softmax(network, x):
    chance = network(x).double().softmax(1)  # float32 would round confident images into ties
    return chance, -chance.amax(1)


def energy(network, x):
    logits = network(x)
    return logits, -logits.logsumexp(1)


def entropy_of_mean(logits):
    chance = torch.stack(logits).double().softmax(-1).mean(0)
    return chance, torch.special.entr(chance).sum(1)


def mc_dropout(network, x):
    backbone, head = network
    features = backbone(x)  # dropout is the backbone's last layer, so one pass serves every draw
    return entropy_of_mean([head(dropout(features, DROPOUT)) for _ in range(PASSES)])


def ensemble(networks, x):
    return entropy_of_mean([network(x) for network in networks])


def nearest_neighbours(network, seen):
    backbone, head = network
    bank = normalize(backbone(seen))

    def detect(x):
        features = backbone(x)
        return head(features), -(normalize(features) @ bank.T).topk(NEIGHBOURS).values[:, -1]

    return detect


def mahalanobis(network, seen, y):
    """To the nearest class mean, under one shrunk covariance."""
    backbone, head = network
    means = y.T @ backbone(seen) / y.sum(0)[:, None]
    precision = LedoitWolf().fit((backbone(seen) - y @ means).double().numpy()).precision_
    whiten = torch.tensor(np.linalg.cholesky(precision)).float()
    centres = means @ whiten

    def detect(x):
        features = backbone(x)
        return head(features), torch.cdist(features @ whiten, centres).amin(1)

    return detect


def detectors(x, y, seed):
    plain = [train(x, y, seed + SPLITS * member) for member in range(ENSEMBLE)]
    hcm = {"HCM": train(x, y, seed, hcm=True), "HCM mix": train(x, y, seed, hcm=True, alpha=ALPHA)}
    scores = {"u": hcm_u, "class_u": hcm_class_u, "‖d̂‖ alone": hcm_direction}
    return {
        **{f"{name}, {score}": partial(scores[score], hcm[name]) for name in hcm for score in scores},
        "max softmax": partial(max_softmax, plain[0]),
        "max softmax, mixup": partial(max_softmax, train(x, y, seed, alpha=ALPHA)),
        "energy": partial(energy, plain[0]),
        "nearest neighbours": nearest_neighbours(plain[0], x),
        "Mahalanobis": mahalanobis(plain[0], x, y),
        f"MC dropout, {PASSES} draws": partial(mc_dropout, plain[0]),
        f"ensemble of {ENSEMBLE}": partial(ensemble, plain),
    }


def cpu_time(detect, x):
    start = time.process_time()
    detect(x)
    return time.process_time() - start


def latencies(methods, x):
    """Relative to max softmax. The order is shuffled, so that load and caches favour no method."""
    times = {name: [] for name in methods}
    for name in np.random.default_rng(0).permutation(list(methods) * 100):
        times[name].append(cpu_time(methods[name], x))
    typical = {name: np.median(seconds) for name, seconds in times.items()}
    return {name: seconds / typical["max softmax"] for name, seconds in typical.items()}


def figures(detect, x, label):
    classes, doubt = (part.numpy() for part in detect(x))
    return {
        "accuracy": np.mean((classes.argmax(1) == label)[label >= 0]),
        "AUROC": roc_auc_score(label < 0, doubt),
        "FPR at 95%": fpr_at_95_tpr(doubt, label < 0),
    }


def one_split(seed):
    seen, y, x, label = split(seed)
    methods = detectors(seen, y, seed)
    latency = latencies(methods, x[:128])
    return [{"method": m, **figures(methods[m], x, label), "latency": latency[m]} for m in methods]


def summary(runs):
    return {
        "method": runs["method"][0],
        "accuracy": f"{runs['accuracy'].mean():.3f}",
        **{name: mean_and_sd(runs[name].to_numpy(), 3) for name in ("AUROC", "FPR at 95%")},
        "latency": f"{runs['latency'].mean():.2f}×",
    }


def draw(by_method):
    figure = Figure((9.5, 4.0))
    titles = "AUROC (higher is better)", "FPR at 95% (lower is better)", "CPU time, max softmax = 1"
    panels = figure.subplots(1, 3, sharey=True)
    for axes, column, title in zip(panels, ("AUROC", "FPR at 95%", "latency"), titles, strict=True):
        for runs in by_method:
            names, colour = runs["method"].to_list(), BLUE if "HCM" in runs["method"][0] else GREY
            axes.plot(runs[column].to_numpy(), names, "o", color=colour, markersize=4, alpha=0.7)
            axes.plot(runs[column].mean(), names[0], "|", color="black", markersize=12)
        axes.set_title(title)
    panels[0].invert_yaxis()
    figure.supxlabel("A dot for each choice of held-out digits, and a line at their mean", fontsize=9)
    return figure


def run():
    results = pl.DataFrame([row for seed in range(SPLITS) for row in one_split(seed)])
    by_method = results.partition_by("method")
    runs = {part["method"][0]: part for part in by_method}
    signs = {"AUROC": 1, "FPR at 95%": -1}
    gains = [paired(name, runs[f"{name}, u"], runs[f"{name}, class_u"], signs) for name in ("HCM", "HCM mix")]
    tables = pl.DataFrame([summary(part) for part in by_method]), pl.DataFrame(gains)
    return tables, draw(by_method)
