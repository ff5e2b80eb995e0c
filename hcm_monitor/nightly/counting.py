"""The figures of a run's summary, from the tables in its folder."""

import polars as pl

from hcm_monitor.logs import KEY
from hcm_monitor.method import metrics
from hcm_monitor.nightly.run_folder import RunFolder
from hcm_monitor.nightly.summary import Counts, Metrics, Outcome
from hcm_monitor.profile import ByContext, Limits, Profile
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.table import limits
from hcm_monitor.table.columns import columns_of, has_any_error
from hcm_monitor.table.kinds import kind_of
from hcm_monitor.table.quality import Misses, count_misses, defined
from hcm_monitor.table.reasons import is_doubted, reason_codes

_MOST_UNSCORED = 0.2  # of the wafers; beyond it the night has failed
_MOST_RANKED = 100_000  # wafers, since a rank correlation needs them all in memory


def count_run(folder: RunFolder, profile: Profile, waiting: int) -> Counts:
    status = pl.col("status")
    new = _one_row(
        folder.new_wafers().select(
            wafers=pl.len(),
            unscored=(status == "unscored").sum(),
            flagged=(status == "flagged").sum(),
            measured=has_any_error(profile).sum(),
        )
    )
    lots = _one_row(
        scan_parquet(folder.lots).select(
            lots=pl.len(), flagged=(status == "flagged").sum(), doubted=is_doubted().sum()
        )
    )
    counted_as_new = folder.new_wafers().filter(has_any_error(profile))  # by an earlier run of the night
    measured_late = _height(folder.late_wafers().join(counted_as_new.select(KEY), KEY, how="anti"))
    return Counts(
        wafers=new["wafers"],
        scored=new["wafers"] - new["unscored"],
        unscored=new["unscored"],
        flagged=new["flagged"],
        waiting=waiting,
        measured=new["measured"] + measured_late,
        measured_late=measured_late,
        updated=_height(scan_parquet(folder.wafers).filter("updated")),
        lots=lots["lots"],
        flagged_lots=lots["flagged"],
        doubted_lots=lots["doubted"],
    )


def _one_row(counts: pl.LazyFrame) -> dict[str, int]:
    return counts.collect(engine="streaming").row(0, named=True)


def _height(rows: pl.LazyFrame) -> int:
    return _one_row(rows.select(height=pl.len()))["height"]


def outcome_of(counts: Counts) -> Outcome:
    if not counts.lots:
        return "empty"
    if counts.unscored > _MOST_UNSCORED * counts.wafers:
        return "failed"
    return "flagged" if counts.flagged_lots else "unflagged"


def lots_by_reason(folder: RunFolder) -> dict[str, int]:
    codes = scan_parquet(folder.lots).select(code=reason_codes().list.unique()).explode("code").drop_nulls()
    return dict(codes.group_by("code").len().sort("code").collect().iter_rows())


def without_spec(folder: RunFolder, profile: Profile) -> list[str]:
    """The measurements, or their values of a context, that could have a spec and have none."""
    unchecked = []
    for name, measurement in profile.measurements.items():
        spec = measurement.spec
        if isinstance(spec, ByContext):
            column = limits.deciding_column(spec.by, profile)
            values = scan_parquet(folder.wafers).select(pl.col(column).unique().sort())
            has_none = limits.lower_spec(profile, name).is_null() & limits.upper_spec(profile, name).is_null()
            for value in values.collect(engine="streaming").filter(has_none).to_series():
                unchecked.append(f"{name} on {spec.by} {value or '(none)'}")
        elif spec in (None, Limits()) and not kind_of(measurement).is_class:
            unchecked.append(name)
    return unchecked


def _measured_in_run(folder: RunFolder, profile: Profile, name: str) -> pl.LazyFrame:
    """Every wafer whose result came with this run, whether or not it changed a verdict."""
    wafers = pl.concat([folder.new_wafers(), folder.late_wafers()])
    return wafers.filter(columns_of(profile, name).has_error)


def misses_of(folder: RunFolder, profile: Profile, name: str) -> Misses:
    return count_misses(_measured_in_run(folder, profile, name).filter(~is_doubted()), profile, name)


def metrics_of(folder: RunFolder, profile: Profile, name: str) -> Metrics | None:
    columns = columns_of(profile, name)
    measured = _measured_in_run(folder, profile, name)
    table = measured.select(columns.u, columns.error).head(_MOST_RANKED).collect(engine="streaming")
    if table.is_empty():
        return None
    u = table[columns.u].to_numpy()
    error = table[columns.error].to_numpy()
    misses = misses_of(folder, profile, name)
    return Metrics(
        wafers=table.height,
        error=defined(kind_of(profile.measurements[name]).overall_error(error)),
        mean_u=defined(float(u.mean())),
        mean_error=defined(float(error.mean())),
        spearman=defined(metrics.spearman(u, error)),
        pearson=defined(metrics.pearson(u, error)),
        unflagged_over_tolerance=misses.share,
        misses=misses,
    )
