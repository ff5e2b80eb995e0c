"""The verbs that make a model: `train` and `calibrate`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

import polars as pl

from hcm_monitor.api import PathLike
from hcm_monitor.calibration import calibrating
from hcm_monitor.calibration.record import Calibration, load_calibration, save_calibration
from hcm_monitor.cluster import connect
from hcm_monitor.errors import HcmError, NoWafersError, UsageError, explains_system_errors
from hcm_monitor.logs import Account, Logs, Progress, Sources, open_logs, read_logs
from hcm_monitor.model.earlier import merge_records
from hcm_monitor.model.folder import Stored, load_model, save_model
from hcm_monitor.profile.loading import ProfileSource, load_profile
from hcm_monitor.reporting import write_card
from hcm_monitor.storage.folders import check_replaceable, staged
from hcm_monitor.table.columns import KEY
from hcm_monitor.table.quality import Quality, assess


@dataclass(frozen=True)
class TrainResult:
    model: Path
    model_id: str
    card: Path
    wafers: int
    lots: int
    device: str
    units: dict[str, str]
    classes: list[str]  # the measurements that are classes
    quality: dict[str, Quality]
    wild: list[dict[str, Any]]
    account: Account
    notes: list[str]


@dataclass(frozen=True)
class CalibrateResult:
    model: Path
    card: Path
    calibration: Calibration


@explains_system_errors
def train(
    logs: Sources,
    *,
    profile: ProfileSource,
    model: PathLike,
    metrology: Sources | None = None,
    device: str = "auto",
    seed: int | None = None,
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> TrainResult:
    """Learn a model from logs, and write it to the folder `model`."""
    settings, folder = load_profile(profile), Path(model)
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"There is no device {device!r}.", "Use auto, cpu or cuda.")
    if seed is not None:
        settings = load_profile(
            settings.model_dump() | {"training": settings.training.model_dump() | {"seed": seed}}
        )
    check_replaceable(folder, "model", overwrite)
    with (
        connect(scheduler) as runner,
        open_logs(logs, settings, metrology=metrology, runner=runner, progress=progress) as read,
    ):
        return train_on(read, folder, device, overwrite, progress)


def train_on(
    logs: Logs, folder: Path, device: str, overwrite: bool, progress: Progress | None
) -> TrainResult:
    if not logs.parts:
        raise NoWafersError(" ".join(["The logs hold no wafers.", *logs.account.notes]), "Check the paths.")
    from hcm_monitor.training.fit import fit_model  # torch takes seconds to import
    from hcm_monitor.training.preparation import MOST_WAFERS, gather

    profile, steps = logs.profile, count()
    learned = sum(measurement.origin not in ("zero", "mean") for measurement in profile.measurements.values())
    stages = len(profile.measurements) + 1 + (learned + 2 if learned else 0)
    with staged(folder, "model", overwrite) as draft:
        wafers = gather(logs, profile.training.seed)
        trained = fit_model(
            wafers, profile, device, lambda stage: progress(stage, next(steps), stages) if progress else None
        )
        unseen, notes = trained.unseen, list(logs.account.notes)
        quality = {name: assess(unseen, profile, name) for name in profile.measurements}
        if trained.facts["too_sparse"]:
            notes.append(
                f"Wafers left out for lacking over half of their inputs: {trained.facts['too_sparse']:,}."
            )
        if logs.account.wafers > MOST_WAFERS:
            notes.append(
                f"Trained on a sample of whole lots: {unseen.height:,} of {logs.account.wafers:,} wafers."
            )
        facts: dict[str, Any] = trained.facts | {
            "trained_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "wafers": unseen.height,
            "lots": unseen["lot"].n_unique(),
            "period": unseen.select(first=pl.col("time").min(), last=pl.col("time").max()).row(0, named=True),
            "quality": {name: asdict(found) for name, found in quality.items()},
            "logs": asdict(logs.account),
            "notes": notes,
        }
        stored = save_model(draft, trained.model, unseen, facts)
        card = folder / write_card(stored, None).name
    units = {name: measurement.unit for name, measurement in profile.measurements.items()}
    classes = [name for name, target in trained.model.targets.items() if target.classes]
    return TrainResult(
        folder,
        stored.id,
        card,
        facts["wafers"],
        facts["lots"],
        facts["device"],
        units,
        classes,
        quality,
        facts["wild"],
        logs.account,
        notes,
    )


@explains_system_errors
def calibrate(
    logs: Sources | None = None,
    *,
    model: PathLike,
    metrology: Sources | None = None,
    percentile: float | None = None,
    per: str | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    exclude_lots: Sequence[str] = (),
    profile: ProfileSource | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> CalibrateResult:
    """Set thresholds and intervals, from the model's own unseen lots or from new logs."""
    stored = load_model(Path(model))
    try:
        base = load_calibration(stored).base_profile  # specs from an earlier --profile stay
    except HcmError:
        base = stored.model.profile
    if profile is not None:
        base = calibrating.with_limits(stored.model.profile, load_profile(profile))
    settings = calibrating.with_options(base, percentile, per, tolerance)
    if logs is None and metrology is not None:
        raise UsageError("--metrology needs the logs of the same wafers.", "Name them too.")
    table = stored.unseen() if logs is None else _score_new(stored, logs, metrology, scheduler, progress)
    source = "training" if logs is None else "logs"
    calibration = calibrating.calibrate_table(stored, table, base, settings, exclude_lots, source)
    save_calibration(stored, calibration)
    return CalibrateResult(stored.folder, write_card(stored, calibration), calibration)


def _score_new(
    stored: Stored, logs: Sources, metrology: Sources | None, scheduler: str | None, progress: Progress | None
) -> pl.DataFrame:
    model = stored.model
    with connect(scheduler) as runner:
        wafers, _, account = read_logs(
            logs, model.profile, metrology=metrology, scoring=True, runner=runner, progress=progress
        )
    if account.absent:
        raise HcmError(
            f"The logs lack {account.absent[0]!r}, which the model uses.",
            "Calibrate on complete logs.",
            account.files[0] if account.files else None,
        )
    if (seen := wafers.ids.join(stored.unseen(), KEY, how="semi")).height:
        raise HcmError(
            f"The model was trained on {seen.height:,} of these wafers, "
            f"such as lot {seen['lot'][0]} wafer {seen['wafer'][0]}.",
            "Give only later lots, or no logs at all to use the scores stored in training.",
        )
    record = merge_records([model.tail, model.record(wafers)]) if model.earlier else model.tail
    return calibrating.score_unseen(model, wafers, record)
