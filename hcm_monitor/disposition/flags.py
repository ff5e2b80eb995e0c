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
    results: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by measurement, the sites newly read
    suspect: list[str] = field(default_factory=list)  # the measurements read on a faulty gauge
    has_new_logs: bool = False
    is_new_pass: bool = False


@dataclass(frozen=True, kw_only=True)
class LineEvidence:
    """What a run brought beside a wafer's own results."""

    has_results: bool = False  # of any wafer
    is_shift_accepted: bool = False  # a person has accepted an incident of this lot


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
        left = unanswered(cause, verdict)
        if left is None or _is_refuted(cause, old, verdict, line):
            continue
        again = causes.get((cause.kind, cause.measurement))
        is_kept |= again is None
        if again is None:
            causes[cause.kind, cause.measurement] = left
        elif cause.kind == "failed":
            causes[cause.kind, cause.measurement] = replace(
                left, sites=tuple(sorted({*left.sites, *again.sites}))
            )
    run = new.run if is_news else old.run
    if is_kept:
        return replace(old, causes=tuple(causes.values()), run=run, is_kept=True)
    return replace(new, causes=tuple(causes.values()), run=run)


def unanswered(cause: HoldCause, verdict: WaferVerdict) -> HoldCause | None:
    """What new readings leave of a cause. Ending it takes each site that failed, or most that shifted."""
    if cause.measurement not in verdict.results:
        return cause
    unread = tuple(site for site in cause.sites if site not in verdict.results[cause.measurement])
    if cause.kind == "failed":
        return replace(cause, sites=unread) if unread else None
    return cause if unread and 2 * len(unread) >= len(cause.sites) else None


def _is_refuted(cause: HoldCause, flag: Flag, verdict: WaferVerdict, line: LineEvidence) -> bool:
    """By other wafers' results, or an answer. The new verdict may still raise it again."""
    if cause.kind == "failed":
        return cause.measurement in verdict.suspect
    if flag.is_kept or verdict.has_new_logs:
        return False
    is_same_model = flag.stamp == verdict.flag.stamp
    return (line.has_results and is_same_model) or (cause.kind == "shifted" and line.is_shift_accepted)


def _is_news(old: Flag, verdict: WaferVerdict) -> bool:
    """Whether a person who knew of the old flag has not seen this. A new pass only repeats an old failure."""
    new = verdict.flag
    known = {(cause.kind, cause.measurement) for cause in old.causes}
    for cause in new.causes:
        if (cause.kind, cause.measurement) not in known:
            return True
        if unanswered(cause, verdict) != cause if cause.kind == "failed" else verdict.is_new_pass:
            return True
    is_request = new.action in ("measure", "review")
    return is_more_urgent(new.action, old.action) or (is_request and verdict.is_new_pass)
