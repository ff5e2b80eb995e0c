"""What each command prints: a short table, anything to beware of, and the next step."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING

import hcm_monitor as api
from hcm_monitor.cli.history_output import show_of_night
from hcm_monitor.cli.terminal import Printout, table
from hcm_monitor.profile import ByContext, Measurement
from hcm_monitor.table.columns import CLASS, NUMBER, Kind, kind_of
from hcm_monitor.table.reasons import in_words, worst_first
from hcm_monitor.wording import (
    amount,
    coefficient,
    counted,
    expected,
    percent,
    ppm,
)

if TYPE_CHECKING:
    from hcm_monitor.calibration.record import Calibration, MeasurementLimits
    from hcm_monitor.run_folder.summary import Counts
    from hcm_monitor.table.quality import Quality

_MOST_ROWS = 8
_MOST_REASONS = 2


def _marked(label: str, texts: Iterable[str]) -> list[str]:
    return [f"{label}: {text}" for text in texts]


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))


def _quality_row(name: str, quality: Quality, kind: Kind, unit: str) -> list[str]:
    return [
        name,
        f"{quality.wafers:,}",
        kind.error_in_words(quality.error, unit),
        kind.error_in_words(quality.tracked_error, unit),
        kind.error_in_words(quality.baseline_error, unit),
        coefficient(quality.spearman),
        coefficient(quality.pearson),
        percent(quality.caught_by_top_tenth),
    ]


def _quality_table(rows: list[list[str]]) -> Printout:
    header = ["measurement", "wafers", "error", "tracked", "usual value", "Spearman", "Pearson", "top tenth"]
    return [
        table(header, rows),
        "  error: RMS on unseen lots, with no new measurement.",
        "  tracked: with those that earlier_metrology expects; by default a fifth, a day late.",
        "  usual value: the error of predicting the mean of similar wafers.",
        "  Spearman, Pearson: u against error.",
        "  top tenth: the share of all error in the tenth with the highest u.",
    ]


def _verdicts(quality: Mapping[str, Quality]) -> Printout:
    for name, found in quality.items():
        if found.verdict:
            yield f"{name}: {found.verdict.words}. {found.verdict.why}"


def show_train(result: api.TrainResult) -> Printout:
    yield f"Trained on {counted(result.wafers, 'wafer')} in {counted(result.lots, 'lot')} ({result.device})."
    rows = []
    for name, quality in result.quality.items():
        kind = CLASS if name in result.classes else NUMBER
        rows.append(_quality_row(name, quality, kind, result.units[name]))
    yield from _quality_table(rows)
    yield from _verdicts(result.quality)
    for quality in result.quality.values():
        yield from _marked("Warning", quality.warnings)
    if result.wild:
        yield f"Set aside {counted(len(result.wild), 'wild measurement')}:"
        rows = [
            [wild["lot"], wild["wafer"], wild["measurement"], f"{wild['value']:g}"] for wild in result.wild
        ]
        yield table(["lot", "wafer", "measurement", "value"], rows[:_MOST_ROWS])
    if len(result.wild) > _MOST_ROWS:
        yield "  The rest are in model.json."
    yield from _marked("Note", result.notes)
    yield f"Model card: {result.card}"
    if result.calibration:
        yield _next_score(result.model)
    else:
        yield f"Next: hcm-monitor calibrate --model {_quoted(result.model)}"


def _next_score(model: Path) -> str:
    return f"Next: hcm-monitor score LOGS --model {_quoted(model)} --out 'runs/{{date}}'"


def show_calibrate(result: api.CalibrateResult) -> Printout:
    calibration = result.calibration
    size = f"{counted(calibration.wafers, 'wafer')} in {counted(calibration.lots, 'lot')}"
    yield f"Calibrated on {size}, each scored as if it were new."
    rows = [
        _quality_row(name, calibration.measurements[name].quality, kind_of(measurement), measurement.unit)
        for name, measurement in calibration.profile.measurements.items()
    ]
    yield from _quality_table(rows)
    yield from _verdicts({name: limits.quality for name, limits in calibration.measurements.items()})
    yield from _marked("Warning", calibration.warnings)
    yield from _thresholds(calibration)
    advice = "If one of these was a known excursion, leave it out with --exclude-lot."
    yield from _marked("Note", calibration.notes or [advice])
    if trial := calibration.sampling:
        yield " ".join([f"{trial.verdict}.", *trial.details])
    yield from _marked("Warning", calibration.sampling_cautions)
    if result.changes:
        yield "Changed, and in force from the next run of score:"
        yield table(["setting", "was", "is"], (astuple(change) for change in result.changes))
    yield _next_score(result.model)


def _thresholds(calibration: Calibration) -> Printout:
    profile = calibration.profile
    by_chance = f"about {100 - calibration.percentile:g}% of healthy {profile.calibration.per}s"
    yield f"At percentile {calibration.percentile:g}, {by_chance} are flagged by chance."
    rows = []
    for name, limits in calibration.measurements.items():
        effect = limits.outcome
        shares = [effect.flagged_share, effect.flagged_error_share, effect.unflagged_over_tolerance]
        rows.append([name, _threshold_in_words(profile.measurements[name], limits), *map(percent, shares)])
    yield table(
        ["measurement", "flag if u exceeds", "wafers flagged", "error in them", "unflagged, over tolerance"],
        rows,
    )
    yield "  wafers flagged: by this measurement's u alone. unflagged: with no doubt of any kind."
    flagged = f"{calibration.flagged_lots:,} of the {counted(calibration.lots, 'lot')}"
    yield f"These thresholds would have flagged {flagged}. Those that set them:"
    rows = [
        [lot["lot"], lot["score"], amount(lot["value"]), amount(lot["typical"])]
        for lot in calibration.setting_lots
    ]
    yield table(["lot", "score", "worst", "typical lot"], rows)


def _threshold_in_words(measurement: Measurement, limits: MeasurementLimits) -> str:
    tolerance = measurement.tolerance
    if tolerance is None:
        return f"{amount(limits.threshold, measurement.unit)} (percentile)"
    if isinstance(tolerance, ByContext):
        return f"tolerance by {tolerance.by}"
    return f"{amount(tolerance, measurement.unit)} (tolerance)"


def show_score(result: api.ScoreResult) -> Printout:
    summary = result.record
    has_wafers = summary.outcome != "empty"
    yield summary.verdict
    yield from summary.closed_lots.lines
    yield from show_of_night(summary.incidents, summary.history)
    if summary.counts.flagged_lots:
        yield from _flagged_lots(result, summary.counts.flagged_lots)
    for spot in summary.blind_spots:
        yield f"Blind spot: {spot.text}" + (f" ({spot.incident})" if spot.incident else "")
    if has_wafers or summary.counts.measured or summary.counts.waiting:
        yield _wafer_counts(summary.counts)
    if summary.sampling and summary.outcome == "flagged":
        yield f"{summary.what_may_move}."
    if summary.sampling:
        yield from summary.sampling.lines
    elif summary.risk and (has_wafers or summary.counts.measured):
        yield from summary.risk.lines
    if has_wafers or summary.counts.measured:
        yield from _marked("Warning", summary.warnings)
    if has_wafers and summary.unchecked:
        yield f"Not checked against a spec: {', '.join(summary.unchecked)}"
    if has_wafers or summary.health.findings:
        yield f"Model health: {summary.health.verdict}."
        yield from (f"  {finding}" for finding in summary.health.findings)
    yield from _marked("Note", summary.other_notes)
    if sent := [each.address for each in result.deliveries if each.outcome == "sent"]:
        yield f"Notified: address {', '.join(map(str, sent))}."
    if summary.history and any((summary.open_lots or {}).values()):
        yield f"To list the open lots: hcm-monitor lots --history {shlex.quote(summary.history)}"
    if has_wafers and result.report:
        yield f"Next: open {result.report}"
    elif has_wafers and result.out:
        yield f"Next: hcm-monitor report {_quoted(result.out)}"


def _flagged_lots(result: api.ScoreResult, count: int) -> Printout:
    rows = []
    for lot in result.lots().filter(status="flagged").head(_MOST_ROWS).iter_rows(named=True):
        wafers = f"{lot['flagged_wafers'] + lot['unscored_wafers']} of {lot['wafers']}"
        why = _worst_reasons(lot["reasons"], lot["out_as_measured"])
        bad_wafers = expected(lot["expected_out"], lot["unrated_wafers"])
        incidents = f" ({', '.join(lot['incidents'])})" if lot["incidents"] else ""
        rows.append([lot["lot"], lot["action"], wafers, bad_wafers, why + incidents])
    yield table(["lot", "action", "flagged", "expected out", "why"], rows)
    if count > _MOST_ROWS:
        yield "  The rest are in flagged_lots.csv."


def _worst_reasons(labels: list[str], out_as_measured: list[str]) -> str:
    worst = worst_first(labels, out_as_measured)[:_MOST_REASONS]
    words = [in_words(label, out_as_measured) for label in worst]
    if len(labels) > _MOST_REASONS:
        words.append(f"{len(labels) - _MOST_REASONS} more")
    return "; ".join(words)


def _wafer_counts(counts: Counts) -> str:
    text = f"Wafers: {counts.scored:,} scored, {counts.unscored:,} not scored, {counts.measured:,} measured"
    if counts.measured_late:
        text += f" ({counts.measured_late:,} from earlier runs)"
    if counts.updated:
        text += f", {counted(counts.updated, 'earlier verdict')} updated"
    if counts.waiting:
        text += f", {counts.waiting:,} waiting for their last step"
    return f"{text}."


def show_report(page: Path, figures: Path | None = None) -> Printout:
    yield f"Wrote {page}"
    if figures:
        yield f"Its main charts are in {figures}, as PNG and PDF."


def show_demo_step(result: object) -> Printout:
    """As the step's own command prints it, but the demo takes the next step itself."""
    if isinstance(result, api.TrainResult):
        printout = show_train(result)
    elif isinstance(result, api.CalibrateResult):
        printout = show_calibrate(result)
    elif isinstance(result, api.ScoreResult):
        printout = show_score(result)
    else:
        printout = show_report(Path(str(result)))
    return [item for item in printout if not (isinstance(item, str) and item.startswith("Next:"))]


def show_demo(result: api.DemoResult) -> Printout:
    yield ""
    yield "These data are simulated, with four faulty lots and a fault on one tool planted in the night."
    yield f"Open the report in a browser: {result.report.absolute()}"
    yield "On your own logs, start with: hcm-monitor init LOGS --target PATTERN"


def show_backtest(result: api.BacktestResult) -> Printout:
    from hcm_monitor.backtesting.record import PLANS, answer_of

    backtest = result.record
    yield from _marked("Note", result.notes)
    size = f"{counted(backtest.wafers, 'wafer')} over {counted(len(backtest.nights), 'night')}"
    yield f"Replayed {size}, measuring {percent(backtest.measured_share)} of them."
    answer = answer_of(backtest)
    yield " ".join([f"{answer.title}.", *answer.sentences])
    if escapes := backtest.escapes:
        rows = [[PLANS[row.plan], percent(row.share), ppm(row.ppm)] for row in escapes.rows]
        yield table(["way of sampling", "measured", "escapes"], rows)
        yield "  Guard band: every nth wafer, and all those around one that is near a limit."
    yield from _marked("Note", answer.limits)
    rows = []
    for name, accuracy in backtest.measurements.items():
        measurement = backtest.calibration.profile.measurements[name]
        errors = [
            kind_of(measurement).error_in_words(each, measurement.unit)
            for each in (accuracy.error, accuracy.ewma_error)
        ]
        rows.append([name, *errors, percent(accuracy.coverage)])
    yield table(["measurement", "our error", "EWMA's error", "intervals covered"], rows)
    yield "  EWMA: a moving average of the same share of measurements, with no model."
    if backtest.retraining:
        from hcm_monitor.cli.model_output import show_schedule

        yield from show_schedule(backtest.retraining)
    yield f"Next: open {result.report}"
