"""The list of wafers to measure: those that most need a result, in order, and a regular sample."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import with_series
from hcm_monitor.scoring.verdicts import as_if_unmeasured, holds_its_lot, is_open, known_risk, lot_urgency
from hcm_monitor.stats import Floats
from hcm_monitor.table.columns import OUT_AS_MEASURED, SHARED, columns_of, context_columns, risk_columns
from hcm_monitor.table.reasons import Reason, code_of, has_label, is_doubted
from hcm_monitor.table.views import views_of
from hcm_monitor.wafers import KEY

RANDOM = "random"
EARLIER = "earlier_flag"  # of a lot that an earlier release flagged
IS_RESCORED = "(is rescored)"  # a table of wafers without this column is all of this run
NEXT_TO_FAILURE = "next_to_failure"
_ENDS_HOLD = Reason.ON_HOLD.label()
_REGULAR_SHARE = 0.25  # of a capacity
_ANY_RISK = 0.01  # that a fault may give any wafer, so that far lower risks are spread over the lots

# Why a wafer is on the list, as measure_next.csv has it and in words. {} is the measurement.
_ALERT_REASONS = (Reason.SHIFTED, Reason.SUSPECT_READING, Reason.FOLLOWS_BAD_LOT)
_OF_ALERTS = {reason.code: reason.words for reason in _ALERT_REASONS}
_WHY = {
    "novelty": "process data unlike the training data",
    "uncertainty": "the prediction of {} is uncertain",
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
        "priority": pl.Float64(),  # see `with_risks_and_priorities`
        "why": pl.String(),
        "shared": pl.Float64(),  # the part of its error that other wafers' results could reveal
        "is_doubted": pl.Boolean(),  # it has a warning, or is unscored
        "results": pl.Int32(),  # of how many measurements
        "lacks_result": pl.Boolean(),  # see `wanted_results`
        "has_failed": pl.Boolean(),
        "request": pl.String(),  # what its flags ask for: hold, measure, repeat or neglected
        "place": pl.UInt32(),  # of that request, among those of the open lots
    }
)
_LISTED = {"rank": pl.UInt32, "reason": pl.String, "random": pl.Boolean, "chance": pl.Float64}
NO_LIST = pl.DataFrame(schema={**dict.fromkeys(KEY, pl.String), **_LISTED})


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


def with_risks_and_priorities(table: pl.DataFrame, calibration: Calibration) -> pl.DataFrame:
    """Add to predictions their risks before any measurement, their `priority` for one, and `why`.

    The priority is the risk, or without any spec how near the wafer is to a warning.
    """
    profile = calibration.profile
    table = with_series(table, as_if_unmeasured(table, calibration)[:, risk_columns(profile)])
    views = views_of(table, profile)
    # Novelty varies little among healthy wafers, so only values close to its limit count.
    novelty = (table["novelty"].to_numpy() / calibration.novelty_limit) ** 3
    is_unfamiliar = table["reasons"].list.contains(Reason.UNFAMILIAR.label()).to_numpy()
    warnings = {
        "novelty": np.where(is_unfamiliar, 1 + novelty, novelty.clip(max=1)),
        **{f"uncertainty:{view.name}": view.u / view.threshold for view in views},
        "bad_data": table["reasons"].list.contains(Reason.BAD_DATA.label()).to_numpy().astype(float),
    }
    priority, why = _largest(warnings)
    if risks := {f"spec_risk:{view.name}": view.risk for view in views if view.settings.has_spec}:
        highest, why_at_risk = _largest(risks)
        is_for_warning = table.select(_has_warning_or_no_score()).to_series() | (highest == 0)
        priority = table["risk"].fill_null(highest)
        why = why.zip_with(is_for_warning, why_at_risk)
    return table.with_columns(priority=priority, why=why)


def _largest(scores: Mapping[str, Floats]) -> tuple[pl.Series, pl.Series]:
    """Give each wafer's highest score, and the name of it."""
    values = np.nan_to_num(list(scores.values()))
    return pl.Series(values.max(0)), pl.Series(list(scores)).gather(values.argmax(0))


def _has_warning_or_no_score() -> pl.Expr:
    return is_doubted() | has_label(Reason.BAD_DATA.label())


def why_listed() -> pl.Expr:
    """Name the alert that asks for a wafer, or else give its own `why`."""
    is_of_alert = code_of(pl.element()).is_in(list(_OF_ALERTS))
    return pl.coalesce(pl.col("reasons").list.filter(is_of_alert).list.first(), "why")


def wanted_results(profile: Profile) -> list[pl.Expr]:
    """Test for each result that a gauge gives. An escape target needs only those with a spec."""
    is_for_target = profile.sampling.escapes is not None
    names = [name for name, each in profile.measurements.items() if each.has_spec or not is_for_target]
    gauged = dict.fromkeys(source for name in names for source in profile.sources(name) or [name])
    return [columns_of(profile, name).is_measured for name in gauged]


def candidates(wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """Turn judged wafers into CANDIDATES. A wafer needs an id to be asked for."""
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
        is_doubted=_has_warning_or_no_score(),
        results=results,
        lacks_result=results < len(gauged),
        has_failed=pl.col(OUT_AS_MEASURED).list.len() > 0,
        request=pl.when(is_open(profile)).then(request),
        place=None,
    )
    return table.cast(CANDIDATES).sort("time", *KEY).unique(KEY, keep="last", maintain_order=True)


def with_requests(wafers: pl.DataFrame, requested: pl.DataFrame) -> pl.DataFrame:
    """Put what the open lots ask for in place of the wafers' own requests."""
    rows = requested.unique(KEY, maintain_order=True).with_row_index("place")
    table = wafers.drop("request", "place")
    table = table.join(rows, KEY, how="full", coalesce=True, maintain_order="left_right")
    is_of_alert = code_of(pl.col("reason")).is_in(list(_OF_ALERTS))
    why = pl.when((pl.col("request") == "measure") | is_of_alert).then("reason")
    ends_hold = pl.when(pl.col("request").is_not_null()).then(pl.lit(_ENDS_HOLD))
    return table.with_columns(why=pl.coalesce(why, ends_hold, "why")).drop("reason")


def regular_sample(
    wafers: pl.DataFrame, share: float, phases: Mapping[str, float]
) -> tuple[pl.Series, dict[str, float]]:
    """Draw evenly spaced wafers within each context. Give which they are, and the phases to go on from.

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
    """Sort the most needed wafers first. `lots` are those of this run.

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


def _within_lots(ranked: pl.DataFrame, most: int | None) -> pl.DataFrame:
    """Keep the wafers of the lots that come first, and of a few others at random."""
    lots = ranked.select("lot").unique(maintain_order=True)
    if not most or lots.height <= most:
        return ranked
    drawn = int(_REGULAR_SHARE * most)
    others = lots.slice(most - drawn).sort(pl.col("lot").hash()).head(drawn)
    return ranked.join(pl.concat([lots.head(most - drawn), others]), "lot", how="semi", maintain_order="left")


def choose(ranked: pl.DataFrame, budget: Budget) -> pl.DataFrame:
    """Make the list: as many of the wafers that are `due` as there is room for, then the regular sample.

    A wafer of the regular sample has a `chance`. On the list, that is its chance of being there.
    """
    possible = _within_lots(ranked, budget.lots)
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
    """Make the list where there is no escape target: as long as the capacity allows."""
    if requests:
        wafers = with_requests(wafers.join(requests.settled, KEY, how="anti"), requests.wafers)
    wafers = wafers.sort("time", *KEY)
    is_unmeasured = (pl.col("is_new") & pl.col("lacks_result")).fill_null(False)
    wafers = wafers.filter(is_unmeasured | pl.col("request").is_not_null())
    ranked = in_order(wafers, lots)
    possible = _within_lots(ranked, budget.lots)
    draws = round(_REGULAR_SHARE * budget.wafers)
    rest = wafers.join(possible.slice(budget.wafers - draws), KEY, how="semi", maintain_order="left")
    rest = rest.with_columns(pl.col("context").fill_null(""))
    share = min(draws / max(rest.height, 1), 1)
    is_drawn, _ = regular_sample(rest, share, {})
    drawn = rest.filter(is_drawn).select(*KEY, chance=pl.lit(share, pl.Float64))
    ranked = ranked.join(drawn, KEY, how="left", maintain_order="left")
    return choose(ranked.with_columns(is_due=pl.col("chance").is_null() | (share == 1)), budget)
