"""The risks and actions that a run folder of format 1 lacks, as far as its wafers tell."""

import polars as pl

from hcm_monitor.nightly.actions import lot_urgency, of_specs
from hcm_monitor.nightly.verdicts import out_as_measured
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import OUT_AS_MEASURED, each_measurement


def with_spec_columns(wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    if OUT_AS_MEASURED in wafers.columns:
        return wafers
    risks = ["risk", *(columns.risk for columns in each_measurement(profile))]
    unknown = [pl.lit(None, pl.Float64).alias(name) for name in risks]
    return wafers.with_columns(out_as_measured(wafers, profile), *unknown)


def with_actions(lots: pl.DataFrame, wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """`wafers` come from `with_spec_columns`. A flagged lot with no flag among them is to be reviewed."""
    if OUT_AS_MEASURED in lots.columns:
        return lots
    found = wafers.filter(pl.col("status") != "unflagged").group_by("lot").agg(of_specs(profile))
    otherwise = pl.when(status="flagged").then(pl.lit("review")).otherwise(pl.lit("none"))
    lots = lots.join(found, "lot", how="left", maintain_order="left")
    lots = lots.with_columns(pl.col("action").fill_null(otherwise), pl.col(OUT_AS_MEASURED).fill_null([]))
    return lots.sort(lot_urgency(), descending=True, maintain_order=True)
