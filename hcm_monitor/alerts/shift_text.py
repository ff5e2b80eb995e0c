"""From a shift's sizes to what an engineer reads: its subject, size and text, and what it holds lots for."""

from dataclasses import dataclass, replace
from datetime import datetime
from itertools import compress, takewhile

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AffectedWafers
from hcm_monitor.alerts.lifecycle import LineEvidence
from hcm_monitor.alerts.lot_means import MEANS, as_wafers, is_at
from hcm_monitor.alerts.records import Alert
from hcm_monitor.alerts.signals import spreads, usual_error
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.profile import Measurement
from hcm_monitor.readers.names import unit_of_input
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.shifts import SETTLED_LOTS
from hcm_monitor.table.columns import gauged_numbers
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount, counted, rounded, some

_HOLD_FROM = 2  # times the model's usual error
_WORTH_NAMING = 1  # likewise
_INPUT_WORTH_NAMING = 2  # standard deviations
_MOST_NAMED = 3
_OUTER = 0.75  # of the furthest site's radius
_CLEARLY_BETTER = 1.1  # a named part must explain so much more than the whole, and a list of sites than that
_MOST_OF_IT = 0.6  # of the sum of squares


@dataclass(frozen=True)
class Move:
    """How far one measurement has shifted."""

    name: str
    size: float
    unit: str
    sigmas: float
    where: str  # on the wafer, with a space before it; empty for all over
    sites: Bools  # of that part
    is_named_part: bool  # or else it is some sites, and so a change of shape


def described(alert: Alert, every_alert: list[Alert], line: LineEvidence) -> Alert:
    """Fill in a shift's or a new context's words, `subjects`, `size`, `unit`, values and `holds_for`."""
    if alert.since == alert.until:
        claim = alert.text.partition(". ")[0].removesuffix(".")
        text = f"{claim}. Later results do not confirm that.{_other_model(alert)}"
        return replace(alert, holds_for=[], text=text)
    if alert.kind == "new_context":
        found = _of_new_context(alert, line)
    elif alert.kind == "input_shift":
        found = _of_inputs(alert, line)
    else:
        found = _of_results(alert, every_alert, line)
    if found.in_results and all(segment.lots >= SETTLED_LOTS for segment in found.in_results):
        found = replace(found, holds_for=found.holds_for or alert.holds_for)  # a larger σ is no evidence
    return found


def _of_new_context(alert: Alert, line: LineEvidence) -> Alert:
    calibration = line.model.calibration
    what = alert.place if alert.place.value else f"more values of {alert.column} ({some(alert.values)})"
    text = f"The model has not been trained on {what}, first seen {_moment(alert.since, calibration)}."
    if moves := _moves(alert.in_results[-1].sizes if alert.in_results else {}, calibration):
        text += f" Against its prediction, {_in_words(moves, 'is')}."
        alert = replace(alert, subjects=[moves[0].name], size=moves[0].size, unit=moves[0].unit)
    return replace(alert, text=text + _specs_in_words(alert, line))


def leading_move(alert: Alert, calibration: Calibration) -> Move | None:
    """Give the move of the results that an alert names first, if it names any."""
    moves = _stated_moves(alert, calibration) if alert.kind != "input_shift" and alert.subjects else []
    return moves[0] if moves else None


def _stated_moves(alert: Alert, calibration: Calibration) -> list[Move]:
    """List the moves of its latest segment, or of its worst once it is over."""
    by_segment = [moves for each in alert.in_results if (moves := _moves(each.sizes, calibration, least=0))]
    return max(
        by_segment if alert.is_over else by_segment[-1:], key=lambda moves: moves[0].sigmas, default=[]
    )


def _of_results(alert: Alert, every_alert: list[Alert], line: LineEvidence) -> Alert:
    calibration = line.model.calibration
    by_segment = [moves for each in alert.in_results if (moves := _moves(each.sizes, calibration, least=0))]
    if not by_segment:  # of measurements that the model no longer has
        return alert
    worst = max(by_segment, key=lambda moves: moves[0].sigmas)
    first, *others = _stated_moves(alert, calibration)
    is_gauge = alert.kind == "gauge_shift"
    past, present = ("read", "reads") if is_gauge else ("was", "is")
    verb = past if alert.is_over else present
    named = [first, *(move for move in others if move.sigmas >= _WORTH_NAMING)]
    text = _sentence(alert, _in_words(named, verb), calibration)
    alert = _with_result_values(alert, first, line)
    if not is_gauge and (values := _against_usual(alert)):
        text += f" The mean {first.name}{first.where} {values}."
    text += _specs_in_words(alert, line)
    earlier = takewhile(lambda each: each.id != alert.id, every_alert)
    shifts = (each for each in earlier if each.shown_as == "incident")
    if accepted := [each.id for each in shifts if each.state == "fine" and each.place == alert.place]:
        text += f" That is beyond what was accepted in {some(accepted, _MOST_NAMED)}."
    large = (move.name for moves in [worst, *by_segment] for move in moves if move.sigmas >= _HOLD_FROM)
    holds_for = [] if is_gauge else list(dict.fromkeys(large))
    claim = f"{verb} {_direction(first.size)}{first.where}" if first.is_named_part else "has changed shape"
    return replace(alert, claim=f"{first.name} {claim}", text=text, holds_for=holds_for)


def _with_result_values(alert: Alert, move: Move, line: LineEvidence) -> Alert:
    """Make a move the subject. Its usual value is what the network predicts for the alert's wafers."""
    alert = replace(alert, subjects=[move.name], size=move.size, unit=move.unit)
    view = MeasurementView(line.results, line.profile, move.name)
    predicted = view.raw_predicted[AffectedWafers(alert, line.results, line.profile).during][:, move.sites]
    if np.isnan(predicted).all():
        return alert
    usual = float(np.nanmean(predicted))
    return replace(alert, usual=usual, present=usual + move.size)


def _with_input_values(alert: Alert, name: str, line: LineEvidence) -> Alert:
    """Make an input the subject. Its values are of the lots since it last moved, and stay once it is over."""
    model = line.model.saved.model
    last = alert.in_inputs[-1]
    if alert.subjects != [name]:
        alert = replace(alert, subjects=[name], usual=None, present=None)
    alert = replace(alert, size=last.sizes[name], unit=unit_of_input(line.profile, name))
    number = model.encoder.inputs.index(name)
    is_during = pl.col("time").is_between(last.since, alert.until or datetime.max, closed="left")
    rows = line.lot_means.filter(is_at(alert.column, alert.values, line.profile), is_during)
    rows = rows.filter(pl.col(MEANS).arr.get(number).is_finite())
    if rows.is_empty() or (alert.present is not None and alert.ended_run not in (None, line.run)):
        return alert
    usual = model.encoder.novelty.centre(model.encoder.levels(as_wafers(rows, model)))[:, number]
    present = rows[MEANS].to_numpy()[:, number]
    return replace(alert, usual=float(usual.mean()), present=float(np.median(present)))


def _against_usual(alert: Alert) -> str:
    """Give both values, to the second figure of the shift. Empty if they are not known."""
    if alert.usual is None or alert.present is None or not alert.size:
        return ""
    present = rounded(alert.present, abs(alert.size), alert.unit)
    usual = rounded(alert.usual, abs(alert.size))
    return f"{'was' if alert.is_over else 'is'} {present}, against its usual {usual}"


def _specs_in_words(alert: Alert, line: LineEvidence) -> str:
    """Say which specs its measured wafers fail, with a space before each sentence."""
    if not alert.specs:
        return ""
    # Others have left the window, or a new model has learned from them.
    is_partial = alert.is_carried_over or not (line.lot_means["time"].head(1) <= alert.since).any()
    noun = "recent wafer" if is_partial and not alert.is_over else "wafer"
    wafers = counted(max(each.measured for each in alert.specs), noun)
    if alert.kind == "gauge_shift":
        counts = [
            f"{each.name} is out of spec on {each.out:,} with the offset, and {each.other_out:,} without it"
            for each in alert.specs
            if each.out or each.other_out
        ]
        verdict = "; ".join(counts[:_MOST_NAMED]) or "all in spec with or without the offset"
        return f" {wafers} read on {alert.place.value}; {verdict}."
    sentences = [
        f" {each.name} is out of spec on {each.out:,} of {counted(each.measured, noun)} measured"
        + (f", and on {each.other_out:,} of {each.other_measured:,} others." if each.other_measured else ".")
        for each in alert.specs
        if each.out
    ]
    return "".join(sentences[:_MOST_NAMED]) or f" Of {wafers} measured, none is out of spec."


def _of_inputs(alert: Alert, line: LineEvidence) -> Alert:
    model = line.model
    calibration = model.calibration
    spread = dict(zip(model.saved.model.encoder.inputs, spreads(model.saved.model), strict=True))
    sizes = alert.in_inputs[-1].sizes
    sigmas = {name: abs(size) / spread[name] for name, size in sizes.items() if name in spread}
    if not sigmas:
        return alert
    first, *others = sorted(sigmas, key=lambda name: -sigmas[name])
    alert = _with_input_values(alert, first, line)
    values = _against_usual(alert)
    verb = "was" if alert.is_over else "is"
    what = f"{values}," if values else f"{verb} {_off_by(sizes[first], alert.unit)}"
    text = _sentence(alert, f"{first} {what}", calibration)
    if others := [name for name in others if sigmas[name] >= _INPUT_WORTH_NAMING]:
        text += f" {some(others, _MOST_NAMED)} moved with it."
    text += _specs_in_words(alert, line) + _effect_on_wafers(alert, calibration)

    holds_for = []  # where the wafers have moved far, and far from what their inputs predict
    for segment in alert.in_results:
        moved = {move.name for move in _moves(_on_wafers(alert, segment.sizes), calibration, _HOLD_FROM)}
        unforeseen = _moves(segment.sizes, calibration, _HOLD_FROM)
        holds_for += [move.name for move in unforeseen if move.name in moved]
    holds_for = list(dict.fromkeys(holds_for))
    return replace(alert, claim=f"{first} {verb} {_direction(sizes[first])}", text=text, holds_for=holds_for)


def _on_wafers(alert: Alert, residuals: dict[str, float]) -> dict[str, float]:
    """Add what results show beyond the predictions to what the network makes of an input's shift."""
    predicted = alert.in_predictions
    return {site: predicted.get(site, 0) + residuals.get(site, 0) for site in predicted | residuals}


def _effect_on_wafers(alert: Alert, calibration: Calibration) -> str:
    moves = _moves(_on_wafers(alert, alert.in_results[-1].sizes), calibration)
    if alert.failing:  # a site's move would say little of a figure such as TTV
        sources = {source for name in alert.failing for source in calibration.profile.sources(name)}
        moves = [move for move in moves if move.name not in sources]
        if alert.lacks_results or not moves:
            return ""
    if alert.lacks_results:
        expected = _in_words(moves[:1], "to be") if moves else "no effect on the wafers"
        return f" The model expects {expected}. Too few lots are measured to check that."
    if moves:
        return f" On the wafers, {_in_words(moves, 'was' if alert.is_over else 'is')}."
    if _moves(alert.in_predictions, calibration):
        return " That should move the wafers, and they have not moved. So only the sensor may be wrong."
    return " The wafers have not moved."


def _moves(sizes: dict[str, float], calibration: Calibration, least: float = _WORTH_NAMING) -> list[Move]:
    """List the measurements that these sizes by site move by at least so many σ, the largest first."""
    moves = []
    for name in gauged_numbers(calibration.profile):
        measurement = calibration.profile.measurements[name]
        by_site = np.array([sizes.get(site, 0.0) for site in measurement.columns])
        if by_site.any():
            where, sites = _part_that_moved(by_site, measurement)
            size = float(by_site[sites].mean())
            sigmas = abs(size) / usual_error(calibration, name)
            moves.append(
                Move(name, size, measurement.unit, sigmas, where, sites, where in _named_parts(measurement))
            )
    return sorted((move for move in moves if move.sigmas >= least), key=lambda move: -move.sigmas)


def _part_that_moved(by_site: Floats, measurement: Measurement) -> tuple[str, Bools]:
    """Name and select the part of the wafer that has most of the shift; if none does, the worst site."""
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
        return f" at its worst site ({measurement.columns[worst]})", np.arange(len(by_site)) == worst
    return best, parts[best]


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
        text += f" The evidence cannot tell that from a change on {rivals}."
    return text + _other_model(alert) if alert.until else text


def _in_words(moves: list[Move], verb: str) -> str:
    named = moves[:_MOST_NAMED]
    *first, last = (f"{move.name} {verb} {_off_by(move.size, move.unit)}{move.where}" for move in named)
    return f"{', '.join(first)} and {last}" if first else last


def _off_by(size: float, unit: str) -> str:
    two_figures = float(f"{abs(size):.2g}")
    return f"{amount(two_figures, unit)} {_direction(size)}"


def _direction(size: float) -> str:
    return "high" if size > 0 else "low"


def _moment(time: datetime | None, calibration: Calibration) -> str:
    if calibration.profile.columns.time is None:
        return f"the run of {time:%Y-%m-%d}"
    return f"{time:%a %Y-%m-%d %H:%M}".removesuffix(" 00:00")


def _other_model(alert: Alert) -> str:
    return " The model was replaced meanwhile, and may have learned it." if alert.is_carried_over else ""
