"""What a model has learned of how its errors move, and the measurements that it starts from."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from hcm_monitor.method import Bools, Floats
from hcm_monitor.method.tracking.covariance import usual_covariance
from hcm_monitor.method.tracking.estimate import Band, Evidence, estimate
from hcm_monitor.method.tracking.head import LEAST_HEADROOM, USUAL_SLOPES, TrackedHead, clues_of
from hcm_monitor.method.tracking.neighbourhoods import Finder
from hcm_monitor.method.tracking.patterns import band_patterns, modes_of
from hcm_monitor.method.tracking.places import Places

REGION_DIRECTIONS = 16  # the same in every model, since a history stores each wafer's region
_AFTER_MAINTENANCE = 1.5  # on u and intervals, until a result shows whether there was a step


@dataclass(frozen=True)
class Followed:
    """What the tracker does to each wafer's scores."""

    shift: Floats  # (wafers, sites) in typical sigmas
    jump: Floats  # the size of a change that first shows in its own lot, likewise
    u_factor: Floats
    widen: Floats  # the factor on sigma
    headroom: Floats  # the factor on a percentile's limit for u
    shared: Floats  # the share of its variance that measuring its lot could still remove

    @classmethod
    def untouched(cls, wafers: int) -> "Followed":
        one = np.ones(wafers)
        zero = np.zeros(wafers)
        return cls(shift=zero[:, None], jump=zero, u_factor=one, widen=one, headroom=one, shared=zero)


@dataclass(frozen=True)
class Tracker:
    """Of one measurement."""

    bands: list[Band]
    rest: float  # the variance that lies in none of the bands
    head: TrackedHead

    def follow(self, wafers: Places, evidence: Evidence, finder: Finder) -> Followed:
        if not len(evidence.errors) and not wafers.just_serviced.any():
            return replace(Followed.untouched(len(wafers)), shared=self._shared_unaided(wafers))
        found = estimate(self.bands, self.rest, wafers, evidence, finder)
        clues = clues_of(found, wafers.noise)
        unchecked = np.where(_awaits_result(wafers, evidence.places), _AFTER_MAINTENANCE, 1)
        u_factor = clues.factor(self.head.u_slopes) * unchecked
        return Followed(
            shift=found.shift,
            jump=np.sqrt(found.jump),
            u_factor=u_factor,
            widen=clues.factor(self.head.width_slopes) * unchecked,
            headroom=u_factor.clip(1, self.head.headroom),
            shared=(found.shared.clip(0) + found.doubt) / (found.after + found.doubt),
        )

    def _shared_unaided(self, wafers: Places) -> Floats:
        shared = sum(band.variance * band.covariance.shared(wafers) for band in self.bands)
        own = sum(band.variance * band.covariance.own(wafers) for band in self.bands)
        return np.asarray(shared / (shared + own + self.rest * wafers.noise**2))


def _awaits_result(wafers: Places, measured: Places) -> Bools:
    """Whether a wafer's tool was just serviced, and no other wafer has been measured since."""
    awaits = np.zeros(len(wafers), dtype=bool)
    for row, column in zip(*np.nonzero(wafers.just_serviced), strict=True):
        since = measured.wafer[measured.contexts[:, column] == wafers.contexts[row, column]]
        awaits[row] |= (since == wafers.wafer[row]).all()
    return awaits


@dataclass(frozen=True)
class Tracking:
    trackers: dict[str, Tracker]  # classes have none
    directions: Floats  # (features, REGION_DIRECTIONS), from the network's inputs to a wafer's region
    tail: pl.DataFrame  # the latest measured wafers of training, as a table of evidence


def variance_outside(bands: list[Band], errors: Floats) -> float:
    inside = sum(modes_of(band.patterns, errors) @ band.patterns for band in bands)
    return float(np.median(np.square(errors - inside).mean(1)))


def usual_tracker(errors: Floats, positions: Floats | None, contexts: int) -> Tracker:
    """For a model of format 1, which learned none. `errors` are those of its training, out of sample."""
    bands = [Band(patterns, usual_covariance(contexts)) for patterns in band_patterns(errors, positions)]
    head = TrackedHead(USUAL_SLOPES, USUAL_SLOPES, LEAST_HEADROOM)
    return Tracker(bands, variance_outside(bands, errors), head)
