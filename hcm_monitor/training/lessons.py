"""What one fit may learn from: the wafers outside its fold, with inputs and sites compressed if many."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
from sklearn.utils.extmath import randomized_svd

from hcm_monitor.method import Floats, Ints
from hcm_monitor.method.metrics import site_mean
from hcm_monitor.training.input_search import telling_inputs

_MOST_SITES = 128  # more are replaced by their leading components, which carry what can be predicted
_SITE_COMPONENTS = 24
_MOST_INPUTS = 300  # more are screened, unless there are wafers enough to weigh them all
_WAFERS_PER_INPUT = 5
_SCREENED_COMPONENTS = 3  # of each measurement's sites
_SCREENED_EACH = 16  # inputs, at most, for each of those components
_SCREENING_Z = 3.7  # lenient, since a teacher can ignore an input but cannot miss one and get it back
_VIEW_WIDTH = 64  # what the screened inputs leave of this goes to the leading components of all inputs


@dataclass(frozen=True)
class Projection:
    """Onto a few directions, or no change at all."""

    directions: Floats | None = None  # (columns, directions)
    unit: float = 1.0  # of the result, so that its values are near 1

    def __call__(self, values: Floats) -> Floats:
        return values if self.directions is None else values @ self.directions / self.unit

    def back(self, values: Floats) -> Floats:
        return values if self.directions is None else values * self.unit @ self.directions.T


@dataclass(frozen=True)
class Lesson:
    """One measurement without one fold. Its offsets and projections owe nothing to that fold either."""

    fold: int  # that is held out; past the last one for the final lesson, which has every wafer
    is_final: bool
    is_class: bool
    rows: Ints
    y: Floats  # (rows, sites or their components), NaN for a missing site
    sites: Projection
    view: Projection  # of the inputs; the same for all lessons of a fold

    @property
    def filled(self) -> Floats:
        return fill_sites(self.y)

    def at_most(self, wafers: int, seed: int) -> Self:
        chosen = np.sort(np.random.default_rng(seed).permutation(len(self.rows))[:wafers])
        return replace(self, rows=self.rows[chosen], y=self.y[chosen])


def fill_sites(y: Floats) -> Floats:
    """A missing site takes its wafer's mean departure; targets are centred, so that is a fair guess."""
    return np.where(np.isnan(y), site_mean(y)[:, None], y)


def column_ranges(widths: list[int]) -> list[slice]:
    """Where each measurement stands, when they are put side by side."""
    return [slice(start, end) for start, end in pairwise([0, *accumulate(widths)])]


def site_weights(widths: list[int]) -> Floats:
    """Each measurement counts alike in a squared loss, however many sites it has."""
    weights = np.repeat(np.array(widths) ** -0.5, widths)
    return np.asarray(weights / np.sqrt(np.mean(weights**2)))


def leading_components(values: Floats, most: int) -> Floats:
    """(columns, components): orthonormal, then zeros if there are too few rows."""
    found = randomized_svd(values, min(most, *values.shape), random_state=0)[2].T
    missing = min(most, values.shape[1]) - found.shape[1]  # so that every fold has equally many
    return np.pad(found, [(0, 0), (0, missing)]).astype(np.float32)


def make_lesson(rows: Ints, y: Floats, *, fold: int, is_final: bool, is_class: bool) -> Lesson:
    """`y` belongs to `rows`. The view is chosen later, for all measurements together."""
    sites = Projection()
    if y.shape[1] > _MOST_SITES:
        y = fill_sites(y)
        unit = float(np.sqrt(y.shape[1] / _SITE_COMPONENTS))
        sites = Projection(leading_components(y, _SITE_COMPONENTS), unit)
    return Lesson(fold, is_final, is_class, rows, sites(y).astype(np.float32), sites, Projection())


def is_wide(inputs: int, wafers: int) -> bool:
    return inputs > _MOST_INPUTS and wafers < _WAFERS_PER_INPUT * inputs


def narrow_view(x: Floats, lessons: list[Lesson]) -> Projection:
    """For the lessons of one fold: the inputs that tell of them, and the leading components of all."""
    picked: list[int] = []
    for lesson in lessons:
        components = lesson.filled @ leading_components(lesson.filled, _SCREENED_COMPONENTS)
        for component in components.T:
            picked += telling_inputs(x[lesson.rows], component, _SCREENING_Z, _SCREENED_EACH)
    picked = list(dict.fromkeys(picked))[:_VIEW_WIDTH]

    seen = x[np.unique(np.concatenate([lesson.rows for lesson in lessons]))]
    seen = seen - seen.mean(0)
    shared = leading_components(seen, _VIEW_WIDTH)[:, : _VIEW_WIDTH - len(picked)]
    spreads = (seen @ shared).std(0)
    directions = np.zeros((x.shape[1], _VIEW_WIDTH), dtype=np.float32)
    directions[picked, np.arange(len(picked))] = 1
    directions[:, len(picked) : len(picked) + len(spreads)] = shared / spreads.max(initial=1e-9)
    return Projection(directions)
