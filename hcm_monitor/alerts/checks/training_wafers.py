"""Wafers that the model was trained on, and so predicts too well."""

from collections.abc import Iterator

from hcm_monitor.alerts.observations import Observations
from hcm_monitor.alerts.records import Alert
from hcm_monitor.wafers import KEY
from hcm_monitor.wafers.account import some_wafers

KINDS = ("training_wafers",)


def check(seen: Observations) -> Iterator[Alert]:
    wafers = seen.scored.join(seen.trained_on, [*KEY, "time"], how="semi", nulls_equal=True)
    if wafers.height:
        text = (
            f"The model was trained on {wafers.height:,} of these wafers, "
            f"such as {some_wafers(wafers, seen.profile)}, so their errors look smaller than a new wafer's. "
            "If you meant to score later lots, check the paths."
        )
        yield Alert("training_wafers", text, "blind_spot", is_event=True)
