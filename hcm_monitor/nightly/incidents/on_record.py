"""What a history knows of incidents and of its line, for the commands between nights."""

from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

import polars as pl

from hcm_monitor.history.incident_records import Case, Incident
from hcm_monitor.history.runs import History
from hcm_monitor.nightly.incidents.answering import answered
from hcm_monitor.nightly.incidents.next_steps import when_accepted
from hcm_monitor.nightly.incidents.stays import context_keys
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import gauge_column


def incidents_in(history: History, with_ended: bool) -> list[Incident]:
    """Oldest first, with the answers given since the last run."""
    cases = history.every_case() if with_ended else [case for case in history.state.cases if not case.is_over]
    return incidents_of(cases, history)


def incidents_of(cases: list[Case], history: History) -> list[Incident]:
    incidents = []
    for case in cases:
        incident = answered(case, history.said, history.state.clock).incident
        if incident.state == "fine" and case.incident.state != "fine":
            incident = replace(incident, action=when_accepted(case))
        is_new = incident.id.startswith(f"I{history.next_run - 1}-")
        incidents.append(
            replace(incident, change="ended" if case.is_over else "new" if is_new else "continuing")
        )
    return incidents


def unfit_to_learn_from(history: History) -> set[str]:
    """The lots of the incidents that are real, and those that a faulty gauge read."""
    unfit: set[str] = set()
    for incident in incidents_in(history, with_ended=True):
        judgement = incident.answer.judgement if incident.answer else None
        if judgement == "real" or (incident.kind == "gauge_shift" and judgement is None):
            unfit.update(incident.lots)
    return unfit


def _profile(history: History) -> Profile | None:
    calibration = history.calibration(max(history.runs)) if history.runs else None
    return calibration.profile if calibration else None


def has_times(history: History) -> bool:
    profile = _profile(history)
    return profile is not None and profile.columns.time is not None


def time_zone_of(history: History) -> ZoneInfo | None:
    profile = _profile(history)
    return ZoneInfo(profile.files.time_zone) if profile and profile.files.time_zone else None


def newest_time(history: History) -> datetime | None:
    """Of the wafers near the line's clock, which is a little behind them."""
    clock = history.state.clock
    stays = history.recent("stays", pl.Schema({"last": pl.Datetime("us")})).collect()
    if clock is None:
        return None
    newest: datetime | None = stays.filter((pl.col("last") - clock).dt.total_days() < 2).max().item()
    return newest or clock


def values_on_record(history: History) -> dict[str, list[str]]:
    """Of each context column and of the gauge column, in any run."""
    profile = _profile(history)
    if profile is None:
        return {}
    known = {name: history.distinct("stays", [key]) for name, key in context_keys(profile).items()}
    if profile.columns.gauge:
        columns = {gauge_column(profile, name) for name in profile.measurements}
        known[profile.columns.gauge] = history.distinct("measurements", [name for name in columns if name])
    return known
