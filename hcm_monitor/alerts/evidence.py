"""What a page draws of an incident: its lots against the others over time, and the shape of its wafers."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AffectedWafers, shifted_measurements
from hcm_monitor.alerts.lot_means import LOT_TIME, MEANS, is_at
from hcm_monitor.alerts.records import Alert
from hcm_monitor.alerts.shift_text import leading_move
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.readers.names import unit_of_input
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.metrics import site_mean
from hcm_monitor.table.causes import Explanation, mean_causes
from hcm_monitor.table.columns import gauge_column
from hcm_monitor.table.views import MeasurementView

_LOTS_BEFORE = 20  # in a chart, at most: of its place, and as many others
MOST_LOTS_SINCE = 40  # likewise
LOTS_EXPLAINED = 20  # the latest
_MOST_SHAPES = 2
_MOST_LIMITS = 3  # on one side, by product or zone
_FEWEST_WAFERS = 3  # on either side, to compare their shapes
_DOT = ["time", "lot", "there"]
_FIGURES = 6  # significant ones, that are stored


@dataclass(frozen=True)
class Dots:
    lots: list[str]
    times: list[datetime]
    values: list[float]


@dataclass(frozen=True)
class Trend:
    """One value for each lot, before and during an incident."""

    title: str
    unit: str
    there: Dots  # at its place
    elsewhere: Dots
    usual: float | None
    limits: list[float]  # of the spec


@dataclass(frozen=True)
class Evidence:
    trends: list[Trend]
    shapes: dict[str, list[float | None]]  # by measurement and site: its wafers' mean shape less the others'
    reasons: Explanation | None = None  # the model's, as a mean over its latest lots


def evidence_of(
    alert: Alert, model: CalibratedModel, lot_means: pl.DataFrame, wafers: pl.DataFrame, causes: pl.DataFrame
) -> Evidence:
    """Work it out from a window's lot means, its measured wafers with LOT_TIME, and rows of CAUSES."""
    trends = [*_of_input(alert, model, lot_means), *_of_results(alert, model, wafers)]
    shapes: dict[str, list[float | None]] = {}
    for name in shifted_measurements(alert.in_results + alert.predicted_segments, model.profile):
        view = MeasurementView(wafers, model.profile, name)
        if len(shapes) < _MOST_SHAPES and view.settings.sites and (shape := _shape(alert, view)):
            shapes[name] = shape
    return Evidence([trend for trend in trends if trend.there.lots], shapes, _reasons(alert, model, causes))


def _reasons(alert: Alert, model: CalibratedModel, causes: pl.DataFrame) -> Explanation | None:
    """Explain the measurement that fails, or holds its lots, or moved, or that its input moves most."""
    noise = {name: each.quality.error for name, each in model.calibration.measurements.items()}
    is_own = pl.col("lot").is_in(alert.lots[-LOTS_EXPLAINED:]) & pl.col("measurement").is_in(list(noise))
    rows = causes.filter(is_own).filter(pl.col("run") == pl.col("run").max().over("lot"))
    size = pl.col("effect").abs() / pl.col("measurement").replace_strict(noise, return_dtype=pl.Float64)
    of_input = rows.filter(pl.col("cause").is_in(alert.subjects)).sort(size, descending=True)["measurement"]
    for name in [*alert.failing, *alert.holds_for, *alert.subjects, *of_input]:
        if alert.kind != "gauge_shift" and name in rows["measurement"]:
            found = mean_causes(rows.filter(measurement=name), model.profile, noise[name])
            return found if len(found.causes) > 1 else None  # the rest alone says nothing
    return None


def _of_input(alert: Alert, model: CalibratedModel, lot_means: pl.DataFrame) -> Iterator[Trend]:
    inputs = model.saved.model.encoder.inputs
    if alert.kind == "input_shift" and (name := alert.subjects[0]) in inputs:
        there = is_at(alert.column, alert.values, model.profile)
        rows = lot_means.select("lot", "time", there=there, value=pl.col(MEANS).arr.get(inputs.index(name)))
        unit = unit_of_input(model.profile, name)
        yield Trend(f"{name}, by lot", unit, *_around(alert, rows), alert.usual, [])


def _of_results(alert: Alert, model: CalibratedModel, wafers: pl.DataFrame) -> Iterator[Trend]:
    """Yield the errors of the measurement that moved furthest, and the one that most of its wafers fail."""
    if move := leading_move(alert, model.calibration):
        view = MeasurementView(wafers, model.profile, move.name)
        rows = _by_wafer(alert, view, site_mean(view.raw_residual[:, move.sites])).drop_nans("value")
        rows = rows.group_by(_DOT, maintain_order=True).mean()
        title = f"{move.name}{move.where}, measured less predicted"
        yield Trend(title, move.unit, *_around(alert, rows), 0, [])
    if alert.specs and alert.specs[0].out and (name := alert.specs[0].name) in model.profile.measurements:
        view = MeasurementView(wafers, model.profile, name)
        past = view.past_spec(view.as_judged)
        rows = _by_wafer(alert, view, view.as_judged[np.arange(len(view)), past.argmax(1)])
        rows = rows[past.max(1).argsort()].unique(_DOT, keep="last").sort(_DOT)
        sides = (np.unique(side[~np.isnan(side)]) for side in (view.reachable_lower_spec, view.upper_spec))
        limits = [float(limit) for side in sides if side.size <= _MOST_LIMITS for limit in side]
        title = f"{name}, each lot's worst measured wafer"
        yield Trend(title, view.settings.unit, *_around(alert, rows), None, limits)


def _is_there(alert: Alert, view: MeasurementView) -> Bools:
    if alert.kind == "gauge_shift" and (gauge := gauge_column(view.profile, view.name)):
        return view.table[gauge].eq_missing(alert.place.value).to_numpy()
    return AffectedWafers(alert, view.table, view.profile).at_place


def _by_wafer(alert: Alert, view: MeasurementView, values: Floats) -> pl.DataFrame:
    return view.table.select("lot", time=LOT_TIME).with_columns(there=_is_there(alert, view), value=values)


def _around(alert: Alert, rows: pl.DataFrame) -> tuple[Dots, Dots]:
    """Split rows by `there`, from some lots before the incident on. Of many lots, keep a few."""
    rows = rows.filter(pl.col("value").is_finite(), pl.col("lot").is_not_null())
    before = rows.filter(pl.col("time") < alert.since)
    own = before.filter("there")
    start = (own if own.height else before)["time"].tail(_LOTS_BEFORE).min() or alert.since
    before = before.filter(pl.col("time") >= start)
    since = rows.filter(pl.col("time") >= alert.since)

    def dots(there: bool) -> Dots:
        early = _thinned(before.filter(there=there), _LOTS_BEFORE)
        kept = pl.concat([early, _thinned(since.filter(there=there), MOST_LOTS_SINCE)])
        values = kept["value"].round_sig_figs(_FIGURES)
        return Dots(kept["lot"].to_list(), kept["time"].to_list(), values.to_list())

    return dots(there=True), dots(there=False)


def _thinned(rows: pl.DataFrame, most: int) -> pl.DataFrame:
    return rows[np.linspace(0, rows.height - 1, min(rows.height, most), dtype=int)]


def _shape(alert: Alert, view: MeasurementView) -> list[float | None]:
    """Compare its wafers with those from elsewhere; on the whole line, with those from other times."""
    is_there = _is_there(alert, view)
    is_own = is_there & AffectedWafers(alert, view.table, view.profile).during
    is_other = ~is_own if is_there.all() else ~is_there
    has_shape = 2 * np.isfinite(view.measured).sum(1) > len(view.sites)
    shapes = view.measured - site_mean(view.measured)[:, None]
    own, others = (shapes[rows & has_shape] for rows in (is_own, is_other))
    if min(len(own), len(others)) < _FEWEST_WAFERS:
        return []
    return pl.Series(site_mean(own.T) - site_mean(others.T), nan_to_null=True).round_sig_figs(3).to_list()
