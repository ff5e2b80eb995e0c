"""Checks on what a run was given: files and rows that were not used, and times that cannot be right.

An answer to an alert with no subject or place covers only the same text, so rewording one asks again.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta

import polars as pl

from hcm_monitor.alerts.observations import Observations
from hcm_monitor.alerts.records import Alert
from hcm_monitor.readers.times import PLAUSIBLE
from hcm_monitor.table.columns import columns_of, measured_columns
from hcm_monitor.wafers import KEY
from hcm_monitor.wafers.account import (
    OrderingWarning,
    batch_notes,
    counted_wafers,
    file_notes,
    result_sums,
    scan_notes,
    some_paths,
    some_wafers,
    unmatched_note,
)
from hcm_monitor.wafers.table import BEFORE_REWORK, REMEASURED
from hcm_monitor.wording import counted

_READ_ONCE = ("unread_file", "unused_file")  # a history does not open them again
KINDS = (
    *_READ_ONCE,
    "incomplete_file",
    "dead_link",
    "empty_pattern",
    "unreadable_metrology",
    "unmatched_metrology",
    "early_metrology",
    "conflicting_metrology",
    "incomplete_scan",
    "absent_batch",
    "repeated_ids",
    "missing_time",
    "implausible_time",
    "training_wafers",
)
_FEWEST_RESENT = 5  # wafers, from which that is no accident
_LATE_LOGS = timedelta(days=30)  # how long a new wafer's logs may have been on their way
_GAUGE_AHEAD = timedelta(days=14)  # how long a gauge may go on measuring after the last wafer
_WARNINGS: dict[OrderingWarning, tuple[str, str]] = {
    OrderingWarning.TOO_EARLY: (
        "early_metrology",
        "Results were not used for {wafers}, because they are dated before the wafer was processed. "
        "Check the gauge's clock and time zone.",
    ),
    OrderingWarning.UNORDERED: (
        "missing_time",
        "One result has a time and another has none, for {wafers}. "
        "So it is not known which is newer. Check the time column of the metrology.",
    ),
    OrderingWarning.CONFLICTING: (
        "conflicting_metrology",
        "One result is out of spec and another is in spec, for {wafers}. The failing one counts, because "
        "the other is not known to be later and to cover the same sites. Correct the file, or measure again. "
        "In the profile, columns.measured_at names the time of a result.",
    ),
    OrderingWarning.HIDDEN: (
        "implausible_time",
        "A new result was not used for {wafers}, because an earlier file has one that is dated in the "
        "future. Correct the times in that file.",
    ),
    OrderingWarning.RESENT: (
        "repeated_ids",
        "The same readings were logged at two different times for {wafers}. That was treated as rework, so "
        "results from before the second time no longer count. Check the export's time zone.",
    ),
}


def _event(kind: str, text: str) -> Alert:
    return Alert(kind, text, is_event=True)


def unused_files(seen: Observations) -> Iterator[Alert]:
    """Name the files that were given, and gave nothing."""
    for kind, text in file_notes(seen.logs.listing, seen.logs.findings).items():
        yield Alert(kind, text, is_event=kind in _READ_ONCE)


def unused_rows(seen: Observations) -> Iterator[Alert]:
    """Name the rows that were read and could not be used, or that contradict each other."""
    logs = seen.logs
    if lost := +logs.findings.lost_results:
        text = f"Measurements that lack an id or a name, or are not a number: {lost.total():,}"
        yield _event("unreadable_metrology", f"{text}, in {some_paths(list(lost))}.")
    if seen.unmatched.height and (unmatched := _unmatched_and_new(seen)).height:
        yield _event("unmatched_metrology", unmatched_note(unmatched, logs.counts, logs.profile))
    for text in scan_notes(logs.counts, logs.profile):
        yield _event("incomplete_scan", text)
    for text in batch_notes(logs.counts, logs.profile):
        yield _event("absent_batch", text)
    if logs.is_mostly_rework:
        text = f"{logs.describe_rework()} They were treated as rework, and not scored. Check their ids."
        yield _event("repeated_ids", text)
    for warning, (kind, words) in _WARNINGS.items():
        wafers = logs.counts.with_warning(warning)
        if wafers.height >= (_FEWEST_RESENT if warning is OrderingWarning.RESENT else 1):
            yield _event(kind, words.format(wafers=counted_wafers(wafers, logs.profile)))


def _unmatched_and_new(seen: Observations) -> pl.DataFrame:
    """Give the measured wafers with no log row, unless training had those very results."""
    profile = seen.logs.profile
    learned = seen.model.saved.unseen([*KEY, *measured_columns(profile).values()])
    known = pl.concat(
        result_sums(learned, name, learned[:, columns_of(profile, name).measured].get_columns())
        for name, measurement in profile.measurements.items()
        if measurement.columns
    )
    identity = profile.columns.identity
    results = pl.concat(seen.logs.counts.unmatched_results).join(seen.unmatched, identity, how="semi")
    which = [*identity, "measurement"]
    pairs = results.join(known, which, suffix="_learned")
    same = pairs.filter(pl.col("sum").is_close("sum_learned", rel_tol=1e-6, abs_tol=1e-6))
    return results.join(same, which, how="anti").select(KEY).unique()


def missing_times(seen: Observations) -> Iterator[Alert]:
    """Name wafers without a time; and times with and without a zone, if their order set a result aside."""
    account = seen.logs.account
    columns = seen.profile.columns
    untimed = seen.scored.filter(pl.col("time").is_null())
    if columns.time and untimed.height and columns.time_name not in account.absent:
        advice = seen.new_columns.advice([columns.time_name], account.unread_columns or [])
        yield _event(
            "missing_time",
            f"{columns.time_name} is missing for {counted(untimed.height, 'wafer')}, such as "
            f"{some_wafers(untimed, seen.profile)}, so rework cannot be found, nor results put in order. "
            f"Check the export.{advice}",
        )

    findings = seen.logs.findings
    files = findings.results_by_zone if REMEASURED in account.set_aside else {}
    if BEFORE_REWORK in account.set_aside:
        files = findings.logs_by_zone | findings.results_by_zone
    if len(files) > 1 and seen.profile.files.time_zone is None:
        yield _event(
            "missing_time",
            f"Times have a zone in {files[True]} but not in {files[False]}, so a result may have been "
            "taken for older than it is. Set files.time_zone, and run `calibrate --profile`.",
        )


def implausible_times(seen: Observations) -> Iterator[Alert]:
    """Name wafers and results whose times do not fit the line's clock."""
    for text in [*_wafers_off_the_clock(seen), *_results_from_the_future(seen)]:
        yield _event("implausible_time", text)


def _wafers_off_the_clock(seen: Observations) -> Iterator[str]:
    before = seen.clock_before
    if before.newest_known is None:
        return
    wafers = seen.scored.filter("is_new")
    is_far = (pl.col("time") - before.newest_known).abs() > PLAUSIBLE
    if (far := wafers.filter(is_far)).height:
        yield (
            f"Times are years from the newest known ({before.newest_known:%Y-%m-%d}) for {_examples(far)}. "
            "Check the tool's clock, and files.date_order in the profile. If both are right, train again."
        )
    if before.now is None or seen.now is None:
        return
    wafers = wafers.filter(~is_far).sort("time")
    for start, end in _gaps(wafers["time"], before.now, seen).head(1).rows():
        yield (
            f"After {start:%Y-%m-%d}, times jump {counted((end - start).days, 'day')} ahead for "
            f"{_examples(wafers.filter(pl.col('time') >= end))}. "
            "If the line was not stopped, logs are missing or a tool's clock is wrong."
        )
    now = min(before.now, seen.now)
    if (old := wafers.filter(now - pl.col("time") > max(_LATE_LOGS, seen.pauses.line))).height:
        yield (
            f"The logs had reached {now:%Y-%m-%d}, but times are far earlier for {_examples(old)}. "
            "If these are not old logs, check the tool's clock, and files.date_order in the profile."
        )


def _gaps(new_times: pl.Series, clock: datetime, seen: Observations) -> pl.DataFrame:
    """Give the start and end of each long gap that a new wafer ends. A growing file shows old ones again."""
    times = pl.Series("end", [clock, *seen.logs.findings.newest_times], dtype=new_times.dtype)
    times = pl.concat([times, new_times]).sort()
    steps = times.filter(times >= clock).to_frame().select(start=pl.col("end").shift(), end="end")
    is_long = pl.col("end") - pl.col("start") > seen.pauses.line
    return steps.filter(is_long, pl.col("end").is_in(new_times.implode()))


def _results_from_the_future(seen: Observations) -> Iterator[str]:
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


def training_wafers(seen: Observations) -> Iterator[Alert]:
    """Name the wafers that the model was trained on, and so predicts too well."""
    wafers = seen.scored.join(seen.trained_on, [*KEY, "time"], how="semi", nulls_equal=True)
    if wafers.height:
        text = (
            f"The model was trained on {wafers.height:,} of these wafers, "
            f"such as {some_wafers(wafers, seen.profile)}, so their errors look smaller than a new wafer's. "
            "If you meant to score later lots, check the paths."
        )
        yield Alert("training_wafers", text, "blind_spot", is_event=True)
