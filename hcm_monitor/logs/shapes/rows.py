"""One file's raw batches to typed rows.

A row has `row` (input order), `rank` (order by file name), `lot`, `wafer`, `time`, `problem`, and the
user's columns under their `slot` names. A trace adds `clock` and `label` (the step); a long table
adds `label` (the site or parameter). Columns that vary within a wafer start with `~` instead of `=`.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.cells.labels import folded, grouped, to_labels
from hcm_monitor.logs.cells.numbers import NumberReader, without_sentinels
from hcm_monitor.logs.cells.times import TIME, TimeReader, looks_like_times
from hcm_monitor.logs.files.clutter import data_rows
from hcm_monitor.logs.files.listing import partition_values
from hcm_monitor.logs.files.raw import OVERFLOW, RawTable
from hcm_monitor.logs.findings import Findings
from hcm_monitor.logs.names import slot, varying
from hcm_monitor.logs.shapes import long
from hcm_monitor.logs.shapes.layout import Header, Wanted, find_layout
from hcm_monitor.profile import Derived, Limits, fold

NO_LOT = "(no lot)"
FILE_NAME, ROW_NUMBER = "(file)", "(row)"  # ids for tables that have no id column
ROW_BITS = 36  # `row` is the file's number, then the row's
Cells = Mapping[str, pl.Series]


@dataclass(frozen=True)
class Place:
    """Where rows come from."""

    name: str
    path: Path | None
    number: int  # in input order
    rank: int  # in order of name, which settles ties whatever the input order
    first_row: int = 0


class RowReader:
    def __init__(self, table: RawTable, place: Place, wanted: Wanted, scoring: bool, found: Findings) -> None:
        self.table, self.place, self.wanted, self.scoring, self.found = table, place, wanted, scoring, found
        self.profile = profile = wanted.profile
        self.numbers, self.times = NumberReader(profile.files.decimal, table.kind), TimeReader(profile.files)
        self.folders = self._folder_columns()
        stored = Header(
            [*table.header, *self.folders, *([ROW_NUMBER] if ROW_NUMBER in wanted.labels else [])]
        )
        sources = {name: stored.find(rule.column) for name, rule in profile.derived.items()}
        self.derived = {name: (source, profile.derived[name]) for name, source in sources.items() if source}
        replaced = {fold(name) for name in self.derived}
        names = [name for name in stored.names if fold(name) not in replaced]
        self.layout = find_layout(Header([*names, *self.derived]), wanted)
        self.good, self.bad = Counter[str](), Counter[str]()
        self.examples: dict[str, str] = {}

    def __iter__(self) -> Iterator[pl.DataFrame]:
        self._announce()
        needed = {self._source(name) for name in self.layout.columns()}
        header = self.table.header
        positions = [
            at
            for at, name in enumerate(header)
            if name in needed or (at == 0 and self.table.kind != "parquet")
        ]
        start, positions = self.place.first_row, positions or [0]
        for batch in self.table.batches(positions):
            self.found.rows_read += batch.height
            numbered = batch.with_columns(number=pl.int_range(start, start + batch.height))
            if batch.height and self.table.kind != "parquet":
                numbered = self._without_clutter(numbered, positions, top=start == 0)
            if numbered.height:
                yield self._convert(numbered, self._cells(numbered, positions))
            start += batch.height
        self._conclude()

    def _source(self, name: str) -> str:
        return self.derived[name][0] if name in self.derived else name

    def _folder_columns(self) -> dict[str, str | None]:
        """A `key=value` folder is a column only if the profile names it and the file lacks it."""
        if self.place.path is None:
            return {}
        profile, traces = self.profile, self.profile.traces
        others = [rule.column for rule in profile.derived.values()] + [traces.step if traces else None]
        others += [profile.long.parameters.name if profile.long.parameters else None]
        named = self.wanted.labels | self.wanted.numbers.exact | {fold(name) for name in others if name}
        named -= {fold(name) for name in self.table.header}
        offered = partition_values(self.place.path) | {FILE_NAME: self.place.path.stem}
        return {key: value for key, value in offered.items() if fold(key) in named}

    def _announce(self) -> None:
        layout, found = self.layout, self.found
        found.offer([*layout.text, *layout.numbers])
        found.others.update(self.table.header)
        if layout.kind == "trace":
            found.signals.update(name.strip() for name in layout.varying)
        if layout.time and not self.wanted.metrology:
            found.offer([layout.time])
        if self.wanted.metrology and not (layout.text or layout.numbers or layout.kind == "long"):
            found.notes.append(f"{self.place.name} has none of the profile's measurement columns.")
        self._check_encoding(pl.Series(layout.columns()))

    def _cells(self, batch: pl.DataFrame, positions: list[int]) -> dict[str, pl.Series]:
        cells = {self.table.header[at]: batch.get_column(str(at)) for at in positions}
        if ROW_NUMBER in self.wanted.labels:
            stem = self.place.path.stem if self.place.path else self.place.name
            cells[ROW_NUMBER] = f"{stem}:" + (batch["number"] + 1).cast(pl.String)
        return cells | {
            k: pl.repeat(v, batch.height, dtype=pl.String, eager=True) for k, v in self.folders.items()
        }

    def _without_clutter(self, batch: pl.DataFrame, positions: list[int], top: bool) -> pl.DataFrame:
        layout = self.layout
        cells = {self.table.header[at]: batch.get_column(str(at)) for at in positions}
        ids = [self._source(name) for name in (layout.lot, *layout.wafer) if name]
        numbers = [self._source(name) for name in (*layout.numbers, *layout.varying, *layout.parameter[1:])]
        keep, reasons = data_rows(
            cells, [n for n in ids if n in cells], [n for n in numbers if n in cells], top
        )
        self.found.set_aside += reasons
        return batch.filter(keep) if reasons else batch

    def _convert(self, batch: pl.DataFrame, cells: dict[str, pl.Series]) -> pl.DataFrame:
        layout, used = self.layout, set(self.layout.columns())
        cells |= {
            name: self._derive(rule, cells[at], at)
            for name, (at, rule) in self.derived.items()
            if name in used
        }
        numbers = self._numbers(
            {name: cells[name] for name in (*layout.numbers, *layout.varying, *layout.xy)}
        )
        columns = self._ids(batch, cells)
        columns |= {slot(name): self._category(cells[name], name) for name in layout.text}
        columns |= {slot(name): self._clean(numbers[name], name) for name in layout.numbers}
        if layout.kind == "trace":
            columns |= self._trace(cells, numbers, columns["time"])
        if layout.kind == "long":
            columns |= self._long(cells, numbers)
        if layout.kind != "wide" and not self.wanted.metrology and self.place.path:
            self.found.lots_by_file[self.place.name].update(columns["lot"].unique())
        return pl.DataFrame(columns)

    def _ids(self, batch: pl.DataFrame, cells: Cells) -> dict[str, pl.Series]:
        layout, place = self.layout, self.place
        parts = {f"part{at}": self._labels(cells[name], name) for at, name in enumerate(layout.wafer)}
        ids = pl.DataFrame(parts).select(wafer=pl.concat_str(pl.all(), separator="/"), number=batch["number"])
        ids = ids.with_columns(
            lot=self._labels(cells[layout.lot], layout.lot) if layout.lot else pl.col("wafer"),
            time=self._time(cells[layout.time], layout.time) if layout.time else pl.lit(None, TIME),
            overflow=batch[OVERFLOW] if OVERFLOW in batch.columns else pl.lit(False),
        )
        short = place.path.name if place.path else place.name
        wafer = pl.coalesce(
            "wafer", pl.concat_str(pl.lit(f"({short} row "), pl.col("number") + 1, pl.lit(")"))
        )
        problem = pl.coalesce(
            pl.when("overflow").then(pl.lit("more cells than the header")),
            pl.when(pl.col("wafer").is_null()).then(pl.lit("no wafer id")),
            pl.when(pl.col("lot").is_null()).then(pl.lit("no lot id")),
        )
        return ids.select(
            row=pl.col("number") + (place.number << ROW_BITS),
            rank=pl.col("number") + (place.rank << ROW_BITS),
            lot=pl.coalesce("lot", pl.lit(NO_LOT)) if layout.lot else wafer,
            wafer=wafer,
            time="time",
            problem=problem,
        ).to_dict()

    def _trace(self, cells: Cells, numbers: Cells, time: pl.Series) -> dict[str, pl.Series]:
        layout = self.layout
        columns = {varying(name): self._clean(numbers[name], name) for name in layout.varying}
        columns["clock"] = self._clock(cells, layout.clock or "", time)
        columns["label"] = pl.repeat(None, len(time), dtype=pl.String, eager=True)
        if layout.step:
            steps = self._category(cells[layout.step], layout.step)
            self.found.steps.update(steps.drop_nulls().unique())
            columns["label"] = folded(steps)
        return columns

    def _clock(self, cells: Cells, name: str, time: pl.Series) -> pl.Series:
        """Seconds. Times with a zone count in UTC, which daylight saving does not disturb."""
        clock = cells[name]
        if name == self.layout.time and not (True in self.times.zoned and self.profile.files.time_zone):
            return time.dt.epoch("us") / 1e6
        if name != self.layout.time and not looks_like_times(clock):
            return without_sentinels(self._numbers({name: clock})[name], ())
        reader = TimeReader(self.profile.files.model_copy(update={"time_zone": None}))
        reader.order = self.times.order
        times, failed = reader.read(clock, name)
        self._count(name, times, failed)
        self.times.order = reader.order
        return times.dt.epoch("us") / 1e6

    def _long(self, cells: Cells, numbers: Cells) -> dict[str, pl.Series]:
        layout = self.layout
        keys = long.Keys(
            parameter=self._labels(cells[layout.parameter[0]], layout.parameter[0])
            if layout.parameter
            else None,
            site=self._labels(cells[layout.site], layout.site) if layout.site else None,
            xy=tuple(without_sentinels(numbers[name], ()) for name in layout.xy),
        )
        if not layout.parameter:
            return long.site_rows(
                keys, {name: numbers[name] for name in layout.varying}, self.wanted, self.found
            )
        name = layout.parameter[1]
        return long.parameter_rows(
            keys,
            cells[name],
            lambda values: self._numbers({name: values})[name],
            lambda values: self._category(values, name),
            self.wanted,
            self.found,
        )

    def _derive(self, rule: Derived, cells: pl.Series, source: str) -> pl.Series:
        if not rule.groups:
            return cells
        ranged = any(isinstance(group, Limits) for group in rule.groups.values())
        number = self._clean(self._numbers({source: cells})[source], source) if ranged else None
        return grouped(rule, to_labels(cells, source), number)

    def _labels(self, cells: pl.Series, name: str) -> pl.Series:
        labels = to_labels(cells, name)
        self._check_encoding(labels)
        return labels

    def _category(self, cells: pl.Series, name: str) -> pl.Series:
        labels = self._labels(cells, name)
        if not self.scoring:
            self.found.count_categories(name.strip(), labels.drop_nulls().unique())
        return labels

    def _clean(self, numbers: pl.Series, name: str) -> pl.Series:
        return without_sentinels(numbers, self.wanted.sentinels(name))

    def _numbers(self, cells: Cells) -> dict[str, pl.Series]:
        read = self.numbers.read(cells)
        for name, (numbers, failed) in read.items():
            self._count(name, numbers, failed)
        return {name: numbers for name, (numbers, _) in read.items()}

    def _time(self, cells: pl.Series, name: str) -> pl.Series:
        times, failed = self.times.read(cells, name)
        self._count(name, times, failed)
        return times

    def _count(self, name: str, values: pl.Series, failed: pl.Series) -> None:
        self.good[name] += values.count()
        if len(failed):
            self.bad[name] += len(failed)
            self.examples.setdefault(name, failed[0][:60])
            self.found.unreadable[name.strip()] += len(failed)
            self.found.examples.setdefault(name.strip(), f"{failed[0][:60]!r} in {self.place.name}")

    def _conclude(self) -> None:
        """A few odd cells are counted as missing; a column of them is a misreading."""
        self.found.notes += [f"{self.place.name}: {note}" for note in self.table.notes]
        if not self.wanted.metrology:
            self.found.zoned = dict.fromkeys(self.times.zoned, self.place.name) | self.found.zoned
        for name, example in self.examples.items():
            dead_sensor = self.scoring and not any(character.isdigit() for character in example)
            if self.bad[name] <= self.good[name] or dead_sensor:
                continue
            if name in (self.layout.time, self.layout.clock):
                remedy = "State its format in the profile, as in `files: {time_format: '%d/%m/%Y %H:%M'}`."
                raise HcmError(
                    f"Column {name!r} holds text like {example!r}, which is not a known time.", remedy
                )
            raise HcmError(
                f"Column {name!r} should hold numbers, but mostly has text like {example!r}.",
                "Remove units and signs from its cells, or list it under columns.context.",
            )

    def _check_encoding(self, text: pl.Series) -> None:
        encodings = self.table.encodings
        if len(encodings) > 1 and len(foreign := text.filter(text.str.contains(r"[^\x00-\x7f]"))):
            raise HcmError(
                f"The file is not UTF-8, and {foreign[0]!r} reads differently in {' and '.join(encodings)}.",
                f"Save it as UTF-8, or put it in the profile, as in `files: {{encoding: {encodings[-1]}}}`.",
            )
