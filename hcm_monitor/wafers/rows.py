"""One file's raw batches to typed rows, which have these columns:

row                 the position in the input
rank                the same, had the files been given in order of name
lot, wafer, time    where wafers are joined by their own id, the lot may be null
fold                only if some time is in the hour that comes twice: see `instants`
apart               only if a gap ends the table: true for the rows below it
measured_at         only in a log that has results of its own, and their time
problem             why the row cannot be used; null if it can
clock               in a trace: seconds
label               in a trace: the step; in a long table: the site or parameter
the user's          under their `per_wafer_name` or `varying_name`

What a file's header and typed rows add to the findings.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import fold
from hcm_monitor.readers.cells import as_text, fold_labels, without_sentinels
from hcm_monitor.readers.clock import NEWEST_ROWS
from hcm_monitor.readers.frames import repeated, side_by_side
from hcm_monitor.readers.listing import file_stem, partition_values
from hcm_monitor.readers.names import (
    ColumnRoles,
    measurement_columns,
    per_wafer_columns,
    per_wafer_name,
    varying_name,
    without_prefix,
)
from hcm_monitor.readers.raw import AFTER_GAP, MOST_GAPS, OVERFLOW, RawTable
from hcm_monitor.readers.stray_rows import REPEATED_HEADER, Cells, TableWatch, find_data_rows
from hcm_monitor.readers.times import TIME, at_end_of_day, join_date_and_clock, looks_like_times, to_seconds
from hcm_monitor.wafers import long
from hcm_monitor.wafers.findings import Findings, UnreadColumns
from hcm_monitor.wafers.layout import Header, Layout, find_layout
from hcm_monitor.wafers.table import KEY, NO_LOT_ID, NO_WAFER_ID, TOO_MANY_CELLS
from hcm_monitor.wafers.typed_cells import CellReader


class FileReport:
    """Serves every file with this header. `read` are the header's names that the layout uses."""

    def __init__(self, header: list[str], read: set[str], layout: Layout, roles: ColumnRoles) -> None:
        self._header = header
        self._layout = layout
        self._roles = roles
        self.results = _result_columns(layout, roles)
        present = {fold(name) for name in self.results}
        sites = measurement_columns(roles.profile) if layout.kind != "long" else []
        self._unread = UnreadColumns(
            unread=tuple(name.strip() for name in header if name not in read and name.strip()),
            lacking=tuple(site for site in sites if fold(site) not in present),
            has_results=roles.metrology or (bool(present) and layout.kind != "long"),
        )

    def add_header(self, findings: Findings, files: list[str]) -> None:
        layout = self._layout
        findings.add_available([*layout.text, *layout.numbers])
        findings.seen_names.update(self._header)
        findings.headers.setdefault(self._unread, files[0])
        if layout.kind == "trace":
            findings.signals.update(name.strip() for name in layout.varying)
        if self._roles.metrology:
            return
        if layout.time:
            findings.add_available(filter(None, [layout.time, layout.time_of_day]))
        has_values = layout.text or layout.numbers or layout.time or layout.kind != "wide"
        for file in files:
            findings.add_values(file, bool(has_values))

    def add_rows(
        self, findings: Findings, rows: pl.DataFrame, by_file: Iterable[tuple[str, pl.DataFrame]]
    ) -> None:
        if self._roles.metrology:
            for file, results in by_file:
                self._add_results(findings, file, results)
            return
        findings.add_times(_newest(rows["time"]))
        dealt_by = self._roles.profile.columns.identity[0]
        for file, trace in by_file if self._layout.kind == "trace" else ():
            findings.lots_by_file[file].update(trace[dealt_by].unique())

    def _add_results(self, findings: Findings, file: str, rows: pl.DataFrame) -> None:
        findings.add_values(file, self._has_a_result(rows))
        if rows["time"].count():
            findings.add_result_time(file, max(_newest(rows["time"])))

    def _has_a_result(self, rows: pl.DataFrame) -> bool:
        names = [without_prefix(name) for name in per_wafer_columns(rows.columns) if rows[name].count()]
        if self._layout.kind == "long":
            names += long.columns_with_values(rows)
        return any(name in self._roles.results for name in names)


def _result_columns(layout: Layout, roles: ColumnRoles) -> list[str]:
    """The file's columns that hold measurements."""
    own = [name for name in (*layout.numbers, *layout.text) if name in roles.results]
    if layout.kind != "long":
        return own
    if layout.value:
        return [*own, layout.value]
    sites = [fold(site) for site in measurement_columns(roles.profile)]
    by_site = [name for name in layout.varying if any(site.startswith(fold(name)) for site in sites)]
    return own + by_site


def _newest(times: pl.Series) -> list[datetime]:
    if len(times) > NEWEST_ROWS:
        times = times.drop_nulls().top_k(NEWEST_ROWS)
    return [time for time in times.to_list() if time]


NO_LOT = "(no lot)"
ROW_BITS = 36  # `row` is the file's number, then the row's in this many bits
# The columns that few files' rows have.
ROW_MARKS: dict[str, pl.DataType] = {"fold": pl.Boolean(), "apart": pl.Boolean(), "measured_at": TIME}

# Ids for tables that have no id column.
FILE_NAME = "(file)"
ROW_NUMBER = "(row)"


@dataclass(frozen=True)
class Provenance:
    """The file or frame that rows come from."""

    name: str  # as messages show it
    path: Path | None
    number: int  # in input order
    rank: int  # in order of name, which settles ties whatever the input order
    first_row: int = 0  # in a table that several files were stacked into


class RowReader:
    """Finds a table's layout, then types its rows batch by batch, and reports to `findings`."""

    def __init__(
        self,
        table: RawTable,
        sources: Sequence[Provenance],
        *,
        roles: ColumnRoles,
        scoring: bool,
        findings: Findings,
    ) -> None:
        """With several `sources`, whatever is amiss is laid to the first."""
        self._table = table
        self._sources = sources
        self._first = sources[0]
        self.roles = roles
        self._findings = findings
        self._read = CellReader(
            table,
            file_name=self._first.name,
            roles=roles,
            scoring=scoring,
            findings=findings,
        )
        self._watch = TableWatch(roles.own_name)
        self._digits_in_times: dict[str, set[int | None]] = defaultdict(set)
        self._path_columns = _path_columns(sources, table, roles)

        names = [*table.header, *self._path_columns]
        if ROW_NUMBER in roles.labels:
            names.append(ROW_NUMBER)
        stored = Header(names)
        self._derived_from: dict[str, str] = {}
        for name, rule in roles.profile.derived.items():
            if source := stored.find(rule.column):
                self._derived_from[name] = source
        replaced = {fold(name) for name in self._derived_from}
        kept = [name for name in stored.names if fold(name) not in replaced]
        self.layout = find_layout(Header([*kept, *self._derived_from]), roles)
        self._needed = {self._stored_name(name) for name in self.layout.columns()}
        self._report = FileReport(table.header, self._needed, self.layout, roles)

    def batches(self, first_row: int) -> Iterator[pl.DataFrame]:
        """`first_row` is the table's place in its file."""
        name = self._first.name
        self._report.add_header(self._findings, [source.name for source in self._sources])
        self._read.check_encoding(pl.Series(self.layout.columns()))
        positions = self._positions_to_read()
        for raw in self._table.batches(positions):
            self._findings.rows_read += raw.height
            batch = raw.hstack(self._places(first_row + np.arange(raw.height)))
            if batch.height and self._table.may_have_clutter:
                batch = self._without_clutter(batch, positions, at_top=first_row == 0)
            if batch.height:
                cells = self._all_cells(batch, positions)
                rows = self._typed_rows(batch, cells)
                self._report_lost_results(rows, cells)
                by_file = (
                    self._by_file(rows, batch["file"]) if self._first.path or self.roles.metrology else ()
                )
                self._report.add_rows(self._findings, rows, by_file)
                yield rows
            first_row += raw.height

        self._findings.notes += [f"{name}: {note}" for note in self._table.notes]
        self._read.report_time_zones()
        self._read.check_mostly_readable(
            time_columns=[self.layout.time, self.layout.clock, *self.layout.measured_at]
        )

    @property
    def has_inferred(self) -> bool:
        """Whether some rows may have decided how others are read, as by the size of the usual time."""
        has_mixed_times = any(len(lengths) > 1 for lengths in self._digits_in_times.values())
        return self._read.has_inferred or self._watch.has_looked_closer or has_mixed_times

    def _report_lost_results(self, rows: pl.DataFrame, cells: Cells) -> None:
        """Those that are no number, or that belong to no wafer or parameter."""
        layout = self.layout
        results = self._report.results
        masks = [self._read.is_unreadable(cells[name], name) for name in results]
        lost = [mask for mask in masks if mask is not None]
        # A faulty row of a wide log comes out as a wafer that could not be scored.
        if rows["problem"].count() and (self.roles.metrology or (results and layout.kind == "long")):
            lost.append(rows["problem"].is_not_null())
        if layout.value and rows["label"].has_nulls():
            lost.append(rows["label"].is_null() & as_text(cells[layout.value], layout.value).is_not_null())
        if not lost:
            return
        found = rows.filter(pl.any_horizontal(lost))
        if layout.value:  # which holds every parameter's values
            others = [name for name in found["label"].drop_nulls().unique() if name not in self.roles.results]
            found = found.filter(~pl.col("label").is_in(others).fill_null(False))
        if found.height:
            self._findings.add_lost_results(self._first.name, found.select(*KEY, "time").rows())

    def _places(self, positions: NDArray[np.intp]) -> list[pl.Series]:
        """Which of the sources each row is of, and its number there."""
        starts = np.array([source.first_row for source in self._sources])
        file = starts.searchsorted(positions, "right") - 1
        return [pl.Series("file", file), pl.Series("number", positions - starts[file])]

    def _by_file(self, rows: pl.DataFrame, file: pl.Series) -> Iterator[tuple[str, pl.DataFrame]]:
        places, starts, heights = np.unique(file.to_numpy(), return_index=True, return_counts=True)
        for place, start, height in zip(places, starts, heights, strict=True):
            yield self._sources[place].name, rows.slice(start, height)

    def _stored_name(self, name: str) -> str:
        return self._derived_from.get(name, name)

    def _positions_to_read(self) -> list[int]:
        positions = {position for position, name in enumerate(self._table.header) if name in self._needed}
        if self._table.may_have_clutter or not positions:
            positions.add(0)  # notes and totals show in the first column, and it takes one to count rows
        return sorted(positions)

    def _stored_cells(self, batch: pl.DataFrame, positions: list[int]) -> dict[str, pl.Series]:
        columns = batch[:, [str(position) for position in positions]].get_columns()
        return {self._table.header[at]: column for at, column in zip(positions, columns, strict=True)}

    def _without_clutter(self, batch: pl.DataFrame, positions: list[int], at_top: bool) -> pl.DataFrame:
        layout = self.layout
        cells = self._stored_cells(batch, positions)

        def in_file(*names: str | None) -> list[str]:
            stored = [self._stored_name(name) for name in names if name]
            return [name for name in stored if name in cells]

        keep, set_aside = find_data_rows(
            cells,
            ids=in_file(layout.lot, *layout.wafer),
            numbers=in_file(*layout.numbers, *layout.varying, layout.value),
            may_start_with_units=at_top,
            watch=self._watch,
        )
        self._findings.set_aside += set_aside
        if not set_aside and AFTER_GAP not in batch.columns:
            return batch
        return batch.filter(keep) if REPEATED_HEADER in set_aside else _kept_with_gap_marked(batch, keep)

    def _all_cells(self, batch: pl.DataFrame, positions: list[int]) -> Cells:
        """The file's own columns, those that its path stands for, and the derived ones."""
        cells = self._stored_cells(batch, positions)
        if ROW_NUMBER in self.roles.labels:
            stems = pl.Series(file_stem(each.path) if each.path else each.name for each in self._sources)
            cells[ROW_NUMBER] = stems.gather(batch["file"]) + ":" + (batch["number"] + 1).cast(pl.String)
        for name, values in self._path_columns.items():
            cells[name] = values.gather(batch["file"])

        used = set(self.layout.columns())
        derived = {}
        for name, source in self._derived_from.items():
            if name in used:
                derived[name] = self._read.derived(cells[source], source, self.roles.profile.derived[name])
        return cells | derived

    def _typed_rows(self, batch: pl.DataFrame, cells: Cells) -> pl.DataFrame:
        layout = self.layout
        numeric = (*layout.numbers, *layout.varying, *layout.xy)
        numbers = self._read.numbers_together({name: cells[name] for name in numeric})

        for name in (
            filter(None, [layout.time, layout.time_of_day, *layout.measured_at])
            if len(self._sources) > 1
            else ()
        ):
            digits = cells[name].cast(pl.String, strict=False).str.extract(r"^\s*(\d+)([.,]\d*)?\s*$")
            self._digits_in_times[name].update(
                digits.filter(cells[name].is_not_null()).str.len_chars().unique()
            )

        columns = self._id_columns(batch, cells)
        if "apart" in batch.columns and layout.kind != "trace":
            columns["apart"] = batch["apart"]
        if layout.time and layout.kind != "trace":
            folds = self._read.folds(self._time_cells(cells, layout.time), layout.time, columns["time"])
            columns |= {} if folds is None else {"fold": folds}
        if layout.measured_at:
            columns["measured_at"] = self._own_result_times(cells)
        for name in layout.text:
            columns[per_wafer_name(name)] = self._read.categories(cells[name], name)
        for name in layout.numbers:
            columns[per_wafer_name(name)] = self._read.without_sentinels(numbers[name], name)
        if layout.kind == "trace":
            columns |= self._trace_columns(cells, numbers, columns["time"])
        if layout.kind == "long":
            columns |= self._long_columns(cells, numbers)

        return side_by_side(columns)

    def _time_cells(self, cells: Cells, name: str) -> pl.Series:
        time_of_day = self.layout.time_of_day
        if name != self.layout.time or time_of_day is None:
            return cells[name]
        return join_date_and_clock(cells[name], cells[time_of_day], time_of_day)

    def _times(self, cells: Cells, height: int) -> pl.Series:
        name = self.layout.time
        if name is None:
            return repeated(None, TIME, height)
        written = self._time_cells(cells, name)
        times = self._read.times(written, name)
        # A result with a date alone may be of any pass of that day.
        return at_end_of_day(times, written) if self.roles.metrology else times

    def _own_result_times(self, cells: Cells) -> pl.Series:
        name, *clock = self.layout.measured_at
        written = join_date_and_clock(cells[name], cells[clock[0]], clock[0]) if clock else cells[name]
        return at_end_of_day(self._read.times(written, name), written)

    def _id_columns(self, batch: pl.DataFrame, cells: Cells) -> dict[str, pl.Series]:
        layout = self.layout
        stated = self.roles.profile.columns
        no_text = repeated(None, pl.String(), batch.height)
        wafer, *more_parts = (self._read.labels(cells[name], name) for name in layout.wafer)
        for part in more_parts:
            wafer = wafer + "/" + part
        lot = self._read.labels(cells[layout.lot], layout.lot) if layout.lot else no_text
        times = self._times(cells, batch.height)

        problem = no_text  # of several, the one that is set last stands
        if stated.lot is not None and stated.join != "wafer" and lot.has_nulls():
            problem = problem.set(lot.is_null(), NO_LOT_ID)
            lot = lot.fill_null(NO_LOT)
        if wafer.has_nulls():
            problem = problem.set(wafer.is_null(), NO_WAFER_ID)
            wafer = wafer.fill_null(self._file_and_row(batch))
        if OVERFLOW in batch.columns:
            problem = problem.set(batch[OVERFLOW], TOO_MANY_CELLS)
        of_files = np.array([(source.number, source.rank) for source in self._sources]) << ROW_BITS
        row, rank = of_files[batch["file"].to_numpy()].T + batch["number"].to_numpy()
        return {
            "row": pl.Series(row),
            "rank": pl.Series(rank),
            "lot": lot if stated.lot else wafer,
            "wafer": wafer,
            "time": times,
            "problem": problem,
        }

    def _file_and_row(self, batch: pl.DataFrame) -> pl.Series:
        provenance = self._first
        short_name = as_utf8(provenance.path.name) if provenance.path else provenance.name
        return f"({short_name} row " + (batch["number"] + 1).cast(pl.String) + ")"

    def _trace_columns(self, cells: Cells, numbers: Cells, times: pl.Series) -> dict[str, pl.Series]:
        layout = self.layout
        columns = {}
        for name in layout.varying:
            columns[varying_name(name)] = self._read.without_sentinels(numbers[name], name)
        columns["clock"] = self._clock(cells, times)
        if layout.step:
            steps = self._read.categories(cells[layout.step], layout.step)
            self._findings.steps.update(steps.drop_nulls().unique())
            columns["label"] = fold_labels(steps)
        else:
            columns["label"] = pl.repeat(None, len(times), dtype=pl.String, eager=True)
        return columns

    def _clock(self, cells: Cells, times: pl.Series) -> pl.Series:
        """Seconds. Times with a zone count in UTC, which daylight saving does not disturb."""
        name = self.layout.clock or ""
        if name == self.layout.time_of_day:
            name = self.layout.time or ""
        is_time_column = name == self.layout.time
        if is_time_column and not self._read.times_were_localised():
            return to_seconds(times)
        if is_time_column or looks_like_times(cells[name]):
            return to_seconds(self._read.times_in_utc(self._time_cells(cells, name), name))
        return without_sentinels(self._read.numbers(cells[name], name))

    def _long_columns(self, cells: Cells, numbers: Cells) -> dict[str, pl.Series]:
        layout = self.layout
        parameter = self._read.labels(cells[layout.parameter], layout.parameter) if layout.parameter else None
        if parameter is not None and self.roles.profile.aliases:
            parameter = parameter.replace(
                {name: self.roles.own_name(name) for name in parameter.drop_nulls().unique()}
            )
        site = self._read.labels(cells[layout.site], layout.site) if layout.site else None
        xy = [without_sentinels(numbers[name]) for name in layout.xy]
        labelled = long.label_rows(self.roles.profile, parameter=parameter, site=site, xy=xy)
        if layout.value:
            return long.parameter_columns(labelled, cells[layout.value], layout.value, self._read)
        return long.site_columns(labelled, {name: numbers[name] for name in layout.varying}, self._read)


def _kept_with_gap_marked(batch: pl.DataFrame, keep: pl.Series) -> pl.DataFrame:
    """The rows to keep. If a gap among them ends the table, those below it are `apart`."""
    is_after_gap = ~keep.shift(fill_value=True)
    if AFTER_GAP in batch.columns:
        is_after_gap |= batch[AFTER_GAP]
    gaps = [row for row in is_after_gap.filter(keep).arg_true() if row > 0]
    kept = batch.filter(keep)
    if not 0 < len(gaps) <= MOST_GAPS:
        return kept
    return kept.with_columns(apart=pl.int_range(pl.len()) >= gaps[0])


def _path_columns(sources: Sequence[Provenance], table: RawTable, roles: ColumnRoles) -> dict[str, pl.Series]:
    """A `key=value` folder or the file's name is a column if the profile names it and the file lacks it.

    Each has a value for each source, whose folders all have the same keys.
    """
    paths = [source.path for source in sources if source.path]
    if not paths:
        return {}
    profile = roles.profile
    others = [rule.column for rule in profile.derived.values()]
    if profile.traces and profile.traces.step:
        others.append(profile.traces.step)
    if profile.long.parameters:
        others.append(profile.long.parameters.name)
    named = roles.labels | roles.numbers.exact | {fold(name) for name in others if name}
    lacking = named - {fold(name) for name in table.header}
    offered = [partition_values(path) | {FILE_NAME: file_stem(path)} for path in paths]
    names = [name for name in offered[0] if fold(name) in lacking]
    return {name: pl.Series([values[name] for values in offered], dtype=pl.String) for name in names}
