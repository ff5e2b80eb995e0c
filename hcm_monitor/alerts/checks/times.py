"""Times that are missing, or that do not fit the line's clock."""

from collections.abc import Iterator
from datetime import datetime, timedelta

import polars as pl

from hcm_monitor.alerts.observations import Observations
from hcm_monitor.alerts.records import Alert
from hcm_monitor.readers.clock import PLAUSIBLE
from hcm_monitor.wafers.account import some_wafers
from hcm_monitor.wafers.table import BEFORE_REWORK, REMEASURED
from hcm_monitor.wording import counted

KINDS = ("missing_time", "implausible_time")
_LATE_LOGS = timedelta(days=30)  # how long a new wafer's logs may have been on their way
_GAUGE_AHEAD = timedelta(days=14)  # how long a gauge may go on measuring after the last wafer


def check(seen: Observations) -> Iterator[Alert]:
    for text in [*_untimed_wafers(seen), *_mixed_zones(seen)]:
        yield Alert("missing_time", text, is_event=True)
    for text in [*_wafers_off_the_clock(seen), *_results_from_the_future(seen)]:
        yield Alert("implausible_time", text, is_event=True)


def _untimed_wafers(seen: Observations) -> Iterator[str]:
    account = seen.logs.account
    columns = seen.profile.columns
    untimed = seen.scored.filter(pl.col("time").is_null())
    if columns.time and untimed.height and columns.time_name not in account.absent:
        advice = seen.new_columns.advice([columns.time_name], account.unread_columns or [])
        yield (
            f"{columns.time_name} is missing for {counted(untimed.height, 'wafer')}, such as "
            f"{some_wafers(untimed, seen.profile)}, so rework and the order of results cannot be told. "
            f"Check the export.{advice}"
        )


def _mixed_zones(seen: Observations) -> Iterator[str]:
    """Times with and without a zone, where their order has set a result aside."""
    findings = seen.logs.findings
    set_aside = seen.logs.account.set_aside
    files = findings.results_by_zone if REMEASURED in set_aside else {}
    if BEFORE_REWORK in set_aside:
        files = findings.logs_by_zone | findings.results_by_zone
    if len(files) > 1 and seen.profile.files.time_zone is None:
        yield (
            f"Times have a zone in {files[True]} but not in {files[False]}, so a result may have been "
            "taken for older than it is. Set files.time_zone, and run `calibrate --profile`."
        )


def _wafers_off_the_clock(seen: Observations) -> Iterator[str]:
    before = seen.clock_before
    if before.newest_known is None:
        return
    wafers = seen.scored.filter("is_new")
    is_far = (pl.col("time") - before.newest_known).abs() > PLAUSIBLE
    if (far := wafers.filter(is_far)).height:
        yield (
            f"Times are years from the newest known ({before.newest_known:%Y-%m-%d}) for {_examples(far)}. "
            "Check the tool's clock and files.date_order; if they are right, train again."
        )
    if before.now and seen.now:
        others = wafers.filter(~is_far).sort("time")
        yield from _ahead(others, before.now, seen)
        now = min(before.now, seen.now)
        if (old := others.filter(now - pl.col("time") > max(_LATE_LOGS, seen.pauses.line))).height:
            yield (
                f"The line had reached {now:%Y-%m-%d}, but times are far earlier for {_examples(old)}. "
                "Unless these are old logs, check the tool's clock and files.date_order."
            )


def _ahead(wafers: pl.DataFrame, start: datetime, seen: Observations) -> Iterator[str]:
    """A gap counts only in the run that ends it, though a growing file shows it again."""
    times = pl.Series("end", [start, *seen.logs.findings.newest_times], dtype=wafers["time"].dtype)
    times = pl.concat([times, wafers["time"]]).sort()
    steps = times.filter(times >= start).to_frame().with_columns(start=pl.col("end").shift())
    is_gap = pl.col("end") - pl.col("start") > seen.pauses.line
    for end, start in steps.filter(is_gap, pl.col("end").is_in(wafers["time"].implode())).head(1).rows():
        yield (
            f"After {start:%Y-%m-%d}, times jump {counted((end - start).days, 'day')} ahead for "
            f"{_examples(wafers.filter(pl.col('time') >= end))}. "
            "Unless the line stood still, logs are missing or a tool's clock is wrong."
        )


def _results_from_the_future(seen: Observations) -> Iterator[str]:
    """One would stand against every real result until then."""
    findings = seen.logs.findings
    if seen.now is None or not findings.newest_results:
        return
    newest = max([seen.now, *findings.newest_times])
    file, time = max(findings.newest_results.items(), key=lambda item: item[1])
    if time - newest > max(_GAUGE_AHEAD, seen.pauses.line):
        yield (
            f"{file} has results dated {time:%Y-%m-%d}, long after the newest wafer "
            f"({newest:%Y-%m-%d}). They would hide a later re-measurement. "
            "Check the gauge's clock, and correct the file."
        )


def _examples(wafers: pl.DataFrame) -> str:
    first = wafers.row(0, named=True)
    return f"{counted(wafers.height, 'wafer')}, such as {first['time']:%Y-%m-%d} in lot {first['lot']}"
