"""The posterior of wafers' errors given their neighbours': a Gaussian process, plus rare step changes.

A step change is a bad reading, a bad lot, or a step from some lot on in the line, a context value or a gauge.
The likeliest are added one at a time, each by an update of rank one.

Arrays go by groups of wafers that share their neighbours, and then by cases. Case 0 has all the neighbours.
A wafer that is itself one of them gets a leave-one-out case of its own.
"""

from copy import copy
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.covariance import Covariance, Pairs, Places

# The prior chance of each step change: for a reading, or else for a lot.
_BAD_READING = 1e-2
_BAD_LOT = 1e-2
_CONTEXT_STEP = 5e-4
_GAUGE_STEP = 5e-4  # no likelier, so that a tool with a gauge of its own gets the blame
_LINE_STEP = 1e-4
_EXPECTED_STEP = 0.3  # at the first measured lot after a maintenance

_USUAL_VARIANCE = 16  # of its size, summed over the modes
_READING_TAIL = 1  # a larger one is less likely by this power of its size,
_PROCESS_TAIL = 3  # so that one wafer alone with a huge error is taken for a bad reading
_UNEVEN = 0.3  # of its size: how much another wafer's may differ, while a single wafer has shown it
_MOST_STEPS = 12
_TINY = 1e-9

Value = TypeVar("Value", bound=np.generic)
Grouped = TypeVar("Grouped")


@dataclass(frozen=True)
class _Steps:
    """Candidates for a step change."""

    prior: Floats | float  # (groups, steps)
    in_neighbours: Bools | Floats  # (groups, neighbours, steps) where it shows
    in_wafers: Bools | Floats  # (groups, wafers, steps) the chance that it has reached the wafer


class Batch:
    """Some groups of wafers with their neighbours: all that is the same for every group of patterns."""

    def __init__(self, wafers: Places, neighbours: Places, is_wafer: Bools, is_neighbour: Bools) -> None:
        """The masks are False for padding."""
        groups, count = is_neighbour.shape
        self.wafers = wafers
        self.neighbours = neighbours
        self.among_neighbours = Pairs(neighbours, neighbours)
        self.to_neighbours = Pairs(wafers, neighbours)

        is_same = (wafers.wafer[:, :, None] == neighbours.wafer[:, None, :]) & is_neighbour[:, None, :]
        is_measured = is_same.any(2) & is_wafer
        self.case = np.cumsum(is_measured, axis=1) * is_measured  # (groups, wafers)
        self.left_out = np.full((groups, self.case.max() + 1), -1)  # (groups, cases) a neighbour, or -1
        self.left_out[np.nonzero(is_measured)[0], self.case[is_measured]] = is_same.argmax(2)[is_measured]
        # (groups, cases, neighbours)
        self.is_used = is_neighbour[:, None, :] & (self.left_out[:, :, None] != np.arange(count))

        # The first steps are a bad reading of each neighbour. Then each kind has one step for each lot.
        firsts, is_lot = _first_of_each_lot(neighbours, is_neighbour)
        kinds = _steps_at_lots(wafers, neighbours, is_neighbour, firsts)
        each_alone = np.broadcast_to(np.eye(count), (groups, count, count))
        no_wafer = np.zeros((*wafers.time.shape, count))
        priors = np.hstack([_BAD_READING * is_neighbour, *(kind.prior * is_lot for kind in kinds)])
        is_own_lot = np.take_along_axis(neighbours.lot, firsts, 1) == wafers.lot[:, :1]
        self.in_neighbours: Floats = np.dstack([each_alone, *(kind.in_neighbours for kind in kinds)])
        self.in_wafers: Floats = np.dstack([no_wafer, *(kind.in_wafers for kind in kinds)])
        self.log_prior = np.log(priors.clip(1e-300))
        self.sightings = self.in_neighbours.sum(1).clip(1)  # (groups, steps)
        self.begins_here = np.hstack([np.zeros_like(is_neighbour), np.tile(is_own_lot, len(kinds))])

    def by_wafer(self, by_case: NDArray[Value]) -> NDArray[Value]:
        """Turn (groups, cases, ...) into (groups, wafers, ...)."""
        return np.asarray(by_case[np.arange(len(by_case))[:, None], self.case])


def _first_of_each_lot(neighbours: Places, is_neighbour: Bools) -> tuple[Ints, Bools]:
    """(groups, lots): an index into the neighbours, and whether it is more than padding."""
    first_of_own = (neighbours.lot[:, :, None] == neighbours.lot[:, None, :]).argmax(2)
    is_first = (first_of_own == np.arange(is_neighbour.shape[1])) & is_neighbour
    firsts = np.argsort(~is_first, axis=1, kind="stable")[:, : is_first.sum(1).max()]
    return firsts, np.take_along_axis(is_first, firsts, 1)


def _steps_at_lots(wafers: Places, neighbours: Places, is_neighbour: Bools, firsts: Ints) -> list[_Steps]:
    def of_lot(values: NDArray[Value]) -> NDArray[Value]:  # (groups, neighbours) to (groups, 1, lots)
        return np.take_along_axis(values, firsts, 1)[:, None, :]

    def like_lot(codes: Ints) -> Bools:  # (groups, neighbours, lots)
        return np.asarray((codes[:, :, None] == of_lot(codes)) & is_neighbour[:, :, None])

    start = of_lot(neighbours.time)
    is_later = neighbours.time[:, :, None] >= start

    def reached(is_member: Bools) -> Floats:  # the step lies anywhere between this lot and the last before it
        before = np.where(is_member & ~is_later, neighbours.time[:, :, None], -np.inf).max(1, keepdims=True)
        return np.asarray(1 - (start - wafers.time[:, :, None]) / (start - before)).clip(0, 1)

    on_line = is_neighbour[:, :, None]
    kinds = [
        _Steps(_BAD_LOT, like_lot(neighbours.lot), wafers.lot[:, :, None] == of_lot(neighbours.lot)),
        _Steps(_LINE_STEP, on_line & is_later, reached(on_line)),
    ]
    for column in range(wafers.batches.shape[-1]):  # a run can be bad as a lot can
        runs = neighbours.batches[..., column]
        kinds.append(_Steps(_BAD_LOT, like_lot(runs), wafers.batches[..., column, None] == of_lot(runs)))
    for column in range(wafers.contexts.shape[-1]):
        values = neighbours.contexts[..., column]
        is_member = like_lot(values)
        is_first = ~(is_member & ~is_later).any(1)
        is_expected = is_first & of_lot(neighbours.just_serviced[..., column])[:, 0]
        has_value = wafers.contexts[..., column, None] == of_lot(values)
        prior = np.where(is_expected, _EXPECTED_STEP, _CONTEXT_STEP)
        kinds.append(_Steps(prior, is_member & is_later, reached(is_member) * has_value))
    if neighbours.gauge.any():
        # A gauge can only be blamed if another one has been read since, and so can disagree.
        is_member = like_lot(neighbours.gauge)
        is_named = (neighbours.gauge != 0) & is_neighbour
        has_rival = (is_named[:, :, None] & ~is_member & is_later).any(1, keepdims=True)
        can_be_blamed = has_rival & (of_lot(neighbours.gauge) != 0)
        in_no_wafer = np.zeros_like(kinds[0].in_wafers)
        kinds.append(_Steps(_GAUGE_STEP, is_member & is_later & can_be_blamed, in_no_wafer))
    return kinds


@dataclass(frozen=True)
class Posterior:
    mean: Floats  # (groups, wafers, modes)
    variance: Floats  # (groups, wafers) of each mode, without white noise
    step_variance: Floats  # (groups, wafers) more of it, since the step changes may be other than they seem
    own_step: Floats  # (groups, wafers) the squared size of those that begin in the wafer's own lot
    residuals: Floats  # (groups, cases, neighbours) leave-one-out, absolute and standardised


def posterior(covariance: Covariance, batch: Batch, errors: Floats) -> Posterior:
    """Condition on the neighbours' errors, which are (groups, neighbours, modes)."""
    _, count, modes = errors.shape
    process = _Process(covariance, batch, errors)
    has_left_out = batch.left_out >= 0
    if has_left_out.any():  # a bad reading of unbounded size leaves nothing of the wafer's own
        process.add_step(batch.left_out.clip(0), np.where(has_left_out, np.inf, 0))

    found = process.so_far()
    searched = np.arange(len(errors))  # the groups that may have another step; most have none
    bad_readings = np.zeros(batch.is_used.shape)
    log_odds, variance = process.log_odds()  # (groups, cases, steps)
    for _ in range(_MOST_STEPS):
        has_step = np.flatnonzero((log_odds > 0).any((1, 2)))
        if not len(has_step):
            break
        searched = searched[has_step]
        log_odds = log_odds[has_step]
        variance = variance[has_step]
        process = process.only(has_step)
        batch = process.batch
        best = log_odds.argmax(2)  # (groups, cases)
        best_log_odds = _at(log_odds, best)[:, :, None]
        is_found = best_log_odds[:, :, 0] > 0
        size = np.sqrt(process.squared_score() / modes) / (process.information + 1 / variance)
        effect = np.abs(batch.by_wafer(size) * process.loading)  # (groups, wafers, steps)
        is_bad_reading = is_found[:, :, None] & (best[:, :, None] == np.arange(count))
        bad_readings[searched] += is_bad_reading * process.residuals()

        process.add_step(best, is_found * _at(variance, best))
        log_odds_before = log_odds
        log_odds, variance = process.log_odds()

        # A rival is a step that the chosen one has made needless. It might have moved the wafer otherwise.
        rivals = np.exp(log_odds_before - np.logaddexp(0, log_odds) - best_log_odds)
        rivals /= rivals.sum(2, keepdims=True) + np.exp(-best_log_odds.clip(0)) + _TINY
        chosen = batch.by_wafer(best)
        disagreement = np.abs(effect - _at(effect, chosen)[:, :, None])
        from_rivals = batch.by_wafer(is_found) * np.square((batch.by_wafer(rivals) * disagreement).sum(2))

        # The chosen one may not have reached the wafer, or not at the same size.
        reached = _at(batch.in_wafers, chosen)
        sightings = np.take_along_axis(batch.sightings, chosen, 1)
        unevenness = reached * (1 - reached) + reached * (_UNEVEN / sightings) ** 2
        squared_size = batch.by_wafer(is_found * _at(size, best)) ** 2
        found.step_variance[searched] += from_rivals + unevenness * squared_size
        found.own_step[searched] += np.take_along_axis(batch.begins_here, chosen, 1) * squared_size
        found.mean[searched] = process.mean
        found.variance[searched] = process.variance.clip(0)
        found.residuals[searched] = np.maximum(process.residuals(), bad_readings[searched])
    return found


def _of_groups(whole: Grouped, groups: Ints) -> Grouped:
    """Copy an object with only some groups in its arrays. Its places and pairs still have all groups."""
    part = copy(whole)
    vars(part).update(
        {name: each[groups] for name, each in vars(whole).items() if isinstance(each, np.ndarray)}
    )
    return part


def _at(values: Floats, last: Ints) -> Floats:
    """Take one value along the third axis for each index on the first two."""
    return values[np.arange(len(last))[:, None], np.arange(last.shape[1]), last]


class _Process:
    """A Gaussian process's posterior, with the score and the information for the size of every step."""

    def __init__(self, covariance: Covariance, batch: Batch, errors: Floats) -> None:
        groups, count, _ = errors.shape
        self.batch = batch
        self._count = count
        self._updates: list[Floats] = []
        is_neighbour = batch.is_used[:, 0]
        kernel = covariance.between(batch.among_neighbours)  # (groups, neighbours, neighbours)
        kernel *= is_neighbour[:, :, None] & is_neighbour[:, None, :]
        kernel[:, np.arange(count), np.arange(count)] += covariance.own(batch.neighbours)
        inverse = np.linalg.inv(kernel)
        # K⁻¹ times each step, as (groups, neighbours, steps). The bad readings are the identity.
        self._solved = np.concatenate([inverse, inverse @ batch.in_neighbours[:, :, count:]], axis=2)
        cross = covariance.between(batch.to_neighbours) * is_neighbour[:, None, :]
        weights = cross @ self._solved  # (groups, wafers, steps)

        used = errors.mT[:, None] * batch.is_used[:, :, None, :]  # (groups, cases, modes, neighbours)
        self._score = (used.reshape(groups, -1, count) @ self._solved).reshape(*used.shape[:3], -1)
        information = np.einsum("gns,gns->gs", batch.in_neighbours, self._solved)
        self.information = np.repeat(information[:, None], used.shape[1], axis=1).clip(_TINY)
        self.mean = (weights[:, :, :count] * batch.by_wafer(batch.is_used)) @ errors
        explained = np.einsum("gwn,gwn->gw", weights[:, :, :count], cross)
        self.variance = covariance.shared(batch.wafers) - explained
        self.loading = batch.in_wafers - weights  # the share of each step that `mean` does not have yet

    def so_far(self) -> Posterior:
        step_variance, own_step = np.zeros((2, *self.variance.shape))
        return Posterior(self.mean.copy(), self.variance.clip(0), step_variance, own_step, self.residuals())

    def only(self, groups: Ints) -> Self:
        part = _of_groups(self, groups)
        part.batch = _of_groups(self.batch, groups)
        part._updates = [update[groups] for update in self._updates]
        return part

    def squared_score(self) -> Floats:
        return np.asarray(np.einsum("gcms,gcms->gcs", self._score, self._score))

    def residuals(self) -> Floats:
        score = np.abs(self._score[..., : self._count]).mean(2)  # of the bad readings
        return np.asarray(score / np.sqrt(self.information[..., : self._count]))

    def log_odds(self) -> tuple[Floats, Floats]:
        """Give each step's log posterior odds, and the variance of its size at which they are taken."""
        _, _, modes, steps = self._score.shape
        squared_score = self.squared_score()
        usual = _USUAL_VARIANCE / modes
        variance = np.maximum(squared_score / (modes * self.information**2), usual)
        tail = np.where(np.arange(steps) < self._count, _READING_TAIL, _PROCESS_TAIL)
        fit = squared_score / (self.information + 1 / variance)
        cost = modes * np.log1p(variance * self.information) + tail * np.log(variance / usual)
        return self.batch.log_prior[:, None] + (fit - cost) / 2, variance

    def add_step(self, step: Ints, variance: Floats) -> None:
        """Add one step to the kernel of each (group, case). A variance of 0 changes nothing."""
        by_wafer = self.batch.by_wafer
        group = np.arange(len(step))[:, None]
        shown = self.batch.in_neighbours.mT[group, step]  # (groups, cases, neighbours)
        overlap = shown @ self._solved  # (groups, cases, steps)
        for update in self._updates:
            overlap -= _at(update, step)[:, :, None] * update
        sd = (_at(self.information, step) + 1 / variance.clip(1e-300)) ** -0.5  # of its size, a posteriori
        update = overlap * sd[:, :, None]
        z = _at(self._score.mT, step) * sd[:, :, None]  # (groups, cases, modes)
        gain = _at(self.loading, by_wafer(step)) * by_wafer(sd)  # (groups, wafers)

        self._updates.append(update)
        self._score -= z[..., None] * update[:, :, None, :]
        self.information = (self.information - update**2).clip(_TINY)
        self.mean += gain[:, :, None] * by_wafer(z)
        self.variance += gain**2
        self.loading -= gain[:, :, None] * by_wafer(update)
