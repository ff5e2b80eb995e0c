"""Each wafer of some lots as it now stands: its last prediction, result and verdict in one row.

The line as a history knows it: its profile, and how finely each measurement is worth showing.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.errors import HcmError
from hcm_monitor.history.runs import History
from hcm_monitor.history.upgrade import profile_from_columns
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.ledger import PREDICTION_IDS, WAFER_NUMBER, Entries, standing_of
from hcm_monitor.scoring.verdicts import NEAR_RISK, out_as_measured, views_with_spec
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.table.columns import (
    OUT_AS_MEASURED,
    OUTLIERS,
    RESULT_RUN,
    columns_of,
    context_columns,
    each_measurement,
)
from hcm_monitor.table.reasons import Reason, has_label, labels_where
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY
from hcm_monitor.wafers.repeats import wafer_numbers

LIFE = "(life)"  # a number for each lot, which tells apart two that had the same id
EVER_OUT = "(ever out)"  # measured out of spec, if only before a rework
ESCAPED = "(escaped)"  # that, where nothing had warned of it
NOT_RECORDED = "not recorded"  # the status of a wafer whose verdict was not kept
_WILD_SIGMAS = 20
_ROUNDING = 1e-9
_LOT_VERDICTS = pl.Schema(
    {
        "lot": pl.String(),
        "first_time": pl.Datetime("us"),
        "action": pl.String(),
        "wafers": pl.UInt32(),
        "flagged_wafers": pl.UInt32(),
        "unscored_wafers": pl.UInt32(),
        "reasons": pl.List(pl.String),
        OUT_AS_MEASURED: pl.List(pl.String),
        "run": pl.Int64(),
    }
)


def standing_wafers(entries: Entries, profile: Profile) -> pl.DataFrame:
    """With the columns of wafers.parquet that the history has, WAFER_NUMBER and OUTLIERS."""
    results = (
        entries.measurements.unique(WAFER_NUMBER, keep="last").drop(*KEY, "time").rename({"run": RESULT_RUN})
    )
    verdicts = entries.verdicts.unique(WAFER_NUMBER, keep="last")
    wafers = standing_of(entries.predictions, entries.revisions).sort("time", *KEY, maintain_order=True)
    wafers = wafers.join(results, WAFER_NUMBER, how="left", maintain_order="left")
    told = wafers.select(WAFER_NUMBER).join(verdicts, WAFER_NUMBER, how="left", maintain_order="left")
    wafers = wafers.with_columns(
        pl.coalesce(told["reasons"], "reasons").alias("reasons"),
        pl.coalesce(told["risk"], "risk").alias("risk"),
        told["status"].fill_null(NOT_RECORDED),
        pl.coalesce(told[OUT_AS_MEASURED], out_as_measured(wafers, profile)).alias(OUT_AS_MEASURED),
        pl.col(OUTLIERS).fill_null(_far_from_prediction(wafers, profile)),
    )
    return _with_settled_risks(wafers, profile)


def with_failures(
    wafers: pl.DataFrame, entries: Entries, profile: Profile, profile_on: Callable[[int], Profile]
) -> pl.DataFrame:
    """Adds EVER_OUT and ESCAPED, each by the specs under which the result came."""
    is_out = pl.col(OUT_AS_MEASURED).list.len() > 0
    ever_out = entries.verdicts.filter(is_out)[WAFER_NUMBER]
    suspects = wafers.filter(is_out | pl.col(WAFER_NUMBER).is_in(ever_out.implode()))
    passes = [WAFER_NUMBER, "time", RESULT_RUN]
    names = profile.measurements if suspects.height else ()
    failures = [_failed_in(name, suspects, entries, profile) for name in names]
    failed = pl.concat(each[:, passes] for each in [*failures, _out_before_rework(wafers, entries.verdicts)])
    escaped = failed.filter(_gave_no_warning(failed, entries, profile_on))
    return wafers.with_columns(
        pl.col(WAFER_NUMBER).is_in(failed[WAFER_NUMBER].implode()).alias(EVER_OUT),
        pl.col(WAFER_NUMBER).is_in(escaped[WAFER_NUMBER].implode()).alias(ESCAPED),
    )


def _failed_in(name: str, wafers: pl.DataFrame, entries: Entries, profile: Profile) -> pl.DataFrame:
    """By the verdict on the night of each wafer's last reading, unless its gauge proved faulty."""
    readings = pl.struct(columns_of(profile, name).measured)
    results = entries.measurements.join(wafers, WAFER_NUMBER, how="semi", maintain_order="left")
    results = results.filter(readings.ne_missing(readings.shift()).over(WAFER_NUMBER))
    read = results.unique(WAFER_NUMBER, keep="last").select(WAFER_NUMBER, pl.col("run").alias(RESULT_RUN))
    wafers = wafers.drop(RESULT_RUN).join(read, WAFER_NUMBER)
    verdicts = entries.verdicts.join(read, WAFER_NUMBER, maintain_order="left")
    verdicts = verdicts.filter(pl.col("run") <= pl.col(RESULT_RUN)).unique(WAFER_NUMBER, keep="last")
    then = wafers.select(WAFER_NUMBER).join(verdicts, WAFER_NUMBER, how="left", maintain_order="left")

    is_suspect = has_label(Reason.SUSPECT_READING.label(name))
    is_sound = ~is_suspect & ~then.select(is_suspect).to_series()
    out = pl.coalesce(pl.when(is_sound).then(then[OUT_AS_MEASURED]), OUT_AS_MEASURED)
    return wafers.filter(out.list.contains(pl.lit(name)))


def _far_from_prediction(wafers: pl.DataFrame, profile: Profile) -> pl.Series:
    """Stands in for OUTLIERS where that was not recorded."""
    is_far = {}
    for name in profile.measurements:
        view = MeasurementView(wafers, profile, name)
        is_far[name] = np.fmax.reduce(np.abs(view.residual), axis=1) > _WILD_SIGMAS * view.sigma
    return labels_where(is_far, wafers.height)


def _with_settled_risks(wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """The risks on record are from before a result that changed no verdict."""
    settled = []
    for name in profile.measurements:
        columns = columns_of(profile, name)
        doubts = (Reason.OUT_OF_SPEC, Reason.NEAR_SPEC, Reason.SUSPECT_READING, Reason.SHIFTED)
        is_in_doubt = pl.any_horizontal(has_label(reason.label(name)) for reason in doubts)
        is_in_spec = pl.all_horizontal(pl.col(columns.measured).is_not_null()) & ~is_in_doubt
        is_out = pl.col(OUT_AS_MEASURED).list.contains(pl.lit(name))
        risk = pl.col(columns.risk)
        settled.append(pl.when(is_out).then(1.0).otherwise(risk * ~is_in_spec).alias(columns.risk))
    of_each = pl.sum_horizontal(columns.risk for columns in each_measurement(profile))
    of_others = wafers.select((pl.col("risk") - of_each - _ROUNDING).clip(0)).to_series()  # dropped since
    wafers = wafers.with_columns(settled)
    least = pl.max_horizontal(columns.risk for columns in each_measurement(profile))
    return wafers.with_columns(risk=pl.col("risk").clip(least.fill_null(0), of_each + of_others))


def _out_before_rework(wafers: pl.DataFrame, verdicts: pl.DataFrame) -> pl.DataFrame:
    """The earlier passes that were measured out of spec, and in which run."""
    earlier = verdicts.join(
        wafers, [WAFER_NUMBER, "time"], how="anti", nulls_equal=True, maintain_order="left"
    )
    is_out = pl.col(OUT_AS_MEASURED).list.len() > 0
    passes = earlier.group_by(WAFER_NUMBER, "time").agg(
        pl.col("run").filter(is_out).min().alias(RESULT_RUN), is_out.last()
    )
    return passes.filter(OUT_AS_MEASURED)


def _gave_no_warning(
    wafers: pl.DataFrame, entries: Entries, profile_on: Callable[[int], Profile]
) -> pl.Series:
    """By the first verdict on the pass; or by its first prediction, if the result was in by then."""

    def first_of(rows: pl.DataFrame) -> pl.DataFrame:
        firsts = rows.unique([WAFER_NUMBER, "time"], keep="first")
        passes = wafers.select(WAFER_NUMBER, "time")
        return passes.join(
            firsts, [WAFER_NUMBER, "time"], how="left", nulls_equal=True, maintain_order="left"
        )

    prediction = first_of(entries.predictions)
    looked_fine = (prediction["reasons"].list.len() == 0) & (prediction["risk"].fill_null(0) < NEAR_RISK)
    for run in prediction["run"].drop_nulls().unique():
        for view in views_with_spec(prediction, profile_on(run)):
            looked_fine &= (prediction["run"] != run) | ~pl.Series(np.any(view.interval_crosses_spec, axis=1))
    verdict = first_of(entries.verdicts)
    came_first = (verdict["run"] < wafers[RESULT_RUN]).fill_null(False)
    return (verdict["status"] == "unflagged").zip_with(came_first, looked_fine)


def with_lot_verdicts(
    wafers: pl.DataFrame, history: History, profile: Profile
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The wafers, and every verdict on their lots, oldest first. Both have LIFE."""
    verdicts = history.of_lots("lot_verdicts", wafers["lot"].unique(), _LOT_VERDICTS)
    times = pl.concat([wafers.select("lot", "time"), verdicts.select("lot", time="first_time")])
    lives = wafer_numbers(times, ["lot"], profile.route.ids_reused_after).alias(LIFE)
    return wafers.with_columns(lives[: wafers.height]), verdicts.with_columns(lives[wafers.height :])


@dataclass(frozen=True)
class KnownLine:
    profile: Profile
    noise: dict[str, float]  # each measurement's usual error
    is_calibrated: bool = True  # or else its usual u stands in for that

    @classmethod
    def of(cls, calibration: Calibration) -> "KnownLine":
        noise = {name: limits.quality.error for name, limits in calibration.measurements.items()}
        return cls(calibration.profile, noise)

    @property
    def prediction_schema(self) -> pl.Schema:
        """The columns of the history's predictions that people are shown."""
        text = ["note", "model", *context_columns(self.profile).values()]
        numbers = ["risk"]
        for name, measurement in self.profile.measurements.items():
            columns = columns_of(self.profile, name)
            numbers += [columns.u, columns.sigma, columns.risk]
            if measurement.kind == "class":
                text += columns.pred
            else:
                numbers += [*columns.pred, *columns.lower, *columns.upper]
        schema = pl.Schema(PREDICTION_IDS)
        schema.update(reasons=pl.List(pl.String), issued_at=pl.Datetime("us", "UTC"), revised_in=pl.Int64())
        schema.update(dict.fromkeys(text, pl.String()))
        schema.update(dict.fromkeys(numbers, pl.Float64()))
        return schema


def line_on(history: History, run: int | None = None, today: KnownLine | None = None) -> KnownLine:
    """As it was on that run, or the last. For a run whose profile is not known, it is the best to be had."""
    if not history.runs:
        raise HcmError("This history has no night yet.", "Score one with `score --history`.", history.folder)
    run = run or max(history.runs)
    if calibration := history.calibration(run):
        return KnownLine.of(calibration)
    predictions = scan_parquet(history.path(run) / "predictions.parquet")
    if last := history.calibration(max(history.runs)):
        today = KnownLine.of(last)
    if today and _has_columns(predictions.collect_schema(), today.profile):
        return today
    profile = profile_from_columns(predictions.collect_schema())
    usual_u = predictions.select(pl.col(f"u_{name}").median().fill_null(0) for name in profile.measurements)
    return KnownLine(profile, dict(zip(profile.measurements, usual_u.collect().row(0), strict=True)), False)


def _has_columns(names: Iterable[str], profile: Profile) -> bool:
    predicted = {site for columns in each_measurement(profile) for site in columns.pred}
    return predicted == {name for name in names if name.startswith("pred_")}
