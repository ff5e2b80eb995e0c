"""Replay past lots a day at a time, measuring only what the model asks for."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import date, timedelta

import numpy as np
import polars as pl

from hcm_monitor.backtesting.record import ReplayedNight
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.errors import HcmError
from hcm_monitor.evaluation.replay import Replay, is_among
from hcm_monitor.logs import KEY, Wafers
from hcm_monitor.profile import Profile
from hcm_monitor.run_folder.counting import Tally
from hcm_monitor.run_folder.tables import RunTables
from hcm_monitor.scoring.sampling import Budget
from hcm_monitor.scoring.step import Decisions, Step
from hcm_monitor.storage.scratch import fetch
from hcm_monitor.table.columns import URGENCY, WORTH

# Given a day, the line before it and the wafers as they are known by then: the model in force on that day.
Renewal = Callable[[date, Replay, Wafers], CalibratedModel]

_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Sampling:
    share: float  # of each night's wafers that is measured
    delay: timedelta  # until the results are in

    @property
    def wait(self) -> timedelta:
        """In whole nights. With none, the night's run already has the results."""
        return math.ceil(self.delay / _DAY) * _DAY


@dataclass(frozen=True)
class Replayed:
    nights: list[ReplayedNight]
    predictions: pl.DataFrame  # as they were first issued
    asked: pl.DataFrame  # the ids of the wafers that were listed for measuring, on their night or later
    rankings: list[pl.DataFrame]  # each night's wafers, with what measuring them seemed worth


def split_by_time(wafers: Wafers, profile: Profile, train_share: float) -> tuple[Wafers, Wafers]:
    """The earlier lots, and those wafers of the later lots whose truth is known."""
    is_usable = wafers.ids["problem"].is_null() & wafers.ids["time"].is_not_null()
    wafers = wafers.take(is_usable.to_numpy())
    if not len(wafers):
        cause = "A backtest needs to know when each wafer was processed."
        raise HcmError(cause, "Set columns.time in the profile.")
    lot_start = pl.col("time").min().over("lot")
    wafers_to_lot_end = wafers.ids.select(pl.struct(lot_start, "lot").rank("max")).to_series().to_numpy()
    is_early = wafers_to_lot_end <= train_share * len(wafers)
    by_site = [wafers.column(site).is_not_null().to_numpy() for site in profile.all_targets()]
    is_replayed = np.any(by_site, axis=0) & ~is_early
    if not is_early.any() or not is_replayed.any():
        cause = "That leaves no lots to train on, or no measured wafers to replay."
        raise HcmError(cause, "Change --train-share.")
    return wafers.take(is_early), wafers.take(is_replayed)


def nightly_budgets(wafers_by_night: list[int], share: float) -> list[int]:
    """Whole wafers, with the fractions carried over."""
    so_far = np.floor(share * np.cumsum([0, *wafers_by_night]) + 0.5)
    return [int(budget) for budget in np.diff(so_far)]


def replay_days(
    model: CalibratedModel,
    wafers: Wafers,
    sampling: Sampling,
    progress: Callable[[int, int], None],
    renew: Renewal | None = None,
) -> Replayed:
    """As `score --history --capacity` would have run."""
    day_of = wafers.ids["time"].dt.date()
    days = day_of.unique().sort().to_list()
    budgets = nightly_budgets([int((day_of == day).sum()) for day in days], sampling.share)
    line = Replay.of(model, wafers)

    at_gauge = np.zeros(len(wafers), dtype=bool)
    is_asked = at_gauge.copy()
    nights: list[ReplayedNight] = []
    rankings = []
    for day, budget in zip(days, budgets, strict=True):
        if renew and nights:
            model = renew(day, line, line.as_seen((day_of < day).to_numpy(), is_asked & ~at_gauge))
            line = line if model is line.step.model else replace(line, step=Step(model=model))
        is_new = (day_of == day).to_numpy()
        is_due = at_gauge & (day_of <= day - sampling.wait).to_numpy()
        after, decisions = line.night(is_new, is_due, Budget(budget, has_repeats=False))
        rankings.append(
            pl.concat(fetch(part.predictions)[:, [*KEY, "why", URGENCY, WORTH]] for part in decisions.parts)
        )
        is_chosen = is_among(wafers.ids, decisions.chosen)
        is_asked |= is_chosen
        if sampling.wait:
            at_gauge = (at_gauge & ~is_due) | is_chosen
        else:  # that step only made the list, and this one has its results
            after, decisions = line.night(is_new, is_chosen)
        line = after
        nights.append(_night(day, budget, decisions, model))
        progress(len(nights), len(days))
    return Replayed(nights, line.predictions, wafers.ids.filter(is_asked).select(KEY), rankings)


def _night(day: date, budget: int, decisions: Decisions, model: CalibratedModel) -> ReplayedNight:
    tables = RunTables.of(decisions, has_list=False)
    tally = Tally(model.profile, model.saved.model.targets)
    for batch in tables.wafers:
        tally.add(batch)
    for batch in tables.measured_late:
        tally.add_late(batch)
    counts = tally.counts(tables.lots, waiting=0)
    health = decisions.health
    return ReplayedNight(
        **asdict(counts), day=str(day), asked=budget, health=health.verdict, findings=health.findings
    )
