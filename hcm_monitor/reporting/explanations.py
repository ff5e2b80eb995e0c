"""Why a lot was flagged, in words and in the measurement's units. The example is a view of one wafer."""

from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl

from hcm_monitor.calibration.far_sites import site_surprise
from hcm_monitor.method import Floats
from hcm_monitor.reporting import against_spec
from hcm_monitor.reporting.display import rounded
from hcm_monitor.reporting.excerpt import Excerpt
from hcm_monitor.table.columns import OUT_AS_MEASURED, columns_of
from hcm_monitor.table.reasons import Reason, measurement_of, reason_of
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
