"""From a shift's sizes to what an engineer reads: its subject, size and text, and what it holds lots for."""

from dataclasses import dataclass, replace
from datetime import datetime
from itertools import compress, takewhile

import numpy as np

from hcm_monitor.alerts.records import Alert
from hcm_monitor.alerts.signals import spreads, usual_error
from hcm_monitor.calibration.record import CalibratedModel, Calibration
from hcm_monitor.profile import Measurement
from hcm_monitor.readers.names import some, unit_of_input
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.shifts import SETTLED_LOTS
from hcm_monitor.table.columns import gauged_numbers
from hcm_monitor.wording import amount

_HOLD_FROM = 2  # times the model's usual error
_WORTH_NAMING = 1  # likewise
_INPUT_WORTH_NAMING = 2  # standard deviations
_MOST_SIGMAS = 100  # beyond which the input was all but constant
_MOST_NAMED = 3
_OUTER = 0.75  # of the furthest site's radius
_CLEARLY_BETTER = 1.1  # a named part must explain so much more than the whole, and a list of sites than that
_MOST_OF_IT = 0.6  # of the sum of squares


@dataclass(frozen=True)
class _Move:
    """How far one measurement has shifted."""

    name: str
    size: float
    unit: str
    sigmas: float
    where: str  # on the wafer, with a space before it; empty for all over


def described(alert: Alert, every_alert: list[Alert], model: CalibratedModel) -> Alert:
    """Fill in a shift's or a new context's `text`, `subjects`, `size`, `unit` and `holds_for`."""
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


def _of_new_context(alert: Alert, calibration: Calibration) -> Alert:
    what = alert.place if alert.place.value else f"more values of {alert.column} ({some(alert.values)})"
    text = f"The model has not been trained on {what}, first seen {_moment(alert.since, calibration)}."
    if moves := _moves(alert.in_results[-1].sizes if alert.in_results else {}, calibration):
        text += f" Against its prediction, {_in_words(moves, 'is')}."
        alert = replace(alert, subjects=[moves[0].name], size=moves[0].size, unit=moves[0].unit)
    return replace(alert, text=text)


def _of_results(alert: Alert, every_alert: list[Alert], calibration: Calibration) -> Alert:
    by_segment = [moves for each in alert.in_results if (moves := _moves(each.sizes, calibration, least=0))]
    if not by_segment:  # of measurements that the model no longer has
        return alert
    worst = max(by_segment, key=lambda moves: moves[0].sigmas)
    first, *others = worst if alert.is_over else by_segment[-1]
    is_gauge = alert.kind == "gauge_shift"
    past, present = ("read", "reads") if is_gauge else ("was", "is")
    named = [first, *(move for move in others if move.sigmas >= _WORTH_NAMING)]
    text = _sentence(alert, _in_words(named, past if alert.is_over else present), calibration)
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
    calibration = model.calibration
    spread = dict(zip(model.saved.model.encoder.inputs, spreads(model.saved.model), strict=True))
    sizes = alert.in_inputs[-1].sizes
    sigmas = {name: abs(size) / spread[name] for name, size in sizes.items() if name in spread}
    if not sigmas:
        return alert
    first, *others = sorted(sigmas, key=lambda name: -sigmas[name])
    unit = unit_of_input(model.profile, first)
    what = f"{first} {'was' if alert.is_over else 'is'} {_off_by(sizes[first], unit)}"
    if sigmas[first] < _MOST_SIGMAS:
        what += f" ({sigmas[first]:.1f} times its usual spread)"
    text = _sentence(alert, what, calibration)
    if others := [name for name in others if sigmas[name] >= _INPUT_WORTH_NAMING]:
        text += f" {some(others, _MOST_NAMED)} moved with it."
    text += _effect_on_wafers(alert, calibration)

    holds_for = []  # where the wafers have moved far, and far from what their inputs predict
    for segment in alert.in_results:
        moved = {move.name for move in _moves(_on_wafers(alert, segment.sizes), calibration, _HOLD_FROM)}
        unforeseen = _moves(segment.sizes, calibration, _HOLD_FROM)
        holds_for += [move.name for move in unforeseen if move.name in moved]
    holds_for = list(dict.fromkeys(holds_for))
    return replace(alert, subjects=[first], size=sizes[first], unit=unit, text=text, holds_for=holds_for)


def _on_wafers(alert: Alert, residuals: dict[str, float]) -> dict[str, float]:
    """Add what results show beyond the predictions to what the network makes of an input's shift."""
    predicted = alert.in_predictions
    return {site: predicted.get(site, 0) + residuals.get(site, 0) for site in predicted | residuals}


def _effect_on_wafers(alert: Alert, calibration: Calibration) -> str:
    moves = _moves(_on_wafers(alert, alert.in_results[-1].sizes), calibration)
    if alert.lacks_results:
        expected = _in_words(moves[:1], "should be") if moves else "the wafers should not have moved"
        return f" By the model {expected}, but too few are measured to tell."
    if moves:
        return f" On the wafers, {_in_words(moves, 'was' if alert.is_over else 'is')}."
    if _moves(alert.in_predictions, calibration):
        return " The wafers have not moved as the model expects of that, so it may be the sensor alone."
    return " The wafers have not moved."


def _moves(sizes: dict[str, float], calibration: Calibration, least: float = _WORTH_NAMING) -> list[_Move]:
    """List the measurements that these sizes by site move by at least so many σ, the largest first."""
    moves = []
    for name in gauged_numbers(calibration.profile):
        measurement = calibration.profile.measurements[name]
        by_site = np.array([sizes.get(site, 0.0) for site in measurement.columns])
        if by_site.any():
            size, where = _size_and_place(by_site, measurement)
            sigmas = abs(size) / usual_error(calibration, name)
            moves.append(_Move(name, size, measurement.unit, sigmas, where))
    return sorted((move for move in moves if move.sigmas >= least), key=lambda move: -move.sigmas)


def _size_and_place(by_site: Floats, measurement: Measurement) -> tuple[float, str]:
    """Give the mean over the part of the wafer that has most of the shift; if none does, the worst site."""
    worst = int(np.abs(by_site).argmax())
    is_large = by_site / by_site[worst] > 0.5
    named = _named_parts(measurement)
    parts = {f" at {some(compress(measurement.columns, is_large), 3)}": is_large} | named
    bonus = dict.fromkeys(named, _CLEARLY_BETTER) | {"": _CLEARLY_BETTER**2}
    explained = {
        where: by_site[sites].sum() ** 2 / sites.sum() for where, sites in parts.items() if sites.any()
    }
    best = max(explained, key=lambda where: explained[where] * bonus.get(where, 1))
    if explained[best] < _MOST_OF_IT * np.square(by_site).sum():
        return float(by_site[worst]), f" at its worst site ({measurement.columns[worst]})"
    return float(by_site[parts[best]].mean()), best


def _named_parts(measurement: Measurement) -> dict[str, Bools]:
    sites = measurement.columns
    parts = {"": np.ones(len(sites), dtype=bool)}
    parts |= {f" at the {name}": np.isin(sites, zone.sites) for name, zone in measurement.zones.items()}
    if set(sites) <= set(measurement.sites):
        radius = np.linalg.norm([measurement.sites[site] for site in sites], axis=1)
        parts.setdefault(" at the edge", radius > _OUTER * radius.max())
        parts.setdefault(" at the centre", radius <= _OUTER * radius.max())
    return parts


def _sentence(alert: Alert, what: str, calibration: Calibration) -> str:
    period = f"since {_moment(alert.since, calibration)}"
    if alert.until:
        period = f"from {_moment(alert.since, calibration)} until {_moment(alert.until, calibration)}"
    text = f"On {alert.place}, {what} {period}."
    if alert.rivals:
        rivals = " or ".join(map(str, alert.rivals[:_MOST_NAMED]))
        text += f" The evidence cannot tell that from a shift on {rivals}."
    return text + _other_model(alert) if alert.until else text


def _in_words(moves: list[_Move], verb: str) -> str:
    named = moves[:_MOST_NAMED]
    *first, last = (f"{move.name} {verb} {_off_by(move.size, move.unit)}{move.where}" for move in named)
    return f"{', '.join(first)} and {last}" if first else last


def _off_by(size: float, unit: str) -> str:
    rounded = float(f"{abs(size):.2g}")
    return f"{amount(rounded, unit)} {'high' if size > 0 else 'low'}"


def _moment(time: datetime | None, calibration: Calibration) -> str:
    if calibration.profile.columns.time is None:
        return f"the run of {time:%Y-%m-%d}"
    return f"{time:%a %Y-%m-%d %H:%M}".removesuffix(" 00:00")


def _other_model(alert: Alert) -> str:
    return " The model was replaced meanwhile, and may have learned it." if alert.is_carried_over else ""
