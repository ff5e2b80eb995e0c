"""From a shift at each site to the few figures that an engineer reads."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from hcm_monitor.alerts.faults.result_signal import usual_error
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.logs.names import some
from hcm_monitor.method import Bools, Floats
from hcm_monitor.profile import Measurement
from hcm_monitor.table.kinds import gauged_numbers
from hcm_monitor.wording import amount

_OUTER = 0.75  # of the furthest site's radius
_CLEARLY_BETTER = 1.1  # a named part must explain so much more than the whole, and a list of sites than that
_OF_THE_WORST = 0.5
_MOST_OF_IT = 0.6  # of the sum of squares


@dataclass(frozen=True)
class Move:
    """Of one measurement."""

    name: str
    size: float
    unit: str
    sigmas: float
    where: str  # on the wafer, with a space before it; empty for all over

    def in_words(self, verb: str) -> str:
        return f"{self.name} {verb} {off_by(self.size, self.unit)}{self.where}"


def off_by(size: float, unit: str) -> str:
    rounded = float(f"{abs(size):.2g}")
    return f"{amount(rounded, unit)} {'high' if size > 0 else 'low'}"


def moves_of(sizes: dict[str, float], calibration: Calibration) -> list[Move]:
    """The largest first."""
    moves = []
    for name in gauged_numbers(calibration.profile):
        measurement = calibration.profile.measurements[name]
        by_site = np.array([sizes.get(site, 0.0) for site in measurement.columns])
        if by_site.any():
            size, where = _size_and_place(by_site, measurement)
            moves.append(
                Move(name, size, measurement.unit, abs(size) / usual_error(calibration, name), where)
            )
    return sorted(moves, key=lambda move: -move.sigmas)


def _size_and_place(by_site: Floats, measurement: Measurement) -> tuple[float, str]:
    """The mean over the part of the wafer that has most of the shift; if none does, the worst site."""
    worst = int(np.abs(by_site).argmax())
    is_large = by_site / by_site[worst] > _OF_THE_WORST
    parts = {f" at {some(compress(measurement.columns, is_large), 3)}": is_large}
    worth = dict.fromkeys(parts, 1.0) | dict.fromkeys(_parts(measurement), _CLEARLY_BETTER)
    worth[""] = _CLEARLY_BETTER**2
    parts |= _parts(measurement)
    explained = {
        where: by_site[sites].sum() ** 2 / sites.sum() for where, sites in parts.items() if sites.any()
    }
    best = max(explained, key=lambda where: explained[where] * worth[where])
    if explained[best] < _MOST_OF_IT * np.square(by_site).sum():
        return float(by_site[worst]), f" at its worst site ({measurement.columns[worst]})"
    return float(by_site[parts[best]].mean()), best


def _parts(measurement: Measurement) -> dict[str, Bools]:
    sites = measurement.columns
    parts = {"": np.ones(len(sites), dtype=bool)}
    parts |= {f" at the {name}": np.isin(sites, zone.sites) for name, zone in measurement.zones.items()}
    if set(sites) <= set(measurement.sites):
        radius = np.linalg.norm([measurement.sites[site] for site in sites], axis=1)
        parts.setdefault(" at the edge", radius > _OUTER * radius.max())
        parts.setdefault(" at the centre", radius <= _OUTER * radius.max())
    return parts
