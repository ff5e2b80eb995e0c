"""How still and how blank each input ever was in training, to tell a dead sensor from a quiet one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.model.encoding import Encoder

# Wafers in a row. A group that is twice as long as a window holds a whole block of that size.
WINDOWS = (5, 25, 125)
_FEWEST_BLOCKS = 4  # fewer show no habit
_STILLER = 10  # times narrower than training ever saw is no chance
_RARE_GAPS = 0.02  # of the wafers


@dataclass(frozen=True)
class SensorBaseline:
    """Both are (windows, inputs), over blocks of consecutive wafers of one lot, one context or the line."""

    narrowest: Floats  # the least range of a block's readings; 0 where it is not known
    most_blank: Floats  # the highest share of gaps in a block; 1 where it is not known
    set_points: tuple[Floats, ...] = ()  # each (inputs,): values at which a sensor does not count as frozen

    def frozen_below(self) -> Iterator[tuple[int, Floats]]:
        """Numbers of readings, each with the (inputs,) range under which so many show a stuck sensor."""
        for window, narrowest in zip(WINDOWS, self.narrowest, strict=True):
            yield 2 * window, narrowest / _STILLER

    def never_blank_for(self, wafers: Ints) -> Bools:
        """For (groups,) counts of wafers: (groups, inputs), whether training had no gap as long."""
        is_long_enough = wafers[:, None] >= 2 * np.array(WINDOWS)
        return np.asarray(is_long_enough @ (self.most_blank < 1))


def fit_habits(wafers: Wafers, inputs: list[str], context: Sequence[str]) -> SensorBaseline:
    x = wafers.numbers(inputs)
    narrowest = np.zeros((len(WINDOWS), len(inputs)))
    most_blank = np.ones((len(WINDOWS), len(inputs)))
    for i, window in enumerate(WINDOWS):
        if len(x) < _FEWEST_BLOCKS * window:
            continue
        least = np.full(len(inputs), np.inf)
        most_blank[i] = 0
        for blocks in _blocks(wafers, context, window):
            values = x[blocks]  # (blocks, window, inputs)
            blank = np.isnan(values).mean(1)
            ranges = np.fmax.reduce(values, axis=1) - np.fmin.reduce(values, axis=1)
            least = np.minimum(least, np.where(blank < 0.5, ranges, np.inf).min(0, initial=np.inf))
            most_blank[i] = np.maximum(most_blank[i], blank.max(0, initial=0))
        narrowest[i] = np.where(np.isfinite(least), least, 0)
    return SensorBaseline(narrowest, most_blank)


def _blocks(wafers: Wafers, context: Sequence[str], window: int) -> Iterator[Ints]:
    """For each way of grouping: (blocks, window) rows, in order of time within a group."""
    groupings = [pl.lit(""), pl.col("lot"), *(pl.lit(wafers.column(name)) for name in context)]
    for group in groupings:
        rows = wafers.ids.select("time", "lot", "wafer", group=group).with_row_index("position")
        rows = rows.sort("group", "time", "lot", "wafer")
        in_whole_blocks = pl.len().over("group") // window * window
        rows = rows.filter(pl.int_range(pl.len()).over("group") < in_whole_blocks)
        yield rows["position"].to_numpy().astype(np.intp).reshape(-1, window)


def guess_habits(encoder: Encoder) -> SensorBaseline:
    """For a model that recorded none. It takes fifty wafers to call a sensor stuck."""
    usual_range = np.nan_to_num(encoder.high - encoder.low)
    narrowest = np.outer([0, 0.02, 0.02], usual_range)
    most_blank = np.tile(np.where(encoder.gap_share < _RARE_GAPS, 0.0, 1.0), (len(WINDOWS), 1))
    return SensorBaseline(narrowest, most_blank, set_points=(encoder.low, encoder.median, encoder.high))
