"""The teachers that the network learns its origin from, each cross-fitted by lot."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from torch import Tensor
from torch.nn.functional import huber_loss

from hcm_monitor.method import Floats, Ints
from hcm_monitor.method.metrics import site_mean
from hcm_monitor.training.backbone import Regressor, parameter_groups
from hcm_monitor.training.loop import Sampler, optimise, to_tensor
from hcm_monitor.training.problem import Predictor, Problem, Teacher, cross_predict

Fit = Callable[[Floats, Floats], Predictor]


def network_teacher(problem: Problem, y: Floats, share: Floats, waves: int) -> Teacher:
    """One network per fold, for all measurements at once. `y` has NaN where unmeasured."""
    measured, device, folds = np.asarray(~np.isnan(y).all(1)), problem.device, problem.folds
    n, settings = int(measured.sum()), problem.settings
    net = Regressor(folds, problem.x.shape[1], y.shape[1], settings, waves, pitch=(1.0, 6.0)).to(device)
    sample = Sampler(problem.outside_fold(measured, folds), int(np.clip(n // 60, min(n, 128), 1024)), device)
    x, target, weight = (to_tensor(values, device) for values in (problem.x, y, share**2))

    def loss() -> Tensor:
        rows = sample()
        miss = torch.where(target[rows].isnan(), 0, net(x[rows]) - target[rows])
        fit = (weight * huber_loss(miss, torch.zeros_like(miss), reduction="none", delta=0.5)).mean()
        return folds * fit + 1e-4 * net.backbone.gate_penalty().sum()

    optimise(parameter_groups(net, 0.05), loss, problem.steps(np.clip(3 * n, 400, 2500)), 0.01)
    members: list[Predictor] = [net.export(k) for k in range(folds)]
    unseen = cross_predict(problem, members, problem.x)
    return Teacher(unseen, lambda rows: np.mean([m(rows) for m in members], axis=0), rough=waves > 0)


def columns_of(teacher: Teacher, columns: list[int]) -> Teacher:
    return replace(
        teacher, unseen=teacher.unseen[:, columns], predict=lambda x: teacher.predict(x)[:, columns]
    )


def fill_sites(y: Floats) -> Floats:
    """A missing site takes its wafer's mean departure; targets are centred, so that is a fair guess."""
    return np.where(np.isnan(y), site_mean(y)[:, None], y)


def fit_fold(problem: Problem, fit: Fit, y: Floats, rows: Ints, fold: int) -> Predictor:
    seen = problem.fold[rows] != fold
    return fit(problem.x[rows[seen]], y[seen])


def cross_fit(problem: Problem, fit: Fit, y: Floats, rows: Ints) -> Teacher:
    """`y` is complete and belongs to `rows`."""
    members = [fit_fold(problem, fit, y, rows, k) for k in range(problem.folds)]
    return Teacher(cross_predict(problem, members, problem.x), fit(problem.x[rows], y))


def _predictor(model: Any) -> Predictor:
    return lambda x: np.asarray(model.predict(x)).reshape(len(x), -1)


def linear_teacher(problem: Problem, y: Floats, rows: Ints) -> Teacher:
    def teacher(penalty: float) -> Teacher:
        return cross_fit(problem, lambda x, y: _predictor(Ridge(penalty).fit(x.astype(float), y)), y, rows)

    teachers = map(teacher, (0.1, 1, 10, 100, 1000))
    return min(teachers, key=lambda t: float(np.square(t.unseen[rows] - y).mean()))


def _on_components(fit: Fit, most: int) -> Fit:
    """Fit the leading principal components of the sites, which carry what can be predicted."""

    def fit_components(x: Floats, y: Floats) -> Predictor:
        basis = np.linalg.eigh(y.T @ y).eigenvectors[:, ::-1][:, :most]
        predict = fit(x, y @ basis)
        return lambda rows: predict(rows) @ basis.T

    return fit_components


def extra_trees(problem: Problem, trial: bool) -> Fit:
    def fit(x: Floats, y: Floats) -> Predictor:
        forest = ExtraTreesRegressor(
            16 if trial else problem.steps(np.clip(300_000 / len(x), 50, 200)),
            max_features=float(np.clip(20 / x.shape[1], 0.3, 1)),
            random_state=problem.settings.seed,
            n_jobs=torch.get_num_threads(),
        )
        forest.fit(x, y if y.shape[1] > 1 else y[:, 0])
        return _predictor(forest.set_params(n_jobs=1))  # threads would add the trees up in any order

    return _on_components(fit, 12)


def boosted_trees(problem: Problem, trial: bool, components: int) -> Fit:
    def fit(x: Floats, y: Floats) -> Predictor:
        rounds = np.clip(len(x), 100, 500 if y.shape[1] <= 2 else 150) * max(1, len(x) / 3000) ** 0.7
        model = HistGradientBoostingRegressor(
            max_iter=problem.steps(100 if trial else min(rounds, 900)),
            learning_rate=0.15 if trial else 0.05,
            max_leaf_nodes=int(np.clip(len(x) // 60, 12, 24 if trial else 40)),
            min_samples_leaf=5,
            max_features=float(np.clip(8 / x.shape[1], 0.15, 0.5)),
            early_stopping=False,
            random_state=problem.settings.seed,
        )
        models = [clone(model).fit(x, column) for column in y.T]
        return lambda rows: np.column_stack([each.predict(rows) for each in models])

    return _on_components(fit, components)
