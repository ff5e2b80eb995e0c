"""One file's cells to labels, numbers and times, keeping count of those that cannot be read."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import Literal

import polars as pl

from hcm_monitor.errors import HcmError, SettingError
from hcm_monitor.profile import Derived, Limits
from hcm_monitor.readers.cells import (
    EXCEL_DAY_ZERO,
    NO_READING,
    STATUS,
    NumberReader,
    Parsed,
    as_text,
    group_names,
    to_labels,
    without_sentinels,
)
from hcm_monitor.readers.names import ColumnRoles
from hcm_monitor.readers.raw import RawTable
from hcm_monitor.readers.times import FIRST_YEAR, LAST_YEAR, TimeReader, only_plausible
from hcm_monitor.wafers.account import Findings
from hcm_monitor.wording import MAX_QUOTED

_WORDS = r"^\D+$|^\p{L}{2,}[ _]\p{L}{2,}[^:]*$"  # no digit, or a sentence with one
_TIME_OF_DAY = r"^\d\d?:\d\d[^/-]{0,11}$"
_CLOCK_CHANGE = timedelta(hours=1)


class CellReader:
    """Types a batch's cells, given their column's name, and reports to `findings`."""

    def __init__(
        self, table: RawTable, file_name: str, *, roles: ColumnRoles, scoring: bool, findings: Findings
    ) -> None:
        self.roles = roles
        self.findings = findings
        self._file_name = file_name
        self._scoring = scoring
        self._encodings = table.encodings
        self._settings = roles.profile.files
        self._number_reader = NumberReader(
            self._settings.decimal, text_file=table.format == "text", known_to_be_numbers=True
        )
        self._time_reader = TimeReader(self._settings)
        self._readable = Counter[str]()  # cells, by column
        self._unreadable = set[str]()  # columns
        self._misread = Counter[str]()  # the unreadable cells that are no status
        self._first_misread: dict[str, str] = {}

    @property
    def has_inferred(self) -> bool:
        """Whether some cells have decided how others are read: by a decimal mark, or an order of dates."""
        marks = set(self._number_reader.marks.values()) - {self._settings.decimal}
        return bool(marks) or self._time_reader.date_order != self._settings.date_order

    @property
    def has_converted_zones(self) -> bool:
        """Whether `times` has moved any time to the profile's zone."""
        return self._time_reader.saw_zone and bool(self._settings.time_zone)

    def labels(self, cells: pl.Series, name: str) -> pl.Series:
        labels = to_labels(cells, name)
        self.check_encoding(labels)
        return labels

    def categories(self, cells: pl.Series, name: str) -> pl.Series:
        """Read the labels of a column that should take few values."""
        labels = self.labels(cells, name)
        if not self._scoring:
            self.findings.add_categories(name.strip(), labels.drop_nulls().unique())
        return labels

    def numbers(self, cells: pl.Series, name: str) -> pl.Series:
        return self._counted(self._number_reader.read_one(cells, name), name)

    def numbers_together(self, columns: Mapping[str, pl.Series]) -> dict[str, pl.Series]:
        """Read several columns, of which one's decimal mark can decide another's."""
        to_parse = {name: cells for name, cells in columns.items() if not isinstance(cells.dtype, pl.Float64)}
        parsed = self._number_reader.read(to_parse)
        for name in columns.keys() - to_parse.keys():
            self._readable[name] += columns[name].count()
        return {**columns, **{name: self._counted(column, name) for name, column in parsed.items()}}

    def without_sentinels(self, numbers: pl.Series, name: str) -> pl.Series:
        return without_sentinels(numbers, self.roles.sentinels(name))

    def times(self, cells: pl.Series, name: str) -> pl.Series:
        """Read times as the line's clocks show them."""
        return self._counted(only_plausible(self._time_reader.read(cells, name), cells), name)

    def times_in_utc(self, cells: pl.Series, name: str) -> pl.Series:
        """Read times, of which those with a zone go to UTC."""
        return self._counted(self._parse_in_utc(cells, name), name)

    def fold_column(self, cells: pl.Series, name: str, times: pl.Series) -> dict[str, pl.Series]:
        """Tell the two runs of the hour that comes twice when the clocks go back, as Python's `fold` does.

        True is the second, false the first, and null where the file does not say. Few files need the column.
        """
        zone = self._settings.time_zone
        if not (zone and self._time_reader.saw_zone):
            return {}
        first = to_utc(times, zone, "earliest")
        second = to_utc(times, zone, "latest")
        if not (first != second).any():
            return {}
        written = self._parse_in_utc(cells, name).values
        is_first = written == first
        is_second = written == second
        return {"fold": is_second.set(is_first == is_second, None)}

    def _parse_in_utc(self, cells: pl.Series, name: str) -> Parsed:
        reader = TimeReader(self._settings.model_copy(update={"time_zone": None}))
        reader.date_order = self._time_reader.date_order
        parsed = reader.read(cells, name)
        self._time_reader.date_order = reader.date_order
        return parsed

    def derived(self, cells: pl.Series, name: str, rule: Derived) -> pl.Series:
        if not rule.groups:
            return cells
        numbers = None
        if any(isinstance(group, Limits) for group in rule.groups.values()):
            numbers = self.without_sentinels(self.numbers(cells, name), name)
            if cells.dtype == pl.Float32:  # so that a value on a group's limit is rounded as the limit is
                numbers = numbers.cast(pl.Float32)
        return group_names(rule, to_labels(cells, name), numbers)

    def check_encoding(self, text: pl.Series) -> None:
        """Refuse text that is not ASCII in a file whose encoding is uncertain."""
        encodings = self._encodings
        if len(encodings) <= 1:
            return
        foreign = text.filter(text.str.contains(r"[^\x00-\x7f]"))
        if len(foreign):
            raise SettingError(
                f"The file is not UTF-8, and {foreign[0]!r} reads differently in {' and '.join(encodings)}.",
                f"Save it as UTF-8, or put it in the profile, as in `files: {{encoding: {encodings[-1]}}}`.",
            )

    def unreadable_cells(self, columns: Mapping[str, pl.Series]) -> list[pl.Series]:
        """Give a mask of the unreadable cells for each of these columns that has had any. Read them first."""
        masks = []
        for name, cells in columns.items():
            if name in self._unreadable:
                is_null = self._number_reader.read_one(cells, name).values.is_null()
                masks.append(is_null & ~as_text(cells, name).str.contains(NO_READING).fill_null(True))
        return masks

    def finish(self, time_columns: Collection[str | None]) -> None:
        """Report whether the times had zones, and refuse a column that was mostly unreadable."""
        files = self.findings.results_by_zone if self.roles.metrology else self.findings.logs_by_zone
        if self._time_reader.saw_zone:
            files.setdefault(True, self._file_name)
        if self._time_reader.saw_no_zone:
            files.setdefault(False, self._file_name)
        for name, example in self._first_misread.items():
            if self._misread[name] <= self._readable[name]:
                continue
            if name in time_columns:
                raise SettingError(
                    f"Column {name!r} holds text like {example!r}, "
                    f"which is not a known time between {FIRST_YEAR} and {LAST_YEAR}.",
                    _time_remedy(example),
                )
            remedy = "Remove units and signs from its cells"
            raise HcmError(
                f"Column {name!r} should hold numbers, but mostly has text like {example!r}.",
                f"{remedy}." if self._scoring else f"{remedy}, or list it under columns.context.",
            )

    def _counted(self, parsed: Parsed, name: str) -> pl.Series:
        """Count the readable and the unreadable cells, and give the values."""
        self._readable[name] += parsed.values.count()
        unreadable = parsed.unreadable
        if len(unreadable):
            self._unreadable.add(name)
            self.findings.unreadable[name.strip()] += len(unreadable)
            example = f"{unreadable[0][:MAX_QUOTED]!r} in {self._file_name}"
            self.findings.unreadable_examples.setdefault(name.strip(), example)
            # A status says that there is no reading, so it does not suggest that the column is misread.
            is_status = unreadable.str.contains(STATUS)
            if self._scoring:  # training has shown that the column holds readings
                is_status |= unreadable.str.contains(_WORDS)
            if len(misread := unreadable.filter(~is_status)):
                self._misread[name] += len(misread)
                self._first_misread.setdefault(name, misread[0][:MAX_QUOTED])
        return parsed.values


def _time_remedy(example: str) -> str:
    if re.search(f"{EXCEL_DAY_ZERO}|{_TIME_OF_DAY}", example):
        return "If the date has a column of its own, train with `columns: {time: [DATE, TIME]}`."
    if not example.isascii():
        return "Export it as in 2026-03-14 14:30, or state its files.time_format in the profile."
    return "State its format in the profile, as in `files: {time_format: '%d/%m/%Y %H:%M'}`."


def to_utc(local: pl.Series, zone: str, ambiguous: Literal["earliest", "latest"]) -> pl.Series:
    """Convert local times. One that never existed comes from a clock that was not put forward, or not yet."""

    def converted(times: pl.Series) -> pl.Series:
        zoned = times.dt.replace_time_zone(zone, ambiguous=ambiguous, non_existent="null")
        return zoned.dt.convert_time_zone("UTC").dt.replace_time_zone(None)

    found = converted(local)
    if found.null_count() == local.null_count():
        return found
    moved = local + _CLOCK_CHANGE
    return found.fill_null(converted(moved if ambiguous == "latest" else moved.dt.truncate("1h")))
