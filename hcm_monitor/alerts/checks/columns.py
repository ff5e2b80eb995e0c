"""Columns and sites that the model needs, and that the files lack or have under another name."""

import re
from collections.abc import Iterator, Sequence

from hcm_monitor.alerts.observations import MOST_RENAMES, NewColumns, Observations
from hcm_monitor.alerts.records import Alert
from hcm_monitor.profile import fold
from hcm_monitor.readers.names import natural_order, nearest_sites, some, split_name
from hcm_monitor.table.columns import RESULT_RUN, columns_of
from hcm_monitor.wafers import Logs
from hcm_monitor.wafers.account import Account, absent_note
from hcm_monitor.wafers.findings import UnreadColumns

KINDS = ("absent_column", "absent_measurement")
_FEWEST_WAFERS = 5  # from which a pattern is no accident
_USUALLY_MEASURED = 0.8  # of the wafers that had the measurement's most complete site in training


def check(seen: Observations) -> Iterator[Alert]:
    logs = seen.logs
    if absent := logs.account.absent:
        advice = seen.new_columns.advice(absent, logs.account.unread_columns or [])
        lots = seen.scored["lot"].drop_nulls().unique(maintain_order=True).to_list()
        yield Alert("absent_column", absent_note(absent) + advice, subjects=list(absent), lots=lots)
    for name, measurement in logs.profile.measurements.items():
        sites = measurement.columns
        text = _unknown_labels(logs, sites, seen.new_columns)
        text = text or _renamed_sites(logs, sites, seen.new_columns)
        text = text or _dropped_sites(logs, sites)
        text = text or _blank_sites(logs, sites, seen.model.saved.training.logs)
        text = text or _unknown_sites(logs, sites, seen.new_columns)
        if text:
            text = f"Results for {name} may have been missed: {text}"
            yield Alert("absent_measurement", text, subjects=[name])


def is_over(alert: Alert, seen: Observations) -> bool:
    """Only new wafers show that a column is back, and only new results that a measurement is."""
    if alert.kind == "absent_column":
        return seen.has_new_wafers
    (name,) = alert.subjects
    if name not in seen.profile.measurements:
        return True
    results = seen.measured.filter(columns_of(seen.profile, name).is_measured)
    return seen.run in results[RESULT_RUN]


def _unknown_labels(logs: Logs, sites: Sequence[str], new_columns: NewColumns) -> str:
    """The rows of long tables that look like this measurement's, at a site or under a name that is new."""
    unread = logs.counts.unread
    absent = [site for site in sites if fold(site) not in logs.findings.available]
    if not unread or not sites or not (absent or new_columns.unread_in_training is not None):
        return ""
    seen_before = nearest_sites(unread, new_columns.old, logs.profile.long.max_offset or 0)
    new = sorted(set(new_columns.among(list(unread))) - seen_before.keys(), key=natural_order)
    stems = "|".join({re.escape(_stem(fold(site), is_alone=len(sites) == 1)) for site in sites})
    alike = [name for name in new if re.search(rf"(?<![^\W\d_])({stems})(?![^\W\d_])", name)]  # as a word
    alike = alike or list(filter(None, (new_columns.likeliest(site, new) for site in absent[:MOST_RENAMES])))
    if not alike:
        return ""
    text = f"the model has no {some(dict.fromkeys(alike))}, as read in lot {unread[alike[0]]}."
    if split_name(alike[0]):
        return f"{text} If the gauge's grid has moved, raise long.max_offset and run `calibrate --profile`."
    return text + new_columns.advice(absent, alike)


def _stem(site: str, is_alone: bool) -> str:
    """What a measurement's column is called before its site, as `thk` in `thk_left` or `thk12`."""
    if placed := split_name(site):
        return placed[0].removesuffix("_")
    return site if is_alone else re.sub(r"(?<=.)(_[^_]*|\d+)$", "", site)


def _unknown_sites(logs: Logs, sites: Sequence[str], new_columns: NewColumns) -> str:
    """The new columns of a wide table that differ from a measurement's in their numbers alone."""
    if new_columns.unread_in_training is None:
        return ""
    forms = {_without_numbers(site) for site in sites}
    for header, file in logs.findings.headers.items():
        if alike := [name for name in new_columns.among(header.unread) if _without_numbers(name) in forms]:
            return f"the model has no {some(alike)}, which {file} has. To use a new site, train again."
    return ""


def _without_numbers(name: str) -> str:
    return re.sub(r"-?\d[\d.]*", "0", fold(name))


def _renamed_sites(logs: Logs, sites: Sequence[str], new_columns: NewColumns) -> str:
    """A file need not have a measurement, so it takes a new column in its place to say that one is missed."""
    for header, file in logs.findings.headers.items():
        lacking = [site for site in sites if site in header.lacking]
        if lacking and _has_stand_ins(logs, header, lacking, new_columns):
            new = new_columns.among(header.unread)
            return f"{file} has no {some(lacking)}, but has {some(new)}." + new_columns.advice(lacking, new)
    return ""


def _has_stand_ins(logs: Logs, header: UnreadColumns, lacking: list[str], new_columns: NewColumns) -> bool:
    if not header.has_results:  # a sensor's name may well hold a measurement's, as incoming_bow does
        new = new_columns.among(header.unread)
        return any(fold(other).startswith(fold(site)) for site in lacking for other in new)
    if any(new_columns.likeliest(site, header.unread) for site in lacking):
        return True
    is_in_no_file = not any(fold(site) in logs.findings.available for site in lacking)
    has_as_many_new = len(new_columns.among(header.unread)) >= len(lacking)
    return is_in_no_file and has_as_many_new and new_columns.unread_in_training is not None


def _dropped_sites(logs: Logs, sites: Sequence[str]) -> str:
    absent = [site for site in sites if fold(site) not in logs.findings.available]
    return (
        f"its other sites are in the files, but not {some(absent)}." if 0 < len(absent) < len(sites) else ""
    )


def _blank_sites(logs: Logs, sites: Sequence[str], in_training: Account) -> str:
    read = {site: logs.counts.usable - logs.counts.missing[site] for site in sites}
    if max(read.values(), default=0) < _FEWEST_WAFERS:
        return ""
    usual = {site: in_training.wafers - in_training.missing.get(site, 0) for site in sites}
    enough = _USUALLY_MEASURED * max(usual.values())
    blank = [site for site in sites if not read[site] and usual[site] >= enough]
    return f"its other sites have readings, but {some(blank)} has none." if blank else ""
