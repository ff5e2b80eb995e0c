"""The evidence for one flagged lot: each reason explained, charts by slot, and a wafer map.

Why a lot was flagged, in words and in the measurement's units. The example is a view of one wafer.

One measurement over the wafers of one lot, charted by slot.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from hcm_monitor.calibration.risk import site_surprise
from hcm_monitor.reports import display as against_spec
from hcm_monitor.reports.chart import Chart, number_axis, slot_axis
from hcm_monitor.reports.display import rounded
from hcm_monitor.reports.excerpt import Excerpt
from hcm_monitor.reports.wafer_map import WaferMap, wafer_maps
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.table.columns import OUT_AS_MEASURED, columns_of
from hcm_monitor.table.limits import sites_by_zone
from hcm_monitor.table.reasons import Reason, has_label, in_words, measurement_of, reason_of, worst_first
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount, listed

_WIDENED = 1.25  # from here on, the tracker is a cause worth naming


def worst_wafer(label: str, wafers: pl.DataFrame, run: Excerpt) -> int:
    """The row of the wafer that shows a reason best, of some that all have it."""
    name = measurement_of(label)
    badness = wafers["novelty" if reason_of(label) is Reason.UNFAMILIAR else "severity"].to_numpy()
    if name in run.profile.measurements:
        view = MeasurementView(wafers, run.profile, name)
        match reason_of(label):
            case Reason.OUT_OF_SPEC | Reason.NEAR_SPEC:
                badness = against_spec.badness(_as_judged(view))
            case Reason.MISPREDICTED:
                far_site = run.summary.calibration.measurements[name].far_site
                badness = np.fmax(site_surprise(view, far_site).max(1), view.error / view.max_error)
            case Reason.UNCERTAIN:
                badness = view.u / view.threshold
    return int(np.nan_to_num(badness, nan=-np.inf).argmax())


def explain(label: str, wafers: pl.DataFrame, run: Excerpt) -> str:
    """By the first of `wafers`, which all have this reason. One with no case here just names them."""
    name = measurement_of(label)
    if name and name not in run.profile.measurements:
        return "An earlier model raised this, and the present one does not have that measurement."
    first = MeasurementView(wafers.head(1), run.profile, name)
    names = listed(wafers["wafer"].to_list())
    match reason_of(label):
        case Reason.OUT_OF_SPEC:
            return against_spec.out_of_spec(_as_judged(first), run.noise(name))
        case Reason.NEAR_SPEC:
            return against_spec.near_spec(_as_judged(first), run.noise(name))
        case Reason.MISPREDICTED:
            return _mispredicted(first, run.noise(name), run.summary.calibration.measurements[name].far_site)
        case Reason.SHIFTED:
            return "They have no result yet, and ran after the last good measurement: see the incident."
        case Reason.SUSPECT_READING:
            return f"{names}: read on a gauge that has shifted or is stuck. Measure again on another."
        case Reason.FOLLOWS_BAD_LOT:
            return (
                "The results of an earlier lot on this tool were far from their predictions, and no later "
                "lot has been measured fine. Measuring this one will show whether the tool has moved."
            )
        case Reason.UNCERTAIN:
            return _uncertain(first)
        case Reason.UNFAMILIAR:
            return _unfamiliar(wafers, run.summary.calibration.novelty_limit)
    notes = _notes(wafers)
    return f"{names}: {notes}." if notes else f"{names}."


def _as_judged(view: MeasurementView) -> MeasurementView:
    """A wafer that has all its sites, and is only predicted to fail, was read on a gauge that has shifted."""
    if view.kind.is_class:
        return view
    is_found_out = view.table[OUT_AS_MEASURED].list.contains(view.name).to_numpy()
    is_suspect = pl.Series(~is_found_out & (view.is_out_as_measured | ~np.isnan(view.measured).any(1)))
    names = [view.name, *view.profile.sources(view.name)]
    columns = [column for name in names for column in columns_of(view.profile, name).measured]
    return replace(
        view, table=view.table.with_columns(view.table[each].set(is_suspect, None) for each in columns)
    )


def _mispredicted(view: MeasurementView, noise: float, far_site: float) -> str:
    surprise = site_surprise(view, far_site)
    is_told_by_error = len(view.sites) == 1 and view.error[0] > view.max_error[0]
    if surprise.max() > 1 and not is_told_by_error:
        return _far_site(view, surprise, noise)
    wafer = view.table["wafer"][0]
    unit = view.settings.unit
    if view.kind.is_class:
        return f"Wafer {wafer} was {view.measured_class[0]}, and {view.predicted_class[0]} was predicted."
    if view.error[0] <= view.max_error[0]:
        return _jump(view)
    if len(view.sites) > 1:
        what = f"is off by {amount(view.error[0], unit)}, RMS over its sites"
    else:
        predicted = rounded(float(view.predicted[0, 0]), noise, unit)
        measured = rounded(float(view.measured[0, 0]), noise, unit)
        what = f"measured {measured} against a predicted {predicted}"
    return f"Wafer {wafer} {what}. An error over {amount(view.max_error[0], unit)} is a surprise."


def _jump(view: MeasurementView) -> str:
    """These wafers are near their predictions only because each has moved the others'."""
    shift = float(view.shift[0])
    size = amount(abs(shift), view.settings.unit)
    side = "above" if shift > 0 else "below"
    over_sites = " in the mean of their sites" if len(view.sites) > 1 else ""
    return (
        f"Measurements show a change that begins in this lot, and that no input explains. "
        f"Wafer {view.table['wafer'][0]} is now predicted {size} {side} what its logs suggest{over_sites}."
    )


def _far_site(view: MeasurementView, surprise: Floats, noise: float) -> str:
    site = int(surprise.argmax())
    unit = view.settings.unit
    text = f"Wafer {view.table['wafer'][0]} measured {rounded(view.measured[0, site], noise, unit)}"
    if len(view.sites) > 1:
        text += f" at {view.sites[site]}"
    interval = f"{rounded(view.lower[0, site], noise)} to {rounded(view.upper[0, site], noise, unit)}"
    text += f", far outside its interval of {interval}."
    far_sites = int((surprise[0] > 1).sum())
    if far_sites > 1:
        text += f" {far_sites} of its {len(view.sites)} sites are far outside theirs."
    return text


def _uncertain(view: MeasurementView) -> str:
    u = amount(view.u[0], view.settings.unit)
    threshold = amount(view.threshold[0], view.settings.unit)
    text = f"Wafer {view.table['wafer'][0]} has u(x) of {u}. The threshold is {threshold}."
    if view.widen[0] > _WIDENED:
        text += (
            f" Nearby measurements make its interval {view.widen[0]:.1f} times as wide as its logs suggest."
        )
    if view.kind.is_class:
        text += f" Its predicted class is {view.predicted_class[0]}."
    return text


def _unfamiliar(wafers: pl.DataFrame, limit: float) -> str:
    notes = _notes(wafers)
    text = f"{notes}. " if notes else ""
    novelty = wafers["novelty"][0]
    if novelty > limit:
        text += (
            f"Wafer {wafers['wafer'][0]} has a novelty of {amount(novelty)}. The limit is {amount(limit)}."
        )
    return text


def _notes(wafers: pl.DataFrame) -> str:
    return listed([note for note, _ in Counter(wafers["note"].drop_nulls()).most_common()], 2)


def _slot_charts(view: MeasurementView, is_uncertain: bool) -> list[Chart]:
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
        charts += _slot_charts(MeasurementView(wafers, run.profile, name), is_uncertain)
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
