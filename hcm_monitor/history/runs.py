"""The append-only record of predictions and measurements.

Each run is one folder under runs/, added by a single rename, so it is there whole or not at all.
"""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.storage.folders import flush_folder, fresh_folder, locked, publish, read_json, write_json
from hcm_monitor.table.columns import KEY

RECENT_RUNS = 30
FILES = pl.Schema(
    {"path": pl.String(), "size": pl.Int64(), "modified": pl.Int64(), "lots": pl.List(pl.String)}
)


def scan(paths: Path | Sequence[Path]) -> pl.LazyFrame:
    return pl.scan_parquet(
        [paths] if isinstance(paths, Path) else list(paths), glob=False, hive_partitioning=False
    )


@dataclass(frozen=True)
class History:
    folder: Path
    runs: dict[int, Path]
    lots: pl.DataFrame  # lot, run: where to look for a lot, so that old runs stay closed

    @property
    def next_run(self) -> int:
        return max(self.runs, default=0) + 1

    @property
    def draft(self) -> Path:
        return self.folder / ".draft"

    def with_draft(self) -> "History":
        return replace(self, runs=self.runs | {self.next_run: self.draft})

    def files(self) -> pl.DataFrame:
        """Every file read so far, as it was when last read."""
        paths = [run / "files.parquet" for run in self.runs.values()]
        return scan(paths).unique("path", keep="last").collect() if paths else FILES.to_frame()

    def _table(self, name: str, runs: Iterable[int], schema: pl.Schema) -> pl.LazyFrame:
        """In the columns of `schema`, whatever columns the model of each run had."""
        paths = [path for run in sorted(runs) if (path := self.runs[run] / f"{name}.parquet").exists()]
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

    def _runs_of(self, lots: pl.Series) -> list[int]:
        return self.lots.filter(pl.col("lot").is_in(lots.implode()))["run"].unique().to_list()

    def predictions(self, lots: pl.Series, schema: pl.Schema) -> pl.DataFrame:
        """Everything ever issued for these lots, oldest first."""
        return (
            self._table("predictions", self._runs_of(lots), schema)
            .filter(pl.col("lot").is_in(lots.implode()))
            .collect()
        )

    def measurements(self, lots: pl.Series, schema: pl.Schema) -> pl.DataFrame:
        rows = self._table("measurements", self._runs_of(lots), schema).filter(
            pl.col("lot").is_in(lots.implode())
        )
        return latest_values(rows).collect()

    def recent(self, name: str, schema: pl.Schema) -> pl.LazyFrame:
        return self._table(name, sorted(self.runs)[-RECENT_RUNS:], schema)

    def commit(self, files: pl.DataFrame, out: Path | None, staged: Path | None) -> None:
        """Add the draft as the next run, then move its finished run folder `staged` to `out`."""
        tables = [
            path
            for name in ("predictions", "measurements")
            if (path := self.draft / f"{name}.parquet").exists()
        ]
        lots = pl.concat(
            [pl.LazyFrame(schema={"lot": pl.String}), *(scan(path).select("lot") for path in tables)]
        )
        lots.unique().with_columns(run=pl.lit(self.next_run, pl.Int64)).collect().write_parquet(
            self.draft / "lots.parquet"
        )
        files.write_parquet(self.draft / "files.parquet")
        write_json(
            self.draft / "run.json",
            "history run",
            {"out": out and str(out), "staged": staged and str(staged)},
        )
        flush_folder(self.draft)
        if staged:
            flush_folder(staged)
        self.draft.rename(self.folder / "runs" / f"{self.next_run:06}")
        if staged and out:
            publish(staged, out)

    def recover(self) -> Path | None:
        """Finish a run that was killed between its commit and the move of its run folder."""
        if not self.runs:
            return None
        last = read_json(self.runs[max(self.runs)] / "run.json", "history run")
        if not last["staged"] or not (summary := Path(last["staged"], "summary.json")).exists():
            return None
        if read_json(summary, "run").get("history_run") != max(self.runs):
            shutil.rmtree(summary.parent)  # the folder that it replaced
            return None
        publish(summary.parent, Path(last["out"]))
        return Path(last["out"])


def latest_values(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Per wafer and column, the last value that is not null."""
    return rows.group_by(KEY).agg(pl.all().drop_nulls().last())


@contextmanager
def open_history(folder: Path) -> Iterator[History]:
    marker = folder / "history.json"
    if folder.exists() and not marker.exists() and any(folder.glob("[!.]*")):
        raise HcmError("This exists and is not a history.", "Give --history a new or empty folder.", folder)
    with locked(folder / ".lock", folder):
        if not marker.exists():
            write_json(marker, "history", {})
        read_json(marker, "history")
        (folder / "runs").mkdir(exist_ok=True)
        runs = {int(path.name): path for path in sorted((folder / "runs").iterdir()) if path.name.isdecimal()}
        try:
            paths = [run / "lots.parquet" for run in runs.values()]
            lots = (
                scan(paths).collect() if paths else pl.DataFrame(schema={"lot": pl.String, "run": pl.Int64})
            )
        except (OSError, pl.exceptions.PolarsError) as error:
            raise HcmError(
                f"This history is damaged ({error}).", "Restore it from a backup.", folder
            ) from None
        history = History(folder.resolve(), {run: path.resolve() for run, path in runs.items()}, lots)
        fresh_folder(history.draft)
        try:
            yield history
        finally:
            shutil.rmtree(history.draft, ignore_errors=True)
