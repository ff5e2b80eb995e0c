"""`trends`, which alone of the verbs that read a history needs the pages."""

from pathlib import Path

from hcm_monitor.api import PathLike, takes_local_paths
from hcm_monitor.errors import UsageError, explains_system_errors
from hcm_monitor.history.runs import read_history
from hcm_monitor.reports.site import TrendsResult, refresh

_MOST_WEEKS = 5_000


@takes_local_paths
@explains_system_errors
def trends(*, history: PathLike, out: PathLike, weeks: int = 13) -> TrendsResult:
    """Write or refresh the pages of the line: control charts, Cpk, and every night and lot.

    Args:
        history: The folder that `score` keeps its history in.
        out: The pages' folder; the same at each call.
        weeks: How far back the charts go.

    Example:
        >>> hcm_monitor.trends(history="record", out="trends").lots
        40
    """
    if not 1 <= weeks <= _MOST_WEEKS:
        raise UsageError(f"--weeks must be from 1 to {_MOST_WEEKS:,}.")
    if Path(out).resolve().is_relative_to(Path(history).resolve()):
        raise UsageError("The pages cannot be in the history.", "Give --out a folder of its own.", out)
    with read_history(Path(history)) as record:
        return refresh(record, Path(out), weeks)
