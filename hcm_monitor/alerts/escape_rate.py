"""How many out-of-spec wafers leave unmeasured: as their risks expect, and as the regular sample shows."""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field, fields
from statistics import NormalDist
from typing import Self

from hcm_monitor.wording import counted, percent, ppm

RECENT_MONTHS = 3  # by which the promise is judged
_RANGE = 0.9
_SURE = 0.99  # every run tests the promise again
_MISSED = 1.2  # times the target


@dataclass(frozen=True, kw_only=True)
class EscapeCounts:
    """Sums over the wafers of some period. A wafer is let go if its risk is within the limit."""

    wafers: int = 0
    measured: int = 0  # or waited for
    let_go: int = 0
    let_go_risk: float = 0
    unseen_risk: float = 0  # that results have shown in such wafers, beyond their risks
    over_limit_risk: float = 0  # of those that were needed, and left unmeasured all the same
    sampled: int = 0  # of the regular sample, those that would have been let go
    sampled_risk: float = 0
    sampled_out: float = 0  # of spec; less for one whose lot had other bad wafers to be found by
    unforeseen: int = 0  # found out of spec, though their risk had been very low

    # Of all measured wafers, however chosen: those whose risk was very low,
    cleared: int = 0
    cleared_risk: float = 0
    cleared_out: float = 0
    # and those whose risk was up to twice the highest limit.
    checked_risk: float = 0
    checked_out: float = 0

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        sums = map(sum, zip(*map(astuple, parts), strict=True))
        return cls(**dict(zip((each.name for each in fields(cls)), sums, strict=False)))

    @property
    def expected(self) -> float:
        return self.let_go_risk + self.unseen_risk + self.over_limit_risk

    def estimated(self, quantile: float | None = None) -> float:
        """Estimate the escapes among the wafers let go by the regular sample, or a Poisson limit on them."""
        if not self.sampled:
            return self.let_go if quantile and quantile > 0.5 else 0
        found = self.sampled_out if quantile is None else _poisson_limit(self.sampled_out, quantile)
        escapes = self.let_go * min(found / self.sampled, 1)
        if quantile and quantile < 0.5 and self.sampled_risk:
            # A sampled wafer is often the only result of its lot, and so riskier than those beside it.
            return min(escapes, found * self.let_go_risk / self.sampled_risk)
        return escapes

    def contradicts(self, target: float) -> bool:
        """Tell whether results show, beyond chance, that more escape than promised."""
        return self.unseen_rate(target) > 0 or self.estimated(1 - _SURE) > target * self.wafers

    def unseen_rate(self, target: float) -> float:
        """Give the risk to add to every wafer's: 0, unless those with a very low risk fail far too often."""
        if _poisson_limit(self.cleared_out, 1 - _SURE) <= max(self.cleared_risk, target * self.cleared):
            return 0
        return (self.cleared_out - self.cleared_risk) / self.cleared


def _poisson_limit(found: float, quantile: float) -> float:
    """Give Garwood's limit on the mean of a count, by Wilson and Hilferty's formula: `score` has no scipy."""
    shape = found + 1 if quantile > 0.5 else found
    if not shape:
        return 0
    root = 1 - 1 / (9 * shape) + NormalDist().inv_cdf(quantile) / (3 * math.sqrt(shape))
    return shape * max(root, 0) ** 3


@dataclass(frozen=True, kw_only=True)
class EscapeFigures:
    """The fields' names are public, as keys of summary.json. Rates are of all wafers."""

    month: str  # as in 2026-03; empty for several
    wafers: int
    share_measured: float
    expected_ppm: float
    estimated_ppm: float | None  # None until the regular sample has a result
    low_ppm: float
    high_ppm: float
    gauge_hours_saved: float | None  # against measuring every wafer; None without `minutes_per_wafer`

    @classmethod
    def of(cls, counts: EscapeCounts, minutes_per_wafer: float | None, month: str = "") -> Self:
        wafers = max(counts.wafers, 1)
        estimated, low, high = (
            counts.estimated(quantile) + counts.over_limit_risk
            for quantile in (None, (1 - _RANGE) / 2, (1 + _RANGE) / 2)
        )
        unmeasured = counts.wafers - counts.measured
        return cls(
            month=month,
            wafers=counts.wafers,
            share_measured=counts.measured / wafers,
            expected_ppm=1e6 * counts.expected / wafers,
            estimated_ppm=1e6 * estimated / wafers if counts.sampled or not counts.let_go else None,
            low_ppm=1e6 * math.floor(low) / wafers,
            high_ppm=1e6 * math.ceil(high) / wafers,
            gauge_hours_saved=unmeasured * minutes_per_wafer / 60 if minutes_per_wafer else None,
        )

    @property
    def estimate_in_words(self) -> str:
        if self.estimated_ppm is None:
            return "no result yet"
        spread = f"{ppm(self.low_ppm, unit='')} to {ppm(self.high_ppm, unit='')}"
        return f"{ppm(self.estimated_ppm)} ({_RANGE:.0%} range: {spread})"


@dataclass(frozen=True, kw_only=True)
class SamplingSummary(EscapeFigures):
    """`sampling` in summary.json. Its own figures are of the last three months with wafers."""

    target_ppm: float
    risk_limit: float  # over which a new wafer needs a result
    regular_one_in: int
    is_thinned: bool  # the regular sample, to fit the capacity
    listed: int  # wafers in measure_next.csv
    did_not_fit: int  # needed wafers for which the capacity had no room
    new_wafers_ppm: float | None  # expected among this run's, if the list is measured
    is_contradicted: bool  # by the results of wafers that had a low risk
    months: list[EscapeFigures] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)

    @property
    def is_missed(self) -> bool:
        return self.expected_ppm > _MISSED * self.target_ppm

    @property
    def lines(self) -> list[str]:
        hours = f", which saved {self.gauge_hours_saved:,.0f} gauge hours" if self.gauge_hours_saved else ""
        return [
            f"Escape target: at most {ppm(self.target_ppm)} of the wafers may leave out of spec and "
            f"unmeasured. The list to measure has {counted(self.listed, 'wafer')}.",
            f"Of {counted(self.wafers, 'recent wafer')}, {percent(self.share_measured)} are measured or "
            f"wait for a result{hours}. Escapes expected by the model: {ppm(self.expected_ppm)}. "
            f"Estimated from wafers measured at regular intervals: {self.estimate_in_words}.",
            *self.notes,
        ]

    @property
    def notes(self) -> list[str]:
        texts = []
        if self.did_not_fit:
            more = counted(self.did_not_fit, "more wafer")
            texts.append(f"The list is full (--capacity), with no room for {more} that the target needs.")
        if self.did_not_fit and self.new_wafers_ppm is not None:
            texts.append(f"So {ppm(self.new_wafers_ppm)} of the new wafers are expected to escape.")
        if self.is_thinned:
            spacing = f"only one wafer in {self.regular_one_in:,} as a regular sample"
            texts.append(f"The list has room for {spacing}, so a new fault will be found later.")
        return texts + self.cautions
