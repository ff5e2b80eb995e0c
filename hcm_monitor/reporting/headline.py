"""The first screen: the verdict, and whatever limits it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from hcm_monitor.reporting.display import some
from hcm_monitor.reporting.excerpt import Run
from hcm_monitor.wording import counted, percent


@dataclass(frozen=True)
class Verdict:
    tone: str  # flagged, unflagged, doubtful, empty or failed
    title: str
    text: str


def quality_warnings(calibration: dict[str, Any]) -> list[str]:
    return [text for found in calibration["measurements"].values() for text in found["quality"]["warnings"]]


def _nothing_flagged(summary: dict[str, Any]) -> Verdict:
    counts, logs = summary["counts"], summary["logs"]
    title = f"Nothing flagged in {counted(counts['lots'], 'lot')}"
    if summary["health"]["findings"] or quality_warnings(summary["calibration"]):
        text = "Read the warnings below before you skip any measurement."
        return Verdict("doubtful", f"{title}, but the model is in doubt", text)
    if logs["incomplete"] or logs["absent"]:
        text = "Some files or columns could not be read, so wafers or faults may be missing from this report."
        return Verdict("doubtful", f"{title}, but the logs are incomplete", text)
    if not counts["wafers"]:
        text = "Only wafers of earlier nights were judged again. If you expected new ones, check the logs."
        return Verdict("empty", "No new wafers, and no flag on the updated lots", text)
    return Verdict(
        "unflagged", title, "That is not proof that every wafer is good. Keep your routine sampling."
    )


def verdict(summary: dict[str, Any]) -> Verdict:
    counts, outcome = summary["counts"], summary["outcome"]
    flagged, lots = counts["flagged_lots"], counts["lots"]
    review = f"{flagged:,} of {counted(lots, 'lot')} {'needs' if flagged == 1 else 'need'} review"
    if outcome == "empty":
        text = "This run found no new wafers. That is not an all clear: check that the logs are arriving."
        return Verdict("empty", "No data: nothing was checked", text)
    if outcome == "failed":
        title = f"Could not score {counts['unscored']:,} of {counted(counts['wafers'], 'wafer')}"
        return Verdict(
            "failed", title, f"Nothing is predicted for them, so treat them as unchecked. {review}."
        )
    if outcome == "unflagged":
        return _nothing_flagged(summary)
    if not counts["wafers"]:
        return Verdict("flagged", review, "There are no new wafers. These lots are from earlier nights.")
    if counts["updated"]:
        text = "That includes earlier lots whose verdict changed. No flag is not proof of a good wafer."
        return Verdict("flagged", review, text)
    if flagged == lots >= 5:
        text = "Every lot is flagged. Look first for a common cause: a sensor, the export or a new recipe."
        return Verdict("flagged", review, text)
    rest = "The rest raised no flag, which is not proof that every wafer is good." * (flagged < lots)
    return Verdict("flagged", review, rest)


def _days(earlier: str | None, later: str | None) -> int | None:
    if not earlier or not later:
        return None
    return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).days


def model_age(summary: dict[str, Any]) -> str:
    age = _days(summary["model"]["trained_at"], summary["created_at"]) or 0
    gap = _days(summary["model"]["period"]["last"], summary["period"]["last"]) or 0
    text = f"Trained {counted(age, 'day')} before this run" if age > 0 else "Trained within a day of this run"
    return text + f"; its data end {counted(gap, 'day')} before the last wafer" * (gap > 0) + "."


def _missed(run: Run, name: str) -> str:
    over, judged = run.missed[name]
    before = run.summary["calibration"]["measurements"][name]["outcome"]["unflagged_over_tolerance"]
    if not judged:
        text = f"{name}: no wafer that the model trusted was measured."
        return text + f" At calibration, {percent(before)} missed the tolerance." * (before is not None)
    text = (
        f"{name}: {over:,} of {counted(judged, 'measured wafer')} ({percent(over / judged)}) that the model"
        " trusted had an error over the tolerance."
    )
    return text + f" At calibration: {percent(before)}." * (before is not None)


def not_proven(run: Run) -> list[str]:
    """What is known about the wafers that raised no flag."""
    without = [name for name, settings in run.profile.measurements.items() if settings.tolerance is None]
    lines = [f"Not checked against a spec: {some(run.summary['unchecked'], 12)}."] * bool(
        run.summary["unchecked"]
    )
    for name, counts in run.classes.items():
        predicted = some([f"{label} ({wafers:,})" for label, wafers in counts.most_common()], 8) or "none"
        lines.append(f"A bad class of {name} raises no flag by itself. Predicted: {predicted}.")
    lines += [_missed(run, name) for name in run.profile.measurements if name not in without]
    if without:
        lines.append(f"No tolerance is set for {some(without, 8)}, so large errors are not counted here.")
    return lines
