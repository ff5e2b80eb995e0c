"""The method's own check: do the wafers with a higher u have larger errors?"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from hcm_monitor.stats import Floats, Ints, metrics
from hcm_monitor.table.columns import lot_codes

WEAKEST_RANKING = 0.1  # the rank correlation below which u is of no use
_SURE = 2.3  # standard errors: Student's t at 97.5%, for the fewest lots
_LEAST_RISE = 1.1  # of the mean error, from the lowest u to the highest
_FEWEST_LOTS = 10
_FEWEST_IN_GROUP = 30  # wafers
_MOST_GROUPS = 8
_MOST_POINTS = 250


@dataclass(frozen=True, kw_only=True)
class UCheck:
    """Some measured wafers' errors against their u."""

    wafers: int
    lots: int
    works: bool | None  # None if the results cannot tell
    mean_u: list[float]  # of equal groups of wafers, by rising u
    mean_error: list[float]
    u: list[float]  # of some of the wafers, for a chart
    error: list[float]

    @classmethod
    def of(cls, wafers: pl.DataFrame) -> Self:
        """Check a table with `lot`, `u` and `error`."""
        u = wafers["u"].to_numpy().astype(float)
        error = wafers["error"].to_numpy().astype(float)
        lots = wafers["lot"].n_unique()
        count = min(_MOST_GROUPS, len(u) // _FEWEST_IN_GROUP)
        groups = np.array_split(np.argsort(u), count) if count else []
        charted = np.random.default_rng(0).permutation(len(u))[:_MOST_POINTS]
        mean_error = [float(error[rows].mean()) for rows in groups]
        works = _works(u, error, lot_codes(wafers)) if count > 1 and lots >= _FEWEST_LOTS else None
        if works and mean_error[-1] < _LEAST_RISE * mean_error[0]:  # ranks overlook a few large errors
            works = None
        return cls(
            wafers=len(u),
            lots=lots,
            works=works,
            mean_u=[float(u[rows].mean()) for rows in groups],
            mean_error=mean_error,
            u=rounded(u[charted]),
            error=rounded(error[charted]),
        )


def _works(u: Floats, error: Floats, lot: Ints) -> bool | None:
    """Tell on which side of WEAKEST_RANKING the whole confidence range of the rank correlation lies.

    Chance can thus turn a yes into "cannot tell", but hardly into a no. The correlation is the slope of u's
    rank on the error's. That is Spearman's for a number, and Somers' D for a class, whose errors are ties.
    """
    u_rank, error_rank = ((metrics.ranks(each) - 0.5) / len(each) - 0.5 for each in (u, error))
    spread = error_rank @ error_rank
    if np.ptp(error) == 0:
        return None
    slope = u_rank @ error_rank / spread
    by_lot = np.bincount(lot, error_rank * (u_rank - slope * error_rank))  # a lot's wafers err together
    if_independent = spread / 12  # a floor, since a few lots or mistakes understate their own scatter
    margin = _SURE * np.sqrt(max(by_lot @ by_lot, if_independent)) / spread
    return bool(slope > WEAKEST_RANKING) if abs(slope - WEAKEST_RANKING) > margin else None


def rounded(values: Floats) -> list[float]:
    """Keep four figures of each value, which is enough for a chart."""
    return [float(f"{value:.4g}") for value in values.tolist()]
