"""How many bad wafers each way of sampling lets through, and what share of the wafers it measures."""

import numpy as np
import polars as pl

from hcm_monitor.backtesting.days import Replayed
from hcm_monitor.backtesting.peers import Truth, fixed_slots, guard_bands, slot_plans
from hcm_monitor.backtesting.record import EscapeRow, Escapes, PlanName, Share
from hcm_monitor.evaluation.replay import is_among
from hcm_monitor.method import Bools
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.verdicts import out_of_spec
from hcm_monitor.table.columns import lot_codes

_RESAMPLES = 500
_RANGE = (0.05, 0.95)


def count_escapes(
    table: pl.DataFrame, profile: Profile, ours: Replayed, capped: Replayed | None, lot_sizes: pl.DataFrame
) -> Escapes:
    """`table` has the replayed wafers in the order of time, and `lot_sizes` counts all of the later lots'."""
    target = profile.sampling.escapes
    is_bad = out_of_spec(table, profile)
    assert target and is_bad is not None, "a backtest with a spec has a target"
    day = table.select(pl.col("time").dt.date().rank("dense") - 1).to_series().to_numpy()
    truth = Truth(is_bad, lot_codes(table), day.astype(np.intp))
    wafers = np.bincount(truth.period)
    every_day = np.ones(len(wafers))

    def row(plan: PlanName, measured: float, escaped: float) -> EscapeRow:
        share, rate = float(measured / table.height), float(escaped / table.height)
        return EscapeRow(plan=plan, share=share, escaped=float(escaped), ppm=1e6 * rate)

    is_measured, is_held = _fates(table, ours)
    has_escaped = is_bad & ~is_measured & ~is_held
    bands = truth.of_plans(guard_bands(table, profile))
    allowed = max(target * table.height, has_escaped.sum())
    same_share = fixed_slots(table, float(is_measured.mean()))
    rows = [
        _today(table.select("lot", is_bad=pl.Series(is_bad)), lot_sizes),
        row("target", is_measured.sum(), has_escaped.sum()),
        row("guard_band", *bands.least_measured(allowed, every_day)),
        row("fixed_slots", *truth.of_plans(slot_plans(table)).least_measured(allowed, every_day)),
        row("guard_band_as_safe", *bands.least_measured(has_escaped.sum(), every_day)),
        row("fixed_slots_as_few", same_share.sum(), truth.escaping(same_share).sum()),
    ]
    if capped:
        is_caught = np.any(_fates(table, capped), axis=0)
        rows.append(row("capacity", capped.asked.height, (is_bad & ~is_caught).sum()))

    # By the Bayesian bootstrap of whole days, since bad wafers come in clumps.
    measured, escaped = truth.by_period(is_measured), truth.by_period(has_escaped)
    resampled = []
    for weights in np.random.default_rng(0).exponential(size=(_RESAMPLES, len(wafers))):
        total = wafers @ weights
        theirs, _ = bands.least_measured(max(target * total, escaped @ weights), weights)
        resampled.append([measured @ weights / total, theirs / total])
    shares = np.array(resampled)
    ranges = np.quantile(shares, _RANGE, axis=0).T.tolist()
    share, guard_band = (
        Share(share=own.share, low=min(low, own.share), high=max(high, own.share))
        for own, (low, high) in zip(rows[1:3], ranges, strict=True)
    )
    was_let_go = table["lot"].is_in(ours.lots_let_go).to_numpy()
    return Escapes(
        target_ppm=1e6 * target,
        bad_wafers=int(is_bad.sum()),
        bad_lots=len(np.unique(truth.lot[is_bad])),
        called_back=int((is_bad & ~has_escaped & was_let_go).sum()),
        held_unmeasured=float((is_held & ~is_measured).mean()),
        share=share,
        guard_band=guard_band,
        chance_of_saving=float((shares[:, 0] < shares[:, 1]).mean()),
        rows=rows,
    )


def _fates(table: pl.DataFrame, replayed: Replayed) -> tuple[Bools, Bools]:
    """Whether each wafer was measured, and whether its lot ended on hold."""
    return is_among(table, replayed.asked), table["lot"].is_in(replayed.lots_held).to_numpy()


def _today(measured: pl.DataFrame, lot_sizes: pl.DataFrame) -> EscapeRow:
    """What the fab really measured. What it missed is not on record, and so is estimated.

    A lot with no bad result was let go. By Good and Turing's rule, lots with just one show how many bad
    wafers such lots hid. A lot with no result at all has the usual share of them.
    """
    found = measured.group_by("lot").agg(measured=pl.len(), bad=pl.col("is_bad").sum())
    lots = lot_sizes.join(found, "lot", how="left").fill_null(0)
    hidden = (pl.col("wafers") / pl.col("measured") - 1).filter(pl.col("bad") == 1).sum()
    unseen = pl.col("wafers").filter(pl.col("measured") == 0).sum() * pl.col("bad").sum() / measured.height
    rate = lots.select((hidden + unseen) / pl.col("wafers").sum()).item()
    share = measured.height / float(lots["wafers"].sum())
    return EscapeRow(plan="today", share=share, escaped=rate * measured.height, ppm=1e6 * rate)
