"""What the tracker and health look back on: the last runs of a history, or else tonight's wafers alone."""

from dataclasses import dataclass
from datetime import datetime, timedelta

import polars as pl

from hcm_monitor.calibration.restating import with_raw_scores
from hcm_monitor.history.ledger import last_measurements, measurement_schema
from hcm_monitor.history.runs import History
from hcm_monitor.logs import KEY, Wafers
from hcm_monitor.nightly.rescoring import Rescored
from hcm_monitor.nightly.run_folder import RunFolder
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import (
    NETWORK,
    RESULT_RUN,
    columns_of,
    context_columns,
    each_measurement,
    has_any_error,
    measured_columns,
)

_MOST_MEASURED = 20_000  # wafers


@dataclass(frozen=True)
class Recent:
    issued: pl.LazyFrame  # every prediction, oldest first
    measured: pl.DataFrame  # the passes that have been measured since, with `chance` and `issued_at`

    def of_model(self, model_id: str) -> "Recent":
        """With those that it has taken over."""
        is_own = pl.col(NETWORK) == model_id
        return Recent(self.issued.filter(is_own), self.measured.filter(is_own))

    def stale(self, profile: Profile, now: datetime | None, after: dict[str, timedelta]) -> list[str]:
        """The measurements whose newest result is of a wafer too old to speak for the line today."""
        stale = []
        for name, age in after.items():
            newest = (
                self.measured.filter(columns_of(profile, name).is_measured)
                .select(pl.col("time").max())
                .item()
            )
            if now and newest and now - newest > age:
                stale.append(name)
        return stale


def recent_in_history(
    history: History, prediction_schema: pl.Schema, profile: Profile, rescored: Rescored
) -> Recent:
    """Of every model."""
    issued_schema = pl.Schema({**prediction_schema, "chosen": pl.String(), "chance": pl.Float64()})
    issued = rescored.over(history.recent("predictions", issued_schema).drop("unusual_inputs", "raises_u"))
    rows = history.recent("measurements", measurement_schema(profile)).tail(_MOST_MEASURED)
    results = last_measurements(rows, history).rename({"time": "was", "run": RESULT_RUN})
    is_same_pass = (pl.col("time") == pl.col("was")).fill_null(True)
    measured = issued.join(results, KEY).filter(is_same_pass).collect(engine="streaming")
    measured = measured.sort("run", "time", *KEY, RESULT_RUN).drop("was")
    measured = measured.unique([*KEY, "time"], keep="last", maintain_order=True)
    return Recent(issued, with_raw_scores(measured, profile))


def recent_in_run(folder: RunFolder, profile: Profile, issued_at: datetime, evidence: pl.DataFrame) -> Recent:
    """`evidence` has the network's own scores, which a run folder does not hold."""
    issued = folder.new_wafers().with_columns(issued_at=issued_at)
    measured = issued.filter(has_any_error(profile))
    count = measured.select(pl.len()).collect(engine="streaming").item()
    one_in = 1 + count // _MOST_MEASURED
    sample = measured.filter(pl.struct(KEY).hash() % one_in == 0).collect(engine="streaming")
    sample = sample.with_columns(chance=pl.lit(None, pl.Float64))
    raw = [name for columns in each_measurement(profile) for name in (columns.raw_u, *columns.raw_pred)]
    sample = sample.join(evidence.select(*KEY, *raw), KEY, how="left", maintain_order="left")
    return Recent(issued, with_raw_scores(sample, profile).sort("time", maintain_order=True))


def as_wafers(measured: pl.DataFrame, profile: Profile) -> Wafers:
    """Back under the logs' names, with their context and measurements but no inputs."""
    ours = context_columns(profile) | measured_columns(profile)
    return Wafers(measured, pl.DataFrame({name: measured[column] for name, column in ours.items()}))
