"""state.json and night.json: what a run hands on to the next, and what it came to."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from hcm_monitor.alerts.escape_rate import SamplingSummary
from hcm_monitor.alerts.records import Alert
from hcm_monitor.alerts.silence import LastHeard
from hcm_monitor.disposition.records import Standing
from hcm_monitor.logs.shapes.layout import LayoutKind
from hcm_monitor.run_folder.summary import RunSummary
from hcm_monitor.scoring.escape_account import EscapeTotals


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
