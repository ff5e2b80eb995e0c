"""Two teachers made of trees, which learn the leading components of the sites."""

import numpy as np
import torch
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor

from hcm_monitor.method import Floats
from hcm_monitor.training.lessons import Lesson, leading_components
from hcm_monitor.training.problem import Problem
from hcm_monitor.training.teachers.member import Member

_MOST_WAFERS = 20_000  # past that, the networks win
_FOLD_EFFORT = 0.4  # of the final fit's trees: a fold's member is only there to be judged

_FOREST_COMPONENTS = 12
_FOREST_WORK = 4_500_000  # trees times wafers times inputs tried, which bounds the cost
_FOREST_TREES = (40, 250)
_FOREST_TRIES = 20  # inputs for each split, but at least this share of them:
_FOREST_SHARE = 0.3

_BOOSTED_COMPONENTS = 3  # each takes a model of its own
_BOOSTED_CLASSES = 12
_ROUNDS = (100, 500)  # one for each wafer, within this range
_ROUNDS_FOR_MANY = 150  # at most, if there are more than two components
_LARGE_LESSON = 3000  # wafers, from which the rounds grow again
_MOST_ROUNDS = 900
_RATE = 0.05  # of the final fit
_WAFERS_PER_LEAF = 60
_LEAVES = (12, 40)
_BOOSTING_TRIES = 8
_BOOSTING_SHARE = (0.15, 0.5)


def _inputs_and_components(problem: Problem, lesson: Lesson, most: int) -> tuple[Floats, Floats, Floats]:
    lesson = lesson.at_most(_MOST_WAFERS, problem.settings.seed)
    basis = leading_components(lesson.filled, most)
    return lesson.view(problem.x[lesson.rows]), lesson.filled @ basis, basis


def _effort(lesson: Lesson) -> float:
    return 1.0 if lesson.is_final else _FOLD_EFFORT


def fit_forest(problem: Problem, lesson: Lesson) -> Member:
    x, y, basis = _inputs_and_components(problem, lesson, _FOREST_COMPONENTS)
    share = float(np.clip(_FOREST_TRIES / x.shape[1], _FOREST_SHARE, 1))
    forest = ExtraTreesRegressor(
        problem.steps(_effort(lesson) * np.clip(_FOREST_WORK / (share * x.size), *_FOREST_TREES)),
        max_features=share,
        random_state=problem.settings.seed,
        n_jobs=torch.get_num_threads(),
    )
    forest.fit(x, y if y.shape[1] > 1 else y[:, 0])
    forest.set_params(n_jobs=1)  # threads would add the trees up in any order
    return Member(lambda rows: forest.predict(lesson.view(rows)).reshape(len(rows), -1) @ basis.T)


def fit_boosting(problem: Problem, lesson: Lesson) -> Member:
    most = _BOOSTED_CLASSES if lesson.is_class else _BOOSTED_COMPONENTS
    x, y, basis = _inputs_and_components(problem, lesson, most)
    rounds = np.clip(len(x), *_ROUNDS)
    if y.shape[1] > 2:
        rounds = min(rounds, _ROUNDS_FOR_MANY)
    rounds = min(rounds * max(1, len(x) / _LARGE_LESSON) ** 0.7, _MOST_ROUNDS)
    model = HistGradientBoostingRegressor(
        max_iter=problem.steps(_effort(lesson) * rounds),
        learning_rate=_RATE / (_effort(lesson) * problem.effort),  # fewer rounds take longer strides
        max_leaf_nodes=int(np.clip(len(x) // _WAFERS_PER_LEAF, *_LEAVES)),
        min_samples_leaf=5,
        max_features=float(np.clip(_BOOSTING_TRIES / x.shape[1], *_BOOSTING_SHARE)),
        early_stopping=False,
        random_state=problem.settings.seed,
    )
    models = [clone(model).fit(x, component) for component in y.T]

    def predict(rows: Floats) -> Floats:
        seen = lesson.view(rows)
        return np.asarray(np.column_stack([each.predict(seen) for each in models]) @ basis.T)

    return Member(predict)
