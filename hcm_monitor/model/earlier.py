"""Earlier measurements in the same context, which some models of format 1 take as inputs.

What is known of them is a table with one row per measured wafer: `key`, `time`, `group` (its context), and
for each measurement the wafer's mean departure from the baseline.
"""

import math
from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np
import polars as pl

from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.network import soft_clip
from hcm_monitor.model.targets import Target
from hcm_monitor.stats import Floats
from hcm_monitor.stats.metrics import site_mean
from hcm_monitor.wafers import Wafers

HALF_LIVES = (0.5, 2, 6, 20)  # in measurements
_SEPARATOR = "\x1f"  # no id or context value holds it
_FURTHEST = 4  # standard deviations


def _placed(wafers: Wafers, context: list[str]) -> pl.DataFrame:
    """Give each wafer's key, time and group."""
    key = pl.concat_str("lot", "wafer", separator=_SEPARATOR)
    values = [pl.lit(wafers.column(name)).fill_null("") for name in context]
    group = pl.concat_str(values, separator=_SEPARATOR) if values else pl.lit("")
    return wafers.ids.select(key=key, time="time", group=group)


@dataclass(frozen=True)
class EarlierInputs:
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
            scaled = target.scaled(target.without_wild(target.read(wafers)), levels)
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
        shape = (len(self.measurements), len(groupings), len(HALF_LIVES) + 1)
        features = np.zeros((len(wafers), *shape), dtype=np.float32)
        for i, name in enumerate(self.measurements):
            level = pl.col(f"level_{name}").clip(-_FURTHEST, _FURTHEST)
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
            for i, half_life in enumerate(HALF_LIVES)
        }
        running = measured.with_columns(**means)
        latest = cutoffs.join_asof(
            running, left_on="cutoff", right_on="time", by="group", check_sortedness=False
        )
        age = (latest["cutoff"] - latest["time"]).dt.total_seconds().to_numpy() / self.fade_seconds
        faded = latest.select(list(means)).to_numpy() * np.exp(-age)[:, None]
        freshness = np.exp(-8 * np.sqrt(age))
        return np.nan_to_num(np.column_stack([soft_clip(faded), freshness]))
