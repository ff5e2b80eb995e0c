"""One retraining, from the available wafers to a model that is ready to be promoted."""

from collections.abc import Sequence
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
from hcm_monitor.evaluation.replay import Arrival, as_logs, replay_predictions
from hcm_monitor.history.line_state import alerts_on_record
from hcm_monitor.history.runs import History
from hcm_monitor.model.outputs import held_out_table
from hcm_monitor.model.saved import SavedModel, load_learned
from hcm_monitor.profile import Profile
from hcm_monitor.retraining.older_results import restate
from hcm_monitor.retraining.promotion import Candidate, Decision, choose, known_only_to
from hcm_monitor.scoring.escape_policy import with_trial
from hcm_monitor.scoring.state import PASS, Records
from hcm_monitor.scoring.step import Step
from hcm_monitor.stats import Floats
from hcm_monitor.table.columns import columns_of, context_columns
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.training.preparation import Selection
from hcm_monitor.wafers import Progress, Wafers
from hcm_monitor.wording import some

Times = dict[str, datetime]  # by measurement

_FEWEST_HELD_OUT = 8  # measured lots
_MOST_HELD_OUT = 100
_HELD_OUT = 0.4  # of the lots that are new, or since a step change
_FEWEST_EACH_SIDE = 12  # measured lots, of a step change
_SURE = 4  # standard errors, for the largest of many steps
_LEAST_STEP = 1.15  # in error
_TINY = 1e-12


@dataclass(frozen=True, kw_only=True)
class Outcome:
    decision: Decision
    left_out: list[LeftOut] = field(default_factory=list)
    comparison: Comparison | None = None  # None if there was no candidate
    learned_since: Times = field(default_factory=dict)
    restated_before: Times = field(default_factory=dict)
    forgotten: list[str] = field(default_factory=list)  # context values, in words


@dataclass(frozen=True, kw_only=True)
class Attempt:
    model: CalibratedModel
    alerts: list[Alert]
    records: Records | None  # which say in what run each wafer and result came
    since: datetime | None = None  # the user's word on how far back to learn from
    excluded_lots: Sequence[str] = ()  # besides those that the model's training left out
    device: str
    scratch: Path
    progress: Progress | None

    def run(self, available: Wafers, into: Path | None) -> Outcome:
        """Train and judge the candidates. The model to promote, if any, is trained `into` that folder."""
        saved = self.model.saved
        profile = self.model.profile
        screen = Screen(saved.id, profile, self.alerts)
        since = (
            dict.fromkeys(profile.measurements, self.since) if self.since else saved.training.learned_since
        )
        # The gauges of the wafers that the model has kept were corrected when it learned them.
        wafers = merged(load_learned(saved.folder, profile), screen.with_gauges_corrected(available), profile)
        as_read, left_out = screen.sound(oldest_first(self._selection(since).of(wafers, profile)))
        wafers = screen.as_today(as_read)
        is_new = ~is_seen_by(saved, wafers)
        if reasons := _too_few_lots(wafers, is_new, profile, self.since):
            return Outcome(decision=Decision(False, reasons), left_out=left_out)

        changes = {} if self.since else _step_changes(screen.as_in_training(as_read), self.model)
        is_held_out = _held_out(wafers, is_new, changes, profile)
        arrival = Arrival.of(wafers.where(is_new), profile, self.records)
        is_judged = is_held_out.filter(is_new).to_numpy()
        table = replay_predictions(self.model, as_read.where(is_new), arrival, is_judged, screen.accepted)
        current = Side("the model", self.model, table)

        # After a step change, one candidate restates the older results, and a second leaves them out.
        earlier = wafers.where(~is_held_out)
        restated, moved = restate(earlier, saved.model, changes)
        choices = [(restated, since, moved)]
        if changes:
            choices.append((earlier, since | changes, {}))
        candidates: list[Candidate] = []
        troubles = []
        for material, window, restated_before in choices:
            try:
                model = self._trained(material, window, f"Candidate {len(candidates) + 1}")
            except HcmError as error:
                troubles.append(f"No candidate could be made. {error.cause}")
                continue
            table = replay_predictions(model, wafers.where(is_new), arrival, is_judged)
            side = Side("the candidate", model, table)
            candidates.append(Candidate(side, window, restated_before, comparison_of(current, side)))
        if not candidates:
            return Outcome(decision=Decision(False, troubles[:1]), left_out=left_out)

        best, decision = choose(candidates, current, screen, wafers, has_since=bool(self.since))
        final = best.side.model
        if decision.promotes and into:
            material = restate(wafers, saved.model, best.restated_before)[0]
            final = self._trained(material, best.since, "With the held-out lots", into)
        return Outcome(
            decision=decision,
            left_out=left_out,
            comparison=best.comparison,
            learned_since=best.since,
            restated_before=best.restated_before,
            forgotten=known_only_to(self.model, final),
        )

    def _selection(self, since: Times) -> Selection:
        excluded = {*self.model.saved.training.excluded_lots, *self.excluded_lots}
        return Selection(since=since, excluded_lots=sorted(excluded))

    def _trained(self, wafers: Wafers, since: Times, stage: str, into: Path | None = None) -> CalibratedModel:
        from hcm_monitor.training.job import train_into  # torch takes seconds to import

        def progress(step: str, done: int, total: int) -> None:
            if self.progress:
                self.progress(f"{stage}: {step[0].lower()}{step[1:]}", done, total)

        calibration = self.model.calibration
        folder = into or Path(mkdtemp(dir=self.scratch))
        logs = replace(as_logs(wafers, self.model), profile=calibration.base_profile or calibration.profile)
        saved = train_into(folder, logs, self.device, progress, self._selection(since))
        return calibrated_like(saved, calibration)


def calibrated_like(saved: SavedModel, like: Calibration) -> CalibratedModel:
    """Calibrate a model on its own held-out lots, with another calibration's specs and settings."""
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


def alerts_for_learning(history: History | None, new: Wafers, model: CalibratedModel) -> list[Alert]:
    """Return the history's alerts, and those found in the wafers that are new to the model.

    Those are searched for a stuck gauge; and for shifts, unless a history with rows has done that.
    """
    known = alerts_on_record(history) if history else []
    step = Step(model=model)
    logs = as_logs(Wafers(new.ids.with_columns(revised=True), new.values), model)
    found = step.assess(step.empty_state, logs, None, datetime.now(UTC)).log.alerts
    if history and history.state.tables:
        readings = [alert.reading for alert in known]
        found = [alert for alert in found if alert.kind == "stuck_gauge" and alert.reading not in readings]
    return [*known, *(replace(alert, id="") for alert in found)]


def _too_few_lots(wafers: Wafers, is_new: pl.Series, profile: Profile, since: datetime | None) -> list[str]:
    """Say why no candidate can be tested, if none can."""
    counts = {
        name: wafers.ids["lot"].filter(is_new & wafers.has_any(profile.targets(name))).n_unique()
        for name in profile.measurements
    }
    lacking = [f"{name} has {count}" for name, count in counts.items() if count < _FEWEST_HELD_OUT]
    if not lacking:
        return []
    after = " and after --since" if since else ""
    reasons = [f"A test needs {_FEWEST_HELD_OUT} measured lots, new to the model{after}: {some(lacking)}."]
    if min(counts.values()) == 0 and max(counts.values()) >= _FEWEST_HELD_OUT:
        reasons.append("If a measurement is no longer taken, train a model without it.")
    return reasons


def _held_out(wafers: Wafers, is_new: pl.Series, changes: Times, profile: Profile) -> pl.Series:
    """Mark the latest new lots; and for a measurement that is seldom taken, earlier ones that have it."""
    lots = wafers.ids.select("time", start=pl.col("row").min().over("lot"))
    latest = []
    for name in profile.measurements:
        new = lots.filter(is_new & wafers.has_any(profile.targets(name))).unique("start", maintain_order=True)
        since_change = new.filter(pl.col("time") >= max(changes.values())).height if changes else new.height
        count = int(np.clip(_HELD_OUT * since_change, _FEWEST_HELD_OUT, _MOST_HELD_OUT))
        latest.append(new["start"].sort().tail(count))
    first: int = max(starts[0] for starts in latest)
    return is_new & ((lots["start"] >= first) | lots["start"].is_in(pl.concat(latest).implode()))


def _step_changes(wafers: Wafers, model: CalibratedModel) -> Times:
    """Find when the model's errors in each measurement took a step, up or down, if they did.

    Whatever makes older wafers unfit to learn from also changes how well they are predicted.
    """
    network = model.saved.model
    profile = model.profile
    measured = wafers.where(wafers.has_any(profile.all_targets()) & wafers.ids["time"].is_not_null())
    table = held_out_table(network.knowing([network.known_from(measured)]), measured)
    learned = model.saved.unseen().join(table, PASS, how="semi")
    changes = {}
    for name in (name for name, each in profile.measurements.items() if each.columns):
        has_baseline = columns_of(profile, name).has_baseline
        before = learned.filter(has_baseline)
        later = table.filter(has_baseline).join(before, PASS, how="anti")
        errors = pl.concat(_squared_errors(each, model, name) for each in (before, later))
        lots = errors.group_by("lot").agg(pl.col("time").min(), pl.col("square").mean()).sort("time", "lot")
        if (place := _step_in(lots["square"].to_numpy())) is not None:
            changes[name] = lots["time"][place]
    for name in profile.measurements:
        if of_sources := [changes[source] for source in profile.sources(name) if source in changes]:
            changes[name] = max(of_sources)
    return changes


def _squared_errors(table: pl.DataFrame, model: CalibratedModel, name: str) -> pl.DataFrame:
    """Return them in units of u, so that a noisy period which the model expects is no step."""
    columns = context_columns(model.profile)
    for context, known in model.saved.model.encoder.context.items():
        # A new product's errors say nothing against the older lots.
        table = table.filter(pl.col(columns[context]).fill_null("").is_in(known))
    view = MeasurementView(table, model.profile, name)
    error = view.error if view.kind.is_class else view.error / view.u.clip(min=_TINY)
    return table.select("lot", "time", square=pl.Series(error**2, dtype=pl.Float64))


def _step_in(squares: Floats) -> int | None:
    """Find the place from which the mean log error is another, by the largest two-sample t."""
    count = len(squares)
    places = np.arange(_FEWEST_EACH_SIDE, count - _FEWEST_EACH_SIDE + 1)
    if not len(places):
        return None
    floor = max(float(squares.mean()), 1e-30) / 100  # so that a lot with no error has a logarithm
    values = np.log(squares + floor) / 2
    before = np.cumsum(values - values.mean())[places - 1]
    weights = places * (count - places) / count
    explained = before**2 / weights
    best = int(explained.argmax())
    variance = (count * values.var() - explained[best]) / (count - 2)
    is_large = abs(before[best]) / weights[best] > np.log(_LEAST_STEP)
    return int(places[best]) if is_large and explained[best] > _SURE**2 * variance else None
