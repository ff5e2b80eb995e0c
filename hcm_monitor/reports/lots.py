"""The report's flagged lots: what to do with each, and for the worst of them, the evidence."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor.reports.chart import Chart, number_axis, slot_axis
from hcm_monitor.reports.excerpt import Excerpt
from hcm_monitor.reports.explanations import IN_RANGE, commonest_hints, explain, worst_wafer
from hcm_monitor.reports.wafer_map import WaferMap, wafer_maps
from hcm_monitor.scoring.verdicts import HOLD_RISK, is_open, is_surely_out
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.table.columns import OUT_AS_MEASURED, each_measurement
from hcm_monitor.table.limits import sites_by_zone
from hcm_monitor.table.reasons import Reason, has_label, has_reason, in_words, measurement_of, worst_first
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import listed

_MOST_SUGGESTED = 3  # wafers of a lot
_MOST_PICKS = 6  # of those that are on the list to measure
_MOST_CHARTS = 6
_MOST_EXPLAINED = 8


def flagged_lots(run: Excerpt) -> list["FlaggedLot"]:
    """List the worst flagged lots, the first of them in detail."""
    # Many measurements take the room, in a page that must stay small.
    most_detailed = min(max(80 // len(run.profile.measurements), 8), 20)
    slots = run.wafers.select(
        pl.col("lot", "wafer", "status", "reasons", "severity", "updated", "note", OUT_AS_MEASURED),
        pl.col("unusual_inputs", "raises_u"),
        is_flagged=pl.col("reasons").list.len() > 0,
        is_measured=pl.any_horizontal(columns.is_measured for columns in each_measurement(run.profile)),
        is_measured_out=pl.col(OUT_AS_MEASURED).list.len() > 0,
        is_surely_out=is_surely_out(run.profile),
        is_shifted=has_reason(Reason.SHIFTED),
        is_open=is_open(run.profile),  # whether a measurement could still settle one of its flags
    )
    lots = []
    for place, line in enumerate(run.flagged_lots.iter_rows(named=True)):
        own = slots.filter(slots["lot"].eq_missing(line["lot"]))
        lots.append(FlaggedLot(run, line, own, is_detailed=place < most_detailed))
    return lots


class FlaggedLot:
    """`line` is the lot's row of lots.parquet, and `slots` has its worst wafers of this run."""

    def __init__(self, run: Excerpt, line: dict[str, Any], slots: pl.DataFrame, is_detailed: bool) -> None:
        self.run = run
        self.line = line
        self.slots = slots
        self.flagged = slots.filter(slots["is_flagged"])
        self.wafers_in_run = run.wafers_in_run[line["lot"]]
        lacks_flags = self.flagged.height < line["flagged_wafers"] + line["unscored_wafers"]
        self.is_flagged_earlier = lacks_flags and line["wafers"] > self.wafers_in_run
        self.unusual = commonest_hints(self.flagged["unusual_inputs"], run.profile)
        self.chosen = [] if run.chosen is None else run.chosen.filter(lot=line["lot"])["wafer"].to_list()
        self.detail: LotDetail | None = None
        if is_detailed and slots.height:
            self.detail = LotDetail(self, preferred=self._first_in_advice())
        self.advice = self._advice()

    def _advice(self) -> str:
        action = self.line["action"]
        steps = []
        if action == "hold":
            steps.append(f"Hold the lot{self._why_held()}.")
        elif action == "review" and self.flagged.height:
            steps.append(f"Review {_named(self._wafers('is_flagged'))}, already measured.")

        if self.chosen:
            verb = "On the list to measure:" if action == "review" else "Measure"
            steps.append(f"{verb} {_named(self._lead_first(self.chosen), _MOST_PICKS)}.")
        elif still_open := self._wafers("is_open"):
            condition = "" if self.run.chosen is None else " if capacity allows"
            if self.run.summary.sampling and not self.run.summary.sampling.did_not_fit:
                condition = " to settle it now; the escape target does not need that yet"
            steps.append(f"Measure {_named(still_open[:_MOST_SUGGESTED])}{condition}.")

        if "unscored" in self.flagged["status"].to_list():
            steps.append("Check its logs.")
        return " ".join(steps)

    @property
    def hint(self) -> str:
        """The one hint that fits on the lot's line."""
        note = next(filter(None, self.flagged["note"]), "")
        if not self.unusual:
            return note
        first = self.unusual[0]
        if note and not note.startswith(first.input):  # the note is about something else, and comes first
            return note
        if first.remark == IN_RANGE:
            return f"{listed([hint.input for hint in self.unusual])}: at odds with other inputs"
        return f"{first.input} at {first.value}, usually {first.usual}"

    def _first_in_advice(self) -> list[str]:
        if self.line["action"] == "review" or self._wafers("is_surely_out"):
            return self._wafers("is_measured_out") or self._wafers("is_surely_out")
        return self.chosen or self._wafers("is_open")

    def _why_held(self) -> str:
        """Give the cause, or nothing if the wafers that hold the lot are in an earlier report."""
        if measured := self._wafers("is_measured_out"):
            return f": {_named(measured)} measured out of spec"
        if predicted := self._wafers("is_surely_out"):
            return f": {_named(predicted)} predicted out of spec, at a risk of {HOLD_RISK:.0%} or more"
        return ": it ran during a shift" if self._wafers("is_shifted") else ""

    def _wafers(self, condition: str) -> list[str]:
        """Name the flagged wafers for which a column is true: the lead wafer, and then the worst."""
        wafers = self.flagged["wafer", "severity"].filter(self.flagged[condition])
        by_severity = wafers.sort("severity", descending=True, maintain_order=True)
        return self._lead_first(by_severity["wafer"].to_list())

    def _lead_first(self, wafers: list[str]) -> list[str]:
        lead = self.detail.lead if self.detail else None
        return sorted(wafers, key=lambda wafer: wafer != lead)


def _named(wafers: list[str], most: int = _MOST_SUGGESTED) -> str:
    return f"{'wafers' if len(wafers) > 1 else 'wafer'} {listed(wafers, most)}"


@dataclass(frozen=True)
class Explanation:
    title: str
    wafers: int = 0  # of those shown
    text: str = ""


class LotDetail:
    """The text, the maps and the advice all begin with one `lead` wafer: if possible, one of `preferred`."""

    def __init__(self, lot: FlaggedLot, preferred: list[str]) -> None:
        self.wafers = lot.run.wafers.filter(lot.run.wafers["lot"] == lot.line["lot"])
        self.calibration = lot.run.calibration
        profile = lot.run.profile
        out_as_measured = lot.line[OUT_AS_MEASURED]
        reasons = worst_first(lot.line["reasons"], out_as_measured)
        self.raising_u = commonest_hints(lot.flagged["raises_u"], profile)
        self.lead = self._lead_wafer(reasons, preferred)
        self.explanations: list[Explanation] = []
        for label in reasons[:_MOST_EXPLAINED]:
            self.explanations += self._explained(label) or [Explanation(in_words(label, out_as_measured))]
        self.more_reasons = [in_words(label, out_as_measured) for label in reasons[_MOST_EXPLAINED:]]

        flagged_first = dict.fromkeys([*map(measurement_of, reasons), *profile.measurements])
        names = [name for name in flagged_first if name in profile.measurements]
        charts = []
        for name in names[:_MOST_CHARTS]:
            is_uncertain = Reason.UNCERTAIN.label(name) in reasons
            charts += _slot_charts(MeasurementView(self.wafers, profile, name), is_uncertain)
        self.charts = charts[:_MOST_CHARTS]
        self.has_more_charts = max(len(charts), len(names)) > _MOST_CHARTS
        self.mapped, self.maps = self._maps(names)
        self.worst_sites = []
        for name, sites in lot.run.worst_sites.items():
            if (own := sites.filter(lot=lot.line["lot"])).height:
                self.worst_sites.append(lot.run.worst_site_map(name, name, own))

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
