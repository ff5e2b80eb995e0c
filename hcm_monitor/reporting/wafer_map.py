"""One wafer's sites: predicted, measured, and the difference."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.method import Bools, Floats
from hcm_monitor.profile import Profile, fold
from hcm_monitor.reporting.display import rounded
from hcm_monitor.reporting.slots import values_of

MOST_SITES = 250
MOST_LABELLED = 21
_EDGE = 100  # the wafer's radius in the drawing
_WAFER_RADII = (50, 75, 100, 150, 225)  # mm
# ColorBrewer's YlGnBu and PuOr, which stay distinct under colour blindness; and which shades are dark.
_LEVEL = ("#ffffd9", "#edf8b1", "#c7e9b4", "#7fcdbb", "#41b6c4", "#1d91c0", "#225ea8", "#253494", "#081d58")
_SIGNED = ("#542788", "#8073ac", "#b2abd2", "#d8daeb", "#f7f7f7", "#fee0b6", "#fdb863", "#e08214", "#b35806")
_DARK = {*_LEVEL[5:], *_SIGNED[:2], _SIGNED[-1]}


@dataclass(frozen=True)
class Map:
    title: str
    diameter: float  # of a site
    shades: dict[str, str]  # colour: the path of its sites
    labels: list[tuple[int, int, str, bool]]  # x, y, the value, and whether it lies on a dark shade
    out_of_spec: str  # a path
    scale: tuple[str, ...]
    ends: tuple[str, str]


@dataclass(frozen=True)
class _Layout:
    points: list[list[int]]
    diameter: float
    noise: float

    def path(self, sites: Bools) -> str:
        return "".join("M{} {}h.1".format(*self.points[i]) for i in np.flatnonzero(sites))

    def draw(self, title: str, values: Floats, ends: Floats, scale: tuple[str, ...], out: Bools) -> Map:
        share = (values - ends[0]) / (ends[1] - ends[0] or 1)
        shade = np.floor(share * len(scale)).clip(0, len(scale) - 1)  # NaN where there is no value
        present = np.flatnonzero(~np.isnan(values))
        texts = [rounded(values[i], self.noise) for i in present[:MOST_LABELLED]]
        fit = len(values) <= MOST_LABELLED and 5.2 * max(map(len, texts), default=0) <= self.diameter
        labels = [
            (self.points[i][0], self.points[i][1], text, scale[int(shade[i])] in _DARK)
            for i, text in zip(present, texts, strict=False)
        ]
        shades = {colour: self.path(shade == i) for i, colour in enumerate(scale) if (shade == i).any()}
        low, high = (rounded(end, self.noise) for end in ends)
        return Map(title, self.diameter, shades, labels if fit else [], self.path(out), scale, (low, high))


def _layout(xy: Floats, noise: float) -> _Layout:
    reach = float(np.hypot(*xy.T).max())
    radius = next((r for r in _WAFER_RADII if r / 2 < reach <= r), reach or 1)
    points = xy * [1, -1] * _EDGE / radius
    gaps = np.linalg.norm(points[:, None] - points, axis=2)
    nearest = np.where(gaps > 0, gaps, _EDGE).min(1)
    return _Layout(points.round().astype(int).tolist(), round(np.clip(0.94 * nearest.min(), 6, 38), 1), noise)


def wafer_maps(wafer: pl.DataFrame, profile: Profile, name: str, noise: float) -> list[Map]:
    """For a table of one wafer. There are none if the measurement's sites have no coordinates."""
    known = {fold(site): xy for site, xy in profile.measurements[name].sites.items()}
    located = {i: known[fold(site)] for i, site in enumerate(profile.targets(name)) if fold(site) in known}
    if len(located) < 2:
        return []
    sites = list(located)[:: -(-len(located) // MOST_SITES)]
    v, layout = values_of(wafer, profile, name), _layout(np.array([located[i] for i in sites]), noise)
    pred, measured = v.pred[0, sites], v.measured[0, sites]
    if np.isnan(pred).all():
        return []
    both = np.concatenate([pred, measured])
    ends = np.array([np.nanmin(both), np.nanmax(both)])
    maps = [layout.draw("predicted", pred, ends, _LEVEL, v.beyond(v.pred, v.pred)[0, sites] > 0)]
    if not np.isnan(measured).all():
        out, miss = v.beyond(v.measured, v.measured)[0, sites] > 0, measured - pred
        reach = max(np.nanmax(np.abs(miss)), 3 * noise)  # an ordinary error stays pale
        maps.append(layout.draw("measured", measured, ends, _LEVEL, out))
        maps.append(
            layout.draw("measured − predicted", miss, np.array([-reach, reach]), _SIGNED, out & False)
        )
    return maps
