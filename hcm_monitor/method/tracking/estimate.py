"""From measured errors to each wafer's expected error, and to clues on how sure that is."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from hcm_monitor.method import Bools, Floats
from hcm_monitor.method.tracking.covariance import Covariance
from hcm_monitor.method.tracking.neighbourhoods import Finder
from hcm_monitor.method.tracking.patterns import modes_of
from hcm_monitor.method.tracking.places import Places
from hcm_monitor.method.tracking.posterior import Posterior, Scene, posterior, scene_of
from hcm_monitor.method.tracking.surprise import (
    Differences,
    Record,
    lasting_growth,
    neighbours_say,
    of_neighbours,
)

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
