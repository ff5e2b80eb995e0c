"""Each wafer's tolerance and spec, which can differ by a context column. Null means that it has none."""

from collections.abc import Callable
from typing import TypeVar

import polars as pl

from hcm_monitor.profile import ByContext, Profile, fold
from hcm_monitor.table.columns import context_columns

Setting = TypeVar("Setting")


def tolerance(profile: Profile, name: str) -> pl.Expr:
    return _by_wafer(profile.measurements[name].tolerance, float, profile)


def lower_spec(profile: Profile, name: str) -> pl.Expr:
    return _by_wafer(profile.measurements[name].spec, lambda limits: limits.lower, profile)


def upper_spec(profile: Profile, name: str) -> pl.Expr:
    return _by_wafer(profile.measurements[name].spec, lambda limits: limits.upper, profile)


def deciding_column(by: str, profile: Profile) -> str:
    """The column of the wafer table for the context that a setting goes `by`."""
    return next(ours for name, ours in context_columns(profile).items() if fold(name) == fold(by))


def _by_wafer(
    setting: Setting | ByContext[Setting] | None,
    number_of: Callable[[Setting], float | None],
    profile: Profile,
) -> pl.Expr:
    def number(value: Setting | None) -> float | None:
        return None if value is None else number_of(value)

    if not isinstance(setting, ByContext):
        return pl.repeat(number(setting), pl.len(), dtype=pl.Float64)
    numbers = {context: number(value) for context, value in setting.values.items()}
    column = pl.col(deciding_column(setting.by, profile))
    return column.replace_strict(numbers, default=number(setting.default), return_dtype=pl.Float64)
