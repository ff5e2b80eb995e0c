"""From tables of wafers to the tracker's arrays.

A table of evidence has a row for each measured pass: what `network_table` gives, its results, and FRESH.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from hcm_monitor.logs.quick_frames import places_in
from hcm_monitor.logs.shapes.id_reuse import wafer_numbers
from hcm_monitor.method import Floats, Ints
from hcm_monitor.method.intervals import Intervals
from hcm_monitor.method.metrics import site_mean
from hcm_monitor.method.tracking.estimate import Evidence
from hcm_monitor.method.tracking.places import Places
from hcm_monitor.model.model import Model
from hcm_monitor.model.trackers import REGION_DIRECTIONS
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import FRESH, REGION, context_columns, gauge_column
from hcm_monitor.table.views import MeasurementView

_DAYS_A_MICROSECOND = 1 / 86_400e6
_SOON_AFTER = timedelta(days=7)  # a maintenance, within which a step is expected
_FAULTY = 300  # typical sigmas, beyond which a wild value is a faulty record however many agree
_FURTHEST = 1e4  # likewise; more would cost precision


def places_of(
    table: pl.DataFrame, profile: Profile, serviced: Mapping[str, pl.Series] | None = None
) -> Places:
    """With what is the same for all measurements. A wafer with no time takes its lot's, or the newest.

    `serviced` has the time of the last maintenance, by context column. A value is another one after it.
    """
    time = _days(table)
    wafer = _codes(table, profile.columns.identity)
    contexts = [_codes(table, [name]) for name in context_columns(profile).values()]
    just_serviced = np.zeros((table.height, len(contexts)), dtype=bool)
    for place, name in enumerate(profile.columns.context):
        if serviced and name in serviced:
            contexts[place] = contexts[place] ^ serviced[name].dt.epoch("us").fill_null(0).to_numpy()
            just_serviced[:, place] = (table["time"] - serviced[name] <= _SOON_AFTER).fill_null(False)
    regions = table[REGION]
    if regions.has_nulls():
        regions = regions.fill_null(pl.Series([np.zeros(REGION_DIRECTIONS)], dtype=regions.dtype))
    return Places(
        time=time,
        lot=_lots(time, wafer_numbers(table, ["lot"], profile.route.ids_reused_after), wafer),
        wafer=wafer,
        contexts=np.array(contexts, dtype=np.intp).reshape(len(contexts), table.height).T,
        just_serviced=just_serviced,
        gauge=np.zeros(table.height, dtype=np.intp),
        region=regions.to_numpy(),
        level=np.zeros(table.height),
        noise=np.ones(table.height),
    )


def _days(table: pl.DataFrame) -> Floats:
    time = table["time"]
    if time.has_nulls():
        stated = pl.col("time")
        filled = pl.coalesce(stated, stated.max().over("lot"), stated.max(), datetime(1970, 1, 1))
        time = table.with_columns(filled)["time"]
    return np.asarray(time.to_numpy().astype("datetime64[us]").view(np.int64) * _DAYS_A_MICROSECOND)


def _lots(time: Floats, lot: pl.Series, wafer: Ints) -> Ints:
    """Rework has not the first pass's luck, so from halfway to a wafer's second pass it is another lot."""
    if np.diff(np.sort(wafer)).all():
        return np.asarray(2 * lot.to_numpy())
    table = pl.DataFrame({"time": time, "lot": lot, "wafer": wafer})
    first = pl.col("time").min().over("lot", "wafer")
    table = table.with_columns(halfway=pl.when(pl.col("time") > first).then((first + pl.col("time")) / 2))
    is_rework = (pl.col("time") > pl.col("halfway").min().over("lot")).fill_null(False)
    return table.select(2 * pl.col("lot") + is_rework).to_series().to_numpy()


def _codes(table: pl.DataFrame, columns: list[str]) -> Ints:
    return table[:, columns].hash_rows().to_numpy().view(np.intp)


def with_scores(places: Places, view: MeasurementView, intervals: Intervals) -> Places:
    """For one measurement. A wafer that could not be scored stands as a typical one."""
    unit = intervals.typical_sigma
    level = (view.level / unit).clip(-_FAULTY, _FAULTY)
    level[np.isnan(level)] = 0
    noise = np.minimum(intervals.sigma(view.raw_sigma) / unit, _FAULTY)
    noise[np.isnan(noise)] = 1
    return replace(places, level=level, noise=noise)


def sound_residuals(view: MeasurementView, model: Model, intervals: Intervals) -> Floats:
    """The network's, with NaN for a faulty record. Training cannot say what is wild for a new product."""
    target = model.targets[view.name]
    is_faulty = (view.measured < target.low) | (view.measured > target.high)
    is_faulty &= np.abs(view.raw_residual) > _FAULTY * intervals.typical_sigma
    for name, column in context_columns(view.profile).items():
        if is_faulty.any():
            seen = model.encoder.context[name]
            is_faulty &= places_in(view.table[column], seen)[:, None] < len(seen)
    return np.where(is_faulty, np.nan, view.raw_residual)


def evidence_of(places: Places, view: MeasurementView, intervals: Intervals, residual: Floats) -> Evidence:
    """From a table of evidence: the rows that have a residual, and of a wafer the last in each lot."""
    places = with_scores(places, view, intervals)
    if gauge := gauge_column(view.profile, view.name):
        codes = _codes(view.table, [gauge])
        places = replace(places, gauge=codes * view.table[gauge].is_not_null().to_numpy())
    rows = np.flatnonzero(~np.isnan(residual).all(1))
    newest_first = rows[places.time[rows].argsort(kind="stable")][::-1]
    _, latest = np.unique((places.wafer ^ places.lot)[newest_first], return_index=True)
    kept = newest_first[np.sort(latest)][::-1]
    errors = scaled_errors(residual[kept], intervals)
    return Evidence(places.take(kept), errors, view.table[FRESH].to_numpy()[kept])


def scaled_errors(residual: Floats, intervals: Intervals) -> Floats:
    """In typical sigmas. A missing site takes its wafer's mean."""
    errors = residual / intervals.typical_sigma
    errors.clip(-_FURTHEST, _FURTHEST, out=errors)
    gaps = np.isnan(errors)
    return np.where(gaps, site_mean(errors)[:, None], errors) if gaps.any() else errors


def site_positions(view: MeasurementView) -> Floats | None:
    """(sites, 2), if the profile places every site."""
    placed = view.settings.sites
    return np.array([placed[site] for site in view.sites]) if set(view.sites) <= set(placed) else None
