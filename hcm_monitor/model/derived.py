"""A derived figure's scores, from those of the sites that it is made of."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hcm_monitor.logs.geometry import Figure
from hcm_monitor.method import Floats
from hcm_monitor.method.hcm import Scores
from hcm_monitor.profile import Profile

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
