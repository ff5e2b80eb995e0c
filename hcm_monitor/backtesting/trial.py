"""A backtest from its trained model on: the replays, and what is made of them."""

from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from hcm_monitor.backtesting import escapes as catches
from hcm_monitor.backtesting.escapes import count_escapes, ewma_error
from hcm_monitor.backtesting.record import Accuracy, Backtest, Retraining, TrainedOn
from hcm_monitor.backtesting.replay import Renewal, Replayed, Sampling, Schedule, replay_days
from hcm_monitor.calibration.record import CalibratedModel, cautions
from hcm_monitor.evaluation.compare import Side, comparison_of
from hcm_monitor.evaluation.replay import is_among
from hcm_monitor.profile.schema import SamplingSettings
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY, Progress, Wafers


@dataclass(frozen=True, kw_only=True)
class BacktestSettings:
    train_share: float
    measure_share: float | None  # None for no replay with a capacity
    delay: timedelta
    retrain_every: timedelta | None
    has_stated_target: bool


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
    """The main replay is for the model's escape target, or without one for a capacity."""
    profile = model.profile
    target = profile.sampling.escapes
    with_capacity = Sampling(settings.measure_share, settings.delay)
    sampling = Sampling(None, settings.delay) if target else with_capacity

    def replay(
        model: CalibratedModel, sampling: Sampling, stage: str, renew: Renewal | None = None
    ) -> Replayed:
        def on_night(done: int, total: int) -> None:
            if progress:
                progress(stage, done, total)

        return replay_days(model, wafers, sampling, on_night, renew)

    replayed = replay(model, sampling, "Replaying nights")
    capped = None
    if target and settings.measure_share is not None:
        plain = profile.model_copy(update={"sampling": SamplingSettings()})
        without_target = CalibratedModel(model.saved, replace(model.calibration, profile=plain))
        capped = replay(without_target, with_capacity, "Replaying them with a capacity")

    table = catches.replayed_table(replayed.predictions, wafers, profile)
    retraining = None
    if every := settings.retrain_every:
        with TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as aside:
            due = date.fromisoformat(replayed.nights[0].day) + every
            schedule = Schedule(every=every, device=device, folder=Path(aside), due=due)
            issued = replay(model, sampling, "Replaying them with retraining", schedule.before).predictions
        retraining = _gain_from(schedule, model, table, catches.replayed_table(issued, wafers, profile))
    share = replayed.asked.height / table.height
    return Backtest(
        wafers=table.height,
        all_wafers=int(lot_sizes["wafers"].sum()),
        lots=table["lot"].n_unique(),
        measured_share=share,
        large_errors=catches.large_errors(table, profile, is_among(table, replayed.asked)),
        escapes=count_escapes(table, profile, replayed, capped, lot_sizes) if target else None,
        has_stated_target=settings.has_stated_target,
        cautions=cautions(target, model.calibration.sampling, table.height) if target else [],
        measurements=_accuracies(table, model, share, sampling.wait),
        train_share=settings.train_share,
        measure_share=settings.measure_share,
        delay_hours=sampling.delay / timedelta(hours=1),
        trained_on=TrainedOn(model.saved.training.wafers, model.saved.training.lots),
        nights=replayed.nights,
        calibration=replace(model.calibration, odds=None),
        retraining=retraining,
    )


def _gain_from(
    schedule: Schedule, model: CalibratedModel, without: pl.DataFrame, retrained: pl.DataFrame
) -> Retraining:
    """From the first promotion on: until then the two are the same."""
    comparison = None
    if days := [datetime.fromisoformat(attempt.day) for attempt in schedule.attempts if attempt.promoted]:
        first, second = (
            Side(name, model, _since(days[0], table))
            for name, table in (("one model", without), ("the schedule", retrained))
        )
        comparison = comparison_of(first, second, [])
    return Retraining(every_days=schedule.every.days, attempts=schedule.attempts, comparison=comparison)


def _since(time: datetime, table: pl.DataFrame) -> pl.DataFrame:
    return table.filter(pl.col("time") >= time).sort("time", *KEY).with_columns(row=pl.int_range(pl.len()))


def _accuracies(
    table: pl.DataFrame, model: CalibratedModel, share: float, wait: timedelta
) -> dict[str, Accuracy]:
    trained_on = model.saved.unseen()
    found = {}
    for name, target in model.saved.model.targets.items():
        past = target.sound_rows(MeasurementView(trained_on, model.profile, name))
        later = target.sound_rows(MeasurementView(table, model.profile, name))
        if len(later):
            found[name] = catches.accuracy_of(later, ewma_error(past, later, share, wait))
    return found
