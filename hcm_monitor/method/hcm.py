"""The HCM scores from a network's raw output. `hcm_monitor.nn` has the same in torch."""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats


@dataclass(frozen=True)
class Scores:
    prediction: Floats  # (n, D)
    u: Floats  # (n,)
    sigma: Floats  # (n,)


def scores(raw: Floats) -> Scores:
    """`raw` is (n, 1 + D): log R̂, then d̂."""
    raw = raw.astype(np.float64)
    magnitude, direction = np.exp(raw[:, 0].clip(-30, 30)), raw[:, 1:]
    norm = np.sqrt(np.einsum("ij,ij->i", direction, direction))
    u = magnitude * np.abs(norm - 1)
    sigma = np.sqrt(u * magnitude * (1 + norm) / (direction.shape[1] - 1))
    return Scores(magnitude[:, None] * direction, u, sigma)
