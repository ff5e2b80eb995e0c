"""The name of every column of the wafer table. No other module builds one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from hcm_monitor.profile import Measurement, Profile
from hcm_monitor.readers.names import gauge_columns
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.wafers import KEY, Wafers
from hcm_monitor.wording import amount, percent

HAS_NEW_CONDITION = "odd"  # in a model's unseen.parquet: the wafer has a condition that training never saw
REGION = "(region)"  # where its inputs lie, for the tracker
FRESH = "(fresh)"  # the network was not trained on it
SHARED = "(shared)"  # the share of its error's variance that measuring its lot could remove
NEW_CONDITIONS = "(marks)"  # what about it training never saw
STATE = "(state)"  # of an unfamiliar wafer: its inputs, in standard deviations from their baseline
RESULT_RUN = "(run of result)"
NETWORK = "(network)"  # the id of the model whose raw scores a row of the history has
OUT_AS_MEASURED = "out_as_measured"  # the measurements that a gauge found out of spec
OUTLIERS = "(wild)"  # the measurements whose result is too far from all that training saw to be believed

_READING = {"input": pl.String(), "value": pl.Float64(), "low": pl.Float64(), "high": pl.Float64()}
UNUSUAL_INPUTS = pl.List(pl.Struct({**_READING, "sigmas": pl.Float64}))
RAISES_U = pl.List(pl.Struct({**_READING, "measurement": pl.String, "factor": pl.Float64}))

# A context column may take none of these names and starts. A change would rename a column in users' files.
_VERDICT = ["status", "reasons", "novelty", "updated"]
_EXPLANATION = ["severity", "note", "unusual_inputs", "raises_u", "risk", OUT_AS_MEASURED]
_OF_LOTS = ["wafers", "flagged_wafers", "unscored_wafers", "first_time", "last_time"]
_OF_LOTS += ["action", "expected_out", "unrated_wafers", "incidents"]
_OF_HISTORY = ["model", "run", "issued_at", "priority", "why", "chosen", "chance", "fingerprint"]
_WORKING = ["row", "reason", "day", "was", "is_open", "revised_in"]
_WORKING += [HAS_NEW_CONDITION, REGION, FRESH, SHARED, NEW_CONDITIONS, STATE, RESULT_RUN, NETWORK]
_RESERVED = {*KEY, "time", *_VERDICT, *_EXPLANATION, *_OF_LOTS, *_OF_HISTORY, *_WORKING}
_BY_WAFER = (
    "u_",
    "sigma_",
    "error_",
    "threshold_",
    "max_error_",
    "widen_",
    "shift_",
    "offered_",
    "baseline_",
)
_BY_SITE = ("pred_", "lower_", "upper_", "measured_")
_RESERVED_STARTS = ("*", "^", "context_", *_BY_WAFER, *_BY_SITE)  # `*` and `^` start a pattern in polars


class MeasurementColumns:
    """The columns of one measurement. A raw score is the network's own, before calibration and tracking."""

    def __init__(self, name: str, sites: tuple[str, ...]) -> None:
        self.u = f"u_{name}"
        self.sigma = f"sigma_{name}"
        self.raw_u = f"raw_u_{name}"
        self.raw_sigma = f"raw_sigma_{name}"
        self.level = f"(level of {name})"  # the raw prediction less the baseline, in the mean of the sites
        self.error = f"error_{name}"
        self.tracked_error = f"(tracked error of {name})"  # in unseen.parquet: of a replay with measurements
        self.threshold = f"threshold_{name}"  # on u
        self.max_error = f"max_error_{name}"
        self.max_raw_error = f"(max raw error of {name})"  # only in a lot where a step change begins
        self.widen = f"widen_{name}"  # the factor that the tracker put on the interval
        self.shift = f"shift_{name}"  # what it added to the prediction, in the mean of the sites
        self.baseline = f"baseline_{name}"  # the error of always predicting the baseline
        self.risk = f"risk_{name}"  # of being out of spec

        self.pred = [f"pred_{site}" for site in sites]
        self.raw_pred = [f"raw_pred_{site}" for site in sites]
        self.lower = [f"lower_{site}" for site in sites]
        self.upper = [f"upper_{site}" for site in sites]
        self.measured = [f"measured_{site}" for site in sites]

        by_wafer = [column for column in vars(self).values() if isinstance(column, str)]
        self.reserved = frozenset([*by_wafer, *self.raw_pred])  # the others start with one of _BY_SITE

    @property
    def is_measured(self) -> pl.Expr:
        """Whether a wafer is measured at one site or more."""
        return pl.coalesce(pl.col(self.measured)).is_not_null()

    @property
    def has_error(self) -> pl.Expr:
        """Whether a wafer is both scored and measured."""
        return pl.col(self.error).is_not_null()

    @property
    def has_baseline(self) -> pl.Expr:
        """Whether a held-out wafer is measured, and no outlier."""
        return pl.col(self.baseline).is_not_null()

    @property
    def reported(self) -> list[str]:
        """All that calibration and the tracker make of the raw scores."""
        by_wafer = [self.u, self.sigma, self.threshold, self.max_error, self.max_raw_error]
        return [*by_wafer, self.widen, self.shift, *self.pred, *self.lower, *self.upper]

    @property
    def public_by_site(self) -> list[str]:
        """The prediction, the interval and the reading of one site after another."""
        sites = zip(self.pred, self.lower, self.upper, self.measured, strict=True)
        return [column for site in sites for column in site]

    @property
    def u_over_threshold(self) -> pl.Expr:
        return pl.col(self.u) / pl.col(self.threshold)


_cached_columns = lru_cache(maxsize=4096)(MeasurementColumns)


def columns_of(profile: Profile, name: str) -> MeasurementColumns:
    return _cached_columns(name, profile.targets(name))


def each_measurement(profile: Profile) -> list[MeasurementColumns]:
    return [columns_of(profile, name) for name in profile.measurements]


def site_summaries(profile: Profile, name: str) -> dict[str, pl.Expr]:
    """Give the few columns that stand for a measurement's many sites, for people."""
    own = columns_of(profile, name)
    return {
        f"mean_pred_{name}": pl.mean_horizontal(own.pred),
        f"lowest_pred_{name}": pl.min_horizontal(own.pred),
        f"highest_pred_{name}": pl.max_horizontal(own.pred),
        f"lowest_lower_{name}": pl.min_horizontal(own.lower),
        f"highest_upper_{name}": pl.max_horizontal(own.upper),
        f"mean_measured_{name}": pl.mean_horizontal(own.measured),
        f"lowest_measured_{name}": pl.min_horizontal(own.measured),
        f"highest_measured_{name}": pl.max_horizontal(own.measured),
    }


def risk_columns(profile: Profile) -> list[str]:
    """List the risk in each measurement, and then that in any."""
    return [*(columns.risk for columns in each_measurement(profile)), "risk"]


def measured_columns(profile: Profile) -> dict[str, str]:
    """Map each column of `Wafers.values` that metrology fills to its name in our tables."""
    ours = [column for columns in each_measurement(profile) for column in columns.measured]
    return dict(zip(profile.all_targets(), ours, strict=True)) | _about_results(profile)


def _about_results(profile: Profile) -> dict[str, str]:
    """Map the columns that say which gauge took a result, and where a scan's worst site lies."""
    columns = {column: f"measured_by_{name}" for name, column in gauge_columns(profile).items()}
    for name in profile.measurements:
        columns.update(zip(profile.worst_site(name), worst_site_columns(profile, name), strict=True))
    return columns


def worst_site_columns(profile: Profile, name: str) -> list[str]:
    """Give the x and y of a figure's worst site, if it has one."""
    return [f"worst_x_{name}", f"worst_y_{name}"] if profile.worst_site(name) else []


def gauge_column(profile: Profile, name: str) -> str | None:
    """Give the column that names the gauge behind a measurement, if the profile has gauges."""
    source = next(iter(profile.sources(name)), name)
    return f"measured_by_{source}" if source in gauge_columns(profile) else None


def context_columns(profile: Profile) -> dict[str, str]:
    """Map each context column to its name in our tables: its own, unless that is taken."""
    return _in_our_tables(profile.columns.context, profile)


def batch_columns(profile: Profile) -> dict[str, str]:
    """Do the same for the ids of runs."""
    return _in_our_tables(profile.columns.batch, profile)


def _in_our_tables(names: Sequence[str], profile: Profile) -> dict[str, str]:
    return {name: f"context_{name}" if _is_taken(name, profile) else name for name in names}


def _is_taken(name: str, profile: Profile) -> bool:
    if name in _RESERVED or name.startswith(_RESERVED_STARTS):
        return True
    is_of_a_scan = any(name in worst_site_columns(profile, each) for each in profile.measurements)
    return is_of_a_scan or any(name in columns.reserved for columns in each_measurement(profile))


def public_columns(profile: Profile) -> list[str]:
    """List the columns of wafers.parquet, in order."""
    names = [*KEY, "time", *context_columns(profile).values(), *batch_columns(profile).values(), *_VERDICT]
    for columns in each_measurement(profile):
        names += [columns.u, columns.sigma, columns.error, columns.threshold, columns.max_error]
        names += [columns.widen, columns.shift, *columns.public_by_site]
    risks = [columns.risk for columns in each_measurement(profile)]
    return [*names, *_about_results(profile).values(), *_EXPLANATION, *risks]


def has_any_error(profile: Profile) -> pl.Expr:
    """Test whether a wafer was scored, and has some result to compare that with."""
    return pl.any_horizontal(columns.has_error for columns in each_measurement(profile))


def worst_u_over_threshold(profile: Profile) -> pl.Expr:
    return pl.max_horizontal(columns.u_over_threshold for columns in each_measurement(profile))


def identity(wafers: Wafers, profile: Profile) -> pl.DataFrame:
    """Make the first columns of every wafer table: ids, time, context and runs."""
    labels = context_columns(profile) | batch_columns(profile)
    return wafers.ids[[*KEY, "time"]].hstack(
        [wafers.column(name).alias(ours) for name, ours in labels.items()]
    )


def measured_series(wafers: Wafers, profile: Profile) -> list[pl.Series]:
    return [wafers.column(site).alias(ours) for site, ours in measured_columns(profile).items()]


def measured_table(wafers: Wafers, profile: Profile) -> pl.DataFrame:
    return wafers.ids.select(KEY).with_columns(measured_series(wafers, profile))


def site_series(names: Sequence[str], values: Floats) -> list[pl.Series]:
    """Split (wafers, sites) into a column for each site, with null for NaN."""
    rows = len(values)
    cells = pl.Series(values.ravel("F"), nan_to_null=True)  # slicing a series is cheaper than making one
    return [cells.slice(site * rows, rows).alias(name) for site, name in enumerate(names)]


def lot_codes(table: pl.DataFrame) -> Ints:
    """Number the lots from 0, in the order of their names."""
    return (table["lot"].rank("dense") - 1).cast(pl.Int64).to_numpy()


@dataclass(frozen=True)
class Kind:
    """How the error of a number differs from that of a class, in arithmetic and in words."""

    is_class: bool
    baseline: str  # what the simplest predictor always says
    error_title: str
    error_exponent: float  # takes the mean squared error to the figure that we report

    def overall_error(self, errors: Floats) -> float:
        """Give the RMS error, or the share of wrong classes."""
        return float(np.mean(errors**2) ** self.error_exponent)

    def error_in_words(self, error: float | None, unit: str) -> str:
        if self.is_class and error is not None:
            return f"{percent(error)} wrong"
        return amount(error, unit)


NUMBER = Kind(is_class=False, baseline="the mean of similar wafers", error_title="Error", error_exponent=0.5)
CLASS = Kind(is_class=True, baseline="the commonest class", error_title="Mistake rate", error_exponent=1)


def kind_of(measurement: Measurement) -> Kind:
    return CLASS if measurement.kind == "class" else NUMBER


def gauged_numbers(profile: Profile) -> list[str]:
    """List the measurements that a gauge gives, and that are not classes."""
    return [name for name, each in profile.measurements.items() if each.columns and each.kind != "class"]
