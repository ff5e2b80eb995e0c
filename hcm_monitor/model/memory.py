"""A layer that looks at the nearest of a bounded set of training wafers."""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats

NEIGHBOURS = 32
_FEATURES = 5
_ROWS_AT_ONCE = 128


def distances(a: Floats, b: Floats) -> Floats:
    squared = a @ (-2 * b.T)
    squared += np.einsum("ij,ij->i", a, a)[:, None]
    squared += np.einsum("ij,ij->i", b, b)
    np.maximum(squared, 1e-5, out=squared)  # rounding can take it below zero
    return np.asarray(np.sqrt(squared, out=squared))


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
            distance = distances(x[rows] * self.metric, self.points)
            features[rows] = self._of_neighbours(distance, origin[rows])
        return features

    def _of_neighbours(self, distance: Floats, origin: Floats) -> Floats:
        """Logs of the nearest distance, then of the neighbours' errors and disagreement with the origin."""
        count = min(NEIGHBOURS, distance.shape[1])
        neighbours = np.argpartition(distance, count - 1, axis=1)[:, :count]
        near = np.take_along_axis(distance, neighbours, 1)
        nearest = near.min(1, keepdims=True)
        errors = self.errors[neighbours]
        disagreement = np.sqrt(np.square(self.targets[neighbours] - origin[:, None]).mean(2))

        features = [nearest[:, 0]]
        floor = 0.05 * self.errors.mean()  # keeps the log of a perfect neighbourhood in range
        for closeness in (nearest / near, (nearest / near) ** 4):  # a wide neighbourhood, then a tight one
            weights = closeness / closeness.sum(1, keepdims=True)
            features.append((weights * errors).sum(1) + floor + 1e-9)
            features.append((weights * disagreement).sum(1) + floor + 1e-9)
        return np.asarray(np.log(np.column_stack(features)))
