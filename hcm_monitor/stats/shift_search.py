"""Change-point search: the single step changes that best explain a sequence of lot means.

A lot mean is that of the wafers of one lot that had the same context and gauge. A location is where a step
can happen: a context value, a gauge or the whole line. A size is (features,), and its `information` is one
over its squared standard errors. Log odds are of a step against none. `shifts` builds on this module.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.novelty import Novelty

MEDIAN_SQUARE = 0.455  # of a standard normal
_TINY = 1e-300

_SIGNIFICANT_RESULT = 3  # standard errors
_SIGNIFICANT_INPUT = 3.5  # more, since there are many inputs
_LEAST_INPUT_SHIFT = 2.3  # standard deviations: out of its usual range
_MOST_INCONSISTENT = 10  # inputs that are named only because they disagree with the others

_MOST_LOG_ODDS = 6.5  # from one lot, which may be bad or misread by itself
_USUAL_MISFIT = 0.5  # log odds
_UNEVEN = 0.1  # of a shift: how much it may differ from lot to lot
_OUTLIER = 4  # standard deviations from the median, beyond which a lot mean is left out of a size
_WINSORISE_AT = 3.5  # standard deviations, in the screening
_PASSES_SCREENING = 12  # z²
_LOOK_BACKS = (4, 16, 64, None)  # lot means: a long, slight shift must not hide a new one
_MOST_REFINED = 32  # candidates


@dataclass(frozen=True)
class ResultFeatures:
    """Patterns over the sites. Each measurement's level is tested alone, and its shapes as one group."""

    patterns: Floats  # (features, sites) in each site's usual error
    group_starts: Ints  # features that are tested together are next to each other
    wander: Floats  # (features,) the variance that successive lots had in common in training

    def denoised(self, size: Floats, information: Floats) -> Floats:
        """Set the groups that are not significant to zero."""
        return np.asarray(size * self._is_significant(size**2 * information))

    def magnitude(self, size: Floats, information: Floats) -> float:
        """Give a size as a multiple of the least that is worth an incident, if training wandered less."""
        is_new = self._is_significant(size**2 * information / (1 + self.wander * information))
        return float(np.abs(self.moves(size * is_new)).max())

    def moves(self, size: Floats) -> Floats:
        """Turn a size into (sites,)."""
        return size @ self.patterns

    def _is_significant(self, z_squared: Floats) -> Bools:
        counts = np.diff(self.group_starts, append=len(z_squared))
        by_chance = (np.sqrt(counts - 1) + _SIGNIFICANT_RESULT) ** 2
        return np.repeat(np.add.reduceat(z_squared, self.group_starts) > by_chance, counts)


@dataclass(frozen=True)
class InputFeatures:
    """Each input's z-score, and then each one's residual given the other inputs. All are tested alone."""

    novelty: Novelty
    novelty_limit: float

    @cached_property
    def group_starts(self) -> Ints:
        return np.arange(2 * len(self.novelty.scale))

    @cached_property
    def _has_varied(self) -> Bools:
        return np.isfinite(self.novelty.scale)

    def of(self, z: Floats) -> Floats:
        """Turn (..., inputs) into (..., features)."""
        return np.concatenate([z, self.novelty.residuals(z * self._has_varied)], axis=-1)

    def moves(self, size: Floats) -> Floats:
        """Turn a size into (inputs,)."""
        return size[: len(self.novelty.scale)]

    def denoised(self, size: Floats, information: Floats) -> Floats:
        """Keep the fewest inputs that explain it: those that moved, then those that disagree with them."""
        z = self.moves(size)
        least = np.maximum(_SIGNIFICANT_INPUT / np.sqrt(2 * self.moves(information) + 1e-30), 1)
        is_named = np.abs(z) > least
        moves = self._best_moves(is_named, z)
        for _ in range(_MOST_INCONSISTENT):
            inconsistency = np.abs(self.novelty.residuals((z - moves) * self._has_varied)) / least
            if inconsistency.max() <= 1:
                break
            is_named[inconsistency.argmax()] = True
            moves = self._best_moves(is_named, z)
        return self.of(moves)

    def magnitude(self, size: Floats, information: Floats) -> float:
        """Give 1 or more for a size that leaves an input's usual range, or makes a wafer unfamiliar."""
        z = self.moves(size)
        novelty = self.novelty.index(z[None] * self._has_varied)[0]
        return float(max(np.abs(z).max() / _LEAST_INPUT_SHIFT, novelty / self.novelty_limit))

    def _best_moves(self, is_named: Bools, z: Floats) -> Floats:
        """Find the moves of the named inputs that leave the least Mahalanobis distance."""
        named = np.flatnonzero(is_named & self._has_varied)
        precision = self.novelty.precision[named]
        moves = z * is_named
        moves[named] = np.linalg.solve(precision[:, named], precision @ (z * self._has_varied))
        return moves


@dataclass(frozen=True)
class Step:
    """A step change that lasts to the last lot mean."""

    location: int
    since: float
    size: Floats
    rows: Ints  # the lot means that support it
    log_odds: float


@dataclass(frozen=True, kw_only=True)
class LotMeans:
    """The sequence that is searched, oldest first, and the statistics of any `rows` of it."""

    time: Floats  # (rows,)
    lot: Ints  # (rows,) numbered from 0
    values: Floats  # (rows, features), 0 where there is none
    weights: Floats  # (rows, features) one over their variances, 0 likewise
    features: ResultFeatures | InputFeatures
    has_site: Bools  # (rows, sites) which were measured; all, for inputs
    previous: Ints  # (rows,) the last row with the same context and gauge; negative for none
    locations: list[Ints]  # the rows of each
    log_priors: list[float]  # of each location, which settle what the data cannot

    def window(self, start: int, stop: int) -> Self:
        """Keep these rows alone."""
        return replace(
            self,
            time=self.time[start:stop],
            lot=self.lot[start:stop],
            values=self.values[start:stop],
            weights=self.weights[start:stop],
            has_site=self.has_site[start:stop],
            previous=self.previous[start:stop] - start,
            locations=[rows[(rows >= start) & (rows < stop)] - start for rows in self.locations],
        )

    def minus(self, explained: Floats) -> Self:
        """Subtract (rows, features). That adds variance, since a shift is not the same in every lot."""
        weights = self.weights / (1 + self.weights * (_UNEVEN * explained) ** 2)
        return replace(self, values=self.values - explained, weights=weights)

    def rows_at(self, location: int, since: float = -np.inf, until: float = np.inf) -> Ints:
        rows = self.locations[location]
        return rows[(self.time[rows] >= since) & (self.time[rows] < until)]

    def informative(self, rows: Ints, size: Floats) -> Ints:
        """Keep the rows that could show this size, or any size if it is zero."""
        wanted = size != 0 if size.any() else slice(None)
        return rows[self.weights[rows][:, wanted].any(1)]

    def count_lots(self, rows: Ints) -> int:
        return len(np.unique(self.lot[rows]))

    def of_first_lots(self, rows: Ints, most: int) -> Ints:
        lots = self.lot[rows]
        firsts = np.sort(np.unique(lots, return_index=True)[1])
        return rows[np.isin(lots, lots[firsts[:most]])]

    def fit_size(self, rows: Ints) -> Floats:
        """Take the weighted mean without outliers, and set what could be noise to zero."""
        values = self.values[rows]
        weights = self.weights[rows]
        median, _ = middle_values(values, weights > 0)
        is_near = (values - median) ** 2 * weights < _OUTLIER**2 + weights * (2 * _UNEVEN * median) ** 2
        weights = weights * is_near
        information = weights.sum(0)
        return self.features.denoised((weights * values).sum(0) / information.clip(_TINY), information)

    def magnitude(self, rows: Ints, size: Floats) -> float:
        return self.features.magnitude(size, self.weights[rows].sum(0))

    def log_odds(self, rows: Ints, size: Floats) -> Floats:
        """Give each row's log likelihood ratio for a shift of this size, limited so that no lot decides."""
        used = np.flatnonzero(size)
        weights = self.weights[:, used]
        lot = self.lot[rows]
        score = (weights[rows] * self.values[rows][:, used]) @ size[used]
        information = weights[rows] @ size[used] ** 2
        rows_of_lot = np.bincount(self.lot, weights.any(1))[lot]
        most = _MOST_LOG_ODDS / np.sqrt(rows_of_lot.clip(1))
        # A row that is far from zero, and far from this size too, is weak evidence for it.
        variance = information + (2 * _UNEVEN * information) ** 2
        misfit = (score - information) ** 2 / variance.clip(_TINY) / 2
        at_best = (most + _USUAL_MISFIT - misfit).clip(most / 4, most)
        together = np.bincount(lot, information > 0)[lot]  # a lot's rows are not independent
        return np.asarray(((score - information / 2) / together.clip(1)).clip(-most, at_best))

    def cosine(self, one: Floats, other: Floats) -> float:
        weights = self.weights.mean(0)
        return float(weights * one @ other / (np.sqrt((weights @ one**2) * (weights @ other**2)) + _TINY))

    def projection(self, size: Floats, whole: Floats) -> Floats:
        """Give the share of `whole`, from none to all, that is nearest to `size`."""
        weights = self.weights.mean(0)
        return np.asarray(whole * np.clip(weights * size @ whole / (weights @ whole**2 + _TINY), 0, 1))

    def is_within_error(self, known: Floats, size: Floats, lots: int) -> bool:
        """Tell whether a size that is known from so many lots may be `size`, by two standard errors."""
        is_used = known != 0
        if size[~is_used].any() or not is_used.any():
            return False
        weights = self.weights.sum(0) / (self.weights > 0).sum(0).clip(1)
        return bool(lots * weights @ (size - known) ** 2 < (np.sqrt(is_used.sum()) + 2) ** 2)

    def likeliest_steps(self) -> list[Step]:
        """Screen every location and start by its z², refine the best candidates, and sort them best first."""
        candidates = set()
        for location, rows in enumerate(self.locations):
            scores, weights = _sums_to_end(self._scores[rows]), _sums_to_end(self.weights[rows])
            z_squared = self._largest_z_squared(scores, weights)
            starts = self._possible_starts(rows)
            for look_back in _LOOK_BACKS if len(rows) else ():
                recent = starts[-look_back:] if look_back else starts
                start = int(recent[z_squared[recent].argmax()])
                if z_squared[start] > _PASSES_SCREENING:
                    candidates.add((float(z_squared[start]), location, start))
        steps = {}
        for _, location, start in sorted(candidates, reverse=True)[:_MOST_REFINED]:
            step = self._refine(location, start)
            steps[location, step.since] = step
        return sorted(steps.values(), key=lambda step: -step.log_odds)

    def _refine(self, location: int, start: int) -> Step:
        """Fit the size, and then the start, twice over."""
        rows = self.locations[location]
        step = self.fit_start(location, rows, self.fit_size(rows[start:]))
        step = self.fit_start(location, rows, self.fit_size(self.rows_at(location, step.since)))
        # The more groups of features there are to choose from, the likelier one is to fit noise.
        penalty = np.log(len(self.features.group_starts)) / 4
        return replace(step, log_odds=step.log_odds + self.log_priors[location] - penalty)

    def fit_start(self, location: int, rows: Ints, size: Floats) -> Step:
        """Find the likeliest start among some rows for a step of this size; of equals, the latest."""
        log_odds = self.log_odds(rows, size)
        totals = _sums_to_end(log_odds)
        starts = self._possible_starts(rows)[::-1]
        start = starts[totals[starts].argmax()]
        supporting = rows[start:][log_odds[start:] > 0]
        return Step(location, float(self.time[rows[start]]), size, supporting, totals[start])

    def scan_statistic(self, lengths: tuple[int, ...]) -> Floats:
        """Give each row the largest z² of any run of such a length that ends with it, at any location."""
        largest = np.zeros(len(self.time))
        for rows in filter(len, self.locations):
            totals = np.array([self._scores[rows], self.weights[rows]]).cumsum(1)  # (2, rows, features)
            for length in lengths:
                sums = totals.copy()
                sums[:, length:] -= totals[:, :-length]
                largest[rows] = np.maximum(largest[rows], self._largest_z_squared(sums[0], sums[1]))
        return largest

    @cached_property
    def _scores(self) -> Floats:
        """(rows, features): the winsorised values times their weights."""
        root = np.sqrt(self.weights)
        return np.asarray((self.values * root).clip(-_WINSORISE_AT, _WINSORISE_AT) * root)

    def _largest_z_squared(self, scores: Floats, weights: Floats) -> Floats:
        """From sums that are (rows, features), give each row the statistic of its most significant group."""
        z_squared = scores**2 / weights.clip(1e-12)
        starts = self.features.group_starts
        if len(starts) < scores.shape[1]:
            counts = np.diff(starts, append=scores.shape[1])
            z_squared = np.add.reduceat(z_squared, starts, axis=1) - 1.5 * (counts - 1)
        return np.asarray(z_squared.max(1))

    def _possible_starts(self, rows: Ints) -> Ints:
        """No step begins between two rows of the same time."""
        return np.flatnonzero(np.diff(self.time[rows], prepend=-np.inf))


def middle_values(values: Floats, is_known: Bools) -> tuple[Floats, Floats]:
    """Give the low and the high median of each column's known values, or 0. `np.nanmedian` is too slow."""
    rising = np.sort(np.where(is_known, values, np.inf), axis=0)
    counts = is_known.sum(0)
    middles = np.array([(counts - 1).clip(0) // 2, counts // 2])
    low, high = np.nan_to_num(np.take_along_axis(rising, middles, 0), posinf=0)
    return low, high


def _sums_to_end(values: Floats) -> Floats:
    return values[::-1].cumsum(0)[::-1]
