"""Simple steps on frames that bypass polars' query engine, whose start is most of the cost on one lot."""

from collections.abc import Mapping
from functools import lru_cache

import polars as pl


def repeated(value: object, dtype: pl.DataType, height: int, name: str = "") -> pl.Series:
    return _one_cell(value, dtype, name).new_from_index(0, height)


@lru_cache
def _one_cell(value: object, dtype: pl.DataType, name: str) -> pl.Series:
    return pl.Series(name, [value], dtype)


def side_by_side(columns: Mapping[str, pl.Series]) -> pl.DataFrame:
    if not columns:
        return pl.DataFrame()
    first, *rest = [column.alias(name) for name, column in columns.items()]
    return first.to_frame().hstack(rest)


def without(frame: pl.DataFrame, *names: str) -> pl.DataFrame:
    """A name that the frame lacks is no error."""
    rest = frame.clone()
    for name in set(names).intersection(frame.columns):
        rest.drop_in_place(name)
    return rest
