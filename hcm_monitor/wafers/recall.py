"""Tonight's rows together with those that a history has stored of the same wafers.

Beside its ids, time and values, a stored row has its `source`, its `position` there, the `run` that read it,
the line's time when it `arrived`, and whether its file was `reread`: read again unchanged, because the
profile had changed. These columns last for one run:

tonight      this run read the row, perhaps again in a file that grew
fresh        no earlier run read the same content, in any file
first_run    when that content first came, in any file
last_run     when it first came in its own file
is_news      `last_run` is this run
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol, Self

import polars as pl

from hcm_monitor.paths import as_utf8
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import repeated
from hcm_monitor.readers.names import natural_order, per_wafer_columns, varying_columns
from hcm_monitor.readers.times import CLOCK_LAG, LineClock
from hcm_monitor.wafers.account import Findings
from hcm_monitor.wafers.buckets import Rows, Table
from hcm_monitor.wafers.layout import RowSchema
from hcm_monitor.wafers.rows import RARE_COLUMNS, Piece
from hcm_monitor.wafers.table import ID_SCHEMA, IDS, KEY, ROW_BITS

OF_HISTORY = ("arrived", "fresh", "tonight", "is_news", "first_run", "last_run")
_TIME = ID_SCHEMA["time"]
_ORIGIN = {"source": pl.String(), "position": pl.Int64(), "run": pl.Int64()}
STORED = pl.Schema({**IDS, "time": _TIME, **_ORIGIN, "arrived": _TIME, "reread": pl.Boolean()})
_NO_ROWS = pl.Schema({**IDS, "time": _TIME} | dict.fromkeys(["row", "rank", "rows"], pl.Int64())).to_frame()
_FIRST_STORED_ROW = 1 << 61  # above any `row` of tonight, so that a wafer takes its place from tonight's rows


class Past(Protocol):
    """What a history knows before tonight. It is sent to workers."""

    @property
    def schemas(self) -> Sequence[RowSchema]:
        """Of every table that it has rows of."""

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

    def facts(
        self, column: str, values: pl.Series, among: Collection[RowSchema]
    ) -> Mapping[RowSchema, pl.DataFrame]:
        """Load some tables' stored rows of these lots, wafers or runs."""


def as_all_new(rows: pl.DataFrame) -> pl.DataFrame:
    """Give rows that are read without a history the columns that they would have in its first run."""
    is_new = [repeated(True, pl.Boolean(), rows.height, name) for name in ("fresh", "is_news")]
    runs = [repeated(0, pl.Int64(), rows.height, name) for name in ("first_run", "last_run")]
    return rows.hstack([*is_new, *runs, repeated(None, _TIME, rows.height, "arrived")])


@dataclass(frozen=True)
class Recalled:
    """One table's rows of some wafers."""

    rows: pl.DataFrame  # all that stand
    earlier: pl.DataFrame  # the same as of last night, without `tonight`
    news: pl.DataFrame  # those to store
    readings: pl.DataFrame  # which file told of which wafer, with `tonight` and `fresh`


@dataclass(frozen=True)
class Recaller:
    past: Past
    identity: list[str]
    sources: list[str]  # tonight's, in the order of their names
    arrived: datetime | None

    @classmethod
    def for_files(cls, past: Past, profile: Profile, files: Sequence[Piece], findings: Findings) -> Self:
        by_name = sorted(files, key=lambda file: file.rank)
        sources = [as_utf8(file.path) if file.path else f"run {past.run}, {file.name}" for file in by_name]
        return cls(past, profile.columns.identity, sources, past.clock.after(findings.newest_times).now)

    def recall(self, ids: pl.DataFrame, tables: Sequence[Table], tonight: Rows) -> dict[Table, Recalled]:
        """Merge the stored rows of these wafers with tonight's."""
        ids = ids.select(self.identity).unique()
        tables = [table for table in tables if table.schema.kind != "batch"]
        schemas = {schema for table in tables for schema in table.members}
        by_schema = self.past.facts(self.identity[0], ids[self.identity[0]].unique(), schemas)
        recalled = {}
        for table in tables:
            found = [rows for schema, rows in by_schema.items() if schema in table.members]
            stored = pl.concat([STORED.to_frame(), *found], how="diagonal")
            stored = stored.join(ids, self.identity, how="semi")
            if table in tonight or stored.height:
                recalled[table] = self._merge(tonight.get(table, _NO_ROWS), stored, table.schema)
        return recalled

    def _merge(self, tonight: pl.DataFrame, stored: pl.DataFrame, schema: RowSchema) -> Recalled:
        if self.arrived:  # a later time is from a jump of the clock that has been undone
            stored = stored.with_columns(pl.col("arrived").clip(upper_bound=self.arrived))
        stored = stored.with_columns(row=_FIRST_STORED_ROW + pl.int_range(pl.len()), rows=pl.lit(0, pl.Int64))
        rows = pl.concat([stored, self.as_stored(tonight)], how="diagonal")
        values = per_wafer_columns(rows.columns) + varying_columns(rows.columns)
        values += ["label"] if schema.kind == "long" else []
        rows = rows.with_columns(content=rows.select(*KEY, "time", *values).hash_rows())

        is_tonight = pl.col("run") == self.past.run
        rows = rows.with_columns(
            arrived=pl.col("arrived").min().over("source", "content"),
            tonight=is_tonight,
            fresh=is_tonight.all().over("content") & ~pl.col("reread"),
        )
        rows = self._with_runs(rows) if stored.height else rows.with_columns(first_run="run", last_run="run")
        rows = rows.with_columns(is_news=pl.col("last_run") == self.past.run)
        columns = [*values, *(name for name in RARE_COLUMNS if name in rows.columns)]
        kept = [*_NO_ROWS.columns, *OF_HISTORY, *columns]
        standing = self._standing(rows, schema, values) if stored.height else rows
        earlier = self._standing(rows.filter(~is_tonight), schema, values)
        return Recalled(
            rows=_ranked(standing, schema).select(kept),
            earlier=_ranked(earlier, schema).select(kept).drop("tonight"),
            news=self._changed(rows, schema).sort("row").select(*STORED, *columns),
            readings=rows.select("source", *self.identity, "tonight", "fresh"),
        )

    def as_stored(self, rows: pl.DataFrame) -> pl.DataFrame:
        source = pl.Series(self.sources, dtype=pl.String).gather(rows["rank"] // (1 << ROW_BITS))
        return rows.drop("rank").with_columns(
            source=source,
            position=rows["rank"] % (1 << ROW_BITS),
            run=pl.lit(self.past.run, pl.Int64),
            arrived=pl.lit(self.arrived, _TIME),
            reread=source.is_in([name for name in self.sources if name in self.past.unchanged_files]),
        )

    def _with_runs(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add `first_run` and `last_run`. What a file has dropped and then says again has come anew."""
        run = pl.col("run")
        last_run = pl.col("last_run")
        of_wafer = ["source", *self.identity]
        of_content = ["source", "content"]
        unbroken = [*of_content, "times_absent"]
        times_absent = run.rank("dense").over(of_wafer) - run.rank("dense").over(of_content)
        rows = rows.with_columns(times_absent=times_absent).with_columns(last_run=run.min().over(unbroken))
        if rows["reread"].any():  # such a row may have other columns tonight, but came when it was first read
            before = last_run.filter(~pl.col("reread")).max()
            first_read = pl.coalesce(before.over(*of_wafer, "position"), before.over(of_wafer))
            rows = rows.with_columns(first_read=pl.when("reread", last_run == run).then(first_read))
            rows = rows.with_columns(last_run=pl.col("first_read").min().over(unbroken).fill_null(last_run))
        has_returned = last_run > last_run.min().over(of_content)
        in_any_file = last_run.min().over("content")
        return rows.with_columns(first_run=pl.when(has_returned).then(last_run).otherwise(in_any_file))

    def _changed(self, rows: pl.DataFrame, schema: RowSchema) -> pl.DataFrame:
        """Keep tonight's rows, unless their file says of the wafer just what it said last time."""
        spans_files = schema.kind == "trace"
        reading = self.identity if spans_files else ["source", *self.identity]
        by_run = rows.sort("run", "position").group_by(*reading, "run", maintain_order=True).agg("content")
        is_as_before = pl.col("content") == pl.col("content").shift().over(reading)
        return rows.filter("tonight").join(
            by_run.filter(is_as_before, run=self.past.run), reading, how="anti"
        )

    def _standing(self, rows: pl.DataFrame, schema: RowSchema, values: list[str]) -> pl.DataFrame:
        """Drop the rows that their own file has corrected since. Only an emptied row withdraws a result.

        A row that the file has merely dropped stays true, unless it would overrule what the file says now:
        then its time was wrong. A result may just as well have come out of order, so that takes the same
        values, or a time still to come.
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
        scanned = ["footprints"] if "footprints" in rows.columns else []  # a rescan is no correction
        is_replaced = run < run.max().over(*of_reading, "time", "blanks", *scanned)
        latest_time = time.filter("is_latest").max()
        had_wrong_time = time > latest_time.over(of_reading)
        if schema.metrology:
            is_emptied = pl.all_horizontal(time.is_not_null(), *(pl.col(name).is_null() for name in values))
            is_replaced |= run < run.filter(is_emptied).max().over(*of_reading, "time")
            had_wrong_time &= time > pl.col("arrived") + CLOCK_LAG
            had_wrong_time |= time > latest_time.over(*of_reading, "readings")
        return _as_reread(rows, of_wafer).filter(~(is_replaced | had_wrong_time).fill_null(False))


def _as_reread(rows: pl.DataFrame, of_wafer: list[str]) -> pl.DataFrame:
    """Drop the rows that a file still had when it was read again with other settings, and no others."""
    if not rows["reread"].any():
        return rows
    rows = rows.with_columns(version=pl.col("run").rank("dense").over(of_wafer))
    rows = rows.with_columns(gone_from=pl.col("version").max().over("source", "content") + 1)
    rereads = rows.filter("reread").select(*of_wafer, gone_from="version")
    return rows.join(rereads, rereads.columns, how="anti", maintain_order="left")


def _ranked(rows: pl.DataFrame, schema: RowSchema) -> pl.DataFrame:
    """Add `rank`: by arrival, and then as one run would have it, by name and by place in the file.

    A whole row that is in two files is a copy. One site may well read the same on two visits to the gauge.
    """
    by_name = pl.col("source").cast(pl.Enum(sorted(rows["source"].unique(), key=natural_order)))
    orders: dict[str, list[str | pl.Expr]] = {
        "trace": ["run", by_name, "position", "time"],
        "wide": ["first_run", by_name, "run", "position"],
        "long": ["last_run", by_name, "run", "position"],
    }
    return rows.sort(orders[schema.kind]).with_columns(rank=pl.int_range(pl.len()))
