"""How simulated lots move from step to step, and split, merge and change names on the way.

Times are whole seconds since the start of day 0. Tools have no capacity, so no lot waits for another.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hcm_monitor.sample.line import SECONDS_PER_DAY, SHARE_OF_P2, SLOTS, Ints

SECONDS_PER_WAFER = 150  # a full lot takes about an hour
SMALLEST_LOT = 3  # wafers; a split leaves enough on each side for the gauge
_MERGE_WITHIN = SECONDS_PER_DAY // 2  # lots further apart in time could not both keep to their wait


@dataclass(frozen=True)
class Wait:
    """How long after one step a wafer reaches the next."""

    shortest: int
    longest: int


@dataclass(frozen=True)
class LotChanges:
    """The share of lots that each change befalls, on each move to another step or to the gauge."""

    split: float = 0.03
    merged: float = 0.005
    renamed: float = 0.005


@dataclass(frozen=True)
class Lot:
    name: str
    product: int
    wafers: Ints  # their serial numbers
    times: Ints  # when each of them passed its latest step


@dataclass(frozen=True)
class Visits:
    """Wafers at one step. Each field is (visits,)."""

    wafer: Ints
    time: Ints
    lot_name: NDArray[np.str_]
    turn: Ints  # how many lots reached the step before the wafer's own
    slot: Ints
    product: Ints

    def take(self, rows: Ints | NDArray[np.bool_]) -> "Visits":
        return Visits(**{name: values[rows] for name, values in vars(self).items()})


def visits_of(lots: Sequence[Lot]) -> Visits:
    sizes = [len(lot.wafers) for lot in lots]
    return Visits(
        wafer=np.concatenate([lot.wafers for lot in lots]),
        time=np.concatenate([lot.times for lot in lots]),
        lot_name=np.repeat([lot.name for lot in lots], sizes),
        turn=np.repeat(np.arange(len(lots)), sizes),
        slot=np.concatenate([np.arange(size) for size in sizes]),
        product=np.repeat([lot.product for lot in lots], sizes),
    )


def start_lots(rng: np.random.Generator, days: range, lots_per_day: int) -> list[Lot]:
    """Full lots, evenly spaced over the days."""
    slots = np.arange(SLOTS)
    lots = []
    for number in range(len(days) * lots_per_day):
        start = days.start * SECONDS_PER_DAY + number * SECONDS_PER_DAY // lots_per_day
        lot = Lot(
            name=f"L{number + 1:05}",
            product=int(rng.random() < SHARE_OF_P2),
            wafers=number * SLOTS + slots,
            times=start + SECONDS_PER_WAFER * slots,
        )
        lots.append(lot)
    return lots


class Dispatcher:
    """Moves lots on. It remembers the names that it gave, so that none is given twice."""

    def __init__(self, rng: np.random.Generator, changes: LotChanges) -> None:
        self._rng = rng
        self._changes = changes
        self._children: Counter[str] = Counter()
        self._renamed = 0

    def move(self, lots: Sequence[Lot], wait: Wait) -> list[Lot]:
        """The lots as they pass the next step, in order of time."""
        merged = self._merge_some(lots)
        split = [part for lot in merged for part in self._perhaps_split(lot)]
        renamed = [self._perhaps_rename(lot) for lot in split]
        moved = [self._after(lot, wait) for lot in renamed]
        return sorted(moved, key=lambda lot: lot.times[0])

    def _merge_some(self, lots: Sequence[Lot]) -> list[Lot]:
        """A lot may join the latest one of its product, and then takes that one's name."""
        kept: list[Lot] = []
        open_to_merge: dict[int, int] = {}  # product to a position in `kept`
        for lot in lots:
            position = open_to_merge.pop(lot.product, None)
            is_chosen = self._rng.random() < self._changes.merged
            if is_chosen and position is not None and lot.times[0] - kept[position].times[0] <= _MERGE_WITHIN:
                kept[position] = _joined(kept[position], lot)
            else:
                open_to_merge[lot.product] = len(kept)
                kept.append(lot)
        return kept

    def _perhaps_split(self, lot: Lot) -> list[Lot]:
        """The last wafers of L00490 leave it as L00490.1."""
        size = len(lot.wafers)
        if self._rng.random() >= self._changes.split or size < 2 * SMALLEST_LOT:
            return [lot]
        cut = self._rng.integers(SMALLEST_LOT, size - SMALLEST_LOT, endpoint=True)
        family = lot.name.partition(".")[0]
        self._children[family] += 1
        child_name = f"{family}.{self._children[family]}"
        parent = replace(lot, wafers=lot.wafers[:cut], times=lot.times[:cut])
        child = replace(lot, name=child_name, wafers=lot.wafers[cut:], times=lot.times[cut:])
        return [parent, child]

    def _perhaps_rename(self, lot: Lot) -> Lot:
        if self._rng.random() >= self._changes.renamed:
            return lot
        self._renamed += 1
        return replace(lot, name=f"R{self._renamed:05}")

    def _after(self, lot: Lot, wait: Wait) -> Lot:
        """The lot at a random time at which every one of its wafers keeps to the wait."""
        offsets = SECONDS_PER_WAFER * np.arange(len(lot.wafers))
        without_wait = lot.times - offsets
        start = self._rng.integers(without_wait.max() + wait.shortest, without_wait.min() + wait.longest)
        return replace(lot, times=start + offsets)


def _joined(lot: Lot, other: Lot) -> Lot:
    wafers = np.concatenate([lot.wafers, other.wafers])
    times = np.concatenate([lot.times, other.times])
    return replace(lot, wafers=wafers, times=times)
