"""The alerts of one run: the faults before its wafers are scored, and the checks afterwards.

A check takes `Observations` and yields alerts. To add one, write it in one of the four modules of checks, add
its kind to that module's KINDS, and give it a line in `_CHECKS`.
"""

from collections.abc import Callable
from types import ModuleType

from hcm_monitor.alerts import (
    bad_lot,
    column_checks,
    data_checks,
    health_checks,
    sensors,
    shifts,
    silence_checks,
    stuck_gauge,
)
from hcm_monitor.alerts.health import Health, figures_of, residuals_of, verdict_of
from hcm_monitor.alerts.lifecycle import AlertLog, LineEvidence
from hcm_monitor.alerts.observations import Observations
from hcm_monitor.alerts.records import Alert
from hcm_monitor.table.views import MeasurementView

# The order matters: a stuck gauge's readings show no shift, and a shift explains a bad lot.
_FAULTS = (sensors, stuck_gauge, shifts, bad_lot)

# Alerts get their ids, and are shown, in this order.
_CHECKS = (
    column_checks.absent_columns,
    column_checks.absent_measurements,
    health_checks.grown_errors,
    health_checks.escapes,
    data_checks.unused_files,
    health_checks.flag_rate,
    silence_checks.missing_results,
    silence_checks.overdue_wafers,
    silence_checks.quiet_contexts,
    silence_checks.quiet_metrology,
    health_checks.underestimated_risk,
    data_checks.unused_rows,
    column_checks.missing_specs,
    column_checks.unused_specs,
    data_checks.missing_times,
    data_checks.implausible_times,
    data_checks.training_wafers,
)

# An alert ends when its check does not yield it again. These kinds also need evidence that they are over.
_IS_OVER: dict[str, Callable[[Alert, Observations], bool]] = {
    "absent_column": lambda alert, seen: seen.has_new_wafers,
    "absent_measurement": column_checks.has_new_results,
    "more_mistakes": health_checks.has_enough_results,
    "grown_errors": health_checks.has_enough_results,
    "low_coverage": health_checks.has_enough_results,
    "quiet_gauge": silence_checks.has_later_result,
    "unmeasured_context": silence_checks.has_later_result,
}


def every_check() -> list[ModuleType]:
    """Give the modules of checks. Each lists the kinds of alert that it raises in KINDS."""
    return [column_checks, data_checks, health_checks, silence_checks]


def find_faults(log: AlertLog, line: LineEvidence) -> None:
    """Open, continue and end the alerts that change a wafer's prediction or flags."""
    for fault in _FAULTS:
        fault.follow(log, line)


def run_checks(log: AlertLog, seen: Observations) -> None:
    """Open, continue and end the alerts that only report."""

    def is_over(alert: Alert) -> bool:
        if alert.is_event:  # once later wafers have come without it
            return seen.has_new_wafers
        return alert.kind not in _IS_OVER or _IS_OVER[alert.kind](alert, seen)

    found = [alert for check in _CHECKS for alert in check(seen)]
    of_faults = {kind for fault in _FAULTS for kind in fault.KINDS}
    kinds = {alert.kind for alert in log.alerts} - of_faults  # also those that only an older release raised
    log.follow(kinds, found, is_over)


def health_of(log: AlertLog, seen: Observations, with_figures: bool) -> Health:
    """Sum up the model's health. Old or partial results can raise an alert, but never give an all clear."""
    ongoing = [alert for alert in log.alerts if not alert.is_over]
    findings = [alert for alert in ongoing if alert.shown_as in ("retrain", "recalibrate")]
    unchecked = health_checks.unchecked_measurements(ongoing, seen)
    figures = {}
    for name, target in seen.model.saved.model.targets.items() if with_figures else ():
        residuals = seen.residuals[name]
        view = MeasurementView(seen.measured, seen.profile, name)
        if seen.unexplained is not seen.measured:  # the figures include what incidents explain
            residuals = residuals_of(view, seen.model)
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
