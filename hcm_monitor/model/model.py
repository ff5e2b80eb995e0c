"""A trained model: wafers in, predictions and u out; and its trackers, which follow drift in its errors.

The fields of `Model`, and of the records within it, are the keys of model.json.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl
from pydantic import ConfigDict, with_config

from hcm_monitor.model.encoding import EarlierInputs, Encoder, SensorBaseline, guess_sensor_baseline
from hcm_monitor.model.network import Network, Result, each_block
from hcm_monitor.model.targets import Baseline, Derivation, Sites, Target
from hcm_monitor.profile import ColumnOrigin, Profile
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.covariance import NeighbourFinder, Places, modes_of, pattern_groups, usual_covariance
from hcm_monitor.stats.drift import (
    LEAST_HEADROOM,
    USUAL_SLOPES,
    Evidence,
    PatternGroup,
    estimate,
    head_features,
)
from hcm_monitor.stats.hcm import Scores
from hcm_monitor.wafers import Wafers
from hcm_monitor.wafers.geometry import Figure, figure_of

REGION_DIRECTIONS = 16  # the same in every model, since a history stores each wafer's region
_AFTER_MAINTENANCE = 1.5  # on u and intervals, until a result shows whether there was a step change


@dataclass(frozen=True)
class DriftCorrection:
    """What the tracker does to each wafer's scores."""

    shift: Floats  # (wafers, sites) in typical sigmas
    jump: Floats  # the size of a step change that first shows in its own lot, likewise
    u_factor: Floats
    widen: Floats  # the factor on sigma
    headroom: Floats  # the factor on a percentile's limit for u
    shared: Floats  # the share of its variance that measuring its lot could still remove

    @classmethod
    def untouched(cls, wafers: int) -> "DriftCorrection":
        one = np.ones(wafers)
        zero = np.zeros(wafers)
        return cls(shift=zero[:, None], jump=zero, u_factor=one, widen=one, headroom=one, shared=zero)


@dataclass(frozen=True)
class Tracker:
    """How the errors of one measurement move along the line, and what that does to u and to intervals."""

    bands: list[PatternGroup]
    rest: float  # the variance that lies in none of the bands
    u_slopes: Floats
    width_slopes: Floats  # u is a mean error and an interval a quantile, so they may differ
    headroom: float  # up to this factor on u, a percentile's limit rises with it: that much is usual

    def follow(self, wafers: Places, evidence: Evidence, finder: NeighbourFinder) -> DriftCorrection:
        """Correct the wafers' scores by the measurements in `evidence`."""
        if not len(evidence.errors) and not wafers.just_serviced.any():
            shared = sum(band.variance * band.covariance.shared(wafers) for band in self.bands)
            own = sum(band.variance * band.covariance.own(wafers) for band in self.bands)
            total = shared + own + self.rest * wafers.noise**2
            return replace(DriftCorrection.untouched(len(wafers)), shared=shared / total)
        found = estimate(self.bands, self.rest, wafers, evidence, finder)
        features = head_features(found, wafers.noise)
        unchecked = np.where(_awaits_result(wafers, evidence.places), _AFTER_MAINTENANCE, 1)
        u_factor = features.factor(self.u_slopes) * unchecked
        return DriftCorrection(
            shift=found.shift,
            jump=np.sqrt(found.own_step),
            u_factor=u_factor,
            widen=features.factor(self.width_slopes) * unchecked,
            headroom=u_factor.clip(1, self.headroom),
            shared=(found.shared.clip(0) + found.step_variance) / (found.after + found.step_variance),
        )


def _awaits_result(wafers: Places, measured: Places) -> Bools:
    """Tell which wafers' tools were just serviced, with no other wafer measured since."""
    awaits = np.zeros(len(wafers), dtype=bool)
    for row, column in zip(*np.nonzero(wafers.just_serviced), strict=True):
        since = measured.wafer[measured.contexts[:, column] == wafers.contexts[row, column]]
        awaits[row] |= (since == wafers.wafer[row]).all()
    return awaits


def variance_outside(bands: list[PatternGroup], errors: Floats) -> float:
    inside = sum(modes_of(band.patterns, errors) @ band.patterns for band in bands)
    return float(np.median(np.square(errors - inside).mean(1)))


def usual_tracker(errors: Floats, positions: Floats | None, contexts: int) -> Tracker:
    """Make a default tracker from the held-out errors of a model of format 1, which learned none."""
    bands = [
        PatternGroup(patterns, usual_covariance(contexts)) for patterns in pattern_groups(errors, positions)
    ]
    rest = variance_outside(bands, errors)
    return Tracker(bands, rest, u_slopes=USUAL_SLOPES, width_slopes=USUAL_SLOPES, headroom=LEAST_HEADROOM)


@dataclass(frozen=True)
class Tracking:
    trackers: dict[str, Tracker]  # classes have none
    directions: Floats  # (features, REGION_DIRECTIONS), from the network's inputs to a wafer's region
    tail: pl.DataFrame  # the latest measured wafers of training, as a table of evidence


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


@with_config(ConfigDict(arbitrary_types_allowed=True))
@dataclass(frozen=True, kw_only=True)
class Model:
    """All that is needed to predict. In the methods, `x` is the wafers' raw inputs."""

    profile: Profile
    encoder: Encoder
    targets: dict[str, Target]
    baselines: dict[str, Baseline]
    tracking: Tracking | None = None  # format 1 did not learn this
    earlier: EarlierInputs | None = None  # only format 1 has such inputs
    network: Network
    habits: SensorBaseline | None  # format 1 did not record them
    derivations: dict[str, Derivation] = field(default_factory=dict)  # of the measurements that have no head

    @cached_property
    def figures(self) -> dict[str, Figure]:
        return {name: figure_of(self.profile, name) for name in self.derivations}

    @cached_property
    def sensor_baseline(self) -> SensorBaseline:
        return self.habits or guess_sensor_baseline(self.encoder)

    def head_behind(self, name: str) -> str:
        """Name the measurement whose head gives this one its u."""
        return self.figures[name].sources[0] if name in self.figures else name

    def known_from(self, wafers: Wafers) -> pl.DataFrame:
        """Put these wafers' measurements in the form that `knowing` takes."""
        return self.earlier.known_from(wafers, self.encoder, self.targets) if self.earlier else pl.DataFrame()

    def knowing(self, later: list[pl.DataFrame]) -> "Model":
        """Add to the earlier metrology, if the model takes any as inputs."""
        return replace(self, earlier=self.earlier.knowing(later)) if self.earlier else self

    def refusals(self, wafers: Wafers, x: Floats) -> pl.Series:
        """Say why each wafer cannot be scored; null if it can."""
        causes = {"over half of its inputs have no reading": self.encoder.too_sparse(x)}
        for name, columns in origin_columns(self.profile).items():
            causes[f"the origin of {name} is missing"] = np.any(np.isnan(wafers.numbers(columns)), axis=1)
        if not any(applies.any() for applies in causes.values()):
            return wafers.ids["problem"].alias("note")
        words = [pl.when(pl.Series(applies)).then(pl.lit(cause)) for cause, applies in causes.items()]
        return wafers.ids.select(note=pl.coalesce("problem", *words)).to_series()

    def predict(self, wafers: Wafers, x: Floats) -> Predicted:
        """Score the wafers by the network alone, with no tracking."""
        regions = np.zeros((len(x), REGION_DIRECTIONS), dtype=np.float32)

        def predict_block(block: Block) -> dict[str, Scores]:
            if self.tracking:
                regions[block.rows] = block.features @ self.tracking.directions
            return self.scores_of(block)

        pieces = self.on_blocks(predict_block, wafers, x)
        scores = {name: stack_scores([piece[name] for piece in pieces]) for name in self.targets}
        return Predicted(scores, regions)

    def on_blocks(self, work: Callable[[Block], Result], wafers: Wafers, x: Floats) -> list[Result]:
        """Encode the wafers in blocks, and do `work` on each, on several cores."""
        levels = self.encoder.levels(wafers)
        origins = given_origins(self.profile, self.targets, wafers, levels)
        earlier = self.earlier.features(wafers, list(self.encoder.context)) if self.earlier else None

        def work_on(rows: slice) -> Result:
            features = self.encoder.features(x[rows], levels[rows])
            if earlier is not None:
                features = np.hstack([features, earlier[rows]])
            return work(Block(rows, features, levels[rows], {name: origins[name][rows] for name in origins}))

        return each_block(work_on, x)

    def scores_of(self, block: Block) -> dict[str, Scores]:
        """Score one block, in each measurement's unit."""
        scores = {}
        for name, scaled in self.network(block.features, block.given_origins).items():
            target = self.targets[name]
            scores[name] = in_units(scaled, target.centre(block.levels), target.scale)
        for name, figure in self.figures.items():
            scores[name] = self.derivations[name](figure, Sites.of(figure, scores, block.features))
        return scores


def origin_columns(profile: Profile) -> dict[str, tuple[str, ...]]:
    """Give by measurement the columns that hold a fab's own prediction."""
    origins = {name: each.origin for name, each in profile.measurements.items()}
    return {name: origin.column for name, origin in origins.items() if isinstance(origin, ColumnOrigin)}


def given_origins(
    profile: Profile, targets: dict[str, Target], wafers: Wafers | None, levels: Floats
) -> dict[str, Floats]:
    """Give the origins that are not learned, on the network's scale. Those in columns need `wafers`."""
    origins = {}
    for name, target in targets.items():
        origin = profile.measurements[name].origin
        values: Floats
        if isinstance(origin, ColumnOrigin) and wafers is not None:
            values = wafers.numbers(origin.column)
        elif origin == "mean":
            values = target.mean
        elif origin == "zero":
            values = np.zeros_like(target.mean)
        else:
            continue
        by_site = np.broadcast_to(values, (len(levels), len(target.mean)))
        origins[name] = target.scaled(by_site, levels)
    return origins


def in_units(scores: Scores, centre: Floats, scale: float) -> Scores:
    return Scores(centre + scale * scores.prediction, u=scale * scores.u, sigma=scale * scores.sigma)


def stack_scores(pieces: list[Scores]) -> Scores:
    return Scores(
        prediction=np.concatenate([piece.prediction.T for piece in pieces], axis=1).T,
        u=np.concatenate([piece.u for piece in pieces]),
        sigma=np.concatenate([piece.sigma for piece in pieces]),
    )
