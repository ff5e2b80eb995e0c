"""A whole training: from logs to a model folder, with the facts for its card."""

from collections.abc import Callable
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from hcm_monitor.errors import NoWafersError
from hcm_monitor.model.saved import Period, SavedModel, TrainingFacts, save_learned, save_model
from hcm_monitor.model.targets import is_computed
from hcm_monitor.profile import Profile
from hcm_monitor.table.quality import assess
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.training.fit import FittedModel, fit_model
from hcm_monitor.training.networks import choose_device, explaining_lack_of_memory
from hcm_monitor.training.preparation import MOST_WAFERS, Selection, gather
from hcm_monitor.wafers import Logs, Progress

_MOST_NAMED = 5
_NEARLY = 0.8  # a sample is of whole lots, so it is a little smaller than its limit
_TEACHING_STAGES = 4  # trying, fitting, blending and distilling


def train_into(
    folder: Path, logs: Logs, device: str, progress: Progress | None, selection: Selection
) -> SavedModel:
    profile = logs.profile
    chosen = choose_device(device)
    wafers = gather(logs, selection)
    if not len(wafers) and selection != Selection():
        raise NoWafersError(
            "No wafer is left to learn from.", "Check --since, --until and the lots left out."
        )
    with explaining_lack_of_memory(chosen.name):
        fitted = fit_model(wafers, profile, chosen.name, _stage_announcer(profile, progress))
    unseen = fitted.unseen
    facts = TrainingFacts(
        device=fitted.device,
        too_sparse=fitted.too_sparse,
        teachers=fitted.teachers,
        wild=fitted.wild,
        importance=fitted.importance,
        trained_at=datetime.now(UTC).isoformat(timespec="seconds"),
        wafers=unseen.height,
        lots=unseen["lot"].n_unique(),
        period=Period.of(unseen.lazy()),
        quality={name: assess(MeasurementView(unseen, profile, name)) for name in profile.measurements},
        logs=logs.account,
        notes=[*chosen.notes, *_notes(logs, fitted)],
        learned_since=selection.since,
        excluded_lots=sorted(selection.excluded_lots),
    )
    save_learned(folder, wafers)
    return save_model(folder, fitted.model, unseen, facts)


def _stage_announcer(profile: Profile, progress: Progress | None) -> Callable[[str], None]:
    """Numbers the stages, which `fit_model` only names."""
    measurements = [each for name, each in profile.measurements.items() if not is_computed(profile, name)]
    stages = len(measurements) + 2  # a head each, then scoring and the trackers
    if any(measurement.origin not in ("zero", "mean") for measurement in measurements):
        stages += _TEACHING_STAGES
    done = count()

    def announce(stage: str) -> None:
        if progress:
            progress(stage, next(done), stages)

    return announce


def _notes(logs: Logs, fitted: FittedModel) -> list[str]:
    notes = list(logs.account.notes)
    if fitted.flattered:
        notes.append(
            f"Neighbouring rows or lots are alike in {', '.join(fitted.flattered)}, and no time tells them "
            "apart. The model was tested between rows that it had seen, so on later wafers it may err far "
            "more than is shown here. Give it each wafer's time (columns.time) and lot (columns.lot)."
        )
    if fitted.never_measured:
        named = ", ".join(fitted.never_measured[:_MOST_NAMED])
        more = " and others" if len(fitted.never_measured) > _MOST_NAMED else ""
        notes.append(
            f"No lot of {named}{more} was measured, so such wafers are left out and stay unfamiliar."
        )
    if fitted.unjudged:
        notes.append(
            "Wafers learned from but not in the figures, since their context is too rare to test on: "
            f"{fitted.unjudged:,}. A new context may err far more, and is flagged as unfamiliar."
        )
    if fitted.too_sparse:
        notes.append(f"Wafers left out for lacking over half of their inputs: {fitted.too_sparse:,}.")
    if logs.account.wafers > MOST_WAFERS and fitted.unseen.height > _NEARLY * MOST_WAFERS:
        used = f"{fitted.unseen.height:,} of {logs.account.wafers:,}"
        notes.append(f"Trained on a sample of whole lots: {used} wafers.")
    return notes
