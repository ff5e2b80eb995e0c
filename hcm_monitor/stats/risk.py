"""The chance of crossing a limit, by a smoothed bootstrap of past wafers' errors.

A resample is one past wafer's errors at all its sites, so it has their correlations, skew and tails.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hcm_monitor.stats import Bools, Floats, Ints

_MOST_RESAMPLES = 4096
_FEWEST_RESAMPLES = 512
_MOST_VALUES = 400_000  # resamples times sites
_SMOOTHING = 0.6  # over the cube root of the wafers: the spread of the log of a resample's size
_TAIL_POWER = 4  # by which the chance falls beyond the worst resample, as under Student's t
_BITS = 64
_SLACKS = np.linspace(-1, 1.5, 51)  # sigmas
_USUAL_SLACK = 0.3  # the spread of its prior


def resample_errors(errors: Floats) -> Floats:
    """Draw (resamples, sites) from (wafers, sites). Few wafers are each used at several sizes."""
    wafers, sites = errors.shape
    count = int(np.clip(_MOST_VALUES // max(sites, 1), _FEWEST_RESAMPLES, _MOST_RESAMPLES)) // _BITS * _BITS
    sizes = np.random.default_rng(0).lognormal(sigma=_SMOOTHING / np.cbrt(wafers), size=(count, 1))
    return np.asarray(errors[np.arange(count) % wafers] * sizes)


@dataclass(frozen=True)
class Crossings:
    """In which resamples each wafer is out of spec."""

    rows: Ints  # rising: the wafers that are out in any, which are usually few
    bits: NDArray[np.uint64]  # (rows, resamples / 64)
    beyond: Floats  # (wafers,) the chance from errors larger than any resample's

    def __or__(self, other: "Crossings") -> "Crossings":
        rows = np.union1d(self.rows, other.rows)
        bits = np.zeros((len(rows), self.bits.shape[1]), dtype=np.uint64)
        bits[rows.searchsorted(self.rows)] = self.bits
        bits[rows.searchsorted(other.rows)] |= other.bits
        return Crossings(rows, bits, np.maximum(self.beyond, other.beyond))

    @cached_property
    def chance(self) -> Floats:
        """The chance of being out of spec. It is never quite 1, which only a measurement can show."""
        resamples = _BITS * self.bits.shape[1]
        share = np.zeros(len(self.beyond))
        share[self.rows] = np.bitwise_count(self.bits).sum(1, dtype=np.uint16) / (resamples + 1)
        return np.asarray(np.maximum(share, self.beyond))


@dataclass(frozen=True)
class ResampledErrors:
    """Past errors, to be tried on new wafers."""

    errors: Floats  # (resamples, sites) in sigmas

    @cached_property
    def mirrored(self) -> "Scenarios":
        """The same with the other sign, for a lower limit."""
        return ResampledErrors(-self.errors)

    @cached_property
    def _by_site(self) -> Floats:
        return np.ascontiguousarray(self.errors.T)

    @cached_property
    def _rising(self) -> Floats:
        return np.sort(self._by_site)

    def crossings(self, room: Floats, past_wafers: int) -> Crossings:
        """Find where an error exceeds the room to an upper limit. `room` is (wafers, sites), in sigmas."""
        count = len(self.errors)
        worst = self._rising[:, -1]
        can_cross = room < worst
        at_risk = np.flatnonzero(can_cross.any(1))
        bits = np.zeros((len(at_risk), count // _BITS), dtype=np.uint64)
        for site in np.flatnonzero(can_cross.any(0)).tolist():
            rows = np.flatnonzero(can_cross[:, site])
            bits[at_risk.searchsorted(rows)] |= self._crossed(site, room[rows, site])

        reach = np.maximum(worst, -self._rising[:, 0]).clip(1)
        nearness = 1 / (room / reach).min(1).clip(1)
        return Crossings(at_risk, bits, beyond=nearness**_TAIL_POWER / (2 * min(past_wafers, count) + 2))

    def _crossed(self, site: int, room: Floats) -> NDArray[np.uint64]:
        """(wafers, resamples / 64). Those whose limit lies between the same two resamples cross alike."""
        rising = self._rising[site]
        places = rising.searchsorted(room, "right")
        distinct = np.bincount(places).nonzero()[0]
        crosses = self._by_site[site] >= rising[distinct, None]
        return np.asarray(np.packbits(crosses, axis=1).view(np.uint64)[distinct.searchsorted(places)])


def fit_slack(errors: Floats, room: Floats, is_out: Bools, lot: Ints) -> float:
    """Estimate how much further an upper limit acts than it is, by how often past wafers did cross it.

    Errors near a limit can differ from the rest, as above a floor that the process cannot go below.
    The tables are (wafers, sites). Errors and room are in sigmas, with NaN for no error or no limit.
    """
    room = np.where(np.isnan(errors + room), np.inf, room)
    rows = np.flatnonzero(np.isfinite(room).any(1))
    if not len(rows):
        return 0.0
    nearest = room[rows].argmin(1)
    error = errors[rows, nearest]
    room = room[rows, nearest]
    crossed = is_out[rows, nearest] & (error > room)
    rising = np.sort(error)

    def chance(slack: float) -> Floats:
        larger = len(rising) - rising.searchsorted(room + slack, "right")
        return np.asarray((larger + 0.3) / (len(rising) + 0.6))

    residual = crossed - chance(0)
    overdispersion = max(1.0, np.sum(np.bincount(lot[rows], residual) ** 2) / np.sum(residual**2))

    def log_posterior(slack: float) -> float:
        likelihood = np.where(crossed, chance(slack), 1 - chance(slack))
        return float(np.log(likelihood).sum() / overdispersion - (slack / _USUAL_SLACK) ** 2 / 2)

    return round(float(max(_SLACKS, key=log_posterior)), 2)
