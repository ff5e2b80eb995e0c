"""The name of every column of the wafer table. No other module builds one.

How the error of a number differs from that of a class, in arithmetic and in words.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache

import numpy as np
import polars as pl

from hcm_monitor.profile import Measurement, Profile
from hcm_monitor.readers.names import gauge_columns
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.wafers import KEY, Wafers
from hcm_monitor.wording import amount, percent

UNPRECEDENTED = "odd"  # in a model's unseen.parquet: training never saw the like of this wafer
REGION = "(region)"  # where its inputs lie, for the tracker
FRESH = "(fresh)"  # the network has not learned from it
SHARED = "(shared)"  # the share of its error's variance that measuring its lot could remove
MARKS = "(marks)"  # what about it training never saw
STATE = "(state)"  # of an unfamiliar wafer: its inputs, in standard deviations from usual
RESULT_RUN = "(run of result)"
NETWORK = "(network)"  # the id of the model whose own scores a row of the history has
OUT_AS_MEASURED = "out_as_measured"  # the measurements that a gauge found out of spec
OUTLIERS = "(wild)"  # the measurements whose result is too far from all that training saw to be believed

# The columns with fixed names. A context column may take none of them.
_VERDICT = ["status", "reasons", "novelty", "updated"]
_EXPLANATION = ["severity", "note", "unusual_inputs", "raises_u"]
_OF_SPECS = ["risk", OUT_AS_MEASURED]
_OF_LOTS = ["wafers", "flagged_wafers", "unscored_wafers", "first_time", "last_time"]
_OF_LOTS += ["action", "expected_out", "unrated_wafers", "incidents"]
_OF_HISTORY = ["model", "run", "issued_at", "priority", "why", "chosen", "chance", "fingerprint"]
_WORKING = ["row", "reason", "day", "was", UNPRECEDENTED]
_WORKING += [
    REGION,
    FRESH,
    SHARED,
    MARKS,
    STATE,
    RESULT_RUN,
    NETWORK,
    "is_open",
    "revised_in",
]
_FIXED = {*KEY, "time", *_VERDICT, *_EXPLANATION, *_OF_SPECS, *_OF_LOTS, *_OF_HISTORY, *_WORKING}
# Never change these: it would rename a column in users' files. `*` and `^` start a pattern in polars.
_RESERVED_STARTS: tuple[str, ...] = (
    "*",
    "^",
    "context_",
    "u_",
    "sigma_",
    "error_",
    "threshold_",
    "max_error_",
    "widen_",
)
_RESERVED_STARTS += ("shift_", "offered_", "baseline_", "pred_", "lower_", "upper_", "measured_")


@dataclass(frozen=True)
class MeasurementColumns:
    """The columns of one measurement."""

    u: str
    sigma: str
    raw_u: str  # the network's own, before calibration and tracking
    raw_sigma: str
    level: str  # how far the network's prediction is from the usual value, in the mean of the sites
    error: str
    tracked_error: str  # in a model's unseen.parquet: the error in a replay with measurements
    threshold: str  # on u
    max_error: str
    max_raw_error: str  # on the network's own error, in a lot where a jump begins; null in any other
    widen: str  # the factor that the tracker put on the interval
    shift: str  # what it added to the prediction, in the mean of the sites
    baseline: str  # the error of always predicting the usual value
    risk: str  # of being out of spec

    # One for each site.
    pred: list[str]
    raw_pred: list[str]
    lower: list[str]
    upper: list[str]
    measured: list[str]

    @cached_property
    def names(self) -> frozenset[str]:
        """Those whose start is not reserved are among them."""
        by_wafer = (getattr(self, each.name) for each in fields(self))
        return frozenset([*(name for name in by_wafer if isinstance(name, str)), *self.raw_pred])

    @property
    def is_measured(self) -> pl.Expr:
        """At one site or more."""
        return pl.any_horizontal(pl.col(self.measured).is_not_null())

    @property
    def has_error(self) -> pl.Expr:
        """Both scored and measured."""
        return pl.col(self.error).is_not_null()

    @property
    def has_baseline(self) -> pl.Expr:
        """Of out-of-sample wafers: measured, and not wild."""
        return pl.col(self.baseline).is_not_null()

    @property
    def issued(self) -> list[str]:
        """All that calibration and the tracker make of the network's scores."""
        by_wafer = [self.u, self.sigma, self.threshold, self.max_error, self.max_raw_error]
        by_wafer += [self.widen, self.shift]
        return [*by_wafer, *self.pred, *self.lower, *self.upper]

    @property
    def u_over_threshold(self) -> pl.Expr:
        return pl.col(self.u) / pl.col(self.threshold)


def columns_of(profile: Profile, name: str) -> MeasurementColumns:
    return _columns_of(name, profile.targets(name))


@lru_cache(maxsize=4096)
def _columns_of(name: str, sites: tuple[str, ...]) -> MeasurementColumns:
    return MeasurementColumns(
        u=f"u_{name}",
        sigma=f"sigma_{name}",
        raw_u=f"raw_u_{name}",
        raw_sigma=f"raw_sigma_{name}",
        level=f"(level of {name})",
        tracked_error=f"(tracked error of {name})",
        error=f"error_{name}",
        threshold=f"threshold_{name}",
        max_error=f"max_error_{name}",
        max_raw_error=f"(max raw error of {name})",
        widen=f"widen_{name}",
        shift=f"shift_{name}",
        baseline=f"baseline_{name}",
        risk=f"risk_{name}",
        pred=[f"pred_{site}" for site in sites],
        raw_pred=[f"raw_pred_{site}" for site in sites],
        lower=[f"lower_{site}" for site in sites],
        upper=[f"upper_{site}" for site in sites],
        measured=[f"measured_{site}" for site in sites],
    )


def each_measurement(profile: Profile) -> list[MeasurementColumns]:
    return [columns_of(profile, name) for name in profile.measurements]


def measured_columns(profile: Profile) -> dict[str, str]:
    """From each column of `Wafers.values` that metrology fills to its name in our tables."""
    ours = [column for columns in each_measurement(profile) for column in columns.measured]
    return dict(zip(profile.all_targets(), ours, strict=True)) | _gauges(profile)


def _gauges(profile: Profile) -> dict[str, str]:
    return {column: f"measured_by_{name}" for name, column in gauge_columns(profile).items()}


def gauge_column(profile: Profile, name: str) -> str | None:
    """The one that names the gauge behind a measurement, if the profile has gauges."""
    source = next(iter(profile.sources(name)), name)
    return f"measured_by_{source}" if source in gauge_columns(profile) else None


def context_columns(profile: Profile) -> dict[str, str]:
    """Each context column's name in our tables: its own, unless that is taken."""
    return {name: f"context_{name}" if _is_taken(name, profile) else name for name in profile.columns.context}


def _is_taken(name: str, profile: Profile) -> bool:
    if name in _FIXED or name.startswith(_RESERVED_STARTS):
        return True
    return any(name in columns.names for columns in each_measurement(profile))


def public_columns(profile: Profile) -> list[str]:
    """The columns of wafers.parquet, in order."""
    names = [*KEY, "time", *context_columns(profile).values(), *_VERDICT]
    for columns in each_measurement(profile):
        names += [columns.u, columns.sigma, columns.error, columns.threshold, columns.max_error]
        names += [columns.widen, columns.shift]
        for site in zip(columns.pred, columns.lower, columns.upper, columns.measured, strict=True):
            names += site
    risks = [columns.risk for columns in each_measurement(profile)]
    return [*names, *_gauges(profile).values(), *_EXPLANATION, *_OF_SPECS, *risks]


def has_any_error(profile: Profile) -> pl.Expr:
    """Whether a wafer was scored, and has some measurement to hold that against."""
    return pl.any_horizontal(columns.has_error for columns in each_measurement(profile))


def worst_u_over_threshold(profile: Profile) -> pl.Expr:
    """In the measurement that is nearest to being uncertain."""
    return pl.max_horizontal(columns.u_over_threshold for columns in each_measurement(profile))


def identity(wafers: Wafers, profile: Profile) -> pl.DataFrame:
    """The first columns of every wafer table: ids, time and context."""
    context = [wafers.column(name).alias(ours) for name, ours in context_columns(profile).items()]
    return wafers.ids[[*KEY, "time"]].hstack(context)


def measured_series(wafers: Wafers, profile: Profile) -> list[pl.Series]:
    return [wafers.column(site).alias(ours) for site, ours in measured_columns(profile).items()]


def measured_table(wafers: Wafers, profile: Profile) -> pl.DataFrame:
    return wafers.ids.select(KEY).with_columns(measured_series(wafers, profile))


def site_series(names: Sequence[str], values: Floats) -> list[pl.Series]:
    """(wafers, sites) to a column for each site, with null for NaN."""
    rows = len(values)
    cells = pl.Series(values.ravel("F"), nan_to_null=True)  # slicing a series is cheaper than making one
    return [cells.slice(site * rows, rows).alias(name) for site, name in enumerate(names)]


def lot_codes(table: pl.DataFrame) -> Ints:
    """Lots numbered from 0, in the order of their names."""
    return (table["lot"].rank("dense") - 1).cast(pl.Int64).to_numpy()


@dataclass(frozen=True)
class Kind:
    is_class: bool
    baseline: str  # what the simplest predictor always says
    error_title: str
    error_exponent: float  # takes the mean squared error to the figure that we report

    def overall_error(self, errors: Floats) -> float:
        """The RMS error, or the share of wrong classes."""
        return float(np.mean(errors**2) ** self.error_exponent)

    def error_in_words(self, error: float | None, unit: str) -> str:
        if self.is_class and error is not None:
            return f"{percent(error)} wrong"
        return amount(error, unit)


NUMBER = Kind(is_class=False, baseline="the usual value", error_title="Error", error_exponent=0.5)
CLASS = Kind(is_class=True, baseline="the commonest class", error_title="Mistake rate", error_exponent=1)


def kind_of(measurement: Measurement) -> Kind:
    return CLASS if measurement.kind == "class" else NUMBER


def gauged_numbers(profile: Profile) -> list[str]:
    """The measurements that a gauge gives, and that are not classes."""
    return [
        name for name, each in profile.measurements.items() if each.columns and not kind_of(each).is_class
    ]
