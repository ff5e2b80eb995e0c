"""Training lots again, each knowing only a share of the measurements, and those only up to some time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats, Ints
from hcm_monitor.method.tracking.estimate import Band, Estimate, Evidence, estimate
from hcm_monitor.method.tracking.neighbourhoods import Finder

_SHARES = (0.05, 0.2, 0.2, 0.7)  # of the wafers that are measured; a fifth is the commonest
_LOTS = 60  # in each replay
_MOST_OF_LOT = 12  # wafers
_USUAL_DELAY = 0.7  # days


@dataclass(frozen=True)
class Replay:
    rows: Ints  # of the evidence: the wafers to predict
    known: Ints  # those that count as measured
    until: Floats  # for each of `rows`
    is_late: bool  # a lot's own results come after its prediction

    def run(self, bands: list[Band], rest: float, every: Evidence) -> Estimate:
        known = Evidence(every.places.take(self.known), every.errors[self.known], every.is_fresh[self.known])
        wafers = every.places.take(self.rows)
        return estimate(bands, rest, wafers, known, Finder(wafers, self.until))


@dataclass(frozen=True)
class Planner:
    every: Evidence
    measured_share: float  # of the training wafers
    rng: np.random.Generator

    def varied(self) -> list[Replay]:
        """At each share: with results in by the night's run, and, where there are times, late."""
        replays = [self._plan(share, _LOTS, self._same_night, is_late=False) for share in _SHARES]
        if np.ptp(self.every.places.time):
            replays += [self._plan(share, _LOTS, self._late, is_late=True) for share in _SHARES]
        return replays

    def as_stated(self, share: float, delay: float, lots: int) -> Replay:
        """`delay` is in days. Without times, a delay can only mean that a lot's own results come too late."""
        if not delay:
            return self._plan(share, lots, self._same_night, is_late=False)
        return self._plan(share, lots, lambda times: times[-1] - delay, is_late=True)

    def _same_night(self, times: Floats) -> float:
        return float(times[-1] + self.rng.random())

    def _late(self, times: Floats) -> float:
        return float(times[0] - self.rng.exponential(_USUAL_DELAY))

    def _plan(self, share: float, lots: int, horizon: Callable[[Floats], float], is_late: bool) -> Replay:
        places = self.every.places
        rows = []
        until = []
        for lot in self.rng.permutation(np.unique(places.lot))[:lots]:
            own = np.flatnonzero(places.lot == lot)
            rows.append(self.rng.permutation(own)[:_MOST_OF_LOT])
            until.append(np.full(len(rows[-1]), horizon(places.time[own])))
        known = np.flatnonzero(self.rng.random(len(places)) < share / self.measured_share)
        return Replay(np.concatenate(rows), known, np.concatenate(until), is_late)
