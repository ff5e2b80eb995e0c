"""One measurement's bias, error and coverage: overall, by day and by context."""

from dataclasses import dataclass

import polars as pl

from hcm_monitor.nightly.health.residuals import grouping_columns
from hcm_monitor.profile import Profile
from hcm_monitor.table.kinds import kind_of

FEWEST_WAFERS = 30
_MOST_DAYS = 60
_MOST_CONTEXT_VALUES = 50


@dataclass(frozen=True)
class Figures:
    wafers: int
    bias: float | None  # None for a class, as is the coverage
    error: float | None
    coverage: float | None


@dataclass(frozen=True)
class DayFigures(Figures):
    day: str


@dataclass(frozen=True)
class ContextFigures(Figures):
    value: str | None


@dataclass(frozen=True)
class MeasurementHealth:
    weighted: bool  # by each wafer's chance of being chosen, so that the figures speak of the whole line
    overall: Figures
    by_day: list[DayFigures]
    by_context: dict[str, list[ContextFigures]]
    wild: int = 0  # wafers that the figures leave out


def figures_of(residuals: pl.DataFrame, profile: Profile, name: str, wild: int) -> MeasurementHealth:
    drawn_at_random = int((residuals["chance"] < 1).sum())
    weighted = drawn_at_random >= FEWEST_WAFERS
    residuals = residuals.drop_nulls("chance") if weighted else residuals.with_columns(chance=1.0)
    figures = [
        pl.len().alias("wafers"),
        _weighted_mean(pl.col("bias")).alias("bias"),
        _weighted_mean(pl.col("error") ** 2).pow(kind_of(profile.measurements[name]).error_exponent),
        _weighted_mean(pl.col("covered")).alias("coverage"),
    ]
    days = residuals.group_by(pl.col("day").cast(pl.String)).agg(figures).sort("day").tail(_MOST_DAYS)
    by_context = {}
    for context, column in grouping_columns(profile).items():
        values = residuals.group_by(value=column).agg(figures)
        values = values.sort("wafers", "value", descending=[True, False]).head(_MOST_CONTEXT_VALUES)
        by_context[context] = [ContextFigures(**row) for row in values.iter_rows(named=True)]
    return MeasurementHealth(
        weighted=weighted,
        overall=Figures(**residuals.select(figures).row(0, named=True)),
        by_day=[DayFigures(**row) for row in days.iter_rows(named=True)],
        by_context=by_context,
        wild=wild,
    )


def _weighted_mean(value: pl.Expr) -> pl.Expr:
    """Null where there is no value."""
    total = (value / pl.col("chance")).sum()
    weight = (value.is_not_null() / pl.col("chance")).sum()
    return (total / weight).fill_nan(None)
