"""What the network is fitted to: encoded arrays, with whole lots in folds.

Each measurement as the network learns it, with everything that is fitted refitted without each fold.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from hcm_monitor.model.targets import Baseline, Target
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.training.folds import MOST_NEW, Lesson, is_wide, make_lesson, narrow_view
from hcm_monitor.training.preparation import few_valued, fit_baseline, fit_usual

Predictor = Callable[[Floats], Floats]
FULL_STEPS = 2500  # the teachers' networks at their longest, which `training.steps` stands for
_FEWEST_STEPS = 10
_ROWS_AT_ONCE = 4096  # bounds the memory of a prediction


@dataclass(frozen=True)
class Task:
    """One measurement, scaled, with each wafer centred as a fit without its fold would centre it."""

    y: Floats  # (n, sites); NaN where unmeasured, or where no other fold has the wafer's context
    lessons: list[Lesson]  # one without each fold, then one with all of them
    is_class: bool = False
    origin: Floats | None = None  # (n, sites); None to learn it
    published: bool = False  # the origin is a constant, so the head does all the predicting

    @property
    def measured(self) -> Bools:
        return np.asarray(~np.isnan(self.y).all(1))


@dataclass(frozen=True)
class Problem:
    x: Floats  # (n, inputs) float32
    lot: Ints
    fold: Ints
    settings: TrainingSettings
    device: torch.device
    effort: float = 1.0  # a share of the usual steps

    @property
    def folds(self) -> int:
        return int(self.fold.max()) + 1

    def outside_fold(self, rows: Bools) -> Bools:
        """(folds + 1, n): the rows that each member may see. The last member sees all."""
        return np.asarray((self.fold != np.arange(self.folds + 1)[:, None]) & rows)

    def steps(self, usual: float) -> int:
        """Every stage keeps its proportion to `training.steps`."""
        chosen = self.settings.steps or FULL_STEPS
        return max(_FEWEST_STEPS, round(usual * self.effort * chosen / FULL_STEPS))

    def some_rows(self, rows: Bools, most: int) -> Ints:
        chosen = np.random.default_rng(self.settings.seed).permutation(np.flatnonzero(rows))
        return np.sort(chosen[:most])


def in_blocks(predict: Predictor, x: Floats) -> Floats:
    starts = range(0, len(x), _ROWS_AT_ONCE)
    return np.concatenate([predict(x[start : start + _ROWS_AT_ONCE]) for start in starts])


def in_row_order(problem: Problem, by_fold: list[Floats]) -> Floats:
    """Each fold's rows, put back where they came from."""
    return np.concatenate(by_fold)[np.argsort(np.argsort(problem.fold, kind="stable"))]


def cross_predict(problem: Problem, members: list[Predictor], x: Floats) -> Floats:
    """Each row from the member that never saw its lot."""
    return in_row_order(problem, [in_blocks(members[k], x[problem.fold == k]) for k in range(problem.folds)])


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
