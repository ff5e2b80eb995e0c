"""What a wafer's new verdict does to the flag that stands against it."""

from dataclasses import dataclass, field, replace
from datetime import datetime

from hcm_monitor.disposition.records import Flag, HoldCause, is_more_urgent


@dataclass(frozen=True, kw_only=True)
class WaferVerdict:
    """One wafer as a run judged it, with no regard for what was said before."""

    lot: str
    wafer: str
    time: datetime | None
    flag: Flag  # whose action may be `none`
    results: dict[str, dict[str, str]] = field(default_factory=dict)  # new ones, by measurement and site
    suspect: list[str] = field(default_factory=list)  # the measurements read on a faulty gauge
    has_new_logs: bool = False
    is_new_pass: bool = False


@dataclass(frozen=True, kw_only=True)
class LineEvidence:
    """What a run brought beside a wafer's own results."""

    has_results: bool = False  # of any wafer
    is_shift_accepted: bool = False  # a person has answered an incident of this lot as fine


def flag_after(old: Flag | None, verdict: WaferVerdict, line: LineEvidence) -> Flag:
    """A hold keeps each cause until a result or a person ends it. A waiver lasts until there is news."""
    new = verdict.flag
    if old is None:
        return new
    is_news = _is_news(old, verdict)
    if old.is_waived:
        return new if is_news else old

    causes = {(cause.kind, cause.measurement): cause for cause in new.causes}
    is_kept = False
    for cause in old.causes:
        if _has_ended(cause, old, verdict, line):
            continue
        again = causes.get((cause.kind, cause.measurement))
        is_kept |= again is None
        if again is None or cause.kind == "failed":  # each site that failed has yet to pass
            sites = tuple(dict.fromkeys([*cause.sites, *(again.sites if again else ())]))
            causes[cause.kind, cause.measurement] = replace(again or cause, sites=sites)
    run = new.run if is_news and new.action != "none" else old.run
    if is_kept:
        return replace(old, causes=tuple(causes.values()), run=run, is_kept=True)
    return replace(new, causes=tuple(causes.values()), run=run)


def _is_news(old: Flag, verdict: WaferVerdict) -> bool:
    """Whether a person who knew of the old flag has not seen this."""
    known = {(cause.kind, cause.measurement) for cause in old.causes}
    has_new_cause = any(
        (cause.kind, cause.measurement) not in known
        or (cause.kind == "failed" and cause.measurement in verdict.results)
        for cause in verdict.flag.causes
    )
    return has_new_cause or verdict.is_new_pass or is_more_urgent(verdict.flag.action, old.action)


def _has_ended(cause: HoldCause, flag: Flag, verdict: WaferVerdict, line: LineEvidence) -> bool:
    """If the new verdict has the same cause, it goes on all the same."""
    if is_answered(cause, verdict):
        return True
    if cause.kind == "failed":
        return cause.measurement in verdict.suspect
    if flag.is_kept or verdict.has_new_logs:
        return False
    is_same_model = flag.stamp == verdict.flag.stamp
    return (line.has_results and is_same_model) or (cause.kind == "shifted" and line.is_shift_accepted)


def is_answered(cause: HoldCause, verdict: WaferVerdict) -> bool:
    """By a new result of the wafer: at every site that failed, or at most of those that shifted."""
    readings = verdict.results.get(cause.measurement, {})
    if not readings or cause.reading in [*readings.items()]:  # the old one may come along into another lot
        return False
    missing = set(cause.sites).difference(readings)
    return not missing or (cause.kind != "failed" and 2 * len(missing) < len(cause.sites))
