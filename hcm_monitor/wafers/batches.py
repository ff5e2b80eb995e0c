"""Tables with a row for each lot or run, whose values go to each of its wafers.

They are small, and one run may have wafers in many buckets, so every bucket is given all of tonight's rows.
A history stores the rows as they are, and looks them up by lot or by the run's id.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import polars as pl

from hcm_monitor.errors import SettingError
from hcm_monitor.profile import Profile
from hcm_monitor.readers.names import per_wafer_columns, per_wafer_name, some, without_prefix
from hcm_monitor.storage.tables import ParkedFrame, fetch
from hcm_monitor.wafers.account import WaferCounts
from hcm_monitor.wafers.buckets import Fragment, Rows, Table, load_bucket
from hcm_monitor.wafers.layout import RowSchema
from hcm_monitor.wafers.recall import STORED, Recaller
from hcm_monitor.wafers.repeats import wafer_numbers
from hcm_monitor.wafers.rows import Piece
from hcm_monitor.wafers.table import DUPLICATE, IDS, KEY, REWORK, ROW_BITS

# Of the ids that a bucket is given because a row has come for their lot or run.
REVISITED = RowSchema(metrology=False, kind="wide", columns=tuple(KEY), timed=False)
_OF_WAFER = " of the wafer"


def link_columns(profile: Profile) -> list[str]:
    """List the columns by which a wafer finds its rows."""
    return ["lot", *map(per_wafer_name, profile.columns.batch)]


@dataclass(frozen=True)
class Batches:
    """The rows of lots and runs that wafers can be given: those that are new tonight, and a history's."""

    profile: Profile
    tables: Sequence[Table] = ()
    news: Rows = field(default_factory=dict)  # in the form in which a history stores them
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
        """Take tonight's rows, count them, and keep those that the history does not have as they are."""
        of_batches = [table for table in tables if table.schema.kind == "batch"]
        batches = cls(profile, of_batches, recaller=recaller)
        news = {}
        for table, rows in load_bucket(fragments, of_batches, profile, counts.set_aside)[0].items():
            standing = batches._standing(rows, counts.set_aside)
            counts.rows_used += standing.height
            news[table] = batches._news(table, standing)
        return replace(batches, news=news)

    @property
    def has_last_step(self) -> bool:
        return any(table.is_last_step for table in self.tables)

    def as_last_night(self) -> Self:
        return replace(self, news={})

    def _keys(self, columns: Collection[str]) -> list[str]:
        return [name for name in link_columns(self.profile) if name == "lot" or name in columns]

    def _standing(self, rows: pl.DataFrame, set_aside: Counter[str]) -> pl.DataFrame:
        """Keep the latest row of each lot or run."""
        content = [*self._keys(rows.columns), "time", *per_wafer_columns(rows.columns)]
        distinct = rows.sort("time", "rank").unique(set(content), keep="last", maintain_order=True)
        numbers = wafer_numbers(distinct, self._keys(rows.columns), self.profile.route.ids_reused_after)
        standing = distinct.filter(numbers.is_last_distinct())
        set_aside[DUPLICATE] += rows.height - distinct.height
        set_aside[REWORK] += distinct.height - standing.height
        return standing

    def _news(self, table: Table, rows: pl.DataFrame) -> pl.DataFrame:
        values = per_wafer_columns(rows.columns)
        if self.recaller is None:
            rows = rows.with_columns(run=pl.lit(0, pl.Int64), position="rank")
            return pl.concat([STORED.to_frame(), rows], how="diagonal").select(*STORED, *values)
        rows = self.recaller.as_stored(rows).select(*STORED, *values)
        known = pl.concat([rows.clear(), *self._stored(table, rows)], how="diagonal").sort("run")
        known = known.unique([*self._keys(rows.columns), "time"], keep="last")
        return rows.join(known, ["lot", "time", *values], how="anti", nulls_equal=True, maintain_order="left")

    def _stored(self, table: Table, links: pl.DataFrame) -> list[pl.DataFrame]:
        """Look up the history's rows for any of these lots and runs. One may come twice."""
        if self.recaller is None:
            return []
        found: list[pl.DataFrame] = []
        for key in self._keys(set(table.schema.columns).intersection(links.columns)):
            found += self.recaller.past.facts(key, links[key].drop_nulls().unique(), table.members).values()
        return found

    def revisited(self) -> pl.DataFrame:
        """Find the history's recent wafers that a new row may be for, as a run that is logged late is."""
        if self.recaller is None or not any(rows.height for rows in self.news.values()):
            return IDS.to_frame()
        past = self.recaller.past
        of_logs = [schema for schema in past.schemas if not schema.metrology]
        links = pl.concat(self.news.values(), how="diagonal")
        found = [STORED.to_frame()]
        for key in self._keys(links.columns)[1:]:
            found += past.facts(key, links[key].drop_nulls().unique(), of_logs).values()
        rows = pl.concat(found, how="diagonal")
        lots = pl.concat(
            [links["lot"], rows["lot"].filter(rows["wafer"].is_null())]
        )  # a lot may name its run
        rows = pl.concat(
            [rows, *past.facts("lot", lots.drop_nulls().unique(), of_logs).values()], how="diagonal"
        )
        return rows.filter(self.is_recent).drop_nulls("wafer").select(KEY).unique()

    @property
    def is_recent(self) -> pl.Expr:
        """Test that a stored row is not of an earlier wafer that had the same ids."""
        now = self.recaller.arrived if self.recaller else None
        return (pl.lit(now) - pl.col("arrived") <= self.profile.route.ids_reused_after).fill_null(True)

    def rows_for(self, wafers: pl.DataFrame) -> Rows:
        """Give each of the wafers its lot's or run's row, as if the tables had one for each wafer."""
        links = wafers.select("index", "row", "wafer", "time", *self._keys(wafers.columns))
        found: Rows = {}
        for table in (
            *self.tables,
            *self.tables,
        ):  # twice, since a later table may say which run a lot was in
            if table not in found or found[table].is_empty():
                found[table] = self._rows_of(table, links)
                both = pl.concat(
                    [links, found[table].select("index", *self._keys(found[table].columns))], how="diagonal"
                )
                links = both.group_by("index").agg(pl.all().drop_nulls().first())
        return found

    def _rows_of(self, table: Table, wafers: pl.DataFrame) -> pl.DataFrame:
        """Find each wafer's row in one table. One that could be of several runs gets none.

        A run's id may be unique only within a lot, so a row of the wafer's own lot goes first.
        """
        columns = pl.Schema(STORED | {name: pl.String() for name in self._keys(table.schema.columns)})
        tonight = self.news.get(table, columns.to_frame()).with_columns(fresh=True)
        rows = pl.concat([columns.to_frame(), *self._stored(table, wafers), tonight], how="diagonal")
        keys = self._keys(rows.columns)
        known = [key for key in keys if key in wafers.columns]
        asking = wafers.select("index", pl.col("row", "wafer", "time", *known).name.suffix(_OF_WAFER))
        reach = self.profile.route.ids_reused_after
        since_row = pl.col("time" + _OF_WAFER) - pl.coalesce("time", "arrived")
        fits = [since_row <= reach, pl.col("time") - pl.col("time" + _OF_WAFER) <= reach]
        fits += [pl.col(key) == pl.col(key + _OF_WAFER) for key in known if key != "lot"]

        found = []
        for key in known:
            pairs = asking.join(rows, left_on=key + _OF_WAFER, right_on=key, coalesce=False)
            pairs = pairs.filter(each.fill_null(True) for each in fits)
            asking = asking.join(pairs, "index", how="anti")
            found.append(pairs.filter(pl.struct(keys).n_unique().over("index") == 1))
        latest = pl.concat(found).sort("run", "time", "position").unique("index", keep="last")
        return latest.select(
            "index",
            "time",
            "arrived",
            *per_wafer_columns(rows.columns),
            *(pl.col(name + _OF_WAFER).alias(name) for name in ("row", *KEY)),
            fresh=pl.col("fresh").fill_null(False),
            rows=pl.lit(0, pl.Int64),  # counted once, as they were read
        )

    def lacking(self, table: Table, wafers: pl.DataFrame) -> pl.DataFrame:
        """Describe, for those of the wafers that have none of a table's values, the row that they lack."""
        keys = self._keys(table.schema.columns)
        values = sorted(table.value_columns.difference(keys)) or keys[1:]
        has_none = (pl.col(name).is_null() for name in values if name in wafers.columns)
        names = dict(zip(link_columns(self.profile), ["lot", *self.profile.columns.batch], strict=True))
        ids = [pl.lit(f"{names[key]} ") + pl.col(key) for key in reversed(keys) if key in wafers.columns]
        columns = pl.lit(some(map(without_prefix, values), most=3))
        return wafers.filter(pl.lit(True), *has_none).select(*KEY, batch=pl.coalesce(ids), columns=columns)

    @property
    def rows_to_store(self) -> dict[RowSchema, list[ParkedFrame]]:
        return {table.schema: [rows] for table, rows in self.news.items() if self.recaller and rows.height}


def check_wafer_ids(
    fragments: Sequence[Fragment],
    schemas: Collection[RowSchema],
    files: Sequence[Piece],
    profile: Profile,
    *,
    may_stand_alone: bool,
) -> None:
    """Refuse a file without the wafer id that is no table of lots or runs, but has lost that column."""
    of_wafers = [schema for schema in schemas if schema.kind != "batch" and not schema.metrology]
    labels = set(map(per_wafer_name, profile.labels()))
    per_wafer = {name for schema in of_wafers for name in per_wafer_columns(schema.columns)} - labels
    for schema, rows in fragments:
        if shared := sorted(per_wafer.intersection(schema.columns)):
            reason = f"though other files have {some(map(without_prefix, shared), most=3)} for each wafer"
        elif not (of_wafers or may_stand_alone):
            reason = "here or in any other file of the logs"
        else:
            continue
        cause = f"There is no column {profile.columns.wafer[0]!r}, {reason}."
        remedy = "Export the logs with the wafer id, or correct the profile: columns.wafer or aliases."
        raise SettingError(cause, remedy, files[fetch(rows)["row"][0] >> ROW_BITS].name)
