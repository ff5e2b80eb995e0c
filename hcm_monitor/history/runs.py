"""Reading a history. Each run is one folder under runs/, there whole or not at all."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.logs import KEY
from hcm_monitor.storage.atomic import fresh_folder, locked
from hcm_monitor.storage.documents import read_json, write_json
from hcm_monitor.storage.tables import scan_parquet

RECENT_RUNS = 30
FILES = pl.Schema(
    {"path": pl.String(), "size": pl.Int64(), "modified": pl.Int64(), "lots": pl.List(pl.String)}
)
LOTS = pl.Schema({"lot": pl.String(), "run": pl.Int64()})
TableName = Literal["predictions", "measurements"]


@dataclass(frozen=True)
class History:
    folder: Path
    runs: dict[int, Path]
    lots: pl.DataFrame  # in which runs to look for a lot, so that the others stay closed

    @property
    def next_run(self) -> int:
        return max(self.runs, default=0) + 1

    @property
    def draft(self) -> Path:
        """Where the next run is built."""
        return self.folder / ".draft"

    def draft_table(self, name: TableName) -> Path:
        return self.draft / f"{name}.parquet"

    def with_draft(self) -> Self:
        return replace(self, runs=self.runs | {self.next_run: self.draft})

    def files(self) -> pl.DataFrame:
        """Every file read so far, as it was when last read."""
        if not self.runs:
            return FILES.to_frame()
        every_reading = scan_parquet([run / "files.parquet" for run in self.runs.values()])
        return every_reading.unique("path", keep="last").collect()

    def predictions(self, lots: pl.Series, schema: pl.Schema) -> pl.DataFrame:
        """Everything ever issued for these lots, oldest first."""
        return self._of_lots("predictions", lots, schema).collect()

    def measurements(self, lots: pl.Series, schema: pl.Schema) -> pl.DataFrame:
        return latest_values(self._of_lots("measurements", lots, schema)).collect()

    def recent(self, name: TableName, schema: pl.Schema) -> pl.LazyFrame:
        return self._table(name, sorted(self.runs)[-RECENT_RUNS:], schema)

    def _of_lots(self, name: TableName, lots: pl.Series, schema: pl.Schema) -> pl.LazyFrame:
        is_wanted = pl.col("lot").is_in(lots.implode())
        runs = self.lots.filter(is_wanted)["run"].unique()
        return self._table(name, runs, schema).filter(is_wanted)

    def _table(self, name: TableName, runs: Iterable[int], schema: pl.Schema) -> pl.LazyFrame:
        """In the columns of `schema`, whatever columns the model of each run had."""
        paths = [self.runs[run] / f"{name}.parquet" for run in sorted(runs)]
        paths = [path for path in paths if path.exists()]
        if not paths:
            return schema.to_frame().lazy()
        return pl.scan_parquet(
            paths,
            schema=schema,
            missing_columns="insert",
            extra_columns="ignore",
            glob=False,
            hive_partitioning=False,
        )


def latest_values(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Per wafer and column, the last value that is not null."""
    return rows.group_by(KEY).agg(pl.all().drop_nulls().last())


@contextmanager
def open_history(folder: Path) -> Iterator[History]:
    """Make it if need be, lock it, and start an empty draft."""
    marker = folder / "history.json"
    if folder.exists() and not marker.exists() and any(folder.glob("[!.]*")):
        raise HcmError("This exists and is not a history.", "Give --history a new or empty folder.", folder)
    with locked(folder / ".lock", folder):
        if not marker.exists():
            write_json(marker, "history", {})
        read_json(marker, "history")
        history = _read(folder)
        fresh_folder(history.draft)
        try:
            yield history
        finally:
            shutil.rmtree(history.draft, ignore_errors=True)


def _read(folder: Path) -> History:
    (folder / "runs").mkdir(exist_ok=True)
    paths = sorted((folder / "runs").iterdir())
    runs = {int(path.name): path.resolve() for path in paths if path.name.isdecimal()}
    indexes = [run / "lots.parquet" for run in runs.values()]
    try:
        lots = scan_parquet(indexes).collect() if indexes else LOTS.to_frame()
    except (OSError, pl.exceptions.PolarsError) as error:
        raise HcmError(f"This history is damaged ({error}).", "Restore it from a backup.", folder) from None
    return History(folder.resolve(), runs, lots)
