"""A trained model: wafers in, predictions and u out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.method import Floats
from hcm_monitor.method.hcm import Scores
from hcm_monitor.model.baseline import Baseline
from hcm_monitor.model.earlier import EarlierInputs, known_measurements, merge_known
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.habits import Habits
from hcm_monitor.model.network import Network
from hcm_monitor.model.targets import Target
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
class Model:
    profile: Profile
    encoder: Encoder
    targets: dict[str, Target]
    baselines: dict[str, Baseline]
    earlier: EarlierInputs | None  # None if earlier metrology is not an input
    network: Network
    habits: Habits | None  # format 1 did not record them
    tail: pl.DataFrame  # the latest measurements of training, as `known_from` gives them

    def known_from(self, wafers: Wafers) -> pl.DataFrame:
        """What later wafers may know of these wafers' measurements."""
        if self.earlier is None:
            return self.tail
        targets = {name: self.targets[name] for name in self.earlier.measurements}
        return known_measurements(wafers, self.encoder, targets)

    def tail_with(self, later: list[pl.DataFrame]) -> pl.DataFrame:
        """All that is known: the end of training, then these results of `known_from`."""
        return merge_known([self.tail, *later]) if self.earlier else self.tail

    def refusals(self, wafers: Wafers, x: Floats) -> pl.Series:
        """Why each wafer cannot be scored, in words; null if it can."""
        causes = {"over half of its inputs have no reading": self.encoder.too_sparse(x)}
        for name, measurement in self.profile.measurements.items():
            if isinstance(measurement.origin, ColumnOrigin):
                gaps = np.isnan(wafers.numbers(measurement.origin.column))
                causes[f"the origin of {name} is missing"] = np.any(gaps, axis=1)
        words = [pl.when(pl.Series(applies)).then(pl.lit(cause)) for cause, applies in causes.items()]
        return wafers.ids.select(note=pl.coalesce("problem", *words)).to_series()

    def blocks(self, wafers: Wafers, x: Floats, known: pl.DataFrame) -> Iterator[Block]:
        """At least one. `x` is the wafers' raw inputs, and `known` the earlier metrology."""
        levels = self.encoder.levels(wafers)
        origins = given_origins(self.profile, self.targets, wafers, levels)
        earlier = self.earlier.features(wafers, list(self.encoder.context), known) if self.earlier else None
        for start in range(0, max(len(x), 1), BLOCK):
            rows = slice(start, start + BLOCK)
            features = self.encoder.features(x[rows], levels[rows])
            if earlier is not None:
                features = np.hstack([features, earlier[rows]])
            yield Block(rows, features, levels[rows], {name: each[rows] for name, each in origins.items()})

    def predict(self, wafers: Wafers, x: Floats, known: pl.DataFrame) -> dict[str, Scores]:
        """In each measurement's unit."""
        pieces: dict[str, list[Scores]] = {name: [] for name in self.targets}
        for block in self.blocks(wafers, x, known):
            for name, scores in self.network(block.features, block.given_origins).items():
                target = self.targets[name]
                pieces[name].append(in_units(scores, target.centre(block.levels), target.scale))
        return {name: _joined(scores) for name, scores in pieces.items()}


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
