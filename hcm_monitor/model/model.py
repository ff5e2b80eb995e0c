"""A trained model: wafers in, predictions and u out."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.logs.wafers import Wafers
from hcm_monitor.method import Floats
from hcm_monitor.method.hcm import Scores
from hcm_monitor.model.earlier import Earlier, record_of
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.network import Network
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import ColumnOrigin, Profile

BLOCK = 512  # rows whose activations fit in a processor's cache


def given_origins(
    profile: Profile, targets: dict[str, Target], wafers: Wafers, levels: Floats
) -> dict[str, Floats]:
    """The origins that are not learned, on the network's scale."""
    origins = {}
    for name, target in targets.items():
        origin = profile.measurements[name].origin
        if origin != "learned":
            place = (
                wafers.numbers(origin.column)
                if isinstance(origin, ColumnOrigin)
                else target.mean * (origin == "mean")
            )
            origins[name] = target.scaled(np.broadcast_to(place, (len(wafers), len(target.mean))), levels)
    return origins


def in_units(scores: Scores, target: Target, levels: Floats) -> Scores:
    scale = target.scale
    return Scores(target.centre(levels) + scale * scores.prediction, scale * scores.u, scale * scores.sigma)


@dataclass(frozen=True)
class Model:
    profile: Profile
    encoder: Encoder
    targets: dict[str, Target]
    earlier: Earlier | None
    network: Network
    tail: pl.DataFrame  # the latest measurements of training, as `record` gives them

    def record(self, wafers: Wafers) -> pl.DataFrame:
        """What later wafers may know of these wafers' measurements."""
        if self.earlier is None:
            return self.tail
        return record_of(
            wafers, self.encoder, {name: self.targets[name] for name in self.earlier.measurements}
        )

    def earlier_features(self, wafers: Wafers, record: pl.DataFrame) -> Floats:
        if self.earlier is None:
            return np.empty((len(wafers), 0), dtype=np.float32)
        return self.earlier.features(wafers, list(self.encoder.context), record)

    def features(self, x: Floats, levels: Floats, earlier: Floats) -> Floats:
        encoded = self.encoder.features(x, levels)
        return np.hstack([encoded, earlier]) if self.earlier else encoded

    def refusals(self, wafers: Wafers, x: Floats) -> pl.Series:
        """Why each wafer cannot be scored, in words; null if it can."""
        causes = {"over half of its inputs have no reading": self.encoder.too_sparse(x)}
        for name, measurement in self.profile.measurements.items():
            if isinstance(measurement.origin, ColumnOrigin):
                gaps = np.isnan(wafers.numbers(measurement.origin.column))
                causes[f"the origin of {name} is missing"] = gaps.sum(1) > 0
        words = (pl.when(pl.Series(found)).then(pl.lit(cause)) for cause, found in causes.items())
        return wafers.ids.select(note=pl.coalesce("problem", *words)).to_series()

    def predict(self, wafers: Wafers, x: Floats, record: pl.DataFrame) -> dict[str, Scores]:
        """In each measurement's unit. `x` is the wafers' raw inputs."""
        levels, earlier = self.encoder.levels(wafers), self.earlier_features(wafers, record)
        given = given_origins(self.profile, self.targets, wafers, levels)
        blocks = []
        for rows in (slice(start, start + BLOCK) for start in range(0, max(len(x), 1), BLOCK)):
            features = self.features(x[rows], levels[rows], earlier[rows])
            scores = self.network(features, {name: origin[rows] for name, origin in given.items()})
            blocks.append({name: in_units(s, self.targets[name], levels[rows]) for name, s in scores.items()})
        return {name: _joined([block[name] for block in blocks]) for name in self.targets}


def _joined(blocks: list[Scores]) -> Scores:
    parts = zip(*((b.prediction, b.u, b.sigma) for b in blocks), strict=True)
    return Scores(*(np.concatenate(part) for part in parts))
