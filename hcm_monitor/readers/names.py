"""Column names: patterns, sites named by their coordinates, and the roles that a profile gives them."""

import difflib
import fnmatch
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import product
from statistics import median

import polars as pl

from hcm_monitor.profile import ColumnOrigin, Profile, fold
from hcm_monitor.wording import some

MAX_COLUMNS = 20_000  # a wider table probably has its wafers in columns
_NUMBER_WIDTH = 24  # more digits than a number in a name has

# Inside the reader a user's column has a prefix, so that it is never a regex to polars, nor one of our own.
_PER_WAFER = "="
_VARYING = "~"


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


@lru_cache(maxsize=4096)
def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(fold(pattern).replace("[", "[[]")))  # brackets stand for themselves


def matches(pattern: str, name: str) -> bool:
    return pattern == "*" or _compile(pattern).match(fold(name)) is not None


class Selection:
    """Names and patterns, to test many columns against."""

    def __init__(self, names: Iterable[str]) -> None:
        self.exact = {fold(name) for name in names}
        self.patterns = [name for name in self.exact if is_pattern(name)]

    def __contains__(self, name: str) -> bool:
        return fold(name) in self.exact or any(matches(pattern, name) for pattern in self.patterns)


def natural_order(name: str) -> tuple[list[str], str]:
    """Make a sort key that puts site_2 before site_10."""
    parts = re.split(r"(\d+)", fold(name))
    padded = [part.zfill(_NUMBER_WIDTH) if part.isdigit() else part for part in parts]
    return padded, name


def name_by_position(position: int) -> str:
    """Name a column that has an empty header, as a profile does."""
    return f"(column {position + 1})"


@lru_cache(maxsize=MAX_COLUMNS)
def per_wafer_name(name: str) -> str:
    """Give the reader's name for a user's column that has one value per wafer."""
    return _PER_WAFER + fold(name)


def varying_name(name: str) -> str:
    """Give the reader's name for a user's column that has many values per wafer."""
    return varying_prefix(fold(name))


def varying_prefix(folded: str) -> str:
    return _VARYING + folded


def per_wafer_columns(columns: Iterable[str]) -> list[str]:
    return [column for column in columns if column.startswith(_PER_WAFER)]


def varying_columns(columns: Iterable[str]) -> list[str]:
    return [column for column in columns if column.startswith(_VARYING)]


def without_prefix(column: str) -> str:
    """Give the user's name, folded, behind one of the reader's."""
    return column[1:]


def suggest(name: str, among: Sequence[str]) -> str:
    """Write a sentence that helps to mend a name that was not found."""
    if not among:
        return "No column fits the profile."
    spelled = {fold(other): other for other in among}
    close = difflib.get_close_matches(fold(name), spelled, n=3)
    if close:
        return f"The nearest: {some(spelled[key] for key in close)}."
    return f"The columns are: {some(among, most=8)}."


# Sites that are named by their coordinates, as in `thk_x-19_y38`. A gauge's stage never stops twice at the
# very same spot, and two recipes may round one grid differently, so points close together are one site.

Point = tuple[float, float]  # mm from the centre

DECIMALS = 1  # of a coordinate in a name
USUAL_MAX_OFFSET = 0.75  # mm; enough for coordinates that were rounded to whole ones
_SHARE_OF_SPACING = 1 / 3  # so that a point midway between two sites is neither
_STRAY_SHARE = 0.1  # of the readings of a site
_STRAY_RADIUS = 3  # times the largest offset
_PLACED = re.compile(r"(|.*_)x(-?\d+(?:\.\d)?)_y(-?\d+(?:\.\d)?)")


def split_name(name: str) -> tuple[str, Point] | None:
    """Split `thk_x-19_y38` into `thk_` and (-19, 38). None for a name with no coordinates."""
    found = _PLACED.fullmatch(name)
    return (found[1], (float(found[2]), float(found[3]))) if found else None


def name_at(prefix: str, point: Point) -> str:
    x, y = (f"{round(axis, DECIMALS) + 0.0:.{DECIMALS}f}".removesuffix(".0") for axis in point)  # never -0
    return f"{prefix}x{x}_y{y}"


class _Neighbours:
    """Points in a square grid, so that finding the nearest costs the same however many there are."""

    def __init__(self, radius: float, points: Iterable[Point] = ()) -> None:
        self._radius = radius
        self._squares: dict[tuple[int, ...], list[Point]] = defaultdict(list)
        for point in points:
            self.add(point)

    def add(self, point: Point) -> None:
        self._squares[self._square(point)].append(point)

    def around(self, point: Point) -> list[Point]:
        """List those within the radius, the nearest first."""
        column, row = self._square(point)
        squares = product(range(column - 1, column + 2), range(row - 1, row + 2))
        near = [(math.dist(point, other), other) for each in squares for other in self._squares.get(each, ())]
        return [other for distance, other in sorted(near) if round(distance, 6) <= self._radius]

    def _square(self, point: Point) -> tuple[int, ...]:
        return tuple(math.floor(axis / max(self._radius, 1)) for axis in point)


def nearest_sites(names: Iterable[str], known: Collection[str], max_offset: float) -> dict[str, str]:
    """Find, for each name that is not known, the known one of the same reading within `max_offset`."""
    unknown = {name: parts for name in names if name not in known and (parts := split_name(name))}
    if not unknown:
        return {}
    spelling = {parts: name for name in known if (parts := split_name(name))}
    sites: dict[str, _Neighbours] = defaultdict(lambda: _Neighbours(max_offset))
    for prefix, point in spelling:
        sites[prefix].add(point)
    return {
        name: spelling[prefix, near[0]]
        for name, (prefix, point) in unknown.items()
        if (near := sites[prefix].around(point))
    }


def max_offset_for(wafers: Iterable[Collection[Point]]) -> float:
    """Choose how far a point may lie from its site, by how close together the usual wafer's points are."""
    radius = USUAL_MAX_OFFSET / _SHARE_OF_SPACING
    spacings = []
    for points in wafers:
        earlier = _Neighbours(radius)
        spacing = radius
        for point in points:
            if near := earlier.around(point):
                spacing = min(spacing, math.dist(point, near[0]))
            earlier.add(point)
        spacings.append(spacing)
    return round(median(spacings or [radius]) * _SHARE_OF_SPACING, 2)


def site_centres(readings: Mapping[Point, int], max_offset: float) -> list[Point]:
    """Gather points into sites, the most read first, and give the mean position of each site's readings.

    A few stray readings beside a site make no site of their own, which nearly every wafer would lack.
    """
    points = _Neighbours(max_offset, readings)
    sites = _Neighbours(_STRAY_RADIUS * max_offset)
    totals: dict[Point, int] = {}
    left = set(readings)
    for seed in sorted(readings, key=lambda point: (-readings[point], point)):
        if seed not in left:
            continue
        near = [point for point in points.around(seed) if point in left]
        total = sum(readings[point] for point in near)
        x, y = (sum(readings[point] * point[axis] for point in near) / total for axis in (0, 1))
        centre = (round(x, DECIMALS), round(y, DECIMALS))
        if seed not in points.around(centre):
            centre = seed
        left -= set(points.around(centre))
        if not any(total < _STRAY_SHARE * totals[site] for site in sites.around(centre)):
            sites.add(centre)
            totals[centre] = total
    return list(totals)


class ColumnRoles:
    """The role that a profile gives to each column of the logs, or of the metrology: measurements only."""

    def __init__(self, profile: Profile, *, metrology: bool) -> None:
        self.profile = profile
        self.metrology = metrology

        numbers: list[str] = []
        text = [profile.columns.gauge] if profile.columns.gauge else []
        for measurement in profile.measurements.values():
            if not measurement.map:
                (text if measurement.kind == "class" else numbers).extend(measurement.columns)
        if not metrology:
            numbers += [*profile.inputs, *origin_columns(profile)]
            text += [*profile.columns.context, *profile.columns.batch]
        self.numbers = Selection(numbers)
        self._parameters = Selection(_at_any_point(numbers, profile))
        self.text = Selection(text)
        self.results = Selection(_at_any_point(measurement_columns(profile), profile))
        self.labels = {fold(name) for name in profile.labels()}
        self._worked_out = {fold(name) for name in (*derived_measurements(profile), *map_columns(profile))}
        # A derived id is in the file under the name of the column that it is made from.
        made_from = {fold(name): rule.column for name, rule in profile.derived.items()}
        self._wafer_ids = {fold(made_from.get(fold(name), name)) for name in profile.columns.wafer}
        self._raw_readings = Selection(_raw_readings(profile, metrology))
        self._own_names = {fold(other): name for name, others in profile.aliases.items() for other in others}

    def own_name(self, name: str) -> str:
        """Give the profile's name for a column that may go by an alias."""
        return self._own_names.get(fold(name), name) if self._own_names else name

    def is_gauge_table(self, header: Sequence[str]) -> bool:
        """Say whether a file among the logs has `columns.measured_at`, and nothing of the process."""
        profile = self.profile
        measured_at = profile.columns.measured_at_columns
        if not measured_at or fold(measured_at[0]) not in map(fold, header):
            return False
        signals = profile.traces.signals if profile.traces else ()
        parameters = [profile.long.parameters.name] if profile.long.parameters else []
        process = Selection([*profile.inputs, *signals, *parameters, *profile.columns.time_columns])
        results = Selection([*measurement_columns(profile), *profile.point_columns(), *measured_at])
        return not any(name in process and name not in results for name in header if name.strip())

    def is_number(self, name: str, is_parameter: bool = False) -> bool:
        folded = fold(name)
        if folded in self.labels or folded in self._worked_out:
            return False
        return name in (self._parameters if is_parameter else self.numbers) and name not in self.text

    def wafer_ids_among(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if fold(self.own_name(name.lstrip("#\ufeff"))) in self._wafer_ids}

    def has_readings(self, header: Sequence[str]) -> bool:
        return any(self.is_number(name) or name in self._raw_readings for name in map(self.own_name, header))

    def count_known(self, header: Sequence[str]) -> int:
        """Count the names that have a role."""
        roles = (self.numbers, self.text, self._raw_readings)
        names = [self.own_name(name) for name in header if name.strip()]
        return sum(fold(name) in self.labels or any(name in role for role in roles) for name in names)

    def sentinels(self, *names: str) -> list[float]:
        """List the values that mean "no reading" under any of these names."""
        sentinels: list[float] = []
        for pattern, values in self.profile.missing.items():
            if any(matches(pattern, name) for name in names):
                sentinels += values
        return sentinels


def value_types(profile: Profile) -> dict[str, pl.DataType]:
    """Give the types of the columns of `Wafers.values`, in order."""
    types: dict[str, pl.DataType] = dict.fromkeys(
        [*profile.columns.context, *profile.columns.batch], pl.String()
    )
    types |= dict.fromkeys([*profile.inputs, *origin_columns(profile)], pl.Float64())
    for name, measurement in profile.measurements.items():
        dtype = pl.String() if measurement.kind == "class" else pl.Float64()
        types |= dict.fromkeys(profile.readings(name), dtype)
    return types | dict.fromkeys(gauge_columns(profile).values(), pl.String())


def reader_types(profile: Profile) -> dict[str, pl.DataType]:
    """Give the type of every column with one value per wafer that the reader keeps, by the reader's name."""
    types = value_types(profile)
    if profile.columns.gauge:
        types[profile.columns.gauge] = pl.String()
    types |= dict.fromkeys(map(fault_column, profile.maps), pl.String())
    return {per_wafer_name(name): dtype for name, dtype in types.items()}


def gauge_columns(profile: Profile) -> dict[str, str]:
    """Name, for each measurement that a gauge gives, the column of `Wafers.values` that has the gauge."""
    if not profile.columns.gauge:
        return {}
    gauged = [name for name, measurement in profile.measurements.items() if measurement.columns]
    return {name: f"(gauge of {name})" for name in gauged}


def origin_columns(profile: Profile) -> list[str]:
    origins = [measurement.origin for measurement in profile.measurements.values()]
    return [name for origin in origins if isinstance(origin, ColumnOrigin) for name in origin.column]


def derived_measurements(profile: Profile) -> list[str]:
    """List the measurements that are computed from another's sites, and never read from a column."""
    return [name for name, measurement in profile.measurements.items() if measurement.derivation]


def measurement_columns(profile: Profile) -> list[str]:
    return [name for measurement in profile.measurements.values() for name in measurement.columns]


def map_columns(profile: Profile, *maps: str) -> list[str]:
    """List the columns that the scans of these maps, or of all, are summarised into."""
    names = [name for each in maps or profile.maps for name in profile.measurements_of(each)]
    return [column for name in names for column in profile.readings(name)]


def fault_column(map_name: str) -> str:
    """Name the column of a scan's row that says why it lacks some figures, and is empty if it has all."""
    return f"(fault of {map_name})"


def _at_any_point(names: list[str], profile: Profile) -> list[str]:
    """Add patterns for the sites that are named by their coordinates, since a row may lie beside its site."""
    if not profile.long.has_coordinates:
        return names
    prefixes = {parts[0] for name in names if (parts := split_name(fold(name)))}
    return [*names, *(f"{prefix}x*_y*" for prefix in prefixes)]


def _raw_readings(profile: Profile, metrology: bool) -> list[str]:
    """List the columns with many values per wafer, from which inputs and measurements are made."""
    columns = profile.point_columns()
    if profile.long.sites:
        columns += profile.long.sites.values
    if profile.long.parameters:
        columns.append(profile.long.parameters.value)
    if profile.traces and not metrology:
        columns += profile.traces.signals
    return columns


def unit_of_input(profile: Profile, name: str) -> str:
    return next((unit for pattern, unit in profile.units.items() if matches(pattern, name)), "")
