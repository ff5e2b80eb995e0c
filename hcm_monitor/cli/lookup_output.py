"""What `lot` and `trends` print."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import PurePath

import hcm_monitor as api
from hcm_monitor.cli.lot_output import show_entries, show_open_lot
from hcm_monitor.cli.terminal import Printout, table
from hcm_monitor.disposition.book import MEASUREMENT
from hcm_monitor.disposition.words import named, total_in_words
from hcm_monitor.history.latest import NOT_RECORDED
from hcm_monitor.history.lot_search import Step
from hcm_monitor.history.lot_story import Basis, LotStory, Scale, Value, WaferStory, mean_of
from hcm_monitor.table.causes import NO_PROOF, Explanation
from hcm_monitor.wording import counted, expected, listed, moment, risk_in_words, rounded, some

_MOST_COLUMNS = 6  # measurements in the table of a lot's wafers
_MOST_SITES = 25


def show_trends(result: api.TrendsResult) -> Printout:
    nights = f"{counted(result.nights, 'night')} ({result.new_nights:,} new)"
    yield f"The pages cover {nights} and {counted(result.lots, 'lot')}."
    if result.charted_lots < result.lots:
        yield f"The charts show {result.charted_lots:,} of these lots. For older ones, raise --weeks."
    if result.reports < result.nights:
        yield f"No report was found for {counted(result.nights - result.reports, 'night')}."
    if result.open_incidents:
        yield f"Incidents that have not ended: {some(result.open_incidents)}."
    if total := total_in_words(result.open_lots):
        yield f"Open now: {total}."
    yield f"Open {result.index}"


def show_lot(result: api.LotResult) -> Printout:
    for number, story in enumerate(result.lots):
        if number:
            yield ""
        yield from _of_lot(story)
        if story.wafer is None and len(story.wafers) > 1:
            yield from _of_wafers(story)
        else:
            for wafer in story.wafers:
                yield from _of_wafer(wafer, story.measurements)


def _of_lot(story: LotStory) -> Printout:
    unscored = sum(wafer.status == "unscored" for wafer in story.wafers)
    wafers = counted(len(story.wafers), "wafer") if story.wafer is None else f"wafer {story.wafer}"
    yield f"Lot {story.lot}, {wafers}"
    if unscored:
        yield f"{counted(unscored, 'wafer')} could not be scored."
    if story.waiting:
        yield f"Not scored yet, because the last step is still to come: {some(story.waiting, 25)}."
    elif not story.wafers:
        others = sorted({step.lot for step in story.route if step.lot and step.lot != story.lot})
        no_log = "No process log has come for this lot, so nothing is predicted."
        yield f"Its wafers were in another lot too. Look up {some(others)}." if others else no_log
    if story.is_partly_recorded:
        yield "An older version of hcm-monitor scored it, and recorded no route or verdict."
    yield from _of_decision(story)
    yield from _of_causes([each for each in story.causes if story.wafer in (None, *each.wafers)])
    yield from _of_record(story)
    if story.route:
        yield from ("", "Route")
        yield table(
            ["When", "What", "Wafers", "Where", "File"], (_step(step, story.lot) for step in story.route)
        )
    if story.verdicts:
        yield from ("", "The lot, night by night")
        rows = [
            [
                each.day,
                each.action or "-",
                f"{each.flagged_wafers} of {each.wafers}",
                each.text,
                each.report or "-",
            ]
            for each in story.verdicts
        ]
        yield table(["Night", "Action", "Wafers flagged", "Why", "Report"], rows)
    if story.incidents:
        yield from ("", "Incidents")
        yield from (f"  {each.id} [{each.state}] {each.text}" for each in story.incidents)


def _of_decision(story: LotStory) -> Printout:
    if story.open:
        yield from show_open_lot(story.open)
    elif story.basis:
        yield _how_it_left(story)
    if story.scrapped:
        yield f"Scrapped: {named(story.scrapped)}."


def _of_causes(explanations: list[Explanation]) -> Printout:
    """Explain the measurements that are flagged, or all if none is."""
    if explanations:
        yield from ("", "Why", f"  {NO_PROOF}")
    flagged = [each for each in explanations if each.selection != "all"]
    for each in (flagged or explanations)[:_MOST_COLUMNS]:
        ids = "" if each.selection == "all" else f" ({listed(each.wafers)})"
        yield from ("", f"  {each.measurement} of {each.which}{ids}")
        yield f"  Predicted: {each.predicted}. A usual wafer: {each.usual}."
        causes = filter(None, [*each.causes, each.unexplained])
        rows = ([cause.name, cause.effect_text, cause.value, cause.usual, cause.note] for cause in causes)
        yield table(["Cause", "Effect", "Value", "Usual", ""], rows)


def _of_record(story: LotStory) -> Printout:
    if story.basis:
        yield from _of_basis(story.basis)
    if story.decisions:
        yield from ("", "Decisions")
        yield from (f"  {line}" for line in show_entries(story.decisions))


def _of_basis(basis: Basis) -> Printout:
    yield from ("", f"What was known when this was decided, on {basis.day} (run {basis.run})")
    model = f"  Model {', '.join(basis.models)}"
    if basis.calibrated_at:
        model += f", with limits set {moment(basis.calibrated_at)} UTC"
    yield f"{model} by {basis.calibrated_by}" if basis.calibrated_by else model
    yield from (f"  Spec of {name}: {spec}" for name, spec in basis.specs.items())
    yield f"  Unmeasured: {basis.unmeasured_wafers:,} of {counted(basis.wafers, 'wafer')}"
    if basis.unmeasured_wafers:
        yield f"  Highest risk among them: {risk_in_words(basis.highest_risk)}"
        yield f"  Wafers expected to be out of spec among them: {expected(basis.expected_out)}"


def _how_it_left(story: LotStory) -> str:
    if story.action != "none":
        return f"Action: {story.action}, because an earlier lot with this id is still open."
    if story.wafers and {wafer.wafer for wafer in story.wafers} <= set(story.scrapped):
        return "Action: none. It is scrapped."
    if story.decisions:
        last = story.decisions[-1]
        who = f", as decided by {last.by}" if last.by and last.by != MEASUREMENT else ""
        return f"Action: none{who}. {last.note}"
    was_flagged = any(each.action != "none" for each in story.verdicts)
    if was_flagged or any(wafer.status not in ("unflagged", NOT_RECORDED) for wafer in story.wafers):
        return (
            "Action: none. It was flagged before decisions were recorded, so it is not known who released it."
        )
    return "Action: none. No wafer was flagged, so the lot could move on."


def _step(step: Step, lot: str) -> list[str]:
    first = moment(step.first_time)
    last = moment(step.last_time)
    when = first if first == last else f"{first} to {last.removeprefix(first[:11])}"
    where = [f"{name} {value}" for name, value in step.context.items()]
    if step.lot not in (None, lot):
        where.append(f"as lot {step.lot}")
    return [
        when or (f"{step.arrived:%Y-%m-%d} or before" if step.arrived else f"before run {step.run}"),
        "measured" if step.is_metrology else "processed",
        f"{step.wafers:,}",
        ", ".join(where) or "-",
        some((PurePath(file).name for file in step.files), 2),
    ]


def _said(value: Value, scale: Scale) -> str:
    return value if isinstance(value, str) else rounded(value, scale.usual_error)


def _titled(name: str, scale: Scale) -> str:
    return f"{name} ({scale.unit})" if scale.unit else name


def _measured(wafer: WaferStory, name: str) -> Value:
    result = wafer.results[-1].values.get(name) if wafer.results else None
    return result.value if result else None


def _of_wafers(story: LotStory) -> Printout:
    yield from ("", "The lot's mean")
    yield table(["Measurement", "First predicted", "Predicted now", "Measured"], _means(story))

    names = list(story.measurements)[:_MOST_COLUMNS]
    rows = []
    for wafer in story.wafers:
        cells = []
        for name in names:
            measured = _measured(wafer, name)
            value = wafer.predictions[-1].values[name].value if measured is None else measured
            cells.append(_said(value, story.measurements[name]) + ("" if measured is None else "*"))
        verdict = f"scrapped; {wafer.verdict}" if wafer.wafer in story.scrapped else wafer.verdict
        rows.append([wafer.wafer, *cells, risk_in_words(wafer.risk), verdict])
    yield from ("", "Each wafer. A value with * is measured, and the others are predicted.")
    yield table(["Wafer", *names, "Risk", "Verdict"], rows)
    yield ""
    yield "Values are means over the sites. Risk is the chance of being out of spec."
    yield f"To see one wafer with all its sites, look up {story.lot}/{story.wafers[-1].wafer}."


def _means(story: LotStory) -> Iterator[Sequence[str]]:
    for name, scale in story.measurements.items():
        first = [wafer.predictions[0].values[name].value for wafer in story.wafers]
        last = [wafer.predictions[-1].values[name].value for wafer in story.wafers]
        measured = [_measured(wafer, name) for wafer in story.wafers]
        of_those = [value for value, result in zip(first, measured, strict=True) if result is not None]
        result = f"{_said(mean_of(measured), scale)} on {counted(len(of_those), 'wafer')}"
        if mean_of(of_those) is not None:
            result += f", first predicted at {_said(mean_of(of_those), scale)}"
        yield [
            _titled(name, scale),
            _said(mean_of(first), scale),
            "the same" if first == last else _said(mean_of(last), scale),
            result if of_those else "-",
        ]


def _of_wafer(wafer: WaferStory, scales: dict[str, Scale]) -> Printout:
    yield from (
        "",
        f"Wafer {wafer.wafer}: {wafer.verdict}. Risk of being out of spec: {risk_in_words(wafer.risk)}.",
    )
    if len(wafer.verdicts) > 1:
        yield table(["Night", "Verdict"], ([each.day, each.text] for each in wafer.verdicts))
    yield ""
    rows = (row for name, scale in scales.items() for row in _values(wafer, name, scale))
    yield table(["Measurement", "Night", "What", "Value", "Likely range", "Risk"], rows)
    for name, scale in scales.items():
        predicted = wafer.predictions[-1].values[name].sites
        result = wafer.results[-1].values.get(name) if wafer.results else None
        if 1 < len(predicted) <= _MOST_SITES:
            yield from ("", f"{_titled(name, scale)} by site. The value above is their mean.")
            sites = (
                [site, _said(value, scale), _said(result.sites[site] if result else None, scale)]
                for site, value in predicted.items()
            )
            yield table(["Site", "Predicted", "Measured"], sites)


def _values(wafer: WaferStory, name: str, scale: Scale) -> Iterator[Sequence[str]]:
    """Give a wafer's predictions and results night by night, without what a night left as it was."""
    lines = []
    for number, prediction in enumerate(wafer.predictions):
        own = prediction.values[name]
        if number and prediction.is_revision and own == wafer.predictions[number - 1].values[name]:
            continue
        what = "corrected" if prediction.is_revision else "scored again" if number else "predicted"
        interval = "-" if own.lower is None else f"{_said(own.lower, scale)} to {_said(own.upper, scale)}"
        risk = "-" if own.risk is None else risk_in_words(own.risk)
        lines.append((prediction.run, [prediction.day, what, _said(own.value, scale), interval, risk]))
    before = None
    for result in wafer.results:
        measured = result.values.get(name)
        if measured != before:
            what = "measured" if measured else "result from before rework removed"
            lines.append((result.run, [result.day, what, _said(measured.value if measured else None, scale)]))
        before = measured
    for number, (_, cells) in enumerate(sorted(lines, key=lambda line: line[0])):
        yield ["" if number else _titled(name, scale), *cells]
