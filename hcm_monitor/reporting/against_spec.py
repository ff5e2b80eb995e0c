"""How far a lot's worst wafer is from a spec limit, in words."""

import numpy as np

from hcm_monitor.method import Floats
from hcm_monitor.profile import Limits
from hcm_monitor.reporting.display import rounded, setting_in_words
from hcm_monitor.table.limits import sites_by_zone
from hcm_monitor.table.quality import defined
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount, chance


def out_of_spec(view: MeasurementView, noise: float) -> str:
    if view.kind.is_class:
        return _of_class(view)
    if not view.is_out_as_measured.any():
        return _predicted(view, view.past_spec(view.best_known), noise)
    values = np.fmax(view.measured, view.least_range)
    past_spec = view.past_spec(values)
    past_spec[np.isnan(view.measured) & (values < view.lower_spec)] = -np.inf  # more sites may add to a range
    row, site = divmod(int(past_spec.argmax()), len(view.sites))
    verb = "measured at least" if view.lacks_some_sites[row] else "measured"
    return _at_site(view, row, site, verb, float(values[row, site]), noise)


def near_spec(view: MeasurementView, noise: float) -> str:
    if view.kind.is_class:
        return _of_class(view)
    return _predicted(view, np.maximum(view.past_spec(view.lower), view.past_spec(view.upper)), noise)


def _of_class(view: MeasurementView) -> str:
    row = int(np.nan_to_num(view.risk).argmax())
    wafer = view.table["wafer"][row]
    if view.is_out_as_measured[row]:
        return f"Wafer {wafer} was {view.measured_class[row]}, which the spec rejects."
    return f"Wafer {wafer} is predicted to be {view.predicted_class[row]}.{_risk(view, row)}"


def _predicted(view: MeasurementView, badness: Floats, noise: float) -> str:
    badness = np.where(np.isnan(view.measured), badness, -np.inf)
    row, site = divmod(int(badness.argmax()), len(view.sites))
    unit = view.settings.unit
    text = _at_site(view, row, site, "is predicted at", float(view.best_known[row, site]), noise)
    if view.lacks_some_sites[row]:
        return f"{text} That draws on the sites which were measured.{_risk(view, row)}"
    interval = f"{rounded(view.lower[row, site], noise)} to {rounded(view.upper[row, site], noise, unit)}"
    text += f" Its interval is {interval}.{_risk(view, row)}"
    shift = float(view.shift[row])
    if abs(shift) > view.sigma[row] / view.widen[row]:
        text += f" Other wafers' measurements moved this prediction {'up' if shift > 0 else 'down'}"
        text += f" by {amount(abs(shift), unit)}."
    return text


def _risk(view: MeasurementView, row: int) -> str:
    risk = float(view.risk[row])
    return "" if np.isnan(risk) else f" Its risk of being out of spec is {chance(risk)}."


def _at_site(view: MeasurementView, row: int, site: int, verb: str, value: float, noise: float) -> str:
    unit = view.settings.unit
    lower, upper = (float(ends[row, site]) for ends in view.spec_at_every_site)
    is_lower_nearer = np.isnan(upper) or value - lower < upper - value
    beyond = value - (lower if is_lower_nearer else upper)
    if beyond:
        noise = min(noise, 10 * abs(beyond))  # never round it across the limit
    text = f"Wafer {view.table['wafer'][row]} {verb} {rounded(value, noise, unit)}"
    if len(view.sites) > 1:
        zone = next(name for name, sites in sites_by_zone(view.settings).items() if sites[site])
        text += f" at {view.sites[site]}" + (f" ({zone})" if zone else "")
    distance = f"{rounded(abs(beyond), noise, unit)} {'above' if beyond > 0 else 'below'}"
    spec = setting_in_words(Limits(lower=defined(lower), upper=defined(upper)), unit)
    return f"{text}, {distance} the {'lower' if is_lower_nearer else 'upper'} limit. The spec is {spec}."
