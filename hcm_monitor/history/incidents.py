"""Where a history keeps its alerts, and people's answers to them.

This module imports no polars, so that `incidents` starts fast.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from hcm_monitor.alerts.records import Alert, Answer, Incident, Maintenance, Responses, answered, as_incident
from hcm_monitor.history.folder import (
    CARRIED,
    Record,
    carried_book,
    checked_record,
    read_or_none,
    run_path,
    runs_in,
    runs_to_check,
)
from hcm_monitor.storage.documents import read_record, to_json, write_json


@dataclass(frozen=True)
class CarriedAlerts:
    """carried/alerts.json."""

    alerts: list[Alert]  # every incident so far, and the recent other alerts
    lost_runs: list[int]  # that were given up by then


@dataclass(frozen=True)
class _Clock:
    """As much of state.json as it takes to tell which answers have lapsed."""

    clock: datetime | None


def carried_alerts(run: Path, lost_runs: list[int]) -> list[Alert] | None:
    """Read a run's alerts. None too if a run has been given up since, which makes all of CARRIED stale."""
    carried = read_or_none(run / CARRIED / "alerts.json", "history alerts", CarriedAlerts)
    return carried.alerts if carried and carried.lost_runs == lost_runs else None


def read_responses(history: Path) -> Responses:
    def read(kind: str, record_type: type[Record]) -> list[Record]:
        paths = sorted((history / "answers").glob(f"[!.]*-{kind}.json"))
        remedy = "Restore it, or delete it and answer again."
        return [read_record(path, kind, record_type, remedy) for path in paths]

    return Responses(read("answer", Answer), read("maintenance", Maintenance))


def add_response(history: Path, record: Answer | Maintenance) -> None:
    """Record an answer or a maintenance in a file of its own, so that it need not wait for a run's lock."""
    kind = "answer" if isinstance(record, Answer) else "maintenance"
    path = history / "answers" / f"{record.at:%Y%m%dT%H%M%S%f}-{os.getpid()}-{kind}.json"
    path.parent.mkdir(exist_ok=True)
    write_json(path, kind, to_json(record))


def incidents_among(
    alerts: list[Alert], with_ended: bool, last_run: int, actions: Mapping[str, str]
) -> list[Incident]:
    """Describe the incidents as that run left them. `actions` are the open lots'."""
    wanted = [each for each in alerts if each.is_incident and (with_ended or not each.is_over)]
    return [as_incident(alert, last_run - 1, actions) for alert in wanted]


def carried_incidents(history: Path, with_ended: bool) -> list[Incident] | None:
    """Return the incidents with the answers since the last run, or None if that takes the tables too."""
    runs, lost_runs = runs_in(history)
    for run in runs_to_check(runs):
        checked_record(run_path(history, run))
    last_run = len(runs) + len(lost_runs)
    alerts = carried_alerts(run_path(history, last_run), lost_runs)
    state = read_or_none(run_path(history, last_run) / "state.json", "history state", _Clock)
    book = carried_book(history, last_run)
    if alerts is None or state is None or book is None:
        return None
    responses = read_responses(history)
    alerts = [answered(alert, responses, state.clock) for alert in alerts]
    return incidents_among(alerts, with_ended, last_run, book.open_actions)
