"""The verbs of every night: `score` and `report`; and `load`, for scoring in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from hcm_monitor.api import PathLike, one_or_several, takes_local_paths
from hcm_monitor.calibration.record import load_calibrated
from hcm_monitor.cluster import connect
from hcm_monitor.errors import HcmError, UsageError, explains_system_errors
from hcm_monitor.history.commit import owed_file
from hcm_monitor.nightly.command import Published, ScoreCommand, prepare_destination
from hcm_monitor.nightly.predictor import Predictor
from hcm_monitor.notifying import Delivery, News, of_failure, of_night, tell
from hcm_monitor.paths import scheme_of
from hcm_monitor.reports import write_report
from hcm_monitor.run_folder.summary import Outcome, RunSummary
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.scoring.sampling import Budget
from hcm_monitor.scoring.step import Step
from hcm_monitor.storage.documents import JsonObject, from_json
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.wafers import Progress, Sources


@dataclass(frozen=True)
class ScoreResult:
    """What a run came to. `out` is None if nothing was new, and an earlier run folder was left alone."""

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


@takes_local_paths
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
    """Predict and judge new wafers, and write a run folder.

    Args:
        logs: Files, folders, patterns, `s3://` URLs or polars frames.
        model: The model folder.
        out: The run folder, in which {date} and {time} are filled in.
        metrology: Measurements that are kept in tables of their own.
        history: A folder to keep a record in. Only what is new to it is scored.
        capacity: The most wafers to list for measuring.
        max_lots: The most lots to take those from.
        report: Write report.html too.
        overwrite: Replace the output of an earlier call.
        notify: Apprise URLs, which are told of what is new, and of a failure before it is raised.
        scheduler: The address of a Dask cluster to work on.
        progress: Called with a stage's name, the steps done and their total.

    Example:
        >>> night = hcm_monitor.score("night", model="model", out="runs/{date}", capacity=20)
        >>> night.outcome, night.lots().height
        ('flagged', 40)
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
                step=Step(model=loaded, runner=runner, progress=progress, explains=True),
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


@takes_local_paths
@explains_system_errors
def load(model: PathLike) -> Predictor:
    """Read a calibrated model, to keep in memory and `predict` or `explain` with.

    Args:
        model: The model folder.

    Example:
        >>> predictor = hcm_monitor.load("model")
        >>> predictor.predict(pl.read_parquet("night").head(25)).height
        25
    """
    return Predictor(load_calibrated(Path(model)))


def _budget(capacity: int | None, max_lots: int | None) -> Budget:
    if capacity is not None and capacity < 1:
        raise UsageError("--capacity must be 1 or more.")
    if max_lots is not None and max_lots < 1:
        raise UsageError("--max-lots must be 1 or more.")
    return Budget(capacity or 0, max_lots)


def _refuse_stray_urls(logs: Sources) -> None:
    """Refuse an address among the logs before the others are told of a failure."""
    sources = logs if isinstance(logs, list | tuple) else [logs]
    if any(isinstance(source, str) and scheme_of(source) not in (None, "s3") for source in sources):
        raise UsageError("A URL is among the logs.", "Give each address a --notify of its own.")


def _memory_file(out: PathLike, history: PathLike | None) -> Path:
    """Place the record of what was sent: in the history, or else above the run folders."""
    shared = next(folder for folder in Path(out).absolute().parents if "{" not in str(folder))
    return Path(history or shared) / ".hcm-notices.json"


def _telling(
    urls: Sequence[str], run: Callable[[], ScoreResult], out: PathLike, history: PathLike | None
) -> ScoreResult:
    def send(tonight: News) -> list[Delivery]:
        return tell(urls, tonight, _memory_file(out, history), owed_file(Path(history)) if history else None)

    try:
        result = run()
    except Exception as error:
        cause = (
            str(error) if isinstance(error, HcmError) else f"hcm-monitor stopped with {type(error).__name__}."
        )
        troubles = [each.trouble for each in send(of_failure(cause)) if each.trouble]
        if isinstance(error, HcmError):
            error.remedy = " ".join([error.remedy, *troubles])
        raise
    tonight = of_night(result.record, result.lots(), result.report)
    return replace(result, deliveries=send(tonight))


def _result_of(published: Published) -> ScoreResult:
    folder = published.folder
    return ScoreResult(
        outcome=published.summary.outcome,
        out=folder.path if folder else None,
        report=folder.report if folder and folder.report.exists() else None,
        summary=published.summary.as_json(),
    )


@takes_local_paths
@explains_system_errors
def report(run: PathLike, *, out: PathLike | None = None, figures: PathLike | None = None) -> Path:
    """Write the HTML report again, from a run folder alone.

    Args:
        run: A folder that `score` wrote.
        out: The page; by default report.html in the run folder.
        figures: A folder for the main charts, as PNG and PDF.

    Example:
        >>> hcm_monitor.report("run").name
        'report.html'
    """
    folder = RunFolder(Path(run))
    if not folder.summary.is_file():
        remedy = "Name a folder that `hcm-monitor score --out` wrote."
        raise HcmError("This is not a run folder.", remedy, folder.path)
    page = Path(out) if out else folder.report
    page.parent.mkdir(parents=True, exist_ok=True)
    write_report(folder.path, page, Path(figures) if figures else None)
    return page
