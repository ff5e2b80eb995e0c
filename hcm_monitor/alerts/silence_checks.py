"""Checks on what should have come and has not: a tool's logs, a wafer's last step, and results."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from hcm_monitor.alerts.lot_means import GAUGE, LOT_TIME, WINDOW, gauge_of, tool_columns
from hcm_monitor.alerts.observations import (
    QUIET_METROLOGY,
    REGULAR_LOTS,
    SLOW_GAUGE,
    Observations,
    pause_limit,
)
from hcm_monitor.alerts.records import Alert
from hcm_monitor.stats import Bools
from hcm_monitor.table.columns import RESULT_RUN, columns_of, context_columns, gauge_column
from hcm_monitor.wafers.account import some_wafers
from hcm_monitor.wording import counted, some

KINDS = ("quiet_context", "overdue_wafers", "quiet_metrology", "quiet_gauge", "unmeasured_context")
_MOST_SCRAPPED = 4  # wafers of one lot; with more, their logs may be what is missing
_BY_CHANCE = 1e-5  # that so many lots in a row lack a result
_MOST_LIKELY = 0.6  # chance of a result that is assumed: sampling plans change, and lots skip a gauge
_WORDS = {
    "quiet_gauge": (
        "No result for {names} came from {place} for {silence}, while other gauges sent results. "
        "If it is in use, its results are not arriving."
    ),
    "unmeasured_context": (
        "The lots of {place} got no result for {names} for {silence}, while other lots did. "
        "So their predictions are not checked. Measure some of them, or find out where their results go."
    ),
}


def _in_days(span: timedelta) -> str:
    return counted(span.days, "day") if span.days else counted(span.seconds // 3600, "hour")


def quiet_contexts(seen: Observations) -> Iterator[Alert]:
    """Name the tools and products whose logs have stopped.

    One is taken for retired once its silence has been answered, and has filled a window.
    """
    if seen.now is None:
        return
    before = seen.clock_before.now
    ongoing = [alert for alert in seen.effects.alerts if alert.kind == "quiet_context" and not alert.is_over]
    unaccepted = {
        (alert.column, value) for alert in ongoing if alert.state != "fine" for value in alert.values
    }
    for column, limits in seen.pauses.context.items():
        quiet = {}
        for value, last in seen.last_heard.context.get(column, {}).items():
            if value in limits and seen.now - last > limits[value]:
                has_filled_window = before and before - last > limits[value] + WINDOW
                if not has_filled_window or (column, value) in unaccepted:
                    quiet[value] = last
        if quiet:
            silence = _in_days(seen.now - max(quiet.values()))
            text = (
                f"No wafer has come from {column} {some(quiet)} for {silence} or more, "
                "far longer than any pause in the training data. If it is running, its logs are not arriving."
            )
            yield Alert("quiet_context", text, column=column, values=list(quiet), since=min(quiet.values()))


def overdue_wafers(seen: Observations) -> Iterator[Alert]:
    """Name the wafers that should have reached their last step; only once, if they were likely scrapped."""
    profile = seen.profile

    def overdue_at(now: datetime | None, waiting: pl.DataFrame) -> pl.DataFrame:
        if now is None or waiting.is_empty():
            return waiting.clear()
        return waiting.filter(now - pl.col("since") > profile.route.overdue_after)

    overdue = overdue_at(seen.now, seen.waiting)
    if overdue.is_empty():
        return
    ids = pl.struct(profile.columns.identity)
    named = overdue_at(seen.clock_before.now, seen.waiting_before).select(ids).to_series()
    are_many = pl.len().over("lot") > _MOST_SCRAPPED
    overdue = overdue.filter(~ids.is_in(named.implode()) | are_many)
    if overdue.is_empty():
        return
    lots = overdue["lot"].drop_nulls().unique().sort()
    examples = some_wafers(overdue, profile)
    if profile.columns.lot and len(lots) > 1:
        examples += f"; their lots are {some(lots, 12)}"
    text = (
        f"No row with {profile.columns.time_name} has come in over {_in_days(profile.route.overdue_after)} "
        f"for {counted(overdue.height, 'waiting wafer')}, such as {examples}. "
        "Check whether they were scrapped, held or renamed, or the last step's logs are missing."
    )
    yield Alert("overdue_wafers", text, is_event=overdue.filter(are_many).is_empty())


def quiet_metrology(seen: Observations) -> Iterator[Alert]:
    """Name the measurements whose results have stopped on the whole line, or never began."""
    names_by_silence = defaultdict(list)
    for name in seen.profile.measurements:
        last = seen.last_heard.results.get(name)
        if last and seen.now and last.clock:
            allowed = seen.pauses.results[name] + (timedelta(0) if last.has_come else SLOW_GAUGE)
            if seen.now - last.clock > allowed:
                names_by_silence[_in_days(seen.now - last.clock)].append(name)
        elif last and (lots := seen.last_heard.lots - last.lots) > seen.pauses.lots_between_results[name]:
            names_by_silence[counted(lots, "lot")].append(name)
    for silence, names in names_by_silence.items():
        text = (
            f"No result for {some(names)} has come for {silence}, so the predictions are not checked. "
            "Check that wafers are measured, and that the metrology is exported and passed to `score`."
        )
        yield Alert("quiet_metrology", text, subjects=names)


@dataclass(frozen=True)
class _Silence:
    alert: Alert  # of one measurement, with no text yet
    lots: int
    span: timedelta


def missing_results(seen: Observations) -> Iterator[Alert]:
    """Name a gauge that has stopped, or a tool whose lots get no results, while other results go on coming.

    Both are judged by the times of the measured wafers, so it does not matter when the results arrive.
    """
    by_place = defaultdict(list)
    for name, measurement in seen.profile.measurements.items():
        for each in _silences(name, seen) if measurement.columns else ():
            by_place[each.alert.kind, each.alert.place, each.alert.until is None].append(each)
    for (kind, place, _), silences in by_place.items():
        names = list(dict.fromkeys(each.alert.subjects[0] for each in silences))
        longest = max(silences, key=lambda each: each.lots)
        silence = _in_days(longest.span) if seen.now else counted(longest.lots, "lot")
        text = _WORDS[kind].format(names=some(names), place=place, silence=silence)
        yield replace(longest.alert, text=text, subjects=names)


def has_later_result(alert: Alert, seen: Observations) -> bool:
    later = seen.measured_in_order.filter(pl.col(LOT_TIME) > alert.since)
    for name in set(alert.subjects) & set(seen.profile.measurements):
        column = _column_of(alert, name, seen)
        results = later.filter(columns_of(seen.profile, name).is_measured)
        if column and not set(alert.values) <= set(results[column].unique()):
            return False
    return True


def _column_of(alert: Alert, name: str, seen: Observations) -> str | None:
    """Give the column of our tables that names its gauge or tool."""
    if alert.kind == "quiet_gauge":
        return gauge_column(seen.profile, name)
    return context_columns(seen.profile).get(alert.column)


def _silences(name: str, seen: Observations) -> Iterator[_Silence]:
    profile = seen.profile
    results = seen.measured_in_order.filter(columns_of(profile, name).is_measured)
    results = results.select("lot", RESULT_RUN, gauge_of(gauge_column(profile, name)), time=LOT_TIME)
    if results.is_empty():
        return
    measured = results.group_by("lot", maintain_order=True).agg(
        pl.col("time").min(), pl.col(RESULT_RUN).max(), pl.col(GAUGE).drop_nulls().unique()
    )
    for value in results[GAUGE].drop_nulls().unique().sort():
        has_result = measured[GAUGE].list.contains(value).to_numpy()
        if has_result.sum() >= REGULAR_LOTS:
            alert = Alert("quiet_gauge", subjects=[name], column=profile.columns.gauge or "", values=[value])
            yield from _too_long(alert, measured, has_result, None, seen)

    # The lots after the newest result may yet get theirs.
    lots = seen.lot_means.filter(pl.col("time").is_between(*results["time"].gather([0, -1])))
    lots = lots.join(measured.select("lot", RESULT_RUN), "lot", how="left", maintain_order="left")
    has_result = lots[RESULT_RUN].is_not_null().to_numpy()
    if has_result.all():
        return
    for column, ours in tool_columns(profile).items():
        for value in lots[ours].drop_nulls().unique().sort():
            is_own = lots[ours].eq_missing(value).to_numpy()
            if not is_own.all():
                alert = Alert("unmeasured_context", subjects=[name], column=column, values=[value])
                own = lots[:, ["time", RESULT_RUN]].filter(is_own)
                yield from _too_long(alert, own, has_result[is_own], has_result[~is_own].mean(), seen)


def _too_long(
    alert: Alert, lots: pl.DataFrame, has_result: Bools, share: float | None, seen: Observations
) -> Iterator[_Silence]:
    """Yield the series of lots with no result that chance does not explain, if they go on or are all new.

    `share` is the chance of a result; without it, that of the lots outside the series.
    """
    ends = np.flatnonzero([True, *has_result, True])  # of each series, one row on
    for start, stop in zip(ends[:-1].tolist(), (ends[1:] - 1).tolist(), strict=True):
        count = stop - start
        chance = has_result.sum() / max(len(has_result) - count, 1) if share is None else share
        is_new_gauge = share is None and start == 0
        if (1 - min(chance, _MOST_LIKELY)) ** count > _BY_CHANCE or is_new_gauge:
            continue
        before = lots.row(max(start - 1, 0), named=True)
        since, last = before["time"], lots["time"][stop - 1]
        is_over = stop < len(has_result)
        if is_over and before[RESULT_RUN] != seen.run:
            continue
        limit = _usual_pause(alert, seen)
        if limit is not None and (seen.now is None or last - since > limit):
            yield _Silence(replace(alert, since=since, until=last if is_over else None), count, last - since)


def _usual_pause(alert: Alert, seen: Observations) -> timedelta | None:
    """Give the longest ordinary pause by training, or None for a tool whose lots were never measured."""
    (name,) = alert.subjects
    past = seen.model.saved.unseen()
    column = _column_of(alert, name, seen)
    if column is None or column not in past.columns:
        return QUIET_METROLOGY
    is_own = pl.col(column) == alert.place.value
    has_result = is_own & columns_of(seen.profile, name).has_baseline
    if past.filter(has_result).is_empty():
        return None if past.filter(is_own)["lot"].n_unique() >= REGULAR_LOTS else QUIET_METROLOGY
    timed = past.drop_nulls("time").sort("time")
    pause = timed.filter(has_result).select(pause_limit(timed)).item() if timed.height else None
    return max(pause or QUIET_METROLOGY, QUIET_METROLOGY)
