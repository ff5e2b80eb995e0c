"""The two sequences in which shifts are searched for: the lots' mean inputs, and their mean residuals.

A `Signal` also translates between alerts, with their names, units and times, and the search's bare arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from hcm_monitor.alerts.lifecycle import LineEvidence
from hcm_monitor.alerts.lot_means import (
    GAUGE,
    LOT_TIME,
    MEANS,
    as_wafers,
    gauge_of,
    is_at,
    is_known_context,
    key_of,
)
from hcm_monitor.alerts.records import Alert, Place, Segment
from hcm_monitor.alerts.sensors import is_frozen, lots_with_dead_sensors
from hcm_monitor.calibration.record import CalibratedModel, Calibration
from hcm_monitor.model.model import Model
from hcm_monitor.model.outputs import scaled_errors, site_positions, sound_residuals
from hcm_monitor.profile import Profile
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.covariance import modes_of, pattern_groups
from hcm_monitor.stats.shift_search import InputFeatures, LotMeans, ResultFeatures
from hcm_monitor.stats.shifts import Level, Shift, follow_shifts
from hcm_monitor.table.columns import RESULT_RUN, context_columns, gauge_column, gauged_numbers, lot_codes
from hcm_monitor.table.views import MeasurementView

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_MOST_VALUES = 100  # of a column, the commonest
# Where the data cannot decide, the wafers get the blame before the gauge, which is the safer mistake.
_LINE_LOG_PRIOR = -0.5
_GAUGE_LOG_PRIOR = -1.5

_INPUT_VARIANCE = 2  # at worst all of an input's variance lies between lots, and each input has two features
_FURTHEST = 1e12  # standard deviations

_MOST_ROWS = 10_000  # the latest lot means of results, and the latest wafers of training
_WINSORISE_AT = 5  # typical sigmas
_LAGS = (1, 2, 3)  # lots
_LEAST_LOT_SHARE = 0.03  # of the variance; a few lots may have shown none
_DEFAULT_LOT_SHARE = 0.5  # where no lot had two measured wafers
_IF_UNFAMILIAR = 4  # times the variance: in a new context or with a dead sensor, errors are more than known


@dataclass(frozen=True, kw_only=True)
class Signal:
    ids: pl.DataFrame  # of each lot mean, oldest first: `lot`, `time`, the context and GAUGE
    is_new: Bools  # in this run
    values: Floats  # (rows, features), NaN for none
    variances: Floats  # likewise, on a healthy line
    has_site: Bools  # (rows, names)
    features: InputFeatures | ResultFeatures
    names: list[str]  # the inputs or the sites
    to_features: Callable[[Floats], Floats]  # from a size for each name, in its unit
    to_units: Callable[[Floats], Floats]
    model: CalibratedModel

    @property
    def profile(self) -> Profile:
        return self.model.profile

    @property
    def _is_of_inputs(self) -> bool:
        return isinstance(self.features, InputFeatures)

    def follow(self, known: list[Alert]) -> list[Alert]:
        """Give each known alert as it is now, and then one for each new shift.

        An alert whose cause lies elsewhere, such as a new context, only gets new sizes.
        """
        places = list(dict.fromkeys([*(alert.place for alert in known), *self._places()]))
        rows_and_priors = [self._location(place) for place in places]
        is_known = np.isfinite(self.values) & np.isfinite(self.variances)
        route = [GAUGE, *context_columns(self.profile).values()]
        previous = self.ids.select(pl.int_range(pl.len()).alias("(row)"), *route)
        previous = previous.select(pl.col("(row)").shift(fill_value=-1).over(route))
        means = LotMeans(
            time=self.ids["time"].dt.epoch("us").to_numpy().astype(float),
            lot=lot_codes(self.ids),
            values=np.where(is_known, self.values, 0),
            weights=np.where(is_known, 1 / self.variances, 0),
            features=self.features,
            has_site=self.has_site,
            previous=previous.to_series().to_numpy(),
            locations=[rows for rows, _ in rows_and_priors],
            log_priors=[log_prior for _, log_prior in rows_and_priors],
        )
        shifts = follow_shifts(means, [self._as_shift(alert, places) for alert in known], self.is_new)
        new = Alert("", shown_as="incident", model=self.model.saved.id)
        alerts = known + [new] * (len(shifts) - len(known))
        return [self._updated(alert, shift, places) for alert, shift in zip(alerts, shifts, strict=True)]

    def _places(self) -> list[Place]:
        """List where a shift could be. A context value that all rows have is the whole line."""
        columns = context_columns(self.profile)
        columns = {name: ours for name, ours in columns.items() if self.ids[ours].n_unique() > 1}
        if self.profile.columns.gauge:
            columns[self.profile.columns.gauge] = GAUGE
        places = [Place()]
        for name, ours in columns.items():
            counts = self.ids.group_by(value=ours).len().drop_nulls().sort("len", "value", descending=True)
            places += [Place(name, value) for value in counts["value"].head(_MOST_VALUES).sort()]
        return places

    def _location(self, place: Place) -> tuple[Ints, float]:
        """Give a place's rows, and its log prior."""
        if place.column == self.profile.columns.gauge:
            return np.flatnonzero(self.ids[GAUGE].eq_missing(place.value)), _GAUGE_LOG_PRIOR
        is_there = self.ids.select(is_at(place.column, place.values, self.profile)).to_series()
        return np.flatnonzero(is_there), 0 if place.column else _LINE_LOG_PRIOR

    def _as_shift(self, alert: Alert, places: list[Place]) -> Shift:
        segments = alert.in_inputs if self._is_of_inputs else alert.in_results
        own_kinds = ["input_shift"] if self._is_of_inputs else ["process_shift", "gauge_shift"]
        is_answered = alert.answer is not None and not alert.answer.is_maintenance
        # An answer covers the effect that was known; or that the wafers did not follow a faulty sensor.
        is_fixed = is_answered and alert.state == "fine" and not self._is_of_inputs
        return Shift(
            location=places.index(alert.place),
            levels=[Level(_as_number(each.since), self._size(each.sizes), each.lots) for each in segments],
            until=_as_number(alert.until) if alert.until else np.inf,
            last_good=_as_number(alert.last_good) if alert.last_good else None,
            rivals=[places.index(rival) for rival in alert.rivals if rival in places],
            sites=np.flatnonzero(np.isin(self.names, alert.sites)).tolist(),
            is_pinned=alert.kind not in own_kinds,
            is_answered=is_answered,
            is_accepted=alert.state == "fine",
            harmless=-self._size(alert.in_predictions) if is_fixed else None,
        )

    def _size(self, sizes: dict[str, float]) -> Floats:
        return self.to_features(np.array([sizes.get(name, 0.0) for name in self.names]))

    def _updated(self, alert: Alert, shift: Shift, places: list[Place]) -> Alert:
        segments = []
        for level in shift.levels:
            by_name = zip(self.names, self.to_units(level.size).tolist(), strict=True)
            sizes = {name: size for name, size in by_name if size}
            segments.append(Segment(_as_time(level.since), sizes, level.lots))
        if self._is_of_inputs:
            alert = replace(alert, in_inputs=segments)
        else:
            alert = replace(alert, in_results=segments, sites=[self.names[site] for site in shift.sites])
        if shift.is_pinned:
            return alert

        place = places[shift.location]
        of_results = "gauge_shift" if place.column == self.profile.columns.gauge else "process_shift"
        last_good = None if shift.last_good is None else _as_time(shift.last_good)
        if alert.is_carried_over and alert.last_good and alert.last_good < segments[0].since:
            last_good = max(alert.last_good, last_good or datetime.min)  # a new model may have learned it
        return replace(
            alert,
            kind="input_shift" if self._is_of_inputs else of_results,
            column=place.column,
            values=place.values,
            since=segments[0].since,
            until=None if shift.until == np.inf else _as_time(shift.until),
            rivals=[places[location] for location in shift.rivals],
            last_good=last_good,
        )


def _as_number(time: datetime) -> float:
    return (time - _EPOCH) / _MICROSECOND


def _as_time(number: float) -> datetime:
    return _EPOCH + round(number) * _MICROSECOND


def spreads(model: Model) -> Floats:
    """Give each input's standard deviation within a context, or what stands for it in a constant."""
    encoder = model.encoder
    of_constants = np.where(np.isinf(encoder.scale) & (encoder.gap_share < 1), encoder.slack / 2, np.inf)
    return np.where(np.isinf(encoder.novelty.scale), of_constants, encoder.novelty.scale)


def input_signal(line: LineEvidence, rows: pl.DataFrame) -> Signal:
    """Make the signal of some lot means. A blank or frozen sensor says nothing of where its input is."""
    model = line.model.saved.model
    encoder = model.encoder
    levels = encoder.levels(as_wafers(rows, model))
    x = np.where(is_frozen(rows, encoder.inputs), np.nan, rows[MEANS].to_numpy())  # (rows, inputs)
    spread = spreads(model)
    z = (encoder.filled(x, levels) - encoder.novelty.centre(levels)) / spread
    features = InputFeatures(encoder.novelty, line.model.calibration.novelty_limit)
    values = features.of(z.clip(-_FURTHEST, _FURTHEST))  # (rows, 2 × inputs)
    values[np.tile(np.isnan(x), 2)] = np.nan
    unit = np.where(np.isinf(spread), 0, spread)
    return Signal(
        ids=rows.select(*key_of(model.profile), "time", gauge_of(None)),
        is_new=(rows["run"] == line.run).to_numpy(),
        values=values,
        variances=np.full(values.shape, _INPUT_VARIANCE),
        has_site=np.ones(x.shape, dtype=bool),
        features=features,
        names=encoder.inputs,
        to_features=lambda sizes: features.of(sizes / spread),
        to_units=lambda size: features.moves(size) * unit,
        model=line.model,
    )


def usual_error(calibration: Calibration, name: str) -> float:
    """Give the σ of which a shift's size is a multiple."""
    limits = calibration.measurements[name]
    return max(limits.quality.error, limits.intervals.typical_sigma)


@dataclass(frozen=True)
class _Components:
    """The components of one measurement's error variance in training, for a wafer of typical sigma."""

    patterns: Floats  # (modes, sites) in typical sigmas; the first is the level
    of_lot: Floats  # (modes,)
    of_wafer: Floats
    wander: Floats  # the part of `of_lot` that the next lots share


def result_signal(line: LineEvidence, results: pl.DataFrame) -> Signal | None:
    """Make the signal of how far some results are from the network's predictions; None if there are none."""
    calibration = line.model.calibration
    profile = line.profile
    names = gauged_numbers(profile)
    if not names or results.is_empty():
        return None

    def from_training() -> dict[str, _Components]:
        past = line.model.saved.unseen().sort("time", maintain_order=True).tail(_MOST_ROWS)
        return {name: _components(MeasurementView(past, profile, name), calibration) for name in names}

    components = line.model.once("components of the errors", from_training)
    views = {name: MeasurementView(results, profile, name) for name in names}
    tables = {name: _mean_residuals(views[name], components[name].patterns, line) for name in names}

    key = [LOT_TIME, *key_of(profile), GAUGE]
    ids = pl.concat(table.select(*key, RESULT_RUN) for table in tables.values())
    ids = ids.group_by(key).agg(pl.col(RESULT_RUN).max()).sort(key).tail(_MOST_ROWS)
    if ids.is_empty():
        return None
    values, variances, has_site, errors = [], [], [], []
    group_starts: list[int] = []
    in_units: Floats = np.empty((0, 0))  # (features, sites), block diagonal
    for name, own in components.items():
        table = ids.select(key).join(tables[name], key, how="left", nulls_equal=True, maintain_order="left")
        figures = table.drop(*key, RESULT_RUN).to_numpy().astype(float)
        noise, wafers, modes, sites = np.split(figures, [1, 2, 2 + len(own.patterns)], axis=1)
        values.append(modes)
        variances.append(noise * (own.of_lot + own.of_wafer / wafers))
        has_site.append(sites > 0)
        errors += [usual_error(calibration, name)] * sites.shape[1]
        level = len(in_units)
        group_starts += [level, level + 1] if len(own.patterns) > 1 else [level]
        sigma = calibration.measurements[name].intervals.typical_sigma
        in_units = _block_diagonal(in_units, own.patterns * sigma)

    wander = np.concatenate([own.wander for own in components.values()])
    return Signal(
        ids=ids.rename({LOT_TIME: "time"}),
        is_new=(ids[RESULT_RUN] == line.run).fill_null(False).to_numpy(),
        values=np.hstack(values),
        variances=np.hstack(variances),
        has_site=np.hstack(has_site),
        features=ResultFeatures(in_units / errors, np.array(group_starts), wander),
        names=[site for view in views.values() for site in view.sites],
        to_features=lambda sizes: _without_rounding(modes_of(in_units, sizes)),
        to_units=lambda size: size @ in_units,
        model=line.model,
    )


def _without_rounding(size: Floats) -> Floats:
    return np.where(np.abs(size) > 1e-9 * np.abs(size).max(), size, 0)


def _block_diagonal(a: Floats, b: Floats) -> Floats:
    return np.block([[a, np.zeros((len(a), b.shape[1]))], [np.zeros((len(b), a.shape[1])), b]])


def _mean_residuals(view: MeasurementView, patterns: Floats, line: LineEvidence) -> pl.DataFrame:
    """Give each lot, context and gauge its noise, its number of wafers, each mode, and each site's share."""
    intervals = line.model.calibration.measurements[view.name].intervals
    residual = sound_residuals(view, line.model.saved.model, intervals)
    modes = modes_of(patterns, scaled_errors(residual, intervals))
    noise = np.nan_to_num(intervals.sigma(view.raw_sigma) / intervals.typical_sigma, nan=1) ** 2
    has_dead_sensor = pl.col("lot").is_in(lots_with_dead_sensors(line.lot_means).implode())
    is_familiar = view.table.select(is_known_context(line.model) & ~has_dead_sensor).to_series()
    noise *= np.where(is_familiar, 1, _IF_UNFAMILIAR)

    figures = np.column_stack([noise, modes, ~np.isnan(residual)])
    names = [f"({number})" for number in range(figures.shape[1])]
    gauge = gauge_of(gauge_column(view.profile, view.name))
    wafers = view.table.select(LOT_TIME, *key_of(view.profile), gauge, RESULT_RUN)
    wafers = wafers.hstack(pl.DataFrame(figures, names, orient="row"))
    wafers = wafers[np.flatnonzero(~np.isnan(residual).all(1)), :]
    return wafers.group_by(LOT_TIME, *key_of(view.profile), GAUGE).agg(
        pl.col(RESULT_RUN).max(), pl.mean(names[0]), pl.len().alias("(wafers)"), pl.col(names[1:]).mean()
    )


def _components(past: MeasurementView, calibration: Calibration) -> _Components:
    past = past.with_sound_labels()
    intervals = calibration.measurements[past.name].intervals
    errors = scaled_errors(past.residual, intervals)
    patterns = np.vstack(pattern_groups(errors, site_positions(past)))
    noise = intervals.sigma(past.sigma)[:, None] / intervals.typical_sigma
    modes = modes_of(patterns, (errors / noise).clip(-_WINSORISE_AT, _WINSORISE_AT))  # (wafers, modes)
    total = np.square(modes).mean(0).clip(1e-6)

    lots = past.table.with_row_index("(row)").group_by(key_of(past.profile), maintain_order=True).agg("(row)")
    counts = lots["(row)"].list.len().cast(pl.Int64).to_numpy()
    sums = np.add.reduceat(modes[lots["(row)"].explode().to_numpy()], counts.cumsum() - counts)
    shared = _DEFAULT_LOT_SHARE * total
    if pairs := counts @ (counts - 1):  # of wafers in one lot
        shared = (np.square(sums).sum(0) - np.square(modes).sum(0)) / pairs
    groups = [pl.lit(""), *map(pl.col, context_columns(past.profile).values())]
    wander = np.max([_autocovariance(sums / counts[:, None], lots, group) for group in groups], axis=0)
    of_lot = np.maximum(shared, wander).clip(_LEAST_LOT_SHARE * total, total)
    return _Components(patterns, of_lot, of_wafer=total - of_lot, wander=wander.clip(0))


def _autocovariance(means: Floats, lots: pl.DataFrame, group: pl.Expr) -> Floats:
    """(modes,): of the means of lots that follow each other within a group."""
    numbered = lots.select(row=pl.int_range(pl.len()), group=group)
    pairs = [numbered.select("row", earlier=pl.col("row").shift(lag).over("group")) for lag in _LAGS]
    later, earlier = pl.concat(pairs).drop_nulls().to_numpy().T
    return np.asarray((means[later] * means[earlier]).sum(0) / max(len(later), 1))
