"""The features in which shifts are looked for, and which shifts are large enough to speak of."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.method.novelty import Novelty

_CLEAR = 3  # standard errors
_LEAST_OF_INPUT = 2.3  # standard deviations: out of its usual range
_SURE_OF_INPUT = 3.5  # standard errors, of many inputs
_MOST_AT_ODDS = 10  # inputs that are named only because they no longer agree with the others


class ShiftFeatures(Protocol):
    """Sizes are (features,), and `information` is one over their squared standard errors."""

    @property
    def group_starts(self) -> Ints:
        """Features that are tested together are next to each other."""

    def tidy(self, size: Floats, information: Floats) -> Floats:
        """Without what could be noise."""

    def magnitude(self, size: Floats, information: Floats) -> float:
        """As a multiple of the least that is worth an incident."""

    def large_at(self, size: Floats) -> Bools:
        """The sites, or the inputs, that have over half of the largest move."""


@dataclass(frozen=True)
class ResultFeatures:
    """Patterns over the sites. Each measurement's level is one group, and its shapes are another."""

    patterns: Floats  # (features, sites), in each site's usual error
    group_starts: Ints
    wander: Floats  # (features,) the variance that successive lots had in common in training

    def tidy(self, size: Floats, information: Floats) -> Floats:
        return np.asarray(size * self._stands_out(size**2 * information))

    def magnitude(self, size: Floats, information: Floats) -> float:
        """A line that wandered as far in training has not changed."""
        is_new = self._stands_out(size**2 * information / (1 + self.wander * information))
        return float(np.abs((size * is_new) @ self.patterns).max())

    def large_at(self, size: Floats) -> Bools:
        return _over_half(size @ self.patterns)

    def _stands_out(self, squares: Floats) -> Bools:
        counts = np.diff(self.group_starts, append=len(squares))
        by_chance = (np.sqrt(counts - 1) + _CLEAR) ** 2
        return np.repeat(np.add.reduceat(squares, self.group_starts) > by_chance, counts)


@dataclass(frozen=True)
class InputFeatures:
    """Each input in standard deviations from usual, and then each from what the other inputs imply."""

    novelty: Novelty
    novelty_limit: float

    @cached_property
    def group_starts(self) -> Ints:
        return np.arange(2 * len(self.novelty.scale))

    def of(self, z: Floats) -> Floats:
        return np.concatenate([z, self.novelty.surprise(z * self._has_varied)], axis=-1)

    def moves(self, size: Floats) -> Floats:
        """The reverse of `features`."""
        return size[: len(self.novelty.scale)]

    def tidy(self, size: Floats, information: Floats) -> Floats:
        """The fewest inputs that explain it: those that moved, then those still at odds with the rest."""
        z = self.moves(size)
        least = np.maximum(_SURE_OF_INPUT / np.sqrt(2 * self.moves(information) + 1e-30), 1)
        is_named = np.abs(z) > least
        moves = self._explained_by(is_named, z)
        for _ in range(_MOST_AT_ODDS):
            at_odds = np.abs(self.novelty.surprise((z - moves) * self._has_varied)) / least
            if at_odds.max() <= 1:
                break
            is_named[at_odds.argmax()] = True
            moves = self._explained_by(is_named, z)
        return self.of(moves)

    def magnitude(self, size: Floats, information: Floats) -> float:
        """Out of an input's usual range, or enough to make a wafer unfamiliar."""
        z = self.moves(size)
        novelty = self.novelty.index(z[None] * self._has_varied)[0]
        return float(max(np.abs(z).max() / _LEAST_OF_INPUT, novelty / self.novelty_limit))

    def large_at(self, size: Floats) -> Bools:
        return _over_half(self.moves(size))

    @cached_property
    def _has_varied(self) -> Bools:
        return np.isfinite(self.novelty.scale)

    def _explained_by(self, is_named: Bools, z: Floats) -> Floats:
        """The moves of those inputs that leave the least novelty."""
        named = np.flatnonzero(is_named & self._has_varied)
        precision = self.novelty.precision
        moves = z * is_named
        moves[named] = np.linalg.solve(
            precision[np.ix_(named, named)], precision[named] @ (z * self._has_varied)
        )
        return moves


def _over_half(moves: Floats) -> Bools:
    return np.asarray(2 * np.abs(moves) > np.abs(moves).max())
