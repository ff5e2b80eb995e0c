"""Far more unflagged wafers are found out of spec than their risks allow."""

from collections.abc import Iterator

from hcm_monitor.alerts.observations import Observations
from hcm_monitor.alerts.records import Alert

KINDS = ("underestimated_risk",)


def check(seen: Observations) -> Iterator[Alert]:
    if seen.risk_check.is_alarming:
        text = (
            f"The model underestimates the risk. {seen.risk_check.in_words} Measure more, and find the cause."
        )
        yield Alert("underestimated_risk", text, "recalibrate")
