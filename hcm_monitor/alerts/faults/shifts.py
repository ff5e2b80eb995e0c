"""Shifts in the inputs, the wafers or a gauge. Inputs come first, as they can explain results.

A shift's subject, size and sentence, and the measurements that it holds lots for, from its sizes.

From a shift at each site to the few figures that an engineer reads.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import compress, takewhile

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AffectedWafers, shifted_measurements, with_figures
from hcm_monitor.alerts.faults.signals import (
    Signal,
    effect_on_predictions,
    input_signal,
    result_signal,
    spreads,
    usual_error,
)
from hcm_monitor.alerts.life import GAUGE, AlertLog, LineEvidence, just_after
from hcm_monitor.alerts.lot_means import LAST, MEANS, is_at, lots_of
from hcm_monitor.alerts.records import Alert, Segment
from hcm_monitor.calibration.record import CalibratedModel, Calibration
from hcm_monitor.profile import Measurement
from hcm_monitor.readers.names import some, unit_of_input
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.shifts import SETTLED_LOTS
from hcm_monitor.table.columns import gauged_numbers
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount

_OUTER = 0.75  # of the furthest site's radius
_CLEARLY_BETTER = 1.1  # a named part must explain so much more than the whole, and a list of sites than that
_OF_THE_WORST = 0.5
_MOST_OF_IT = 0.6  # of the sum of squares


@dataclass(frozen=True)
class Move:
    """Of one measurement."""

    name: str
    size: float
    unit: str
    sigmas: float
    where: str  # on the wafer, with a space before it; empty for all over

    def in_words(self, verb: str) -> str:
        return f"{self.name} {verb} {off_by(self.size, self.unit)}{self.where}"


def off_by(size: float, unit: str) -> str:
    rounded = float(f"{abs(size):.2g}")
    return f"{amount(rounded, unit)} {'high' if size > 0 else 'low'}"


def moves_of(sizes: dict[str, float], calibration: Calibration) -> list[Move]:
    """The largest first."""
    moves = []
    for name in gauged_numbers(calibration.profile):
        measurement = calibration.profile.measurements[name]
        by_site = np.array([sizes.get(site, 0.0) for site in measurement.columns])
        if by_site.any():
            size, where = _size_and_place(by_site, measurement)
            moves.append(
                Move(name, size, measurement.unit, abs(size) / usual_error(calibration, name), where)
            )
    return sorted(moves, key=lambda move: -move.sigmas)


def _size_and_place(by_site: Floats, measurement: Measurement) -> tuple[float, str]:
    """The mean over the part of the wafer that has most of the shift; if none does, the worst site."""
    worst = int(np.abs(by_site).argmax())
    is_large = by_site / by_site[worst] > _OF_THE_WORST
    parts = {f" at {some(compress(measurement.columns, is_large), 3)}": is_large}
    worth = dict.fromkeys(parts, 1.0) | dict.fromkeys(_parts(measurement), _CLEARLY_BETTER)
    worth[""] = _CLEARLY_BETTER**2
    parts |= _parts(measurement)
    explained = {
        where: by_site[sites].sum() ** 2 / sites.sum() for where, sites in parts.items() if sites.any()
    }
    best = max(explained, key=lambda where: explained[where] * worth[where])
    if explained[best] < _MOST_OF_IT * np.square(by_site).sum():
        return float(by_site[worst]), f" at its worst site ({measurement.columns[worst]})"
    return float(by_site[parts[best]].mean()), best


def _parts(measurement: Measurement) -> dict[str, Bools]:
    sites = measurement.columns
    parts = {"": np.ones(len(sites), dtype=bool)}
    parts |= {f" at the {name}": np.isin(sites, zone.sites) for name, zone in measurement.zones.items()}
    if set(sites) <= set(measurement.sites):
        radius = np.linalg.norm([measurement.sites[site] for site in sites], axis=1)
        parts.setdefault(" at the edge", radius > _OUTER * radius.max())
        parts.setdefault(" at the centre", radius <= _OUTER * radius.max())
    return parts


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


KINDS = ("input_shift", "process_shift", "gauge_shift")


def follow(log: AlertLog, line: LineEvidence) -> None:
    _follow_inputs(log, line)
    results = result_signal(line, line.effects(log).without_stuck_readings(line.results))
    if results:
        _follow_results(log, line, results)
    for alert in _live(log, line):
        alert = log.put(_with_lots(alert, line, results, log))
        if alert.until:
            log.end(alert)
    for alert in _live(log, line):
        log.put(described(alert, log.alerts, line.model))


def _live(log: AlertLog, line: LineEvidence) -> list[Alert]:
    """The shifts and new contexts that have sizes, and may have lots in the window."""
    return [alert for alert in line.effects(log).alerts if alert.in_results or alert.in_inputs]


def _follow_inputs(log: AlertLog, line: LineEvidence) -> None:
    rows = _unlearned(line).drop_nulls(MEANS)
    if rows.is_empty():
        return
    known = [alert for alert in _live(log, line) if alert.in_inputs]
    found = input_signal(line, rows).follow([(alert, alert.in_inputs) for alert in known], ["input_shift"])
    new = Alert("input_shift", shown_as="incident", model=line.model.saved.id)
    for alert, shift in zip([*known, *[new] * len(found)], found, strict=False):
        if alert.kind == "input_shift":
            alert = shift.placing(alert)
        log.put(_with_effect(replace(alert, in_inputs=shift.segments), line))


def _unlearned(line: LineEvidence) -> pl.DataFrame:
    """An earlier run's lots that the model has learned from since are what it takes for usual."""
    saved = line.model.saved
    last = saved.training.period.last
    if last is None:
        return line.lot_means
    is_past = (pl.col("time") <= datetime.fromisoformat(last)) & (pl.col("run") < line.run)
    is_learned = pl.col("lot").is_in(saved.unseen(["lot"])["lot"].unique().implode())
    return line.lot_means.filter(~(is_past & (is_learned | (pl.col("time") < saved.training.speaks_from))))


def _with_effect(alert: Alert, line: LineEvidence) -> Alert:
    """Its results get the same segments, so that they raise no incident of their own."""
    before = {segment.since: segment for segment in alert.in_results}
    alert = replace(
        alert, in_results=[before.get(each.since, Segment(each.since, {})) for each in alert.in_inputs]
    )
    last = alert.in_inputs[-1]
    is_during = pl.col("time").is_between(last.since, alert.until or datetime.max, closed="left")
    rows = line.lot_means.filter(is_at(alert.column, alert.values, line.model.profile), is_during)
    rows = rows.drop_nulls(MEANS)
    if alert.is_over or rows.is_empty():
        return alert
    return replace(alert, in_predictions=effect_on_predictions(rows, last.sizes, line.model.saved.model))


def _follow_results(log: AlertLog, line: LineEvidence, signal: Signal) -> None:
    known = [alert for alert in _live(log, line) if alert.in_results]
    found = signal.follow([(alert, alert.in_results) for alert in known], ["process_shift", "gauge_shift"])
    new = Alert("process_shift", shown_as="incident", model=line.model.saved.id)
    for alert, shift in zip([*known, *[new] * len(found)], found, strict=False):
        if not alert.in_inputs:
            is_gauge = shift.place.column == line.model.profile.columns.gauge
            alert = replace(shift.placing(alert), kind="gauge_shift" if is_gauge else "process_shift")
        log.put(replace(alert, in_results=shift.segments, sites=shift.sites))


def _with_lots(alert: Alert, line: LineEvidence, results: Signal | None, log: AlertLog) -> Alert:
    """Those that have left the window stay among them."""
    if alert.since == alert.until:
        return replace(alert, lots=[])
    time = pl.col("time")
    is_during = time.is_between(alert.since, alert.until or datetime.max, closed="left")
    is_there = is_at(alert.column, alert.values, line.model.profile)
    if alert.kind == "gauge_shift":  # a lot that is measured again stays among them
        read = results.ids.filter(pl.col(GAUGE).is_in(alert.values))["lot"].to_list() if results else []
        is_there = pl.col("lot").is_in([*alert.lots, *read])
    if alert.kind == "process_shift":
        is_during = time.is_between(
            alert.last_good or datetime.min, alert.until or datetime.max, closed="none"
        )
    rows = line.lot_means.filter(is_there, is_during)
    in_window = set(line.lot_means["lot"])
    return replace(
        alert,
        lots=list(dict.fromkeys([*(lot for lot in alert.lots if lot not in in_window), *lots_of(rows)])),
        last_wafer=rows.select(pl.col(LAST).max()).item() or alert.last_wafer,
        # Only a maintenance asks, and then this is why a shift is not accepted.
        has_bad_wafers=alert.has_bad_wafers
        or (bool(log.responses.maintenance) and _has_bad_wafers(alert, line)),
    )


def _has_bad_wafers(alert: Alert, line: LineEvidence) -> bool:
    profile = line.model.profile
    wafers = line.results.filter(AffectedWafers(alert, line.results, profile).during)
    sources = shifted_measurements([*alert.in_results, Segment(datetime.min, alert.in_predictions)], profile)
    names = [name for source in sources for name in with_figures(source, profile)]
    return any(MeasurementView(wafers, profile, name).is_out_as_measured.any() for name in names)


def carry_over(log: AlertLog, model: CalibratedModel) -> None:
    """To another model or profile. A shift that holds lots stays, until results end it."""
    columns = model.profile.columns
    for alert in log.alerts:
        is_of_gauge = alert.kind == "gauge_shift"
        if not alert.in_results and not alert.in_inputs:
            continue
        if alert.column not in ([columns.gauge] if is_of_gauge else ["", *columns.context]):
            _close(log, alert, f"The profile no longer has {alert.column}.")
        elif alert.model != model.saved.id and not is_of_gauge:
            _carry_to_new_model(log, replace(alert, model=model.saved.id))


def _carry_to_new_model(log: AlertLog, alert: Alert) -> None:
    why = "The model was replaced. If it has not learned this, that is a new incident."
    if alert.kind == "new_context" and not alert.is_over:
        unsized = [replace(each, sizes={}, lots=0) for each in alert.in_inputs]
        log.put(replace(alert, in_inputs=unsized, in_results=[], in_predictions={}))
    elif alert.kind == "new_context" or (alert.was_accepted and not alert.is_over):
        _close(log, alert, why)
    else:  # also one that is over, or its results would open it again
        log.put(
            replace(
                alert,
                in_inputs=[replace(each, lots=SETTLED_LOTS) for each in alert.in_inputs],
                in_results=[replace(each, lots=SETTLED_LOTS) for each in alert.in_results],
                is_carried_over=alert.is_carried_over or not alert.is_over,
            )
        )


def _close(log: AlertLog, alert: Alert, why: str) -> None:
    """With no sizes left, it is neither followed nor added to any prediction."""
    if not alert.is_over:
        alert = replace(alert, text=f"{alert.text} {why}")
    alert = replace(alert, in_inputs=[], in_results=[], in_predictions={})
    log.end(alert, just_after(alert.last_wafer or alert.since or log.now))
