"""The second pass: one bucket's rows, and the history's facts of the same wafers, to parts.

Wafers from a history's facts alone, by the rules of a night.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.readers.cells import Spellings, spelt_as
from hcm_monitor.readers.frames import repeated, side_by_side, with_series
from hcm_monitor.readers.names import per_wafer_columns, per_wafer_name, without_prefix
from hcm_monitor.storage.scratch import ParkedFrame, park
from hcm_monitor.wafers.buckets import Fragment, RowSchema, bucket_numbers
from hcm_monitor.wafers.derive import Joined, Rows, derive
from hcm_monitor.wafers.failing_results import SpecCheck
from hcm_monitor.wafers.joining import Table, WaferCounts, find_tables, load_rows, result_sums
from hcm_monitor.wafers.recall import NO_ROWS, Past, Recalled, Recaller
from hcm_monitor.wafers.rows import NO_LOT
from hcm_monitor.wafers.table import (
    ID_SCHEMA,
    KEY,
    NO_LOT_ID,
    UNMATCHED,
    WAITING,
    Part,
    Wafers,
    empty_part,
    in_whole_lots,
    values_of,
)

PART_WAFERS = 40_000  # bounds the memory of whatever works on one part at a time
NO_INPUTS = "no input has a reading"


@dataclass
class Reduced:
    parts: dict[int, Part] = field(default_factory=dict)  # by number: in `lot_groups`, or within the bucket
    counts: WaferCounts = field(default_factory=WaferCounts)
    facts: dict[RowSchema, ParkedFrame] = field(default_factory=dict)  # new to the history


@dataclass(frozen=True, kw_only=True)
class BucketReducer:
    """Is called once for each bucket, perhaps on a worker."""

    profile: Profile  # with no patterns left
    tables: Sequence[Table]
    may_wait: bool
    keep_unmatched: bool
    lot_groups: int | None  # into how many parts to deal the lots, if a bucket does not hold whole ones
    recaller: Recaller | None
    is_out: SpecCheck | None
    spellings: Spellings
    folder: Path | None  # for scratch files; without one, parts stay in memory

    def __call__(self, bucket: Sequence[Fragment]) -> Reduced:
        reduced = Reduced()
        counts = reduced.counts
        loaded = load_rows(bucket, self.tables, self.profile, counts.set_aside)
        if self.recaller:
            joined, revised = self._derive_with_history(self.recaller, loaded.sound, reduced)
        else:
            joined = self._derive(loaded.sound, counts)
            revised = repeated(True, pl.Boolean(), joined.logged.height)

        is_logged = repeated(True, pl.Boolean(), len(revised))
        marks = {"logged": is_logged, "revised": revised, "problem": problem_of(joined.logged, self.profile)}
        logged = joined.logged.hstack(side_by_side(marks))
        wafers = pl.concat([logged, *self._unlogged(joined, counts), *loaded.faulty], how="diagonal")
        if wafers["lot"].has_nulls():
            wafers = wafers.with_columns(pl.col("lot").fill_null(NO_LOT))
        reduced.parts = self._parts(wafers, counts)
        return reduced

    def _derive(self, rows: Rows, counts: WaferCounts) -> Joined:
        rows = {table: self._spelt_alike(each) for table, each in rows.items()}
        return derive(
            rows, self.profile, may_wait=self.may_wait, set_aside=counts.set_aside, is_out=self.is_out
        )

    def _spelt_alike(self, rows: pl.DataFrame) -> pl.DataFrame:
        known = {per_wafer_name(name): labels for name, labels in self.spellings.items()}
        return with_series(
            rows, [spelt_as(rows[name], known[name]) for name in known if name in rows.columns]
        )

    def _derive_with_history(
        self, recaller: Recaller, tonight: Rows, reduced: Reduced
    ) -> tuple[Joined, pl.Series]:
        """Also says of each logged wafer whether it was revised."""
        ids = pl.concat([NO_ROWS.to_frame().select(KEY), *(rows.select(KEY) for rows in tonight.values())])
        recalled = recaller.recall(ids, self.tables, tonight)
        news = {table.schema: each.news for table, each in recalled.items() if each.news.height}
        reduced.facts = dict(zip(news, park(news.values(), self.folder), strict=True))
        for each in recalled.values():
            supplied = [
                name for name in per_wafer_columns(each.earlier.columns) if each.earlier[name].count()
            ]
            reduced.counts.recalled_columns.update(map(without_prefix, supplied))
        rows = {table: each.rows for table, each in recalled.items()}
        joined = self._derive(rows, reduced.counts)
        steps = {table: each for table, each in recalled.items() if not table.schema.metrology}
        return joined, self._is_revised(joined.logged, steps, recaller)

    def _is_revised(
        self, wafers: pl.DataFrame, steps: dict[Table, Recalled], recaller: Recaller
    ) -> pl.Series:
        """Whether tonight's rows made each wafer or changed its inputs. Reading more columns does not."""
        identity = recaller.identity
        with_fresh_rows = wafers.filter("fresh").select(identity)
        earlier = {
            table: each.earlier.join(with_fresh_rows, identity, how="semi") for table, each in steps.items()
        }
        if not any(rows.height for table, rows in earlier.items() if table.is_last_step or not self.may_wait):
            return wafers["fresh"]
        earlier = {table: self._spelt_alike(each) for table, each in earlier.items()}
        before = derive(earlier, self.profile, may_wait=self.may_wait, set_aside=Counter()).logged
        read_then = set(map(per_wafer_name, recaller.past.inputs))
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

    def _unlogged(self, joined: Joined, counts: WaferCounts) -> list[pl.DataFrame]:
        """Count the wafers that are not ready or not in the logs, and return any of them that are kept."""
        waiting = joined.waiting
        counts.waiting = waiting[:, [*KEY, "since"]]
        counts.set_aside[WAITING] += int(waiting["rows"].sum())
        counts.matched = joined.matched
        counts.odd = joined.odd
        counts.unread = joined.unread
        if joined.unmatched.is_empty():
            return []
        unmatched = joined.unmatched.filter("fresh")
        counts.unmatched = unmatched.select(KEY)
        values = values_of(unmatched, self.profile).to_dict()
        for name, measurement in self.profile.measurements.items():
            if sites := [values[site] for site in measurement.columns]:
                counts.unmatched_results.append(result_sums(unmatched, name, sites))
        if not self.keep_unmatched:
            counts.set_aside[UNMATCHED] += int(joined.unmatched["rows"].sum())
            return []
        time = pl.col("time") if self.profile.columns.time else pl.lit(None, ID_SCHEMA["time"])
        return [joined.unmatched.with_columns(logged=False, revised=False, time=time)]

    def _parts(self, wafers: pl.DataFrame, counts: WaferCounts) -> dict[int, Part]:
        if not wafers["row"].is_sorted():
            wafers = wafers.sort("row")
        if self.lot_groups is None:
            groups = dict(enumerate(in_whole_lots(wafers, PART_WAFERS)))
        else:
            numbers = bucket_numbers(wafers["lot"], self.lot_groups)
            groups = {number: wafers.filter(numbers == number) for number in numbers.unique()}
        frames = []
        for group in groups.values():
            values = values_of(group, self.profile)
            _count(group, values, counts)
            frames += [group[:, ID_SCHEMA.names()], values]
        parked = iter(park(frames, self.folder))
        return {number: Part(ids=next(parked), values=next(parked)) for number in groups}


def problem_of(wafers: pl.DataFrame, profile: Profile) -> pl.Series:
    problem = repeated(None, pl.String(), wafers.height)
    present = set(wafers.columns)
    inputs = [name for name in map(per_wafer_name, profile.inputs) if name in present]
    if all(wafers.get_column(name).has_nulls() for name in inputs):
        is_null = [pl.col(name).is_null() for name in inputs]
        all_null = pl.all_horizontal(pl.lit(True), *is_null)  # true if there are no inputs at all
        problem = problem.set(wafers.with_columns(all_null=all_null)["all_null"], NO_INPUTS)
    if wafers["lot"].has_nulls():
        problem = problem.set(wafers["lot"].is_null(), NO_LOT_ID)
    return problem


def _count(wafers: pl.DataFrame, values: pl.DataFrame, counts: WaferCounts) -> None:
    counts.rows_used += int(wafers["rows"].sum())
    is_usable = wafers["logged"]
    if wafers["problem"].count():
        faulty = wafers[:, ["problem", "rows"]].drop_nulls("problem")
        counts.rows_used -= int(faulty["rows"].sum())
        counts.set_aside.update(dict(faulty.group_by("problem").sum().iter_rows()))
        is_usable &= wafers["problem"].is_null()
    counts.wafers += wafers.height
    counts.usable += int(is_usable.sum())
    usable = values if is_usable.all() else values.filter(is_usable)
    counts.missing.update(usable.null_count().row(0, named=True) if usable.width else {})


def wafers_from_facts(past: Past, profile: Profile, ids: pl.DataFrame) -> Wafers:
    """The latest pass of each of these wafers, and of others that had their ids."""
    tables = find_tables(past.schemas, profile)
    recaller = Recaller(past=past, identity=profile.columns.identity, sources=[], arrived=past.clock.now)
    recalled = recaller.recall(ids, tables, {})
    rows = {table: each.rows.drop("tonight") for table, each in recalled.items()}
    may_wait = any(table.is_last_step for table in tables)
    logged = derive(rows, profile, may_wait=may_wait, set_aside=Counter()).logged
    if logged.is_empty():
        return empty_part(profile).load()
    logged = logged.with_columns(logged=True, revised=False, problem=problem_of(logged, profile)).sort("row")
    return Wafers(logged.select(ID_SCHEMA.names()), values_of(logged, profile))
