"""The verbs of every night: `score` and `report`."""

import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import polars as pl

from hcm_monitor.api import PathLike
from hcm_monitor.calibration.record import load_calibration
from hcm_monitor.cluster import connect
from hcm_monitor.errors import HcmError, UsageError, explains_system_errors
from hcm_monitor.history.arrivals import open_arrivals
from hcm_monitor.history.runs import History, open_history, scan
from hcm_monitor.logs import Progress, Sources, open_logs
from hcm_monitor.model.folder import load_model
from hcm_monitor.nightly.night import Night
from hcm_monitor.reporting import write_report
from hcm_monitor.storage.folders import check_replaceable, fresh_folder, read_json, staged


@dataclass(frozen=True)
class ScoreResult:
    """`out` is None if there was nothing new and an earlier run folder was left as it is."""

    outcome: Literal["unflagged", "flagged", "failed", "empty"]
    out: Path | None
    report: Path | None
    summary: dict[str, Any]

    def wafers(self) -> pl.DataFrame:
        return self._table("wafers")

    def lots(self) -> pl.DataFrame:
        return self._table("lots")

    def _table(self, name: str) -> pl.DataFrame:
        return scan(self.out / f"{name}.parquet").collect() if self.out else pl.DataFrame()


@explains_system_errors
def score(
    logs: Sources,
    *,
    model: PathLike,
    out: PathLike,
    metrology: Sources | None = None,
    history: PathLike | None = None,
    capacity: int | None = None,
    report: bool = True,
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> ScoreResult:
    """Score wafers into the run folder `out`, in which {date} and {time} are filled in."""
    if capacity is not None and capacity < 1:
        raise UsageError("--capacity must be 1 or more.")
    stored, now = load_model(Path(model)), datetime.now()
    calibration = load_calibration(stored)
    folder = Path(str(out).replace("{date}", f"{now:%Y-%m-%d}").replace("{time}", f"{now:%H%M%S}"))
    overwrite = overwrite or _is_empty_run(folder)
    # With a history, "nothing new" is no failure, so an existing run is an obstacle only later.
    check_replaceable(folder, "run", overwrite or history is not None)
    if history is not None and folder.resolve() in (
        Path(history).resolve(),
        *Path(history).resolve().parents,
    ):
        raise UsageError("The history cannot lie in the run folder.", "Give --history a folder of its own.")
    folder.parent.mkdir(parents=True, exist_ok=True)

    with connect(scheduler) as runner:
        night = Night(stored, calibration, None, capacity, runner, progress)
        request = _Request(logs, metrology, folder, overwrite, report, "{date}" in str(out))
        if history is None:
            return _score_once(night, request)
        with open_history(Path(history)) as record:
            return _score_arrivals(replace(night, history=record), record, request)


@dataclass(frozen=True)
class _Request:
    logs: Sources
    metrology: Sources | None
    out: Path
    overwrite: bool
    report: bool
    dated: bool  # the folder is named by its night, so a run that replaces it keeps its wafers


class _NothingNewError(Exception):
    """Leaves a staged folder unpublished."""


def _score_once(night: Night, request: _Request) -> ScoreResult:
    with suppress(_NothingNewError), staged(request.out, "run", request.overwrite) as draft:
        options = _reading(night, draft)
        with open_logs(
            request.logs, night.stored.model.profile, metrology=request.metrology, scoring=True, **options
        ) as logs:
            summary = night.run(logs, draft, options["scratch"])
        if not (publishes := _finish(draft, summary, request)):
            raise _NothingNewError
    return _result(request.out if publishes else None, summary)


def _score_arrivals(night: Night, history: History, request: _Request) -> ScoreResult:
    """The run folder is finished first, then the history is committed, then the folder is moved into
    place. A kill before the commit changes nothing, and after it the next run makes the move."""
    recovered, out = history.recover(), request.out.resolve()
    draft = fresh_folder(out.with_name(f".pending-{zlib.crc32(bytes(history.folder)):08x}"))
    try:
        options = _reading(night, draft)
        with open_arrivals(
            history, request.logs, request.metrology, night.stored.model.profile, **options
        ) as (logs, files):
            carry = out if request.dated and (out / "summary.json").exists() else None
            summary = night.run(logs, draft, options["scratch"], carry)
        if publishes := _finish(draft, summary, request):
            check_replaceable(out, "run", request.overwrite)
        if publishes or logs.parts or files.height:
            history.commit(files, out, draft if publishes else None)
    finally:
        if history.draft.exists() or not publishes:  # else the folder is owed to a committed run
            shutil.rmtree(draft, ignore_errors=True)
    if recovered and summary["outcome"] == "empty":
        return _result(recovered, read_json(recovered / "summary.json", "run"))
    return _result(request.out if publishes else None, summary)


def _reading(night: Night, draft: Path) -> dict[str, Any]:
    """Scratch files go beside the output, which a cluster's workers can see."""
    return {"runner": night.runner, "progress": night.progress, "scratch": fresh_folder(draft / ".scratch")}


def _finish(draft: Path, summary: dict[str, Any], request: _Request) -> bool:
    """Complete the run folder, unless it is empty and would replace one that is not."""
    shutil.rmtree(draft / ".scratch")
    if (
        summary["outcome"] == "empty"
        and (request.out / "summary.json").exists()
        and not _is_empty_run(request.out)
    ):
        return False
    if request.report:
        write_report(draft, draft / "report.html")
    return True


def _is_empty_run(folder: Path) -> bool:
    try:
        return bool(read_json(folder / "summary.json", "run").get("outcome") == "empty")
    except (OSError, HcmError):
        return False


def _result(folder: Path | None, summary: dict[str, Any]) -> ScoreResult:
    page = folder / "report.html" if folder and (folder / "report.html").exists() else None
    return ScoreResult(summary["outcome"], folder, page, summary)


@explains_system_errors
def report(run: PathLike, *, out: PathLike | None = None) -> Path:
    """Write the HTML report again, from a run folder alone."""
    folder = Path(run)
    if not (folder / "summary.json").is_file():
        raise HcmError(
            "This is not a run folder.", "Name a folder that `hcm-monitor score --out` wrote.", folder
        )
    page = Path(out) if out else folder / "report.html"
    page.parent.mkdir(parents=True, exist_ok=True)
    write_report(folder, page)
    return page
