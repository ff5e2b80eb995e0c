"""What an engineer would build in our place, replayed on a stream. Everything is of the sites' mean."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

REFITS = 8
EWMA_WEIGHTS = (0.1, 0.3, 0.6)  # of the newest measurement; each is a peer, so hindsight picks the best


@dataclass(frozen=True)
class Stream:
    """In time order. `night` is -1 for the rows of training, and then counts the days."""

    rows: pl.DataFrame
    targets: list[str]
    night: np.ndarray
    is_measured: np.ndarray

    @classmethod
    def read(cls, path, seed):
        rows = pl.read_parquet(path).sort("time")
        day = rows["time"].dt.date().rank("dense").to_numpy().astype(int)
        night = (day - day[int(0.6 * rows.height)]).clip(-1)
        is_drawn = np.random.default_rng(seed).random(rows.height) < 0.2
        return cls(rows, [name for name in rows.columns if name[0] == "y"], night, is_drawn | (night < 0))

    @property
    def y(self):
        """NaN where a site is missing, since the mean of the others would be of another level."""
        return self.rows.select(self.targets).to_numpy().mean(1)

    @property
    def context(self):
        return self.rows.get_column("context", default=pl.repeat("", self.rows.height, eager=True)).to_numpy()

    @property
    def is_judged(self):
        return ~self.is_measured & ~np.isnan(self.y)

    def known(self, night, delay):
        return self.is_measured & ~np.isnan(self.y) & (self.night <= max(night - delay, -1))


def fitted(stream, known):
    """Extra trees and ridge: their mean for every row, and the trees' spread. Known rows are out of bag."""
    inputs = stream.rows.select("^x_.*$").cast(pl.Float64).to_numpy()
    x = np.column_stack([inputs, stream.context[:, None] == np.unique(stream.context)])
    scaling = make_pipeline(SimpleImputer(strategy="median"), StandardScaler()).fit(x[known])
    x = scaling.transform(x).clip(-5, 5)
    y = stream.y[known]
    trees = ExtraTreesRegressor(100, min_samples_leaf=2, max_features=0.5, bootstrap=True, oob_score=True)
    trees.set_params(random_state=0).fit(x[known], y)
    each = np.array([tree.predict(x) for tree in trees.estimators_])
    by_trees = each.mean(0)
    by_trees[known] = trees.oob_prediction_
    by_ridge = RidgeCV(np.logspace(-1, 4, 11)).fit(x[known], y).predict(x)
    return (by_trees + by_ridge) / 2, each.std(0)


def corrections(time, residual, at):
    """By name, what each simple rule makes of one context's residuals at the times `at`."""
    found = {"interpolation": np.interp(at, time, residual)}
    latest = (np.searchsorted(time, at) - 1).clip(0)
    for weight in EWMA_WEIGHTS:
        found[f"EWMA {weight}"] = pl.Series(residual).ewm_mean(alpha=weight, adjust=False).to_numpy()[latest]
    return found


def replay_peers(stream, delay):
    """By name, each peer's first prediction of every row, and its u. A peer without one has a constant."""
    count = stream.rows.height
    time = stream.rows["time"].dt.epoch("s").to_numpy()
    y, context = stream.y, stream.context
    nights = stream.night.max() + 1
    frozen = fitted(stream, stream.known(-1, 0))
    models = {"no model": (np.zeros(count), np.ones(count)), "frozen": frozen, "refitted": frozen}
    peers = {}
    for night in range(nights):
        known = stream.known(night, delay)
        if night in np.arange(1, REFITS + 1) * nights // (REFITS + 1):
            models["refitted"] = fitted(stream, known)
        for value in np.unique(context[stream.night == night]):
            rows = (stream.night == night) & (context == value)
            own = known & (context == value)
            for model, (prediction, spread) in models.items():
                rules = {"alone": 0} | corrections(time[own], (y - prediction)[own], time[rows])
                for rule, correction in rules.items():
                    issued = peers.setdefault(f"{model}, {rule}", np.full((2, count), np.nan))
                    issued[:, rows] = prediction[rows] + correction, spread[rows]
    return peers
