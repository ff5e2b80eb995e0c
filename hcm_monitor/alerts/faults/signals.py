"""Cells in which to look for shifts, and the way from alerts to the search's arrays and back.

The lots' mean inputs as a signal, and what a shift in them does to the network's predictions.

How far the measured wafers are from the network's own predictions, as a signal.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import compress

import numpy as np
import polars as pl

from hcm_monitor.alerts.faults.sensors import is_frozen, lots_with_dead_sensors
from hcm_monitor.alerts.health import is_known_context
from hcm_monitor.alerts.life import GAUGE, LineEvidence, gauge_of
from hcm_monitor.alerts.lot_means import LOT_TIME, MEANS, as_wafers, is_at, row_numbers
from hcm_monitor.alerts.records import Alert, Place, Segment
from hcm_monitor.calibration.record import CalibratedModel, Calibration
from hcm_monitor.model.model import Model
from hcm_monitor.model.outputs import scaled_errors, site_positions, sound_residuals
from hcm_monitor.profile import Profile
from hcm_monitor.readers.names import origin_columns
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.covariance import band_patterns, modes_of
from hcm_monitor.stats.shift_search import Cells, InputFeatures, ResultFeatures, Scope, ShiftFeatures
from hcm_monitor.stats.shifts import Level, Sequence, Shift
from hcm_monitor.table.columns import RESULT_RUN, context_columns, gauge_column, gauged_numbers, lot_codes
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import Wafers

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_MOST_VALUES = 100  # of a column, the commonest
# Where the cells cannot decide, the wafers get the blame before the gauge, which is the safer mistake.
_LINE_FAVOUR = -0.5
_GAUGE_FAVOUR = -1.5


@dataclass(frozen=True, kw_only=True)
class FoundShift:
    """A shift in an alert's own terms."""

    place: Place
    segments: list[Segment]
    until: datetime | None
    rivals: list[Place]
    last_good: datetime | None
    sites: list[str]

    def placing(self, alert: Alert) -> Alert:
        """The alert with this place and these times."""
        last_good = self.last_good
        if alert.is_carried_over and alert.last_good and alert.last_good < self.segments[0].since:
            last_good = max(
                alert.last_good, last_good or datetime.min
            )  # the new model may have learned that lot
        return replace(
            alert,
            column=self.place.column,
            values=[self.place.value] if self.place.column else [],
            since=self.segments[0].since,
            until=self.until,
            rivals=self.rivals,
            last_good=last_good,
        )


@dataclass(frozen=True, kw_only=True)
class Signal:
    ids: pl.DataFrame  # of each cell, oldest first: `lot`, `time`, the context and GAUGE
    is_new: Bools  # in this run
    values: Floats  # (cells, features), NaN for none
    variances: Floats  # on a healthy line
    has_site: Bools | None = None  # (cells, names), for results
    features: ShiftFeatures
    names: list[str]  # the sites or the inputs
    to_features: Callable[[Floats], Floats]  # from a size for each name, in its unit
    to_units: Callable[[Floats], Floats]
    profile: Profile

    def follow(
        self, known: list[tuple[Alert, list[Segment]]], own_kinds: Collection[str]
    ) -> list[FoundShift]:
        """Each known shift as it is now, and then the new ones. Alerts of other kinds keep their times."""
        places = list(dict.fromkeys([*(alert.place for alert, _ in known), *self._places()]))
        is_known = np.isfinite(self.values) & np.isfinite(self.variances)
        cells = Cells(
            time=self.ids["time"].dt.epoch("us").to_numpy().astype(float),
            lot=lot_codes(self.ids),
            values=np.where(is_known, self.values, 0),
            weights=np.where(is_known, 1 / self.variances, 0),
        )
        way = [GAUGE, *context_columns(self.profile).values()]
        previous = self.ids.select(pl.int_range(pl.len()).alias("(row)"), *way)
        previous = previous.select(pl.col("(row)").shift(fill_value=-1).over(way))
        scopes = [self._scope(place) for place in places]
        sequence = Sequence(cells, scopes, self.features, previous.to_series().to_numpy(), self.has_site)
        shifts = [self._shift(alert, segments, places, own_kinds) for alert, segments in known]
        return [self._found(shift, places) for shift in sequence.follow(shifts, self.is_new)]

    def _places(self) -> list[Place]:
        """A context value that all cells have is the whole line."""
        columns = context_columns(self.profile)
        columns = {name: ours for name, ours in columns.items() if self.ids[ours].n_unique() > 1}
        if self.profile.columns.gauge:
            columns[self.profile.columns.gauge] = GAUGE
        places = [Place()]
        for name, ours in columns.items():
            counts = self.ids.group_by(value=ours).len().drop_nulls().sort("len", "value", descending=True)
            places += [Place(name, value) for value in counts["value"].head(_MOST_VALUES).sort()]
        return places

    def _scope(self, place: Place) -> Scope:
        if place.column == self.profile.columns.gauge:
            return Scope(row_numbers(self.ids, pl.col(GAUGE).eq_missing(place.value)), _GAUGE_FAVOUR)
        rows = row_numbers(self.ids, is_at(place.column, [place.value], self.profile))
        return Scope(rows, 0 if place.column else _LINE_FAVOUR)

    def _shift(
        self, alert: Alert, segments: list[Segment], places: list[Place], own_kinds: Collection[str]
    ) -> Shift:
        is_answered = alert.answer is not None and not alert.answer.is_maintenance
        # An answer covers the effect that was known; or that the wafers did not follow a faulty sensor.
        is_fixed = is_answered and alert.state == "fine" and segments is alert.in_results
        return Shift(
            scope=places.index(alert.place),
            levels=[
                Level(_as_number(each.since), self._features(each.sizes), each.lots) for each in segments
            ],
            until=_as_number(alert.until) if alert.until else np.inf,
            last_good=_as_number(alert.last_good) if alert.last_good else None,
            rivals=[places.index(rival) for rival in alert.rivals if rival in places],
            sites=np.isin(self.names, alert.sites),
            is_pinned=alert.kind not in own_kinds,
            is_answered=is_answered,
            is_accepted=alert.state == "fine",
            harmless=-self._features(alert.in_predictions) if is_fixed else None,
        )

    def _features(self, sizes: dict[str, float]) -> Floats:
        return self.to_features(np.array([sizes.get(name, 0.0) for name in self.names]))

    def _found(self, shift: Shift, places: list[Place]) -> FoundShift:
        segments = []
        for level in shift.levels:
            sizes = zip(self.names, self.to_units(level.size).tolist(), strict=True)
            segments.append(
                Segment(_as_time(level.since), {name: size for name, size in sizes if size}, level.lots)
            )
        return FoundShift(
            place=places[shift.scope],
            segments=segments,
            until=None if shift.until == np.inf else _as_time(shift.until),
            rivals=[places[scope] for scope in shift.rivals],
            last_good=None if shift.last_good is None else _as_time(shift.last_good),
            sites=[] if shift.sites is None else list(compress(self.names, shift.sites)),
        )


def _as_number(time: datetime) -> float:
    return (time - _EPOCH) / _MICROSECOND


def _as_time(number: float) -> datetime:
    return min(_EPOCH + round(number) * _MICROSECOND, datetime.max)


# At worst all of an input's variance lies between lots; and each input has two features.
_VARIANCE = 2
_FURTHEST = 1e12
_LOTS_FOR_EFFECT = 40


def spreads(model: Model) -> Floats:
    """Each input's standard deviation within a context, or what stands for it in a constant."""
    encoder = model.encoder
    of_constants = np.where(np.isinf(encoder.scale) & (encoder.gap_share < 1), encoder.slack / 2, np.inf)
    return np.where(np.isinf(encoder.novelty.scale), of_constants, encoder.novelty.scale)


def input_signal(line: LineEvidence, rows: pl.DataFrame) -> Signal:
    """Of some of the line's lot means. A blank or frozen sensor says nothing of where its input is."""
    model = line.model.saved.model
    encoder = model.encoder
    wafers = as_wafers(rows, model)
    levels = encoder.levels(wafers)
    x = np.where(is_frozen(rows, encoder.inputs), np.nan, rows[MEANS].to_numpy())
    spread = spreads(model)
    z = (encoder.filled(x, levels) - encoder.novelty.centre(levels)) / spread
    features = InputFeatures(encoder.novelty, line.model.calibration.novelty_limit)
    values = features.of(z.clip(-_FURTHEST, _FURTHEST))
    values[np.tile(np.isnan(x), 2)] = np.nan
    unit = np.where(np.isinf(spread), 0, spread)
    return Signal(
        ids=rows.select("lot", "time", *context_columns(model.profile).values(), gauge_of(None)),
        is_new=(rows["run"] == line.run).to_numpy(),
        values=values,
        variances=np.full(values.shape, _VARIANCE),
        features=features,
        names=encoder.inputs,
        to_features=lambda sizes: features.of(sizes / spread),
        to_units=lambda size: features.moves(size) * unit,
        profile=line.model.profile,
    )


def effect_on_predictions(rows: pl.DataFrame, sizes: dict[str, float], model: Model) -> dict[str, float]:
    """By site: the network's prediction for the latest of these lot means, less that without the shift."""
    wafers = as_wafers(rows.tail(_LOTS_FOR_EFFECT), model)
    x = wafers.numbers(model.encoder.inputs)
    origins = [pl.Series(name, np.zeros(len(wafers))) for name in origin_columns(model.profile)]
    wafers = Wafers(wafers.ids, wafers.values.with_columns(origins))
    shifted = model.predict(wafers, x).scores
    unshifted = model.predict(wafers, x - [sizes.get(name, 0) for name in model.encoder.inputs]).scores
    effect: dict[str, float] = {}
    for name, measurement in model.profile.measurements.items():
        if measurement.columns and not model.targets[name].classes:
            by_site = (shifted[name].prediction - unshifted[name].prediction).mean(0)
            effect |= zip(measurement.columns, np.nan_to_num(by_site).tolist(), strict=True)
    return effect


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
