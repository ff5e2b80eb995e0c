"""From the alarms and figures of every measurement to one verdict."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.model.targets import Target
from hcm_monitor.nightly.health.alarms import FEWEST_LOTS, Alarm, alarms_of
from hcm_monitor.nightly.health.figures import FEWEST_WAFERS, MeasurementHealth, figures_of
from hcm_monitor.nightly.health.inputs import DriftedInput, FlagRate, flag_rate_alarms
from hcm_monitor.nightly.health.residuals import residuals_of
from hcm_monitor.table.views import MeasurementView

HealthVerdict = Literal["healthy", "recalibrate", "retrain", "too few measurements"]


@dataclass(frozen=True, kw_only=True)
class Health:
    verdict: HealthVerdict
    findings: list[str]  # the alarms' texts
    unchecked: list[str]  # the measurements with too few recent results
    flag_rate: FlagRate
    drifted_inputs: list[DriftedInput]
    measurements: dict[str, MeasurementHealth]


def check_health(
    measured: pl.DataFrame,
    *,
    unexplained: pl.DataFrame,
    flag_rate: FlagRate,
    drifted: list[DriftedInput],
    stale: list[str],
    calibration: Calibration,
    targets: dict[str, Target],
) -> Health:
    """`measured` holds the recent predictions that have been measured, oldest first.

    `unexplained` is the same without what incidents explain, and only it can raise an alarm.
    """
    alarms = []
    unchecked = []
    figures = {}
    for name, target in targets.items():
        every = MeasurementView(measured, calibration.profile, name)
        view = target.sound_rows(every)
        residuals = residuals_of(view, calibration.measurements[name])
        if residuals.height:
            wild = int(target.wild(every.measured).sum())
            figures[name] = figures_of(residuals, calibration.profile, name, wild)
        if unexplained is not measured:
            view = target.sound_rows(MeasurementView(unexplained, calibration.profile, name))
            residuals = residuals_of(view, calibration.measurements[name])
        has_enough = residuals.height >= FEWEST_WAFERS and residuals["lot"].n_unique() >= FEWEST_LOTS
        if has_enough:
            alarms += alarms_of(residuals, calibration, name)
        if not has_enough or name in stale:  # old results can still raise an alarm, but not an all clear
            unchecked.append(name)
    alarms += flag_rate_alarms(flag_rate, drifted, calibration.lots)
    return Health(
        verdict=_verdict(alarms, unchecked),
        findings=[alarm.text for alarm in alarms],
        unchecked=unchecked,
        flag_rate=flag_rate,
        drifted_inputs=drifted,
        measurements=figures,
    )


def _verdict(alarms: list[Alarm], unchecked: list[str]) -> HealthVerdict:
    if any(alarm.remedy == "retrain" for alarm in alarms):
        return "retrain"
    if alarms:
        return "recalibrate"
    return "too few measurements" if unchecked else "healthy"
