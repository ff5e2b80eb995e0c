"""From the network's own scores to those that are issued: calibrated, and moved by what has been measured."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.calibration.record import CalibratedModel, Calibration, thresholds
from hcm_monitor.model.model import Followed, Model, Tracker, usual_tracker
from hcm_monitor.model.outputs import (
    evidence_of,
    evidence_table,
    places_of,
    scaled_errors,
    site_positions,
    sound_residuals,
    with_scores,
)
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.profile import ColumnOrigin, Profile
from hcm_monitor.readers.frames import with_series
from hcm_monitor.scoring.state import PASS
from hcm_monitor.stats import Floats
from hcm_monitor.stats.covariance import Places
from hcm_monitor.stats.drift import Evidence
from hcm_monitor.stats.neighbours import Finder, horizon
from hcm_monitor.table.columns import (
    FRESH,
    REGION,
    RESULT_RUN,
    SHARED,
    context_columns,
    each_measurement,
    site_series,
)
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY, empty_part

_ROUNDING = 1e-6  # must not flag the very wafer that set a limit


def trackers_in_use(calibrated: CalibratedModel, has_history: bool) -> dict[str, Tracker]:
    """A wrapped prediction, and a model that learned no tracker, are tracked only with a history."""
    saved = calibrated.saved
    calibration = calibrated.calibration
    model = saved.model
    if model.tracking is None:
        return _usual_trackers(saved, calibration) if has_history else {}
    return {
        name: tracker
        for name, tracker in model.tracking.trackers.items()
        if has_history
        or not isinstance(model.profile.measurements[model.head_behind(name)].origin, ColumnOrigin)
    }


def _usual_trackers(saved: SavedModel, calibration: Calibration) -> dict[str, Tracker]:
    profile = saved.model.profile
    unseen = saved.unseen()
    trackers = {}
    for name, limits in calibration.measurements.items():
        view = MeasurementView(unseen, profile, name).with_sound_labels()
        if not view.kind.is_class:
            errors = scaled_errors(view.residual, limits.intervals)
            trackers[name] = usual_tracker(errors, site_positions(view), len(profile.columns.context))
    return trackers


def all_evidence(model: CalibratedModel, window: pl.DataFrame, new: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """One row per pass, from training's tail, the window, and a run's own measured wafers."""
    saved = model.saved
    profile = model.profile
    none = evidence_table(saved.model, empty_part(profile).load(), profile)
    none = none.with_columns(pl.lit(None, pl.Int64).alias(RESULT_RUN))
    learned = saved.learned_results(PASS).unique().with_columns(pl.lit(False).alias(FRESH))
    window = window.select(*none.columns, "model").drop_nulls(each_measurement(profile)[0].raw_u)
    # Of the wafers that it took over, those that it has learned are in its tail.
    with_own_scores = window.filter(pl.col("model") != saved.id).join(learned, PASS, "semi", nulls_equal=True)
    window = window.drop("model").join(with_own_scores, PASS, "anti", nulls_equal=True, maintain_order="left")

    table = pl.concat([window, pl.concat([none, *new]).sort(KEY)])
    fresh = table.select(PASS).join(learned, PASS, "left", nulls_equal=True, maintain_order="left")
    table = table.with_columns(fresh[FRESH].fill_null(True))
    if saved.model.tracking:
        table = pl.concat([saved.model.tracking.tail, table], how="diagonal")
    identity = profile.columns.identity
    table = table.filter(pl.struct(*identity, "time").is_last_distinct())
    return _each_result_once(table, profile) if table.select(identity).is_duplicated().any() else table


def _each_result_once(table: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """A result with no date moves to a wafer's latest pass, and must not count for both."""
    measurements = each_measurement(profile)
    for columns in measurements:
        is_first = table.select(*profile.columns.identity, *columns.measured).hash_rows().is_first_distinct()
        table = table.with_columns(pl.when(is_first).then(pl.col(columns.measured)))
    return table.filter(pl.any_horizontal(columns.is_measured for columns in measurements))


@dataclass(frozen=True)
class DriftCorrector:
    model: Model
    calibration: Calibration
    trackers: dict[str, Tracker]
    evidence: pl.DataFrame  # see `model.evidence`; with the shifts of gauges, and accepted ones, taken out
    effects: AlertEffects

    def correct(self, table: pl.DataFrame) -> pl.DataFrame:
        """Adds every issued score and limit to the columns of `network_table`. All wafers are scored."""
        profile = self.calibration.profile
        followed = self._followed(table)
        accepted = self.effects.with_accepted_shifts(table)
        views = {name: MeasurementView(table, profile, name) for name in profile.measurements}
        moved = {name: followed.get(name) or Followed.untouched(table.height) for name in views}
        for name in views if accepted is not table else ():
            moved[name] = self._towards(MeasurementView(accepted, profile, name), views[name], moved[name])
        for name, figure in self.model.figures.items():
            sites = {source: self._prediction(views[source], moved[source]) for source in figure.sources}
            moved[name] = self._in_line_with(figure.of(sites), views[name], moved[name])
        series = [column for name, view in views.items() for column in self._issued(view, moved[name])]
        shared = np.mean([each.shared for each in followed.values()] or [np.zeros(table.height)], axis=0)
        return with_series(table, [*series, pl.Series(SHARED, shared)])

    def _followed(self, table: pl.DataFrame) -> dict[str, Followed]:
        if not self.trackers or table.is_empty():
            return {}
        profile = self.calibration.profile
        ids = ["lot", "wafer", "time", REGION, *context_columns(profile).values()]
        both = self.evidence[:, ids].vstack(table[:, ids])
        places = places_of(both, profile, self.effects.last_maintenance(both))
        measured, asking = map(places.take, np.split(np.arange(len(places)), [self.evidence.height]))
        finder = Finder(asking, horizon(asking, measured))
        followed = {}
        for name, tracker in self.trackers.items():
            intervals = self.calibration.measurements[name].intervals
            wafers = with_scores(asking, MeasurementView(table, profile, name), intervals)
            followed[name] = tracker.follow(wafers, self._evidence_of(name, measured), finder)
        return followed

    def _evidence_of(self, name: str, measured: Places) -> Evidence:
        known = MeasurementView(self.evidence, self.calibration.profile, name)
        if not len(known):
            return Evidence(measured, np.empty((0, len(known.sites))), np.empty(0, dtype=bool))
        intervals = self.calibration.measurements[name].intervals
        residual = sound_residuals(replace(known), self.model, intervals)  # a copy, whose arrays are let go
        return evidence_of(measured, known, intervals, residual)

    def _towards(self, accepted: MeasurementView, view: MeasurementView, followed: Followed) -> Followed:
        typical_sigma = self.calibration.measurements[view.name].intervals.typical_sigma
        shift = np.nan_to_num(accepted.raw_predicted - view.raw_predicted) / typical_sigma
        return replace(followed, shift=followed.shift + shift)

    def _prediction(self, view: MeasurementView, followed: Followed) -> Floats:
        intervals = self.calibration.measurements[view.name].intervals
        return view.floored(view.raw_predicted + intervals.typical_sigma * followed.shift)

    def _in_line_with(self, of_sites: Floats, view: MeasurementView, followed: Followed) -> Followed:
        """A figure must agree with its sites. Where its own tracker does not, the interval covers both."""
        intervals = self.calibration.measurements[view.name].intervals
        prediction = self._prediction(view, followed)
        gap = view.floored(of_sites) - prediction
        if not self.model.figures[view.name].is_linear:
            gap = gap.clip(0)  # a real wafer is rougher than its prediction
        widen = np.hypot(followed.widen, gap[:, 0] / intervals.sigma(view.raw_sigma))
        shift = (prediction + gap - view.raw_predicted) / intervals.typical_sigma
        return replace(followed, shift=shift, widen=widen)

    def _issued(self, view: MeasurementView, followed: Followed) -> list[pl.Series]:
        columns = view.columns
        limits = self.calibration.measurements[view.name]
        shift = limits.intervals.typical_sigma * followed.shift
        u = view.raw_u * followed.u_factor
        sigma = limits.intervals.sigma(view.raw_sigma) * followed.widen
        # Errors have heavier tails about a tracked prediction, so a lower u does not tighten this limit.
        max_error = limits.error_ratio * np.maximum(u, view.raw_u).clip(limits.u_floor) * (1 + _ROUNDING)
        # Wafers that jump together predict each other well, which must not hide the jump.
        max_raw_error = limits.error_ratio * view.raw_u.clip(limits.u_floor)
        has_jumped = limits.intervals.typical_sigma * followed.jump > max_raw_error / 2
        limit = limits.threshold * followed.headroom if limits.threshold else None
        if view.kind.is_class:
            sigma[:] = np.nan
            label = view.table[columns.raw_pred[0]]
            nothing = label.clear(len(label))
            ends = [nothing.alias(columns.lower[0]), nothing.alias(columns.upper[0])]
            by_site = [label.alias(columns.pred[0]), *ends]
        else:
            prediction = self._prediction(view, followed)
            half_width = np.outer(limits.intervals.site_factors, sigma).T  # by columns, as the prediction is
            shift = np.maximum(shift, view.minimum - view.raw_predicted)
            by_site = site_series(columns.pred, prediction)
            by_site += site_series(columns.lower, view.floored(prediction - half_width))
            by_site += site_series(columns.upper, prediction + half_width)
        by_wafer = {
            columns.u: u,
            columns.sigma: sigma,
            columns.threshold: thresholds(view, limit),
            columns.max_error: max_error,
            columns.max_raw_error: np.where(has_jumped, max_raw_error, np.nan),
            columns.widen: followed.widen,
            columns.shift: shift.mean(1),
        }
        return site_series(list(by_wafer), np.array(list(by_wafer.values())).T) + by_site
