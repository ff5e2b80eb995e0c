"""The verbs that replace a model with evidence: `compare`, `retrain` and `rollback`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from hcm_monitor.alerts.screening import LeftOut
from hcm_monitor.api import PathLike, author, one_or_several, storable, takes_local_paths, time_in_logs
from hcm_monitor.api.training import settle_device
from hcm_monitor.calibration.record import CalibratedModel, load_calibrated
from hcm_monitor.cluster import connect
from hcm_monitor.errors import HcmError, UsageError, check_excluded_lots, explains_system_errors
from hcm_monitor.evaluation.compare import (
    ModelWithWafers,
    ask_for_logs,
    compare_models,
    gather_wafers,
    is_seen_by,
)
from hcm_monitor.evaluation.comparison import Comparison
from hcm_monitor.history.runs import History, read_history
from hcm_monitor.model.saved import LEARNED, load_model
from hcm_monitor.profile import Profile
from hcm_monitor.reports.model_pages import write_card, write_comparison
from hcm_monitor.retraining.attempt import Attempt, Outcome, alerts_for_learning, calibrated_like
from hcm_monitor.retraining.promotion import (
    COMPARISON_PAGE,
    KEPT_MODELS,
    MODEL_FILES,
    Promotion,
    earlier_folder,
    locked_if_same_calibration,
    locked_model,
    put_in_force,
    read_promotions,
)
from hcm_monitor.storage.atomic import link_files
from hcm_monitor.storage.documents import staged, to_json, write_json
from hcm_monitor.wafers import Progress, Sources, Wafers, read_logs


@dataclass(frozen=True)
class CompareResult:
    verdict: str  # of the second model: better, worse or cannot tell
    out: Path
    report: Path
    comparison: Comparison


@dataclass(frozen=True, kw_only=True)
class RetrainResult:
    promoted: bool
    would_promote: bool  # the same, but for a dry run
    reasons: list[str]
    model: Path
    model_id: str  # of the one in force now
    earlier_id: str  # and before
    learned_since: dict[str, datetime]  # by measurement, where the candidate did not learn from all
    restated_before: dict[str, datetime]  # by measurement, where it learned older results as of today
    left_out: list[LeftOut]
    comparison: Comparison | None  # on the held-out lots; None if there was no candidate
    report: Path | None
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class RollbackResult:
    model: Path
    model_id: str
    earlier_id: str
    notes: list[str]


@dataclass(frozen=True)
class _Evidence:
    """Where the wafers come from."""

    logs: Sources | None
    metrology: Sources | None
    history: History | None
    scheduler: str | None
    progress: Progress | None

    def wafers(self, profile: Profile) -> Wafers:
        if self.logs is None and self.history is None:
            raise UsageError("There are no lots to work on.", "Name logs, or give --history.")
        if self.logs is None and self.metrology is not None:
            raise UsageError("--metrology needs the logs of the same wafers.", "Name them too.")
        wafers = gather_wafers(profile, self.history, self._logged(profile))
        if not len(wafers) and (request := ask_for_logs(self.history)):
            raise request
        return wafers

    def _logged(self, profile: Profile) -> Wafers | None:
        if self.logs is None:
            return None
        with connect(self.scheduler) as runner:
            wafers, _, account = read_logs(
                self.logs,
                profile,
                metrology=self.metrology,
                scoring=True,
                runner=runner,
                progress=self.progress,
            )
        if account.absent:
            cause = f"The logs lack {account.absent[0]!r}, which the model uses."
            raise HcmError(cause, "Give complete logs.", account.files[0] if account.files else None)
        return wafers

    @property
    def notes(self) -> list[str]:
        request = ask_for_logs(self.history) if self.logs is None else None
        return [f"{request.cause} {request.remedy}"] if request else []


def _looking_at(history: PathLike | None) -> AbstractContextManager[History | None]:
    return nullcontext() if history is None else read_history(Path(history))


@takes_local_paths
@explains_system_errors
def compare(
    logs: Sources | None = None,
    *,
    model: Sequence[PathLike],
    out: PathLike,
    history: PathLike | None = None,
    metrology: Sources | None = None,
    since: str | datetime | None = None,
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> CompareResult:
    """Replay two models over the lots that neither has seen, and give a verdict on the second.

    Args:
        logs: Lots that the history lacks.
        model: Two folders: the model in use, then the other.
        out: The folder for report.html and comparison.json.
        history: A history to take lots, results and incidents from.
        metrology: Measurements that are kept in tables of their own.
        since: Use only the wafers from this time on.
        overwrite: Replace the output of an earlier call.
        scheduler: The address of a Dask cluster to work on.
        progress: Called with a stage's name, the steps done and their total.

    Example:
        >>> hcm_monitor.compare("night", model=["model", "model"], out="comparison").verdict
        'cannot tell'
    """
    if isinstance(model, str | Path) or len(model) != 2:
        raise UsageError("Comparing takes two models.", "Give --model twice: the one in use, then the other.")
    models = [load_calibrated(Path(folder)) for folder in model]
    first = time_in_logs(since, "--since", models[0].profile)
    with _looking_at(history) as record, staged(Path(out), "comparison", overwrite) as draft:
        evidence = _Evidence(logs, metrology, record, scheduler, progress)
        contestants = [
            ModelWithWafers(str(folder), each, evidence.wafers(each.profile))
            for folder, each in zip(model, models, strict=True)
        ]
        comparison = compare_models(contestants, evidence.history, first, evidence.notes)
        write_json(draft / "comparison.json", "comparison", to_json(comparison))
        write_comparison(comparison, draft / "report.html")
    return CompareResult(comparison.verdict, Path(out), Path(out, "report.html"), comparison)


@takes_local_paths
@explains_system_errors
def retrain(
    logs: Sources | None = None,
    *,
    model: PathLike,
    history: PathLike | None = None,
    metrology: Sources | None = None,
    since: str | datetime | None = None,
    exclude_lots: Sequence[str] = (),
    dry_run: bool = False,
    by: str | None = None,
    device: str = "auto",
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> RetrainResult:
    """Learn a candidate, and put it in the model's place if held-out lots show that it is better.

    Args:
        logs: Lots that the history lacks.
        model: The model folder.
        history: A history to take lots, results and incidents from.
        metrology: Measurements that are kept in tables of their own.
        since: Learn from this time on, in place of its own choice.
        exclude_lots: Lots to leave out, such as known excursions.
        dry_run: Only say what would be done.
        by: Who goes on record; by default the login.
        device: `auto`, `cpu` or `cuda`.
        scheduler: The address of a Dask cluster to work on.
        progress: Called with a stage's name, the steps done and their total.

    Example:
        >>> hcm_monitor.retrain(model="model", history="record", dry_run=True).promoted
        False
    """
    chosen = settle_device(device)
    folder = Path(model)
    current = load_calibrated(folder)
    with _looking_at(history) as on_record, TemporaryDirectory() as scratch:
        evidence = _Evidence(logs, metrology, on_record, scheduler, progress)
        first = time_in_logs(since, "--since", current.profile)
        wafers = evidence.wafers(current.profile)
        notes = evidence.notes
        is_seen = is_seen_by(current.saved, wafers)
        excluded = one_or_several(exclude_lots)
        known_lots = {*wafers.ids["lot"], *current.saved.unseen(["lot"])["lot"]}
        check_excluded_lots(excluded, known_lots, "to learn from")
        if not is_seen.any() and not (current.saved.folder / LEARNED).exists():
            notes.append(
                "This model has not kept its own wafers. Name their logs too, to learn from them again."
            )
        attempt = Attempt(
            model=current,
            alerts=alerts_for_learning(evidence.history, wafers.where(~is_seen), current),
            records=evidence.history,
            since=first,
            excluded_lots=excluded,
            device=chosen.name,
            scratch=Path(scratch),
            progress=progress,
        )
        outcome = attempt.run(wafers, into=None if dry_run else Path(scratch))
        promoted = outcome.decision.promotes and not dry_run
        notes += _limits_of(outcome, current.profile) + chosen.notes
        now = load_calibrated(Path(scratch)) if promoted else current
        if promoted and outcome.comparison:
            write_card(now.saved, now.calibration)
            write_comparison(outcome.comparison, Path(scratch, COMPARISON_PAGE))
            with locked_if_same_calibration(folder, current) as record:
                entry = Promotion(
                    number=len(record.entries) + 1,
                    action="promotion",
                    by=author(by),
                    at=datetime.now(UTC),
                    replaced=current.saved.id,
                    model=now.saved.id,
                    reasons=outcome.decision.reasons,
                    evidence=outcome.comparison.overall,
                )
                notes += put_in_force(folder, Path(scratch), record, entry)
    return RetrainResult(
        promoted=promoted,
        would_promote=outcome.decision.promotes,
        reasons=outcome.decision.reasons,
        model=folder,
        model_id=now.saved.id,
        earlier_id=current.saved.id,
        learned_since=outcome.learned_since,
        restated_before=outcome.restated_before,
        left_out=outcome.left_out,
        comparison=outcome.comparison,
        report=folder / COMPARISON_PAGE if promoted else None,
        notes=notes,
    )


def _limits_of(outcome: Outcome, profile: Profile) -> list[str]:
    if not outcome.decision.promotes:
        return []
    notes = [
        f"The candidate has no lot of {values} to learn from, so those will be unfamiliar if they run again."
        for values in outcome.forgotten
    ]
    if profile.columns.time is None:
        notes.append(
            "With no columns.time, lots from before a change cannot be told from later ones, "
            "so the candidate learned a mixture. To drop them, train on the later logs alone."
        )
    return notes


@takes_local_paths
@explains_system_errors
def rollback(*, model: PathLike, note: str = "", by: str | None = None) -> RollbackResult:
    """Restore the model that the last promotion replaced, under the specs that are in force.

    Args:
        model: The model folder.
        note: Why, for the record.
        by: Who goes on record; by default the login.

    Example:
        >>> hcm_monitor.rollback(model="model")
        Traceback (most recent call last):
        hcm_monitor.errors.HcmError: model: There is no earlier model to go back to. ...
    """
    folder = Path(model)
    if not read_promotions(folder).entries:
        load_model(folder)  # which says so if this is no model at all
    with locked_model(folder), TemporaryDirectory() as scratch:
        record = read_promotions(folder)
        if not record.standing:
            raise HcmError(
                "There is no earlier model to go back to.",
                "No replacement is left to undo.",
                folder,
            )
        kept = earlier_folder(folder, record.standing[-1])
        if not kept.is_dir():
            remedy = f"`retrain` keeps the last {KEPT_MODELS} that it replaces."
            raise HcmError("The earlier model is no longer kept.", remedy, folder)
        earlier, notes = _under_specs_of(folder, kept, Path(scratch))
        replaced = record.entries[-1].model
        entry = Promotion(
            number=len(record.entries) + 1,
            action="rollback",
            by=author(by),
            at=datetime.now(UTC),
            replaced=replaced,
            model=earlier.saved.id,
            reasons=[storable(note)] if note else [],
        )
        notes += put_in_force(folder, earlier.saved.folder, record, entry)
    return RollbackResult(model=folder, model_id=earlier.saved.id, earlier_id=replaced, notes=notes)


def _under_specs_of(folder: Path, kept: Path, scratch: Path) -> tuple[CalibratedModel, list[str]]:
    earlier = load_calibrated(kept)
    try:
        current = load_calibrated(folder)
    except HcmError:
        return earlier, [
            "The model that it replaces is damaged, so the restored model keeps its old specs. "
            "If they have changed since, run `calibrate --profile`."
        ]
    if earlier.profile == current.profile:
        return earlier, []
    link_files(MODEL_FILES, kept, scratch)
    earlier = calibrated_like(load_model(scratch), current.calibration)
    write_card(earlier.saved, earlier.calibration)
    return earlier, [
        "Specs or settings have changed since it was replaced, so its limits were set again with today's."
    ]
