"""From a table of wafers to the network's inputs, and what was usual for each sensor in training.

`x` is the raw inputs, (wafers, inputs), with NaN for no reading. `levels` is the context, one-hot.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np
import polars as pl

from hcm_monitor.model.network import each_block, soft_clip
from hcm_monitor.model.targets import Target
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.metrics import site_mean
from hcm_monitor.stats.novelty import Novelty, NoveltyScores, fit_novelty
from hcm_monitor.wafers import Wafers

_COMMON_GAP = 0.005  # the share of wafers from which the network is told that an input is missing
_FURTHEST = 1e6  # standard deviations; its square must fit in float32
_QUARTILE_SPAN = 1.35  # standard deviations between the quartiles of a normal

WINDOWS = (5, 25, 125)  # wafers in a row. A group twice as long as a window holds a whole block of that size
_FEWEST_BLOCKS = 4  # fewer do not show what is usual
_STUCK_FACTOR = 10  # readings so many times closer together than training ever saw are no chance
_RARE_GAPS = 0.02  # of the wafers

_HALF_LIVES = (0.5, 2, 6, 20)  # in measurements
_SEPARATOR = "\x1f"  # no id or context value holds it
_FURTHEST_LEVEL = 4  # standard deviations


@dataclass(frozen=True)
class Encoder:
    """Scales the inputs as in training, and tells what training never saw."""

    inputs: list[str]
    context: dict[str, list[str]]  # the values seen in training; "" stands for none
    novelty: Novelty
    median: Floats
    scale: Floats  # infinite for an input that never varied
    low: Floats  # the usual range: 1st to 99th percentile
    high: Floats
    gap_share: Floats

    def levels(self, wafers: Wafers) -> Floats:
        return one_hot(wafers, self.context)

    def contexts(self, wafers: Wafers) -> list[Floats]:
        """Give the levels of each context column apart."""
        return [one_hot(wafers, {name: seen}) for name, seen in self.context.items()]

    @property
    def is_marked(self) -> Bools:
        """The inputs of whose gaps the network is told."""
        return (self.gap_share >= _COMMON_GAP) & (self.gap_share < 1)

    def levels_in(self, features: Floats) -> Floats:
        start = len(self.inputs) + self.is_marked.sum()
        return features[:, start : start + sum(map(len, self.context.values()))]

    def features(self, x: Floats, levels: Floats) -> Floats:
        """Give the network's inputs: scaled and softly clipped readings, marks for gaps, and the context."""
        z = self.filled(x, levels) - self.median
        marks = np.isnan(x[:, self.is_marked])
        ends = np.cumsum([x.shape[1], marks.shape[1], levels.shape[1]])
        features = np.empty((len(x), ends[-1]), dtype=np.float32, order="F")
        scaled = features[:, : ends[0]]
        with np.errstate(over="ignore"):
            np.divide(z, self.scale, out=scaled)
        soft_clip(scaled.clip(-_FURTHEST, _FURTHEST, out=scaled), out=scaled)
        features[:, ends[0] : ends[1]] = marks
        features[:, ends[1] :] = levels
        return features

    def novelty_scores(self, x: Floats, levels: Floats) -> NoveltyScores:
        blocks = each_block(lambda rows: self.novelty.novelty_scores(x[rows], levels[rows]), x)
        return NoveltyScores(
            index=np.concatenate([block.index for block in blocks]),
            furthest=np.concatenate([block.furthest for block in blocks]),
        )

    def filled(self, x: Floats, levels: Floats) -> Floats:
        """Fill each gap with the reading that the context and the other inputs imply."""
        rows = np.flatnonzero(np.isnan(x).any(1))
        if not len(rows):
            return x
        spread = np.where(np.isinf(self.novelty.scale), 0, self.novelty.scale)
        implied = self.novelty.centre(levels[rows]) + spread * self.novelty.standardise(x[rows], levels[rows])
        filled = x.copy(order="K")
        filled[rows] = np.where(np.isnan(x[rows]), implied, x[rows])
        return filled

    @property
    def slack(self) -> Floats:
        """How far a constant may move, which forgives float32 storage."""
        return 1e-6 * np.abs(self.median) + 1e-12

    def changed_constants(self, x: Floats) -> Bools:
        """Mark the readings that differ from an input's only value in training."""
        is_constant = np.isinf(self.scale) & (self.gap_share < 1)
        constants = self.median[is_constant]
        changed = np.zeros(x.shape, dtype=bool, order="F")
        changed[:, is_constant] = np.abs(x[:, is_constant] - constants) > self.slack[is_constant]
        return changed

    def new_gaps(self, x: Floats) -> Bools:
        """Mark the gaps in inputs that always had a reading in training."""
        always_read = (self.gap_share == 0) & np.isfinite(self.scale)
        gaps = np.isnan(x)
        gaps[:, np.flatnonzero(~always_read)] = False
        return gaps

    def new_context(self, wafers: Wafers) -> dict[str, Bools]:
        return {name: wafers.places(name, seen) == len(seen) for name, seen in self.context.items()}

    def unprecedented(self, wafers: Wafers, x: Floats) -> Bools:
        """Mark the wafers with anything that training never saw. They are always unfamiliar."""
        by_input = [self.changed_constants(x).any(1), self.new_gaps(x).any(1)]
        return np.asarray(np.any([*by_input, *self.new_context(wafers).values()], axis=0))

    def too_sparse(self, x: Floats) -> Bools:
        is_sparse = np.asarray(np.isnan(x).any(1))
        is_sparse[is_sparse] = lacks_half(~np.isnan(x[is_sparse]), 1 - self.gap_share)
        return is_sparse


def lacks_half(present: Bools, usual_share: Floats) -> Bools:
    """Mark wafers that lack over half of the usual readings. An input counts by the share that have it."""
    return np.asarray(present @ usual_share < 0.5 * usual_share @ usual_share)


def one_hot(wafers: Wafers, context: dict[str, list[str]]) -> Floats:
    """Encode the context as (wafers, levels). A value that is not in `context` is all zeros."""
    blocks = [np.arange(len(seen))[:, None] == wafers.places(name, seen) for name, seen in context.items()]
    return np.concatenate([np.empty((0, len(wafers))), *blocks], dtype=np.float32).T


def fit_encoder(wafers: Wafers, inputs: list[str], context: list[str]) -> Encoder:
    seen = {name: wafers.column(name).fill_null("").unique().sort().to_list() for name in context}
    x = wafers.numbers(inputs)
    gap_share = np.isnan(x).mean(0)
    x[:, gap_share == 1] = 0
    shares = [0, 0.01, 0.25, 0.5, 0.75, 0.99, 1]
    least, low, first, median, third, high, most = np.nanquantile(x, shares, axis=0)

    # Most sensors sit on a set point, so the quartiles alone can be far too close together.
    bulk_scale = np.maximum((third - first) / _QUARTILE_SPAN, 0.25 * np.nanstd(x.clip(low, high), axis=0))
    slack = 1e-9 * np.abs(median)
    range_scale = np.where(most - least > slack, (most - least) / 4, np.inf)
    return Encoder(
        inputs=inputs,
        context=seen,
        novelty=fit_novelty(x, one_hot(wafers, seen)),
        median=median,
        scale=np.where(bulk_scale > slack, bulk_scale, range_scale),
        low=low,
        high=high,
        gap_share=gap_share,
    )


@dataclass(frozen=True)
class SensorBaseline:
    """How steady and how blank each input ever was in training, to tell a dead sensor from a quiet one.

    Both are (windows, inputs), over blocks of consecutive wafers of one lot, one context or the line.
    """

    narrowest: Floats  # the least range of a block's readings; 0 where it is not known
    most_blank: Floats  # the highest share of gaps in a block; 1 where it is not known
    set_points: tuple[Floats, ...] = ()  # each (inputs,): values at which a sensor does not count as frozen

    def frozen_below(self) -> Iterator[tuple[int, Floats]]:
        """Yield counts of readings, each with the (inputs,) range under which they show a stuck sensor."""
        for window, narrowest in zip(WINDOWS, self.narrowest, strict=True):
            yield 2 * window, narrowest / _STUCK_FACTOR

    def never_blank_for(self, wafers: Ints) -> Bools:
        """Tell, as (groups, inputs), whether training had no gap as long as each group's `wafers`."""
        is_long_enough = wafers[:, None] >= 2 * np.array(WINDOWS)
        return np.asarray(is_long_enough @ (self.most_blank < 1))


def fit_sensor_baseline(wafers: Wafers, inputs: list[str], context: Sequence[str]) -> SensorBaseline:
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
    """Yield (blocks, window) rows for each way of grouping, in order of time within a group."""
    groupings = [pl.lit(""), pl.col("lot"), *(pl.lit(wafers.column(name)) for name in context)]
    for group in groupings:
        rows = wafers.ids.select("time", "lot", "wafer", group=group).with_row_index("position")
        rows = rows.sort("group", "time", "lot", "wafer")
        in_whole_blocks = pl.len().over("group") // window * window
        rows = rows.filter(pl.int_range(pl.len()).over("group") < in_whole_blocks)
        yield rows["position"].to_numpy().astype(np.intp).reshape(-1, window)


def guess_sensor_baseline(encoder: Encoder) -> SensorBaseline:
    """Stand in for the baseline that format 1 lacks. It takes fifty wafers to call a sensor stuck."""
    usual_range = np.nan_to_num(encoder.high - encoder.low)
    narrowest = np.outer([0, 0.02, 0.02], usual_range)
    most_blank = np.tile(np.where(encoder.gap_share < _RARE_GAPS, 0.0, 1.0), (len(WINDOWS), 1))
    return SensorBaseline(narrowest, most_blank, set_points=(encoder.low, encoder.median, encoder.high))


@dataclass(frozen=True)
class EarlierInputs:
    """Earlier measurements in the same context, which some models of format 1 take as inputs.

    `known` has a row for each measured wafer: `key`, `time`, `group` (its context), and for each measurement
    the wafer's mean departure from the baseline.
    """

    measurements: list[str]
    delay_seconds: float
    fade_seconds: float  # a measurement this old counts for 1/e, so a stale one says nothing
    known: pl.DataFrame  # at first, the latest measurements of training

    def known_from(self, wafers: Wafers, encoder: Encoder, targets: dict[str, Target]) -> pl.DataFrame:
        """Make the rows of `known` for these wafers."""
        levels = encoder.levels(wafers)
        departures = []
        for name in self.measurements:
            target = targets[name]
            scaled = target.scaled(target.without_outliers(target.read(wafers)), levels)
            departures.append(pl.Series(f"level_{name}", site_mean(scaled), nan_to_null=True))
        is_measured = pl.any_horizontal(departure.is_not_null() for departure in departures)
        table = _placed(wafers, list(encoder.context)).with_columns(departures)
        return table.filter(is_measured & pl.col("time").is_not_null())

    def knowing(self, later: list[pl.DataFrame]) -> "EarlierInputs":
        """Add to `known`. A later table's row replaces an earlier one of the same wafer."""
        known = pl.concat([self.known, *later]).unique("key", keep="last")
        return replace(self, known=known.sort("time", "key"))

    def features(self, wafers: Wafers, context: list[str]) -> Floats:
        """Give, for each measurement, the recent means of the wafer's context and then of the whole line."""
        cutoffs = self._cutoffs(wafers, context)
        rows = cutoffs["index"].to_numpy()
        groupings = [pl.col("group"), pl.lit("")] if context else [pl.col("group")]
        shape = (len(self.measurements), len(groupings), len(_HALF_LIVES) + 1)
        features = np.zeros((len(wafers), *shape), dtype=np.float32)
        for i, name in enumerate(self.measurements):
            level = pl.col(f"level_{name}").clip(-_FURTHEST_LEVEL, _FURTHEST_LEVEL)
            measured = self.known.select("time", "group", level=level).drop_nulls()
            for j, group in enumerate(groupings):
                asking = cutoffs.with_columns(group=group)
                features[rows, i, j] = self._recent_means(asking, measured.with_columns(group=group))
        return features.reshape(len(wafers), math.prod(shape))

    def _cutoffs(self, wafers: Wafers, context: list[str]) -> pl.DataFrame:
        """Give each wafer its time less the delay. It sees only what is older, so never its own result."""
        own_times = self.known.select("key", own_time="time")
        placed = _placed(wafers, context).join(own_times, on="key", how="left", maintain_order="left")
        cutoff = pl.min_horizontal("time", "own_time") - timedelta(seconds=self.delay_seconds, microseconds=1)
        timed = placed.with_row_index().drop_nulls("time")
        return timed.select("index", "group", cutoff=cutoff).sort("cutoff")

    def _recent_means(self, cutoffs: pl.DataFrame, measured: pl.DataFrame) -> Floats:
        """Give a running mean for each half-life, faded by its age; then how fresh they are."""
        means = {
            f"mean{i}": pl.col("level").ewm_mean(half_life=half_life).over("group")
            for i, half_life in enumerate(_HALF_LIVES)
        }
        running = measured.with_columns(**means)
        latest = cutoffs.join_asof(
            running, left_on="cutoff", right_on="time", by="group", check_sortedness=False
        )
        age = (latest["cutoff"] - latest["time"]).dt.total_seconds().to_numpy() / self.fade_seconds
        faded = latest.select(list(means)).to_numpy() * np.exp(-age)[:, None]
        freshness = np.exp(-8 * np.sqrt(age))
        return np.nan_to_num(np.column_stack([soft_clip(faded), freshness]))


def _placed(wafers: Wafers, context: list[str]) -> pl.DataFrame:
    """Give each wafer's key, time and group."""
    key = pl.concat_str("lot", "wafer", separator=_SEPARATOR)
    values = [pl.lit(wafers.column(name)).fill_null("") for name in context]
    group = pl.concat_str(values, separator=_SEPARATOR) if values else pl.lit("")
    return wafers.ids.select(key=key, time="time", group=group)
