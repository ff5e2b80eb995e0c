"""A tool, product or other value that training lacks. A missing one is a gap in the data, and not this."""

from dataclasses import replace
from datetime import datetime

import polars as pl

from hcm_monitor.alerts.life import AlertLog, LineEvidence, just_after
from hcm_monitor.alerts.records import Alert, Segment
from hcm_monitor.table.columns import context_columns

_MOST_APART = 5  # values of one column that are each an incident; further ones share one

KINDS = ("new_context",)


def follow(log: AlertLog, line: LineEvidence) -> None:
    """One ends when the model has learned its values. `shifts` follows its lots, and what it does to them."""
    known = line.model.saved.model.encoder.context
    for alert in log.of_kind("new_context"):
        if not alert.is_over and set(alert.values) <= set(known.get(alert.column, ())):
            log.end(alert, just_after(alert.last_wafer or log.now))
    rows = line.lot_means.filter(run=line.run)
    for column, ours in context_columns(line.model.profile).items():
        new = rows.filter(~pl.col(ours).is_in(["", *known[column]]))
        for value, since in new.unique(ours, keep="first", maintain_order=True).select(ours, "time").rows():
            _open(log, column, value, since, line.model.saved.id)


def _open(log: AlertLog, column: str, value: str, since: datetime, model: str) -> None:
    """An incident that is answered already takes no further value."""
    ongoing = [alert for alert in log.of_kind("new_context") if alert.column == column and not alert.is_over]
    if any(value in alert.values for alert in ongoing):
        return
    if shared := next((alert for alert in ongoing[_MOST_APART:] if alert.answer is None), None):
        log.put(replace(shared, values=[*shared.values, value]))
        return
    alert = Alert("new_context", shown_as="incident", column=column, values=[value], since=since, model=model)
    log.put(replace(alert, in_inputs=[Segment(since, {})]))
