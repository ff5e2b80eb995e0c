"""The single steps that could explain what is not explained yet.

A cell is the mean of some wafers of one lot that went the same way. A scope is the cells of one context
value, one gauge or the whole line. Odds are logarithms, of a step against none.

The features in which shifts are looked for, and which shifts are large enough to speak of.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.novelty import Novelty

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


_MOST_OF_LOT = 6.5  # odds: one lot may be bad, or misread, by itself
_USUAL_MISFIT = 0.5  # odds
_FURTHEST = 3.5  # standard deviations that one cell counts for, in the first look
_WILD = 4  # standard deviations from the median, beyond which a cell has no say in a size
_WORTH_A_LOOK = 12  # squared standard errors
_REACHES = (4, 16, 64, None)  # cells back: a long, slight shift must not hide a new one
_SHORT_STEPS = (2, 4, 16, 64)  # cells
_MOST_LOOKED_AT = 32
_LATEST_CELLS = 24
_BY_CHANCE = 2  # standard errors
MEDIAN_SQUARE = 0.455  # of a standard normal
_UNEVEN = 0.1  # of a shift: how much it may differ from lot to lot


@dataclass(frozen=True)
class Cells:
    """Oldest first."""

    time: Floats
    lot: Ints  # from 0
    values: Floats  # (cells, features), 0 where there is none
    weights: Floats  # one over their variances, 0 likewise

    def less(self, explained: Floats) -> "Cells":
        weights = self.weights / (1 + self.weights * (_UNEVEN * explained) ** 2)
        return replace(self, values=self.values - explained, weights=weights)

    def between(self, rows: Ints, since: float, until: float = np.inf) -> Ints:
        return rows[(self.time[rows] >= since) & (self.time[rows] < until)]

    def telling(self, rows: Ints, size: Floats) -> Ints:
        """Those of the rows that could show this size, or any size if it is zero."""
        wanted = size != 0 if size.any() else slice(None)
        return rows[self.weights[rows][:, wanted].any(1)]

    def lots_in(self, rows: Ints) -> int:
        return len(np.unique(self.lot[rows]))

    def of_first_lots(self, rows: Ints, most: int) -> Ints:
        lots = self.lot[rows]
        firsts = np.sort(np.unique(lots, return_index=True)[1])
        return rows[np.isin(lots, lots[firsts[:most]])]

    def size_of(self, rows: Ints, features: ShiftFeatures) -> Floats:
        values = self.values[rows]
        weights = self.weights[rows]
        in_order = np.sort(np.where(weights > 0, values, np.inf), axis=0)
        middle = ((weights > 0).sum(0, keepdims=True) - 1).clip(0) // 2
        median = np.nan_to_num(np.take_along_axis(in_order, middle, 0), posinf=0)
        is_near = (values - median) ** 2 * weights < _WILD**2 + weights * (2 * _UNEVEN * median) ** 2
        information = (weights * is_near).sum(0)
        return features.tidy((weights * is_near * values).sum(0) / information.clip(1e-300), information)

    def magnitude(self, rows: Ints, size: Floats, features: ShiftFeatures) -> float:
        return features.magnitude(size, self.weights[rows].sum(0))

    def odds(self, rows: Ints, size: Floats) -> Floats:
        """What each of the rows says for a shift of this size."""
        used = np.flatnonzero(size)
        weights = self.weights[:, used]
        cells_of_lot = np.bincount(self.lot, weights.any(1))[self.lot[rows]]
        most = _MOST_OF_LOT / np.sqrt(cells_of_lot.clip(1))
        pull = (weights[rows] * self.values[rows][:, used]) @ size[used]
        squares = weights[rows] @ size[used] ** 2
        # A cell that is far from zero, and far from this size too, says little for it.
        misfit = (pull - squares) ** 2 / (squares + (2 * _UNEVEN * squares) ** 2).clip(1e-300) / 2
        at_best = (most + _USUAL_MISFIT - misfit).clip(most / 4, most)
        together = np.bincount(self.lot[rows], squares > 0)[self.lot[rows]]  # a lot's cells share its luck
        return np.asarray(((pull - squares / 2) / together.clip(1)).clip(-most, at_best))

    def could_be_the_same(self, known: Floats, size: Floats, lots: int) -> bool:
        """Whether a size that is known from so many lots may be off by that much."""
        is_used = known != 0
        weights = self.weights.sum(0) / (self.weights > 0).sum(0).clip(1)
        by_chance = (np.sqrt(is_used.sum()) + _BY_CHANCE) ** 2
        is_alike = not size[~is_used].any() and is_used.any()
        return bool(is_alike and lots * weights @ (size - known) ** 2 < by_chance)

    def share_of(self, size: Floats, whole: Floats) -> float:
        weights = self.weights.mean(0)
        return float(np.clip(weights * size @ whole / (weights @ whole**2 + 1e-300), 0, 1))

    def likeness(self, one: Floats, other: Floats) -> float:
        """The cosine between two sizes."""
        weights = self.weights.mean(0)
        return float(weights * one @ other / (np.sqrt((weights @ one**2) * (weights @ other**2)) + 1e-300))


@dataclass(frozen=True)
class Scope:
    rows: Ints
    favour: float = 0  # odds, which settle what the cells cannot


@dataclass(frozen=True)
class Step:
    """From some time to the last cell."""

    scope: int
    since: float
    size: Floats
    rows: Ints  # those that agree with it
    odds: float


def likeliest_steps(cells: Cells, scopes: list[Scope], features: ShiftFeatures) -> list[Step]:
    """Best first."""
    pulls = _pulls(cells)
    looks = [
        (squares, number, start)
        for number, scope in enumerate(scopes)
        for start, squares in _first_look(cells, scope.rows, pulls, features).items()
    ]
    steps = {}
    for _, number, start in sorted(looks, reverse=True)[:_MOST_LOOKED_AT]:
        step = _second_look(cells, number, scopes[number], start, features)
        steps[step.scope, step.since] = step
    return sorted(steps.values(), key=lambda step: -step.odds)


def strongest_steps_ending(cells: Cells, scopes: list[Scope], features: ShiftFeatures) -> Floats:
    """For each cell, the squared standard errors of the clearest short step that ends with it."""
    pulls = _pulls(cells)
    strongest = np.zeros(len(cells.time))
    for rows in (scope.rows for scope in scopes if len(scope.rows)):
        sums = np.array([pulls[rows], cells.weights[rows]]).cumsum(1)
        for reach in _SHORT_STEPS:
            within = sums.copy()
            within[:, reach:] -= sums[:, :-reach]
            strongest[rows] = np.maximum(strongest[rows], _strongest_group(within[0], within[1], features))
    return strongest


def _pulls(cells: Cells) -> Floats:
    root = np.sqrt(cells.weights)
    return np.asarray((cells.values * root).clip(-_FURTHEST, _FURTHEST) * root)


def _strongest_group(pulls: Floats, weights: Floats, features: ShiftFeatures) -> Floats:
    """For each row of sums, the squared standard errors of the group of features that stands out most."""
    squares = pulls**2 / weights.clip(1e-12)
    counts = np.diff(features.group_starts, append=pulls.shape[1])
    if len(counts) < pulls.shape[1]:
        squares = np.add.reduceat(squares, features.group_starts, axis=1) - 1.5 * (counts - 1)
    return np.asarray(squares.max(1))


def _first_look(cells: Cells, rows: Ints, pulls: Floats, features: ShiftFeatures) -> dict[int, float]:
    """A few places among the rows at which a step may start, each with its squared standard errors."""
    by_start = _strongest_group(_from_each_on(pulls[rows]), _from_each_on(cells.weights[rows]), features)
    starts = _starts(cells, rows)
    found = {}
    for reach in _REACHES if len(rows) else ():
        within = starts[-reach:] if reach else starts
        start = int(within[by_start[within].argmax()])
        if by_start[start] > _WORTH_A_LOOK:
            found[start] = float(by_start[start])
    return found


def _second_look(cells: Cells, number: int, scope: Scope, start: int, features: ShiftFeatures) -> Step:
    """The size, and then the start, twice over."""
    step = step_of_size(cells, number, scope, cells.size_of(scope.rows[start:], features))
    step = step_of_size(cells, number, scope, cells.size_of(cells.between(scope.rows, step.since), features))
    # The more groups there are to choose from, the more one of them will fit noise.
    return replace(step, odds=step.odds - np.log(len(features.group_starts)) / 4)


def step_of_size(cells: Cells, number: int, scope: Scope, size: Floats) -> Step:
    """At its likeliest start, and of equals the latest. The scope has some cells."""
    odds = cells.odds(scope.rows, size)
    totals = _from_each_on(odds)
    starts = _starts(cells, scope.rows)[::-1]
    start = starts[totals[starts].argmax()]
    agreeing = scope.rows[start:][odds[start:] > 0]
    return Step(number, float(cells.time[scope.rows[start]]), size, agreeing, totals[start] + scope.favour)


def scatter_about(step: Step, cells: Cells, scope: Scope) -> float:
    """The variance of the latest cells along a step, once it is taken out, over what it should be."""
    explained = np.zeros_like(cells.values)
    explained[cells.between(scope.rows, step.since)] = step.size
    left = cells.less(explained)
    rows = left.telling(np.arange(len(left.time)), step.size)[-_LATEST_CELLS:]
    squares = ((left.weights * left.values)[rows] @ step.size) ** 2 / (left.weights[rows] @ step.size**2)
    return float(np.median(squares) / MEDIAN_SQUARE)


def _starts(cells: Cells, rows: Ints) -> Ints:
    return np.flatnonzero(np.diff(cells.time[rows], prepend=-np.inf))


def _from_each_on(values: Floats) -> Floats:
    return values[::-1].cumsum(0)[::-1]
