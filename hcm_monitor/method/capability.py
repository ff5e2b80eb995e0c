"""Control limits and capability indices, from the sums of each lot in the order of time."""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Floats

FEWEST_FOR_LIMITS = 8  # lots
_D2 = 1.128  # the mean range of two standard normal values


@dataclass(frozen=True)
class ControlLimits:
    centre: float
    lower: float
    upper: float


@dataclass(frozen=True, kw_only=True)
class Subgroups:
    """Each field is (lots,), and is about the values at every site of the lot's wafers."""

    count: Floats
    mean: Floats
    squares: Floats  # the sum of their squared distances from the mean
    unseen: Floats  # the sum of the error variances of those that are only predicted


@dataclass(frozen=True, kw_only=True)
class Capability:
    mean: float
    short_term_sd: float
    overall_sd: float
    cpk: float | None  # None without a spec, or without variation
    ppk: float | None


def _sd_from_steps(means: Floats) -> float:
    """A drift or a shift hardly changes the step from one lot to the next."""
    return float(np.abs(np.diff(means)).mean() / _D2)


def control_limits(means: Floats) -> ControlLimits | None:
    """Those of an individuals chart. A lot's own spread would give limits that every other lot breaks."""
    if len(means) < FEWEST_FOR_LIMITS:
        return None
    centre = float(means.mean())
    reach = 3 * _sd_from_steps(means)
    return ControlLimits(centre, centre - reach, centre + reach)


def capability(lots: Subgroups, lower: float | None, upper: float | None) -> Capability | None:
    """Cpk counts the variation between consecutive lots and within them; Ppk counts all of it."""
    if len(lots.count) < 2:
        return None
    count = lots.count.sum()
    mean = float(lots.count @ lots.mean / count)
    within = lots.squares.sum()
    between = lots.count @ (lots.mean - mean) ** 2
    unseen = lots.unseen.sum() / count
    short_term = float(np.sqrt(_sd_from_steps(lots.mean) ** 2 + within / count + unseen))
    overall = float(np.sqrt((within + between) / (count - 1) + unseen))
    margins = [sign * (limit - mean) for sign, limit in ((-1, lower), (1, upper)) if limit is not None]
    has_index = bool(margins) and overall > 1e-12 * abs(mean)
    return Capability(
        mean=mean,
        short_term_sd=short_term,
        overall_sd=overall,
        cpk=min(margins) / (3 * short_term) if has_index else None,
        ppk=min(margins) / (3 * overall) if has_index else None,
    )
