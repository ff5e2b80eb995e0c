"""The verbs for trying things out: `demo` and `backtest`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from hcm_monitor.api import PathLike, takes_local_paths
from hcm_monitor.api.scoring import ScoreResult, report, score
from hcm_monitor.api.training import (
    CalibrateResult,
    TrainResult,
    calibrate,
    check_device,
    settle_device,
    train,
)
from hcm_monitor.backtesting.record import Backtest, save_backtest
from hcm_monitor.backtesting.replay import BacktestSettings, Sampling, run_backtest, split_by_time
from hcm_monitor.calibration.options import with_options
from hcm_monitor.calibration.record import CalibratedModel, load_calibrated
from hcm_monitor.cluster import connect
from hcm_monitor.errors import UsageError, explains_system_errors
from hcm_monitor.profile import Profile, parse_duration
from hcm_monitor.profile.forms import MOST_RATE
from hcm_monitor.profile.loading import ProfileSource, load_profile
from hcm_monitor.reports.model_pages import write_backtest
from hcm_monitor.sample.line import write_sample
from hcm_monitor.scoring.escape_policy import with_trial
from hcm_monitor.scoring.verdicts import out_of_spec
from hcm_monitor.storage.documents import (
    JsonObject,
    check_replaceable,
    from_json,
    staged,
    to_json,
    write_json,
)
from hcm_monitor.training.preparation import Selection
from hcm_monitor.wafers import Account, Logs, Part, Progress, Sources, Wafers, read_logs

_DEMO_TARGET = "1000 ppm"
_USUAL_SHARE = 0.2  # that a backtest measures, where there is no spec to set a target by
_LEAST_USUAL_TARGET = 0.001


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


@takes_local_paths
@explains_system_errors
def demo(
    out: PathLike = "hcm-demo",
    *,
    device: str = "auto",
    before: Callable[[list[str]], None] = lambda command: None,
    after: Callable[[Any], None] = lambda result: None,
    progress: Progress | None = None,
) -> DemoResult:
    """Train, calibrate, score and report on the simulated line.

    Args:
        out: The folder to write. An earlier demo there is replaced.
        device: `auto`, `cpu` or `cuda`.
        before: Called with each step's command line.
        after: Called with each step's result.
        progress: Called with a stage's name, the steps done and their total.

    Example:
        >>> hcm_monitor.demo("demo").score.outcome
        'flagged'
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

    before(["calibrate", "--model", model, "--escapes", _DEMO_TARGET])
    calibrated = calibrate(model=model, escapes=_DEMO_TARGET)
    after(calibrated)

    before(["score", night, "--model", model, "--out", run, "--no-report", "--overwrite"])
    scored = score(night, model=model, out=run, report=False, overwrite=True)
    after(scored)

    before(["report", run])
    page = report(run)
    after(page)
    return DemoResult(train=trained, calibrate=calibrated, score=scored, report=page)


@takes_local_paths
@explains_system_errors
def backtest(
    logs: Sources,
    *,
    profile: ProfileSource,
    out: PathLike,
    metrology: Sources | None = None,
    train_share: float = 0.6,
    escapes: float | str | None = None,
    measure_share: float | None = None,
    delay: str | timedelta = "1d",
    retrain_every: str | timedelta | None = None,
    device: str = "auto",
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> BacktestResult:
    """Train on the earlier lots, and replay the rest to see how few wafers keep to an escape target.

    Args:
        logs: Files, folders, patterns, `s3://` URLs or polars frames.
        profile: The profile, as a YAML file or a dict.
        out: The folder for report.html and backtest.json.
        metrology: Measurements that are kept in tables of their own.
        train_share: The share of wafers to train on, in whole lots.
        escapes: An escape target, such as `500 ppm`, in place of the profile's.
        measure_share: Also replay with this share of each night's wafers as the capacity.
        delay: How late results arrive, as in `2d`; `0` is the same night.
        retrain_every: Also replay with `retrain` on this schedule, as in `7d`.
        device: `auto`, `cpu` or `cuda`.
        overwrite: Replace the output of an earlier call.
        scheduler: The address of a Dask cluster to work on.
        progress: Called with a stage's name, the steps done and their total.

    Example:
        >>> result = hcm_monitor.backtest("history", profile="profile.yaml", out="backtest")
        >>> result.record.measured_share < 1
        True
    """
    folder = Path(out)
    late_by = parse_duration(delay)
    if not isinstance(late_by, timedelta) or late_by < timedelta(0):
        raise UsageError(f"{delay!r} is not a delay.", "Write it like 12h or 2d, or 0 for the same night.")
    if not (0 < train_share < 1 and 0 <= (measure_share or 0) <= 1):
        raise UsageError("--train-share and --measure-share must be between 0 and 1.")
    every = None if retrain_every is None else _whole_days(retrain_every)
    stated = with_options(load_profile(profile), escapes=escapes)
    if measure_share is None and not stated.has_spec:
        measure_share = _USUAL_SHARE
    stated = _expecting(Sampling(measure_share, late_by), stated)
    chosen = settle_device(device)
    from hcm_monitor.training.job import train_into  # torch takes seconds to import

    with staged(folder, "backtest", overwrite) as draft:
        with connect(scheduler) as runner:
            wafers, settings, account = read_logs(
                logs, stated, metrology=metrology, runner=runner, progress=progress
            )
        early, later, lot_sizes = split_by_time(wafers, settings, train_share)
        past = Logs(
            profile=settings,
            parts=[Part(early.ids, early.values)],
            account=_of_training(account, early),
        )
        model = draft / "model"
        model.mkdir()
        train_into(model, past, chosen.name, progress, Selection())
        calibrate(model=model)
        result = run_backtest(
            _with_some_target(load_calibrated(model)),
            later,
            lot_sizes,
            BacktestSettings(
                train_share=train_share,
                measure_share=measure_share,
                delay=late_by,
                retrain_every=every,
                has_stated_target=settings.sampling.escapes is not None,
            ),
            device=chosen.name,
            folder=draft,
            progress=progress,
        )
        save_backtest(draft, result)
        write_backtest(draft, result)
    return BacktestResult(folder, folder / "report.html", to_json(result), chosen.notes)


def _of_training(account: Account, early: Wafers) -> Account:
    """Count only the training wafers, for the model's card."""
    note = "A backtest made this model. It learned only from the earlier lots, with a row for each wafer."
    wafers = len(early)
    return replace(
        account,
        rows_read=wafers,
        rows_used=wafers,
        wafers=wafers,
        set_aside={},
        metrology_matched=0,
        metrology_unmatched=0,
        notes=[*account.notes, note],
    )


def _with_some_target(model: CalibratedModel) -> CalibratedModel:
    """Give a model with no escape target a fifth of its share of bad wafers, for the replay alone."""
    is_bad = out_of_spec(model.saved.learned_results(), model.profile)
    if is_bad is None or model.profile.sampling.escapes:
        return model
    target = min(max(float(f"{is_bad.mean() / 5:.1g}"), _LEAST_USUAL_TARGET), MOST_RATE)
    calibration = replace(model.calibration, profile=with_options(model.profile, escapes=target))
    return replace(
        model, calibration=with_trial(replace(model, calibration=calibration), model.saved.unseen())
    )


def _whole_days(given: str | timedelta) -> timedelta:
    every = parse_duration(given)
    if not isinstance(every, timedelta) or every.days < 1 or every.seconds:
        raise UsageError(f"--retrain-every {given!r} is not a number of days.", "Write it like 7d.")
    return every


def _expecting(sampling: Sampling, profile: Profile) -> Profile:
    """Make the profile quote its tracked error for the metrology that the replay will get."""
    plain = profile.model_dump()
    plain["earlier_metrology"]["delay"] = sampling.wait
    if sampling.share is not None:
        plain["earlier_metrology"]["share"] = sampling.share
    return load_profile(plain)
