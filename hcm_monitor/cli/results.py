"""What each command prints: a short table, anything to beware of, and the next step."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hcm_monitor.cli.terminal import table
from hcm_monitor.wording import amount, counted, percent, reason_in_words

if TYPE_CHECKING:
    from hcm_monitor import BacktestResult, CalibrateResult, DemoResult, ScoreResult, TrainResult
    from hcm_monitor.table.quality import Quality

_LISTED = 8


def _marked(label: str, texts: Iterable[str]) -> Iterator[str]:
    return (f"{label}: {text}" for text in texts)


def _quality(found: dict[str, Quality], units: dict[str, str], classes: list[str]) -> Iterator[str]:
    def row(name: str, q: Quality) -> list[str]:
        errors = [
            f"{percent(e)} wrong" if name in classes else amount(e, units[name])
            for e in (q.error, q.baseline_error)
        ]
        ranking = ["-" if value is None else f"{value:.2f}" for value in (q.spearman, q.pearson)]
        return [name, f"{q.wafers:,}", *errors, *ranking, percent(q.caught_by_top_tenth)]

    header = ["measurement", "wafers", "error", "usual value", "Spearman", "Pearson", "top tenth"]
    yield from table(header, (row(name, q) for name, q in found.items()))
    yield "  error: RMS on lots the model had not seen. usual value: the error of always predicting that."
    yield (
        "  Spearman, Pearson: u against error. top tenth: share of all error in the highest u (chance: 10%)."
    )
    yield from _marked("Warning", (warning for q in found.values() for warning in q.warnings))


def show_train(result: TrainResult) -> Iterator[str]:
    yield f"Trained on {counted(result.wafers, 'wafer')} in {counted(result.lots, 'lot')} ({result.device})."
    yield from _quality(result.quality, result.units, result.classes)
    if result.wild:
        yield f"Set aside {counted(len(result.wild), 'wild measurement')}:"
        rows = ([w["lot"], w["wafer"], w["measurement"], f"{w['value']:g}"] for w in result.wild[:_LISTED])
        yield from table(["lot", "wafer", "measurement", "value"], rows)
        yield from ["  The rest are in model.json."] * (len(result.wild) > _LISTED)
    yield from _marked("Note", result.notes)
    yield f"Model card: {result.card}"
    yield f"Next: hcm-monitor calibrate --model {shlex.quote(str(result.model))}"


def show_calibrate(result: CalibrateResult) -> Iterator[str]:
    c = result.calibration
    settings, per = c.profile.measurements, c.profile.calibration.per
    yield (
        f"Calibrated on {counted(c.wafers, 'wafer')} in {counted(c.lots, 'lot')}, "
        "each scored as if it were new."
    )
    classes = [name for name, m in settings.items() if m.kind == "class"]
    yield from _quality(
        {n: m.quality for n, m in c.measurements.items()}, {n: m.unit for n, m in settings.items()}, classes
    )

    def row(name: str) -> list[str]:
        tolerance, found, unit = settings[name].tolerance, c.measurements[name], settings[name].unit
        if tolerance is None:
            limit = f"{amount(found.threshold, unit)} (percentile)"
        else:
            limit = (
                f"{amount(tolerance, unit)} (tolerance)"
                if isinstance(tolerance, float)
                else f"tolerance by {tolerance.by}"
            )
        return [name, limit, *(percent(share) for share in vars(found.outcome).values())]

    yield (
        f"At percentile {c.percentile:g}, "
        f"about {100 - c.percentile:g}% of healthy {per}s are flagged by chance."
    )
    yield from table(
        ["measurement", "flag if u exceeds", "wafers flagged", "error in them", "unflagged, over tolerance"],
        map(row, settings),
    )
    yield (
        f"These thresholds would have flagged {c.flagged_lots:,} "
        f"of the {counted(c.lots, 'lot')}. Those that set them:"
    )
    rows = (
        [lot["lot"], lot["score"], amount(lot["value"]), amount(lot["typical"])] for lot in c.setting_lots
    )
    yield from table(["lot", "score", "worst", "typical lot"], rows)
    yield from _marked(
        "Note", c.notes or ["If one of these was a known excursion, leave it out with --exclude-lot."]
    )
    yield f"Next: hcm-monitor score LOGS --model {shlex.quote(str(result.model))} --out 'runs/{{date}}'"


def _verdict(summary: dict[str, Any]) -> str:
    counts = summary["counts"]
    lots, flagged = counted(counts["lots"], "lot"), counts["flagged_lots"]
    return {
        "empty": "No new wafers: nothing was checked.",
        "failed": f"Could not score {counts['unscored']:,} of {counted(counts['wafers'], 'wafer')}.",
        "flagged": f"{flagged:,} of {lots} {'needs' if flagged == 1 else 'need'} review.",
        "unflagged": f"Nothing flagged in {lots}. That is not proof that every wafer is good.",
    }[summary["outcome"]]


def show_score(result: ScoreResult) -> Iterator[str]:
    summary, counts = result.summary, result.summary["counts"]
    yield _verdict(summary)
    if counts["flagged_lots"]:
        worst = result.lots().head(min(_LISTED, counts["flagged_lots"])).iter_rows(named=True)
        rows = (
            [
                lot["lot"],
                f"{lot['flagged_wafers'] + lot['unscored_wafers']} of {lot['wafers']}",
                _some_reasons(lot["reasons"]),
            ]
            for lot in worst
        )
        yield from table(["lot", "wafers", "why"], rows)
        yield from ["  The rest are in flagged_lots.csv."] * (counts["flagged_lots"] > _LISTED)
    if result.outcome != "empty":
        late = f", {counts['updated']:,} earlier verdicts updated" * bool(counts["updated"])
        yield (
            f"Wafers: {counts['scored']:,} scored, {counts['unscored']:,} not scored, "
            f"{counts['measured']:,} measured{late}."
        )
        qualities = (m["quality"] for m in summary["calibration"]["measurements"].values())
        yield from _marked("Warning", (warning for quality in qualities for warning in quality["warnings"]))
        yield from _marked(
            "Not checked against a spec", [", ".join(summary["unchecked"])] * bool(summary["unchecked"])
        )
    if result.outcome != "empty" or summary["health"]["findings"]:
        yield f"Model health: {summary['health']['verdict']}."
        yield from (f"  {finding}" for finding in summary["health"]["findings"])
    yield from _marked("Note", summary["logs"]["notes"])
    if result.out and result.outcome != "empty":
        yield (
            f"Next: open {result.report}"
            if result.report
            else f"Next: hcm-monitor report {shlex.quote(str(result.out))}"
        )


def _some_reasons(reasons: list[str]) -> str:
    from hcm_monitor.nightly.verdicts import SEVERITY

    worst = sorted(reasons, key=lambda reason: -SEVERITY[reason.partition(":")[0]])
    return "; ".join(map(reason_in_words, worst[:2])) + f"; {len(worst) - 2} more" * (len(worst) > 2)


def show_report(page: Path) -> Iterator[str]:
    yield f"Wrote {page}"


def show_demo(result: DemoResult) -> Iterator[str]:
    yield ""
    yield "These data are simulated, with four faulty lots planted in the night."
    yield f"Open the report in a browser: {result.report.absolute()}"
    yield "On your own logs, start with: hcm-monitor init LOGS --target PATTERN"


def show_backtest(result: BacktestResult) -> Iterator[str]:
    s = result.summary
    at, share = s["shares"].index(s["measure_share"]), percent(s["measured_share"])
    yield (
        f"Replayed {counted(s['wafers'], 'wafer')} over "
        f"{counted(len(s['nights']), 'night')}, measuring {share} of them."
    )
    rows = (
        [c["label"], f"{c['events']:,}", percent(c["caught"]), share, percent(c["fixed_slots"][at])]
        for c in s["curves"]
    )
    yield from table(["to catch", "wafers", "our choice", "at random", "fixed slots"], rows)
    covered = [
        f"{name} {percent(m['coverage'])}"
        for name, m in s["measurements"].items()
        if m["coverage"] is not None
    ]
    yield from _marked("Intervals covered", [", ".join(covered)] * bool(covered))
    yield f"Next: open {result.report}"
