"""A first look at files that have no profile yet: some rows of each table.

Which encoding to draft for text files whose bytes fit several.

A column of dates and a column of times of day that make one time.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import FileSettings, fold
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.column_types import LONE_CLOCK, Sample, classify_columns, is_unnamed
from hcm_monitor.readers.formats import naming_file_in_errors, open_table
from hcm_monitor.readers.listing import Sources, file_stem, list_sources, partition_values, without_files
from hcm_monitor.readers.names import matches, name_by_position
from hcm_monitor.readers.raw import RawTable, frame_table
from hcm_monitor.readers.stray_rows import find_data_rows
from hcm_monitor.readers.times import TimeReader, join_date_and_clock
from hcm_monitor.wafers.rows import FILE_NAME

SAMPLE_ROWS = 50  # looked at only if the header is plain ASCII

# Each standard puts its everyday characters first, and text in the wrong encoding strays outside them.
_EVERYDAY = {
    "cp949": ("euc_kr", b"\xb0\xa1", b"\xc8\xfe"),  # the Hangul of KS X 1001
    "cp932": ("cp932", b"\x81\x40", b"\x98\x72"),  # kana, and the kanji of level 1
    "gbk": ("gb2312", b"\xb0\xa1", b"\xd7\xf9"),  # the hanzi of level 1
    "cp950": ("big5", b"\xa4\x40", b"\xc6\x7e"),  # the frequently used hanzi
}
_UNIT_SIGNS = "℃°μ±Å㎛㎜（）"  # everyday too, wherever a standard has them
_WESTERN_WORD = (
    r"(?<![^\x00-\x7f])[À-ÿµ°±²³·–€]{1,2}(?![^\x00-\x7f])"  # no language has three accents in a row
)
_NOT_ASCII = r"[^\x00-\x7f]"


class EncodingGuess:
    """A profile has one encoding, so the first choice holds for every later file that it fits."""

    def __init__(self, targets: Sequence[str] = (), chosen: str | None = None) -> None:
        self.targets = targets
        self.chosen = chosen
        self.is_confirmed = False

    def choose(self, readings: Mapping[str, RawTable]) -> str:
        """`readings` has the file as each encoding reads it, the commonest encoding first."""
        with_target = {encoding: table for encoding, table in readings.items() if self._has_target(table)}
        if len(with_target) == 1:
            self.is_confirmed = True
        possible = with_target or readings
        if self.chosen is None or self.chosen not in possible:
            self.chosen = max(possible, key=lambda encoding: _everyday_share(possible[encoding], encoding))
        return self.chosen

    def _has_target(self, table: RawTable) -> bool:
        return any(matches(target, name) for target in self.targets for name in table.header)


def _everyday_share(table: RawTable, encoding: str) -> float:
    """Of the characters beyond ASCII."""
    text = " ".join(table.header)
    if text.isascii():
        for batch in table.batches(range(len(table.header))):
            text = " ".join(str(cell) for row in batch.head(SAMPLE_ROWS).rows() for cell in row)
            break
    foreign = re.findall(_NOT_ASCII, text)
    if encoding in _EVERYDAY:
        everyday = sum(_is_everyday(character, encoding) for character in foreign)
    else:
        everyday = len("".join(re.findall(_WESTERN_WORD, text)))
    return everyday / max(1, len(foreign))


def _is_everyday(character: str, encoding: str) -> bool:
    standard, first, last = _EVERYDAY[encoding]
    code = character.encode(standard, errors="ignore")
    return character in _UNIT_SIGNS or (len(code) == len(first) and first <= code <= last)


MIN_READABLE_SHARE = 0.98  # minutes of polishing do not all read as HHMM
MIN_HOURS = 3  # different ones, in a column of numbers
_CLOCK = r"^\D{0,4}\d{1,2}:\d\d(:\d\d([.,]\d+)?)?\D{0,6}$"  # with a word for the afternoon, perhaps


def pair_dates_and_clocks(sample: Sample) -> None:
    """The date's column then holds the whole time, and the other is in `time_of_day` only."""
    for date, days in list(sample.times.items()):
        if not (days == days.dt.truncate("1d")).all():
            continue
        for clock in possible_clocks(sample, date):
            if _join(sample, date, clock):
                break

    for name in list(sample.text):
        if sample.labels(name).str.contains(_CLOCK).sum() > sample.labels(name).count() / 2:
            sample.text.remove(name)
            sample.unusable[name] = LONE_CLOCK


def possible_clocks(sample: Sample, date: str) -> list[str]:
    """Those of the same event first. A column beside the date may be named in any language."""
    columns = list(sample.cells)
    position = columns.index(date)
    others = [name for name in columns if name != date and name not in sample.times]
    named = [name for name in others if vocabulary.TIME_OF_DAY.fits(name)]
    same_event = [name for name in named if vocabulary.event_in(name) == vocabulary.event_in(date)]
    of_process = vocabulary.PROCESS_TIME.all_in([name for name in named if vocabulary.BARE_TIME.fits(name)])
    neighbours = [*columns[position + 1 : position + 2], columns[position - 1]]
    beside = [name for name in neighbours if name in others and name != FILE_NAME]
    unnamed = [name for name in beside if name not in sample.numbers and not vocabulary.DURATION.fits(name)]
    return [*same_event, *of_process, *unnamed]


def _goes_round(times: pl.Series, numbers: pl.Series) -> bool:
    """As HHMM does, and as seconds of polishing do not. Whole hours cannot be told from a duration."""
    return times.dt.hour().n_unique() >= MIN_HOURS and not numbers.is_between(1, 99).all()


def _join(sample: Sample, date: str, clock: str) -> bool:
    """Does nothing unless nearly every row gives a time."""
    try:
        written = join_date_and_clock(sample.cells[date], sample.cells[clock], clock)
        times = TimeReader(FileSettings.model_validate(sample.settings)).read(written, date).values
    except (HcmError, pl.exceptions.PolarsError):
        return False
    is_readable = times.count() >= MIN_READABLE_SHARE * sample.times[date].count()
    if not (is_readable and (times.dt.hour() > 0).any()):  # or else it is a length of time
        return False
    if clock in sample.numbers and not _goes_round(times, sample.numbers[clock]):
        return False
    sample.cells[date] = written
    sample.times[date] = times
    sample.time_of_day[date] = clock
    sample.forget(clock)
    return True


Source = Path | pl.DataFrame

# These keep `init` quick however large the logs are.
MAX_FILES = 60
MAX_CELLS = 6_000_000  # of all files together
MAX_ROWS = 100_000  # of each file
MIN_ROWS = 200  # of each file, however wide
MAX_OVERLOOKED_SERIES = 10
FILES_PER_OVERLOOKED_SERIES = 10

SAME_TABLE_SHARE = 0.7  # files with more of their columns in common are one table
_NO_READINGS = (
    vocabulary.LOT,
    vocabulary.SLOT,
    vocabulary.ID_OR_COUNTER,
    vocabulary.TIME_AS_NUMBER,
    vocabulary.CONTEXT,
)
_NUMBER = r"^\s*[-+]?\d*[.,]?\d+([eE][-+]?\d+)?\s*$"


def sources_to_sample(sources: Sources | None, skip: Sources | None = None) -> list[Source]:
    return list(without_files(list_sources(sources), list_sources(skip)))


def sample_tables(sources: Sequence[Source], encoding: EncodingGuess) -> list[Sample]:
    """One sample per kind of table, the one with the most cells first."""
    chosen = _evenly_spaced(sources, MAX_FILES)
    max_cells = MAX_CELLS // max(1, len(chosen))
    tables: list[list[Sample]] = []
    _add_files(tables, chosen, max_cells, encoding)

    # Even spacing can miss a whole table: one with few files, or every third file in folders by day.
    with_overlooked = [list(table) for table in tables]
    _add_files(with_overlooked, _overlooked(sources, chosen), max_cells, encoding)
    tables += with_overlooked[len(tables) :]

    samples = [_stacked(table) for table in tables]
    for sample in samples:
        classify_columns(sample)
        pair_dates_and_clocks(sample)
    return sorted(samples, key=lambda sample: -len(sample) * len(sample.cells))


def _evenly_spaced(sources: Sequence[Source], most: int) -> list[Source]:
    if len(sources) <= most:
        return list(sources)
    stride = math.ceil(len(sources) / most)
    return [*sources[::stride], sources[-1]]


def _overlooked(sources: Sequence[Source], chosen: Sequence[Source]) -> list[Source]:
    """Some files of each series that none was chosen from. A series' paths differ only in their digits."""
    series = defaultdict(list)
    for source in sources:
        series[_series_name(source)].append(source)
    for source in chosen:
        series.pop(_series_name(source), None)
    longest = sorted(series.values(), key=len, reverse=True)[:MAX_OVERLOOKED_SERIES]
    return [source for files in longest for source in _evenly_spaced(files, FILES_PER_OVERLOOKED_SERIES)]


def _series_name(source: Source) -> str:
    return re.sub(r"\d+", "0", str(source)) if isinstance(source, Path) else str(source.columns)


def _add_files(
    tables: list[list[Sample]], sources: Sequence[Source], max_cells: int, encoding: EncodingGuess
) -> None:
    for source in sources:
        sample = _sample_file(source, max_cells, encoding)
        if sample is None:
            continue
        table = next((table for table in tables if _same_table(sample, table[0])), None)
        if table is None:
            tables.append([sample])
        else:
            table.append(sample)


def _same_table(sample: Sample, other: Sample) -> bool:
    names = {fold(name) for name in sample.cells}
    other_names = {fold(name) for name in other.cells}
    if len(names & other_names) <= SAME_TABLE_SHARE * max(len(names), len(other_names)):
        return False
    if names == other_names:
        return True
    # The narrow tables of two steps have most columns in common too: the ids, the time and the tool.
    shared = names & other_names
    columns = [*sample.cells.items(), *other.cells.items()]
    return any(_looks_like_readings(name, cells) for name, cells in columns if fold(name) in shared)


def _looks_like_readings(name: str, cells: pl.Series) -> bool:
    if name == FILE_NAME or any(term.fits(name) for term in _NO_READINGS):
        return False
    if cells.dtype == pl.String:
        return cells.str.contains(_NUMBER).any()
    return cells.dtype.is_numeric()


def _sample_file(source: Source, max_cells: int, encoding: EncodingGuess) -> Sample | None:
    """None if the file has no data."""
    with naming_file_in_errors(source if isinstance(source, Path) else "frame"):
        table, settings = open_source(source, encoding)
        header = header_of(table)
        uses = Counter(fold(name) for name in header)
        positions = [position for position, name in enumerate(header) if uses[fold(name)] == 1]
        if not positions:
            return None
        rows = _first_rows(table, positions, max_cells)
        if rows.is_empty():
            return None
        cells = {header[position]: rows.get_column(str(position)) for position in positions}
        cells = {name: column for name, column in cells.items() if not _is_margin(name, column)}
        if not cells:
            return None
        if table.may_have_clutter:
            cells = _without_clutter(cells)
    height = len(next(iter(cells.values())))
    if not height:
        return None
    repeated = [name for name in header if uses[fold(name)] > 1]
    return Sample(
        cells=path_cells(source, height) | cells,
        text_file=table.format == "text",
        rows_by_file=[(name_of(source), height)],
        unusable=dict.fromkeys(repeated, "several columns have this name"),
        settings=settings,
    )


def name_of(source: Source) -> str:
    return as_utf8(str(source)) if isinstance(source, Path) else "the frame"


def header_of(table: RawTable) -> list[str]:
    return [name.strip() or name_by_position(position) for position, name in enumerate(table.header)]


def _is_margin(name: str, cells: pl.Series) -> bool:
    """As a delimiter at the end of each line leaves."""
    return is_unnamed(name) and (cells.cast(pl.String).str.strip_chars() == "").all()


def open_source(source: Source, guess: EncodingGuess) -> tuple[RawTable, dict[str, str]]:
    """The table, and what the profile must state under `files` to read it the same way."""
    if isinstance(source, pl.DataFrame):
        return frame_table(source), {}
    table = open_table(source, FileSettings())
    if len(table.encodings) > 1:
        readings = {
            encoding: open_table(source, FileSettings(encoding=encoding)) for encoding in table.encodings
        }
        encoding = guess.choose(readings)
        return readings[encoding], {"encoding": encoding}
    if table.sheet:
        return table, {"sheet": table.sheet}
    return table, {}


def _first_rows(table: RawTable, positions: Sequence[int], max_cells: int) -> pl.DataFrame:
    most = min(MAX_ROWS, max(MIN_ROWS, max_cells // len(positions)))
    rows = pl.DataFrame()
    for batch in table.batches(positions):
        rows = pl.concat([rows, batch], how="diagonal").head(most)
        if rows.height == most:
            break
    return rows


def _without_clutter(cells: dict[str, pl.Series]) -> dict[str, pl.Series]:
    names = list(cells)
    lot = vocabulary.LOT.best_in(names)
    wafer = vocabulary.WAFER_ID.best_in(names) or vocabulary.SLOT.best_in(names)
    ids = [name for name in (lot, wafer) if name]
    others = [name for name in names if name not in ids]
    keep, _ = find_data_rows(cells, ids=ids, numbers=others, may_start_with_units=len(names) > 2)
    return {name: column.filter(keep) for name, column in cells.items()}


def path_cells(source: Source, height: int) -> dict[str, pl.Series]:
    """The columns that `key=value` folders and the file's name stand for."""
    values: dict[str, str | None] = {FILE_NAME: None}
    if isinstance(source, Path):
        values = partition_values(source) | {FILE_NAME: file_stem(source)}
    return {name: pl.repeat(value, height, dtype=pl.String, eager=True) for name, value in values.items()}


def _stacked(samples: list[Sample]) -> Sample:
    """The files of one table as one sample, with each column spelled as in the first file that has it."""
    if len(samples) == 1:
        return samples[0]
    spelling = {fold(name): name for sample in reversed(samples) for name in sample.cells}
    by_file = [{fold(name): column for name, column in sample.cells.items()} for sample in samples]
    empty_columns = [pl.repeat(None, len(sample), eager=True) for sample in samples]

    stacked = Sample(cells={}, text_file=any(sample.text_file for sample in samples))
    for name in dict.fromkeys(name for columns in by_file for name in columns):
        parts = [columns.get(name, empty) for columns, empty in zip(by_file, empty_columns, strict=True)]
        stacked.cells[spelling[name]] = _concatenated(parts)
    for sample in samples:
        stacked.rows_by_file += sample.rows_by_file
        stacked.unusable |= sample.unusable
        stacked.settings |= sample.settings
    return stacked


def _concatenated(parts: list[pl.Series]) -> pl.Series:
    dtypes = {part.dtype for part in parts} - {pl.Null()}
    if any(dtype.is_nested() or dtype == pl.Object for dtype in dtypes):
        return pl.repeat(None, sum(map(len, parts)), dtype=pl.List(pl.Int8), eager=True)  # refused later
    if len(dtypes) == 1:
        common = dtypes.pop()
    elif all(dtype.is_numeric() for dtype in dtypes):
        common = pl.Float64()
    else:
        common = pl.String()
    return pl.concat([part.cast(common, strict=False) for part in parts])
