"""Where typed rows wait to be reduced: in memory, or on disk in buckets that hold whole lots."""

import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hcm_monitor.logs.shapes.layout import Kind
from hcm_monitor.storage.scratch import ParkedFrame, park

BUFFER_BYTES = 32 << 20


@dataclass(frozen=True, order=True)
class Shape:
    """What the rows of files with the same columns have in common."""

    metrology: bool
    kind: Kind
    columns: tuple[str, ...]


Buckets = dict[int, list[tuple[Shape, ParkedFrame]]]


class Sorter:
    """Takes rows as they are read, and deals them into buckets by lot."""

    def __init__(self, count: int, folder: Path | None) -> None:
        self.count, self.folder = count, folder
        self._buckets: Buckets = defaultdict(list)
        self._waiting: dict[Shape, list[pl.DataFrame]] = defaultdict(list)
        self._bytes = 0

    def add(self, shape: Shape, rows: pl.DataFrame) -> None:
        self._waiting[shape].append(pl.DataFrame([rows.get_column(name) for name in shape.columns]))
        self._bytes += 8 * rows.height * rows.width
        if self.folder and self._bytes > BUFFER_BYTES:
            self._flush()

    def finish(self) -> Buckets:
        self._flush()
        return dict(self._buckets)

    def _flush(self) -> None:
        while self._waiting:
            shape, frames = self._waiting.popitem()
            rows = pl.concat(frames)
            dealt = self._deal(rows["lot"])
            pieces = (rows if len(dealt) == 1 else rows[chosen, :] for chosen in dealt.values())
            for bucket, held in zip(dealt, park(pieces, self.folder), strict=True):
                self._buckets[bucket].append((shape, held))
        self._bytes = 0

    def _deal(self, lots: pl.Series) -> dict[int, pl.Series]:
        """Each bucket's rows. The hash is the same in every process and version."""
        if self.count == 1:
            return {0: pl.Series()}
        distinct = lots.unique()
        buckets = pl.Series([zlib.crc32(lot.encode()) % self.count for lot in distinct])
        rows = lots.replace_strict(distinct, buckets).to_frame().with_row_index().group_by("lot").agg("index")
        return dict(zip(rows["lot"], rows["index"], strict=True))
