"""The evidence for one flagged lot: each reason explained, charts by slot, and a wafer map."""

from dataclasses import dataclass

import polars as pl

from hcm_monitor.reporting import slots
from hcm_monitor.reporting.chart import Chart
from hcm_monitor.reporting.excerpt import Excerpt
from hcm_monitor.reporting.explanations import explain, worst_wafer
from hcm_monitor.reporting.wafer_map import WaferMap, wafer_maps
from hcm_monitor.table.columns import OUT_AS_MEASURED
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
    lead: str  # the wafer that the text, the map and the advice all begin with
    explanations: list[Explanation]
    more_reasons: list[str]
    charts: list[Chart]
    has_more_charts: bool
    mapped: MappedWafer | None


def lot_detail(
    run: Excerpt, lot: str, reasons: list[str], out_as_measured: list[str], named: list[str]
) -> LotDetail:
    """`named` has the wafers with which the lot's advice may begin."""
    wafers = run.wafers.filter(run.wafers["lot"] == lot)
    reasons = worst_first(reasons, out_as_measured)
    flagged_names = [measurement_of(label) for label in reasons]
    flagged_names = [name for name in flagged_names if name in run.profile.measurements]
    names = list(dict.fromkeys([*flagged_names, *run.profile.measurements]))
    charts = []
    for name in names[:_MOST_CHARTS]:
        is_uncertain = Reason.UNCERTAIN.label(name) in reasons
        charts += slots.charts(MeasurementView(wafers, run.profile, name), is_uncertain)
    lead = _lead_wafer(run, wafers, reasons, named)
    explanations = []
    for label in reasons[:_MOST_EXPLAINED]:
        explanations += _explanations(run, wafers, label, lead) or [
            Explanation(in_words(label, out_as_measured), 0, "")
        ]
    return LotDetail(
        lead=lead,
        explanations=explanations,
        more_reasons=[in_words(label, out_as_measured) for label in reasons[_MOST_EXPLAINED:]],
        charts=charts[:_MOST_CHARTS],
        has_more_charts=max(len(charts), len(names)) > _MOST_CHARTS,
        mapped=_mapped_wafer(run, wafers.filter(pl.col("wafer").eq_missing(lead)).head(1), names),
    )


def _by_title(wafers: pl.DataFrame, label: str) -> dict[str, pl.DataFrame]:
    """The wafers with a reason. Those measured out of spec come first, apart from those predicted so."""
    wafers = wafers.filter(has_label(label))
    titles = pl.Series([in_words(label, out) for out in wafers[OUT_AS_MEASURED].to_list()], dtype=pl.String)
    return {title: wafers.filter(titles == title) for title in titles.unique().sort()}


def _lead_wafer(run: Excerpt, wafers: pl.DataFrame, reasons: list[str], named: list[str]) -> str:
    """The worst wafer of the worst reason; if possible, of those `named`."""
    for candidates in (wafers.filter(pl.col("wafer").is_in(named)), wafers):
        for label in reasons:
            if own := list(_by_title(candidates, label).values()):
                return str(own[0]["wafer"][worst_wafer(label, own[0], run)])
    return str(wafers["wafer"][0])


def _explanations(run: Excerpt, wafers: pl.DataFrame, label: str, lead: str) -> list[Explanation]:
    found = []
    for title, own in _by_title(wafers, label).items():
        example = own["wafer"].index_of(lead)
        example = worst_wafer(label, own, run) if example is None else example
        example_first = own.sort(pl.int_range(pl.len()) != example, maintain_order=True)
        found.append(Explanation(title, own.height, explain(label, example_first, run)))
    return found


def _mapped_wafer(run: Excerpt, wafer: pl.DataFrame, names: list[str]) -> MappedWafer | None:
    """Of the first measurement that has coordinates."""
    for name in names if wafer.height else []:
        if maps := wafer_maps(MeasurementView(wafer, run.profile, name), run.noise(name)):
            unit = run.profile.measurements[name].unit
            return MappedWafer(wafer=wafer["wafer"][0], measurement=name, unit=unit, maps=maps)
    return None
