"""How a fab samples with no model: in fixed slots, or by a guard band."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.verdicts import views_with_spec
from hcm_monitor.table.columns import context_columns
from hcm_monitor.table.views import MeasurementView

_SPACINGS = (1, 2, 3, 5, 8, 13, 25, 31)  # wafers from one sample to the next
_BANDS = (-math.inf, 0, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3)  # of the spec's width; the first is no band
_STARTS = 5
_SLOT_SHARES = np.arange(1, 26) / 25


@dataclass(frozen=True)
class Plans:
    """What several plans of one kind come to, in each period of a replay. Both are (plans, periods)."""

    measured: Floats
    escaped: Floats

    def least_measured(self, most_escaped: float, weights: Floats) -> tuple[float, float]:
        """The wafers measured and escaped by the leanest plan, or mix of two, that lets no more escape."""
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
    """Of wafers in the order of time."""

    is_bad: Bools
    lot: Ints  # a bad wafer that is measured holds all that have its number
    period: Ints  # from 0

    def by_period(self, wafers: Bools) -> Floats:
        return np.asarray(np.bincount(self.period, weights=wafers), dtype=float)

    def escaping(self, is_measured: Bools) -> Bools:
        return self.is_bad & ~np.isin(self.lot, self.lot[self.is_bad & is_measured])

    def of_plans(self, plans: Iterator[Sequence[Bools]]) -> Plans:
        """A plan has the wafers that it measures from each of its starts, and counts as their mean."""
        measured = []
        escaped = []
        for starts in plans:
            measured.append(np.mean([self.by_period(each) for each in starts], axis=0))
            escaped.append(np.mean([self.by_period(self.escaping(each)) for each in starts], axis=0))
        return Plans(np.array(measured), np.array(escaped))


def fixed_slots(table: pl.DataFrame, share: float) -> Bools:
    """The same evenly spread slots of every lot: the first, the middle, the quarters and so on."""
    slot = table.select(pl.int_range(pl.len()).over("lot")).to_series().to_numpy()
    turn = (slot * (math.sqrt(5) - 1) / 2) % 1  # steps of the golden ratio fill a range evenly
    tie_break = np.random.default_rng(0).random(len(slot))
    place = np.argsort(np.lexsort((tie_break, turn)))
    return np.asarray(place < round(share * len(slot)))


def slot_plans(table: pl.DataFrame) -> Iterator[list[Bools]]:
    return ([fixed_slots(table, share)] for share in _SLOT_SHARES)


def guard_bands(table: pl.DataFrame, profile: Profile) -> Iterator[list[Bools]]:
    """Every spacing and band, along each context column and along all of them together."""
    room = np.min([_room_to_spec(view) for view in views_with_spec(table, profile)], axis=0)
    names = list(context_columns(profile).values())
    for grouping in dict.fromkeys([tuple(names), *((name,) for name in names)]):
        context = table[:, list(grouping)].hash_rows().to_numpy() if grouping else np.zeros(table.height)
        groups = [np.flatnonzero(context == value) for value in np.unique(context)]
        for spacing in _SPACINGS:
            samples = [
                _samples(room, groups, spacing, start * spacing // _STARTS) for start in range(_STARTS)
            ]
            for band in _BANDS:
                yield [is_sample | (beside < band) for is_sample, beside in samples]


def _samples(room: Floats, groups: list[Ints], spacing: int, start: int) -> tuple[Bools, Floats]:
    """Whether each wafer is a sample, and the least room of the samples on either side of it."""
    is_sample = np.zeros(len(room), dtype=bool)
    beside = np.empty(len(room))
    for rows in groups:
        is_sample[rows[start::spacing]] = True
        rooms = np.pad(room[rows[start::spacing]], 1, constant_values=np.inf)
        before = (np.arange(len(rows)) - start) // spacing + 1
        beside[rows] = np.minimum(rooms[before], rooms[before + 1])
    return is_sample, beside


def _room_to_spec(view: MeasurementView) -> Floats:
    """At each wafer's worst site, in widths of the spec. One limit alone is half a width from the median."""
    if view.kind.is_class:
        return np.where(view.is_out_as_measured, -1, np.inf)
    room = -view.past_spec(view.as_judged)
    known = room[np.isfinite(room)]
    one_sided = 2 * abs(np.median(known)) if len(known) else 1
    width = view.upper_spec - view.lower_spec
    room = (room / np.where(np.isfinite(width), width, one_sided + 1e-30)).min(1)
    return np.where(view.is_out_as_measured, -1, room.clip(0))
