"""The line as a history knows it: its profile, and how finely each measurement is worth showing."""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.errors import HcmError
from hcm_monitor.history.runs import History
from hcm_monitor.history.upgrade import profile_from_columns
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.ledger import PREDICTION_IDS
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.table.columns import columns_of, context_columns, each_measurement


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
