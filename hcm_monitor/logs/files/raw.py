"""A table as a file holds it, before the profile gives its columns a meaning."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from hcm_monitor.errors import HcmError

Format = Literal["parquet", "workbook", "text"]
MAX_COLUMNS = 20_000
BATCH_CELLS = 1_000_000
OVERFLOW = "overflow"  # a batch's extra column: true where a line has more cells than the header


class IncompleteFileError(HcmError):
    """The file is empty or cut short, as it is while a tool still writes it."""


def incomplete(cause: str) -> IncompleteFileError:
    return IncompleteFileError(cause, "Wait until it is written, export it again, or move it away.")


@dataclass(frozen=True)
class RawTable:
    """`batches(positions)` yields those columns of the header, each named by its position as text."""

    header: list[str]
    batches: Callable[[Sequence[int]], Iterator[pl.DataFrame]]
    kind: Format = "parquet"  # text and workbooks may hold rows that are not data
    encodings: tuple[str, ...] = ()  # more than one if the bytes fit several and nothing tells which
    notes: list[str] = field(default_factory=list)
    sheet: str | None = None  # if the workbook has several

    def __post_init__(self) -> None:
        check_width(len(self.header))


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        cause = f"There are {columns:,} columns; the limit is {MAX_COLUMNS:,}."
        raise HcmError(cause, "Export fewer, and check that wafers are in rows.")


def batch_rows(columns: int) -> int:
    return max(100, BATCH_CELLS // max(columns, 8))


def frame_table(frame: pl.DataFrame) -> RawTable:
    def batches(positions: Sequence[int]) -> Iterator[pl.DataFrame]:
        chosen = pl.DataFrame([frame.to_series(at).alias(str(at)) for at in positions])
        yield from chosen.iter_slices(batch_rows(len(positions)))

    return RawTable(frame.columns, batches)
