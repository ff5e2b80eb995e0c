"""A gauge that has stopped, or a tool whose lots get no results, while other results go on coming.

Both are judged by the times of the measured wafers, so it does not matter when the results arrive.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from hcm_monitor.alerts.life import GAUGE, gauge_of
from hcm_monitor.alerts.lot_means import LOT_TIME, tool_columns
from hcm_monitor.alerts.observations import QUIET_METROLOGY, REGULAR_LOTS, Observations, in_days, pause_limit
from hcm_monitor.alerts.records import Alert
from hcm_monitor.readers.names import some
from hcm_monitor.stats import Bools
from hcm_monitor.table.columns import RESULT_RUN, columns_of, context_columns, gauge_column
from hcm_monitor.wording import counted

KINDS = ("quiet_gauge", "unmeasured_context")
_BY_CHANCE = 1e-5  # that so many lots in a row lack a result
_MOST_LIKELY = 0.6  # chance of a result that is assumed: sampling plans change, and lots skip a gauge
_WORDS = {
    "quiet_gauge": (
        "No result for {names} came from {place} for {silence}, while other gauges went on. "
        "If it is in use, its results are not arriving."
    ),
    "unmeasured_context": (
        "The lots of {place} got no result for {names} for {silence}, while others did. "
        "Nothing checks its predictions: measure some of its lots, or find where their results go."
    ),
}


@dataclass(frozen=True)
class _Silence:
    kind: str
    column: str
    value: str
    name: str  # of the measurement
    since: datetime
    last: datetime  # of the lots that lack a result
    lots: int
    is_over: bool


def check(seen: Observations) -> Iterator[Alert]:
    by_place: dict[tuple[str, str, str, bool], list[_Silence]] = {}
    for name, measurement in seen.profile.measurements.items():
        if measurement.columns:
            for each in _silences(name, seen):
                by_place.setdefault((each.kind, each.column, each.value, each.is_over), []).append(each)
    for (kind, column, value, is_past), silences in by_place.items():
        names = list(dict.fromkeys(each.name for each in silences))
        longest = max(silences, key=lambda each: each.lots)
        silence = in_days(longest.last - longest.since) if seen.now else counted(longest.lots, "lot")
        yield Alert(
            kind,
            _WORDS[kind].format(names=some(names), place=f"{column} {value}", silence=silence),
            subjects=names,
            column=column,
            values=[value],
            since=longest.since,
            until=longest.last if is_past else None,
        )


def is_over(alert: Alert, seen: Observations) -> bool:
    """Once its gauge or tool has a later result."""
    later = seen.measured_in_order.filter(pl.col(LOT_TIME) > alert.since)
    for name in set(alert.subjects) & set(seen.profile.measurements):
        is_gauge = alert.kind == "quiet_gauge"
        column = (
            gauge_column(seen.profile, name) if is_gauge else context_columns(seen.profile).get(alert.column)
        )
        results = later.filter(columns_of(seen.profile, name).is_measured)
        if column and not set(alert.values) <= set(results[column].unique()):
            return False
    return True


def _silences(name: str, seen: Observations) -> Iterator[_Silence]:
    profile = seen.profile
    contexts = context_columns(profile)
    gauge = gauge_column(profile, name)
    results = seen.measured_in_order.filter(columns_of(profile, name).is_measured).select(
        "lot", *contexts.values(), RESULT_RUN, gauge_of(gauge), time=LOT_TIME
    )
    if results.is_empty():
        return
    measured = results.group_by("lot", maintain_order=True).agg(
        pl.col("time").min(), pl.col(RESULT_RUN).max(), pl.col(GAUGE).drop_nulls().unique()
    )
    for value in results[GAUGE].drop_nulls().unique().sort():
        has_result = measured[GAUGE].list.contains(value).to_numpy()
        if has_result.sum() >= REGULAR_LOTS:
            place = ("quiet_gauge", profile.columns.gauge or "", value, name)
            yield from _too_long(place, measured, has_result, None, seen)

    # The lots after the newest result may yet get theirs.
    lots = seen.lot_means.filter(pl.col("time").is_between(*results["time"].gather([0, -1])))
    lots = lots.join(measured.select("lot", RESULT_RUN), "lot", how="left", maintain_order="left")
    has_result = lots[RESULT_RUN].is_not_null().to_numpy()
    for column in filter(None, tool_columns(profile)):
        for value in lots[contexts[column]].drop_nulls().unique().sort() if not has_result.all() else ():
            is_own = lots[contexts[column]].eq_missing(value).to_numpy()
            if not is_own.all():
                place = ("unmeasured_context", column, value, name)
                own = lots[:, ["time", RESULT_RUN]].filter(is_own)
                yield from _too_long(place, own, has_result[is_own], has_result[~is_own].mean(), seen)


def _too_long(
    place: tuple[str, str, str, str],
    lots: pl.DataFrame,
    has_result: Bools,
    share: float | None,
    seen: Observations,
) -> Iterator[_Silence]:
    """The runs of lots with no result that chance does not explain, if they go on or this run saw all of one.

    `share` is the chance of a result; without it, that of the lots outside the run.
    """
    ends = np.flatnonzero([True, *has_result, True])  # of each run, one place on
    for start, stop in zip(ends[:-1].tolist(), (ends[1:] - 1).tolist(), strict=True):
        count = stop - start
        chance = has_result.sum() / max(len(has_result) - count, 1) if share is None else share
        is_new_gauge = share is None and start == 0
        if (1 - min(chance, _MOST_LIKELY)) ** count > _BY_CHANCE or is_new_gauge:
            continue
        is_over = stop < len(has_result)
        since, last = lots["time"][max(start - 1, 0)], lots["time"][stop - 1]
        if is_over and lots[RESULT_RUN][max(start - 1, 0)] != seen.run:
            continue
        limit = _usual_pause(place, seen)
        if limit is not None and (seen.now is None or last - since > limit):
            yield _Silence(*place, since=since, last=last, lots=count, is_over=is_over)


def _usual_pause(place: tuple[str, str, str, str], seen: Observations) -> timedelta | None:
    """By training. None for a tool whose lots were never measured there."""
    kind, column, value, name = place
    past = seen.model.saved.unseen()
    ours = (
        gauge_column(seen.profile, name) if kind == "quiet_gauge" else context_columns(seen.profile)[column]
    )
    if ours is None or ours not in past.columns:
        return QUIET_METROLOGY
    is_own = pl.col(ours) == value
    has_result = is_own & columns_of(seen.profile, name).has_baseline
    if past.filter(has_result).is_empty():
        return None if past.filter(is_own)["lot"].n_unique() >= REGULAR_LOTS else QUIET_METROLOGY
    timed = past.drop_nulls("time").sort("time")
    pause: timedelta | None = (
        timed.filter(has_result).select(pause_limit(timed)).item() if timed.height else None
    )
    return max(pause or QUIET_METROLOGY, QUIET_METROLOGY)
