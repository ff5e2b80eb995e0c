import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import polars as pl

from hcm_monitor.errors import HcmError


class FrameOnDisk(NamedTuple):
    """Some bytes of a scratch file. A cluster passes tens of thousands of these around."""

    path: Path
    start: int
    size: int


ParkedFrame = pl.DataFrame | FrameOnDisk


def park(frames: Iterable[pl.DataFrame], folder: Path | None) -> list[ParkedFrame]:
    """Write frames to a scratch file in `folder`. Without a folder, they stay in memory.

    Each call writes a file of its own, so a task that runs twice spoils nothing.
    """
    if folder is None:
        return list(frames)
    path = folder / f"{uuid.uuid4().hex}.arrow"
    parked: list[ParkedFrame] = []
    try:
        with path.open("wb", buffering=0) as file:
            for frame in frames:
                start = file.tell()
                frame.write_ipc(file)
                parked.append(FrameOnDisk(path, start, file.tell() - start))
    except OSError as error:
        raise _unusable(error, folder) from None
    return parked


def fetch(frame: ParkedFrame) -> pl.DataFrame:
    if isinstance(frame, pl.DataFrame):
        return frame
    try:
        with frame.path.open("rb") as file:
            file.seek(frame.start)
            return pl.read_ipc(file.read(frame.size))
    except OSError as error:
        raise _unusable(error, frame.path) from None


def discard(path: Path) -> None:
    """Delete a scratch file. One that cannot be deleted yet goes with its folder."""
    with suppress(OSError):
        path.unlink()


def _unusable(error: OSError, where: Path) -> HcmError:
    remedy = "Point TMPDIR at a folder with room, which every Dask worker can see too."
    return HcmError(f"The scratch folder cannot be used ({error.strerror or error}).", remedy, where)
