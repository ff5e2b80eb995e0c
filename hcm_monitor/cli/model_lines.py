"""What `compare`, `retrain` and `rollback` print."""

import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import astuple

import hcm_monitor as api
from hcm_monitor.backtesting.answer import schedule_in_words
from hcm_monitor.backtesting.record import Retraining
from hcm_monitor.cli.terminal import Printout, table
from hcm_monitor.evaluation.tabulating import Row, error_rows, other_rows
from hcm_monitor.wording import counted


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
