"""Which wafers are most worth measuring."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.logs import KEY
from hcm_monitor.method import Floats
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.actions import is_open, lot_urgency
from hcm_monitor.scoring.verdicts import NEAR_RISK
from hcm_monitor.table.columns import SHARED, URGENCY, WORTH, columns_of
from hcm_monitor.table.reasons import Reason, code_of
from hcm_monitor.table.views import MeasurementView

RANDOM = "random"
_ENDS_HOLD = Reason.ON_HOLD.label()
EARLIER = "earlier_flag"  # of a lot that an earlier release flagged
RANDOM_SHARE = 0.25
_NEXT_IN_LOT = 0.93  # each further wafer of a lot is worth this much of the one before
# Urgencies behind that of the first wafer of a lot that is flagged tonight, which is over 1.
_OF_REQUEST = 0.5  # of the first wafer of an earlier lot to measure
_OF_HOLD = 0.25
_OF_REPEAT = 0.125
_MOST_FOR_NOVELTY = 1.5
_MOST_FOR_SPEC = 3
_PAST_MOST = 0.1  # times the log of how far past those a wafer is, so that the worse comes first
_RISK_POWER = 1 / 4  # at low risks this stays below what one site with Gaussian errors gives
_BEST_FIRST = [-pl.col(URGENCY), -pl.col(WORTH), *KEY]
_DRAW = pl.concat_str(KEY, separator="/").hash()
NO_CANDIDATES = pl.DataFrame(
    schema={**dict.fromkeys([*KEY, "why"], pl.String), URGENCY: pl.Float64, WORTH: pl.Float64}
)

# Why a wafer is on the list, as measure_next.csv has it and in words. {} is the measurement.
_OF_ALERTS = {
    each.label(): each.value.words
    for each in (Reason.SHIFTED, Reason.SUSPECT_READING, Reason.FOLLOWS_BAD_LOT)
}
_WHY = {
    "novelty": "unusual inputs",
    "uncertainty": "high u(x) for {}",
    "spec_risk": "{} closest to a spec limit",
    "bad_data": "could not be scored",
    **_OF_ALERTS,
    _ENDS_HOLD: "its result can end the hold",
    EARLIER: "flagged on an earlier night",
    RANDOM: "random check of the model",
}


@dataclass(frozen=True)
class Budget:
    wafers: int = 0  # to list for measuring
    lots: int | None = None  # the most that they may come from
    has_repeats: bool = True  # of wafers that have failed; a replay has only one result of each


def why_in_words(why: str) -> str:
    code, _, measurement = why.partition(":")
    return _WHY[code].format(measurement) if code in _WHY else code


def priorities(table: pl.DataFrame, calibration: Calibration) -> list[pl.Series]:
    """How near each wafer is to a flag, where 1 is at it, and `why`: the flag that is nearest."""
    unfamiliar = table["reasons"].list.contains(Reason.UNFAMILIAR.label()).to_numpy()
    unscored = table["reasons"].list.contains(Reason.BAD_DATA.label()).to_numpy()
    # Novelty varies little among healthy wafers, so only values close to its limit count.
    novelty = (table["novelty"].to_numpy() / calibration.novelty_limit) ** 3
    beyond = _MOST_FOR_NOVELTY + _PAST_MOST * np.log1p(novelty) / 3
    nearness = {"novelty": np.where(unfamiliar, beyond, novelty.clip(max=1))}
    for name in calibration.profile.measurements:
        view = MeasurementView(table, calibration.profile, name)
        nearness[f"uncertainty:{name}"] = view.u / view.threshold
        if view.settings.has_spec:
            nearness[f"spec_risk:{name}"] = _nearness_to_spec(view)
    nearness["bad_data"] = unscored.astype(float)
    values = np.nan_to_num(list(nearness.values()))
    why = pl.Series("why", list(nearness)).gather(values.argmax(0))
    return [pl.Series("priority", values.max(0)), why]


def _nearness_to_spec(view: MeasurementView) -> Floats:
    """The interval's half-width over the room left to the limit at the worst site, or as the risk has it."""
    past = view.past_spec(view.predicted)
    past /= view.half_width + 1e-30
    room = -np.fmax.reduce(past, axis=1)  # in half-widths
    at_worst = 1 / room.clip(1 / _MOST_FOR_SPEC) + _PAST_MOST * np.log1p((1 / _MOST_FOR_SPEC - room).clip(0))
    by_risk = (view.risk / NEAR_RISK) ** _RISK_POWER
    return np.asarray(np.fmax(np.nan_to_num(at_worst), by_risk))


def why_listed() -> pl.Expr:
    """Of a wafer: an alert that asks for it, or else the flag that it is nearest to."""
    is_of_alert = code_of(pl.element()).is_in(list(_OF_ALERTS))
    return pl.coalesce(pl.col("reasons").list.filter(is_of_alert).list.first(), "why")


def candidates(wafers: pl.DataFrame, lots: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """The wafers that lack some measurement which a gauge can give, with what measuring each is worth.

    That is its own priority, as far as the wafers before it leave it in doubt, and what it would tell of
    its lot's other doubtful wafers. An earlier night's wafer counts only as the first of a lot in doubt.
    """
    gauged = [columns_of(profile, name) for name, each in profile.measurements.items() if each.columns]
    lacks_one = pl.any_horizontal(~columns.is_measured for columns in gauged)
    table = wafers.with_columns(is_open=is_open(profile)).filter(lacks_one | pl.col("is_open"))
    table = table.select(*KEY, "priority", why_listed().alias("why"), "updated", SHARED, "is_open")
    table = table.unique(KEY, keep="first", maintain_order=True)
    table = table.sort(~pl.col("is_open"), -pl.col("priority"), *KEY)
    urgencies = lots.select("lot", lot_urgency().alias(URGENCY))
    table = table.join(urgencies, "lot", how="left", maintain_order="left")

    place = pl.int_range(pl.len())
    priority = pl.col("priority")
    doubtful = priority * (priority >= 1)
    still_doubtful = doubtful.sum() - doubtful.cum_sum()
    own = priority * _NEXT_IN_LOT**place * _doubt_left(place)
    worth = own + still_doubtful * (_doubt_left(place) - _doubt_left(place + 1))
    urgency = pl.col(URGENCY) * ((place == 0) & pl.col("is_open"))
    table = table.with_columns(urgency.over("lot").alias(URGENCY), worth.over("lot").alias(WORTH))
    return table.filter(~pl.col("updated") | (pl.col(URGENCY) > 0)).select(*KEY, "why", URGENCY, WORTH)


def _doubt_left(measured: pl.Expr) -> pl.Expr:
    """The factor on a wafer's u, once so many more of its lot are measured."""
    shared = pl.col(SHARED).fill_null(0).mean().clip(0, 0.99)
    learned = measured * shared / (1 + (measured - 1) * shared)
    return (1 - shared * learned).sqrt()


def shortlist(wafers: pl.DataFrame, budget: Budget) -> pl.DataFrame:
    """Of the candidates of some whole lots, those that `choose` could pick, best first."""
    ranked = wafers.select(*KEY, "why", URGENCY, WORTH, draw=_DRAW)
    ranked = ranked.sort(_BEST_FIRST)
    if budget.lots:
        return _in_lots(ranked, best=budget.lots, drawn=budget.lots)
    could_be_best = pl.int_range(pl.len()) < budget.wafers
    could_be_drawn = pl.col("draw").rank("min") <= budget.wafers
    return ranked.filter(could_be_best | could_be_drawn)


def with_requests(shortlisted: pl.DataFrame, requested: pl.DataFrame, settled: pl.DataFrame) -> pl.DataFrame:
    """Add what the open lots ask for, and drop the wafers that people have settled.

    A hold takes all of its wafers to end, so they go together. One result often ends a request to measure,
    so the worth of its wafers falls fast. A failed wafer that is not reworked would most likely fail again,
    so it comes after those, and last of all once it has waited for as long as a request would.
    """
    is_hold = pl.col("action") == "hold"
    is_request = pl.col("action") == "measure"
    turn = 1 / (1 + pl.int_range(pl.len()))
    is_of_alert = code_of(pl.col("why")).is_in(list(_OF_ALERTS))
    why = pl.when(is_request | is_of_alert).then("why").otherwise(pl.lit(_ENDS_HOLD))
    urgency = pl.when(is_hold).then(_OF_HOLD).when(is_request & (turn == 1).over("lot")).then(_OF_REQUEST)
    urgency = urgency.when(action="repeat").then(_OF_REPEAT)
    worth = pl.when(is_hold).then(turn).when(is_request).then(turn.over("lot"))
    requests = requested.select(
        *KEY,
        why.alias("why"),
        urgency.otherwise(0).alias(URGENCY),
        worth.otherwise(0).alias(WORTH),
        draw=_DRAW,
    )
    both = pl.concat([shortlisted.join(settled, KEY, how="anti"), requests])
    return both.sort(_BEST_FIRST).unique(KEY, keep="first", maintain_order=True)


def _in_lots(ranked: pl.DataFrame, best: int, drawn: int) -> pl.DataFrame:
    """The wafers of the lots that come first, and of a few others at random."""
    lots = ranked.select("lot").unique(maintain_order=True)
    others = lots.slice(best).sort(pl.col("lot").hash()).head(drawn)
    return ranked.join(pl.concat([lots.head(best), others]), "lot", how="semi", maintain_order="left")


def choose(shortlisted: pl.DataFrame, candidate_count: int, budget: Budget) -> pl.DataFrame:
    """The best, then a random share of the rest. `chance` is that of being chosen, if every wafer had one."""
    ranked = shortlisted.sort(_BEST_FIRST)
    is_limited = False
    if budget.lots:
        random_lots = int(RANDOM_SHARE * budget.lots)
        ranked = _in_lots(ranked, best=budget.lots - random_lots, drawn=random_lots)
        is_limited = ranked.height < candidate_count
        candidate_count = ranked.height

    capacity = budget.wafers
    draws = round(RANDOM_SHARE * capacity) if capacity < candidate_count else 0
    best = ranked.head(capacity - draws).with_columns(random=False, chance=1.0)
    chance = draws / max(candidate_count - best.height, 1)
    drawn = ranked.slice(capacity - draws).sort("draw").head(draws)
    drawn = drawn.with_columns(why=pl.lit(RANDOM), random=True, chance=pl.lit(chance, pl.Float64))
    chosen = pl.concat([best, drawn]).with_row_index("rank", offset=1)
    if is_limited:
        chosen = chosen.with_columns(chance=pl.lit(None, pl.Float64))
    return chosen.select(*KEY, "rank", pl.col("why").alias("reason"), "random", "chance")
