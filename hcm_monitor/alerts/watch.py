"""The alerts of one run: the faults before its wafers are scored, and the checks afterwards."""

import importlib
import pkgutil
from functools import cache, partial
from types import ModuleType

import polars as pl

from hcm_monitor.alerts import checks
from hcm_monitor.alerts.faults import bad_lot, new_context, sensors, shifts, stuck_gauge
from hcm_monitor.alerts.health import Health, are_enough, figures_of, residuals_of, verdict_of
from hcm_monitor.alerts.life import AlertLog, LineEvidence
from hcm_monitor.alerts.observations import SLOW_GAUGE, Observations
from hcm_monitor.alerts.records import Alert
from hcm_monitor.table.columns import columns_of
from hcm_monitor.table.views import MeasurementView

# The order matters: a stuck gauge's readings show no shift, and a shift explains a bad lot.
_FAULTS = (sensors, stuck_gauge, new_context, shifts, bad_lot)
_WITHOUT_RESULTS = ("quiet_metrology", "quiet_gauge", "unmeasured_context", "stuck_gauge")


def find_faults(log: AlertLog, line: LineEvidence) -> None:
    for fault in _FAULTS:
        fault.follow(log, line)


@cache
def every_check() -> list[ModuleType]:
    names = sorted(module.name for module in pkgutil.iter_modules(checks.__path__))
    return [importlib.import_module(f"{checks.__name__}.{name}") for name in names]


def run_checks(log: AlertLog, seen: Observations) -> None:
    found = [alert for module in every_check() for alert in module.check(seen)]
    of_faults = {kind for fault in _FAULTS for kind in fault.KINDS}
    kinds = {alert.kind for alert in log.alerts} - of_faults  # also those of a check that is gone
    log.follow(kinds, found, partial(_is_over, seen))


def _is_over(seen: Observations, alert: Alert) -> bool:
    """An event is over once later wafers have come without it."""
    if alert.is_event:
        return seen.has_new_wafers
    own = (module for module in every_check() if alert.kind in module.KINDS and hasattr(module, "is_over"))
    return all(module.is_over(alert, seen) for module in own)


def health_of(log: AlertLog, seen: Observations) -> Health:
    """Old or partial results can still raise an alert, but never give an all clear."""
    ongoing = [alert for alert in log.alerts if not alert.is_over]
    findings = [alert for alert in ongoing if alert.shown_as in ("retrain", "recalibrate")]
    without_results = {
        name
        for alert in ongoing
        if alert.kind in _WITHOUT_RESULTS and (alert.state != "fine" or alert.kind == "quiet_metrology")
        for name in alert.subjects
    }
    unchecked = []
    figures = {}
    for name, target in seen.model.saved.model.targets.items():
        if not are_enough(seen.residuals[name]) or name in without_results or _is_stale(name, seen):
            unchecked.append(name)
        view = MeasurementView(seen.measured, seen.profile, name)
        residuals = (
            seen.residuals[name] if seen.unexplained is seen.measured else residuals_of(view, seen.model)
        )
        if residuals.height:
            figures[name] = figures_of(residuals, seen.profile, name, int(target.wild(view.measured).sum()))
    return Health(
        verdict=verdict_of(findings, unchecked),
        findings=[alert.text for alert in findings],
        unchecked=unchecked,
        flag_rate=seen.flag_rate,
        drifted_inputs=seen.drifted_inputs,
        measurements=figures,
    )


def _is_stale(name: str, seen: Observations) -> bool:
    """Whether its newest result is of a wafer too old to speak for the line today."""
    newest = seen.measured.select(
        pl.col("time").filter(columns_of(seen.profile, name).is_measured).max()
    ).item()
    return bool(seen.now and newest and seen.now - newest > seen.pauses.results[name] + SLOW_GAUGE)
