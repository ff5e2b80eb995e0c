"""The running account of escapes: the recent wafers one by one, and sums by month for the older ones."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

import polars as pl

from hcm_monitor.alerts.escape_rate import RECENT_MONTHS, EscapeCounts
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.sampling import CANDIDATES
from hcm_monitor.scoring.verdicts import NEAR_RISK
from hcm_monitor.table.reasons import Reason, code_of
from hcm_monitor.wafers import KEY

_LONGEST_KEPT = timedelta(days=30)
_MOST_KEPT = 20_000  # wafers, once they are too old for a request to stand
_LOW_RISK = 2 * NEAR_RISK  # below which results show how far the risks of the wafers let go are out
_UNFORESEEN = 0.01  # a risk under which a failure shows a fault that no input did
_OF_RESULTS = ["time", "results", "lacks_result", "has_failed"]
_OF_PREDICTION = ["risk", "priority", "why", "shared", "is_doubted"]
_OF_ONE_RUN = ("is_new", "is_rescored", "request", "place")
_FALSE_AT_FIRST = ["is_awaited", "is_needed", "is_waived", "is_scrapped", "is_held"]

# One row for each wafer, in the order of time.
WAFERS = pl.Schema(
    {
        **{name: dtype for name, dtype in CANDIDATES.items() if name not in _OF_ONE_RUN},
        "run": pl.Int64(),  # that brought it
        "arrived": pl.Datetime("us"),  # then, on the line's clock
        "month": pl.String(),
        "first_risk": pl.Float64(),  # when it arrived, without its own results
        "limit": pl.Float64(),  # on its risk; set once, so that no later day calls it back without news
        "chance": pl.Float64(),  # of a wafer in the regular sample
        "round": pl.Int32(),
        "listed_at": pl.Float64(),  # its risk when it was first listed
        "is_awaited": pl.Boolean(),  # it is listed, and its result has not come
        "is_needed": pl.Boolean(),  # its lot waits for its result, or for those of the wafers around it
        "is_waived": pl.Boolean(),  # by a person, a lapse, or the lack of capacity
        "is_scrapped": pl.Boolean(),
        "is_held": pl.Boolean(),  # by a flag of its own
        "tested_at": pl.Float64(),  # its risk when its last result came, by all other results
        "was_out": pl.Boolean(),  # by that result
    }
)


@dataclass(frozen=True)
class Rates:
    """What turns the model's risk into the chance that a wafer which is let go is out of spec."""

    factor: float
    excess: float  # the rate of failures that results have shown beyond the risks

    def of(self, risk: pl.Expr) -> pl.Expr:
        return self.factor * risk + self.excess


@dataclass(frozen=True, kw_only=True)
class EscapeTotals:
    """The part of the account that every run of a history keeps."""

    closed: dict[str, EscapeCounts] = field(default_factory=dict)  # by month, of wafers no longer followed
    months: dict[str, EscapeCounts] = field(default_factory=dict)  # of all wafers
    phases: dict[str, float] = field(default_factory=dict)  # see `regular_sample`

    @property
    def recent(self) -> EscapeCounts:
        return EscapeCounts.total(self.months[month] for month in sorted(self.months)[-RECENT_MONTHS:])


@dataclass(frozen=True, kw_only=True)
class EscapeAccount:
    totals: EscapeTotals = field(default_factory=EscapeTotals)
    wafers: pl.DataFrame = field(default_factory=WAFERS.to_frame().clone)

    def closed(self) -> "EscapeAccount":
        """Keep the sums as they stand, and follow no wafer further."""
        return EscapeAccount(totals=replace(self.totals, closed=self.totals.months))

    def with_news(self, scored: pl.DataFrame, run: int, now: datetime) -> pl.DataFrame:
        """Join its wafers and this run's CANDIDATES, marked where they `got_result` or were `reworked`."""
        new = scored.filter("is_new").join(self.wafers, KEY, how="anti", maintain_order="left")
        table = pl.concat([_revised(self.wafers, scored), _as_new(new, run, now)], how="diagonal")
        table = table.select(*WAFERS, "request", "place", pl.col("got_result", "reworked").fill_null(False))
        return table.sort(pl.coalesce("time", "arrived"), *KEY)

    def without_ids_of(self, new: pl.DataFrame, rates: Rates) -> "EscapeAccount":
        """Close the lots whose ids `new` wafers have, since an id that comes round again is of another."""
        is_reused = pl.col("lot").is_in(self.wafers.join(new, KEY, how="semi")["lot"].implode())
        return self._closing(self.wafers.select(is_reused).to_series(), rates)

    def after(self, wafers: pl.DataFrame, rates: Rates, now: datetime, profile: Profile) -> "EscapeAccount":
        """Put these wafers in place of its own. Old lots that wait for nothing go into the sums."""
        age = now - pl.col("arrived")
        is_many_back = pl.int_range(pl.len()).reverse() >= _MOST_KEPT
        is_old = age > min(_LONGEST_KEPT, profile.route.ids_reused_after)
        is_old |= is_many_back & (age > profile.route.requests_lapse_after)
        is_closed = wafers.select((is_old & ~pl.col("is_needed")).all().over("lot")).to_series()
        account = replace(self, wafers=wafers.select(WAFERS.names()))._closing(is_closed, rates)
        months = _added(account.totals.closed, counts_by_month(account.wafers, rates))
        return replace(account, totals=replace(account.totals, months=months))

    def _closing(self, is_closed: pl.Series, rates: Rates) -> "EscapeAccount":
        if not is_closed.any():
            return self
        closed = _added(self.totals.closed, counts_by_month(self.wafers.filter(is_closed), rates))
        totals = replace(self.totals, closed=closed)
        return EscapeAccount(totals=totals, wafers=self.wafers.filter(~is_closed))


def _revised(wafers: pl.DataFrame, scored: pl.DataFrame) -> pl.DataFrame:
    """Update known wafers. One is tested by its last result, unless it had a warning or had failed."""
    table = wafers.join(scored, KEY, how="left", suffix="_now", maintain_order="left")
    is_tested = pl.col("lacks_result") & ~pl.col("lacks_result_now") & pl.col("tested_at").is_null()
    is_tested &= ~pl.col("is_doubted_now") & ~pl.col("has_failed")
    risk_before = pl.when(pl.col("results") == 0).then("priority_now").otherwise("risk")
    has_other_risk = pl.col("is_rescored") | (pl.col("results_now") != pl.col("results"))
    return table.with_columns(
        *(pl.coalesce(f"{name}_now", name).alias(name) for name in _OF_RESULTS),
        *(pl.when(has_other_risk).then(f"{name}_now").otherwise(name).alias(name) for name in _OF_PREDICTION),
        got_result=pl.col("results_now") > pl.col("results"),
        reworked=pl.col("time_now") > pl.col("time"),
        is_awaited=pl.col("is_awaited") & pl.col("lacks_result_now").fill_null(True),
        tested_at=pl.when(is_tested).then(risk_before).otherwise("tested_at"),
        was_out=pl.when(is_tested).then("has_failed_now").otherwise("was_out"),
    )


def _as_new(scored: pl.DataFrame, run: int, now: datetime) -> pl.DataFrame:
    is_tested = ~pl.col("lacks_result") & ~pl.col("is_doubted")
    return scored.with_columns(
        *(pl.lit(False).alias(name) for name in _FALSE_AT_FIRST),
        run=pl.lit(run, pl.Int64),
        arrived=pl.lit(now, pl.Datetime("us")),
        month=pl.min_horizontal("time", now).dt.strftime("%Y-%m"),
        first_risk="priority",
        round=pl.lit(0, pl.Int32),
        tested_at=pl.when(is_tested).then("priority"),
        was_out=pl.when(is_tested).then("has_failed"),
    )


def is_over_limit() -> pl.Expr:
    """Test for an unmeasured wafer over its limit. One with a warning is never counted as safe."""
    return pl.col("lacks_result") & ((pl.col("risk") > pl.col("limit")) | pl.col("is_doubted"))


def leaves_unmeasured() -> pl.Expr:
    """Test for a wafer that, as things stand, leaves without some of its results."""
    return pl.col("lacks_result") & ~pl.any_horizontal("is_needed", "has_failed", "is_held", "is_scrapped")


def counts_by_month(wafers: pl.DataFrame, rates: Rates) -> dict[str, EscapeCounts]:
    """Sum up whole lots by month.

    A bad wafer of the regular sample stands for the others like it that were not drawn. But it only stands
    for escapes as far as the sample could have missed its lot's bad wafers altogether. The lots of a shift
    are held whichever of them was sampled.
    """
    is_let_go = leaves_unmeasured() & ~is_over_limit()
    leaves_over_limit = leaves_unmeasured() & is_over_limit()
    is_sampled = pl.col("chance").is_not_null() & (pl.col("tested_at") <= pl.col("limit"))
    is_cleared = pl.col("tested_at") < _UNFORESEEN
    is_checked = pl.col("tested_at") <= _LOW_RISK
    is_bad = pl.col("was_out").fill_null(False) | pl.col("has_failed")
    others_bad = ((is_bad.sum() - 1) / (pl.len() - 1).clip(1)).over("lot").clip(0)
    has_sample = (pl.col("chance").fill_null(1) * pl.len().over("lot")).clip(0, 1)
    is_in_shift = (code_of(pl.col("why")) == Reason.SHIFTED.label()).any().over("lot")
    weight = pl.when(is_in_shift).then(0).otherwise(1 - has_sample * others_bad)
    table = wafers.with_columns(out=pl.col("was_out") * weight)
    sums = table.group_by("month").agg(
        wafers=pl.len(),
        measured=(~pl.col("lacks_result") | pl.col("is_needed")).sum(),
        let_go=is_let_go.sum(),
        let_go_risk=rates.factor * pl.col("risk").filter(is_let_go).sum(),
        unseen_risk=rates.excess * is_let_go.sum().cast(pl.Float64),
        over_limit_risk=pl.max_horizontal("risk", "limit").filter(leaves_over_limit).sum(),
        sampled=is_sampled.sum(),
        sampled_risk=rates.factor * pl.col("tested_at").filter(is_sampled).sum(),
        sampled_out=pl.col("out").filter(is_sampled).sum(),
        unforeseen=(is_bad & (pl.col("first_risk") < _UNFORESEEN)).sum(),
        cleared=is_cleared.sum(),
        cleared_risk=pl.col("tested_at").filter(is_cleared).sum(),
        cleared_out=pl.col("out").filter(is_cleared).sum(),
        checked_risk=pl.col("tested_at").filter(is_checked).sum(),
        checked_out=pl.col("was_out").filter(is_checked).sum(),
    )
    return {row.pop("month"): EscapeCounts(**row) for row in sums.to_dicts()}


def _added(one: dict[str, EscapeCounts], other: dict[str, EscapeCounts]) -> dict[str, EscapeCounts]:
    return {
        month: EscapeCounts.total(each[month] for each in (one, other) if month in each)
        for month in sorted({*one, *other})
    }
