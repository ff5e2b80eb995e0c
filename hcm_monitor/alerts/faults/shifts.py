"""Shifts in the inputs, the wafers or a gauge. Inputs come first, as they can explain results."""

from dataclasses import replace
from datetime import datetime

import polars as pl

from hcm_monitor.alerts.effects import AffectedWafers
from hcm_monitor.alerts.faults.evidence import GAUGE, LineEvidence
from hcm_monitor.alerts.faults.input_signal import effect_on_predictions, input_signal
from hcm_monitor.alerts.faults.result_signal import result_signal
from hcm_monitor.alerts.faults.shift_text import described
from hcm_monitor.alerts.faults.signal import Signal
from hcm_monitor.alerts.life import AlertLog, just_after
from hcm_monitor.alerts.lot_means import LAST, MEANS, is_at, lots_of
from hcm_monitor.alerts.offsets import shifted_measurements, with_figures
from hcm_monitor.alerts.records import Alert, Segment
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.method.shifts.explaining import SETTLED_LOTS
from hcm_monitor.table.views import MeasurementView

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
