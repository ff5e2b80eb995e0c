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
    reread: list[str] = field(default_factory=list)  # the measurements with any new reading, sound or not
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
    in_doubt = [cause for cause in old.passed if cause.measurement in verdict.suspect]
    if old.is_waived and not in_doubt:
        return replace(new, passed=old.passed) if is_news else old

    causes = {(cause.kind, cause.measurement): cause for cause in new.causes}
    passed = [cause for cause in old.passed if cause not in in_doubt]
    is_kept = False
    for cause in in_doubt if old.is_waived else [*old.causes, *in_doubt]:
        key = (cause.kind, cause.measurement)
        if cause.kind == "failed" and cause.measurement in verdict.reread:
            cause = replace(cause, is_reread=True)
        left = unanswered(cause, verdict)
        if cause.kind == "failed" and key in causes:  # each site that has failed must pass
            sites = {*causes[key].sites, *(left.sites if left else ())}
            causes[key] = replace(cause, sites=tuple(sorted(sites)))
        elif cause.kind == "failed" and left is None:
            passed.append(cause)
        elif key not in causes and left and not _is_refuted(cause, old, verdict, line):
            causes[key] = left
            is_kept = True
    flag = replace(new, causes=tuple(causes.values()), passed=tuple(dict.fromkeys(passed)))
    flag = replace(flag, run=new.run if is_news or in_doubt else old.run)
    return replace(flag, action="hold", why="", stamp=old.stamp, is_kept=True) if is_kept else flag


def unanswered(cause: HoldCause, verdict: WaferVerdict) -> HoldCause | None:
    """What new readings leave of a cause. Ending it takes each site that failed, or most that shifted."""
    if cause.measurement not in verdict.results:
        return cause
    unread = tuple(site for site in cause.sites if site not in verdict.results[cause.measurement])
    is_enough = not unread or (cause.kind == "shifted" and 2 * len(unread) < len(cause.sites))
    return None if is_enough else replace(cause, sites=unread)


def _is_refuted(cause: HoldCause, flag: Flag, verdict: WaferVerdict, line: LineEvidence) -> bool:
    """By other wafers' results, or an answer. The new verdict may still raise it again."""
    if cause.kind == "failed":
        return cause.measurement in verdict.suspect and not cause.is_reread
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
