"""Rows that were read and could not be used, or that contradict each other."""

from collections.abc import Iterator

import polars as pl

from hcm_monitor.alerts.observations import Observations
from hcm_monitor.alerts.records import Alert
from hcm_monitor.table.columns import columns_of, measured_columns
from hcm_monitor.wafers import KEY
from hcm_monitor.wafers.account import some_paths, some_wafers, unmatched_note
from hcm_monitor.wafers.joining import OrderingWarning, result_sums
from hcm_monitor.wording import counted

KINDS = (
    "unreadable_metrology",
    "unmatched_metrology",
    "early_metrology",
    "conflicting_metrology",
    "repeated_ids",
    "missing_time",
    "implausible_time",
)
_FEWEST_RESENT = 5  # wafers, from which that is no accident
_WARNINGS: dict[OrderingWarning, tuple[str, str]] = {
    OrderingWarning.TOO_EARLY: (
        "early_metrology",
        "Results dated before any pass in the logs were not used for {wafers}. "
        "Check the gauge's clock and time zone.",
    ),
    OrderingWarning.UNORDERED: (
        "missing_time",
        "A result with no time came beside one that has a time, for {wafers}. "
        "Either may be the newer one. Check the time column of the metrology.",
    ),
    OrderingWarning.CONFLICTING: (
        "conflicting_metrology",
        "One row is out of spec and another is not, for {wafers}. Nothing shows the other to be a later "
        "measurement, so the failing result stands. Correct the file or measure again, and give results "
        "their times with columns.measured_at.",
    ),
    OrderingWarning.HIDDEN: (
        "implausible_time",
        "A new result was not used for {wafers}, because an earlier file has one that is dated in the "
        "future. Correct the times in that file.",
    ),
    OrderingWarning.RESENT: (
        "repeated_ids",
        "The very same readings came under two times for {wafers}. That was taken for rework, so results "
        "from before the later time no longer count. Check the export's time zone.",
    ),
}


def check(seen: Observations) -> Iterator[Alert]:
    logs = seen.logs
    if lost := +logs.findings.lost_results:
        text = (
            f"Measurements that lack an id or a name, or are not a number: {lost.total():,}, "
            f"in {some_paths(list(lost))}."
        )
        yield Alert("unreadable_metrology", text, is_event=True)
    if (unmatched := _unmatched(seen)).height:
        text = unmatched_note(unmatched, logs.counts.matched, logs.profile)
        yield Alert("unmatched_metrology", text, is_event=True)
    if logs.is_mostly_rework:
        text = f"{logs.describe_rework()} They were taken for rework, and not scored. Check the export's ids."
        yield Alert("repeated_ids", text, is_event=True)
    for warning, (kind, words) in _WARNINGS.items():
        wafers = logs.counts.with_warning(warning)
        if wafers.height >= (_FEWEST_RESENT if warning is OrderingWarning.RESENT else 1):
            named = f"{counted(wafers.height, 'wafer')}, such as {some_wafers(wafers, logs.profile)}"
            yield Alert(kind, words.format(wafers=named), is_event=True)


def _unmatched(seen: Observations) -> pl.DataFrame:
    """The measured wafers with no log row, unless training had those results."""
    profile = seen.logs.profile
    if seen.unmatched.is_empty():
        return seen.unmatched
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
