"""What the checks look at: one run's `Observations`, and what a line remembers to notice a silence."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.escape_rate import SamplingSummary
from hcm_monitor.alerts.health import DriftedInput, FlagRate, RiskCheck, residuals_of
from hcm_monitor.alerts.lot_means import (
    HAD_WARNING,
    MEANS,
    SCORED_BY,
    as_wafers,
    is_known_context,
    with_lot_times,
)
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.profile import Profile, fold
from hcm_monitor.readers.times import JUMP, LineClock
from hcm_monitor.table.columns import columns_of, context_columns, each_measurement
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY, Logs

_LONGER = 3  # times the longest pause in training
QUIET_METROLOGY = timedelta(days=4)  # at least: a gauge may rest for a long weekend
REGULAR_LOTS = 10  # from which a tool or a gauge is expected to go on
SLOW_GAUGE = timedelta(days=7)  # how long after a wafer's pass its result may still be on its way
_GIVEN_UP_AFTER = timedelta(days=30)  # of being overdue: the wafer was scrapped
_QUIET_CONTEXT = timedelta(days=2)  # at least
_QUIET_LOTS = 50  # at least, where the logs have no times
ALIKE = (
    0.75  # difflib's ratio, from which one name is taken for another's spelling: P-1 for P1, not P9 for P2
)
MOST_RENAMES = 3
_FLAG_RATE_LOTS = 100  # unless one run has more
_DRIFT_LOTS = 20  # likewise
_MOST_DRIFT = 4  # standard deviations that one lot counts for
_MOST_DRIFTED = 10  # inputs


def training_wafers(saved: SavedModel, profile: Profile) -> pl.DataFrame:
    """Give their ids, time and context, and for each measurement a baseline where there was a result."""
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
    """Give the longest ordinary pause in some rows of a table that is sorted by time. Its ends count too."""
    time = pl.col("time")
    at_the_ends = pl.max_horizontal(time.first() - timed["time"][0], timed["time"][-1] - time.last())
    return _LONGER * pl.max_horizontal(time.diff().max(), at_the_ends)


def _lots_between_results(trained_on: pl.DataFrame, profile: Profile, name: str) -> int:
    lots = trained_on.group_by("lot", maintain_order=True).agg(columns_of(profile, name).has_baseline.any())
    longest = lots.to_series(1).arg_true().diff().max()
    return max(_LONGER * longest, _QUIET_LOTS) if isinstance(longest, int) else _QUIET_LOTS


@dataclass(frozen=True)
class LastResult:
    """When a measurement last had a new result."""

    clock: datetime | None
    lots: int  # that the line had run by then
    has_come: bool = True  # or else none has, and this is when the wait began


@dataclass(frozen=True)
class LastHeard:
    """When each tool, product and measurement was last heard of."""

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
        """Add a run, whose lots have their time and context in `lot_times`.

        No time is kept that the line cannot have reached, or one wrong date would hide a silence until then.
        """
        if now and not lot_times.is_empty():
            now = _reached(now, lot_times["time"])
        elif now:  # the line is where the last run with lots left it
            now = max([now, *(last.clock for last in self.results.values() if last.clock)])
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


def _reached(clock: datetime, lot_times: pl.Series) -> datetime:
    """Estimate how far the line has got, to within a day, from a run's lots.

    The clock is a median, so it lags after a run of several days, and a short run then makes it leap. That
    must not pass for a silence. The lots past the clock are taken to span as long as so many before it.
    """
    ahead = int((lot_times > clock).sum())
    behind = lot_times.filter(lot_times <= clock).sort().tail(ahead + 1)
    if behind.is_empty():
        return clock
    lag: timedelta = behind[-1] - behind[0]
    reached: datetime = min(clock + lag - timedelta(days=1), lot_times.sort()[-1])
    return max(clock, reached)


def still_waiting(
    before: pl.DataFrame,
    found: pl.DataFrame,
    scored: pl.DataFrame,
    clock: tuple[datetime | None, datetime | None],
    profile: Profile,
) -> pl.DataFrame:
    """Give the wafers that have not reached their last step. `found` are those that a run's files show.

    `clock` is the line's before and after the run. None is given up before a run has seen it overdue.
    """
    if before.is_empty() and found.is_empty():
        return before
    identity = profile.columns.identity
    earlier, now = clock
    kept = before.join(scored, identity, how="anti")
    if earlier:
        longest = profile.route.overdue_after + _GIVEN_UP_AFTER
        kept = kept.filter((earlier - pl.col("since") <= longest).fill_null(True))
    wafers = pl.concat([kept, found]).group_by(identity, maintain_order=True)
    waiting = wafers.agg(pl.exclude("since").drop_nulls().last(), pl.col("since").max())
    if now:
        waiting = waiting.with_columns(since=pl.min_horizontal("since", now))
    return waiting.select(before.columns)


@dataclass(frozen=True)
class NewColumns:
    """Tells which unread columns are new, and which of them is the new name of one that has gone."""

    unread_in_training: Collection[str] | None  # None for a model that did not record them

    @cached_property
    def old(self) -> set[str]:
        return {fold(name) for name in self.unread_in_training or ()}

    def among(self, unread: Sequence[str]) -> list[str]:
        return [name for name in unread if fold(name) not in self.old]

    def likeliest(self, name: str, unread: Sequence[str]) -> str | None:
        spelled = {fold(other): other for other in self.among(unread)}
        longer = [other for other in spelled if fold(name) in other]
        close = difflib.get_close_matches(fold(name), longer, n=1, cutoff=0)
        close = close or difflib.get_close_matches(fold(name), spelled, n=1, cutoff=ALIKE)
        return spelled[close[0]] if close else None

    def advice(self, gone: Sequence[str], unread: Sequence[str]) -> str:
        """Suggest aliases, in a sentence with a space before it; or give nothing."""
        renames = {name: self.likeliest(name, unread) for name in gone[:MOST_RENAMES]}
        new = self.among(unread)
        if len(gone) == len(new) == 1 and self.unread_in_training is not None:
            renames = {gone[0]: new[0]}
        aliases = ", ".join(f"{name}: [{other}]" for name, other in renames.items() if other)
        remedy = f"add `aliases: {{{aliases}}}` to the profile, and run `calibrate --profile`"
        return f" If it was renamed, {remedy}." if aliases else ""


@dataclass(frozen=True, kw_only=True)
class Observations:
    """All that the checks may look at, once a run's wafers are scored."""

    model: CalibratedModel
    run: int
    logs: Logs
    scored: pl.DataFrame  # the ids, time, context and `is_new` of the wafers that this run scored
    unmatched: pl.DataFrame  # the measured wafers that neither the logs nor the history have
    lot_means: pl.DataFrame  # of the window and this run
    as_read: pl.DataFrame  # its measured wafers: predictions as reported, with their results
    measured: pl.DataFrame  # the same, with a faulty gauge's results corrected
    risk_check: RiskCheck  # of those that no incident explains; None without a spec or a history
    sampling: SamplingSummary | None  # None without an escape target
    effects: AlertEffects
    clock_before: LineClock
    now: datetime | None  # the line's clock
    waiting_before: pl.DataFrame
    waiting: pl.DataFrame  # for their last step
    last_heard: LastHeard
    pauses: UsualPauses
    trained_on: pl.DataFrame  # see `training_wafers`

    @property
    def profile(self) -> Profile:
        return self.model.profile

    @property
    def has_new_wafers(self) -> bool:
        return self.scored.height > 0

    @cached_property
    def new_columns(self) -> NewColumns:
        return NewColumns(self.model.saved.training.logs.unread_columns)

    @cached_property
    def measured_in_order(self) -> pl.DataFrame:
        """`as_read` with LOT_TIME."""
        return with_lot_times(self.as_read, self.lot_means, self.profile)

    @cached_property
    def unexplained(self) -> pl.DataFrame:
        """`measured` without what incidents explain."""
        return self.effects.unexplained_errors(self.measured)

    @cached_property
    def residuals(self) -> dict[str, pl.DataFrame]:
        """The residuals of `unexplained`, by measurement."""
        return {
            name: residuals_of(MeasurementView(self.unexplained, self.profile, name), self.model)
            for name in self.profile.measurements
        }

    @cached_property
    def flag_rate(self) -> FlagRate:
        """The rate in the lots that no incident has, and that this very calibration judged."""
        explained = [lot for alert in self.effects.alerts if alert.state != "fine" for lot in alert.lots]
        is_own = (pl.col(SCORED_BY) == self.model.stamp) & is_known_context(self.model)
        rows = self.lot_means.lazy().filter(is_own, ~pl.col("lot").is_in(explained))
        lots = rows.group_by("lot", maintain_order=True).agg(pl.col(HAD_WARNING).any()).collect()
        flagged = lots[HAD_WARNING].tail(max(self.scored["lot"].n_unique(), _FLAG_RATE_LOTS))
        calibration = self.model.calibration
        expected = max(calibration.chance_rate, calibration.flagged_lots / calibration.lots)
        return FlagRate(len(flagged), float(flagged.sum()) / max(len(flagged), 1), min(expected, 0.99))

    @cached_property
    def drifted_inputs(self) -> list[DriftedInput]:
        """The inputs whose mean over the latest lots is significantly over a standard deviation out."""
        encoder = self.model.saved.model.encoder
        count = max(self.scored["lot"].n_unique(), _DRIFT_LOTS)
        latest = self.lot_means.tail(count).drop_nulls(MEANS)
        if latest.is_empty():
            return []
        lots = self.effects.with_usual_inputs(as_wafers(latest, self.model.saved.model))
        z = encoder.novelty.standardise(lots.numbers(encoder.inputs), encoder.levels(lots))
        mean = z.clip(-_MOST_DRIFT, _MOST_DRIFT).mean(0)
        limit = 1 + 3 / np.sqrt(latest["lot"].n_unique())
        furthest = np.argsort(-np.abs(mean))[:_MOST_DRIFTED]
        return [DriftedInput(encoder.inputs[i], float(mean[i])) for i in furthest if abs(mean[i]) > limit]
