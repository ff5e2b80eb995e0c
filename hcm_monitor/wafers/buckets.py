"""Where typed rows wait to be reduced: in memory, or on disk in buckets that hold whole wafers.

Between the passes: the points that long tables gave are gathered into sites.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import polars as pl

from hcm_monitor.profile import Profile, fold
from hcm_monitor.readers import names as sites
from hcm_monitor.readers.names import value_types
from hcm_monitor.storage.scratch import ParkedFrame, fetch, park
from hcm_monitor.wafers.findings import Findings
from hcm_monitor.wafers.layout import LayoutKind

BUFFER_BYTES = 32 << 20  # rows wait until there are this many, so that a bucket's fragments are not tiny
_BYTES_PER_CELL = 8


@dataclass(frozen=True, order=True)
class RowSchema:
    """What the rows of files with the same columns have in common."""

    metrology: bool
    kind: LayoutKind
    columns: tuple[str, ...]  # sorted
    timed: bool  # the files have a time column


class Fragment(NamedTuple):
    """Some of a bucket's rows."""

    schema: RowSchema
    rows: ParkedFrame


Buckets = dict[int, list[Fragment]]  # by the bucket's number


class BucketSorter:
    """Takes rows as they are read, and deals them into buckets by lot or by wafer."""

    def __init__(self, bucket_count: int, dealt_by: str, folder: Path | None) -> None:
        self._dealt_by = dealt_by
        self._bucket_count = bucket_count
        self._folder = folder
        self._buckets: Buckets = defaultdict(list)
        self._waiting: dict[RowSchema, list[pl.DataFrame]] = defaultdict(list)
        self._waiting_bytes = 0

    def add(self, schema: RowSchema, rows: pl.DataFrame) -> None:
        self._waiting[schema].append(rows[:, schema.columns])
        self._waiting_bytes += _BYTES_PER_CELL * rows.height * rows.width
        if self._folder and self._waiting_bytes > BUFFER_BYTES:
            self._flush()

    def finish(self) -> Buckets:
        self._flush()
        return dict(self._buckets)

    def _flush(self) -> None:
        while self._waiting:
            schema, frames = self._waiting.popitem()
            rows = pl.concat(frames)
            positions = self._positions_by_bucket(rows[self._dealt_by])
            if len(positions) == 1:
                parked = park([rows], self._folder)
            else:  # a generator, so that one bucket's copy is in memory at a time
                frames.clear()
                rows = rows.rechunk()  # from which rows are picked much sooner
                parked = park((rows[chosen, :] for chosen in positions.values()), self._folder)
            for number, bucket_rows in zip(positions, parked, strict=True):
                self._buckets[number].append(Fragment(schema, bucket_rows))
        self._waiting_bytes = 0

    def _positions_by_bucket(self, ids: pl.Series) -> dict[int, pl.Series]:
        if self._bucket_count == 1:
            return {0: pl.Series()}  # a lone bucket takes every row, so its positions are not needed
        rows = bucket_numbers(ids, self._bucket_count).to_frame("bucket").with_row_index("position")
        grouped = rows.group_by("bucket").agg("position")
        return dict(zip(grouped["bucket"], grouped["position"], strict=True))


def bucket_numbers(ids: pl.Series, count: int) -> pl.Series:
    """The hash is the same in every process and version."""
    distinct = ids.unique()
    numbers = pl.Series([zlib.crc32(text.encode()) % count for text in distinct], dtype=pl.Int64)
    return ids.replace_strict(distinct, numbers, return_dtype=pl.Int64)


_MOST_WAFERS = 25  # by which the spacing of a table's sites is judged


def with_max_offset(profile: Profile, bucket: Sequence[Fragment]) -> Profile:
    """Fill in `long.max_offset` from the spacing of the points on some wafers of one bucket."""
    if profile.long.max_offset is not None:
        return profile
    labels_by_table: dict[RowSchema, list[list[str]]] = defaultdict(list)
    for schema, rows in bucket:
        labels = labels_by_table[schema]
        if schema.kind == "long" and len(labels) < _MOST_WAFERS:
            wafers = fetch(rows).group_by(profile.columns.identity, maintain_order=True)
            labels += wafers.agg(pl.col("label").drop_nulls().unique())["label"].head(_MOST_WAFERS).to_list()
    offsets = [offset for wafers in labels_by_table.values() for offset in _max_offsets(wafers)]
    long = profile.long.model_copy(update={"max_offset": min(offsets, default=None)})
    return profile.model_copy(update={"long": long})


def _max_offsets(wafers: list[list[str]]) -> list[float]:
    """One for each parameter, given each wafer's labels."""
    points: dict[str, dict[int, list[sites.Point]]] = defaultdict(lambda: defaultdict(list))
    for wafer, labels in enumerate(wafers):
        for parameter, point in filter(None, map(sites.split_name, labels)):
            points[parameter][wafer].append(point)
    return [sites.max_offset_for(by_wafer.values()) for by_wafer in points.values()]


def gather_points(findings: Findings, profile: Profile) -> None:
    """Rename each column found after the nearest site: one that the profile names, or one of its points."""
    max_offset = profile.long.max_offset
    if max_offset is None:
        return
    placed = {name: parts for name in findings.sites if (parts := sites.split_name(name))}
    named = {fold(name) for name in value_types(profile)}
    site_of = sites.nearest_sites(placed, named, max_offset) | {name: name for name in named & placed.keys()}
    others = {name: placed[name] for name in placed.keys() - site_of.keys()}
    readings = {point: findings.readings_at[point] for _, point in others.values()}
    centres = sites.site_centres(readings, max_offset)
    prefixes = {prefix for prefix, _ in others.values()}
    found = {sites.name_at(prefix, centre) for prefix in prefixes for centre in centres}
    site_of |= sites.nearest_sites(others, found, max_offset) | {name: name for name in found & others.keys()}

    findings.stray_points = placed.keys() - site_of.keys()
    spellings = {name: findings.available.pop(name) for name in placed}
    findings.sites = {name: point for name, point in findings.sites.items() if name not in placed}
    for name, site in site_of.items():
        as_written = sites.split_name(spellings[name])
        as_placed = sites.split_name(site)
        if as_written and as_placed:
            findings.add_available([sites.name_at(as_written[0], as_placed[1])])
            findings.add_site(site, as_placed[1])
