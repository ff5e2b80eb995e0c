"""What the two passes have found, and the account of it: what was read, what was used, and why not all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import Profile, fold
from hcm_monitor.readers.clock import EARLIEST_LIKELY, PLAUSIBLE
from hcm_monitor.readers.formats import SEARCHED_FOR
from hcm_monitor.readers.listing import Listing
from hcm_monitor.readers.names import gauge_columns, natural_order, origin_columns, some
from hcm_monitor.wafers.findings import Findings, WaferCounts
from hcm_monitor.wafers.table import NOT_AT_LAST_STEP, UNMATCHED
from hcm_monitor.wording import listed

MAX_UNREADABLE_NOTES = 5  # the other columns with unreadable cells share one note
_MOST_EXAMPLES = 3  # enough to show how the ids are written


@dataclass(frozen=True)
class Account:
    """The balance of logs and metrology together: rows_read = rows_used + the rows set aside."""

    files: list[str]
    rows_read: int
    rows_used: int
    set_aside: dict[str, int]  # rows, by reason
    wafers: int  # those with a problem included
    missing: dict[str, int]  # among logged wafers with no problem; complete columns are left out
    absent: list[str]  # columns that are in no file
    incomplete: list[str]  # files that were skipped
    metrology_matched: int  # wafers
    metrology_unmatched: int
    notes: list[str]
    waiting: int = 0  # wafers that have not reached the last step
    unread_columns: list[str] | None = None  # in the files and not in the profile; format 1 did not keep them


def build_account(
    profile: Profile, files: Sequence[str], listing: Listing, findings: Findings, counts: WaferCounts
) -> Account:
    absent = _absent_columns(profile, findings, counts) if counts.usable else []
    set_aside = dict(sorted((findings.set_aside + counts.set_aside).items()))
    gauges = gauge_columns(profile).values()
    with_gaps = [name for name, wafers in counts.missing.items() if wafers and name not in gauges]
    unread = {name for header in findings.headers for name in header.unread}
    unread |= counts.unread.keys() - findings.stray_points

    notes = list(dict.fromkeys(findings.notes))
    notes += file_notes(listing, findings).values()
    if absent:
        notes.append(absent_note(absent))
    told_apart = (UNMATCHED, NOT_AT_LAST_STEP)
    if reasons := [f"{reason} ({rows:,})" for reason, rows in set_aside.items() if reason not in told_apart]:
        notes.append(f"Rows set aside: {', '.join(reasons)}.")
    if counts.unmatched.height and UNMATCHED in set_aside:
        notes.append(unmatched_note(counts.unmatched, counts.matched, profile))
    notes += _unreadable_notes(findings)
    notes += _time_notes(profile, findings)

    return Account(
        files=[file for file in files if file not in findings.incomplete],
        rows_read=findings.rows_read,
        rows_used=counts.rows_used,
        set_aside=set_aside,
        wafers=counts.wafers,
        missing={name: counts.missing[name] for name in sorted(with_gaps, key=natural_order)},
        absent=absent,
        incomplete=findings.incomplete,
        metrology_matched=counts.matched,
        metrology_unmatched=counts.unmatched.height,
        notes=notes,
        waiting=counts.waiting.height,
        unread_columns=sorted(unread, key=natural_order),
    )


def _absent_columns(profile: Profile, findings: Findings, counts: WaferCounts) -> list[str]:
    needed = [*profile.columns.context, *profile.inputs, *origin_columns(profile)]
    if not counts.recalled_columns:
        needed = [*profile.columns.time_columns, *needed]
    present = findings.available.keys() | counts.recalled_columns
    return [name for name in dict.fromkeys(needed) if fold(name) not in present]


def absent_note(columns: Sequence[str]) -> str:
    return f"In no file, so taken as missing: {some(columns)}."


def file_notes(listing: Listing, findings: Findings) -> dict[str, str]:
    """Describe the files that gave nothing, by the kind of trouble."""
    notes = {}
    if findings.incomplete:
        files = ", ".join(findings.incomplete)
        notes["incomplete_file"] = f"Skipped as empty or still being written: {files}."
    if listing.passed_over:
        files = some_paths(listing.passed_over)
        notes["unread_file"] = f"Only {SEARCHED_FOR} files are read. Left unread: {files}."
    if listing.dead_links:
        notes["dead_link"] = f"These links lead nowhere: {some_paths(listing.dead_links)}."
    if listing.empty_patterns:
        notes["empty_pattern"] = f"No file matches {some_paths(listing.empty_patterns)}."
    if unused := [file for file, has_values in findings.has_values.items() if not has_values]:
        notes["unused_file"] = (
            "None of the profile's inputs or measurements has a value, perhaps after a rename, "
            f"in {some_paths(unused)}."
        )
    return notes


def some_paths(paths: Sequence[object]) -> str:
    """List the first few paths, never shortened, since it is the end of a path that tells."""
    return listed([as_utf8(str(path)) for path in paths], _MOST_EXAMPLES)


def some_wafers(wafers: pl.DataFrame, profile: Profile) -> str:
    """List the first few wafers in the alphabet."""
    ids = ["lot", "wafer"] if profile.columns.lot else ["wafer"]
    names = wafers.select(pl.concat_str(ids, separator=" ", ignore_nulls=True)).to_series()
    return some(names.sort().head(_MOST_EXAMPLES))


def unmatched_note(wafers: pl.DataFrame, matched: int, profile: Profile) -> str:
    note = f"Measured wafers with no log row: {wafers.height:,}, such as {some_wafers(wafers, profile)}."
    if wafers.height > matched:
        note += " Compare the ids' case and leading zeros."
    if profile.columns.lot and profile.columns.join != "wafer":
        note += " If lots split or are renamed, and wafer ids are unique, set `columns.join: wafer`."
    return note


def _unreadable_notes(findings: Findings) -> Iterator[str]:
    cells = findings.unreadable
    worst_first = sorted(cells, key=lambda name: (-cells[name], name))
    for name in worst_first[:MAX_UNREADABLE_NOTES]:
        example = findings.unreadable_examples[name]
        yield f"Unreadable cells in {name}, taken as missing: {cells[name]:,}, such as {example}."
    if others := worst_first[MAX_UNREADABLE_NOTES:]:
        yield f"There are unreadable cells in {some(others)} too."


def _time_notes(profile: Profile, findings: Findings) -> Iterator[str]:
    files = findings.logs_by_zone
    if len(files) > 1 and profile.files.time_zone is None:
        yield (
            f"Times have a zone in {files[True]} but not in {files[False]}; "
            "those without were taken as UTC. If they are local, set files.time_zone."
        )
    newest = max([*findings.newest_times, *findings.newest_results.values()], default=None)
    if newest and newest > datetime.now() + PLAUSIBLE:
        yield f"Times reach {newest:%Y-%m-%d}, years from now. Check the tool's clock and files.date_order."
    if newest and newest < EARLIEST_LIKELY and profile.files.time_format is None:
        yield (
            f"Times end on {newest:%Y-%m-%d}. If they are counted from another day, "
            "state it, as in `files: {time_format: seconds since 2000-01-01}`."
        )
