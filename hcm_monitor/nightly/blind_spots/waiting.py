"""Wafers that have not reached their last step, and which of them should have."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from hcm_monitor.logs.account import some_wafers
from hcm_monitor.logs.names import some
from hcm_monitor.nightly.blind_spots.silence import GIVEN_UP_AFTER, in_days
from hcm_monitor.nightly.blind_spots.spot import BlindSpot
from hcm_monitor.profile import Profile
from hcm_monitor.wording import counted

_MOST_SCRAPPED = 4  # wafers of one lot; more are named every night, since their logs may be what is missing


@dataclass(frozen=True)
class Queue:
    """As one night left it."""

    wafers: pl.DataFrame  # with `since`
    now: datetime | None
    profile: Profile

    def next_night(self, found: pl.DataFrame, scored: pl.DataFrame, now: datetime | None) -> "Queue":
        """`found` are those that tonight's files show waiting. None is given up before it was named."""
        identity = self.profile.columns.identity
        kept = self.wafers.join(scored, identity, how="anti") if self.wafers.height else self.wafers
        if self.now:
            longest = self.profile.route.overdue_after + GIVEN_UP_AFTER
            kept = kept.filter((self.now - pl.col("since") <= longest).fill_null(True))
        wafers = pl.concat([kept, found]).group_by(identity, maintain_order=True)
        merged = wafers.agg(pl.exclude("since").drop_nulls().last(), pl.col("since").max())
        if now:
            merged = merged.with_columns(since=pl.min_horizontal("since", now))
        return Queue(merged.select(self.wafers.columns), now, self.profile)

    @property
    def overdue(self) -> pl.DataFrame:
        if self.now is None:
            return self.wafers.clear()
        return self.wafers.filter(self.now - pl.col("since") > self.profile.route.overdue_after)


def of_overdue(before: Queue, tonight: Queue) -> Iterator[BlindSpot]:
    """A few wafers of a lot were most likely scrapped, so they are named once."""
    profile = tonight.profile
    ids = pl.struct(profile.columns.identity)
    was_named = ids.is_in(before.overdue.select(ids).to_series().implode())
    overdue = tonight.overdue.filter(~was_named | (pl.len().over("lot") > _MOST_SCRAPPED))
    if overdue.is_empty():
        return
    lots = overdue["lot"].drop_nulls().unique().sort()
    named = some_wafers(overdue, profile)
    if profile.columns.lot and len(lots) > 1:
        named += f"; their lots are {some(lots, 12)}"
    text = (
        f"No row with {profile.columns.time_name} has come in "
        f"over {in_days(profile.route.overdue_after)} for "
        f"{counted(overdue.height, 'waiting wafer')}, such as {named}. "
        "Check whether they were scrapped, held or renamed, or the last step's logs are missing."
    )
    yield BlindSpot("overdue_wafers", text)
