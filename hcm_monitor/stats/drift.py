"""The drift tracker: from measured errors to each wafer's expected error, and to factors on its u and σ̂.

`estimate` runs a Gaussian process for each group of patterns, and checks whether the errors around each
wafer are larger than calibration expects. The tracked head turns features of that estimate into the factors.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.covariance import MOST_DAYS, Covariance, NeighbourFinder, Pairs, Places, modes_of
from hcm_monitor.stats.posterior import Batch, Posterior, posterior

_DECISIVE = 3  # the power of their variances by which the posteriors with and without the network are weighed
_NETWORK_ODDS = 1 / 3  # where the variances are equal; on real processes the measurements alone do better

_OTHER_CONTEXT = 0.1  # what a residual counts for, for each context value that differs
_HALF_WEIGHT = 24  # nearer neighbours in time, behind which one counts half
_PRIOR_WAFERS = 3  # with residuals of the expected size
_WINSORISE_AT = 2.5  # standard deviations
_MEAN_ABSOLUTE = 0.794  # of a standard normal, so winsorised
_RELATIVE_SD = 0.74  # its standard deviation over that mean
_SCALE_ROUNDS = 6
_MOVING_RANGES = 256  # around a wafer
_OVERLAP = 1.25  # on a standard error: successive moving ranges share a wafer
_SIGNIFICANT = 3  # standard errors, from which they can overrule the neighbours

# What the Gaussian process itself would say, one for each feature. Replays move the slopes from here.
USUAL_SLOPES = np.array([1, 1, 0.25, 1, 0, 0.1])
LEAST_HEADROOM = 1.1  # or a u that hardly varies would cross its limit at the least evidence
_HALF_INFORMED = 0.1  # evidence that removes this share of the variance gives the tracker half the weight
_PRIOR_LOG_ODDS = 6  # against a lasting change in the scale of the errors
_MOST_SHIFT = 1  # variances: a larger shift is a step, and says no more of how unsteady the line is
_MOST_FACTOR = 1e3


@dataclass(frozen=True)
class PatternGroup:
    """A group of patterns over the sites that share one kernel."""

    patterns: Floats  # (modes, sites) orthogonal, each as large as it usually is in the errors
    covariance: Covariance
    # Of the level's departure from the baseline, with the network left out. None on a steady line.
    without_network: Covariance | None = None

    @cached_property
    def variance(self) -> float:
        return float(np.square(self.patterns).mean(1).sum())

    def levels(self, wafers: Places) -> Floats:
        """Give the network's own departure from the baseline, as this group's one mode."""
        return np.asarray(wafers.level[..., None] / self.patterns.mean())


@dataclass(frozen=True)
class Evidence:
    """Measured wafers, oldest first."""

    places: Places
    errors: Floats  # (wafers, sites) of the network, in typical sigmas, with no gaps
    is_fresh: Bools  # the network has not learned from it, so its error is of the true size


@dataclass(frozen=True)
class Estimate:
    """What is known of each wafer's error. Variances are means over the sites."""

    shift: Floats  # (wafers, sites) the posterior mean
    before: Floats  # the prior variance
    after: Floats  # the posterior variance
    shared: Floats  # the part of `after` that measuring other wafers could remove
    step_variance: Floats  # more variance, since step changes may be other than they seem
    own_step: Floats  # the square of a step change that first shows in the wafer's own lot
    log_scale: Floats  # the log of how much larger the errors around it are than expected
    scale_z: Floats  # that, in standard errors


def estimate(
    groups: list[PatternGroup], rest: float, wafers: Places, evidence: Evidence, finder: NeighbourFinder
) -> Estimate:
    """Estimate the wafers' errors. `rest` is the variance outside the groups of patterns."""
    wafers = replace(wafers, gauge=np.zeros(len(wafers), dtype=np.intp))  # we predict wafers, not readings
    shift = np.zeros((len(wafers), evidence.errors.shape[1]))
    prior = np.array([group.covariance.shared(wafers) for group in groups])  # (pattern groups, wafers)
    shared = prior.copy()
    step_variance, own_step, log_scale, scale_z = np.zeros((4, *prior.shape))
    modes = [modes_of(group.patterns, evidence.errors) for group in groups]
    moving_ranges = _MovingRanges(evidence, groups, modes)

    for near in finder.among(evidence.places):
        is_wafer = near.wafers >= 0
        rows = near.wafers[is_wafer]
        padded = wafers.take(np.where(is_wafer, near.wafers, near.wafers[:, :1]))
        batch = Batch(padded, evidence.places.take(near.neighbours), is_wafer, near.is_neighbour)
        weights = _neighbour_weights(batch) * evidence.is_fresh[near.neighbours][:, None]
        pairs, pair_weights = moving_ranges.around(padded, finder.until[near.wafers[:, 0]])
        for number, group in enumerate(groups):
            found = posterior(group.covariance, batch, modes[number][near.neighbours])
            found = _with_network_faded(found, group, batch, modes[number][near.neighbours])
            shift[rows] += found.mean[is_wafer] @ group.patterns
            shared[number, rows] = found.variance[is_wafer]
            step_variance[number, rows] = found.step_variance[is_wafer]
            own_step[number, rows] = found.own_step[is_wafer]

            local_scale, local_z = map(batch.by_wafer, _robust_scale(found.residuals, weights))
            variance = found.variance + group.covariance.own(padded)
            lasting_scale, lasting_z = moving_ranges.growth(number, pairs, pair_weights, variance)
            is_surer = lasting_z > np.maximum(local_z, _SIGNIFICANT)
            log_scale[number, rows] = np.where(is_surer, lasting_scale, local_scale)[is_wafer]
            scale_z[number, rows] = np.where(is_surer, lasting_z, local_z)[is_wafer]

    sizes = np.array([group.variance for group in groups])
    own = np.array([group.covariance.own(wafers) for group in groups])
    by_group = sizes[:, None] * (shared + own)
    inside = by_group.sum(0)
    outside = rest * wafers.noise**2
    return Estimate(
        shift=shift,
        before=sizes @ (prior + own) + outside,
        after=inside + outside,
        shared=sizes @ shared,
        step_variance=sizes @ step_variance,
        own_step=sizes @ own_step,
        log_scale=np.log((by_group * np.exp(2 * log_scale)).sum(0) / inside) / 2,
        scale_z=scale_z.max(0),
    )


def _with_network_faded(found: Posterior, group: PatternGroup, batch: Batch, errors: Floats) -> Posterior:
    """Blend in the posterior without the network, whose noise can cost more than it brings near results."""
    if group.without_network is None:
        return found
    wafers = batch.wafers
    alone = posterior(group.without_network, batch, errors + group.levels(batch.neighbours))
    difference = alone.mean - group.levels(wafers) - found.mean  # (groups, wafers, 1)
    with_network = found.variance + group.covariance.own(wafers)
    without = alone.variance + group.without_network.own(wafers)
    explained = 1 - without / (group.without_network.shared(wafers) + group.without_network.own(wafers))
    weight = explained.clip(0) / (1 + _NETWORK_ODDS * (without / with_network) ** _DECISIVE)
    blended = with_network + weight * (without - with_network)
    if_alone_is_right = without + np.square((1 - weight) * difference[..., 0])
    return replace(
        found,
        mean=found.mean + weight[..., None] * difference,
        variance=np.minimum(blended, if_alone_is_right) - group.covariance.own(wafers),
        step_variance=found.step_variance + weight * (1 - weight) * difference[..., 0] ** 2 / 2,
    )


def _robust_scale(residuals: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Give the log scale of absolute residuals along the last axis, shrunk towards 0, and its z-score."""
    total = weights.sum(-1) + 1e-30
    effective_count = total**2 / (np.square(weights).sum(-1) + 1e-30)
    # One wafer alone proves nothing, so the largest residual counts only as much as the second.
    second = np.sort(residuals * (weights > 0), -1)[..., -2:-1]
    residuals = np.minimum(residuals, second.max(-1, keepdims=True, initial=_WINSORISE_AT))
    scale = np.ones(total.shape)
    for _ in range(_SCALE_ROUNDS):
        winsorised = np.minimum(residuals, _WINSORISE_AT * scale[..., None])
        mean = np.einsum("...n,...n->...", weights, winsorised) / total / _MEAN_ABSOLUTE
        scale = (effective_count * mean + _PRIOR_WAFERS) / (effective_count + _PRIOR_WAFERS)
    log_scale = np.log(scale)
    return log_scale, np.abs(log_scale) * np.sqrt(effective_count + _PRIOR_WAFERS) / _RELATIVE_SD


def _neighbour_weights(batch: Batch) -> Floats:
    """(groups, cases, neighbours): those of the same context count most, and the nearest in time."""
    weights = _context_weights(batch.wafers, batch.neighbours.contexts)[:, None] * batch.is_used
    order = np.abs(batch.neighbours.time - batch.wafers.time[:, :1]).argsort(1, kind="stable")[:, None]
    nearer = np.take_along_axis(np.take_along_axis(weights, order, 2).cumsum(2), order.argsort(2), 2)
    return np.asarray(weights * 0.5 ** (nearer / _HALF_WEIGHT))


def _context_weights(wafers: Places, contexts: Ints) -> Floats:
    return np.asarray(_OTHER_CONTEXT ** (wafers.contexts[:, :1] != contexts).sum(2).astype(float))


class _MovingRanges:
    """The differences between successive wafers of one context and gauge, which a shift hardly touches.

    A wafer's neighbours are too few to prove that errors have grown by half. A long run of these can.
    """

    def __init__(self, evidence: Evidence, groups: list[PatternGroup], modes: list[Floats]) -> None:
        kinds = np.column_stack([evidence.places.contexts, evidence.places.gauge])
        rows = np.flatnonzero(evidence.is_fresh)
        rows = rows[np.lexsort((rows, *kinds[rows].T))]
        is_pair = (kinds[rows[1:]] == kinds[rows[:-1]]).all(1)
        order = rows[1:][is_pair].argsort()
        self._later = later = rows[1:][is_pair][order]  # (pairs,) oldest first
        self._earlier = earlier = rows[:-1][is_pair][order]
        self._measured = replace(evidence.places, gauge=np.zeros_like(evidence.places.gauge))

        a, b = self._measured.take(later[:, None]), self._measured.take(earlier[:, None])
        pairs = Pairs(a, b)
        self._standardised = []  # (pairs,) for each group of patterns
        self._variances = []  # likewise: the part of one wafer's that does not cancel in the difference
        for group, values in zip(groups, modes, strict=True):
            kernel = group.covariance
            if_independent = kernel.shared(a) + kernel.own(a) + kernel.shared(b) + kernel.own(b)
            variance = if_independent[:, 0] - 2 * kernel.between(pairs)[:, 0, 0]
            self._standardised.append(np.abs(values[later] - values[earlier]).mean(1) / np.sqrt(variance))
            self._variances.append(variance / 2)

    def around(self, wafers: Places, until: Floats) -> tuple[Ints, Floats]:
        """Give (groups, pairs): the pairs near each group in time, and their weights, 0 for its own lot."""
        measured = self._measured
        time = measured.time[self._later]
        middle = time.searchsorted(wafers.time[:, 0], "right")
        end = np.minimum(middle + _MOVING_RANGES // 2, time.searchsorted(until, "right"))
        pairs = end[:, None] - 1 - np.arange(min(_MOVING_RANGES, len(time)))
        counts = pairs >= 0
        pairs = pairs.clip(0)
        counts &= np.abs(time[pairs] - wafers.time[:, :1]) <= MOST_DAYS
        for rows in (self._later[pairs], self._earlier[pairs]):
            counts &= measured.lot[rows] != wafers.lot[:, :1]
            counts &= (measured.wafer[rows][:, None] != wafers.wafer[:, :, None]).all(1)
        return pairs, counts * _context_weights(wafers, measured.contexts[self._later[pairs]])

    def growth(self, number: int, pairs: Ints, weights: Floats, variance: Floats) -> tuple[Floats, Floats]:
        """Give the log scale and its z-score in one group of patterns, for (groups, wafers) of this variance.

        Only the part of it that the pairs show has grown. A context that has half of the whole line's growth
        is as sure of it as the line is.
        """
        ranges = self._standardised[number][pairs]
        own_scale, own_z = _robust_scale(ranges, weights)
        line_scale, line_z = _robust_scale(ranges, (weights > 0).astype(float))
        follows_line = (line_scale > 0) & (own_scale > line_scale / 2)
        z = np.where(follows_line, np.maximum(own_z, line_z), own_z) / _OVERLAP

        shown = (self._variances[number][pairs] * weights).sum(1) / (weights.sum(1) + 1e-30)
        share = (shown[:, None] / variance).clip(max=1)
        log_scale = np.log1p(share * np.expm1(2 * own_scale)[:, None]) / 2
        return log_scale, np.where(own_scale > 0, z, 0)[:, None]


@dataclass(frozen=True)
class HeadFeatures:
    """The tracked head's features. All are 0 for a wafer of which no measurement says anything."""

    values: Floats  # (wafers, features)
    sure: Floats  # an offset: the log of a change in the errors' scale that is too clear to need a slope

    def log_factor(self, slopes: Floats) -> Floats:
        return np.asarray(self.values @ slopes + self.sure)

    def factor(self, slopes: Floats) -> Floats:
        limit = np.log(_MOST_FACTOR)
        return np.asarray(np.exp(self.log_factor(slopes).clip(-limit, limit)))


def head_features(found: Estimate, noise: Floats) -> HeadFeatures:
    """Make the tracked head's features. `noise` is that of the wafers' places."""
    removed = (1 - found.after / found.before).clip(0)
    informed = removed / (removed + _HALF_INFORMED)
    chance_of_change = 1 / (1 + np.exp(_PRIOR_LOG_ODDS - found.scale_z**2 / 2))
    values = [
        np.log(found.after / found.before) / 2,
        np.log1p(found.step_variance / found.after) / 2,
        (1 - chance_of_change) * found.log_scale,
        informed * np.log(np.sqrt(found.before) / noise),  # trades the network's sigma for the tracker's
        informed,
        np.log1p((np.square(found.shift).mean(1) / found.before).clip(max=_MOST_SHIFT)) / 2,
    ]
    return HeadFeatures(np.column_stack(values), chance_of_change * found.log_scale)
