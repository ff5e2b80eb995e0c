"""Capability indices and control limits, from the sums of each lot in the order of time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Literal, Self

import numpy as np

from hcm_monitor.stats import Bools, Floats, Ints

FEWEST_LOTS = 8  # for control limits, and for an index
CAPABLE = 1.33  # the index that is usually asked for
_D2 = 1.128  # the mean range of two standard normal values
_BEYOND_RANGE = 0.05  # on each side of a 90% range
_FEWEST_JACKKNIFE_LOTS = 5
_MOST_BLOCKS = 12  # so that lots which follow each other, and are correlated, are left out together
_MEDIAN_RANGE = 0.954  # of two standard normal values
_STEP_FREEDOM = 0.62  # the degrees of freedom that one moving range adds
_TAIL = 0.00135  # of a normal distribution, beyond three sigma on one side
_FEWEST_PERIODS = 5  # up to which one period has half of the moving ranges
_TINY = 1e-30

Term = Literal["short_term", "overall"]
_Key = Bools | slice | tuple[slice, Bools | Ints]  # some lots, or some sites


@dataclass(frozen=True)
class Subgroups:
    """The sums of some values. Each field is (lots, sites), and is 0 where there is no value."""

    count: Floats
    mean: Floats
    squares: Floats  # the sum of squared distances from the mean

    @classmethod
    def of(cls, values: Floats) -> Self:
        """Make a subgroup of each value, which may be NaN."""
        is_known = np.isfinite(values)
        return cls(is_known.astype(float), np.where(is_known, values, 0.0), np.zeros(values.shape))

    @property
    def lots(self) -> Ints:
        """The number that have a value at each site."""
        return np.asarray(np.count_nonzero(self.count, axis=0))

    def __getitem__(self, key: _Key) -> Self:
        return type(self)(self.count[key], self.mean[key], self.squares[key])

    def pooled(self, group: Ints) -> Self:
        """Join the rows that have the same number. The numbers run from 0, with no gap."""
        count = sum_by(self.count, group)
        mean = sum_by(self.count * self.mean, group) / np.maximum(count, 1)
        squares = self.squares + self.count * (self.mean - mean[group]) ** 2
        return type(self)(count, mean, sum_by(squares, group))


def sum_by(rows: Floats, group: Ints) -> Floats:
    """Add up the rows that have the same number. The numbers run from 0, with no gap."""
    order = np.argsort(group, kind="stable")
    starts = np.flatnonzero(np.diff(group[order], prepend=-1))
    return np.asarray(np.add.reduceat(rows[order], starts))


def _rounding(mean: Floats) -> Floats:
    """Give the standard deviation under which values count as all the same."""
    return np.asarray(1e-12 * np.abs(mean) + _TINY)


@dataclass(frozen=True, kw_only=True)
class _Spread:
    """Each field is (sites,). All but `mean` and `step_share` are variances."""

    mean: Floats
    overall: Floats
    within: Floats  # pooled over the lots
    of_steps: Floats  # of a lot's mean, from the moving ranges
    step_share: Floats  # how much of `within` is in `of_steps`: 1 / n if every lot has n wafers

    @property
    def short_term(self) -> Floats:
        """The variance between consecutive lots, plus that within a lot."""
        return self.of_steps + (1 - self.step_share) * self.within


def _spread_of(lots: Subgroups) -> _Spread:
    """Split each site's variance into components. A drift or a shift hardly changes the moving ranges."""
    has_value = lots.count > 0
    count = lots.count.sum(axis=0)
    mean = (lots.count * lots.mean).sum(axis=0) / np.maximum(count, 1)
    within_squares = lots.squares.sum(axis=0)
    between_squares = (lots.count * (lots.mean - mean) ** 2).sum(axis=0)

    places = np.where(has_value, np.arange(len(has_value))[:, None], -1)
    before = np.maximum.accumulate(places)[:-1]  # the last lot that had a value at this site
    is_step = has_value[1:] & (before >= 0)
    steps = np.maximum(is_step.sum(axis=0), 1)
    ranges = np.abs(lots.mean[1:] - np.take_along_axis(lots.mean, before, axis=0))
    share = 1 / np.maximum(lots.count, 1)
    pair_share = (share[1:] + np.take_along_axis(share, before, axis=0)) / 2
    return _Spread(
        mean=mean,
        overall=(within_squares + between_squares) / np.maximum(count - 1, 1),
        within=within_squares / np.maximum(count - lots.lots, 1),
        of_steps=(ranges.sum(axis=0, where=is_step) / steps / _D2) ** 2,
        step_share=(np.sqrt(pair_share).sum(axis=0, where=is_step) / steps) ** 2,
    )


def reach_above(mean: Floats, sd: Floats, floor: float | None) -> Floats:
    """Give the distance from the mean up to the 99.865th percentile: three sigma, unless there is a floor.

    What cannot go below a floor has a long upper tail. It is taken for a gamma distribution with this mean
    and sigma, whose percentile is by Wilson and Hilferty's formula.
    """
    if floor is None:
        return 3 * sd
    height = np.maximum(mean - floor, _TINY)
    relative_sd = np.clip(sd / height, 1e-6, 3)  # the formula holds no further
    return np.asarray(sd * ((1 + relative_sd - relative_sd**2 / 9) ** 3 - 1) / relative_sd)


@dataclass(frozen=True, kw_only=True)
class Spec:
    lower: float | None
    upper: float | None
    floor: float | None = None  # below which no value can be

    def index(self, mean: Floats, sd: Floats) -> Floats:
        """Give the distance from each mean to the nearer limit, in units of three sigma; or infinity."""
        index = np.full(len(mean), np.inf)
        # A lower limit at the floor, such as 0 for TTV, cannot be broken.
        if self.lower is not None and (self.floor is None or self.lower > self.floor):
            index = (mean - self.lower) / (3 * sd)
        if self.upper is not None:
            index = np.minimum(index, (self.upper - mean) / reach_above(mean, sd, self.floor))
        return index


@dataclass(frozen=True)
class Values:
    """The wafers of some lots, of which some may be only predicted. Each array is (lots, sites)."""

    sums: Subgroups
    error_variance: Floats  # the sum of the predictions' expected squared errors
    errors: Subgroups  # of predictions that were then measured, in units of their expected error

    def __getitem__(self, key: _Key) -> Self:
        return type(self)(self.sums[key], self.error_variance[key], self.errors[key])

    def mean_and_sd(self, term: Term) -> tuple[Floats, Floats]:
        """Give both for each site. Predictions vary less than wafers, so their errors' variance is added."""
        spread = _spread_of(self.sums)
        variance = getattr(spread, term)
        if self.error_variance.any():
            expected = self.error_variance.sum(axis=0) / np.maximum(self.sums.count.sum(axis=0), 1)
            variance = variance + self._found_over_expected(term) * expected
        return spread.mean, np.maximum(np.sqrt(variance), _rounding(spread.mean))

    def _found_over_expected(self, term: Term) -> Floats:
        """Give the factor by which results correct the expected error variance at each site.

        They tell how much of it is short-term, and they can raise it. Luck in a few cannot lower it.
        """
        errors = _spread_of(self.errors)
        found = getattr(errors, term) + errors.mean**2
        overall = errors.overall + errors.mean**2
        return np.where(overall > 0, found / overall.clip(_TINY, 1), 1)


@dataclass(frozen=True, kw_only=True)
class Index:
    """Cpk or Ppk at the worst site; or, with no spec, the site that varies most."""

    site: int
    sites: int  # that had enough lots to be compared
    mean: float
    sd: float
    value: float | None = None  # None without a spec, without variation, or on few lots
    lower: float | None = None  # its 90% confidence range
    upper: float | None = None


def capability(values: Values, spec: Spec, term: Term) -> Index | None:
    """Work out Cpk from the short-term variance, or Ppk from the overall one. None under two lots."""
    lots = values.sums.lots.max()
    if lots < 2:
        return None
    sites = np.flatnonzero(values.sums.lots)
    values = _without_scarce_errors(values[:, sites])
    mean, sd = values.mean_and_sd(term)
    indices = spec.index(mean, sd)
    has_spec = np.isfinite(indices).all()
    # A site of a few lots gives no index. If it reads badly, that of the others would mislead.
    is_compared = values.sums.lots >= min(lots, FEWEST_LOTS)
    counts = is_compared | (indices < CAPABLE)
    worst = np.where(counts, indices if has_spec else -sd, np.inf).argmin()
    index = Index(
        site=int(sites[worst]), sites=int(is_compared.sum()), mean=float(mean[worst]), sd=float(sd[worst])
    )
    if not has_spec or values.sums.lots[worst] < FEWEST_LOTS or (sd <= _rounding(mean)).all():
        return index

    value = float(indices[worst])
    margin = _margin(values[:, np.array([worst])], spec, term)
    if margin is None:
        return replace(index, value=value)
    # The worst of many sites may only be the unluckiest, so the upper end has Bonferroni's correction.
    widening = NormalDist().inv_cdf(_BEYOND_RANGE / index.sites) / NormalDist().inv_cdf(_BEYOND_RANGE)
    return replace(index, value=value, lower=value - margin, upper=value + widening * margin)


def _without_scarce_errors(values: Values) -> Values:
    """Drop the errors of sites that were measured in few lots: the expected errors stand there."""
    has_enough = values.errors.lots >= FEWEST_LOTS
    return replace(values, errors=replace(values.errors, count=values.errors.count * has_enough))


def _margin(site: Values, spec: Spec, term: Term) -> float | None:
    """Give half the width of one site's range, by leaving out whole lots. None if no result checks u."""
    if site.error_variance.any() and not site.errors.count.any():
        return None
    site = site[site.sums.count[:, 0] > 0]

    def index_of(is_kept: Bools) -> float:
        return float(spec.index(*site[is_kept].mean_and_sd(term))[0])

    return margin_of(index_of, np.arange(len(site.error_variance)))


def margin_of(figure: Callable[[Bools], float], lot: Ints) -> float:
    """Give half the width of a figure's 90% confidence range, by a block jackknife; NaN with too few lots.

    `figure` takes the rows to keep, and `lot` rises with time.
    """
    from scipy.special import stdtrit  # slow to import, and `score` does not need it

    names, number = np.unique(lot, return_inverse=True)
    if len(names) < _FEWEST_JACKKNIFE_LOTS:
        return float("nan")
    blocks = min(len(names), _MOST_BLOCKS)
    block = number * blocks // len(names)
    without = np.array([figure(block != each) for each in range(blocks)])
    return float(stdtrit(blocks - 1, 1 - _BEYOND_RANGE) * np.sqrt((blocks - 1) * without.var()))


def control_limits(
    lots: Subgroups, is_steady: Bools, added: Floats, floor: float | None
) -> tuple[Floats, Floats, Floats]:
    """Give each lot a centre line and the limits of an individuals chart, corrected for its number of wafers.

    `lots` has one column, of wafers' means. The limits come from the steady ones. `added` is (lots,): the
    variance that a lot's mean has from sites that were not measured.
    """
    steady = lots[is_steady]
    spread = _spread_of(steady)
    excess_share = 1 / lots.count[:, 0] - spread.step_share

    # A large lot's variance is a difference of two estimates, which chance can bring near zero. So only
    # that part of the within-lot variance is taken off which is there by one standard error.
    step_freedom = _STEP_FREEDOM * (len(steady.count) - 1)
    within_freedom = max((steady.count - 1).sum(), 1)
    log_error = np.sqrt(2 / step_freedom + 2 / within_freedom)
    sure_within = np.minimum(spread.within, spread.of_steps / spread.step_share) * np.exp(-log_error)
    variance = spread.of_steps + excess_share * np.where(excess_share > 0, spread.within, sure_within)

    variance += np.maximum(added - np.median(added[is_steady]), 0)  # the usual part is in the steps
    variance += _rounding(spread.mean) ** 2
    centre = np.full(len(variance), np.average(steady.mean[:, 0], weights=1 / variance[is_steady]))
    sd = np.sqrt(variance)
    lower = centre - 3 * sd
    upper = centre + reach_above(centre, sd, floor)
    return centre, lower.clip(floor, np.inf), upper.clip(floor, np.inf)


def share_limits(shares: Floats, wafers: Floats) -> tuple[float, Floats]:
    """Give a p chart's centre line and upper limits: binomial ones, widened as in Laney's p' chart."""
    from scipy.special import bdtrik  # slow to import, and only a class needs it

    centre = float(shares @ wafers / max(wafers.sum(), 1))
    if not 0 < centre < 1:
        return centre, np.full(len(shares), centre)
    scores = (shares - centre) / np.sqrt(centre * (1 - centre) / wafers)
    dispersion = 1.0
    if len(scores) > _FEWEST_PERIODS:  # by the median, since a bad period must not widen its own limit
        dispersion = (np.median(np.abs(np.diff(scores))) / _MEDIAN_RANGE) ** 2
    independent = wafers / np.clip(dispersion, 1, wafers)  # wafers of a lot fail together
    most = np.ceil(bdtrik(1 - _TAIL, independent, centre))
    return centre, np.minimum(most / independent, 1)
