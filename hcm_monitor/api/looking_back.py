"""The verbs that read a history for people: `lot`, `log` and `trends`."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from hcm_monitor.api import PathLike
from hcm_monitor.api.listing import export
from hcm_monitor.api.stating import time_of
from hcm_monitor.disposition.records import LogEntry
from hcm_monitor.errors import UsageError, explains_system_errors
from hcm_monitor.history.line_log import whole_log
from hcm_monitor.history.lookup.finding import find
from hcm_monitor.history.lookup.lot_stories import stories_of
from hcm_monitor.history.lookup.story_records import LotStory
from hcm_monitor.history.on_record import incidents_in
from hcm_monitor.history.runs import looking_at
from hcm_monitor.paths import expands_home
from hcm_monitor.trending.refreshing import TrendsResult, refresh

_MOST_WEEKS = 5_000


@dataclass(frozen=True)
class LotResult:
    lots: list[LotStory]  # more than one if an id was used again, or a wafer changed lots


@expands_home
@explains_system_errors
def lot(id: str, *, history: PathLike) -> LotResult:
    """All that is on record of a lot, of a wafer, or of LOT/WAFER."""
    with looking_at(Path(history)) as record:
        found = find(record, str(id))
        incidents = incidents_in(record, with_ended=True)
        return LotResult([story for wanted in found for story in stories_of(record, wanted, incidents)])


@expands_home
@explains_system_errors
def log(
    *, history: PathLike, since: str | datetime | None = None, out: PathLike | None = None
) -> list[LogEntry]:
    """Give the line's whole record, oldest first. `since` is in UTC, and `out` gets the record as CSV."""
    first = None if since is None else time_of(since, "--since", None).replace(tzinfo=UTC)
    with looking_at(Path(history)) as record:
        entries = [entry for entry in whole_log(record) if not first or (entry.time and entry.time >= first)]
    if out is not None:
        export(Path(out), Path(history), LogEntry, entries)
    return entries


@expands_home
@explains_system_errors
def trends(*, history: PathLike, out: PathLike, weeks: int = 13) -> TrendsResult:
    """Write or refresh the pages of the line in the folder `out`. The charts cover the last `weeks`."""
    if not 1 <= weeks <= _MOST_WEEKS:
        raise UsageError(f"--weeks must be from 1 to {_MOST_WEEKS:,}.")
    if Path(out).resolve().is_relative_to(Path(history).resolve()):
        raise UsageError("The pages cannot lie in the history.", "Give --out a folder of its own.", out)
    with looking_at(Path(history)) as record:
        return refresh(record, Path(out), weeks)
