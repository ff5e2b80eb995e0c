"""A new model takes over the recent wafers, so that the tracker and health lose no night.

What was issued stays on record. The network's own scores, which they work from, become the new one's.
"""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from hcm_monitor.history.ledger import PREDICTION_IDS
from hcm_monitor.history.runs import History
from hcm_monitor.logs import KEY, Wafers
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.nightly.issuing import Issuer
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import MARKS, NETWORK, REGION, STATE, each_measurement, measured_series

Recall = Callable[[pl.DataFrame], Wafers]  # from ids
_MOST_WAFERS = 50_000
_PASS = [*KEY, "time"]
_PREDICTION = [*_PASS, "run"]


def _network_columns(profile: Profile) -> list[str]:
    names = [REGION, MARKS, STATE]
    for columns in each_measurement(profile):
        names += [columns.raw_u, columns.raw_sigma, columns.level, *columns.raw_pred]
    return names


def rescore(history: History, recall: Recall, saved: SavedModel, uninformed: Issuer) -> pl.DataFrame:
    """The rows of rescored.parquet."""
    profile = uninformed.calibration.profile
    scored = history.recent("predictions", pl.Schema({**PREDICTION_IDS, "novelty": pl.Float64()}))
    scored = scored.drop_nulls("novelty").unique(_PASS, keep="last", maintain_order=True)
    is_outdated = pl.col("time") < saved.training.speaks_from
    ids = scored.filter(~is_outdated.fill_null(False)).tail(_MOST_WAFERS).select(_PREDICTION).collect()
    wafers = recall(ids)
    table = uninformed.issue(wafers).table.with_columns(measured_series(wafers, profile))
    table = ids.join(table.drop_nulls("novelty"), _PASS, nulls_equal=True)
    table = _as_unseen(table, saved).select(*_PREDICTION, *_network_columns(profile))
    return table.with_columns(pl.lit(saved.id).alias(NETWORK))


def _as_unseen(table: pl.DataFrame, saved: SavedModel) -> pl.DataFrame:
    """A result that it learned would flatter it, so that wafer gets the scores of the fit without its fold.

    One that it learned with another value is of a state that the line has left, and is dropped.
    """
    unseen = saved.learned_results().unique(_PASS)
    unseen = table.select(_PASS).join(unseen, _PASS, how="left", nulls_equal=True, maintain_order="left")
    differs = []
    for columns in each_measurement(saved.model.profile):
        ours = [columns.raw_u, columns.raw_sigma, *columns.raw_pred]
        for raw, name in zip(ours, [columns.u, columns.sigma, *columns.pred], strict=True):
            table = table.with_columns(pl.coalesce(unseen[name].cast(table[raw].dtype), raw).alias(raw))
        differs += [(table[site] != unseen[site]).fill_null(False) for site in columns.measured]
    return table.filter(~pl.any_horizontal(differs))


@dataclass(frozen=True)
class Rescored:
    """What a history has of one model's taking over."""

    model_id: str
    rows: pl.DataFrame

    @classmethod
    def of(cls, history: History, model_id: str, predictions: pl.Schema, profile: Profile) -> "Rescored":
        schema = {name: predictions[name] for name in (*_PREDICTION, *_network_columns(profile))}
        rows = history.recent("rescored", pl.Schema(schema | {NETWORK: pl.String()}))
        rows = rows.filter(pl.col(NETWORK) == model_id).unique(_PREDICTION, keep="last")
        return cls(model_id, rows.collect())

    def over(self, predictions: pl.LazyFrame) -> pl.LazyFrame:
        """Adds NETWORK, and gives this model's own scores to the rows that it has taken over."""
        predictions = predictions.with_columns(pl.col("model").alias(NETWORK))
        if self.rows.is_empty():
            return predictions
        both = predictions.join(
            self.rows.lazy(), _PREDICTION, how="left", nulls_equal=True, maintain_order="left", suffix=" anew"
        )
        names = [name for name in self.rows.columns if name not in _PREDICTION]
        is_taken_over = pl.col(f"{NETWORK} anew").is_not_null()
        taken = [pl.when(is_taken_over).then(f"{name} anew").otherwise(name).alias(name) for name in names]
        return both.with_columns(taken).drop(f"{name} anew" for name in names)
