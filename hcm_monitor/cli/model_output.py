"""What the commands that make, try and replace a model print."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple
from itertools import takewhile
from pathlib import Path

import hcm_monitor as api
from hcm_monitor.backtesting.record import PLANS, answer_of, schedule_in_words
from hcm_monitor.calibration.record import Calibration, MeasurementLimits
from hcm_monitor.cli.incident_output import show_of_night
from hcm_monitor.cli.night_output import flagged_lots, show_report
from hcm_monitor.cli.terminal import Printout, marked, quoted, table
from hcm_monitor.evaluation.comparison import Row, error_rows, other_rows
from hcm_monitor.profile import ByContext, Measurement
from hcm_monitor.profile_draft.draft import NO_INPUTS_HEADING, NO_INPUTS_OPTIONS, by_reason
from hcm_monitor.table.columns import CLASS, NUMBER, Kind, kind_of
from hcm_monitor.table.quality import Quality, warnings_about
from hcm_monitor.wording import amount, coefficient, counted, percent, ppm, some

_MOST_OUTLIERS = 8


def show_init(result: api.InitResult) -> Iterator[str]:
    tables = Counter(result.layouts)
    layouts = "; ".join(
        layout if count == 1 else f"{layout}, in {count} tables" for layout, count in tables.items()
    )
    yield f"Read {counted(result.wafers, 'wafer')} from {counted(result.rows, 'row')}: {layouts}."
    roles = {role: some(name) if isinstance(name, list) else name for role, name in result.columns.items()}
    yield "Columns: " + "; ".join(f"{role} = {name}" for role, name in roles.items())
    for name, columns in result.targets.items():
        yield f"Measurement {name}: {some(columns, most=3)}"
    if result.inputs:
        yield f"Inputs: {some(result.inputs)}"
    if result.commented_out:
        yield f"Commented out, as other measurements of the finished wafer: {some(result.commented_out)}"
    for reason, names in by_reason(result.left_out).items():
        yield f"Left out, {reason.rstrip('.')}: {some(names, most=3)}"
    yield from result.notes
    if result.path:
        yield f"Wrote {result.path}."
    if result.question:
        yield result.question
        yield from (f"  - {answer}" for answer in result.answers)
        return
    if result.profile is None:
        yield NO_INPUTS_HEADING
        yield from (f"  - {option}" for option in NO_INPUTS_OPTIONS)
        return
    has_metrology = any(layout.startswith("metrology") for layout in result.layouts)
    metrology = " --metrology PATH" if has_metrology else ""
    profile = shlex.quote(str(result.path or "FILE"))
    yield f"Next: add specs, then `hcm-monitor train LOGS{metrology} --profile {profile} --model DIR`."


def show_validate(result: api.ValidateResult) -> Iterator[str]:
    account = result.account
    files = f" from {counted(len(account.files), 'file')}" if account.files else ""
    yield f"Read {counted(account.rows_read, 'row')}{files}, and used {account.rows_used:,}."
    period = ""
    if result.period:
        first, last = result.period
        period = f" from {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M}"
    yield f"{counted(result.wafers, 'wafer')} in {counted(result.lots, 'lot')}{period}."
    if account.waiting:
        yield f"{counted(account.waiting, 'wafer')} more have not reached the last step."
    if account.metrology_matched or account.metrology_unmatched:
        matched = counted(account.metrology_matched, "wafer")
        yield f"Metrology: {matched} matched, {account.metrology_unmatched:,} unmatched."
    yield _inputs(result)
    for name, measured in result.measured.items():
        sites = f" at {measured.sites} sites" if measured.sites > 1 else ""
        lots = counted(measured.lots, "lot")
        yield f"{name}: {counted(measured.wafers, 'wafer')} in {lots} measured{sites}."
    yield from account.notes
    yield _calibration(result)
    unmeasured = [name for name, measured in result.measured.items() if not measured.wafers]
    if unmeasured:
        yield f"Next: no wafer has {some(unmeasured)}; check the ids, or pass --metrology."
    else:
        yield "Next: run `hcm-monitor train` with the same logs and profile, and --model DIR."


def _inputs(result: api.ValidateResult) -> str:
    inputs = counted(len(result.inputs), "input")
    missing = result.account.missing
    with_gaps = [name for name in result.inputs if name in missing]
    if not with_gaps:
        return f"{inputs}, all complete."
    worst_first = sorted(with_gaps, key=lambda name: -missing[name])
    gaps = [f"{name} ({missing[name]:,} wafers)" for name in worst_first]
    return f"{inputs}; readings are missing in {some(gaps, most=3)}."


def _calibration(result: api.ValidateResult) -> str:
    if result.enough_lots:
        return f"There are enough lots to calibrate at percentile {result.percentile:g}."
    if result.lots_needed == 1:
        return f"There are too few wafers to calibrate at percentile {result.percentile:g}."
    highest = 100 * result.lots // (result.lots + 1)  # a new lot is the worst of n + 1 once in n + 1 times
    return f"Percentile {result.percentile:g} needs {result.lots_needed} lots; these allow {highest} at most."


def show_train(result: api.TrainResult) -> Printout:
    yield f"Trained on {counted(result.wafers, 'wafer')} in {counted(result.lots, 'lot')} ({result.device})."
    kinds = {name: CLASS if name in result.classes else NUMBER for name in result.quality}
    yield from _quality_table(result.quality, kinds, result.units)
    yield from _verdicts(result.quality)
    if result.wild:
        yield f"Set aside {counted(len(result.wild), 'outlying measurement')}:"
        rows = [
            [each["lot"], each["wafer"], each["measurement"], f"{each['value']:g}"] for each in result.wild
        ]
        yield table(["lot", "wafer", "measurement", "value"], rows[:_MOST_OUTLIERS])
    if len(result.wild) > _MOST_OUTLIERS:
        yield "  The rest are in model.json."
    yield from marked("Note", result.notes)
    if calibration := result.calibration:
        yield f"The limits for flags are set. {_false_alarms(calibration)}"
        yield from _cautions(calibration)
    else:
        yield from marked("Warning", warnings_about(result.quality))
    yield f"Model card: {result.card}"
    yield (
        _next_score(result.model)
        if calibration
        else f"Next: hcm-monitor calibrate --model {quoted(result.model)}"
    )


def _quality_table(
    quality: Mapping[str, Quality], kinds: Mapping[str, Kind], units: Mapping[str, str]
) -> Printout:
    rows = []
    for name, found in quality.items():
        errors = (found.error, found.tracked_error, found.baseline_error)
        in_words = (kinds[name].error_in_words(error, units[name]) for error in errors)
        rows.append([name, f"{found.wafers:,}", *in_words, coefficient(found.spearman)])
    yield table(
        ["measurement", "wafers", "error", "with recent results", "with no model", "u and error"], rows
    )
    yield "  error: the typical distance from prediction to result (RMS), on lots that it had not seen."
    yield "  u is the error that the model expects in its own prediction."
    yield "  u and error: their rank correlation (Spearman). 0 is chance, and 1 is perfect."


def _verdicts(quality: Mapping[str, Quality]) -> Printout:
    for name, found in quality.items():
        if found.verdict:
            yield f"{name}: {found.verdict.words}. {found.verdict.why}"


def _next_score(model: Path) -> str:
    return f"Next: hcm-monitor score LOGS --model {quoted(model)} --out 'runs/{{date}}'"


def show_calibrate(result: api.CalibrateResult) -> Printout:
    calibration = result.calibration
    size = f"{counted(calibration.wafers, 'wafer')} in {counted(calibration.lots, 'lot')}"
    yield f"Set the limits for flags on {size}, each predicted as if it were new."
    quality = {name: limits.quality for name, limits in calibration.measurements.items()}
    if calibration.source == "logs":  # or else `train` has shown these figures
        measurements = calibration.profile.measurements
        kinds = {name: kind_of(each) for name, each in measurements.items()}
        yield from _quality_table(quality, kinds, {name: each.unit for name, each in measurements.items()})
    if calibration.source == "logs" or result.changes:  # a verdict goes by the spec and the tolerance
        yield from _verdicts(quality)
    yield from _thresholds(calibration)
    if not calibration.notes:
        yield "Note: If one of these was a known excursion, leave it out with --exclude-lot."
    yield from _cautions(calibration)
    if result.changes:
        yield "Changed, and in force from the next run of score:"
        yield table(["setting", "was", "is"], (astuple(change) for change in result.changes))
    yield _next_score(result.model)


def _false_alarms(calibration: Calibration) -> str:
    by_chance = f"about {100 - calibration.percentile:g}% of healthy {calibration.profile.calibration.per}s"
    return f"At percentile {calibration.percentile:g}, {by_chance} are flagged by chance."


def _cautions(calibration: Calibration) -> Printout:
    yield from marked("Note", calibration.notes)
    yield from marked("Warning", calibration.warnings)
    if trial := calibration.sampling:
        yield " ".join([f"{trial.verdict}.", *trial.details])
    yield from marked("Warning", calibration.sampling_cautions)


def _thresholds(calibration: Calibration) -> Printout:
    profile = calibration.profile
    yield _false_alarms(calibration)
    rows = []
    for name, limits in calibration.measurements.items():
        effect = limits.outcome
        shares = [effect.flagged_share, effect.flagged_error_share, effect.unflagged_over_tolerance]
        rows.append([name, _threshold_in_words(profile.measurements[name], limits), *map(percent, shares)])
    yield table(
        ["measurement", "flag if u is over", "wafers flagged", "their share of error", "missed"],
        rows,
    )
    yield "  u is the error that the model expects. missed: unflagged wafers that are over the allowed error."
    flagged = f"{calibration.flagged_lots:,} of the {counted(calibration.lots, 'lot')}"
    yield f"These limits would have flagged {flagged}. Those that set them:"
    rows = [
        [lot["lot"], lot["score"], amount(lot["value"]), amount(lot["typical"])]
        for lot in calibration.setting_lots
    ]
    yield table(["lot", "high in", "its worst wafer", "a typical lot"], rows)


def _threshold_in_words(measurement: Measurement, limits: MeasurementLimits) -> str:
    tolerance = measurement.tolerance
    if tolerance is None:
        return f"{amount(limits.threshold, measurement.unit)} (percentile)"
    if isinstance(tolerance, ByContext):
        return f"the allowed error, by {tolerance.by}"
    return f"{amount(tolerance, measurement.unit)} (allowed error)"


def show_demo_step(result: object) -> Printout:
    """Give the gist of a step. The card and the report have the rest."""
    if isinstance(result, api.TrainResult):
        yield from takewhile(lambda line: not str(line).startswith("  u and error"), show_train(result))
        yield f"Model card: {result.card}"
    elif isinstance(result, api.CalibrateResult):
        yield _false_alarms(result.calibration)
        if trial := result.calibration.sampling:
            yield f"{trial.verdict}."
    elif isinstance(result, api.ScoreResult):
        yield result.record.verdict
        yield from show_of_night(result.record.incidents, history=None)
        yield from flagged_lots(result)
    else:
        yield from show_report(Path(str(result)))


def show_demo(result: api.DemoResult) -> Printout:
    yield ""
    yield "These data are simulated, with four faulty lots and a fault on one tool planted in the night."
    yield f"Open the report in a browser: {result.report.absolute()}"
    yield "On your own logs, start with: hcm-monitor init LOGS --target PATTERN"


def show_backtest(result: api.BacktestResult) -> Printout:
    backtest = result.record
    yield from marked("Note", result.notes)
    size = f"{counted(backtest.wafers, 'wafer')} over {counted(len(backtest.nights), 'night')}"
    yield f"Replayed {size}, measuring {percent(backtest.measured_share)} of them."
    answer = answer_of(backtest)
    yield " ".join([f"{answer.title}.", *answer.sentences])
    yield from marked("Warning", answer.shortfalls)
    if escapes := backtest.escapes:
        rows = [[PLANS[row.plan], percent(row.share), ppm(row.ppm)] for row in escapes.rows]
        yield table(["way of sampling", "measured", "escapes"], rows)
        yield "  Guard band: every nth wafer, and all those around one that is near a limit."
    yield from marked("Note", answer.limits)
    rows = []
    for name, accuracy in backtest.measurements.items():
        measurement = backtest.calibration.profile.measurements[name]
        errors = [
            kind_of(measurement).error_in_words(each, measurement.unit)
            for each in (accuracy.error, accuracy.ewma_error)
        ]
        rows.append([name, *errors, percent(accuracy.coverage)])
    yield table(["measurement", "our error", "a moving average's", "inside the interval"], rows)
    yield "  The moving average (EWMA) gets as many results as we do, and needs no model."
    if backtest.retraining:
        yield schedule_in_words(backtest.retraining)
        if found := backtest.retraining.comparison:
            yield from _table("one model", "retrained", error_rows(found, found.overall))
    yield f"Next: open {result.report}"


def show_compare(result: api.CompareResult) -> Printout:
    found = result.comparison
    overall = found.overall
    yield f"{found.verdict.capitalize()}. {found.sentence}"
    yield f"On {counted(overall.wafers, 'wafer')} in {counted(overall.lots, 'lot')} that neither has seen:"
    yield from _table("first", "second", [*error_rows(found, overall), *other_rows(found, overall)])
    for group in found.by_context:
        if worse := [name for name, each in group.measurements.items() if each.verdict == "worse"]:
            yield f"On {group.column} {group.value}, the second has larger errors in {', '.join(worse)}."
    yield from marked("Note", found.notes)
    yield f"Next: open {result.report}"


def show_retrain(result: api.RetrainResult) -> Printout:
    if result.promoted:
        yield f"Promoted model {result.model_id} in the place of {result.earlier_id}."
    elif result.would_promote:
        yield f"Dry run: a new model would replace {result.model_id}. Nothing was changed."
    else:
        yield f"Kept model {result.model_id}."
    yield from (f"  {reason}" for reason in result.reasons)
    if found := result.comparison:
        yield f"On the latest {counted(found.overall.lots, 'lot')}, which were held out:"
        yield from _table("model", "candidate", error_rows(found, found.overall))
        yield from _window(result)
    yield from (each.in_words for each in result.left_out)
    yield from marked("Note", result.notes)
    if result.promoted:
        yield f"The new model has learned from the held-out lots too. The evidence: {result.report}"
        yield f"To undo this: hcm-monitor rollback --model {shlex.quote(str(result.model))}"


def _window(result: api.RetrainResult) -> Printout:
    names = defaultdict(list)
    for name, since in result.learned_since.items():
        names[since].append(name)
    for since, each in names.items():
        yield f"The candidate learned {', '.join(each)} only from the lots since {since:%Y-%m-%d %H:%M}."
    if not names:
        yield "The candidate learned from all earlier lots."
    for name, time in result.restated_before.items():
        change = f"How the inputs act on {name} changed near {time:%Y-%m-%d %H:%M}"
        yield f"{change}, so it learned the older results as they would be now."


def show_rollback(result: api.RollbackResult) -> Printout:
    yield f"Restored model {result.model_id} in the place of {result.earlier_id}."
    yield from marked("Note", result.notes)
    yield "The next retrain may do the same."
    yield "If bad lots were the cause, answer their incident as real, or name them with --exclude-lot."


def _table(first: str, second: str, rows: Iterable[Row]) -> Printout:
    return [table(["", first, second, "change (90% range)", ""], map(astuple, rows))]
