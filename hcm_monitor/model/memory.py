"""A layer that looks at the nearest of a bounded set of training wafers."""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats, Ints

NEIGHBOURS = 32
CLUES = 5


def distances(a: Floats, b: Floats) -> Floats:
    squared = a @ (-2 * b.T)
    squared += np.einsum("ij,ij->i", a, a)[:, None]
    squared += np.einsum("ij,ij->i", b, b)
    return np.asarray(np.sqrt(np.maximum(squared, 1e-5, out=squared), out=squared))


@dataclass(frozen=True)
class Memory:
    metric: Floats  # (inputs,) how much each input counts in a distance
    points: Floats  # (m, inputs), already multiplied by the metric
    targets: Floats  # (m, sites)
    errors: Floats  # (m,) out of sample
    detail: Floats  # (m, sites) kernel weights for the local detail that the trunk smooths over

    def recall(self, x: Floats, origin: Floats) -> tuple[Floats, Floats]:
        """The origin with local detail restored, and the neighbours' clues to the size of its error."""
        origin, clues = origin.copy(), np.empty((len(x), CLUES))
        for rows in _blocks(len(x)):
            distance = distances(x[rows] * self.metric, self.points)
            origin[rows] += np.exp(-distance) @ self.detail
            clues[rows] = self._clues(distance, origin[rows])
        return origin, clues

    def unseen_clues(self, x: Floats, origin: Floats, lot: Ints, point_lot: Ints) -> Floats:
        """The clues as they would be if each wafer's own lot were not in the memory."""
        clues = np.empty((len(x), CLUES))
        for rows in _blocks(len(x)):
            distance = distances(x[rows] * self.metric, self.points)
            distance[lot[rows, None] == point_lot] = 1e6
            clues[rows] = self._clues(distance, origin[rows])
        return clues

    def _clues(self, distance: Floats, origin: Floats) -> Floats:
        count = min(NEIGHBOURS, distance.shape[1])
        nearest = np.argpartition(distance, count - 1, axis=1)[:, :count]
        near = np.take_along_axis(distance, nearest, 1)
        first = near.min(1, keepdims=True)
        wide, tight = (w / w.sum(1, keepdims=True) for w in (first / near, (first / near) ** 4))
        disagreement = np.sqrt(np.square(self.targets[nearest] - origin[:, None]).mean(2))
        errors = self.errors[nearest]
        sizes = [(w * size).sum(1) for w in (wide, tight) for size in (errors, disagreement)]
        return np.log(
            np.column_stack([first[:, 0], *(size + 0.05 * self.errors.mean() + 1e-9 for size in sizes)])
        )


def _blocks(rows: int) -> list[slice]:
    return [slice(start, start + 128) for start in range(0, rows, 128)]
