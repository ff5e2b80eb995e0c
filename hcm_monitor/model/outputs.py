"""A model's scores as columns of the wafer table, and such tables as the tracker's arrays.

A table of evidence has a row for each measured pass: what `network_table` gives, its results, and FRESH.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from hcm_monitor.model.model import REGION_DIRECTIONS, Model
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import places_in, with_series
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.stats.conformal import Intervals
from hcm_monitor.stats.covariance import Places
from hcm_monitor.stats.drift import Evidence
from hcm_monitor.stats.hcm import Scores
from hcm_monitor.stats.metrics import site_mean, site_rms
from hcm_monitor.table.columns import (
    FRESH,
    HAS_NEW_CONDITION,
    REGION,
    MeasurementColumns,
    batch_columns,
    columns_of,
    context_columns,
    gauge_column,
    identity,
    measured_series,
    site_series,
)
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import Wafers
from hcm_monitor.wafers.repeats import wafer_numbers

_DAYS_A_MICROSECOND = 1 / 86_400e6
_SOON_AFTER = timedelta(days=7)  # a maintenance, within which a step change is expected
_FAULTY = 300  # typical sigmas, beyond which an outlier is a faulty record however many agree
_FURTHEST = 1e4  # typical sigmas; more would cost precision


def _predicted_series(names: list[str], target: Target, prediction: Floats) -> list[pl.Series]:
    if not target.classes:
        return site_series(names, prediction)
    likeliest = np.nan_to_num(prediction).argmax(1)
    return [pl.Series(names[0], target.classes).gather(likeliest)]


def region_series(regions: Floats) -> pl.Series:
    return pl.Series(REGION, regions, dtype=pl.Array(pl.Float32, REGION_DIRECTIONS))


def network_table(model: Model, wafers: Wafers, x: Floats) -> pl.DataFrame:
    """Predict the wafers, with all that the tracker needs to know of them. `x` is the raw inputs."""
    predicted = model.predict(wafers, x)
    levels = model.encoder.levels(wafers)
    series = [region_series(predicted.regions)]
    for name, scores in predicted.scores.items():
        columns = columns_of(model.profile, name)
        target = model.targets[name]
        series += [
            pl.Series(columns.raw_u, scores.u, dtype=pl.Float64, nan_to_null=True),
            pl.Series(columns.raw_sigma, scores.sigma, dtype=pl.Float64, nan_to_null=True),
            pl.Series(columns.level, (scores.prediction - target.centre(levels)).mean(1), nan_to_null=True),
            *_predicted_series(columns.raw_pred, target, scores.prediction),
        ]
    return with_series(identity(wafers, model.profile), series)


def evidence_table(model: Model, wafers: Wafers, profile: Profile) -> pl.DataFrame:
    """Make a table of evidence from those of the wafers that can be scored.

    `profile` is the one in force, which may name a gauge that training did not.
    """
    wafers = wafers.take(model.refusals(wafers, wafers.numbers(model.encoder.inputs)).is_null().to_numpy())
    table = network_table(model, wafers, wafers.numbers(model.encoder.inputs))
    return table.with_columns(measured_series(wafers, profile))


def held_out_series(
    columns: MeasurementColumns, target: Target, scores: Scores, y: Floats, baseline: Floats
) -> list[pl.Series]:
    """Give u, sigma, the prediction, and the error of predicting the baseline or the commonest class."""
    if target.classes:
        is_commonest = y[np.arange(len(y)), baseline.argmax(1)]
        baseline_error = 1 - is_commonest
    else:
        baseline_error = site_rms(y - baseline)
    return [
        pl.Series(columns.u, scores.u, nan_to_null=True),
        pl.Series(columns.sigma, scores.sigma, nan_to_null=True),
        *_predicted_series(columns.pred, target, scores.prediction),
        pl.Series(columns.baseline, baseline_error, nan_to_null=True),
    ]


def held_out_table(model: Model, wafers: Wafers) -> pl.DataFrame:
    """Score new wafers, in the form in which a model stores its held-out training wafers."""
    encoder = model.encoder
    x = wafers.numbers(encoder.inputs)
    levels = encoder.levels(wafers)
    table = identity(wafers, model.profile).with_columns(
        pl.Series("novelty", encoder.novelty.index(encoder.novelty.standardise(x, levels))),
        pl.Series(HAS_NEW_CONDITION, encoder.unprecedented(wafers, x)),
        *measured_series(wafers, model.profile),
    )
    for name, scores in model.predict(wafers, x).scores.items():
        columns = columns_of(model.profile, name)
        target = model.targets[name]
        y = target.without_outliers(target.read(wafers))
        baseline = model.baselines[name](x, levels)
        table = table.with_columns(held_out_series(columns, target, scores, y, baseline))
    return table.filter(model.refusals(wafers, x).is_null())


def places_of(
    table: pl.DataFrame, profile: Profile, serviced: Mapping[str, pl.Series] | None = None
) -> Places:
    """Place the wafers in time and on the line. A wafer with no time takes its lot's, or the newest.

    `serviced` has the time of the last maintenance, by context column. A tool counts as a new one after it.
    """
    time = _days(table)
    wafer = _codes(table, profile.columns.identity)
    contexts = [_codes(table, [name]) for name in context_columns(profile).values()]
    just_serviced = np.zeros((table.height, len(contexts)), dtype=bool)
    for place, name in enumerate(profile.columns.context):
        if serviced and name in serviced:
            contexts[place] = contexts[place] ^ serviced[name].dt.epoch("us").fill_null(0).to_numpy()
            just_serviced[:, place] = (table["time"] - serviced[name] <= _SOON_AFTER).fill_null(False)
    runs = [table.select(pl.coalesce(name, "lot")) for name in batch_columns(profile).values()]
    batches = [_codes(run, run.columns) for run in runs]  # without an id, a lot counts as a run of its own
    regions = table[REGION]
    if regions.has_nulls():
        regions = regions.fill_null(pl.Series([np.zeros(REGION_DIRECTIONS)], dtype=regions.dtype))
    return Places(
        time=time,
        lot=_lots(time, wafer_numbers(table, ["lot"], profile.route.ids_reused_after), wafer),
        wafer=wafer,
        contexts=np.array(contexts, dtype=np.intp).reshape(len(contexts), table.height).T,
        batches=np.array(batches, dtype=np.intp).reshape(len(batches), table.height).T,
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
    """Number the lots. Rework has errors of its own, so from halfway to a second pass it is another lot."""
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
    """Add one measurement's level and noise. A wafer that could not be scored stands as a typical one."""
    unit = intervals.typical_sigma
    level = (view.level / unit).clip(-_FAULTY, _FAULTY)
    level[np.isnan(level)] = 0
    noise = np.minimum(intervals.sigma(view.raw_sigma) / unit, _FAULTY)
    noise[np.isnan(noise)] = 1
    return replace(places, level=level, noise=noise)


def sound_residuals(view: MeasurementView, model: Model, intervals: Intervals) -> Floats:
    """Give the network's residuals, with NaN for a faulty record. In a new context, none counts as faulty."""
    target = model.targets[view.name]
    is_faulty = (view.measured < target.low) | (view.measured > target.high)
    is_faulty &= np.abs(view.raw_residual) > _FAULTY * intervals.typical_sigma
    for name, column in context_columns(view.profile).items():
        if is_faulty.any():
            seen = model.encoder.context[name]
            is_faulty &= places_in(view.table[column], seen)[:, None] < len(seen)
    return np.where(is_faulty, np.nan, view.raw_residual)


def evidence_of(places: Places, view: MeasurementView, intervals: Intervals, residual: Floats) -> Evidence:
    """Take the rows of a table of evidence that have a residual, and of a wafer the last in each lot."""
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
    """Scale residuals to typical sigmas. A missing site takes its wafer's mean."""
    errors = residual / intervals.typical_sigma
    errors.clip(-_FURTHEST, _FURTHEST, out=errors)
    gaps = np.isnan(errors)
    return np.where(gaps, site_mean(errors)[:, None], errors) if gaps.any() else errors


def site_positions(view: MeasurementView) -> Floats | None:
    """Give the coordinates, (sites, 2), if the profile places every site."""
    placed = view.settings.sites
    return np.array([placed[site] for site in view.sites]) if set(view.sites) <= set(placed) else None
