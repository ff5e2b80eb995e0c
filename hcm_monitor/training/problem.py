"""What the network is fitted to: encoded arrays, with whole lots in folds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.training.lessons import Lesson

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
