"""Each measurement in a model: its scaling, the baseline that it has to beat, and figures derived from it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.hcm import Scores
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import Wafers
from hcm_monitor.wafers.geometry import Figure

_LEAST_SHARE = 0.25  # of the usual σ̂, which is zero wherever d̂ happens to reach the unit sphere
_MOST_SHARE = 1e3
_VALUES_AT_ONCE = 30_000


@dataclass(frozen=True)
class Target:
    """Takes a measurement's values to the network's scale."""

    columns: list[str]
    classes: list[str]  # empty for a number
    mean: Floats  # (sites,)
    offsets: Floats  # (context levels, sites)
    scale: float  # one for all sites
    low: Floats  # a value outside these is an outlier
    high: Floats

    def read(self, wafers: Wafers) -> Floats:
        return read_values(wafers, self.columns, self.classes)

    def scaled(self, values: Floats, levels: Floats) -> Floats:
        return (values - self.centre(levels)) / self.scale

    def centre(self, levels: Floats) -> Floats:
        """Give the mean of each wafer's context, or zero for classes, which stay one-hot."""
        if self.classes:
            return np.zeros((len(levels), 1))
        centre = self.offsets.T @ levels.T.astype(float)
        centre += self.mean[:, None]
        return np.asarray(centre.T)

    def wild(self, values: Floats) -> Bools:
        """Mark the wafers that have an outlier at any site."""
        return np.asarray(((values < self.low) | (values > self.high)).any(1))

    def is_outlier_in(self, columns: list[str]) -> pl.Expr:
        """Do the same in a table that has a column for each site."""
        if self.classes:
            return pl.repeat(False, pl.len())
        ends = zip(columns, self.low, self.high, strict=True)
        outside = (~pl.col(column).is_between(low, high) for column, low, high in ends)
        return pl.any_horizontal(outside).fill_null(False)

    def without_outliers(self, values: Floats) -> Floats:
        return np.where(self.wild(values)[:, None], np.nan, values)

    def sound_rows(self, view: MeasurementView) -> MeasurementView:
        """Keep the wafers that were scored, and measured with a plausible result."""
        return view.filter(~np.isnan(view.error) & ~self.wild(view.measured))


def read_values(wafers: Wafers, columns: list[str], classes: list[str]) -> Floats:
    """Read (wafers, sites), with NaN where unmeasured. Classes are one-hot, and a new class is all zeros."""
    if not classes:
        return wafers.numbers(columns)
    labels = wafers.column(columns[0])
    one_hot = [(labels == label).cast(pl.Float64).to_numpy() for label in classes]
    return np.array(one_hot).T


@dataclass(frozen=True)
class Baseline:
    """The mean for a wafer's context and settings. A setting is an input with only a few values."""

    inputs: list[int]  # the places of the settings among the inputs
    values: list[Floats]  # that each had in training
    mean: Floats  # (sites,)
    offsets: Floats  # (context levels and then the settings' values, sites)

    def __call__(self, x: Floats, levels: Floats) -> Floats:
        marks = [setting_marks(x[:, i], values) for i, values in zip(self.inputs, self.values, strict=True)]
        return self.mean + np.hstack([levels, *marks]) @ self.offsets


def setting_marks(readings: Floats, values: Floats) -> Floats:
    """Encode a setting as one-hot. A new value is all zeros."""
    return np.asarray(readings[:, None] == values, dtype=np.float32)


@dataclass(frozen=True)
class Sites:
    """What the network says of a figure's sites."""

    prediction: Floats  # (wafers, sites)
    sigma: Floats  # (wafers,)
    features: Floats  # (wafers, features): its inputs

    @classmethod
    def of(cls, figure: Figure, scores: Mapping[str, Scores], features: Floats) -> "Sites":
        prediction = figure.pick({source: scores[source].prediction for source in figure.sources})
        sigma = np.linalg.norm([scores[source].sigma for source in figure.sources], axis=0)
        return cls(prediction, sigma, features)


def relative(values: Floats, usual: float) -> Floats:
    return (values / usual).clip(_LEAST_SHARE, _MOST_SHARE)


def roughness(figure: Figure, prediction: Floats, errors: Floats, size: Floats) -> Floats:
    """Give what the `errors` of some real wafers, times `size`, add to the figure of the predicted sites."""
    batches = min(1 + prediction.size * len(errors) // _VALUES_AT_ONCE, len(errors))
    by_site = np.ascontiguousarray(prediction.T)  # a formula is much quicker with the wafers last in memory
    total = np.zeros(len(prediction))
    for draws in np.array_split(errors, batches):
        drawn = np.ascontiguousarray(draws)[:, :, None] * size + by_site
        total += figure.formula(drawn.mT).sum(0)
    return np.asarray(total / len(errors) - figure.formula(by_site.T))


@dataclass(frozen=True)
class Expectation:
    """How a range or deviation of real sites exceeds that of the predicted ones, which are smoother."""

    errors: Floats  # (draws, sites) of some training wafers, at the usual σ̂
    power: float  # of σ̂, by which those grow
    slopes: Floats  # (features,) for what the sites' σ̂ does not tell of their roughness
    intercept: float


@dataclass(frozen=True)
class Derivation:
    """Scores a derived figure from the scores of its sites."""

    usual_sigma: float  # of the sites
    usual_value: float
    expectation: Expectation | None  # None for a linear figure
    u_slopes: Floats  # of log u, one for each of `u_features`

    def __call__(self, figure: Figure, sites: Sites) -> Scores:
        value = self.value(figure, sites)
        u = np.exp(self.u_features(sites, value) @ self.u_slopes)
        return Scores(prediction=value[:, None], u=u, sigma=u * np.sqrt(np.pi / 2))

    def value(self, figure: Figure, sites: Sites) -> Floats:
        smooth = figure.formula(sites.prediction)
        fitted = self.expectation
        if fitted is None:
            return smooth
        noise = relative(sites.sigma, self.usual_sigma)
        added = roughness(figure, sites.prediction, fitted.errors, noise**fitted.power)
        added += sites.features @ fitted.slopes + fitted.intercept
        return np.asarray(smooth + added.clip(0))

    def u_features(self, sites: Sites, value: Floats) -> Floats:
        """Give a constant, the sites' σ̂, and the size of a range or deviation, which errs more when large."""
        size = relative(value, self.usual_value) if self.expectation else np.ones(len(value))
        noise = relative(sites.sigma, self.usual_sigma)
        return np.column_stack([np.ones(len(value)), np.log(noise), np.log(size)])
