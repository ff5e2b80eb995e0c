"""The benchmark's data sets, each as a training table, a test table and a profile."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.sample.line import SITE_NAMES, simulate

NAMES = ["sample", "cmp-official", "cmp-forward", "bosch", "concrete", "energy", "kin8nm", "power"]


@dataclass(frozen=True)
class Split:
    train: pl.DataFrame
    test: pl.DataFrame
    lot: str
    inputs: list[str]
    targets: list[str]
    context: tuple[str, ...] = ()

    def profile(self, **measurement):
        """No time column: the tracker then has nothing to follow, so every method sees the same data."""
        return {
            "columns": {"lot": self.lot, "wafer": "row", "context": list(self.context)},
            "inputs": self.inputs,
            "measurements": {"y": {"columns": self.targets, **measurement}},
        }


def _split(table, is_test, lot, inputs, targets, context=()):
    table = table.with_row_index("row")
    return Split(table.filter(~is_test), table.filter(is_test), lot or "row", inputs, targets, context)


def _sample(seed):
    logs = simulate(320, seed, measured=1).logs.drop_nulls(SITE_NAMES)
    inputs = [c for c in logs.columns if c.startswith(("dsp_", "incoming_"))]
    logs = logs.with_columns(pl.col(inputs).replace(-999, None))
    return _split(logs, logs["lot_id"] > "L00200", "lot_id", inputs, SITE_NAMES, ("tool", "product"))


def _cmp(data, forward):
    """The four wild labels are left out for every method."""
    train, test = (pl.read_parquet(data / f"phm2016_cmp/wafers_{part}.parquet") for part in ("train", "test"))
    inputs = train.columns[train.columns.index("duration_s") : -1]
    table = pl.concat([train.with_columns(held=False), test.with_columns(held=True)])
    table = table.filter(pl.col("AVG_REMOVAL_RATE") < 1000).sort("start_time")
    is_test = table["period"] > table["period"][int(0.7 * len(table))] if forward else table["held"]
    return _split(table, is_test, "period", inputs, ["AVG_REMOVAL_RATE"], ("STAGE", "chamber_group"))


def _bosch(data, seed):
    """Five splits that each hold two of the ten lots out."""
    table = pl.read_parquet(data / "bosch_etch/wafers.parquet")
    targets = [c for c in table.columns if c.startswith("si_etch_")]
    inputs = ["wafer_number", *table.columns[5 : table.columns.index(targets[0])]]
    lots = np.random.default_rng(seed).permutation(table["lot_number"].unique().sort().to_numpy())
    held = [table["lot_number"].is_in(pair.tolist()) for pair in np.array_split(lots, 5)]
    return [_split(table, is_test, "lot_number", inputs, targets) for is_test in held]


def _table(data, name, seed):
    table = pl.read_parquet(data / f"tables/{name}.parquet")
    last = -2 if name == "energy" else -1
    is_test = pl.Series(np.random.default_rng(seed).permutation(len(table)) < len(table) // 5)
    return _split(table, is_test, None, table.columns[:last], table.columns[last:])


def load(name: str, data: Path, seed: int) -> list[Split]:
    """The splits of one set; figures are taken over their test rows together."""
    if name == "sample":
        return [_sample(seed)]
    if name.startswith("cmp"):
        return [_cmp(data, forward=name == "cmp-forward")]
    return _bosch(data, seed) if name == "bosch" else [_table(data, name, seed)]


def matrices(split: Split):
    """(x, y, lot, x_test) for the peers: gaps take the training median, contexts are one-hot."""
    both = pl.concat([split.train, split.test])
    x = both.select(split.inputs).cast(pl.Float64).to_numpy().copy()
    n = len(split.train)
    x = np.where(np.isnan(x), np.nanmedian(x[:n], axis=0), x)
    if split.context:
        x = np.hstack([x, both.select(split.context).to_dummies().to_numpy()])
    lot = np.unique(split.train[split.lot].to_numpy(), return_inverse=True)[1]
    return x[:n], split.train.select(split.targets).to_numpy(), lot, x[n:]
