"""How unlike the training wafers a wafer's inputs are, and which inputs make it so."""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats

_FAR = 1e6  # standard deviations; keeps a wild reading finite in every product below


@dataclass(frozen=True)
class Novelty:
    """A Gaussian over unclipped inputs, centred per context."""

    overall: Floats  # (inputs,)
    offsets: Floats  # (context levels, inputs)
    scale: Floats  # (inputs,) infinite for an input that never varied
    precision: Floats  # (inputs, inputs)

    def centre(self, levels: Floats) -> Floats:
        return self.overall + levels @ self.offsets

    def standardise(self, x: Floats, levels: Floats) -> Floats:
        """Distances from the centre. A gap takes the value that the other inputs imply."""
        z = ((x - self.centre(levels)) / self.scale).clip(-_FAR, _FAR)
        return _fill_gaps(z, self.precision)

    def surprise(self, z: Floats) -> Floats:
        """Per input: standard deviations from what all the other inputs imply."""
        return np.asarray(z @ self.precision / np.sqrt(np.diag(self.precision)))

    def index(self, z: Floats) -> Floats:
        """About 1 for an ordinary wafer. The Mahalanobis term sees many small departures, and the
        second term one large departure that a hundred quiet inputs would otherwise dilute."""
        pull, inputs = z @ self.precision, z.shape[1]
        overall = np.einsum("ij,ij->i", pull, z) / inputs
        worst = (pull**2 / np.diag(self.precision)).max(1) / (1 + 2 * np.log(inputs))
        return np.asarray(np.sqrt((overall + worst).clip(0) / 2))


def _fill_gaps(z: Floats, precision: Floats) -> Floats:
    gaps = np.isnan(z)
    counts = gaps.sum(1)
    z[gaps] = 0
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(alike, min(len(alike), 1 + len(alike) * count**2 // 2**22)):
            where = np.nonzero(gaps[rows])[1].reshape(len(rows), count)
            pull = np.take_along_axis(z[rows] @ precision, where, 1)
            block = precision[where[:, :, None], where[:, None, :]]
            z[rows[:, None], where] = -np.linalg.solve(block, pull[..., None])[..., 0]
    return z


def context_offsets(deviation: Floats, levels: Floats) -> Floats:
    """The additive effect of each context level on each column; gaps count as no deviation."""
    gram = levels.T.astype(np.float64) @ levels + 1e-3 * np.eye(levels.shape[1])
    return np.linalg.solve(gram, levels.T @ np.nan_to_num(deviation))


def fit_novelty(x: Floats, levels: Floats) -> Novelty:
    present = ~np.isnan(x)
    x = np.where(present.any(0), x, 0)
    low, overall, high = np.nanquantile(x, [0.001, 0.5, 0.999], axis=0, method="nearest")
    reach = np.where(high > low, high - low, np.inf)
    deviation = (x - overall).clip(-reach, reach)  # one wild reading must not set the scale
    offsets = np.zeros((levels.shape[1], x.shape[1]))
    for _ in range(1 if present.all() else 4):  # gaps pull the first estimate towards zero
        offsets += context_offsets(deviation - levels @ offsets, levels)
    centred = deviation - levels @ offsets
    spread = np.maximum(np.sqrt(np.nanmean(centred**2, axis=0)), 0.01 * np.nanstd(deviation, axis=0))
    scale = np.where(spread > 1e-9 * np.abs(overall), spread, np.inf)
    z = centred / scale
    precision = _shrunk_precision(np.nan_to_num(z))
    for _ in range(0 if present.all() else 2):
        precision = _shrunk_precision(_fill_gaps(z.copy(), precision))
    return Novelty(overall, offsets, scale, precision)


def _shrunk_precision(z: Floats) -> Floats:
    wafers, inputs = z.shape
    shrinkage = np.clip(0.25 * inputs / (inputs + wafers), 1e-3, 1)
    return np.linalg.inv((1 - shrinkage) * z.T @ z / wafers + shrinkage * np.eye(inputs))
