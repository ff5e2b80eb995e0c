"""Blend the teachers of one measurement by their error on unseen lots."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from hcm_monitor.method import Floats, Ints
from hcm_monitor.training import teachers
from hcm_monitor.training.kernel import kernel_teacher
from hcm_monitor.training.problem import Problem, Task, Teacher, in_blocks

KERNEL_ROWS, TREE_ROWS = 8192, 20_000  # their cost grows faster than their use
_WORTH = 0.04  # a teacher with less weight is left out


@dataclass(frozen=True)
class Blend:
    teachers: dict[str, Teacher]
    weights: dict[str, float]
    metric: Floats

    @property
    def unseen(self) -> Floats:
        return np.asarray(
            np.sum([w * self.teachers[name].unseen for name, w in self.weights.items()], axis=0)
        )

    @property
    def roughness(self) -> float:
        return sum(w for name, w in self.weights.items() if self.teachers[name].rough)

    def predict(self, x: Floats) -> Floats:
        parts = [w * in_blocks(self.teachers[name].predict, x, 8192) for name, w in self.weights.items()]
        return np.asarray(np.sum(parts, axis=0))


def blend_weights(predictions: list[Floats], y: Floats, lot: Ints) -> Floats:
    """Least squares on the simplex, averaged over resampled lots so that few lots give even weights."""
    miss = np.nan_to_num(np.stack(predictions, -1) - y[..., None], posinf=1e6, neginf=-1e6)
    lot = np.unique(lot, return_inverse=True)[1] % 500
    by_lot = np.zeros((lot.max() + 1, len(predictions), len(predictions)))
    np.add.at(by_lot, lot, np.einsum("nsa,nsb->nab", miss, miss))
    draws = np.random.default_rng(0).exponential(size=(32, len(by_lot)))
    gram = np.einsum("dl,lab->dab", draws, by_lot)
    each, weights = np.arange(len(gram)), np.full(gram.shape[:2], 1 / len(predictions))
    for step in range(500):  # Frank-Wolfe
        best = np.einsum("dab,db->da", gram, weights).argmin(1)
        weights *= 1 - 2 / (step + 3)
        weights[each, best] += 2 / (step + 3)
    return np.asarray(weights.mean(0))


def _tree_teachers(problem: Problem, task: Task, others: list[Teacher]) -> dict[str, Teacher]:
    """Trees are slow, so with plenty of wafers a few of them must first earn a weight on one fold."""
    rows = problem.some_rows(task.measured, TREE_ROWS)
    y, held = teachers.fill_sites(task.y[rows]), np.flatnonzero(task.measured & (problem.fold == 0))
    kinds: dict[str, Callable[[bool], teachers.Fit]] = {
        "extra trees": lambda trial: teachers.extra_trees(problem, trial),
        "boosting": lambda trial: teachers.boosted_trees(problem, trial, 12 if task.is_class else 3),
    }
    if len(held) >= 500:
        tried = [
            teachers.fit_fold(problem, kind(True), y, rows, 0)(problem.x[held]) for kind in kinds.values()
        ]
        weights = blend_weights(tried + [t.unseen[held] for t in others], task.y[held], problem.lot[held])
        if weights[: len(tried)].sum() < 0.2:
            return {}
    return {
        name: replace(teachers.cross_fit(problem, kind(False), y, rows), rough=True)
        for name, kind in kinds.items()
    }


def fit_blend(problem: Problem, task: Task, networks: dict[str, Teacher]) -> Blend:
    measured, few = np.flatnonzero(task.measured), problem.some_rows(task.measured, KERNEL_ROWS)
    found = networks | {
        "linear": teachers.linear_teacher(problem, teachers.fill_sites(task.y[measured]), measured)
    }
    found["kernel"], metric = kernel_teacher(problem, teachers.fill_sites(task.y[few]), few)
    found = {name: teacher for name, teacher in found.items() if np.isfinite(teacher.unseen).all()}
    found |= _tree_teachers(problem, task, list(found.values()))
    weights = blend_weights(
        [t.unseen[measured] for t in found.values()], task.y[measured], problem.lot[measured]
    )
    kept = {name: float(w) for name, w in zip(found, weights, strict=True) if w >= _WORTH}
    total = sum(kept.values())
    return Blend({name: found[name] for name in kept}, {name: w / total for name, w in kept.items()}, metric)
