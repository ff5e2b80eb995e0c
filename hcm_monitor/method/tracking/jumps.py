"""The rare, large things that can happen to some neighbours, and to the wafers beside them."""

from dataclasses import dataclass

import numpy as np

from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.method.tracking.places import Places

# The chance of each: for a reading, or else for a lot.
_BAD_READING = 1e-2
_BAD_LOT = 1e-2
_CONTEXT_STEP = 5e-4
_GAUGE_STEP = 5e-4  # no likelier, so that a tool with a gauge of its own gets the blame
_LINE_STEP = 1e-4
_EXPECTED_STEP = 0.3  # at the first measured lot after a maintenance

_USUAL_VARIANCE = 16  # of a jump, summed over a band's modes
_READING_TAIL = 1  # a jump beyond that is less likely by this power of its size,
_PROCESS_TAIL = 3  # so that one wafer alone with a huge error is taken for a bad reading


@dataclass(frozen=True)
class Jumps:
    """The candidates of several neighbourhoods. The first are a bad reading of each neighbour."""

    of_neighbours: Floats  # (groups, neighbours, jumps): 1 where the jump shows
    of_wafers: Floats  # (groups, wafers, jumps): the chance that it has reached the wafer
    log_prior: Floats  # (groups, jumps)
    sightings: Floats  # (groups, jumps) in how many neighbours it shows
    begins_here: Bools  # (groups, jumps) in the wafers' own lot

    def log_odds(self, pull: Floats, precision: Floats, modes: int) -> tuple[Floats, Floats]:
        """Of each jump against none, and its variance. Both are (groups, cases, jumps), as the inputs are.

        `pull` is the log likelihood's squared gradient in the jump's size, and `precision` its curvature.
        """
        usual = _USUAL_VARIANCE / modes
        variance = np.maximum(pull / (modes * precision**2), usual)
        is_reading = np.arange(pull.shape[-1]) < self.of_neighbours.shape[1]
        tail = np.where(is_reading, _READING_TAIL, _PROCESS_TAIL)
        fit = pull / (precision + 1 / variance)
        cost = modes * np.log1p(variance * precision) + tail * np.log(variance / usual)
        return self.log_prior[:, None] + (fit - cost) / 2, variance


def possible_jumps(wafers: Places, neighbours: Places, is_neighbour: Bools) -> Jumps:
    """A bad reading; a bad lot; or, from some lot on, a step in the line, a context value or a gauge."""
    groups, count = is_neighbour.shape
    firsts, is_start = _first_of_each_lot(neighbours, is_neighbour)

    def at_start(codes: Ints) -> Ints:
        return np.take_along_axis(codes, firsts, 1)[:, None, :]

    start = np.take_along_axis(neighbours.time, firsts, 1)[:, None, :]
    is_later = neighbours.time[:, :, None] >= start

    def step(of_neighbours: Ints, of_wafers: Ints) -> tuple[Bools, Floats]:
        value = at_start(of_neighbours)
        is_member = (of_neighbours[:, :, None] == value) & is_neighbour[:, :, None]
        before = np.where(is_member & ~is_later, neighbours.time[:, :, None], -np.inf).max(1, keepdims=True)
        reached = 1 - (start - wafers.time[:, :, None]) / (start - before)
        return is_member & is_later, reached.clip(0, 1) * (of_wafers[:, :, None] == value)

    lot = at_start(neighbours.lot)
    in_lot = (neighbours.lot[:, :, None] == lot) & is_neighbour[:, :, None]
    kinds: list[tuple[float | Floats, Bools, Floats]] = [
        (_BAD_LOT, in_lot, (wafers.lot[:, :, None] == lot).astype(float)),
        (_LINE_STEP, *step(0 * neighbours.lot, 0 * wafers.lot)),
    ]
    for column in range(wafers.contexts.shape[-1]):
        values = neighbours.contexts[..., column]
        shows, reached = step(values, wafers.contexts[..., column])
        is_first = shows.sum(1) == ((values[:, :, None] == at_start(values)) & is_neighbour[:, :, None]).sum(
            1
        )
        is_expected = is_first & np.take_along_axis(neighbours.just_serviced[..., column], firsts, 1)
        kinds.append((np.where(is_expected, _EXPECTED_STEP, _CONTEXT_STEP), shows, reached))
    if neighbours.gauge.any():
        shows, reached = step(neighbours.gauge, wafers.gauge)
        # A gauge can only be blamed if another one has been read since, and so can disagree.
        is_named = (neighbours.gauge != 0) & is_neighbour
        is_other = neighbours.gauge[:, :, None] != at_start(neighbours.gauge)
        has_rival = (is_named[:, :, None] & is_other & is_later).any(1)
        can_be_blamed = has_rival[:, None] & (at_start(neighbours.gauge) != 0)
        kinds.append((_GAUGE_STEP, shows & can_be_blamed, 0 * reached))

    readings = np.broadcast_to(np.eye(count), (groups, count, count))
    shown: Floats = np.concatenate([readings, *(shows for _, shows, _ in kinds)], axis=2)
    reached = np.concatenate([np.zeros((*wafers.time.shape, count)), *(each for _, _, each in kinds)], axis=2)
    chances = np.hstack([_BAD_READING * is_neighbour, *(chance * is_start for chance, _, _ in kinds)])
    is_own_lot = lot[:, 0] == wafers.lot[:, :1]
    begins_here = np.hstack([np.zeros((groups, count), dtype=bool), *[is_own_lot] * len(kinds)])
    return Jumps(shown, reached, np.log(chances.clip(1e-300)), shown.sum(1).clip(1), begins_here)


def _first_of_each_lot(neighbours: Places, is_neighbour: Bools) -> tuple[Ints, Bools]:
    """(groups, lots): a place among the neighbours, and whether it is more than padding."""
    first_of_own = (neighbours.lot[:, :, None] == neighbours.lot[:, None, :]).argmax(2)
    is_first = (first_of_own == np.arange(is_neighbour.shape[1])) & is_neighbour
    firsts = np.argsort(~is_first, axis=1, kind="stable")[:, : is_first.sum(1).max()]
    return firsts, np.take_along_axis(is_first, firsts, 1)
