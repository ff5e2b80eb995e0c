"""A shift's subject, size and sentence, and the measurements that it holds lots for, from its sizes."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from itertools import takewhile

from hcm_monitor.alerts.faults.input_signal import spreads
from hcm_monitor.alerts.faults.sizes_in_words import Move, moves_of, off_by
from hcm_monitor.alerts.records import Alert
from hcm_monitor.calibration.record import CalibratedModel, Calibration
from hcm_monitor.logs.column_roles import unit_of_input
from hcm_monitor.logs.names import some
from hcm_monitor.method.shifts.explaining import SETTLED_LOTS

_HOLD_FROM = 2  # times the model's usual error
_WORTH_NAMING = 1  # likewise
_INPUT_WORTH_NAMING = 2  # standard deviations
_MOST_SIGMAS = 100  # beyond which the input was all but constant
_MOST_NAMED = 3


def described(alert: Alert, every_alert: list[Alert], model: CalibratedModel) -> Alert:
    if alert.since == alert.until:
        claim = alert.text.partition(". ")[0].removesuffix(".")
        text = f"{claim}. Later evidence does not bear that out.{_other_model(alert)}"
        return replace(alert, holds_for=[], text=text)
    if alert.kind == "new_context":
        found = _of_new_context(alert, model.calibration)
    elif alert.kind == "input_shift":
        found = _of_inputs(alert, model)
    else:
        found = _of_results(alert, every_alert, model.calibration)
    if found.in_results and all(segment.lots >= SETTLED_LOTS for segment in found.in_results):
        found = replace(found, holds_for=found.holds_for or alert.holds_for)  # a larger σ is no evidence
    return found


def _of_results(alert: Alert, every_alert: list[Alert], calibration: Calibration) -> Alert:
    by_segment = [moves for each in alert.in_results if (moves := moves_of(each.sizes, calibration))]
    if not by_segment:  # of measurements that the model no longer has
        return alert
    worst = max(by_segment, key=lambda moves: moves[0].sigmas)
    first, *others = worst if alert.is_over else by_segment[-1]
    is_gauge = alert.kind == "gauge_shift"
    past, present = ("read", "reads") if is_gauge else ("was", "is")
    moves = [first, *(move for move in others if move.sigmas >= _WORTH_NAMING)]
    text = _sentence(alert, _together(moves, past if alert.is_over else present), calibration)
    earlier = takewhile(lambda each: each.id != alert.id, every_alert)
    shifts = (each for each in earlier if each.shown_as == "incident")
    if accepted := [each.id for each in shifts if each.state == "fine" and each.place == alert.place]:
        text += f" That is beyond what was accepted in {some(accepted, _MOST_NAMED)}."
    large = (move.name for moves in [worst, *by_segment] for move in moves if move.sigmas >= _HOLD_FROM)
    holds_for = [] if is_gauge else list(dict.fromkeys(large))
    return replace(
        alert, subjects=[first.name], size=first.size, unit=first.unit, text=text, holds_for=holds_for
    )


def _of_inputs(alert: Alert, model: CalibratedModel) -> Alert:
    network = model.saved.model
    spread = dict(zip(network.encoder.inputs, spreads(network), strict=True))
    sizes = alert.in_inputs[-1].sizes
    sigmas = {name: abs(size) / spread[name] for name, size in sizes.items() if name in spread}
    if not sigmas:
        return alert
    first, *others = sorted(sigmas, key=lambda name: -sigmas[name])
    unit = unit_of_input(model.profile, first)
    what = f"{first} {'was' if alert.is_over else 'is'} {off_by(sizes[first], unit)}"
    if sigmas[first] < _MOST_SIGMAS:
        what += f" ({sigmas[first]:.1f} times its usual spread)"
    text = _sentence(alert, what, model.calibration)
    if others := [name for name in others if sigmas[name] >= _INPUT_WORTH_NAMING]:
        text += f" {some(others, _MOST_NAMED)} moved with it."
    text += _effect_on_wafers(alert, model.calibration)
    holds_for = list(dict.fromkeys(_unforeseen(alert, model.calibration)))
    return replace(alert, subjects=[first], size=sizes[first], unit=unit, text=text, holds_for=holds_for)


def _on_wafers(alert: Alert, segment: int, calibration: Calibration) -> list[Move]:
    """What the network makes of an input's shift, with what the measurements add to that."""
    predicted = alert.in_predictions
    measured = alert.in_results[segment].sizes
    sizes = {site: predicted.get(site, 0) + measured.get(site, 0) for site in predicted | measured}
    return _worth_naming(sizes, calibration)


def _unforeseen(alert: Alert, calibration: Calibration) -> Iterator[str]:
    """The measurements in which the wafers have moved far, and far from what their inputs predict."""
    for place, segment in enumerate(alert.in_results):
        moved = {move.name for move in _on_wafers(alert, place, calibration) if move.sigmas >= _HOLD_FROM}
        for move in moves_of(segment.sizes, calibration):
            if move.sigmas >= _HOLD_FROM and move.name in moved:
                yield move.name


def _effect_on_wafers(alert: Alert, calibration: Calibration) -> str:
    moves = _on_wafers(alert, -1, calibration)
    if alert.lacks_results:
        expected = moves[0].in_words("should be") if moves else "the wafers should not have moved"
        return f" By the model {expected}, but too few are measured to tell."
    if moves:
        return f" On the wafers, {_together(moves, 'was' if alert.is_over else 'is')}."
    if _worth_naming(alert.in_predictions, calibration):
        return " The wafers have not moved as the model expects of that, so it may be the sensor alone."
    return " The wafers have not moved."


def _of_new_context(alert: Alert, calibration: Calibration) -> Alert:
    what = alert.place if alert.place.value else f"more values of {alert.column} ({some(alert.values)})"
    text = f"The model has not been trained on {what}, first seen {_moment(alert.since, calibration)}."
    if moves := _worth_naming(alert.in_results[-1].sizes if alert.in_results else {}, calibration):
        text += f" Against its prediction, {_together(moves, 'is')}."
        alert = replace(alert, subjects=[moves[0].name], size=moves[0].size, unit=moves[0].unit)
    return replace(alert, text=text)


def _worth_naming(sizes: dict[str, float], calibration: Calibration) -> list[Move]:
    return [move for move in moves_of(sizes, calibration) if move.sigmas >= _WORTH_NAMING]


def _sentence(alert: Alert, what: str, calibration: Calibration) -> str:
    period = f"since {_moment(alert.since, calibration)}"
    if alert.until:
        period = f"from {_moment(alert.since, calibration)} until {_moment(alert.until, calibration)}"
    text = f"On {alert.place}, {what} {period}."
    if alert.rivals:
        rivals = " or ".join(map(str, alert.rivals[:_MOST_NAMED]))
        text += f" The evidence cannot tell that from a shift on {rivals}."
    return text + _other_model(alert) if alert.until else text


def _moment(time: datetime | None, calibration: Calibration) -> str:
    if calibration.profile.columns.time is None:
        return f"the run of {time:%Y-%m-%d}"
    return f"{time:%a %Y-%m-%d %H:%M}".removesuffix(" 00:00")


def _other_model(alert: Alert) -> str:
    return " The model was replaced meanwhile, and may have learned it." if alert.is_carried_over else ""


def _together(moves: list[Move], verb: str) -> str:
    *first, last = (move.in_words(verb) for move in moves[:_MOST_NAMED])
    return f"{', '.join(first)} and {last}" if first else last
