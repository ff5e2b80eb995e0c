"""Each wafer of some lots as it stands, with its last prediction, result and verdict in one row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.errors import HcmError
from hcm_monitor.history.records import profile_from_columns
from hcm_monitor.history.runs import History
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.state import PREDICTION_IDS, WAFER_NUMBER, Entries, standing_of
from hcm_monitor.scoring.verdicts import NEAR_RISK, out_as_measured, views_with_spec
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.table.columns import (
    OUT_AS_MEASURED,
    OUTLIERS,
    RAISES_U,
    RESULT_RUN,
    UNUSUAL_INPUTS,
    batch_columns,
    columns_of,
    context_columns,
    each_measurement,
)
from hcm_monitor.table.reasons import Reason, has_label, labels_where
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY
from hcm_monitor.wafers.repeats import wafer_numbers

LOT_NUMBER = "(lot number)"  # tells apart two lots that had the same id
EVER_OUT = "(ever out)"  # measured out of spec, if only before a rework
ESCAPED = "(escaped)"  # that, where nothing had warned of it
LET_GO = "(let go)"  # its lot could move on, and it has since become likely to be out of spec
NOT_RECORDED = "not recorded"  # the status of a wafer whose verdict was not kept
_PASS = [WAFER_NUMBER, "time"]
_IS_OUT = pl.col(OUT_AS_MEASURED).list.len() > 0
_OUTLIER_SIGMAS = 20
_ROUNDING = 1e-9
_LIKELY = 0.5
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


@dataclass(frozen=True)
class KnownLine:
    """The line as a history knows it."""

    profile: Profile
    noise: dict[str, float]  # each measurement's typical error, and so how finely it is worth showing
    is_calibrated: bool = True  # or else its median u stands in for that

    @classmethod
    def of(cls, calibration: Calibration) -> "KnownLine":
        noise = {name: limits.quality.error for name, limits in calibration.measurements.items()}
        return cls(calibration.profile, noise)

    @property
    def prediction_schema(self) -> pl.Schema:
        """The columns of the history's predictions that people are shown."""
        text = [
            "note",
            "model",
            *context_columns(self.profile).values(),
            *batch_columns(self.profile).values(),
        ]
        numbers = ["risk"]
        for name, measurement in self.profile.measurements.items():
            columns = columns_of(self.profile, name)
            numbers += [
                columns.u,
                columns.sigma,
                columns.risk,
                columns.threshold,
                columns.widen,
                columns.shift,
            ]
            if measurement.kind == "class":
                text += columns.pred
            else:
                numbers += [*columns.pred, *columns.lower, *columns.upper]
        schema = pl.Schema(PREDICTION_IDS)
        schema.update(reasons=pl.List(pl.String), issued_at=pl.Datetime("us", "UTC"), revised_in=pl.Int64())
        schema.update(unusual_inputs=UNUSUAL_INPUTS, raises_u=RAISES_U)
        schema.update(dict.fromkeys(text, pl.String()))
        schema.update(dict.fromkeys(numbers, pl.Float64()))
        return schema


def line_on(history: History, run: int | None = None, today: KnownLine | None = None) -> KnownLine:
    """Return the line as it was on that run, or on the last.

    A run that recorded no profile gets the last run's, or `today`'s, if that fits its columns.
    """
    if not history.runs:
        raise HcmError("This history has no night yet.", "Score one with `score --history`.", history.folder)
    run = run or history.runs[-1]
    if calibration := history.calibration(run):
        return KnownLine.of(calibration)
    if last := history.calibration(history.runs[-1]):
        today = KnownLine.of(last)
    predictions = scan_parquet(history.path(run) / "predictions.parquet")
    schema = predictions.collect_schema()
    sites = {name for name in schema if name.startswith("pred_")}
    if today and sites == {site for columns in each_measurement(today.profile) for site in columns.pred}:
        return today
    profile = profile_from_columns(schema)
    median_u = (pl.col(f"u_{name}").median().fill_null(0).alias(name) for name in profile.measurements)
    return KnownLine(profile, predictions.select(median_u).collect().row(0, named=True), is_calibrated=False)


def standing_wafers(entries: Entries, profile: Profile) -> pl.DataFrame:
    """Return a row for each wafer: the history's columns of wafers.parquet, WAFER_NUMBER and OUTLIERS."""
    results = entries.measurements.unique(WAFER_NUMBER, keep="last").drop(*KEY, "time")
    wafers = standing_of(entries.predictions, entries.revisions).sort("time", *KEY, maintain_order=True)
    wafers = wafers.join(results.rename({"run": RESULT_RUN}), WAFER_NUMBER, how="left", maintain_order="left")
    verdict = _aligned(entries.verdicts.unique(WAFER_NUMBER, keep="last"), wafers, [WAFER_NUMBER])
    is_later = verdict["run"] >= pl.col("run")  # and so perhaps by another spec
    risks = [columns.risk for columns in each_measurement(profile)]
    wafers = wafers.with_columns(
        *(pl.coalesce(pl.when(is_later).then(verdict[name]), name).alias(name) for name in risks),
        pl.coalesce(verdict["reasons"], "reasons").alias("reasons"),
        pl.coalesce(verdict["risk"], "risk").alias("risk"),
        verdict["status"].fill_null(NOT_RECORDED),
        pl.coalesce(verdict[OUT_AS_MEASURED], out_as_measured(wafers, profile)).alias(OUT_AS_MEASURED),
        pl.col(OUTLIERS).fill_null(_far_from_prediction(wafers, profile)),
    )
    return _with_settled_risks(wafers, profile)


def _aligned(rows: pl.DataFrame, wafers: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """Put `rows` row for row with the wafers, with nulls for a wafer that has none."""
    return wafers.select(key).join(rows, key, how="left", nulls_equal=True, maintain_order="left")


def _far_from_prediction(wafers: pl.DataFrame, profile: Profile) -> pl.Series:
    """Stand in for OUTLIERS where that was not recorded."""
    is_far = {}
    for name in profile.measurements:
        view = MeasurementView(wafers, profile, name)
        is_far[name] = np.fmax.reduce(np.abs(view.residual), axis=1) > _OUTLIER_SIGMAS * view.sigma
    return labels_where(is_far, wafers.height)


def _with_settled_risks(wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Set a measured wafer's risks to 0 or 1. A result that changed no verdict left them as they were."""
    settled = []
    for name in profile.measurements:
        columns = columns_of(profile, name)
        reasons = (Reason.OUT_OF_SPEC, Reason.NEAR_SPEC, Reason.SUSPECT_READING, Reason.SHIFTED)
        has_reason = pl.any_horizontal(has_label(reason.label(name)) for reason in reasons)
        is_in_spec = pl.all_horizontal(pl.col(columns.measured).is_not_null()) & ~has_reason
        is_out = pl.col(OUT_AS_MEASURED).list.contains(pl.lit(name))
        risk = pl.col(columns.risk)
        settled.append(pl.when(is_out).then(1.0).otherwise(risk * ~is_in_spec).alias(columns.risk))
    risks = [columns.risk for columns in each_measurement(profile)]
    of_dropped_measurements = (pl.col("risk") - pl.sum_horizontal(risks) - _ROUNDING).clip(0)
    most = pl.sum_horizontal(risks) + wafers.select(of_dropped_measurements).to_series()
    least = pl.max_horizontal(risks).fill_null(0)
    return wafers.with_columns(settled).with_columns(risk=pl.col("risk").clip(least, most))


def with_lot_verdicts(
    wafers: pl.DataFrame, history: History, profile: Profile
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the wafers, and every verdict on their lots, oldest first. Both get the column LOT_NUMBER."""
    verdicts = history.of_lots("lot_verdicts", wafers["lot"].unique(), _LOT_VERDICTS)
    times = pl.concat([wafers.select("lot", "time"), verdicts.select("lot", time="first_time")])
    numbers = wafer_numbers(times, ["lot"], profile.route.ids_reused_after).alias(LOT_NUMBER)
    return wafers.with_columns(numbers[: wafers.height]), verdicts.with_columns(numbers[wafers.height :])


def with_failures(
    wafers: pl.DataFrame, entries: Entries, profile: Profile, profile_on: Callable[[int], Profile]
) -> pl.DataFrame:
    """Add EVER_OUT and ESCAPED, each by the specs under which the result came."""
    ever_out = entries.verdicts.filter(_IS_OUT)[WAFER_NUMBER]
    suspects = wafers.filter(_IS_OUT | pl.col(WAFER_NUMBER).is_in(ever_out.implode()))
    names = profile.measurements if suspects.height else ()
    failures = [_failed_in(name, suspects, entries, profile) for name in names]
    failures.append(_out_before_rework(wafers, entries.verdicts))
    failed = pl.concat(each[:, [*_PASS, RESULT_RUN]] for each in failures)
    escaped = failed.filter(_gave_no_warning(failed, entries, profile_on))
    return wafers.with_columns(
        pl.col(WAFER_NUMBER).is_in(failed[WAFER_NUMBER].implode()).alias(EVER_OUT),
        pl.col(WAFER_NUMBER).is_in(escaped[WAFER_NUMBER].implode()).alias(ESCAPED),
    )


def with_let_go(wafers: pl.DataFrame, entries: Entries, lot_verdicts: pl.DataFrame) -> pl.DataFrame:
    """Add LET_GO. Both `wafers` and `lot_verdicts` have LOT_NUMBER."""
    first = _aligned(entries.verdicts.unique(WAFER_NUMBER, keep="first"), wafers, [WAFER_NUMBER])
    could_move = pl.col(LOT_NUMBER).is_in(lot_verdicts.filter(action="none")[LOT_NUMBER].implode())
    has_risen = (first["risk"] < _LIKELY) & (pl.col("risk") >= _LIKELY)
    return wafers.with_columns((could_move & has_risen & ~_IS_OUT).fill_null(False).alias(LET_GO))


def _failed_in(name: str, wafers: pl.DataFrame, entries: Entries, profile: Profile) -> pl.DataFrame:
    """Keep the wafers that were out of spec on the night of their last reading, unless by a faulty gauge."""
    readings = pl.struct(columns_of(profile, name).measured)
    results = entries.measurements.join(wafers, WAFER_NUMBER, how="semi", maintain_order="left")
    results = results.filter(readings.ne_missing(readings.shift()).over(WAFER_NUMBER))
    read = results.unique(WAFER_NUMBER, keep="last").select(WAFER_NUMBER, pl.col("run").alias(RESULT_RUN))
    wafers = wafers.drop(RESULT_RUN).join(read, WAFER_NUMBER)
    verdicts = entries.verdicts.join(read, WAFER_NUMBER, maintain_order="left")
    verdicts = verdicts.filter(pl.col("run") <= pl.col(RESULT_RUN)).unique(WAFER_NUMBER, keep="last")
    then = _aligned(verdicts, wafers, [WAFER_NUMBER])

    is_suspect = has_label(Reason.SUSPECT_READING.label(name))
    is_sound = ~is_suspect & ~then.select(is_suspect).to_series()
    out = pl.coalesce(pl.when(is_sound).then(then[OUT_AS_MEASURED]), OUT_AS_MEASURED)
    return wafers.filter(out.list.contains(pl.lit(name)))


def _out_before_rework(wafers: pl.DataFrame, verdicts: pl.DataFrame) -> pl.DataFrame:
    """Return the earlier passes that were measured out of spec, and in which run."""
    earlier = verdicts.join(wafers, _PASS, how="anti", nulls_equal=True, maintain_order="left")
    first_out = pl.col("run").filter(_IS_OUT).min().alias(RESULT_RUN)
    return earlier.group_by(_PASS).agg(first_out, ended_out=_IS_OUT.last()).filter("ended_out")


def _gave_no_warning(
    passes: pl.DataFrame, entries: Entries, profile_on: Callable[[int], Profile]
) -> pl.Series:
    """Judge by each pass's first verdict, or by its first prediction if the result was in by then."""
    prediction = _aligned(entries.predictions.unique(_PASS, keep="first"), passes, _PASS)
    looked_fine = (prediction["reasons"].list.len() == 0) & (prediction["risk"].fill_null(0) < NEAR_RISK)
    for run in prediction["run"].drop_nulls().unique():
        for view in views_with_spec(prediction, profile_on(run)):
            looked_fine &= (prediction["run"] != run) | ~pl.Series(np.any(view.interval_crosses_spec, axis=1))
    verdict = _aligned(entries.verdicts.unique(_PASS, keep="first"), passes, _PASS)
    came_first = (verdict["run"] < passes[RESULT_RUN]).fill_null(False)
    return (verdict["status"] == "unflagged").zip_with(came_first, looked_fine)
