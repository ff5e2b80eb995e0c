"""The second pass: one bucket's rows to its wafers, with the metrology joined on."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hcm_monitor.logs.column_roles import measurement_columns, origin_columns
from hcm_monitor.logs.names import per_wafer_columns, per_wafer_name
from hcm_monitor.logs.passes.buckets import Fragment, RowSchema
from hcm_monitor.logs.passes.joining import side_by_side, with_metrology
from hcm_monitor.logs.passes.wafer_counts import MAX_UNMATCHED_IDS, WaferCounts
from hcm_monitor.logs.shapes import repeats
from hcm_monitor.logs.shapes.set_aside import NO_LOT_ID, NO_WAFER_ID, UNMATCHED
from hcm_monitor.logs.wafers import ID_SCHEMA, KEY, Wafers
from hcm_monitor.profile import Profile
from hcm_monitor.storage.scratch import ParkedFrame, fetch, park

PART_WAFERS = 40_000  # bounds the memory of whatever works on one part at a time
NO_INPUTS = "no input has a reading"


@dataclass(frozen=True)
class Part:
    """Whole lots, in input order."""

    ids: ParkedFrame
    values: ParkedFrame

    def load(self) -> Wafers:
        return Wafers(fetch(self.ids), fetch(self.values))


def value_types(profile: Profile) -> dict[str, pl.DataType]:
    """The columns of `Wafers.values`, in order."""
    types: dict[str, pl.DataType] = dict.fromkeys(profile.columns.context, pl.String())
    types |= dict.fromkeys([*profile.inputs, *origin_columns(profile)], pl.Float64())
    for name, measurement in profile.measurements.items():
        dtype = pl.String() if measurement.kind == "class" else pl.Float64()
        types |= dict.fromkeys(profile.targets(name), dtype)
    return types


def empty_part(profile: Profile) -> Part:
    """No wafers, and every column."""
    return Part(ID_SCHEMA.to_frame(), pl.Schema(value_types(profile)).to_frame())


@dataclass(frozen=True)
class BucketReducer:
    """Is called once for each bucket, perhaps on a worker."""

    profile: Profile  # with no patterns left
    table_numbers: Mapping[RowSchema, int]
    keep_unmatched: bool
    folder: Path | None  # for scratch files; without one, parts stay in memory

    def __call__(self, bucket: Sequence[Fragment]) -> tuple[list[Part], WaferCounts]:
        by_table = defaultdict(list)
        for fragment in bucket:
            by_table[self.table_numbers[fragment.schema]].append(fragment)

        counts = WaferCounts()
        logs: list[pl.DataFrame] = []
        metrology: list[pl.DataFrame] = []
        faulty: list[pl.DataFrame] = []
        for number in sorted(by_table):
            schema = by_table[number][0].schema
            rows = self._load_table(number, by_table[number])
            if rows["problem"].count():
                faulty_rows = rows.filter(pl.col("problem").is_not_null())
                counts.set_aside.update(dict(faulty_rows["problem"].value_counts().iter_rows()))
                if not schema.metrology:
                    faulty.append(_as_faulty_wafers(faulty_rows, schema))
                rows = rows.filter(pl.col("problem").is_null())
            rows = rows.drop("problem")
            if rows.height:
                tables = metrology if schema.metrology else logs
                tables.append(self._one_row_per_wafer(rows, schema, counts))

        wafers = self._join(side_by_side(logs), side_by_side(metrology), counts)
        if faulty:
            wafers = pl.concat([wafers, *faulty], how="diagonal")
        parts = [self._make_part(lots, counts) for lots in _in_whole_lots(wafers)]
        return parts, counts

    def _column_types(self) -> dict[str, pl.DataType]:
        return {per_wafer_name(name): dtype for name, dtype in value_types(self.profile).items()}

    def _load_table(self, number: int, fragments: Sequence[Fragment]) -> pl.DataFrame:
        """With every column that any file of the table has, so that all buckets compare rows alike."""
        rows = pl.concat((fetch(fragment.rows) for fragment in fragments), how="diagonal", rechunk=True)
        schemas = [schema for schema, table in self.table_numbers.items() if table == number]
        every = {name for schema in schemas for name in schema.columns}
        absent = sorted(every - set(rows.columns))
        types = self._column_types()
        return rows.with_columns(pl.lit(None, types.get(name, pl.Float64)).alias(name) for name in absent)

    def _one_row_per_wafer(self, rows: pl.DataFrame, schema: RowSchema, counts: WaferCounts) -> pl.DataFrame:
        profile = self.profile
        if schema.kind == "wide":
            return repeats.from_wide(rows, metrology=schema.metrology, set_aside=counts.set_aside)
        wanted = self._column_types()
        if schema.kind == "trace" and profile.traces:
            return repeats.from_trace(rows, profile.traces, wanted=wanted, set_aside=counts.set_aside)
        if schema.metrology:
            targets = {per_wafer_name(name) for name in measurement_columns(profile)}
            wanted = {name: dtype for name, dtype in wanted.items() if name in targets}
        average = profile.long.repeats == "mean"
        return repeats.from_long(rows, average=average, wanted=wanted, set_aside=counts.set_aside)

    def _join(self, logs: pl.DataFrame, metrology: pl.DataFrame, counts: WaferCounts) -> pl.DataFrame:
        logs = logs.with_columns(logged=True, problem=self._problem_if_no_inputs(logs))
        if metrology.is_empty():
            return logs
        unmatched = metrology.join(logs.select(KEY), on=KEY, how="anti")
        counts.matched = metrology.height - unmatched.height
        counts.unmatched = unmatched.height
        shown_id = pl.format("{} {}", *KEY) if self.profile.columns.lot else pl.col("wafer")
        counts.unmatched_ids = unmatched.select(shown_id).to_series().sort().head(MAX_UNMATCHED_IDS).to_list()

        wafers = with_metrology(logs, metrology)
        if not self.keep_unmatched:
            counts.set_aside[UNMATCHED] += int(unmatched["rows"].sum())
            return wafers
        time = pl.col("time") if self.profile.columns.time else pl.lit(None, ID_SCHEMA["time"])
        return pl.concat([wafers, unmatched.with_columns(logged=False, time=time)], how="diagonal")

    def _problem_if_no_inputs(self, logs: pl.DataFrame) -> pl.Expr:
        present = set(logs.columns)
        inputs = [name for name in map(per_wafer_name, self.profile.inputs) if name in present]
        if any(logs.get_column(name).null_count() == 0 for name in inputs):
            return pl.lit(None, pl.String)
        is_null = [pl.col(name).is_null() for name in inputs]
        all_null = pl.all_horizontal(pl.lit(True), *is_null)  # true if there are no inputs at all
        return pl.when(all_null).then(pl.lit(NO_INPUTS))

    def _make_part(self, wafers: pl.DataFrame, counts: WaferCounts) -> Part:
        if not wafers["row"].is_sorted():
            wafers = wafers.sort("row")
        values = self._values(wafers)
        _count(wafers, values, counts)
        parked_ids, parked_values = park([wafers.select(ID_SCHEMA.names()), values], self.folder)
        return Part(parked_ids, parked_values)

    def _values(self, wafers: pl.DataFrame) -> pl.DataFrame:
        """Every column of the profile, under the user's name."""
        present = wafers.to_dict()
        columns = {}
        for name, dtype in value_types(self.profile).items():
            if per_wafer_name(name) in present:
                columns[name] = present[per_wafer_name(name)]
            else:
                columns[name] = pl.repeat(None, wafers.height, dtype=dtype, eager=True)
        for name, measurement in self.profile.measurements.items():
            if measurement.range_of:
                sites = self.profile.targets(measurement.range_of)
                columns[name] = _range([columns[site].alias(per_wafer_name(site)) for site in sites])
        return pl.DataFrame(columns)


def _range(sites: Sequence[pl.Series]) -> pl.Series:
    """Null for a wafer that lacks a reading at any site."""
    values = pl.DataFrame(sites).to_numpy()  # (wafers, sites), with NaN for no reading
    return pl.Series(values.max(axis=1) - values.min(axis=1), nan_to_null=True)


def _count(wafers: pl.DataFrame, values: pl.DataFrame, counts: WaferCounts) -> None:
    for problem, rows in wafers.group_by("problem").agg(pl.col("rows").sum()).iter_rows():
        if problem:
            counts.set_aside[problem] += rows
        else:
            counts.rows_used += rows
    is_usable = wafers["problem"].is_null() & wafers["logged"]
    counts.wafers += wafers.height
    counts.usable += int(is_usable.sum())
    usable = values if is_usable.all() else values.filter(is_usable)
    counts.missing.update({column.name: column.null_count() for column in usable})


def _in_whole_lots(wafers: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """About PART_WAFERS at a time."""
    if wafers.is_empty():
        return
    if wafers.height <= PART_WAFERS:
        yield wafers
        return
    lots = wafers.group_by("lot").agg(wafers=pl.len(), row=pl.col("row").min()).sort("row")
    lots = lots.with_columns(part=pl.col("wafers").cum_sum() // PART_WAFERS)
    for part in lots.partition_by("part", maintain_order=True):
        yield wafers.filter(pl.col("lot").is_in(part["lot"].implode()))


def _as_faulty_wafers(rows: pl.DataFrame, schema: RowSchema) -> pl.DataFrame:
    """Each faulty row of a wide table is a wafer with a problem.

    A trace or long table gives one for each lot with rows that lack the wafer, and one for each wafer
    with rows that lack the lot.
    """
    if schema.kind != "wide":
        rows = rows.filter(pl.col("problem").is_in([NO_WAFER_ID, NO_LOT_ID])).sort("rank")
        wafer_if_known = pl.when(pl.col("problem") != NO_WAFER_ID).then("wafer")
        rows = rows.filter(pl.struct("lot", "problem", wafer_if_known).is_first_distinct())
    kept = ["row", *KEY, "time", "problem", *per_wafer_columns(rows.columns)]
    return rows.select(kept, logged=True, rows=pl.lit(0, pl.Int64))  # the rows are counted as set aside
