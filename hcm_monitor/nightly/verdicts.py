"""From issued predictions and whatever was measured, to the verdict on each wafer and lot."""

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import spec_limits
from hcm_monitor.method import Bools
from hcm_monitor.profile import Profile
from hcm_monitor.table import columns

# How bad each reason is, for "worst first".
SEVERITY = {
    "out_of_spec": 9,
    "mispredicted": 5,
    "bad_data": 4,
    "unfamiliar": 3,
    "uncertain": 2,
    "near_spec": 1,
}


def reason_list(conditions: dict[str, pl.Expr]) -> pl.Expr:
    return pl.concat_list(
        pl.when(found).then(pl.lit(reason)) for reason, found in conditions.items()
    ).list.drop_nulls()


def has_reason(*kinds: str) -> pl.Expr:
    return pl.col("reasons").list.eval(pl.element().str.contains(f"^({'|'.join(kinds)})(:|$)")).list.any()


def _against_spec(table: pl.DataFrame, profile: Profile, name: str) -> tuple[Bools, Bools]:
    """Out of spec and near it. A site that was not measured is judged by its prediction."""
    sites = profile.targets(name)
    low, high = spec_limits(table, profile, name)
    measured, lower, upper = (columns.matrix(table, kind, sites) for kind in ("measured", "lower", "upper"))
    value = np.where(np.isnan(measured), columns.matrix(table, "pred", sites), measured)
    out = np.asarray(((value < low) | (value > high)).any(1))
    return out, np.asarray(~out & (np.isnan(measured) & ((lower < low) | (upper > high))).any(1))


def judge(table: pl.DataFrame, profile: Profile, classes: dict[str, list[str]]) -> pl.DataFrame:
    """Add the errors, the reasons that depend on measurements, the status and the severity."""
    later: dict[str, pl.Expr] = {}
    for name, measurement in profile.measurements.items():
        table = table.with_columns(
            columns.series("error", [name], columns.errors(table, profile, name)[:, None])
        )
        if measurement.spec:
            out, near = _against_spec(table, profile, name)
            later |= {
                f"out_of_spec:{name}": pl.lit(pl.Series(out)),
                f"near_spec:{name}": pl.lit(pl.Series(near)),
            }
        missed = pl.col(f"error_{name}") > pl.col(f"max_error_{name}")
        if classes[name]:
            missed |= (pl.col(f"error_{name}") > 0) & ~pl.col(f"measured_{measurement.columns[0]}").is_in(
                classes[name]
            )
        later[f"mispredicted:{name}"] = missed
    table = table.with_columns(pl.concat_list("reasons", reason_list(later)))

    kind = pl.element().str.split(":").list.first().replace_strict(SEVERITY, return_dtype=pl.Int64)
    nearness = pl.max_horizontal(
        pl.col(f"u_{name}") / pl.col(f"threshold_{name}") for name in profile.measurements
    )
    excess = nearness.fill_null(0) + pl.col("novelty").fill_null(0)
    flagged = pl.when(pl.col("reasons").list.len() > 0).then(pl.lit("flagged")).otherwise(pl.lit("unflagged"))
    return table.with_columns(
        status=pl.when(pl.col("reasons").list.contains("bad_data"))
        .then(pl.lit("unscored"))
        .otherwise(flagged),
        severity=pl.col("reasons").list.eval(kind).list.max().fill_null(0) + excess / (1 + excess),
    )


def judge_lots(wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """A lot is flagged if any of its wafers is flagged or unscored."""
    names, status = list(profile.measurements), pl.col("status")
    measured = pl.any_horizontal(pl.col(f"measured_{c}").is_not_null() for c in profile.all_targets())
    context = columns.context_columns(profile).values()
    return wafers.group_by("lot").agg(
        pl.when((status != "unflagged").any())
        .then(pl.lit("flagged"))
        .otherwise(pl.lit("unflagged"))
        .alias("status"),
        pl.col("reasons").explode().drop_nulls().unique().sort(),
        pl.len().alias("wafers"),
        (status == "flagged").sum().alias("flagged_wafers"),
        (status == "unscored").sum().alias("unscored_wafers"),
        measured.sum().alias("measured_wafers"),
        pl.col("time").min().alias("first_time"),
        pl.col("time").max().alias("last_time"),
        *(pl.col(name).drop_nulls().unique().sort().str.join(", ") for name in context),
        # A fault in the whole lot outranks a worse kind of flag on one wafer, unless that is out of spec.
        pl.col("severity").max() + 3 * (status != "unflagged").mean(),
        pl.col("novelty", *(f"{kind}_{name}" for name in names for kind in ("u", "error"))).max(),
    )


def public_columns(profile: Profile) -> list[str]:
    """The columns of wafers.parquet, in order."""
    names = [
        "lot",
        "wafer",
        "time",
        *columns.context_columns(profile).values(),
        "status",
        "reasons",
        "novelty",
        "updated",
    ]
    for name in profile.measurements:
        names += [
            f"{kind}_{name}" for kind in ("u", "sigma", "error", "threshold", "max_error", "widen", "shift")
        ]
        names += [
            f"{kind}_{c}" for c in profile.targets(name) for kind in ("pred", "lower", "upper", "measured")
        ]
    return [*names, "severity", "note", "unusual_inputs", "raises_u"]
