"""Which wafers each way of sampling would have measured, at each share."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.backtesting.days import Replayed, nightly_budgets
from hcm_monitor.evaluation.replay import is_among
from hcm_monitor.method import Bools
from hcm_monitor.scoring.sampling import Budget, choose, shortlist

SHARES = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0)


@dataclass(frozen=True)
class Plans:
    """Each is row for row with the replayed wafers."""

    shares: list[float]
    ours: list[Bools]
    fixed_slots: list[Bools]


def plans_of(table: pl.DataFrame, replays: dict[float, Replayed]) -> Plans:
    """A share with no replay of its own uses the predictions of a leaner one, which never knew more."""
    shares = sorted({*SHARES, *replays})
    ours = []
    for share in shares:
        leaner = replays[max(each for each in replays if each <= share)]
        ours.append(is_among(table, leaner.asked if share in replays else _chosen(leaner, share)))
    return Plans(shares, ours, [fixed_slots(table, share) for share in shares])


def _chosen(replayed: Replayed, share: float) -> pl.DataFrame:
    budgets = map(Budget, nightly_budgets([night.height for night in replayed.rankings], share))
    return pl.concat(
        choose(shortlist(night, budget), night.height, budget)
        for night, budget in zip(replayed.rankings, budgets, strict=True)
    )


def fixed_slots(table: pl.DataFrame, share: float) -> Bools:
    """The same evenly spread slots of every lot: the first, the middle, the quarters and so on."""
    slot = table.select(pl.int_range(pl.len()).over("lot")).to_series().to_numpy()
    turn = (slot * (math.sqrt(5) - 1) / 2) % 1  # steps of the golden ratio fill a range evenly
    tie_break = np.random.default_rng(0).random(len(slot))
    place = np.argsort(np.lexsort((tie_break, turn)))
    return np.asarray(place < round(share * len(slot)))
