"""The results of `init` and `validate` as lines of plain text.

What `compare`, `retrain` and `rollback` print.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import astuple

import hcm_monitor as api
from hcm_monitor.api.onboarding import InitResult, ValidateResult
from hcm_monitor.backtesting.record import Retraining, schedule_in_words
from hcm_monitor.cli.terminal import Printout, table
from hcm_monitor.evaluation.comparison import Row, error_rows, other_rows
from hcm_monitor.profile_draft.writing import ANSWERS, NO_INPUTS_HEADING, NO_INPUTS_OPTIONS, by_reason
from hcm_monitor.readers.names import some
from hcm_monitor.wording import counted


def show_init(result: InitResult) -> Iterator[str]:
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
        yield from (f"  - {answer}" for answer in ANSWERS)
        return
    if result.profile is None:
        yield NO_INPUTS_HEADING
        yield from (f"  - {option}" for option in NO_INPUTS_OPTIONS)
        return
    has_metrology = any(layout.startswith("metrology") for layout in result.layouts)
    metrology = " --metrology PATH" if has_metrology else ""
    profile = shlex.quote(str(result.path or "FILE"))
    yield f"Next: add specs, then `hcm-monitor train LOGS{metrology} --profile {profile} --model DIR`."


def show_validate(result: ValidateResult) -> Iterator[str]:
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


def _inputs(result: ValidateResult) -> str:
    inputs = counted(len(result.inputs), "input")
    missing = result.account.missing
    with_gaps = [name for name in result.inputs if name in missing]
    if not with_gaps:
        return f"{inputs}, all complete."
    worst_first = sorted(with_gaps, key=lambda name: -missing[name])
    gaps = [f"{name} ({missing[name]:,} wafers)" for name in worst_first]
    return f"{inputs}; readings are missing in {some(gaps, most=3)}."


def _calibration(result: ValidateResult) -> str:
    if result.enough_lots:
        return f"There are enough lots to calibrate at percentile {result.percentile:g}."
    if result.lots_needed == 1:
        return f"There are too few wafers to calibrate at percentile {result.percentile:g}."
    highest = 100 * result.lots // (result.lots + 1)  # a new lot is the worst of n + 1 once in n + 1 times
    return f"Percentile {result.percentile:g} needs {result.lots_needed} lots; these allow {highest} at most."


def _table(first: str, second: str, rows: Iterable[Row]) -> Printout:
    return [table(["", first, second, "change (90% range)", ""], map(astuple, rows))]


def show_compare(result: api.CompareResult) -> Printout:
    found = result.comparison
    overall = found.overall
    yield f"{found.verdict.capitalize()}. {found.sentence}"
    yield f"On {counted(overall.wafers, 'wafer')} in {counted(overall.lots, 'lot')} that neither has seen:"
    yield from _table("first", "second", [*error_rows(found, overall), *other_rows(found, overall)])
    for group in found.by_context:
        if worse := [name for name, each in group.measurements.items() if each.verdict == "worse"]:
            yield f"On {group.column} {group.value}, the second errs more in {', '.join(worse)}."
    yield from (f"Note: {note}" for note in found.notes)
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
    yield from (f"Note: {note}" for note in result.notes)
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
    yield from (f"Note: {note}" for note in result.notes)
    yield "The next retrain may do the same."
    yield "If bad lots were the cause, answer their incident as real, or name them with --exclude-lot."


def show_schedule(retraining: Retraining) -> Printout:
    yield schedule_in_words(retraining)
    if found := retraining.comparison:
        yield from _table("one model", "retrained", error_rows(found, found.overall))
