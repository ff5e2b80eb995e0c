"""What feedback and health look back on: the last runs of a history, or else tonight's wafers alone."""

from dataclasses import dataclass
from datetime import datetime

import polars as pl

from hcm_monitor.history.runs import latest_values
from hcm_monitor.logs import KEY, Wafers, empty_part
from hcm_monitor.nightly.revisions import Recorder
from hcm_monitor.nightly.run_folder import RunFolder
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import context_columns, has_any_error, measured_columns, measured_table

_MOST_MEASURED = 20_000  # wafers


@dataclass(frozen=True)
class Recent:
    issued: pl.LazyFrame  # every prediction, oldest first
    measured: pl.DataFrame  # those that have been measured since, with `chance` and `issued_at`

    def of_model(self, model_id: str) -> "Recent":
        is_own = pl.col("model") == model_id
        return Recent(self.issued.filter(is_own), self.measured.filter(is_own))


def recent_in_history(recorder: Recorder) -> Recent:
    """Of every model, and with as much of tonight as the history's draft has."""
    history = recorder.history.with_draft()
    profile = recorder.predictor.model.profile
    issued_schema = pl.Schema({**recorder.schema(), "chosen": pl.String(), "chance": pl.Float64()})
    issued = history.recent("predictions", issued_schema).drop("unusual_inputs", "raises_u")
    measured_schema = measured_table(empty_part(profile).load(), profile).schema
    results = latest_values(history.recent("measurements", measured_schema).tail(_MOST_MEASURED))
    measured = issued.join(results, KEY).collect(engine="streaming").sort("run", "time", *KEY)
    return Recent(issued, measured.unique(KEY, keep="last", maintain_order=True))


def recent_in_run(folder: RunFolder, profile: Profile, issued_at: datetime) -> Recent:
    issued = folder.new_wafers()
    measured = issued.filter(has_any_error(profile))
    count = measured.select(pl.len()).collect(engine="streaming").item()
    one_in = 1 + count // _MOST_MEASURED
    sample = measured.filter(pl.struct(KEY).hash() % one_in == 0).collect(engine="streaming")
    sample = sample.with_columns(chance=pl.lit(None, pl.Float64), issued_at=issued_at)
    return Recent(issued, sample.sort("time", maintain_order=True))


def as_wafers(measured: pl.DataFrame, profile: Profile) -> Wafers:
    """Back under the logs' names, with their context and measurements but no inputs."""
    ours = context_columns(profile) | measured_columns(profile)
    return Wafers(measured, pl.DataFrame({name: measured[column] for name, column in ours.items()}))
