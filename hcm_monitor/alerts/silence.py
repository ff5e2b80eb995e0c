"""How long a silence is out of the ordinary, and when each tool and measurement was last heard of."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

import polars as pl

from hcm_monitor.logs import KEY
from hcm_monitor.logs.clock import JUMP
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import columns_of, context_columns, each_measurement
from hcm_monitor.wording import counted

LONGER = 3  # times the longest pause in training
QUIET_METROLOGY = timedelta(days=4)  # at least: a gauge may rest for a long weekend
REGULAR_LOTS = 10  # from which a tool or a gauge is expected to go on
SLOW_GAUGE = timedelta(days=7)  # how long after a wafer's pass its result may still be on its way
GIVEN_UP_AFTER = timedelta(days=30)  # of being overdue: the wafer was scrapped
_QUIET_CONTEXT = timedelta(days=2)  # at least
_QUIET_LOTS = 50  # at least, where the logs have no times


def training_wafers(saved: SavedModel, profile: Profile) -> pl.DataFrame:
    """Their ids, time and context, and for each measurement a baseline where there was a result."""
    baselines = [columns.baseline for columns in each_measurement(profile)]
    return saved.unseen([*KEY, "time", *context_columns(profile).values(), *baselines])


@dataclass(frozen=True)
class UsualPauses:
    """The longest silences that are ordinary, going by the training wafers."""

    line: timedelta
    context: dict[str, dict[str, timedelta]]  # by column and value
    results: dict[str, timedelta]  # by measurement
    lots_between_results: dict[str, int]  # likewise, for logs without times

    @classmethod
    def of(cls, trained_on: pl.DataFrame, profile: Profile) -> "UsualPauses":
        timed = trained_on.drop_nulls("time").sort("time")
        if timed.is_empty():
            lots = {name: _lots_between_results(trained_on, profile, name) for name in profile.measurements}
            return cls(JUMP, {}, dict.fromkeys(profile.measurements, QUIET_METROLOGY), lots)
        limit = pause_limit(timed)
        context = {}
        for name, column in context_columns(profile).items():
            values = timed.drop_nulls(column).group_by(value=column)
            values_and_lots = values.agg(limit=limit, lots=pl.col("lot").n_unique())
            regular = values_and_lots.filter(pl.col("lots") >= REGULAR_LOTS).sort("value")
            context[name] = {value: max(pause, _QUIET_CONTEXT) for value, pause, _ in regular.iter_rows()}
        results = {}
        for name in profile.measurements:
            pause = timed.drop_nulls(columns_of(profile, name).baseline).select(limit).item()
            results[name] = max(pause or QUIET_METROLOGY, QUIET_METROLOGY)
        line = max(timed.select(limit).item(), JUMP)
        return cls(line, context, results, dict.fromkeys(profile.measurements, _QUIET_LOTS))


def pause_limit(timed: pl.DataFrame) -> pl.Expr:
    """Over some rows of a table that is sorted by time. The pauses at the table's ends count too."""
    time = pl.col("time")
    at_the_ends = pl.max_horizontal(time.first() - timed["time"][0], timed["time"][-1] - time.last())
    return LONGER * pl.max_horizontal(time.diff().max(), at_the_ends)


def _lots_between_results(trained_on: pl.DataFrame, profile: Profile, name: str) -> int:
    lots = trained_on.group_by("lot", maintain_order=True).agg(columns_of(profile, name).has_baseline.any())
    longest = lots.to_series(1).arg_true().diff().max()
    return max(LONGER * longest, _QUIET_LOTS) if isinstance(longest, int) else _QUIET_LOTS


@dataclass(frozen=True)
class LastResult:
    """When a measurement last had a new result."""

    clock: datetime | None
    lots: int  # that the line had run by then
    has_come: bool = True  # or else none has, and this is when the wait began


@dataclass(frozen=True)
class LastHeard:
    lots: int = 0  # that the line has run, which stand in for time where the logs have none
    context: dict[str, dict[str, datetime]] = field(default_factory=dict)  # by column and value
    results: dict[str, LastResult] = field(default_factory=dict)  # by measurement

    def after(
        self,
        lot_times: pl.DataFrame,
        *,
        new_lots: int,
        with_results: Collection[str],
        now: datetime | None,
        pauses: UsualPauses,
        profile: Profile,
    ) -> "LastHeard":
        """`lot_times` has the time and context of a run's lots.

        No time is kept that is past the clock, or one wrong date would hide a silence until then.
        """
        lots = self.lots + new_lots
        gauged = [name for name, measurement in profile.measurements.items() if measurement.columns]
        results = dict.fromkeys(gauged, LastResult(now, lots, has_come=False))
        for name, last in self.results.items():
            results[name] = replace(last, clock=min(last.clock, now)) if last.clock and now else last
        results |= dict.fromkeys(with_results, LastResult(now, lots))

        if lot_times.is_empty() or now is None:
            return LastHeard(lots, self.context, results)
        start: datetime = lot_times["time"].sort()[0]  # of the wait for a value that has not come yet
        context = {}
        for name, column in context_columns(profile).items():
            newest = dict(lot_times.group_by(value=column).agg(pl.col("time").max()).iter_rows())
            before = self.context.get(name, {})
            context[name] = {
                value: min(max(before.get(value, start), newest.get(value, datetime.min)), now)
                for value in pauses.context.get(name, ())
            }
        return LastHeard(lots, context, results)


def still_waiting(
    before: pl.DataFrame,
    found: pl.DataFrame,
    scored: pl.DataFrame,
    clock: tuple[datetime | None, datetime | None],
    profile: Profile,
) -> pl.DataFrame:
    """The wafers that have not reached their last step. `found` are those that a run's files show waiting.

    `clock` is the line's before and after the run. None is given up before a run has seen it overdue.
    """
    if before.is_empty() and found.is_empty():
        return before
    identity = profile.columns.identity
    earlier, now = clock
    kept = before.join(scored, identity, how="anti")
    if earlier:
        longest = profile.route.overdue_after + GIVEN_UP_AFTER
        kept = kept.filter((earlier - pl.col("since") <= longest).fill_null(True))
    wafers = pl.concat([kept, found]).group_by(identity, maintain_order=True)
    waiting = wafers.agg(pl.exclude("since").drop_nulls().last(), pl.col("since").max())
    if now:
        waiting = waiting.with_columns(since=pl.min_horizontal("since", now))
    return waiting.select(before.columns)


def in_days(span: timedelta) -> str:
    return counted(span.days, "day") if span.days else counted(span.seconds // 3600, "hour")
