"""Our own Parquet and CSV files."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import polars as pl
import polars.selectors as cs
import pyarrow.parquet as pq

from hcm_monitor.errors import not_utf8
from hcm_monitor.paths import as_utf8

_ROW_GROUP = 16_384  # a report reads one group at a time
_FORMULA_START = r"[=+\-@\t\r]"  # Excel runs a cell that starts with one of these


def scan_parquet(paths: Path | Sequence[Path]) -> pl.LazyFrame:
    """Takes each path literally, whatever brackets or equals signs a user's folder has."""
    listed = [paths] if isinstance(paths, Path) else list(paths)
    for path in listed:
        if as_utf8(path) != str(path):
            raise not_utf8(path)
    return pl.scan_parquet(listed, glob=False, hive_partitioning=False)


def write_frames(path: Path, frames: Iterable[pl.DataFrame]) -> None:
    """One Parquet file from frames of one schema; no frames, no file."""
    writer = None
    try:
        for frame in frames:
            table = frame.to_arrow(compat_level=pl.CompatLevel.oldest())
            if writer is None:
                text = frame.select(cs.string()).columns
                writer = pq.ParquetWriter(path, table.schema, use_dictionary=text, compression="zstd")
            writer.write_table(table, row_group_size=_ROW_GROUP)
    finally:
        if writer is not None:
            writer.close()


def write_excel_csv(path: Path, table: pl.DataFrame) -> None:
    """With a byte-order mark, and an apostrophe before text that Excel would run as a formula."""
    formula = f"^({_FORMULA_START})"
    table = table.with_columns(cs.string().str.replace(formula, "'$1"), cs.float().round_sig_figs(5))
    table.columns = pl.Series(table.columns).str.replace(formula, "'$1").to_list()
    table.write_csv(path, include_bom=True, datetime_format="%Y-%m-%d %H:%M:%S")


def read_excel_csv(path: Path) -> pl.DataFrame:
    """Every cell as text, without the apostrophes that `write_excel_csv` added."""
    table = pl.read_csv(path.read_bytes(), infer_schema=False)
    return table.with_columns(pl.all().fill_null("").str.replace(f"^'({_FORMULA_START})", "$1"))
