"""Run past lots through the nightly code a day at a time, measuring only what the model asks for."""

import math
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.history.runs import open_history, read_history
from hcm_monitor.history.transaction import begin
from hcm_monitor.logs import KEY, Account, Logs, Part, Wafers
from hcm_monitor.logs.clock import NEWEST_ROWS
from hcm_monitor.logs.findings import Findings
from hcm_monitor.method import Bools
from hcm_monitor.nightly.choosing import Budget
from hcm_monitor.nightly.night import Night, NightResult
from hcm_monitor.nightly.run_folder import RunFolder
from hcm_monitor.profile import Profile
from hcm_monitor.replay.backtest import ReplayedNight
from hcm_monitor.replay.retraining.schedule import Schedule
from hcm_monitor.storage.atomic import fresh_folder
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.table.columns import URGENCY, WORTH, measured_columns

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


def is_among(wafers: pl.DataFrame, chosen: pl.DataFrame) -> Bools:
    keys = chosen.select(pl.struct(KEY)).to_series()
    return wafers.select(pl.struct(KEY).is_in(keys.implode())).to_series().to_numpy()


def replay(
    night: Night,
    wafers: Wafers,
    *,
    account: Account,
    sampling: Sampling,
    folder: Path,
    progress: Callable[[int, int], None],
    schedule: Schedule | None = None,
) -> Replayed:
    """Fill `folder`/history as `score --history --capacity` would have."""
    day_of = wafers.ids["time"].dt.date()
    days = day_of.unique().sort().to_list()
    budgets = nightly_budgets([int((day_of == day).sum()) for day in days], sampling.share)
    line = _Line(night, wafers, replace(account, missing={}), folder)  # those counts are of all nights

    at_gauge = np.zeros(len(wafers), dtype=bool)
    is_asked = at_gauge.copy()
    nights: list[ReplayedNight] = []
    rankings = []
    for day, budget in zip(days, budgets, strict=True):
        if schedule and nights:
            known = line.as_seen((day_of < day).to_numpy(), is_asked & ~at_gauge)
            renewed = schedule.before(day, line.night, known, read_history(folder / "history"))
            line = replace(line, night=replace(renewed, recall=partial(_among, known)))
        is_new = (day_of == day).to_numpy()
        is_due = at_gauge & (day_of <= day - sampling.wait).to_numpy()
        result, ranking = line.score(is_new, is_due, Budget(budget), keep=bool(sampling.wait))
        is_chosen = is_among(wafers.ids, result.chosen)
        is_asked |= is_chosen
        if sampling.wait:
            at_gauge = (at_gauge & ~is_due) | is_chosen
        else:  # that run only made the list, and this one has its results
            result, _ = line.score(is_new, is_chosen, Budget(), keep=True)
        rankings.append(ranking)
        nights.append(
            ReplayedNight(
                **asdict(result.summary.counts),
                day=str(day),
                asked=budget,
                health=result.summary.health.verdict,
                findings=result.summary.health.findings,
            )
        )
        progress(len(nights), len(days))
    return Replayed(nights, asked=wafers.ids.filter(is_asked).select(KEY), rankings=rankings)


def _among(wafers: Wafers, ids: pl.DataFrame) -> Wafers:
    return wafers.take(is_among(wafers.ids, ids))


@dataclass(frozen=True)
class _Line:
    night: Night
    wafers: Wafers  # of all nights, with their true measurements
    account: Account
    folder: Path

    def score(
        self, is_new: Bools, is_due: Bools, budget: Budget, keep: bool
    ) -> tuple[NightResult, pl.DataFrame]:
        """One run on the logs that are new and the results that are due, and its ranking."""
        findings = Findings()
        findings.add_times(self.wafers.ids["time"].filter(is_new).top_k(NEWEST_ROWS))
        part = self._arrivals(is_new, is_due)
        logs = Logs(profile=self.night.profile, parts=[part], account=self.account, findings=findings)
        run = fresh_folder(self.folder / ".night")
        with open_history(self.folder / "history") as history, begin(history) as transaction:
            tonight = replace(self.night, transaction=transaction, budget=budget)
            result = tonight.run(logs, RunFolder(run), scratch=run)
            issued = scan_parquet(transaction.draft / "predictions.parquet")
            ranking = issued.select(*KEY, "why", URGENCY, WORTH).collect()
            if keep:
                transaction.commit()
        shutil.rmtree(run)
        return result, ranking

    def as_seen(self, rows: Bools, has_result: Bools) -> Wafers:
        wafers = self.wafers.take(rows)
        columns = wafers.values.to_dict()
        for site in measured_columns(self.night.profile):
            columns[site] = wafers.column(site).set(pl.Series(~has_result[rows]), None)
        return Wafers(wafers.ids, pl.DataFrame(columns))

    def _arrivals(self, is_new: Bools, is_due: Bools) -> Part:
        rows = is_new | is_due
        wafers = self.as_seen(rows, is_due)
        ids = wafers.ids.with_columns(wafers.ids["revised"] & pl.Series(is_new[rows]))
        return Part(ids, wafers.values)
