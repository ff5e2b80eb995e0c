"""Run past lots through the nightly code a day at a time, measuring only what the model asks for."""

import math
import shutil
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.history.runs import open_history
from hcm_monitor.history.transaction import begin
from hcm_monitor.logs import KEY, Account, Logs, Part, Progress, Wafers
from hcm_monitor.logs.clock import NEWEST_ROWS
from hcm_monitor.logs.findings import Findings
from hcm_monitor.method import Bools
from hcm_monitor.nightly.choosing import Budget
from hcm_monitor.nightly.night import Night
from hcm_monitor.nightly.run_folder import RunFolder
from hcm_monitor.profile import Profile
from hcm_monitor.replay.backtest import ReplayedNight
from hcm_monitor.storage.atomic import fresh_folder
from hcm_monitor.table.columns import measured_columns

_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Sampling:
    share: float  # of each night's wafers that is measured
    delay: timedelta  # until the results are in


@dataclass(frozen=True)
class Replayed:
    nights: list[ReplayedNight]
    asked: pl.DataFrame  # the ids of the wafers that were listed for measuring, on their night or later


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
    progress: Progress | None,
) -> Replayed:
    """Fill `folder`/history as `score --history --capacity` would have."""
    profile = night.calibration.profile
    day_of = wafers.ids["time"].dt.date()
    days = day_of.unique().sort().to_list()
    budgets = nightly_budgets([int((day_of == day).sum()) for day in days], sampling.share)
    wait = max(1, math.ceil(sampling.delay / _DAY)) * _DAY
    unmeasured = _without_measurements(wafers, profile)
    account = replace(account, missing={})  # those counts are of all the nights together

    at_gauge = np.zeros(len(wafers), dtype=bool)
    is_asked = at_gauge.copy()
    nights = []
    for day, budget in zip(days, budgets, strict=True):
        results_due = at_gauge & (day_of <= day - wait).to_numpy()
        at_gauge &= ~results_due
        part = _arrivals(unmeasured.take((day_of == day).to_numpy()), wafers.take(results_due))
        findings = Findings()
        findings.add_times(wafers.ids["time"].filter(day_of == day).top_k(NEWEST_ROWS))
        logs = Logs(profile=profile, parts=[part], account=account, findings=findings)
        run = fresh_folder(folder / ".night")
        with open_history(folder / "history") as history, begin(history) as transaction:
            tonight = replace(night, transaction=transaction, budget=Budget(budget))
            result = tonight.run(logs, RunFolder(run), scratch=run)
            transaction.commit()
        summary = result.summary
        at_gauge |= is_among(wafers.ids, result.chosen)
        is_asked |= at_gauge
        shutil.rmtree(run)
        nights.append(
            ReplayedNight(
                **asdict(summary.counts),
                day=str(day),
                asked=budget,
                health=summary.health.verdict,
                findings=summary.health.findings,
            )
        )
        if progress:
            progress("Replaying nights", len(nights), len(days))
    return Replayed(nights, asked=wafers.ids.filter(is_asked).select(KEY))


def _without_measurements(wafers: Wafers, profile: Profile) -> Wafers:
    columns = wafers.values.to_dict()
    for site in measured_columns(profile):
        columns[site] = wafers.column(site).clear(len(wafers))
    return Wafers(wafers.ids, pl.DataFrame(columns))


def _arrivals(processed: Wafers, measured: Wafers) -> Part:
    ids = pl.concat([processed.ids, measured.ids.with_columns(revised=False)])
    return Part(ids, pl.concat([processed.values, measured.values]))
