"""A first look at files that have no profile yet: some rows of each table, and what its columns hold."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from hcm_monitor.drafting import vocabulary
from hcm_monitor.errors import HcmError
from hcm_monitor.logs.cells.labels import to_labels
from hcm_monitor.logs.cells.numbers import NumberReader, without_sentinels
from hcm_monitor.logs.cells.times import TimeReader
from hcm_monitor.logs.files.clutter import data_rows
from hcm_monitor.logs.files.formats import format_of, naming, open_sheet
from hcm_monitor.logs.files.listing import Sources, list_sources, partition_values
from hcm_monitor.logs.files.parquet import parquet_table
from hcm_monitor.logs.files.raw import Format, RawTable, frame_table
from hcm_monitor.logs.shapes.rows import FILE_NAME
from hcm_monitor.profile import FileSettings, fold

MAX_FILES = 60
MAX_CELLS = 6_000_000
MAX_ROWS = 100_000
_DATE = r"\d{1,4}[-/. ]+\w+[-/. ,]+\d{1,4}|\w{3}[- ]\d+[-, ]+\d{4}|^\d{8}T"


@dataclass
class Sample:
    """Rows of the files that make up one table."""

    cells: dict[str, pl.Series]
    kind: Format
    numbers: dict[str, pl.Series] = field(default_factory=dict)
    times: dict[str, pl.Series] = field(default_factory=dict)
    text: list[str] = field(default_factory=list)
    unusable: dict[str, str] = field(default_factory=dict)  # column to reason
    settings: dict[str, str] = field(default_factory=dict)  # for the profile's `files`

    def __len__(self) -> int:
        return len(self.cells[FILE_NAME])

    def names(self) -> list[str]:
        return [name for name in self.cells if name != FILE_NAME and name not in self.unusable]

    def labels(self, name: str) -> pl.Series:
        return to_labels(self.cells[name], name)

    def distinct(self, *names: str) -> int:
        """How many different combinations the columns take, blanks apart."""
        frame = pl.DataFrame({str(at): self.labels(name) for at, name in enumerate(names)})
        return frame.drop_nulls().n_unique()


def sample_tables(sources: Sources | None, skip: Sources | None = None) -> list[Sample]:
    """One sample per kind of table, the one with the most cells first."""
    others = {path.resolve() for path in list_sources(skip) if isinstance(path, Path)}
    found = [s for s in list_sources(sources) if not (isinstance(s, Path) and s.resolve() in others)]
    chosen = found if len(found) <= MAX_FILES else [*found[:: -(-len(found) // MAX_FILES)], found[-1]]
    tables: list[list[Sample]] = []
    for source in chosen:
        if sample := _sample(source, MAX_CELLS // len(chosen)):
            keys = {*map(fold, sample.cells)}
            alike = (
                t
                for t in tables
                if len(keys & {*map(fold, t[0].cells)}) > 0.7 * max(len(keys), len(t[0].cells))
            )
            if table := next(alike, None):
                table.append(sample)
            else:
                tables.append([sample])
    samples = [_classified(_stacked(table)) for table in tables]
    return sorted(samples, key=lambda sample: -len(sample) * len(sample.cells))


def _sample(source: Path | pl.DataFrame, budget: int) -> Sample | None:
    with naming(source if isinstance(source, Path) else "frame"):
        table, settings = _open(source)
        counts = Counter(fold(name) for name in table.header if name.strip())
        twice = [name for name, count in counts.items() if count > 1]
        positions = [at for at, name in enumerate(table.header) if counts[fold(name)] == 1]
        most = min(MAX_ROWS, max(200, budget // max(len(positions), 1)))
        rows = pl.DataFrame()
        for batch in table.batches(positions) if positions else ():
            rows = pl.concat([rows, batch], how="diagonal").head(most)
            if rows.height == most:
                break
        if rows.is_empty():
            return None
        cells = {table.header[at].strip(): rows.get_column(str(at)) for at in positions}
        if table.kind != "parquet" and cells:
            cells = _without_clutter(cells)
    height = len(next(iter(cells.values()), []))
    folders = partition_values(source) if isinstance(source, Path) else {}
    constants = folders | {FILE_NAME: source.stem if isinstance(source, Path) else None}
    extra = {key: pl.repeat(value, height, dtype=pl.String, eager=True) for key, value in constants.items()}
    unusable = dict.fromkeys(twice, "several columns have this name")
    return Sample(extra | cells, table.kind, unusable=unusable, settings=settings) if height else None


def _open(source: Path | pl.DataFrame) -> tuple[RawTable, dict[str, str]]:
    if isinstance(source, pl.DataFrame):
        return frame_table(source), {}
    if format_of(source) == "parquet":
        return parquet_table(source), {}
    table = open_sheet(source, FileSettings(), None)
    if len(table.encodings) <= 1:
        return table, {"sheet": table.sheet} if table.sheet else {}
    with source.open("rb") as file:
        korean = re.search("(?<![A-Za-z])[가-힣]{2}", file.read(1 << 20).decode("cp949", errors="ignore"))
    encoding = "cp949" if korean and "cp949" in table.encodings else table.encodings[0]
    return open_sheet(source, FileSettings(encoding=encoding), None), {"encoding": encoding}


def _without_clutter(cells: dict[str, pl.Series]) -> dict[str, pl.Series]:
    names = list(cells)
    found = (
        vocabulary.first(role, names) for role in (vocabulary.LOT, vocabulary.WAFER_ID + vocabulary.POSITION)
    )
    ids = [name for name in found if name]
    keep, _ = data_rows(cells, ids, [name for name in names if name not in ids], top=len(names) > 2)
    return {name: column.filter(keep) for name, column in cells.items()}


def _stacked(samples: list[Sample]) -> Sample:
    if len(samples) == 1:
        return samples[0]
    spelled = {fold(name): name for sample in reversed(samples) for name in sample.cells}
    keyed = [{fold(name): column for name, column in sample.cells.items()} for sample in samples]
    cells = {}
    for key in dict.fromkeys(key for columns in keyed for key in columns):
        parts = [c.get(key, pl.repeat(None, len(s), eager=True)) for c, s in zip(keyed, samples, strict=True)]
        cells[spelled[key]] = _joined(parts)
    unusable = {name: why for sample in samples for name, why in sample.unusable.items()}
    settings = {key: value for sample in samples for key, value in sample.settings.items()}
    kind: Format = "text" if any(sample.kind == "text" for sample in samples) else samples[0].kind
    return Sample(cells, kind, unusable=unusable, settings=settings)


def _joined(parts: list[pl.Series]) -> pl.Series:
    kinds = {part.dtype for part in parts} - {pl.Null()}
    if any(kind.is_nested() or kind == pl.Object for kind in kinds):
        return pl.repeat(None, sum(map(len, parts)), dtype=pl.List(pl.Int8), eager=True)
    numeric = all(kind.is_numeric() for kind in kinds)
    common = kinds.pop() if len(kinds) == 1 else pl.Float64() if numeric else pl.String()
    return pl.concat([part.cast(common, strict=False) for part in parts])


def _classified(sample: Sample) -> Sample:
    numbers = NumberReader(None, sample.kind)
    names = sample.names()
    # Twice, because one column's decimal mark settles another's.
    unsure = [name for name in names if _classify(sample, name, numbers)]
    sample.unusable |= {name: why for name in unsure if (why := _classify(sample, name, numbers))}
    if set(numbers.marks.values()) == {","}:
        sample.settings["decimal"] = ","
    return sample


def _classify(sample: Sample, name: str, numbers: NumberReader) -> str | None:
    """File the column under numbers, times or text; or else say why not."""
    cells = sample.cells[name]
    try:
        if cells.dtype == pl.Time:
            return "holds times of day"
        if cells.dtype in (pl.Datetime, pl.Date):
            _as_time(sample, name)
            return None
        values, failed = numbers.read({name: cells})[name]
        if len(failed) <= values.count():
            if not (vocabulary.fits(vocabulary.TIME_NUMBER, name) and _counts_time(sample, name)):
                sample.numbers[name] = without_sentinels(values, ())
        elif 2 * int(failed.str.contains(_DATE).sum()) < len(failed) or not _as_time(sample, name):
            sample.text.append(name)
    except HcmError as error:
        return f"{error.cause.removeprefix(f'Column {name!r} ')} {error.remedy}"
    return None


def _counts_time(sample: Sample, name: str) -> bool:
    try:
        return _as_time(sample, name)
    except HcmError:
        return False


def _as_time(sample: Sample, name: str) -> bool:
    reader = TimeReader(FileSettings())
    times, failed = reader.read(sample.cells[name], name)
    if times.count() <= len(failed):
        return False
    sample.times[name] = times
    if reader.order:  # tomorrow's file alone may not show it
        sample.settings["date_order"] = reader.order
    return True
