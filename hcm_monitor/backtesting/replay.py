"""A backtest from its trained model on: past lots a day at a time, measuring only what the model asks for."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from datetime import date, datetime, timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import polars as pl

from hcm_monitor.backtesting.escapes import Replayed, accuracies, count_escapes, large_errors, replayed_table
from hcm_monitor.backtesting.record import (
    Backtest,
    ReplayedNight,
    ReplayedRetraining,
    Retraining,
    TrainedOn,
)
from hcm_monitor.calibration.record import CalibratedModel, cautions, load_calibrated
from hcm_monitor.errors import HcmError
from hcm_monitor.evaluation.compare import Side, comparison_of
from hcm_monitor.evaluation.replay import Arrival, Replay, is_among
from hcm_monitor.profile import Profile
from hcm_monitor.profile.schema import SamplingSettings
from hcm_monitor.retraining.attempt import Attempt
from hcm_monitor.run_folder.tables import RunTables
from hcm_monitor.run_folder.writing import Tally
from hcm_monitor.scoring.sampling import Budget
from hcm_monitor.scoring.step import Decisions, Step
from hcm_monitor.wafers import KEY, Progress, Wafers

_EPOCH = date(1970, 1, 1)  # a replay's nights are the days since then
_ROUNDS = 3  # of measurement, in a night whose results come at once


@dataclass(frozen=True, kw_only=True)
class BacktestSettings:
    train_share: float
    measure_share: float | None  # None for no replay with a capacity
    delay: timedelta
    retrain_every: timedelta | None
    has_stated_target: bool


@dataclass(frozen=True)
class Sampling:
    share: float | None  # of each night's wafers, as a capacity; None to go by the escape target alone
    delay: timedelta  # until the results are in

    @property
    def wait(self) -> timedelta:
        """The delay in whole nights. With none, the night's run already has the results."""
        return timedelta(days=math.ceil(self.delay / timedelta(days=1)))


def split_by_time(
    wafers: Wafers, profile: Profile, train_share: float
) -> tuple[Wafers, Wafers, pl.DataFrame]:
    """Return the earlier lots; the measured wafers of the later lots; and the sizes of those lots."""
    wafers = wafers.where(pl.col("problem").is_null() & pl.col("time").is_not_null())
    if not len(wafers):
        cause = "A backtest needs to know when each wafer was processed."
        raise HcmError(cause, "Set columns.time in the profile.")
    lot_start = pl.col("time").min().over("lot")
    wafers_to_lot_end = wafers.ids.select(pl.struct(lot_start, "lot").rank("max")).to_series()
    is_early = wafers_to_lot_end <= train_share * len(wafers)
    is_replayed = wafers.has_any(profile.all_targets()) & ~is_early
    if not is_early.any() or not is_replayed.any():
        cause = "That leaves no lots to train on, or no measured wafers to replay."
        raise HcmError(cause, "Change --train-share.")
    lot_sizes = wafers.ids.filter(~is_early).group_by("lot").len("wafers")
    return wafers.where(is_early), wafers.where(is_replayed), lot_sizes


def run_backtest(
    model: CalibratedModel,
    wafers: Wafers,
    lot_sizes: pl.DataFrame,
    settings: BacktestSettings,
    *,
    device: str,
    folder: Path,
    progress: Progress | None,
) -> Backtest:
    """Make the replays and sum them up. The main one is for the escape target, or else for a capacity."""
    profile = model.profile
    target = profile.sampling.escapes
    with_capacity = Sampling(settings.measure_share, settings.delay)
    sampling = Sampling(None, settings.delay) if target else with_capacity

    def showing(stage: str) -> Callable[[int, int], None]:
        return partial(progress, stage) if progress else lambda done, total: None

    replayed = replay_days(model, wafers, sampling, showing("Replaying nights"))
    capped = None
    if target and settings.measure_share is not None:
        plain = profile.model_copy(update={"sampling": SamplingSettings()})
        without_target = CalibratedModel(model.saved, replace(model.calibration, profile=plain))
        capped = replay_days(without_target, wafers, with_capacity, showing("Replaying them with a capacity"))

    table = replayed_table(replayed.predictions, wafers, profile)
    retraining = None
    if every := settings.retrain_every:
        with TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as aside:
            due = date.fromisoformat(replayed.nights[0].day) + every
            schedule = _Schedule(every=every, device=device, folder=Path(aside), due=due)
            retrained = replay_days(
                model, wafers, sampling, showing("Replaying them with retraining"), schedule
            )
        retraining = schedule.gain(model, table, replayed_table(retrained.predictions, wafers, profile))
    share = replayed.asked.height / table.height
    return Backtest(
        wafers=table.height,
        all_wafers=int(lot_sizes["wafers"].sum()),
        lots=table["lot"].n_unique(),
        measured_share=share,
        large_errors=large_errors(table, profile, is_among(table, replayed.asked)),
        escapes=count_escapes(table, profile, replayed, capped, lot_sizes) if target else None,
        has_stated_target=settings.has_stated_target,
        cautions=cautions(target, model.calibration.sampling, table.height) if target else [],
        measurements=accuracies(table, model, share, sampling.wait),
        train_share=settings.train_share,
        measure_share=settings.measure_share,
        delay_hours=sampling.delay / timedelta(hours=1),
        trained_on=TrainedOn(model.saved.training.wafers, model.saved.training.lots),
        nights=replayed.nights,
        calibration=replace(model.calibration, odds=None),
        retraining=retraining,
    )


def replay_days(
    model: CalibratedModel,
    wafers: Wafers,
    sampling: Sampling,
    progress: Callable[[int, int], None],
    schedule: "_Schedule | None" = None,
) -> Replayed:
    """Replay the wafers as `score --history` would have run each night. Nobody releases a hold."""
    day_of = wafers.ids["time"].dt.epoch("d").to_numpy()
    days, sizes = np.unique(day_of, return_counts=True)
    # Whole wafers, with the fractions carried over.
    capacities = np.diff(np.floor((sampling.share or 0) * sizes.cumsum() + 0.5), prepend=0).astype(int)
    result_night = np.full(len(wafers), np.inf)  # `_measure` fills it in
    line = Replay(model, wafers, Arrival(day_of.astype(float), result_night))
    nights = []
    lots_seen: set[str] = set()
    lots_let_go: set[str] = set()
    for day, capacity in zip(days.tolist(), capacities.tolist(), strict=True):
        if schedule:
            schedule.retrain_if_due(line, day)
        asked_before = np.isfinite(result_night).sum()
        first, *later = _run_night(line, day, capacity, sampling)
        last = later[-1] if later else first
        asked = int(np.isfinite(result_night).sum() - asked_before)
        nights.append(_night(day, asked, first, line.step.model))
        lots_seen.update(first.lots["lot"])
        lots_let_go |= lots_seen - {record.lot for record in line.state.standing.open_records}
        progress(len(nights), len(days))

    # Hand in the results that the last lots wait for, and any that those lead to.
    while (np.isfinite(result_night) & ~line.has_result).any():
        day += max(sampling.wait.days, 1)
        last = line.run(day, Budget(has_repeats=False))
        _measure(line, last, day + sampling.wait.days)
    return Replayed(
        nights=nights,
        predictions=line.tables["predictions"],
        asked=wafers.ids.filter(line.has_result).select(KEY),
        lots_held=[record.lot for record in line.state.standing.records if record.action == "hold"],
        lots_let_go=sorted(lots_let_go),
        summary=last.sampling,
    )


def _run_night(line: Replay, day: int, capacity: int, sampling: Sampling) -> list[Decisions]:
    """Make the run with the day's new wafers, and then one for each round of results that come at once."""
    budget = Budget(capacity, has_repeats=False)
    if not sampling.wait and sampling.share is not None:  # a capacity has one list a night
        _measure(line, line.dry_run(day, budget), day)
        budget = Budget()
    runs = [line.run(day, budget)]
    for _ in range(_ROUNDS):
        _measure(line, runs[-1], day + sampling.wait.days)
        if not line.is_due(day).any():
            break
        runs.append(line.run(day, Budget(has_repeats=False)))
    return runs


def _measure(line: Replay, decisions: Decisions, day: int) -> None:
    """Have the wafers on a run's list measured by that day, unless they were listed before."""
    if decisions.chosen is not None:
        result_night = line.arrival.result_night
        result_night[is_among(line.wafers.ids, decisions.chosen) & np.isinf(result_night)] = day


def _night(day: int, asked: int, decisions: Decisions, model: CalibratedModel) -> ReplayedNight:
    tables = RunTables.of(decisions)
    tally = Tally(model.profile, model.saved.model.targets)
    for batch in tables.wafers:
        tally.add(batch)
    for batch in tables.measured_late:
        tally.add_late(batch)
    return ReplayedNight(
        **asdict(tally.counts(tables.lots, waiting=0)),
        day=str(_EPOCH + timedelta(days=day)),
        asked=asked,
        health=decisions.health.verdict,
        findings=decisions.health.findings,
    )


@dataclass(kw_only=True)
class _Schedule:
    """`retrain` as cron would run it within a replay, with nobody to answer an incident."""

    every: timedelta
    device: str
    folder: Path  # for the models that it promotes
    due: date
    attempts: list[ReplayedRetraining] = field(default_factory=list)

    def retrain_if_due(self, line: Replay, day: int) -> None:
        today = _EPOCH + timedelta(days=day)
        if today < self.due:
            return
        self.due = today + self.every
        model = line.step.model
        known = line.as_seen(line.arrival.night < day, has_result=line.arrival.result_night < day)
        into = Path(mkdtemp(dir=self.folder))
        with TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as scratch:
            attempt = Attempt(
                model=model,
                alerts=line.state.alerts,
                records=line,
                device=self.device,
                scratch=Path(scratch),
                progress=None,
            )
            decision = attempt.run(known, into).decision
        self.attempts.append(ReplayedRetraining(str(today), decision.promotes, decision.reasons))
        if decision.promotes:
            line.step = Step(model=load_calibrated(into))

    def gain(self, model: CalibratedModel, without: pl.DataFrame, retrained: pl.DataFrame) -> Retraining:
        """Compare two replays from the first promotion on, since until then they are the same."""
        promotions = [datetime.fromisoformat(attempt.day) for attempt in self.attempts if attempt.promoted]

        def side(name: str, table: pl.DataFrame) -> Side:
            later = table.filter(pl.col("time") >= promotions[0])
            return Side(name, model, later.with_columns(row=pl.int_range(pl.len())))

        comparison = None
        if promotions:
            comparison = comparison_of(side("one model", without), side("the schedule", retrained))
        return Retraining(every_days=self.every.days, attempts=self.attempts, comparison=comparison)
