"""How far the measured wafers are from the network's own predictions, as a signal."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.alerts.faults.evidence import GAUGE, LineEvidence, gauge_of
from hcm_monitor.alerts.faults.sensors import lots_with_dead_sensors
from hcm_monitor.alerts.faults.signal import Signal
from hcm_monitor.alerts.health import is_known_context
from hcm_monitor.alerts.lot_means import LOT_TIME
from hcm_monitor.calibration.record import CalibratedModel, Calibration
from hcm_monitor.method import Floats
from hcm_monitor.method.shifts.features import ResultFeatures
from hcm_monitor.method.tracking.patterns import band_patterns, modes_of
from hcm_monitor.model.evidence import scaled_errors, site_positions, sound_residuals
from hcm_monitor.table.columns import RESULT_RUN, context_columns, gauge_column
from hcm_monitor.table.kinds import gauged_numbers
from hcm_monitor.table.views import MeasurementView

_MOST_CELLS = 10_000  # the latest
_MOST_PAST = 10_000  # wafers of training
_WILDEST = 5  # typical sigmas, that one of them counts for
_LAGS = (1, 2, 3)  # lots
_LEAST_LOT_SHARE = 0.03  # of the variance; a few lots may have shown none
_IF_UNFAMILIAR = 4  # times the variance: in a new context or with a dead sensor, errors are more than known
_LOT_SHARE = 0.5  # where no lot had two measured wafers


@dataclass(frozen=True)
class _Usual:
    """How one measurement's errors went in training. Variances are by mode, for a wafer of typical sigma."""

    patterns: Floats  # (modes, sites) in typical sigmas; the first is the level
    of_lot: Floats
    of_wafer: Floats
    wander: Floats  # the part of `of_lot` that the next lots share


def usual_error(calibration: Calibration, name: str) -> float:
    """The σ of which sizes are multiples."""
    limits = calibration.measurements[name]
    return max(limits.quality.error, limits.intervals.typical_sigma)


def result_signal(line: LineEvidence, results: pl.DataFrame) -> Signal | None:
    """`results` are some of the line's. None if there is none of a number."""
    calibration = line.model.calibration
    profile = line.model.profile
    names = gauged_numbers(profile)
    if not names or results.is_empty():
        return None
    usual = _usual_errors(line.model)
    views = {name: MeasurementView(results, profile, name) for name in names}
    by_name = {name: _cells(views[name], usual[name], line) for name in names}

    key = [LOT_TIME, "lot", *context_columns(profile).values(), GAUGE]
    every_cell = pl.concat(cells.select(*key, RESULT_RUN) for cells in by_name.values())
    every_cell = every_cell.group_by(key).agg(pl.col(RESULT_RUN).max()).sort(key).tail(_MOST_CELLS)
    if every_cell.is_empty():
        return None
    values = []
    variances = []
    has_site = []
    for name, cells in by_name.items():
        cells = every_cell.select(key).join(cells, key, how="left", nulls_equal=True, maintain_order="left")
        figures = cells.drop(*key, RESULT_RUN).to_numpy().astype(float)
        noise, wafers, modes, sites = np.split(figures, [1, 2, 2 + len(usual[name].patterns)], axis=1)
        values.append(modes)
        variances.append(noise * (usual[name].of_lot + usual[name].of_wafer / wafers))
        has_site.append(sites > 0)

    sigmas = {name: calibration.measurements[name].intervals.typical_sigma for name in names}
    in_units = _block_diagonal([usual[name].patterns * sigmas[name] for name in names])
    errors = np.concatenate(
        [np.full(len(views[name].sites), usual_error(calibration, name)) for name in names]
    )
    levels = np.cumsum([0, *(len(usual[name].patterns) for name in names)])
    group_starts = np.union1d(levels[:-1], levels[:-1] + 1)
    wander = np.concatenate([usual[name].wander for name in names])
    return Signal(
        ids=every_cell.rename({LOT_TIME: "time"}),
        is_new=(every_cell[RESULT_RUN] == line.run).fill_null(False).to_numpy(),
        has_site=np.hstack(has_site),
        values=np.hstack(values),
        variances=np.hstack(variances),
        features=ResultFeatures(in_units / errors, group_starts[group_starts < levels[-1]], wander),
        names=[site for name in names for site in views[name].sites],
        to_features=lambda sizes: _without_rounding(modes_of(in_units, sizes)),
        to_units=lambda size: size @ in_units,
        profile=profile,
    )


def _without_rounding(size: Floats) -> Floats:
    return np.where(np.abs(size) > 1e-9 * np.abs(size).max(), size, 0)


def _block_diagonal(blocks: list[Floats]) -> Floats:
    rows = [
        [block if block is own else np.zeros((len(own), block.shape[1])) for block in blocks]
        for own in blocks
    ]
    return np.block(rows)


def _cells(view: MeasurementView, usual: _Usual, line: LineEvidence) -> pl.DataFrame:
    """For each lot, context and gauge: the noise, the number of wafers, each mode, and each site's share."""
    model = line.model.saved.model
    intervals = line.model.calibration.measurements[view.name].intervals
    residual = sound_residuals(view, model, intervals)
    modes = modes_of(usual.patterns, scaled_errors(residual, intervals))
    noise = np.nan_to_num(intervals.sigma(view.raw_sigma) / intervals.typical_sigma, nan=1) ** 2
    contexts = context_columns(view.profile)
    with_faults = lots_with_dead_sensors(line.lot_means)
    is_familiar = is_known_context(line.model) & ~pl.col("lot").is_in(with_faults.implode())
    noise *= np.where(view.table.select(is_familiar).to_series(), 1, _IF_UNFAMILIAR)
    figures = np.column_stack([noise, modes, ~np.isnan(residual)])
    names = [f"({number})" for number in range(figures.shape[1])]
    gauge = gauge_column(view.profile, view.name)
    ids = view.table.select(LOT_TIME, "lot", *contexts.values(), gauge_of(gauge), RESULT_RUN)
    wafers = ids.hstack(pl.DataFrame(figures, names, orient="row"))[
        np.flatnonzero(~np.isnan(residual).all(1)), :
    ]
    return wafers.group_by(ids.columns[:-1]).agg(
        pl.col(RESULT_RUN).max(),
        pl.col(names[0]).mean(),
        pl.len().alias("(wafers)"),
        pl.col(names[1:]).mean(),
    )


def _usual_errors(model: CalibratedModel) -> dict[str, _Usual]:
    past = model.saved.unseen().sort("time", maintain_order=True).tail(_MOST_PAST)
    return {
        name: _usual(MeasurementView(past, model.profile, name), model.calibration)
        for name in gauged_numbers(model.profile)
    }


def _usual(past: MeasurementView, calibration: Calibration) -> _Usual:
    past = past.with_sound_labels()
    intervals = calibration.measurements[past.name].intervals
    errors = scaled_errors(past.residual, intervals)
    patterns = np.vstack(band_patterns(errors, site_positions(past)))
    noise = intervals.sigma(past.sigma)[:, None] / intervals.typical_sigma
    modes = modes_of(patterns, (errors / noise).clip(-_WILDEST, _WILDEST))
    total = np.square(modes).mean(0).clip(1e-6)

    contexts = list(context_columns(past.profile).values())
    lots = past.table.with_row_index("(row)").group_by("lot", *contexts, maintain_order=True).agg("(row)")
    counts = lots["(row)"].list.len().cast(pl.Int64).to_numpy()
    sums = np.add.reduceat(modes[lots["(row)"].explode().to_numpy()], counts.cumsum() - counts)
    pairs = counts @ (counts - 1)
    shared = (np.square(sums).sum(0) - np.square(modes).sum(0)) / pairs if pairs else _LOT_SHARE * total
    wander = np.max(
        [_in_common(sums / counts[:, None], lots, column) for column in [None, *contexts]], axis=0
    )
    of_lot = np.maximum(shared, wander).clip(_LEAST_LOT_SHARE * total, total)
    return _Usual(patterns, of_lot, of_wafer=total - of_lot, wander=wander.clip(0))


def _in_common(means: Floats, lots: pl.DataFrame, column: str | None) -> Floats:
    """(modes,): the covariance of lots that follow each other, on the line or within a context value."""
    row = pl.int_range(pl.len())
    numbered = lots.select(row=row, group=pl.col(column) if column else pl.lit(""))
    pairs = [numbered.select("row", earlier=pl.col("row").shift(lag).over("group")) for lag in _LAGS]
    later, earlier = pl.concat(pairs).drop_nulls().to_numpy().T
    return np.asarray((means[later] * means[earlier]).sum(0) / max(len(later), 1))
