"""Fit a model's trackers to its errors on held-out lots.

The covariance of the errors is fitted by their likelihood. The training lots are then replayed, each knowing
only some of the measurements, so that u and the intervals are honest however metrology arrives.
"""

import math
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
from hcm_monitor.stats.conformal import Intervals, fit_intervals, lot_maxima
from hcm_monitor.stats.covariance import (
    CONTEXTS,
    LINE,
    REGION,
    Covariance,
    NeighbourFinder,
    Pairs,
    Places,
    modes_of,
    pattern_groups,
)
from hcm_monitor.stats.drift import (
    LEAST_HEADROOM,
    USUAL_SLOPES,
    Estimate,
    Evidence,
    HeadFeatures,
    PatternGroup,
    estimate,
    head_features,
)
from hcm_monitor.stats.metrics import site_mean, site_rms
from hcm_monitor.table.columns import FRESH, columns_of
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.training.folds import has_times, leading_components
from hcm_monitor.wafers import Wafers

_REGION_SPREAD = 1.5  # the RMS distance between two wafers
_MOST_FOR_REGIONS = 5000  # wafers
_DRIFTING = 0.25  # the share of the variance that lots have in common, from which a line drifts
_TAIL_WAFERS = 5000
_TAIL_VALUES = 500_000

_TIME_SCALES = 7
_BLOCK = 64  # wafers
_BLOCKS_EACH = 12
_THINNINGS = (1, 3, 9, 27)  # a block takes one wafer in so many, so that some see the long time scales
_ROUNDS = 25
_FREEDOM = 4  # degrees of a t distribution: one block may be far noisier than another
_LARGEST_MODE = 5  # standard deviations
_NEGLIGIBLE = 0.01  # of a wafer's own variance
_LEAST_NOISE = 1e-4  # keeps the matrices invertible

_SHARES = (0.05, 0.2, 0.2, 0.7)  # of the wafers that are measured in a replay; a fifth is the commonest
_REPLAYED_LOTS = 60
_QUOTED_LOTS = 200  # in the replay that gives the tracked error
_MOST_OF_LOT = 12  # wafers
_USUAL_DELAY = 0.7  # days

_RIDGE = 0.01  # towards the usual slopes
_U_FLOOR = 0.25  # of the median u
_LARGEST_ERROR = 10  # times the usual error: one wafer must not set a slope
_MOST_SITES = 16
_SMOOTHING = 0.05  # of the quantile's loss, in logs
_QUANTILE_WEIGHT = 4  # makes that loss about as steep as u's, so that one ridge suits both
_HIGH_LOTS = 0.98  # about where one score's limit lies, when several share the usual percentile
_TINY = 1e-9

Loss = Callable[[Floats], tuple[Floats, Floats]]  # from log factors to each wafer's loss and its slope


def with_tracking(
    model: Model, wafers: Wafers, held_out: pl.DataFrame, features: Floats, metric: Floats
) -> tuple[Model, pl.DataFrame]:
    """Add the trackers to the model, and their errors to `held_out`. `metric` weighs the features."""
    directions = _region_directions(features, metric)
    table = held_out.with_columns(region_series(features @ directions), pl.lit(True).alias(FRESH))
    levels = model.encoder.levels(wafers)
    trackers = {}
    for name, target in model.targets.items():
        if not target.classes:
            view = MeasurementView(table, model.profile, name)
            trackers[name], error = _fit_tracker(_as_evidence(view, target.centre(levels)))
            held_out = held_out.with_columns(pl.Series(view.columns.tracked_error, error, nan_to_null=True))

    tracking = Tracking(trackers, directions, tail=pl.DataFrame())
    drifting = [name for name, each in trackers.items() if _drifts(each.bands) and has_times(wafers.ids)]
    tail = _tail(replace(model, tracking=tracking), wafers, held_out, drifting)
    return replace(model, tracking=replace(tracking, tail=tail)), held_out


def _region_directions(features: Floats, metric: Floats) -> Floats:
    some = features[:: 1 + len(features) // _MOST_FOR_REGIONS] * metric
    centred = some - some.mean(0)
    leading = leading_components(centred, REGION_DIRECTIONS)
    distance = np.sqrt(2 * (centred @ leading).var(0).sum())
    directions = metric[:, None] * leading * _REGION_SPREAD / max(distance, 1e-9)
    return np.pad(directions, [(0, 0), (0, REGION_DIRECTIONS - leading.shape[1])]).astype(np.float32)


def _as_evidence(view: MeasurementView, centre: Floats) -> MeasurementView:
    """Copy the network's scores to the names that a table of evidence has for them."""
    columns = view.columns
    raw = [pl.col(ours).alias(name) for ours, name in zip(columns.pred, columns.raw_pred, strict=True)]
    level = pl.Series(columns.level, site_mean(view.predicted - centre))
    table = view.table.with_columns(*raw, level, pl.col(columns.sigma).alias(columns.raw_sigma))
    return replace(view, table=table)


def _drifts(bands: list[PatternGroup]) -> bool:
    lasting = sum(band.variance * band.covariance.lasting_share for band in bands)
    return lasting > _DRIFTING * sum(band.variance for band in bands)


def _tail(model: Model, wafers: Wafers, held_out: pl.DataFrame, drifting: list[str]) -> pl.DataFrame:
    """Make evidence of the last training wafers. Only a measurement that drifts gains from it."""
    profile = model.profile
    is_measured = pl.any_horizontal(False, *(columns_of(profile, name).has_baseline for name in drifting))
    timed = held_out.with_row_index("row").filter(is_measured).drop_nulls("time").sort("time", "row")
    most = min(_TAIL_WAFERS, _TAIL_VALUES // len(profile.all_targets()))
    table = evidence_table(model, wafers.take(timed["row"].tail(most).to_numpy().astype(np.intp)), profile)
    steady = [columns_of(profile, name) for name in profile.measurements if name not in drifting]
    blanks = [table[site].clear(table.height) for columns in steady for site in columns.measured]
    return table.with_columns(*blanks, pl.lit(False).alias(FRESH))


@dataclass(frozen=True)
class _Replay:
    """Some training lots again, with only a share of the measurements, and those only up to some time."""

    rows: Ints  # of the evidence: the wafers to predict
    known: Ints  # those that count as measured
    until: Floats  # for each of `rows`
    is_late: bool  # a lot's own results come after its prediction

    def run(self, bands: list[PatternGroup], rest: float, every: Evidence) -> Estimate:
        known = Evidence(every.places.take(self.known), every.errors[self.known], every.is_fresh[self.known])
        wafers = every.places.take(self.rows)
        return estimate(bands, rest, wafers, known, NeighbourFinder(wafers, self.until))


def _plan(places: Places, share: float, lots: int, delay: float | None, rng: np.random.Generator) -> _Replay:
    """Draw a replay. `delay` is in days: 0 for results that are in by the night's run, None for any late."""
    rows = []
    until = []
    for lot in rng.permutation(np.unique(places.lot))[:lots]:
        own = np.flatnonzero(places.lot == lot)
        rows.append(rng.permutation(own)[:_MOST_OF_LOT])
        if delay is None:
            time = places.time[own[0]] - rng.exponential(_USUAL_DELAY)
        elif delay:
            time = places.time[own[-1]] - delay
        else:
            time = places.time[own[-1]] + rng.random()
        until.append(np.full(len(rows[-1]), time))
    known = np.flatnonzero(rng.random(len(places)) < share)
    return _Replay(np.concatenate(rows), known, np.concatenate(until), is_late=delay != 0)


def _fit_tracker(every_wafer: MeasurementView) -> tuple[Tracker, Floats]:
    """Fit one tracker, and give its error on some lots if metrology comes as the profile expects."""
    profile = every_wafer.profile
    places = places_of(every_wafer.table, profile)
    rows = np.flatnonzero(~np.isnan(every_wafer.baseline))  # measured, and no outlier
    rows = rows[np.argsort(places.time[rows], kind="stable")]
    view = replace(every_wafer, table=every_wafer.table[rows, :])
    intervals = fit_intervals(view.residual, view.sigma, profile.calibration.coverage)
    evidence = evidence_of(places.take(rows), view, intervals, view.raw_residual)
    places = evidence.places

    rng = np.random.default_rng(profile.training.seed)
    measured_share = len(view) / len(every_wafer)
    replays = []
    for delay in (0, None) if np.ptp(places.time) else (0,):
        replays += [_plan(places, share / measured_share, _REPLAYED_LOTS, delay, rng) for share in _SHARES]

    bands = []
    for patterns in pattern_groups(evidence.errors, site_positions(view)):
        bands.append(PatternGroup(patterns, fit_covariance(places, modes_of(patterns, evidence.errors), rng)))
    if _drifts(bands):  # the wafers' level is then also tracked with the network left out
        departures = modes_of(bands[0].patterns, evidence.errors) + bands[0].levels(places)
        covariance = fit_covariance(replace(places, level=np.zeros(len(places))), departures, rng)
        bands[0] = replace(bands[0], without_network=covariance)
    tracker = _with_slopes(bands, view, intervals, evidence, replays)

    expected = profile.earlier_metrology
    days = expected.delay / timedelta(days=1)
    stated = _plan(places, expected.share / measured_share, _QUOTED_LOTS, days, rng)
    shift = intervals.typical_sigma * stated.run(bands, tracker.rest, evidence).shift
    error = np.full(len(every_wafer), np.nan)
    error[rows[stated.rows]] = site_rms(view.residual[stated.rows] - shift)
    return tracker, error


def fit_covariance(places: Places, modes: Floats, rng: np.random.Generator) -> Covariance:
    """Fit the size of each kernel term at each time scale to `modes`: (wafers, modes), oldest first."""
    gaps = np.diff(np.unique(places.time))  # the scales run from the usual gap to the whole period
    scales = np.geomspace(np.median(gaps), gaps.sum(), _TIME_SCALES) if len(gaps) else np.ones(1)
    rows = _blocks(len(places), rng)
    blocks = places.take(rows)
    variance = max(float(np.mean(modes**2)), _LEAST_NOISE)
    errors = (modes / np.sqrt(variance)).clip(-_LARGEST_MODE, _LARGEST_MODE)[rows]
    count, size = rows.shape
    shape = (count, size, size)
    pairs = Pairs(blocks, blocks)
    fades = pairs.fades(scales).reshape(len(scales), -1)
    terms = range(CONTEXTS + places.shared.shape[1])
    close = np.array([np.broadcast_to(pairs.closeness(term), shape).ravel() for term in terms])
    own = np.array([np.ones(rows.shape), blocks.noise**2])
    diagonal = (slice(None), np.arange(size), np.arange(size))

    strengths = close.reshape(-1, *shape).diagonal(0, 2, 3).mean((1, 2))[:, None]  # of each term, at size 1

    sizes = (strengths > 0) / strengths.clip(1e-9) * np.full(len(fades), 0.5 / len(close) / len(fades))
    noise = np.full(2, 0.25)
    for _ in range(_ROUNDS):
        matrices = np.einsum("te,te->e", sizes.astype(np.float32) @ fades, close).reshape(shape).astype(float)
        matrices[diagonal] += np.tensordot(noise, own, 1) + _LEAST_NOISE
        expected = np.linalg.inv(matrices)
        pull = expected @ errors
        weight = (_FREEDOM + size) / (_FREEDOM + (pull * errors).mean(2).sum(1))
        seen = weight[:, None, None] * (pull @ pull.mT) / modes.shape[1]
        # Each size grows by how much more of its pattern is seen than expected.
        more, less = ((close * each.astype(np.float32).ravel()) @ fades.T for each in (seen, expected))
        sizes *= (more.clip(0) / less.clip(1e-9)).clip(0.1, 3)
        noise *= np.tensordot(own, seen[diagonal]) / np.tensordot(own, expected[diagonal])
    sizes[strengths * sizes < _NEGLIGIBLE * noise.sum() / len(fades)] = 0
    # Training cannot show a drift that outlasts it. That is taken to be as large as all that it did show.
    sizes[LINE, -1] += sizes[[LINE, REGION]].sum() + sizes[CONTEXTS:][: places.contexts.shape[1]].sum()
    return Covariance(scales, variance * sizes, variance * (noise + _LEAST_NOISE))


def _blocks(wafers: int, rng: np.random.Generator) -> Ints:
    """Draw (blocks, wafers) rows from stretches of several lengths, spread evenly over the period."""
    size = min(_BLOCK, wafers)
    blocks = []
    for thinning in _THINNINGS:
        span = min(size * thinning, wafers)
        for start in np.linspace(0, wafers - span, min(_BLOCKS_EACH, math.ceil(wafers / size))).astype(int):
            blocks.append(start + np.sort(rng.permutation(span)[:size]))
    return np.array(blocks)


def _with_slopes(
    bands: list[PatternGroup],
    view: MeasurementView,
    intervals: Intervals,
    evidence: Evidence,
    replays: list[_Replay],
) -> Tracker:
    """Complete a tracker, by fitting to the replays how its estimates change u and the intervals."""
    places = evidence.places
    rest = variance_outside(bands, evidence.errors)
    estimates = [replay.run(bands, rest, evidence) for replay in replays]
    rows = np.concatenate([replay.rows for replay in replays])
    each = [head_features(found, places.noise[r.rows]) for r, found in zip(replays, estimates, strict=True)]
    features = HeadFeatures(
        np.vstack([one.values for one in each]), np.concatenate([one.sure for one in each])
    )
    untracked = evidence.errors[rows]
    tracked = untracked - np.vstack([found.shift for found in estimates])

    u = np.maximum(view.u, _U_FLOOR * np.median(view.u) + _TINY)[rows]
    u_slopes = _slopes(features, _mean_loss(site_rms(tracked) / u, site_rms(untracked) / u))

    sites = slice(None, None, 1 + tracked.shape[1] // _MOST_SITES)
    half_width = places.noise[rows, None] * intervals.site_factors[sites] + _TINY
    with_tracker, without = (np.abs(errors[:, sites]) / half_width for errors in (tracked, untracked))
    width_slopes = _slopes(features, _quantile_loss(with_tracker, without, view.profile.calibration.coverage))

    sizes = [len(replay.rows) for replay in replays]
    is_late = np.repeat([replay.is_late for replay in replays], sizes)
    which_replay = np.repeat(np.arange(len(replays)), sizes)
    lot = np.unique([which_replay, places.lot[rows]], axis=1, return_inverse=True)[1]
    both = np.column_stack([u * features.factor(u_slopes), u])
    headroom = LEAST_HEADROOM
    for late in np.unique(is_late):
        worst = lot_maxima(both[is_late == late], lot[is_late == late])
        high_tracked, high_untracked = np.nanquantile(worst, _HIGH_LOTS, axis=0)
        headroom = max(headroom, float(high_tracked / high_untracked))
    return Tracker(bands, rest, u_slopes, width_slopes, headroom)


def _mean_loss(tracked: Floats, untracked: Floats) -> Loss:
    """Make a loss that is least where the factor is the mean of `tracked` over that of `untracked`."""
    largest = _LARGEST_ERROR * np.median(untracked) + _TINY
    ratio = tracked.clip(max=largest) / (untracked.clip(max=largest).mean() + _TINY)

    def loss(log_factor: Floats) -> tuple[Floats, Floats]:
        left = ratio * np.exp(-log_factor.clip(-20))
        return left + log_factor, 1 - left

    return loss


def _quantile_loss(tracked: Floats, untracked: Floats, coverage: float) -> Loss:
    """Do the same for a quantile. Both are (wafers, sites)."""
    log_ratio = np.log(tracked + _TINY) - np.log(np.quantile(untracked, coverage) + _TINY)

    def loss(log_factor: Floats) -> tuple[Floats, Floats]:
        over = (log_ratio - log_factor[:, None]) / _SMOOTHING
        value = _SMOOTHING * np.logaddexp(0, over).mean(1) + (1 - coverage) * log_factor
        return _QUANTILE_WEIGHT * value, _QUANTILE_WEIGHT * (1 - coverage - expit(over).mean(1))

    return loss


def _slopes(features: HeadFeatures, loss: Loss) -> Floats:
    def total(slopes: Floats) -> tuple[float, Floats]:
        values, gradients = loss(features.log_factor(slopes))
        away = slopes - USUAL_SLOPES
        value = values.mean() + _RIDGE * away @ away
        return float(value), gradients @ features.values / len(values) + 2 * _RIDGE * away

    return np.asarray(minimize(total, USUAL_SLOPES, jac=True, method="L-BFGS-B").x)
