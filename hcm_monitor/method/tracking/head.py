"""The HCM head's last step: factors on R̂, and so on u and σ̂, from what the tracker knows of a wafer."""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats
from hcm_monitor.method.tracking.estimate import Estimate

# What the Gaussian process itself would say, one for each of the clues. Replays move the slopes from here.
USUAL_SLOPES = np.array([1, 1, 0.25, 1, 0, 0.1])
LEAST_HEADROOM = 1.1  # or a u that hardly varies would cross its limit at the least evidence
_HALF_INFORMED = 0.1  # evidence that removes this share of the variance gives the tracker half the say
_SURE_LOG_ODDS = 6  # against a lasting change in the size of the errors
_MOST_SHIFT = 1  # variances: a larger shift is a step, and says no more of how unsteady the line is
_MOST_FACTOR = 1e3


@dataclass(frozen=True)
class Clues:
    """All are 0 for a wafer of which no measurement says anything."""

    values: Floats  # (wafers, clues)
    sure: Floats  # the log of a change in the errors' size that is beyond doubt, and so needs no slope

    def log_factor(self, slopes: Floats) -> Floats:
        return np.asarray(self.values @ slopes + self.sure)

    def factor(self, slopes: Floats) -> Floats:
        limit = np.log(_MOST_FACTOR)
        return np.asarray(np.exp(self.log_factor(slopes).clip(-limit, limit)))


def clues_of(found: Estimate, noise: Floats) -> Clues:
    """`noise` is that of the wafers' places."""
    removed = (1 - found.after / found.before).clip(0)
    informed = removed / (removed + _HALF_INFORMED)
    is_sure = 1 / (1 + np.exp(_SURE_LOG_ODDS - found.sureness**2 / 2))
    values = [
        np.log(found.after / found.before) / 2,
        np.log1p(found.doubt / found.after) / 2,
        (1 - is_sure) * found.surprise,
        informed * np.log(np.sqrt(found.before) / noise),  # trades the network's sigma for the tracker's
        informed,
        np.log1p((np.square(found.shift).mean(1) / found.before).clip(max=_MOST_SHIFT)) / 2,
    ]
    return Clues(np.column_stack(values), is_sure * found.surprise)


@dataclass(frozen=True)
class TrackedHead:
    u_slopes: Floats
    width_slopes: Floats  # u is a mean error and an interval a quantile, so they may differ
    headroom: float  # up to this factor on u, a percentile's limit rises with it: that much is usual
