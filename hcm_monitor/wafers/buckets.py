"""Where typed rows wait between the two passes: in buckets that hold whole wafers, in memory or on disk.

A bucket comes back as tables. Files that share an input or a measurement continue one table.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import repeated, without
from hcm_monitor.readers.names import (
    fault_column,
    map_columns,
    measurement_columns,
    per_wafer_columns,
    per_wafer_name,
    reader_types,
    varying_columns,
    varying_name,
)
from hcm_monitor.storage.tables import ParkedFrame, fetch, park
from hcm_monitor.wafers.layout import RowSchema
from hcm_monitor.wafers.repeats import summarise_traces
from hcm_monitor.wafers.rows import RARE_COLUMNS
from hcm_monitor.wafers.scans import is_of_points, summarise_scans
from hcm_monitor.wafers.table import KEY, NO_LOT_ID, NO_WAFER_ID

BUFFER_BYTES = 32 << 20  # rows wait until there are this many, so that a bucket's fragments are not tiny
_BYTES_PER_CELL = 8


class Fragment(NamedTuple):
    """Some of a bucket's rows."""

    schema: RowSchema
    rows: ParkedFrame


Buckets = dict[int, list[Fragment]]  # by the bucket's number
OF_BATCHES = -1  # the number of the one that has the rows of lots and runs, which stay in memory


class BucketSorter:
    """Takes rows as they are read, and sorts them into buckets by the column `key`: the lot or the wafer."""

    def __init__(self, bucket_count: int, key: str, folder: Path | None) -> None:
        self._key = key
        self._bucket_count = bucket_count
        self._folder = folder
        self._buckets: Buckets = defaultdict(list)
        self._waiting: dict[RowSchema, list[pl.DataFrame]] = defaultdict(list)
        self._waiting_bytes = 0

    def add(self, schema: RowSchema, rows: pl.DataFrame) -> None:
        if schema.kind == "batch":
            self._buckets[OF_BATCHES].append(Fragment(schema, rows))
            return
        self._waiting[schema].append(rows[:, sorted(rows.columns)])
        self._waiting_bytes += _BYTES_PER_CELL * rows.height * rows.width
        if self._folder and self._waiting_bytes > BUFFER_BYTES:
            self.flush()

    def flush(self) -> Buckets:
        """Put the waiting rows into their buckets, and give the buckets."""
        while self._waiting:
            schema, frames = self._waiting.popitem()
            groups = split_by_hash(pl.concat(frames), self._key, self._bucket_count)
            for number, rows in zip(groups, park(groups.values(), self._folder), strict=True):
                self._buckets[number].append(Fragment(schema, rows))
        self._waiting_bytes = 0
        return self._buckets


def split_by_hash(rows: pl.DataFrame, key: str, count: int) -> dict[int, pl.DataFrame]:
    """Split rows into up to `count` groups, by a hash of `key` that is the same in every process."""
    if count == 1:
        return {0: rows}
    ids = rows[key].unique()
    numbers = pl.Series([zlib.crc32(text.encode()) % count for text in ids], dtype=pl.Int64)
    numbered = rows.with_columns(group=rows[key].replace_strict(ids, numbers, return_dtype=pl.Int64))
    groups = numbered.partition_by("group", as_dict=True, include_key=False)
    return {number: groups[(number,)] for number in numbers.unique().sort()}


@dataclass(frozen=True)
class Table:
    """Files that share an input or a measurement."""

    schema: RowSchema  # with every column that any of them has
    members: frozenset[RowSchema]
    is_last_step: bool  # a wafer is scored once such a table has its row, and takes its lot and time from it
    is_upstream: bool  # it has inputs or context, and is of another step

    @property
    def value_columns(self) -> set[str]:
        return {*per_wafer_columns(self.schema.columns), *varying_columns(self.schema.columns)}


Rows = dict[Table, pl.DataFrame]  # typed rows, with each trace as its summaries; the last step's come first


def find_tables(schemas: Iterable[RowSchema], profile: Profile) -> list[Table]:
    """Group files into tables. The last step's come first, so that its value stands in a shared column."""
    labels = {per_wafer_name(name) for name in profile.labels()}
    runs = {per_wafer_name(name) for name in profile.columns.batch}

    def readings(schema: RowSchema) -> set[tuple[bool, str, str]]:
        find = per_wafer_columns if schema.kind in ("wide", "batch") else varying_columns
        names = set(find(schema.columns)) - labels
        if not names:  # the table may only say which run a wafer was in
            names = runs.intersection(schema.columns)
        return {(schema.metrology, schema.kind, name) for name in names or [""]}  # files with none are alike

    groups: list[list[RowSchema]] = []
    for schema in sorted(schemas):
        own = readings(schema)
        sharing = [group for group in groups if any(own & readings(other) for other in group)]
        groups = [group for group in groups if group not in sharing]
        groups.append([schema, *(other for group in sharing for other in group)])
    tables = [_table(group, profile) for group in groups]
    return sorted(tables, key=lambda table: not table.is_last_step)


def _table(members: list[RowSchema], profile: Profile) -> Table:
    columns = {name for member in members for name in member.columns}
    schema = replace(members[0], columns=tuple(sorted(columns)), timed=any(each.timed for each in members))
    values = {*per_wafer_columns(columns), *varying_columns(columns)}
    gauged = (*measurement_columns(profile), *map_columns(profile), *map(fault_column, profile.maps))
    results = set(map(per_wafer_name, (*gauged, profile.columns.gauge or "")))
    has_only_results = bool(values) and values <= results
    is_a_step = not schema.metrology and not has_only_results

    stated = {spell(name) for name in profile.route.last_step for spell in (per_wafer_name, varying_name)}
    is_last_step = is_a_step and schema.timed and (not stated or not stated.isdisjoint(columns))
    return Table(schema, frozenset(members), is_last_step, is_upstream=is_a_step and not is_last_step)


def load_bucket(
    bucket: Sequence[Fragment], tables: Sequence[Table], profile: Profile, set_aside: Counter[str]
) -> tuple[Rows, list[pl.DataFrame]]:
    """Load each table's usable rows; and the log rows that cannot be joined, as wafers with a problem.

    Adds the column `rows`: how many rows of the files each stands for.
    """
    usable = {}
    faulty = []
    for table in tables:
        fragments = [fetch(fragment.rows) for fragment in bucket if fragment.schema in table.members]
        if not fragments:
            continue
        rows = pl.concat(map(_with_rows, fragments), how="diagonal", rechunk=True)
        if rows["problem"].count():
            set_aside.update(dict(rows.drop_nulls("problem").group_by("problem").agg(pl.sum("rows")).rows()))
            if not table.schema.metrology and table.schema.kind != "batch":
                faulty.append(_as_faulty_wafers(rows.drop_nulls("problem"), table.schema))
            rows = rows.filter(pl.col("problem").is_null())
        rows = summarise_scans(without(rows, "problem"), profile)
        expected = [name for name in table.schema.columns if name != "problem" and not is_of_points(name)]
        if absent := sorted(set(expected) - set(rows.columns)):  # so that buckets compare alike
            types = reader_types(profile) | RARE_COLUMNS
            rows = rows.with_columns(pl.lit(None, types.get(name, pl.Float64)).alias(name) for name in absent)
        if rows.height and table.schema.kind == "trace":
            usable[table] = summarise_traces(without(rows, "rows"), profile, set_aside)
        elif rows.height:
            usable[table] = rows
    return usable, faulty


def _with_rows(rows: pl.DataFrame) -> pl.DataFrame:
    return rows if "rows" in rows.columns else rows.hstack([repeated(1, pl.Int64(), rows.height, "rows")])


def _as_faulty_wafers(rows: pl.DataFrame, schema: RowSchema) -> pl.DataFrame:
    """Make a wafer with a problem of each faulty row of a wide table.

    A trace, scan or long table gives one for each lot with rows that lack the wafer, and one for each wafer
    with rows that lack the lot.
    """
    if schema.kind != "wide" or any(map(is_of_points, rows.columns)):
        rows = rows.filter(pl.col("problem").is_in([NO_WAFER_ID, NO_LOT_ID])).sort("rank")
        wafer_if_known = pl.when(pl.col("problem") != NO_WAFER_ID).then("wafer")
        rows = rows.filter(pl.struct("lot", "problem", wafer_if_known).is_first_distinct())
    kept = ["row", *KEY, "time", "problem", *per_wafer_columns(rows.columns)]
    return rows.select(kept, logged=True, revised=False, rows=pl.lit(0, pl.Int64))  # counted as set aside
