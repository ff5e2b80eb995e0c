"""What reading the files has shown, gathered from batches, files and workers."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.files.raw import MAX_COLUMNS
from hcm_monitor.profile import fold

MAX_CATEGORIES = 2_000


@dataclass
class Findings:
    rows_read: int = 0
    set_aside: Counter[str] = field(default_factory=Counter)
    names: dict[str, str] = field(
        default_factory=dict
    )  # folded to spelled: the wafer table's possible columns
    others: set[str] = field(default_factory=set)  # headers, for suggestions
    signals: set[str] = field(default_factory=set)
    steps: set[str] = field(default_factory=set)
    sites: dict[str, tuple[float, float]] = field(default_factory=dict)
    categories: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    unreadable: Counter[str] = field(default_factory=Counter)  # cells, by column
    examples: dict[str, str] = field(default_factory=dict)
    zoned: dict[bool, str] = field(default_factory=dict)  # a file of each kind
    lots_by_file: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    incomplete: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def offer(self, names: Iterable[str]) -> None:
        for name in map(str.strip, names):
            self.names[fold(name)] = min(name, self.names.get(fold(name), name))
        if len(self.names) > MAX_COLUMNS:
            raise HcmError(
                f"The logs give more than {MAX_COLUMNS:,} columns.",
                "Check that the step, site and parameter columns repeat from wafer to wafer.",
            )

    def count_categories(self, column: str, values: Iterable[str]) -> None:
        self.categories[column].update(values)
        if len(self.categories[column]) > MAX_CATEGORIES:
            raise HcmError(
                f"Column {column!r} has more than {MAX_CATEGORIES:,} different values.",
                "A context, step or class takes few values: leave it out, or group it under derived.",
            )

    def locate(self, name: str, place: tuple[float, float]) -> None:
        self.sites[fold(name)] = min(place, self.sites.get(fold(name), place))

    def absorb(self, other: "Findings") -> None:
        self.rows_read += other.rows_read
        self.set_aside += other.set_aside
        self.offer(other.names.values())
        self.others |= other.others
        self.signals |= other.signals
        self.steps |= other.steps
        for name, place in other.sites.items():
            self.locate(name, place)
        for column, values in other.categories.items():
            self.count_categories(column, values)
        self.unreadable += other.unreadable
        self.examples = other.examples | self.examples
        self.zoned = other.zoned | self.zoned
        for file, lots in other.lots_by_file.items():
            self.lots_by_file[file] |= lots
        self.incomplete += other.incomplete
        self.notes += other.notes
