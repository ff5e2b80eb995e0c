"""The verbs that make a model: `train` and `calibrate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from hcm_monitor.alerts.screening import LeftOut, Screen
from hcm_monitor.api import PathLike, author, one_or_several, storable, takes_local_paths, time_in_logs
from hcm_monitor.calibration.changes import Change, changes_between, revisions_of, settings_in, signed
from hcm_monitor.calibration.options import base_profile, with_options
from hcm_monitor.calibration.procedure import calibrate_table
from hcm_monitor.calibration.record import CalibratedModel, Calibration, load_calibration, save_calibration
from hcm_monitor.cluster import connect
from hcm_monitor.errors import (
    HcmError,
    NoWafersError,
    UsageError,
    check_excluded_lots,
    explains_system_errors,
)
from hcm_monitor.history.line_state import alerts_on_record
from hcm_monitor.history.runs import read_history
from hcm_monitor.model.outputs import held_out_table
from hcm_monitor.model.saved import OutlierValue, SavedModel, load_model
from hcm_monitor.profile import Profile
from hcm_monitor.profile.loading import ProfileSource, load_profile
from hcm_monitor.reports.model_pages import write_card
from hcm_monitor.retraining.promotion import locked_if_same_weights
from hcm_monitor.scoring.escape_policy import with_trial
from hcm_monitor.storage.documents import check_replaceable, staged
from hcm_monitor.table.quality import Quality
from hcm_monitor.training.preparation import Selection
from hcm_monitor.wafers import Account, Logs, Progress, Sources, Wafers, open_logs, read_logs
from hcm_monitor.wording import some

if TYPE_CHECKING:
    from hcm_monitor.training.networks import ChosenDevice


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
    wild: list[OutlierValue]
    account: Account
    notes: list[str]
    calibration: Calibration | None  # None if the profile's percentile needs more lots


@dataclass(frozen=True)
class CalibrateResult:
    model: Path
    card: Path
    calibration: Calibration
    changes: list[Change]  # since the last calibration, or else since training


@takes_local_paths
@explains_system_errors
def train(
    logs: Sources,
    *,
    profile: ProfileSource,
    model: PathLike,
    metrology: Sources | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    exclude_lots: Sequence[str] = (),
    history: PathLike | None = None,
    device: str = "auto",
    seed: int | None = None,
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> TrainResult:
    """Learn a model from past lots, and calibrate it by its profile.

    Args:
        logs: Files, folders, patterns, `s3://` URLs or polars frames.
        profile: The profile, as a YAML file or a dict.
        model: The folder to write.
        metrology: Measurements that are kept in tables of their own.
        since: Use only the wafers from this time on.
        until: Use only the wafers before this time.
        exclude_lots: Lots to leave out, such as known excursions.
        history: Leave out the lots and readings that this history's incidents have spoilt.
        device: `auto`, `cpu` or `cuda`.
        seed: In place of the profile's seed.
        overwrite: Replace the output of an earlier call.
        scheduler: The address of a Dask cluster to work on.
        progress: Called with a stage's name, the steps done and their total.

    Example:
        >>> trained = hcm_monitor.train("history", profile="profile.yaml", model="new")
        >>> trained.quality["thickness"].error < 0.45
        True
    """
    settings = load_profile(profile)
    check_device(device)
    if seed is not None:
        plain = settings.model_dump()
        plain["training"]["seed"] = seed
        settings = load_profile(plain)
    check_replaceable(Path(model), "model", overwrite)
    first = time_in_logs(since, "--since", settings)
    selection = Selection(
        since=dict.fromkeys(settings.measurements, first) if first else {},
        until=time_in_logs(until, "--until", settings),
        excluded_lots=one_or_several(exclude_lots),
    )
    screen = _screen(history, settings)
    with (
        connect(scheduler) as runner,
        open_logs(logs, settings, metrology=metrology, runner=runner, progress=progress) as read,
    ):
        if screen:
            screen = replace(screen, profile=read.profile)
            selection = replace(selection, screen=screen.to_learn_from)
        noted = _with_lots_left_out(read, selection, screen)
        if not noted.parts:
            cause = " ".join(["The logs hold no wafers.", *noted.account.notes])
            raise NoWafersError(cause, "Check the paths.")
        from hcm_monitor.training.job import train_into  # torch takes seconds to import

        with staged(Path(model), "model", overwrite) as draft:
            saved = train_into(draft, noted, device, progress, selection)
            calibration, notes = _first_calibration(saved)
            card = write_card(saved, calibration)
    facts = saved.training
    return TrainResult(
        model=Path(model),
        model_id=saved.id,
        card=Path(model, card.name),
        wafers=facts.wafers,
        lots=facts.lots,
        device=facts.device,
        units={name: measurement.unit for name, measurement in noted.profile.measurements.items()},
        classes=[name for name, target in saved.model.targets.items() if target.classes],
        quality=facts.quality,
        wild=facts.wild,
        account=facts.logs,
        notes=[*facts.notes, *notes],
        calibration=calibration,
    )


def _first_calibration(saved: SavedModel) -> tuple[Calibration | None, list[str]]:
    """Calibrate a new model by its profile. If its lots are too few, keep the training and say why."""
    profile = saved.model.profile
    table = saved.unseen()
    try:
        calibration = calibrate_table(
            table,
            profile=profile,
            base_profile=profile,
            notes=[],
            excluded_lots=[],
            source="training",
            weights_hash=saved.weights_hash,
        )
    except HcmError as error:
        return None, [f"The model is not calibrated yet. {error.cause} {error.remedy}"]
    calibration = signed(with_trial(CalibratedModel(saved, calibration), table), None, author(None))
    save_calibration(saved, calibration)
    return calibration, []


def check_device(device: str) -> None:
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"There is no device {device!r}.", "Use auto, cpu or cuda.")


def settle_device(device: str) -> "ChosenDevice":
    """Choose the device once, for a verb that may train several times."""
    check_device(device)
    from hcm_monitor.training.networks import choose_device

    return choose_device(device)


def _with_lots_left_out(logs: Logs, selection: Selection, screen: Screen | None) -> Logs:
    """Name the lots that are left out in the notes. Refuse a misspelt one, which would be learned from."""
    if not logs.parts or not (selection.excluded_lots or screen):
        return logs
    lots: set[str] = set()
    left_out: dict[tuple[str, str], list[str]] = {}
    for wafers in (part.load() for part in logs.parts):
        lots.update(wafers.ids["lot"].unique())
        for each in screen.sound(wafers)[1] if screen else ():
            left_out.setdefault((each.incident, each.why), []).extend(each.lots)
    check_excluded_lots(selection.excluded_lots, lots, "in the logs")
    notes = list(logs.account.notes)
    if selection.excluded_lots:
        notes.append(f"Lots left out by --exclude-lot: {some(sorted(selection.excluded_lots))}.")
    notes += [LeftOut(*cause, sorted(own)).in_words for cause, own in left_out.items()]
    return replace(logs, account=replace(logs.account, notes=notes))


def _screen(history: PathLike | None, profile: Profile) -> Screen | None:
    if history is None:
        return None
    with read_history(Path(history)) as record:
        return Screen(record.state.model, profile, alerts_on_record(record))


@takes_local_paths
@explains_system_errors
def calibrate(
    logs: Sources | None = None,
    *,
    model: PathLike,
    metrology: Sources | None = None,
    percentile: float | None = None,
    per: str | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    escapes: float | str | None = None,
    exclude_lots: Sequence[str] = (),
    history: PathLike | None = None,
    profile: ProfileSource | None = None,
    note: str = "",
    by: str | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> CalibrateResult:
    """Set a model's thresholds and intervals again, with new specs, settings or lots.

    Args:
        logs: Later lots to calibrate on; by default the held-out scores of training.
        model: The model folder.
        metrology: Measurements that are kept in tables of their own.
        percentile: The percentage of healthy lots to leave unflagged.
        per: `lot` or `wafer`: what the percentile counts.
        tolerance: The largest acceptable expected error: one, or one for each named measurement.
        escapes: An escape target, such as `500 ppm`, in place of the profile's.
        exclude_lots: Lots to leave out, such as known excursions.
        history: Leave out the lots and readings that this history's incidents have spoilt.
        profile: A profile from which to take every key that does not change the network.
        note: Why, for the record.
        by: Who goes on record; by default the login.
        scheduler: The address of a Dask cluster to work on.
        progress: Called with a stage's name, the steps done and their total.

    Example:
        >>> result = hcm_monitor.calibrate(model="model", tolerance={"thickness": 0.3})
        >>> result.changes[0].setting
        'tolerance of thickness'
    """
    saved = load_model(Path(model))
    base = base_profile(saved, None if profile is None else load_profile(profile))
    # Lots move on by the escape target, so it stays for later calibrations. The other options do not.
    base = replace(base, profile=with_options(base.profile, escapes=escapes))
    settings = with_options(base.profile, percentile, per, tolerance)
    if logs is None and metrology is not None:
        raise UsageError("--metrology needs the logs of the same wafers.", "Name them too.")
    screen = _screen(history, saved.model.profile if logs is None else settings)
    misread: list[LeftOut] = []
    wafers = None
    if logs is None:
        table = saved.unseen()
    else:
        with connect(scheduler) as runner:
            wafers, _, account = read_logs(
                logs, settings, metrology=metrology, scoring=True, runner=runner, progress=progress
            )
        if screen:  # accepted shifts are taken out, as they are before the network is asked in a run
            screen = replace(screen, model_id=saved.id)
            wafers, misread = screen.without_misreadings(screen.with_gauges_corrected(wafers))
            wafers = screen.as_in_training(wafers)
        table = _held_out_scores(saved, settings, wafers, account)
    unfit = screen.unfit(table)[1] if screen else []
    if screen and logs is None:  # its stored scores are of whole lots
        unfit += screen.misread(table)[1]

    excluded = one_or_several(exclude_lots)
    calibration = calibrate_table(
        table,
        profile=settings,
        base_profile=base.profile,
        notes=[*base.notes, *(each.in_words for each in [*unfit, *misread])],
        excluded_lots=list(dict.fromkeys([*excluded, *(lot for each in unfit for lot in each.lots)])),
        source="training" if logs is None else "logs",
        weights_hash=saved.weights_hash,
    )
    calibration = with_trial(CalibratedModel(saved, calibration), table, wafers)
    with locked_if_same_weights(Path(model), saved) as saved:
        before = _calibration_in_force(saved)
        calibration = signed(calibration, before, author(by), storable(note))
        save_calibration(saved, calibration)
        card = write_card(saved, calibration)
    if before:
        changes = changes_between(revisions_of(before)[-1].settings, calibration.revisions[-1].settings)
    else:
        changes = changes_between(settings_in(saved.model.profile), settings_in(calibration.profile))
    return CalibrateResult(saved.folder, card, calibration, changes)


def _calibration_in_force(saved: SavedModel) -> Calibration | None:
    """Read the calibration, or give None if it is missing or damaged: a new one will replace it."""
    try:
        return load_calibration(saved)
    except HcmError:
        return None


def _held_out_scores(saved: SavedModel, profile: Profile, wafers: Wafers, account: Account) -> pl.DataFrame:
    if account.absent:
        raise HcmError(
            f"The logs lack {account.absent[0]!r}, which the model uses.",
            "Calibrate on complete logs.",
            account.files[0] if account.files else None,
        )
    seen = wafers.ids.join(saved.unseen(), profile.columns.identity, how="semi")
    if seen.height:
        raise HcmError(
            f"The model was trained on {seen.height:,} of these wafers, "
            f"such as lot {seen['lot'][0]} wafer {seen['wafer'][0]}.",
            "Give only later lots, or no logs at all to use the scores stored in training.",
        )
    model = saved.model
    return held_out_table(model.knowing([model.known_from(wafers)]), wafers)
