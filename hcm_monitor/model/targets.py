"""A measurement's values to and from the network's scale.

The best that can be said of a wafer without a model, which a model has to beat.

A derived figure's scores, from those of the sites that it is made of.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.hcm import Scores
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import Wafers
from hcm_monitor.wafers.geometry import Figure

_WILD_SPANS = 8  # of the 10th to 90th percentile: about twenty standard deviations
_FEWEST_IN_CONTEXT = 5  # measured wafers, from which a rare product's level counts as plausible


@dataclass(frozen=True)
class Target:
    columns: list[str]
    classes: list[str]  # empty for a number
    mean: Floats  # (sites,)
    offsets: Floats  # (context levels, sites)
    scale: float  # one for all sites
    low: Floats  # a value outside these is wild
    high: Floats

    def read(self, wafers: Wafers) -> Floats:
        return read_values(wafers, self.columns, self.classes)

    def scaled(self, values: Floats, levels: Floats) -> Floats:
        return (values - self.centre(levels)) / self.scale

    def centre(self, levels: Floats) -> Floats:
        """Classes stay one-hot."""
        if self.classes:
            return np.zeros((len(levels), 1))
        centre = self.offsets.T @ levels.T.astype(float)
        centre += self.mean[:, None]
        return np.asarray(centre.T)

    def wild(self, values: Floats) -> Bools:
        return np.asarray(((values < self.low) | (values > self.high)).any(1))

    def is_wild_in(self, columns: list[str]) -> pl.Expr:
        """`wild`, of a table that has a column for each site."""
        if self.classes:
            return pl.repeat(False, pl.len())
        ends = zip(columns, self.low, self.high, strict=True)
        outside = (~pl.col(column).is_between(low, high) for column, low, high in ends)
        return pl.any_horizontal(outside).fill_null(False)

    def without_wild(self, values: Floats) -> Floats:
        return np.where(self.wild(values)[:, None], np.nan, values)

    def sound_rows(self, view: MeasurementView) -> MeasurementView:
        """The wafers that were scored, and measured with a plausible result."""
        return view.filter(~np.isnan(view.error) & ~self.wild(view.measured))


def read_values(wafers: Wafers, columns: list[str], classes: list[str]) -> Floats:
    """(wafers, sites), NaN where unmeasured. Classes are one-hot, and a new class is all zeros."""
    if not classes:
        return wafers.numbers(columns)
    labels = wafers.column(columns[0])
    one_hot = [(labels == label).cast(pl.Float64).to_numpy() for label in classes]
    return np.array(one_hot).T


def plausible_range(y: Floats, levels: Floats) -> tuple[Floats, Floats]:
    """Far enough from the bulk that only a faulty record lies outside. A rare product is not wild."""
    low, high = np.nanquantile(y, [0.1, 0.9], axis=0)
    reach = np.where(high > low, _WILD_SPANS * (high - low), np.inf)
    measured = ~np.isnan(y).all(1)
    for members in (levels.T > 0) & measured:
        if members.sum() >= _FEWEST_IN_CONTEXT:
            middle = pl.DataFrame(y[members], nan_to_null=True, orient="row").median().to_numpy()[0]
            low = np.fmin(low, middle)
            high = np.fmax(high, middle)
    outside = (y < low - reach) | (y > high + reach)
    are_many = outside.any(1).sum() > max(5, 0.05 * measured.sum())
    if are_many and len(np.unique(y[outside])) > 2:
        reach = np.full_like(reach, np.inf)  # so many different values are a population, not faults
    return low - reach, high + reach


@dataclass(frozen=True)
class Baseline:
    """The usual value for a wafer's context and settings. A setting is an input with only a few values."""

    inputs: list[int]  # the places of the settings among the inputs
    values: list[Floats]  # that each had in training
    mean: Floats  # (sites,)
    offsets: Floats  # (context levels and then the settings' values, sites)

    def __call__(self, x: Floats, levels: Floats) -> Floats:
        marks = [setting_marks(x[:, i], values) for i, values in zip(self.inputs, self.values, strict=True)]
        return self.mean + np.hstack([levels, *marks]) @ self.offsets


def setting_marks(readings: Floats, values: Floats) -> Floats:
    """One-hot; a new value is all zeros."""
    return np.asarray(readings[:, None] == values, dtype=np.float32)


_LEAST_SHARE = 0.25  # of the usual σ̂, which is zero wherever d̂ happens to reach the unit sphere
_MOST_SHARE = 1e3
_CELLS_AT_ONCE = 30_000


def is_computed(profile: Profile, name: str) -> bool:
    """Whether training leaves it to the sites. One with an origin of its own gets a head instead."""
    measurement = profile.measurements[name]
    return measurement.derivation is not None and measurement.origin == "learned"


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


@dataclass(frozen=True)
class Roughness:
    """What a real wafer adds to the range or deviation of its smooth, predicted sites."""

    errors: Floats  # (draws, sites) of some training wafers, at the usual σ̂
    power: float  # of σ̂, by which those grow

    def added(self, figure: Figure, prediction: Floats, noise: Floats) -> Floats:
        size = noise[:, None] ** self.power
        batches = min(1 + prediction.size * len(self.errors) // _CELLS_AT_ONCE, len(self.errors))
        draws = np.array_split(self.errors[:, None], batches)
        drawn = np.concatenate([figure.formula(prediction + size * errors) for errors in draws])
        return np.asarray(drawn.mean(0) - figure.formula(prediction))


@dataclass(frozen=True)
class Expectation:
    """Of a figure that is not linear in its sites. It is never below that of the predicted sites."""

    roughness: Roughness
    slopes: Floats  # (features,) for what the sites' σ̂ does not tell of their roughness
    intercept: float

    def __call__(self, figure: Figure, sites: Sites, noise: Floats) -> Floats:
        added = self.roughness.added(figure, sites.prediction, noise)
        added += sites.features @ self.slopes + self.intercept
        return np.asarray(figure.formula(sites.prediction) + added.clip(0))


@dataclass(frozen=True)
class Derivation:
    usual_sigma: float  # of the sites
    usual_value: float
    expectation: Expectation | None  # None for a linear figure
    u_slopes: Floats  # of log u, one for each of the clues

    def __call__(self, figure: Figure, sites: Sites) -> Scores:
        value = self.value(figure, sites)
        u = np.exp(self.clues(sites, value) @ self.u_slopes)
        return Scores(prediction=value[:, None], u=u, sigma=u * np.sqrt(np.pi / 2))

    def value(self, figure: Figure, sites: Sites) -> Floats:
        if self.expectation is None:
            return figure.formula(sites.prediction)
        return self.expectation(figure, sites, relative(sites.sigma, self.usual_sigma))

    def clues(self, sites: Sites, value: Floats) -> Floats:
        """A constant, the sites' σ̂, and the size of a range or deviation, which errs more when large."""
        size = relative(value, self.usual_value) if self.expectation else np.ones(len(value))
        noise = relative(sites.sigma, self.usual_sigma)
        return np.column_stack([np.ones(len(value)), np.log(noise), np.log(size)])
