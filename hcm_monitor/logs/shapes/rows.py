"""One file's raw batches to typed rows, which have these columns:

row                 the position in the input
rank                the same, had the files been given in order of name
lot, wafer, time    where wafers are joined by their own id, the lot may be null
problem             why the row cannot be used; null if it can
clock               in a trace: seconds
label               in a trace: the step; in a long table: the site or parameter
the user's          under their `per_wafer_name` or `varying_name`
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hcm_monitor.logs.cells.labels import fold_labels
from hcm_monitor.logs.cells.numbers import without_sentinels
from hcm_monitor.logs.cells.split_times import join_date_and_clock
from hcm_monitor.logs.cells.times import TIME, at_end_of_day, looks_like_times, to_seconds
from hcm_monitor.logs.clock import NEWEST_ROWS
from hcm_monitor.logs.column_roles import ColumnRoles, measurement_columns
from hcm_monitor.logs.files.clutter import find_data_rows
from hcm_monitor.logs.files.listing import file_stem, partition_values
from hcm_monitor.logs.files.other_tables import TableWatch
from hcm_monitor.logs.files.raw import OVERFLOW, RawTable
from hcm_monitor.logs.files.usual_rows import Cells
from hcm_monitor.logs.findings import Findings, UnreadColumns
from hcm_monitor.logs.names import Selection, per_wafer_columns, per_wafer_name, varying_name, without_prefix
from hcm_monitor.logs.shapes import long
from hcm_monitor.logs.shapes.cell_reader import CellReader
from hcm_monitor.logs.shapes.layout import Header, find_layout
from hcm_monitor.logs.shapes.set_aside import NO_LOT_ID, NO_WAFER_ID, TOO_MANY_CELLS
from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import fold

NO_LOT = "(no lot)"
ROW_BITS = 36  # `row` is the file's number, then the row's in this many bits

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


class RowReader:
    """Finds a table's layout, then types its rows batch by batch, and reports to `findings`."""

    def __init__(
        self,
        table: RawTable,
        provenance: Provenance,
        *,
        roles: ColumnRoles,
        scoring: bool,
        findings: Findings,
    ) -> None:
        self._table = table
        self._provenance = provenance
        self._roles = roles
        self._findings = findings
        self._read = CellReader(
            table,
            file_name=provenance.name,
            roles=roles,
            scoring=scoring,
            findings=findings,
        )
        self._watch = TableWatch(roles.own_name)
        self._path_columns = _path_columns(provenance.path, table, roles)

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

    def batches(self, first_row: int) -> Iterator[pl.DataFrame]:
        """`first_row` is the table's place in its file."""
        self._report_columns()
        self._read.check_encoding(pl.Series(self.layout.columns()))
        positions = self._positions_to_read()
        for raw in self._table.batches(positions):
            self._findings.rows_read += raw.height
            batch = raw.with_columns(number=pl.int_range(first_row, first_row + raw.height))
            if batch.height and self._table.may_have_clutter:
                batch = self._without_clutter(batch, positions, at_top=first_row == 0)
            if batch.height:
                yield self._typed_rows(batch, self._all_cells(batch, positions))
            first_row += raw.height

        self._findings.notes += [f"{self._provenance.name}: {note}" for note in self._table.notes]
        if not self._roles.metrology:
            self._read.report_time_zones()
        self._findings.lost_results[self._provenance.name] += self._read.count_unreadable(self._results())
        self._read.check_mostly_readable(time_columns=[self.layout.time, self.layout.clock])

    def _report_columns(self) -> None:
        layout = self.layout
        findings = self._findings
        findings.add_available([*layout.text, *layout.numbers])
        findings.seen_names.update(self._table.header)
        if layout.kind == "trace":
            findings.signals.update(name.strip() for name in layout.varying)
        if layout.time and not self._roles.metrology:
            findings.add_available(filter(None, [layout.time, layout.time_of_day]))
        if not self._roles.metrology:
            has_values = layout.text or layout.numbers or layout.time or layout.kind != "wide"
            findings.add_values(self._provenance.name, bool(has_values))
        findings.headers.setdefault(self._unread_columns(), self._provenance.name)

    def _results(self) -> list[str]:
        """The file's columns that hold measurements."""
        layout = self.layout
        if self._roles.metrology and layout.kind == "long":
            return [layout.value] if layout.value else list(layout.varying)
        sites = Selection(measurement_columns(self._roles.profile))
        return [name for name in (*layout.numbers, *layout.text) if name in sites]

    def _unread_columns(self) -> UnreadColumns:
        read = {self._stored_name(name) for name in self.layout.columns()}
        results = {fold(name) for name in self._results()}
        sites = measurement_columns(self._roles.profile) if self.layout.kind != "long" else []
        return UnreadColumns(
            unread=tuple(name.strip() for name in self._table.header if name.strip() and name not in read),
            lacking=tuple(site for site in sites if fold(site) not in results),
            has_results=self._roles.metrology or bool(results),
        )

    def _stored_name(self, name: str) -> str:
        return self._derived_from.get(name, name)

    def _positions_to_read(self) -> list[int]:
        needed = {self._stored_name(name) for name in self.layout.columns()}
        positions = {position for position, name in enumerate(self._table.header) if name in needed}
        if self._table.may_have_clutter or not positions:
            positions.add(0)  # notes and totals show in the first column, and it takes one to count rows
        return sorted(positions)

    def _stored_cells(self, batch: pl.DataFrame, positions: list[int]) -> dict[str, pl.Series]:
        return {self._table.header[position]: batch.get_column(str(position)) for position in positions}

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
        return batch.filter(keep) if set_aside else batch

    def _all_cells(self, batch: pl.DataFrame, positions: list[int]) -> Cells:
        """The file's own columns, those that its path stands for, and the derived ones."""
        cells = self._stored_cells(batch, positions)
        if ROW_NUMBER in self._roles.labels:
            path = self._provenance.path
            stem = file_stem(path) if path else self._provenance.name
            cells[ROW_NUMBER] = f"{stem}:" + (batch["number"] + 1).cast(pl.String)
        for name, value in self._path_columns.items():
            cells[name] = pl.repeat(value, batch.height, dtype=pl.String, eager=True)

        used = set(self.layout.columns())
        derived = {}
        for name, source in self._derived_from.items():
            if name in used:
                derived[name] = self._read.derived(cells[source], source, self._roles.profile.derived[name])
        return cells | derived

    def _typed_rows(self, batch: pl.DataFrame, cells: Cells) -> pl.DataFrame:
        layout = self.layout
        numeric = (*layout.numbers, *layout.varying, *layout.xy)
        numbers = self._read.numbers_together({name: cells[name] for name in numeric})

        columns = self._id_columns(batch, cells)
        for name in layout.text:
            columns[per_wafer_name(name)] = self._read.categories(cells[name], name)
        for name in layout.numbers:
            columns[per_wafer_name(name)] = self._read.without_sentinels(numbers[name], name)
        if layout.kind == "trace":
            columns |= self._trace_columns(cells, numbers, columns["time"])
        if layout.kind == "long":
            columns |= self._long_columns(cells, numbers)

        self._report_rows(columns)
        return pl.DataFrame(columns)

    def _report_rows(self, columns: Cells) -> None:
        name = self._provenance.name
        if self._roles.metrology:
            self._findings.lost_results[name] += columns["problem"].count()
            self._findings.add_values(name, self._has_a_result(columns))
            for time in columns["time"].drop_nulls().top_k(1):
                self._findings.add_result_time(name, time)
            return
        self._findings.add_times(columns["time"].drop_nulls().top_k(NEWEST_ROWS))
        if self.layout.kind == "trace" and self._provenance.path:
            dealt_by = self._roles.profile.columns.identity[0]
            self._findings.lots_by_file[name].update(columns[dealt_by].unique())

    def _has_a_result(self, columns: Cells) -> bool:
        values = {without_prefix(name): columns[name] for name in per_wafer_columns(columns)}
        names = [name for name, cells in values.items() if cells.count()]
        if self.layout.kind == "long":
            names += long.columns_with_values(pl.DataFrame(columns))
        results = Selection(measurement_columns(self._roles.profile))
        return any(name in results for name in names)

    def _time_cells(self, cells: Cells, name: str) -> pl.Series:
        time_of_day = self.layout.time_of_day
        if name != self.layout.time or time_of_day is None:
            return cells[name]
        return join_date_and_clock(cells[name], cells[time_of_day], name)

    def _times(self, cells: Cells) -> pl.Series | pl.Expr:
        name = self.layout.time
        if name is None:
            return pl.lit(None, TIME)
        written = self._time_cells(cells, name)
        times = self._read.times(written, name)
        # A result with a date alone may be of any pass of that day.
        return at_end_of_day(times, written) if self._roles.metrology else times

    def _id_columns(self, batch: pl.DataFrame, cells: Cells) -> dict[str, pl.Series]:
        layout = self.layout
        provenance = self._provenance
        parts = [pl.lit(self._read.labels(cells[name], name)) for name in layout.wafer]
        as_read = pl.select(wafer=pl.concat_str(parts, separator="/"), number=batch["number"])
        as_read = as_read.with_columns(
            lot=self._read.labels(cells[layout.lot], layout.lot) if layout.lot else pl.lit(None, pl.String),
            time=self._times(cells),
            overflow=batch[OVERFLOW] if OVERFLOW in batch.columns else pl.lit(False),
        )

        short_name = as_utf8(provenance.path.name) if provenance.path else provenance.name
        file_and_row = pl.concat_str(pl.lit(f"({short_name} row "), pl.col("number") + 1, pl.lit(")"))
        wafer = pl.coalesce("wafer", file_and_row)
        stated = self._roles.profile.columns
        needs_lot = stated.lot is not None and stated.join != "wafer"
        lot = pl.col("lot").fill_null(NO_LOT) if needs_lot else pl.col("lot")
        problem = pl.coalesce(
            pl.when("overflow").then(pl.lit(TOO_MANY_CELLS)),
            pl.when(pl.col("wafer").is_null()).then(pl.lit(NO_WAFER_ID)),
            pl.when(pl.col("lot").is_null() & needs_lot).then(pl.lit(NO_LOT_ID)),
        )
        return as_read.select(
            row=pl.col("number") + (provenance.number << ROW_BITS),
            rank=pl.col("number") + (provenance.rank << ROW_BITS),
            lot=lot if stated.lot else wafer,
            wafer=wafer,
            time="time",
            problem=problem,
        ).to_dict()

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
        if parameter is not None and self._roles.profile.aliases:
            parameter = parameter.replace(
                {name: self._roles.own_name(name) for name in parameter.drop_nulls().unique()}
            )
        site = self._read.labels(cells[layout.site], layout.site) if layout.site else None
        xy = [without_sentinels(numbers[name]) for name in layout.xy]
        labelled = long.label_rows(self._roles.profile, parameter=parameter, site=site, xy=xy)
        if layout.value:
            return long.parameter_columns(labelled, cells[layout.value], layout.value, self._read)
        return long.site_columns(labelled, {name: numbers[name] for name in layout.varying}, self._read)


def _path_columns(path: Path | None, table: RawTable, roles: ColumnRoles) -> dict[str, str | None]:
    """A `key=value` folder or the file's name is a column if the profile names it and the file lacks it."""
    if path is None:
        return {}
    profile = roles.profile
    others = [rule.column for rule in profile.derived.values()]
    if profile.traces and profile.traces.step:
        others.append(profile.traces.step)
    if profile.long.parameters:
        others.append(profile.long.parameters.name)
    named = roles.labels | roles.numbers.exact | {fold(name) for name in others if name}
    lacking = named - {fold(name) for name in table.header}
    offered = partition_values(path) | {FILE_NAME: file_stem(path)}
    return {name: value for name, value in offered.items() if fold(name) in lacking}
