"""What was expected by now and has not come: a wafer's last step, a tool's logs, a measurement's results."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

import polars as pl

from hcm_monitor.history.state import LastResult, LineState
from hcm_monitor.logs.account import some_wafers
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
GIVEN_UP_AFTER = timedelta(days=30)  # of being named: the wafer was scrapped, or the tool retired


def still_waiting(
    before: pl.DataFrame, tonight: pl.DataFrame, scored: pl.DataFrame, now: datetime | None, profile: Profile
) -> pl.DataFrame:
    """`before` and `tonight` are the wafers that were found waiting on earlier nights, and on this one."""
    identity = profile.columns.identity
    waiting = pl.concat([before.join(scored, identity, how="anti"), tonight])
    waiting = waiting.group_by(identity, maintain_order=True).agg(
        pl.exclude("since").drop_nulls().last(), pl.col("since").max()
    )
    waiting = waiting.select(before.columns)
    if now is None:
        return waiting
    waiting = waiting.with_columns(pl.col("since").fill_null(now))
    return waiting.filter(now - pl.col("since") <= profile.route.overdue_after + GIVEN_UP_AFTER)


def of_overdue(waiting: pl.DataFrame, now: datetime | None, profile: Profile) -> Iterator[BlindSpot]:
    limit = profile.route.overdue_after
    overdue = waiting.filter(now - pl.col("since") > limit) if now else waiting.clear()
    if overdue.is_empty():
        return
    lots = overdue["lot"].drop_nulls().unique().sort()
    named = some_wafers(overdue, profile)
    if profile.columns.lot and len(lots) > 1:
        named += f"; their lots are {some(lots, 12)}"
    text = (
        f"No row with {profile.columns.time} has come in over {_days(limit)} for "
        f"{counted(overdue.height, 'waiting wafer')}, such as {named}. "
        "Check whether they were scrapped, held or renamed, or the last step's logs are missing."
    )
    yield BlindSpot("overdue_wafers", text)


@dataclass(frozen=True)
class Rhythm:
    """How long a silence is out of the ordinary, going by the training wafers."""

    context: dict[str, dict[str, timedelta]]  # by column and value
    results: dict[str, timedelta]  # by measurement


def rhythm_of(trained_on: pl.DataFrame, profile: Profile) -> Rhythm:
    timed = trained_on.drop_nulls("time").sort("time")
    if timed.is_empty():
        return Rhythm({}, dict.fromkeys(profile.measurements, _QUIET_METROLOGY))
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
    return Rhythm(context, results)


def last_seen(
    state: LineState, wafers: pl.DataFrame, rhythm: Rhythm, profile: Profile
) -> dict[str, dict[str, datetime]]:
    """`wafers` are tonight's, with plausible times. A value not yet seen counts from the first of them."""
    if wafers.is_empty():
        return state.last_seen
    start: datetime = wafers["time"].sort()[0]
    seen = {}
    for name, column in context_columns(profile).items():
        tonight = dict(wafers.group_by(value=column).agg(pl.col("time").max()).iter_rows())
        before = state.last_seen.get(name, {})
        seen[name] = {
            value: max(before.get(value, start), tonight.get(value, datetime.min))
            for value in rhythm.context.get(name, ())
        }
    return seen


def of_quiet_context(state: LineState, rhythm: Rhythm) -> Iterator[BlindSpot]:
    if state.clock is None:
        return
    for name, limits in rhythm.context.items():
        silences = {value: state.clock - seen for value, seen in state.last_seen.get(name, {}).items()}
        quiet = {
            value: silence
            for value, silence in silences.items()
            if value in limits and limits[value] < silence <= limits[value] + GIVEN_UP_AFTER
        }
        if quiet:
            text = (
                f"No wafer has come from {name} {some(quiet)} for {_days(min(quiet.values()))} or more, "
                "far longer than ever in training. If it is running, its logs are not arriving."
            )
            yield BlindSpot("quiet_context", text)


def last_results(state: LineState, with_news: Collection[str]) -> dict[str, LastResult]:
    return state.last_results | dict.fromkeys(with_news, LastResult(state.clock, state.nights))


def quiet_measurements(state: LineState, rhythm: Rhythm) -> dict[str, str]:
    """Those whose results used to come and have stopped, each with for how long."""
    quiet = {}
    for name, limit in rhythm.results.items():
        last = state.last_results.get(name)
        if last is None:
            continue
        if state.clock and last.clock:
            if state.clock - last.clock > limit:
                quiet[name] = _days(state.clock - last.clock)
        elif state.nights - last.night >= _QUIET_NIGHTS:
            quiet[name] = counted(state.nights - last.night, "run")
    return quiet


def of_quiet_metrology(quiet: Mapping[str, str]) -> Iterator[BlindSpot]:
    for silence in dict.fromkeys(quiet.values()):
        names = some(name for name in quiet if quiet[name] == silence)
        text = (
            f"No result for {names} has come for {silence}, so nothing checks the predictions. "
            "Check that wafers are measured, and that the metrology is exported."
        )
        yield BlindSpot("quiet_metrology", text)


def _days(span: timedelta) -> str:
    return counted(span.days, "day") if span.days else counted(span.seconds // 3600, "hour")
