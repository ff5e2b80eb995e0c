"""One wafer's sites: predicted, measured, and the difference."""

import math
from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Bools, Floats
from hcm_monitor.profile import fold
from hcm_monitor.reporting.display import rounded
from hcm_monitor.table.views import MeasurementView

MOST_SITES = 250
MOST_LABELLED = 21
_EDGE = 100  # the wafer's radius in the drawing
_CHARACTER_WIDTH = 5.2
_WAFER_RADII = (50, 75, 100, 150, 225)  # mm
# ColorBrewer's YlGnBu and PuOr, which stay distinct under colour blindness; and which shades are dark.
_LEVEL = ("#ffffd9", "#edf8b1", "#c7e9b4", "#7fcdbb", "#41b6c4", "#1d91c0", "#225ea8", "#253494", "#081d58")
_SIGNED = ("#542788", "#8073ac", "#b2abd2", "#d8daeb", "#f7f7f7", "#fee0b6", "#fdb863", "#e08214", "#b35806")
_DARK = {*_LEVEL[5:], *_SIGNED[:2], _SIGNED[-1]}


@dataclass(frozen=True)
class SiteLabel:
    x: int
    y: int
    text: str
    is_on_dark: bool


@dataclass(frozen=True, kw_only=True)
class WaferMap:
    title: str
    diameter: float  # of a site
    shades: dict[str, str]  # colour: the path of its sites
    labels: list[SiteLabel]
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

    def draw(self, title: str, values: Floats, ends: Floats, scale: tuple[str, ...], out: Bools) -> WaferMap:
        share = (values - ends[0]) / (ends[1] - ends[0] or 1)
        shade = np.floor(share * len(scale)).clip(0, len(scale) - 1)  # NaN where there is no value
        return WaferMap(
            title=title,
            diameter=self.diameter,
            shades={colour: self.path(shade == i) for i, colour in enumerate(scale) if (shade == i).any()},
            labels=self._labels(values, shade, scale),
            out_of_spec=self.path(out),
            scale=scale,
            ends=(rounded(ends[0], self.noise), rounded(ends[1], self.noise)),
        )

    def _labels(self, values: Floats, shade: Floats, scale: tuple[str, ...]) -> list[SiteLabel]:
        """All of them, or none if they do not fit."""
        if len(values) > MOST_LABELLED:
            return []
        labels = []
        for site in np.flatnonzero(~np.isnan(values)):
            text = rounded(values[site], self.noise)
            if _CHARACTER_WIDTH * len(text) > self.diameter:
                return []
            x, y = self.points[site]
            labels.append(SiteLabel(x, y, text, is_on_dark=scale[int(shade[site])] in _DARK))
        return labels


def _layout(xy: Floats, noise: float) -> _Layout:
    reach = float(np.hypot(*xy.T).max())
    radius = next((r for r in _WAFER_RADII if r / 2 < reach <= r), reach or 1)
    points = xy * [1, -1] * _EDGE / radius
    gaps = np.linalg.norm(points[:, None] - points, axis=2)
    nearest = np.where(gaps > 0, gaps, _EDGE).min(1)
    diameter = round(np.clip(0.94 * nearest.min(), 6, 38), 1)
    return _Layout(points.round().astype(int).tolist(), diameter, noise)


def wafer_maps(wafer: MeasurementView, noise: float) -> list[WaferMap]:
    """For a view of one wafer. There are none if the measurement's sites have no coordinates."""
    known = {fold(site): xy for site, xy in wafer.settings.sites.items()}
    located = {i: known[fold(site)] for i, site in enumerate(wafer.sites) if fold(site) in known}
    if len(located) < 2:
        return []
    sites = list(located)[:: math.ceil(len(located) / MOST_SITES)]
    predicted = wafer.predicted[0, sites]
    measured = wafer.measured[0, sites]
    if np.isnan(predicted).all():
        return []
    layout = _layout(np.array([located[i] for i in sites]), noise)
    both = np.concatenate([predicted, measured])
    ends = np.array([np.nanmin(both), np.nanmax(both)])
    maps = [layout.draw("predicted", predicted, ends, _LEVEL, wafer.outside_spec(wafer.predicted)[0, sites])]
    if np.isnan(measured).all():
        return maps
    maps.append(layout.draw("measured", measured, ends, _LEVEL, wafer.outside_spec(wafer.measured)[0, sites]))
    residual = measured - predicted
    reach = max(np.nanmax(np.abs(residual)), 3 * noise)  # an ordinary error stays pale
    unringed = np.zeros(len(sites), dtype=bool)
    maps.append(layout.draw("measured − predicted", residual, np.array([-reach, reach]), _SIGNED, unringed))
    return maps
