"""Fit the tracker's covariance to errors on unseen lots, by their likelihood in blocks of time."""

import numpy as np

from hcm_monitor.method import Floats, Ints
from hcm_monitor.method.tracking.covariance import CONTEXTS, LINE, REGION, Covariance, Pairs
from hcm_monitor.method.tracking.places import Places

_PACES = 7
_BLOCK = 64  # wafers
_BLOCKS_EACH = 12
_THINNINGS = (1, 3, 9, 27)  # a block takes one wafer in so many, so that some see the slow paces
_ROUNDS = 25
_TAIL = 4  # degrees of freedom: one block may be far noisier than another
_WILDEST = 5  # standard deviations
_NEGLIGIBLE = 0.01  # of a wafer's own variance
_LEAST_NOISE = 1e-4  # keeps the matrices invertible


def time_scales(time: Floats) -> Floats:
    """From the usual gap between two wafers to the whole period. `time` is sorted."""
    gaps = np.diff(np.unique(time))
    if not len(gaps):
        return np.ones(1)
    return np.geomspace(np.median(gaps), gaps.sum(), _PACES)


def fit_covariance(places: Places, modes: Floats, rng: np.random.Generator) -> Covariance:
    """`modes` is (wafers, modes), oldest first."""
    scales = time_scales(places.time)
    rows = _blocks(len(places), rng)
    blocks = places.take(rows)
    variance = max(float(np.mean(modes**2)), _LEAST_NOISE)
    errors = (modes / np.sqrt(variance)).clip(-_WILDEST, _WILDEST)[rows]
    count, size = rows.shape
    shape = (count, size, size)
    pairs = Pairs(blocks, blocks)
    fades = pairs.fades(scales).reshape(len(scales), -1)
    ties = range(CONTEXTS + places.contexts.shape[1])
    close = np.array([np.broadcast_to(pairs.closeness(tie), shape).ravel() for tie in ties])
    own = np.array([np.ones(rows.shape), blocks.noise**2])
    diagonal = (slice(None), np.arange(size), np.arange(size))

    strengths = close.reshape(-1, *shape).diagonal(0, 2, 3).mean((1, 2))[:, None]  # of each tie, at size 1

    sizes = (strengths > 0) / strengths.clip(1e-9) * np.full(len(fades), 0.5 / len(close) / len(fades))
    noise = np.full(2, 0.25)
    for _ in range(_ROUNDS):
        matrices = np.einsum("te,te->e", sizes.astype(np.float32) @ fades, close).reshape(shape).astype(float)
        matrices[diagonal] += np.tensordot(noise, own, 1) + _LEAST_NOISE
        expected = np.linalg.inv(matrices)
        pull = expected @ errors
        weight = (_TAIL + size) / (_TAIL + (pull * errors).mean(2).sum(1))
        seen = weight[:, None, None] * (pull @ pull.mT) / modes.shape[1]
        # Each size grows by how much more of its pattern is seen than expected.
        more, less = ((close * each.astype(np.float32).ravel()) @ fades.T for each in (seen, expected))
        sizes *= (more.clip(0) / less.clip(1e-9)).clip(0.1, 3)
        noise *= np.tensordot(own, seen[diagonal]) / np.tensordot(own, expected[diagonal])
    sizes[strengths * sizes < _NEGLIGIBLE * noise.sum() / len(fades)] = 0
    # Training cannot show a drift that outlasts it. That is taken to be as large as all that it did show.
    sizes[LINE, -1] += sizes[[LINE, REGION]].sum() + sizes[CONTEXTS:].sum()
    return Covariance(scales, variance * sizes, variance * (noise + _LEAST_NOISE))


def _blocks(wafers: int, rng: np.random.Generator) -> Ints:
    """(blocks, wafers): rows from stretches of several lengths, spread evenly over the period."""
    size = min(_BLOCK, wafers)
    blocks = []
    for thinning in _THINNINGS:
        span = min(size * thinning, wafers)
        for start in np.linspace(0, wafers - span, min(_BLOCKS_EACH, -(-wafers // size))).astype(int):
            blocks.append(start + np.sort(rng.permutation(span)[:size]))
    return np.array(blocks)
