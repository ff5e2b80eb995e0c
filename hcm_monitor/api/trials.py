"""The verbs for trying things out: `demo` and `backtest`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from hcm_monitor.api import PathLike
from hcm_monitor.api.learning import (
    CalibrateResult,
    TrainResult,
    calibrate,
    check_device,
    settle_device,
    train,
    train_on,
)
from hcm_monitor.api.scoring import ScoreResult, report, score
from hcm_monitor.backtesting.days import Sampling, split_by_time
from hcm_monitor.backtesting.record import Backtest, save_backtest
from hcm_monitor.backtesting.trial import run_backtest
from hcm_monitor.calibration.record import load_calibrated
from hcm_monitor.cluster import connect
from hcm_monitor.errors import UsageError, explains_system_errors
from hcm_monitor.logs import Logs, Part, Progress, Sources, read_logs
from hcm_monitor.paths import expands_home
from hcm_monitor.profile import Profile, parse_duration
from hcm_monitor.profile.loading import ProfileSource, load_profile
from hcm_monitor.reporting import write_backtest
from hcm_monitor.sample.line import write_sample
from hcm_monitor.storage.documents import from_json, to_json, write_json
from hcm_monitor.storage.folders import check_replaceable, staged
from hcm_monitor.storage.migrations import JsonObject
from hcm_monitor.training.selection import Selection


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
    summary: JsonObject  # as backtest.json has it
    notes: list[str] = field(default_factory=list)

    @property
    def record(self) -> Backtest:
        """The summary with typed attributes in place of keys."""
        return from_json(Backtest, self.summary)


@expands_home
@explains_system_errors
def demo(
    out: PathLike = "hcm-demo",
    *,
    device: str = "auto",
    before: Callable[[list[str]], None] = lambda command: None,
    after: Callable[[Any], None] = lambda result: None,
    progress: Progress | None = None,
) -> DemoResult:
    """Train, calibrate, score and report on the simulated line. An earlier demo in `out` is replaced.

    `before` gets each step's command line, and `after` its result.
    """
    check_device(device)
    folder = Path(out)
    check_replaceable(folder, "demo", overwrite=True)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "demo.json", "demo", {})
    write_sample(folder)
    past = str(folder / "history")
    night = str(folder / "night")
    profile = str(folder / "profile.yaml")
    model = str(folder / "model")
    run = str(folder / "run")

    on_device = [] if device == "auto" else ["--device", device]
    before(["train", past, "--profile", profile, "--model", model, *on_device, "--overwrite"])
    trained = train(past, profile=profile, model=model, device=device, overwrite=True, progress=progress)
    after(trained)

    before(["calibrate", "--model", model])
    calibrated = calibrate(model=model)
    after(calibrated)

    before(["score", night, "--model", model, "--out", run, "--capacity", "20", "--no-report", "--overwrite"])
    scored = score(night, model=model, out=run, capacity=20, report=False, overwrite=True)
    after(scored)

    before(["report", run])
    page = report(run)
    after(page)
    return DemoResult(train=trained, calibrate=calibrated, score=scored, report=page)


@expands_home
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
    retrain_every: str | timedelta | None = None,
    device: str = "auto",
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> BacktestResult:
    """Train on the earlier lots, and replay the rest with a measurement budget and a delay."""
    folder = Path(out)
    sampling = Sampling(measure_share, parse_duration(delay))
    if not isinstance(sampling.delay, timedelta) or sampling.delay < timedelta(0):
        raise UsageError(f"{delay!r} is not a delay.", "Write it like 12h or 2d, or 0 for the same night.")
    if not (0 < train_share < 1 and 0 <= measure_share <= 1):
        raise UsageError("--train-share and --measure-share must lie between 0 and 1.")
    every = None if retrain_every is None else _whole_days(retrain_every)
    stated = _expecting(sampling, load_profile(profile))
    chosen = settle_device(device)

    with staged(folder, "backtest", overwrite) as draft:
        with connect(scheduler) as runner:
            wafers, settings, account = read_logs(
                logs, stated, metrology=metrology, runner=runner, progress=progress
            )
        early, later = split_by_time(wafers, settings, train_share)
        past = Logs(
            profile=settings,
            parts=[Part(early.ids, early.values)],
            account=replace(account, wafers=len(early)),
        )
        trained = train_on(
            past,
            draft / "model",
            device=chosen.name,
            overwrite=False,
            progress=progress,
            selection=Selection(),
        )
        calibrate(model=trained.model)
        result = run_backtest(
            load_calibrated(trained.model),
            later,
            sampling=sampling,
            train_share=train_share,
            retrain_every=every,
            device=chosen.name,
            folder=draft,
            progress=progress,
        )
        save_backtest(draft, result)
        write_backtest(draft)
    return BacktestResult(folder, folder / "report.html", to_json(result), chosen.notes)


def _whole_days(given: str | timedelta) -> timedelta:
    every = parse_duration(given)
    if not isinstance(every, timedelta) or every.days < 1 or every.seconds:
        raise UsageError(f"--retrain-every {given!r} is not a number of days.", "Write it like 7d.")
    return every


def _expecting(sampling: Sampling, profile: Profile) -> Profile:
    """A profile whose tracked error is quoted for the metrology which the replay will get."""
    plain = profile.model_dump()
    plain["earlier_metrology"] = {"delay": sampling.wait, "share": sampling.share}
    return load_profile(plain)
