"""Multiple change points: from the known shifts and new lot means to today's shifts.

A search is greedy. It subtracts the known shifts, takes the likeliest step in what is left as a new shift or
as a change in a known one, and repeats. The terms are those of `shift_search`.
"""

from dataclasses import dataclass, field, replace
from itertools import permutations

import numpy as np

from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.shift_search import MEDIAN_SQUARE, LotMeans, Step, middle_values

SETTLED_LOTS = 20  # a size is that of the first so many, so that a later change shows as one

# Log odds. Every run tests every location again, so one test must be very strict.
_TO_OPEN = 11
_TO_CHANGE = 8  # a shift that is known
_TO_STAY = 3
_RIVAL = 3  # within which another location explains as well

_FEWEST_LOTS = 2
_FEW_LOTS = 6
_ALIKE = 0.6  # a cosine
_GONE = 0.7  # a magnitude
_MOSTLY_GONE = 0.2  # of the last magnitude
_USUAL_DISPERSION = 2  # times the expected variance, at most
_DISPERSION_ROWS = 24  # the latest
_MOST_CHANGES = 12  # in one search

_MOST_ROWS = 2000  # the latest, in one search
_BLOCK = 250  # rows that are scanned at a time, with as many before them
_SCAN_LENGTHS = (2, 4, 16, 64)  # rows
_WORTH_A_SEARCH = 18  # z²; less cannot open or change a shift
_LONGEST_STRIDE = 16  # rows between searches, while these find nothing
_MOST_SEARCHES = 200
_FEWEST_PAIRS = 10
_LATEST_PAIRS = 40
_VARIANCE_ERROR = 1.4  # a variance from so few pairs may be this much too high


@dataclass(frozen=True)
class Level:
    """A shift's size, until its next level begins."""

    since: float
    size: Floats
    lots: int = 0  # from which the size is known


@dataclass(frozen=True, kw_only=True)
class Shift:
    """A change at one location. One that proves false ends where it began."""

    location: int
    levels: list[Level]
    until: float = np.inf
    last_good: float | None = None  # the time of the last row before it that is evidence against it
    rivals: list[int] = field(default_factory=list)  # locations that explain it as well
    sites: list[int] = field(default_factory=list)  # that showed it
    is_pinned: bool = False  # to a cause that is known otherwise, so only its sizes are fitted
    is_answered: bool = False  # so its location and start stay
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
        """Whether the search may still change or end it."""
        return self.until == np.inf and not self.is_pinned

    def spans(self) -> list[tuple[Level, float]]:
        """Give each level with its end."""
        ends = [*(level.since for level in self.levels[1:]), self.until]
        return [(level, min(end, self.until)) for level, end in zip(self.levels, ends, strict=True)]


def follow_shifts(means: LotMeans, known: list[Shift], is_new: Bools) -> list[Shift]:
    """Give the known shifts as they are now, in their order, and then the new ones.

    It searches after each new row that stands out, as if that had been the last. So it finds shifts that are
    over already, and the result does not depend on how many rows come at a time.
    """

    def search(shifts: list[Shift], stop: int) -> list[Shift]:
        found = _search_up_to(means, shifts, stop)
        new = [shift for shift in found[len(known) :] if shift.until > shift.since]
        return [*found[: len(known)], *new]

    def outline(shifts: list[Shift]) -> list[tuple[int, int, float]]:
        return [(shift.location, len(shift.levels), shift.until) for shift in shifts]

    shortest = stride = 1 + int(is_new.sum()) // _MOST_SEARCHES
    shifts = known
    row = 0
    while (row := _next_suspect(means, shifts, is_new, row)) < len(is_new) - 1:
        found = search(shifts, row + 1)
        stride = shortest if outline(found) != outline(shifts) else min(2 * stride, _LONGEST_STRIDE)
        shifts = found
        row += max(stride, shortest)
    return search(shifts, len(is_new))


def _next_suspect(means: LotMeans, shifts: list[Shift], is_new: Bools, row: int) -> int:
    """Find the first new row from this one on that ends a run of rows which the shifts do not explain."""
    while (later := np.flatnonzero(is_new[row:-1])).size:
        row += int(later[0])
        start, stop = max(row - _BLOCK, 0), row + _BLOCK
        residuals = _residuals(_reweighted(means.window(start, stop), shifts), shifts)
        is_suspect = is_new[start:stop] & (residuals.scan_statistic(_SCAN_LENGTHS) > _WORTH_A_SEARCH)
        suspects = np.flatnonzero(is_suspect[row - start :])
        if suspects.size:
            return row + int(suspects[0])
        row = stop
    return len(is_new)


def _search_up_to(means: LotMeans, shifts: list[Shift], stop: int) -> list[Shift]:
    """Search the latest rows before `stop`; twice, if some lack the sites of a shift that is found."""
    stop = int(np.searchsorted(means.time, means.time[stop - 1], "right"))
    window = means.window(max(stop - _MOST_ROWS, 0), stop)
    first = _reweighted(window, shifts)
    found = [_with_sites(shift, means, stop) for shift in _Search(first, list(shifts)).run()]
    second = first if window.has_site.all() else _reweighted(window, found)
    if np.array_equal(first.weights > 0, second.weights > 0):
        return found
    return _Search(second, found).run()


def _with_sites(shift: Shift, means: LotMeans, stop: int) -> Shift:
    """Note the sites that have over half of a level's largest move, and were measured while it lasted."""
    rows = means.rows_at(shift.location, shift.since, shift.until)
    was_measured = np.asarray(means.has_site[rows[rows < stop]].any(0))
    was_measured[shift.sites] = True
    moves = np.abs([means.features.moves(level.size) for level in shift.levels])  # (levels, sites)
    is_large = (2 * moves > moves.max(1, keepdims=True)).any(0)
    return replace(shift, sites=np.flatnonzero(was_measured & is_large).tolist())


def _reweighted(means: LotMeans, shifts: list[Shift]) -> LotMeans:
    """Allow for noise that has grown. A row that lacks most of a shift's sites is no evidence against it."""
    weights = means.weights / _variance_inflation(means)
    for shift in shifts:
        if shift.sites and not shift.is_accepted and shift.until > shift.since:
            rows = means.rows_at(shift.location, until=shift.until)
            measured_sites = means.has_site[:, shift.sites][rows].sum(1)
            weights[np.ix_(rows[2 * measured_sites <= len(shift.sites)], shift.size != 0)] = 0
    return replace(means, weights=weights)


def _variance_inflation(means: LotMeans) -> Floats:
    """(features,): the variance of successive differences over the expected, which a shift hardly moves."""
    later = np.flatnonzero(means.previous >= 0)
    earlier = means.previous[later]
    weights = means.weights
    pair_weights = weights[later] * weights[earlier] / (weights[later] + weights[earlier]).clip(1e-300)
    squares = (means.values[later] - means.values[earlier]) ** 2 * pair_weights  # (pairs, features)
    is_known = (weights[later] > 0) & (weights[earlier] > 0)
    inflation = np.ones(weights.shape[1])
    for pairs in (slice(None), slice(-_LATEST_PAIRS, None)) if len(later) else ():
        median = np.mean(middle_values(squares[pairs], is_known[pairs]), axis=0)
        has_enough = is_known[pairs].sum(0) >= _FEWEST_PAIRS
        inflation = np.maximum(inflation, has_enough * median / (MEDIAN_SQUARE * _VARIANCE_ERROR))
    return inflation


def _residuals(means: LotMeans, shifts: list[Shift]) -> LotMeans:
    if not shifts:
        return means
    explained = np.zeros_like(means.values)
    for shift in shifts:
        for level, end in shift.spans():
            explained[means.rows_at(shift.location, level.since, end)] += level.size
    return means.minus(explained)


def _mostly_within(step: Step, other: Step) -> bool:
    return step.location != other.location and bool(np.isin(step.rows, other.rows).mean() > 0.5)


@dataclass
class _Search:
    """One search. Its methods change `shifts` in place, and name each shift by its index there."""

    means: LotMeans
    shifts: list[Shift]

    def run(self) -> list[Shift]:
        known = len(self.shifts)
        ongoing = [index for index, shift in enumerate(self.shifts) if shift.is_free or shift.is_pinned]
        for index in ongoing:
            self._reconsider(index)
        # Changes are looked for before sizes are fitted again, or the new sizes would absorb them.
        for _ in range(_MOST_CHANGES):
            if not self._add_change():
                break
        for index in [*ongoing, *range(known, len(self.shifts))]:
            self._refit(index)
        self._narrow_offset_shifts()
        self._end_cancelling_shifts()
        return [self._with_last_good(index) for index in range(len(self.shifts))]

    def _without_others(self, index: int) -> LotMeans:
        return _residuals(self.means, [*self.shifts[:index], *self.shifts[index + 1 :]])

    def _end(self, index: int, until: float) -> None:
        self.shifts[index] = replace(self.shifts[index], until=until)

    def _reconsider(self, index: int) -> None:
        """Move or drop a shift whose evidence was thin, or fitted two locations, if the latest differs."""
        shift = self.shifts[index]
        is_size_open = shift.is_pinned if shift.harmless is None else shift.levels[-1].lots < _FEW_LOTS
        if is_size_open:
            self._refit(index)  # or what its cause does to the wafers would open a shift of its own
        first = shift.levels[0]
        is_young = len(shift.levels) == 1 and (first.lots < SETTLED_LOTS or bool(shift.rivals))
        if not (shift.is_free and is_young) or shift.is_answered:
            return
        rows = self.means.informative(self.means.rows_at(shift.location, shift.since), shift.size)
        if self.means.count_lots(rows) < first.lots:
            return

        residuals = self._without_others(index)
        log_odds = residuals.log_odds(rows, shift.size)
        if_ended = log_odds.cumsum().max(initial=0) - _TO_CHANGE / 2
        as_it_is = max(log_odds.sum(), if_ended) + self.means.log_priors[shift.location]
        support = log_odds.clip(0)

        def explains_it(step: Step) -> bool:
            has_most_support = support[np.isin(rows, step.rows)].sum() > support.sum() / 2
            return bool(has_most_support and residuals.cosine(step.size, shift.size) > _ALIKE)

        steps = residuals.likeliest_steps()
        best = next(filter(explains_it, steps), None)
        if best is None or best.log_odds < as_it_is - _RIVAL / 2:
            return
        moved = self._new_shift(best, steps)
        as_good = [best, *(step for step in steps if step.location in moved.rivals)]
        if any(step.location != shift.location and self._owner(step) is not None for step in as_good):
            self._end(index, shift.since)  # it was a change in another shift
        elif residuals.magnitude(best.rows, best.size) > _GONE:
            self.shifts[index] = replace(moved, is_accepted=shift.is_accepted)

    def _add_change(self) -> bool:
        """Apply the likeliest step that is significant and large enough, and tell whether there was one."""
        residuals = _residuals(self.means, self.shifts)
        steps = residuals.likeliest_steps()
        for shift in self.shifts:  # that one is put right is likelier than any other change, at any location
            rows = self.means.rows_at(shift.location, shift.since)
            if shift.is_free and len(rows):
                steps.append(residuals.fit_start(shift.location, rows, -shift.size))
        owners = [self._owner(step) for step in steps]
        thresholds = [_TO_OPEN if owner is None else _TO_CHANGE for owner in owners]
        margins = np.array([step.log_odds for step in steps]) - thresholds
        too_small: list[Step] = []
        for number in np.argsort(margins)[::-1]:
            step, owner = steps[number], owners[number]
            if margins[number] < 0 or residuals.count_lots(step.rows) < _FEWEST_LOTS:
                continue
            if owner is not None and self._change(owner, step):
                return True
            if owner is None and _stands_out(step, too_small, residuals):
                self.shifts.append(self._new_shift(step, steps))
                return True
            too_small.append(step)
        return False

    def _new_shift(self, step: Step, steps: list[Step]) -> Shift:
        rivals = [
            other.location
            for other in steps
            if other.log_odds > step.log_odds - _RIVAL
            and _mostly_within(step, other)
            and self.means.cosine(other.size, step.size) > _ALIKE
        ]
        level = Level(step.since, step.size, min(self.means.count_lots(step.rows), SETTLED_LOTS - 1))
        return Shift(location=step.location, levels=[level], rivals=list(dict.fromkeys(rivals)))

    def _owner(self, step: Step) -> int | None:
        """Find the newest shift of which a step is the decline, the growth, or an earlier start."""
        for index, shift in reversed(list(enumerate(self.shifts))):
            if shift.is_free and shift.location == step.location:
                cosine = self.means.cosine(step.size, shift.size)
                is_growth = cosine > _ALIKE and not shift.is_accepted
                is_earlier = step.since <= shift.since and not shift.is_answered
                if cosine < -_ALIKE or is_growth or is_earlier:
                    return index
        return None

    def _change(self, index: int, step: Step) -> bool:
        """Give a shift its end or a new level at this step, and tell whether the change was large enough."""
        shift = self.shifts[index]
        since = max(step.since, shift.since)
        rows = self.means.rows_at(shift.location, since)
        if not len(rows):
            return False
        residuals = self._without_others(index)
        size = residuals.fit_size(rows)
        least = max(_GONE, _MOSTLY_GONE * residuals.magnitude(rows, shift.size))
        is_gone = residuals.magnitude(rows, size) < least or residuals.cosine(size, shift.size) < _ALIKE
        if is_gone and residuals.cosine(step.size, shift.size) < -_ALIKE:
            self._end(index, since)
        elif residuals.magnitude(rows, size - shift.size) >= _GONE:
            earlier = [level for level in shift.levels if level.since < since]
            self.shifts[index] = replace(shift, levels=[*earlier, Level(since, size)])
        else:
            return False
        return True

    def _refit(self, index: int) -> None:
        """Fit each size that is not settled again, unless some of its evidence has left the window."""
        shift = self.shifts[index]
        residuals = self._without_others(index)
        levels = []
        for level, end in shift.spans():
            rows = self.means.rows_at(shift.location, level.since, end)
            rows = residuals.informative(rows, level.size if shift.is_free else np.zeros_like(level.size))
            rows = residuals.of_first_lots(rows, SETTLED_LOTS)
            lots = residuals.count_lots(rows)
            if level.lots >= SETTLED_LOTS or lots < max(level.lots, 1):
                levels.append(level)
                continue
            size = residuals.fit_size(rows)
            log_odds = residuals.log_odds(rows, size).sum()
            if shift.harmless is not None:
                allowed = [level.size, residuals.projection(size, shift.harmless)]
                if residuals.is_within_error(level.size, size, level.lots):
                    allowed.append(size)
                size = allowed[np.argmax([residuals.log_odds(rows, each).sum() for each in allowed])]
            elif shift.is_pinned and log_odds < _TO_CHANGE:
                size = np.zeros_like(size)
            elif shift.is_free and len(shift.levels) == 1:
                is_borne_out = log_odds >= _TO_STAY and residuals.magnitude(rows, size) >= _GONE
                if not is_borne_out:
                    self._end(index, shift.since)
                    return
            levels.append(Level(level.since, size, lots))
        self.shifts[index] = replace(shift, levels=levels)

    def _narrow_offset_shifts(self) -> None:
        """Replace a shift of the line that one on a gauge undoes by one shift on the only other gauge."""
        means = self.means
        free = [index for index, shift in enumerate(self.shifts) if shift.is_free and not shift.is_answered]
        for wide_index, part_index in permutations(free, 2):
            wide, part = self.shifts[wide_index], self.shifts[part_index]
            if not (wide.is_free and part.is_free) or part.since < wide.since:
                continue
            rows = [means.rows_at(location, part.since) for location in range(len(means.locations))]
            own = rows[part.location]
            rest = np.setdiff1d(rows[wide.location], own)
            has_enough = min(means.count_lots(own), means.count_lots(rest)) >= _FEWEST_LOTS
            if not has_enough or not np.isin(own, rows[wide.location]).all():
                continue
            matches = [location for location, each in enumerate(rows) if np.array_equal(each, rest)]
            if matches and means.magnitude(own, wide.size + part.size) < _GONE:
                level = Level(part.since, wide.size, means.count_lots(rest))
                self._end(wide_index, part.since)
                self.shifts[part_index] = Shift(location=matches[0], levels=[level], rivals=matches[1:])

    def _end_cancelling_shifts(self) -> None:
        """End overlapping shifts that only make up for each other, and would otherwise go on for ever."""
        free = {index: shift for index, shift in enumerate(self.shifts) if shift.is_free}
        rows = {index: self.means.rows_at(shift.location, shift.since) for index, shift in free.items()}
        quiet = {index for index in free if self._shows_nothing(rows[index])}
        for index in quiet:
            group = {other for other in free if np.isin(rows[other], rows[index]).any()}
            start = max(free[other].since for other in group)
            if len(group) > 1 and group <= quiet and not self._shows_alone([free[i] for i in group], start):
                self._end(index, start)

    def _shows_nothing(self, rows: Ints) -> bool:
        latest = self.means.of_first_lots(rows[::-1], _FEW_LOTS)
        if self.means.count_lots(latest) < _FEW_LOTS:
            return False
        return self.means.magnitude(latest, self.means.fit_size(latest)) < _GONE

    def _shows_alone(self, group: list[Shift], since: float) -> bool:
        """Tell whether one of these is still there in the latest rows that the others do not have."""
        rows = [self.means.rows_at(shift.location, since) for shift in group]
        shifts_on_row = np.bincount(np.concatenate(rows), minlength=len(self.means.time))
        for shift, own in zip(group, rows, strict=True):
            alone = own[shifts_on_row[own] == 1][-_FEW_LOTS:]
            if self.means.log_odds(alone, shift.size).sum() > _TO_STAY:
                return True
        return False

    def _with_last_good(self, index: int) -> Shift:
        shift = self.shifts[index]
        if shift.is_pinned:
            return shift
        size = shift.levels[0].size
        residuals = self._without_others(index)
        before = residuals.informative(residuals.rows_at(shift.location, until=shift.since), size)
        good = before[residuals.log_odds(before, size) < 0]
        if len(good):
            return replace(shift, last_good=float(residuals.time[good[-1]]))
        still_fits = shift.last_good is not None and shift.last_good < shift.since
        return shift if still_fits else replace(shift, last_good=None)


def _stands_out(step: Step, too_small: list[Step], residuals: LotMeans) -> bool:
    """Tell whether a step is large, and not the worst part of a slight, wider shift or of grown noise."""
    left = _residuals(residuals, [Shift(location=step.location, levels=[Level(step.since, step.size)])])
    rows = left.informative(np.arange(len(left.time)), step.size)[-_DISPERSION_ROWS:]
    z_squared = ((left.weights * left.values)[rows] @ step.size) ** 2 / (left.weights[rows] @ step.size**2)
    dispersion = np.median(z_squared) / MEDIAN_SQUARE
    if step.log_odds < _TO_OPEN * dispersion / _USUAL_DISPERSION:
        return False
    beyond_wider = [step.size - wider.size for wider in too_small if _mostly_within(step, wider)]
    return all(residuals.magnitude(step.rows, size) >= 1 for size in [step.size, *beyond_wider])
