"""What held-out errors promise, with no distribution assumed: thresholds, intervals and risks.

Thresholds, for whole lots, and intervals, for each site, are conformal. The chance of crossing a limit is by
a smoothed bootstrap. A resample is one past wafer's errors at all its sites, so it has their correlations,
skew and tails.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hcm_monitor.stats import Bools, Floats, Ints

_MANY_LOTS = 100  # from here on, one lot hardly moves the common scale
_UPPER_QUANTILE = 0.9  # the common scale's unit is the distance from the median to here
_LEAST_SPREAD = 0.02  # in logs; keeps that unit above zero for a score that hardly varies
_MOST_GROWTH = 1.5  # with a handful of lots, the scale without one of them is too unsteady to trust
_TINY = 1e-30  # keeps the log of a zero score finite
_CEILING_SLACK = 1e-9  # rounding must not lift a whole number to the next
_LIMIT_SLACK = 1e-6  # rounding must not flag the very lot that set a limit

# An outlier is far out on the scale of the lots below it, and a clear step above the highest of them.
_OUTLIER_UNITS = 3
_OUTLIER_STEP = 1.3  # a ratio
_MOST_OUTLIERS = 0.1  # of the lots: more than that are part of the common scale
_FEWEST_FOR_OUTLIERS = 5  # lots

# A healthy lot can look like an outlier if tails are heavy. These margins keep the promise there.
_MARGIN_UNITS = 0.5
_MARGIN_TAILS = 2
_TAIL_LOTS = 3  # the highest, whose mean excess over the next is the length of a score's tail

_FLOOR_SHARE = 0.25  # of the median σ̂
_PRIOR_WAFERS = 5  # of average error; they steady the scale of a site that was seldom measured
_SMALLEST_SIGMA = 1e-12  # keeps a divisor above zero

_MOST_RESAMPLES = 4096
_FEWEST_RESAMPLES = 512
_MOST_VALUES = 400_000  # resamples times sites
_SMOOTHING = 0.6  # over the cube root of the wafers: the spread of the log of a resample's size
_TAIL_POWER = 4  # by which the chance falls beyond the worst resample, as under Student's t
_BITS = 64
_SLACKS = np.linspace(-1, 1.5, 51)  # sigmas
_USUAL_SLACK = 0.3  # the spread of its prior


def needed(level: float) -> int:
    """Give the fewest calibration values that support a promise at `level`: 19 for 0.95."""
    return math.ceil(level / (1 - level) - _CEILING_SLACK)


def _rank(count: int, level: float) -> int:
    """From 1 for the lowest of `count` values."""
    rank = math.ceil((count + 1) * level - _CEILING_SLACK)
    return min(rank, count)


def conformal_quantile(values: Floats, level: float) -> float:
    """Give the value that a new one stays at or below with probability `level`; with too few, the largest."""
    rank = _rank(len(values), level)
    return float(np.partition(values, rank - 1)[rank - 1])


def lot_maxima(values: Floats, lot: Ints) -> Floats:
    """Take the worst value of each lot, for lots numbered from 0. NaN is passed over."""
    worst = np.full((lot.max() + 1, *values.shape[1:]), np.nan)
    np.fmax.at(worst, lot, values)
    return worst


def _common_scale(logs: Floats) -> tuple[Floats, Floats]:
    middle = np.median(logs, axis=0)
    upper = np.quantile(logs, _UPPER_QUANTILE, axis=0)
    spread = np.maximum(upper - middle, _LEAST_SPREAD)
    return middle, spread


def _scaled_as_if_new(logs: Floats) -> Floats:
    """Put each lot's scores on the scale of all the others."""
    others = [np.delete(logs, lot, axis=0) for lot in range(len(logs))]
    middle, spread = _common_scale(np.stack(others, axis=1))  # each (lots, scores)
    return (logs - middle) / spread


def outliers(worst: Floats) -> Bools:
    """Tell which values of `worst` (lots, scores) stand apart from the other lots' in the same score."""
    logs = np.log(worst.clip(_TINY))
    is_outlier = np.zeros(logs.shape, dtype=bool)
    if len(logs) >= _FEWEST_FOR_OUTLIERS:
        for score, column in enumerate(logs.T):
            is_outlier[:, score] = column >= _lowest_outlier(np.sort(column))
    return is_outlier


def _lowest_outlier(rising: Floats) -> float:
    """Of one score's sorted logs. Infinite if there is none."""
    fewest_ordinary = len(rising) - math.ceil(_MOST_OUTLIERS * len(rising))
    after_steps = 1 + np.flatnonzero(np.diff(rising) > math.log(_OUTLIER_STEP))
    for place in after_steps[after_steps >= fewest_ordinary]:
        middle, spread = _common_scale(rising[:place])
        if rising[place] > middle + _OUTLIER_UNITS * spread:
            return float(rising[place])
    return math.inf


def _ceilings(scaled: Floats, as_new: Floats, is_outlier: Bools, level: float) -> Floats:
    """(scores,): the highest limit for each that owes nothing to another score's outliers."""
    highest_ordinary = as_new[~is_outlier].max()
    ceilings: Floats = np.maximum(as_new.max(0), highest_ordinary)
    if _rank(len(scaled), level) < len(scaled):  # the promise has a lot to spare, which is margin enough
        return ceilings
    ceilings = np.maximum(ceilings, highest_ordinary + _MARGIN_UNITS)
    for score, column in enumerate(scaled.T):
        highest = np.sort(column[~is_outlier[:, score]])[-_TAIL_LOTS - 1 :]
        tail = highest[1:].mean() - highest[0]
        ceilings[score] = max(ceilings[score], highest[-1] + _MARGIN_TAILS * tail)
    return np.asarray(ceilings)


def joint_limits(worst: Floats, level: float) -> tuple[Floats, Floats]:
    """Set one limit per column of `worst` (lots, scores), so that `level` of new lots pass them all.

    The scores are first put on one scale, so that no one of them uses up the whole allowance.
    Also returns each lot's joint score, whose highest values set the limits.
    """
    logs = np.log(worst.clip(_TINY))
    middle, spread = _common_scale(logs)
    scaled = (logs - middle) / spread
    as_new = scaled
    if 1 < len(logs) < _MANY_LOTS:
        # A new lot has no say in the scale, so nor may these.
        cap = np.maximum(scaled, _MOST_GROWTH * scaled)  # a scaled score may be negative
        as_new = np.clip(_scaled_as_if_new(logs), scaled, cap)
    joint = as_new.max(1)  # (lots,)
    scaled_limits = np.full(len(middle), conformal_quantile(joint, level))
    is_outlier = outliers(worst)
    if is_outlier.any():
        scaled_limits = np.minimum(scaled_limits, _ceilings(scaled, as_new, is_outlier, level))
    limits = np.exp(middle + spread * scaled_limits)
    return limits * (1 + _LIMIT_SLACK), joint


@dataclass(frozen=True)
class Intervals:
    floor: float  # under σ̂, which is zero wherever d̂ happens to reach the unit sphere
    temperature: float
    site_factors: Floats  # half-width of each site's interval, in reported sigmas

    @property
    def typical_sigma(self) -> float:
        """The sigma of the median calibration wafer."""
        return self.temperature * self.floor / _FLOOR_SHARE

    def sigma(self, raw: Floats) -> Floats:
        return self.temperature * np.maximum(raw, self.floor)


def fit_intervals(residual: Floats, raw_sigma: Floats, coverage: float) -> Intervals:
    """Fit intervals to held-out residuals, which are (wafers, sites) with NaN for a missing site."""
    floor = max(_FLOOR_SHARE * float(np.median(raw_sigma)), _SMALLEST_SIGMA)
    ratio = np.abs(residual) / np.maximum(raw_sigma, floor)[:, None]  # (wafers, sites)
    rms_ratio = float(np.sqrt(np.nanmean(ratio**2)))
    temperature = max(rms_ratio, _SMALLEST_SIGMA)
    site_scale = _site_scale(ratio)
    # The finite-sample correction counts wafers, since a wafer's sites are not independent.
    level = min(1.0, coverage * (1 + 1 / len(ratio)))
    quantile = np.nanquantile(ratio / site_scale, level, method="higher")
    return Intervals(floor, temperature, site_factors=quantile * site_scale / temperature)


def _site_scale(ratio: Floats) -> Floats:
    """(wafers, sites) to (sites,): each site's mean, drawn towards the mean of all sites."""
    overall = max(float(np.nanmean(ratio)), _SMALLEST_SIGMA)
    total = np.nansum(ratio, axis=0) + _PRIOR_WAFERS * overall
    wafers = (~np.isnan(ratio)).sum(0) + _PRIOR_WAFERS
    return np.asarray(total / wafers)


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
    def mirrored(self) -> "ResampledErrors":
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
