"""Checks that the profile still fits the files: columns and sites that are gone or renamed, and specs."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from hcm_monitor.alerts.observations import ALIKE, MOST_RENAMES, Observations
from hcm_monitor.alerts.records import Alert
from hcm_monitor.profile import fold
from hcm_monitor.readers.names import natural_order, nearest_sites, split_name
from hcm_monitor.table.columns import RESULT_RUN, columns_of, context_columns
from hcm_monitor.table.limits import deciding_column, left_without_spec
from hcm_monitor.wafers.account import absent_note
from hcm_monitor.wording import some

KINDS = ("absent_column", "absent_measurement", "missing_spec", "unused_spec")
_FEWEST_WAFERS = 5  # from which a blank site is no accident
_USUALLY_MEASURED = 0.8  # of the wafers that had the measurement's most complete site in training


def absent_columns(seen: Observations) -> Iterator[Alert]:
    """Name the columns that the model needs, and that are in none of the files."""
    account = seen.logs.account
    if account.absent:
        advice = seen.new_columns.advice(account.absent, account.unread_columns or [])
        lots = seen.scored["lot"].drop_nulls().unique(maintain_order=True).to_list()
        yield Alert(
            "absent_column", absent_note(account.absent) + advice, subjects=list(account.absent), lots=lots
        )


def absent_measurements(seen: Observations) -> Iterator[Alert]:
    """Name each measurement whose sites the files seem to lack or to have renamed."""
    profile = seen.logs.profile
    for map_name, settings in profile.maps.items():
        if (names := profile.measurements_of(map_name)) and (text := _renamed_points(settings.columns, seen)):
            yield Alert(
                "absent_measurement",
                f"Results for {some(names)} may have been missed: {text}",
                subjects=names[:1],
            )
    for name, measurement in profile.measurements.items():
        if measurement.map:
            continue
        for sign in (_unknown_labels, _renamed_sites, _dropped_sites, _blank_sites, _unknown_sites):
            if text := sign(measurement.columns, seen):
                text = f"Results for {name} may have been missed: {text}"
                yield Alert("absent_measurement", text, subjects=[name])
                break


def has_new_results(alert: Alert, seen: Observations) -> bool:
    (name,) = alert.subjects
    if name not in seen.profile.measurements:
        return True
    return seen.run in seen.measured.filter(columns_of(seen.profile, name).is_measured)[RESULT_RUN]


def _in_no_file(sites: Sequence[str], seen: Observations) -> list[str]:
    return [site for site in sites if fold(site) not in seen.logs.findings.available]


def _unknown_labels(sites: Sequence[str], seen: Observations) -> str:
    """Look for rows of long tables that seem to be this measurement's, at a new site or under a new name."""
    columns = seen.new_columns
    unread = seen.logs.counts.unread
    absent = _in_no_file(sites, seen)
    if not unread or not sites or (not absent and columns.unread_in_training is None):
        return ""
    seen_before = nearest_sites(unread, columns.old, seen.logs.profile.long.max_offset or 0)
    new = sorted(set(columns.among(list(unread))) - seen_before.keys(), key=natural_order)
    stems = "|".join({re.escape(_stem(fold(site), is_alone=len(sites) == 1)) for site in sites})
    alike = [name for name in new if re.search(rf"(?<![^\W\d_])({stems})(?![^\W\d_])", name)]  # as a word
    alike = alike or list(filter(None, (columns.likeliest(site, new) for site in absent[:MOST_RENAMES])))
    if not alike:
        return ""
    text = f"the model has no {some(dict.fromkeys(alike))}, as read in lot {unread[alike[0]]}."
    if split_name(alike[0]):
        return f"{text} If the gauge's grid has moved, raise long.max_offset and run `calibrate --profile`."
    return text + columns.advice(absent, alike)


def _stem(site: str, is_alone: bool) -> str:
    """Give a column's name without its site, as `thk` of `thk_left` or `thk12`."""
    if placed := split_name(site):
        return placed[0].removesuffix("_")
    return site if is_alone else re.sub(r"(?<=.)(_[^_]*|\d+)$", "", site)


def _renamed_sites(sites: Sequence[str], seen: Observations) -> str:
    """Look for a file that lacks sites and has new columns in their place. Lacking them alone is no fault."""
    columns = seen.new_columns
    for header, file in seen.logs.findings.headers.items():
        lacking = [site for site in sites if site in header.lacking]
        if not lacking:
            continue
        new = columns.among(header.unread)
        if header.has_results:
            is_replaced = _in_no_file(lacking, seen) == lacking and len(new) >= len(lacking)
            is_renamed = any(columns.likeliest(site, new) for site in lacking)
            is_renamed |= is_replaced and columns.unread_in_training is not None
        else:  # a sensor's name may well hold a measurement's, as incoming_bow does
            is_renamed = any(fold(other).startswith(fold(site)) for site in lacking for other in new)
        if is_renamed:
            return f"{file} has no {some(lacking)}, but has {some(new)}." + columns.advice(lacking, new)
    return ""


def _renamed_points(names: Sequence[str], seen: Observations) -> str:
    """Look for a file that has only some of a map's columns, and new ones in their place."""
    columns = seen.new_columns
    of_maps = set(map(fold, seen.logs.profile.point_columns()))
    for header, file in seen.logs.findings.headers.items():
        lacking = [name for name in names if name in header.lacking]
        new = [name for name in columns.among(header.unread) if fold(name) not in of_maps]
        if new and 0 < len(lacking) < len(names):
            return f"{file} has no {some(lacking)}, but has {some(new)}." + columns.advice(lacking, new)
    return ""


def _dropped_sites(sites: Sequence[str], seen: Observations) -> str:
    absent = _in_no_file(sites, seen)
    if 0 < len(absent) < len(sites):
        return f"its other sites are in the files, but not {some(absent)}."
    return ""


def _blank_sites(sites: Sequence[str], seen: Observations) -> str:
    counts = seen.logs.counts
    read = {site: counts.usable - counts.missing[site] for site in sites}
    if max(read.values(), default=0) < _FEWEST_WAFERS:
        return ""
    training = seen.model.saved.training.logs
    usual = {site: training.wafers - training.missing.get(site, 0) for site in sites}
    enough = _USUALLY_MEASURED * max(usual.values())
    blank = [site for site in sites if not read[site] and usual[site] >= enough]
    return f"its other sites have readings, but {some(blank)} has none." if blank else ""


def _unknown_sites(sites: Sequence[str], seen: Observations) -> str:
    """Look for new columns of a wide table that differ from these in their numbers alone."""
    columns = seen.new_columns
    if columns.unread_in_training is None:
        return ""
    forms = {_without_numbers(site) for site in sites}
    for header, file in seen.logs.findings.headers.items():
        if alike := [name for name in columns.among(header.unread) if _without_numbers(name) in forms]:
            return f"the model has no {some(alike)}, which {file} has. To use a new site, train again."
    return ""


def _without_numbers(name: str) -> str:
    return re.sub(r"-?\d[\d.]*", "0", fold(name))


def missing_specs(seen: Observations) -> Iterator[Alert]:
    """Name the recent context values that a spec leaves out. No answer can stand for a spec."""
    profile = seen.profile
    if not any(measurement.by_context for measurement in profile.measurements.values()):
        return
    contexts = seen.lot_means.select(context_columns(profile).values()).unique()
    names: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for name in profile.measurements:
        for by, rows in left_without_spec(contexts, profile, name).items():
            if rows.any():
                values = contexts[deciding_column(by, profile)].filter(rows).fill_null("")
                names[by, tuple(values.unique().sort())].append(name)
    for (by, own), subjects in names.items():
        text = (
            f"No spec of {some(subjects)} covers {by} {some([value or '(none)' for value in own])}, "
            "so those wafers were not checked. Add their limits or a default to the spec in the profile "
            "(`{}` means no limits). Then run `calibrate --profile`."
        )
        yield Alert("missing_spec", text, "blind_spot", subjects=subjects, column=by, values=list(own))


def unused_specs(seen: Observations) -> Iterator[Alert]:
    """Name a limit that is set for a value which no wafer has, while some go without one of their own.

    It may be for a product still to come, so it counts only if it looks misspelt or leaves wafers unchecked.
    """
    for name, measurement in seen.profile.measurements.items():
        for key, setting in measurement.by_context.items():
            column = deciding_column(setting.by, seen.profile)
            recent = set(seen.lot_means[column].drop_nulls().unique())
            unused = sorted(set(setting.values) - recent - set(seen.trained_on[column].unique()))
            without = sorted(recent - set(setting.values))
            if setting.default is not None:
                spellings = [fold(value) for value in without]
                unused = [each for each in unused if get_close_matches(fold(each), spellings, cutoff=ALIKE)]
            if unused and without:
                text = (
                    f"The {key} of {name} is set for {setting.by} {some(unused)}, which no wafer has, "
                    f"and not for {some(without)}. Check the spelling, and run `calibrate --profile`."
                )
                yield Alert("unused_spec", text)
