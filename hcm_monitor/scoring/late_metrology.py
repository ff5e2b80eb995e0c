"""Which earlier lots a late result says something of, and how their predictions are revised."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from hcm_monitor.alerts.lot_means import LAST
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.method.tracking.neighbourhoods import LOTS_AHEAD
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.sampling import priorities
from hcm_monitor.scoring.scorer import WaferScorer
from hcm_monitor.scoring.trust import QUALIFIED
from hcm_monitor.scoring.verdicts import where_uncertain, with_issued_risks
from hcm_monitor.table.columns import columns_of, context_columns
from hcm_monitor.table.reasons import Reason, has_label, labels_where
from hcm_monitor.table.views import MeasurementView

_MOST_TIME_APART = timedelta(days=7)
# Less than this is no news, and would only make a borderline verdict flap.
_LEAST_MOVE = 0.5  # sigmas
_LEAST_FACTOR = 1.25  # on u


def _no_lots() -> pl.Series:
    return pl.Series("lot", [], pl.String)


@dataclass(frozen=True)
class Revisit:
    """The earlier lots to score again."""

    near: pl.Series = field(default_factory=_no_lots)  # a new result
    since: datetime | None = None  # a wafer from before this is of an older lot that had the same id
    judged_again: pl.Series = field(
        default_factory=_no_lots
    )  # their verdict may change with no new prediction

    @property
    def lots(self) -> pl.Series:
        return pl.concat([self.near, self.judged_again]).unique().sort()

    @property
    def has_wafer(self) -> pl.Expr:
        is_recent = (pl.col("time") >= pl.lit(self.since, pl.Datetime("us"))).fill_null(True)
        lot = pl.col("lot")
        return (lot.is_in(self.near.implode()) & is_recent) | lot.is_in(self.judged_again.implode())


def lots_near(
    news: list[pl.DataFrame], lot_means: pl.DataFrame, measured: pl.Series, profile: Profile
) -> Revisit:
    """The lots of `news`, which have new results, and those around them on the line and in each context."""
    if not any(lots.height for lots in news):
        return Revisit()
    lots = pl.concat(news)
    contexts = context_columns(profile).values()
    groupings = {f"by_{place}": pl.col(name).fill_null("") for place, name in enumerate(contexts)}
    groupings["line"] = pl.lit("")
    is_new = pl.col("lot").is_in(lots["lot"].implode())
    is_measured = is_new | pl.col("lot").is_in(measured.implode())
    rows = lot_means.select("lot", time=LAST, **groupings, is_new=is_new, is_measured=is_measured)
    near = [_near_along(rows.sort("time", "lot"), grouping) for grouping in groupings]
    return Revisit(
        pl.concat([lots["lot"], *near]).unique(), lots.select(pl.col("time").min() - _MOST_TIME_APART).item()
    )


def _near_along(rows: pl.DataFrame, grouping: str) -> pl.Series:
    """Within each value of one column, in the order of time."""
    rows = rows.with_columns(place=pl.col("is_measured").cum_sum().over(grouping).cast(pl.Int64))
    new = rows.filter("is_new").select(grouping, new_time="time", new_place="place")
    pairs = rows.join_asof(
        new, left_on="time", right_on="new_time", by=grouping, strategy="nearest", check_sortedness=False
    )
    is_close = (pl.col("place") - pl.col("new_place")).abs() <= LOTS_AHEAD
    is_recent = (pl.col("time") - pl.col("new_time")).abs() <= _MOST_TIME_APART
    return pairs.filter(is_close & is_recent)["lot"]


def revised(
    before: pl.DataFrame,
    now: pl.DataFrame,
    results: pl.DataFrame,
    has_results: pl.Series,
    scorer: WaferScorer,
) -> pl.DataFrame:
    """Those of some predictions that `now` changes, with the new ones. The three tables are row for row.

    `results` are those from before this run: a measurement that had one keeps its prediction. A lot that
    `has_results` in this run is predicted as if they had come with it, but not doubted for a slight change.
    """
    profile = scorer.calibration.profile
    has_moved = np.zeros(now.height, dtype=bool)
    turns_uncertain = has_moved.copy()
    kept = []
    for name in profile.measurements:
        old = MeasurementView(before, profile, name)
        new = MeasurementView(now, profile, name)
        is_open = ~results.select(old.columns.is_measured).to_series()
        has_shifted = site_rms(new.predicted - old.predicted) > _LEAST_MOVE * old.sigma
        has_other_u = np.maximum(new.u, old.u) > _LEAST_FACTOR * np.minimum(new.u, old.u)
        has_moved |= is_open.to_numpy() & (has_shifted | has_other_u)
        turns_uncertain |= (new.u > new.threshold) & ~(old.u > old.threshold)
        kept += [now[column].zip_with(is_open, before[column]) for column in columns_of(profile, name).issued]
    has_moved |= has_results.to_numpy() & ~turns_uncertain

    # Only trust clears a wafer that was unfamiliar. To another model, inputs may be missing that never were.
    unfamiliar = Reason.UNFAMILIAR.label()
    was_unfamiliar, is_unfamiliar = (each.select(has_label(unfamiliar)).to_series() for each in (before, now))
    is_own = before["model"] == now["model"]
    is_unfamiliar |= was_unfamiliar & now["note"].ne_missing(QUALIFIED)
    is_unfamiliar = is_unfamiliar.zip_with(is_own, was_unfamiliar)
    note = pl.coalesce(pl.when(is_own).then("note"), before["note"])

    table = now.with_columns(*kept, note.alias("note"))
    doubts = where_uncertain(table, profile) | {unfamiliar: is_unfamiliar.to_numpy()}
    others = before["reasons"].list.filter(~pl.element().is_in(list(doubts)))
    table = table.with_columns(reasons=labels_where(doubts, table.height).list.concat(others))
    table = table.filter(has_moved | (is_unfamiliar != was_unfamiliar).to_numpy())
    table = with_issued_risks(table, scorer.calibration)
    return table.with_columns(priorities(table, scorer.calibration))
