"""Each incident's subject, size, sentence and action, from what its case has found."""

from dataclasses import dataclass, replace
from datetime import datetime

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.history.incident_records import Case, Incident
from hcm_monitor.logs.names import some
from hcm_monitor.model.model import Model
from hcm_monitor.nightly.incidents.of_inputs import spreads
from hcm_monitor.nightly.incidents.sizes_in_words import Move, moves_of
from hcm_monitor.wording import amount, counted

_HOLD_FROM = 2  # times the model's usual error
_WORTH_NAMING = 1  # likewise
_INPUT_WORTH_NAMING = 2  # standard deviations
_MOST_NAMED = 3
_FEWEST_LOTS = 3  # measured, to say that the wafers have not moved


@dataclass(frozen=True)
class Teller:
    model: Model
    calibration: Calibration

    def told(self, case: Case) -> Case:
        incident = case.incident
        if case.gap:
            return case
        incident = replace(incident, rivals=[place_in_words(*rival) for rival in case.rivals])
        if incident.since == incident.until:
            text = f"{_first_sentence(incident.text)} Later evidence does not bear that out."
            incident = replace(incident, holds=False, text=text, action="None. It holds no lot.")
        elif incident.kind == "new_context":
            incident = self._of_new_context(case, incident)
        elif incident.kind == "input_shift":
            incident = self._of_inputs(case, incident)
        else:
            incident = self._of_results(case, incident)
        return replace(case, incident=incident)

    def _of_results(self, case: Case, incident: Incident) -> Incident:
        by_stretch = [moves for each in case.in_results if (moves := moves_of(each.sizes, self.calibration))]
        if not by_stretch:  # of measurements that the model no longer has
            return incident
        worst = max(by_stretch, key=lambda moves: moves[0].sigmas)
        first, *others = worst if case.is_over else by_stretch[-1]
        is_gauge = incident.kind == "gauge_shift"
        verb = ("read", "reads") if is_gauge else ("was", "is")
        moves = [first, *(move for move in others if move.sigmas >= _WORTH_NAMING)]
        what = _together([move.in_words(verb[not case.is_over]) for move in moves[:_MOST_NAMED]])
        text = f"On {_place(incident)}, {what}{_period(incident)}.{_rivals(incident)}"
        holds = not is_gauge and worst[0].sigmas >= _HOLD_FROM and not _is_accepted_throughout(case)
        incident = replace(
            incident, subject=first.name, size=first.size, unit=first.unit, holds=holds, text=text
        )
        action = _for_gauge(case, incident) if is_gauge else _for_process(case, incident)
        return replace(incident, action=_unless_accepted(case, action))

    def _of_inputs(self, case: Case, incident: Incident) -> Incident:
        sizes = self._inputs_by_size(case)
        if not sizes:
            return incident
        first, *others = sizes
        verb = "was" if case.is_over else "is"
        text = f"On {_place(incident)}, {first} {verb} {_off_by(sizes[first])}{_period(incident)}."
        if others:
            text += f" {some(others, _MOST_NAMED)} moved with it."
        text += _rivals(incident) + self._effect(case)
        action = "Check the sensor and its setting. If the change is meant, answer that it is fine."
        if case.is_over:
            action = "Deal with its lots as they were flagged."
        return replace(
            incident, subject=first, size=sizes[first], text=text, action=_unless_accepted(case, action)
        )

    def _inputs_by_size(self, case: Case) -> dict[str, float]:
        spread = dict(zip(self.model.encoder.inputs, spreads(self.model), strict=True))
        sizes = {name: size for name, size in case.in_inputs[-1].sizes.items() if name in spread}
        sigmas = {name: abs(size) / spread[name] for name, size in sizes.items()}
        least = min(_INPUT_WORTH_NAMING, max(sigmas.values(), default=0))
        return {
            name: sizes[name]
            for name in sorted(sizes, key=lambda name: -sigmas[name])
            if sigmas[name] >= least
        }

    def _effect(self, case: Case) -> str:
        """What the network makes of the shift, and what the measurements add to that."""
        measured = case.in_results[-1]
        sites = case.in_predictions | measured.sizes
        in_all = {site: case.in_predictions.get(site, 0) + measured.sizes.get(site, 0) for site in sites}
        moves = self._worth_naming(in_all)
        if measured.lots < _FEWEST_LOTS:
            expected = moves[0].in_words("should be") if moves else "the wafers should not have moved"
            return f" By the model {expected}, but too few are measured to tell."
        if moves:
            return f" On the wafers, {_together([move.in_words('is') for move in moves])}."
        if self._worth_naming(case.in_predictions):
            return " The wafers have not moved as the model expects of that, so it may be the sensor alone."
        return " The wafers have not moved."

    def _worth_naming(self, sizes: dict[str, float]) -> list[Move]:
        return [move for move in moves_of(sizes, self.calibration) if move.sigmas >= _WORTH_NAMING][
            :_MOST_NAMED
        ]

    def _of_new_context(self, case: Case, incident: Incident) -> Incident:
        what = _place(incident) if incident.value else f"several more values of {incident.column}"
        text = f"The model has not been trained on {what}, first seen {_moment(incident.since)}."
        if moves := self._worth_naming(case.in_results[-1].sizes if case.in_results else {}):
            text += f" Against its prediction, {_together([move.in_words('is') for move in moves])}."
            incident = replace(incident, subject=moves[0].name, size=moves[0].size, unit=moves[0].unit)
        action = "Measure these lots, and train again once you have some ten of them."
        if case.is_over:
            action = "None."
        return replace(incident, text=text, action=action)


def _for_process(case: Case, incident: Incident) -> str:
    lots = counted(len(incident.lots), "lot")
    if not incident.holds:
        check = "None." if case.is_over else f"Check {_place(incident)}."
        return f"{check} The shift is too small to hold lots for."
    if case.is_over:
        return f"Keep its {lots} on hold until they are measured."
    since = (
        "run since its last good measurement" if case.last_good else "as it has no good measurement on record"
    )
    return f"Check {_place(incident)}, and hold its {lots}, {since}."


def _for_gauge(case: Case, incident: Incident) -> str:
    lots = f"the flagged wafers of its {counted(len(incident.lots), 'lot')}"
    if case.is_over:
        return f"Measure {lots} again."
    return f"Check the gauge, and measure {lots} again on another. Its readings hold no lot meanwhile."


def _is_accepted_throughout(case: Case) -> bool:
    answer = case.incident.answer
    if answer is None or not case.is_fine or case.incident.state == "open":
        return False
    return not (answer.until and case.incident.until and answer.until < case.incident.until)


def _unless_accepted(case: Case, action: str) -> str:
    return "None: it is accepted, and flags no lot." if _is_accepted_throughout(case) else action


def place_in_words(column: str, value: str) -> str:
    return f"{column} {value}" if column else "the whole line"


def _place(incident: Incident) -> str:
    return place_in_words(incident.column, incident.value)


def _rivals(incident: Incident) -> str:
    if not incident.rivals:
        return ""
    return f" The evidence cannot tell that from a shift on {' or '.join(incident.rivals[:_MOST_NAMED])}."


def _period(incident: Incident) -> str:
    if incident.until:
        return f" from {_moment(incident.since)} until {_moment(incident.until)}"
    return f" since {_moment(incident.since)}"


def _moment(time: datetime | None) -> str:
    return f"{time:%a %Y-%m-%d %H:%M}".removesuffix(" 00:00")


def _off_by(size: float) -> str:
    return f"{amount(float(f'{abs(size):.2g}'))} {'high' if size > 0 else 'low'}"


def _together(phrases: list[str]) -> str:
    *first, last = phrases
    return f"{', '.join(first)} and {last}" if first else last


def _first_sentence(text: str) -> str:
    return text.partition(". ")[0].removesuffix(".") + "."
