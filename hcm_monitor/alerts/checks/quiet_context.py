"""A tool or product whose logs have stopped."""

from collections.abc import Iterator
from datetime import datetime

from hcm_monitor.alerts.lot_means import WINDOW
from hcm_monitor.alerts.observations import Observations, in_days
from hcm_monitor.alerts.records import Alert
from hcm_monitor.readers.names import some

KINDS = ("quiet_context",)


def check(seen: Observations) -> Iterator[Alert]:
    """A value is taken for retired once its silence has been answered, and has filled a window."""
    before = seen.clock_before.now
    for column, limits in seen.pauses.context.items() if seen.now else ():
        alerts = [alert for alert in seen.open_alerts("quiet_context") if alert.column == column]
        unaccepted = {value for alert in alerts if alert.state != "fine" for value in alert.values}
        quiet: dict[str, datetime] = {}
        for value, last in seen.last_heard.context.get(column, {}).items():
            if seen.now and value in limits and seen.now - last > limits[value]:
                is_retired = before and before - last > limits[value] + WINDOW and value not in unaccepted
                quiet |= {} if is_retired else {value: last}
        if quiet and seen.now:
            silence = in_days(seen.now - max(quiet.values()))
            text = (
                f"No wafer has come from {column} {some(quiet)} for {silence} or more, "
                "far longer than ever in training. If it is running, its logs are not arriving."
            )
            yield Alert("quiet_context", text, column=column, values=list(quiet), since=min(quiet.values()))
