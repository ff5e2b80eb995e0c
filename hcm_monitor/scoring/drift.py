"""What measured wafers do to the predictions of others.

They correct them for drift. And an unfamiliar state of the line is trusted once the wafers measured in it
were fine and well predicted.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.calibration.record import CalibratedModel, Calibration, thresholds
from hcm_monitor.model import outputs
from hcm_monitor.model.model import Followed, Model, Tracker, usual_tracker
from hcm_monitor.profile import ColumnOrigin
from hcm_monitor.readers.frames import with_series
from hcm_monitor.stats import Floats
from hcm_monitor.stats.covariance import Places
from hcm_monitor.stats.drift import Evidence
from hcm_monitor.stats.neighbours import Finder, horizon
from hcm_monitor.table.columns import REGION, SHARED, context_columns, site_series
from hcm_monitor.table.views import MeasurementView

_ROUNDING = 1e-6  # must not flag the very wafer that set a limit


def trackers_in_use(calibrated: CalibratedModel, has_history: bool) -> dict[str, Tracker]:
    """Pick the trackers. Those of a wrapped prediction, or of a model that learned none, need a history."""
    model = calibrated.saved.model
    if model.tracking is None:
        return _default_trackers(calibrated) if has_history else {}
    trackers = {}
    for name, tracker in model.tracking.trackers.items():
        is_wrapped = isinstance(model.profile.measurements[model.head_behind(name)].origin, ColumnOrigin)
        if has_history or not is_wrapped:
            trackers[name] = tracker
    return trackers


def _default_trackers(calibrated: CalibratedModel) -> dict[str, Tracker]:
    profile = calibrated.saved.model.profile
    held_out = calibrated.saved.unseen()
    trackers = {}
    for name, limits in calibrated.calibration.measurements.items():
        view = MeasurementView(held_out, profile, name).with_sound_labels()
        if not view.kind.is_class:
            errors = outputs.scaled_errors(view.residual, limits.intervals)
            trackers[name] = usual_tracker(errors, outputs.site_positions(view), len(profile.columns.context))
    return trackers


@dataclass(frozen=True)
class DriftCorrector:
    """Turns raw scores into reported ones, by a calibration and the trackers."""

    model: Model
    calibration: Calibration
    trackers: dict[str, Tracker]
    evidence: pl.DataFrame  # see `evidence_table`; with the shifts of gauges, and accepted ones, taken out
    effects: AlertEffects

    def correct(self, table: pl.DataFrame) -> pl.DataFrame:
        """Add every reported score and limit to a `network_table` of wafers that can all be scored."""
        profile = self.calibration.profile
        followed = self._followed(table)
        accepted = self.effects.with_accepted_shifts(table)
        views = {name: MeasurementView(table, profile, name) for name in profile.measurements}
        moved = {name: followed.get(name) or Followed.untouched(table.height) for name in views}
        if accepted is not table:
            for name, view in views.items():
                shift = MeasurementView(accepted, profile, name).raw_predicted - view.raw_predicted
                in_sigmas = np.nan_to_num(shift) / self.calibration.measurements[name].intervals.typical_sigma
                moved[name] = replace(moved[name], shift=moved[name].shift + in_sigmas)
        for name, figure in self.model.figures.items():
            sites = {source: self._prediction(views[source], moved[source]) for source in figure.sources}
            moved[name] = self._in_line_with(figure.of(sites), views[name], moved[name])
        series = [column for name, view in views.items() for column in self._reported(view, moved[name])]
        shared = np.mean([each.shared for each in followed.values()] or [np.zeros(table.height)], axis=0)
        return with_series(table, [*series, pl.Series(SHARED, shared)])

    def _followed(self, table: pl.DataFrame) -> dict[str, Followed]:
        if not self.trackers or table.is_empty():
            return {}
        profile = self.calibration.profile
        ids = ["lot", "wafer", "time", REGION, *context_columns(profile).values()]
        both = self.evidence[:, ids].vstack(table[:, ids])
        places = outputs.places_of(both, profile, self.effects.last_maintenance(both))
        measured = places.take(np.arange(self.evidence.height))
        asking = places.take(np.arange(self.evidence.height, len(places)))
        finder = Finder(asking, horizon(asking, measured))
        followed = {}
        for name, tracker in self.trackers.items():
            intervals = self.calibration.measurements[name].intervals
            wafers = outputs.with_scores(asking, MeasurementView(table, profile, name), intervals)
            followed[name] = tracker.follow(wafers, self._evidence_of(name, measured), finder)
        return followed

    def _evidence_of(self, name: str, measured: Places) -> Evidence:
        known = MeasurementView(self.evidence, self.calibration.profile, name)
        if not len(known):
            return Evidence(measured, np.empty((0, len(known.sites))), np.empty(0, dtype=bool))
        intervals = self.calibration.measurements[name].intervals
        # The copy of the view lets its cached arrays go.
        residual = outputs.sound_residuals(replace(known), self.model, intervals)
        return outputs.evidence_of(measured, known, intervals, residual)

    def _prediction(self, view: MeasurementView, followed: Followed) -> Floats:
        intervals = self.calibration.measurements[view.name].intervals
        return view.floored(view.raw_predicted + intervals.typical_sigma * followed.shift)

    def _in_line_with(self, of_sites: Floats, view: MeasurementView, followed: Followed) -> Followed:
        """Make a derived figure agree with its sites. If its tracker differs, the interval covers both."""
        intervals = self.calibration.measurements[view.name].intervals
        prediction = self._prediction(view, followed)
        gap = view.floored(of_sites) - prediction
        if not self.model.figures[view.name].is_linear:
            gap = gap.clip(0)  # a real wafer is rougher than its prediction
        widen = np.hypot(followed.widen, gap[:, 0] / intervals.sigma(view.raw_sigma))
        shift = (prediction + gap - view.raw_predicted) / intervals.typical_sigma
        return replace(followed, shift=shift, widen=widen)

    def _reported(self, view: MeasurementView, followed: Followed) -> list[pl.Series]:
        columns = view.columns
        limits = self.calibration.measurements[view.name]
        shift = limits.intervals.typical_sigma * followed.shift
        u = view.raw_u * followed.u_factor
        sigma = limits.intervals.sigma(view.raw_sigma) * followed.widen
        # Errors have heavier tails about a tracked prediction, so a lower u does not tighten this limit.
        max_error = limits.error_ratio * np.maximum(u, view.raw_u).clip(limits.u_floor) * (1 + _ROUNDING)
        # Wafers that share a step change predict each other well, which must not hide it.
        max_raw_error = limits.error_ratio * view.raw_u.clip(limits.u_floor)
        has_stepped = limits.intervals.typical_sigma * followed.jump > max_raw_error / 2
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
            columns.max_raw_error: np.where(has_stepped, max_raw_error, np.nan),
            columns.widen: followed.widen,
            columns.shift: shift.mean(1),
        }
        return site_series(list(by_wafer), np.array(list(by_wafer.values())).T) + by_site
