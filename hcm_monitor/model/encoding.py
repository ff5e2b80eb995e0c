"""From a table of wafers to the network's inputs, and to what is unfamiliar about them."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.logs.wafers import Wafers
from hcm_monitor.method import Bools, Floats
from hcm_monitor.method.novelty import Novelty, fit_novelty
from hcm_monitor.model.network import soft_clip


@dataclass(frozen=True)
class Encoder:
    inputs: list[str]
    context: dict[str, list[str]]  # the values seen in training; "" stands for none
    novelty: Novelty
    median: Floats
    scale: Floats  # infinite for an input that never varied
    low: Floats  # the usual range: 1st to 99th percentile
    high: Floats
    gap_share: Floats

    def levels(self, wafers: Wafers) -> Floats:
        return one_hot(wafers, self.context)

    def features(self, x: Floats, levels: Floats) -> Floats:
        """Scaled and softly clipped inputs, a mark for each gap, and the context."""
        gaps = np.isnan(x)
        z = (x - self.median) / self.scale
        if len(rows := np.flatnonzero(gaps.any(1))):
            spread = np.where(np.isinf(self.novelty.scale), 0, self.novelty.scale)
            implied = self.novelty.centre(levels[rows]) + spread * self.novelty.standardise(
                x[rows], levels[rows]
            )
            z[rows] = np.where(gaps[rows], (implied - self.median) / self.scale, z[rows])
        clipped = soft_clip(z.clip(-1e6, 1e6, out=z).astype(np.float32))
        return np.concatenate([clipped, gaps[:, self._marked], levels], axis=1, dtype=np.float32)

    @property
    def _marked(self) -> Bools:
        return (self.gap_share >= 0.005) & (self.gap_share < 1)

    def changed_constants(self, x: Floats) -> Bools:
        """The network cannot have learned anything about these. The slack forgives float32 storage."""
        fixed, changed = np.isinf(self.scale) & (self.gap_share < 1), np.zeros_like(x, dtype=bool)
        changed[:, fixed] = (
            np.abs(x[:, fixed] - self.median[fixed]) > 1e-6 * np.abs(self.median[fixed]) + 1e-12
        )
        return changed

    def new_gaps(self, x: Floats) -> Bools:
        return np.asarray(np.isnan(x) & ((self.gap_share == 0) & np.isfinite(self.scale)))

    def new_context(self, wafers: Wafers) -> dict[str, Bools]:
        return {name: ~_labels(wafers, name).is_in(seen).to_numpy() for name, seen in self.context.items()}

    def unprecedented(self, wafers: Wafers, x: Floats) -> Bools:
        """Unfamiliar whatever the novelty index says: training never saw the like."""
        by_input = (self.changed_constants(x) | self.new_gaps(x)).any(1)
        return np.asarray(np.any([by_input, *self.new_context(wafers).values()], axis=0))

    def too_sparse(self, x: Floats) -> Bools:
        """Lacking over half of the readings that a training wafer usually has."""
        usual = 1 - self.gap_share
        return np.asarray(~np.isnan(x) @ usual < 0.5 * usual @ usual)


def _labels(wafers: Wafers, name: str) -> pl.Series:
    return wafers.column(name).fill_null("")


def one_hot(wafers: Wafers, context: dict[str, list[str]]) -> Floats:
    """(wafers, levels); a value not in `context` is all zeros."""
    blocks: list[Floats] = [np.empty((len(wafers), 0), dtype=np.float32)]
    for name, seen in context.items():
        codes = _labels(wafers, name).cast(pl.Enum(seen), strict=False).to_physical().cast(pl.Int64)
        blocks.append(
            np.eye(len(seen) + 1, len(seen), dtype=np.float32)[codes.fill_null(len(seen)).to_numpy()]
        )
    return np.hstack(blocks)


def fit_encoder(wafers: Wafers, inputs: list[str], context: list[str]) -> Encoder:
    seen = {name: _labels(wafers, name).unique().sort().to_list() for name in context}
    x = wafers.numbers(inputs)
    gap_share = np.isnan(x).mean(0)
    x[:, gap_share == 1] = 0
    least, low, first, median, third, high, most = np.nanquantile(
        x, [0, 0.01, 0.25, 0.5, 0.75, 0.99, 1], axis=0
    )
    # Most sensors sit on a set point, so the quartiles alone can be far too close together.
    scale = np.maximum((third - first) / 1.35, 0.25 * np.nanstd(x.clip(low, high), axis=0))
    slack = 1e-9 * np.abs(median)
    scale = np.where(scale > slack, scale, np.where(most - least > slack, (most - least) / 4, np.inf))
    return Encoder(inputs, seen, fit_novelty(x, one_hot(wafers, seen)), median, scale, low, high, gap_share)
