"""One measurement over the wafers of one lot: its values, and its charts by slot."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import per_wafer
from hcm_monitor.method import Floats
from hcm_monitor.profile import Profile
from hcm_monitor.reporting.chart import Chart, number_axis, slot_axis


@dataclass(frozen=True)
class Values:
    """A numeric measurement. The spec limits are (wafers, 1), the rest (wafers, sites)."""

    pred: Floats
    lower: Floats
    upper: Floats
    measured: Floats
    spec_low: Floats
    spec_high: Floats

    def beyond(self, low: Floats, high: Floats) -> Floats:
        """How far each site reaches past a spec limit; negative inside the spec."""
        return np.nan_to_num(np.fmax(self.spec_low - low, high - self.spec_high), nan=-np.inf)


def values_of(wafers: pl.DataFrame, profile: Profile, name: str) -> Values:
    sites, spec = profile.targets(name), profile.measurements[name].spec
    kinds = ("pred", "lower", "upper", "measured")
    return Values(
        # On one lot's few rows, this is ten times as fast as a polars query.
        *(np.array([wafers[f"{kind}_{site}"].to_list() for site in sites], dtype=float).T for kind in kinds),
        *(per_wafer(spec, wafers, profile, side)[:, None] for side in ("lower", "upper")),
    )


def _limit(chart: Chart, limits: Floats, label: str, form: str) -> None:
    """One line across the lot, or a dash per wafer where the limit differs."""
    if np.isfinite(limits).all() and np.ptp(limits) == 0:
        chart.rule(limits[0], f"{label} {limits[0]:{form}}")
    else:
        limits = np.where(np.isfinite(limits), limits, np.nan)
        chart.spans(np.arange(len(limits)), limits, limits, "limit", label)


def against_spec(wafers: pl.DataFrame, profile: Profile, name: str) -> Chart | None:
    v, at = values_of(wafers, profile, name), np.arange(wafers.height, dtype=float)
    if np.isnan(v.pred).all() and np.isnan(v.measured).all():
        return None
    y = number_axis(profile.measurements[name].unit, v.lower, v.upper, v.measured, v.spec_low, v.spec_high)
    several = v.pred.shape[1] > 1
    chart = Chart(name + ", lowest to highest site" * several, slot_axis(wafers["wafer"].to_list()), y)
    lowest, highest = np.fmin.reduce, np.fmax.reduce
    interval = f"{profile.calibration.coverage:.0%} interval"
    chart.spans(at, lowest(v.lower, 1), highest(v.upper, 1), "interval", interval)
    chart.spans(at, lowest(v.pred, 1), highest(v.pred, 1), "predicted", "predicted")
    ends = np.concatenate([lowest(v.measured, 1), highest(v.measured, 1)])
    chart.dots(np.tile(at, 2), ends, "measured", "measured")
    _limit(chart, v.spec_low[:, 0], "lower spec", ".10g")
    _limit(chart, v.spec_high[:, 0], "upper spec", ".10g")
    return chart


def against_threshold(wafers: pl.DataFrame, profile: Profile, name: str) -> Chart:
    u, threshold = (wafers[f"{kind}_{name}"].to_numpy() for kind in ("u", "threshold"))
    y = number_axis(profile.measurements[name].unit, 0, u, threshold)
    chart = Chart(f"u(x) of {name}", slot_axis(wafers["wafer"].to_list()), y)
    at, over = np.arange(wafers.height, dtype=float), u > threshold
    chart.dots(at[~over], u[~over], "plain large", "within the threshold")
    chart.dots(at[over], u[over], "flagged", "uncertain")
    _limit(chart, threshold, "threshold", ".3g")
    return chart
