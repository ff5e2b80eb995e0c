"""The verbs of every night: `score` and `report`; and `load`, for scoring in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from hcm_monitor.api import PathLike
from hcm_monitor.api.arguments import one_or_several
from hcm_monitor.calibration.record import load_calibrated
from hcm_monitor.cluster import connect
from hcm_monitor.errors import HcmError, UsageError, explains_system_errors
from hcm_monitor.history.commit import owed_file
from hcm_monitor.nightly.command import Published, ScoreCommand, prepare_destination
from hcm_monitor.nightly.predictor import Predictor
from hcm_monitor.notifying import messages as news
from hcm_monitor.notifying.sending import Delivery, tell
from hcm_monitor.paths import expands_home
from hcm_monitor.reports import write_report
from hcm_monitor.run_folder.summary import Outcome, RunSummary
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.scoring.sampling import Budget
from hcm_monitor.scoring.step import Step
from hcm_monitor.storage.documents import from_json
from hcm_monitor.storage.migrations import JsonObject
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.wafers import Progress, Sources


@dataclass(frozen=True)
class ScoreResult:
    """`out` is None if there was nothing new and an earlier run folder was left as it is."""

    outcome: Outcome
    out: Path | None
    report: Path | None
    summary: JsonObject  # as summary.json has it
    deliveries: list[Delivery] = field(default_factory=list)  # one for each address to notify

    @property
    def record(self) -> RunSummary:
        """The summary with typed attributes in place of keys."""
        return from_json(RunSummary, self.summary)

    def wafers(self) -> pl.DataFrame:
        return scan_parquet(RunFolder(self.out).wafers).collect() if self.out else pl.DataFrame()

    def lots(self) -> pl.DataFrame:
        return scan_parquet(RunFolder(self.out).lots).collect() if self.out else pl.DataFrame()


@expands_home
def score(
    logs: Sources,
    *,
    model: PathLike,
    out: PathLike,
    metrology: Sources | None = None,
    history: PathLike | None = None,
    capacity: int | None = None,
    max_lots: int | None = None,
    report: bool = True,
    overwrite: bool = False,
    notify: str | Sequence[str] = (),
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> ScoreResult:
    """Score wafers into the run folder `out`, in which {date} and {time} are filled in.

    `notify` has Apprise URLs, which are told of what is new, and of a failure before it is raised.
    """

    @explains_system_errors
    def run() -> ScoreResult:
        budget = _budget(capacity, max_lots)
        loaded = load_calibrated(Path(model))
        if max_lots and not (capacity or loaded.profile.sampling.escapes):
            remedy = "Ask for one with --capacity, or set an escape target."
            raise UsageError("--max-lots limits the list of wafers to measure.", remedy)
        destination = prepare_destination(str(out), overwrite, None if history is None else Path(history))
        with connect(scheduler) as runner:
            command = ScoreCommand(
                step=Step(model=loaded, runner=runner, progress=progress),
                budget=budget,
                notifies=bool(urls),
                logs=logs,
                metrology=metrology,
                destination=destination,
                write_report=write_report if report else None,
            )
            return _result_of(command.run())

    urls = one_or_several(notify)
    if urls:
        _refuse_stray_urls(logs)
    return _telling(urls, run, out, history) if urls else run()


@expands_home
@explains_system_errors
def load(model: PathLike) -> Predictor:
    """A calibrated model, to keep in memory and `predict` with."""
    return Predictor(load_calibrated(Path(model)))


def _budget(capacity: int | None, max_lots: int | None) -> Budget:
    if capacity is not None and capacity < 1:
        raise UsageError("--capacity must be 1 or more.")
    if max_lots is not None and max_lots < 1:
        raise UsageError("--max-lots must be 1 or more.")
    return Budget(capacity or 0, max_lots)


def _refuse_stray_urls(logs: Sources) -> None:
    """Or the complaint that there is no such file would show its password."""
    sources = logs if isinstance(logs, list | tuple) else [logs]
    if any(isinstance(source, str) and "://" in source for source in sources):
        raise UsageError("A URL is among the logs.", "Give each address a --notify of its own.")


def _memory_file(out: PathLike, history: PathLike | None) -> Path:
    """In the history, or else in the nearest folder that the nights' run folders share."""
    shared = next(folder for folder in Path(out).absolute().parents if "{" not in str(folder))
    return Path(history or shared) / ".hcm-notices.json"


def _telling(
    urls: Sequence[str], run: Callable[[], ScoreResult], out: PathLike, history: PathLike | None
) -> ScoreResult:
    def send(tonight: news.News) -> list[Delivery]:
        return tell(urls, tonight, _memory_file(out, history), owed_file(Path(history)) if history else None)

    try:
        result = run()
    except Exception as error:
        cause = (
            str(error) if isinstance(error, HcmError) else f"hcm-monitor stopped with {type(error).__name__}."
        )
        troubles = [each.trouble for each in send(news.of_failure(cause)) if each.trouble]
        if isinstance(error, HcmError):
            error.remedy = " ".join([error.remedy, *troubles])
        raise
    tonight = news.of_night(result.record, result.lots(), result.report)
    return replace(result, deliveries=send(tonight))


def _result_of(published: Published) -> ScoreResult:
    folder = published.folder
    return ScoreResult(
        outcome=published.summary.outcome,
        out=folder.path if folder else None,
        report=folder.report if folder and folder.report.exists() else None,
        summary=published.summary.as_json(),
    )


@expands_home
@explains_system_errors
def report(run: PathLike, *, out: PathLike | None = None, figures: PathLike | None = None) -> Path:
    """Write the HTML report again, from a run folder alone; and its main charts into the folder `figures`."""
    folder = RunFolder(Path(run))
    if not folder.summary.is_file():
        remedy = "Name a folder that `hcm-monitor score --out` wrote."
        raise HcmError("This is not a run folder.", remedy, folder.path)
    page = Path(out) if out else folder.report
    page.parent.mkdir(parents=True, exist_ok=True)
    write_report(folder.path, page, Path(figures) if figures else None)
    return page
