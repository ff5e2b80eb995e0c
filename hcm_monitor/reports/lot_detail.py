"""The evidence for one flagged lot: each reason explained, charts by slot, and wafer maps."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.reports.chart import Chart, number_axis, slot_axis
from hcm_monitor.reports.explanations import explain, worst_wafer
from hcm_monitor.reports.wafer_map import WaferMap, wafer_maps
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.table.columns import OUT_AS_MEASURED
from hcm_monitor.table.limits import sites_by_zone
from hcm_monitor.table.reasons import Reason, has_label, in_words, measurement_of, worst_first
from hcm_monitor.table.views import MeasurementView

_MOST_CHARTS = 6
_MOST_EXPLAINED = 8


@dataclass(frozen=True)
class Explanation:
    title: str
    wafers: int = 0  # of those shown
    text: str = ""


class LotDetail:
    """The text, the maps and the advice all begin with one `lead` wafer: if possible, one of `preferred`."""

    def __init__(
        self,
        wafers: pl.DataFrame,
        calibration: Calibration,
        *,
        reasons: list[str],
        out_as_measured: list[str],
        preferred: list[str],
    ) -> None:
        self.wafers = wafers
        self.calibration = calibration
        reasons = worst_first(reasons, out_as_measured)
        self.lead = self._lead_wafer(reasons, preferred)
        self.explanations: list[Explanation] = []
        for label in reasons[:_MOST_EXPLAINED]:
            self.explanations += self._explained(label) or [Explanation(in_words(label, out_as_measured))]
        self.more_reasons = [in_words(label, out_as_measured) for label in reasons[_MOST_EXPLAINED:]]

        profile = calibration.profile
        flagged_first = dict.fromkeys([*map(measurement_of, reasons), *profile.measurements])
        names = [name for name in flagged_first if name in profile.measurements]
        charts = []
        for name in names[:_MOST_CHARTS]:
            is_uncertain = Reason.UNCERTAIN.label(name) in reasons
            charts += _slot_charts(MeasurementView(wafers, profile, name), is_uncertain)
        self.charts = charts[:_MOST_CHARTS]
        self.has_more_charts = max(len(charts), len(names)) > _MOST_CHARTS
        self.mapped, self.maps = self._maps(names)

    def _lead_wafer(self, reasons: list[str], preferred: list[str]) -> str:
        """Find the worst wafer of the worst reason."""
        for candidates in (self.wafers.filter(pl.col("wafer").is_in(preferred)), self.wafers):
            for label in reasons:
                for wafers in _by_title(candidates, label).values():
                    return str(wafers["wafer"][worst_wafer(label, wafers, self.calibration)])
        return str(self.wafers["wafer"][0])

    def _explained(self, label: str) -> list[Explanation]:
        found = []
        for title, wafers in _by_title(self.wafers, label).items():
            example = wafers["wafer"].index_of(self.lead)
            if example is None:
                example = worst_wafer(label, wafers, self.calibration)
            example_first = wafers.sort(pl.int_range(pl.len()) != example, maintain_order=True)
            found.append(Explanation(title, wafers.height, explain(label, example_first, self.calibration)))
        return found

    def _maps(self, names: list[str]) -> tuple[str, list[WaferMap]]:
        """Map the lead wafer in the first measurement that has coordinates. Give that one's title too."""
        wafer = self.wafers.filter(pl.col("wafer") == self.lead).head(1)
        for name in names if wafer.height else []:
            view = MeasurementView(wafer, self.calibration.profile, name)
            if maps := wafer_maps(view, self.calibration.measurements[name].quality.error):
                return f"{name} ({view.settings.unit})" if view.settings.unit else name, maps
        return "", []


def _by_title(wafers: pl.DataFrame, label: str) -> dict[str, pl.DataFrame]:
    """Find the wafers with a reason. Those measured out of spec come first, apart from those predicted so."""
    wafers = wafers.filter(has_label(label))
    titles = pl.Series([in_words(label, out) for out in wafers[OUT_AS_MEASURED].to_list()], dtype=pl.String)
    return {title: wafers.filter(titles == title) for title in titles.unique().sort()}


def _slot_charts(view: MeasurementView, is_uncertain: bool) -> list[Chart]:
    """Chart the values against the spec; and u, if that raised a flag or is all that there is to draw."""
    has_values = not np.isnan(view.best_known).all()
    has_u = not np.isnan(view.u).all()
    charts = []
    if has_values:
        charts += [_against_spec(view, zone, sites) for zone, sites in sites_by_zone(view.settings).items()]
    if is_uncertain or (has_u and not has_values):
        charts.append(_against_threshold(view))
    return charts


def _against_spec(view: MeasurementView, zone: str, sites: Bools) -> Chart:
    def lowest(by_site: Floats) -> Floats:
        return np.asarray(np.fmin.reduce(by_site[:, sites], axis=1))

    def highest(by_site: Floats) -> Floats:
        return np.asarray(np.fmax.reduce(by_site[:, sites], axis=1))

    title = f"{view.name} ({zone})" if zone else view.name
    if sites.sum() > 1:
        title += ", lowest to highest site"
    lower_spec, upper_spec = (ends[:, sites.argmax()] for ends in view.spec_at_every_site)
    shown = [values[:, sites] for values in (view.lower, view.upper, view.measured)]
    y = number_axis(*shown, lower_spec, upper_spec, unit=view.settings.unit)
    chart = Chart(title, slot_axis(view.table["wafer"].to_list()), y)
    slots = np.arange(len(view), dtype=float)
    interval = f"{view.profile.calibration.coverage:.0%} interval"
    chart.spans(slots, lowest(view.lower), highest(view.upper), "interval", interval)
    chart.spans(slots, lowest(view.predicted), highest(view.predicted), "predicted", "predicted")
    measured_ends = np.concatenate([lowest(view.measured), highest(view.measured)])
    chart.dots(np.tile(slots, 2), measured_ends, "measured", "measured")
    _draw_limit(chart, lower_spec, "lower spec", ".10g", "spec")
    _draw_limit(chart, upper_spec, "upper spec", ".10g", "spec")
    return chart


def _against_threshold(view: MeasurementView) -> Chart:
    y = number_axis(0, view.u, view.threshold, unit=view.settings.unit)
    chart = Chart(f"u(x) of {view.name}", slot_axis(view.table["wafer"].to_list()), y)
    slots = np.arange(len(view), dtype=float)
    is_over = view.u > view.threshold
    chart.dots(slots[~is_over], view.u[~is_over], "plain large", "within the threshold")
    chart.dots(slots[is_over], view.u[is_over], "flagged", "uncertain")
    _draw_limit(chart, view.threshold, "threshold", ".3g", "rule")
    return chart


def _draw_limit(chart: Chart, limits: Floats, label: str, number_format: str, style: str) -> None:
    """Draw one line across the lot, or a dash for each wafer where the limit differs."""
    if np.isfinite(limits).all() and np.ptp(limits) == 0:
        chart.level(limits[0], f"{label} {limits[0]:{number_format}}", style)
    else:
        limits = np.where(np.isfinite(limits), limits, np.nan)
        chart.spans(np.arange(len(limits)), limits, limits, "limit", label)
