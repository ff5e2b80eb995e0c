"""The HCM scores from a network's raw output. `hcm_monitor.nn` has the same in torch."""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.stats import Floats

_MAX_LOG_MAGNITUDE = 30  # keeps R̂ finite and above zero


@dataclass(frozen=True)
class Scores:
    prediction: Floats  # (n, D)
    u: Floats  # (n,)
    sigma: Floats  # (n,)


def scores(raw: Floats) -> Scores:
    """`raw` is (n, 1 + D): log R̂, then d̂."""
    raw = raw.astype(np.float64)
    log_magnitude = raw[:, 0].clip(-_MAX_LOG_MAGNITUDE, _MAX_LOG_MAGNITUDE)
    magnitude = np.exp(log_magnitude)  # (n,)
    direction = raw[:, 1:]  # (n, D)
    norm = np.sqrt(np.einsum("ij,ij->i", direction, direction))
    u = magnitude * np.abs(norm - 1)
    variance = u * magnitude * (1 + norm) / (direction.shape[1] - 1)
    return Scores(prediction=magnitude[:, None] * direction, u=u, sigma=np.sqrt(variance))
