"""The sites of each zone, and the formula of each derived figure.

A formula takes (..., sites). All but the partial range give NaN if a site is NaN.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import ByContext, Limits, Measurement, Profile, Region, Zone, fold
from hcm_monitor.profile.measurement import Spec, limits_in
from hcm_monitor.readers.names import matches
from hcm_monitor.stats import Floats
from hcm_monitor.wording import some

_FEWEST_SITES = {"std_of": 2, "range_of": 2, "flatness_of": 4}  # a plane goes through any three
_ON_THE_CIRCLE = 1e-6  # mm: rounding must not put a site outside the radius at which it lies
_USUAL_EDGE = 151  # mm: that of a 300 mm wafer, with some slack
_MAX_OFFSET = 0.75  # of a pattern's half width; from the notch it is 1 or more, and from a corner 1.4
_AT_THE_ORIGIN = 0.02  # of the outermost site's radius


@dataclass(frozen=True)
class WeightedSum:
    weights: Floats

    def __call__(self, values: Floats) -> Floats:
        return np.asarray((values * self.weights).sum(-1))


@dataclass(frozen=True)
class Deviation:
    def __call__(self, values: Floats) -> Floats:
        return np.asarray(values.std(-1, ddof=1))


@dataclass(frozen=True)
class Range:
    def __call__(self, values: Floats) -> Floats:
        return np.asarray(np.ptp(values, axis=-1))


@dataclass(frozen=True)
class PartialRange:
    """The range of the sites that are not NaN, which the whole range cannot be below."""

    def __call__(self, values: Floats) -> Floats:
        return np.asarray(np.fmax.reduce(values, axis=-1) - np.fmin.reduce(values, axis=-1))


@dataclass(frozen=True)
class Flatness:
    """The range about the least-squares plane."""

    positions: Floats  # (sites, 2)

    def __call__(self, values: Floats) -> Floats:
        planes = np.column_stack([np.ones(len(self.positions)), self.positions])
        fitted = values @ np.linalg.pinv(planes).T @ planes.T
        return np.asarray(np.ptp(values - fitted, axis=-1))


Formula = WeightedSum | Deviation | Range | PartialRange | Flatness


@dataclass(frozen=True)
class Figure:
    """A derived measurement."""

    sources: list[str]  # measurements
    sites: list[str]  # of theirs, in the order that the formula takes
    places: list[int]  # of those among all sites of the sources
    formula: Formula

    @property
    def is_linear(self) -> bool:
        return isinstance(self.formula, WeightedSum)

    def pick(self, by_source: Mapping[str, Floats]) -> Floats:
        """Pick the formula's sites from each source's (wafers, sites)."""
        return np.hstack([by_source[source] for source in self.sources])[:, self.places]

    def of(self, by_source: Mapping[str, Floats]) -> Floats:
        """Work out the figure, as (wafers, 1)."""
        return self.formula(self.pick(by_source))[:, None]


def figure_of(profile: Profile, name: str) -> Figure:
    """Build a derived measurement's formula, from a profile that has been through `with_geometry`."""
    regions = profile.regions_of(name)
    by_region = [_sites_of(profile, region) for region in regions]
    sites = [site for own in by_region for site in own]
    formula: Formula
    match profile.measurements[name].derivation:
        case "std_of":
            formula = Deviation()
        case "range_of":
            formula = Range()
        case "flatness_of":
            placed = profile.measurements[regions[0].measurement].sites
            formula = Flatness(np.array([placed[site] for site in sites]))
        case _:  # a mean, or one mean less another
            signed = zip((1, -1), by_region, strict=False)
            formula = WeightedSum(
                np.concatenate([np.full(len(own), sign / len(own)) for sign, own in signed])
            )
    sources = profile.sources(name)
    every_site = [site for source in sources for site in profile.targets(source)]
    place_of = {site: place for place, site in enumerate(every_site)}
    return Figure(sources, sites, [place_of[site] for site in sites], formula)


def _sites_of(profile: Profile, region: Region) -> tuple[str, ...]:
    measurement = profile.measurements[region.measurement]
    return measurement.columns if region.zone is None else measurement.zones[region.zone].sites


def with_geometry(profile: Profile) -> Profile:
    """Name each zone's sites, and give derived figures their unit. Patterns must be resolved already."""
    measurements = {}
    for name, stated in profile.measurements.items():
        key = f"measurements.{name}.zones"
        zones = {zone: _located(each, stated, f"{key}.{zone}") for zone, each in stated.zones.items()}
        _check_overlaps(key, zones)
        units = [stated.unit, *(profile.measurements[source].unit for source in profile.sources(name))]
        measurements[name] = stated.model_copy(update={"zones": zones, "unit": next(filter(None, units), "")})
    profile = profile.model_copy(update={"measurements": measurements})
    for name, measurement in measurements.items():
        if measurement.derivation:
            _check_figure(profile, name, measurement.derivation)
    return profile


def _located(zone: Zone, measurement: Measurement, key: str) -> Zone:
    columns = measurement.columns
    sites = _within(zone.radius, measurement, key) if zone.radius else set()
    spelling = {fold(column): column for column in columns}
    for name in zone.sites:
        is_exact = fold(name) in spelling
        found = [spelling[fold(name)]] if is_exact else [site for site in columns if matches(name, site)]
        if not found:
            cause = f"{key}: {name!r} matches none of the measurement's columns, which are {some(columns)}."
            raise HcmError(cause, "Correct the zone's sites.")
        sites.update(found)
    return Zone(sites=tuple(site for site in columns if site in sites), spec=zone.spec)


def _check_overlaps(key: str, zones: dict[str, Zone]) -> None:
    for (first, one), (second, other) in combinations(zones.items(), 2):
        shared = sorted(set(one.sites) & set(other.sites))
        if shared and any(_exclude_each_other(*pair) for pair in _limits_together(one.spec, other.spec)):
            cause = f"{key} {first} and {second} share {some(shared)}, and no value meets both specs."
            raise HcmError(cause, "Correct their sites or their specs.")


def _limits_together(one: Spec | None, other: Spec | None) -> list[tuple[Limits | None, Limits | None]]:
    """List the pairs of limits that can hold for the same wafer."""
    if not (isinstance(one, ByContext) and isinstance(other, ByContext) and fold(one.by) == fold(other.by)):
        return list(product(limits_in(one), limits_in(other)))
    keys = one.values | other.values
    pairs = [(one.values.get(key, one.default), other.values.get(key, other.default)) for key in keys]
    return [*pairs, (one.default, other.default)]


def _exclude_each_other(*both: Limits | None) -> bool:
    lower = [limits.lower for limits in both if limits and limits.lower is not None]
    upper = [limits.upper for limits in both if limits and limits.upper is not None]
    return max(lower, default=-np.inf) >= min(upper, default=np.inf)


def is_off_centre(points: Floats) -> bool:
    """Tell whether points, (n, 2) in mm, are plainly not about the wafer's centre.

    A pattern may lie to one side if it fits a wafer, and starts at the centre or follows a radius or a ring.
    """
    radii = np.hypot(*points.T)
    lowest, highest = points.min(axis=0), points.max(axis=0)
    if np.hypot(*(lowest + highest)) <= _MAX_OFFSET * (highest - lowest).max():
        return False
    reach = radii.max()
    x, y = points[radii.argmax()] / reach
    from_radius = np.abs(points @ [y, -x]).max()
    is_partial = min(radii.min(), from_radius, np.ptp(radii)) <= _AT_THE_ORIGIN * reach
    return bool(reach > _USUAL_EDGE or not is_partial)


def _within(radius: Limits, measurement: Measurement, key: str) -> set[str]:
    _require_positions(measurement.columns, measurement, f"{key}.radius")
    points = np.array(list(measurement.sites.values()))
    if is_off_centre(points):
        x, y = (points.min(axis=0) + points.max(axis=0)) / 2
        cause = f"{key}.radius counts from the wafer's centre, but the sites lie about x {x:g}, y {y:g}."
        remedy = "Give them in mm from the centre under the measurement's sites, or list the zone's sites."
        raise HcmError(cause, remedy)
    distances = {site: float(np.hypot(*position)) for site, position in measurement.sites.items()}
    inner = (radius.lower or 0) - _ON_THE_CIRCLE
    outer = np.inf if radius.upper is None else radius.upper + _ON_THE_CIRCLE
    sites = {site for site, distance in distances.items() if inner <= distance <= outer}
    if not sites:
        span = f"{min(distances.values()):.4g} to {max(distances.values()):.4g} mm"
        raise HcmError(f"{key} has no site: they lie {span} from the centre.", "Correct its radius.")
    return sites


def _require_positions(sites: tuple[str, ...], measurement: Measurement, key: str) -> None:
    if unplaced := [site for site in sites if site not in measurement.sites]:
        cause = f"{key} needs each site's coordinates, and there are none for {some(unplaced)}."
        raise HcmError(cause, "Give them under the measurement's sites, as in {thk_01: [0, 70]}.")


def _check_figure(profile: Profile, name: str, derivation: str) -> None:
    key = f"measurements.{name}.{derivation}"
    regions = profile.regions_of(name)
    sites = _sites_of(profile, regions[0])
    fewest = _FEWEST_SITES.get(derivation, 1)
    if len(sites) < fewest:
        cause = f"{key} needs {fewest} sites, and has only {some(sites)}."
        raise HcmError(cause, "Give it more, or drop it.")
    if derivation == "flatness_of":
        _require_positions(sites, profile.measurements[regions[0].measurement], key)
