"""What was expected by now and has not come: a tool's logs, or a measurement's results."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import polars as pl

from hcm_monitor.history.state import LastResult, LineState
from hcm_monitor.logs.clock import JUMP
from hcm_monitor.logs.names import some
from hcm_monitor.nightly.blind_spots.spot import BlindSpot
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import columns_of, context_columns
from hcm_monitor.wording import counted

_LONGER = 3  # times the longest pause in training
_QUIET_CONTEXT = timedelta(days=2)  # at least
_QUIET_METROLOGY = timedelta(days=4)  # at least: a gauge may rest for a long weekend
_QUIET_NIGHTS = 7  # where the logs have no times
_REGULAR_LOTS = 10  # in training, from which a context value is expected to go on coming
SLOW_GAUGE = timedelta(days=7)  # how long after a wafer's pass its result may still be on its way
GIVEN_UP_AFTER = timedelta(days=30)  # of being named: the wafer was scrapped, or the tool retired


@dataclass(frozen=True)
class Rhythm:
    """How long a silence is out of the ordinary, going by the training wafers."""

    line: timedelta
    context: dict[str, dict[str, timedelta]]  # by column and value
    results: dict[str, timedelta]  # by measurement


def rhythm_of(trained_on: pl.DataFrame, profile: Profile) -> Rhythm:
    timed = trained_on.drop_nulls("time").sort("time")
    if timed.is_empty():
        return Rhythm(JUMP, {}, dict.fromkeys(profile.measurements, _QUIET_METROLOGY))
    time = pl.col("time")
    at_the_ends = pl.max_horizontal(time.first() - timed["time"][0], timed["time"][-1] - time.last())
    limit = _LONGER * pl.max_horizontal(time.diff().max(), at_the_ends)

    context = {}
    for name, column in context_columns(profile).items():
        values = (
            timed.drop_nulls(column).group_by(value=column).agg(limit=limit, lots=pl.col("lot").n_unique())
        )
        regular = values.filter(pl.col("lots") >= _REGULAR_LOTS).sort("value")
        context[name] = {value: max(pause, _QUIET_CONTEXT) for value, pause, _ in regular.iter_rows()}
    results = {}
    for name in profile.measurements:
        pause = timed.drop_nulls(columns_of(profile, name).baseline).select(limit).item()
        results[name] = max(pause or _QUIET_METROLOGY, _QUIET_METROLOGY)
    return Rhythm(max(timed.select(limit).item(), JUMP), context, results)


def last_seen(
    state: LineState, wafers: pl.DataFrame, rhythm: Rhythm, profile: Profile
) -> dict[str, dict[str, datetime]]:
    """`wafers` are tonight's, with plausible times. A value not yet seen counts from the first of them.

    No time is kept that is past the clock, or one wrong date would hide a silence until then.
    """
    if wafers.is_empty() or state.clock is None:
        return state.last_seen
    start: datetime = wafers["time"].sort()[0]
    seen: dict[str, dict[str, datetime]] = {}
    for name, column in context_columns(profile).items():
        tonight = dict(wafers.group_by(value=column).agg(pl.col("time").max()).iter_rows())
        before = state.last_seen.get(name, {})
        seen[name] = {}
        for value in rhythm.context.get(name, ()):
            newest = max(before.get(value, start), tonight.get(value, datetime.min))
            seen[name][value] = min(newest, state.clock)
    return seen


def of_quiet_context(state: LineState, last_night: datetime | None, rhythm: Rhythm) -> Iterator[BlindSpot]:
    """Last night's clock decides which are given up, so that none is before it was named."""
    if state.clock is None:
        return
    for name, limits in rhythm.context.items():
        quiet = {}
        for value, seen in state.last_seen.get(name, {}).items():
            is_given_up = last_night and last_night - seen > limits.get(value, JUMP) + GIVEN_UP_AFTER
            if value in limits and state.clock - seen > limits[value] and not is_given_up:
                quiet[value] = state.clock - seen
        if quiet:
            text = (
                f"No wafer has come from {name} {some(quiet)} for {in_days(min(quiet.values()))} or more, "
                "far longer than ever in training. If it is running, its logs are not arriving."
            )
            yield BlindSpot("quiet_context", text, column=name, values=tuple(quiet))


def last_results(state: LineState, with_news: Collection[str], profile: Profile) -> dict[str, LastResult]:
    gauged = [name for name, measurement in profile.measurements.items() if measurement.columns]
    results = dict.fromkeys(gauged, LastResult(state.clock, state.nights, has_come=False))
    for name, last in state.last_results.items():
        is_past_the_clock = last.clock and state.clock and last.clock > state.clock
        results[name] = replace(last, clock=state.clock) if is_past_the_clock else last
    return results | dict.fromkeys(with_news, LastResult(state.clock, state.nights))


def quiet_measurements(state: LineState, rhythm: Rhythm) -> dict[str, str]:
    """Those whose results have stopped or never began, each with for how long."""
    quiet = {}
    for name, limit in rhythm.results.items():
        last = state.last_results.get(name)
        if last is None:
            continue
        if state.clock and last.clock:
            allowed = limit if last.has_come else limit + SLOW_GAUGE
            if state.clock - last.clock > allowed:
                quiet[name] = in_days(state.clock - last.clock)
        elif state.nights - last.night >= _QUIET_NIGHTS:
            quiet[name] = counted(state.nights - last.night, "run")
    return quiet


def of_quiet_metrology(quiet: Mapping[str, str]) -> Iterator[BlindSpot]:
    for silence in dict.fromkeys(quiet.values()):
        names = tuple(name for name in quiet if quiet[name] == silence)
        text = (
            f"No result for {some(names)} has come for {silence}, so nothing checks the predictions. "
            "Check that wafers are measured, and that the metrology is exported and passed to `score`."
        )
        yield BlindSpot("quiet_metrology", text, subjects=names)


def in_days(span: timedelta) -> str:
    return counted(span.days, "day") if span.days else counted(span.seconds // 3600, "hour")
