"""Earlier measurements in the same context, as inputs."""

import math
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl

from hcm_monitor.logs.wafers import Wafers
from hcm_monitor.method import Floats
from hcm_monitor.method.metrics import site_mean
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.network import soft_clip
from hcm_monitor.model.targets import Target

HALF_LIVES = (0.5, 2, 6, 20)  # in measurements
TAIL = 5000  # measurements that a model stores


def context_key(wafers: Wafers, context: list[str]) -> pl.Series:
    parts = [wafers.column(name).fill_null("").alias(str(i)) for i, name in enumerate(context)]
    if not parts:
        return pl.repeat("", len(wafers), eager=True).alias("group")
    return pl.DataFrame(parts).select(pl.concat_str(pl.all(), separator="\x1f").alias("group")).to_series()


def _placed(wafers: Wafers, context: list[str]) -> pl.DataFrame:
    key = pl.concat_str("lot", "wafer", separator="\x1f").alias("key")
    return wafers.ids.select(key, "time").with_columns(context_key(wafers, context))


def record_of(wafers: Wafers, encoder: Encoder, targets: dict[str, Target]) -> pl.DataFrame:
    """One row per measured wafer: key, time, group, and each measurement's departure from usual."""
    levels = encoder.levels(wafers)
    departures = [
        pl.Series(f"level_{name}", site_mean(t.scaled(t.tame(t.read(wafers)), levels)), nan_to_null=True)
        for name, t in targets.items()
    ]
    measured = pl.any_horizontal(s.is_not_null() for s in departures)
    return (
        _placed(wafers, list(encoder.context))
        .with_columns(departures)
        .filter(measured & pl.col("time").is_not_null())
    )


def merge_records(records: list[pl.DataFrame]) -> pl.DataFrame:
    """A later record replaces an earlier one of the same wafer."""
    return pl.concat(records).unique("key", keep="last").sort("time", "key")


@dataclass(frozen=True)
class Earlier:
    measurements: list[str]
    delay_seconds: float
    fade_seconds: float  # a measurement this old counts for 1/e, so a stale record says nothing

    def features(self, wafers: Wafers, context: list[str], record: pl.DataFrame) -> Floats:
        """Only measurements of other wafers, made strictly before this one's time less the delay."""
        own = record.select("key", own="time")
        cutoff = pl.min_horizontal("time", "own") - timedelta(seconds=self.delay_seconds, microseconds=1)
        asked = (
            _placed(wafers, context).join(own, on="key", how="left", maintain_order="left").with_row_index()
        )
        asked = asked.drop_nulls("time").select("index", "group", cutoff=cutoff).sort("cutoff")
        features = np.zeros((len(wafers), len(self.measurements), 2, len(HALF_LIVES) + 1), dtype=np.float32)
        for i, name in enumerate(self.measurements):
            known = record.select("time", "group", level=pl.col(f"level_{name}").clip(-4, 4)).drop_nulls()
            features[asked["index"].to_numpy(), i, 0] = self._means(asked, known)
            pooled = pl.lit("").alias("group")
            features[asked["index"].to_numpy(), i, 1] = self._means(
                asked.with_columns(pooled), known.with_columns(pooled)
            )
        features = features[:, :, : 2 if context else 1]
        return features.reshape(len(wafers), math.prod(features.shape[1:]))

    def _means(self, asked: pl.DataFrame, known: pl.DataFrame) -> Floats:
        means = {
            f"mean{i}": pl.col("level").ewm_mean(half_life=h).over("group") for i, h in enumerate(HALF_LIVES)
        }
        found = asked.join_asof(
            known.with_columns(**means), left_on="cutoff", right_on="time", by="group", check_sortedness=False
        )
        age = (found["cutoff"] - found["time"]).dt.total_seconds().to_numpy() / self.fade_seconds
        fresh = np.exp(-age)[:, None]
        return np.nan_to_num(
            np.hstack(
                [soft_clip(found.select(list(means)).to_numpy() * fresh), np.exp(-8 * np.sqrt(age))[:, None]]
            )
        )
