"""Whether the errors around a wafer are larger or smaller than calibration expects, and how sure that is."""

from dataclasses import dataclass, replace

import numpy as np

from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.method.tracking.covariance import Covariance, Pairs
from hcm_monitor.method.tracking.places import Places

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
