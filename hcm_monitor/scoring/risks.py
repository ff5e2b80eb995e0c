"""Each wafer's chance of being out of spec, from its predictions and whatever was measured."""

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import polars as pl

from hcm_monitor.calibration.odds import ClassOdds, Slack
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.method import Bools, Floats
from hcm_monitor.method.risk import Crossings, Scenarios
from hcm_monitor.table import limits
from hcm_monitor.table.columns import each_measurement
from hcm_monitor.table.views import MeasurementView


@dataclass(frozen=True)
class _Risk:
    """Of one measurement."""

    chance: Floats  # 0 where there is no limit, and NaN for a wafer that is neither predicted nor measured
    has_limit: Bools
    crossings: Crossings | None  # None for a class


def risk_series(views: list[MeasurementView], rows: int, calibration: Calibration) -> list[pl.Series]:
    """That of each measurement, and of any. Null where there is no spec, or nothing to go by."""
    profile = calibration.profile
    odds = calibration.odds
    assert odds is not None, "only a summary leaves them out"
    scenarios = odds.scenarios(profile)
    risks = {}
    for view in views:
        name = view.name
        if name in scenarios:
            risks[view.columns.risk] = _of_number(view, scenarios[name], odds.wafers[name], odds.slack[name])
        elif name in odds.classes:
            risks[view.columns.risk] = _of_class(view, odds.classes[name], calibration.wafers)

    unknown = np.full(rows, np.nan)
    chances = {columns.risk: unknown for columns in each_measurement(profile)}
    chances |= {column: np.where(risk.has_limit, risk.chance, np.nan) for column, risk in risks.items()}
    chances["risk"] = _of_any(list(risks.values())) if risks else unknown
    return [pl.Series(column, values, nan_to_null=True) for column, values in chances.items()]


def _of_number(view: MeasurementView, scenarios: Scenarios, past_wafers: int, slack: Slack) -> _Risk:
    centre = view.best_known if view.settings.derivation else view.completed
    sigma = (view.sigma * np.sqrt(1 - view.share_measured))[:, None]
    is_open = np.isnan(view.measured) & view.has_limit

    def room(distance: Floats, more: float) -> Floats:
        distance /= np.fmax(sigma, 1e-30)
        distance += more
        distance[np.isnan(distance) | ~is_open] = np.inf
        return distance

    above = scenarios.crossings(room(view.upper_spec - centre, slack.upper), past_wafers)
    below = scenarios.mirrored.crossings(room(centre - view.reachable_lower_spec, slack.lower), past_wafers)
    either = above | below
    chance = np.where((is_open & np.isnan(centre)).any(1), np.nan, either.chance)
    has_limit = np.asarray(view.has_limit.any(1))
    return _Risk(np.where(view.is_out_as_measured, 1, chance), has_limit, either)


def _of_class(view: MeasurementView, by_predicted: dict[str, ClassOdds], past_wafers: int) -> _Risk:
    # This stands for a class that was never predicted at calibration.
    chance = view.is_rejected(view.predicted_class) / 2
    for predicted, odds in by_predicted.items():
        rows = view.predicted_class.eq_missing(predicted).to_numpy()
        chance[rows] = 0
        for label, shares in odds.shares.items():
            is_rejected = limits.rejects(view.table, view.profile, view.name, label)
            chance += rows * is_rejected * np.interp(np.nan_to_num(view.u), odds.u, shares)
    has_limit = view.has_limit[:, 0]
    least = 1 / (2 * past_wafers + 2)  # only a measurement is certain
    chance = chance.clip(least, 1 - least) * has_limit
    chance[has_limit & view.predicted_class.is_null().to_numpy()] = np.nan
    is_measured = view.measured_class.is_not_null().to_numpy()
    return _Risk(np.where(is_measured, view.is_out_as_measured, chance), has_limit, None)


def _of_any(risks: list[_Risk]) -> Floats:
    """Numbers share their scenarios, and so their ties. A class is taken to be independent of the rest."""
    apart = [risk.chance for risk in risks if risk.crossings is None]
    if numbers := [risk.crossings for risk in risks if risk.crossings is not None]:
        apart.append(reduce(operator.or_, numbers).chance)
    each = np.array([risk.chance for risk in risks])
    chance = np.maximum(1 - np.prod(1 - np.array(apart), axis=0), each.max(0))  # NaN if one is unknown
    chance[(each == 1).any(0)] = 1
    return np.where(np.any([risk.has_limit for risk in risks], axis=0), chance, np.nan)
