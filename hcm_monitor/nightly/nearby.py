"""Which earlier lots a new measurement can say something of."""

from dataclasses import dataclass
from datetime import datetime, timedelta

import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import context_columns

_MOST_LOTS_APART = 2  # measured ones, which say more of a lot than one that lies beyond them
_MOST_TIME_APART = timedelta(days=7)


@dataclass(frozen=True)
class Nearby:
    lots: pl.Series
    since: datetime | None  # a wafer from before this is of an older lot that had the same id

    @property
    def has_wafer(self) -> pl.Expr:
        is_recent = (pl.col("time") >= pl.lit(self.since, pl.Datetime("us"))).fill_null(True)
        return pl.col("lot").is_in(self.lots.implode()) & is_recent


def lots_near(news: pl.DataFrame, issued: pl.LazyFrame, measured: pl.DataFrame, profile: Profile) -> Nearby:
    """The lots of `news`, which are wafers with new results, and the recent lots around them."""
    if news.is_empty():
        return Nearby(news["lot"], None)
    contexts = context_columns(profile).values()
    groupings = {f"by_{place}": pl.col(name).fill_null("") for place, name in enumerate(contexts)}
    groupings["line"] = pl.lit("")
    flags = [(issued, False, False), (measured.lazy(), True, False), (news.lazy(), True, True)]
    wafers = pl.concat(
        rows.select("lot", "time", **groupings, is_measured=is_measured, is_new=is_new)
        for rows, is_measured, is_new in flags
    )
    stays = wafers.group_by("lot", *groupings).agg(pl.col("time", "is_measured", "is_new").max()).collect()
    near = [_near_along(stays.drop_nulls("time"), grouping) for grouping in groupings]
    since = news.select(pl.col("time").min() - _MOST_TIME_APART).item()
    return Nearby(pl.concat([news["lot"], *near]).unique(), since)


def _near_along(stays: pl.DataFrame, grouping: str) -> pl.Series:
    """Within each value of one column, in the order of time."""
    place = pl.col("is_measured").cum_sum().over(grouping).cast(pl.Int64)
    stays = stays.sort("time", "lot").with_columns(place=place)
    new = stays.filter("is_new").select(grouping, new_time="time", new_place="place")
    pairs = stays.join_asof(
        new, left_on="time", right_on="new_time", by=grouping, strategy="nearest", check_sortedness=False
    )
    is_close = (pl.col("place") - pl.col("new_place")).abs() <= _MOST_LOTS_APART
    is_recent = (pl.col("time") - pl.col("new_time")).abs() <= _MOST_TIME_APART
    return pairs.filter(is_close & is_recent)["lot"]
