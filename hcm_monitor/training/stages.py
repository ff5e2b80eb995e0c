"""From encoded arrays to one network: teach, distil, then fit the heads."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats, hcm
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.model.memory import Memory
from hcm_monitor.model.network import Mlp, Network
from hcm_monitor.training import teachers
from hcm_monitor.training.blend import KERNEL_ROWS, Blend, fit_blend
from hcm_monitor.training.distil import distil, mixtures
from hcm_monitor.training.heads import Candidate, fit_head
from hcm_monitor.training.problem import Problem, Task

_CHEAP_MEMORY = 2500  # wafers; a larger memory slows scoring, so it has to pay
_MEMORY_GAIN = 0.003  # in loss per wafer


@dataclass(frozen=True)
class FittedNetwork:
    network: Network
    unseen: dict[str, hcm.Scores]
    teachers: dict[str, dict[str, float]]


def fit_network(problem: Problem, tasks: dict[str, Task], progress: Callable[[str], None]) -> FittedNetwork:
    learned = {name: task for name, task in tasks.items() if not task.published}
    trunk, blends, outputs, heads = None, {}, _trunk_outputs(learned), {}
    if learned:
        blends = _teach(problem, learned, progress)
        progress("Distilling them into one network")
        trunk = _fit_trunk(problem, learned, blends)
    for name, task in tasks.items():
        progress(f"Learning how far to trust {name}")
        if task.origin is None:
            heads[name] = _learned_head(problem, task, blends[name], outputs[name])
        elif task.published:
            heads[name] = fit_head(problem, task, task.origin, [])
        else:
            heads[name] = fit_head(problem, task, task.origin, outputs[name], own=blends[name].unseen)
    return FittedNetwork(
        Network(trunk, {name: found.head for name, found in heads.items()}),
        {name: found.unseen for name, found in heads.items()},
        {name: blend.weights for name, blend in blends.items()},
    )


def _trunk_outputs(tasks: dict[str, Task]) -> dict[str, list[int]]:
    edges = np.cumsum([0, *(task.y.shape[1] for task in tasks.values())])
    return {name: list(range(edges[i], edges[i + 1])) for i, name in enumerate(tasks)}


def _site_weights(tasks: dict[str, Task]) -> Floats:
    """Each measurement counts alike in a squared loss, however many sites it has."""
    weights = np.concatenate([np.full(task.y.shape[1], task.y.shape[1] ** -0.5) for task in tasks.values()])
    return np.asarray(weights / np.sqrt(np.mean(weights**2)))


def _teach(problem: Problem, tasks: dict[str, Task], progress: Callable[[str], None]) -> dict[str, Blend]:
    progress("Training networks without each fifth of the lots")
    y, blends = np.hstack([task.y for task in tasks.values()]), {}
    waves = {"networks": 0, "periodic networks": int(np.clip(160 // problem.x.shape[1], 1, 4))}
    networks = {
        kind: teachers.network_teacher(problem, y, _site_weights(tasks), w) for kind, w in waves.items()
    }
    for name, outputs in _trunk_outputs(tasks).items():
        progress(f"Blending the teachers of {name}")
        own = {kind: teachers.columns_of(teacher, outputs) for kind, teacher in networks.items()}
        blends[name] = fit_blend(problem, tasks[name], own)
    return blends


def _fit_trunk(problem: Problem, tasks: dict[str, Task], blends: dict[str, Blend]) -> Mlp:
    every = np.ones(len(problem.x), dtype=bool)
    real, anchors = (problem.x[problem.some_rows(every, most)] for most in (30_000, KERNEL_ROWS))
    rough = max(blend.roughness for blend in blends.values()) > 0.35
    metric = np.mean([blend.metric / blend.metric.mean() for blend in blends.values()], axis=0)
    count = problem.steps(np.clip(40 * len(real), 10_000, 80_000 if rough else 20_000))
    x = np.vstack([real, mixtures(anchors, metric, count, problem.settings.seed)])
    answers = np.hstack([blend.predict(x) for blend in blends.values()])
    errors = [np.sqrt(np.nanmean((blends[name].unseen - task.y) ** 2)) + 0.02 for name, task in tasks.items()]
    unit = np.repeat(errors, [task.y.shape[1] for task in tasks.values()]) / _site_weights(tasks)
    return distil(problem, x, answers, len(real), unit, rough)


def _learned_head(problem: Problem, task: Task, blend: Blend, outputs: list[int]) -> Candidate:
    rows, origin = problem.some_rows(task.measured, KERNEL_ROWS), blend.unseen
    y = teachers.fill_sites(task.y[rows]).astype(np.float32)
    memory = Memory(
        blend.metric, problem.x[rows] * blend.metric, y, site_rms(y - origin[rows]).astype(np.float32)
    )
    neighbours = memory.side_inputs(
        problem.x, origin, lambda block: problem.lot[block, None] == problem.lot[rows]
    )
    recalling = fit_head(problem, task, origin, outputs, (memory, neighbours))
    if len(rows) <= _CHEAP_MEMORY:
        return recalling
    plain = fit_head(problem, task, origin, outputs)
    return recalling if recalling.loss < plain.loss - _MEMORY_GAIN else plain
