"""What the neighbours' errors say of a wafer's: the smooth part first, then one jump at a time.

Arrays go by groups, and then by cases. Case 0 has all of a group's neighbours. A wafer that is itself one of
them gets a case of its own, in which its reading is erased.

The rare, large things that can happen to some neighbours, and to the wafers beside them.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.covariance import Covariance, Pairs, Places

# The chance of each: for a reading, or else for a lot.
_BAD_READING = 1e-2
_BAD_LOT = 1e-2
_CONTEXT_STEP = 5e-4
_GAUGE_STEP = 5e-4  # no likelier, so that a tool with a gauge of its own gets the blame
_LINE_STEP = 1e-4
_EXPECTED_STEP = 0.3  # at the first measured lot after a maintenance

_USUAL_VARIANCE = 16  # of a jump, summed over a band's modes
_READING_TAIL = 1  # a jump beyond that is less likely by this power of its size,
_PROCESS_TAIL = 3  # so that one wafer alone with a huge error is taken for a bad reading


@dataclass(frozen=True)
class Jumps:
    """The candidates of several neighbourhoods. The first are a bad reading of each neighbour."""

    of_neighbours: Floats  # (groups, neighbours, jumps): 1 where the jump shows
    of_wafers: Floats  # (groups, wafers, jumps): the chance that it has reached the wafer
    log_prior: Floats  # (groups, jumps)
    sightings: Floats  # (groups, jumps) in how many neighbours it shows
    begins_here: Bools  # (groups, jumps) in the wafers' own lot

    def log_odds(self, pull: Floats, precision: Floats, modes: int) -> tuple[Floats, Floats]:
        """Of each jump against none, and its variance. Both are (groups, cases, jumps), as the inputs are.

        `pull` is the log likelihood's squared gradient in the jump's size, and `precision` its curvature.
        """
        usual = _USUAL_VARIANCE / modes
        variance = np.maximum(pull / (modes * precision**2), usual)
        is_reading = np.arange(pull.shape[-1]) < self.of_neighbours.shape[1]
        tail = np.where(is_reading, _READING_TAIL, _PROCESS_TAIL)
        fit = pull / (precision + 1 / variance)
        cost = modes * np.log1p(variance * precision) + tail * np.log(variance / usual)
        return self.log_prior[:, None] + (fit - cost) / 2, variance


def possible_jumps(wafers: Places, neighbours: Places, is_neighbour: Bools) -> Jumps:
    """A bad reading; a bad lot; or, from some lot on, a step in the line, a context value or a gauge."""
    groups, count = is_neighbour.shape
    firsts, is_start = _first_of_each_lot(neighbours, is_neighbour)

    def at_start(codes: Ints) -> Ints:
        return np.take_along_axis(codes, firsts, 1)[:, None, :]

    start = np.take_along_axis(neighbours.time, firsts, 1)[:, None, :]
    is_later = neighbours.time[:, :, None] >= start

    def step(of_neighbours: Ints, of_wafers: Ints) -> tuple[Bools, Floats]:
        value = at_start(of_neighbours)
        is_member = (of_neighbours[:, :, None] == value) & is_neighbour[:, :, None]
        before = np.where(is_member & ~is_later, neighbours.time[:, :, None], -np.inf).max(1, keepdims=True)
        reached = 1 - (start - wafers.time[:, :, None]) / (start - before)
        return is_member & is_later, reached.clip(0, 1) * (of_wafers[:, :, None] == value)

    lot = at_start(neighbours.lot)
    in_lot = (neighbours.lot[:, :, None] == lot) & is_neighbour[:, :, None]
    kinds: list[tuple[float | Floats, Bools, Floats]] = [
        (_BAD_LOT, in_lot, (wafers.lot[:, :, None] == lot).astype(float)),
        (_LINE_STEP, *step(0 * neighbours.lot, 0 * wafers.lot)),
    ]
    for column in range(wafers.contexts.shape[-1]):
        values = neighbours.contexts[..., column]
        shows, reached = step(values, wafers.contexts[..., column])
        is_first = shows.sum(1) == ((values[:, :, None] == at_start(values)) & is_neighbour[:, :, None]).sum(
            1
        )
        is_expected = is_first & np.take_along_axis(neighbours.just_serviced[..., column], firsts, 1)
        kinds.append((np.where(is_expected, _EXPECTED_STEP, _CONTEXT_STEP), shows, reached))
    if neighbours.gauge.any():
        shows, reached = step(neighbours.gauge, wafers.gauge)
        # A gauge can only be blamed if another one has been read since, and so can disagree.
        is_named = (neighbours.gauge != 0) & is_neighbour
        is_other = neighbours.gauge[:, :, None] != at_start(neighbours.gauge)
        has_rival = (is_named[:, :, None] & is_other & is_later).any(1)
        can_be_blamed = has_rival[:, None] & (at_start(neighbours.gauge) != 0)
        kinds.append((_GAUGE_STEP, shows & can_be_blamed, 0 * reached))

    readings = np.broadcast_to(np.eye(count), (groups, count, count))
    shown: Floats = np.concatenate([readings, *(shows for _, shows, _ in kinds)], axis=2)
    reached = np.concatenate([np.zeros((*wafers.time.shape, count)), *(each for _, _, each in kinds)], axis=2)
    chances = np.hstack([_BAD_READING * is_neighbour, *(chance * is_start for chance, _, _ in kinds)])
    is_own_lot = lot[:, 0] == wafers.lot[:, :1]
    begins_here = np.hstack([np.zeros((groups, count), dtype=bool), *[is_own_lot] * len(kinds)])
    return Jumps(shown, reached, np.log(chances.clip(1e-300)), shown.sum(1).clip(1), begins_here)


def _first_of_each_lot(neighbours: Places, is_neighbour: Bools) -> tuple[Ints, Bools]:
    """(groups, lots): a place among the neighbours, and whether it is more than padding."""
    first_of_own = (neighbours.lot[:, :, None] == neighbours.lot[:, None, :]).argmax(2)
    is_first = (first_of_own == np.arange(is_neighbour.shape[1])) & is_neighbour
    firsts = np.argsort(~is_first, axis=1, kind="stable")[:, : is_first.sum(1).max()]
    return firsts, np.take_along_axis(is_first, firsts, 1)


_MOST_JUMPS = 12
_UNEVEN = 0.3  # of a jump: how unlike it a wafer's share may be, while a single wafer has shown it
_TINY = 1e-9

Value = TypeVar("Value", bound=np.generic)


@dataclass(frozen=True)
class Cases:
    of_wafers: Ints  # (groups, wafers)
    erased: Ints  # (groups, cases): a place among the neighbours, or -1
    is_read: Bools  # (groups, cases, neighbours)


def _cases_of(wafers: Places, neighbours: Places, is_wafer: Bools, is_neighbour: Bools) -> Cases:
    is_own = (wafers.wafer[:, :, None] == neighbours.wafer[:, None, :]) & is_neighbour[:, None, :]
    has_own = is_own.any(2) & is_wafer
    of_wafers = np.cumsum(has_own, axis=1) * has_own
    erased = np.full((len(of_wafers), of_wafers.max() + 1), -1)
    erased[np.nonzero(has_own)[0], of_wafers[has_own]] = is_own.argmax(2)[has_own]
    is_read = is_neighbour[:, None, :] & (erased[:, :, None] != np.arange(is_neighbour.shape[1]))
    return Cases(of_wafers, erased, is_read)


@dataclass(frozen=True)
class Scene:
    """Several groups of wafers with their neighbours: all that is the same for every band."""

    wafers: Places
    neighbours: Places
    among_neighbours: Pairs
    towards_neighbours: Pairs
    cases: Cases
    jumps: Jumps


def scene_of(wafers: Places, neighbours: Places, is_wafer: Bools, is_neighbour: Bools) -> Scene:
    return Scene(
        wafers=wafers,
        neighbours=neighbours,
        among_neighbours=Pairs(neighbours, neighbours),
        towards_neighbours=Pairs(wafers, neighbours),
        cases=_cases_of(wafers, neighbours, is_wafer, is_neighbour),
        jumps=possible_jumps(wafers, neighbours, is_neighbour),
    )


@dataclass(frozen=True)
class Posterior:
    mean: Floats  # (groups, wafers, modes)
    variance: Floats  # (groups, wafers) of each mode, without the wafer's own part
    doubt: Floats  # (groups, wafers) more of it, from jumps that may be other than they seem
    jump: Floats  # (groups, wafers) the square of those that begin in the wafer's own lot
    misses: Floats  # (groups, cases, neighbours) how far each is from what the rest say, in its own sigmas


def posterior(covariance: Covariance, scene: Scene, errors: Floats) -> Posterior:
    """`errors` is (groups, neighbours, modes)."""
    cases = scene.cases
    jumps = scene.jumps
    belief = _Belief(covariance, scene, errors)
    is_erasing = cases.erased >= 0
    if is_erasing.any():  # a bad reading of unbounded size leaves nothing of the wafer's own
        belief.allow(cases.erased.clip(0), np.where(is_erasing, np.inf, 0))

    modes = errors.shape[-1]
    count = errors.shape[1]
    bad_readings = np.zeros(cases.is_read.shape)
    doubt, jump = np.zeros((2, *scene.wafers.time.shape))
    odds, variance = jumps.log_odds(belief.squared_pull(), belief.precision, modes)
    for _ in range(_MOST_JUMPS):
        best = odds.argmax(2)
        is_found = _at(odds, best) > 0
        if not is_found.any():
            break
        size = np.sqrt(belief.squared_pull() / modes) / (belief.precision + 1 / variance)
        effect = belief.of_wafers(size) * belief.reach  # (groups, wafers, jumps)
        is_bad = is_found[:, :, None] & (best[:, :, None] == np.arange(count))
        bad_readings += is_bad * belief.misses()

        belief.allow(best, is_found * _at(variance, best))
        odds_before = odds
        odds, variance = jumps.log_odds(belief.squared_pull(), belief.precision, modes)

        # A rival is a jump that the chosen one has made needless.
        rivals = np.exp(odds_before - np.logaddexp(0, odds) - _at(odds_before, best)[:, :, None])
        rivals /= rivals.sum(2, keepdims=True) + np.exp(-_at(odds_before, best).clip(0))[:, :, None] + _TINY
        chosen = belief.of_wafers(best)
        disagreement = np.abs(np.abs(effect) - np.abs(_at(effect, chosen))[:, :, None])
        reached = _at(jumps.of_wafers, chosen)
        seen = np.take_along_axis(jumps.sightings, chosen, 1)
        unevenness = reached * (1 - reached) + reached * (_UNEVEN / seen) ** 2
        more = np.square((belief.of_wafers(rivals) * disagreement).sum(2))
        squared = belief.of_wafers(is_found * _at(size, best)) ** 2
        doubt += belief.of_wafers(is_found) * more + unevenness * squared
        jump += np.take_along_axis(jumps.begins_here, chosen, 1) * squared
    misses = np.maximum(belief.misses(), bad_readings)
    return Posterior(belief.mean, belief.variance.clip(0), doubt, jump, misses)


def _at(values: Floats, last: Ints) -> Floats:
    """One value along the third axis for each place on the first two."""
    return values[np.arange(len(last))[:, None], np.arange(last.shape[1]), last]


class _Belief:
    """A Gaussian process's posterior, to which jumps are added by updates of rank one."""

    def __init__(self, covariance: Covariance, scene: Scene, errors: Floats) -> None:
        cases = scene.cases
        jumps = scene.jumps
        self._cases = cases
        self._shown = jumps.of_neighbours
        is_neighbour = cases.is_read[:, 0]
        groups, count, _ = errors.shape
        among = covariance.between(scene.among_neighbours)
        among *= is_neighbour[:, :, None] & is_neighbour[:, None, :]
        among[:, np.arange(count), np.arange(count)] += covariance.own(scene.neighbours)
        inverse = np.linalg.inv(among)
        towards = covariance.between(scene.towards_neighbours) * is_neighbour[:, None, :]
        self._weighted = np.concatenate([inverse, inverse @ self._shown[:, :, count:]], axis=2)
        weights = towards @ self._weighted  # (groups, wafers, jumps)

        read = errors.mT[:, None] * cases.is_read[:, :, None, :]  # (groups, cases, modes, neighbours)
        self._pull = (read.reshape(groups, -1, count) @ self._weighted).reshape(*read.shape[:3], -1)
        self._updates: list[Floats] = []
        precision = np.einsum("gnj,gnj->gj", self._shown, self._weighted)
        self.precision = np.repeat(precision[:, None], read.shape[1], axis=1).clip(_TINY)
        self.mean = (weights[:, :, :count] * self.of_wafers(cases.is_read)) @ errors
        self.variance = covariance.shared(scene.wafers) - np.einsum(
            "gwn,gwn->gw", weights[:, :, :count], towards
        )
        self.reach = jumps.of_wafers - weights  # of a jump, what the smooth part has not passed on already

    def of_wafers(self, by_case: NDArray[Value]) -> NDArray[Value]:
        return by_case[np.arange(len(by_case))[:, None], self._cases.of_wafers]

    def squared_pull(self) -> Floats:
        return np.asarray(np.einsum("gcmj,gcmj->gcj", self._pull, self._pull))

    def misses(self) -> Floats:
        count = self._shown.shape[1]
        return np.asarray(np.abs(self._pull[..., :count]).mean(2) / np.sqrt(self.precision[..., :count]))

    def allow(self, jump: Ints, variance: Floats) -> None:
        """Let one jump for each case take any size within `variance`; 0 changes nothing."""
        shown = self._shown.mT[np.arange(len(jump))[:, None], jump]  # (groups, cases, neighbours)
        overlap = shown @ self._weighted
        for update in self._updates:
            overlap -= _at(update, jump)[:, :, None] * update
        spread = (_at(self.precision, jump) + 1 / variance.clip(1e-300)) ** -0.5
        update = overlap * spread[:, :, None]
        evidence = _at(self._pull.mT, jump) * spread[:, :, None]  # (groups, cases, modes)
        reach = _at(self.reach, self.of_wafers(jump)) * self.of_wafers(spread)

        self._updates.append(update)
        self._pull -= evidence[..., None] * update[:, :, None, :]
        self.precision = (self.precision - update**2).clip(_TINY)
        self.mean += reach[:, :, None] * self.of_wafers(evidence)
        self.variance += reach**2
        self.reach -= reach[:, :, None] * self.of_wafers(update)
