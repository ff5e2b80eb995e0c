"""How unlike the training wafers a wafer's inputs are, and which inputs make it so."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from hcm_monitor.stats import Floats

_FAR = 1e6  # standard deviations; keeps an outlier finite in every product below
_BATCH_VALUES = 2**22  # bounds the memory for the matrices that fill gaps
_RIDGE = 1e-3  # the levels of two contexts are collinear, so least squares alone has no single answer
_TAIL = 0.001  # left out of an input's range at each end, so that one outlier cannot set the scale
_OFFSET_ROUNDS = 4  # gaps product the first estimate of the offsets towards zero
_REFILL_ROUNDS = 2  # the filled gaps and the precision each depend on the other
_LEAST_SPREAD = 0.01  # of an input's spread before centring, for one that its context fully explains
_CONSTANT = 1e-9  # an input whose spread is at most this share of its median never varied
_SHRINKAGE = 0.25  # towards the identity; approached when the inputs far outnumber the wafers
_LEAST_SHRINKAGE = 1e-3  # keeps the covariance invertible


@dataclass(frozen=True)
class NoveltyScores:
    index: Floats  # (wafers,) see `Novelty.index`
    furthest: Floats  # standard deviations: of any input from usual, or from what the others imply


@dataclass(frozen=True)
class Novelty:
    """A Gaussian over unclipped inputs, centred per context."""

    overall: Floats  # (inputs,)
    offsets: Floats  # (context levels, inputs)
    scale: Floats  # (inputs,) infinite for an input that never varied
    precision: Floats  # (inputs, inputs)

    def centre(self, levels: Floats) -> Floats:
        """Give (wafers, inputs): the mean in each wafer's context, by columns in memory as the inputs are."""
        with_ones = np.vstack([levels.T, np.ones(len(levels))])
        return np.asarray(np.column_stack([self.offsets.T, self.overall]) @ with_ones).T

    def standardise(self, x: Floats, levels: Floats, dtype: DTypeLike = float) -> Floats:
        """Give z-scores within each wafer's context. A gap takes the value that the other inputs imply."""
        apart = self.centre(levels)
        np.subtract(x, apart, out=apart)
        with np.errstate(over="ignore"):
            z = np.multiply(apart, 1 / self.scale, out=apart).astype(dtype, copy=False)
        return _fill_gaps(z.clip(-_FAR, _FAR, out=z), self.precision)

    def novelty_scores(self, x: Floats, levels: Floats) -> NoveltyScores:
        """Score raw inputs in single precision. Give it few enough wafers for a processor's cache."""
        z = self.standardise(x, levels, np.float32)
        root, to_residuals = self._factors
        residuals = (to_residuals.T @ z.T).T
        mahalanobis = (residuals * z) @ root
        worst = np.abs(residuals, out=residuals).max(1)
        return NoveltyScores(
            index=_index_of(mahalanobis.astype(float), np.square(worst, dtype=float), z.shape[1]),
            furthest=np.maximum(worst, np.abs(z, out=residuals).max(1)),
        )

    @cached_property
    def _factors(self) -> tuple[Floats, Floats]:
        root = np.sqrt(np.diag(self.precision))
        return root.astype(np.float32), (self.precision / root).astype(np.float32)

    def residuals(self, z: Floats) -> Floats:
        """Give each input's standardised residual, given all the other inputs."""
        return np.asarray(z @ self.precision / np.sqrt(np.diag(self.precision)))

    def index(self, z: Floats) -> Floats:
        """Give each wafer's novelty, which is about 1 for an ordinary one.

        A Mahalanobis term sees many small departures, and the largest residual one that it would dilute.
        """
        return self._index(z, z @ self.precision)

    def between(self, z: Floats, others: Floats) -> Floats:
        """Give (wafers, others): the index of their difference, which is about 1 for two ordinary wafers."""
        product = z @ self.precision
        pairs = zip(others, others @ self.precision, strict=True)
        columns = [self._index(z - other, product - other_product) for other, other_product in pairs]
        return np.asarray(np.column_stack(columns) / np.sqrt(2))

    def _index(self, z: Floats, product: Floats) -> Floats:
        squared_residuals = product**2 / np.diag(self.precision)
        return _index_of(np.einsum("ij,ij->i", product, z), squared_residuals.max(1), z.shape[1])


def _index_of(mahalanobis: Floats, worst: Floats, inputs: int) -> Floats:
    """Both are squared."""
    usual_worst = 1 + 2 * np.log(inputs)  # roughly the largest of this many squared Gaussians
    mean_square = (mahalanobis / inputs + worst / usual_worst).clip(0) / 2
    return np.asarray(np.sqrt(mean_square))


def _fill_gaps(z: Floats, precision: Floats) -> Floats:
    """Replace each NaN, in place, by its mean given the wafer's other inputs."""
    gaps = np.isnan(z)
    if not gaps.any():
        return z
    counts = gaps.sum(1)
    z[gaps] = 0
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)  # wafers with equally many gaps are solved together
        batches = 1 + len(alike) * count**2 // _BATCH_VALUES
        for rows in np.array_split(alike, min(len(alike), batches)):
            where = np.nonzero(gaps[rows])[1].reshape(len(rows), count)
            product = np.take_along_axis(z[rows] @ precision, where, 1)  # (rows, count)
            block = precision[where[:, :, None], where[:, None, :]]  # (rows, count, count)
            z[rows[:, None], where] = -np.linalg.solve(block, product[..., None])[..., 0]
    return z


def _context_offsets(deviation: Floats, levels: Floats) -> Floats:
    """Fit the additive effect of each context level on each column; gaps count as no deviation."""
    gram = levels.T.astype(np.float64) @ levels
    ridge = _RIDGE * np.eye(levels.shape[1])
    return np.linalg.solve(gram + ridge, levels.T @ np.nan_to_num(deviation))


def fit_novelty(x: Floats, levels: Floats) -> Novelty:
    """Fit the Gaussian to (wafers, inputs) with NaN for a gap. `levels` is (wafers, context levels)."""
    present = ~np.isnan(x)
    has_gaps = not present.all()
    x = np.where(present.any(0), x, 0)  # an input without any reading becomes a constant
    low, overall, high = np.nanquantile(x, [_TAIL, 0.5, 1 - _TAIL], axis=0, method="nearest")
    reach = np.where(high > low, high - low, np.inf)
    deviation = (x - overall).clip(-reach, reach)

    offsets = np.zeros((levels.shape[1], x.shape[1]))
    for _ in range(_OFFSET_ROUNDS if has_gaps else 1):
        offsets += _context_offsets(deviation - levels @ offsets, levels)
    centred = deviation - levels @ offsets

    spread = np.sqrt(np.nanmean(centred**2, axis=0))
    spread = np.maximum(spread, _LEAST_SPREAD * np.nanstd(deviation, axis=0))
    varied = spread > _CONSTANT * np.abs(overall)
    scale = np.where(varied, spread, np.inf)

    z = centred / scale
    precision = _shrunk_precision(np.nan_to_num(z))
    if has_gaps:
        for _ in range(_REFILL_ROUNDS):
            filled = _fill_gaps(z.copy(), precision)
            precision = _shrunk_precision(filled)
    return Novelty(overall, offsets, scale, precision)


def _shrunk_precision(z: Floats) -> Floats:
    wafers, inputs = z.shape
    shrinkage = np.clip(_SHRINKAGE * inputs / (inputs + wafers), _LEAST_SHRINKAGE, 1)
    if wafers < inputs:  # the same inverse from the smaller matrix, by Woodbury's identity
        among_wafers = z @ z.T + shrinkage * wafers / (1 - shrinkage) * np.eye(wafers)
        return np.asarray((np.eye(inputs) - z.T @ np.linalg.solve(among_wafers, z)) / shrinkage)
    covariance = (1 - shrinkage) * z.T @ z / wafers + shrinkage * np.eye(inputs)
    return np.linalg.inv(covariance)
