"""Where typed rows wait to be reduced: in memory, or on disk in buckets that hold whole lots."""

import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.logs.layout import Kind

BUFFER_BYTES = 32 << 20


@dataclass(frozen=True, order=True)
class Shape:
    """What the rows of files with the same columns have in common."""

    metrology: bool
    kind: Kind
    columns: tuple[str, ...]


@dataclass(frozen=True)
class Stored:
    """A frame inside a scratch file."""

    path: Path
    start: int
    size: int

    def read(self) -> pl.DataFrame:
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                return pl.read_ipc(file.read(self.size))
        except OSError as error:
            raise _unusable(error, self.path) from None


Held = pl.DataFrame | Stored
Buckets = dict[int, list[tuple[Shape, Held]]]


def fetch(held: Held) -> pl.DataFrame:
    return held.read() if isinstance(held, Stored) else held


def put(frames: Iterable[pl.DataFrame], folder: Path | None) -> list[Held]:
    """Each call writes a file of its own, so a task that runs twice spoils nothing."""
    if folder is None:
        return list(frames)
    path = folder / f"{uuid.uuid4().hex}.arrow"
    held: list[Held] = []
    try:
        with path.open("wb") as file:
            for frame in frames:
                start = file.tell()
                held.append(Stored(path, start, file.write(frame.write_ipc(None).getbuffer())))
    except OSError as error:
        raise _unusable(error, folder) from None
    return held


def _unusable(error: OSError, where: Path) -> HcmError:
    remedy = "Point TMPDIR at a folder with room, which every Dask worker can see too."
    return HcmError(f"The scratch folder cannot be used ({error.strerror}).", remedy, where)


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
            for bucket, held in zip(dealt, put(pieces, self.folder), strict=True):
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
