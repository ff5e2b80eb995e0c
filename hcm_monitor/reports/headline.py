"""The first screen: the verdict, and whatever limits it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from hcm_monitor.disposition.words import total_in_words
from hcm_monitor.reports.excerpt import Excerpt
from hcm_monitor.run_folder.summary import Counts, RunSummary
from hcm_monitor.wording import but_for, could_not_score, counted, listed, percent, ppm, what_to_do

_MOST_NAMED = 6
_MANY_LOTS = 5  # from which "every lot is flagged" points to a common cause


@dataclass(frozen=True)
class Headline:
    tone: Literal["flagged", "unflagged", "doubtful", "empty", "failed"]
    title: str
    text: str


def of_run(run: Excerpt) -> Headline:
    summary = run.summary
    headline = _of_outcome(summary)
    held = run.lots.filter(action="hold")["lot"].head(_MOST_NAMED).to_list()
    if held:
        more = " and more" if summary.lots_by_action["hold"] > len(held) else ""
        headline = replace(headline, text=f"To hold: {', '.join(held)}{more}. {headline.text}")
    total = total_in_words(summary.open_lots or {})
    headline = replace(headline, title=f"{headline.title}. Open in all: {total}") if total else headline
    return with_tone_of(headline, summary.open_lots or {}, has_target=summary.sampling is not None)


def with_tone_of(headline: Headline, open_lots: Mapping[str, int], has_target: bool) -> Headline:
    """No page looks all clear while a lot is open. With an escape target, some always wait for results."""
    if open_lots.get("hold") and headline.tone != "failed":
        return replace(headline, tone="flagged")
    is_open = open_lots.get("review") or (open_lots.get("measure") and not has_target)
    if is_open and headline.tone == "unflagged":
        return replace(headline, tone="doubtful")
    return headline


def _of_outcome(summary: RunSummary) -> Headline:
    counts = summary.counts
    to_do = what_to_do(summary.lots_by_action, counts.lots)
    if summary.outcome == "empty":
        return _no_new_wafers(counts)
    if summary.outcome == "failed":
        title = could_not_score(counts.unscored, counts.wafers, summary.lots_by_action["hold"])
        text = f"Nothing is predicted for the unscored wafers, so treat them as unchecked. {to_do}."
        return Headline("failed", title, text)
    if summary.outcome == "unflagged":
        return _nothing_flagged(summary)
    if not counts.wafers:
        text = "There are no new wafers. These lots are from earlier nights."
    elif summary.blind_spots and counts.flagged_lots < counts.lots:
        text = "The other lots are not cleared: read the blind spots below."
    elif summary.blind_spots:
        text = "Read the blind spots below first: they may be the cause."
    elif summary.sampling:
        text = (
            f"{summary.what_may_move}. A lot can wait with no flag: for the regular sample, or for its risk."
        )
    elif counts.updated:
        text = "That includes earlier lots whose verdict changed. No flag is not proof of a good wafer."
    elif counts.flagged_lots < counts.lots:
        others = counted(counts.lots - counts.flagged_lots, "lot")
        text = f"The other {others} raised no flag, which is not proof that every wafer is good."
    elif counts.lots >= _MANY_LOTS:
        text = "Every lot is flagged. Look first for a common cause: a sensor, the export or a new recipe."
    else:
        text = ""
    return Headline("flagged", to_do, text)


def _no_new_wafers(counts: Counts) -> Headline:
    text = "This run found no new wafers. That is not an all clear: check that the logs are arriving."
    if counts.waiting:
        text += f" Waiting for their last step: {counted(counts.waiting, 'wafer')}."
    if counts.measured:
        return Headline("empty", "No new wafers, and late results changed no verdict", text)
    return Headline("empty", "No data: nothing was checked", text)


def _nothing_flagged(summary: RunSummary) -> Headline:
    lots = counted(summary.counts.lots, "lot")
    title = f"{summary.nothing_flagged} in {lots}"
    is_in_doubt = summary.health.findings or summary.warnings
    if not summary.counts.wafers and not (summary.sampling and summary.counts.measured):
        text = "Only wafers of earlier nights were judged again. If you expected new ones, check the logs."
        return Headline("empty", "No new wafers, and no flag on the updated lots", text)
    if summary.blind_spots or summary.ongoing_shifts:
        but = but_for(len(summary.ongoing_shifts), len(summary.blind_spots))
        if is_in_doubt:
            but += ", and the model is in doubt"
        to_read = "what was not seen" if summary.blind_spots else "the incidents"
        text = f"What was seen of {lots} raised no flag. Read {to_read} before you skip any measurement."
        return Headline("doubtful", f"{summary.nothing_flagged}, {but}", text)
    if is_in_doubt:
        text = "Read the warnings below before you skip any measurement."
        return Headline("doubtful", f"{title}, but the model is in doubt", text)
    if summary.sampling:
        text = f"The escape target is {ppm(summary.sampling.target_ppm)}, so a few bad wafers may leave."
        return Headline("unflagged", f"{summary.nothing_flagged}. {summary.what_may_move}", text)
    text = "That is not proof that every wafer is good. Keep your routine sampling."
    return Headline("unflagged", title, text)


def model_age(summary: RunSummary) -> str:
    age = _days_between(summary.model.trained_at, summary.created_at)
    text = f"Trained {counted(age, 'day')} before this run" if age > 0 else "Trained within a day of this run"
    gap = _days_between(summary.model.period.last, summary.period.last)
    if gap > 0:
        text += f"; its data end {counted(gap, 'day')} before the last wafer"
    return f"{text}."


def _days_between(earlier: str | None, later: str | None) -> int:
    """0 if either is unknown."""
    if not earlier or not later:
        return 0
    return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).days


def not_proven(run: Excerpt) -> list[str]:
    """What is known about the wafers that raised no flag."""
    lines = run.summary.risk.lines if run.summary.risk else []
    if run.summary.unchecked:
        lines.append(f"Not checked against a spec: {listed(run.summary.unchecked, 12)}.")
    for name, counts in run.predicted_classes.items():
        predicted = listed([f"{label} ({wafers:,})" for label, wafers in counts.most_common()], 8)
        if not run.profile.measurements[name].has_spec:
            lines.append(f"No class of {name} is set to be rejected. Predicted: {predicted or 'none'}.")
    no_tolerance = []
    for name, measurement in run.profile.measurements.items():
        if measurement.tolerance is None:
            no_tolerance.append(name)
        else:
            lines.append(_misses(run, name))
    if no_tolerance:
        lines.append(
            f"No tolerance is set for {listed(no_tolerance, 8)}, so large errors are not counted here."
        )
    return lines


def _misses(run: Excerpt, name: str) -> str:
    misses = run.misses.get(name)
    usual = run.summary.calibration.measurements[name].outcome.unflagged_over_tolerance
    if misses is None or not misses.trusted:
        text = f"{name}: no wafer that the model trusted was measured."
        return text if usual is None else f"{text} At calibration, {percent(usual)} missed the tolerance."
    trusted = counted(misses.trusted, "measured wafer")
    wafers = f"{misses.over_tolerance:,} of {trusted} ({percent(misses.share)})"
    text = f"{name}: {wafers} that the model trusted had an error over the tolerance."
    return text if usual is None else f"{text} At calibration: {percent(usual)}."
