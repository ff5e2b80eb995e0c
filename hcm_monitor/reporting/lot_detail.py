"""The evidence for one flagged lot: each reason explained, charts by slot, and a wafer map."""

from dataclasses import dataclass

import polars as pl

from hcm_monitor.reporting import slots
from hcm_monitor.reporting.chart import Chart
from hcm_monitor.reporting.excerpt import Excerpt
from hcm_monitor.reporting.explanations import explain
from hcm_monitor.reporting.wafer_map import WaferMap, wafer_maps
from hcm_monitor.table.columns import OUT_AS_MEASURED, columns_of
from hcm_monitor.table.reasons import Reason, has_label, in_words, measurement_of, worst_first
from hcm_monitor.table.views import MeasurementView

_MOST_CHARTS = 6
_MOST_EXPLAINED = 8


@dataclass(frozen=True)
class Explanation:
    title: str
    wafers: int  # of those shown
    text: str


@dataclass(frozen=True, kw_only=True)
class MappedWafer:
    wafer: str
    measurement: str
    unit: str
    maps: list[WaferMap]


@dataclass(frozen=True, kw_only=True)
class LotDetail:
    explanations: list[Explanation]
    more_reasons: list[str]
    charts: list[Chart]
    has_more_charts: bool
    mapped: MappedWafer | None


def lot_detail(run: Excerpt, lot: str, reasons: list[str], out_as_measured: list[str]) -> LotDetail:
    wafers = run.wafers.filter(run.wafers["lot"] == lot)
    reasons = worst_first(reasons, out_as_measured)
    flagged_names = [measurement_of(label) for label in reasons]
    flagged_names = [name for name in flagged_names if name in run.profile.measurements]
    names = list(dict.fromkeys([*flagged_names, *run.profile.measurements]))
    charts = []
    for name in names[:_MOST_CHARTS]:
        is_uncertain = Reason.UNCERTAIN.label(name) in reasons
        charts += slots.charts(MeasurementView(wafers, run.profile, name), is_uncertain)
    explanations = []
    for label in reasons[:_MOST_EXPLAINED]:
        explanations += _explanations(run, wafers, label) or [
            Explanation(in_words(label, out_as_measured), 0, "")
        ]
    return LotDetail(
        explanations=explanations,
        more_reasons=[in_words(label, out_as_measured) for label in reasons[_MOST_EXPLAINED:]],
        charts=charts[:_MOST_CHARTS],
        has_more_charts=max(len(charts), len(names)) > _MOST_CHARTS,
        mapped=_mapped_wafer(run, wafers, names),
    )


def _explanations(run: Excerpt, wafers: pl.DataFrame, label: str) -> list[Explanation]:
    """Wafers that were measured out of spec are told apart from those that are predicted so."""
    wafers = wafers.filter(has_label(label))
    titles = pl.Series([in_words(label, out) for out in wafers[OUT_AS_MEASURED].to_list()], dtype=pl.String)
    found = []
    for title in titles.unique().sort():
        own = wafers.filter(titles == title)
        found.append(Explanation(title, own.height, explain(label, own, run)))
    return found


def _mapped_wafer(run: Excerpt, wafers: pl.DataFrame, names: list[str]) -> MappedWafer | None:
    """Of the first measurement that has coordinates, on the flagged wafer that shows most."""
    for name in names:
        measurement = run.profile.measurements[name]
        if not measurement.sites:
            continue
        shows_most = [
            pl.any_horizontal(has_label(reason.label(name)) for reason in Reason),
            pl.col("status") == "flagged",
            pl.col(columns_of(run.profile, name).error).fill_null(-1),
            pl.col("severity"),
        ]
        wafer = wafers.sort(shows_most, descending=True, maintain_order=True).head(1)
        maps = wafer_maps(MeasurementView(wafer, run.profile, name), run.noise(name))
        if maps:
            return MappedWafer(wafer=wafer["wafer"][0], measurement=name, unit=measurement.unit, maps=maps)
    return None
