"""The line as a history knows it: its profile, and how finely each measurement is worth showing."""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.errors import HcmError
from hcm_monitor.history.ledger import PREDICTION_IDS
from hcm_monitor.history.runs import History
from hcm_monitor.nightly.past_nights import summary_of
from hcm_monitor.profile import Profile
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


def line_on(history: History, run: int | None = None) -> KnownLine:
    """As it was on that run, or the last. Format 1 kept no profile, so there it is the best to be had."""
    if not history.runs:
        raise HcmError("This history has no night yet.", "Score one with `score --history`.", history.folder)
    run = run or max(history.runs)
    if calibration := history.calibration(run):
        return KnownLine.of(calibration)
    if summary := summary_of(history, run):
        return KnownLine.of(summary.calibration)
    predictions = scan_parquet(history.runs[run] / "predictions.parquet")
    today = history.calibration(max(history.runs))
    if today and _has_columns(predictions.collect_schema(), today.profile):
        return KnownLine.of(today)
    return _from_columns(predictions)


def _has_columns(names: Iterable[str], profile: Profile) -> bool:
    predicted = {site for columns in each_measurement(profile) for site in columns.pred}
    return predicted == {name for name in names if name.startswith("pred_")}


def _from_columns(predictions: pl.LazyFrame) -> KnownLine:
    """With no unit or spec. The context stands before `novelty`, and a measurement's sites after its u."""
    schema = predictions.collect_schema()
    names = schema.names()
    context = [
        name.removeprefix("context_") for name in names[names.index("time") + 1 : names.index("novelty")]
    ]
    sites: dict[str, list[str]] = {}
    for name in names:
        if name.startswith("u_"):
            own = sites.setdefault(name.removeprefix("u_"), [])
        elif name.startswith("pred_"):
            own.append(name.removeprefix("pred_"))
    measurements = {
        name: {"columns": own, "kind": "class" if schema[f"pred_{own[0]}"] == pl.String else "number"}
        for name, own in sites.items()
    }
    columns = {"wafer": ["(wafer)"], "context": context}
    profile = Profile.model_validate(
        {"columns": columns, "inputs": ["(inputs)"], "measurements": measurements}
    )
    usual_u = predictions.select(pl.col(f"u_{name}").median().fill_null(0) for name in sites).collect().row(0)
    return KnownLine(profile, dict(zip(sites, usual_u, strict=True)), is_calibrated=False)
