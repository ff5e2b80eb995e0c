"""A backtest from its trained model on: the replays, and what is made of them."""

from dataclasses import replace
from datetime import date, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from hcm_monitor.backtesting import catches
from hcm_monitor.backtesting.days import Renewal, Replayed, Sampling, replay_days
from hcm_monitor.backtesting.escapes import count_escapes
from hcm_monitor.backtesting.ewma import ewma_error
from hcm_monitor.backtesting.plans import SHARES, plans_of
from hcm_monitor.backtesting.record import Accuracy, Backtest, Retraining, TrainedOn
from hcm_monitor.backtesting.schedule import Schedule
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.evaluation.pairing import Side, comparison_of
from hcm_monitor.logs import KEY, Progress, Wafers
from hcm_monitor.table.views import MeasurementView


def run_backtest(
    model: CalibratedModel,
    wafers: Wafers,
    *,
    sampling: Sampling,
    train_share: float,
    retrain_every: timedelta | None,
    device: str,
    folder: Path,
    progress: Progress | None,
) -> Backtest:
    def replay_at(share: float, stage: str, renew: Renewal | None = None) -> Replayed:
        def on_night(done: int, total: int) -> None:
            if progress:
                progress(stage, done, total)

        return replay_days(model, wafers, replace(sampling, share=share), on_night, renew)

    replayed = replay_at(sampling.share, "Replaying nights")
    replays = {sampling.share: replayed}
    if sampling.share > SHARES[0]:
        replays[SHARES[0]] = replay_at(SHARES[0], "Replaying them with less metrology")

    table = catches.replayed_table(replayed.predictions, wafers, model.profile)
    retraining = None
    if retrain_every:
        with TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as aside:
            due = date.fromisoformat(replayed.nights[0].day) + retrain_every
            schedule = Schedule(every=retrain_every, device=device, folder=Path(aside), due=due)
            issued = replay_at(sampling.share, "Replaying them with retraining", schedule.before).predictions
        retraining = _gain_from(schedule, model, table, catches.replayed_table(issued, wafers, model.profile))
    plans = plans_of(table, replays)
    return Backtest(
        wafers=table.height,
        lots=table["lot"].n_unique(),
        measured_share=replayed.asked.height / table.height,
        shares=plans.shares,
        curves=catches.curves(table, model.profile, plans, sampling.share),
        escapes=count_escapes(table, model.profile, plans, sampling.share),
        measurements=_accuracies(table, model, sampling),
        train_share=train_share,
        measure_share=sampling.share,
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


def _accuracies(table: pl.DataFrame, model: CalibratedModel, sampling: Sampling) -> dict[str, Accuracy]:
    trained_on = model.saved.unseen()
    found = {}
    for name, target in model.saved.model.targets.items():
        past = target.sound_rows(MeasurementView(trained_on, model.profile, name))
        later = target.sound_rows(MeasurementView(table, model.profile, name))
        if len(later):
            found[name] = catches.accuracy_of(later, ewma_error(past, later, sampling))
    return found
