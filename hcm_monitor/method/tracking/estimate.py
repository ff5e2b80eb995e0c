"""From measured errors to each wafer's expected error, and to clues on how sure that is."""

from dataclasses import dataclass, replace

import numpy as np

from hcm_monitor.method import Bools, Floats
from hcm_monitor.method.tracking.covariance import Covariance
from hcm_monitor.method.tracking.neighbourhoods import neighbourhoods
from hcm_monitor.method.tracking.places import Places
from hcm_monitor.method.tracking.posterior import Cases, Posterior, posterior, scene_of

_OTHER_CONTEXT = 0.1  # what a neighbour counts for in the size of the errors, for each value that differs
_HALF_WEIGHT = 24  # nearer neighbours in time, behind which one counts half
_IMAGINED = 3  # neighbours of the expected size
_FURTHEST = 2.5  # a larger miss counts as this
_MEAN_MISS = 0.794  # of a standard normal, so limited
_MISS_SPREAD = 0.74  # its standard deviation over that mean
_SCALE_ROUNDS = 6
_DECISIVE = 3  # the power of their variances by which two opinions are weighed


@dataclass(frozen=True)
class Band:
    """Some patterns over the sites, whose sizes are tracked alike."""

    patterns: Floats  # (modes, sites) orthogonal, each as large as it usually is in the errors
    covariance: Covariance
    # Of the level's departure from usual, with the network left out. None where that is of no help.
    without_network: Covariance | None = None

    @property
    def variance(self) -> float:
        return float(np.square(self.patterns).mean(1).sum())

    def levels(self, wafers: Places) -> Floats:
        """The network's own departure from usual, as this band's one mode."""
        return np.asarray(wafers.level[..., None] / self.patterns.mean())

    def modes(self, errors: Floats) -> Floats:
        return self.modes_of(self.patterns, errors)

    @staticmethod
    def modes_of(patterns: Floats, errors: Floats) -> Floats:
        return np.asarray(errors @ patterns.T / np.square(patterns).sum(1))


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
    has_fresh: Bools  # some neighbour is fresh


def estimate(
    bands: list[Band], rest: float, wafers: Places, evidence: Evidence, until: Floats | None = None
) -> Estimate:
    """`rest` is the variance outside the bands. Each wafer sees the evidence up to its time in `until`."""
    count = len(wafers)
    wafers = replace(wafers, gauge=np.zeros(count, dtype=np.intp))  # we predict the wafer, not its reading
    shift = np.zeros((count, evidence.errors.shape[1]))
    prior = np.array([band.covariance.shared(wafers) for band in bands])
    shared = prior.copy()
    doubt, jump, surprise, sureness = np.zeros((4, len(bands), count))
    has_fresh = np.zeros(count, dtype=bool)
    modes = [band.modes(evidence.errors) for band in bands]

    for near in neighbourhoods(wafers, evidence.places, np.full(count, np.inf) if until is None else until):
        is_wafer = near.wafers >= 0
        rows = near.wafers[is_wafer]
        asking = wafers.take(near.wafers)
        neighbours = evidence.places.take(near.neighbours)
        scene = scene_of(asking, neighbours, is_wafer, near.is_neighbour)
        cases = scene.cases
        weights = _say_in_size(asking, neighbours, cases) * evidence.is_fresh[near.neighbours][:, None]
        own_case = np.nonzero(is_wafer)[0], cases.of_wafers[is_wafer]
        has_fresh[rows] = weights[own_case].any(1)
        for at, band in enumerate(bands):
            errors = modes[at][near.neighbours]
            found = posterior(band.covariance, scene, errors)
            if band.without_network:
                departures = errors + band.levels(neighbours)
                alone = posterior(band.without_network, scene, departures)
                alone = replace(alone, mean=alone.mean - band.levels(asking))
                found = _blended(band.covariance, found, band.without_network, alone, asking)
            shift[rows] += found.mean[is_wafer] @ band.patterns
            shared[at, rows] = found.variance[is_wafer]
            doubt[at, rows] = found.doubt[is_wafer]
            jump[at, rows] = found.jump[is_wafer]
            log_size, standard_errors = _surprise(found.misses, weights)
            surprise[at, rows] = log_size[own_case]
            sureness[at, rows] = standard_errors[own_case]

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
        has_fresh=has_fresh,
    )


def _blended(
    of_errors: Covariance, found: Posterior, of_levels: Covariance, alone: Posterior, wafers: Places
) -> Posterior:
    """Beside close measurements, a network's wiggles can cost more than they bring, so it is faded out."""
    with_network = found.variance + of_errors.own(wafers)
    without = alone.variance + of_levels.own(wafers)
    explained = 1 - without / (of_levels.shared(wafers) + of_levels.own(wafers))
    weight = explained.clip(0) / (1 + (without / with_network) ** _DECISIVE)
    difference = alone.mean - found.mean
    between = with_network + weight * (without - with_network)
    if_alone_is_right = without + np.square((1 - weight) * difference[..., 0])
    return replace(
        found,
        mean=found.mean + weight[..., None] * difference,
        variance=np.minimum(between, if_alone_is_right) - of_errors.own(wafers),
        doubt=found.doubt + weight * (1 - weight) * difference[..., 0] ** 2 / 2,
    )


def _say_in_size(wafers: Places, neighbours: Places, cases: Cases) -> Floats:
    """(groups, cases, neighbours): those of the same context count most, and the nearest in time."""
    differences = (wafers.contexts[:, :1] != neighbours.contexts).sum(2)
    alike = _OTHER_CONTEXT ** differences[:, None].astype(float) * cases.is_read
    order = np.abs(neighbours.time - wafers.time[:, :1]).argsort(1, kind="stable")[:, None]
    nearer = np.take_along_axis(np.take_along_axis(alike, order, 2).cumsum(2), order.argsort(2), 2)
    return np.asarray(alike * 0.5 ** (nearer / _HALF_WEIGHT))


def _surprise(misses: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The log of the misses' scale in the wafers' context, and that in standard errors.

    It is as sure as a change along the whole line is, if the context has at least half of that change.
    """
    log_size, standard_error = _size_of(misses, weights)
    of_line, line_error = _size_of(misses, (weights > 0).astype(float))
    follows_line = log_size * of_line > of_line**2 / 2
    return log_size, np.maximum(
        np.abs(log_size) / standard_error, follows_line * np.abs(of_line) / line_error
    )


def _size_of(misses: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The log of the misses' scale, which a few large ones cannot move, and its standard error."""
    total = weights.sum(2) + 1e-30
    wafers = total**2 / (np.square(weights).sum(2) + 1e-30)
    scale = np.ones(total.shape)
    for _ in range(_SCALE_ROUNDS):
        limited = np.minimum(misses, _FURTHEST * scale[:, :, None])
        mean = (weights * limited).sum(2) / total / _MEAN_MISS
        scale = (wafers * mean + _IMAGINED) / (wafers + _IMAGINED)
    return np.log(scale), _MISS_SPREAD / np.sqrt(wafers + _IMAGINED)
