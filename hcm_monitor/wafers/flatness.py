"""The figures of one full scan, its smooth shape, and what it covers of the wafer.

Positions are in mm from the centre. Only the points of the quality area count.
"""

import base64
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from hcm_monitor.profile import Measurement, ScanMap, exceeds
from hcm_monitor.profile.measurement import WITH_WORST_SITE
from hcm_monitor.stats import Bools, Floats, Ints

_ON_THE_LINE = 1e-9  # rounding must not move a point off the boundary on which it lies
_FEWEST_POINTS = 4  # of a site; a plane goes through any three
_RIDGE = 1e-10  # of the points' spread, so that points in one line have a plane too
_MOST_OFF_WAFER = 0.25  # of the points; a square raster has 0.21 in its corners
_SHORT_OF_EDGE = 1  # mm, by which a gauge's edge may differ from the profile's
_IN_HOLES = 0.2  # of what min_coverage lets be missing. A gauge tends to drop out on a defect
_NEAR_CENTRE = 0.1  # of the radius: where bow needs a point

_CELLS = 64  # across the wafer, in the grid on which the coverage and the shape are worked out
_FEWEST_CELLS = 4  # a sparse scan's cells are larger
_POINTS_ACROSS_CELL = 1.5  # or more, so that a complete scan leaves no cell empty
_CELLS_FOR_LINES = 16  # at least, where the points lie close together on lines that are far apart
_BETWEEN_LINES = 0.05  # of the area
_BANDWIDTH = 1 / 12  # of the radius

_PIXELS = 601  # across the wafer, in a footprint: 0.5 mm apart on one of 300 mm
_USUAL = 90  # the percentile of the distances to the nearest reading: 0.56 of a square grid's spacing
_REACH = 1.6  # times that, within which a failing point needs a reading. Others, with dropouts, get twice

# The pixels that have a reading, packed as text; and by measurement, those of its lowest and highest point.
Footprint = tuple[str, dict[str, list[int]]]


@dataclass(frozen=True)
class Planes:
    """Least-squares planes, one for each group of points."""

    level: Floats  # at the wafer's centre
    slope_x: Floats
    slope_y: Floats

    @classmethod
    def of(cls, sums: Floats) -> "Planes":
        """Fit them from (9, groups): the count, and the sums of x, y, z, xx, xy, yy, xz and yz."""
        x, y, z, xx, xy, yy, xz, yz = sums[1:] / sums[0]
        ridge = _RIDGE * (xx - x * x + yy - y * y + 1)
        var_x = xx - x * x + ridge
        var_y = yy - y * y + ridge
        cov_xy = xy - x * y
        cov_xz = xz - x * z
        cov_yz = yz - y * z
        determinant = var_x * var_y - cov_xy**2
        slope_x = (cov_xz * var_y - cov_yz * cov_xy) / determinant
        slope_y = (cov_yz * var_x - cov_xz * cov_xy) / determinant
        return cls(z - slope_x * x - slope_y * y, slope_x, slope_y)


@dataclass(frozen=True)
class _Areas:
    """A scan's sites or sectors: those that count, and have points enough to be rated."""

    centres: Floats
    ranges: Floats
    flatness: Floats  # the range about each one's own plane
    coverage: float  # the share of those that count
    points: tuple[Floats, ...]  # x, y, z, and z about its area's plane
    spans: Ints  # where each area's points start and end

    @classmethod
    def of(cls, points: Sequence[Floats], area: Ints, centres: Floats, is_counted: Bools) -> "_Areas":
        order = area.argsort(kind="stable")  # which is a radix sort, for two bytes
        x, y, z = (values.take(order) for values in points)
        ends = area.take(order).searchsorted(np.arange(len(centres) + 1, dtype=area.dtype))
        occupied = np.flatnonzero(np.diff(ends))
        starts = ends[occupied]
        counts = np.diff(ends)[occupied]
        is_rated = is_counted[occupied] & (counts >= _FEWEST_POINTS)

        sums = [counts, *(np.add.reduceat(values, starts) for values in (x, y, z))]
        sums += [np.add.reduceat(a * b, starts) for a, b in ((x, x), (x, y), (y, y), (x, z), (y, z))]
        planes = Planes.of(np.array(sums))
        level = z - planes.slope_x.repeat(counts) * x - planes.slope_y.repeat(counts) * y
        ranges, flatness = (
            np.maximum.reduceat(each, starts) - np.minimum.reduceat(each, starts) for each in (z, level)
        )
        coverage = is_rated.sum() / max(is_counted.sum(), 1)
        centres, ranges, flatness = (each[is_rated] for each in (centres[occupied], ranges, flatness))
        spans = np.column_stack([starts, starts + counts])[is_rated]
        return cls(centres, ranges, flatness, coverage, (x, y, z, level), spans)

    def values(self, measurement: Measurement) -> list[float]:
        if not len(self.centres):
            return []
        if measurement.sfqr:
            return [100 * np.mean(~exceeds(self.flatness, measurement.sfqr))]
        by_area = self.ranges if measurement.figure == "sbir" else self.flatness
        return [by_area.max(), *self.centres[by_area.argmax()]]

    def worst(self, measurement: Measurement) -> list[Floats]:
        """Give the x, y and height of the worst area's points."""
        is_sbir = measurement.figure == "sbir"
        start, end = self.spans[(self.ranges if is_sbir else self.flatness).argmax()]
        x, y, z, level = (each[start:end] for each in self.points)
        return [x, y, z if is_sbir else level]


@dataclass(frozen=True)
class Summary:
    # By measurement: a shape's sites, or a figure and any worst site's x and y.
    values: dict[str, list[float]]
    fault: str  # why the other measurements have none
    footprint: Footprint | None = None
    is_stuck: bool = False  # it has the same reading everywhere


def summarise(points: Floats, settings: ScanMap, measurements: Mapping[str, Measurement]) -> Summary:
    """Work out the measurements that a scan covers enough for, and any range that fails as far as it goes.

    `points` is (3, points): x, y and the reading, which is NaN at a dropout.
    """
    scan = _Scan(points, settings)
    if len(scan.z) < _FEWEST_POINTS:
        return Summary({}, "it has no readings in the quality area")
    sites = cache(scan.sites)
    sectors = cache(scan.sectors)
    about_plane = cache(scan.about_plane)

    def values_and_coverage(measurement: Measurement) -> tuple[list[float], float]:
        match measurement.figure:
            case None:
                return list(scan.shape()), 1
            case "mean":
                return [scan.mean], 1
            case "gbir":
                return [float(np.ptp(scan.z))], 1
            case "gflr" | "warp":
                return [float(np.ptp(about_plane()))], 1
            case "bow":
                return scan.at_centre(about_plane()), 1
            case "esfqr":
                coverage = min(sectors().coverage, scan.coverage(settings.edge_from))
                return sectors().values(measurement), coverage
            case "sbir" | "sfqr" | "usable_area":
                return sites().values(measurement), sites().coverage

    def extremes(measurement: Measurement) -> list[int]:
        if measurement.figure in ("gbir", "gflr", "warp"):
            x, y, heights = scan.x, scan.y, scan.z if measurement.figure == "gbir" else about_plane()
        else:
            x, y, heights = (sectors() if measurement.figure == "esfqr" else sites()).worst(measurement)
        ends = [heights.argmin(), heights.argmax()]
        return [int(each) for each in _pixel_at(x[ends], y[ends], settings)]

    fault = scan.fault()
    found = {}
    for name, measurement in measurements.items():
        values, coverage = values_and_coverage(measurement)
        is_whole = not fault and coverage >= settings.min_coverage
        if values and (is_whole or _fails_already(measurement, values[0])):
            found[name] = values
    fault = fault or "it has too few points at its sites, its edge or its centre"
    ranges = [name for name in found if measurements[name].figure not in (None, "mean", "bow")]
    footprint = (scan.pixels, {name: extremes(measurements[name]) for name in ranges})
    return Summary(found, fault, footprint, is_stuck=not np.ptp(scan.z))


def covers(rescan: Footprint | None, failing: Footprint | None, name: str, settings: ScanMap) -> bool:
    """Tell whether a rescan has readings at a failing figure's extremes, and no new gap elsewhere.

    Earlier releases kept no footprint. Such a rescan covers all, and such a failing scan had no gap.
    """
    if rescan is None:
        return True
    axis = np.linspace(-settings.diameter / 2, settings.diameter / 2, _PIXELS)
    is_inside = np.hypot(axis, axis[:, None]).ravel() <= settings.radius
    distances = [_to_nearest_reading(each[0]) for each in (rescan, failing) if each]
    reach = min(_reach_of(each[is_inside]) for each in distances)
    if not failing:
        return bool(distances[0][is_inside].max() <= 2 * reach)
    at_points = distances[0][is_inside & (distances[1] == 0)]  # next to 0 if the scans share their positions
    at_extremes = distances[0][failing[1].get(name, [])]
    return bool((at_points <= 2 * reach).all() and (at_extremes <= min(reach, _reach_of(at_points))).all())


def _reach_of(distances: Floats) -> float:
    return _REACH * max(float(np.percentile(distances, _USUAL)), 1) if len(distances) else 0


def _pixel_at(x: Floats, y: Floats, settings: ScanMap) -> Ints:
    rim = settings.diameter / 2
    step = settings.diameter / (_PIXELS - 1)
    column, row = (_step_of(axis.clip(-rim, rim), -rim - step / 2, step) for axis in (x, y))
    return row.astype(np.intp) * _PIXELS + column


def _to_nearest_reading(pixels: str) -> Floats:
    """Give each pixel's distance, in pixels."""
    from scipy.ndimage import distance_transform_edt  # slow to import, and only a rescan needs it

    is_read = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(pixels)), np.uint8))
    return np.ravel(distance_transform_edt(is_read[: _PIXELS**2].reshape(_PIXELS, _PIXELS) == 0))


def _fails_already(measurement: Measurement, value: float) -> bool:
    """Tell whether a range over some of the points, which more can only widen, is over every upper limit."""
    limits = [each.upper for each in measurement.all_limits if each.upper is not None]
    return measurement.figure in ("gbir", *WITH_WORST_SITE) and bool(limits and exceeds(value, max(limits)))


class _Scan:
    """The points of the quality area that have a reading. `z` is that less their `mean`."""

    def __init__(self, points: Floats, settings: ScanMap) -> None:
        self._settings = settings
        x, y, z = points
        with np.errstate(over="ignore"):
            squared_radius = x * x + y * y
        is_inside = squared_radius <= (settings.radius + _ON_THE_LINE) ** 2
        has_reading = ~np.isnan(z)
        is_read = is_inside & has_reading
        is_off_wafer = has_reading & (squared_radius > (settings.diameter / 2 + _SHORT_OF_EDGE) ** 2)
        self._share_off_wafer = np.count_nonzero(is_off_wafer) / len(z)
        self.x, self.y, self.z, self._squared_radius = (each[is_read] for each in (x, y, z, squared_radius))
        self._share_read = len(self.z) / max(int(np.count_nonzero(is_inside)), 1)
        is_marked = np.zeros(_PIXELS**2, dtype=bool)
        is_marked[_pixel_at(x[has_reading], y[has_reading], settings)] = True
        self.pixels = base64.b64encode(zlib.compress(np.packbits(is_marked).tobytes(), level=1)).decode()
        self.mean = float(self.z.mean()) if len(self.z) else math.nan
        self.z -= self.mean  # nanometres of flatness would otherwise be lost in the sums

        self._cell = self._cell_of(self.x, self.y)
        self._counts = np.bincount(self._cell, minlength=_CELLS**2)
        self._across = _CELLS  # of the cells on which the coverage is judged
        while self._across > max(_FEWEST_CELLS, math.sqrt(len(self.z)) / _POINTS_ACROSS_CELL):
            self._across //= 2
        while self._across > _CELLS_FOR_LINES and self._gain_when_joined() > _BETWEEN_LINES:
            self._across //= 2

    def _cell_of(self, x: Floats, y: Floats) -> Ints:
        reach = self._settings.radius * (1 + 1e-6)  # so that a point on the circle is in a cell too
        column, row = (_step_of(axis, -reach, 2 * reach / _CELLS) for axis in (x, y))
        return (column * _CELLS + row).astype(np.intp)

    def _gain_when_joined(self) -> float:
        """Give the coverage that larger cells add: little at a hole, and much between lines or spokes."""
        cells = _cells_between(0, self._settings.radius)
        return float(
            self._is_empty(self._across)[cells].mean() - self._is_empty(self._across // 2)[cells].mean()
        )

    def fault(self) -> str:
        """Say why the scan gives no figure at all, if it does not."""
        settings = self._settings
        if self._share_off_wafer > _MOST_OFF_WAFER:
            return f"over a quarter of its points lie off a wafer of {settings.diameter:g} mm"
        if self.coverage() < settings.min_coverage:
            return f"it covers under {settings.min_coverage:.0%} of the quality area"
        if self._holes() > _IN_HOLES * (1 - settings.min_coverage):
            return f"holes take over {_IN_HOLES * (1 - settings.min_coverage):.0%} of the quality area"
        if self._stops_short():
            return f"it stops short of the quality area's edge, at {settings.radius:g} mm"
        return ""

    def _stops_short(self) -> bool:
        """Tell whether there was room for two more points, and for another ring of a polar scan."""
        radius = self._settings.radius
        furthest = math.sqrt(self._squared_radius.max())
        room = radius - _SHORT_OF_EDGE - furthest
        if room <= 2 * radius * math.sqrt(math.pi / len(self.z)):
            return False
        further_in = self._squared_radius[self._squared_radius < (furthest - _SHORT_OF_EDGE) ** 2]
        return room > furthest - math.sqrt(further_in.max(initial=0))

    def coverage(self, from_radius: float = 0) -> float:
        """Give the share of the quality area that has readings, or of its ring beyond a radius."""
        is_empty = self._is_empty(self._across)[_cells_between(from_radius, self._settings.radius)]
        return min(self._share_read, 1 - float(is_empty.mean()))

    def _holes(self) -> float:
        """Give the share of the area in cells of twice the size that are empty, and clear of the rim."""
        radius = self._settings.radius
        across = max(self._across // 2, _FEWEST_CELLS)
        is_empty = self._is_empty(across)[_cells_between(0, radius, 1 - 1 / across)]
        return float(is_empty.sum() / len(_cells_between(0, radius)))

    def _is_empty(self, across: int) -> Bools:
        joined = _joined_cells(across)
        return np.asarray(np.bincount(joined, self._counts)[joined] == 0)

    def about_plane(self) -> Floats:
        x, y, z = self.x, self.y, self.z
        products = [np.einsum("i,i", a, b) for a, b in ((x, x), (x, y), (y, y), (x, z), (y, z))]
        plane = Planes.of(np.array([len(z), x.sum(), y.sum(), z.sum(), *products]))
        return np.asarray(z - (plane.slope_x * x + plane.slope_y * y + plane.level))

    def at_centre(self, values: Floats) -> list[float]:
        nearest = self._squared_radius.min()
        if nearest > (_NEAR_CENTRE * self._settings.radius) ** 2:
            return []
        return [values[self._squared_radius <= nearest + _ON_THE_LINE].mean()]

    def sites(self) -> _Areas:
        corner, rows, centres, is_counted = _site_grid(self._settings)
        width, height = self._settings.site.size
        site = _step_of(self.x, corner[0], width) * rows + _step_of(self.y, corner[1], height)
        return _Areas.of([self.x, self.y, self.z], site, centres, is_counted)

    def sectors(self) -> _Areas:
        settings = self._settings
        count = round(360 / settings.sector.angle)
        step = 2 * math.pi / count
        at_edge = np.flatnonzero(self._squared_radius >= max(settings.edge_from - _ON_THE_LINE, 0) ** 2)
        x, y, z = (values.take(at_edge) for values in (self.x, self.y, self.z))
        sector = _step_of(np.arctan2(y, x), -2 * math.pi, step) % count
        angles = (np.arange(count) + 0.5) * step
        middle = (settings.edge_from + settings.radius) / 2
        centres = middle * np.column_stack([np.cos(angles), np.sin(angles)])
        return _Areas.of([x, y, z], sector, centres.round(1), np.ones(count, dtype=bool))

    def shape(self) -> Floats:
        """Fit a plane about each of the shape's sites, to the cells' means: a local linear regression."""
        n = self._counts
        x, y, z = (np.bincount(self._cell, each, len(n)) / n.clip(1) for each in (self.x, self.y, self.z))
        sums = n * np.array([np.ones(len(n)), x, y, z, x * x, x * y, y * y, x * z, y * z])
        sites, weights = _shape_weights(self._settings)
        planes = Planes.of(np.array([weights @ each for each in sums]))  # too small to wake BLAS's threads
        return self.mean + planes.level + planes.slope_x * sites[:, 0] + planes.slope_y * sites[:, 1]


def _step_of(values: Floats, start: float, step: float) -> Ints:
    """Count the whole steps from `start`, which is below every value. A boundary belongs to the next step."""
    return np.asarray((values * (1 / step) + (_ON_THE_LINE - start / step)).astype(np.int16))


@lru_cache
def _site_grid(settings: ScanMap) -> tuple[Floats, int, Floats, Bools]:
    """Give the grid's lowest corner, its sites in a column, each site's centre, and which sites count."""
    size = np.array(settings.site.size)
    steps = np.ceil(settings.radius / size).astype(int) + 1  # to each side of the site at the centre
    corner = np.mod(settings.site.offset, size) - steps * size
    columns, rows = 2 * steps + 1
    centres = corner + (np.indices((columns, rows)).reshape(2, -1).T + 0.5) * size
    furthest = np.abs(centres) + (0 if settings.site.partial else size / 2)
    return corner, int(rows), centres, np.hypot(*furthest.T) <= settings.radius + _ON_THE_LINE


@lru_cache
def _cell_centres(radius: float) -> Floats:
    """Give (2, cells)."""
    return np.asarray(((np.indices((_CELLS, _CELLS)).reshape(2, -1) + 0.5) * 2 / _CELLS - 1) * radius)


@lru_cache
def _joined_cells(across: int) -> Ints:
    """Give each cell its number in a grid of larger ones, which a sparse scan is judged on."""
    column, row = np.indices((_CELLS, _CELLS)).reshape(2, -1) // (_CELLS // across)
    return np.asarray(column * across + row)


@lru_cache
def _cells_between(inner: float, radius: float, share_of_radius: float = 1) -> Ints:
    radii = np.hypot(*_cell_centres(radius))
    return np.flatnonzero((radii >= inner) & (radii <= share_of_radius * radius))


@lru_cache
def _shape_weights(settings: ScanMap) -> tuple[Floats, Floats]:
    """Give the shape's sites, and each cell's weight as (sites, cells). Long tails serve a sparse scan."""
    sites = np.array(settings.shape_sites)
    squared = np.square(_cell_centres(settings.radius).T - sites[:, None]).sum(2)
    return sites, (1 + squared / (_BANDWIDTH * settings.radius) ** 2) ** -4
