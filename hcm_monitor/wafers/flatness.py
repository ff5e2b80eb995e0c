"""The figures of one full scan, its smooth shape, and the share of the wafer that it covers.

Positions are in mm from the centre. Only the points of the quality area count.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from hcm_monitor.profile import Measurement, ScanMap, exceeds
from hcm_monitor.stats import Bools, Floats, Ints

_ON_THE_LINE = 1e-9  # rounding must not move a point off the boundary on which it lies
_FEWEST_POINTS = 4  # of a site; a plane goes through any three
_RIDGE = 1e-10  # of the points' spread, so that points in one line have a plane too
_NEAR_CENTRE = 0.1  # of the radius: where bow needs a point

_CELLS = 64  # across the wafer, in the grid on which the coverage and the shape are worked out
_FEWEST_CELLS = 4  # a sparse scan's cells are larger
_POINTS_ACROSS_CELL = 1.5  # or more, so that a complete scan leaves no cell empty
_BANDWIDTH = 1 / 12  # of the radius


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


class _Areas:
    """A scan's points in the order of their sites or sectors. Each result has a value for each of those."""

    def __init__(self, points: list[Floats], area: Ints, centres: Floats, is_counted: Bools) -> None:
        order = area.argsort(kind="stable")  # which is a radix sort, for two bytes
        self._x, self._y, self._z = (values.take(order) for values in points)
        ends = area.take(order).searchsorted(np.arange(len(centres) + 1, dtype=area.dtype))
        occupied = np.flatnonzero(np.diff(ends))
        self._starts = ends[occupied]
        self._counts = np.diff(ends)[occupied]
        self._is_rated = is_counted[occupied] & (self._counts >= _FEWEST_POINTS)
        self.centres = centres[occupied][self._is_rated]
        self.coverage = self._is_rated.sum() / max(is_counted.sum(), 1)

    @cached_property
    def ranges(self) -> Floats:
        return self._ranges(self._z)

    @cached_property
    def flatness(self) -> Floats:
        """The range about each one's own plane."""
        x, y, z = self._x, self._y, self._z
        sums = [self._counts, self._sum(x), self._sum(y), self._sum(z)]
        sums += [self._sum(a * b) for a, b in ((x, x), (x, y), (y, y), (x, z), (y, z))]
        planes = Planes.of(np.array(sums))
        tilt = planes.slope_x.repeat(self._counts) * x + planes.slope_y.repeat(self._counts) * y
        return self._ranges(z - tilt)

    def _sum(self, values: Floats) -> Floats:
        return np.asarray(np.add.reduceat(values, self._starts))

    def _ranges(self, values: Floats) -> Floats:
        ranges = np.maximum.reduceat(values, self._starts) - np.minimum.reduceat(values, self._starts)
        return np.asarray(ranges[self._is_rated])


class Scan:
    """One wafer's points, as (3, points): x, y and the reading, which is NaN at a dropout."""

    def __init__(self, points: Floats, settings: ScanMap) -> None:
        self._settings = settings
        x, y, z = points
        squared_radius = x * x + y * y
        is_inside = squared_radius <= (settings.radius + _ON_THE_LINE) ** 2
        is_read = is_inside & ~np.isnan(z)
        self._x, self._y, self._squared_radius = x[is_read], y[is_read], squared_radius[is_read]
        self._z = z[is_read]
        self._share_read = len(self._z) / max(int(np.count_nonzero(is_inside)), 1)
        self._mean = float(self._z.mean()) if len(self._z) else math.nan
        self._z -= self._mean  # nanometres of flatness would otherwise be lost in the sums

    def values(self, measurement: Measurement) -> list[float] | None:
        """Give the shape's sites, or the figure and any worst site's x and y. None for too few points."""
        if self.coverage() < self._settings.min_coverage:
            return None
        match measurement.figure:
            case None:
                return list(self._shape())
            case "mean":
                return [self._mean]
            case "gbir":
                return [float(np.ptp(self._z))]
            case "gflr" | "warp":
                return [float(np.ptp(self._about_plane))]
            case "bow":
                return self._bow()
        return self._of_areas(measurement)

    def coverage(self, from_radius: float = 0) -> float:
        """Give the share of the quality area that has readings, or of its ring beyond a radius."""
        cells = _cells_between(from_radius, self._settings.radius)
        return min(self._share_read, int(np.count_nonzero(self._is_covered.take(cells))) / len(cells))

    def _of_areas(self, measurement: Measurement) -> list[float] | None:
        is_of_edge = measurement.figure == "esfqr"
        areas = self._sectors if is_of_edge else self._sites
        coverage = self.coverage(self._settings.edge_from if is_of_edge else 0)
        if min(coverage, areas.coverage) < self._settings.min_coverage:
            return None
        if measurement.sfqr:
            return [100 * np.mean(~exceeds(areas.flatness, measurement.sfqr))]
        by_area = areas.ranges if measurement.figure == "sbir" else areas.flatness
        return [by_area.max(), *areas.centres[by_area.argmax()]]

    def _bow(self) -> list[float] | None:
        nearest = self._squared_radius.min()
        if nearest > (_NEAR_CENTRE * self._settings.radius) ** 2:
            return None
        return [self._about_plane[self._squared_radius <= nearest + _ON_THE_LINE].mean()]

    @cached_property
    def _about_plane(self) -> Floats:
        x, y, z = self._x, self._y, self._z
        plane = Planes.of(np.array([len(z), x.sum(), y.sum(), z.sum(), x @ x, x @ y, y @ y, x @ z, y @ z]))
        return np.asarray(z - (plane.slope_x * x + plane.slope_y * y + plane.level))

    @cached_property
    def _sites(self) -> _Areas:
        corner, rows, centres, is_counted = _site_grid(self._settings)
        width, height = self._settings.site.size
        site = _step_of(self._x, corner[0], width) * rows + _step_of(self._y, corner[1], height)
        return _Areas([self._x, self._y, self._z], site, centres, is_counted)

    @cached_property
    def _sectors(self) -> _Areas:
        settings = self._settings
        count = round(360 / settings.sector.angle)
        step = 2 * math.pi / count
        at_edge = np.flatnonzero(self._squared_radius >= max(settings.edge_from - _ON_THE_LINE, 0) ** 2)
        x, y, z = (values.take(at_edge) for values in (self._x, self._y, self._z))
        sector = _step_of(np.arctan2(y, x), -2 * math.pi, step) % count
        angles = (np.arange(count) + 0.5) * step
        centres = (
            np.column_stack([np.cos(angles), np.sin(angles)]) * (settings.edge_from + settings.radius) / 2
        )
        return _Areas([x, y, z], sector, centres.round(1), np.ones(count, dtype=bool))

    @cached_property
    def _cell(self) -> Ints:
        reach = self._settings.radius * (1 + 1e-6)  # so that a point on the circle is in a cell too
        column, row = (_step_of(axis, -reach, 2 * reach / _CELLS) for axis in (self._x, self._y))
        return np.asarray(column * _CELLS + row, dtype=np.intp)

    @cached_property
    def _counts(self) -> Ints:
        return np.bincount(self._cell, minlength=_CELLS**2)

    @cached_property
    def _is_covered(self) -> Bools:
        """Mark the cells that have a reading. A sparse scan has them joined, four at a time."""
        across = _CELLS
        while across > max(_FEWEST_CELLS, math.sqrt(len(self._z)) / _POINTS_ACROSS_CELL):
            across //= 2
        column, row = np.indices((_CELLS, _CELLS)).reshape(2, -1) // (_CELLS // across)
        joined = column * across + row
        return np.asarray(np.bincount(joined, self._counts)[joined] > 0)

    def _shape(self) -> Floats:
        """Fit a plane about each of the shape's sites, to the cells' means: a local linear regression."""
        n = self._counts
        x, y, z = (np.bincount(self._cell, each, len(n)) / n.clip(1) for each in (self._x, self._y, self._z))
        sums = n * np.array([np.ones(len(n)), x, y, z, x * x, x * y, y * y, x * z, y * z])
        sites, weights = _shape_weights(self._settings)
        planes = Planes.of(sums @ weights)
        return self._mean + planes.level + planes.slope_x * sites[:, 0] + planes.slope_y * sites[:, 1]


def _step_of(values: Floats, start: float, step: float) -> Ints:
    """Count the whole steps from `start`, which is below every value. A boundary belongs to the next step."""
    return np.asarray((values / step + (_ON_THE_LINE - start / step)).astype(np.int16))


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
def _cells_between(inner: float, radius: float) -> Ints:
    radii = np.hypot(*_cell_centres(radius))
    return np.flatnonzero((radii >= inner) & (radii <= radius))


@lru_cache
def _shape_weights(settings: ScanMap) -> tuple[Floats, Floats]:
    """Give the shape's sites, and each cell's weight as (cells, sites). Long tails serve a sparse scan."""
    sites = np.array(settings.shape_sites)
    squared = np.square(_cell_centres(settings.radius).T[:, None] - sites).sum(2)
    return sites, (1 + squared / (_BANDWIDTH * settings.radius) ** 2) ** -4
