"""A measurement whose results have stopped, or never began."""

from collections.abc import Iterator

from hcm_monitor.alerts.observations import SLOW_GAUGE, Observations, in_days
from hcm_monitor.alerts.records import Alert
from hcm_monitor.readers.names import some
from hcm_monitor.wording import counted

KINDS = ("quiet_metrology",)


def check(seen: Observations) -> Iterator[Alert]:
    names_by_silence: dict[str, list[str]] = {}
    for name in seen.profile.measurements:
        if silence := _silence_of(name, seen):
            names_by_silence.setdefault(silence, []).append(name)
    for silence, names in names_by_silence.items():
        text = (
            f"No result for {some(names)} has come for {silence}, so nothing checks the predictions. "
            "Check that wafers are measured, and that the metrology is exported and passed to `score`."
        )
        yield Alert("quiet_metrology", text, subjects=names)


def _silence_of(name: str, seen: Observations) -> str | None:
    """In words, if it is too long."""
    last = seen.last_heard.results.get(name)
    if last is None:
        return None
    if seen.now and last.clock:
        allowed = seen.pauses.results[name] + SLOW_GAUGE * (not last.has_come)
        return in_days(seen.now - last.clock) if seen.now - last.clock > allowed else None
    lots = seen.last_heard.lots - last.lots
    return counted(lots, "lot") if lots > seen.pauses.lots_between_results[name] else None
