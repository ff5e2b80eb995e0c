"""The list of wafers to measure: a regular sample, and then those that most need a result.

From the verdicts on wafers to one action for each lot.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.disposition.records import ACTIONS
from hcm_monitor.profile import Profile
from hcm_monitor.stats import Floats
from hcm_monitor.table.columns import OUT_AS_MEASURED, SHARED, columns_of, context_columns, each_measurement
from hcm_monitor.table.reasons import Reason, code_of, has_label, has_reason, is_doubted
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY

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


RANDOM = "random"
EARLIER = "earlier_flag"  # of a lot that an earlier release flagged
IS_RESCORED = "(is rescored)"  # a table of wafers without this column is all of this run
NEXT_TO_FAILURE = "next_to_failure"
_ENDS_HOLD = Reason.ON_HOLD.label()
_REGULAR_SHARE = 0.25  # of a capacity
_ANY_RISK = 0.01  # that a fault may give any wafer, so that far lower risks are spread over the lots

# Why a wafer is on the list, as measure_next.csv has it and in words. {} is the measurement.
_OF_ALERTS = {
    each.label(): each.value.words
    for each in (Reason.SHIFTED, Reason.SUSPECT_READING, Reason.FOLLOWS_BAD_LOT)
}
_WHY = {
    "novelty": "unusual inputs",
    "uncertainty": "high u(x) for {}",
    "spec_risk": "risk that {} is out of spec",
    "bad_data": "could not be scored",
    **_OF_ALERTS,
    _ENDS_HOLD: "its result can end the hold",
    EARLIER: "flagged on an earlier night",
    NEXT_TO_FAILURE: "run next to a wafer that is out of spec",
    RANDOM: "regular sample",
}

# What the sampling knows of a scored wafer.
CANDIDATES = pl.Schema(
    {
        **dict.fromkeys(KEY, pl.String()),
        "time": pl.Datetime("us"),
        "context": pl.String(),  # all of its values
        "is_new": pl.Boolean(),
        "is_rescored": pl.Boolean(),  # or else its risk may be older than that which the sampling has
        "risk": pl.Float64(),  # given its own results
        "priority": pl.Float64(),  # see `priorities`
        "why": pl.String(),
        "shared": pl.Float64(),  # the part of its error that other wafers' results could reveal
        "is_doubted": pl.Boolean(),  # uncertain, unfamiliar or unscored
        "results": pl.Int32(),  # of how many measurements
        "lacks_result": pl.Boolean(),  # see `wanted_results`
        "has_failed": pl.Boolean(),
        "request": pl.String(),  # what its flags ask for: hold, measure, repeat or neglected
        "place": pl.UInt32(),  # of that request, among those of the open lots
    }
)
NO_LIST = pl.DataFrame(
    schema={
        **dict.fromkeys(KEY, pl.String),
        "rank": pl.UInt32,
        "reason": pl.String,
        "random": pl.Boolean,
        "chance": pl.Float64,
    }
)


@dataclass(frozen=True)
class Budget:
    wafers: int = 0  # the most to list; 0 if no capacity was given
    lots: int | None = None  # the most that they may come from
    has_repeats: bool = True  # of wafers that have failed; a replay has only one result of each


@dataclass(frozen=True)
class Requests:
    """What the standing decisions say of single wafers."""

    wafers: pl.DataFrame  # in their turn, with the `request` that their result would end, and its `reason`
    settled: pl.DataFrame  # released, lapsed or, where `is_scrapped`, scrapped


def why_in_words(why: str) -> str:
    code, _, measurement = why.partition(":")
    return _WHY[code].format(measurement) if code in _WHY else code


def priorities(table: pl.DataFrame, calibration: Calibration) -> list[pl.Series]:
    """Each wafer's `priority` and `why`: its risk, or without any spec how near it is to being doubted."""
    profile = calibration.profile
    views = [MeasurementView(table, profile, name) for name in profile.measurements]
    # Novelty varies little among healthy wafers, so only values close to its limit count.
    novelty = (table["novelty"].to_numpy() / calibration.novelty_limit) ** 3
    is_unfamiliar = table["reasons"].list.contains(Reason.UNFAMILIAR.label()).to_numpy()
    doubts = {
        "novelty": np.where(is_unfamiliar, 1 + novelty, novelty.clip(max=1)),
        **{f"uncertainty:{view.name}": view.u / view.threshold for view in views},
        "bad_data": table["reasons"].list.contains(Reason.BAD_DATA.label()).to_numpy().astype(float),
    }
    doubt, why = _largest(doubts)
    risks = {f"spec_risk:{view.name}": view.risk for view in views if view.settings.has_spec}
    if not risks:
        return [doubt.alias("priority"), why.alias("why")]
    highest, why_at_risk = _largest(risks)
    is_for_doubt = table.select(_is_doubted_or_unscored()).to_series() | (highest == 0)
    return [
        table["risk"].fill_null(highest).alias("priority"),
        why.zip_with(is_for_doubt, why_at_risk).alias("why"),
    ]


def _largest(scores: Mapping[str, Floats]) -> tuple[pl.Series, pl.Series]:
    """Each wafer's highest score, and the name of it."""
    values = np.nan_to_num(list(scores.values()))
    return pl.Series(values.max(0)), pl.Series(list(scores)).gather(values.argmax(0))


def _is_doubted_or_unscored() -> pl.Expr:
    return is_doubted() | has_label(Reason.BAD_DATA.label())


def why_listed() -> pl.Expr:
    """Of a wafer: an alert that asks for it, or else its own `why`."""
    is_of_alert = code_of(pl.element()).is_in(list(_OF_ALERTS))
    return pl.coalesce(pl.col("reasons").list.filter(is_of_alert).list.first(), "why")


def wanted_results(profile: Profile) -> list[pl.Expr]:
    """Whether a wafer has each result that a gauge gives. An escape target needs only those with a spec."""
    is_for_target = profile.sampling.escapes is not None
    names = [name for name, each in profile.measurements.items() if each.has_spec or not is_for_target]
    gauged = dict.fromkeys(source for name in names for source in profile.sources(name) or [name])
    return [columns_of(profile, name).is_measured for name in gauged]


def candidates(wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """A table of judged wafers as CANDIDATES. A wafer needs an id to be asked for."""
    gauged = wanted_results(profile)
    results = pl.sum_horizontal(gauged)
    contexts = [pl.col(name).fill_null("") for name in context_columns(profile).values()]
    request = pl.when(holds_its_lot(profile)).then(pl.lit("hold")).otherwise(pl.lit("measure"))
    table = wafers.drop_nulls(KEY).select(
        *KEY,
        "time",
        context=pl.concat_str(pl.lit(""), *contexts, separator="/"),
        is_new=~pl.col("updated"),
        is_rescored=pl.col(IS_RESCORED) if IS_RESCORED in wafers.columns else True,
        risk=known_risk(profile).fill_null(0),
        priority="priority",
        why=why_listed(),
        shared=pl.col(SHARED).fill_null(0),
        is_doubted=_is_doubted_or_unscored(),
        results=results,
        lacks_result=results < len(gauged),
        has_failed=pl.col(OUT_AS_MEASURED).list.len() > 0,
        request=pl.when(is_open(profile)).then(request),
        place=None,
    )
    return table.cast(CANDIDATES).sort("time", *KEY).unique(KEY, keep="last", maintain_order=True)


def with_requests(wafers: pl.DataFrame, requested: pl.DataFrame) -> pl.DataFrame:
    """With what the open lots ask for in place of the wafers' own requests."""
    rows = requested.unique(KEY, maintain_order=True).with_row_index("place")
    table = wafers.drop("request", "place").join(
        rows, KEY, how="full", coalesce=True, maintain_order="left_right"
    )
    is_of_alert = code_of(pl.col("reason")).is_in(list(_OF_ALERTS))
    why = pl.when((pl.col("request") == "measure") | is_of_alert).then("reason")
    ends_hold = pl.when(pl.col("request").is_not_null()).then(pl.lit(_ENDS_HOLD))
    return table.with_columns(why=pl.coalesce(why, ends_hold, "why")).drop("reason")


def regular_sample(
    wafers: pl.DataFrame, share: float, phases: Mapping[str, float]
) -> tuple[pl.Series, dict[str, float]]:
    """Whether each wafer is among the evenly spaced ones of its context, and the phases to go on from.

    A context's phase is how far it has come towards its next sample, from 0 to 1. Those that have none yet
    start at random, one after the other, so that the sample has its share of them all.
    """
    sizes = dict(wafers["context"].value_counts().sort("context").iter_rows())
    first = "/".join(wafers.select(KEY).row(0)) if wafers.height else ""
    phase = zlib.crc32(first.encode()) / 2**32
    starts = dict(phases)
    for context in [each for each in sizes if each not in phases]:
        starts[context] = phase
        phase = (phase + share * sizes[context]) % 1
    start = pl.col("context").replace_strict(starts, default=0, return_dtype=pl.Float64)
    place = pl.int_range(pl.len()).over("context")
    is_drawn = (start + share * (place + 1)).floor() > (start + share * place).floor()
    after = {context: (start + share * sizes.get(context, 0)) % 1 for context, start in starts.items()}
    return wafers.select(is_drawn).to_series(), after


def in_order(wafers: pl.DataFrame, lots: pl.DataFrame) -> pl.DataFrame:
    """The most needed first. `lots` are those of this run.

    One result often settles a request to measure, so each lot gets one before any gets two. A hold takes
    all of its wafers to end, so they go together. A failed wafer that is not reworked would most likely fail
    again, so it comes after those, and last of all once it has waited for as long as a request would.
    """
    request = pl.col("request")
    is_flagged = request.is_in(["hold", "measure"])
    table = wafers.join(lots.select("lot", urgency=lot_urgency()), "lot", how="left")
    table = table.sort(~is_flagged.fill_null(False), -pl.col("priority").fill_null(0), *KEY)
    place_in_lot = pl.int_range(pl.len()).over("lot")
    is_first = is_flagged & (place_in_lot == 0)
    steps = [
        is_first & pl.col("urgency").is_not_null(),
        is_first & (request == "measure"),
        request == "hold",
        request == "repeat",
        request == "measure",
        request.is_null(),
    ]
    step = pl.coalesce(*(pl.when(is_in).then(number) for number, is_in in enumerate(steps)), len(steps))
    # The results of the wafers before it in its lot will already tell something of a wafer.
    worth = (pl.col("priority") + _ANY_RISK) / (1 + place_in_lot * pl.col("shared"))
    urgency = pl.when(step == 0).then("urgency")
    turn = pl.when(request != "measure").then("place").when(step == 1).then("place")
    turn = turn.when(is_flagged).then(place_in_lot)
    return table.sort(step, -urgency, turn, -worth, *KEY, nulls_last=True).drop("urgency")


def within_lots(ranked: pl.DataFrame, most: int | None) -> pl.DataFrame:
    """The wafers of the lots that come first, and of a few others at random."""
    lots = ranked.select("lot").unique(maintain_order=True)
    if not most or lots.height <= most:
        return ranked
    drawn = int(_REGULAR_SHARE * most)
    others = lots.slice(most - drawn).sort(pl.col("lot").hash()).head(drawn)
    return ranked.join(pl.concat([lots.head(most - drawn), others]), "lot", how="semi", maintain_order="left")


def choose(ranked: pl.DataFrame, budget: Budget) -> pl.DataFrame:
    """The list: the regular sample, after as many of the wafers that are `due` as there is room for.

    A wafer of the regular sample has a `chance`. On the list, that is its chance of being there.
    """
    possible = within_lots(ranked, budget.lots)
    is_regular = pl.col("chance").is_not_null()
    capacity = budget.wafers or possible.height
    room = capacity - is_regular.sum().cast(pl.Int64)
    is_needed = pl.col("is_due") & ((pl.col("is_due") & ~is_regular).cum_sum() <= room)
    chosen = possible.with_columns(random=~is_needed).filter(~pl.col("random") | is_regular)
    chosen = chosen.sort("random", maintain_order=True).head(capacity).with_row_index("rank", offset=1)
    chance = pl.when("random").then("chance").otherwise(1.0)
    return chosen.select(
        *KEY,
        "rank",
        reason=pl.when("random").then(pl.lit(RANDOM)).otherwise("why"),
        random="random",
        chance=pl.when(possible.height == ranked.height).then(chance),
    )


def fill_capacity(
    wafers: pl.DataFrame, requests: Requests | None, lots: pl.DataFrame, budget: Budget
) -> pl.DataFrame:
    """The list where there is no escape target: as long as the capacity allows."""
    if requests:
        wafers = with_requests(wafers.join(requests.settled, KEY, how="anti"), requests.wafers)
    wafers = wafers.sort("time", *KEY)
    is_unmeasured = (pl.col("is_new") & pl.col("lacks_result")).fill_null(False)
    wafers = wafers.filter(is_unmeasured | pl.col("request").is_not_null())
    ranked = in_order(wafers, lots)
    possible = within_lots(ranked, budget.lots)
    draws = round(_REGULAR_SHARE * budget.wafers)
    rest = wafers.join(possible.slice(budget.wafers - draws), KEY, how="semi", maintain_order="left")
    rest = rest.with_columns(pl.col("context").fill_null(""))
    share = min(draws / max(rest.height, 1), 1)
    is_drawn, _ = regular_sample(rest, share, {})
    drawn = rest.filter(is_drawn).select(*KEY, chance=pl.lit(share, pl.Float64))
    ranked = ranked.join(drawn, KEY, how="left", maintain_order="left")
    return choose(ranked.with_columns(is_due=pl.col("chance").is_null() | (share == 1)), budget)
