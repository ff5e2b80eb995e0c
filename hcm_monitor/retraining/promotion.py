"""Promotion: whether a candidate may replace the model, and the switch, with its record in promotions.json.

A candidate that predicts well may have learned a fault. Replaced models are kept in earlier/.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from hcm_monitor.alerts.records import Alert
from hcm_monitor.alerts.screening import Screen
from hcm_monitor.alerts.signals import usual_error
from hcm_monitor.calibration.record import CalibratedModel, load_calibration
from hcm_monitor.errors import HcmError
from hcm_monitor.evaluation.compare import Side, comparison_of
from hcm_monitor.evaluation.comparison import Comparison, GroupFigures, as_share_right, change_in_words
from hcm_monitor.model.outputs import held_out_table
from hcm_monitor.model.saved import LEARNED, PROMOTIONS, SavedModel, load_model
from hcm_monitor.storage.atomic import (
    INCOMING,
    finish_switch,
    flush_folder,
    fresh_folder,
    in_force,
    link_files,
    locked,
    publish,
)
from hcm_monitor.storage.documents import drafting, read_record, to_json, write_json
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import Wafers
from hcm_monitor.wording import some

_MOST_WORSE = 0.05
_FEWER_UNFAMILIAR = 0.1  # of the lots, at the least
_GROWN = 1.2  # times the error at calibration
_SHRUNK = 2 / 3  # likewise, and times the results' spread in training
# Results on the wrong wafers add to the squared error, and a model that learns them removes up to half of
# that, by predicting less. One that learns a real change removes nearly all.
_MOST_LEFT = 1 / 3
_LEARNED_SHIFT = 1.5  # times the typical error; a shift holds lots from 2 on
_MOST_WAFERS = 5_000  # before a shift: the latest

KEPT_MODELS = 5
COMPARISON_PAGE = "comparison.html"
MODEL_FILES = [
    "weights.safetensors",
    "unseen.parquet",
    "tail.parquet",
    LEARNED,
    "card.html",
    COMPARISON_PAGE,
    "model.json",
    "calibration.json",
]
_EARLIER = "earlier"


@dataclass(frozen=True)
class Decision:
    promotes: bool
    reasons: list[str]


@dataclass(frozen=True)
class Candidate:
    side: Side
    since: dict[str, datetime]  # by measurement, where it did not learn from all lots
    restated_before: dict[str, datetime]  # by measurement, where it learned older results as of today
    comparison: Comparison  # with the model, on the held-out lots


def choose(
    candidates: list[Candidate], current: Side, screen: Screen, wafers: Wafers, has_since: bool
) -> tuple[Candidate, Decision]:
    """Pick the best candidate, and decide on it. One that forgets a paused tool or product comes last.

    `wafers` are all that may be learned from. `has_since` is the user's word that the line has changed.
    """
    to_all = [] if has_since else list(_lost_spread(current, candidates))
    decided = [(each, _decide(each, current, screen, wafers, to_all)) for each in candidates]

    def rank(candidate: Candidate, decision: Decision) -> tuple[bool, bool, float]:
        forgets = bool(known_only_to(current.model, candidate.side.model))
        ratios = [each.error.change for each in candidate.comparison.overall.measurements.values()]
        return not decision.promotes, forgets, float(np.prod(ratios))

    return min(decided, key=lambda pair: rank(*pair))


def _decide(
    candidate: Candidate, current: Side, screen: Screen, wafers: Wafers, to_all: list[str]
) -> Decision:
    """Promote a candidate that has some merit, and meets no objection of its own nor any `to_all`."""
    comparison = candidate.comparison
    # A shift of the whole line may be its only gauge's, so until it is answered it is no merit.
    unanswered = screen.unanswered_on_line
    if unanswered:
        merits = _gains(comparison, comparison_of(_without_bias(current), _without_bias(candidate.side)))
    else:
        merits = [*_gains(comparison, comparison), *_new_knowledge(candidate, current, screen)]

    objections = list(to_all)
    for alert in unanswered:
        if _learns_held_shift(alert, current.model, candidate.side.model, wafers):
            objections.append(
                f"The candidate treats incident {alert.id} as normal, which would end its holds."
            )
    for name, limits in current.model.calibration.measurements.items():
        if objection := _objection_to_error(name, comparison, limits.quality.error):
            objections.append(objection)

    if merits and not objections:
        bound = f"It is shown to be no more than {_MOST_WORSE:.0%} worse in any measurement."
        return Decision(True, [*merits, bound])
    reasons = [*objections, *merits]
    if not merits:
        reasons.insert(0, "The candidate is not clearly better in any measurement, and knows nothing new.")
    if unanswered:
        ids = "".join(f" ({alert.id})" for alert in unanswered if alert.id)
        reasons.append(f"The whole line has moved{ids}. If that is intended, answer it as fine, and retrain.")
    return Decision(False, reasons)


def _without_bias(side: Side) -> Side:
    """Take each site's mean error out of its predictions."""
    moved = []
    for view in map(side.view, side.model.profile.measurements):
        if not view.kind.is_class:
            for predicted, measured in zip(view.columns.pred, view.columns.measured, strict=True):
                moved.append(pl.col(predicted) + (pl.col(measured) - pl.col(predicted)).mean().fill_null(0))
    return replace(side, table=side.table.with_columns(moved))


def _gains(comparison: Comparison, judged_by: Comparison) -> list[str]:
    better = [name for name, each in judged_by.overall.measurements.items() if each.verdict == "better"]
    return [f"In {name}, the candidate's {_change(name, comparison)}." for name in better]


def _change(name: str, comparison: Comparison) -> str:
    error = comparison.overall.measurements[name].error
    if name in comparison.classes:
        return f"share of correct classes changes by {change_in_words(as_share_right(error))}"
    return f"error changes by {change_in_words(error)}"


def _new_knowledge(candidate: Candidate, current: Side, screen: Screen) -> Iterator[str]:
    for values in known_only_to(candidate.side.model, current.model):
        yield f"The candidate knows {values}, which the model does not."
    if ids := [alert.id for alert in screen.lasting_shifts]:
        yield f"The candidate has learned the change that was accepted in {some(ids)}."
    unfamiliar = candidate.comparison.overall.lots_unfamiliar
    if unfamiliar.high is not None and unfamiliar.high < -_FEWER_UNFAMILIAR:
        shares = f"from {unfamiliar.first:.0%} to {unfamiliar.second:.0%}"
        yield f"With the candidate, the share of lots that are unlike the training data falls {shares}."


def known_only_to(one: CalibratedModel, other: CalibratedModel) -> list[str]:
    """List the context values that only one model knows, by column, as in "product P2, P3"."""
    known = other.saved.model.encoder.context
    found = []
    for column, values in one.saved.model.encoder.context.items():
        if own := [value for value in values if value and value not in known[column]]:
            found.append(f"{column} {some(own)}")
    return found


def _objection_to_error(name: str, comparison: Comparison, calibrated: float) -> str | None:
    found = comparison.overall.measurements.get(name)
    if found is None:
        return f"None of the wafers kept for the test has a usable result for {name}."
    error = found.error
    is_class = name in comparison.classes
    baseline = max(calibrated, 1 / found.wafers) if is_class else calibrated
    power = 1 if is_class else 2
    rise = error.first**power - baseline**power
    left = error.second**power - baseline**power
    is_mostly_left = left > _MOST_LEFT * rise
    # A few more mistakes than expected are chance.
    is_chance = is_class and (error.second - baseline) ** 2 < 4 * baseline / found.wafers
    if error.second > _GROWN * baseline and is_mostly_left and not is_chance:
        times = error.second / max(baseline, 1e-12)
        return (
            f"In {name}, even the candidate's error is {times:.1f} times what the model's was "
            "when its limits were set. Check the gauges, and that each result has the right wafer id. "
            "If the line has changed, more lots will show it."
        )
    change = _change(name, comparison)
    if error.high is None or error.high > 1 + _MOST_WORSE:
        return f"In {name} the candidate may be over {_MOST_WORSE:.0%} worse than the model: its {change}."
    if is_class and error.low is not None and error.low > 1:  # 5% of the wafers may be all of the scrap
        return f"In {name} the candidate makes clearly more mistakes: its {change}."
    return None


def _lost_spread(current: Side, candidates: list[Candidate]) -> Iterator[str]:
    """Object to results that vary far less than before: a gauge that loses its gain is easy to predict.

    If any candidate shows that, it counts against all, since each has learned some of those results.
    """
    model = current.model
    for name, limits in model.calibration.measurements.items():
        figures = (each.comparison.overall.measurements.get(name) for each in candidates)
        if not any(found and found.error.second < _SHRUNK * limits.quality.error for found in figures):
            continue
        past = MeasurementView(model.saved.unseen(), model.profile, name)
        baseline = _mean_moving_range(past.with_sound_labels())
        now = _mean_moving_range(current.view(name))
        if now < _SHRUNK * baseline:
            yield (
                f"The latest results in {name} vary only {now / baseline:.0%} as much as in training. "
                "Check the gauge. If the line has truly become steadier, "
                "give --since with the day on which it did."
            )


def _mean_moving_range(view: MeasurementView) -> float:
    """Return how far each result is from the next, on average, which a drift does not add to."""
    view = view.filter(view.columns.is_measured)
    if view.kind.is_class:
        steps = (view.measured_class != view.measured_class.shift()).drop_nulls().to_numpy()
    else:
        steps = np.abs(np.diff(view.measured, axis=0))
    steps = steps[~np.isnan(steps)]
    return float(steps.mean()) if len(steps) else np.nan


def _learns_held_shift(
    alert: Alert, model: CalibratedModel, candidate: CalibratedModel, wafers: Wafers
) -> bool:
    """Tell whether the candidate would end a hold that nobody has answered, by taking the shift for normal.

    A shift that came only from inputs which act in a new way leaves the older wafers' level as it was.
    """
    if not (alert.id and alert.holds):
        return False
    network = candidate.saved.model
    for name in (name for name in alert.holds_for if name in model.profile.measurements):
        is_earlier = (wafers.ids["time"] < alert.since) & wafers.has_any(model.profile.targets(name))
        earlier = wafers.where(is_earlier).take(slice(-_MOST_WAFERS, None))
        if not len(earlier):
            return True
        table = held_out_table(network.knowing([network.known_from(earlier)]), earlier)
        residual = MeasurementView(table, candidate.profile, name).residual
        level = pl.DataFrame(residual, orient="row").fill_nan(None).median().fill_null(0).to_numpy()
        if np.abs(level).max() >= _LEARNED_SHIFT * usual_error(model.calibration, name):
            return True
    return False


@dataclass(frozen=True, kw_only=True)
class Promotion:
    """An entry of promotions.json."""

    number: int  # from 1. The model that it replaced is in earlier/ under this number
    action: Literal["promotion", "rollback"]
    by: str
    at: datetime  # in UTC
    replaced: str  # a model's id
    model: str
    reasons: list[str]
    evidence: GroupFigures | None = None  # the candidate against the replaced model, on the held-out lots


@dataclass(frozen=True)
class Promotions:
    entries: list[Promotion] = field(default_factory=list)

    @property
    def standing(self) -> list[Promotion]:
        """The promotions that no rollback has undone."""
        standing: list[Promotion] = []
        for entry in self.entries:
            standing = [*standing, entry] if entry.action == "promotion" else standing[:-1]
        return standing


def read_promotions(folder: Path) -> Promotions:
    path = in_force(folder) / PROMOTIONS
    remedy = "Restore it, or delete it and lose the record."
    return read_record(path, "promotions", Promotions, remedy) if path.exists() else Promotions()


def earlier_folder(folder: Path, entry: Promotion) -> Path:
    return folder / _EARLIER / f"{entry.number:06}"


@contextmanager
def locked_model(folder: Path) -> Iterator[None]:
    """Lock the folder, and finish a switch that was cut short."""
    with locked(folder / ".lock", folder):
        finish_switch(folder, [*MODEL_FILES, PROMOTIONS])
        yield


@contextmanager
def locked_if_same_weights(folder: Path, loaded: SavedModel) -> Iterator[SavedModel]:
    """Lock the folder, which must still have the weights that were `loaded` from it."""
    with locked_model(folder):
        saved = load_model(folder)
        if saved.id != loaded.id:
            raise HcmError("The model was replaced meanwhile.", "Run this again.", folder)
        yield saved


@contextmanager
def locked_if_same_calibration(folder: Path, loaded: CalibratedModel) -> Iterator[Promotions]:
    """Lock the folder, which must still have both the weights and the calibration that were `loaded`."""
    with locked_if_same_weights(folder, loaded.saved) as saved:
        if to_json(load_calibration(saved)) != to_json(loaded.calibration):
            raise HcmError("`calibrate` changed the model while this command ran.", "Run this again.", folder)
        yield read_promotions(folder)


def put_in_force(folder: Path, source: Path, record: Promotions, entry: Promotion) -> list[str]:
    """Replace the model in a locked folder. Returns a warning if it is in force, but not yet in place."""
    kept = fresh_folder(earlier_folder(folder, entry))
    link_files(MODEL_FILES, folder, kept)
    flush_folder(kept)
    record = Promotions([*record.entries, entry])
    with drafting(folder / ".draft") as draft:
        link_files(MODEL_FILES, source, draft)
        write_json(draft / PROMOTIONS, "promotions", to_json(record))
        publish(draft, folder / INCOMING)
    try:
        finish_switch(folder, [*MODEL_FILES, PROMOTIONS])
    except OSError as error:
        return [
            f"The model is in use, but its files are in {in_force(folder)} ({error.strerror}). "
            "They are moved back when the model is next replaced."
        ]
    with suppress(OSError):
        _prune(folder, record)
    return []


def _prune(folder: Path, record: Promotions) -> None:
    """Delete the earlier models, but for those that a rollback could reach and the last that was replaced."""
    kept = [*record.standing[-KEPT_MODELS:], record.entries[-1]]
    wanted = {earlier_folder(folder, entry) for entry in kept}
    for path in (folder / _EARLIER).iterdir():
        if path.name.isdecimal() and path not in wanted:
            shutil.rmtree(path, ignore_errors=True)
