"""Tell whether a sample's columns hold numbers, times or text, and which numbers mean "no reading"."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import FileSettings, fold
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.readers.cells import NumberReader, to_labels, without_sentinels
from hcm_monitor.readers.times import TimeReader, only_plausible
from hcm_monitor.wafers.rows import FILE_NAME

_DATE = r"\d{1,4}[-/. 年년]+\w+[-/. ,月월]+\d{1,4}|\w{3}[- ]\d+[-, ]+\d{4}|^\d{8}T"

LONE_CLOCK = "a duration, or a time of day that goes with no date"
UNREADABLE = "unreadable as it stands"
_EPOCH_FROM = 1e9  # seconds since 1970 reached this in 2001; no duration does

_NEGATIVE = (-999999, -99999, -32768, -9999, -999.99, -999.9, -999, -99)
_POSITIVE = (999, 999.9, 9999, 32767, 65535, 99999, 999999)
CUSTOMARY = _NEGATIVE + _POSITIVE
SAME_VALUE = 1e-3  # allows for a column stored as float32
FAR_SPREADS = 3  # a sentinel is more than this many interquartile ranges from every reading
SHARED_BELOW = -99  # the other sentinels could well be readings in some column

# Any other value is only suggested, if it recurs exactly and far from readings that vary.
MIN_RECURRENCES = 3
MIN_RECURRING_SHARE = 0.01
MIN_DISTINCT_READINGS = 4


@dataclass(eq=False)
class Sample:
    """Rows of the files that make up one table. `classify_columns` fills `numbers`, `times` and `text`."""

    cells: dict[str, pl.Series]
    text_file: bool
    rows_by_file: list[tuple[str, int]] = field(default_factory=list)  # in the order of the rows
    sources: list[Path | pl.DataFrame] = field(default_factory=list)
    numbers: dict[str, pl.Series] = field(default_factory=dict)
    times: dict[str, pl.Series] = field(default_factory=dict)
    text: list[str] = field(default_factory=list)
    unusable: dict[str, str] = field(default_factory=dict)  # column to reason
    errors: dict[str, HcmError] = field(default_factory=dict)  # the reader's, by unusable column
    time_of_day: dict[str, str] = field(default_factory=dict)  # by the date's column, which holds both
    settings: dict[str, str] = field(default_factory=dict)  # for the profile's `files`
    _labels: dict[str, pl.Series] = field(default_factory=dict)  # kept, since ids are asked for many times

    def __len__(self) -> int:
        return len(self.cells[FILE_NAME])

    def names(self) -> list[str]:
        return [name for name in self.cells if name != FILE_NAME and name not in self.unusable]

    def file_of(self, row: int = 0) -> str:
        ends = accumulate(rows for _, rows in self.rows_by_file)
        return next(file for (file, _), end in zip(self.rows_by_file, ends, strict=True) if row < end)

    def forget(self, name: str) -> None:
        del self.cells[name]
        self.numbers.pop(name, None)
        self.unusable.pop(name, None)
        self.errors.pop(name, None)
        self.text = [other for other in self.text if other != name]

    def spelled(self, name: str) -> str:
        """Give a column's name as this table has it, since tables may differ in case."""
        return next(own for own in self.cells if fold(own) == fold(name))

    def labels(self, name: str) -> pl.Series:
        if name not in self._labels:
            self._labels[name] = to_labels(self.cells[name], name)
        return self._labels[name]

    def count_distinct(self, *names: str) -> int:
        """Count the different combinations that the columns take, blanks apart."""
        frame = pl.DataFrame({str(position): self.labels(name) for position, name in enumerate(names)})
        return frame.drop_nulls().n_unique()

    def count_changes(self, name: str) -> int:
        """Count the runs of equal values in a column."""
        return self.labels(name).rle_id().n_unique()


def is_unnamed(name: str) -> bool:
    return re.fullmatch(r"\(column \d+\)", name) is not None


def classify_columns(sample: Sample) -> None:
    """Put each column under the sample's numbers, times, text or unusable columns."""
    reader = NumberReader(None, text_file=sample.text_file)
    failed = [name for name in sample.names() if _classify(sample, name, reader)]
    for name in failed:  # again, because a later column's decimal mark may have settled this one's
        if reason := _classify(sample, name, reader):
            sample.unusable[name] = reason
    if set(reader.marks.values()) == {","}:
        sample.settings["decimal"] = ","

    for name, numbers in list(sample.numbers.items()):
        may_be_time = vocabulary.EPOCH_TIME.fits(name) or is_unnamed(
            name
        )  # as `saw_time` may count from 1970
        with suppress(HcmError):
            if (
                may_be_time
                and numbers.count()
                and (numbers >= _EPOCH_FROM).all()
                and _take_times(sample, name)
            ):
                del sample.numbers[name]
    for name in list(filter(is_unnamed, sample.numbers)):
        del sample.numbers[name]
        sample.unusable[name] = "numbers with no name, which an input needs"


def _classify(sample: Sample, name: str, reader: NumberReader) -> str | None:
    """Put the column under numbers, times or text; or else say why not."""
    cells = sample.cells[name]
    sample.errors.pop(name, None)
    if cells.dtype == pl.Time:
        return LONE_CLOCK
    try:
        if cells.dtype in (pl.Datetime, pl.Date):
            return None if _take_times(sample, name) else "no plausible times"
        parsed = reader.read_one(cells, name)
        if len(parsed.unreadable) > parsed.values.count():
            may_be_dates = int(parsed.unreadable.str.contains(_DATE).sum()) >= len(parsed.unreadable) / 2
            if not (may_be_dates and _take_times(sample, name)):
                sample.text.append(name)
        elif not (vocabulary.TIME_AS_NUMBER.fits(name) and _take_counted_times(sample, name, parsed.values)):
            sample.numbers[name] = without_sentinels(parsed.values)
    except HcmError as error:
        sample.errors[name] = error
        return UNREADABLE
    return None


def _take_counted_times(sample: Sample, name: str, numbers: pl.Series) -> bool:
    try:
        return _take_times(sample, name)
    except HcmError:
        if (numbers >= _EPOCH_FROM).all():
            raise
        return False  # seconds since the start, which are plain numbers


def _take_times(sample: Sample, name: str) -> bool:
    """Put the column under times if most of its cells are, and say whether it did."""
    reader = TimeReader(FileSettings())
    parsed = only_plausible(reader.read(sample.cells[name], name), sample.cells[name])
    if parsed.values.count() <= len(parsed.unreadable):
        return False
    sample.times[name] = parsed.values
    if reader.date_order:  # tomorrow's file alone may not show it
        sample.settings["date_order"] = reader.date_order
    return True


@dataclass(frozen=True)
class Placeholder:
    """Values that recur far from a column's readings, and so may mean that there is none."""

    values: list[float]
    share: float  # of the column's cells that are filled
    usual: float  # the median of the others


def find_sentinels(numbers: Mapping[str, pl.Series]) -> dict[str, list[float]]:
    """Draft the profile's `missing`. A sentinel goes under "*" if no column could have it as a reading."""
    by_column = {}
    plausible_somewhere: set[float] = set()
    for name, column in numbers.items():
        by_column[name], plausible = _judge_column(column.drop_nulls().to_numpy())
        plausible_somewhere.update(plausible)

    found = {sentinel for sentinels in by_column.values() for sentinel in sentinels}
    shared = sorted(sentinel for sentinel in found - plausible_somewhere if sentinel < SHARED_BELOW)
    missing = {"*": shared}
    for name, sentinels in by_column.items():
        if sentinels:
            missing[name] = [sentinel for sentinel in sentinels if sentinel not in shared]
    return {name: sentinels for name, sentinels in missing.items() if sentinels}


def find_placeholders(
    numbers: Mapping[str, pl.Series], missing: Mapping[str, list[float]]
) -> dict[str, Placeholder]:
    """Find each column's placeholders, apart from what is in `missing` already."""
    found = {}
    for name, column in numbers.items():
        filled = column.drop_nulls().to_numpy()
        values = filled
        for sentinel in (*missing.get("*", []), *missing.get(name, [])):
            values = values[np.abs(values - sentinel) >= SAME_VALUE]
        if recurring := _recurring_far_values(values):
            is_placeholder = np.isin(values, recurring)
            usual = float(np.median(values[~is_placeholder]))
            found[name] = Placeholder(recurring, share=is_placeholder.sum() / len(filled), usual=usual)
    return found


def _recurring_far_values(values: NDArray[np.float64]) -> list[float]:
    """The spread is that of the distinct values, so it holds however many cells are placeholders."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= MIN_DISTINCT_READINGS:
        return []
    lower_quartile, upper_quartile = np.percentile(distinct, [25, 75])
    far = FAR_SPREADS * (upper_quartile - lower_quartile)
    is_outside = (distinct < lower_quartile - far) | (distinct > upper_quartile + far)
    recurs = counts >= max(MIN_RECURRENCES, MIN_RECURRING_SHARE * len(values))
    readings = distinct[~(is_outside & recurs)]
    # Among the readings of a rare product, a value has neighbours.
    return [
        float(value) for value in distinct[is_outside & recurs] if np.abs(readings - value).min() > far / 2
    ]


def _judge_column(values: NDArray[np.float64]) -> tuple[list[float], list[float]]:
    """Find the customary values that occur far from the readings, and those that could be readings."""
    lowest, highest = values.min(initial=np.inf), values.max(initial=-np.inf)
    in_range = [value for value in CUSTOMARY if lowest - 1 < value < highest + 1]
    if not in_range:
        return [], []
    occurs = {value: np.abs(values - value) < SAME_VALUE for value in in_range}
    readings = values[~np.any(list(occurs.values()), axis=0)]
    if not len(readings):
        return [], []

    upper_quartile, lower_quartile = np.percentile(readings, [75, 25])
    far = FAR_SPREADS * (upper_quartile - lower_quartile)
    sentinels = []
    plausible = []
    for value in in_range:
        distance = max(readings.min() - value, value - readings.max())  # negative among the readings
        if distance <= far:
            plausible.append(value)
        elif occurs[value].any():
            sentinels.append(value)
    return sentinels, plausible
