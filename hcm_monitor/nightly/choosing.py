"""Which wafers are most worth measuring."""

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration, spec_limits
from hcm_monitor.table import columns

RANDOM_SHARE = 0.25
_NEXT_IN_LOT = 0.93  # each further wafer of a lot is worth this much of the one before
CANDIDATE = ["lot", "wafer", "priority", "why"]


def priorities(table: pl.DataFrame, calibration: Calibration) -> list[pl.Series]:
    """How near each wafer is to a flag, where 1 is at it, and the reason that is nearest."""
    profile = calibration.profile
    odd = table["reasons"].list.contains("unfamiliar").to_numpy()
    # Novelty varies little among healthy wafers, so only values close to its limit count.
    novelty = np.maximum((table["novelty"].to_numpy() / calibration.novelty_limit) ** 3, 1.5 * odd)
    nearness = {"novelty": novelty.clip(max=1.5)}
    for name, measurement in profile.measurements.items():
        nearness[f"uncertainty:{name}"] = (table[f"u_{name}"] / table[f"threshold_{name}"]).to_numpy()
        if measurement.spec:
            pred, upper = (columns.matrix(table, kind, profile.targets(name)) for kind in ("pred", "upper"))
            low, high = spec_limits(table, profile, name)
            room, half = np.fmin(pred - low, high - pred), upper - pred + 1e-30
            nearness[f"spec_risk:{name}"] = np.nan_to_num(half / np.maximum(room, half / 3)).max(1)
    nearness["bad_data"] = table["reasons"].list.contains("bad_data").to_numpy().astype(float)
    values = np.nan_to_num(np.column_stack(list(nearness.values())))
    return [pl.Series("priority", values.max(1)), pl.Series("why", list(nearness)).gather(values.argmax(1))]


def shortlist(candidates: pl.DataFrame, capacity: int) -> pl.DataFrame:
    """Of some whole lots, the wafers that `choose` could pick."""
    place = pl.col("priority").rank("ordinal", descending=True).over("lot") - 1
    ranked = candidates.select(
        *CANDIDATE,
        worth=pl.col("priority") * _NEXT_IN_LOT**place,
        draw=pl.concat_str("lot", "wafer", separator="/").hash(),
    )
    return ranked.filter(
        (pl.col("worth").rank("min", descending=True) <= capacity) | (pl.col("draw").rank("min") <= capacity)
    )


def choose(shortlisted: pl.DataFrame, candidates: int, capacity: int) -> pl.DataFrame:
    """The best by worth, then a random share of the rest; `chance` is that of being chosen."""
    drawn = max(round(RANDOM_SHARE * capacity), 1) if 1 < capacity < candidates else 0
    ranked = shortlisted.sort("worth", "lot", "wafer", descending=[True, False, False])
    best, rest = ranked.head(capacity - drawn), ranked.slice(capacity - drawn)
    lucky = rest.sort("draw").head(drawn).with_columns(why=pl.lit("random"))
    chosen = [
        best.with_columns(random=False, chance=1.0),
        lucky.with_columns(random=True, chance=pl.lit(drawn / max(candidates - best.height, 1), pl.Float64)),
    ]
    return (
        pl.concat(chosen)
        .with_row_index("rank", 1)
        .select("lot", "wafer", "rank", pl.col("why").alias("reason"), "random", "chance")
    )
