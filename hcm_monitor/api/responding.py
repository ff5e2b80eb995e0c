"""The verbs by which people see and answer incidents: `incidents`, `ack` and `maintenance`."""

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from hcm_monitor.alerts.life import answered
from hcm_monitor.alerts.records import Answer, Incident, Judgement, Maintenance, Responses
from hcm_monitor.alerts.views import as_incident
from hcm_monitor.api import PathLike
from hcm_monitor.api.stating import author, now_on_line, storable, time_of
from hcm_monitor.errors import UsageError, explains_system_errors
from hcm_monitor.history.answers import add_response
from hcm_monitor.history.on_record import (
    has_times,
    incidents_in,
    newest_time,
    time_zone_of,
    values_on_record,
)
from hcm_monitor.history.runs import History, looking_at
from hcm_monitor.logs.names import some
from hcm_monitor.paths import expands_home
from hcm_monitor.profile import fold


@expands_home
@explains_system_errors
def incidents(*, history: PathLike, all: bool = False) -> list[Incident]:
    """Those that go on, or with `all` the ended ones too, oldest first."""
    with looking_at(Path(history)) as record:
        return incidents_in(record, with_ended=all)


@expands_home
@explains_system_errors
def ack(
    id: str,
    *,
    history: PathLike,
    as_: Judgement,
    note: str = "",
    until: str | datetime | None = None,
    by: str | None = None,
) -> Incident:
    """Answer an incident: as `fine`, which accepts the new state, or as `real`. The last answer counts."""
    if as_ not in get_args(Judgement):
        raise UsageError(f"{as_!r} is not an answer.", "Use fine or real.")
    with looking_at(Path(history)) as record:
        alerts = {fold(alert.id): alert for alert in record.alerts if alert.is_incident}
        if fold(id.strip()) not in alerts:
            raise UsageError(
                f"There is no incident {id!r}.", "`hcm-monitor incidents --all` lists them.", history
            )
        if until is not None:
            _require_times(record, "--until")
        lapse = None if until is None else time_of(until, "--until", time_zone_of(record))
        now = record.state.clock
    alert = alerts[fold(id.strip())]
    if lapse and now and lapse <= now:
        raise UsageError(
            f"--until is not after the line's newest wafers, of {now:%Y-%m-%d %H:%M}.", "Give a later time."
        )
    answer = Answer(
        incident=alert.id,
        judgement=as_,
        by=author(by),
        at=datetime.now(UTC),
        note=storable(note),
        until=lapse,
    )
    add_response(record.folder, answer)
    return as_incident(answered(alert, Responses([answer]), now), record.next_run - 2)


@expands_home
@explains_system_errors
def maintenance(
    *, history: PathLike, where: str, at: str | datetime | None = None, note: str = "", by: str | None = None
) -> Maintenance:
    """Say that a tool was serviced, so that a step is expected there. `where` is COLUMN=VALUE."""
    column, has_sign, value = where.partition("=")
    if not has_sign:
        raise UsageError(f"--where {where!r} names no value.", "Write it like tool=DSP-1.")
    with looking_at(Path(history)) as record:
        _require_times(record, "A maintenance")
        known = values_on_record(record)
        zone = time_zone_of(record)
        time = now_on_line(zone, newest_time(record)) if at is None else time_of(at, "--at", zone)
    column = _one_of(column.strip(), known, "a context or gauge column")
    value = _one_of(value.strip(), known[column], f"a {column} on record")
    serviced = Maintenance(
        column=column,
        value=value,
        time=time,
        by=author(by),
        at=datetime.now(UTC),
        note=storable(note),
    )
    add_response(record.folder, serviced)
    return serviced


def _require_times(history: History, what: str) -> None:
    if not has_times(history):
        cause = f"{what} needs to know when each wafer was processed, and this history does not."
        raise UsageError(cause, "Set columns.time in the profile, and score a night.", history.folder)


def _one_of(name: str, choices: Iterable[str], what: str) -> str:
    """A slip of the finger would be recorded, and do nothing."""
    choices = list(choices)
    alike = [name] if name in choices else [choice for choice in choices if fold(choice) == fold(name)]
    if len(alike) != 1:
        remedy = f"There are: {some(choices, 8)}." if choices else "The last night had none."
        raise UsageError(f"{name!r} is not {what}.", remedy)
    return alike[0]
