"""Take a first look at files that have no profile yet: some rows of each table."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import FileSettings, fold
from hcm_monitor.profile_draft import vocabulary
from hcm_monitor.profile_draft.column_types import LONE_CLOCK, Sample, classify_columns, is_unnamed
from hcm_monitor.readers.cells import NumberReader, without_sentinels
from hcm_monitor.readers.formats import naming_file_in_errors, open_table
from hcm_monitor.readers.listing import Sources, file_stem, make_listing, partition_values, without_files
from hcm_monitor.readers.names import Selection, name_by_position
from hcm_monitor.readers.raw import RawTable, frame_table
from hcm_monitor.readers.s3 import each_on_disk
from hcm_monitor.readers.stray_rows import find_data_rows
from hcm_monitor.readers.times import TimeReader, join_date_and_clock
from hcm_monitor.stats import Floats
from hcm_monitor.wafers.rows import FILE_NAME

Source = Path | pl.DataFrame

# These keep `init` quick however large the logs are.
MAX_FILES = 60
MAX_CELLS = 6_000_000  # of all files together
MAX_ROWS = 100_000  # of each file
MIN_ROWS = 200  # of each file, however wide
MAX_SCAN_ROWS = 2_000_000  # enough for a whole scan at 0.2 mm
MAX_SCAN_FILES = 3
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

MIN_READABLE_SHARE = 0.98  # minutes of polishing do not all read as HHMM
MIN_HOURS = 3  # different ones, in a column of numbers
_CLOCK = r"^\D{0,4}\d{1,2}:\d\d(:\d\d([.,]\d+)?)?\D{0,6}$"  # with a word for the afternoon, perhaps


@dataclass
class EncodingGuess:
    """The encoding to draft. A profile has one, so the first choice holds for every file that it fits."""

    targets: Sequence[str] = ()
    stated: str | None = None  # by --encoding, which leaves nothing to guess
    chosen: str | None = None
    is_confirmed: bool = False  # a target's name reads right in that encoding alone

    def choose(self, tables: Mapping[str, RawTable]) -> str:
        """Choose among a file's possible encodings, of which the likeliest comes first."""
        targets = Selection(self.targets)
        with_target = [
            each for each, table in tables.items() if any(name in targets for name in table.header)
        ]
        self.is_confirmed |= len(with_target) == 1
        possible = with_target or list(tables)
        if self.chosen is None or self.chosen not in possible:
            self.chosen = possible[0]
        return self.chosen


def sources_to_sample(sources: Sources | None, skip: Sources | None = None) -> list[Source]:
    return without_files(make_listing(sources).found, make_listing(skip).found)


def sample_tables(sources: Sequence[Source], encoding: EncodingGuess) -> list[Sample]:
    """Sample each kind of table, the one with the most cells first."""
    chosen = _evenly_spaced(sources, MAX_FILES)
    max_cells = MAX_CELLS // max(1, len(chosen))
    # Even spacing can miss a whole table: one with few files, or every third file in folders by day.
    overlooked = _overlooked(sources, chosen)
    tables: list[list[Sample]] = []
    for files in (chosen, overlooked):
        known = len(tables)
        sampled = (_sample_file(source, max_cells, encoding) for source in each_on_disk(files))
        for sample in filter(None, sampled):
            position = next((at for at, table in enumerate(tables) if _same_table(sample, table[0])), None)
            if position is None:
                tables.append([sample])
            elif position >= known:  # overlooked files only add tables
                tables[position].append(sample)

    samples = [_stacked(table) for table in tables]
    for sample in samples:
        classify_columns(sample)
        _pair_dates_and_clocks(sample)
    return sorted(samples, key=lambda sample: -len(sample) * len(sample.cells))


def _evenly_spaced(sources: Sequence[Source], most: int) -> list[Source]:
    if len(sources) <= most:
        return list(sources)
    stride = math.ceil(len(sources) / most)
    return [*sources[::stride], sources[-1]]


def _overlooked(sources: Sequence[Source], chosen: Sequence[Source]) -> list[Source]:
    """Pick files of each series that none was chosen from. A series' paths differ only in their digits."""
    series = defaultdict(list)
    for source in sources:
        series[_series_name(source)].append(source)
    for source in chosen:
        series.pop(_series_name(source), None)
    longest = sorted(series.values(), key=len, reverse=True)[:MAX_OVERLOOKED_SERIES]
    return [source for files in longest for source in _evenly_spaced(files, FILES_PER_OVERLOOKED_SERIES)]


def _series_name(source: Source) -> str:
    return re.sub(r"\d+", "0", str(source)) if isinstance(source, Path) else str(source.columns)


def _same_table(sample: Sample, other: Sample) -> bool:
    names = {fold(name) for name in sample.cells}
    other_names = {fold(name) for name in other.cells}
    shared = names & other_names
    if len(shared) <= SAME_TABLE_SHARE * max(len(names), len(other_names)):
        return False
    if names == other_names:
        return True
    # The narrow tables of two steps have most columns in common too: the ids, the time and the tool.
    columns = [*sample.cells.items(), *other.cells.items()]
    return any(_looks_like_readings(name, cells) for name, cells in columns if fold(name) in shared)


def _looks_like_readings(name: str, cells: pl.Series) -> bool:
    if name == FILE_NAME or any(term.fits(name) for term in _NO_READINGS):
        return False
    if cells.dtype == pl.String:
        return cells.str.contains(_NUMBER).any()
    return cells.dtype.is_numeric()


def _sample_file(source: Source, max_cells: int, encoding: EncodingGuess) -> Sample | None:
    """Read a file's first rows. None if it has no data."""
    with naming_file_in_errors(source if isinstance(source, Path) else "frame"):
        table, settings = open_source(source, encoding)
        header = header_of(table)
        uses = Counter(fold(name) for name in header)
        positions = {name: position for position, name in enumerate(header) if uses[fold(name)] == 1}
        rows = max_cells // max(len(positions), 1)
        cells = _first_cells(table, positions, min(MAX_ROWS, max(MIN_ROWS, rows)))
        if cells and table.may_have_clutter:
            cells = _without_clutter(cells)
    height = max(map(len, cells.values()), default=0)
    if not height:
        return None
    repeated = [name for name in header if uses[fold(name)] > 1]
    return Sample(
        cells=path_cells(source, height) | cells,
        text_file=table.format == "text",
        rows_by_file=[(name_of(source), height)],
        sources=[source],
        unusable=dict.fromkeys(repeated, "several columns have this name"),
        settings=settings,
    )


def whole_columns(sample: Sample, names: Sequence[str], ids: Sequence[str]) -> tuple[Floats, int]:
    """Read on in a table of scans, since its sample may be a strip of one wafer.

    Gives the rows that have a number under each name, and the most that one wafer has in a file.
    """
    found = [np.empty((0, len(names)))]
    most = 0
    for source in each_on_disk(sample.sources):
        if sum(len(each) > 0 for each in found) == MAX_SCAN_FILES:
            break
        table, _ = open_source(source, EncodingGuess(stated=sample.settings.get("encoding")))
        header = {fold(name): position for position, name in enumerate(header_of(table))}
        positions = {name: header[fold(name)] for name in (*names, *ids) if fold(name) in header}
        if not set(names) <= set(positions):
            continue
        cells = _first_cells(table, positions, MAX_SCAN_ROWS)
        reader = NumberReader(sample.settings.get("decimal"), text_file=sample.text_file)
        parsed = reader.read({name: cells[name] for name in names})
        numbers = pl.DataFrame([without_sentinels(parsed[name].values) for name in names])
        found.append(numbers.drop_nulls().to_numpy())
        wafers = pl.DataFrame(
            [pl.zeros(numbers.height, eager=True), *(cells[name] for name in ids if name in cells)]
        )
        most = max(most, *wafers.hash_rows().unique_counts())
    return np.vstack(found), most


def name_of(source: Source) -> str:
    return as_utf8(str(source)) if isinstance(source, Path) else "the frame"


def header_of(table: RawTable) -> list[str]:
    return [name.strip() or name_by_position(position) for position, name in enumerate(table.header)]


def open_source(source: Source, guess: EncodingGuess) -> tuple[RawTable, dict[str, str]]:
    """Open a table, and say what the profile must state under `files` to read it the same way."""
    if isinstance(source, pl.DataFrame):
        return frame_table(source), {}
    table = open_table(source, FileSettings(encoding=guess.stated))
    if guess.stated and table.format == "text":
        return table, {"encoding": guess.stated}
    if len(table.encodings) > 1:
        tables = {each: open_table(source, FileSettings(encoding=each)) for each in table.encodings}
        encoding = guess.choose(tables)
        return tables[encoding], {"encoding": encoding}
    return table, {"sheet": table.sheet} if table.sheet else {}


def _first_cells(table: RawTable, positions: Mapping[str, int], most: int) -> dict[str, pl.Series]:
    if not positions:
        return {}
    rows = pl.DataFrame()
    for batch in table.batches(list(positions.values())):
        rows = pl.concat([rows, batch], how="diagonal").head(most)
        if rows.height == most:
            break
    if rows.is_empty():
        return {}
    cells = {name: rows.get_column(str(position)) for name, position in positions.items()}
    for name in list(filter(is_unnamed, cells)):
        if (
            cells[name].cast(pl.String).str.strip_chars() == ""
        ).all():  # left by a delimiter at each line's end
            del cells[name]
    return cells


def _without_clutter(cells: dict[str, pl.Series]) -> dict[str, pl.Series]:
    names = list(cells)
    lot = vocabulary.LOT.best_in(names)
    wafer = vocabulary.WAFER_ID.best_in(names) or vocabulary.SLOT.best_in(names)
    ids = [name for name in (lot, wafer) if name]
    others = [name for name in names if name not in ids]
    keep, _ = find_data_rows(cells, ids=ids, numbers=others, may_start_with_units=len(names) > 2)
    return {name: column.filter(keep) for name, column in cells.items()}


def path_cells(source: Source, height: int) -> dict[str, pl.Series]:
    """Make the columns that `key=value` folders and the file's name stand for."""
    values: dict[str, str | None] = {FILE_NAME: None}
    if isinstance(source, Path):
        values = partition_values(source) | {FILE_NAME: file_stem(source)}
    return {name: pl.repeat(value, height, dtype=pl.String, eager=True) for name, value in values.items()}


def _stacked(samples: list[Sample]) -> Sample:
    """Join the files of one table, with each column spelled as in the first file that has it."""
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
        stacked.sources += sample.sources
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


def _pair_dates_and_clocks(sample: Sample) -> None:
    """Join each column of dates with its times of day, which are then in `time_of_day` only."""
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
    """List the columns that may hold a date's time of day, those of the same event first."""
    columns = list(sample.cells)
    position = columns.index(date)
    others = [name for name in columns if name != date and name not in sample.times]
    named = [name for name in others if vocabulary.TIME_OF_DAY.fits(name)]
    same_event = [name for name in named if vocabulary.event_in(name) == vocabulary.event_in(date)]
    of_process = vocabulary.PROCESS_TIME.all_in([name for name in named if vocabulary.BARE_TIME.fits(name)])
    # A column beside the date may be named in any language.
    neighbours = [*columns[position + 1 : position + 2], columns[position - 1]]
    beside = [name for name in neighbours if name in others and name != FILE_NAME]
    unnamed = [name for name in beside if name not in sample.numbers and not vocabulary.DURATION.fits(name)]
    return [*same_event, *of_process, *unnamed]


def _join(sample: Sample, date: str, clock: str) -> bool:
    """Join the two if nearly every row then gives a time, and say whether it did."""
    try:
        written = join_date_and_clock(sample.cells[date], sample.cells[clock], clock)
        times = TimeReader(FileSettings.model_validate(sample.settings)).read(written, date).values
    except (HcmError, pl.exceptions.PolarsError):
        return False
    is_readable = times.count() >= MIN_READABLE_SHARE * sample.times[date].count()
    if not (is_readable and (times.dt.hour() > 0).any()):  # or else it is a length of time
        return False
    if clock in sample.numbers:
        # HHMM goes round the clock, unlike seconds of polishing. Whole hours look like a duration.
        may_be_duration = sample.numbers[clock].is_between(1, 99).all()
        if may_be_duration or times.dt.hour().n_unique() < MIN_HOURS:
            return False
    sample.cells[date] = written
    sample.times[date] = times
    sample.time_of_day[date] = clock
    sample.forget(clock)
    return True
