"""The patterns over a wafer's sites in which errors are followed, in bands that share their sizes."""

import numpy as np

from hcm_monitor.method import Floats

_LEADING = 3  # shapes, which get a band of their own
_MOST_SHAPES = 16
_MOST_WAFERS = 2000  # enough to find the leading shapes
_WILDEST = 5  # typical sigmas
_LEAST_SIZE = 0.02  # of the errors' RMS: a pattern that training never showed may still appear
_INDEPENDENT = 1e-6


def band_patterns(errors: Floats, positions: Floats | None) -> list[Floats]:
    """Each is (modes, sites): the wafer's level, the leading shapes of the errors, then other shapes.

    `errors` is (wafers, sites) with no gaps, and `positions` is (sites, 2) if they are known.
    """
    sites = errors.shape[1]
    errors = errors[:: 1 + len(errors) // _MOST_WAFERS].clip(-_WILDEST, _WILDEST)
    shapes = np.linalg.svd(errors - errors.mean(1, keepdims=True), full_matrices=False)[2][:_MOST_SHAPES]
    # Among many sites, the errors of a healthy line need not span the shape of a fault.
    is_crowded = sites > _MOST_SHAPES + 1
    faults = _usual_faults(positions) if is_crowded and positions is not None else []
    basis = _orthonormal([np.ones(sites), *shapes[:_LEADING], *faults, *shapes[_LEADING:]])
    basis = basis[: 1 + _MOST_SHAPES]

    sizes = np.sqrt(np.square(errors @ basis.T).mean(0))
    least = _LEAST_SIZE * max(float(np.sqrt(np.square(errors).mean())), _LEAST_SIZE)
    bands = np.split(basis * sizes.clip(least)[:, None], [1, 1 + _LEADING])
    return [band for band in bands if len(band)]


def modes_of(patterns: Floats, errors: Floats) -> Floats:
    """(wafers, modes): how much of each pattern the errors have."""
    return np.asarray(errors @ patterns.T / np.square(patterns).sum(1))


def _usual_faults(positions: Floats) -> list[Floats]:
    """A bowl, an edge, a centre, two tilts and two saddles."""
    radius = np.linalg.norm(positions, axis=1)
    x, y = positions.T / max(radius.max(), _INDEPENDENT)
    squared = x**2 + y**2
    return [squared, squared**8, np.exp(-8 * squared), x, y, x * y, x**2 - y**2]


def _orthonormal(patterns: list[Floats]) -> Floats:
    """In order, passing over each that the earlier ones span."""
    basis: Floats = np.empty((0, len(patterns[0])))
    for pattern in patterns:
        new = pattern - basis.T @ (basis @ pattern)
        if np.linalg.norm(new) > _INDEPENDENT:
            basis = np.vstack([basis, new / np.linalg.norm(new)])
    return basis
