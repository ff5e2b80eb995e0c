"""Far more lots are uncertain or unfamiliar than the calibration promised. This needs no measurement."""

from collections.abc import Iterator

import numpy as np

from hcm_monitor.alerts.health import SURE
from hcm_monitor.alerts.observations import Observations
from hcm_monitor.alerts.records import Alert

KINDS = ("flag_rate",)
_FEWEST_LOTS = 10
_SMALLEST_EXCESS = 0.15  # of the lots
_MOST_NAMED = 3


def check(seen: Observations) -> Iterator[Alert]:
    rate = seen.flag_rate
    if rate.lots < _FEWEST_LOTS:
        return
    variance = rate.expected * (1 - rate.expected)
    standard_error = np.sqrt(variance * (1 / rate.lots + 1 / seen.model.calibration.lots))
    if rate.observed - rate.expected <= max(_SMALLEST_EXCESS, SURE * standard_error):
        return
    text = (
        f"{rate.observed:.0%} of the last {rate.lots} lots were uncertain or unfamiliar, "
        f"where {rate.expected:.0%} is expected."
    )
    if drifted := [each.input for each in seen.drifted_inputs[:_MOST_NAMED]]:
        yield Alert("flag_rate", f"{text} Drifted: {', '.join(drifted)}.", "retrain")
    else:
        yield Alert("flag_rate", text, "recalibrate")
