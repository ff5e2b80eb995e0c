"""From the errors on unseen lots to a model's trackers, their regions and the tail that they start from.

Training lots again, each knowing only a share of the measurements, and those only up to some time.

Fit the tracker's covariance to errors on unseen lots, by their likelihood in blocks of time.

Fit the tracked head to replays, so that u and the intervals are honest however metrology arrives.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np
import polars as pl
from scipy.optimize import minimize
from scipy.special import expit

from hcm_monitor.model.model import REGION_DIRECTIONS, Model, Tracker, Tracking, variance_outside
from hcm_monitor.model.outputs import evidence_of, evidence_table, places_of, region_series, site_positions
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.stats.conformal import fit_intervals, lot_maxima
from hcm_monitor.stats.covariance import (
    CONTEXTS,
    LINE,
    REGION,
    Covariance,
    Pairs,
    Places,
    band_patterns,
    modes_of,
)
from hcm_monitor.stats.drift import (
    LEAST_HEADROOM,
    USUAL_SLOPES,
    Band,
    Clues,
    Estimate,
    Evidence,
    TrackedHead,
    clues_of,
    estimate,
)
from hcm_monitor.stats.metrics import site_mean, site_rms
from hcm_monitor.stats.neighbours import Finder
from hcm_monitor.table.columns import FRESH, columns_of
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.training.folds import has_times, leading_components
from hcm_monitor.wafers import Wafers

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


_PACES = 7
_BLOCK = 64  # wafers
_BLOCKS_EACH = 12
_THINNINGS = (1, 3, 9, 27)  # a block takes one wafer in so many, so that some see the slow paces
_ROUNDS = 25
_TAIL = 4  # degrees of freedom: one block may be far noisier than another
_WILDEST = 5  # standard deviations
_NEGLIGIBLE = 0.01  # of a wafer's own variance
_LEAST_NOISE = 1e-4  # keeps the matrices invertible


def time_scales(time: Floats) -> Floats:
    """From the usual gap between two wafers to the whole period. `time` is sorted."""
    gaps = np.diff(np.unique(time))
    if not len(gaps):
        return np.ones(1)
    return np.geomspace(np.median(gaps), gaps.sum(), _PACES)


def fit_covariance(places: Places, modes: Floats, rng: np.random.Generator) -> Covariance:
    """`modes` is (wafers, modes), oldest first."""
    scales = time_scales(places.time)
    rows = _blocks(len(places), rng)
    blocks = places.take(rows)
    variance = max(float(np.mean(modes**2)), _LEAST_NOISE)
    errors = (modes / np.sqrt(variance)).clip(-_WILDEST, _WILDEST)[rows]
    count, size = rows.shape
    shape = (count, size, size)
    pairs = Pairs(blocks, blocks)
    fades = pairs.fades(scales).reshape(len(scales), -1)
    ties = range(CONTEXTS + places.contexts.shape[1])
    close = np.array([np.broadcast_to(pairs.closeness(tie), shape).ravel() for tie in ties])
    own = np.array([np.ones(rows.shape), blocks.noise**2])
    diagonal = (slice(None), np.arange(size), np.arange(size))

    strengths = close.reshape(-1, *shape).diagonal(0, 2, 3).mean((1, 2))[:, None]  # of each tie, at size 1

    sizes = (strengths > 0) / strengths.clip(1e-9) * np.full(len(fades), 0.5 / len(close) / len(fades))
    noise = np.full(2, 0.25)
    for _ in range(_ROUNDS):
        matrices = np.einsum("te,te->e", sizes.astype(np.float32) @ fades, close).reshape(shape).astype(float)
        matrices[diagonal] += np.tensordot(noise, own, 1) + _LEAST_NOISE
        expected = np.linalg.inv(matrices)
        pull = expected @ errors
        weight = (_TAIL + size) / (_TAIL + (pull * errors).mean(2).sum(1))
        seen = weight[:, None, None] * (pull @ pull.mT) / modes.shape[1]
        # Each size grows by how much more of its pattern is seen than expected.
        more, less = ((close * each.astype(np.float32).ravel()) @ fades.T for each in (seen, expected))
        sizes *= (more.clip(0) / less.clip(1e-9)).clip(0.1, 3)
        noise *= np.tensordot(own, seen[diagonal]) / np.tensordot(own, expected[diagonal])
    sizes[strengths * sizes < _NEGLIGIBLE * noise.sum() / len(fades)] = 0
    # Training cannot show a drift that outlasts it. That is taken to be as large as all that it did show.
    sizes[LINE, -1] += sizes[[LINE, REGION]].sum() + sizes[CONTEXTS:].sum()
    return Covariance(scales, variance * sizes, variance * (noise + _LEAST_NOISE))


def _blocks(wafers: int, rng: np.random.Generator) -> Ints:
    """(blocks, wafers): rows from stretches of several lengths, spread evenly over the period."""
    size = min(_BLOCK, wafers)
    blocks = []
    for thinning in _THINNINGS:
        span = min(size * thinning, wafers)
        for start in np.linspace(0, wafers - span, min(_BLOCKS_EACH, -(-wafers // size))).astype(int):
            blocks.append(start + np.sort(rng.permutation(span)[:size]))
    return np.array(blocks)


_RIDGE = 0.01  # towards the usual slopes
_U_FLOOR = 0.25  # of the median u
_LARGEST_ERROR = 10  # times the usual error: one wafer must not set a slope
_MOST_SITES = 16
_SMOOTHING = 0.05  # of the quantile's loss, in logs
_QUANTILE_WEIGHT = 4  # makes that loss about as steep as u's, so that one ridge suits both
_HIGH_LOTS = 0.98  # about where one score's limit lies, when several share the usual percentile
_TINY = 1e-9

Loss = Callable[[Floats], tuple[Floats, Floats]]  # from log factors to each wafer's loss and its slope


@dataclass(frozen=True)
class Scored:
    """The measured wafers of training, out of sample."""

    evidence: Evidence
    u: Floats
    half_width: Floats  # (wafers, sites) in typical sigmas
    coverage: float


def fit_tracked_head(scored: Scored, replays: list[Replay], estimates: list[Estimate]) -> TrackedHead:
    places = scored.evidence.places
    rows = np.concatenate([replay.rows for replay in replays])
    each = [clues_of(found, places.noise[r.rows]) for r, found in zip(replays, estimates, strict=True)]
    clues = Clues(np.vstack([one.values for one in each]), np.concatenate([one.sure for one in each]))
    frozen = scored.evidence.errors[rows]
    tracked = frozen - np.vstack([found.shift for found in estimates])

    u = np.maximum(scored.u, _U_FLOOR * np.median(scored.u) + _TINY)[rows]
    u_slopes = _slopes(clues, _mean_loss(site_rms(tracked) / u, site_rms(frozen) / u))

    sites = slice(None, None, 1 + frozen.shape[1] // _MOST_SITES)
    half_width = scored.half_width[rows, sites] + _TINY
    ratios = [np.abs(errors[:, sites]) / half_width for errors in (tracked, frozen)]
    width_slopes = _slopes(clues, _quantile_loss(ratios[0], ratios[1], scored.coverage))

    sizes = [len(replay.rows) for replay in replays]
    is_late = np.repeat([replay.is_late for replay in replays], sizes)
    which_replay = np.repeat(np.arange(len(replays)), sizes)
    lot = np.unique([which_replay, places.lot[rows]], axis=1, return_inverse=True)[1]
    both = np.column_stack([u * clues.factor(u_slopes), u])
    highs = [
        np.nanquantile(lot_maxima(both[is_late == late], lot[is_late == late]), _HIGH_LOTS, axis=0)
        for late in np.unique(is_late)
    ]
    return TrackedHead(
        u_slopes, width_slopes, headroom=max(LEAST_HEADROOM, *(float(a / b) for a, b in highs))
    )


def _mean_loss(tracked: Floats, frozen: Floats) -> Loss:
    """Least where the factor is the mean of `tracked`, in units in which that of `frozen` is 1."""
    wildest = _LARGEST_ERROR * np.median(frozen) + _TINY
    ratio = tracked.clip(max=wildest) / (frozen.clip(max=wildest).mean() + _TINY)

    def loss(log_factor: Floats) -> tuple[Floats, Floats]:
        left = ratio * np.exp(-log_factor.clip(-20))
        return left + log_factor, 1 - left

    return loss


def _quantile_loss(tracked: Floats, frozen: Floats, coverage: float) -> Loss:
    """The same for a quantile. Both are (wafers, sites)."""
    log_ratio = np.log(tracked + _TINY) - np.log(np.quantile(frozen, coverage) + _TINY)

    def loss(log_factor: Floats) -> tuple[Floats, Floats]:
        over = (log_ratio - log_factor[:, None]) / _SMOOTHING
        value = _SMOOTHING * np.logaddexp(0, over).mean(1) + (1 - coverage) * log_factor
        return _QUANTILE_WEIGHT * value, _QUANTILE_WEIGHT * (1 - coverage - expit(over).mean(1))

    return loss


def _slopes(clues: Clues, loss: Loss) -> Floats:
    def total(slopes: Floats) -> tuple[float, Floats]:
        values, gradients = loss(clues.log_factor(slopes))
        away = slopes - USUAL_SLOPES
        value = values.mean() + _RIDGE * away @ away
        return float(value), gradients @ clues.values / len(values) + 2 * _RIDGE * away

    return np.asarray(minimize(total, USUAL_SLOPES, jac=True, method="L-BFGS-B").x)


_REGION_SPREAD = 1.5  # the RMS distance between two wafers
_MOST_FOR_REGIONS = 5000  # wafers
_DRIFTING = 0.25  # the share of the variance that lots have in common, from which a line drifts
_QUOTED_LOTS = 200
_TAIL_WAFERS = 5000
_TAIL_CELLS = 500_000


@dataclass(frozen=True)
class _Fitted:
    tracker: Tracker
    drifts: bool
    tracked_error: pl.Series  # on the lots that were replayed as the profile expects metrology


def with_tracking(
    model: Model, wafers: Wafers, unseen: pl.DataFrame, features: Floats, metric: Floats
) -> tuple[Model, pl.DataFrame]:
    """The model with its trackers, and `unseen` with the tracked errors. `metric` weighs the features."""
    directions = _directions(features, metric)
    table = unseen.with_columns(region_series(features @ directions), pl.lit(True).alias(FRESH))
    levels = model.encoder.levels(wafers)
    fitted = {}
    for name, target in model.targets.items():
        if not target.classes:
            view = MeasurementView(table, model.profile, name)
            fitted[name] = _fit(_as_raw(view, target.centre(levels)))

    tracking = Tracking({name: each.tracker for name, each in fitted.items()}, directions, pl.DataFrame())
    drifting = [name for name, each in fitted.items() if each.drifts and has_times(wafers.ids)]
    tail = _tail(replace(model, tracking=tracking), wafers, unseen, drifting)
    unseen = unseen.with_columns(each.tracked_error for each in fitted.values())
    return replace(model, tracking=replace(tracking, tail=tail)), unseen


def _directions(features: Floats, metric: Floats) -> Floats:
    weighed = features[:: 1 + len(features) // _MOST_FOR_REGIONS] * metric
    weighed -= weighed.mean(0)
    leading = leading_components(weighed, REGION_DIRECTIONS)
    distance = np.sqrt(2 * (weighed @ leading).var(0).sum())
    directions = metric[:, None] * leading * _REGION_SPREAD / max(distance, 1e-9)
    return np.pad(directions, [(0, 0), (0, REGION_DIRECTIONS - leading.shape[1])]).astype(np.float32)


def _as_raw(unseen: MeasurementView, centre: Floats) -> MeasurementView:
    """With the network's scores under the names that a table of evidence has for them."""
    columns = unseen.columns
    raw = [pl.col(ours).alias(name) for ours, name in zip(columns.pred, columns.raw_pred, strict=True)]
    level = pl.Series(columns.level, site_mean(unseen.predicted - centre))
    table = unseen.table.with_columns(*raw, level, pl.col(columns.sigma).alias(columns.raw_sigma))
    return replace(unseen, table=table)


def _fit(every_wafer: MeasurementView) -> _Fitted:
    profile = every_wafer.profile
    places = places_of(every_wafer.table, profile)
    rows = np.flatnonzero(~np.isnan(every_wafer.baseline))  # measured, and not wild
    rows = rows[np.argsort(places.time[rows], kind="stable")]
    view = replace(every_wafer, table=every_wafer.table[rows, :])
    intervals = fit_intervals(view.residual, view.sigma, profile.calibration.coverage)
    evidence = evidence_of(places.take(rows), view, intervals, view.raw_residual)

    rng = np.random.default_rng(profile.training.seed)
    planner = Planner(evidence, len(view) / len(every_wafer), rng)
    replays = planner.varied()
    bands = _bands(evidence, site_positions(view), rng)
    lasting = sum(band.variance * band.covariance.lasting_share for band in bands)
    drifts = lasting > _DRIFTING * sum(band.variance for band in bands)
    if drifts:
        bands[0] = _with_second_opinion(bands[0], evidence, rng)
    rest = variance_outside(bands, evidence.errors)

    half_width = evidence.places.noise[:, None] * intervals.site_factors
    scored = Scored(evidence, view.u, half_width, profile.calibration.coverage)
    head = fit_tracked_head(scored, replays, [replay.run(bands, rest, evidence) for replay in replays])

    expected = profile.earlier_metrology
    stated = planner.as_stated(expected.share, expected.delay / timedelta(days=1), _QUOTED_LOTS)
    shift = intervals.typical_sigma * stated.run(bands, rest, evidence).shift
    error = np.full(len(every_wafer), np.nan)
    error[rows[stated.rows]] = site_rms(view.residual[stated.rows] - shift)
    tracked_error = pl.Series(view.columns.tracked_error, error, nan_to_null=True)
    return _Fitted(Tracker(bands, rest, head), drifts, tracked_error)


def _bands(evidence: Evidence, positions: Floats | None, rng: np.random.Generator) -> list[Band]:
    bands = []
    for patterns in band_patterns(evidence.errors, positions):
        modes = modes_of(patterns, evidence.errors)
        bands.append(Band(patterns, fit_covariance(evidence.places, modes, rng)))
    return bands


def _with_second_opinion(level: Band, evidence: Evidence, rng: np.random.Generator) -> Band:
    places = evidence.places
    departures = modes_of(level.patterns, evidence.errors) + level.levels(places)
    covariance = fit_covariance(replace(places, level=np.zeros(len(places))), departures, rng)
    return replace(level, without_network=covariance)


def _tail(model: Model, wafers: Wafers, unseen: pl.DataFrame, drifting: list[str]) -> pl.DataFrame:
    """Only a measurement that drifts gains from the end of training, so the others' values are left out."""
    profile = model.profile
    is_measured = pl.any_horizontal(False, *(columns_of(profile, name).has_baseline for name in drifting))
    timed = unseen.with_row_index("row").filter(is_measured).drop_nulls("time").sort("time", "row")
    most = min(_TAIL_WAFERS, _TAIL_CELLS // len(profile.all_targets()))
    table = evidence_table(model, wafers.take(timed["row"].tail(most).to_numpy().astype(np.intp)), profile)
    steady = [columns_of(profile, name) for name in profile.measurements if name not in drifting]
    blanks = [table[site].clear(table.height) for columns in steady for site in columns.measured]
    return table.with_columns(*blanks, pl.lit(False).alias(FRESH))
