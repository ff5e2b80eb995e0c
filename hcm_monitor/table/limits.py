"""Each wafer's tolerance and spec limits. NaN means that a wafer has no limit."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import polars as pl

from hcm_monitor.profile import ByContext, Measurement, Profile, SpecLimits, fold
from hcm_monitor.profile.measurement import Spec, limits_in
from hcm_monitor.readers.frames import places_in
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.table.columns import context_columns
from hcm_monitor.wafers.geometry import Formula

Setting = TypeVar("Setting")
_SINGLE_FIGURES = 7  # that a float32 holds
_EXACT_FIGURES = 12  # of its sites' values, which a formula's rounding errors do not reach


def as_by_hand(formula: Formula, sites: Floats) -> Floats:
    """Apply a formula to (wafers, sites) readings as to their decimals: 775.6 less 774.4 is exactly 1.2.

    A figure can be far smaller than its sites, so that their binary rounding could take it over a limit.
    """
    size = np.fmax.reduce(np.abs(sites), axis=1)
    with np.errstate(over="ignore"):
        was_single = sites.astype(np.float32) == sites
    as_written = np.where(was_single, _rounded(sites, np.abs(sites), _SINGLE_FIGURES), sites)
    return _rounded(formula(as_written), size, _EXACT_FIGURES)


def _rounded(values: Floats, size: Floats, figures: int) -> Floats:
    """Round to the decimal place at which a number of this size has so many figures."""
    whole_digits = np.floor(np.log10(np.fmax(size, 1e-30))) + 1
    scale = 10.0 ** (figures - whole_digits)
    return np.asarray(np.round(values * scale) / scale)


def tolerance(table: pl.DataFrame, profile: Profile, name: str) -> Floats:
    return _by_wafer(table, profile.measurements[name].tolerance, float, profile)


def spec_by_site(table: pl.DataFrame, profile: Profile, name: str) -> tuple[Floats, Floats]:
    """Give the lower and upper limits, NaN for none: (wafers, sites), or (wafers, 1) if no zone has a spec.

    A zone's spec replaces the measurement's for the wafers that it covers. Where zones overlap, all hold.
    """
    measurement = profile.measurements[name]
    lower, upper = _ends(table, measurement.spec, profile)
    zones = [zone for zone in measurement.zones.values() if zone.spec]
    if not zones:
        return lower, upper
    zone_lower, zone_upper = np.full((2, table.height, len(measurement.columns)), np.nan)
    for zone in zones:
        sites = np.isin(measurement.columns, zone.sites)
        own_lower, own_upper = _ends(table, zone.spec, profile)
        zone_lower[:, sites] = np.fmax(zone_lower[:, sites], own_lower)
        zone_upper[:, sites] = np.fmin(zone_upper[:, sites], own_upper)
    is_left = np.isnan(zone_lower) & np.isnan(zone_upper)
    return np.where(is_left, lower, zone_lower), np.where(is_left, upper, zone_upper)


def sites_by_zone(measurement: Measurement) -> dict[str, Bools]:
    """Group the sites that share their limits, by their zones' names; or all as "" if none has a spec."""
    zones = {name: set(zone.sites) for name, zone in measurement.zones.items() if zone.spec}
    names = [" and ".join(name for name in zones if site in zones[name]) for site in measurement.columns]
    rest = {site for site, name in zip(measurement.columns, names, strict=True) if not name}
    if zones:
        alike = (name for name, zone in measurement.zones.items() if set(zone.sites) == rest)
        name_of_rest = next(alike, "other sites")
        names = [name or name_of_rest for name in names]
    labels = np.array(names or [""])
    return {name: labels == name for name in dict.fromkeys(labels.tolist())}


def wafers_by_spec(table: pl.DataFrame, profile: Profile, name: str) -> dict[str, Bools]:
    """Group the wafers that share a spec, under words such as "product P1"; or "" for a plain spec."""
    groups = {}
    for spec, _ in _specs_with_sites(profile, name):
        if isinstance(spec, ByContext):
            place = places_in(table[deciding_column(spec.by, profile)], list(spec.values))
            for number, (value, own) in enumerate(spec.values.items()):
                if limits_in(own):
                    groups[f"{spec.by} {value}"] = place == number
            is_other = place == len(spec.values)
            if limits_in(spec.default) and is_other.any():
                groups[f"any {spec.by} but {', '.join(spec.values)}"] = is_other
        elif limits_in(spec):
            groups[""] = np.ones(table.height, dtype=bool)
    return groups


def left_without_spec(table: pl.DataFrame, profile: Profile, name: str) -> dict[str, Bools]:
    """Find, by context column, the wafers that a spec leaves out at a site where no other covers them.

    An empty spec does not leave a wafer out: it says that the wafer has no limits.
    """
    specs = _specs_with_sites(profile, name)
    is_stated = np.zeros((table.height, len(profile.targets(name))), dtype=bool)
    for spec, sites in specs:
        is_stated |= np.outer(_by_wafer(table, spec, lambda _: 1, profile) == 1, sites)
    left: dict[str, Bools] = {}
    for spec, sites in specs:
        if isinstance(spec, ByContext):
            left[spec.by] = np.any(~is_stated[:, sites], axis=1) | left.get(spec.by, False)
    return left


def _specs_with_sites(profile: Profile, name: str) -> list[tuple[Spec | None, Bools]]:
    measurement = profile.measurements[name]
    sites = profile.targets(name)
    of_zones = [(zone.spec, np.isin(sites, zone.sites)) for zone in measurement.zones.values()]
    return [(measurement.spec, np.ones(len(sites), dtype=bool)), *of_zones]


def _ends(table: pl.DataFrame, spec: Spec | None, profile: Profile) -> tuple[Floats, Floats]:
    lower = _by_wafer(table, spec, lambda limits: limits.lower, profile)
    upper = _by_wafer(table, spec, lambda limits: limits.upper, profile)
    return lower[:, None], upper[:, None]


def rejects(table: pl.DataFrame, profile: Profile, name: str, label: str | None = None) -> Bools:
    """Say whether each wafer's spec rejects this class, whatever its case; or without one, any class."""

    def count(limits: SpecLimits) -> float:
        return sum(label is None or fold(label) == fold(each) for each in limits.reject)

    return _by_wafer(table, profile.measurements[name].spec, count, profile) > 0


def deciding_column(by: str, profile: Profile) -> str:
    """Give the column of the wafer table for the context that a setting goes `by`."""
    return next(ours for name, ours in context_columns(profile).items() if fold(name) == fold(by))


def _by_wafer(
    table: pl.DataFrame,
    setting: Setting | ByContext[Setting] | None,
    number_of: Callable[[Setting], float | None],
    profile: Profile,
) -> Floats:
    def number(value: Setting | None) -> float | None:
        return None if value is None else number_of(value)

    if not isinstance(setting, ByContext):
        return np.full(table.height, number(setting), dtype=float)
    numbers = np.array([*map(number, setting.values.values()), number(setting.default)], dtype=float)
    return numbers[places_in(table[deciding_column(setting.by, profile)], list(setting.values))]
