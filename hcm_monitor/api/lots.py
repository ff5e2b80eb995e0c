"""`lots` and `incidents`, which an MES may call all day, and which so import as little as they can."""

from pathlib import Path

from hcm_monitor.alerts.records import Incident
from hcm_monitor.api import PathLike, takes_local_paths
from hcm_monitor.disposition.records import ACTIONS, LogEntry, OpenLot, write_sheet
from hcm_monitor.disposition.words import open_lots
from hcm_monitor.errors import UsageError, explains_system_errors
from hcm_monitor.history.folder import carried_book, check_is_history, last_run_in
from hcm_monitor.history.incidents import carried_incidents


@takes_local_paths
@explains_system_errors
def lots(*, history: PathLike, action: str | None = None, out: PathLike | None = None) -> list[OpenLot]:
    """List the lots that are open now, the most urgent first.

    Args:
        history: The folder that `score` keeps its history in.
        action: Keep only the lots to `hold`, `measure` or `review`.
        out: A CSV file for the list.

    Example:
        >>> hcm_monitor.lots(history="record")[0].action
        'hold'
    """
    if action is not None and action not in ACTIONS[:-1]:
        raise UsageError(f"No open lot can have the action {action!r}.", "Use hold, measure or review.")
    folder = Path(history)
    check_is_history(folder)
    book = carried_book(folder, last_run_in(folder))
    if book is None:
        from hcm_monitor.history.line_state import book_on_record
        from hcm_monitor.history.runs import read_history

        with read_history(folder) as record:
            book = book_on_record(record)
    found = [lot for lot in open_lots(book.now_standing) if action in (None, lot.action)]
    if out is not None:
        export(Path(out), folder, OpenLot, found)
    return found


@takes_local_paths
@explains_system_errors
def incidents(*, history: PathLike, all: bool = False) -> list[Incident]:
    """List the incidents that are going on, oldest first.

    Args:
        history: The folder that `score` keeps its history in.
        all: The ended ones too.

    Example:
        >>> "process_shift" in [each.kind for each in hcm_monitor.incidents(history="record")]
        True
    """
    folder = Path(history)
    check_is_history(folder)
    found = carried_incidents(folder, with_ended=all)
    if found is None:
        from hcm_monitor.history.line_state import incidents_in
        from hcm_monitor.history.runs import read_history

        with read_history(folder) as record:
            found = incidents_in(record, with_ended=all)
    return found


def export(
    path: Path, history: Path, row_type: type[OpenLot | LogEntry], rows: list[OpenLot] | list[LogEntry]
) -> None:
    if path.resolve().is_relative_to(history.resolve()):
        raise UsageError("--out cannot be inside the history folder.", "Name a file outside it.", path)
    if path.is_dir():
        raise UsageError("--out names a folder.", "Name a file, such as one that ends in .csv.", path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_sheet(path, row_type, rows)
