"""What can be said of health without any measurement: how many lots are doubted, and which inputs drift."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.method import Floats
from hcm_monitor.nightly.health.alarms import SURE, Alarm
from hcm_monitor.table.reasons import is_doubted

_WINDOW = 100  # lots, unless tonight has more
_FEWEST_LOTS = 10
_SMALLEST_EXCESS = 0.15  # of the lots
_MOST_DRIFTED = 10
_MOST_NAMED = 3


@dataclass(frozen=True)
class FlagRate:
    """The share of recent lots that were uncertain or unfamiliar."""

    lots: int
    observed: float
    expected: float


@dataclass(frozen=True)
class DriftedInput:
    input: str
    sigmas: float


def flag_rate(issued: pl.LazyFrame, lots_tonight: int, calibration: Calibration) -> FlagRate:
    """Only of lots that this calibration judged, so that a new one can clear the alarm."""
    issued = issued.filter(pl.col("issued_at") >= datetime.fromisoformat(calibration.calibrated_at))
    by_lot = issued.group_by("lot", maintain_order=True).agg(doubted=is_doubted().any())
    doubted = by_lot.collect(engine="streaming")["doubted"].tail(max(lots_tonight, _WINDOW))
    expected = max(calibration.chance_rate, calibration.flagged_lots / calibration.lots)
    return FlagRate(
        lots=len(doubted),
        observed=float(doubted.sum()) / max(len(doubted), 1),
        expected=min(expected, 0.99),
    )


def drifted_inputs(inputs: list[str], mean_departure: Floats, lots: int) -> list[DriftedInput]:
    """Those whose mean over this run is more than a standard deviation out, and beyond chance."""
    limit = 1 + 3 / np.sqrt(max(lots, 1))
    furthest = np.argsort(-np.abs(mean_departure))[:_MOST_DRIFTED]
    return [
        DriftedInput(inputs[i], float(mean_departure[i])) for i in furthest if abs(mean_departure[i]) > limit
    ]


def flag_rate_alarms(rate: FlagRate, drifted: list[DriftedInput], calibration_lots: int) -> list[Alarm]:
    if rate.lots < _FEWEST_LOTS:
        return []
    variance = rate.expected * (1 - rate.expected)
    standard_error = np.sqrt(variance * (1 / rate.lots + 1 / calibration_lots))
    if rate.observed - rate.expected <= max(_SMALLEST_EXCESS, SURE * standard_error):
        return []
    text = (
        f"{rate.observed:.0%} of the last {rate.lots} lots were uncertain or unfamiliar, "
        f"where {rate.expected:.0%} is expected."
    )
    if not drifted:
        return [Alarm("recalibrate", text)]
    names = ", ".join(each.input for each in drifted[:_MOST_NAMED])
    return [Alarm("retrain", f"{text} Drifted: {names}.")]
