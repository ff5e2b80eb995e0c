"""Values as a reader should see them: no more digits than a measurement resolves.

How far a wafer is from a spec limit, in words. Only `badness` takes a view of several.
"""

import math
from datetime import datetime

import numpy as np
import polars as pl

from hcm_monitor.model.saved import Period
from hcm_monitor.profile import Limits, Measurement
from hcm_monitor.profile.words import setting_in_words
from hcm_monitor.stats import Floats
from hcm_monitor.table.columns import kind_of
from hcm_monitor.table.limits import sites_by_zone
from hcm_monitor.table.quality import defined
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount, chance

WAFER_NAME = pl.format("lot {}, wafer {}", pl.col("lot").fill_null("?"), pl.col("wafer").fill_null("?"))


def decimals_for(noise: float) -> int | None:
    """Those that reach its second significant figure. None where only an exponent will do."""
    return max(0, 1 - math.floor(math.log10(noise))) if 1e-5 <= noise < 1e9 else None


def rounded(value: float | None, noise: float, unit: str = "") -> str:
    """To the second significant figure of `noise`."""
    if value is None or not math.isfinite(value):
        return "-"
    decimals = decimals_for(noise)
    if decimals is not None and abs(value) < 1e12:
        text = f"{round(value, decimals) + 0.0:,.{decimals}f}"  # adding zero turns -0.0 into 0.0
    else:
        text = f"{value:.6g}"
    return f"{text} {unit}".rstrip()


def error_in_words(error: float | None, measurement: Measurement) -> str:
    return kind_of(measurement).error_in_words(error, measurement.unit)


def moment(time: datetime | str | None) -> str:
    """To the minute."""
    return "" if time is None else str(time).replace("T", " ")[:16]


def period(times: Period) -> str:
    first = moment(times.first)
    last = moment(times.last)
    if first.endswith(" 00:00") and last.endswith(" 00:00"):  # the logs have dates alone
        first = first.removesuffix(" 00:00")
        last = last.removesuffix(" 00:00")
    return first if first == last else f"{first} to {last}"


def spec_between(lower: float | None, upper: float | None, unit: str) -> str:
    return (
        "none"
        if lower is None and upper is None
        else setting_in_words(Limits(lower=lower, upper=upper), unit)
    )


def health_in_words(verdict: str) -> str:
    words = {"healthy": "healthy", "recalibrate": "needs recalibrating", "retrain": "needs retraining"}
    return words.get(verdict, "too few measurements to tell")


def badness(view: MeasurementView) -> Floats:
    """What was measured out of spec goes by how far, and the rest by its risk and then its prediction."""
    if view.kind.is_class:
        return view.risk
    if view.is_out_as_measured.all():
        return np.asarray(view.past_spec(view.as_judged).max(1))
    order = np.lexsort([view.past_spec(view.best_known).max(1), np.nan_to_num(view.risk).round(2)])
    return order.argsort().astype(float)


def out_of_spec(view: MeasurementView, noise: float) -> str:
    if view.kind.is_class:
        return _of_class(view)
    if not view.is_out_as_measured.any():
        return _predicted(view, view.past_spec(view.best_known), noise)
    site = int(view.past_spec(view.as_judged).argmax())
    verb = "measured at least" if view.lacks_some_sites[0] else "measured"
    return _at_site(view, site, verb, float(view.as_judged[0, site]), noise)


def near_spec(view: MeasurementView, noise: float) -> str:
    if view.kind.is_class:
        return _of_class(view)
    return _predicted(view, np.maximum(view.past_spec(view.lower), view.past_spec(view.upper)), noise)


def _of_class(view: MeasurementView) -> str:
    wafer = view.table["wafer"][0]
    if view.is_out_as_measured[0]:
        return f"Wafer {wafer} was {view.measured_class[0]}, which the spec rejects."
    return f"Wafer {wafer} is predicted to be {view.predicted_class[0]}.{_risk(view)}"


def _predicted(view: MeasurementView, past_spec: Floats, noise: float) -> str:
    site = int(np.where(np.isnan(view.measured), past_spec, -np.inf).argmax())
    unit = view.settings.unit
    text = _at_site(view, site, "is predicted at", float(view.best_known[0, site]), noise)
    if view.lacks_some_sites[0]:
        return f"{text} That draws on the sites which were measured.{_risk(view)}"
    interval = f"{rounded(view.lower[0, site], noise)} to {rounded(view.upper[0, site], noise, unit)}"
    text += f" Its interval is {interval}.{_risk(view)}"
    shift = float(view.shift[0])
    if abs(shift) > view.sigma[0] / view.widen[0]:
        text += f" Other wafers' measurements moved this prediction {'up' if shift > 0 else 'down'}"
        text += f" by {amount(abs(shift), unit)}."
    return text


def _risk(view: MeasurementView) -> str:
    risk = float(view.risk[0])
    return "" if np.isnan(risk) else f" Its risk of being out of spec is {chance(risk)}."


def _at_site(view: MeasurementView, site: int, verb: str, value: float, noise: float) -> str:
    unit = view.settings.unit
    lower, upper = (float(ends[0, site]) for ends in view.spec_at_every_site)
    can_be_low = lower > view.minimum or value < lower
    is_lower_nearer = np.isnan(upper) or (can_be_low and value - lower < upper - value)
    beyond = value - (lower if is_lower_nearer else upper)
    if beyond:
        noise = min(noise, 10 * abs(beyond))  # never round it across the limit
    text = f"Wafer {view.table['wafer'][0]} {verb} {rounded(value, noise, unit)}"
    if len(view.sites) > 1:
        zone = next(name for name, sites in sites_by_zone(view.settings).items() if sites[site])
        text += f" at {view.sites[site]}" + (f" ({zone})" if zone else "")
    distance = f"{rounded(abs(beyond), noise, unit)} {'above' if beyond > 0 else 'below'}"
    spec = setting_in_words(Limits(lower=defined(lower), upper=defined(upper)), unit)
    return f"{text}, {distance} the {'lower' if is_lower_nearer else 'upper'} limit. The spec is {spec}."
