"""A trained model: wafers in, predictions and u out.

What a model has learned of how its errors move, and the measurements that it starts from.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import polars as pl

from hcm_monitor.model.earlier import EarlierInputs
from hcm_monitor.model.encoding import Encoder, SensorBaseline, guess_habits
from hcm_monitor.model.network import Network, each_block
from hcm_monitor.model.targets import Baseline, Derivation, Sites, Target
from hcm_monitor.profile import ColumnOrigin, Profile
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.covariance import Places, band_patterns, modes_of, usual_covariance
from hcm_monitor.stats.drift import (
    LEAST_HEADROOM,
    USUAL_SLOPES,
    Band,
    Evidence,
    TrackedHead,
    clues_of,
    estimate,
)
from hcm_monitor.stats.hcm import Scores
from hcm_monitor.stats.neighbours import Finder
from hcm_monitor.wafers import Wafers
from hcm_monitor.wafers.geometry import Figure, figure_of

REGION_DIRECTIONS = 16  # the same in every model, since a history stores each wafer's region
_AFTER_MAINTENANCE = 1.5  # on u and intervals, until a result shows whether there was a step


@dataclass(frozen=True)
class Followed:
    """What the tracker does to each wafer's scores."""

    shift: Floats  # (wafers, sites) in typical sigmas
    jump: Floats  # the size of a change that first shows in its own lot, likewise
    u_factor: Floats
    widen: Floats  # the factor on sigma
    headroom: Floats  # the factor on a percentile's limit for u
    shared: Floats  # the share of its variance that measuring its lot could still remove

    @classmethod
    def untouched(cls, wafers: int) -> "Followed":
        one = np.ones(wafers)
        zero = np.zeros(wafers)
        return cls(shift=zero[:, None], jump=zero, u_factor=one, widen=one, headroom=one, shared=zero)


@dataclass(frozen=True)
class Tracker:
    """Of one measurement."""

    bands: list[Band]
    rest: float  # the variance that lies in none of the bands
    head: TrackedHead

    def follow(self, wafers: Places, evidence: Evidence, finder: Finder) -> Followed:
        if not len(evidence.errors) and not wafers.just_serviced.any():
            return replace(Followed.untouched(len(wafers)), shared=self._shared_unaided(wafers))
        found = estimate(self.bands, self.rest, wafers, evidence, finder)
        clues = clues_of(found, wafers.noise)
        unchecked = np.where(_awaits_result(wafers, evidence.places), _AFTER_MAINTENANCE, 1)
        u_factor = clues.factor(self.head.u_slopes) * unchecked
        return Followed(
            shift=found.shift,
            jump=np.sqrt(found.jump),
            u_factor=u_factor,
            widen=clues.factor(self.head.width_slopes) * unchecked,
            headroom=u_factor.clip(1, self.head.headroom),
            shared=(found.shared.clip(0) + found.doubt) / (found.after + found.doubt),
        )

    def _shared_unaided(self, wafers: Places) -> Floats:
        shared = sum(band.variance * band.covariance.shared(wafers) for band in self.bands)
        own = sum(band.variance * band.covariance.own(wafers) for band in self.bands)
        return np.asarray(shared / (shared + own + self.rest * wafers.noise**2))


def _awaits_result(wafers: Places, measured: Places) -> Bools:
    """Whether a wafer's tool was just serviced, and no other wafer has been measured since."""
    awaits = np.zeros(len(wafers), dtype=bool)
    for row, column in zip(*np.nonzero(wafers.just_serviced), strict=True):
        since = measured.wafer[measured.contexts[:, column] == wafers.contexts[row, column]]
        awaits[row] |= (since == wafers.wafer[row]).all()
    return awaits


@dataclass(frozen=True)
class Tracking:
    trackers: dict[str, Tracker]  # classes have none
    directions: Floats  # (features, REGION_DIRECTIONS), from the network's inputs to a wafer's region
    tail: pl.DataFrame  # the latest measured wafers of training, as a table of evidence


def variance_outside(bands: list[Band], errors: Floats) -> float:
    inside = sum(modes_of(band.patterns, errors) @ band.patterns for band in bands)
    return float(np.median(np.square(errors - inside).mean(1)))


def usual_tracker(errors: Floats, positions: Floats | None, contexts: int) -> Tracker:
    """For a model of format 1, which learned none. `errors` are those of its training, out of sample."""
    bands = [Band(patterns, usual_covariance(contexts)) for patterns in band_patterns(errors, positions)]
    head = TrackedHead(USUAL_SLOPES, USUAL_SLOPES, LEAST_HEADROOM)
    return Tracker(bands, variance_outside(bands, errors), head)


Result = TypeVar("Result")


@dataclass(frozen=True)
class Block:
    """Some wafers, ready for the network."""

    rows: slice
    features: Floats
    levels: Floats
    given_origins: dict[str, Floats]


@dataclass(frozen=True)
class Predicted:
    scores: dict[str, Scores]  # in each measurement's unit
    regions: Floats  # (wafers, REGION_DIRECTIONS)


@dataclass(frozen=True)
class Model:
    profile: Profile
    encoder: Encoder
    targets: dict[str, Target]
    baselines: dict[str, Baseline]
    network: Network
    habits: SensorBaseline | None  # format 1 did not record them
    tracking: Tracking | None = None  # nor learn this
    earlier: EarlierInputs | None = None  # only format 1 has such inputs
    derivations: dict[str, Derivation] = field(default_factory=dict)  # of the measurements that have no head

    @cached_property
    def figures(self) -> dict[str, Figure]:
        return {name: figure_of(self.profile, name) for name in self.derivations}

    @cached_property
    def sensor_habits(self) -> SensorBaseline:
        return self.habits or guess_habits(self.encoder)

    def head_behind(self, name: str) -> str:
        """The measurement whose head gives this one its u."""
        return self.figures[name].sources[0] if name in self.figures else name

    def known_from(self, wafers: Wafers) -> pl.DataFrame:
        """These wafers' measurements, for `knowing`."""
        return self.earlier.known_from(wafers, self.encoder, self.targets) if self.earlier else pl.DataFrame()

    def knowing(self, later: list[pl.DataFrame]) -> "Model":
        """With more earlier metrology, if it takes any as inputs."""
        return replace(self, earlier=self.earlier.knowing(later)) if self.earlier else self

    def refusals(self, wafers: Wafers, x: Floats) -> pl.Series:
        """Why each wafer cannot be scored, in words; null if it can."""
        causes = {"over half of its inputs have no reading": self.encoder.too_sparse(x)}
        for name, measurement in self.profile.measurements.items():
            if isinstance(measurement.origin, ColumnOrigin):
                gaps = np.isnan(wafers.numbers(measurement.origin.column))
                causes[f"the origin of {name} is missing"] = np.any(gaps, axis=1)
        if not any(applies.any() for applies in causes.values()):
            return wafers.ids["problem"].alias("note")
        words = [pl.when(pl.Series(applies)).then(pl.lit(cause)) for cause, applies in causes.items()]
        return wafers.ids.select(note=pl.coalesce("problem", *words)).to_series()

    def on_blocks(self, work: Callable[[Block], Result], wafers: Wafers, x: Floats) -> list[Result]:
        """`x` is the wafers' raw inputs."""
        levels = self.encoder.levels(wafers)
        origins = given_origins(self.profile, self.targets, wafers, levels)
        earlier = self.earlier.features(wafers, list(self.encoder.context)) if self.earlier else None

        def work_on(rows: slice) -> Result:
            features = self.encoder.features(x[rows], levels[rows])
            if earlier is not None:
                features = np.hstack([features, earlier[rows]])
            return work(Block(rows, features, levels[rows], {name: origins[name][rows] for name in origins}))

        return each_block(work_on, x)

    def predict(self, wafers: Wafers, x: Floats) -> Predicted:
        """The network alone, which no measurement moves."""
        regions = np.zeros((len(x), REGION_DIRECTIONS), dtype=np.float32)

        def predict_block(block: Block) -> dict[str, Scores]:
            if self.tracking:
                regions[block.rows] = block.features @ self.tracking.directions
            return self.scores_of(block)

        pieces = self.on_blocks(predict_block, wafers, x)
        return Predicted({name: _joined([piece[name] for piece in pieces]) for name in self.targets}, regions)

    def scores_of(self, block: Block) -> dict[str, Scores]:
        """In each measurement's unit."""
        scores = {}
        for name, scaled in self.network(block.features, block.given_origins).items():
            target = self.targets[name]
            scores[name] = in_units(scaled, target.centre(block.levels), target.scale)
        for name, figure in self.figures.items():
            scores[name] = self.derivations[name](figure, Sites.of(figure, scores, block.features))
        return scores


def given_origins(
    profile: Profile, targets: dict[str, Target], wafers: Wafers, levels: Floats
) -> dict[str, Floats]:
    """The origins that are not learned, on the network's scale."""
    origins = {}
    for name, target in targets.items():
        origin = profile.measurements[name].origin
        if origin == "learned":
            continue
        values: Floats
        if isinstance(origin, ColumnOrigin):
            values = wafers.numbers(origin.column)
        elif origin == "mean":
            values = target.mean
        else:
            values = np.zeros_like(target.mean)
        by_site = np.broadcast_to(values, (len(wafers), len(target.mean)))
        origins[name] = target.scaled(by_site, levels)
    return origins


def in_units(scores: Scores, centre: Floats, scale: float) -> Scores:
    return Scores(
        prediction=centre + scale * scores.prediction,
        u=scale * scores.u,
        sigma=scale * scores.sigma,
    )


def _joined(pieces: list[Scores]) -> Scores:
    return Scores(
        prediction=np.concatenate([piece.prediction.T for piece in pieces], axis=1).T,
        u=np.concatenate([piece.u for piece in pieces]),
        sigma=np.concatenate([piece.sigma for piece in pieces]),
    )
