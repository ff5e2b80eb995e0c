"""From measured errors to each wafer's expected error, and to clues on how sure that is.

The HCM head's last step: factors on R̂, and so on u and σ̂, from what the tracker knows of a wafer.

Whether the errors around a wafer are larger or smaller than calibration expects, and how sure that is.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.covariance import Covariance, Pairs, Places, modes_of
from hcm_monitor.stats.neighbours import Finder
from hcm_monitor.stats.posterior import Posterior, Scene, posterior, scene_of

_OTHER_CONTEXT = 0.1  # what a wafer counts for, for each context value that differs
_HALF_WEIGHT = 24  # nearer neighbours in time, behind which one counts half
_IMAGINED = 3  # neighbours of the expected size
_FURTHEST = 2.5  # a larger miss counts as this
_MEAN_MISS = 0.794  # of a standard normal, so limited
_MISS_SPREAD = 0.74  # its standard deviation over that mean
_SCALE_ROUNDS = 6
_STRETCH = 256  # measured wafers
_MOST_DAYS = 90
_OVERLAP = 1.25  # on a standard error: successive differences share a wafer


@dataclass(frozen=True)
class Surprise:
    log_size: Floats
    sureness: Floats  # in standard errors


def of_neighbours(misses: Floats, weights: Floats) -> Surprise:
    """The scale of misses along the last axis, by an estimate that a few large ones cannot move."""
    total = weights.sum(-1) + 1e-30
    wafers = total**2 / (np.square(weights).sum(-1) + 1e-30)
    # One wafer alone proves nothing, so the largest miss counts only as much as the second.
    second = np.sort(misses * (weights > 0), -1)[..., -2:-1]
    misses = np.minimum(misses, second.max(-1, keepdims=True, initial=_FURTHEST))
    scale = np.ones(total.shape)
    for _ in range(_SCALE_ROUNDS):
        limited = np.minimum(misses, _FURTHEST * scale[..., None])
        mean = np.einsum("...n,...n->...", weights, limited) / total / _MEAN_MISS
        scale = (wafers * mean + _IMAGINED) / (wafers + _IMAGINED)
    log_size = np.log(scale)
    return Surprise(log_size, np.abs(log_size) * np.sqrt(wafers + _IMAGINED) / _MISS_SPREAD)


def neighbours_say(wafers: Places, neighbours: Places, is_read: Bools) -> Floats:
    """(groups, cases, neighbours), as `is_read` is: those of the same context count most, and the nearest."""
    alike = _alike(wafers, neighbours.contexts)[:, None] * is_read
    order = np.abs(neighbours.time - wafers.time[:, :1]).argsort(1, kind="stable")[:, None]
    nearer = np.take_along_axis(np.take_along_axis(alike, order, 2).cumsum(2), order.argsort(2), 2)
    return np.asarray(alike * 0.5 ** (nearer / _HALF_WEIGHT))


def _alike(wafers: Places, contexts: Ints) -> Floats:
    return np.asarray(_OTHER_CONTEXT ** (wafers.contexts[:, :1] != contexts).sum(2).astype(float))


@dataclass(frozen=True)
class Differences:
    misses: Floats  # each in its own standard deviations
    variance: Floats  # of one wafer: the part that does not cancel in the difference


class Record:
    """The differences between successive wafers of one context and gauge, which a shift hardly touches.

    A neighbourhood is too small to prove that errors have grown by half. A long stretch of these can.
    """

    def __init__(self, measured: Places, rows: Ints) -> None:
        """`rows` are those that count, oldest first."""
        kinds = np.column_stack([measured.contexts, measured.gauge])
        rows = rows[np.lexsort((rows, *kinds[rows].T))]
        is_pair = (kinds[rows[1:]] == kinds[rows[:-1]]).all(1)
        order = rows[1:][is_pair].argsort()
        self._later = rows[1:][is_pair][order]
        self._earlier = rows[:-1][is_pair][order]
        self._measured = replace(measured, gauge=np.zeros_like(measured.gauge))

    def differences(self, covariance: Covariance, modes: Floats) -> Differences:
        a, b = (self._measured.take(rows[:, None]) for rows in (self._later, self._earlier))
        apart = covariance.shared(a) + covariance.own(a) + covariance.shared(b) + covariance.own(b)
        variance = apart[:, 0] - 2 * covariance.between(Pairs(a, b))[:, 0, 0]
        size = np.abs(modes[self._later] - modes[self._earlier]).mean(1)
        return Differences(misses=size / np.sqrt(variance), variance=variance / 2)

    def stretches(self, wafers: Places, until: Floats) -> tuple[Ints, Floats]:
        """For each group, the differences around it, and what each counts for: 0 if its own lot is in it."""
        measured = self._measured
        time = measured.time[self._later]
        middle = time.searchsorted(wafers.time[:, 0], "right")
        end = np.minimum(middle + _STRETCH // 2, time.searchsorted(until, "right"))
        places = end[:, None] - 1 - np.arange(min(_STRETCH, len(time)))
        counts = places >= 0
        places = places.clip(0)
        counts &= np.abs(time[places] - wafers.time[:, :1]) <= _MOST_DAYS
        for rows in (self._later[places], self._earlier[places]):
            counts &= measured.lot[rows] != wafers.lot[:, :1]
            counts &= (measured.wafer[rows][:, None] != wafers.wafer[:, :, None]).all(1)
        return places, counts * _alike(wafers, measured.contexts[self._later[places]])


def lasting_growth(differences: Differences, stretch: Ints, weights: Floats, variance: Floats) -> Surprise:
    """(groups, wafers), for wafers with this `variance`. It is only what the differences show that has grown.

    A context that has half of the whole line's growth is as sure of it as the line is.
    """
    misses = differences.misses[stretch]
    own = of_neighbours(misses, weights)
    line = of_neighbours(misses, (weights > 0).astype(float))
    follows_line = (line.log_size > 0) & (own.log_size > line.log_size / 2)
    sureness = (own.log_size > 0) * np.maximum(own.sureness, follows_line * line.sureness) / _OVERLAP

    shown = (differences.variance[stretch] * weights).sum(1) / (weights.sum(1) + 1e-30)
    share = (shown[:, None] / variance).clip(max=1)
    log_size = np.log1p(share * np.expm1(2 * own.log_size)[:, None]) / 2
    return Surprise(log_size, np.broadcast_to(sureness[:, None], log_size.shape))


_CLEAR = 3  # standard errors, from which a long stretch can overrule the neighbours on the errors' size
_DECISIVE = 3  # the power of their variances by which two opinions are weighed
_NETWORK_ODDS = 1 / 3  # where the variances are equal; on real processes the measurements alone do better


@dataclass(frozen=True)
class Band:
    """Some patterns over the sites, whose sizes are tracked alike."""

    patterns: Floats  # (modes, sites) orthogonal, each as large as it usually is in the errors
    covariance: Covariance
    # Of the level's departure from usual, with the network left out. None on a steady line.
    without_network: Covariance | None = None

    @cached_property
    def variance(self) -> float:
        return float(np.square(self.patterns).mean(1).sum())

    def levels(self, wafers: Places) -> Floats:
        """The network's own departure from usual, as this band's one mode."""
        return np.asarray(wafers.level[..., None] / self.patterns.mean())


@dataclass(frozen=True)
class Evidence:
    """Measured wafers, oldest first."""

    places: Places
    errors: Floats  # (wafers, sites) of the network, in typical sigmas, with no gaps
    is_fresh: Bools  # the network has not learned from it, so its error is of the true size


@dataclass(frozen=True)
class Estimate:
    """Variances are means over the sites."""

    shift: Floats  # (wafers, sites)
    before: Floats  # the variance with no evidence
    after: Floats
    doubt: Floats  # more, from jumps
    jump: Floats  # the square of a change that first shows in the wafer's own lot
    shared: Floats  # the part of `after` that measuring other wafers could remove
    surprise: Floats  # the log of how much larger the neighbours' misses are than expected
    sureness: Floats  # that, in standard errors


def estimate(bands: list[Band], rest: float, wafers: Places, evidence: Evidence, finder: Finder) -> Estimate:
    """`rest` is the variance outside the bands."""
    count = len(wafers)
    wafers = replace(wafers, gauge=np.zeros(count, dtype=np.intp))  # we predict the wafer, not its reading
    shift = np.zeros((count, evidence.errors.shape[1]))
    prior = np.array([band.covariance.shared(wafers) for band in bands])
    shared = prior.copy()
    doubt, jump, surprise, sureness = np.zeros((4, len(bands), count))
    modes = [modes_of(band.patterns, evidence.errors) for band in bands]
    record = Record(evidence.places, np.flatnonzero(evidence.is_fresh))

    @cache
    def differences(at: int) -> Differences:
        return record.differences(bands[at].covariance, modes[at])

    for near in finder.among(evidence.places):
        is_wafer = near.wafers >= 0
        rows = near.wafers[is_wafer]
        asking = wafers.take(np.where(is_wafer, near.wafers, near.wafers[:, :1]))
        neighbours = evidence.places.take(near.neighbours)
        scene = scene_of(asking, neighbours, is_wafer, near.is_neighbour)
        is_fresh = evidence.is_fresh[near.neighbours]
        weights = neighbours_say(asking, neighbours, scene.cases.is_read) * is_fresh[:, None]
        stretch, stretch_weights = record.stretches(asking, finder.until[near.wafers[:, 0]])
        own_case = np.nonzero(is_wafer)[0], scene.cases.of_wafers[is_wafer]
        for at, band in enumerate(bands):
            found = _opinion(band, scene, modes[at][near.neighbours])
            shift[rows] += found.mean[is_wafer] @ band.patterns
            shared[at, rows] = found.variance[is_wafer]
            doubt[at, rows] = found.doubt[is_wafer]
            jump[at, rows] = found.jump[is_wafer]

            local = of_neighbours(found.misses, weights)
            variance = found.variance + band.covariance.own(asking)
            lasting = lasting_growth(differences(at), stretch, stretch_weights, variance)
            is_surer = lasting.sureness[is_wafer] > np.maximum(local.sureness[own_case], _CLEAR)
            surprise[at, rows] = np.where(is_surer, lasting.log_size[is_wafer], local.log_size[own_case])
            sureness[at, rows] = np.where(is_surer, lasting.sureness[is_wafer], local.sureness[own_case])

    sizes = np.array([band.variance for band in bands])
    own = np.array([band.covariance.own(wafers) for band in bands])
    shares = sizes[:, None] * (shared + own)
    inside = shares.sum(0)
    outside = rest * wafers.noise**2
    return Estimate(
        shift=shift,
        before=sizes @ (prior + own) + outside,
        after=inside + outside,
        doubt=sizes @ doubt,
        jump=sizes @ jump,
        shared=sizes @ shared,
        surprise=np.log((shares * np.exp(2 * surprise)).sum(0) / inside) / 2,
        sureness=sureness.max(0),
    )


def _opinion(band: Band, scene: Scene, errors: Floats) -> Posterior:
    found = posterior(band.covariance, scene, errors)
    if band.without_network is None:
        return found
    alone = posterior(band.without_network, scene, errors + band.levels(scene.neighbours))
    alone = replace(alone, mean=alone.mean - band.levels(scene.wafers))
    return _blended(band.covariance, found, band.without_network, alone, scene.wafers)


def _blended(
    of_errors: Covariance, found: Posterior, of_levels: Covariance, alone: Posterior, wafers: Places
) -> Posterior:
    """Beside close measurements, a network's wiggles can cost more than they bring, so it is faded out."""
    with_network = found.variance + of_errors.own(wafers)
    without = alone.variance + of_levels.own(wafers)
    explained = 1 - without / (of_levels.shared(wafers) + of_levels.own(wafers))
    weight = explained.clip(0) / (1 + _NETWORK_ODDS * (without / with_network) ** _DECISIVE)
    difference = alone.mean - found.mean
    between = with_network + weight * (without - with_network)
    if_alone_is_right = without + np.square((1 - weight) * difference[..., 0])
    return replace(
        found,
        mean=found.mean + weight[..., None] * difference,
        variance=np.minimum(between, if_alone_is_right) - of_errors.own(wafers),
        doubt=found.doubt + weight * (1 - weight) * difference[..., 0] ** 2 / 2,
    )


# What the Gaussian process itself would say, one for each of the clues. Replays move the slopes from here.
USUAL_SLOPES = np.array([1, 1, 0.25, 1, 0, 0.1])
LEAST_HEADROOM = 1.1  # or a u that hardly varies would cross its limit at the least evidence
_HALF_INFORMED = 0.1  # evidence that removes this share of the variance gives the tracker half the say
_SURE_LOG_ODDS = 6  # against a lasting change in the size of the errors
_MOST_SHIFT = 1  # variances: a larger shift is a step, and says no more of how unsteady the line is
_MOST_FACTOR = 1e3


@dataclass(frozen=True)
class Clues:
    """All are 0 for a wafer of which no measurement says anything."""

    values: Floats  # (wafers, clues)
    sure: Floats  # the log of a change in the errors' size that is beyond doubt, and so needs no slope

    def log_factor(self, slopes: Floats) -> Floats:
        return np.asarray(self.values @ slopes + self.sure)

    def factor(self, slopes: Floats) -> Floats:
        limit = np.log(_MOST_FACTOR)
        return np.asarray(np.exp(self.log_factor(slopes).clip(-limit, limit)))


def clues_of(found: Estimate, noise: Floats) -> Clues:
    """`noise` is that of the wafers' places."""
    removed = (1 - found.after / found.before).clip(0)
    informed = removed / (removed + _HALF_INFORMED)
    is_sure = 1 / (1 + np.exp(_SURE_LOG_ODDS - found.sureness**2 / 2))
    values = [
        np.log(found.after / found.before) / 2,
        np.log1p(found.doubt / found.after) / 2,
        (1 - is_sure) * found.surprise,
        informed * np.log(np.sqrt(found.before) / noise),  # trades the network's sigma for the tracker's
        informed,
        np.log1p((np.square(found.shift).mean(1) / found.before).clip(max=_MOST_SHIFT)) / 2,
    ]
    return Clues(np.column_stack(values), is_sure * found.surprise)


@dataclass(frozen=True)
class TrackedHead:
    u_slopes: Floats
    width_slopes: Floats  # u is a mean error and an interval a quantile, so they may differ
    headroom: float  # up to this factor on u, a percentile's limit rises with it: that much is usual
