"""A trained model: wafers in, predictions and u out."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.logs.geometry import Figure, figure_of
from hcm_monitor.method import Floats
from hcm_monitor.method.hcm import Scores
from hcm_monitor.model.baseline import Baseline
from hcm_monitor.model.derived import Derivation, Sites
from hcm_monitor.model.earlier import EarlierInputs
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.habits import Habits
from hcm_monitor.model.network import Network
from hcm_monitor.model.targets import Target
from hcm_monitor.model.trackers import REGION_DIRECTIONS, Tracking
from hcm_monitor.profile import ColumnOrigin, Profile

BLOCK = 512  # rows whose activations fit in a processor's cache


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
    habits: Habits | None  # format 1 did not record them
    tracking: Tracking | None = None  # nor learn this
    earlier: EarlierInputs | None = None  # only format 1 has such inputs
    derivations: dict[str, Derivation] = field(default_factory=dict)  # of the measurements that have no head

    @cached_property
    def figures(self) -> dict[str, Figure]:
        return {name: figure_of(self.profile, name) for name in self.derivations}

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
        words = [pl.when(pl.Series(applies)).then(pl.lit(cause)) for cause, applies in causes.items()]
        return wafers.ids.select(note=pl.coalesce("problem", *words)).to_series()

    def blocks(self, wafers: Wafers, x: Floats) -> Iterator[Block]:
        """At least one. `x` is the wafers' raw inputs."""
        levels = self.encoder.levels(wafers)
        origins = given_origins(self.profile, self.targets, wafers, levels)
        earlier = self.earlier.features(wafers, list(self.encoder.context)) if self.earlier else None
        for start in range(0, max(len(x), 1), BLOCK):
            rows = slice(start, start + BLOCK)
            features = self.encoder.features(x[rows], levels[rows])
            if earlier is not None:
                features = np.hstack([features, earlier[rows]])
            yield Block(rows, features, levels[rows], {name: each[rows] for name, each in origins.items()})

    def predict(self, wafers: Wafers, x: Floats) -> Predicted:
        """The network alone, which no measurement moves."""
        pieces: dict[str, list[Scores]] = {name: [] for name in self.targets}
        regions = np.zeros((len(x), REGION_DIRECTIONS), dtype=np.float32)
        for block in self.blocks(wafers, x):
            if self.tracking:
                regions[block.rows] = block.features @ self.tracking.directions
            for name, scores in self.scores_of(block).items():
                pieces[name].append(scores)
        return Predicted({name: _joined(scores) for name, scores in pieces.items()}, regions)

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
        prediction=np.concatenate([piece.prediction for piece in pieces]),
        u=np.concatenate([piece.u for piece in pieces]),
        sigma=np.concatenate([piece.sigma for piece in pieces]),
    )
