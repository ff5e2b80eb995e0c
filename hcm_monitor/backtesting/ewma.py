"""What a fab could predict with no model: a moving average of its own measurements."""

from datetime import timedelta
from itertools import product

import numpy as np
import polars as pl

from hcm_monitor.backtesting.peers import fixed_slots
from hcm_monitor.method import Floats
from hcm_monitor.method.metrics import site_rms
from hcm_monitor.table.columns import context_columns
from hcm_monitor.table.quality import defined
from hcm_monitor.table.views import MeasurementView

_WEIGHTS = (0.03, 0.1, 0.3, 0.6)  # of the newest measurement


def ewma_error(past: MeasurementView, later: MeasurementView, share: float, wait: timedelta) -> float | None:
    """On the later wafers, of which fixed slots are measured. It gets the best settings in hindsight."""
    if later.kind.is_class:
        return None
    context = list(context_columns(later.profile).values())
    sites = later.columns.measured
    kept = [pl.col("time", *sites), *(pl.col(name).fill_null("") for name in context)]
    sampled = later.table.filter(fixed_slots(later.table, share))
    known = pl.concat(
        [
            past.table.select(*kept, known_at=pl.col("time").min() - timedelta(seconds=1)),
            sampled.select(*kept, known_at=_known_at(wait)),
        ]
    ).sort("known_at", "time")
    wafers = later.table.select(kept).drop(sites)

    groupings = dict.fromkeys([(), *((name,) for name in context), tuple(context)])
    errors = []
    for weight, grouping in product(_WEIGHTS, groupings):
        level = _levels(known, wafers, sites, weight, list(grouping))
        if np.isnan(level).any():  # a context that has not been measured yet
            level = np.where(np.isnan(level), _levels(known, wafers, sites, weight, []), level)
        errors.append(later.kind.overall_error(site_rms(later.measured - level)))
    return defined(np.fmin.reduce(errors))


def _known_at(wait: timedelta) -> pl.Expr:
    """A result serves the wafers that were processed after this time."""
    if not wait:
        return pl.col("time")
    return pl.col("time").dt.truncate("1d") + wait - timedelta(microseconds=1)


def _levels(
    known: pl.DataFrame, wafers: pl.DataFrame, sites: list[str], weight: float, by: list[str]
) -> Floats:
    """(wafers, sites)."""
    average = pl.col(sites).ewm_mean(alpha=weight, ignore_nulls=True).forward_fill()
    levels = known.select("known_at", *by, average.over(by) if by else average)
    in_time = wafers.with_row_index("row").sort("time")
    joined = in_time.join_asof(
        levels,
        left_on="time",
        right_on="known_at",
        by=by or None,
        allow_exact_matches=False,
        check_sortedness=False,
    )
    return joined.sort("row").select(sites).to_numpy()
