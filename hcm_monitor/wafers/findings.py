"""What reading the files has shown, gathered from batches, files and workers."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import fold
from hcm_monitor.readers.clock import NEWEST_ROWS
from hcm_monitor.readers.names import MAX_COLUMNS

MAX_CATEGORIES = 2_000  # a column with more values is an id or free text


@dataclass(frozen=True)
class UnreadColumns:
    """Of one header. Where a column was renamed, its new name is among them."""

    unread: tuple[str, ...]
    lacking: tuple[str, ...]  # the measurements' columns that the header does not have
    has_results: bool  # it is metrology, or has some measurement's column


@dataclass
class Findings:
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
    # Of traces: the lots, or where wafers are joined by their own id, the wafers.
    lots_by_file: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    headers: dict[UnreadColumns, str] = field(default_factory=dict)  # each with the first file that has it
    has_values: dict[str, bool] = field(default_factory=dict)  # by file: any that the profile reads
    lost_results: Counter[str] = field(default_factory=Counter)  # by file: rows whose results cannot be used
    lost_checksum: Counter[str] = field(default_factory=Counter)  # by file: of those rows' ids and times
    newest_times: list[datetime] = field(default_factory=list)  # of the logs, in order
    newest_results: dict[str, datetime] = field(default_factory=dict)  # by file of metrology
    incomplete: list[str] = field(default_factory=list)  # files
    notes: list[str] = field(default_factory=list)

    def add_available(self, names: Iterable[str]) -> None:
        """Of several spellings the first in the alphabet stands, whatever the order of the files."""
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

    def add_site(self, name: str, position: tuple[float, float]) -> None:
        """Of several positions the lowest stands, whatever the order of the files."""
        known = self.sites.get(fold(name), position)
        self.sites[fold(name)] = min(position, known)

    def add_times(self, times: Iterable[datetime]) -> None:
        self.newest_times = sorted([*self.newest_times, *times])[-NEWEST_ROWS:]

    def add_values(self, file: str, has_any: bool) -> None:
        self.has_values[file] = self.has_values.get(file, False) or has_any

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
        for column, values in later.categories.items():
            self.add_categories(column, values)
        self.unreadable += later.unreadable
        for column, example in later.unreadable_examples.items():
            self.unreadable_examples.setdefault(column, example)
        self.logs_by_zone = later.logs_by_zone | self.logs_by_zone
        self.results_by_zone = later.results_by_zone | self.results_by_zone
        for file, lots in later.lots_by_file.items():
            self.lots_by_file[file] |= lots
        self.headers = later.headers | self.headers
        for file, has_any in later.has_values.items():
            self.add_values(file, has_any)
        for file, time in later.newest_results.items():
            self.add_result_time(file, time)
        self.lost_results += later.lost_results
        self.lost_checksum += later.lost_checksum
        self.add_times(later.newest_times)
        self.incomplete += later.incomplete
        self.notes += later.notes
