"""The second pass: one bucket's rows, with a history's rows of the same wafers, to parts of whole lots."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.readers.cells import Spellings, spelt_as
from hcm_monitor.readers.frames import repeated, with_series
from hcm_monitor.readers.names import per_wafer_columns, per_wafer_name, without_prefix
from hcm_monitor.storage.tables import ParkedFrame, fetch, park
from hcm_monitor.wafers.account import WaferCounts, result_sums
from hcm_monitor.wafers.batches import REVISITED, Batches
from hcm_monitor.wafers.buckets import Fragment, Rows, Table, find_tables, load_bucket, split_by_hash
from hcm_monitor.wafers.derive import derive
from hcm_monitor.wafers.layout import RowSchema
from hcm_monitor.wafers.ordering import SpecCheck
from hcm_monitor.wafers.recall import Past, Recalled, Recaller, as_all_new
from hcm_monitor.wafers.repeats import count_rows
from hcm_monitor.wafers.table import (
    ID_SCHEMA,
    IDS,
    KEY,
    NO_INPUTS,
    NO_LOT,
    NO_LOT_ID,
    UNMATCHED,
    Part,
    Wafers,
    values_of,
)

PART_WAFERS = 40_000  # bounds the memory of whatever works on one part at a time


@dataclass
class Reduced:
    parts: dict[int, Part] = field(default_factory=dict)  # by number: in `lot_groups`, or within the bucket
    counts: WaferCounts = field(default_factory=WaferCounts)
    new_rows: dict[RowSchema, ParkedFrame] = field(default_factory=dict)  # for the history to store


@dataclass(frozen=True, kw_only=True)
class BucketReducer:
    """Reduces one bucket at each call, perhaps on a worker."""

    profile: Profile  # with no patterns left
    tables: Sequence[Table]
    batches: Batches
    may_wait: bool
    keep_unmatched: bool
    lot_groups: int | None  # into how many parts to sort the lots, if a bucket does not hold whole ones
    recaller: Recaller | None
    is_out: SpecCheck | None
    spellings: Spellings
    folder: Path | None  # for scratch files; without one, parts stay in memory

    def __call__(self, bucket: Sequence[Fragment]) -> Reduced:
        reduced = Reduced()
        counts = reduced.counts
        rows, faulty = load_bucket(bucket, self.tables, self.profile, counts.set_aside)
        if self.recaller:
            recalled = self._recall(self.recaller, rows, bucket, reduced)
            logged, unmatched = self._derive({table: each.rows for table, each in recalled.items()}, counts)
            is_revised = self._is_revised(logged, recalled, self.recaller.past)
        else:
            logged, unmatched = self._derive(
                {table: as_all_new(each) for table, each in rows.items()}, counts
            )
            is_revised = logged["fresh"]

        logged = _as_logged(logged, is_revised, self.profile)
        wafers = pl.concat([logged, *self._count_unmatched(unmatched, counts), *faulty], how="diagonal")
        if wafers["lot"].has_nulls():
            wafers = wafers.with_columns(pl.col("lot").fill_null(NO_LOT))
        if not wafers["row"].is_sorted():
            wafers = wafers.sort("row")
        groups = self._in_whole_lots(wafers)
        frames = []
        for group in groups.values():
            values = values_of(group, self.profile)
            _count_wafers(group, values, counts)
            frames += [group[:, ID_SCHEMA.names()], values]
        parked = iter(park(frames, self.folder))  # in one file, since there may be thousands
        reduced.parts = {number: Part(ids=next(parked), values=next(parked)) for number in groups}
        return reduced

    def _derive(self, rows: Rows, counts: WaferCounts) -> tuple[pl.DataFrame, pl.DataFrame]:
        return derive(
            self._spelt_alike(rows),
            self.batches,
            self.profile,
            counts,
            may_wait=self.may_wait,
            is_out=self.is_out,
        )

    def _spelt_alike(self, rows: Rows) -> Rows:
        known = {per_wafer_name(name): labels for name, labels in self.spellings.items()}
        return {
            table: with_series(each, [spelt_as(each[name], known[name]) for name in known if name in each])
            for table, each in rows.items()
        }

    def _recall(
        self, recaller: Recaller, tonight: Rows, bucket: Sequence[Fragment], reduced: Reduced
    ) -> dict[Table, Recalled]:
        revisited = pl.concat(
            [IDS.to_frame(), *(fetch(rows) for schema, rows in bucket if schema == REVISITED)]
        )
        ids = pl.concat([revisited, *(rows.select(KEY) for rows in tonight.values())])
        recalled = recaller.recall(ids, self.tables, tonight)
        if revisited.height:
            wafer = pl.struct(recaller.identity)
            is_revisited = wafer.is_in(revisited.select(wafer).to_series().implode()) & self.batches.is_recent
            for table, each in recalled.items():
                recalled[table] = replace(each, rows=each.rows.with_columns(pl.col("tonight") | is_revisited))
        for table in self.batches.tables:
            reduced.counts.recalled_columns.update(map(without_prefix, table.value_columns))
        news = {table.schema: each.news for table, each in recalled.items() if each.news.height}
        reduced.new_rows = dict(zip(news, park(news.values(), self.folder), strict=True))
        for each in recalled.values():
            reduced.counts.fresh_rows += int(each.readings["fresh"].sum())
            supplied = [
                name for name in per_wafer_columns(each.earlier.columns) if each.earlier[name].count()
            ]
            reduced.counts.recalled_columns.update(map(without_prefix, supplied))
        return recalled

    def _is_revised(self, wafers: pl.DataFrame, recalled: dict[Table, Recalled], past: Past) -> pl.Series:
        """Say whether tonight's rows made each wafer or changed its inputs. Reading more columns does not."""
        identity = self.profile.columns.identity
        steps = {table: each for table, each in recalled.items() if not table.schema.metrology}
        fresh = wafers.filter("fresh").select(identity)
        earlier = {table: each.earlier.join(fresh, identity, how="semi") for table, each in steps.items()}
        any_step_will_do = self.batches.has_last_step or not self.may_wait
        if not any(rows.height for table, rows in earlier.items() if table.is_last_step or any_step_will_do):
            return wafers["fresh"]
        before, _ = derive(
            self._spelt_alike(earlier),
            self.batches.as_last_night(),
            self.profile,
            WaferCounts(),
            may_wait=self.may_wait,
        )
        read_then = set(map(per_wafer_name, past.inputs))
        compared = sorted(read_then & set(wafers.columns))
        both = pl.concat([before, wafers], how="diagonal").select(*KEY, "time", *compared).hash_rows()
        differs = ~both.tail(wafers.height).is_in(both.head(before.height).implode())

        if not read_then.issuperset(map(per_wafer_name, self.profile.inputs)):
            # A row may have only inputs that were not read then. It is news if its file is new to the wafer.
            readings = pl.concat(each.readings for each in steps.values())
            first_told = readings.filter(pl.col("tonight").all().over("source", *identity), "fresh")
            told = first_told.select(pl.struct(identity)).to_series()
            differs |= wafers.select(pl.struct(identity).is_in(told.implode())).to_series()
        return wafers["fresh"] & differs

    def _count_unmatched(self, unmatched: pl.DataFrame, counts: WaferCounts) -> list[pl.DataFrame]:
        """Count the measured wafers that are not in the logs, and give them if they are to be kept."""
        if unmatched.is_empty():
            return []
        fresh = unmatched.filter("fresh")
        counts.unmatched = fresh.select(KEY)
        values = values_of(fresh, self.profile).to_dict()
        for name, measurement in self.profile.measurements.items():
            if sites := [values[site] for site in measurement.columns]:
                counts.unmatched_results.append(result_sums(fresh, name, sites))
        if not self.keep_unmatched:
            counts.set_aside[UNMATCHED] += count_rows(unmatched)
            return []
        time = pl.col("time") if self.profile.columns.time else pl.lit(None, ID_SCHEMA["time"])
        return [unmatched.with_columns(logged=False, revised=False, time=time)]

    def _in_whole_lots(self, wafers: pl.DataFrame) -> dict[int, pl.DataFrame]:
        if self.lot_groups:
            return split_by_hash(wafers, "lot", self.lot_groups)
        if wafers.height <= PART_WAFERS:
            return {0: wafers} if wafers.height else {}
        lots = wafers.group_by("lot", maintain_order=True).len()
        lots = lots.select("lot", part=pl.col("len").cum_sum() // PART_WAFERS)
        return dict(enumerate(wafers.join(lots, "lot", maintain_order="left").partition_by("part")))


def _as_logged(wafers: pl.DataFrame, is_revised: pl.Series, profile: Profile) -> pl.DataFrame:
    """Add `logged`, `revised`, and the `problem` of a wafer that has no input or no lot."""
    problem = repeated(None, pl.String(), wafers.height, "problem")
    inputs = sorted(set(map(per_wafer_name, profile.inputs)).intersection(wafers.columns))
    if all(wafers.get_column(name).has_nulls() for name in inputs):
        all_null = pl.all_horizontal(pl.lit(True), pl.col(inputs).is_null())  # true if there are no inputs
        problem = problem.set(wafers.with_columns(all_null=all_null)["all_null"], NO_INPUTS)
    if wafers["lot"].has_nulls():
        problem = problem.set(wafers["lot"].is_null(), NO_LOT_ID)
    is_logged = repeated(True, pl.Boolean(), wafers.height, "logged")
    return wafers.hstack([is_logged, is_revised.alias("revised"), problem])


def _count_wafers(wafers: pl.DataFrame, values: pl.DataFrame, counts: WaferCounts) -> None:
    counts.rows_used += count_rows(wafers)
    is_usable = wafers["logged"]
    if wafers["problem"].count():
        faulty = wafers[:, ["problem", "rows"]].drop_nulls("problem")
        counts.rows_used -= count_rows(faulty)
        counts.set_aside.update(dict(faulty.group_by("problem").sum().iter_rows()))
        is_usable &= wafers["problem"].is_null()
    counts.wafers += wafers.height
    counts.usable += int(is_usable.sum())
    usable = values if is_usable.all() else values.filter(is_usable)
    counts.missing.update(usable.null_count().row(0, named=True))


def wafers_from_history(past: Past, profile: Profile, ids: pl.DataFrame) -> Wafers:
    """Make wafers from a history's stored rows alone: the latest pass of each that has had these ids."""
    tables = find_tables(past.schemas, profile)
    recaller = Recaller(past, profile.columns.identity, sources=[], arrived=past.clock.now)
    rows = {table: each.rows.drop("tonight") for table, each in recaller.recall(ids, tables, {}).items()}
    batches = Batches.read([], tables, profile, recaller, WaferCounts())
    logged, _ = derive(
        rows, batches, profile, WaferCounts(), may_wait=any(table.is_last_step for table in tables)
    )
    logged = _as_logged(logged, repeated(False, pl.Boolean(), logged.height), profile).sort("row")
    return Wafers(logged.select(ID_SCHEMA.names()), values_of(logged, profile))
