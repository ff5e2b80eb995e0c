"""Where typed rows wait to be reduced: in memory, or on disk in buckets that hold whole wafers."""

import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import polars as pl

from hcm_monitor.logs.shapes.layout import LayoutKind
from hcm_monitor.storage.scratch import ParkedFrame, park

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
