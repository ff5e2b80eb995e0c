"""One measurement over the wafers of one lot, charted by slot."""

import numpy as np

from hcm_monitor.method import Bools, Floats
from hcm_monitor.reporting.axes import number_axis, slot_axis
from hcm_monitor.reporting.chart import Chart
from hcm_monitor.table.limits import sites_by_zone
from hcm_monitor.table.views import MeasurementView


def charts(view: MeasurementView, is_uncertain: bool) -> list[Chart]:
    """Its values against the spec; and u, if that is why it was flagged or is all that there is to draw."""
    has_values = not np.isnan(view.best_known).all()
    has_u = not np.isnan(view.u).all()
    found = []
    if has_values:
        found += [_against_spec(view, *zone) for zone in sites_by_zone(view.settings).items()]
    if is_uncertain or (has_u and not has_values):
        found.append(_against_threshold(view))
    return found


def _against_spec(view: MeasurementView, zone: str, sites: Bools) -> Chart:
    title = view.name
    if zone:
        title += f" ({zone})"
    if sites.sum() > 1:
        title += ", lowest to highest site"
    lower, upper, predicted, measured = (
        values[:, sites] for values in (view.lower, view.upper, view.predicted, view.measured)
    )
    lower_spec, upper_spec = (ends[:, sites.argmax()] for ends in view.spec_at_every_site)
    y = number_axis("", lower, upper, measured, lower_spec, upper_spec, unit=view.settings.unit)
    chart = Chart(title, slot_axis(view.table["wafer"].to_list()), y)
    slots = np.arange(len(view), dtype=float)
    interval = f"{view.profile.calibration.coverage:.0%} interval"
    chart.spans(slots, _lowest(lower), _highest(upper), "interval", interval)
    chart.spans(slots, _lowest(predicted), _highest(predicted), "predicted", "predicted")
    measured_ends = np.concatenate([_lowest(measured), _highest(measured)])
    chart.dots(np.tile(slots, 2), measured_ends, "measured", "measured")
    _draw_limit(chart, lower_spec, "lower spec", ".10g", "spec")
    _draw_limit(chart, upper_spec, "upper spec", ".10g", "spec")
    return chart


def _against_threshold(view: MeasurementView) -> Chart:
    y = number_axis("", 0, view.u, view.threshold, unit=view.settings.unit)
    chart = Chart(f"u(x) of {view.name}", slot_axis(view.table["wafer"].to_list()), y)
    slots = np.arange(len(view), dtype=float)
    is_over = view.u > view.threshold
    chart.dots(slots[~is_over], view.u[~is_over], "plain large", "within the threshold")
    chart.dots(slots[is_over], view.u[is_over], "flagged", "uncertain")
    _draw_limit(chart, view.threshold, "threshold", ".3g", "rule")
    return chart


def _draw_limit(chart: Chart, limits: Floats, label: str, number_format: str, style: str) -> None:
    """One line across the lot, or a dash per wafer where the limit differs."""
    if np.isfinite(limits).all() and np.ptp(limits) == 0:
        chart.level(limits[0], f"{label} {limits[0]:{number_format}}", style)
    else:
        limits = np.where(np.isfinite(limits), limits, np.nan)
        chart.spans(np.arange(len(limits)), limits, limits, "limit", label)


def _lowest(by_site: Floats) -> Floats:
    return np.asarray(np.fmin.reduce(by_site, axis=1))


def _highest(by_site: Floats) -> Floats:
    return np.asarray(np.fmax.reduce(by_site, axis=1))
