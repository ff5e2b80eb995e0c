"""A first look at files that have no profile yet: some rows of each table."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from hcm_monitor.drafting import vocabulary
from hcm_monitor.drafting.classifying import Sample, classify_columns, is_unnamed
from hcm_monitor.drafting.encoding_guess import EncodingGuess
from hcm_monitor.drafting.times_of_day import pair_dates_and_clocks
from hcm_monitor.logs.files.clutter import find_data_rows
from hcm_monitor.logs.files.formats import naming_file_in_errors, open_table
from hcm_monitor.logs.files.listing import Sources, file_stem, list_sources, partition_values, without_files
from hcm_monitor.logs.files.raw import RawTable, frame_table
from hcm_monitor.logs.names import name_by_position
from hcm_monitor.logs.shapes.rows import FILE_NAME
from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import FileSettings, fold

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
