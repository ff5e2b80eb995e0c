"""A layer that looks at the nearest of a bounded set of training wafers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Bools, Floats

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

    def clues(self, x: Floats, origin: Floats, hidden: Callable[[slice], Bools] | None = None) -> Floats:
        """Logs of: the nearest distance; then the neighbours' errors and their disagreement with the
        origin, over a wide and a tight neighbourhood. `hidden` marks the points that rows may not see."""
        clues = np.empty((len(x), CLUES))
        for rows in (slice(start, start + 128) for start in range(0, len(x), 128)):
            distance = distances(x[rows] * self.metric, self.points)
            if hidden:
                distance[hidden(rows)] = 1e6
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
        return np.asarray(
            np.log(
                np.column_stack([first[:, 0], *(size + 0.05 * self.errors.mean() + 1e-09 for size in sizes)])
            )
        )
