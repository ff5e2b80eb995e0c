"""The verbs that look things up in a history, and those that answer its incidents."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from hcm_monitor.alerts.records import (
    Answer,
    Incident,
    Judgement,
    Maintenance,
    Responses,
    answered,
)
from hcm_monitor.api import PathLike, author, now_on_line, storable, takes_local_paths, time_of
from hcm_monitor.api.lots import export
from hcm_monitor.disposition.records import LogEntry
from hcm_monitor.errors import UnknownIdError, UsageError, explains_system_errors
from hcm_monitor.history.incidents import add_response, incidents_among
from hcm_monitor.history.line_log import whole_log
from hcm_monitor.history.line_state import (
    book_on_record,
    has_times,
    incidents_in,
    newest_time,
    time_zone_of,
    values_on_record,
)
from hcm_monitor.history.lot_search import find
from hcm_monitor.history.lot_story import LotStory, stories_of
from hcm_monitor.history.runs import History, read_history
from hcm_monitor.profile import fold
from hcm_monitor.wording import some


@dataclass(frozen=True)
class LotResult:
    lots: list[LotStory]  # more than one if an id was used again, or a wafer changed lots


@takes_local_paths
@explains_system_errors
def lot(id: str, *, history: PathLike) -> LotResult:
    """Look up all that is on record of a lot or a wafer.

    Args:
        id: A lot, a wafer, or LOT/WAFER.
        history: The folder that `score` keeps its history in.

    Example:
        >>> len(hcm_monitor.lot("L00263", history="record").lots[0].wafers)
        25
    """
    with read_history(Path(history)) as record:
        found = find(record, str(id))
        incidents = incidents_in(record, with_ended=True)
        return LotResult([story for wanted in found for story in stories_of(record, wanted, incidents)])


@takes_local_paths
@explains_system_errors
def log(
    *, history: PathLike, since: str | datetime | None = None, out: PathLike | None = None
) -> list[LogEntry]:
    """Give every decision, answer and change of model or spec, oldest first.

    Args:
        history: The folder that `score` keeps its history in.
        since: Only from this time on; in UTC unless it names a zone.
        out: A CSV file for the entries.

    Example:
        >>> hcm_monitor.log(history="record")[0].kind
        'model'
    """
    first = None if since is None else time_of(since, "--since", None).replace(tzinfo=UTC)
    with read_history(Path(history)) as record:
        entries = [entry for entry in whole_log(record) if not first or (entry.time and entry.time >= first)]
    if out is not None:
        export(Path(out), Path(history), LogEntry, entries)
    return entries


@takes_local_paths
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
    """Answer an incident. The last answer counts, from the next run on.

    Args:
        id: The incident's, as in I12-1.
        history: The folder that `score` keeps its history in.
        as_: `fine` accepts the new state, and `real` confirms a fault.
        note: Why, for the record.
        until: When the answer expires, on the logs' clock.
        by: Who goes on record; by default the login.

    Example:
        >>> hcm_monitor.ack("I1-1", history="record", as_="real", note="worn pad").answer.note
        'worn pad'
    """
    if as_ not in get_args(Judgement):
        raise UsageError(f"{as_!r} is not an answer.", "Use fine or real.")
    with read_history(Path(history)) as record:
        alerts = {fold(alert.id): alert for alert in record.alerts if alert.is_incident}
        if fold(id.strip()) not in alerts:
            raise UnknownIdError(
                f"There is no incident {id!r}.", "`hcm-monitor incidents --all` lists them.", history
            )
        if until is not None:
            _require_times(record, "--until")
        lapse = None if until is None else time_of(until, "--until", time_zone_of(record))
        newest = newest_time(record) if lapse else None
        now = record.state.clock
        actions = book_on_record(record).open_actions
    alert = alerts[fold(id.strip())]
    if lapse and newest and lapse <= newest:
        raise UsageError(
            f"--until is not after the newest wafer's time, {newest:%Y-%m-%d %H:%M}.", "Give a later time."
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
    alert = answered(alert, Responses([answer]), now)
    (incident,) = incidents_among([alert], with_ended=True, last_run=record.next_run - 1, actions=actions)
    return incident


@takes_local_paths
@explains_system_errors
def maintenance(
    *, history: PathLike, where: str, at: str | datetime | None = None, note: str = "", by: str | None = None
) -> Maintenance:
    """Record that a tool was serviced, so that a step is expected there.

    Args:
        history: The folder that `score` keeps its history in.
        where: COLUMN=VALUE, of a context or gauge column.
        at: When, on the line's clock; by default now.
        note: Why, for the record.
        by: Who goes on record; by default the login.

    Example:
        >>> hcm_monitor.maintenance(history="record", where="tool=DSP-1", note="new pad").value
        'DSP-1'
    """
    column, has_sign, value = where.partition("=")
    if not has_sign:
        raise UsageError(f"--where {where!r} names no value.", "Write it like tool=DSP-1.")
    with read_history(Path(history)) as record:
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
    if not history.runs:
        raise UsageError("Nothing has been scored into this history.", "Run `score` first.", history.folder)
    if not has_times(history):
        cause = f"{what} needs to know when each wafer was processed, and this history does not."
        raise UsageError(cause, "Set columns.time in the profile, and run `score`.", history.folder)


def _one_of(name: str, choices: Iterable[str], what: str) -> str:
    """Find the choice that a name means. A misspelt one would be recorded, and do nothing."""
    choices = list(choices)
    alike = [name] if name in choices else [choice for choice in choices if fold(choice) == fold(name)]
    if len(alike) != 1:
        remedy = f"There are: {some(choices, 8)}." if choices else "The latest logs had none."
        raise UsageError(f"{name!r} is not {what}.", remedy)
    return alike[0]
