"""A bucket's fragments to the rows of each table, with each trace as its summaries."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from hcm_monitor.logs.column_roles import reader_types
from hcm_monitor.logs.names import per_wafer_columns
from hcm_monitor.logs.passes.buckets import Fragment, RowSchema
from hcm_monitor.logs.passes.joining import Table
from hcm_monitor.logs.quick_frames import repeated, without
from hcm_monitor.logs.shapes import repeats
from hcm_monitor.logs.shapes.id_reuse import wafer_numbers
from hcm_monitor.logs.shapes.rows import NO_LOT, ROW_MARKS
from hcm_monitor.logs.shapes.set_aside import NO_LOT_ID, NO_WAFER_ID
from hcm_monitor.logs.wafers import KEY
from hcm_monitor.profile import Profile
from hcm_monitor.storage.scratch import fetch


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
