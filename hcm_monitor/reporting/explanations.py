"""Why a lot was flagged, in words and in the measurement's units."""

from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl

from hcm_monitor.calibration.far_sites import site_surprise
from hcm_monitor.method import Floats
from hcm_monitor.reporting import against_spec
from hcm_monitor.reporting.display import listed, rounded
from hcm_monitor.reporting.excerpt import Excerpt
from hcm_monitor.table.columns import OUT_AS_MEASURED, columns_of
from hcm_monitor.table.reasons import Reason, measurement_of, reason_of
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount

_WIDENED = 1.25  # from here on, the tracker is a cause worth naming


def explain(label: str, wafers: pl.DataFrame, run: Excerpt) -> str:
    """By the worst of `wafers`, which all have this reason. One with no case here just names them."""
    name = measurement_of(label)
    if name and name not in run.profile.measurements:
        return "An earlier model raised this, and the present one does not have that measurement."
    view = MeasurementView(wafers, run.profile, name)
    if reason_of(label) in (Reason.OUT_OF_SPEC, Reason.NEAR_SPEC):
        view = _as_judged(view)
    match reason_of(label):
        case Reason.OUT_OF_SPEC:
            return against_spec.out_of_spec(view, run.noise(name))
        case Reason.NEAR_SPEC:
            return against_spec.near_spec(view, run.noise(name))
        case Reason.MISPREDICTED:
            return _mispredicted(view, run.noise(name), run.summary.calibration.measurements[name].far_site)
        case Reason.SHIFTED:
            return "They have no result yet, and ran after the last good measurement: see the incident."
        case Reason.SUSPECT_READING:
            names = listed(wafers["wafer"].to_list())
            return f"{names}: out of spec by a gauge that has shifted. Measure again on another."
        case Reason.UNCERTAIN:
            return _uncertain(view)
        case Reason.UNFAMILIAR:
            return _unfamiliar(wafers, run.summary.calibration.novelty_limit)
    names = listed(wafers["wafer"].to_list())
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
    row = _highest(view.error)
    is_told_by_error = len(view.sites) == 1 and view.error[row] > view.max_error[row]
    if surprise.max() > 1 and not is_told_by_error:
        return _far_site(view, surprise, noise)
    wafer = view.table["wafer"][row]
    unit = view.settings.unit
    if view.kind.is_class:
        return f"Wafer {wafer} was {view.measured_class[row]}, and {view.predicted_class[row]} was predicted."
    if view.error[row] <= view.max_error[row]:
        return _jump(view)
    if len(view.sites) > 1:
        what = f"is off by {amount(view.error[row], unit)}, RMS over its sites"
    else:
        predicted = rounded(float(view.predicted[row, 0]), noise, unit)
        measured = rounded(float(view.measured[row, 0]), noise, unit)
        what = f"measured {measured} against a predicted {predicted}"
    return f"Wafer {wafer} {what}. An error over {amount(view.max_error[row], unit)} is a surprise."


def _jump(view: MeasurementView) -> str:
    """These wafers are near their predictions only because each has moved the others'."""
    shift = float(view.shift.mean())
    size = amount(abs(shift), view.settings.unit)
    side = "above" if shift > 0 else "below"
    over_sites = " in the mean of their sites" if len(view.sites) > 1 else ""
    return (
        f"Measurements show a change that begins in this lot, and that no input explains. "
        f"Its wafers are now predicted {size} {side} what their logs suggest{over_sites}."
    )


def _far_site(view: MeasurementView, surprise: Floats, noise: float) -> str:
    row, site = divmod(int(surprise.argmax()), len(view.sites))
    unit = view.settings.unit
    text = f"Wafer {view.table['wafer'][row]} measured {rounded(view.measured[row, site], noise, unit)}"
    if len(view.sites) > 1:
        text += f" at {view.sites[site]}"
    interval = f"{rounded(view.lower[row, site], noise)} to {rounded(view.upper[row, site], noise, unit)}"
    text += f", far outside its interval of {interval}."
    far_sites = int((surprise[row] > 1).sum())
    if far_sites > 1:
        text += f" {far_sites} of its {len(view.sites)} sites are far outside theirs."
    return text


def _uncertain(view: MeasurementView) -> str:
    row = _highest(view.u / view.threshold)
    u = amount(view.u[row], view.settings.unit)
    threshold = amount(view.threshold[row], view.settings.unit)
    text = f"Wafer {view.table['wafer'][row]} has u(x) of {u}. The threshold is {threshold}."
    if view.widen[row] > _WIDENED:
        text += (
            f" Nearby measurements make its interval {view.widen[row]:.1f} times as wide as its logs suggest."
        )
    if view.kind.is_class:
        text += f" Its predicted class is {view.predicted_class[row]}."
    return text


def _unfamiliar(wafers: pl.DataFrame, limit: float) -> str:
    notes = _notes(wafers)
    text = f"{notes}. " if notes else ""
    row = _highest(wafers["novelty"].to_numpy())
    novelty = wafers["novelty"][row]
    if novelty > limit:
        text += (
            f"Wafer {wafers['wafer'][row]} has a novelty of {amount(novelty)}. The limit is {amount(limit)}."
        )
    return text


def _notes(wafers: pl.DataFrame) -> str:
    return listed([note for note, _ in Counter(wafers["note"].drop_nulls()).most_common()], 2)


def _highest(values: Floats) -> int:
    return int(np.nan_to_num(values, nan=-np.inf).argmax())
