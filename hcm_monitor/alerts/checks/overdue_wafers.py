"""Wafers that should have reached their last step by now."""

from collections.abc import Iterator
from datetime import datetime

import polars as pl

from hcm_monitor.alerts.observations import Observations, in_days
from hcm_monitor.alerts.records import Alert
from hcm_monitor.profile import Profile
from hcm_monitor.readers.names import some
from hcm_monitor.wafers.account import some_wafers
from hcm_monitor.wording import counted

KINDS = ("overdue_wafers",)
_MOST_SCRAPPED = 4  # wafers of one lot; with more, their logs may be what is missing


def check(seen: Observations) -> Iterator[Alert]:
    """A few wafers of a lot were most likely scrapped, so they are named once."""
    profile = seen.profile
    overdue = _overdue(seen.waiting, seen.now, profile)
    if overdue.is_empty():
        return
    ids = pl.struct(profile.columns.identity)
    named = _overdue(seen.waiting_before, seen.clock_before.now, profile).select(ids).to_series()
    are_many = pl.len().over("lot") > _MOST_SCRAPPED
    overdue = overdue.filter(~ids.is_in(named.implode()) | are_many)
    if overdue.is_empty():
        return
    lots = overdue["lot"].drop_nulls().unique().sort()
    examples = some_wafers(overdue, profile)
    if profile.columns.lot and len(lots) > 1:
        examples += f"; their lots are {some(lots, 12)}"
    text = (
        f"No row with {profile.columns.time_name} has come in over {in_days(profile.route.overdue_after)} "
        f"for {counted(overdue.height, 'waiting wafer')}, such as {examples}. "
        "Check whether they were scrapped, held or renamed, or the last step's logs are missing."
    )
    yield Alert("overdue_wafers", text, is_event=overdue.filter(are_many).is_empty())


def _overdue(waiting: pl.DataFrame, now: datetime | None, profile: Profile) -> pl.DataFrame:
    if now is None or waiting.is_empty():
        return waiting.clear()
    return waiting.filter(now - pl.col("since") > profile.route.overdue_after)
