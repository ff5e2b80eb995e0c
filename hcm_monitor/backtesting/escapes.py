"""How well a replay did, against a fab with no model: fixed slots, a guard band, and a moving average.

Every replayed wafer is judged by its true measurement, whether the replay measured it or not.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import product

import numpy as np
import polars as pl

from hcm_monitor.alerts.escape_rate import SamplingSummary
from hcm_monitor.backtesting.record import (
    Accuracy,
    Caught,
    EscapeRow,
    Escapes,
    PlanName,
    ReplayedNight,
    Share,
)
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.evaluation.replay import is_among
from hcm_monitor.profile import Profile, exceeds
from hcm_monitor.scoring.verdicts import out_of_spec, views_with_spec
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.metrics import site_rms
from hcm_monitor.table.columns import context_columns, lot_codes, measured_table
from hcm_monitor.table.quality import defined
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY, Wafers

_SPACINGS = (1, 2, 3, 5, 8, 13, 25, 31)  # wafers from one sample to the next
_BANDS = (-math.inf, 0, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3)  # of the spec's width; the first is no band
_STARTS = 5
_SLOT_SHARES = np.arange(1, 26) / 25
_EWMA_WEIGHTS = (0.03, 0.1, 0.3, 0.6)  # of the newest measurement
_RESAMPLES = 500
_RANGE = (0.05, 0.95)
_LARGEST = 0.05  # the share of errors that count as large where there is no tolerance


@dataclass(frozen=True, kw_only=True)
class Replayed:
    """What a replay decided."""

    nights: list[ReplayedNight]
    predictions: pl.DataFrame  # as they were first reported
    asked: pl.DataFrame  # the ids of the wafers that were listed for measuring, on their night or later
    lots_held: list[str]  # in the end
    lots_let_go: list[str]  # on some night
    summary: SamplingSummary | None  # the last run's


def replayed_table(predictions: pl.DataFrame, wafers: Wafers, profile: Profile) -> pl.DataFrame:
    """Put each prediction beside the truth, in the order of time."""
    return predictions.join(measured_table(wafers, profile), KEY).sort("time", *KEY)


def count_escapes(
    table: pl.DataFrame, profile: Profile, ours: Replayed, capped: Replayed | None, lot_sizes: pl.DataFrame
) -> Escapes:
    """Count what each way of sampling measures and lets escape, of the wafers in a `replayed_table`.

    `capped` is a further replay, with a capacity. `lot_sizes` counts the unmeasured wafers too.
    """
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

    is_measured, is_held = _measured_and_held(table, ours)
    has_escaped = is_bad & ~is_measured & ~is_held
    bands = truth.of_plans(guard_bands(table, profile))
    allowed = max(target * table.height, has_escaped.sum())
    slots = truth.of_plans([fixed_slots(table, share)] for share in _SLOT_SHARES)
    same_share = fixed_slots(table, float(is_measured.mean()))
    for_target = row("target", is_measured.sum(), has_escaped.sum())
    guard_band = row("guard_band", *bands.least_measured(allowed, every_day))
    rows = [
        _today(table.select("lot", is_bad=pl.Series(is_bad)), lot_sizes),
        for_target,
        guard_band,
        row("fixed_slots", *slots.least_measured(allowed, every_day)),
        row("guard_band_as_safe", *bands.least_measured(has_escaped.sum(), every_day)),
        row("fixed_slots_as_few", same_share.sum(), truth.escaping(same_share).sum()),
    ]
    if capped:
        is_caught = np.any(_measured_and_held(table, capped), axis=0)
        rows.append(row("capacity", capped.asked.height, (is_bad & ~is_caught).sum()))

    # By the Bayesian bootstrap of whole days, since bad wafers come in clumps.
    measured, escaped = truth.by_period(is_measured), truth.by_period(has_escaped)
    resampled = []
    for weights in np.random.default_rng(0).exponential(size=(_RESAMPLES, len(wafers))):
        total = wafers @ weights
        theirs, _ = bands.least_measured(max(target * total, escaped @ weights), weights)
        resampled.append([measured @ weights / total, theirs / total])
    our_shares, band_shares = np.transpose(resampled)
    was_let_go = table["lot"].is_in(ours.lots_let_go).to_numpy()
    return Escapes(
        target_ppm=1e6 * target,
        bad_wafers=int(is_bad.sum()),
        bad_lots=len(np.unique(truth.lot[is_bad])),
        called_back=int((is_bad & ~has_escaped & was_let_go).sum()),
        held_unmeasured=float((is_held & ~is_measured).mean()),
        share=_with_range(for_target.share, our_shares),
        guard_band=_with_range(guard_band.share, band_shares),
        chance_of_saving=float((our_shares < band_shares).mean()),
        rows=rows,
    )


def _with_range(share: float, resampled: Floats) -> Share:
    low, high = np.quantile(resampled, _RANGE).tolist()
    return Share(share=share, low=min(low, share), high=max(high, share))


def _measured_and_held(table: pl.DataFrame, replayed: Replayed) -> tuple[Bools, Bools]:
    return is_among(table, replayed.asked), table["lot"].is_in(replayed.lots_held).to_numpy()


def _today(measured: pl.DataFrame, lot_sizes: pl.DataFrame) -> EscapeRow:
    """Give what the fab really measured. What it let escape is not on record, and so is estimated.

    A lot with no bad result was let go. By Good and Turing's rule, lots with just one show how many bad
    wafers such lots hid. A lot with no result at all has the overall share of them.
    """
    found = measured.group_by("lot").agg(measured=pl.len(), bad=pl.col("is_bad").sum())
    lots = lot_sizes.join(found, "lot", how="left").fill_null(0)
    hidden = (pl.col("wafers") / pl.col("measured") - 1).filter(pl.col("bad") == 1).sum()
    unmeasured = (
        pl.col("wafers").filter(pl.col("measured") == 0).sum() * pl.col("bad").sum() / measured.height
    )
    rate = lots.select((hidden + unmeasured) / pl.col("wafers").sum()).item()
    share = measured.height / float(lots["wafers"].sum())
    return EscapeRow(plan="today", share=share, escaped=rate * measured.height, ppm=1e6 * rate)


def large_errors(table: pl.DataFrame, profile: Profile, is_measured: Bools) -> list[Caught]:
    """Count how many of each measurement's large errors were measured, and how many fixed slots would be."""
    in_fixed_slots = fixed_slots(table, float(is_measured.mean()))
    found = []
    for name in profile.measurements:
        label, is_large = _large_errors(MeasurementView(table, profile, name))
        ours = float(is_measured[is_large].mean()) if is_large.any() else None
        theirs = float(in_fixed_slots[is_large].mean()) if is_large.any() else None
        found.append(Caught(label=label, events=int(is_large.sum()), ours=ours, fixed_slots=theirs))
    return found


def _large_errors(view: MeasurementView) -> tuple[str, Bools]:
    """Say what counts as a large error, and mark the wafers that have one."""
    if view.kind.is_class:
        return f"{view.name}: wrong class", view.error > 0
    if not np.isnan(view.tolerance).all():
        return f"{view.name}: errors over the tolerance", exceeds(view.error, view.tolerance)
    measured_share = np.mean(~np.isnan(view.error))
    limit = np.quantile(np.nan_to_num(view.error), 1 - _LARGEST * measured_share)
    return f"{view.name}: the largest {_LARGEST:.0%} of errors", view.error > limit


# Sampling with no model


@dataclass(frozen=True)
class Plans:
    """What several plans of one kind come to, in each period of a replay. Both are (plans, periods)."""

    measured: Floats
    escaped: Floats

    def least_measured(self, most_escaped: float, weights: Floats) -> tuple[float, float]:
        """Return the wafers measured and escaped by the leanest plan, or mix of two, within that limit."""
        measured = self.measured @ weights
        escaped = self.escaped @ weights
        is_within = escaped <= most_escaped
        safe = measured[is_within, None]  # (plans within the target, 1)
        lean = measured[~is_within]  # (plans over it,)
        room = most_escaped - escaped[is_within, None]
        mixes = safe + (lean - safe) * room / (escaped[~is_within] - escaped[is_within, None])
        best = np.flatnonzero(is_within)[safe.argmin()]
        if mixes.min(initial=np.inf) < measured[best]:
            return float(mixes.min()), most_escaped
        return float(measured[best]), float(escaped[best])


@dataclass(frozen=True)
class Truth:
    """Which wafers are out of spec, in the order of time."""

    is_bad: Bools
    lot: Ints  # a bad wafer that is measured holds all that have its number
    period: Ints  # from 0

    def by_period(self, wafers: Bools) -> Floats:
        return np.asarray(np.bincount(self.period, weights=wafers), dtype=float)

    def escaping(self, is_measured: Bools) -> Bools:
        return self.is_bad & ~np.isin(self.lot, self.lot[self.is_bad & is_measured])

    def of_plans(self, plans: Iterable[Sequence[Bools]]) -> Plans:
        """Try some plans. Each marks the wafers to measure from several starts, and counts as their mean."""
        measured = []
        escaped = []
        for starts in plans:
            measured.append(np.mean([self.by_period(each) for each in starts], axis=0))
            escaped.append(np.mean([self.by_period(self.escaping(each)) for each in starts], axis=0))
        return Plans(np.array(measured), np.array(escaped))


def fixed_slots(table: pl.DataFrame, share: float) -> Bools:
    """Mark the same evenly spread slots of every lot: the first, the middle, the quarters and so on."""
    slot = table.select(pl.int_range(pl.len()).over("lot")).to_series().to_numpy()
    turn = (slot * (math.sqrt(5) - 1) / 2) % 1  # steps of the golden ratio fill a range evenly
    tie_break = np.random.default_rng(0).random(len(slot))
    place = np.argsort(np.lexsort((tie_break, turn)))
    return np.asarray(place < round(share * len(slot)))


def guard_bands(table: pl.DataFrame, profile: Profile) -> Iterator[list[Bools]]:
    """Yield a plan for every spacing and band, along each context column and along all of them together."""
    room = np.min([_room_to_spec(view) for view in views_with_spec(table, profile)], axis=0)
    names = list(context_columns(profile).values())
    for grouping in dict.fromkeys([tuple(names), *((name,) for name in names)]):
        context = table[:, list(grouping)].hash_rows().to_numpy() if grouping else np.zeros(table.height)
        groups = [np.flatnonzero(context == value) for value in np.unique(context)]
        for spacing in _SPACINGS:
            starts = [start * spacing // _STARTS for start in range(_STARTS)]
            samples = [_samples(room, groups, spacing, start) for start in starts]
            for band in _BANDS:
                yield [is_sample | (beside < band) for is_sample, beside in samples]


def _samples(room: Floats, groups: list[Ints], spacing: int, start: int) -> tuple[Bools, Floats]:
    """Return whether each wafer is a sample, and the least room of the samples on either side of it."""
    is_sample = np.zeros(len(room), dtype=bool)
    beside = np.empty(len(room))
    for rows in groups:
        is_sample[rows[start::spacing]] = True
        rooms = np.pad(room[rows[start::spacing]], 1, constant_values=np.inf)
        before = (np.arange(len(rows)) - start) // spacing + 1
        beside[rows] = np.minimum(rooms[before], rooms[before + 1])
    return is_sample, beside


def _room_to_spec(view: MeasurementView) -> Floats:
    """Return each wafer's least room, in widths of the spec. A lone limit is half a width from the median."""
    if view.kind.is_class:
        return np.where(view.is_out_as_measured, -1, np.inf)
    room = -view.past_spec(view.as_judged)
    known = room[np.isfinite(room)]
    one_sided = 2 * abs(np.median(known)) if len(known) else 1
    width = view.upper_spec - view.lower_spec
    room = (room / np.where(np.isfinite(width), width, one_sided + 1e-30)).min(1)
    return np.where(view.is_out_as_measured, -1, room.clip(0))


# Predicting with no model


def accuracies(
    table: pl.DataFrame, model: CalibratedModel, share: float, wait: timedelta
) -> dict[str, Accuracy]:
    """Give each measurement's error and coverage, and the error of a moving average with as many results."""
    trained_on = model.saved.unseen()
    found = {}
    for name, target in model.saved.model.targets.items():
        past = target.sound_rows(MeasurementView(trained_on, model.profile, name))
        later = target.sound_rows(MeasurementView(table, model.profile, name))
        if len(later):
            covered = later.covered[~np.isnan(later.covered)]
            found[name] = Accuracy(
                error=defined(later.kind.overall_error(later.error)),
                coverage=float(covered.mean()) if len(covered) else None,
                ewma_error=None if later.kind.is_class else _ewma_error(past, later, share, wait),
            )
    return found


def _ewma_error(past: MeasurementView, later: MeasurementView, share: float, wait: timedelta) -> float | None:
    """Predict the later wafers from those in fixed slots, with the settings that are best in hindsight."""
    context = list(context_columns(later.profile).values())
    sites = later.columns.measured
    kept = [pl.col("time", *sites), *(pl.col(name).fill_null("") for name in context)]
    # A result serves the wafers that were processed after it is known.
    time = pl.col("time")
    known_at = time.dt.truncate("1d") + wait - timedelta(microseconds=1) if wait else time
    sampled = later.table.filter(fixed_slots(later.table, share)).select(*kept, known_at=known_at)
    trained_on = past.table.select(*kept, known_at=time.min() - timedelta(seconds=1))
    known = pl.concat([trained_on, sampled]).sort("known_at", "time")
    wafers = later.table.select(kept).drop(sites).with_row_index("row").sort("time")

    def predicted(weight: float, by: list[str]) -> Floats:
        average = pl.col(sites).ewm_mean(alpha=weight, ignore_nulls=True).forward_fill()
        levels = known.select(*by, average.over(by) if by else average, time="known_at")
        joined = wafers.join_asof(
            levels, on="time", by=by or None, allow_exact_matches=False, check_sortedness=False
        )
        return joined.sort("row").select(sites).to_numpy()

    groupings = dict.fromkeys([(), *((name,) for name in context), tuple(context)])
    errors = []
    for weight, grouping in product(_EWMA_WEIGHTS, groupings):
        level = predicted(weight, list(grouping))
        if np.isnan(level).any():  # a context that has not been measured yet
            level = np.where(np.isnan(level), predicted(weight, []), level)
        errors.append(later.kind.overall_error(site_rms(later.measured - level)))
    return defined(np.fmin.reduce(errors))
