"""What a history knows of incidents and of its line, for the commands between nights."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl

from hcm_monitor.alerts.life import answered
from hcm_monitor.alerts.records import Alert, Incident
from hcm_monitor.alerts.views import as_incident
from hcm_monitor.history.line_state import stored_context
from hcm_monitor.history.runs import History
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import gauge_column

_AHEAD = timedelta(days=2)  # of the line's clock, that a wafer's time can be and still be right


def alerts_on_record(history: History) -> list[Alert]:
    """Oldest first, with the answers given since the last run."""
    return [answered(alert, history.responses, history.state.clock) for alert in history.alerts]


def incidents_in(history: History, with_ended: bool) -> list[Incident]:
    alerts = (alert for alert in alerts_on_record(history) if with_ended or not alert.is_over)
    return [as_incident(alert, history.next_run - 2) for alert in alerts if alert.is_incident]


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
    if clock is None:
        return None
    last = history.every("stays", pl.Schema({"last": pl.Datetime("us")}))
    newest: datetime | None = last.filter(pl.col("last") < clock + _AHEAD).max().collect().item()
    return newest or clock


def _distinct(history: History, table: str, columns: list[str]) -> list[str]:
    rows = history.every(table, pl.Schema(dict.fromkeys(columns, pl.String()))).unique().collect()
    return sorted({value for column in rows for value in column.drop_nulls()})


def values_on_record(history: History) -> dict[str, list[str]]:
    """Of each context column and of the gauge column, in any run."""
    profile = _profile(history)
    if profile is None:
        return {}
    known = {name: _distinct(history, "stays", [stored_context(name)]) for name in profile.columns.context}
    if profile.columns.gauge:
        columns = {gauge_column(profile, name) for name in profile.measurements}
        known[profile.columns.gauge] = _distinct(history, "measurements", [name for name in columns if name])
    return known
