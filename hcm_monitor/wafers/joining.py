"""Which files continue one table, and which tables are of the last step.

A bucket's fragments to the rows of each table, with each trace as its summaries.

Which step is the last, where the tables of several have the time column.

Wafers whose rows the rules can order, though perhaps not as things happened.

What became of the rows, once they were reduced to wafers.
"""

import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto

import numpy as np
import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.readers.clock import CLOCK_LAG
from hcm_monitor.readers.frames import repeated, without
from hcm_monitor.readers.names import (
    measurement_columns,
    per_wafer_columns,
    per_wafer_name,
    reader_types,
    varying_columns,
    varying_name,
    without_prefix,
)
from hcm_monitor.storage.scratch import fetch
from hcm_monitor.wafers import repeats
from hcm_monitor.wafers.buckets import Fragment, RowSchema
from hcm_monitor.wafers.long import NUMBER, TEXT
from hcm_monitor.wafers.repeats import wafer_numbers
from hcm_monitor.wafers.rows import NO_LOT, ROW_MARKS
from hcm_monitor.wafers.table import ID_SCHEMA, KEY, NO_LOT_ID, NO_WAFER_ID


@dataclass(frozen=True)
class Table:
    """Files that share an input or a measurement."""

    schema: RowSchema  # with every column that any of them has
    members: frozenset[RowSchema]
    is_last_step: bool  # a wafer is scored once such a table has its row, and takes its lot and time from it
    is_upstream: bool  # it has inputs or context, and is of another step


def find_tables(schemas: Iterable[RowSchema], profile: Profile) -> list[Table]:
    """Those of the last step come first, so that theirs is the value of a column that several have."""
    labels = {per_wafer_name(name) for name in profile.labels()}
    readings = {schema: _reading_columns(schema, labels) for schema in schemas}

    def continues(schema: RowSchema, other: RowSchema) -> bool:
        if schema.metrology != other.metrology or schema.kind != other.kind:
            return False
        neither_has_readings = not readings[schema] and not readings[other]
        return neither_has_readings or not readings[schema].isdisjoint(readings[other])

    groups: list[list[RowSchema]] = []
    for schema in sorted(readings):
        merged = [schema]
        separate = []
        for group in groups:
            if any(continues(schema, other) for other in group):
                merged += group
            else:
                separate.append(group)
        groups = [*separate, merged]
    tables = [_table(group, profile) for group in groups]
    return sorted(tables, key=lambda table: not table.is_last_step)


def _reading_columns(schema: RowSchema, labels: Collection[str]) -> set[str]:
    if schema.kind == "wide":
        return {name for name in per_wafer_columns(schema.columns) if name not in labels}
    return set(varying_columns(schema.columns))


def _table(members: list[RowSchema], profile: Profile) -> Table:
    columns = {name for member in members for name in member.columns}
    schema = RowSchema(
        metrology=members[0].metrology,
        kind=members[0].kind,
        columns=tuple(sorted(columns)),
        timed=any(member.timed for member in members),
    )
    values = set(per_wafer_columns(columns) + varying_columns(columns))
    results = {per_wafer_name(name) for name in (*measurement_columns(profile), profile.columns.gauge or "")}
    has_only_results = bool(values) and values <= results
    is_a_step = not schema.metrology and not has_only_results

    marks = {spell(name) for name in profile.route.last_step for spell in (per_wafer_name, varying_name)}
    is_last_step = is_a_step and schema.timed and (not marks or not marks.isdisjoint(columns))
    return Table(schema, frozenset(members), is_last_step, is_upstream=is_a_step and not is_last_step)


@dataclass(frozen=True)
class BucketRows:
    sound: dict[Table, pl.DataFrame]
    faulty: list[pl.DataFrame]  # log rows that cannot be joined, as wafers with a problem


def load_rows(
    bucket: Sequence[Fragment], tables: Sequence[Table], profile: Profile, set_aside: Counter[str]
) -> BucketRows:
    loaded = BucketRows({}, [])
    for table in tables:
        fragments = [fetch(fragment.rows) for fragment in bucket if fragment.schema in table.members]
        if not fragments:
            continue
        rows = _with_every_column(pl.concat(fragments, how="diagonal", rechunk=True), table, profile)
        if rows["problem"].count():
            faulty = rows.filter(pl.col("problem").is_not_null())
            set_aside.update(dict(faulty["problem"].value_counts().iter_rows()))
            if not table.schema.metrology:
                loaded.faulty.append(_as_faulty_wafers(faulty, table.schema))
            rows = rows.filter(pl.col("problem").is_null())
        if rows.height:
            loaded.sound[table] = _counted(without(rows, "problem"), table, profile, set_aside)
    return loaded


def _with_every_column(rows: pl.DataFrame, table: Table, profile: Profile) -> pl.DataFrame:
    """Those that any file of the table has, so that all buckets compare rows alike."""
    absent = sorted(set(table.schema.columns) - set(rows.columns))
    if not absent:
        return rows
    types = reader_types(profile) | ROW_MARKS
    return rows.with_columns(pl.lit(None, types.get(name, pl.Float64)).alias(name) for name in absent)


def _counted(rows: pl.DataFrame, table: Table, profile: Profile, set_aside: Counter[str]) -> pl.DataFrame:
    """With `rows`: how many rows of the files each stands for."""
    if table.schema.kind != "trace" or profile.traces is None:
        return rows.hstack([repeated(1, pl.Int64(), rows.height, "rows")])
    index = wafer_numbers(rows, profile.columns.identity, profile.route.ids_reused_after)
    rows = rows.with_columns(index=index)
    summaries = repeats.from_trace(rows, profile.traces, wanted=reader_types(profile), set_aside=set_aside)
    return summaries.drop("index")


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
    wafers = rows.select(kept, logged=True, revised=False, rows=pl.lit(0, pl.Int64))  # counted as set aside
    return wafers.with_columns(pl.col("lot").fill_null(NO_LOT))


_CLEARLY_LAST = 0.8  # of the wafers that are in several tables
_MOST_COLUMNS = 10  # enough for the table to be known when some are dropped


def with_last_step(profile: Profile, tables: Sequence[Table], bucket: Sequence[Fragment]) -> Profile:
    """Fill in `route.last_step` if, in one bucket, one table's times are clearly the latest."""
    timed = [table for table in tables if table.is_last_step]
    if profile.route.last_step or len(timed) < 2:
        return profile
    identity = profile.columns.identity
    loaded = load_rows(bucket, timed, profile, Counter()).sound
    starts = [
        rows.group_by(identity).agg(pl.col("time").min()).with_columns(table=timed.index(table))
        for table, rows in loaded.items()
    ]
    if len(starts) < 2:
        return profile
    shared = pl.concat(starts).drop_nulls("time").filter(pl.len().over(identity) > 1)
    is_alone_last = pl.col("time").rank("max", descending=True).over(identity) == 1
    last = Counter(shared.filter(is_alone_last)["table"]).most_common(1)
    if not last or last[0][1] < _CLEARLY_LAST * shared.n_unique(identity):
        return profile

    last_table = timed[last[0][0]]
    own = set(per_wafer_columns(last_table.schema.columns) + varying_columns(last_table.schema.columns))
    elsewhere = {name for table in timed if table != last_table for name in table.schema.columns}
    columns = own - elsewhere - {NUMBER, TEXT} - {per_wafer_name(name) for name in profile.all_targets()}
    names = tuple(sorted(map(without_prefix, columns))[:_MOST_COLUMNS])
    return profile.model_copy(update={"route": profile.route.model_copy(update={"last_step": names})})


ODD_WAFERS = pl.Schema({name: ID_SCHEMA[name] for name in KEY} | {"warning": pl.String()})


class OrderingWarning(StrEnum):
    TOO_EARLY = auto()  # a result precedes every pass
    UNORDERED = auto()  # one result has a time, and another has none
    CONFLICTING = auto()  # a result is out of spec, and another that may be later is not
    HIDDEN = auto()  # a new result is overruled by one dated after the line's present
    RESENT = auto()  # a pass came again with another time and the very same readings
    OUTDATED = auto()  # a pass that is new to the history precedes one that it has


def is_fresh(rows: pl.DataFrame) -> pl.Expr:
    """Without a history, every row is."""
    return pl.col("fresh") if "fresh" in rows.columns else pl.lit(True)


def marked(rows: pl.DataFrame, warning: OrderingWarning) -> pl.DataFrame:
    """One row for each wafer."""
    return rows.unique("index").select(*KEY, warning=pl.lit(warning.value))


def warnings_in(table: Table, rows: pl.DataFrame) -> list[pl.DataFrame]:
    if not rows["time"].count() or rows["index"].n_unique() == rows.height:
        return []
    rows = rows.with_columns(fresh=is_fresh(rows))
    if table.schema.metrology:
        return [
            marked(_unordered(rows), OrderingWarning.UNORDERED),
            marked(_hidden(rows), OrderingWarning.HIDDEN),
        ]
    if table.is_last_step and table.schema.kind != "long":
        return [
            marked(_resent(rows), OrderingWarning.RESENT),
            marked(_outdated(rows), OrderingWarning.OUTDATED),
        ]
    return []


def _unordered(rows: pl.DataFrame) -> pl.DataFrame:
    same_reading = ["index", "label"] if "label" in rows.columns else ["index"]
    has_no_time = pl.col("time").is_null()
    return rows.filter("fresh", has_no_time.any().over(same_reading), ~has_no_time.all().over(same_reading))


def _hidden(rows: pl.DataFrame) -> pl.DataFrame:
    if "arrived" not in rows.columns:
        return rows.clear()
    is_from_the_future = _newest_known() > pl.col("arrived") + CLOCK_LAG
    return rows.filter("fresh", pl.col("time") < _newest_known(), is_from_the_future)


def _resent(rows: pl.DataFrame) -> pl.DataFrame:
    """Readings that other wafers share are set points, which a true rework repeats too."""
    values = per_wafer_columns(rows.columns)
    if not values:
        return rows.clear()
    rows = rows.with_columns(readings=rows.select(values).hash_rows()).drop_nulls("time")
    is_of_one_wafer = pl.col("index").n_unique().over("readings") == 1
    has_several_times = pl.col("time").n_unique().over("readings") > 1
    return rows.filter("fresh", is_of_one_wafer, has_several_times)


def _outdated(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.filter("fresh", pl.col("time") < _newest_known())


def _newest_known() -> pl.Expr:
    """The time of the wafer's latest row from earlier nights."""
    return pl.col("time").filter(~pl.col("fresh")).max().over("index")


IDS = pl.Schema({name: ID_SCHEMA[name] for name in KEY})
WAITING = pl.Schema({**IDS, "since": ID_SCHEMA["time"]})


def result_sums(wafers: pl.DataFrame, name: str, sites: Sequence[pl.Series]) -> pl.DataFrame:
    """For each wafer with a result of one measurement, a `sum` by which that is known from another."""
    if sites[0].dtype == pl.String:  # a class
        sites = [sites[0].map_elements(lambda label: zlib.crc32(label.encode()), pl.Int64)]
    values = np.column_stack([site.cast(pl.Float64).to_numpy() for site in sites])
    results = wafers.select(*KEY, measurement=pl.lit(name), sum=np.nansum(values, axis=1))
    return results.filter(~np.isnan(values).all(axis=1))


@dataclass
class WaferCounts:
    rows_used: int = 0
    set_aside: Counter[str] = field(default_factory=Counter)  # rows, by reason
    wafers: int = 0  # those with a problem included
    usable: int = 0  # logged wafers with no problem
    missing: Counter[str] = field(default_factory=Counter)  # usable wafers with no value, by column
    recalled_columns: set[str] = field(default_factory=set)  # folded: those that the history supplied
    matched: int = 0  # measured wafers that are in the logs
    unmatched: pl.DataFrame = field(default_factory=IDS.to_frame().clone)  # those that are not
    unmatched_results: list[pl.DataFrame] = field(default_factory=list)  # theirs, as `result_sums`
    odd: pl.DataFrame = field(default_factory=ODD_WAFERS.to_frame().clone)
    unread: dict[str, str] = field(default_factory=dict)  # of long tables: folded names, each with a lot
    waiting: pl.DataFrame = field(default_factory=WAITING.to_frame().clone)

    def with_warning(self, warning: OrderingWarning) -> pl.DataFrame:
        return self.odd.filter(warning=warning.value)

    def merge(self, other: "WaferCounts") -> None:
        self.rows_used += other.rows_used
        self.set_aside.update(other.set_aside)
        self.wafers += other.wafers
        self.usable += other.usable
        self.missing.update(other.missing)
        self.recalled_columns |= other.recalled_columns
        self.matched += other.matched
        self.unmatched = self.unmatched.vstack(other.unmatched)
        self.unmatched_results += other.unmatched_results
        self.odd = self.odd.vstack(other.odd)
        self.unread = other.unread | self.unread
        self.waiting = self.waiting.vstack(other.waiting)
