"""A layer that looks at the nearest of a bounded set of training wafers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hcm_monitor.method import Floats, Ints

NEIGHBOURS = 32
_FEATURES = 5
_GROUP = 8  # points
_LEAST_SQUARED = 1e-5  # rounding can take a squared distance below zero
_ROWS_AT_ONCE = 128


def distances(a: Floats, b: Floats) -> Floats:
    squared = a @ (-2 * b.T)
    squared += np.einsum("ij,ij->i", a, a)[:, None]
    squared += np.einsum("ij,ij->i", b, b)
    np.maximum(squared, _LEAST_SQUARED, out=squared)
    return np.asarray(np.sqrt(squared, out=squared))


def _least(values: Floats, count: int) -> Ints:
    """The columns of each row's least values. They lie in the groups with the least minima, which are few."""
    groups = values.shape[1] // _GROUP
    if groups <= 2 * count:
        return np.argpartition(values, count - 1)[:, :count]
    minima = values.reshape(len(values), _GROUP, groups).min(1)
    best = np.argpartition(minima, count - 1)[:, :count]
    candidates = (groups * np.arange(_GROUP)[:, None] + best[:, None]).reshape(len(values), -1)
    found = np.take(values, candidates + values.shape[1] * np.arange(len(values))[:, None])
    return np.take_along_axis(candidates, np.argpartition(found, count - 1)[:, :count], 1)


@dataclass(frozen=True)
class Memory:
    metric: Floats  # (inputs,) how much each input counts in a distance
    points: Floats  # (m, inputs), already multiplied by the metric
    targets: Floats  # (m, sites)
    errors: Floats  # (m,) out of sample

    def side_inputs(self, x: Floats, origin: Floats) -> Floats:
        """What the neighbours tell a head."""
        features = np.empty((len(x), _FEATURES))
        for start in range(0, len(x), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            features[rows] = self._of_neighbours(*self._nearest(x[rows] * self.metric), origin[rows])
        return features

    def _nearest(self, scaled: Floats) -> tuple[Ints, Floats]:
        """Which points, and how far they are."""
        ranking = scaled @ self._towards  # the squared distance, less the wafer's own squared length
        ranking += self._lengths
        neighbours = _least(ranking, min(NEIGHBOURS, len(self.points)))
        squared = np.take_along_axis(ranking, neighbours, 1) + np.einsum("ij,ij->i", scaled, scaled)[:, None]
        return neighbours, np.sqrt(squared.clip(_LEAST_SQUARED))

    @cached_property
    def _towards(self) -> Floats:
        return np.pad(-2 * self.points.T, [(0, 0), (0, -len(self.points) % _GROUP)])

    @cached_property
    def _lengths(self) -> Floats:
        lengths = np.einsum("ij,ij->i", self.points, self.points)
        return np.pad(lengths, (0, -len(lengths) % _GROUP), constant_values=np.inf)

    def _of_neighbours(self, neighbours: Ints, near: Floats, origin: Floats) -> Floats:
        """Logs of the nearest distance, then of the neighbours' errors and disagreement with the origin."""
        nearest = near.min(1, keepdims=True)
        errors = self.errors[neighbours]
        apart = self.targets[neighbours] - origin[:, None]
        disagreement = np.sqrt(np.einsum("wns,wns->wn", apart, apart) / origin.shape[1])

        features = [nearest[:, 0]]
        floor = 0.05 * self.errors.mean()  # keeps the log of a perfect neighbourhood in range
        for closeness in (nearest / near, (nearest / near) ** 4):  # a wide neighbourhood, then a tight one
            weights = closeness / closeness.sum(1, keepdims=True)
            features.append((weights * errors).sum(1) + floor + 1e-9)
            features.append((weights * disagreement).sum(1) + floor + 1e-9)
        return np.asarray(np.log(np.column_stack(features)))
