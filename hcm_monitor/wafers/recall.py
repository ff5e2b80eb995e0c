"""Tonight's rows together with those that earlier nights read of the same wafers.

A row that a history keeps is a fact. Beside its ids, time and values it has its `source`, its `position`
there, the `run` that read it, the line's time when it `arrived`, and whether its file was `reread`: read
again unchanged, because the profile had changed.

Some marks last for one run. `tonight`: this run read the row, perhaps again in a file that grew. `fresh`:
no earlier run read the same content, in any file. `first_run` and `last_run`: when that content first came
in any file, and in its own. `is_news`: the latter is this run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

import polars as pl

from hcm_monitor.readers.clock import CLOCK_LAG, LineClock
from hcm_monitor.readers.names import natural_order, per_wafer_columns, varying_columns
from hcm_monitor.wafers.buckets import RowSchema
from hcm_monitor.wafers.joining import Table
from hcm_monitor.wafers.rows import ROW_BITS, ROW_MARKS
from hcm_monitor.wafers.table import ID_SCHEMA, KEY

_RECALLED_ROWS = 1 << 61  # a fact's `row` is at least this, so a wafer takes its place from tonight's rows
ARRIVAL = ("first_run", "last_run")
OF_HISTORY = ("arrived", "fresh", "tonight", "is_news", *ARRIVAL)  # columns that rows have only with one
FACT_SCHEMA = pl.Schema(
    {name: ID_SCHEMA[name] for name in (*KEY, "time")}
    | {"source": pl.String(), "position": pl.Int64(), "run": pl.Int64()}
    | {"arrived": ID_SCHEMA["time"], "reread": pl.Boolean()}
)
NO_ROWS = pl.Schema(
    {name: ID_SCHEMA[name] for name in ("row", *KEY, "time")} | {"rank": pl.Int64, "rows": pl.Int64}
)


class Past(Protocol):
    """What a history knows before tonight. It is sent to workers."""

    @property
    def schemas(self) -> Sequence[RowSchema]:
        """Of every table that it has facts of."""

    @property
    def run(self) -> int:
        """Tonight's number."""

    @property
    def clock(self) -> LineClock: ...

    @property
    def unchanged_files(self) -> frozenset[str]: ...

    @property
    def inputs(self) -> Sequence[str]:
        """The inputs and context that the last night read."""

    def facts(self, column: str, values: pl.Series) -> Mapping[RowSchema, pl.DataFrame]:
        """Those of these lots or wafers."""


@dataclass(frozen=True)
class Recalled:
    rows: pl.DataFrame  # all that stand, with `arrived`, `tonight`, and `fresh` if never seen before
    earlier: pl.DataFrame  # the same as of last night
    news: pl.DataFrame  # the facts to add
    readings: pl.DataFrame  # which file told of which wafer, with `tonight` and `fresh`


@dataclass(frozen=True)
class Recaller:
    past: Past
    identity: list[str]
    sources: list[str]  # tonight's, in the order of their names
    arrived: datetime | None

    def recall(
        self, ids: pl.DataFrame, tables: Sequence[Table], tonight: Mapping[Table, pl.DataFrame]
    ) -> dict[Table, Recalled]:
        """All rows of these wafers."""
        ids = ids.select(self.identity).unique()
        dealt_by = self.identity[0]
        facts = self.past.facts(dealt_by, ids[dealt_by].unique())
        recalled = {}
        for table in tables:
            found = [rows for schema, rows in facts.items() if schema in table.members]
            of_table = pl.concat([FACT_SCHEMA.to_frame(), *found], how="diagonal")
            of_table = of_table.join(ids, self.identity, how="semi")
            if table in tonight or of_table.height:
                recalled[table] = self._merge(tonight.get(table, NO_ROWS.to_frame()), of_table, table.schema)
        return recalled

    def _merge(self, tonight: pl.DataFrame, facts: pl.DataFrame, schema: RowSchema) -> Recalled:
        """Both are of one table."""
        if self.arrived:  # a later time is from a jump of the clock that has been undone
            facts = facts.with_columns(pl.col("arrived").clip(upper_bound=self.arrived))
        recalled = facts.with_columns(row=_RECALLED_ROWS + pl.int_range(pl.len()), rows=pl.lit(0, pl.Int64))
        rows = pl.concat([recalled, self._as_facts(tonight)], how="diagonal")
        values = per_wafer_columns(rows.columns) + varying_columns(rows.columns)
        values += ["label"] if schema.kind == "long" else []
        rows = rows.with_columns(content=rows.select(*KEY, "time", *values).hash_rows())

        is_tonight = pl.col("run") == self.past.run
        rows = rows.with_columns(
            arrived=pl.col("arrived").min().over("source", "content"),
            tonight=is_tonight,
            fresh=is_tonight.all().over("content") & ~pl.col("reread"),
        )
        if facts.height:
            rows = _with_arrival(rows, self.identity)
        else:
            rows = rows.with_columns(first_run="run", last_run="run")
        rows = rows.with_columns(is_news=pl.col("last_run") == self.past.run)
        news = rows.filter(is_tonight).join(self._unchanged(rows, schema), self._reading(schema), how="anti")
        stored = [*values, *(name for name in ROW_MARKS if name in rows.columns)]
        kept = ["row", "rank", *KEY, "time", "rows", *OF_HISTORY, *stored]
        standing = self._standing(rows, schema, values) if facts.height else rows
        earlier = self._standing(rows.filter(~is_tonight), schema, values).drop("tonight")
        return Recalled(
            rows=_ranked(standing, schema).select(kept),
            earlier=_ranked(earlier, schema).select(name for name in kept if name != "tonight"),
            news=news.sort("row").select(*FACT_SCHEMA, *stored),
            readings=rows.select("source", *self.identity, "tonight", "fresh"),
        )

    def _as_facts(self, rows: pl.DataFrame) -> pl.DataFrame:
        file_number = rows["rank"] // (1 << ROW_BITS)
        source = pl.Series(self.sources, dtype=pl.String).gather(file_number)
        return rows.drop("rank").with_columns(
            source=source,
            position=rows["rank"] % (1 << ROW_BITS),
            run=pl.lit(self.past.run, pl.Int64),
            arrived=pl.lit(self.arrived, FACT_SCHEMA["arrived"]),
            reread=source.is_in([name for name in self.sources if name in self.past.unchanged_files]),
        )

    def _reading(self, schema: RowSchema) -> list[str]:
        """What one file says of one wafer is compared and replaced as a whole. A summary spans files."""
        return self.identity if schema.kind == "trace" else ["source", *self.identity]

    def _unchanged(self, rows: pl.DataFrame, schema: RowSchema) -> pl.DataFrame:
        """The readings that are tonight as they were last time, as most are in a file that grows."""
        reading = self._reading(schema)
        by_run = rows.sort("run", "position").group_by(*reading, "run", maintain_order=True).agg("content")
        repeated = pl.col("content") == pl.col("content").shift().over(reading)
        return by_run.filter(repeated, run=self.past.run)

    def _standing(self, rows: pl.DataFrame, schema: RowSchema, values: list[str]) -> pl.DataFrame:
        """A file that is read again corrects its own rows. Only a row that it empties withdraws a result.

        One that it has merely dropped stays true, unless it would overrule what the file says now: then
        its time was wrong. A result may just as well have come out of order, so that takes the same values,
        or a time still to come.
        """
        if rows.is_empty():
            return rows
        run = pl.col("run")
        time = pl.col("time")
        of_wafer = ["source", *self.identity]
        of_reading = [*of_wafer, "label"] if schema.kind == "long" else of_wafer
        rows = rows.with_columns(is_latest=run == run.max().over(of_reading), blanks=0, readings=0)
        if values and schema.kind != "trace":
            blanks = rows.select(pl.col(values).is_null()).hash_rows()
            rows = rows.with_columns(blanks=blanks, readings=rows.select(values).hash_rows())
        is_replaced = run < run.max().over(*of_reading, "time", "blanks")
        latest_time = time.filter("is_latest").max()
        had_wrong_time = time > latest_time.over(of_reading)
        if schema.metrology:
            is_emptied = pl.all_horizontal(time.is_not_null(), *(pl.col(name).is_null() for name in values))
            is_replaced |= run < run.filter(is_emptied).max().over(*of_reading, "time")
            had_wrong_time &= time > pl.col("arrived") + CLOCK_LAG
            had_wrong_time |= time > latest_time.over(*of_reading, "readings")
        return _as_read_now(rows, of_wafer).filter(~(is_replaced | had_wrong_time).fill_null(False))


def _as_read_now(rows: pl.DataFrame, of_wafer: list[str]) -> pl.DataFrame:
    """Drop the rows that a file still had when it was read again with other settings, and no others."""
    if not rows["reread"].any():
        return rows
    rows = rows.with_columns(version=pl.col("run").rank("dense").over(of_wafer))
    rows = rows.with_columns(gone_from=pl.col("version").max().over("source", "content") + 1)
    rereads = rows.filter("reread").select(*of_wafer, gone_from="version")
    return rows.join(rereads, rereads.columns, how="anti", maintain_order="left")


def _with_arrival(rows: pl.DataFrame, identity: list[str]) -> pl.DataFrame:
    """Add `first_run` and `last_run`. What a file has dropped and then says again has come anew."""
    run = pl.col("run")
    last_run = pl.col("last_run")
    of_wafer = ["source", *identity]
    of_content = ["source", "content"]
    unbroken = [*of_content, "times_absent"]
    rows = rows.with_columns(
        times_absent=run.rank("dense").over(of_wafer) - run.rank("dense").over(of_content)
    )
    rows = rows.with_columns(last_run=run.min().over(unbroken))
    if rows["reread"].any():  # such a row may have other columns now, but came when it was first read
        before = last_run.filter(~pl.col("reread")).max()
        first_read = pl.coalesce(before.over(*of_wafer, "position"), before.over(of_wafer))
        rows = rows.with_columns(first_read=pl.when("reread", last_run == run).then(first_read))
        rows = rows.with_columns(last_run=pl.col("first_read").min().over(unbroken).fill_null(last_run))
    has_returned = last_run > last_run.min().over(of_content)
    in_any_file = last_run.min().over("content")
    return rows.with_columns(first_run=pl.when(has_returned).then(last_run).otherwise(in_any_file))


def _ranked(rows: pl.DataFrame, schema: RowSchema) -> pl.DataFrame:
    """Add `rank`: by arrival, and then as one run would have it, by name and by place in the file.

    A whole row that is in two files is a copy. One site may well read the same on two visits to the gauge.
    """
    names = sorted(rows["source"].unique(), key=natural_order)
    by_name = pl.col("source").cast(pl.Enum(names))
    orders: dict[str, list[str | pl.Expr]] = {
        "trace": ["run", by_name, "position", "time"],
        "wide": ["first_run", by_name, "run", "position"],
        "long": ["last_run", by_name, "run", "position"],
    }
    return rows.sort(orders[schema.kind]).with_columns(rank=pl.int_range(pl.len()))
