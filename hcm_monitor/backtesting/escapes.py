"""How many bad wafers each way of sampling lets through, and how little we need measure to match today's."""

import numpy as np
import polars as pl

from hcm_monitor.backtesting.catches import large_errors
from hcm_monitor.backtesting.plans import Plans
from hcm_monitor.backtesting.record import FEWEST_EVENTS, FEWEST_LOTS, EscapeRow, Escapes, Match
from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.verdicts import out_of_spec
from hcm_monitor.table.columns import lot_codes

_RESAMPLES = 1000
_RANGE = (0.05, 0.95)


def count_escapes(table: pl.DataFrame, profile: Profile, plans: Plans, today: float) -> Escapes:
    """One bad wafer that is measured holds its lot. A large error is found only on its own wafer."""
    lot = lot_codes(table)
    is_out = out_of_spec(table, profile)
    counts_bad_wafers = is_out is not None and _are_enough(is_out, lot)
    if is_out is not None and counts_bad_wafers:
        is_event, group = is_out, lot
    else:
        is_event = np.asarray(np.any(list(large_errors(table, profile).values()), axis=0))
        group = np.arange(len(lot))

    def by_lot(chance_of_escape: Floats | Bools) -> Floats:
        return np.asarray(np.bincount(lot, weights=is_event * chance_of_escape), dtype=float)

    def escaping(is_measured: Bools) -> Floats:
        return by_lot(~np.isin(group, group[is_event & is_measured]))

    events_in_group = np.bincount(group, weights=is_event)[group]
    ours = np.array([escaping(plan) for plan in plans.ours])  # (shares, lots)
    fixed = np.array([escaping(plan) for plan in plans.fixed_slots])
    random = np.array([by_lot((1 - share) ** events_in_group) for share in plans.shares])
    rows = [
        EscapeRow(share=share, ours=int(a.sum()), random=round(float(b.sum()), 1), fixed_slots=int(c.sum()))
        for share, a, b, c in zip(plans.shares, ours, random, fixed, strict=True)
    ]

    match = None
    if today > 0 and _are_enough(is_event, lot):
        now = plans.shares.index(today)
        is_fixed_better = rows[now].fixed_slots < rows[now].random
        theirs = (fixed if is_fixed_better else random)[now]
        # One more lot, in which our choice is no better than chance: no escape so far is no proof of none.
        imagined = (1 - np.array(plans.shares)) * is_event.sum() / len(np.unique(lot[is_event]))
        ours = np.column_stack([ours, imagined])
        low, high = _range_of_match(plans.shares, ours, np.append(theirs, imagined[now]))
        to_match = min(rows[now].fixed_slots, rows[now].random)
        share = _matching_share(plans.shares, np.array([row.ours for row in rows]), to_match)
        match = Match(
            today="fixed_slots" if is_fixed_better else "random",
            share=share,
            low=min(low, share),
            high=max(high, share),
        )
    return Escapes(
        counted="out_of_spec" if counts_bad_wafers else "large_errors",
        wafers=int(is_event.sum()),
        out_of_spec_wafers=None if is_out is None else int(is_out.sum()),
        out_of_spec_lots=None if is_out is None else len(np.unique(lot[is_out])),
        rows=rows,
        match=match,
    )


def _are_enough(is_event: Bools, lot: Ints) -> bool:
    return bool(is_event.sum() >= FEWEST_EVENTS and len(np.unique(lot[is_event])) >= FEWEST_LOTS)


def _matching_share(shares: list[float], ours: Floats, to_match: float) -> float:
    """The least from which on we never do worse. Measuring everything lets nothing escape."""
    worse = np.flatnonzero(ours > to_match)
    return shares[min(worse.max(initial=-1) + 1, len(shares) - 1)]


def _range_of_match(shares: list[float], ours: Floats, theirs: Floats) -> tuple[float, float]:
    """By the Bayesian bootstrap of whole lots, since bad wafers come in clumps."""
    rng = np.random.default_rng(0)
    found = []
    for _ in range(_RESAMPLES):
        weights = rng.exponential(size=len(theirs))
        found.append(_matching_share(shares, ours @ weights, float(theirs @ weights)))
    low, high = np.quantile(found, _RANGE, method="nearest")
    return float(low), float(high)
