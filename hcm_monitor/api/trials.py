"""The verbs for trying things out: `demo` and `backtest`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from hcm_monitor.api import PathLike
from hcm_monitor.api.learning import CalibrateResult, TrainResult, calibrate, train, train_on
from hcm_monitor.api.scoring import ScoreResult, report, score
from hcm_monitor.calibration.record import as_plain
from hcm_monitor.cluster import connect
from hcm_monitor.errors import UsageError, explains_system_errors
from hcm_monitor.logs import Logs, Part, Progress, Sources, read_logs
from hcm_monitor.model.folder import load_model
from hcm_monitor.profile import parse_duration
from hcm_monitor.profile.loading import ProfileSource, load_profile
from hcm_monitor.replay import backtest as replaying
from hcm_monitor.reporting import write_backtest
from hcm_monitor.sample.line import write_sample
from hcm_monitor.storage.folders import check_replaceable, read_json, staged, write_json


@dataclass(frozen=True)
class DemoResult:
    train: TrainResult
    calibrate: CalibrateResult
    score: ScoreResult
    report: Path


@dataclass(frozen=True)
class BacktestResult:
    out: Path
    report: Path
    summary: dict[str, Any]


@explains_system_errors
def demo(
    out: PathLike = "hcm-demo",
    *,
    before: Callable[[list[str]], None] = lambda command: None,
    after: Callable[[Any], None] = lambda result: None,
    progress: Progress | None = None,
) -> DemoResult:
    """Train, calibrate, score and report on the simulated line. An earlier demo in `out` is replaced.

    `before` gets each step's command line, and `after` its result.
    """
    folder = Path(out)
    check_replaceable(folder, "demo", overwrite=True)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "demo.json", "demo", {})
    write_sample(folder)
    history, night, profile, model, run = (
        str(folder / name) for name in ("history", "night", "profile.yaml", "model", "run")
    )

    before(["train", history, "--profile", profile, "--model", model, "--overwrite"])
    after(trained := train(history, profile=profile, model=model, overwrite=True, progress=progress))
    before(["calibrate", "--model", model])
    after(calibrated := calibrate(model=model))
    before(["score", night, "--model", model, "--out", run, "--capacity", "20", "--no-report", "--overwrite"])
    after(scored := score(night, model=model, out=run, capacity=20, report=False, overwrite=True))
    before(["report", run])
    after(page := report(run))
    return DemoResult(trained, calibrated, scored, page)


@explains_system_errors
def backtest(
    logs: Sources,
    *,
    profile: ProfileSource,
    out: PathLike,
    metrology: Sources | None = None,
    train_share: float = 0.6,
    measure_share: float = 0.2,
    delay: str | timedelta = "1d",
    device: str = "auto",
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> BacktestResult:
    """Train on the earlier lots, and replay the rest with a measurement budget and a delay."""
    folder, wait = Path(out), parse_duration(delay)
    if not isinstance(wait, timedelta):
        raise UsageError(f"{delay!r} is not a delay.", "Write it like 12h or 2d.")
    if not (0 < train_share < 1 and 0 <= measure_share <= 1):
        raise UsageError("--train-share and --measure-share must lie between 0 and 1.")
    settings = load_profile(profile)
    if settings.earlier_metrology.share:  # train for the metrology that the replay will get
        budget = {"delay": max(wait, timedelta(days=1)), "share": measure_share}
        settings = load_profile(settings.model_dump() | {"earlier_metrology": budget})
    with staged(folder, "backtest", overwrite) as draft:
        with connect(scheduler) as runner:
            wafers, settings, account = read_logs(
                logs, settings, metrology=metrology, runner=runner, progress=progress
            )
        early, later = replaying.split(wafers, settings, train_share)
        past = Logs(settings, [Part(early.ids, early.values)], replace(account, wafers=len(early)), {})
        trained = train_on(past, draft / "model", device, False, progress)
        calibration, stored = calibrate(model=trained.model).calibration, load_model(trained.model)
        nights = replaying.replay(stored, calibration, later, account, draft, measure_share, wait, progress)
        summary = replaying.evaluate(stored, calibration.profile, later, draft, measure_share) | {
            "train_share": train_share,
            "measure_share": measure_share,
            "delay_hours": wait / timedelta(hours=1),
            "trained_on": {"wafers": trained.wafers, "lots": trained.lots},
            "nights": nights,
            "calibration": as_plain(calibration),
        }
        write_json(draft / "backtest.json", "backtest", summary)
        write_backtest(draft)
    return BacktestResult(folder, folder / "report.html", read_json(folder / "backtest.json", "backtest"))
