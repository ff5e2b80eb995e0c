"""Replay past lots a day at a time, measuring only what the model asks for.

`retrain` as cron would run it within a backtest, with nobody to answer an incident.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import polars as pl

from hcm_monitor.alerts.escape_rate import SamplingSummary
from hcm_monitor.backtesting.record import ReplayedNight, ReplayedRetraining
from hcm_monitor.calibration.record import CalibratedModel, load_calibrated
from hcm_monitor.errors import HcmError
from hcm_monitor.evaluation.replay import Arrival, Replay, is_among
from hcm_monitor.profile import Profile
from hcm_monitor.retraining.attempt import Attempt
from hcm_monitor.run_folder.tables import RunTables
from hcm_monitor.run_folder.writing import Tally
from hcm_monitor.scoring.ledger import PREDICTION_IDS
from hcm_monitor.scoring.sampling import Budget
from hcm_monitor.scoring.state import RecordTable
from hcm_monitor.scoring.step import Decisions, Step
from hcm_monitor.stats import Bools
from hcm_monitor.wafers import KEY, Wafers

# Given a day, the line before it and the wafers as they are known by then: the model in force on that day.
Renewal = Callable[[date, Replay, Wafers], CalibratedModel]

_DAY = timedelta(days=1)
_ROUNDS = 3  # of measurement, in a night whose results come at once


@dataclass(frozen=True)
class Sampling:
    share: float | None  # of each night's wafers, as a capacity; None to go by the escape target alone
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
    lots_held: list[str]  # in the end
    lots_let_go: list[str]  # on some night
    summary: SamplingSummary | None  # the last run's


def split_by_time(
    wafers: Wafers, profile: Profile, train_share: float
) -> tuple[Wafers, Wafers, pl.DataFrame]:
    """The earlier lots; those wafers of the later lots whose truth is known; and the sizes of those lots."""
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
    lot_sizes = wafers.ids.filter(~is_early).group_by("lot").len("wafers")
    return wafers.take(is_early), wafers.take(is_replayed), lot_sizes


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
    """As `score --history` would have run. Nobody releases a hold."""
    day_of = wafers.ids["time"].dt.date().to_numpy()
    days = np.unique(day_of)
    capacities = nightly_budgets([int((day_of == day).sum()) for day in days], sampling.share or 0)
    lab = _Lab(Replay.of(model, wafers), sampling)
    nights: list[ReplayedNight] = []
    for day, capacity in zip(days, capacities, strict=True):
        if renew and nights:
            model = renew(day.item(), lab.line, lab.line.as_seen(day_of < day, lab.due_on < day))
            if model is not lab.line.step.model:
                lab.line = replace(lab.line, step=Step(model=model))
        asked_before = lab.is_asked.sum()
        decisions = lab.night(day, day_of == day, Budget(capacity, has_repeats=False))
        nights.append(_night(day.item(), int(lab.is_asked.sum() - asked_before), decisions, model))
        progress(len(nights), len(days))
    lab.finish(days[-1])
    held = [record.lot for record in lab.line.state.standing.records if record.action == "hold"]
    asked = wafers.ids.filter(lab.is_asked).select(KEY)
    return Replayed(nights, lab.line.predictions, asked, held, sorted(lab.lots_let_go), lab.summary)


class _Lab:
    """Measures what a line lists, and hands in each result when it is due."""

    def __init__(self, line: Replay, sampling: Sampling) -> None:
        self.line = line
        self.sampling = sampling
        self.due_on = np.full(len(line.records.wafers), "NaT", dtype="datetime64[D]")
        self.is_handed_in = np.zeros(len(self.due_on), dtype=bool)
        self.summary: SamplingSummary | None = None
        self.lots_seen: set[str] = set()
        self.lots_let_go: set[str] = set()

    @property
    def is_asked(self) -> Bools:
        return np.asarray(~np.isnat(self.due_on))

    def night(self, day: np.datetime64, is_new: Bools, budget: Budget) -> Decisions:
        """Gives the decisions of the run that had the new wafers."""
        before = self.line
        decisions = self._run(day, is_new, budget)
        if not self.sampling.wait and self.sampling.share is not None:  # a capacity has one list a night
            self.line = before
            decisions = self._run(day, is_new, Budget())
        for rounds_left in reversed(range(_ROUNDS)):
            if self._is_due(day).any():
                self._run(day, np.zeros_like(is_new), Budget(has_repeats=False), takes_list=rounds_left > 0)
        self.lots_seen.update(decisions.lots["lot"])
        self.lots_let_go |= self.lots_seen - {record.lot for record in self.line.state.standing.open_records}
        return decisions

    def finish(self, last_day: np.datetime64) -> None:
        """Hand in the results that the last lots wait for, and any that those lead to."""
        while (self.is_asked & ~self.is_handed_in).any():
            last_day += max(self.sampling.wait.days, 1)
            self._run(last_day, np.zeros_like(self.is_handed_in), Budget(has_repeats=False))

    def _is_due(self, day: np.datetime64) -> Bools:
        return np.asarray((self.due_on <= day) & ~self.is_handed_in)

    def _run(self, day: np.datetime64, is_new: Bools, budget: Budget, takes_list: bool = True) -> Decisions:
        is_due = self._is_due(day)
        self.line, decisions = self.line.night(is_new, is_due, budget)
        self.is_handed_in |= is_due
        self.summary = decisions.sampling
        if takes_list and decisions.chosen is not None:
            is_listed = is_among(self.line.records.wafers.ids, decisions.chosen)
            self.due_on[is_listed & ~self.is_asked] = day + self.sampling.wait.days
        return decisions


def _night(day: date, asked: int, decisions: Decisions, model: CalibratedModel) -> ReplayedNight:
    tables = RunTables.of(decisions)
    tally = Tally(model.profile, model.saved.model.targets)
    for batch in tables.wafers:
        tally.add(batch)
    for batch in tables.measured_late:
        tally.add_late(batch)
    counts = tally.counts(tables.lots, waiting=0)
    health = decisions.health
    return ReplayedNight(
        **asdict(counts), day=str(day), asked=asked, health=health.verdict, findings=health.findings
    )


@dataclass(kw_only=True)
class Schedule:
    every: timedelta
    device: str
    folder: Path  # for the models that it promotes
    due: date
    attempts: list[ReplayedRetraining] = field(default_factory=list)

    def before(self, day: date, line: Replay, known: Wafers) -> CalibratedModel:
        """The model that is in force on that day."""

        def table_of(name: RecordTable) -> pl.LazyFrame:
            return line.records.of_lots(name, known.ids["lot"].unique(), PREDICTION_IDS).lazy()

        model = line.step.model
        if day < self.due:
            return model
        self.due = day + self.every
        into = Path(mkdtemp(dir=self.folder))
        with TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as scratch:
            attempt = Attempt(
                model=model,
                alerts=line.state.alerts,
                arrival_of=partial(Arrival.of, profile=model.profile, table_of=table_of),
                device=self.device,
                scratch=Path(scratch),
                progress=None,
            )
            decision = attempt.run(known, into).decision
        self.attempts.append(ReplayedRetraining(str(day), decision.promotes, decision.reasons))
        return load_calibrated(into) if decision.promotes else model
