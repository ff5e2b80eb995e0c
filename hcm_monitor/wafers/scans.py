"""Tables with a row for each point of a full scan, to a row for each scan.

In the first pass a batch's points go to a scratch file, and a typed row stands for each part of a scan. So
ids and times are read once for many points, and a scan may lie in any order and in any number of files.
The second pass joins the parts, and has one scan in memory at a time.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor.profile import Profile, ScanMap
from hcm_monitor.readers.frames import repeated, with_series, without
from hcm_monitor.readers.names import map_columns, per_wafer_name
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.storage.tables import fetch_array, park_array
from hcm_monitor.wafers.flatness import scan_values
from hcm_monitor.wafers.table import KEY, ROW_BITS

MISSED = "missed"  # of a scan's row: why some of its figures are missing
# Of a part's row, beside `rows`: where its points start in the scratch files, and its last point's time.
_START = "points from"
_UNTIL = "points until"
_FILE = "points of "  # and the name of a map
_FILE_NUMBER = pl.col("row") // (1 << ROW_BITS)

_POINTS_APART = timedelta(seconds=10)  # rows whose times are closer are of one scan
_SCANS_APART = timedelta(minutes=10)  # and with a longer pause, of two. In between, their positions decide
_SAME_PLACE = 1 / 8  # of the usual distance between points
_MOST_WANDER = 0.25  # mm
_BANDS = 3  # lines across the wafer, along which repeated positions are looked for
_REPEATED_SHARE = 0.15  # of the points there. Two scans give a half, and less if the stage wanders
_FIGURES = 12  # significant ones. The order of the points changes the last bits of a sum


def is_of_points(column: str) -> bool:
    """Tell whether a column is one that only a part of a scan has."""
    return column in (_START, _UNTIL) or column.startswith(_FILE)


def run_starts(keys: Sequence[pl.Series]) -> Ints:
    """Find the rows that differ from the row above, and the first."""
    differs = np.zeros(len(keys[0]), dtype=bool)
    differs[0] = True
    for column in keys:
        differs[1:] |= column[1:].ne_missing(column[:-1]).to_numpy()
    return np.flatnonzero(differs)


def as_parts(
    runs: pl.DataFrame, starts: Ints, points: Mapping[str, Floats], profile: Profile, folder: Path
) -> pl.DataFrame:
    """Make parts of scans from the typed first row of each run, and park each map's (3, points)."""
    counts = np.diff(starts, append=next(iter(points.values())).shape[1])
    time = _time_of(runs)
    parts = runs.hstack([pl.Series("rows", counts), pl.Series(_START, starts), runs[time].alias(_UNTIL)])
    if parts["wafer"].n_unique() < parts.height:  # wafers take turns, or each point has a time of its own
        keys = [_FILE_NUMBER, *_keys(parts, KEY, profile), "problem"]
        parts = parts.sort(*keys, time, "row")
        counts = parts["rows"].to_numpy()
        new_starts = counts.cumsum() - counts
        order = (parts[_START].to_numpy() - new_starts).repeat(counts) + np.arange(counts.sum())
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
    parts = parts.sort(*keys, _time_of(parts), "rank")
    maps = [name for name in profile.maps if _FILE + name in parts.columns]
    pieces = _numbered(parts, [*keys, _FILE_NUMBER], _POINTS_APART).alias("piece")
    visits = parts.with_columns(pieces).group_by(_numbered(parts, keys, _SCANS_APART), maintain_order=True)
    sizes = []
    summaries = []
    for _, visit in visits:
        for scan, points in _scans_in(visit, maps, profile):
            sizes.append(scan.height)
            summaries.append(_summary(points, profile))

    scans = _joined(parts, pl.Series("scan", np.arange(len(sizes)).repeat(sizes)))
    names = [per_wafer_name(column) for name in maps for column in map_columns(profile, name)]
    figures = pl.DataFrame(summaries, dict.fromkeys(names, pl.Float64) | {MISSED: pl.String})
    figures = figures.with_columns(pl.col(pl.Float64).round_sig_figs(_FIGURES))
    return with_series(scans, figures)


def _scans_in(
    visit: pl.DataFrame, maps: list[str], profile: Profile
) -> Iterator[tuple[pl.DataFrame, dict[str, Floats]]]:
    """Yield the parts and points of each scan. Another file or time begins one if it repeats positions."""
    scan, *others = visit.partition_by("piece")
    points = _points_of(scan, maps)
    for piece in others:
        more = _points_of(piece, maps)
        shared = points.keys() & more.keys()
        both = points | more | {name: np.hstack([points[name], more[name]]) for name in shared}
        smaller = more if piece["rows"].sum() <= scan["rows"].sum() else points
        if any(_has_repeats(both[name], smaller[name], profile.maps[name]) for name in shared):
            yield scan, points
            scan, points = piece, more
        else:
            scan, points = scan.vstack(piece), both
    yield scan, points


def _points_of(parts: pl.DataFrame, maps: list[str]) -> dict[str, Floats]:
    points: dict[str, Floats] = {}
    for name in maps:
        places = zip(parts[_FILE + name], parts[_START], parts["rows"], strict=True)
        if found := [fetch_array(path)[:, start : start + count] for path, start, count in places if path]:
            points[name] = np.hstack(found) if len(found) > 1 else found[0]
    return points


def _has_repeats(points: Floats, among: Floats, settings: ScanMap) -> bool:
    """Tell whether positions come twice, along a few lines that go through points `among` them."""
    x, y, _ = points
    reach = min(_SAME_PLACE * settings.radius * math.sqrt(math.pi / len(x)), _MOST_WANDER)
    shares = []
    for level in among[1, np.linspace(0, among.shape[1] - 1, _BANDS + 2, dtype=int)[1:-1]]:
        along = np.sort(x[(y > level - reach) & (y < level + reach)])
        shares.append(np.count_nonzero(np.diff(along) < reach) / max(len(along), 1))
    return bool(np.mean(shares) > _REPEATED_SHARE)


def _summary(points: Mapping[str, Floats], profile: Profile) -> dict[str, Any]:
    """Work out one scan's columns."""
    summary: dict[str, Any] = {}
    missed = []
    for map_name, own in points.items():
        settings = profile.maps[map_name]
        if _has_repeats(own, own, settings):
            own = pl.DataFrame(own, orient="col").unique(maintain_order=True).to_numpy().T
            if _has_repeats(own, own, settings):
                missed.append(
                    f"has positions twice with other readings, so maps.{map_name} was not read. "
                    "Give each scan a file of its own, or its time under columns.measured_at."
                )
                continue
        names = profile.measurements_of(map_name)
        found = scan_values(own, settings, [profile.measurements[name] for name in names])
        lacking = []
        for name, values in zip(names, found, strict=True):
            if values:
                summary.update(zip(map(per_wafer_name, profile.readings(name)), values, strict=True))
            else:
                lacking.append(name)
        if lacking:
            missed.append(
                f"has readings in under {settings.min_coverage:.0%} of the area or its sites, "
                f"and so gives no {', '.join(lacking)}. "
                f"Scan again, or check the unit, centre and diameter of maps.{map_name}."
            )
    return summary | {MISSED: " It ".join(missed) or None}
