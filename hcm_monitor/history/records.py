"""The files of one run, and the check that none is missing. A record's fields are its file's keys."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl

from hcm_monitor.alerts.escape_rate import SamplingSummary
from hcm_monitor.alerts.observations import LastHeard
from hcm_monitor.alerts.records import Alert
from hcm_monitor.disposition.records import Standing
from hcm_monitor.errors import HcmError
from hcm_monitor.history.folder import read_or_raise
from hcm_monitor.profile import Profile
from hcm_monitor.readers.names import (
    per_wafer_columns,
    per_wafer_name,
    reader_types,
    varying_columns,
    varying_prefix,
    without_prefix,
)
from hcm_monitor.run_folder.summary import RunSummary
from hcm_monitor.scoring.escape_account import EscapeTotals
from hcm_monitor.wafers.layout import LayoutKind

GIVEN_UP = "LOST"  # a file by which the user says that a run cannot be restored
VALUE = "value_"  # the prefix in facts_N.parquet of a user's column with one value per wafer
_READING = "reading_"  # and of one that differs by `label`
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


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """run.json."""

    out: str | None  # where the run folder belongs
    staged: str | None  # where it waited
    sizes: dict[str, int]  # in bytes, of the run's other files
    committed_at: str | None = None  # in UTC


def checked_record(run: Path) -> RunRecord:
    """Read run.json, and check by their sizes that none of the run's files is gone or cut short."""
    try:
        found = {entry.name: entry.stat().st_size for entry in os.scandir(run)}
    except FileNotFoundError:
        raise damaged(run, "", "run's folder is missing") from None
    damage = damaged(run, "run.json", "file is missing or unreadable")
    record = read_or_raise(run / "run.json", "history run", RunRecord, damage)
    for name, size in record.sizes.items():
        if found.get(name) != size:
            raise damaged(run, name, "file is cut short or changed" if name in found else "file is missing")
    return record


def damaged(run: Path, name: str, trouble: str) -> HcmError:
    mark = f"an empty file {run / GIVEN_UP}"
    what = mark if name else f"its folder again, with {mark}"
    remedy = f"Restore it from a backup; or, to go on without that night, make {what}."
    return HcmError(f"The history is damaged: this {trouble}.", remedy, run / name)


@dataclass(frozen=True)
class StoredTable:
    """A table of the logs or the metrology. A run keeps the rows that it read of it in facts_N.parquet."""

    metrology: bool
    layout: LayoutKind
    timed: bool
    columns: list[str]  # under their stored names


def stored_names(columns: Sequence[str]) -> dict[str, str]:
    """Map the reader's names of a user's columns to the stored ones."""
    values = {column: VALUE + without_prefix(column) for column in per_wafer_columns(columns)}
    readings = {column: _READING + without_prefix(column) for column in varying_columns(columns)}
    return values | readings


def reader_names(columns: Sequence[str], profile: Profile) -> dict[str, str]:
    """Map stored names back to the reader's, for the columns that this profile reads."""
    wanted = reader_types(profile)
    names = {}
    for column in columns:
        if column.startswith(_READING):
            names[column] = varying_prefix(column.removeprefix(_READING))
        elif column.startswith(VALUE) and per_wafer_name(column.removeprefix(VALUE)) in wanted:
            names[column] = per_wafer_name(column.removeprefix(VALUE))
    return names


@dataclass(frozen=True, kw_only=True)
class StoredState:
    """state.json: what a run hands on to the next."""

    name: str = ""  # the profile's
    clock: datetime | None = None
    clock_jump: timedelta | None = None
    tables: list[StoredTable] = field(default_factory=list)  # a stored row's `table` is a place in this list
    inputs: list[str] = field(default_factory=list)  # with the context
    calibration_run: int | None = None  # the run that holds the calibration, and so the profile, in force
    calibration_hash: str = ""
    model: str = ""  # the id of the one that scored
    last_heard: LastHeard = field(default_factory=LastHeard)
    standing: Standing | None = None  # without its lots; None for a release that kept none
    escapes: EscapeTotals = field(default_factory=EscapeTotals)
    shown_run: int | None = None  # the last that wrote a run folder; None for this one
    alerts: list[Alert] = field(default_factory=list)  # those that go on, or changed in this run


@dataclass(frozen=True)
class CarriedAlerts:
    """carried/alerts.json."""

    alerts: list[Alert]  # every incident so far, and the recent other alerts
    lost_runs: list[int]  # that were given up by then


@dataclass(frozen=True, kw_only=True)
class NightRecord:
    """night.json: a run's outcome, for when its run folder is gone."""

    run: int
    day: str  # on the line's clock; on the computer's, if there is none or no wafer has moved it
    scored_at: str  # in UTC
    first_wafer: str | None  # its time
    model: str
    wafers: int  # new ones
    # The rest is empty if it is not known.
    outcome: str = ""
    verdict: str = ""
    health: str = ""
    blind_spots: int = 0
    on_hold: int | None = None  # lots, from any night
    sampling: SamplingSummary | None = None
    is_in_doubt: bool = False  # an incident, a blind spot or a warning stands against an all clear


def night_record(run: int, summary: RunSummary, clock: datetime | None) -> NightRecord:
    warnings = [summary.blind_spots, summary.ongoing_shifts, summary.health.findings, summary.warnings]
    warnings += [summary.logs.incomplete, summary.logs.absent]
    line_time = (clock or summary.period.last) if summary.counts.wafers else None
    return NightRecord(
        run=run,
        day=str(line_time or datetime.fromisoformat(summary.created_at).astimezone())[:10],
        scored_at=summary.created_at,
        first_wafer=summary.period.first,
        model=summary.model.id,
        wafers=summary.counts.wafers,
        outcome=summary.outcome,
        verdict=summary.own_verdict,
        on_hold=summary.open_lots["hold"] if summary.open_lots else None,
        health=summary.health.verdict,
        blind_spots=len(summary.blind_spots),
        sampling=summary.sampling,
        is_in_doubt=any(warnings),
    )
