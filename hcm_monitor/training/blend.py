"""Audition the teachers on one fold, cross-fit those that earn their cost, and blend them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.training.problem import Problem, Task, in_blocks, in_row_order
from hcm_monitor.training.teachers import TEACHERS, Member, Teacher

_SMALL = 12_000  # cells of a table on which every teacher is cheap, and one fold too noisy to drop any
_BROKEN = 100  # times the squared error of predicting no departure: such a fit has failed
_WORTH = 0.04  # a teacher with less weight is left out
_CHECKED_WAFERS = 256
_DRAWS = 32  # resamplings of the lots
_MOST_GROUPS = 500  # of lots, that are resampled
_SIMPLEX_STEPS = 300


@dataclass(frozen=True)
class Course:
    """One teacher's members for one measurement, by the fold that each was denied."""

    teacher: Teacher
    task: Task
    members: dict[int, Member] = field(default_factory=dict)
    unseen: dict[int, Floats] = field(default_factory=dict)  # each member's predictions for its fold

    def predict(self, x: Floats) -> Floats:
        """From the final member, or else the mean of the others; with sites as the final lesson has them."""
        final = self.task.lessons[-1]
        if final.fold in self.members:
            return in_blocks(self.members[final.fold].predict, x)
        total = np.zeros((len(x), final.y.shape[1]))
        for fold, member in self.members.items():
            own_components = self.task.lessons[fold].sites.back(np.eye(total.shape[1]))  # over the sites
            total += in_blocks(member.predict, x) @ final.sites(own_components)
        return total / len(self.members)


@dataclass(frozen=True)
class Blend:
    courses: list[Course]
    weights: Floats
    unseen: Floats  # (n, sites): every wafer's prediction from members and weights without its fold
    metrics: Floats  # (folds + 1, inputs): how much each counts in a distance, without each fold and with all

    @property
    def named_weights(self) -> dict[str, float]:
        return {course.teacher.name: float(w) for course, w in zip(self.courses, self.weights, strict=True)}

    @property
    def roughness(self) -> float:
        return float(self.weights @ [course.teacher.rough for course in self.courses])

    def predict(self, x: Floats) -> Floats:
        return np.tensordot(self.weights, np.stack([course.predict(x) for course in self.courses]), 1)


def teach(problem: Problem, tasks: dict[str, Task], progress: Callable[[str], None]) -> dict[str, Blend]:
    progress("Trying several kinds of model")
    courses = {name: [Course(teacher, task) for teacher in TEACHERS] for name, task in tasks.items()}
    fewest = np.min([np.bincount(problem.fold, task.measured) for task in tasks.values()], axis=0)
    trial = int(np.flatnonzero(fewest == fewest.max())[-1])  # the latest of the best measured folds
    wafers = int(fewest.sum())
    for teacher in TEACHERS:
        _fit(replace(problem, effort=teacher.effort(wafers)), _of(teacher, courses), [trial])

    progress("Testing the best of them on unseen lots")
    earning = {name: _earning(problem, each, trial) for name, each in courses.items()}
    for teacher in TEACHERS:
        folds = [fold for fold in range(problem.folds) if fold != trial or teacher.effort(wafers) < 1]
        _fit(problem, _of(teacher, earning), folds)

    progress("Blending them")
    return {name: _blend(problem, earning[name], courses[name]) for name in tasks}


def _of(teacher: Teacher, courses: dict[str, list[Course]]) -> list[Course]:
    return [course for each in courses.values() for course in each if course.teacher is teacher]


def _fit(problem: Problem, courses: list[Course], folds: list[int]) -> None:
    """Adds the members for these folds to one teacher's courses. It gets all its lessons at once."""
    if not courses:
        return
    wanted = [(course, course.task.lessons[fold]) for fold in folds for course in courses]
    members = courses[0].teacher.teach(problem, [lesson for _, lesson in wanted])
    for (course, lesson), member in zip(wanted, members, strict=True):
        course.members[lesson.fold] = member
        if not lesson.is_final:
            held = problem.x[problem.fold == lesson.fold]
            course.unseen[lesson.fold] = lesson.sites.back(in_blocks(member.predict, held))


def _earning(problem: Problem, courses: list[Course], fold: int) -> list[Course]:
    """Drops, the dearest first, each teacher that the others can stand in for on this fold."""
    task = courses[0].task
    held = problem.fold == fold
    courses = [course for course in courses if _is_sound(course, course.unseen[fold], task.y[held])]
    wafers = task.measured.sum()
    if wafers * (problem.x.shape[1] + task.y.shape[1]) < _SMALL:
        return courses
    products = _miss_products([course.unseen[fold] for course in courses], task.y[held])
    grams = _resampled(products, problem.lot[held], task.measured[held])

    def blend_error(chosen: list[int]) -> float:
        own = grams[:, chosen][:, :, chosen]
        weights = _simplex_weights(own)
        return float(np.einsum("da,dab,db->d", weights, own, weights).mean())

    kept = list(range(len(courses)))
    for dearest in reversed(range(1, len(courses))):
        teacher = courses[dearest].teacher
        rest = [i for i in kept if i != dearest]
        if wafers >= teacher.kept_below and blend_error(rest) < (1 + teacher.price) * blend_error(kept):
            kept = rest
    return [courses[i] for i in kept]


def _is_sound(course: Course, predictions: Floats, y: Floats) -> bool:
    if course.teacher is TEACHERS[0]:  # there has to be one, and this one cannot fail
        return True
    limit = _BROKEN * (np.nansum(np.square(y)) + y.size)
    return bool(np.isfinite(predictions).all() and np.nansum(np.square(predictions - y)) <= limit)


def _blend(problem: Problem, earning: list[Course], auditioned: list[Course]) -> Blend:
    task = earning[0].task
    unseen = [in_row_order(problem, [course.unseen[k] for k in range(problem.folds)]) for course in earning]
    is_sound = [_is_sound(course, each, task.y) for course, each in zip(earning, unseen, strict=True)]
    courses = list(compress(earning, is_sound))
    unseen = list(compress(unseen, is_sound))
    products = _miss_products(unseen, task.y)
    *by_fold, weights = (
        _worthy(_simplex_weights(_resampled(products, problem.lot, rows)).mean(0))
        for rows in problem.outside_fold(task.measured)
    )
    courses = list(compress(courses, weights > 0))
    for course in courses:
        if not course.teacher.averages:
            _fit_final(problem, course)
    return Blend(
        courses=courses,
        weights=weights[weights > 0],
        unseen=np.einsum("nt,tns->ns", np.array(by_fold)[problem.fold], np.stack(unseen)),
        metrics=_metrics(problem, auditioned),
    )


def _fit_final(problem: Problem, course: Course) -> None:
    """No fold can judge this member, so it must at least reproduce some of its own wafers."""
    _fit(problem, [course], [problem.folds])
    some = course.task.lessons[-1].at_most(_CHECKED_WAFERS, problem.settings.seed)
    if not _is_sound(course, course.predict(problem.x[some.rows]), some.y):
        del course.members[problem.folds]


def _metrics(problem: Problem, courses: list[Course]) -> Floats:
    """A fold that has none of its own takes the mean of all. Each gives the wafers the same spread."""
    members = [each for course in courses for each in course.members.items()]
    found = {fold: member.metric for fold, member in members if member.metric is not None}
    mean = np.exp(np.log(np.array(list(found.values())).clip(1e-20)).mean(0))
    metrics = np.array([found.get(fold, mean) for fold in range(problem.folds)] + [mean])
    spreads = np.linalg.norm(metrics * problem.x.std(0), axis=1, keepdims=True)
    return np.asarray(metrics / spreads.clip(1e-20))


def _worthy(weights: Floats) -> Floats:
    kept = np.where(weights >= _WORTH, weights, 0)
    return np.asarray(kept / kept.sum())


def _miss_products(predictions: list[Floats], y: Floats) -> Floats:
    """(wafers, teachers, teachers): with weights w, a wafer's squared error is wᵀ·this·w."""
    miss = np.nan_to_num(np.stack(predictions, 1) - y[:, None])
    return np.asarray(miss @ miss.mT)


def _resampled(products: Floats, lot: Ints, rows: Bools) -> Floats:
    """Their sums over resampled lots. Weights that are averaged over these are even when lots are few."""
    group = np.unique(lot[rows], return_inverse=True)[1] % _MOST_GROUPS
    by_group = np.zeros((group.max(initial=0) + 1, *products.shape[1:]))
    np.add.at(by_group, group, products[rows])
    draws = np.random.default_rng(0).exponential(size=(_DRAWS, len(by_group)))
    return np.tensordot(draws, by_group, 1)


def _simplex_weights(grams: Floats) -> Floats:
    """For each matrix, the positive weights that sum to 1 and err least, by Frank-Wolfe steps."""
    each = np.arange(len(grams))
    weights = np.full(grams.shape[:2], 1 / grams.shape[1])
    for step in range(_SIMPLEX_STEPS):
        best = np.einsum("dab,db->da", grams, weights).argmin(1)
        weights *= 1 - 2 / (step + 3)
        weights[each, best] += 2 / (step + 3)
    return weights
