"""One retraining, from the wafers on hand to a model that is ready to be promoted.

Older results as they would be today, after a change in how some inputs act.

Dropping them would also drop all that they teach of the inputs and sites that did not change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import polars as pl

from hcm_monitor.alerts.records import Alert
from hcm_monitor.alerts.screening import LeftOut, Screen
from hcm_monitor.calibration.changes import signed
from hcm_monitor.calibration.procedure import calibrate_table
from hcm_monitor.calibration.record import CalibratedModel, Calibration, save_calibration
from hcm_monitor.errors import HcmError
from hcm_monitor.evaluation.compare import Side, comparison_of, is_seen_by, merged, oldest_first
from hcm_monitor.evaluation.comparison import Comparison
from hcm_monitor.evaluation.replay import Arrival, as_logs, reissue
from hcm_monitor.history.line_state import alerts_on_record
from hcm_monitor.history.runs import History
from hcm_monitor.model.model import Model
from hcm_monitor.model.saved import SavedModel, load_learned
from hcm_monitor.readers.names import some
from hcm_monitor.retraining.decision import (
    Decision,
    changes_in,
    decide,
    held_out,
    learns_held_shift,
    results_gone_quiet,
    too_few_lots,
)
from hcm_monitor.scoring.escape_trial import with_trial
from hcm_monitor.scoring.step import Step
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.metrics import find_terms, values_of, weights_of
from hcm_monitor.table.columns import lot_codes
from hcm_monitor.training.preparation import Selection
from hcm_monitor.wafers import Progress, Wafers

_MOST_WAFERS = 5_000  # since the change: the latest


@dataclass(frozen=True)
class Restated:
    wafers: Wafers
    before: dict[str, datetime]  # by measurement, where anything was restated


def restate(wafers: Wafers, model: Model, changes: dict[str, datetime]) -> Restated:
    """`wafers` are oldest first. A change of level alone is left to incidents."""
    if not changes:
        return Restated(wafers, {})
    x = wafers.numbers(model.encoder.inputs)
    features = model.encoder.features(x, model.encoder.levels(wafers))
    scores = model.knowing([model.known_from(wafers)]).predict(wafers, x).scores
    is_refused = model.refusals(wafers, x).is_not_null().to_numpy()
    is_strange = np.any([is_refused, *model.encoder.new_context(wafers).values()], 0)
    values = wafers.values.to_dict()
    before = {}
    for name, time in changes.items():
        sites, target = model.profile.measurements[name].columns, model.targets[name]
        if not sites or target.classes:
            continue
        errors = target.without_wild(target.read(wafers)) - scores[name].prediction
        errors[is_strange] = np.nan
        is_early = (wafers.ids["time"] < time).fill_null(True).to_numpy()
        moves = _moves(features, errors, is_early, lot_codes(wafers.ids))
        if moves is not None:
            values |= {
                site: values[site] + pl.Series(move * is_early)
                for site, move in zip(sites, moves.T, strict=True)
            }
            before[name] = time
    return Restated(Wafers(wafers.ids, pl.DataFrame(values)), before)


def _moves(features: Floats, errors: Floats, is_early: Bools, lot: Ints) -> Floats | None:
    """What the change does to each wafer and site; None if no input explains it."""
    is_read = ~np.isnan(errors).all(1)
    late = np.flatnonzero(is_read & ~is_early)[-_MOST_WAFERS:]
    early = np.flatnonzero(is_read & is_early)
    if not len(late) or not len(early):
        return None
    features = features.clip(features[late].min(0), features[late].max(0))  # nothing is known beyond
    terms = find_terms(features[late], errors[late], lot[late])
    if len(terms) == 1:
        return None
    values = values_of(terms, features)
    return values @ (weights_of(values[late], errors[late]) - weights_of(values[early], errors[early]))


_FEWER_UNFAMILIAR = 0.1  # of the lots, at the least


@dataclass(frozen=True, kw_only=True)
class Outcome:
    decision: Decision
    left_out: list[LeftOut] = field(default_factory=list)
    comparison: Comparison | None = None  # None if there was no candidate
    learned_since: dict[str, datetime] = field(default_factory=dict)
    restated_before: dict[str, datetime] = field(default_factory=dict)
    forgotten: list[str] = field(default_factory=list)  # context values, in words


@dataclass(frozen=True)
class _Recipe:
    """What a candidate does about the wafers before a change. Both are by measurement."""

    since: dict[str, datetime]
    restated_before: dict[str, datetime] = field(default_factory=dict)


@dataclass(frozen=True)
class _Trial:
    candidate: Side
    recipe: _Recipe
    comparison: Comparison

    @property
    def error_ratio(self) -> float:
        ratios = [each.error.change for each in self.comparison.overall.measurements.values()]
        return float(np.prod(ratios))


@dataclass(frozen=True, kw_only=True)
class Attempt:
    model: CalibratedModel
    alerts: list[Alert]
    arrival_of: Callable[[Wafers], Arrival]
    since: datetime | None = None  # the user's word on how far back to learn from
    excluded_lots: Sequence[str] = ()  # besides those that the model's training left out
    device: str
    scratch: Path
    progress: Progress | None

    def run(self, on_hand: Wafers, into: Path | None) -> Outcome:
        """The model to promote, if there is one, is trained `into` that folder."""
        profile = self.model.profile
        screen = Screen(self.model.saved.id, profile, self.alerts)
        as_read, left_out = self._material(on_hand, screen)
        wafers = screen.as_today(as_read)
        is_new = ~is_seen_by(self.model.saved, wafers)
        if reasons := too_few_lots(wafers, is_new, profile, self.since):
            return Outcome(decision=Decision(False, reasons), left_out=left_out)

        changes = {} if self.since else changes_in(screen.as_in_training(as_read), self.model)
        is_held_out = held_out(wafers, is_new, changes, profile)
        arrival = self.arrival_of(wafers.where(is_new))
        is_judged = is_held_out.filter(is_new)
        current = Side(
            "the model",
            self.model,
            reissue(self.model, as_read.where(is_new), arrival, is_judged, screen.accepted),
        )
        trials: list[_Trial] = []
        troubles = []
        for recipe in self._recipes(wafers.where(~is_held_out), changes):
            try:
                candidate = self._trained(wafers.where(~is_held_out), recipe, f"Candidate {len(trials) + 1}")
            except HcmError as error:
                troubles.append(f"No candidate could be made. {error.cause}")
                continue
            table = reissue(candidate, wafers.where(is_new), arrival, is_judged, [])
            side = Side("the candidate", candidate, table)
            trials.append(_Trial(side, recipe, comparison_of(current, side, [])))
        if not trials:
            return Outcome(decision=Decision(False, troubles[:1]), left_out=left_out)

        decided = [(self._decision(current, trial, screen, wafers), trial) for trial in trials]
        decision, best = min(decided, key=lambda each: self._rank(*each))
        last = best.candidate.model
        if decision.promotes and into:
            last = self._trained(wafers, best.recipe, "With the held-out lots", into)
        return Outcome(
            decision=decision,
            left_out=left_out,
            comparison=best.comparison,
            learned_since=best.recipe.since,
            restated_before=best.recipe.restated_before,
            forgotten=_known_only_to(self.model, last),
        )

    def _rank(self, decision: Decision, trial: _Trial) -> tuple[bool, bool, float]:
        """The best is the least. One that forgets a paused tool or product is the last resort."""
        forgets = bool(_known_only_to(self.model, trial.candidate.model))
        return not decision.promotes, forgets, trial.error_ratio

    def _recipes(self, wafers: Wafers, changes: dict[str, datetime]) -> list[_Recipe]:
        keeping = _Recipe(self._since, restate(wafers, self.model.saved.model, changes).before)
        return [keeping, _Recipe(self._since | changes)] if changes else [keeping]

    @property
    def _since(self) -> dict[str, datetime]:
        given = self.since
        return (
            dict.fromkeys(self.model.profile.measurements, given)
            if given
            else self.model.saved.training.learned_since
        )

    @property
    def _excluded_lots(self) -> list[str]:
        return sorted({*self.model.saved.training.excluded_lots, *self.excluded_lots})

    def _material(self, on_hand: Wafers, screen: Screen) -> tuple[Wafers, list[LeftOut]]:
        """With the wafers that the model has kept, whose gauges were corrected when it learned them."""
        profile = self.model.profile
        saved = self.model.saved
        wafers = merged(load_learned(saved.folder, profile), screen.with_gauges_corrected(on_hand), profile)
        wafers = Selection(since=self._since, excluded_lots=self._excluded_lots).of(wafers, profile)
        return screen.sound(oldest_first(wafers))

    def _trained(
        self, wafers: Wafers, recipe: _Recipe, stage: str, into: Path | None = None
    ) -> CalibratedModel:
        from hcm_monitor.training.job import train_into  # torch takes seconds to import

        def progress(step: str, done: int, total: int) -> None:
            if self.progress:
                self.progress(f"{stage}: {step[0].lower()}{step[1:]}", done, total)

        calibration = self.model.calibration
        wafers = restate(wafers, self.model.saved.model, recipe.restated_before).wafers
        folder = into or Path(mkdtemp(dir=self.scratch))
        logs = replace(as_logs(wafers, self.model), profile=calibration.base_profile or calibration.profile)
        saved = train_into(
            folder,
            logs,
            self.device,
            progress,
            Selection(since=recipe.since, excluded_lots=self._excluded_lots),
        )
        return calibrated_like(saved, calibration)

    def _decision(self, current: Side, trial: _Trial, screen: Screen, wafers: Wafers) -> Decision:
        """A shift of the whole line may be its only gauge's, so until it is answered it is no reason."""
        unanswered = screen.unanswered_on_line
        shown = trial.comparison
        if unanswered:
            shown = comparison_of(current.without_offsets(), trial.candidate.without_offsets(), [])
        gains = [name for name, each in shown.overall.measurements.items() if each.verdict == "better"]
        news = [] if unanswered else self._news(trial, screen)
        objections = [] if self.since else list(results_gone_quiet(current, trial.comparison))
        objections += [
            f"The candidate takes the shift of {alert.id} for normal, which would end its hold."
            for alert in unanswered
            if learns_held_shift(alert, self.model, trial.candidate.model, wafers)
        ]
        decision = decide(trial.comparison, self.model.calibration, gains, news, objections)
        if unanswered and not decision.promotes:
            ids = "".join(f" ({alert.id})" for alert in unanswered if alert.id)
            advice = f"The whole line has shifted{ids}. That counts once it is answered as fine."
            return replace(decision, reasons=[*decision.reasons, advice])
        return decision

    def _news(self, trial: _Trial, screen: Screen) -> list[str]:
        new = _known_only_to(trial.candidate.model, self.model)
        news = [f"The candidate knows {values}, which the model does not." for values in new]
        if ids := [alert.id for alert in screen.lasting_shifts]:
            news.append(f"The candidate has learned the accepted shift of {some(ids)}.")
        unfamiliar = trial.comparison.overall.lots_unfamiliar
        if unfamiliar.high is not None and unfamiliar.high < -_FEWER_UNFAMILIAR:
            shares = f"{unfamiliar.second:.0%} of the lots unfamiliar, and the model {unfamiliar.first:.0%}"
            news.append(f"The candidate finds {shares}.")
        return news


def _known_only_to(one: CalibratedModel, other: CalibratedModel) -> list[str]:
    """As in "product P2, P3", for each context column that has such values."""
    known = other.saved.model.encoder.context
    found = []
    for column, values in one.saved.model.encoder.context.items():
        if own := [value for value in values if value and value not in known[column]]:
            found.append(f"{column} {some(own)}")
    return found


def calibrated_like(saved: SavedModel, like: Calibration) -> CalibratedModel:
    """On its own unseen lots, with the specs, tolerances and settings of another calibration."""
    table = saved.unseen()
    calibration = calibrate_table(
        table,
        profile=like.profile,
        base_profile=like.base_profile or like.profile,
        notes=[],
        excluded_lots=sorted(set(like.excluded_lots) & set(table["lot"])),
        source="training",
        weights_hash=saved.weights_hash,
    )
    calibration = signed(with_trial(CalibratedModel(saved, calibration), table), like)
    save_calibration(saved, calibration)
    return CalibratedModel(saved, calibration)


def alerts_for_learning(history: History | None, unseen: Wafers, model: CalibratedModel) -> list[Alert]:
    """The history's. The wafers are searched for a stuck gauge, and for shifts if no history has rows."""
    known = alerts_on_record(history) if history else []
    step = Step(model=model)
    logs = as_logs(Wafers(unseen.ids.with_columns(revised=True), unseen.values), model)
    found = step.assess(step.empty_state, logs, None, datetime.now(UTC)).log.alerts
    if history and history.state.tables:
        readings = [alert.reading for alert in known]
        found = [alert for alert in found if alert.kind == "stuck_gauge" and alert.reading not in readings]
    return [*known, *(replace(alert, id="") for alert in found)]
