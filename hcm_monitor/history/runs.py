"""Opening and reading a history. Each run is one folder under runs/, there whole or not at all.

The last run's folder also has CARRIED: the indexes, alerts and window, which sum up all runs so that
none need be opened. Whatever is missing there is worked out from the runs again.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import polars as pl

from hcm_monitor.alerts.lifecycle import just_after
from hcm_monitor.alerts.records import Alert, Responses
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.disposition.records import Decision
from hcm_monitor.errors import HcmError
from hcm_monitor.history.folder import (
    CARRIED,
    RunRecord,
    check_is_history,
    checked_record,
    damaged,
    read_decisions,
    read_or_raise,
    run_path,
    runs_in,
    runs_to_check,
)
from hcm_monitor.history.incidents import carried_alerts, read_responses
from hcm_monitor.history.records import (
    FILES,
    VALUE,
    NightRecord,
    StoredState,
    StoredTable,
    reader_names,
    stored_names,
    upgraded_runs,
)
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import no_rows
from hcm_monitor.readers.names import reader_types
from hcm_monitor.readers.times import LineClock
from hcm_monitor.run_folder.summary import history_run_of
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.storage.atomic import locked
from hcm_monitor.storage.documents import read_json, read_record, write_json
from hcm_monitor.storage.tables import check_utf8, scan_parquet
from hcm_monitor.wafers import KEY, Wafers
from hcm_monitor.wafers.account import WAITING
from hcm_monitor.wafers.layout import RowSchema
from hcm_monitor.wafers.reduce import wafers_from_history

_UNREADABLE = (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException)
_RESTORE = "Restore it from a backup."


@dataclass(frozen=True, kw_only=True)
class History:
    """An open history, which also serves a step as its `Records`.

    Rows come oldest first, and in the columns of `schema` whatever columns each run's model had.
    """

    folder: Path
    runs: list[int]  # without those that were given up
    lost_runs: list[int]
    upgraded: dict[int, Path]  # where the runs of format 1 are read from
    draft: Path | None = None  # where the last run is, if that is not committed yet
    _records: dict[int, RunRecord] = field(default_factory=dict, repr=False)  # of the runs checked so far
    _calibrations: dict[int, Calibration] = field(default_factory=dict, repr=False)

    @property
    def next_run(self) -> int:
        return len(self.runs) + len(self.lost_runs) + 1

    @property
    def has_lost_last_run(self) -> bool:
        """Whether it was given up, and with it the holds and incidents that it began."""
        return self.next_run - 1 in self.lost_runs

    @property
    def runs_without_inputs(self) -> frozenset[int]:
        return frozenset(self.upgraded)

    def with_draft(self, draft: Path) -> "History":
        """Give the history as it will be once this draft is its next run."""
        record = RunRecord(out=None, staged=None, sizes={path.name: 0 for path in draft.iterdir()})
        records = self._records | {self.next_run: record}
        return replace(self, runs=[*self.runs, self.next_run], draft=draft, _records=records)

    def with_next_run(self) -> "History":
        """Give the history as it is once its next run is committed."""
        return replace(self, runs=[*self.runs, self.next_run])

    # The files of one run

    def record(self, run: int) -> RunRecord:
        """Read its run.json, and check that the run is whole."""
        if run not in self._records:
            self._records[run] = checked_record(self._unchecked_path(run))
        return self._records[run]

    def path(self, run: int) -> Path:
        self.record(run)
        return self._unchecked_path(run)

    def _unchecked_path(self, run: int) -> Path:
        if self.draft and run == self.runs[-1]:
            return self.draft
        return self.upgraded.get(run) or run_path(self.folder, run)

    def night(self, run: int) -> NightRecord:
        return read_record(self.path(run) / "night.json", "history night", NightRecord, _RESTORE)

    def state_of(self, run: int) -> StoredState:
        damage = damaged(self.path(run), "state.json", "file cannot be read")
        return read_or_raise(self.path(run) / "state.json", "history state", StoredState, damage)

    def calibration(self, run: int) -> Calibration | None:
        """Read the calibration, with its profile, that was in force on that run, if it is known."""
        holder = self.state_of(run).calibration_run
        if holder is None or holder in self.lost_runs:
            return None
        if holder not in self._calibrations:
            path = self._unchecked_path(holder) / "calibration.json"
            self._calibrations[holder] = read_record(path, "calibration", Calibration, _RESTORE)
        return self._calibrations[holder]

    # Tables, across runs

    def of_runs(self, name: str, runs: Iterable[int], schema: pl.Schema) -> pl.LazyFrame:
        file = f"{name}.parquet"
        return _scan([self.path(run) / file for run in runs if file in self.record(run).sizes], schema)

    def every(self, name: str, schema: pl.Schema) -> pl.LazyFrame:
        return self.of_runs(name, self.runs, schema)

    def of_lots(self, name: str, lots: pl.Series, schema: pl.Schema) -> pl.DataFrame:
        runs = self.runs_with("lot", lots)
        if not runs:  # as for a new lot, where even an empty query of so many columns takes milliseconds
            return no_rows(schema)
        return self.of_runs(name, runs, schema).filter(pl.col("lot").is_in(lots.implode())).collect()

    def runs_with(self, column: str, values: pl.Series) -> list[int]:
        """Look up the runs that mention any of these lots, wafers or batches, so that others stay closed."""
        index = self.lots if column == "lot" else self.wafers if column == "wafer" else self.batches
        return index["run"].filter(index.to_series().is_in(values.implode())).unique().sort().to_list()

    def stored_rows(
        self, column: str, values: pl.Series, tables: Iterable[int] | None = None
    ) -> dict[int, pl.DataFrame]:
        """Return the rows that were read of these lots, wafers or batches, by table: of some, or of all."""
        runs = [self.path(run) for run in self.runs_with(column, values)]
        is_wanted = pl.col(column).is_in(values.implode())
        found = {}
        for table in range(len(self.state.tables)) if tables is None else tables:
            paths = [run / f"facts_{table}.parquet" for run in runs]
            scans = [scan_parquet(path) for path in paths if path.exists()]
            with_column = [scan for scan in scans if column in KEY or column in scan.collect_schema()]
            if with_column:
                scans = [scan.filter(is_wanted) for scan in with_column]
                found[table] = pl.concat(pl.collect_all(scans), how="diagonal_relaxed", rechunk=True)
        return found

    def recall(self, ids: pl.DataFrame, profile: Profile) -> Wafers:
        """Make these wafers again from their stored rows, with their results."""
        clock = LineClock(now=self.state.clock, trained_until=None)
        return wafers_from_history(StoredRows(self, profile, clock), profile, ids)

    # The line as the last run left it

    @cached_property
    def state(self) -> StoredState:
        return self.state_of(self.runs[-1]) if self.runs else StoredState()

    @cached_property
    def responses(self) -> Responses:
        return read_responses(self.folder)

    def decisions(self, after: int) -> list[Decision]:
        return read_decisions(self.folder, after)

    def waiting(self) -> pl.DataFrame:
        return self.of_runs("waiting", self.runs[-1:], WAITING).collect()

    @cached_property
    def alerts(self) -> list[Alert]:
        """Each alert as it last stood, oldest first."""
        if self._carried_alerts is not None:
            return self._carried_alerts
        alerts: dict[str, Alert] = {}
        for run in self.runs:
            state = self.state_of(run)
            if run - 1 in self.lost_runs:  # what this run does not list has ended in that one
                for alert in [alert for alert in alerts.values() if not alert.is_over]:
                    until = just_after(alert.last_wafer) if alert.last_wafer else state.clock
                    alerts[alert.id] = replace(alert, state="ended", until=until, ended_run=run - 1)
            alerts |= {alert.id: alert for alert in state.alerts}
        return list(alerts.values())

    @cached_property
    def lots(self) -> pl.DataFrame:
        """The index of lots to runs."""
        return self._of_all_runs("lots", pl.Schema({"lot": pl.String(), "run": pl.Int64()}))

    @cached_property
    def wafers(self) -> pl.DataFrame:
        """The index of wafers to runs."""
        return self._of_all_runs("wafers", pl.Schema({"wafer": pl.String(), "run": pl.Int64()}))

    @cached_property
    def batches(self) -> pl.DataFrame:
        """The index of the ids under `columns.batch` to runs."""
        return self._of_all_runs("batches", pl.Schema({"batch": pl.String(), "run": pl.Int64()}))

    @cached_property
    def files(self) -> pl.DataFrame:
        """Every file met so far, as it was when last read."""
        return self._of_all_runs("files", FILES).unique("path", keep="last", maintain_order=True)

    def _of_all_runs(self, name: str, schema: pl.Schema) -> pl.DataFrame:
        carried = self.carried(name, schema)
        return self.every(name, schema).collect() if carried is None else carried

    def carried(self, name: str, schema: pl.Schema) -> pl.DataFrame | None:
        """Read a table of CARRIED. Returns None if it is lost, or lacks some of these columns."""
        if self._carried_alerts is None:
            return None
        path = self.path(self.runs[-1]) / CARRIED / f"{name}.parquet"
        try:
            return _scan([path], schema, missing_columns="raise").collect()
        except _UNREADABLE:
            return None

    @cached_property
    def _carried_alerts(self) -> list[Alert] | None:
        return carried_alerts(self.path(self.runs[-1]), self.lost_runs) if self.runs else None


def _scan(
    paths: list[Path], schema: pl.Schema, missing_columns: Literal["insert", "raise"] = "insert"
) -> pl.LazyFrame:
    if not paths:
        return no_rows(schema).lazy()
    check_utf8(paths)
    return pl.scan_parquet(
        paths,
        schema=schema,
        missing_columns=missing_columns,
        extra_columns="ignore",
        glob=False,
        hive_partitioning=False,
    )


@dataclass(frozen=True)
class StoredRows:
    """A history's stored rows in the names and types of the reader of logs, which takes it as a `Past`."""

    history: History
    profile: Profile
    clock: LineClock
    unchanged_files: frozenset[str] = frozenset()

    @property
    def run(self) -> int:
        return self.history.next_run

    @property
    def inputs(self) -> list[str]:
        return self.history.state.inputs

    @property
    def schemas(self) -> list[RowSchema]:
        return [self._schema(table) for table in self.history.state.tables]

    def _schema(self, table: StoredTable) -> RowSchema:
        columns = tuple(sorted(reader_names(table.columns, self.profile).values()))
        return RowSchema(metrology=table.metrology, kind=table.layout, columns=columns, timed=table.timed)

    def facts(
        self, column: str, values: pl.Series, among: Collection[RowSchema]
    ) -> dict[RowSchema, pl.DataFrame]:
        schemas = self.schemas
        tables = [number for number, schema in enumerate(schemas) if schema in among]
        stored_name = stored_names([column]).get(column, column)
        found = defaultdict(list)  # tables that differ only in unread columns have one schema
        for table, rows in self.history.stored_rows(stored_name, values, tables).items():
            found[schemas[table]].append(self._for_reader(rows))
        return {schema: pl.concat(frames, how="diagonal") for schema, frames in found.items()}

    def _for_reader(self, stored: pl.DataFrame) -> pl.DataFrame:
        """Rename the columns, and convert any that the profile has changed between number and class."""
        names = reader_names(stored.columns, self.profile)
        unread = [name for name in stored.columns if name.startswith(VALUE) and name not in names]
        rows = stored.drop("table", *unread).rename(names)
        present = set(rows.columns)
        types = {name: dtype for name, dtype in reader_types(self.profile).items() if name in present}
        return rows.cast(pl.Schema(types), strict=False)


def report_of(history: History, run: int) -> Path | None:
    """Find a run's report, unless its run folder is gone or has become another run's."""
    out = history.record(run).out
    folder = RunFolder(Path(out)) if out else None
    return folder.report if folder and history_run_of(folder) == run and folder.report.is_file() else None


@contextmanager
def open_history(folder: Path, wait: float = 0) -> Iterator[History]:
    """Open a history to add a run: make it if need be, lock it within `wait` seconds, and upgrade it."""
    marker = folder / "history.json"
    if folder.exists() and not marker.exists() and any(folder.glob("[!.]*")):
        cause = "This exists and is not a history, or has lost its history.json."
        raise HcmError(cause, "Give --history a new or empty folder, or restore that file.", folder)
    deadline = time.monotonic() + wait
    with ExitStack() as held:
        with locked(folder / ".next.lock", folder, wait):  # or a busy server would never give cron a turn
            held.enter_context(locked(folder / ".lock", folder, max(deadline - time.monotonic(), 0)))
        if not marker.exists():
            write_json(marker, "history", {})
        read_json(marker, "history")
        for name in ("runs", "receipts"):
            (folder / name).mkdir(exist_ok=True)
        with _opened(folder.resolve(), may_write=True) as history:
            yield history


@contextmanager
def read_history(folder: Path) -> Iterator[History]:
    """Open a history to read. This takes no lock and writes nothing there, and so never stops a run."""
    check_is_history(folder)
    with _opened(folder.resolve(), may_write=False) as history:
        if history.has_lost_last_run:
            cause = "The last run was given up, so it is not known which lots are on hold."
            raise HcmError(cause, "Run `score`, which reads that run's files again.", folder)
        yield history


@contextmanager
def _opened(folder: Path, may_write: bool) -> Iterator[History]:
    """Check some of the runs, and name any table that proves unreadable within the block."""
    runs, lost = runs_in(folder)
    with ExitStack() as cleanup:
        try:
            upgraded = upgraded_runs(folder, runs, None if may_write else cleanup)
            history = History(folder=folder, runs=runs, lost_runs=lost, upgraded=upgraded)
            for run in runs_to_check(runs):
                history.record(run)
            yield history
        except _UNREADABLE as error:
            is_from_system = isinstance(error, OSError) and error.errno  # and not from a file's content
            if not is_from_system:
                for run in reversed(runs):
                    _check_readable(run_path(folder, run))
            raise


def _check_readable(run: Path) -> None:
    """Read every table of a run, which is slow, and so is only done to explain a failure."""
    for path in sorted(run.glob("*.parquet")):
        try:
            scan_parquet(path).collect()
        except _UNREADABLE:
            raise damaged(run, path.name, "file cannot be read") from None
