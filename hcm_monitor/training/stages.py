"""From encoded arrays to one network: teach, distil, then fit the heads."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats, Ints, hcm
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.model.memory import Memory
from hcm_monitor.model.network import Network
from hcm_monitor.training.blend import Blend, teach
from hcm_monitor.training.distil import fit_trunk
from hcm_monitor.training.heads import Candidate, Recall, fit_head
from hcm_monitor.training.lessons import column_ranges, fill_sites
from hcm_monitor.training.problem import Problem, Task

_MOST_MEMORY = 8192  # wafers
_CHEAP_MEMORY = 2500  # a larger memory slows scoring, so it has to pay
_MEMORY_GAIN = 0.003  # in loss per wafer
_TRIAL_WAFERS = 4000  # enough to see such a gain


@dataclass(frozen=True)
class FittedNetwork:
    network: Network
    unseen: dict[str, hcm.Scores]
    teachers: dict[str, dict[str, float]]
    metric: Floats  # (inputs,) how much each counts in a distance between wafers, over all measurements


def fit_network(problem: Problem, tasks: dict[str, Task], progress: Callable[[str], None]) -> FittedNetwork:
    learned = {name: task for name, task in tasks.items() if not task.published}
    trunk = None
    blends: dict[str, Blend] = {}
    if learned:
        blends = teach(problem, learned, progress)
        progress("Distilling them into one network")
        trunk = fit_trunk(problem, list(learned.values()), list(blends.values()))
    ranges = column_ranges([task.y.shape[1] for task in learned.values()])
    outputs = {name: list(range(own.start, own.stop)) for name, own in zip(learned, ranges, strict=True)}

    heads: dict[str, Candidate] = {}
    for name, task in tasks.items():
        progress(f"Learning how far to trust {name}")
        if task.origin is None:
            heads[name] = _learned_head(problem, task, blends[name], outputs[name])
        elif task.published:
            heads[name] = fit_head(problem, task, task.origin, [])
        else:
            heads[name] = fit_head(problem, task, task.origin, outputs[name], own=blends[name].unseen)
    metrics = [blend.metrics[-1] for blend in blends.values()] or [np.ones(problem.x.shape[1])]
    return FittedNetwork(
        Network(trunk, {name: found.head for name, found in heads.items()}),
        {name: found.unseen for name, found in heads.items()},
        {name: blend.named_weights for name, blend in blends.items()},
        np.sqrt(np.square(metrics).mean(0)),
    )


def _learned_head(problem: Problem, task: Task, blend: Blend, outputs: list[int]) -> Candidate:
    origin = blend.unseen
    kept = problem.some_rows(task.measured, _MOST_MEMORY)
    y = fill_sites(task.y[kept]).astype(np.float32)
    errors = site_rms(y - origin[kept]).astype(np.float32)

    def memory(fold: int) -> Memory:
        """Without that fold, as a later wafer will see none of its own time."""
        others = problem.fold[kept] != fold
        metric = blend.metrics[fold]
        return Memory(metric, problem.x[kept[others]] * metric, y[others], errors[others])

    def neighbours(rows: Ints) -> Floats:
        by_fold = [rows[problem.fold[rows] == fold] for fold in range(problem.folds)]
        found = [memory(fold).side_inputs(problem.x[own], origin[own]) for fold, own in enumerate(by_fold)]
        return np.concatenate(found)[np.argsort(np.concatenate(by_fold))]

    if len(kept) > _CHEAP_MEMORY:
        plain = fit_head(problem, task, origin, outputs)
        tried = problem.some_rows(task.measured, _TRIAL_WAFERS)
        error = site_rms(task.y[tried] - plain.unseen.prediction[tried])
        if _gain(neighbours(tried), error / plain.unseen.u[tried].clip(1e-12)) < _MEMORY_GAIN:
            return plain
    recall = Recall(memory(problem.folds), neighbours(np.arange(len(origin))))
    return fit_head(problem, task, origin, outputs, recall)


def _gain(side_inputs: Floats, ratio: Floats) -> float:
    """About how far the loss would fall if u knew these too, beyond chance. `ratio` is error over u."""
    ratio = ratio.clip(max=np.quantile(ratio, 0.99))
    left = ratio / max(ratio.mean(), 1e-12) - 1
    centred = side_inputs - side_inputs.mean(0)
    explained = centred @ np.linalg.lstsq(centred, left)[0]
    by_chance = left.var() * side_inputs.shape[1] / len(left)
    return float(explained.var() - by_chance) / 2
