"""The model's health as summary.json gives it, and the residuals from which its figures and checks start."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from hcm_monitor.alerts.lot_means import is_known_context
from hcm_monitor.alerts.records import Alert
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.profile import Profile
from hcm_monitor.stats.metrics import site_mean, site_rms
from hcm_monitor.table.columns import context_columns, kind_of
from hcm_monitor.table.quality import MUCH_LARGER
from hcm_monitor.table.u_check import UCheck
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import counted, expected

HealthVerdict = Literal["healthy", "recalibrate", "retrain", "too few measurements"]

_FEWEST_WAFERS = 30
_FEWEST_LOTS = 5
_SURELY_MORE = 3  # wafers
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
    wild: int = 0  # outliers: wafers that the figures leave out
    u_check: UCheck | None = None  # of the same wafers, unweighted. Earlier releases stored none

    @property
    def worst_places(self) -> dict[str, float]:
        """The error of each tool or product on which it is much larger than overall."""
        errors = {
            f"{column} {row.value or '(blank)'}": row.error
            for column, rows in self.by_context.items()
            for row in rows
            if row.error and row.wafers >= _FEWEST_WAFERS
        }
        large = [place for place in errors if errors[place] > MUCH_LARGER * (self.overall.error or 0)]
        return {place: errors[place] for place in sorted(large, key=errors.__getitem__, reverse=True)[:3]}


@dataclass(frozen=True)
class FlagRate:
    """The share of recent lots that were uncertain or unfamiliar."""

    lots: int
    observed: float
    expected: float


@dataclass(frozen=True)
class DriftedInput:
    input: str
    sigmas: float


@dataclass(frozen=True, kw_only=True)
class RiskCheck:
    """Recent wafers that were predicted with no flag, and have been measured."""

    wafers: int
    expected: float  # out of spec, by their risks before that
    found: int
    in_incidents: int = 0  # of those found

    @property
    def is_alarming(self) -> bool:
        """Whether far more were found than chance explains, even though bad wafers come in clusters."""
        return self.found > _SURELY_MORE + 2 * self.expected + 3 * math.sqrt(self.expected)

    @property
    def in_words(self) -> str:
        wafers = f"Of {counted(self.wafers, 'recent wafer')} that had no flag and were then measured"
        found = f"{self.found:,} {'was' if self.found == 1 else 'were'} out of spec"
        text = f"{wafers}, {found}. The model expected {expected(self.expected)}."
        if self.in_incidents:
            text += f" Incidents account for {self.in_incidents:,}, which do not count against its health."
        return text


@dataclass(frozen=True, kw_only=True)
class Health:
    verdict: HealthVerdict
    findings: list[str]  # the texts of its alerts
    unchecked: list[str]  # the measurements with too few recent results
    flag_rate: FlagRate
    drifted_inputs: list[DriftedInput]
    measurements: dict[str, MeasurementHealth]


def verdict_of(findings: list[Alert], unchecked: list[str]) -> HealthVerdict:
    if any(alert.shown_as == "retrain" for alert in findings):
        return "retrain"
    if findings:
        return "recalibrate"
    return "too few measurements" if unchecked else "healthy"


def are_enough(residuals: pl.DataFrame) -> bool:
    return residuals.height >= _FEWEST_WAFERS and residuals["lot"].n_unique() >= _FEWEST_LOTS


def _grouping_columns(profile: Profile) -> dict[str, str]:
    """Name the context columns in the table of residuals, so that no user's name can clash with ours."""
    return {name: f"by_{place}" for place, name in enumerate(profile.columns.context)}


def residuals_of(view: MeasurementView, model: CalibratedModel) -> pl.DataFrame:
    """Make a row for each wafer with a sound result, oldest first. A class has only the two errors.

    The checks go by today's calibration, and by the network's own predictions, since tracking hides a drift.
    """
    view = model.saved.model.targets[view.name].sound_rows(view.filter(~np.isnan(view.raw_u)))
    limits = model.calibration.measurements[view.name]
    raw_residual = view.raw_residual
    half_width = limits.intervals.sigma(view.raw_sigma)[:, None] * limits.intervals.site_factors
    raw_covered = np.where(np.isnan(raw_residual + half_width), np.nan, np.abs(raw_residual) <= half_width)
    raw_error = view.error if view.kind.is_class else site_rms(raw_residual)
    figures = {
        "u": view.u,
        "error": view.error,
        "error_over_u": raw_error / np.maximum(view.raw_u, limits.u_floor),
        "bias": site_mean(view.residual),
        "covered": site_mean(view.covered),
        "raw_covered": site_mean(raw_covered),
    }
    ours = context_columns(view.profile)
    table = view.table.select(
        "lot",
        "chance",
        *(pl.col(ours[name]).alias(column) for name, column in _grouping_columns(view.profile).items()),
        day=pl.coalesce(pl.col("time").dt.date(), pl.col("issued_at").dt.date()),
        is_known_context=is_known_context(model),
    )
    return table.with_columns(pl.Series(name, values, nan_to_null=True) for name, values in figures.items())


def figures_of(residuals: pl.DataFrame, profile: Profile, name: str, outliers: int) -> MeasurementHealth:
    """Work out one measurement's bias, error and coverage: overall, by day and by context."""
    drawn_at_random = int((residuals["chance"] < 1).sum())
    weighted = drawn_at_random >= _FEWEST_WAFERS
    u_check = UCheck.of(residuals)
    residuals = residuals.drop_nulls("chance") if weighted else residuals.with_columns(chance=1.0)
    figures = [
        pl.len().alias("wafers"),
        _weighted_mean(pl.col("bias")).alias("bias"),
        _weighted_mean(pl.col("error") ** 2).pow(kind_of(profile.measurements[name]).error_exponent),
        _weighted_mean(pl.col("covered")).alias("coverage"),
    ]
    days = residuals.group_by(pl.col("day").cast(pl.String)).agg(figures).sort("day").tail(_MOST_DAYS)
    by_context = {}
    for context, column in _grouping_columns(profile).items():
        values = residuals.group_by(value=column).agg(figures)
        values = values.sort("wafers", "value", descending=[True, False]).head(_MOST_CONTEXT_VALUES)
        by_context[context] = [ContextFigures(**row) for row in values.iter_rows(named=True)]
    return MeasurementHealth(
        weighted=weighted,
        overall=Figures(**residuals.select(figures).row(0, named=True)),
        by_day=[DayFigures(**row) for row in days.iter_rows(named=True)],
        by_context=by_context,
        wild=outliers,
        u_check=u_check,
    )


def _weighted_mean(value: pl.Expr) -> pl.Expr:
    """Null where there is no value."""
    total = (value / pl.col("chance")).sum()
    weight = (value.is_not_null() / pl.col("chance")).sum()
    return (total / weight).fill_nan(None)
