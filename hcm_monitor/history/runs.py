"""Reading a history. Each run is one folder under runs/, there whole or not at all.

The last run's folder also has CARRIED: the indexes, alerts and window, which sum up all runs so that
none need be opened. Whatever is missing there is worked out from the runs again.

Where the reports of a history's runs are.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import polars as pl

from hcm_monitor.alerts.life import just_after
from hcm_monitor.alerts.records import Alert, Responses
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.errors import HcmError
from hcm_monitor.history.folder import CARRIED, check_is_history, last_run_in, read_responses, run_path
from hcm_monitor.history.state_files import (
    GIVEN_UP,
    NightRecord,
    RunRecord,
    StoredState,
    checked_record,
    damaged,
    find_unreadable,
)
from hcm_monitor.history.upgrade import upgraded_runs
from hcm_monitor.profile import Profile
from hcm_monitor.run_folder.summary import EarlierReport, history_run_of
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.scoring.ledger import PREDICTION_IDS, VERDICTS
from hcm_monitor.storage.atomic import locked
from hcm_monitor.storage.documents import NewerFormatError, read_json, read_record, write_json
from hcm_monitor.storage.tables import check_utf8
from hcm_monitor.wafers import KEY
from hcm_monitor.wafers.joining import WAITING

_CHECKED_RUNS = 24  # the latest, and as many older ones in turn. Any other is checked when it is opened
_UNREADABLE = (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException)

FILES = pl.Schema(
    {
        "path": pl.String(),
        "size": pl.Int64(),
        "modified": pl.Int64(),
        "lots": pl.List(pl.String),  # of a trace
        "settings": pl.String(),  # a hash of what in the profile decides how a file is read
        "lost_checksum": pl.Int64(),  # of the rows whose results could not be used
    }
)
# In which runs to look for a lot or a wafer, so that the others stay closed.
INDEXES = {column: pl.Schema({column: pl.String(), "run": pl.Int64()}) for column in KEY}


@dataclass(frozen=True)
class Carried:
    """alerts.json in CARRIED."""

    alerts: list[Alert]  # every incident so far, and the recent other alerts
    lost_runs: list[int]  # that were given up by then


@dataclass(frozen=True, kw_only=True)
class History:
    """Rows come oldest first, and in the columns of `schema` whatever columns each run's model had."""

    folder: Path
    runs: list[int]  # without those that were given up
    lost_runs: list[int]
    upgraded: dict[int, Path]  # where the runs of an earlier format are read from
    _records: dict[int, RunRecord] = field(default_factory=dict, repr=False)  # of the runs checked so far
    _calibrations: dict[int, Calibration] = field(default_factory=dict, repr=False)

    @property
    def next_run(self) -> int:
        return len(self.runs) + len(self.lost_runs) + 1

    @property
    def runs_without_inputs(self) -> frozenset[int]:
        return frozenset(self.upgraded)

    def path(self, run: int) -> Path:
        self.record(run)
        return self.upgraded.get(run) or run_path(self.folder, run)

    def record(self, run: int) -> RunRecord:
        """Once the run is checked to be whole."""
        if run not in self._records:
            self._records[run] = checked_record(self.upgraded.get(run) or run_path(self.folder, run))
        return self._records[run]

    @cached_property
    def state(self) -> StoredState:
        return self.state_of(self.runs[-1]) if self.runs else StoredState()

    @cached_property
    def responses(self) -> Responses:
        return read_responses(self.folder)

    @cached_property
    def alerts(self) -> list[Alert]:
        """Each as it last stood, oldest first."""
        if self._carried:
            return self._carried.alerts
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
        """The index."""
        return self.summed_up("lots", INDEXES["lot"])

    @cached_property
    def wafers(self) -> pl.DataFrame:
        """Likewise."""
        return self.summed_up("wafers", INDEXES["wafer"])

    @cached_property
    def files(self) -> pl.DataFrame:
        """Every file met so far, as it was when last read."""
        return self.summed_up("files", FILES).unique("path", keep="last", maintain_order=True)

    def waiting(self) -> pl.DataFrame:
        return self.of_runs("waiting", self.runs[-1:], WAITING).collect()

    def of_lots(self, name: str, lots: pl.Series, schema: pl.Schema) -> pl.DataFrame:
        runs = self.runs_with("lot", lots)
        return self.of_runs(name, runs, schema).filter(pl.col("lot").is_in(lots.implode())).collect()

    def of_runs(self, name: str, runs: Iterable[int], schema: pl.Schema) -> pl.LazyFrame:
        file = f"{name}.parquet"
        return _scan([self.path(run) / file for run in runs if file in self.record(run).sizes], schema)

    def every(self, name: str, schema: pl.Schema) -> pl.LazyFrame:
        return self.of_runs(name, self.runs, schema)

    def runs_with(self, column: str, values: pl.Series) -> list[int]:
        """Those that mention any of these lots or wafers."""
        index = self.lots if column == "lot" else self.wafers
        return index["run"].filter(index[column].is_in(values.implode())).unique().sort().to_list()

    def carried(self, name: str, schema: pl.Schema) -> pl.DataFrame | None:
        """None if the last run did not hand that table on, or its model lacked some of these columns."""
        if self._carried is None:
            return None
        path = self.path(self.runs[-1]) / CARRIED / f"{name}.parquet"
        try:
            return _scan([path], schema, missing_columns="raise").collect()
        except _UNREADABLE:
            return None

    def summed_up(self, name: str, schema: pl.Schema) -> pl.DataFrame:
        carried = self.carried(name, schema)
        return self.every(name, schema).collect() if carried is None else carried

    @cached_property
    def _carried(self) -> Carried | None:
        path = self.path(self.runs[-1]) / CARRIED / "alerts.json" if self.runs else None
        try:
            carried = read_record(path, "history alerts", Carried, "") if path else None
        except (OSError, HcmError):
            return None
        return carried if carried and carried.lost_runs == self.lost_runs else None

    def calibration(self, run: int) -> Calibration | None:
        """The one in force on that run, with its profile. None if that is not known."""
        holder = self.state_of(run).calibration_run
        if holder is not None and holder not in self._calibrations:
            path = (self.upgraded.get(holder) or run_path(self.folder, holder)) / "calibration.json"
            self._calibrations[holder] = read_record(
                path, "calibration", Calibration, "Restore it from a backup."
            )
        return None if holder is None else self._calibrations[holder]

    def night(self, run: int) -> NightRecord:
        return read_record(
            self.path(run) / "night.json", "history night", NightRecord, "Restore it from a backup."
        )

    def state_of(self, run: int) -> StoredState:
        path = self.path(run) / "state.json"
        try:
            return read_record(path, "history state", StoredState, "")
        except NewerFormatError:
            raise
        except HcmError:
            raise damaged(path.parent, path.name, "file cannot be read") from None


def _scan(
    paths: list[Path], schema: pl.Schema, missing_columns: Literal["insert", "raise"] = "insert"
) -> pl.LazyFrame:
    if not paths:
        return schema.to_frame().lazy()
    check_utf8(paths)
    return pl.scan_parquet(
        paths,
        schema=schema,
        missing_columns=missing_columns,
        extra_columns="ignore",
        glob=False,
        hive_partitioning=False,
    )


@contextmanager
def open_history(folder: Path) -> Iterator[History]:
    """Make it if need be, lock it, and upgrade it."""
    marker = folder / "history.json"
    if folder.exists() and not marker.exists() and any(folder.glob("[!.]*")):
        cause = "This exists and is not a history, or has lost its history.json."
        raise HcmError(cause, "Give --history a new or empty folder, or restore that file.", folder)
    with locked(folder / ".lock", folder):
        if not marker.exists():
            write_json(marker, "history", {})
        read_json(marker, "history")
        for name in ("runs", "receipts"):
            (folder / name).mkdir(exist_ok=True)
        with _opened(folder.resolve(), is_locked=True) as history:
            yield history


@contextmanager
def looking_at(folder: Path) -> Iterator[History]:
    """It takes no lock and writes nothing there, and so never stops a run."""
    check_is_history(folder)
    with _opened(folder.resolve(), is_locked=False) as history:
        yield history


@contextmanager
def _opened(folder: Path, is_locked: bool) -> Iterator[History]:
    """A table that proves unreadable in the block is named."""
    every_run = range(1, last_run_in(folder) + 1)
    place = os.fspath(folder / "runs")
    lost = [run for run in every_run if os.access(f"{place}/{run:06}/{GIVEN_UP}", os.F_OK)]
    runs = sorted(set(every_run) - set(lost))
    with ExitStack() as stack:
        try:
            scratch = None if is_locked else lambda: Path(stack.enter_context(TemporaryDirectory()))
            upgraded = upgraded_runs(folder, (run_path(folder, run) for run in runs), scratch)
            history = History(folder=folder, runs=runs, lost_runs=lost, upgraded=upgraded)
            turn = _CHECKED_RUNS * (len(runs) % (1 + len(runs) // _CHECKED_RUNS))
            for run in sorted({*runs[turn : turn + _CHECKED_RUNS], *runs[-_CHECKED_RUNS:]}):
                history.record(run)
            yield history
        except _UNREADABLE as error:
            if isinstance(error, OSError) and error.errno:  # the system's trouble, not a file's content
                raise
            raise find_unreadable(run_path(folder, run) for run in reversed(runs)) or error from None


_MOST_LOTS = 300  # the most urgent: a report lists no more


def report_of(history: History, run: int) -> Path | None:
    """None if its run folder is gone, or is now another run's."""
    out = history.record(run).out
    folder = RunFolder(Path(out)) if out else None
    return folder.report if folder and history_run_of(folder) == run and folder.report.is_file() else None


def earlier_reports(
    history: History, lots: pl.DataFrame, place: Path, profile: Profile
) -> list[EarlierReport]:
    """For those of a run's lots that earlier runs had too. `place` is where its folder will be."""
    lots = lots[:, ["lot", "first_time"]].head(_MOST_LOTS)
    scored = history.of_lots("predictions", lots["lot"], PREDICTION_IDS).with_columns(flagged=False)
    verdicts = history.of_lots("verdicts", lots["lot"], VERDICTS).filter(pl.col("status") != "unflagged")
    told = pl.concat([scored, verdicts.select(*PREDICTION_IDS, flagged=True)]).join(lots, "lot")
    is_same_lot = pl.col("time") > pl.col("first_time") - profile.route.ids_reused_after
    run = pl.coalesce(pl.col("run").filter("flagged").max(), pl.col("run").min())
    runs = told.filter(is_same_lot.fill_null(True)).group_by("lot").agg(run)

    lots_by_run = defaultdict(list)
    for lot, number in runs.sort("run", "lot").iter_rows():
        lots_by_run[number].append(lot)
    return [
        EarlierReport(
            run=number, day=history.night(number).day, report=_way_to(history, number, place), lots=own
        )
        for number, own in lots_by_run.items()
    ]


def _way_to(history: History, run: int, place: Path) -> str | None:
    report = report_of(history, run)
    if report is None or report.parent == place or report.anchor != place.anchor:
        return None
    return Path(os.path.relpath(report, place)).as_posix()
