"""One measurement of a wafer table, as arrays."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from hcm_monitor.profile import Measurement, Profile, exceeds
from hcm_monitor.readers.frames import as_numbers
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.metrics import site_rms
from hcm_monitor.table import limits
from hcm_monitor.table.columns import Kind, MeasurementColumns, columns_of, identity, kind_of, measured_series
from hcm_monitor.wafers import Wafers
from hcm_monitor.wafers.geometry import Figure, PartialRange, figure_of


class _Column:
    """The column that `MeasurementColumns` has under the attribute's name, as a (wafers,) array."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, view: "MeasurementView", owner: type) -> Floats:
        return view.table.get_column(getattr(view.columns, self.name)).to_numpy()


@dataclass(frozen=True)
class MeasurementView:
    """One measurement of a wafer table, with NaN for null. Only the columns that are asked for must exist.

    A class has no value at any site, so whatever is worked out from sites is NaN or false for it, and
    callers need not ask which kind they have. No prediction is below the measurement's minimum, so the
    calibration, the tracker and health all see the errors of what is reported.
    """

    table: pl.DataFrame
    profile: Profile
    name: str

    def __len__(self) -> int:
        return self.table.height

    def filter(self, rows: Bools | pl.Expr) -> Self:
        return replace(self, table=self.table.filter(rows))

    def with_sound_labels(self) -> Self:
        """Keep the held-out wafers that were measured and are no outliers."""
        return self.filter(self.columns.has_baseline)

    @property
    def settings(self) -> Measurement:
        return self.profile.measurements[self.name]

    @property
    def kind(self) -> Kind:
        return kind_of(self.settings)

    @property
    def sites(self) -> tuple[str, ...]:
        return self.profile.targets(self.name)

    @cached_property
    def columns(self) -> MeasurementColumns:
        return columns_of(self.profile, self.name)

    @cached_property
    def minimum(self) -> float:
        """The physical floor, or -inf if there is none."""
        minimum = self.profile.minimum(self.name)
        return -np.inf if minimum is None else minimum

    def bounded(self, values: Floats) -> Floats:
        """Clip values to what is physically possible."""
        maximum = self.profile.maximum(self.name)
        return values if self.minimum == -np.inf else values.clip(self.minimum, maximum)

    # (wafers,)

    u = _Column()
    sigma = _Column()
    raw_u = _Column()
    raw_sigma = _Column()
    threshold = _Column()
    max_error = _Column()
    max_raw_error = _Column()
    widen = _Column()
    shift = _Column()
    level = _Column()
    risk = _Column()
    baseline = _Column()

    @cached_property
    def tolerance(self) -> Floats:
        return limits.tolerance(self.table, self.profile, self.name)

    @cached_property
    def error(self) -> Floats:
        """RMS over the sites measured, or 1 for a wrong class; NaN if unmeasured or unscored."""
        if self.kind.is_class:
            return (self.predicted_class != self.measured_class).cast(pl.Float64).to_numpy()
        return np.full(len(self), np.nan) if self._is_unmeasured else site_rms(self.residual)

    @property
    def error_series(self) -> pl.Series:
        return pl.Series(self.columns.error, self.error, nan_to_null=True)

    @property
    def predicted_class(self) -> pl.Series:
        return self.table[self.columns.pred[0]]

    @property
    def measured_class(self) -> pl.Series:
        return self.table[self.columns.measured[0]]

    # (wafers, sites)

    @cached_property
    def predicted(self) -> Floats:
        return self.bounded(self._by_site(self.columns.pred))

    @cached_property
    def raw_predicted(self) -> Floats:
        return self.bounded(self._by_site(self.columns.raw_pred))

    @cached_property
    def lower(self) -> Floats:
        return self.bounded(self._by_site(self.columns.lower))

    @cached_property
    def upper(self) -> Floats:
        return self.bounded(self._by_site(self.columns.upper))

    @cached_property
    def measured(self) -> Floats:
        return self._by_site(self.columns.measured)

    @cached_property
    def _is_unmeasured(self) -> bool:
        return bool(np.isnan(self.measured).all())

    @cached_property
    def best_known(self) -> Floats:
        """The measured value, or else the predicted one. A derived figure uses such sites as it has."""
        if self._is_unmeasured and not self.lacks_some_sites.any():
            return self.predicted
        values = np.where(np.isnan(self.measured), self.predicted, self.measured)
        rows = self.lacks_some_sites
        if rows.any():
            figure, sources = self._made_from
            partly = {name: source.filter(rows) for name, source in sources.items()}
            of_predicted = figure.of({name: source.predicted for name, source in partly.items()})
            roughness = (1 - self.share_measured[rows, None]) * (self.predicted[rows] - of_predicted)
            of_completed = figure.of({name: source.completed for name, source in partly.items()})
            values[rows] = self.bounded(of_completed + roughness)
        return values

    @property
    def completed(self) -> Floats:
        """The measured sites, and the others as predicted but moved along with those."""
        if self._is_unmeasured:
            return self.predicted
        count = np.sum(~np.isnan(self.residual), axis=1, keepdims=True)
        along = np.nansum(self.residual, axis=1, keepdims=True) / (count + 1)
        return np.where(np.isnan(self.measured), self.bounded(self.predicted + along), self.measured)

    # A derived figure has no measured value if one of its sites has none.

    @cached_property
    def _made_from(self) -> tuple[Figure, dict[str, Self]]:
        figure = figure_of(self.profile, self.name)
        return figure, {source: replace(self, name=source) for source in figure.sources}

    @cached_property
    def _has_no_site_measured(self) -> bool:
        sites = (site for source in self._made_from[1].values() for site in source.columns.measured)
        return not any(self.table.get_column(site).count() for site in sites)

    @cached_property
    def _measured_sites(self) -> Floats:
        figure, sources = self._made_from
        return figure.pick({name: source.measured for name, source in sources.items()})

    @cached_property
    def share_measured(self) -> Floats:
        """(wafers,): the share of a derived figure's sites that were read; 0 for any other measurement."""
        if not self.settings.derivation or self._has_no_site_measured:
            return np.zeros(len(self))
        return np.asarray(np.mean(~np.isnan(self._measured_sites), axis=1))

    @cached_property
    def lacks_some_sites(self) -> Bools:
        return (self.share_measured > 0) & (self.share_measured < 1)

    @cached_property
    def as_judged(self) -> Floats:
        """The measured values to compare with the spec. A range that lacks sites is that of the others."""
        if not self.settings.derivation or self._has_no_site_measured:
            return self.measured
        formula = PartialRange() if self.settings.range_of else self._made_from[0].formula
        rows = self.share_measured > 0
        values = self.measured.copy()
        values[rows, 0] = limits.as_by_hand(formula, self._measured_sites[rows])
        return values

    @property
    def residual(self) -> Floats:
        return self.measured - self.predicted

    @cached_property
    def raw_residual(self) -> Floats:
        return self.measured - self.raw_predicted

    @property
    def half_width(self) -> Floats:
        above = self.upper - self.predicted
        return np.maximum(above, self.predicted - self.lower) if self.profile.maximum(self.name) else above

    @property
    def covered(self) -> Floats:
        """1 where the interval holds the measured value, and 0 where it does not."""
        residual = self.residual
        is_inside = (np.abs(residual) <= self.half_width) & ~exceeds(self.minimum, self.measured)
        return np.where(np.isnan(residual), np.nan, is_inside)

    # The spec limits are (wafers, sites), or (wafers, 1) where all sites have the same.

    @cached_property
    def _spec(self) -> tuple[Floats, Floats]:
        return limits.spec_by_site(self.table, self.profile, self.name)

    @property
    def lower_spec(self) -> Floats:
        return self._spec[0]

    @property
    def upper_spec(self) -> Floats:
        return self._spec[1]

    @property
    def reachable_lower_spec(self) -> Floats:
        """NaN where the limit is at the minimum, since no wafer can cross it there."""
        return np.where(self.lower_spec > self.minimum, self.lower_spec, np.nan)

    @property
    def spec_at_every_site(self) -> tuple[Floats, Floats]:
        shape = (len(self), len(self.sites))
        return np.broadcast_to(self.lower_spec, shape), np.broadcast_to(self.upper_spec, shape)

    @cached_property
    def has_limit(self) -> Bools:
        if self.kind.is_class:
            return limits.rejects(self.table, self.profile, self.name)[:, None]
        return ~np.isnan(self.lower_spec) | ~np.isnan(self.upper_spec)

    @cached_property
    def is_out_as_measured(self) -> Bools:
        """(wafers,): whether the gauge found any site out of spec."""
        if self.kind.is_class:
            return self.is_rejected(self.measured_class)
        return np.asarray(self.is_site_out_as_measured.any(1))

    @property
    def is_site_out_as_measured(self) -> Bools:
        """(wafers, sites): likewise for each. A range that lacks sites can only prove too large."""
        is_low = exceeds(self.lower_spec, self.as_judged) & ~np.isnan(self.measured)
        return is_low | exceeds(self.as_judged, self.upper_spec)

    @property
    def is_out_as_predicted(self) -> Bools:
        """(wafers,): whether any site that was not measured is predicted out of spec."""
        if self.kind.is_class:
            is_open = self.measured_class.is_null().to_numpy()
            return np.asarray(self.is_rejected(self.predicted_class) & is_open)
        return np.asarray((self.outside_spec(self.best_known) & np.isnan(self.measured)).any(1))

    def is_rejected(self, labels: pl.Series) -> Bools:
        """Say for each wafer whether its spec rejects its class in `labels`."""
        is_rejected = np.zeros(len(self), dtype=bool)
        for label in labels.drop_nulls().unique():
            has_label = labels.eq_missing(label).to_numpy()
            is_rejected |= has_label & limits.rejects(self.table, self.profile, self.name, label)
        return is_rejected

    def outside_spec(self, values: Floats) -> Bools:
        """Say whether each value lies beyond a limit. One that is on the limit does not."""
        return exceeds(self.lower_spec, values) | exceeds(values, self.upper_spec)

    @property
    def interval_crosses_spec(self) -> Bools:
        return exceeds(self.lower_spec, self.lower) | exceeds(self.upper, self.upper_spec)

    def past_spec(self, values: Floats) -> Floats:
        """Measure how far each value lies outside the spec: negative inside it, and -inf if unknown."""
        lower = np.where(values < self.minimum, self.lower_spec, self.reachable_lower_spec)
        distance = np.fmax(lower - values, values - self.upper_spec)
        distance[np.isnan(distance)] = -np.inf
        return np.asarray(distance)

    def _by_site(self, names: list[str]) -> Floats:
        if self.kind.is_class:
            return np.full((len(self), 1), np.nan)
        return as_numbers(self.table, names)


def views_of(table: pl.DataFrame, profile: Profile) -> list[MeasurementView]:
    return [MeasurementView(table, profile, name) for name in profile.measurements]


def is_out_as_measured(wafers: Wafers, profile: Profile, name: str) -> Bools:
    """Say which wafers a gauge found out of a measurement's spec, before any of them is scored."""
    table = identity(wafers, profile).hstack(measured_series(wafers, profile))
    return MeasurementView(table, profile, name).is_out_as_measured
