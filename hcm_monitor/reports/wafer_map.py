"""Drawings of a wafer: its sites' values as discs or a filled surface, and where scans' worst sites fall."""

import base64
import io
import math
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import polars as pl
from PIL import Image, ImageColor

from hcm_monitor.profile import Measurement, Profile, fold
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.table.columns import worst_site_columns
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import counted, rounded

_MOST_SITES = 250
_MOST_LABELLED = 21
_EDGE = 100  # the wafer's radius in the drawing
_CHARACTER_WIDTH = 5.2
_WAFER_RADII = (50, 75, 100, 150, 225)  # mm
_CLEAR_GAP = 1  # in the drawing, between the sites inside a zone's circle and those outside it
# ColorBrewer's YlGnBu and PuOr, which stay distinct under colour blindness; and which shades are dark.
_LEVEL = ("#ffffd9", "#edf8b1", "#c7e9b4", "#7fcdbb", "#41b6c4", "#1d91c0", "#225ea8", "#253494", "#081d58")
_SIGNED = ("#542788", "#8073ac", "#b2abd2", "#d8daeb", "#f7f7f7", "#fee0b6", "#fdb863", "#e08214", "#b35806")
_DARK = {*_LEVEL[5:], *_SIGNED[:2], _SIGNED[-1]}
# For a zone that is no ring: a sign, and its path from a site, where {0} is its reach and {1} twice that.
_SIGNS = {
    "□": "m-{0}-{0}h{1}v{1}h-{1}z",
    "◇": "m0-{0}l{0} {0}l-{0} {0}l-{0}-{0}z",
    "△": "m0-{0}l{0} {1}h-{1}z",
}
_WORST_SITE_WIDTHS = (7, 26)  # of a dot for hardly any of the wafers, and for all
WORST_SITES = pl.Schema({"x": pl.Float64, "y": pl.Float64, "value": pl.Float64, "out": pl.Boolean})
# Of a surface:
_PIXELS = 48  # across the wafer; the browser smooths them
_SHADES = 48
_FEWEST_SITES = 9
_NARROWEST = 0.3  # the sites' spread one way, over that the other: a line of sites says nothing of the rest
_SLACK = 1e-6  # lets two sites share a place


def wafer_maps(wafer: MeasurementView, noise: float) -> list["WaferMap"]:
    """Map a view of one wafer: predicted, measured, and the difference."""
    sites = mapped_sites(wafer.settings)
    predicted = wafer.predicted[0, sites]
    measured = wafer.measured[0, sites]
    if np.isnan(predicted).all():
        return []
    layout = Layout(wafer.settings, noise)
    both = np.array([predicted, measured])
    maps = []
    for title, values in (("predicted", wafer.predicted), ("measured", wafer.measured)):
        if not np.isnan(values[0, sites]).all():
            is_out = wafer.outside_spec(values)[0, sites]
            maps.append(WaferMap(layout, title, values[0, sites], both, out=is_out))
    return maps + difference_maps(wafer.settings, noise, {"measured − predicted": wafer.residual[0]})


def difference_maps(measurement: Measurement, noise: float, by_title: dict[str, Floats]) -> list["WaferMap"]:
    """Map vectors of differences, each in the order of `measurement.columns`, on one scale around zero.

    A vector with no value at any mapped site gets no map.
    """
    sites = mapped_sites(measurement)
    shown = {title: values[sites] for title, values in by_title.items() if not np.isnan(values[sites]).all()}
    if not shown:
        return []
    reach = max(np.nanmax(np.abs(list(shown.values()))), 3 * noise)  # an ordinary error stays pale
    span = np.array([-reach, reach])
    layout = Layout(measurement, noise)
    return [WaferMap(layout, title, values, span, _SIGNED) for title, values in shown.items()]


def mapped_sites(measurement: Measurement) -> list[int]:
    """Find the places of the sites that a map shows. It takes two that have coordinates."""
    known = {fold(site) for site in measurement.sites}
    located = [place for place, site in enumerate(measurement.columns) if fold(site) in known]
    return located[:: math.ceil(len(located) / _MOST_SITES)] if len(located) > 1 else []


@dataclass(frozen=True)
class ZoneOutline:
    path: str
    key: str  # what the caption says of it
    is_ring: bool = False


class Layout:
    """Where a measurement's mapped sites and zones lie in the drawing, in which y runs downward."""

    def __init__(self, measurement: Measurement, noise: float) -> None:
        self.measurement = measurement
        self.noise = noise
        self.names = [measurement.columns[place] for place in mapped_sites(measurement)]
        known = {fold(site): xy for site, xy in measurement.sites.items()}
        xy = np.array([known[fold(name)] for name in self.names])
        reach = float(np.hypot(*xy.T).max())
        radius = next((r for r in _WAFER_RADII if r / 2 < reach <= r), reach or 1)  # mm
        self.xy = xy * [1, -1] * _EDGE / radius
        self.points = self.xy.round().astype(int)
        gaps = np.linalg.norm(self.xy[:, None] - self.xy, axis=2)
        self.diameter = round(float(np.clip(0.94 * np.where(gaps > 0, gaps, _EDGE).min(), 6, 38)), 1)

    def path(self, sites: Bools, figure: str = "h.1") -> str:
        """Make an SVG path with a figure at each of these sites: by default, a dot."""
        return "".join(f"M{x} {y}{figure}" for x, y in self.points[sites].tolist())

    def zones(self, reach: float) -> list[ZoneOutline]:
        """Outline each zone, with circles or else with a sign that reaches so far around each site."""
        outlines = []
        signs = cycle(_SIGNS.items())
        for name, zone in self.measurement.zones.items():
            is_in = np.isin(self.names, zone.sites)
            if is_in.all() or not is_in.any():
                continue
            if ring := self._ring(name, is_in):
                outlines.append(ring)
            else:
                sign, figure = next(signs)
                path = self.path(is_in, figure.format(reach, 2 * reach))
                outlines.append(ZoneOutline(path, f"{sign} {name}"))
        return outlines

    def _ring(self, name: str, is_in: Bools) -> ZoneOutline | None:
        """Draw circles halfway between a zone's sites and the others, if circles can part them."""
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
        side = "outside" if len(within) else "inside"
        where = "between two dashed circles" if len(circles) == 2 else f"{side} a dashed circle"
        return ZoneOutline(path, f"{name}, {where}", is_ring=True)


class WaferMap:
    """All that templates/charts.html draws of one map. The colour `scale` covers the values of `span`."""

    def __init__(
        self,
        layout: Layout,
        title: str,
        values: Floats,
        span: Floats,
        scale: tuple[str, ...] = _LEVEL,
        out: Bools | None = None,
    ) -> None:
        low = float(np.nanmin(span))
        high = float(np.nanmax(span))
        share = (values - low) / (high - low or 1)
        shade = np.floor(share * len(scale)).clip(0, len(scale) - 1)  # NaN where there is no value
        known = np.flatnonzero(~np.isnan(values))
        unit = layout.measurement.unit
        self.title = title
        self.note = ""
        self.scale = scale
        self.ends = (rounded(low, layout.noise), rounded(high, layout.noise))
        self.diameter = layout.diameter
        self.surface = _surface(layout.xy / _EDGE, share, scale)
        self.sites = layout.path(~np.isnan(values))
        self.tips = [f"{layout.names[i]}\n{rounded(values[i], layout.noise, unit)}" for i in known]
        self.zones = layout.zones(4 if self.surface else layout.diameter / 2 + 2)
        self.out_of_spec = "" if out is None else layout.path(out)
        self.discs = {}  # the path of each colour
        if not self.surface:
            self.discs = {scale[int(i)]: layout.path(shade == i) for i in np.unique(shade[known])}
        self.labels = []  # x, y, the text, and whether it is on a dark disc. All sites have one, or none
        texts = {i: rounded(values[i], layout.noise) for i in known}
        fit = all(_CHARACTER_WIDTH * len(text) <= layout.diameter for text in texts.values())
        if fit and len(values) <= _MOST_LABELLED:
            self.labels = [(*layout.points[i], texts[i], scale[int(shade[i])] in _DARK) for i in known]


def worst_sites(view: MeasurementView) -> pl.DataFrame:
    """Give each wafer's worst site: its `x`, `y` and `value`, and whether that is `out` of spec."""
    x, y = view.table.select(worst_site_columns(view.profile, view.name)).get_columns()
    return pl.DataFrame({"x": x, "y": y, "value": view.measured[:, 0], "out": view.is_out_as_measured})


class WorstSiteMap:
    """Where some wafers' worst sites fall. A dot's area shows how many wafers have theirs there."""

    def __init__(self, title: str, sites: pl.DataFrame, profile: Profile, name: str, noise: float) -> None:
        measurement = profile.measurements[name]
        scale = _EDGE / (profile.maps[measurement.map or ""].diameter / 2)
        places = sites.group_by("x", "y", "out").agg(pl.len(), pl.max("value"))
        places = places.sort("out", "len", "x", "y", descending=[False, True, False, False])
        least, most = _WORST_SITE_WIDTHS
        self.title = title
        self.dots = []  # x, y, the diameter, whether its wafers failed, and a tip
        for x, y, is_out, wafers, value in places.rows():
            width = round(max(least, most * math.sqrt(wafers / sites.height)))
            worst = rounded(value, noise, measurement.unit)
            tip = f"x {x:g}, y {y:g} mm: {counted(wafers, 'wafer')}, up to {worst}"
            self.dots.append((round(x * scale), round(-y * scale), width, is_out, tip))
        by_site = places.group_by("x", "y").agg(pl.sum("len"), pl.max("value"))
        x, y, wafers = by_site.sort("len", "value").drop("value").row(-1)
        self.note = f"{wafers:,} of {counted(sites.height, 'scan')} at x {x:g}, y {y:g} mm"


def _surface(xy: Floats, shares: Floats, scale: tuple[str, ...]) -> str:
    """Interpolate between the sites, and give the data URI of a small PNG; or nothing if they are too few.

    `xy` is (sites, 2), within the unit circle. `shares` run from 0 to 1 along `scale`.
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
    shades = (heights.clip(0, 1) * (_SHADES - 1)).round().astype(np.uint8)

    colours = np.array([ImageColor.getrgb(colour) for colour in scale])
    places = np.linspace(0, len(scale) - 1, _SHADES)
    channels = [np.interp(places, np.arange(len(scale)), channel) for channel in colours.T]
    image = Image.fromarray(shades.reshape(_PIXELS, _PIXELS))
    image.putpalette(np.column_stack(channels).round().astype(np.uint8).tobytes())
    image.save(png := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _thin_plate(xy: Floats, values: Floats, grid: Floats) -> Floats:
    """Evaluate the thin-plate spline through the values, as scipy's RBFInterpolator does.

    Importing that would add a fifth to the time of a night's `score`.
    """

    def terms(points: Floats) -> Floats:
        squared = (points[:, :1] - xy[:, 0]) ** 2 + (points[:, 1:] - xy[:, 1]) ** 2
        return np.column_stack([squared * np.log(squared + 1e-30), np.ones(len(points)), points])

    at_sites = terms(xy) + _SLACK * np.eye(len(xy), len(xy) + 3)
    flat_far_away = np.hstack([at_sites[:, -3:].T, np.zeros((3, 3))])
    weights = np.linalg.solve(np.vstack([at_sites, flat_far_away]), np.append(values, [0, 0, 0]))
    return np.asarray(terms(grid) @ weights)
