"""From the errors on unseen lots to a model's trackers, their regions and the tail that they start from."""

from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np
import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.method import Floats
from hcm_monitor.method.intervals import fit_intervals
from hcm_monitor.method.metrics import site_mean, site_rms
from hcm_monitor.method.tracking.estimate import Band, Evidence
from hcm_monitor.method.tracking.patterns import band_patterns, modes_of
from hcm_monitor.model.evidence import evidence_of, places_of, site_positions
from hcm_monitor.model.model import Model
from hcm_monitor.model.outputs import evidence_table, region_series
from hcm_monitor.model.trackers import REGION_DIRECTIONS, Tracker, Tracking, variance_outside
from hcm_monitor.table.columns import FRESH, columns_of
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.training.folds import has_times
from hcm_monitor.training.lessons import leading_components
from hcm_monitor.training.tracker.replays import Planner
from hcm_monitor.training.tracker.sizes import fit_covariance
from hcm_monitor.training.tracker.slopes import Scored, fit_tracked_head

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
