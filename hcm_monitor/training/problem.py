"""What the network is fitted to: encoded arrays, with whole lots in folds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.profile import TrainingSettings

Predictor = Callable[[Floats], Floats]
FOLDS = 5


@dataclass(frozen=True)
class Task:
    """One measurement, centred and scaled."""

    y: Floats  # (n, sites), NaN where unmeasured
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

    @property
    def folds(self) -> int:
        return int(self.fold.max()) + 1

    def outside_fold(self, rows: Bools, members: int) -> Bools:
        """(members, n): the rows that each member may see. A member past the last fold sees all."""
        return np.asarray((self.fold != np.arange(members)[:, None]) & rows)

    def steps(self, usual: float) -> int:
        """`training.steps` stands for the teachers' 2,500; every other stage keeps its proportion."""
        return max(10, round(usual * (self.settings.steps or 2500) / 2500))

    def some_rows(self, rows: Bools, most: int) -> Ints:
        chosen = np.random.default_rng(self.settings.seed).permutation(np.flatnonzero(rows))
        return np.sort(chosen[:most])


@dataclass(frozen=True)
class Teacher:
    unseen: Floats  # (n, sites): every wafer's prediction from a fit without its fold
    predict: Predictor  # from all wafers
    rough: bool = False  # has steps or ripples, which take periodic features to copy


def assign_folds(lot: Ints, measured: Bools, seed: int) -> Ints:
    """Deal lots out like cards, those with the same measurements together so that each is spread."""
    has = np.zeros((lot.max() + 1, measured.shape[1]), dtype=bool)
    np.logical_or.at(has, lot, measured)
    shuffle = np.random.default_rng(seed).permutation(len(has))
    order = np.lexsort((shuffle, *~has.T))
    return np.asarray(np.argsort(order) % min(FOLDS, len(has)))[lot]


def in_blocks(predict: Predictor, x: Floats, size: int = 1024) -> Floats:
    return np.concatenate([predict(x[start : start + size]) for start in range(0, len(x), size)])


def cross_predict(problem: Problem, members: list[Predictor], x: Floats) -> Floats:
    """Each row from the member that never saw its lot."""
    parts = [in_blocks(members[k], x[problem.fold == k]) for k in range(problem.folds)]
    return np.concatenate(parts)[np.argsort(np.argsort(problem.fold, kind="stable"))]
