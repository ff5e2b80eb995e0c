"""Zones to suggest, where a measurement's sites have coordinates."""

import math
from collections.abc import Iterable

from hcm_monitor.profile import Profile

_EDGE_FROM = 0.8  # of the outermost site's radius
_CENTRE_TO = 0.4
_FEWEST_SITES = 4

Zones = dict[str, dict[str, dict[str, int]]]  # as in a profile


def suggested_zones(profile: Profile) -> dict[str, Zones]:
    """By measurement. Each zone has a site, and the edge never has all."""
    found = {name: _zones(measurement.sites.values()) for name, measurement in profile.measurements.items()}
    return {name: zones for name, zones in found.items() if zones}


def _zones(positions: Iterable[tuple[float, float]]) -> Zones:
    radii = [math.hypot(*position) for position in positions]
    if len(radii) < _FEWEST_SITES:
        return {}
    edge_from = math.floor(_EDGE_FROM * max(radii))
    centre_to = math.ceil(max(_CENTRE_TO * max(radii), min(radii)))
    if centre_to >= edge_from:
        return {}
    return {"edge": {"radius": {"lower": edge_from}}, "centre": {"radius": {"upper": centre_to}}}
