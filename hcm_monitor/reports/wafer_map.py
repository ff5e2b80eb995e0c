"""Values at a wafer's sites, drawn as the wafer: a filled surface if they are many, with its zones.

A smooth surface through the values at a wafer's sites, as a small picture that a page can hold.
"""

import base64
import math
import struct
import zlib
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from hcm_monitor.profile import Measurement, fold
from hcm_monitor.reports.display import rounded
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.table.views import MeasurementView

_PIXELS = 48  # across the wafer; the browser smooths them
_SHADES = 48
_FEWEST_SITES = 9
_NARROWEST = 0.3  # the sites' spread one way, over that the other: a line of sites says nothing of the rest
_SLACK = 1e-6  # lets two sites share a place


def surface_of(xy: Floats, shares: Floats, scale: tuple[str, ...]) -> str:
    """A PNG's data URI, or nothing if the sites are too few.

    `xy` is (sites, 2), within the unit circle and with y downward. `shares` run from 0 to 1 along `scale`.
    """
    is_known = ~np.isnan(shares)
    if is_known.sum() < max(_FEWEST_SITES, len(shares) / 2):
        return ""
    xy = xy[is_known]
    shares = shares[is_known]
    widest, narrowest = np.linalg.svd(xy - xy.mean(0), compute_uv=False)
    if narrowest <= _NARROWEST * widest:
        return ""
    steps = (2 * np.arange(_PIXELS) + 1) / _PIXELS - 1
    grid = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    heights = _thin_plate(xy, shares, grid).clip(shares.min(), shares.max())  # it invents no extreme
    shades = (heights.clip(0, 1) * (_SHADES - 1)).round().astype(np.uint8).reshape(_PIXELS, _PIXELS)
    return "data:image/png;base64," + base64.b64encode(_png(shades, _palette(scale))).decode()


def _thin_plate(xy: Floats, values: Floats, grid: Floats) -> Floats:
    """The surface through the values that bends least."""

    def terms(points: Floats) -> Floats:
        squared = (points[:, :1] - xy[:, 0]) ** 2 + (points[:, 1:] - xy[:, 1]) ** 2
        return np.column_stack([squared * np.log(squared + 1e-30), np.ones(len(points)), points])

    at_sites = terms(xy) + _SLACK * np.eye(len(xy), len(xy) + 3)
    flat_far_away = np.hstack([at_sites[:, -3:].T, np.zeros((3, 3))])
    weights = np.linalg.solve(np.vstack([at_sites, flat_far_away]), np.append(values, [0, 0, 0]))
    return np.asarray(terms(grid) @ weights)


def _palette(scale: tuple[str, ...]) -> bytes:
    colours = np.array([list(bytes.fromhex(colour[1:])) for colour in scale])
    places = np.linspace(0, len(scale) - 1, _SHADES)
    channels = [np.interp(places, np.arange(len(scale)), channel) for channel in colours.T]
    return np.column_stack(channels).round().astype(np.uint8).tobytes()


def _png(shades: np.ndarray[tuple[int, ...], np.dtype[np.uint8]], palette: bytes) -> bytes:
    """Eight bits a pixel, from a palette. Written here, since a night's report loads no imaging library."""
    header = struct.pack(">IIBBBBB", _PIXELS, _PIXELS, 8, 3, 0, 0, 0)
    rows = np.pad(shades, ((0, 0), (1, 0))).tobytes()  # each begins with its filter: none
    content = b"\x89PNG\r\n\x1a\n"
    for kind, data in ((b"IHDR", header), (b"PLTE", palette), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")):
        content += struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
    return content


MOST_SITES = 250
MOST_LABELLED = 21
_EDGE = 100  # the wafer's radius in the drawing
_CHARACTER_WIDTH = 5.2
_WAFER_RADII = (50, 75, 100, 150, 225)  # mm
_CLEAR_GAP = 1  # in the drawing, between the sites inside a zone's circle and those outside it
# ColorBrewer's YlGnBu and PuOr, which stay distinct under colour blindness; and which shades are dark.
LEVEL = ("#ffffd9", "#edf8b1", "#c7e9b4", "#7fcdbb", "#41b6c4", "#1d91c0", "#225ea8", "#253494", "#081d58")
_SIGNED = ("#542788", "#8073ac", "#b2abd2", "#d8daeb", "#f7f7f7", "#fee0b6", "#fdb863", "#e08214", "#b35806")
_DARK = {*LEVEL[5:], *_SIGNED[:2], _SIGNED[-1]}
# For a zone that is no ring: a sign, and its path from a site, where {0} is its reach and {1} twice that.
_OUTLINES = (
    ("□", "m-{0}-{0}h{1}v{1}h-{1}z"),
    ("◇", "m0-{0}l{0} {0}l-{0} {0}l-{0}-{0}z"),
    ("△", "m0-{0}l{0} {1}h-{1}z"),
)


@dataclass(frozen=True)
class SiteLabel:
    x: int
    y: int
    text: str
    is_on_dark: bool


@dataclass(frozen=True)
class ZoneOutline:
    path: str
    key: str  # what the caption says of it
    is_ring: bool = False


@dataclass(frozen=True, kw_only=True)
class WaferMap:
    title: str
    surface: str  # a picture; without one, each site is a disc
    diameter: float  # of a disc
    sites: str  # the path of those that have a value
    tips: list[str]  # for each of them
    shades: dict[str, str]  # colour: the path of its discs
    labels: list[SiteLabel]
    zones: list[ZoneOutline]
    out_of_spec: str  # a path
    scale: tuple[str, ...]
    ends: tuple[str, str]


def mapped_sites(measurement: Measurement) -> list[int]:
    """The places of the sites that a map shows. It takes two that have coordinates."""
    known = {fold(site) for site in measurement.sites}
    located = [place for place, site in enumerate(measurement.columns) if fold(site) in known]
    return located[:: math.ceil(len(located) / MOST_SITES)] if len(located) > 1 else []


class WaferOutline:
    """Where a measurement's mapped sites and zones lie in the drawing."""

    def __init__(self, measurement: Measurement, noise: float) -> None:
        self.measurement = measurement
        self.noise = noise
        self.names = [measurement.columns[place] for place in mapped_sites(measurement)]
        known = {fold(site): xy for site, xy in measurement.sites.items()}
        xy = np.array([known[fold(name)] for name in self.names])
        reach = float(np.hypot(*xy.T).max())
        self.radius = next((r for r in _WAFER_RADII if r / 2 < reach <= r), reach or 1)  # mm
        self.xy = xy * [1, -1] * _EDGE / self.radius
        self.points = self.xy.round().astype(int).tolist()
        gaps = np.linalg.norm(self.xy[:, None] - self.xy, axis=2)
        self.diameter = round(float(np.clip(0.94 * np.where(gaps > 0, gaps, _EDGE).min(), 6, 38)), 1)

    def draw(
        self, title: str, values: Floats, ends: Floats, scale: tuple[str, ...], out: Bools | None = None
    ) -> WaferMap:
        share = (values - ends[0]) / (ends[1] - ends[0] or 1)
        shade = np.floor(share * len(scale)).clip(0, len(scale) - 1)  # NaN where there is no value
        known = np.flatnonzero(~np.isnan(values))
        surface = surface_of(self.xy / _EDGE, share, scale)
        discs = {colour: self._path(shade == i) for i, colour in enumerate(scale) if (shade == i).any()}
        return WaferMap(
            title=title,
            surface=surface,
            diameter=self.diameter,
            sites=self._path(~np.isnan(values)),
            tips=[f"{self.names[i]}\n{rounded(values[i], self.noise, self.measurement.unit)}" for i in known],
            shades={} if surface else discs,
            labels=self._labels(values, shade, scale),
            zones=self._zones(4 if surface else self.diameter / 2 + 2),
            out_of_spec="" if out is None else self._path(out),
            scale=scale,
            ends=(rounded(ends[0], self.noise), rounded(ends[1], self.noise)),
        )

    def _path(self, sites: Bools, figure: str = "h.1") -> str:
        return "".join("M{} {}".format(*self.points[i]) + figure for i in np.flatnonzero(sites))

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

    def _zones(self, reach: float) -> list[ZoneOutline]:
        outlines = []
        signs = cycle(_OUTLINES)
        for name, zone in self.measurement.zones.items():
            is_in = np.isin(self.names, zone.sites)
            if is_in.all() or not is_in.any():
                continue
            if ring := self._ring(name, is_in):
                outlines.append(ring)
            else:
                sign, figure = next(signs)
                path = self._path(is_in, figure.format(reach, 2 * reach))
                outlines.append(ZoneOutline(path, f"{sign} {name}"))
        return outlines

    def _ring(self, name: str, is_in: Bools) -> ZoneOutline | None:
        """Circles halfway between a zone's sites and the others, if circles can part them."""
        radii = np.hypot(*self.xy.T)
        least = radii[is_in].min()
        most = radii[is_in].max()
        within = radii[radii < least - _CLEAR_GAP]
        beyond = radii[radii > most + _CLEAR_GAP]
        if len(within) + len(beyond) < (~is_in).sum():
            return None
        circles = [(within.max() + least) / 2] if len(within) else []
        circles += [(most + beyond.min()) / 2] if len(beyond) else []
        path = "".join(f"M{r} 0A{r} {r} 0 0 0-{r} 0A{r} {r} 0 0 0 {r} 0" for r in map(round, circles))
        side = "between two" if len(circles) == 2 else "outside a" if len(within) else "inside a"
        return ZoneOutline(
            path, f"{name}, {side} dashed circle{'s' if len(circles) == 2 else ''}", is_ring=True
        )


def wafer_maps(wafer: MeasurementView, noise: float) -> list[WaferMap]:
    """For a view of one wafer: predicted, measured, and the difference."""
    sites = mapped_sites(wafer.settings)
    predicted = wafer.predicted[0, sites]
    measured = wafer.measured[0, sites]
    if np.isnan(predicted).all():
        return []
    outline = WaferOutline(wafer.settings, noise)
    both = np.concatenate([predicted, measured])
    ends = np.array([np.nanmin(both), np.nanmax(both)])
    maps = [outline.draw("predicted", predicted, ends, LEVEL, wafer.outside_spec(wafer.predicted)[0, sites])]
    if np.isnan(measured).all():
        return maps
    maps.append(outline.draw("measured", measured, ends, LEVEL, wafer.outside_spec(wafer.measured)[0, sites]))
    residual = measured - predicted
    reach = max(np.nanmax(np.abs(residual)), 3 * noise)  # an ordinary error stays pale
    maps.append(outline.draw("measured − predicted", residual, np.array([-reach, reach]), _SIGNED))
    return maps
