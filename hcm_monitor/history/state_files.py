"""state.json and night.json: what a run hands on to the next, and what it came to.

Finding what is missing from a history, so that it is never taken for something that did not happen.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl

from hcm_monitor.alerts.escape_rate import SamplingSummary
from hcm_monitor.alerts.observations import LastHeard
from hcm_monitor.alerts.records import Alert
from hcm_monitor.disposition.records import Standing
from hcm_monitor.errors import HcmError
from hcm_monitor.run_folder.summary import RunSummary
from hcm_monitor.scoring.escape_account import EscapeTotals
from hcm_monitor.storage.documents import NewerFormatError, read_json
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.wafers.layout import LayoutKind


@dataclass(frozen=True)
class FactTable:
    """A table of the logs or the metrology, as it was in some run."""

    metrology: bool
    layout: LayoutKind
    timed: bool
    columns: list[str]  # as the facts files name them


@dataclass(frozen=True, kw_only=True)
class StoredState:
    name: str = ""  # the profile's
    clock: datetime | None = None
    clock_jump: timedelta | None = None
    tables: list[FactTable] = field(default_factory=list)  # a fact's `table` is a place in this list
    inputs: list[str] = field(default_factory=list)  # with the context
    calibration_run: int | None = None  # the run that holds the calibration, and so the profile, in force
    calibration_hash: str = ""
    model: str = ""  # the id of the one that scored
    last_heard: LastHeard = field(default_factory=LastHeard)
    standing: Standing | None = None  # without its lots; None for a release that kept none
    escapes: EscapeTotals = field(default_factory=EscapeTotals)
    shown_run: int | None = None  # the last that wrote a run folder; None for this one
    alerts: list[Alert] = field(default_factory=list)  # those that go on, or changed in this run


@dataclass(frozen=True, kw_only=True)
class NightRecord:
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
    doubts = [summary.blind_spots, summary.ongoing_shifts, summary.health.findings, summary.warnings]
    doubts += [summary.logs.incomplete, summary.logs.absent]
    on_line = (clock or summary.period.last) if summary.counts.wafers else None
    return NightRecord(
        run=run,
        day=str(on_line or datetime.fromisoformat(summary.created_at).astimezone())[:10],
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
        is_in_doubt=any(doubts),
    )


GIVEN_UP = "LOST"  # a file by which the user says that a run cannot be restored


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """run.json."""

    out: str | None  # where the run's folder belongs
    staged: str | None  # where it waited
    sizes: dict[str, int]  # in bytes, of the run's other files
    committed_at: str | None = None  # in UTC


def damaged(run: Path, name: str, trouble: str) -> HcmError:
    mark = f"an empty file {run / GIVEN_UP}"
    what = mark if name else f"its folder again, with {mark}"
    return HcmError(
        f"The history is damaged: this {trouble}.",
        f"Restore it from a backup; or, to go on without that night, make {what}.",
        run / name,
    )


def checked_record(run: Path) -> RunRecord:
    """Sizes are enough to tell a file that is gone or cut short."""
    try:
        found = {entry.name: entry.stat().st_size for entry in os.scandir(run)}
    except FileNotFoundError:
        raise damaged(run, "", "run's folder is missing") from None
    record = _read_record(run)
    for name, size in record.sizes.items():
        if found.get(name) != size:
            raise damaged(run, name, "file is cut short or changed" if name in found else "file is missing")
    return record


def _read_record(run: Path) -> RunRecord:
    try:
        content = read_json(run / "run.json", "history run")
        return RunRecord(
            out=content["out"],
            staged=content["staged"],
            sizes=content["sizes"],
            committed_at=content.get("committed_at"),
        )
    except NewerFormatError:
        raise
    except (FileNotFoundError, HcmError, KeyError):
        raise damaged(run, "run.json", "file is missing or unreadable") from None


def find_unreadable(runs: Iterable[Path]) -> HcmError | None:
    """Reads every table, so it is only for explaining a failure."""
    for run in runs:
        for path in sorted(run.glob("*.parquet")):
            try:
                scan_parquet(path).collect()
            except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
                return damaged(run, path.name, "file cannot be read")
    return None
