"""Why a lot was flagged, in words: each reason with one wafer as its example, and hints at inputs."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NotRequired, TypedDict

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration, site_surprise
from hcm_monitor.profile import Profile
from hcm_monitor.readers.names import unit_of_input
from hcm_monitor.reports.display import rounded, spec_between
from hcm_monitor.stats import Floats
from hcm_monitor.table.columns import OUT_AS_MEASURED, columns_of
from hcm_monitor.table.limits import sites_by_zone
from hcm_monitor.table.quality import defined
from hcm_monitor.table.reasons import Reason, measurement_of, reason_of
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount, chance, listed

IN_RANGE = "in range, but at odds with other inputs"
_MOST_HINTS = 3
_WIDENED = 1.25  # from here on, the tracker is a cause worth naming


def worst_wafer(label: str, wafers: pl.DataFrame, calibration: Calibration) -> int:
    """Find the row of the wafer that shows a reason best, among some that all have it."""
    name = measurement_of(label)
    badness = wafers["novelty" if reason_of(label) is Reason.UNFAMILIAR else "severity"].to_numpy()
    if name in calibration.measurements:
        view = MeasurementView(wafers, calibration.profile, name)
        match reason_of(label):
            case Reason.OUT_OF_SPEC | Reason.NEAR_SPEC:
                badness = _against_spec(_without_suspect_readings(view))
            case Reason.MISPREDICTED:
                surprise = site_surprise(view, calibration.measurements[name].far_site)
                badness = np.fmax(surprise.max(1), view.error / view.max_error)
            case Reason.UNCERTAIN:
                badness = view.u / view.threshold
    return int(np.nan_to_num(badness, nan=-np.inf).argmax())


def explain(label: str, wafers: pl.DataFrame, calibration: Calibration) -> str:
    """Explain a reason by the first of `wafers`, which all have it. One with no case here just names them."""
    name = measurement_of(label)
    if name and name not in calibration.measurements:
        return "An earlier model raised this, and the present one does not have that measurement."
    first = MeasurementView(wafers.head(1), calibration.profile, name)
    names = listed(wafers["wafer"].to_list())
    notes = listed([note for note, _ in Counter(wafers["note"].drop_nulls()).most_common()], 2)
    match reason := reason_of(label):
        case Reason.OUT_OF_SPEC | Reason.NEAR_SPEC:
            return _Example(_without_suspect_readings(first), calibration).against_spec(reason)
        case Reason.MISPREDICTED:
            return _Example(first, calibration).mispredicted()
        case Reason.UNCERTAIN:
            return _Example(first, calibration).uncertain()
        case Reason.SHIFTED:
            return "They have no result yet, and ran after the last good measurement: see the incident."
        case Reason.SUSPECT_READING:
            return f"{names}: read on a gauge that has shifted or is stuck. Measure again on another."
        case Reason.FOLLOWS_BAD_LOT:
            return (
                "The results of an earlier lot on this tool were far from their predictions, and no later "
                "lot has been measured fine. Measuring this one will show whether the tool has moved."
            )
        case Reason.UNFAMILIAR:
            text = f"{notes}. " if notes else ""
            wafer, novelty = wafers.select("wafer", "novelty").row(0)
            if novelty > (limit := calibration.novelty_limit):
                text += f"Wafer {wafer} has a novelty of {amount(novelty)}. The limit is {amount(limit)}."
            return text
    return f"{names}: {notes}." if notes else f"{names}."


def _against_spec(view: MeasurementView) -> Floats:
    """Rank wafers that were measured out of spec by how far, and others by risk and then prediction."""
    if view.kind.is_class:
        return view.risk
    if view.is_out_as_measured.all():
        return np.asarray(view.past_spec(view.as_judged).max(1))
    order = np.lexsort([view.past_spec(view.best_known).max(1), np.nan_to_num(view.risk).round(2)])
    return order.argsort().astype(float)


def _without_suspect_readings(view: MeasurementView) -> MeasurementView:
    """Blank the readings of wafers that have all their sites, and yet are only predicted to fail.

    Those were read on a gauge that has shifted, and the verdict did not use them.
    """
    if view.kind.is_class:
        return view
    is_found_out = view.table[OUT_AS_MEASURED].list.contains(view.name).to_numpy()
    is_suspect = pl.Series(~is_found_out & (view.is_out_as_measured | ~np.isnan(view.measured).any(1)))
    names = [view.name, *view.profile.sources(view.name)]
    columns = [column for name in names for column in columns_of(view.profile, name).measured]
    blanked = (view.table[column].set(is_suspect, None) for column in columns)
    return replace(view, table=view.table.with_columns(blanked))


class _Example:
    """The sentences about one wafer in one measurement. `view` has that wafer alone."""

    def __init__(self, view: MeasurementView, calibration: Calibration) -> None:
        self.view = view
        self.wafer = f"Wafer {view.table['wafer'][0]}"
        self.unit = view.settings.unit
        self.noise = calibration.measurements[view.name].quality.error
        self.far_site = calibration.measurements[view.name].far_site

    def against_spec(self, reason: Reason) -> str:
        view = self.view
        risk = "" if np.isnan(view.risk[0]) else f" Its risk of being out of spec is {chance(view.risk[0])}."
        if view.kind.is_class and view.is_out_as_measured[0]:
            return f"{self.wafer} was {view.measured_class[0]}, which the spec rejects."
        if view.kind.is_class:
            return f"{self.wafer} is predicted to be {view.predicted_class[0]}.{risk}"
        if reason is Reason.NEAR_SPEC:
            past_spec = np.maximum(view.past_spec(view.lower), view.past_spec(view.upper))
        elif view.is_out_as_measured[0]:
            verb = "measured at least" if view.lacks_some_sites[0] else "measured"
            return self._distance_to_limit(verb, view.as_judged, int(view.past_spec(view.as_judged).argmax()))
        else:
            past_spec = view.past_spec(view.best_known)

        site = int(np.where(np.isnan(view.measured), past_spec, -np.inf).argmax())
        text = self._distance_to_limit("is predicted at", view.best_known, site)
        if view.lacks_some_sites[0]:
            return f"{text} That draws on the sites which were measured.{risk}"
        text += f" Its interval is {self._interval(site)}.{risk}"
        shift = float(view.shift[0])
        if abs(shift) > view.sigma[0] / view.widen[0]:
            side = "up" if shift > 0 else "down"
            size = amount(abs(shift), self.unit)
            text += f" Other wafers' measurements moved this prediction {side} by {size}."
        return text

    def mispredicted(self) -> str:
        view = self.view
        surprise = site_surprise(view, self.far_site)[0]
        is_told_by_error = len(view.sites) == 1 and view.error[0] > view.max_error[0]
        if surprise.max() > 1 and not is_told_by_error:
            return self._far_sites(surprise)
        if view.kind.is_class:
            return f"{self.wafer} was {view.measured_class[0]}, and {view.predicted_class[0]} was predicted."
        if view.error[0] <= view.max_error[0]:
            return self._step_change()
        if len(view.sites) > 1:
            what = f"is off by {amount(view.error[0], self.unit)}, RMS over its sites"
        else:
            what = f"measured {self._value(view.measured)} against a predicted {self._value(view.predicted)}"
        return f"{self.wafer} {what}. An error over {amount(view.max_error[0], self.unit)} is a surprise."

    def uncertain(self) -> str:
        view = self.view
        threshold = amount(view.threshold[0], self.unit)
        text = f"{self.wafer} has u(x) of {amount(view.u[0], self.unit)}. The threshold is {threshold}."
        if (widen := view.widen[0]) > _WIDENED:
            text += f" Nearby measurements make its interval {widen:.1f} times as wide as its logs suggest."
        if view.kind.is_class:
            text += f" Its predicted class is {view.predicted_class[0]}."
        return text

    def _far_sites(self, surprise: Floats) -> str:
        site = int(surprise.argmax())
        text = f"{self.wafer} measured {self._value(self.view.measured, site)}"
        if len(surprise) > 1:
            text += f" at {self.view.sites[site]}"
        text += f", far outside its interval of {self._interval(site)}."
        if (far_sites := (surprise > 1).sum()) > 1:
            text += f" {far_sites} of its {len(surprise)} sites are far outside theirs."
        return text

    def _step_change(self) -> str:
        """Describe wafers that are near their predictions only because each has moved the others'."""
        shift = float(self.view.shift[0])
        distance = f"{amount(abs(shift), self.unit)} {'above' if shift > 0 else 'below'}"
        over_sites = " in the mean of their sites" if len(self.view.sites) > 1 else ""
        return (
            "Measurements show a change that begins in this lot, and that no input explains. "
            f"{self.wafer} is now predicted {distance} what its logs suggest{over_sites}."
        )

    def _distance_to_limit(self, verb: str, values: Floats, site: int) -> str:
        value = float(values[0, site])
        lower, upper = (float(ends[0, site]) for ends in self.view.spec_at_every_site)
        can_be_low = lower > self.view.minimum or value < lower
        is_lower_nearer = np.isnan(upper) or (can_be_low and value - lower < upper - value)
        beyond = value - (lower if is_lower_nearer else upper)
        noise = min(self.noise, 10 * abs(beyond)) if beyond else self.noise  # never round it across the limit
        text = f"{self.wafer} {verb} {rounded(value, noise, self.unit)}"
        if len(self.view.sites) > 1:
            zone = next(name for name, sites in sites_by_zone(self.view.settings).items() if sites[site])
            text += f" at {self.view.sites[site]}" + (f" ({zone})" if zone else "")
        distance = f"{rounded(abs(beyond), noise, self.unit)} {'above' if beyond > 0 else 'below'}"
        spec = spec_between(defined(lower), defined(upper), self.unit)
        return f"{text}, {distance} the {'lower' if is_lower_nearer else 'upper'} limit. The spec is {spec}."

    def _value(self, values: Floats, site: int = 0) -> str:
        return rounded(float(values[0, site]), self.noise, self.unit)

    def _interval(self, site: int) -> str:
        return f"{rounded(self.view.lower[0, site], self.noise)} to {self._value(self.view.upper, site)}"


class Reading(TypedDict):
    """An entry of a wafer's `unusual_inputs` or `raises_u`, as polars gives it."""

    input: str
    value: float | None
    low: float | None
    high: float | None
    sigmas: NotRequired[float | None]  # in `unusual_inputs`
    measurement: NotRequired[str]  # these two in `raises_u`
    factor: NotRequired[float]


class Hint:
    """An input that some wafers of a lot name, in words, with its value on the median one of them."""

    def __init__(self, readings: list[Reading], unit: str) -> None:
        by_size = sorted(readings, key=lambda reading: reading.get("factor") or reading.get("sigmas") or 0)
        median = by_size[len(by_size) // 2]
        value, low, high = median["value"], median["low"], median["high"]
        noise = 0 if low is None or high is None else (high - low) / 5  # the range is about five sigmas
        self.input = median["input"]
        self.wafers = len(readings)
        self.value = "no reading" if value is None else rounded(value, noise, unit)
        self.usual = rounded(high, noise, "" if low is None else unit)
        if rounded(low, noise) != rounded(high, noise):
            self.usual = f"{rounded(low, noise)} to {self.usual}"
        if "factor" in median:
            self.remark = f"u(x) of {median['measurement']} × {median['factor']:.1f}"
        elif value is None or low is None or high is None or median["sigmas"] is None:
            self.remark = "never changed in training"
        elif value > high or value < low:
            self.remark = f"{'above' if value > high else 'below'} its usual range"
        else:
            self.remark = IN_RANGE


def commonest_hints(by_wafer: pl.Series, profile: Profile) -> list[Hint]:
    """Find the inputs that a lot's wafers name most often and earliest."""
    readings = defaultdict(list)
    votes = defaultdict[str, float](float)
    for named in by_wafer.to_list():
        for place, reading in enumerate(named or [], start=1):
            readings[reading["input"]].append(reading)
            votes[reading["input"]] += 1 / place
    commonest = sorted(votes, key=lambda name: -votes[name])
    return [Hint(readings[name], unit_of_input(profile, name)) for name in commonest[:_MOST_HINTS]]
