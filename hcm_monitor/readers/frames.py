"""Simple steps on frames that bypass polars' query engine, whose start is most of the cost on one lot."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
import polars as pl
from numpy.typing import NDArray

_FEW_ROWS = 2_000  # Python is through these sooner than the engine


def repeated(value: object, dtype: pl.DataType, height: int, name: str = "") -> pl.Series:
    """Make a column of one value."""
    return _one_cell(value, dtype, name).new_from_index(0, height)


@lru_cache
def _one_cell(value: object, dtype: pl.DataType, name: str) -> pl.Series:
    return pl.Series(name, [value], dtype)


def no_rows(schema: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """Make an empty frame. With thousands of sites, `Schema.to_frame` takes several times as long."""
    empty = {dtype: pl.Series(dtype=dtype) for dtype in set(schema.values())}
    return side_by_side({name: empty[dtype] for name, dtype in schema.items()})


def side_by_side(columns: Mapping[str, pl.Series]) -> pl.DataFrame:
    if not columns:
        return pl.DataFrame()
    first, *rest = [column.alias(name) for name, column in columns.items()]
    return first.to_frame().hstack(rest)


def without(frame: pl.DataFrame, *names: str) -> pl.DataFrame:
    """Drop columns. A name that the frame lacks is no error."""
    rest = frame.clone()
    for name in set(names).intersection(frame.columns):
        rest.drop_in_place(name)
    return rest


def with_series(frame: pl.DataFrame, columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Add or replace columns, as `with_columns` does."""
    present = set(frame.columns)
    result = frame.clone()
    added = []
    for column in columns:
        if column.name in present:
            result.replace_column(frame.get_column_index(column.name), column)
        else:
            added.append(column)
    return result.hstack(added)


def as_numbers(frame: pl.DataFrame, names: Sequence[str]) -> NDArray[np.float64]:
    """Stack columns into an array of (rows, names), with NaN for null."""
    numbers = np.empty((len(names), frame.height))
    for place, name in enumerate(names if numbers.size else ()):
        column = frame.get_column(name)
        numbers[place] = column.to_numpy() if column.count() else np.nan
    return numbers.T


def distinct(labels: pl.Series) -> set[str | None]:
    return set((labels if len(labels) <= _FEW_ROWS else labels.unique()).to_list())


def first_rows(ids: pl.DataFrame) -> pl.Series:
    """Find, for each row, the position of the first one that equals it."""
    if ids.height > _FEW_ROWS:
        numbered = ids.with_row_index("(place)")
        return numbered.select(pl.first().min().over(ids.columns).cast(pl.Int64)).to_series()
    first: dict[tuple[object, ...], int] = {}
    return pl.Series([first.setdefault(row, place) for place, row in enumerate(ids.rows())], dtype=pl.Int64)


def places_in(labels: pl.Series, known: Sequence[str]) -> NDArray[np.intp]:
    """Find each label's position among the known ones, or `len(known)` for a new one. Null counts as ""."""
    if len(labels) > _FEW_ROWS:
        codes = labels.cast(pl.String).fill_null("").cast(pl.Enum(known), strict=False).to_physical()
        return codes.cast(pl.Int64).fill_null(len(known)).to_numpy()
    places = {label: place for place, label in enumerate(known)}
    return np.array([places.get(label or "", len(known)) for label in labels.to_list()], dtype=np.intp)
