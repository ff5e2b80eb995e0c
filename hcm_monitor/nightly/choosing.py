"""Which wafers are most worth measuring."""

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.logs import KEY
from hcm_monitor.method import Floats
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import columns_of
from hcm_monitor.table.reasons import Reason
from hcm_monitor.table.views import MeasurementView

RANDOM = "random"
RANDOM_SHARE = 0.25
_NEXT_IN_LOT = 0.93  # each further wafer of a lot is worth this much of the one before
_MOST_FOR_NOVELTY = 1.5
_MOST_FOR_SPEC = 3
_CANDIDATE_COLUMNS = [*KEY, "priority", "why"]

# Why a wafer is on the list, as measure_next.csv has it and in words. {} is the measurement.
_WHY = {
    "novelty": "unusual inputs",
    "uncertainty": "high u(x) for {}",
    "spec_risk": "{} closest to a spec limit",
    "bad_data": "could not be scored",
    RANDOM: "random check of the model",
}


def why_in_words(why: str) -> str:
    code, _, measurement = why.partition(":")
    return _WHY[code].format(measurement) if code in _WHY else code


def priorities(table: pl.DataFrame, calibration: Calibration) -> list[pl.Series]:
    """How near each wafer is to a flag, where 1 is at it, and `why`: the flag that is nearest."""
    unfamiliar = table["reasons"].list.contains(Reason.UNFAMILIAR.label()).to_numpy()
    unscored = table["reasons"].list.contains(Reason.BAD_DATA.label()).to_numpy()
    # Novelty varies little among healthy wafers, so only values close to its limit count.
    novelty = (table["novelty"].to_numpy() / calibration.novelty_limit) ** 3
    nearness = {"novelty": np.where(unfamiliar, _MOST_FOR_NOVELTY, novelty.clip(max=_MOST_FOR_NOVELTY))}
    for name in calibration.profile.measurements:
        view = MeasurementView(table, calibration.profile, name)
        nearness[f"uncertainty:{name}"] = view.u / view.threshold
        if view.settings.spec:
            nearness[f"spec_risk:{name}"] = _nearness_to_spec(view)
    nearness["bad_data"] = unscored.astype(float)
    values = np.nan_to_num(np.column_stack(list(nearness.values())))
    return [pl.Series("priority", values.max(1)), pl.Series("why", list(nearness)).gather(values.argmax(1))]


def _nearness_to_spec(view: MeasurementView) -> Floats:
    """The interval's half-width over the room left to the limit, at the worst site."""
    room = -view.past_spec(view.predicted)
    half_width = view.half_width + 1e-30
    by_site = half_width / np.maximum(room, half_width / _MOST_FOR_SPEC)
    return np.asarray(np.nan_to_num(by_site).max(1))


def candidates(wafers: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """The wafers that lack some measurement which a gauge can give."""
    gauged = [name for name, measurement in profile.measurements.items() if measurement.columns]
    lacks_one = pl.any_horizontal(~columns_of(profile, name).is_measured for name in gauged)
    return wafers.filter(lacks_one).select(_CANDIDATE_COLUMNS).unique(KEY, keep="first", maintain_order=True)


def shortlist(wafers: pl.DataFrame, capacity: int) -> pl.DataFrame:
    """Of the candidates of some whole lots, those that `choose` could pick."""
    place_in_lot = pl.col("priority").rank("ordinal", descending=True).over("lot") - 1
    ranked = wafers.select(
        *_CANDIDATE_COLUMNS,
        worth=pl.col("priority") * _NEXT_IN_LOT**place_in_lot,
        draw=pl.concat_str(KEY, separator="/").hash(),
    )
    could_be_best = pl.col("worth").rank("min", descending=True) <= capacity
    could_be_drawn = pl.col("draw").rank("min") <= capacity
    return ranked.filter(could_be_best | could_be_drawn)


def choose(shortlisted: pl.DataFrame, candidate_count: int, capacity: int) -> pl.DataFrame:
    """The best by worth, then a random share of the rest; `chance` is that of being chosen."""
    draws = 0
    if 1 < capacity < candidate_count:
        draws = max(round(RANDOM_SHARE * capacity), 1)
    ranked = shortlisted.sort("worth", *KEY, descending=[True, False, False])
    best = ranked.head(capacity - draws).with_columns(random=False, chance=1.0)
    chance = draws / max(candidate_count - best.height, 1)
    drawn = ranked.slice(capacity - draws).sort("draw").head(draws)
    drawn = drawn.with_columns(why=pl.lit(RANDOM), random=True, chance=pl.lit(chance, pl.Float64))
    chosen = pl.concat([best, drawn]).with_row_index("rank", offset=1)
    return chosen.select(*KEY, "rank", pl.col("why").alias("reason"), "random", "chance")
