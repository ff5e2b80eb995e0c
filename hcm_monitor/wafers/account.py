"""What the two passes have found, and the account of it: what was read, what was used, and why not all."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto
from itertools import chain

import numpy as np
import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import Profile, fold
from hcm_monitor.readers.formats import SEARCHED_FOR
from hcm_monitor.readers.listing import Listing
from hcm_monitor.readers.names import MAX_COLUMNS, gauge_columns, natural_order, origin_columns
from hcm_monitor.readers.times import EARLIEST_LIKELY, NEWEST_ROWS, PLAUSIBLE
from hcm_monitor.wafers.table import ID_SCHEMA, IDS, KEY, NOT_AT_LAST_STEP, UNMATCHED
from hcm_monitor.wording import counted, listed, some

MAX_CATEGORIES = 2_000  # a column with more values is an id or free text
MAX_POINTS = 5_000_000  # of one wafer's scans; a scan of 300 mm at 0.2 mm has 1.8 million
WAITING = pl.Schema({**IDS, "since": ID_SCHEMA["time"]})  # wafers that have not reached the last step

MAX_UNREADABLE_NOTES = 5  # the other columns with unreadable cells share one note
_MOST_EXAMPLES = 3  # enough to show how the ids are written


@dataclass(frozen=True)
class UnreadColumns:
    """What one header has and lacks. Where a column was renamed, its new name is among the unread."""

    unread: tuple[str, ...]
    lacking: tuple[str, ...]  # the columns of measurements and maps that the header does not have
    has_results: bool  # it is metrology, or has some measurement's column


@dataclass
class Findings:
    """What the first pass saw, gathered from batches, files and workers."""

    rows_read: int = 0
    set_aside: Counter[str] = field(default_factory=Counter)  # rows, by reason
    # The columns that the table of wafers can have: from the folded name to its spelling.
    available: dict[str, str] = field(default_factory=dict)
    seen_names: set[str] = field(default_factory=set)  # headers and parameters, for suggestions
    signals: set[str] = field(default_factory=set)
    steps: set[str] = field(default_factory=set)
    sites: dict[str, tuple[float, float]] = field(default_factory=dict)  # x and y in mm, by folded name
    readings_at: Counter[tuple[float, float]] = field(default_factory=Counter)  # by position
    stray_points: set[str] = field(default_factory=set)  # the folded names of those that are of no site
    categories: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    unreadable: Counter[str] = field(default_factory=Counter)  # cells, by column
    unreadable_examples: dict[str, str] = field(default_factory=dict)
    # Under True the first file whose times have a time zone, and under False the first whose times have none.
    logs_by_zone: dict[bool, str] = field(default_factory=dict)
    results_by_zone: dict[bool, str] = field(default_factory=dict)
    points: Counter[str] = field(default_factory=Counter)  # of scans, by wafer
    # Of traces: the lots, or where wafers are joined by their own id, the wafers. Of scans: the wafers.
    lots_by_file: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    headers: dict[UnreadColumns, str] = field(default_factory=dict)  # each with the first file that has it
    has_values: dict[str, bool] = field(
        default_factory=lambda: defaultdict(bool)
    )  # by file: any that are read
    lost_results: Counter[str] = field(default_factory=Counter)  # by file: rows whose results cannot be used
    lost_checksum: Counter[str] = field(default_factory=Counter)  # by file: of those rows' ids and times
    newest_times: list[datetime] = field(default_factory=list)  # of the logs, in order
    newest_results: dict[str, datetime] = field(default_factory=dict)  # by file of metrology
    incomplete: list[str] = field(default_factory=list)  # files
    notes: list[str] = field(default_factory=list)

    def add_available(self, names: Iterable[str]) -> None:
        """Add columns. Of several spellings the first in the alphabet stands, whatever the files' order."""
        for name in map(str.strip, names):
            folded = fold(name)
            if name < self.available.setdefault(folded, name):
                self.available[folded] = name
        if len(self.available) > MAX_COLUMNS:
            raise HcmError(
                f"The logs give more than {MAX_COLUMNS:,} columns.",
                "Check that the step, site and parameter columns repeat from wafer to wafer.",
            )

    def add_categories(self, column: str, values: Iterable[str]) -> None:
        self.categories[column].update(values)
        if len(self.categories[column]) > MAX_CATEGORIES:
            raise HcmError(
                f"Column {column!r} has more than {MAX_CATEGORIES:,} different values.",
                "A context, step or class takes few values: leave it out, or group it under derived.",
            )

    def add_points(self, by_wafer: Mapping[str, int]) -> None:
        self.points.update(by_wafer)
        for wafer in by_wafer:
            if self.points[wafer] > MAX_POINTS:
                raise HcmError(
                    f"Wafer {some([wafer])} has more than {MAX_POINTS:,} points, which is the limit.",
                    "Check columns.lot and columns.wafer, or export the scans on a coarser grid.",
                )

    def add_site(self, name: str, position: tuple[float, float]) -> None:
        """Place a site. Of several positions the lowest stands, whatever the order of the files."""
        self.sites[fold(name)] = min(position, self.sites.get(fold(name), position))

    def add_times(self, times: Iterable[datetime]) -> None:
        self.newest_times = sorted([*self.newest_times, *times])[-NEWEST_ROWS:]

    def add_lost_results(self, file: str, rows: Sequence[tuple[object, ...]]) -> None:
        self.lost_results[file] += len(rows)
        self.lost_checksum[file] += sum(zlib.crc32(str(row).encode()) for row in rows)

    def add_result_time(self, file: str, time: datetime) -> None:
        self.newest_results[file] = max(time, self.newest_results.get(file, time))

    def merge(self, later: "Findings") -> None:
        self.rows_read += later.rows_read
        self.set_aside += later.set_aside
        self.add_available(later.available.values())
        self.seen_names |= later.seen_names
        self.signals |= later.signals
        self.steps |= later.steps
        for name, position in later.sites.items():
            self.add_site(name, position)
        self.readings_at += later.readings_at
        self.add_points(later.points)
        for column, values in later.categories.items():
            self.add_categories(column, values)
        self.unreadable += later.unreadable
        self.unreadable_examples = later.unreadable_examples | self.unreadable_examples
        self.logs_by_zone = later.logs_by_zone | self.logs_by_zone
        self.results_by_zone = later.results_by_zone | self.results_by_zone
        for file, lots in later.lots_by_file.items():
            self.lots_by_file[file] |= lots
        self.headers = later.headers | self.headers
        for file, has_any in later.has_values.items():
            self.has_values[file] |= has_any
        for file, time in later.newest_results.items():
            self.add_result_time(file, time)
        self.lost_results += later.lost_results
        self.lost_checksum += later.lost_checksum
        self.add_times(later.newest_times)
        self.incomplete += later.incomplete
        self.notes += later.notes


class OrderingWarning(StrEnum):
    """Why the order that the rules gave a wafer's rows may not be the true one."""

    TOO_EARLY = auto()  # a result precedes every pass
    UNORDERED = auto()  # one result has a time, and another has none
    CONFLICTING = auto()  # a result is out of spec, and another that may be later is not
    HIDDEN = auto()  # a new result is overruled by one dated after the line's present
    RESENT = auto()  # a pass came again with another time and the very same readings
    OUTDATED = auto()  # a pass that is new to the history precedes one that it has


@dataclass
class WaferCounts:
    """What became of the rows in the second pass."""

    rows_used: int = 0
    fresh_rows: int = 0  # that a history did not have, from any file
    set_aside: Counter[str] = field(default_factory=Counter)  # rows, by reason
    wafers: int = 0  # those with a problem included
    usable: int = 0  # logged wafers with no problem
    missing: Counter[str] = field(default_factory=Counter)  # usable wafers with no value, by column
    recalled_columns: set[str] = field(default_factory=set)  # folded: those that the history supplied
    matched: int = 0  # measured wafers that are in the logs
    unmatched: pl.DataFrame = field(default_factory=IDS.to_frame().clone)  # those that are not
    unmatched_results: list[pl.DataFrame] = field(default_factory=list)  # theirs, as `result_sums`
    warnings: list[pl.DataFrame] = field(default_factory=list)  # ids and `warning`
    missed_scans: list[pl.DataFrame] = field(default_factory=list)  # ids, and `why` a figure is missing
    without_batch: list[pl.DataFrame] = field(default_factory=list)  # ids, the `batch` and its `columns`
    unread: dict[str, str] = field(default_factory=dict)  # of long tables: folded names, each with a lot
    waiting: pl.DataFrame = field(default_factory=WAITING.to_frame().clone)

    def with_warning(self, warning: OrderingWarning) -> pl.DataFrame:
        """Give the ids of the wafers that have this warning."""
        if not self.warnings:
            return IDS.to_frame()
        return pl.concat(self.warnings).filter(warning=warning.value).select(KEY).unique()

    def merge(self, other: "WaferCounts") -> None:
        self.rows_used += other.rows_used
        self.fresh_rows += other.fresh_rows
        self.set_aside.update(other.set_aside)
        self.wafers += other.wafers
        self.usable += other.usable
        self.missing.update(other.missing)
        self.recalled_columns |= other.recalled_columns
        self.matched += other.matched
        self.unmatched = self.unmatched.vstack(other.unmatched)
        self.unmatched_results += other.unmatched_results
        self.warnings += other.warnings
        self.missed_scans += other.missed_scans
        self.without_batch += other.without_batch
        self.unread = other.unread | self.unread
        self.waiting = self.waiting.vstack(other.waiting)


def result_sums(wafers: pl.DataFrame, name: str, sites: Sequence[pl.Series]) -> pl.DataFrame:
    """Give each wafer's result of one measurement as a `sum`, by which it is told from another result."""
    if sites[0].dtype == pl.String:  # a class
        sites = [sites[0].map_elements(lambda label: zlib.crc32(label.encode()), pl.Int64)]
    values = np.column_stack([site.cast(pl.Float64).to_numpy() for site in sites])
    results = wafers.select(*KEY, measurement=pl.lit(name), sum=np.nansum(values, axis=1))
    return results.filter(~np.isnan(values).all(axis=1))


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
    details = [*gauge_columns(profile).values(), *chain(*map(profile.worst_site, profile.measurements))]
    with_gaps = [name for name, wafers in counts.missing.items() if wafers and name not in details]
    unread = {name for header in findings.headers for name in header.unread}
    unread |= counts.unread.keys() - findings.stray_points

    notes = list(dict.fromkeys(findings.notes))
    notes += file_notes(listing, findings).values()
    if absent:
        notes.append(absent_note(absent))
    told_apart = (UNMATCHED, NOT_AT_LAST_STEP)
    if reasons := [f"{reason} ({rows:,})" for reason, rows in set_aside.items() if reason not in told_apart]:
        notes.append(f"Rows not used: {', '.join(reasons)}.")
    if counts.unmatched.height and UNMATCHED in set_aside:
        notes.append(unmatched_note(counts.unmatched, counts, profile))
    notes += scan_notes(counts, profile)
    notes += batch_notes(counts, profile)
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
    needed = [*profile.columns.context, *profile.columns.batch, *profile.inputs, *origin_columns(profile)]
    if not counts.recalled_columns:
        needed = [*profile.columns.time_columns, *needed]
    present = findings.available.keys() | counts.recalled_columns
    return [name for name in dict.fromkeys(needed) if fold(name) not in present]


def absent_note(columns: Sequence[str]) -> str:
    return f"These columns are in none of the files, so their values are missing: {some(columns)}."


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


def unmatched_note(wafers: pl.DataFrame, counts: WaferCounts, profile: Profile) -> str:
    note = f"Measured wafers with no log row: {wafers.height:,}, such as {some_wafers(wafers, profile)}."
    if wafers.join(counts.waiting, profile.columns.identity, how="anti").is_empty():
        return f"{note} Their earlier steps are logged, but the row of their last step has not come."
    if wafers.height > counts.matched:
        note += " Compare the ids' case and leading zeros."
    if profile.columns.lot and profile.columns.join != "wafer":
        note += " If lots split or are renamed, and wafer ids are unique, set `columns.join: wafer`."
    return note


def scan_notes(counts: WaferCounts, profile: Profile) -> Iterator[str]:
    """Name the wafers whose last scan lacks a figure."""
    for why, wafers in _grouped(counts.missed_scans, "why"):
        yield f"For {counted_wafers(wafers, profile)}, the last scan {why}"


def batch_notes(counts: WaferCounts, profile: Profile) -> Iterator[str]:
    """Name the lots and runs that a table has no row for."""
    for columns, wafers in _grouped(counts.without_batch, "columns"):
        batches = some(wafers["batch"].unique().sort())
        yield (
            f"The table with {columns} has no row, or no single one, for {batches}. "
            f"So those inputs are missing for {counted_wafers(wafers, profile)}. Check that table's export."
        )


def _grouped(tables: list[pl.DataFrame], by: str) -> list[tuple[str, pl.DataFrame]]:
    groups = pl.concat(tables).sort(by).partition_by(by) if tables else []
    return [(group[by][0], group) for group in groups]


def counted_wafers(wafers: pl.DataFrame, profile: Profile) -> str:
    return f"{counted(wafers.height, 'wafer')}, such as {some_wafers(wafers, profile)}"


def _unreadable_notes(findings: Findings) -> Iterator[str]:
    cells = findings.unreadable
    worst_first = sorted(cells, key=lambda name: (-cells[name], name))
    for name in worst_first[:MAX_UNREADABLE_NOTES]:
        example = findings.unreadable_examples[name]
        yield f"Unreadable cells in {name}, treated as missing: {cells[name]:,}, such as {example}."
    if others := worst_first[MAX_UNREADABLE_NOTES:]:
        yield f"There are unreadable cells in {some(others)} too."


def _time_notes(profile: Profile, findings: Findings) -> Iterator[str]:
    files = findings.logs_by_zone
    if len(files) > 1 and profile.files.time_zone is None:
        yield (
            f"Times have a time zone in {files[True]} but not in {files[False]}. "
            "Those without were taken as UTC. If they are local, set files.time_zone in the profile."
        )
    newest = max([*findings.newest_times, *findings.newest_results.values()], default=None)
    if newest and newest > datetime.now() + PLAUSIBLE:
        yield f"Times reach {newest:%Y-%m-%d}, years from now. Check the tool's clock and files.date_order."
    if newest and newest < EARLIEST_LIKELY and profile.files.time_format is None:
        yield (
            f"Times end on {newest:%Y-%m-%d}. If they are counted from another day, "
            "say so in the profile, as in `files: {time_format: seconds since 2000-01-01}`."
        )
