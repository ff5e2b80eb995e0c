"""Write a run's tables in input order, a bounded number of rows at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl
import polars.selectors as cs
import pyarrow.parquet as pq

from hcm_monitor.history.runs import scan
from hcm_monitor.logs import Part
from hcm_monitor.logs.passes.reduce import value_types
from hcm_monitor.logs.wafers import ID_SCHEMA
from hcm_monitor.nightly.parts import SLICE, Scored
from hcm_monitor.profile import Profile
from hcm_monitor.storage.scratch import fetch
from hcm_monitor.table.columns import KEY


def empty_part(profile: Profile) -> Part:
    return Part(ID_SCHEMA.to_frame(), pl.Schema(value_types(profile)).to_frame())


def thinned(rows: pl.LazyFrame, most: int) -> pl.DataFrame:
    """At most about `most` of a run's wafers, picked by their names."""
    count = rows.select(pl.len()).collect(engine="streaming").item()
    return rows.filter(pl.struct(KEY).hash() % (1 + count // most) == 0).collect(engine="streaming")


def write_frames(path: Path, frames: Iterable[pl.DataFrame]) -> None:
    """One Parquet file from frames of one schema; no frames, no file."""
    writer = None
    try:
        for frame in frames:
            table = frame.to_arrow(compat_level=pl.CompatLevel.oldest())
            text = frame.select(cs.string()).columns
            writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=text, compression="zstd")
            writer.write_table(table, row_group_size=16_384)
    finally:
        if writer:
            writer.close()


def _in_order(parts: list[Scored]) -> Iterator[pl.DataFrame]:
    """Merge the parts, each of which is sorted by `row` and lies in slices of SLICE rows."""
    waiting = [iter(part.wafers) for part in parts]
    heads = {i: fetch(next(slices)) for i, slices in enumerate(waiting)}
    yield heads[0].clear().drop("row")
    while heads := {i: head for i, head in heads.items() if head.height}:
        limit = min(head["row"][-1] for head in heads.values())
        counts = {i: head["row"].search_sorted(limit, "right") for i, head in heads.items()}
        yield pl.concat(heads[i].head(count) for i, count in counts.items()).sort("row", *KEY).drop("row")
        for i, count in counts.items():
            heads[i] = heads[i].slice(count)
            if heads[i].height < SLICE // 2 and (more := next(waiting[i], None)) is not None:
                heads[i] = pl.concat([heads[i], fetch(more)])


def write_predictions(path: Path, parts: list[Scored], chosen: pl.DataFrame) -> None:
    how = pl.when("random").then(pl.lit("random")).otherwise(pl.lit("priority"))
    marks = chosen.select(*KEY, how.alias("chosen"), "chance")
    write_frames(
        path,
        (
            fetch(part.issued).drop("row").join(marks, KEY, how="left", maintain_order="left")
            for part in parts
        ),
    )


def write_tables(folder: Path, parts: list[Scored], chosen: pl.DataFrame | None, carry: Path | None) -> None:
    frames = _in_order(parts)
    lots = pl.concat(part.lots for part in parts)
    if carry:
        wafers = _after(scan(carry / "wafers.parquet").collect(), pl.concat(frames), KEY)
        frames = iter([wafers.sort("updated", maintain_order=True)])
        lots = _after(scan(carry / "lots.parquet").collect(), lots, ["lot"])
    write_frames(folder / "wafers.parquet", frames)
    lots = lots.sort("severity", "lot", descending=[True, False])
    lots.write_parquet(folder / "lots.parquet")
    _write_csv(
        folder / "flagged_lots.csv",
        lots.filter(status="flagged").with_columns(pl.col("reasons").list.join("; ")),
    )
    if chosen is not None:
        _write_csv(folder / "measure_next.csv", chosen)


def _after(earlier: pl.DataFrame, later: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    return pl.concat(
        [earlier.join(later, key, how="anti", maintain_order="left"), later], how="diagonal_relaxed"
    ).select(later.columns)


def _write_csv(path: Path, table: pl.DataFrame) -> None:
    """For Excel: a byte-order mark, and an apostrophe before text that it would run as a formula."""
    formula = r"^([=+\-@\t\r])"
    table = table.with_columns(cs.string().str.replace(formula, "'$1"), cs.float().round_sig_figs(5))
    table.columns = [f"'{name}" if name[:1] in tuple("=+-@\t\r") else name for name in table.columns]
    table.write_csv(path, include_bom=True, datetime_format="%Y-%m-%d %H:%M:%S")
