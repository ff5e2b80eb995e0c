"""From tables of wafers to the tracker's arrays.

A table of evidence has a row for each measured wafer: what `network_table` gives, its results, and FRESH.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from hcm_monitor.logs.shapes.lives import wafer_numbers
from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.method.intervals import Intervals
from hcm_monitor.method.metrics import site_mean
from hcm_monitor.method.tracking.estimate import Evidence
from hcm_monitor.method.tracking.places import Places
from hcm_monitor.model.model import Model
from hcm_monitor.model.trackers import REGION_DIRECTIONS
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import FRESH, REGION, context_columns, gauge_column
from hcm_monitor.table.views import MeasurementView

_MICROSECONDS_A_DAY = 86_400e6
_FURTHEST = 300  # typical sigmas: a larger error says no more, and would cost precision


def places_of(table: pl.DataFrame, profile: Profile) -> Places:
    """With what is the same for all measurements. A wafer with no time takes its lot's, or the newest."""
    time = pl.col("time").dt.epoch("us") / _MICROSECONDS_A_DAY
    time = pl.coalesce(time, time.max().over("lot"), time.max(), 0.0)
    contexts = [_codes(table, pl.col(name).fill_null("")) for name in context_columns(profile).values()]
    nowhere = pl.Series([np.zeros(REGION_DIRECTIONS)], dtype=table[REGION].dtype)
    return Places(
        time=table.with_columns(time=time)["time"].to_numpy(),
        lot=wafer_numbers(table, ["lot"], profile.route.ids_reused_after).to_numpy(),
        wafer=_codes(table, pl.struct(profile.columns.identity)),
        contexts=np.array(contexts, dtype=np.intp).reshape(len(contexts), table.height).T,
        gauge=np.zeros(table.height, dtype=np.intp),
        region=table[REGION].fill_null(nowhere).to_numpy(),
        level=np.zeros(table.height),
        noise=np.ones(table.height),
    )


def _codes(table: pl.DataFrame, values: pl.Expr) -> Ints:
    return table.select(values.hash().reinterpret(signed=True)).to_series().to_numpy()


def with_scores(places: Places, view: MeasurementView, intervals: Intervals) -> Places:
    """For one measurement. A wafer that could not be scored stands as a typical one."""
    unit = intervals.typical_sigma
    level = np.nan_to_num(view.level / unit).clip(-_FURTHEST, _FURTHEST)
    noise = np.nan_to_num(intervals.sigma(view.raw_sigma) / unit, nan=1).clip(max=_FURTHEST)
    return replace(places, level=level, noise=noise)


def sound_rows(view: MeasurementView, model: Model) -> Bools:
    """Scored and measured, and not wild. Training cannot say what is wild for a product that is new."""
    is_wild = model.targets[view.name].wild(view.measured)
    for name, column in context_columns(view.profile).items():
        is_wild &= view.table[column].fill_null("").is_in(model.encoder.context[name]).to_numpy()
    return np.asarray(~np.isnan(view.raw_residual).all(1) & ~is_wild)


def evidence_of(places: Places, view: MeasurementView, intervals: Intervals, rows: Bools) -> Evidence:
    """Of these rows of a table of evidence."""
    places = with_scores(places, view, intervals)
    if gauge := gauge_column(view.profile, view.name):
        codes = _codes(view.table, pl.col(gauge))
        places = replace(places, gauge=codes * view.table[gauge].is_not_null().to_numpy())
    kept = np.flatnonzero(rows)
    kept = kept[np.argsort(places.time[kept], kind="stable")]
    errors = scaled_errors(view.raw_residual[kept], intervals)
    return Evidence(places.take(kept), errors, view.table[FRESH].to_numpy()[kept])


def scaled_errors(residual: Floats, intervals: Intervals) -> Floats:
    """In typical sigmas. A missing site takes its wafer's mean."""
    errors = (residual / intervals.typical_sigma).clip(-_FURTHEST, _FURTHEST)
    return np.where(np.isnan(errors), site_mean(errors)[:, None], errors)


def site_positions(view: MeasurementView) -> Floats | None:
    """(sites, 2), if the profile places every site."""
    placed = view.settings.sites
    return np.array([placed[site] for site in view.sites]) if set(view.sites) <= set(placed) else None
