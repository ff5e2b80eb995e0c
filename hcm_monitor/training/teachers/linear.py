"""A ridge-regression teacher. It is cheap enough to see every input, however many there are."""

import numpy as np

from hcm_monitor.method import Floats, Ints
from hcm_monitor.training.lessons import Lesson
from hcm_monitor.training.problem import Problem
from hcm_monitor.training.teachers.member import Member

_PENALTIES = np.array([0.01, 0.1, 1, 10, 100, 1000, 10_000])
_MOST_WAFERS = 40_000  # the slopes have settled by then


def fit_ridge(problem: Problem, lesson: Lesson) -> Member:
    lesson = lesson.at_most(_MOST_WAFERS, problem.settings.seed)
    slopes, intercept = best_ridge(problem.x[lesson.rows], lesson.filled, problem.fold[lesson.rows])
    return Member(lambda rows: rows @ slopes + intercept)


def best_ridge(x: Floats, y: Floats, fold: Ints) -> tuple[Floats, Floats]:
    """Slopes and intercept, at the penalty that is best on the folds, each held out in turn."""
    best = held_out_errors(x, y, fold).argmin()
    [(slopes, intercept)] = _ridge_path(x, y, _PENALTIES[[best]])
    return slopes.astype(np.float32), intercept


def held_out_errors(x: Floats, y: Floats, fold: Ints) -> Floats:
    """The sum of squared errors at each penalty."""
    errors = np.zeros(len(_PENALTIES))
    for held in fold == np.unique(fold)[:, None]:
        if not held.all():
            path = _ridge_path(x[~held], y[~held], _PENALTIES)
            errors += [np.square(x[held] @ slopes + intercept - y[held]).sum() for slopes, intercept in path]
    return errors


def _ridge_path(x: Floats, y: Floats, penalties: Floats) -> list[tuple[Floats, Floats]]:
    """Slopes and intercept for each penalty, from the smaller of the two Gram matrices."""
    centre = x.mean(0, dtype=float)
    x = x - centre
    if len(x) >= x.shape[1]:
        strengths, directions = np.linalg.eigh(x.T @ x)
        along = directions.T @ (x.T @ y)
    else:
        strengths, by_wafer = np.linalg.eigh(x @ x.T)
        directions = x.T @ by_wafer
        along = by_wafer.T @ (y - y.mean(0))
    paths = [directions @ (along / (strengths[:, None] + penalty)) for penalty in penalties]
    return [(slopes, y.mean(0) - centre @ slopes) for slopes in paths]
