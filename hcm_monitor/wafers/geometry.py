"""The sites of each zone, and the formula of each derived figure.

A profile's patterns to the names of the columns that the logs have.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import ByContext, ColumnOrigin, Limits, Measurement, Profile, Region, Zone, fold
from hcm_monitor.profile.measurement import Spec, limits_in
from hcm_monitor.readers.names import (
    derived_measurements,
    is_pattern,
    matches,
    measurement_columns,
    natural_order,
    origin_columns,
    some,
    suggest,
)
from hcm_monitor.stats import Floats
from hcm_monitor.stats.formulas import Deviation, Flatness, Formula, Range, WeightedSum
from hcm_monitor.wafers.findings import Findings

_FEWEST_SITES = {"std_of": 2, "range_of": 2, "flatness_of": 4}  # a plane goes through any three
_ON_THE_CIRCLE = 1e-6  # mm: rounding must not put a site outside the radius at which it lies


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
        """From each source's (wafers, sites) to the formula's."""
        return np.hstack([by_source[source] for source in self.sources])[:, self.places]

    def of(self, by_source: Mapping[str, Floats]) -> Floats:
        """(wafers, 1)."""
        return self.formula(self.pick(by_source))[:, None]


def figure_of(profile: Profile, name: str) -> Figure:
    """Of a profile that has been through `with_geometry`."""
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
            means = [
                np.full(len(own), sign / len(own)) for sign, own in zip((1, -1), by_region, strict=False)
            ]
            formula = WeightedSum(np.concatenate(means))
    sources = profile.sources(name)
    every_site = [site for source in sources for site in profile.targets(source)]
    place_of = {site: place for place, site in enumerate(every_site)}
    return Figure(sources, sites, [place_of[site] for site in sites], formula)


def _sites_of(profile: Profile, region: Region) -> tuple[str, ...]:
    measurement = profile.measurements[region.measurement]
    return measurement.columns if region.zone is None else measurement.zones[region.zone].sites


def with_geometry(profile: Profile) -> Profile:
    """Names each zone's sites, and gives derived figures their unit. Columns are expanded already."""
    measurements = {}
    for name, stated in profile.measurements.items():
        zones = {
            zone: _located(each, stated, f"measurements.{name}.zones.{zone}")
            for zone, each in stated.zones.items()
        }
        _check_overlaps(name, zones)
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


def _check_overlaps(name: str, zones: dict[str, Zone]) -> None:
    for (first, one), (second, other) in combinations(zones.items(), 2):
        shared = sorted(set(one.sites) & set(other.sites))
        if shared and any(_exclude_each_other(*pair) for pair in _limits_together(one.spec, other.spec)):
            cause = f"measurements.{name}.zones {first} and {second} share {some(shared)}"
            raise HcmError(f"{cause}, and no value meets both specs.", "Correct their sites or their specs.")


def _limits_together(one: Spec | None, other: Spec | None) -> list[tuple[Limits | None, Limits | None]]:
    """The pairs that can hold for the same wafer."""
    if not (isinstance(one, ByContext) and isinstance(other, ByContext) and fold(one.by) == fold(other.by)):
        return list(product(limits_in(one), limits_in(other)))
    keys = one.values | other.values
    pairs = [(one.values.get(key, one.default), other.values.get(key, other.default)) for key in keys]
    return [*pairs, (one.default, other.default)]


def _exclude_each_other(*both: Limits | None) -> bool:
    lower = [limits.lower for limits in both if limits and limits.lower is not None]
    upper = [limits.upper for limits in both if limits and limits.upper is not None]
    return max(lower, default=-np.inf) >= min(upper, default=np.inf)


def _within(radius: Limits, measurement: Measurement, key: str) -> set[str]:
    _require_positions(measurement.columns, measurement, f"{key}.radius")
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
        raise HcmError(
            f"{key} needs {fewest} sites, and has only {some(sites)}.", "Give it more, or drop it."
        )
    if derivation == "flatness_of":
        _require_positions(sites, profile.measurements[regions[0].measurement], key)


def resolve_patterns(profile: Profile, findings: Findings, *, allow_absent: bool) -> Profile:
    """Names keep their order, and a pattern's matches are sorted. A column named exactly is in no pattern."""
    resolver = _Resolver(profile, findings, allow_absent)
    resolver.check_time_and_context()

    reserved = {fold(name) for name in (*profile.labels(), *derived_measurements(profile))}
    targets = resolver.targets(reserved)
    taken = reserved | {fold(column) for columns in targets.values() for column in columns}
    inputs = resolver.expand(profile.inputs, "inputs", taken)
    measurements = {name: resolver.measurement(name, targets[name], taken) for name in profile.measurements}
    resolved = profile.model_copy(update={"inputs": inputs, "measurements": measurements})
    has_no_columns = allow_absent and not findings.available  # so a pattern may still stand for the sites
    return resolved if has_no_columns else with_geometry(resolved)


@dataclass(frozen=True)
class _Resolver:
    """`taken` is always the folded names that a pattern may not match."""

    profile: Profile
    findings: Findings
    allow_absent: bool

    def check_time_and_context(self) -> None:
        for name in (*self.profile.columns.time_columns, *self.profile.columns.context):
            if fold(name) not in self.findings.available and not self.allow_absent:
                raise self._absent_error(name, "columns")

    def expand(self, names: Sequence[str], profile_key: str, taken: Collection[str]) -> tuple[str, ...]:
        chosen: dict[str, str] = {}
        for name in names:
            columns = self._matches(name, taken)
            if not columns and not self.allow_absent:
                raise self._absent_error(name, profile_key)
            for column in columns or [name]:
                chosen.setdefault(fold(column), column)
        return tuple(chosen.values())

    def targets(self, reserved: set[str]) -> dict[str, tuple[str, ...]]:
        """Each measurement's columns."""
        profile = self.profile
        named = [*measurement_columns(profile), *profile.inputs, *origin_columns(profile)]
        taken = reserved | {fold(name) for name in named}
        owners: dict[str, str] = {}
        targets = {}
        for name, measurement in profile.measurements.items():
            columns = self.expand(measurement.columns, f"measurements.{name}.columns", taken)
            for column in columns:
                owner = owners.setdefault(fold(column), name)
                if owner != name:
                    cause = f"Column {column!r} matches the measurements {owner} and {name}."
                    raise HcmError(cause, "Narrow their patterns.")
            if measurement.kind == "class" and len(columns) > 1:
                raise HcmError(f"The class {name} matches {some(columns)}.", "Name one column.")
            targets[name] = columns
        return targets

    def measurement(self, name: str, targets: tuple[str, ...], taken: Collection[str]) -> Measurement:
        stated = self.profile.measurements[name]
        update: dict[str, object] = {"columns": targets, "sites": self._sites(name, targets)}
        if isinstance(stated.origin, ColumnOrigin):
            origin = self.expand(stated.origin.column, f"measurements.{name}.origin", taken)
            if any(fold(column) in taken for column in origin) or len(origin) not in (1, len(targets)):
                remedy = "Give one column, or one for each site, and none that is a target or an id."
                raise HcmError(f"The origin of {name} is {some(origin)}.", remedy)
            update["origin"] = ColumnOrigin(column=origin)
        return stated.model_copy(update=update).with_context_spelt_as(self.profile.columns.context)

    def _sites(self, name: str, targets: Sequence[str]) -> dict[str, tuple[float, float]]:
        """Each target's position: as the profile states it, or else as the logs do."""
        stated = self.profile.measurements[name].sites
        known = {fold(target) for target in targets}
        unknown = [site for site in stated if fold(site) not in known]
        if unknown and not self.allow_absent:
            cause = f"measurements.{name}.sites places {some(unknown)}, but its columns are {some(targets)}."
            raise HcmError(cause, "Correct or remove those sites. A column that is an input is not a site.")
        positions = self.findings.sites | {fold(site): position for site, position in stated.items()}
        return {target: positions[fold(target)] for target in targets if fold(target) in positions}

    def _matches(self, name: str, taken: Collection[str]) -> list[str]:
        available = self.findings.available
        if fold(name) in available:
            return [name]
        if not is_pattern(name):
            return []
        free = (column for folded, column in available.items() if folded not in taken)
        return sorted((column for column in free if matches(name, column)), key=natural_order)

    def _absent_error(self, name: str, profile_key: str) -> HcmError:
        available = sorted(self.findings.available.values(), key=natural_order)
        seen = sorted({*available, *self.findings.seen_names}, key=natural_order)
        sites = [column for column in available if matches(f"{name}_*", column)]
        if sites:
            hint = f'For {some(sites, most=2)}, write "{name}_*".'
        elif any(matches(name, other) for other in seen):
            hint = "A column with another role doesn't count, and a metrology table gives measurements only."
        else:
            hint = suggest(name, seen)
        remedy = "Correct the profile."
        if profile_key.endswith(".columns"):  # of a measurement
            remedy = "Correct the profile, or pass the measurements with --metrology."
        return HcmError(f"Nothing in the logs matches {name!r} ({profile_key}). {hint}", remedy)
