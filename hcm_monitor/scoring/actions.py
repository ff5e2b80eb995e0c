"""From the verdicts on wafers to one action for each lot."""

import polars as pl

from hcm_monitor.disposition.records import ACTIONS
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import OUT_AS_MEASURED, columns_of, context_columns, each_measurement
from hcm_monitor.table.reasons import Reason, has_label, has_reason

HOLD_RISK = 0.9

# Added to the severity of a lot whose every wafer is flagged. Such a lot outranks a worse kind of flag on
# one wafer, unless that is out of spec.
_WHOLE_LOT = 3


def known_risk(profile: Profile) -> pl.Expr:
    """A wafer's risk. If that of one measurement is unknown, the others' still set a floor."""
    return pl.max_horizontal("risk", *(columns.risk for columns in each_measurement(profile)))


def is_surely_out(profile: Profile) -> pl.Expr:
    return (pl.col(OUT_AS_MEASURED).list.len() > 0) | (known_risk(profile) >= HOLD_RISK).fill_null(False)


def holds_its_lot(profile: Profile) -> pl.Expr:
    return is_surely_out(profile) | has_reason(Reason.SHIFTED)


def verdict(profile: Profile) -> pl.Expr:
    """Of a wafer: all that people must be told of again if it changes."""
    return pl.struct(
        pl.col("reasons", OUT_AS_MEASURED).list.sort(), holds=is_surely_out(profile), is_open=is_open(profile)
    )


def is_open(profile: Profile) -> pl.Expr:
    """Whether measuring a wafer could settle one of its flags. A doubt takes one site, and a spec all."""
    gauged = {
        name: columns_of(profile, name).is_measured
        for name, each in profile.measurements.items()
        if each.columns
    }
    questions = [(pl.col("reasons").list.len() > 0) & ~pl.any_horizontal(gauged.values())]
    questions += map(has_reason, (Reason.SHIFTED, Reason.SUSPECT_READING, Reason.FOLLOWS_BAD_LOT))
    for name in profile.measurements:
        has_result = pl.all_horizontal(gauged[source] for source in profile.sources(name) or [name])
        questions.append(has_label(Reason.UNCERTAIN.label(name)) & ~has_result)
        may_be_out = has_label(Reason.NEAR_SPEC.label(name)) | has_label(Reason.OUT_OF_SPEC.label(name))
        questions.append(may_be_out & ~pl.col(OUT_AS_MEASURED).list.contains(pl.lit(name)))
    return pl.any_horizontal(questions)


def wafer_action(profile: Profile) -> pl.Expr:
    """What a wafer calls for today."""
    return (
        pl.when(holds_its_lot(profile))
        .then(pl.lit("hold"))
        .when(is_open(profile))
        .then(pl.lit("measure"))
        .when(pl.col("status") != "unflagged")
        .then(pl.lit("review"))
        .otherwise(pl.lit("none"))
    ).cast(pl.Enum(ACTIONS))


def of_specs(profile: Profile) -> list[pl.Expr]:
    """The last columns of a table of lots, from those of its wafers."""
    risk = known_risk(profile)
    return [
        wafer_action(profile).min().cast(pl.String).alias("action"),
        pl.when(risk.count() > 0).then(risk.sum()).alias("expected_out"),
        pl.col("risk").null_count().alias("unrated_wafers"),
        pl.col(OUT_AS_MEASURED).explode().drop_nulls().unique().sort(),
    ]


def judge_lots(wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """A lot is flagged if any of its wafers is flagged or unscored."""
    status = pl.col("status")
    needs_review = status != "unflagged"
    measurements = each_measurement(profile)
    is_measured = pl.any_horizontal(columns.is_measured for columns in measurements)
    context = [pl.col(name).drop_nulls().unique().sort() for name in context_columns(profile).values()]
    worst = [pl.col(columns.u, columns.error).max() for columns in measurements]
    return wafers.group_by("lot").agg(
        pl.when(needs_review.any()).then(pl.lit("flagged")).otherwise(pl.lit("unflagged")).alias("status"),
        pl.col("reasons").explode().drop_nulls().unique().sort(),
        pl.len().alias("wafers"),
        (status == "flagged").sum().alias("flagged_wafers"),
        (status == "unscored").sum().alias("unscored_wafers"),
        is_measured.sum().alias("measured_wafers"),
        pl.col("time").min().alias("first_time"),
        pl.col("time").max().alias("last_time"),
        *(values.str.join(", ") for values in context),
        pl.col("severity").max() + _WHOLE_LOT * needs_review.mean(),
        pl.col("novelty").max(),
        *worst,
        *of_specs(profile),
    )


def lot_urgency() -> pl.Expr:
    """Of a table of lots: by action, and then by severity."""
    steps = {action: step for step, action in enumerate(reversed(ACTIONS))}
    severity = pl.col("severity")
    return pl.col("action").replace_strict(steps, return_dtype=pl.Float64) + severity / (1 + severity)
