"""From encoded arrays to one network: teach, distil, then fit the heads."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from hcm_monitor.method import Floats, hcm
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.model.memory import Memory
from hcm_monitor.model.network import Head, Mlp, Network
from hcm_monitor.training import heads, teachers
from hcm_monitor.training.blend import KERNEL_ROWS, Blend, fit_blend
from hcm_monitor.training.distil import distil, mixtures
from hcm_monitor.training.kernel import interpolate
from hcm_monitor.training.problem import Problem, Task, in_blocks

_PROBES = 1000  # mixtures kept from the trunk, to see how well it copies the teachers
_DETAIL_GAIN = 0.01  # of the squared error


@dataclass(frozen=True)
class Fitted:
    network: Network
    unseen: dict[str, hcm.Scores]
    teachers: dict[str, dict[str, float]]


@dataclass(frozen=True)
class _Lesson:
    """A measurement with a learned origin, and what its teachers say of the probes."""

    blend: Blend
    outputs: list[int]
    probes: Floats
    answers: Floats


def fit_network(problem: Problem, tasks: dict[str, Task], progress: Callable[[str], None]) -> Fitted:
    learned = {name: task for name, task in tasks.items() if task.origin is None}
    trunk, lessons = _fit_trunk(problem, learned, progress) if learned else (None, {})
    fitted = {}
    for name, task in tasks.items():
        progress(f"Learning how far to trust {name}")
        if task.origin is not None:
            fitted[name] = heads.fit_head(problem, task, task.origin, [], None, task.origin[:, :0])
        elif trunk is not None:
            fitted[name] = _learned_head(problem, task, trunk, lessons[name])
    return Fitted(
        Network(trunk, {name: head for name, (head, _) in fitted.items()}),
        {name: scores for name, (_, scores) in fitted.items()},
        {name: lesson.blend.weights for name, lesson in lessons.items()},
    )


def _fit_trunk(
    problem: Problem, tasks: dict[str, Task], progress: Callable[[str], None]
) -> tuple[Mlp, dict[str, _Lesson]]:
    y = np.hstack([task.y for task in tasks.values()])
    ends = np.cumsum([task.y.shape[1] for task in tasks.values()])
    outputs = dict(
        zip(tasks, (part.tolist() for part in np.split(np.arange(ends[-1]), ends[:-1])), strict=True)
    )
    # Each measurement counts alike in a loss, however many sites it has.
    share = np.concatenate([np.full(len(part), len(part) ** -0.5) for part in outputs.values()])
    share /= np.sqrt(np.mean(share**2))
    progress("Training networks without each fifth of the lots")
    networks = {
        "networks": teachers.network_teacher(problem, y, share, 0),
        "periodic networks": teachers.network_teacher(
            problem, y, share, int(np.clip(160 // problem.x.shape[1], 1, 4))
        ),
    }
    blends = {}
    for name, task in tasks.items():
        progress(f"Blending the teachers of {name}")
        blends[name] = fit_blend(
            problem, task, {k: teachers.columns_of(t, outputs[name]) for k, t in networks.items()}
        )

    progress("Distilling them into one network")
    real = problem.x[problem.some_rows(np.ones(len(y), dtype=bool), 30_000)]
    metric = np.mean([blend.metric / blend.metric.sum() for blend in blends.values()], axis=0) * real.shape[1]
    count = _PROBES + problem.steps(np.clip(40 * len(real), 10_000, 80_000 if len(tasks) == 1 else 30_000))
    anchors = problem.x[problem.some_rows(np.ones(len(y), dtype=bool), KERNEL_ROWS)]
    x = np.vstack([real, mixtures(anchors, metric, count, problem.settings.seed)])
    answers = np.hstack([blend.predict(x) for blend in blends.values()])
    errors = [np.sqrt(np.nanmean((blends[name].unseen - task.y) ** 2)) + 0.02 for name, task in tasks.items()]
    unit = np.repeat(errors, [len(part) for part in outputs.values()]) / share
    rough = max(blend.roughness for blend in blends.values()) > 0.35
    trunk = distil(problem, x[:-_PROBES], answers[:-_PROBES], len(real), unit, rough)
    return trunk, {
        name: _Lesson(blend, outputs[name], x[-_PROBES:], answers[-_PROBES:, outputs[name]])
        for name, blend in blends.items()
    }


def _learned_head(problem: Problem, task: Task, trunk: Mlp, lesson: _Lesson) -> tuple[Head, hcm.Scores]:
    """The memory stays only if its detail or its clues pay."""
    blend, rows = lesson.blend, problem.some_rows(task.measured, KERNEL_ROWS)
    x, y, origin = problem.x[rows], teachers.fill_sites(task.y[rows]), blend.unseen
    errors, points = site_rms(y - origin[rows]), x * blend.metric
    detail = interpolate(points, blend.predict(x) - in_blocks(trunk, x)[:, lesson.outputs], problem.device)
    memory = Memory(blend.metric, points, y.astype(np.float32), errors.astype(np.float32), detail)

    smooth = trunk(lesson.probes)[:, lesson.outputs]
    gaps = [np.square(p - lesson.answers).mean() for p in (smooth, memory.recall(lesson.probes, smooth)[0])]
    detail_pays = gaps[0] - gaps[1] > _DETAIL_GAIN * np.square(errors).mean()
    if not detail_pays:
        memory = replace(memory, detail=np.zeros_like(detail))
    near = memory.unseen_clues(problem.x, origin, problem.lot, problem.lot[rows])
    head, unseen = heads.fit_head(problem, task, origin, lesson.outputs, memory, near)
    return (head if detail_pays or heads.reads_memory(head) else heads.without_memory(head)), unseen
