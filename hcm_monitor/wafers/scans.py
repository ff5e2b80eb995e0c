"""Tables with a row for each point of a full scan, to a row for each scan.

In the first pass a batch's points go to a scratch file, and a typed row stands for each part of a scan. So
ids and times are read once for many points, and a scan may lie in any order and in any number of files.
The second pass joins the parts, and has one scan in memory at a time.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from hcm_monitor.profile import Profile, ScanMap
from hcm_monitor.readers.frames import repeated, with_series, without
from hcm_monitor.readers.names import fault_column, map_columns, per_wafer_name
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.storage.tables import fetch_array, park_array
from hcm_monitor.wafers.flatness import summarise
from hcm_monitor.wafers.table import KEY, ROW_BITS

# Of a part's row, beside `rows`: where its points start in the scratch files, and its last point's time.
_START = "points from"
_UNTIL = "points until"
_FILE = "points of "  # and the name of a map
FILE_NUMBER = pl.col("row") // (1 << ROW_BITS)

_POINTS_APART = timedelta(seconds=10)  # rows whose times are closer are of one scan
_SCANS_APART = timedelta(hours=1)  # and with a longer pause, of two. In between, their positions decide
_FEWEST_POINTS = 10  # in a file or at a time, for that to begin another scan
_MANY_FILES = 8  # or times, of a wafer. More are slices of one scan, unless the last repeats the first
_COMPARED_POINTS = 48
_SAME_PLACE = 0.2  # of the distance between neighbours
_MOSTLY = 0.7  # of the points
_ROUGHER = 3  # times the step between neighbours, by which two scans' readings may differ
_AROUND = 1.5  # times the distance to the nearest point, within which all neighbours lie
_END_POINTS = 16  # of a file's rows of one wafer
_SPACINGS_AROUND = 3  # of those, within which their neighbours are looked for
_TRIED_POINTS = 5  # for whether every position comes twice
_LINES_APART = 3  # so that those are not of the same pass
_FIGURES = 12  # significant ones. The order of the points changes the last bits of a sum

_SCAN_AGAIN = "Scan again, or correct the map's unit, centre, diameter, edge_exclusion or min_coverage."
_TWO_SCANS = (
    "was not read, since it goes over the wafer twice with other readings. "
    "Give each scan a file of its own, or its time under columns.measured_at."
)


def is_of_points(column: str) -> bool:
    """Tell whether a column is one that only a part of a scan has."""
    return column in (_START, _UNTIL) or column.startswith(_FILE)


def first_of_equal_rows(keys: Sequence[pl.Series]) -> Ints:
    """Find the rows that differ from the row above, and the first."""
    differs = np.zeros(len(keys[0]), dtype=bool)
    differs[0] = True
    for column in keys:
        differs[1:] |= column[1:].ne_missing(column[:-1]).to_numpy()
    return np.flatnonzero(differs)


def as_parts(
    firsts: pl.DataFrame, starts: Ints, points: Mapping[str, Floats], profile: Profile, folder: Path
) -> pl.DataFrame:
    """Make parts of scans from the typed rows at the `starts`, and park each map's (3, points)."""
    counts = np.diff(starts, append=next(iter(points.values())).shape[1])
    time = _time_of(firsts)
    parts = firsts.hstack([pl.Series("rows", counts), pl.Series(_START, starts), firsts[time].alias(_UNTIL)])
    if parts["wafer"].n_unique() < parts.height:  # wafers take turns, or each point has a time of its own
        keys = [FILE_NUMBER, *_keys(parts, KEY, profile), "problem"]
        parts = parts.sort(*keys, time, "row")
        counts = parts["rows"].to_numpy()
        new_starts = counts.cumsum() - counts
        moves = parts[_START].to_numpy() - new_starts
        order = np.arange(counts.sum()) + moves.repeat(counts)
        points = {name: each.take(order, axis=1) for name, each in points.items()}
        parts = parts.with_columns(pl.Series(_START, new_starts))
        parts = _joined(parts, _numbered(parts, keys, _POINTS_APART))
    files = {_FILE + name: park_array(each, folder) for name, each in points.items()}
    return parts.hstack([repeated(path, pl.String(), parts.height, name) for name, path in files.items()])


def _time_of(parts: pl.DataFrame) -> str:
    return "measured_at" if "measured_at" in parts.columns else "time"


def _keys(parts: pl.DataFrame, ids: list[str], profile: Profile) -> list[pl.Expr | str]:
    gauge = per_wafer_name(profile.columns.gauge or "")
    return [*ids, gauge] if gauge in parts.columns else [*ids]


def _numbered(parts: pl.DataFrame, keys: Sequence[pl.Expr | str], pause: timedelta) -> pl.Series:
    """Number sorted parts. The number goes up where a key changes, or after a longer pause."""
    time = pl.col(_time_of(parts))
    has_paused = (time - pl.col(_UNTIL).shift() > pause).fill_null(False)
    same = pl.struct(*keys, is_timed=time.is_not_null(), pauses=has_paused.cum_sum())
    return parts.select(number=same.rle_id()).to_series()


def _joined(parts: pl.DataFrame, numbers: pl.Series) -> pl.DataFrame:
    """Make one row of the parts that have the same number."""
    firsts = pl.exclude("rows", _UNTIL).first()
    joined = parts.group_by(numbers, maintain_order=True).agg(firsts, pl.sum("rows"), pl.max(_UNTIL))
    return without(joined, numbers.name)


def summarise_scans(rows: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Put a row with its figures and worst sites in the place of each scan's parts. Other rows stay."""
    if _START not in rows.columns:
        return rows
    parts = rows.drop_nulls(_START)
    others = rows.filter(pl.col(_START).is_null())
    table = pl.concat([others, _summarised(parts, profile)], how="diagonal") if parts.height else others
    return without(table, *filter(is_of_points, table.columns))


def _summarised(parts: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    keys = _keys(parts, profile.columns.identity, profile)
    time = _time_of(parts)
    parts = parts.sort(*keys, time, "rank")
    maps = [name for name in profile.maps if _FILE + name in parts.columns]
    # Points of one file with no pause cannot be told apart.
    readings = _numbered(parts, [*keys, FILE_NUMBER], _POINTS_APART).alias("reading")
    is_large = pl.sum("rows").over("reading") >= _FEWEST_POINTS
    marked = parts.with_columns(readings).with_columns(pl.when(is_large).then("reading").forward_fill())
    sizes = []
    summaries = []
    for _, together in marked.group_by(_numbered(parts, keys, _SCANS_APART), maintain_order=True):
        for size, points in _scans_in(together, maps):
            sizes.append(size)
            summaries.append(_summary(points, profile))

    scans = _joined(parts, pl.Series("scan", np.arange(len(sizes)).repeat(sizes)))
    schema = {per_wafer_name(column): pl.Float64() for name in maps for column in map_columns(profile, name)}
    faults = {per_wafer_name(fault_column(name)): pl.String() for name in maps}
    figures = pl.DataFrame(summaries, {**schema, **faults, "apart": pl.Boolean(), "footprints": pl.String()})
    figures = figures.with_columns(pl.col(pl.Float64).round_sig_figs(_FIGURES))
    # Its last point dates a scan, so that the whole is never older than a part that a history has.
    return with_series(scans, [*figures, scans[_UNTIL].alias(time)])


def _scans_in(parts: pl.DataFrame, maps: list[str]) -> Iterator[tuple[int, dict[str, Floats]]]:
    """Yield each scan's number of parts, and its points by map.

    Another file or time begins another scan if it repeats the points so far, or disagrees with them.
    """
    first, *others = parts.partition_by("reading")
    if len(others) >= _MANY_FILES and not _are_two(_points_of(first, maps), _points_of(others[-1], maps)):
        yield parts.height, _points_of(parts, maps)
        return
    size = first.height
    points = _points_of(first, maps)
    for later in others:
        more = _points_of(later, maps)
        if _are_two(points, more):
            yield size, points
            size = later.height
            points = more
        else:
            joined = {name: np.hstack([points[name], more[name]]) for name in points.keys() & more.keys()}
            size += later.height
            points = points | more | joined
    yield size, points


def _points_of(parts: pl.DataFrame, maps: list[str]) -> dict[str, Floats]:
    points: dict[str, Floats] = {}
    for name in maps:
        found = []
        for path, places in groupby(parts[:, [_FILE + name, _START, "rows"]].rows(), itemgetter(0)):
            if path:
                parked = fetch_array(path)
                found.append(np.hstack([parked[:, start : start + count] for _, start, count in places]))
        if found:
            points[name] = np.hstack(found) if len(found) > 1 else found[0]
    return points


class _Comparison(NamedTuple):
    coincide: bool = False  # some points lie mostly on the others
    disagree: bool = False  # they lie mostly on or between the others, and read otherwise there


def _compare(some: Floats, others: Floats, mean_spacing: float = 0) -> _Comparison:
    """Compare each of a few points with its nearest among the others, and that one with its neighbours.

    Give the others' `mean_spacing` to reach points that lie between lines or spokes.
    """
    if others.shape[1] < _END_POINTS:
        return _Comparison()
    differences = []
    steps = []
    on_another = 0
    misses = 0
    for point in some.T:
        gaps = np.hypot(others[0] - point[0], others[1] - point[1])
        nearest = others[:, gaps.argmin()]
        spacings = np.hypot(others[0] - nearest[0], others[1] - nearest[1])
        gap = gaps.min()
        spacing = spacings[spacings > 0].min(initial=np.inf)
        if gap < max(spacing, mean_spacing) < np.inf:
            on_another += gap < _SAME_PLACE * spacing
            differences.append(abs(point[2] - nearest[2]))
            is_neighbour = (spacings > 0) & (spacings <= _AROUND * max(spacing, 2 * gap))
            steps.append(np.abs(others[2, is_neighbour] - nearest[2]).max())
        elif (misses := misses + 1) > (1 - _MOSTLY) * some.shape[1]:
            break
    enough = max(_MOSTLY * some.shape[1], _FEWEST_POINTS)
    if len(differences) < enough:
        return _Comparison()
    return _Comparison(on_another >= enough, bool(np.median(differences) > _ROUGHER * np.median(steps)))


def _with_readings(points: Floats) -> Floats:
    is_read = ~np.isnan(points.sum(0))
    return points if is_read.all() else points[:, is_read]


def _sample(points: Floats) -> Floats:
    return points[:, np.random.default_rng(0).permutation(points.shape[1])[:_COMPARED_POINTS]]


def _are_two(one: Mapping[str, Floats], other: Mapping[str, Floats]) -> bool:
    """Tell whether two sets of points, by map, are of different scans."""
    for name in one.keys() & other.keys():
        fewer, more = sorted(map(_with_readings, (one[name], other[name])), key=lambda each: each.shape[1])
        mean_spacing = math.sqrt(np.ptp(more[:2], axis=1).prod() / more.shape[1]) if more.size else 0
        if any(_compare(_sample(fewer), more, mean_spacing)):
            return True
    return False


def _compare_repeats(points: Floats) -> _Comparison:
    """If every position comes twice, in whatever order, compare the higher readings with the lower."""
    x, y, _ = points
    tried = range(len(x))[len(x) // (2 * _TRIED_POINTS) :: max(len(x) // _TRIED_POINTS, 1)]
    if not tried or not all(np.count_nonzero((x == x[each]) & (y == y[each])) > 1 for each in tried):
        return _Comparison()
    by_position = pl.DataFrame(points, ["x", "y", "z"], orient="col").group_by("x", "y", maintain_order=True)
    return _compare(_sample(by_position.max().to_numpy().T), by_position.min().to_numpy().T)


def _compare_ends(points: Floats, settings: ScanMap) -> list[_Comparison]:
    """Compare the first and the last points with the rest, which a second scan in one file goes over."""
    reach = _SPACINGS_AROUND * settings.radius * math.sqrt(math.pi / max(points.shape[1], 1))
    found = []
    for in_order in (points, points[:, ::-1]):
        end = in_order[:, :_END_POINTS]
        rest = in_order[:, _END_POINTS + _LINES_APART * math.isqrt(points.shape[1]) :]
        low = end.min(1, initial=np.inf) - reach
        high = end.max(1, initial=-np.inf) + reach
        is_near = (rest[0] > low[0]) & (rest[0] < high[0]) & (rest[1] > low[1]) & (rest[1] < high[1])
        found.append(_compare(end, rest[:, np.flatnonzero(is_near)]))
    return found


def _summary(points: Mapping[str, Floats], profile: Profile) -> dict[str, object]:
    """Work out one scan's columns. That of a stuck gauge is `apart`, and clears no failure."""
    summary: dict[str, object] = {}
    footprints = {}
    for map_name, own in points.items():
        settings = profile.maps[map_name]
        fault = per_wafer_name(fault_column(map_name))
        read = _with_readings(own)
        comparisons = [_compare_repeats(read), *_compare_ends(read, settings)]
        if any(each.disagree for each in comparisons):
            summary[fault] = _TWO_SCANS
            continue
        if any(each.coincide for each in comparisons):  # perhaps a copy
            own = pl.DataFrame(own, orient="col").unique(maintain_order=True).to_numpy().T
        names = profile.measurements_of(map_name)
        found = summarise(own, settings, {name: profile.measurements[name] for name in names})
        for name, values in found.values.items():
            summary.update(zip(map(per_wafer_name, profile.readings(name)), values, strict=True))
        lacking = ", ".join(name for name in names if name not in found.values)
        summary[fault] = f"gives no {lacking}, since {found.fault}. {_SCAN_AGAIN}" if lacking else ""
        footprints[map_name] = found.footprint
        if found.is_stuck:
            summary["apart"] = True
    return summary | {"footprints": json.dumps(footprints)}
