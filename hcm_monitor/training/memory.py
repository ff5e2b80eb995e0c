"""Choose what a head remembers of the training wafers: nothing, a few clusters, or each of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from sklearn.cluster import kmeans_plusplus
from sklearn.metrics import pairwise_distances_argmin

from hcm_monitor.model.network import Head, Memory
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.stats.hcm import Scores
from hcm_monitor.stats.metrics import site_rms
from hcm_monitor.training.blend import Blend
from hcm_monitor.training.folds import Problem, fill_sites
from hcm_monitor.training.heads import fit_head

_MOST_WAFERS = 8192
_CLUSTERS = 128  # which rank the errors of a small table as well as all of its wafers do
_FEW_WAFERS = 2500  # with so few, a gain is hard to show, and clusters nearly always bring one
_TRIAL_WAFERS = 4000  # enough to see the gains below, which are in loss per wafer
_GAIN_OF_CLUSTERS = 0.003
_GAIN_OF_WAFERS = 0.005  # searching them takes several times as long as the rest of the network


def fit_head_with_memory(problem: Problem, blend: Blend) -> tuple[Head, Scores]:
    """Fit a head with the cheapest memory that tells nearly all there is to tell."""
    task = blend.task
    origin = blend.held_out
    kept = problem.some_rows(task.measured, _MOST_WAFERS)
    y = fill_sites(task.y[kept]).astype(np.float32)
    errors = site_rms(y - origin[kept]).astype(np.float32)

    def by_wafer(without_fold: int) -> Memory:
        others = problem.fold[kept] != without_fold
        metric = blend.metrics[without_fold].astype(np.float32)
        return Memory(metric, problem.x[kept[others]] * metric, y[others], errors[others])

    @cache
    def by_cluster(without_fold: int) -> Memory:
        return _clustered(by_wafer(without_fold), problem.settings.seed)

    def side_inputs(memory: Callable[[int], Memory], rows: Ints) -> Floats:
        """Look outside each wafer's fold, as a later wafer will find none of its own time."""
        by_fold = [rows[problem.fold[rows] == fold] for fold in range(problem.folds)]
        found = [memory(fold).side_inputs(problem.x[own], origin[own]) for fold, own in enumerate(by_fold)]
        return np.concatenate(found)[np.argsort(np.concatenate(by_fold))]

    def fitted(memory: Callable[[int], Memory]) -> tuple[Head, Scores]:
        head, scores = fit_head(problem, task, origin, neighbours=side_inputs(memory, np.arange(len(origin))))
        return replace(head, memory=memory(problem.folds)), scores

    if len(kept) <= _FEW_WAFERS:
        return fitted(by_cluster)
    head, scores = fit_head(problem, task, origin)
    tried = problem.some_rows(task.measured, _TRIAL_WAFERS)
    error = site_rms(task.y[tried] - scores.prediction[tried])
    ratio = error / scores.u[tried].clip(1e-12)
    of_clusters, of_wafers = (_gain(side_inputs(each, tried), ratio) for each in (by_cluster, by_wafer))
    if of_wafers - max(of_clusters, 0) > _GAIN_OF_WAFERS:
        return fitted(by_wafer)
    return fitted(by_cluster) if of_clusters > _GAIN_OF_CLUSTERS else (head, scores)


def _clustered(wafers: Memory, seed: int) -> Memory:
    """Put clusters in the place of the wafers. They gather around those that k-means++ picks."""
    picked, _ = kmeans_plusplus(wafers.points, min(_CLUSTERS, len(wafers.points)), random_state=seed)
    cluster = np.unique(pairwise_distances_argmin(wafers.points, picked), return_inverse=True)[1]
    averager = (np.eye(cluster.max() + 1)[:, cluster] / np.bincount(cluster)[:, None]).astype(np.float32)
    points = averager @ wafers.points
    targets = averager @ wafers.targets
    return Memory(
        metric=wafers.metric,
        points=points,
        targets=targets,
        errors=averager @ wafers.errors,
        scatter=averager @ np.square(wafers.targets - targets[cluster]).mean(1),
        radius=float(np.sqrt(np.square(wafers.points - points[cluster]).sum(1).mean())) / 2,
    )


def _gain(side_inputs: Floats, ratio: Floats) -> float:
    """Estimate how far the loss would fall if u knew these too, beyond chance. `ratio` is error over u."""
    ratio = ratio.clip(max=np.quantile(ratio, 0.99))
    left = ratio / max(ratio.mean(), 1e-12) - 1
    centred = side_inputs - side_inputs.mean(0)
    explained = centred @ np.linalg.lstsq(centred, left)[0]
    by_chance = left.var() * side_inputs.shape[1] / len(left)
    return float(explained.var() - by_chance) / 2
