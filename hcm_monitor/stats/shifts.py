"""From the known shifts to today's: they move to a better scope, grow or end, and new ones begin.

Following shifts through new cells as if the line had been looked at after each of them.

So the shifts that are found do not depend on how many cells come at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import permutations

import numpy as np

from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.shift_search import (
    MEDIAN_SQUARE,
    Cells,
    Scope,
    ShiftFeatures,
    Step,
    likeliest_steps,
    scatter_about,
    step_of_size,
    strongest_steps_ending,
)

_TO_OPEN = 11  # odds. Every run tests every scope again, so one test must be very strict.
_TO_CHANGE = 8  # a shift that is known
_TO_STAY = 3
_RIVAL = 3  # odds, within which another scope explains as well
_FEWEST_LOTS = 2
SETTLED_LOTS = 20  # a size is that of the first so many, so that a later change shows as one
_FIRST_LOTS = 6
_ALIKE = 0.6  # a cosine
_GONE = 0.7  # of the least magnitude, and
_MOSTLY_GONE = 0.2  # of the last one
_USUAL_SCATTER = 2  # times the variance, at most
_MOST_CHANGES = 12  # in one search


@dataclass(frozen=True)
class Level:
    """It lasts until the next one begins."""

    since: float
    size: Floats
    lots: int = 0  # from which the size is known


@dataclass(frozen=True, kw_only=True)
class Shift:
    scope: int
    levels: list[Level]
    until: float = np.inf
    last_good: float | None = None  # the last cell before it that speaks against it
    rivals: list[int] = field(default_factory=list)  # scopes
    sites: Bools | None = None  # that showed it
    is_pinned: bool = False  # to a cause that is known otherwise, so only its sizes are open
    is_answered: bool = False  # so its scope and start stay
    is_accepted: bool = False  # so any growth is another shift
    # Given if its size must stay as it was accepted, unless it turns out to be some share of this.
    harmless: Floats | None = None

    @property
    def since(self) -> float:
        return self.levels[0].since

    @property
    def size(self) -> Floats:
        return self.levels[-1].size

    @property
    def is_free(self) -> bool:
        return self.until == np.inf and not self.is_pinned

    def spans(self) -> list[tuple[Level, float]]:
        """Each level with its end."""
        ends = [*(level.since for level in self.levels[1:]), self.until]
        return [(level, min(end, self.until)) for level, end in zip(self.levels, ends, strict=True)]


def explain(cells: Cells, scopes: list[Scope], features: ShiftFeatures, known: list[Shift]) -> list[Shift]:
    """The known shifts in their order, and then the new ones. One that proves false ends where it began."""
    state = _Explanation(cells, scopes, features, list(known))
    ongoing = [number for number, shift in enumerate(known) if shift.until == np.inf or shift.is_pinned]
    for number in ongoing:
        state.reconsider(number)
    # Changes are looked for before sizes are fitted again, or those would swallow them.
    for _ in range(_MOST_CHANGES):
        if not state.add_change():
            break
    for number in [*ongoing, *range(len(known), len(state.shifts))]:
        state.refit(number)
    state.narrow_those_that_are_offset()
    state.end_those_that_cancel()
    shifts = [state.with_last_good(number) for number in range(len(state.shifts))]
    return [*shifts[: len(known)], *(shift for shift in shifts[len(known) :] if shift.until > shift.since)]


def unexplained(cells: Cells, scopes: list[Scope], shifts: list[Shift]) -> Cells:
    if not shifts:
        return cells
    explained = np.zeros_like(cells.values)
    for shift in shifts:
        for level, end in shift.spans():
            explained[cells.between(scopes[shift.scope].rows, level.since, end)] += level.size
    return cells.less(explained)


@dataclass
class _Explanation:
    cells: Cells
    scopes: list[Scope]
    features: ShiftFeatures
    shifts: list[Shift]

    def unexplained(self, but_for: int | None = None) -> Cells:
        others = [shift for number, shift in enumerate(self.shifts) if number != but_for]
        return unexplained(self.cells, self.scopes, others)

    def _rows(self, scope: int, since: float, until: float = np.inf) -> Ints:
        return self.cells.between(self.scopes[scope].rows, since, until)

    def reconsider(self, number: int) -> None:
        """While the evidence is thin, or fits two scopes, the latest may point elsewhere."""
        shift = self.shifts[number]
        lots = shift.levels[-1].lots
        if shift.is_pinned and (shift.harmless is None or lots <= _FEWEST_LOTS):
            self.refit(number)  # or what its cause does to the wafers would open a shift of its own
        elif shift.harmless is not None and lots < _FIRST_LOTS:
            self.refit(number)
        first = shift.levels[0]
        is_young = len(shift.levels) == 1 and (first.lots < SETTLED_LOTS or bool(shift.rivals))
        rows = self.cells.telling(self._rows(shift.scope, shift.since), shift.size)
        if not (shift.is_free and is_young) or shift.is_answered or self.cells.lots_in(rows) < first.lots:
            return
        cells = self.unexplained(but_for=number)
        odds = cells.odds(rows, shift.size)
        if_it_has_ended = odds.cumsum().max(initial=0) - _TO_CHANGE / 2
        as_it_is = max(odds.sum(), if_it_has_ended) + self.scopes[shift.scope].favour
        steps = likeliest_steps(cells, self.scopes, self.features)
        alike = (
            step
            for step in steps
            if odds[np.isin(rows, step.rows)].clip(0).sum() > odds.clip(0).sum() / 2
            and cells.likeness(step.size, shift.size) > _ALIKE
        )
        best = next(alike, None)
        if best is None or best.odds < as_it_is - _RIVAL / 2:
            return
        opened = self._opened(best, steps)
        as_good = [best, *(step for step in steps if step.scope in opened.rivals)]
        if any(step.scope != shift.scope and self._owner(step) is not None for step in as_good):
            # It was a change in another shift.
            self.shifts[number] = replace(shift, until=shift.since)
        elif cells.magnitude(best.rows, best.size, self.features) > _GONE:
            self.shifts[number] = replace(opened, is_accepted=shift.is_accepted)

    def add_change(self) -> bool:
        """The likeliest one, if any is likely enough."""
        cells = self.unexplained()
        steps = [*likeliest_steps(cells, self.scopes, self.features), *self._endings(cells)]
        owners = [self._owner(step) for step in steps]
        margins = [
            step.odds - (_TO_OPEN if owner is None else _TO_CHANGE)
            for step, owner in zip(steps, owners, strict=True)
        ]
        slight: list[Step] = []
        for place in np.argsort(margins)[::-1]:
            step = steps[place]
            owner = owners[place]
            if margins[place] < 0 or cells.lots_in(step.rows) < _FEWEST_LOTS:
                continue
            if owner is not None and self._changed(owner, step):
                return True
            if owner is None and self._stands_out(step, slight, cells):
                self.shifts.append(self._opened(step, steps))
                return True
            slight.append(step)
        return False

    def _endings(self, cells: Cells) -> Iterator[Step]:
        """That a shift is put right is likelier than any other change, whichever scope it has."""
        for shift in self.shifts:
            rows = self._rows(shift.scope, shift.since)
            if shift.is_free and len(rows):
                yield step_of_size(cells, shift.scope, Scope(rows), -shift.size)

    def _stands_out(self, step: Step, slight: list[Step], cells: Cells) -> bool:
        """It is large, and not just the worst part of a slight, wider shift, or of errors that have grown."""
        wider = [
            each for each in slight if each.scope != step.scope and np.isin(step.rows, each.rows).mean() > 0.5
        ]
        sizes = [step.size, *(step.size - each.size for each in wider)]
        if step.odds < _TO_OPEN * scatter_about(step, cells, self.scopes[step.scope]) / _USUAL_SCATTER:
            return False
        return all(cells.magnitude(step.rows, size, self.features) >= 1 for size in sizes)

    def _opened(self, step: Step, steps: list[Step]) -> Shift:
        rivals = [
            each.scope
            for each in steps
            if each.scope != step.scope
            and each.odds > step.odds - _RIVAL
            and np.isin(step.rows, each.rows).mean() > 0.5
            and self.cells.likeness(each.size, step.size) > _ALIKE
        ]
        level = Level(step.since, step.size, min(self.cells.lots_in(step.rows), SETTLED_LOTS - 1))
        return Shift(scope=step.scope, levels=[level], rivals=list(dict.fromkeys(rivals)))

    def _owner(self, step: Step) -> int | None:
        """The newest shift of which this is the growth, or the decline."""
        for number, shift in reversed(list(enumerate(self.shifts))):
            if shift.is_free and shift.scope == step.scope:
                likeness = self.cells.likeness(step.size, shift.size)
                is_late_to_be_seen = step.since <= shift.since and not shift.is_answered
                if likeness < -_ALIKE or is_late_to_be_seen or (likeness > _ALIKE and not shift.is_accepted):
                    return number
        return None

    def _changed(self, number: int, step: Step) -> bool:
        """Gives the shift a new level or its end, if that is worth it."""
        shift = self.shifts[number]
        since = max(step.since, shift.since)
        cells = self.unexplained(but_for=number)
        rows = self._rows(shift.scope, since)
        if not len(rows):
            return False
        size = cells.size_of(rows, self.features)
        least = max(_GONE, _MOSTLY_GONE * cells.magnitude(rows, shift.size, self.features))
        has_declined = cells.likeness(step.size, shift.size) < -_ALIKE
        is_gone = (
            cells.magnitude(rows, size, self.features) < least or cells.likeness(size, shift.size) < _ALIKE
        )
        if has_declined and is_gone:
            self.shifts[number] = replace(shift, until=since)
        elif cells.magnitude(rows, size - shift.size, self.features) >= _GONE:
            earlier = [level for level in shift.levels if level.since < since]
            self.shifts[number] = replace(shift, levels=[*earlier, Level(since, size)])
        else:
            return False
        return True

    def refit(self, number: int) -> None:
        """Each size that is not settled, unless some of its evidence has gone."""
        shift = self.shifts[number]
        cells = self.unexplained(but_for=number)
        levels = []
        for level, end in shift.spans():
            rows = cells.telling(self._rows(shift.scope, level.since, end), level.size * shift.is_free)
            rows = cells.of_first_lots(rows, SETTLED_LOTS)
            if level.lots >= SETTLED_LOTS or cells.lots_in(rows) < max(level.lots, 1):
                levels.append(level)
                continue
            size = cells.size_of(rows, self.features)
            if shift.harmless is not None:
                sizes = [level.size, cells.share_of(size, shift.harmless) * shift.harmless]
                if cells.could_be_the_same(level.size, size, level.lots):
                    sizes.append(size)
                best = np.argmax([cells.odds(rows, each).sum() for each in sizes])
                levels.append(Level(level.since, sizes[best], cells.lots_in(rows)))
                continue
            odds = cells.odds(rows, size).sum()
            if shift.is_pinned and odds < _TO_CHANGE:
                size = np.zeros_like(size)
            is_borne_out = odds >= _TO_STAY and cells.magnitude(rows, size, self.features) >= _GONE
            if shift.is_free and len(shift.levels) == 1 and not is_borne_out:
                self.shifts[number] = replace(shift, until=shift.since)
                return
            levels.append(Level(level.since, size, cells.lots_in(rows)))
        self.shifts[number] = replace(shift, levels=levels)

    def with_last_good(self, number: int) -> Shift:
        shift = self.shifts[number]
        size = shift.levels[0].size
        if shift.is_pinned:
            return shift
        cells = self.unexplained(but_for=number)
        before = cells.telling(self._rows(shift.scope, -np.inf, shift.since), size)
        good = before[cells.odds(before, size) < 0]
        known = shift.last_good if shift.last_good is not None and shift.last_good < shift.since else None
        return replace(shift, last_good=float(cells.time[good[-1]]) if len(good) else known)

    def narrow_those_that_are_offset(self) -> None:
        """A shift of the line, undone by one on a gauge, is more simply one shift on the only other gauge."""
        free = [number for number, shift in enumerate(self.shifts) if shift.is_free and not shift.is_answered]
        for number, other in permutations(free, 2):
            wide = self.shifts[number]
            part = self.shifts[other]
            if not (wide.is_free and part.is_free) or part.since < wide.since:
                continue
            rows = self._rows(wide.scope, part.since)
            own = self._rows(part.scope, part.since)
            rest = np.setdiff1d(rows, own)
            if not np.isin(own, rows).all() or min(map(self.cells.lots_in, (own, rest))) < _FEWEST_LOTS:
                continue
            scopes = [n for n in range(len(self.scopes)) if np.array_equal(self._rows(n, part.since), rest)]
            if scopes and self.cells.magnitude(own, wide.size + part.size, self.features) < _GONE:
                level = Level(part.since, wide.size, self.cells.lots_in(rest))
                self.shifts[number] = replace(wide, until=part.since)
                self.shifts[other] = Shift(scope=scopes[0], levels=[level], rivals=scopes[1:])

    def end_those_that_cancel(self) -> None:
        """Shifts that only make up for each other would otherwise go on for ever."""
        rows = {
            number: self._rows(shift.scope, shift.since)
            for number, shift in enumerate(self.shifts)
            if shift.is_free
        }
        quiet = {number for number, own in rows.items() if self._shows_nothing(own)}
        starts = {number: self.shifts[number].since for number in rows}
        for number in quiet:
            group = {other for other in rows if np.isin(rows[other], rows[number]).any()}
            start = max(starts[other] for other in group)
            if len(group) > 1 and group <= quiet and not self._shows_alone(group, start):
                self.shifts[number] = replace(self.shifts[number], until=start)

    def _shows_alone(self, group: set[int], since: float) -> bool:
        """Whether one of them is still there in its latest cells that the others do not have."""
        rows = {number: self._rows(self.shifts[number].scope, since) for number in group}
        every = np.bincount(np.concatenate(list(rows.values())), minlength=len(self.cells.time))
        alone = {number: own[every[own] == 1][-_FIRST_LOTS:] for number, own in rows.items()}
        return any(
            self.cells.odds(own, self.shifts[number].size).sum() > _TO_STAY for number, own in alone.items()
        )

    def _shows_nothing(self, rows: Ints) -> bool:
        latest = self.cells.of_first_lots(rows[::-1], _FIRST_LOTS)
        if self.cells.lots_in(latest) < _FIRST_LOTS:
            return False
        return self.cells.magnitude(latest, self.cells.size_of(latest, self.features), self.features) < _GONE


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
