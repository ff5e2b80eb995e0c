"""Tables with a row for each lot or run, whose values go to each of its wafers.

They are small, and one run may have wafers in many buckets, so every bucket is given all of tonight's rows.
A history stores the rows as they are, and looks them up by lot or by the run's id.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Self

import polars as pl

from hcm_monitor.errors import SettingError
from hcm_monitor.profile import Profile
from hcm_monitor.readers.names import per_wafer_columns, per_wafer_name, without_prefix
from hcm_monitor.storage.tables import ParkedFrame, fetch
from hcm_monitor.wafers.account import WaferCounts
from hcm_monitor.wafers.buckets import Fragment, Rows, Table, load_bucket
from hcm_monitor.wafers.layout import RowSchema
from hcm_monitor.wafers.recall import STORED, Recaller
from hcm_monitor.wafers.repeats import LONGEST_RUN, wafer_numbers
from hcm_monitor.wafers.rows import Piece
from hcm_monitor.wafers.table import DUPLICATE, IDS, KEY, REWORK, ROW_BITS
from hcm_monitor.wording import some

# Of the ids that a bucket is given because a row has come for their lot or run.
REVISITED = RowSchema(metrology=False, kind="wide", columns=tuple(KEY), timed=False)
_OF_WAFER = " of the wafer"
_WITHIN_LOT = r"^\d\d?$"  # a run's id that may count from 1 in each lot


def link_columns(profile: Profile) -> list[str]:
    """List the columns by which a wafer finds its rows."""
    return ["lot", *map(per_wafer_name, profile.columns.batch)]


def _stacked(*tables: pl.DataFrame) -> pl.DataFrame:
    return pl.concat(tables, how="diagonal")


@dataclass(frozen=True)
class Batches:
    """The rows of lots and runs that wafers can be given: those that are new tonight, and a history's."""

    profile: Profile
    tables: Sequence[Table] = ()
    new_rows: Rows = field(default_factory=dict)  # in the form in which a history stores them
    read_rows: Sequence[pl.DataFrame] = ()  # all of tonight
    recaller: Recaller | None = None

    @classmethod
    def read(
        cls,
        fragments: Sequence[Fragment],
        tables: Sequence[Table],
        profile: Profile,
        recaller: Recaller | None,
        counts: WaferCounts,
    ) -> Self:
        """Take tonight's rows, count them, and keep those that the history does not have."""
        of_batches = [table for table in tables if table.schema.kind == "batch"]
        batches = cls(profile, of_batches, recaller=recaller)
        new_rows = {}
        read_rows = []
        for table, rows in load_bucket(fragments, of_batches, profile, counts.set_aside)[0].items():
            counts.rows_used += batches._count_latest(rows, counts.set_aside)
            new_rows[table] = batches._new_among(table, rows.sort("rank"))
            read_rows.append(rows)
            counts.fresh_rows += new_rows[table].height
        return replace(batches, new_rows=new_rows, read_rows=read_rows)

    @property
    def has_last_step(self) -> bool:
        return any(table.is_last_step for table in self.tables)

    @property
    def rows_to_store(self) -> dict[RowSchema, list[ParkedFrame]]:
        return {
            table.schema: [rows] for table, rows in self.new_rows.items() if self.recaller and rows.height
        }

    def as_last_night(self) -> Self:
        return replace(self, new_rows={})

    def _keys(self, columns: Collection[str]) -> list[str]:
        return [name for name in link_columns(self.profile) if name == "lot" or name in columns]

    def _context(self, columns: Collection[str]) -> list[str]:
        names = map(per_wafer_name, self.profile.columns.context)
        return [name for name in names if name in columns and name not in link_columns(self.profile)]

    def _count_latest(self, rows: pl.DataFrame, set_aside: Counter[str]) -> int:
        distinct = rows.unique(["lot", "time", *per_wafer_columns(rows.columns)])
        keys = self._keys(rows.columns)
        reused_after = self.profile.route.ids_reused_after
        if keys[1:]:  # of runs
            keys += self._context(rows.columns)
            reused_after = LONGEST_RUN
        latest = wafer_numbers(distinct, keys, reused_after).n_unique()
        set_aside[DUPLICATE] += rows.height - distinct.height
        set_aside[REWORK] += distinct.height - latest
        return latest

    def _new_among(self, table: Table, rows: pl.DataFrame) -> pl.DataFrame:
        """Keep all that a file says of a lot or run, if some row is new or the file has gone back to one.

        So an old row that is read again, or copied to another file, never undoes a correction.
        """
        values = per_wafer_columns(rows.columns)
        if self.recaller is None:
            rows = rows.with_columns(run=pl.lit(0, pl.Int64), position="rank")
            return _stacked(STORED.to_frame(), rows).select(*STORED, *values)
        rows = self.recaller.as_stored(rows).select(*STORED, *values)
        stored = _stacked(rows.clear(), *self._stored(table, rows)).sort("run", "position")
        content = ["lot", "time", *values]
        unknown = rows.join(stored, content, how="anti", nulls_equal=True)
        in_file = ["source", *self._keys(rows.columns)]
        said_last = stored.unique(in_file, keep="last")
        changed = rows.unique(in_file, keep="last").join(said_last, in_file, how="semi", nulls_equal=True)
        changed = changed.join(said_last, ["source", *content], how="anti", nulls_equal=True)
        return rows.join(
            pl.concat([unknown, changed]), in_file, how="semi", nulls_equal=True, maintain_order="left"
        )

    def _stored(self, table: Table, links: pl.DataFrame) -> list[pl.DataFrame]:
        """Look up the history's rows for any of these lots and runs. One may come twice."""
        return self._look_up(links, set(table.schema.columns), table.members)

    def _look_up(self, links: pl.DataFrame, by: set[str], among: Collection[RowSchema]) -> list[pl.DataFrame]:
        if self.recaller is None:
            return []
        found: list[pl.DataFrame] = []
        for key in self._keys(by.intersection(links.columns)):
            found += self.recaller.past.facts(key, links[key].drop_nulls().unique(), among).values()
        return found

    def revisited(self) -> pl.DataFrame:
        """Find the history's recent wafers that a new row may be for, as a run that is logged late is."""
        return self._wafers_for(list(self.new_rows.values()))

    def lots_named(self) -> set[str]:
        """Find the lots that tonight's rows are for, whether those are new or not."""
        tables = [self._wafers_for(self.read_rows), *self.read_rows]
        return {lot for table in tables for lot in table["lot"].drop_nulls()}

    def _wafers_for(self, tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
        if self.recaller is None or not any(rows.height for rows in tables):
            return IDS.to_frame()
        of_logs = [schema for schema in self.recaller.past.schemas if not schema.metrology]
        of_batches = [schema for schema in of_logs if schema.kind == "batch"]
        links = _stacked(*tables)
        for _ in self.tables[1:]:  # a wafer may reach the row through its lot's, or another run's
            links = _stacked(links, *self._look_up(links, set(links.columns), of_batches))
        rows = _stacked(STORED.to_frame(), *self._look_up(links, set(links.columns), of_logs))
        return rows.filter(self.is_recent).drop_nulls("wafer").select(KEY).unique()

    @property
    def is_recent(self) -> pl.Expr:
        """Test that a stored row is not of an earlier wafer that had the same ids."""
        now = self.recaller.arrived if self.recaller else None
        return (pl.lit(now) - pl.col("arrived") <= self.profile.route.ids_reused_after).fill_null(True)

    def rows_for(self, wafers: pl.DataFrame) -> Rows:
        """Give each of the wafers its lot's or run's row, as if the tables had one for each wafer."""
        known = [*self._keys(wafers.columns), *self._context(wafers.columns)]
        links = wafers.select("index", "row", "wafer", "time", "arrived", *known)
        while True:
            found = {table: self._rows_of(table, links) for table in self.tables}
            ids = [rows.select("index", *self._keys(rows.columns)) for rows in found.values()]
            more = _stacked(links, *ids).group_by("index").agg(pl.all().drop_nulls().first())
            if more.count().sum_horizontal().item() == links.count().sum_horizontal().item():
                return found
            links = more  # some table has said which run a lot, or another run, was in

    def _rows_of(self, table: Table, wafers: pl.DataFrame) -> pl.DataFrame:
        """Find each wafer's row in one table. A row of its own lot goes first."""
        keys = self._keys(table.schema.columns)
        none = pl.Schema(STORED | dict.fromkeys(keys, pl.String())).to_frame()
        tonight = self.new_rows.get(table, none).with_columns(fresh=True)
        rows = _stacked(none, *self._stored(table, wafers), tonight)
        runs = [key for key in keys[1:] if key in wafers.columns]
        context = self._context(set(wafers.columns).intersection(rows.columns)) if runs else []
        of_wafer = pl.col("row", *KEY, "time", "arrived", *runs, *context)
        own = wafers.select("index", of_wafer.name.suffix(_OF_WAFER))
        reach = self.profile.route.ids_reused_after
        fits = [pl.col(run) == pl.col(run + _OF_WAFER) for run in runs]
        fits.append(pl.col("time" + _OF_WAFER) - pl.coalesce("time", "arrived") <= reach)
        # A wafer that has its last step's time was in no upstream run that came after that.
        is_before = table.is_upstream and runs and not self.has_last_step
        fits.append(pl.col("time") - pl.col("time" + _OF_WAFER) <= (LONGEST_RUN if is_before else reach))

        found = []
        for key in ("lot", *runs):
            is_for_any_lot = pl.col("lot").is_null() | ~pl.col(key).str.contains(_WITHIN_LOT)
            offered = rows if key == "lot" else rows.filter(is_for_any_lot)
            pairs = own.join(offered, left_on=key + _OF_WAFER, right_on=key, coalesce=False)
            found.append(pairs.filter(each.fill_null(True) for each in fits))
            own = own.join(found[-1], "index", how="anti")
        pairs = pl.concat(found)
        for name in context:  # two tools may each have a run of this id
            is_alike = pl.col(name).eq_missing(pl.col(name + _OF_WAFER))
            pairs = pairs.filter(is_alike | ~is_alike.any().over("index"))
        return _latest(pairs, keys, LONGEST_RUN if keys[1:] else reach).select(
            "index",
            "time",
            "first_time",
            "arrived",
            *per_wafer_columns(rows.columns),
            *(pl.col(name + _OF_WAFER).alias(name) for name in ("row", *KEY)),
            fresh=pl.col("fresh").fill_null(False),
            rows=pl.lit(0, pl.Int64),  # counted once, as they were read
        )

    def without_row(self, table: Table, wafers: pl.DataFrame) -> pl.DataFrame:
        """Name the lot or run of each of the wafers that has none of a table's values."""
        keys = self._keys(table.schema.columns)
        values = sorted(table.value_columns.difference(keys)) or keys[1:]
        has_none = (pl.col(name).is_null() for name in values if name in wafers.columns)
        names = dict(zip(link_columns(self.profile), ["lot", *self.profile.columns.batch], strict=True))
        key = [key for key in keys if key in wafers.columns][-1]
        batch = (f"{names[key]} " + pl.col(key)).fill_null(f"a blank {names[key]}")
        columns = pl.lit(some(map(without_prefix, values), most=3))
        return wafers.filter(pl.lit(bool(values)), *has_none).select(*KEY, batch=batch, columns=columns)


def _latest(pairs: pl.DataFrame, keys: list[str], reused_after: timedelta) -> pl.DataFrame:
    """Choose among the rows that fit each wafer: the latest of the run that is nearest to it in time.

    A wafer that could be of several runs gets none.
    """
    apart = [(pl.col(name) - pl.col(name + _OF_WAFER)).abs() for name in ("time", "arrived")]
    distance = pl.coalesce(*apart, timedelta(0))
    nearest = pl.col("time").filter(distance == distance.min())
    pairs = pairs.with_columns(start=nearest.min().over("index"), end=nearest.max().over("index"))
    is_of_one_run = (pl.col("end") - pl.col("start") <= reused_after).fill_null(True)
    is_near = ((pl.col("time") - pl.col("end")).abs() <= reused_after).fill_null(True)
    pairs = pairs.filter(is_of_one_run, is_near, pl.struct(keys).n_unique().over("index") == 1)
    pairs = pairs.with_columns(first_time=pl.min("time").over("index"))
    corrected = pairs.filter(pl.col("run") == pl.max("run").over("index", "source"))  # by their own file
    return corrected.sort("time", "run", "source", "position").unique("index", keep="last")


def check_wafer_ids(
    fragments: Sequence[Fragment],
    schemas: Collection[RowSchema],
    stored: Collection[RowSchema] | None,
    files: Sequence[Piece],
    profile: Profile,
) -> None:
    """Refuse a file without the wafer id that is no table of lots or runs, as one that has lost that column.

    `schemas` are those of tonight's files, and `stored` those of a history.
    """
    labels = set(map(per_wafer_name, profile.labels()))
    for schema, rows in fragments:
        has_run = any(run in schema.columns for run in link_columns(profile)[1:])
        others = [*schemas] if has_run else [*schemas, *(stored or ())]
        of_wafers = [other for other in others if other.kind != "batch" and not other.metrology]
        by_wafer = {name for other in of_wafers for name in other.columns}
        own = set(per_wafer_columns(schema.columns))
        if shared := sorted(by_wafer & own - labels):
            reason = f"though other files have {some(map(without_prefix, shared), most=3)} for each wafer"
        elif not has_run and own <= by_wafer:
            reason = "and no input or context that only its lots have"
        elif not of_wafers and stored is None:
            reason = "here or in any other file of the logs"
        else:
            continue
        cause = f"There is no column {profile.columns.wafer[0]!r}, {reason}."
        remedy = "Leave this file out, export it with the wafer id, or correct columns.wafer or aliases."
        raise SettingError(cause, remedy, files[fetch(rows)["row"][0] >> ROW_BITS].name)
