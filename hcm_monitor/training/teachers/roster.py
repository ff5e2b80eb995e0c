"""The list of teachers."""

from dataclasses import dataclass
from functools import partial

from hcm_monitor.training.teachers import kernel, linear, neural, trees
from hcm_monitor.training.teachers.member import Teach, one_by_one


@dataclass(frozen=True)
class Teacher:
    name: str
    teach: Teach
    price: float  # the share of the blend's squared error that it must take away to be worth its time
    rough: bool = False  # has steps or ripples, which take periodic features to copy
    averages: bool = False  # the mean of its folds' members is as good as one more fit to all lots
    kept_below: int = 0  # wafers, with which it is too cheap to drop on the word of one fold
    trial_effort: float = 1.0  # the share of its steps that shows what it is worth
    hurried_from: int = 0  # wafers; with fewer, its trial takes all its steps

    def effort(self, wafers: int) -> float:
        return self.trial_effort if wafers >= self.hurried_from else 1.0


def _trees(name: str, teach: Teach, price: float) -> Teacher:
    return Teacher(name, teach, price, rough=True, trial_effort=0.4, hurried_from=2500)


def _networks(name: str, periodic: bool) -> Teacher:
    teach = partial(neural.fit_networks, periodic=periodic)
    return Teacher(name, teach, price=0.02, rough=periodic, averages=True, trial_effort=0.4)


# The cheapest first: of two that do equally well, the later one is dropped. The first is never dropped.
TEACHERS = [
    Teacher("linear", one_by_one(linear.fit_ridge), price=0),
    Teacher("kernel", one_by_one(kernel.fit_process), price=0.01, kept_below=2500),
    _trees("extra trees", one_by_one(trees.fit_forest), price=0.006),
    _trees("boosting", one_by_one(trees.fit_boosting), price=0.01),
    _networks("networks", periodic=False),
    _networks("periodic networks", periodic=True),
]
