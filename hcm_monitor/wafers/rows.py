"""One table's raw batches to typed rows, which have these columns:

row                 the position in the input
rank                the same, had the files been given in order of name
lot, wafer, time    where wafers are joined by their own id, the lot may be null; a batch has no wafer
fold                only if some time is in the hour that comes twice: see `CellReader.fold_column`
apart               only if a gap ends the table: true for the rows below it, and later for a doubtful scan
measured_at         only in a log that has results of its own, and their time
problem             why the row cannot be used; null if it can
clock               in a trace: seconds
label               in a trace: the step; in a long table: the site or parameter
the user's          under their `per_wafer_name` or `varying_name`

Of a full scan, a row stands for many points: see `scans`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import fold
from hcm_monitor.profile.schema import MILLIMETRES
from hcm_monitor.readers.cells import as_text, fold_labels, without_sentinels
from hcm_monitor.readers.frames import repeated, side_by_side
from hcm_monitor.readers.listing import file_stem, partition_values
from hcm_monitor.readers.names import (
    ColumnRoles,
    fault_column,
    map_columns,
    measurement_columns,
    per_wafer_columns,
    per_wafer_name,
    varying_name,
    without_prefix,
)
from hcm_monitor.readers.parquet import RowGroups
from hcm_monitor.readers.raw import AFTER_GAP, MOST_GAPS, OVERFLOW, RawTable
from hcm_monitor.readers.stray_rows import REPEATED_HEADER, Cells, TableWatch, find_data_rows
from hcm_monitor.readers.times import (
    NEWEST_ROWS,
    TIME,
    at_end_of_day,
    join_date_and_clock,
    looks_like_times,
    to_seconds,
)
from hcm_monitor.stats import Floats
from hcm_monitor.wafers import long, scans
from hcm_monitor.wafers.account import Findings, UnreadColumns
from hcm_monitor.wafers.layout import RowSchema, find_layout, no_wafer_id
from hcm_monitor.wafers.repeats import LONGEST_RUN, wafer_numbers
from hcm_monitor.wafers.table import (
    KEY,
    NO_BATCH_ID,
    NO_LOT,
    NO_LOT_ID,
    NO_WAFER_ID,
    ROW_BITS,
    TOO_MANY_CELLS,
)
from hcm_monitor.wafers.typed_cells import CellReader

RARE_COLUMNS: dict[str, pl.DataType] = {
    "fold": pl.Boolean(),
    "apart": pl.Boolean(),
    "measured_at": TIME,
    "footprints": pl.String(),
}
# Ids for tables that have no id column.
FILE_NAME = "(file)"
ROW_NUMBER = "(row)"
MOST_ROWS_OF_A_BATCH = 2  # on average, with rework and corrections
_FEW_ROWS = 20  # prove nothing

Batch = tuple[RowSchema, pl.DataFrame]


@dataclass(frozen=True)
class Piece:
    """A file, a frame, or some row groups of a large Parquet file."""

    data: Path | pl.DataFrame
    name: str  # as messages show it
    metrology: bool
    number: int  # of the file, in input order
    rank: int = 0  # of the file in order of name, which settles ties whatever the input order
    cells: int = 0  # an estimate
    row_groups: RowGroups | None = None

    @property
    def path(self) -> Path | None:
        return self.data if isinstance(self.data, Path) else None


class RowReader:
    """Finds a table's layout, types its rows batch by batch, and reports what it sees to `findings`.

    `pieces` go by the row of the table at which each starts. Only a stack of small files has several, and
    whatever is wrong with it is blamed on the first.
    """

    def __init__(
        self,
        table: RawTable,
        pieces: Mapping[int, Piece],
        *,
        roles: ColumnRoles,
        scoring: bool,
        findings: Findings,
        scratch: Path | None,
    ) -> None:
        self._table = table
        self._scratch = scratch
        self._starts = np.array(list(pieces))
        self._pieces = list(pieces.values())
        self._first = pieces[0]
        self._roles = roles
        self._findings = findings
        self._read = CellReader(table, self._first.name, roles=roles, scoring=scoring, findings=findings)
        self._watch = TableWatch(roles.own_name)
        self._digits_in_times: dict[str, set[int | None]] = defaultdict(set)
        self._path_columns = _path_columns(self._pieces, table, roles)

        names = [*table.header, *self._path_columns]
        if ROW_NUMBER in roles.labels:
            names.append(ROW_NUMBER)
        self._layout = find_layout(names, roles)
        self._needed = set(self._layout.stored(*self._layout.columns()))
        self._of_maps = map_columns(roles.profile, *self._layout.maps) if self._layout.maps else []
        positions = {position for position, name in enumerate(table.header) if name in self._needed}
        if table.may_have_clutter or not positions:
            positions.add(0)  # notes and totals show in the first column, and it takes one to count rows
        self._positions = sorted(positions)

    @property
    def has_inferred(self) -> bool:
        """Whether some rows may have decided how others are read, as by the size of the usual time."""
        has_mixed_times = any(len(lengths) > 1 for lengths in self._digits_in_times.values())
        return self._read.has_inferred or self._watch.has_looked_closer or has_mixed_times

    def batches(self) -> Iterator[Batch]:
        layout = self._layout
        self._report_header()
        self._read.check_encoding(pl.Series(layout.columns()))
        position = self._first.row_groups.first_row if self._first.row_groups else 0
        for raw in self._table.batches(self._positions):
            self._findings.rows_read += raw.height
            batch = self._with_file_and_number(raw, position)
            if batch.height and self._table.may_have_clutter and not self._are_all_points(batch):
                batch = self._data_rows(batch, at_top=position == 0)
            if batch.height:
                rows = self._parts_of_scans(batch) if layout.maps else self._reported_rows(batch)
                summaries = map(per_wafer_name, [*self._of_maps, *map(fault_column, layout.maps)])
                columns = tuple(sorted([*rows.columns, *summaries]))
                yield RowSchema(self._roles.metrology, layout.kind, columns, timed=bool(layout.time)), rows
            position += raw.height
        self._findings.notes += [f"{self._first.name}: {note}" for note in self._table.notes]
        self._read.finish(time_columns=[*layout.time, layout.clock, *layout.measured_at])

    def _reported_rows(self, batch: pl.DataFrame) -> pl.DataFrame:
        cells = self._all_cells(batch)
        rows = self._typed_rows(batch, cells)
        if self._layout.kind == "batch":
            self._check_one_row_each(rows)
        self._report_lost_results(rows, cells)
        self._report_rows(rows, batch["file"])
        return rows

    def _parts_of_scans(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Type only the first row of neighbouring points that have the same ids and times."""
        assert self._scratch is not None
        layout = self._layout
        cells = self._stored_cells(batch)
        labels = layout.stored(layout.lot, *layout.wafer, *layout.time, *layout.measured_at, *layout.text)
        keys = [cells[name] for name in labels if name in cells]
        keys += [batch[name] for name in ("file", OVERFLOW) if name in batch]
        starts = scans.first_of_equal_rows(keys)
        numbers = self._read.numbers_together({name: cells[name] for name in layout.of_points})
        points = {name: self._points(name, numbers) for name in layout.maps}
        firsts = self._reported_rows(batch[starts, :])
        parts = scans.as_parts(firsts, starts, points, self._roles.profile, self._scratch)
        self._report_scans(parts)
        return parts

    def _report_scans(self, parts: pl.DataFrame) -> None:
        files = {piece.number: piece for piece in self._pieces}
        ids = pl.concat_str(self._roles.profile.columns.identity, separator=" ")
        for wafer, number, count in parts.select(ids, scans.FILE_NUMBER, "rows").rows():
            self._findings.add_points({wafer: count})
            if files[number].path:
                self._findings.lots_by_file[files[number].name].add(wafer)

    def _points(self, map_name: str, numbers: Cells) -> Floats:
        x, y, value = self._layout.maps[map_name]
        readings = self._read.without_sentinels(numbers[value], value)
        points = np.array([column.to_numpy() for column in (numbers[x], numbers[y], readings)])
        settings = self._roles.profile.maps[map_name]
        points[:2] -= np.array(settings.centre)[:, None]
        points[:2] *= MILLIMETRES[settings.unit]
        return points

    def _with_file_and_number(self, raw: pl.DataFrame, position: int) -> pl.DataFrame:
        """Add which of the pieces each row is of, and its number in that file."""
        positions = position + np.arange(raw.height)
        file = self._starts.searchsorted(positions, "right") - 1
        return raw.hstack([pl.Series("file", file), pl.Series("number", positions - self._starts[file])])

    def _stored_cells(self, batch: pl.DataFrame) -> dict[str, pl.Series]:
        columns = batch[:, [str(position) for position in self._positions]].get_columns()
        return {self._table.header[at]: column for at, column in zip(self._positions, columns, strict=True)}

    def _are_all_points(self, batch: pl.DataFrame) -> bool:
        """Tell whether each row of a scan has a number for x, which no note, total or header has."""
        if not self._layout.maps or self._watch.other_header:
            return False
        x = self._stored_cells(batch)[self._layout.of_points[0]]
        return not x.cast(pl.Float64, strict=False).has_nulls()

    def _data_rows(self, batch: pl.DataFrame, at_top: bool) -> pl.DataFrame:
        """Drop units, totals and notes. If a gap ends the table, mark the rows below it as `apart`."""
        layout = self._layout
        cells = self._stored_cells(batch)
        ids = layout.stored(layout.lot, *(layout.wafer or layout.batch))
        numbers = layout.stored(*layout.numbers, *layout.varying, *layout.of_points, layout.value)
        keep, set_aside = find_data_rows(
            cells,
            ids=[name for name in ids if name in cells],
            numbers=[name for name in numbers if name in cells],
            may_start_with_units=at_top,
            watch=self._watch,
        )
        self._findings.set_aside += set_aside
        if not set_aside and AFTER_GAP not in batch.columns:
            return batch
        kept = batch.filter(keep)
        is_after_gap = ~keep.shift(fill_value=True)
        if AFTER_GAP in batch.columns:
            is_after_gap |= batch[AFTER_GAP]
        gaps = [row for row in is_after_gap.filter(keep).arg_true() if row > 0]
        if REPEATED_HEADER in set_aside or not 0 < len(gaps) <= MOST_GAPS:
            return kept
        return kept.with_columns(apart=pl.int_range(pl.len()) >= gaps[0])

    def _all_cells(self, batch: pl.DataFrame) -> Cells:
        """Give the file's own columns, those that its path stands for, and the derived ones."""
        cells = self._stored_cells(batch)
        if ROW_NUMBER in self._roles.labels:
            stems = pl.Series(file_stem(each.path) if each.path else each.name for each in self._pieces)
            cells[ROW_NUMBER] = stems.gather(batch["file"]) + ":" + (batch["number"] + 1).cast(pl.String)
        for name, values in self._path_columns.items():
            cells[name] = values.gather(batch["file"])
        derived = {}
        for name, source in self._layout.derived_from.items():
            if name in self._layout.columns():
                derived[name] = self._read.derived(cells[source], source, self._roles.profile.derived[name])
        return cells | derived

    def _typed_rows(self, batch: pl.DataFrame, cells: Cells) -> pl.DataFrame:
        layout = self._layout
        read = self._read
        numeric = (*layout.numbers, *layout.varying, *layout.xy)
        numbers = read.numbers_together({name: cells[name] for name in numeric})
        if len(self._pieces) > 1:
            self._count_digits_in_times(cells)
        columns = {per_wafer_name(name): read.labels(cells[name], name) for name in layout.batch}
        columns |= self._wafer_ids(batch, cells) if layout.wafer else self._batch_ids(cells, columns)
        if OVERFLOW in batch.columns:
            columns["problem"] = columns["problem"].set(batch[OVERFLOW], TOO_MANY_CELLS)
        of_files = np.array([(piece.number, piece.rank) for piece in self._pieces]) << ROW_BITS
        row, rank = of_files[batch["file"].to_numpy()].T + batch["number"].to_numpy()
        columns |= {"row": pl.Series(row), "rank": pl.Series(rank), **self._time_columns(cells, batch.height)}
        if "apart" in batch.columns and layout.kind != "trace":
            columns["apart"] = batch["apart"]
        for name in layout.text:
            columns[per_wafer_name(name)] = read.categories(cells[name], name)
        for name in layout.numbers:
            columns[per_wafer_name(name)] = read.without_sentinels(numbers[name], name)
        if layout.kind == "trace":
            columns |= self._trace_columns(cells, numbers, columns["time"])
        if layout.kind == "long":
            columns |= long.typed_columns(layout, cells, numbers, read)
        return side_by_side(columns)

    def _count_digits_in_times(self, cells: Cells) -> None:
        """Note the lengths of times that are numbers. Each file's own must decide what they count."""
        for name in (*self._layout.time, *self._layout.measured_at):
            written = cells[name].drop_nulls().cast(pl.String, strict=False)
            digits = written.str.extract(r"^\s*(\d+)([.,]\d*)?\s*$")
            self._digits_in_times[name].update(digits.str.len_chars().unique())

    def _batch_ids(self, cells: Cells, runs: Cells) -> dict[str, pl.Series]:
        layout = self._layout
        no_text = repeated(None, pl.String(), len(next(iter(cells.values()))))
        lot = self._read.labels(cells[layout.lot], layout.lot) if layout.lot else no_text
        has_no_id = pl.select(pl.coalesce(lot, *runs.values()).is_null()).to_series()
        return {"lot": lot, "wafer": no_text, "problem": no_text.set(has_no_id, NO_BATCH_ID)}

    def _check_one_row_each(self, rows: pl.DataFrame) -> None:
        """Refuse a table without the wafer id that has many rows for a lot or run, as one of wafers has."""
        ids = ["lot", *map(per_wafer_name, self._layout.batch)]
        rows = rows.filter(rows["problem"].is_null())
        reused_after = LONGEST_RUN if self._layout.batch else self._roles.profile.route.ids_reused_after
        batches = wafer_numbers(rows, ids, reused_after).n_unique()
        if rows.height > max(MOST_ROWS_OF_A_BATCH * batches, _FEW_ROWS):
            raise no_wafer_id(self._table.header, self._roles)

    def _wafer_ids(self, batch: pl.DataFrame, cells: Cells) -> dict[str, pl.Series]:
        layout = self._layout
        stated = self._roles.profile.columns
        no_text = repeated(None, pl.String(), batch.height)
        wafer, *more_parts = (self._read.labels(cells[name], name) for name in layout.wafer)
        for part in more_parts:
            wafer = wafer + "/" + part
        lot = self._read.labels(cells[layout.lot], layout.lot) if layout.lot else no_text

        problem = no_text  # of several, the one that is set last stands
        if stated.lot is not None and stated.join != "wafer" and lot.has_nulls():
            problem = problem.set(lot.is_null(), NO_LOT_ID)
            lot = lot.fill_null(NO_LOT)
        if wafer.has_nulls():
            problem = problem.set(wafer.is_null(), NO_WAFER_ID)
            file = as_utf8(self._first.path.name) if self._first.path else self._first.name
            wafer = wafer.fill_null(f"({file} row " + (batch["number"] + 1).cast(pl.String) + ")")
        return {"lot": lot if stated.lot else wafer, "wafer": wafer, "problem": problem}

    def _time_columns(self, cells: Cells, height: int) -> dict[str, pl.Series]:
        """Read the times. A result with a date alone may be of any pass that day, so it counts as last."""
        layout = self._layout
        columns = {"time": repeated(None, TIME, height)}
        if layout.time:
            written = _written_times(cells, layout.time)
            times = self._read.times(written, layout.time[0])
            columns["time"] = at_end_of_day(times, written) if self._roles.metrology else times
            if layout.kind != "trace":
                columns |= self._read.fold_column(written, layout.time[0], columns["time"])
        if layout.measured_at:
            written = _written_times(cells, layout.measured_at)
            columns["measured_at"] = at_end_of_day(self._read.times(written, layout.measured_at[0]), written)
        return columns

    def _trace_columns(self, cells: Cells, numbers: Cells, times: pl.Series) -> dict[str, pl.Series]:
        layout = self._layout
        columns = {
            varying_name(name): self._read.without_sentinels(numbers[name], name) for name in layout.varying
        }
        columns["clock"] = self._clock(cells, times)
        columns["label"] = repeated(None, pl.String(), len(times))
        if layout.step:
            steps = self._read.categories(cells[layout.step], layout.step)
            self._findings.steps.update(steps.drop_nulls().unique())
            columns["label"] = fold_labels(steps)
        return columns

    def _clock(self, cells: Cells, times: pl.Series) -> pl.Series:
        """Give a trace's seconds. Times with a zone count in UTC, which daylight saving does not disturb."""
        name = self._layout.clock or ""
        time = self._layout.time
        if name in time:
            if self._read.has_converted_zones:
                times = self._read.times_in_utc(_written_times(cells, time), time[0])
            return to_seconds(times)
        if looks_like_times(cells[name]):
            return to_seconds(self._read.times_in_utc(cells[name], name))
        return without_sentinels(self._read.numbers(cells[name], name))

    def _report_header(self) -> None:
        layout = self._layout
        findings = self._findings
        header = self._table.header
        findings.add_available([*layout.text, *layout.numbers, *layout.batch, *self._of_maps])
        findings.seen_names.update(header)
        profile = self._roles.profile
        results = {fold(name) for name in (*layout.results, *self._of_maps)}
        sites = measurement_columns(profile) if layout.kind != "long" else []
        lacking = [site for site in sites if fold(site) not in results]
        present = set(map(fold, header))
        lacking += [name for name in profile.point_columns() if fold(name) not in present]
        unread = UnreadColumns(
            unread=tuple(name.strip() for name in header if name not in self._needed and name.strip()),
            lacking=tuple(lacking),
            has_results=self._roles.metrology or (bool(results) and layout.kind != "long"),
        )
        findings.headers.setdefault(unread, self._first.name)
        if layout.kind == "trace":
            findings.signals.update(name.strip() for name in layout.varying)
        if not self._roles.metrology:
            findings.add_available(layout.time)
            has_values = bool(
                layout.text
                or layout.numbers
                or layout.time
                or layout.maps
                or layout.batch
                or layout.kind != "wide"
            )
            for piece in self._pieces:
                findings.has_values[piece.name] |= has_values

    def _report_rows(self, rows: pl.DataFrame, file: pl.Series) -> None:
        findings = self._findings
        if self._roles.metrology:
            for name, results in self._by_file(rows, file):
                findings.has_values[name] |= self._has_a_result(results)
                if results["time"].count():
                    findings.add_result_time(name, max(_newest(results["time"])))
            return
        findings.add_times(_newest(rows["time"]))
        if self._layout.kind == "trace" and self._first.path:
            for name, trace in self._by_file(rows, file):
                findings.lots_by_file[name].update(trace[self._roles.profile.columns.identity[0]].unique())

    def _by_file(self, rows: pl.DataFrame, file: pl.Series) -> Iterator[tuple[str, pl.DataFrame]]:
        places, starts, heights = np.unique(file.to_numpy(), return_index=True, return_counts=True)
        for place, start, height in zip(places, starts, heights, strict=True):
            yield self._pieces[place].name, rows.slice(start, height)

    def _has_a_result(self, rows: pl.DataFrame) -> bool:
        names = [without_prefix(name) for name in per_wafer_columns(rows.columns) if rows[name].count()]
        if self._layout.kind == "long":
            names += long.columns_with_values(rows)
        return any(name in self._roles.results for name in [*names, *self._of_maps])

    def _report_lost_results(self, rows: pl.DataFrame, cells: Cells) -> None:
        """Report the results that are no number, or that belong to no wafer or parameter."""
        layout = self._layout
        lost = self._read.unreadable_cells({name: cells[name] for name in layout.results})
        # A faulty row of a wide log is not lost: it comes out as a wafer that could not be scored.
        has_many_rows = layout.maps or (layout.results and layout.kind == "long")
        if rows["problem"].count() and (self._roles.metrology or has_many_rows):
            lost.append(rows["problem"].is_not_null())
        if layout.value and rows["label"].has_nulls():
            lost.append(rows["label"].is_null() & as_text(cells[layout.value], layout.value).is_not_null())
        if not lost:
            return
        found = rows.filter(pl.any_horizontal(lost))
        if layout.value:  # which holds every parameter's values
            others = [
                name for name in found["label"].drop_nulls().unique() if name not in self._roles.results
            ]
            found = found.filter(~pl.col("label").is_in(others).fill_null(False))
        if found.height:
            self._findings.add_lost_results(self._first.name, found.select(*KEY, "time").rows())


def _written_times(cells: Cells, names: Sequence[str]) -> pl.Series:
    if len(names) == 1:
        return cells[names[0]]
    date, time_of_day = names
    return join_date_and_clock(cells[date], cells[time_of_day], time_of_day)


def _newest(times: pl.Series) -> list[datetime]:
    if len(times) > NEWEST_ROWS:
        times = times.drop_nulls().top_k(NEWEST_ROWS)
    return [time for time in times.to_list() if time]


def _path_columns(pieces: Sequence[Piece], table: RawTable, roles: ColumnRoles) -> dict[str, pl.Series]:
    """Make columns of the `key=value` folders and file names that the profile names and the file lacks.

    Each has a value for each piece, whose folders all have the same keys.
    """
    paths = [piece.path for piece in pieces if piece.path]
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
    if roles.metrology:  # whose files may be named after wafers that the logs have a column for
        offered = [values | {roles.own_name(FILE_NAME): values[FILE_NAME]} for values in offered]
    names = [name for name in offered[0] if fold(name) in lacking]
    return {name: pl.Series([values[name] for values in offered], dtype=pl.String) for name in names}
