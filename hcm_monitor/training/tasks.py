"""Each measurement as the network learns it, with everything that is fitted refitted without each fold."""

from dataclasses import dataclass, replace

import numpy as np

from hcm_monitor.method import Bools, Floats
from hcm_monitor.model.baseline import Baseline
from hcm_monitor.model.targets import Target
from hcm_monitor.training.folds import MOST_NEW
from hcm_monitor.training.lessons import is_wide, make_lesson, narrow_view
from hcm_monitor.training.problem import Problem, Task
from hcm_monitor.training.usual import few_valued, fit_baseline, fit_usual


@dataclass(frozen=True)
class Labels:
    """One measurement of the training wafers, in its own unit."""

    target: Target
    values: Floats  # (n, sites), NaN where unmeasured or wild
    contexts: list[Floats]  # one-hot, one for each context column
    origin: Floats | None  # (n, sites), if it is not learned
    published: bool

    @property
    def levels(self) -> Floats:
        return np.hstack([np.empty((len(self.values), 0), dtype=np.float32), *self.contexts])

    @property
    def measured(self) -> Bools:
        return np.asarray(~np.isnan(self.values).all(1))


def make_task(problem: Problem, labels: Labels) -> tuple[Task, Floats]:
    """The task, and the centre that it took from each wafer."""
    levels = labels.levels
    is_class = bool(labels.target.classes)
    centre = np.zeros_like(labels.values)
    is_judged = labels.measured
    lessons = []
    for fold, seen in enumerate(problem.outside_fold(labels.measured)):
        held = problem.fold == fold
        contexts = [context[seen] for context in labels.contexts]
        mean, offsets = fit_usual(labels.values[seen], contexts, problem.lot[seen])
        own = replace(labels.target, mean=mean, offsets=offsets)
        centre[held] = own.centre(levels[held])
        # The error on a site or product that a fit never saw says nothing of the model that ships.
        centre[np.ix_(held, np.isnan(labels.values[seen]).all(0))] = np.nan
        is_judged[held] &= ~levels[held][:, ~levels[seen].any(0)].any(1)
        y = own.scaled(labels.values[seen], levels[seen])
        is_final = fold == problem.folds
        lessons.append(make_lesson(np.flatnonzero(seen), y, fold=fold, is_final=is_final, is_class=is_class))
    if is_judged.sum() < (1 - MOST_NEW) * labels.measured.sum():
        is_judged = labels.measured

    scale = labels.target.scale
    task = Task(
        y=np.where(is_judged[:, None], (labels.values - centre) / scale, np.nan),
        lessons=lessons,
        is_class=is_class,
        origin=None if labels.origin is None else np.nan_to_num((labels.origin - centre) / scale),
        published=labels.published,
    )
    return task, centre


def with_views(problem: Problem, tasks: dict[str, Task]) -> dict[str, Task]:
    """Gives the lessons of each fold a narrow view of the inputs, if those are too many."""
    if not is_wide(problem.x.shape[1], max(len(task.lessons[-1].rows) for task in tasks.values())):
        return tasks
    by_fold = zip(*(task.lessons for task in tasks.values()), strict=True)
    views = [narrow_view(problem.x, list(lessons)) for lessons in by_fold]
    return {
        name: replace(task, lessons=[replace(lesson, view=views[lesson.fold]) for lesson in task.lessons])
        for name, task in tasks.items()
    }


def cross_baseline(problem: Problem, labels: Labels, x: Floats) -> tuple[Baseline, Floats]:
    """The baseline, and its value for each wafer from a fit without its fold. `x` is the raw inputs."""
    settings = few_valued(x)
    levels = labels.levels

    def fitted(seen: Bools) -> Baseline:
        contexts = [context[seen] for context in labels.contexts]
        return fit_baseline(labels.values[seen], x[seen], contexts, problem.lot[seen], settings)

    usual = np.empty_like(labels.values)
    for held in problem.fold == np.arange(problem.folds)[:, None]:
        usual[held] = fitted(labels.measured & ~held)(x[held], levels[held])
    return fitted(labels.measured), usual
