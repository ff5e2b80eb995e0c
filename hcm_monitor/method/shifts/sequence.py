"""Following shifts through new cells as if the line had been looked at after each of them.

So the shifts that are found do not depend on how many cells come at a time.
"""

from dataclasses import dataclass, replace

import numpy as np

from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.method.shifts.explaining import Shift, explain, unexplained
from hcm_monitor.method.shifts.features import ShiftFeatures
from hcm_monitor.method.shifts.search import MEDIAN_SQUARE, Cells, Scope, strongest_steps_ending

_MOST_CELLS = 2000  # the latest, in one search
_BLOCK = 250  # cells that are screened at a time, and as many before them
_WORTH_A_SEARCH = 18  # squared standard errors; less cannot open or change a shift
_LONGEST_STRIDE = 16  # cells between searches, while these find nothing
_MOST_SEARCHES = 200
_FEWEST_PAIRS = 10
_LATEST_PAIRS = 40
_BY_CHANCE = 1.4  # a variance from so few pairs may be this much too high


@dataclass(frozen=True)
class Sequence:
    cells: Cells  # weighted as on a healthy line
    scopes: list[Scope]
    features: ShiftFeatures
    previous: Ints  # for each cell the last one with the same context and gauge, or -1
    has_site: Bools | None  # (cells, sites): which were measured. None for inputs

    def follow(self, known: list[Shift], is_new: Bools) -> list[Shift]:
        """As `explain`, but also of shifts that began and ended among the new cells."""
        count = len(is_new)
        shortest = stride = 1 + int(is_new.sum()) // _MOST_SEARCHES
        shifts = known
        position = 0
        while (position := self._next_suspect(shifts, is_new, position)) < count - 1:
            found = self._explain(shifts, position + 1)
            found = [*found[: len(known)], *(each for each in found[len(known) :] if each.until > each.since)]
            stride = shortest if _outline(found) != _outline(shifts) else min(2 * stride, _LONGEST_STRIDE)
            shifts = found
            position += max(stride, shortest)
        found = self._explain(shifts, count)
        return [*found[: len(known)], *(each for each in found[len(known) :] if each.until > each.since)]

    def _next_suspect(self, shifts: list[Shift], is_new: Bools, position: int) -> int:
        """The first new cell from `position` on that ends a run of cells which the shifts do not explain."""
        while (later := np.flatnonzero(is_new[position:-1])).size:
            position += int(later[0])
            start, stop = max(position - _BLOCK, 0), position + _BLOCK
            scopes = self._scopes(start, stop)
            cells = unexplained(self._cells(shifts, start, stop), scopes, shifts)
            is_suspect = strongest_steps_ending(cells, scopes, self.features) > _WORTH_A_SEARCH
            suspects = np.flatnonzero((is_suspect & is_new[start:stop])[position - start :])
            if suspects.size:
                return position + int(suspects[0])
            position = stop
        return len(is_new)

    def _explain(self, shifts: list[Shift], stop: int) -> list[Shift]:
        """A shift's sites are known only once it is found, so cells that lack them take a second search."""
        stop = int(np.searchsorted(self.cells.time, self.cells.time[stop - 1], "right"))
        start = max(stop - _MOST_CELLS, 0)
        scopes = self._scopes(start, stop)
        cells = self._cells(shifts, start, stop)
        found = [self._with_sites(each, stop) for each in explain(cells, scopes, self.features, shifts)]
        fewer = self._cells(found, start, stop) if self._lacks_sites else cells
        if np.array_equal(fewer.weights > 0, cells.weights > 0):
            return found
        return explain(fewer, scopes, self.features, found)

    @property
    def _lacks_sites(self) -> bool:
        return self.has_site is not None and not self.has_site.all()

    def _with_sites(self, shift: Shift, stop: int) -> Shift:
        """Those where it is large, and that were measured while it lasted."""
        if self.has_site is None:
            return shift
        rows = self.cells.between(self.scopes[shift.scope].rows, shift.since, shift.until)
        were_measured = self.has_site[rows[rows < stop]].any(0) | (
            False if shift.sites is None else shift.sites
        )
        is_large = np.any([self.features.large_at(level.size) for level in shift.levels], axis=0)
        return replace(shift, sites=were_measured & is_large)

    def _scopes(self, start: int, stop: int) -> list[Scope]:
        return [
            replace(scope, rows=scope.rows[slice(*np.searchsorted(scope.rows, [start, stop]))] - start)
            for scope in self.scopes
        ]

    def _cells(self, shifts: list[Shift], start: int, stop: int) -> Cells:
        """A cell that lacks most of a shift's sites says nothing against it, unless the shift is accepted."""
        cells = self.cells
        weights = cells.weights[start:stop] / self._growth(start, stop)
        for shift in shifts if self._lacks_sites else ():
            if self.has_site is not None and shift.sites is not None and not shift.is_accepted:
                rows = cells.between(self.scopes[shift.scope].rows, -np.inf, shift.until)
                rows = rows[(rows >= start) & (rows < stop)]
                lacking = rows[2 * self.has_site[np.ix_(rows, shift.sites)].sum(1) <= shift.sites.sum()]
                if shift.sites.any() and shift.until > shift.since:
                    weights[np.ix_(lacking - start, shift.size != 0)] = 0
        return Cells(cells.time[start:stop], cells.lot[start:stop], cells.values[start:stop], weights)

    def _growth(self, start: int, stop: int) -> Floats:
        """(features,): how much more than expected like cells differ from the next, which is not a shift."""
        later = start + np.flatnonzero(self.previous[start:stop] >= start)
        earlier = self.previous[later]
        values = self.cells.values
        weights = self.cells.weights
        is_known = (weights[later] > 0) & (weights[earlier] > 0)
        of_difference = weights[later] * weights[earlier] / (weights[later] + weights[earlier]).clip(1e-300)
        squares = np.where(is_known, (values[later] - values[earlier]) ** 2 * of_difference, np.inf)
        growth = np.ones(values.shape[1])
        for some in filter(len, (squares, squares[-_LATEST_PAIRS:])):
            counts = np.isfinite(some).sum(0, keepdims=True)
            in_order = np.sort(some, axis=0)
            middle = [np.take_along_axis(in_order, (counts - step).clip(0) // 2, 0)[0] for step in (0, 1)]
            median = np.mean(middle, axis=0) / (MEDIAN_SQUARE * _BY_CHANCE)
            growth = np.where(counts[0] >= _FEWEST_PAIRS, np.maximum(growth, median), growth)
        return growth


def _outline(shifts: list[Shift]) -> list[tuple[int, int, float]]:
    return [(shift.scope, len(shift.levels), shift.until) for shift in shifts]
