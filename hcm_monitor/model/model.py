"""A trained model: wafers in, predictions and u out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.logs.geometry import Figure, figure_of
from hcm_monitor.method import Floats
from hcm_monitor.method.hcm import Scores
from hcm_monitor.model.baseline import Baseline
from hcm_monitor.model.blocks import each_block
from hcm_monitor.model.derived import Derivation, Sites
from hcm_monitor.model.earlier import EarlierInputs
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.network import Network
from hcm_monitor.model.sensor_baseline import SensorBaseline, guess_habits
from hcm_monitor.model.targets import Target
from hcm_monitor.model.trackers import REGION_DIRECTIONS, Tracking
from hcm_monitor.profile import ColumnOrigin, Profile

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
