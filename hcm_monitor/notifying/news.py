"""What a night has to tell."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from hcm_monitor.alerts.views import in_one_line
from hcm_monitor.run_folder.summary import RunSummary

SCRAPPED = "scrapped"  # in the place of an action


@dataclass(frozen=True, kw_only=True)
class News:
    run: int | None = None  # of the history
    line: str  # the profile's name
    verdict: str
    conditions: dict[str, str]  # each under a key that stays the same for as long as it lasts
    actions: dict[str, str] = field(default_factory=dict)  # by lot
    held_again: list[str] = field(default_factory=list)  # after a release of which no recipient was told
    has_every_hold: bool = False  # of the line, so a lot that `actions` lacks is not held
    background: list[str] = field(default_factory=list)  # goes with a message, and is no reason for one
    ended: list[str] = field(default_factory=list)  # likewise
    report: Path | None = None
    has_run: bool = True  # or else nothing is known of the conditions that it lacks


def of_night(summary: RunSummary, lots: pl.DataFrame, report: Path | None) -> News:
    conditions: dict[str, str] = {}
    background = []
    ended = []
    if summary.outcome in ("failed", "empty"):
        conditions[summary.outcome] = summary.verdict
    for incident in summary.incidents:
        if incident.change == "ended":
            ended.append(in_one_line(incident))
        elif incident.state == "open" or incident.change == "new":
            key = [incident.id, incident.kind, incident.column, incident.value, str(incident.holds)]
            conditions[" ".join(key)] = in_one_line(incident)
        else:
            background.append(in_one_line(incident))
    for spot in summary.blind_spots:
        if spot.incident is None:
            conditions[" ".join([spot.kind, *spot.subjects, *spot.values])] = f"Blind spot: {spot.text}"
    health = summary.health
    if health.findings:
        conditions[health.verdict] = " ".join([f"Model health: {health.verdict}.", *health.findings])
    actions = dict(lots.select("lot", "action").iter_rows()) if lots.height else {}
    ended += replace(summary.closed_lots, released=[]).lines  # each recipient has its own list of those
    actions |= dict.fromkeys(summary.closed_lots.scrapped, SCRAPPED)
    return News(
        run=summary.history_run,
        line=summary.calibration.profile.name,
        verdict=summary.verdict,
        conditions=conditions,
        actions=actions | dict.fromkeys(summary.held_lots, "hold"),
        held_again=summary.held_again,
        has_every_hold=summary.open_lots is not None,
        background=background,
        ended=ended,
        report=report,
    )


def of_failure(cause: str) -> News:
    return News(
        line="",
        verdict="The run failed, and gave no report.",
        conditions={cause: f"Error: {cause}"},
        has_run=False,
    )
