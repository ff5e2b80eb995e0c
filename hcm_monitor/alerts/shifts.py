"""New contexts, and shifts in the inputs, the wafers or a gauge.

Inputs come first, since they can explain results.
"""

from dataclasses import replace
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.alerts.effects import AffectedWafers, shifted_measurements, with_figures
from hcm_monitor.alerts.lifecycle import AlertLog, LineEvidence, just_after
from hcm_monitor.alerts.lot_means import GAUGE, LAST, LOT_TIME, MEANS, as_wafers, is_at
from hcm_monitor.alerts.records import Alert, Segment, SpecCount
from hcm_monitor.alerts.shift_text import described
from hcm_monitor.alerts.signals import Signal, input_signal, result_signal
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.model.model import Model
from hcm_monitor.readers.names import origin_columns
from hcm_monitor.stats import Bools
from hcm_monitor.stats.shifts import SETTLED_LOTS
from hcm_monitor.table.columns import context_columns
from hcm_monitor.table.views import MeasurementView, views_of
from hcm_monitor.wafers import Wafers

KINDS = ("new_context", "input_shift", "process_shift", "gauge_shift")
_MOST_APART = 5  # new values of one column that are each an incident; further ones share one
_LOTS_FOR_EFFECT = 40
_SpecResults = dict[str, tuple[Bools, Bools]]  # by measurement: the wafers that were judged, and that failed


def follow(log: AlertLog, line: LineEvidence) -> None:
    """Bring these alerts up to date: their places, times and sizes, then their lots, then their texts."""
    _follow_new_contexts(log, line)
    if (rows := _not_learned(line).drop_nulls(MEANS)).height:
        known = [alert for alert in _with_sizes(log, line) if alert.in_inputs]
        for alert in input_signal(line, rows).follow(known):
            log.put(_with_effect(alert, line))
    if results := result_signal(line, line.effects(log).without_stuck_readings(line.results)):
        known = [alert for alert in _with_sizes(log, line) if alert.in_results]
        for alert in results.follow(known):
            log.put(alert)
    for alert in _with_sizes(log, line):
        alert = log.put(_with_lots(alert, line, results, log))
        if alert.until:
            log.end(alert)
    if alerts := _with_sizes(log, line):
        as_read = _spec_results(line.results, line)
        corrected = _spec_results(line.effects(log).corrected(line.results), line)
        for alert in alerts:
            log.put(described(_with_specs(alert, line, as_read, corrected), log.alerts, line))


def _with_sizes(log: AlertLog, line: LineEvidence) -> list[Alert]:
    """List the shifts and new contexts that may have lots in the window."""
    return [alert for alert in line.effects(log).alerts if alert.in_results or alert.in_inputs]


def _follow_new_contexts(log: AlertLog, line: LineEvidence) -> None:
    """Open one for a value that training lacks, until the model has learned it. A blank is a data gap."""
    known = line.model.saved.model.encoder.context
    for alert in log.of_kind("new_context"):
        if not alert.is_over and set(alert.values) <= set(known.get(alert.column, ())):
            log.end(alert, just_after(alert.last_wafer or log.now))
    rows = line.lot_means.filter(run=line.run)
    for column, ours in context_columns(line.profile).items():
        new = rows.filter(~pl.col(ours).is_in(["", *known[column]]))
        for value, since in new.unique(ours, keep="first", maintain_order=True).select(ours, "time").rows():
            ongoing = [each for each in log.of_kind("new_context") if not each.is_over]
            ongoing = [each for each in ongoing if each.column == column]
            if any(value in each.values for each in ongoing):
                continue
            # An incident that is answered already takes no further value.
            if shared := next((each for each in ongoing[_MOST_APART:] if each.answer is None), None):
                log.put(replace(shared, values=[*shared.values, value]))
            else:
                alert = Alert("new_context", shown_as="incident", column=column, values=[value], since=since)
                log.put(replace(alert, in_inputs=[Segment(since, {})], model=line.model.saved.id))


def _not_learned(line: LineEvidence) -> pl.DataFrame:
    """Drop the lot means of earlier runs that the model has learned from since, and so takes for usual."""
    saved = line.model.saved
    last = saved.training.period.last
    if last is None:
        return line.lot_means
    is_past = (pl.col("time") <= datetime.fromisoformat(last)) & (pl.col("run") < line.run)
    is_learned = pl.col("lot").is_in(saved.unseen(["lot"])["lot"].unique().implode())
    return line.lot_means.filter(~(is_past & (is_learned | (pl.col("time") < saved.training.speaks_from))))


def _with_effect(alert: Alert, line: LineEvidence) -> Alert:
    """Add what shifted inputs do to predictions. Results get the same segments, and so no incident."""
    before = {segment.since: segment for segment in alert.in_results}
    in_results = [before.get(each.since, Segment(each.since, {})) for each in alert.in_inputs]
    alert = replace(alert, in_results=in_results)
    last = alert.in_inputs[-1]
    is_during = pl.col("time").is_between(last.since, alert.until or datetime.max, closed="left")
    rows = line.lot_means.filter(is_at(alert.column, alert.values, line.profile), is_during).drop_nulls(MEANS)
    if alert.is_over or rows.is_empty():
        return alert
    return replace(alert, in_predictions=_effect_on_predictions(rows, last.sizes, line.model.saved.model))


def _effect_on_predictions(rows: pl.DataFrame, sizes: dict[str, float], model: Model) -> dict[str, float]:
    """Give by site the prediction for the latest of these lot means, less that without the shift."""
    wafers = as_wafers(rows.tail(_LOTS_FOR_EFFECT), model)
    x = wafers.numbers(model.encoder.inputs)
    origins = [pl.Series(name, np.zeros(len(wafers))) for name in origin_columns(model.profile)]
    wafers = Wafers(wafers.ids, wafers.values.with_columns(origins))
    shifted = model.predict(wafers, x).scores
    unshifted = model.predict(wafers, x - [sizes.get(name, 0) for name in model.encoder.inputs]).scores
    effect: dict[str, float] = {}
    for name, measurement in model.profile.measurements.items():
        if measurement.columns and not model.targets[name].classes:
            by_site = (shifted[name].prediction - unshifted[name].prediction).mean(0)
            effect |= zip(measurement.columns, np.nan_to_num(by_site).tolist(), strict=True)
    return effect


def _with_lots(alert: Alert, line: LineEvidence, results: Signal | None, log: AlertLog) -> Alert:
    if alert.since == alert.until:  # it proved false
        return replace(alert, lots=[])
    until = alert.until or datetime.max
    is_during = pl.col("time").is_between(alert.since, until, closed="left")
    is_there = is_at(alert.column, alert.values, line.profile)
    if alert.kind == "gauge_shift":  # a lot that is measured again stays among them
        read = results.ids.filter(pl.col(GAUGE).is_in(alert.values))["lot"].to_list() if results else []
        is_there = pl.col("lot").is_in([*alert.lots, *read])
    if alert.kind == "process_shift":
        is_during = pl.col("time").is_between(alert.last_good or datetime.min, until, closed="none")
    rows = line.lot_means.filter(is_there, is_during)
    if log.responses.maintenance and not alert.has_bad_wafers:  # it only matters after a maintenance
        alert = replace(alert, has_bad_wafers=_has_bad_wafers(alert, line))
    last_wafer = rows.select(pl.col(LAST).max()).item() or alert.last_wafer
    return replace(alert, lots=line.lots_for(alert, rows), last_wafer=last_wafer)


def _spec_results(results: pl.DataFrame, line: LineEvidence) -> _SpecResults:
    found = {}
    for view in views_of(results, line.profile):
        if view.settings.has_spec:
            is_measured = results.select(view.columns.is_measured).to_series().to_numpy()
            is_judged = (is_measured & view.has_limit.any(1)) | view.is_out_as_measured
            found[view.name] = (is_judged, view.is_out_as_measured)
    return found


def _with_specs(alert: Alert, line: LineEvidence, as_read: _SpecResults, corrected: _SpecResults) -> Alert:
    """Count its measured wafers, and their failures. Once it is over, those that leave the window stay."""
    wafers = AffectedWafers(alert, line.results, line.profile)
    is_own = wafers.during
    is_then = line.results[LOT_TIME].is_between(alert.since, alert.until or datetime.max).to_numpy()
    is_other = ~is_own & is_then if (~is_own & is_then).any() else ~is_own
    specs = []
    for name, flags in corrected.items():
        own = [each & is_own for each in flags]
        others = [each & is_other for each in flags]
        if alert.kind == "gauge_shift":
            is_read = wafers.read(name)
            own = [each & is_read for each in as_read[name]]
            others = [each & is_read for each in flags]
        specs.append(SpecCount(name, *(int(rows.sum()) for rows in own + others)))
    specs = sorted((each for each in specs if each.measured), key=lambda each: -each.out)
    lots = line.results["lot"].filter(is_own).n_unique()
    if lots < alert.measured_lots and (alert.is_over or not lots):
        return alert
    return replace(alert, specs=specs, measured_lots=lots)


def _has_bad_wafers(alert: Alert, line: LineEvidence) -> bool:
    wafers = line.results.filter(AffectedWafers(alert, line.results, line.profile).during)
    sources = shifted_measurements(alert.in_results + alert.predicted_segments, line.profile)
    names = [name for source in sources for name in with_figures(source, line.profile)]
    return any(MeasurementView(wafers, line.profile, name).is_out_as_measured.any() for name in names)


def carry_over(log: AlertLog, model: CalibratedModel) -> None:
    """Carry the shifts over to another model or profile. One that holds lots stays, until results end it."""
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
    if alert.kind == "new_context" and not alert.is_over:
        unsized = [Segment(each.since, {}) for each in alert.in_inputs]
        log.put(replace(alert, in_inputs=unsized, in_results=[], in_predictions={}))
    elif alert.kind == "new_context" or (alert.was_accepted and not alert.is_over):
        _close(log, alert, "The model was replaced. If it has not learned this, that is a new incident.")
    else:  # also one that is over, or its results would open it again
        in_inputs = [replace(each, lots=SETTLED_LOTS) for each in alert.in_inputs]
        in_results = [replace(each, lots=SETTLED_LOTS) for each in alert.in_results]
        is_carried_over = alert.is_carried_over or not alert.is_over
        log.put(replace(alert, in_inputs=in_inputs, in_results=in_results, is_carried_over=is_carried_over))


def _close(log: AlertLog, alert: Alert, why: str) -> None:
    """End a shift and drop its sizes, so that it is neither followed nor added to any prediction."""
    if not alert.is_over:
        alert = replace(alert, text=f"{alert.text} {why}")
    alert = replace(alert, in_inputs=[], in_results=[], in_predictions={})
    log.end(alert, just_after(alert.last_wafer or alert.since or log.now))
