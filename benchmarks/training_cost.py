"""What training costs on one thread, as a ratio to seven LightGBM fits of 500 trees in the same run.

OMP_NUM_THREADS=1 python benchmarks/training_cost.py --data DIR
"""

import argparse
import tempfile
import time
from pathlib import Path

import lightgbm
import numpy as np
import polars as pl
import sets
from tables import markdown

import hcm_monitor
import hcm_monitor.training.job  # so that importing torch is not timed

CMP_WAFERS = 1500
FEW_WAFERS = 300


def cpu_seconds(work, *arguments):
    start = time.process_time()
    result = work(*arguments)
    return time.process_time() - start, result


def seven_lightgbm_fits(split):
    x, y, _, _ = sets.matrices(split)
    for seed in range(7):
        lightgbm.LGBMRegressor(n_estimators=500, n_jobs=1, verbose=-1, random_state=seed).fit(x, y[:, 0])


def train(table, profile):
    with tempfile.TemporaryDirectory() as folder:
        return hcm_monitor.train(table, profile=profile, model=Path(folder, "model")).quality["y"]


def demo():
    with tempfile.TemporaryDirectory() as folder:
        return hcm_monitor.demo(Path(folder, "demo")).train.quality["thickness"]


def wide(inputs, sites):
    """Simulated: three inputs move three spatial modes, under noise of 0.3 at each site."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(FEW_WAFERS, inputs))
    modes = np.cos(np.outer(np.arange(3), np.linspace(0, np.pi, sites)))
    y = np.column_stack([x[:, 0], np.tanh(2 * x[:, 1]), 0.5 * x[:, 2]]) @ modes
    y += 0.3 * rng.normal(size=y.shape)
    names = [f"x_{i}" for i in range(inputs)] + [f"y_{i}" for i in range(sites)]
    number = pl.int_range(FEW_WAFERS)
    table = pl.DataFrame(np.hstack([x, y]), names, orient="row").with_columns(lot=number // 10, wafer=number)
    columns = {"lot": "lot", "wafer": "wafer"}
    return table, {"columns": columns, "inputs": ["x_*"], "measurements": {"y": {"columns": ["y_*"]}}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    [split] = sets.load("cmp-forward", parser.parse_args().data, seed=0)
    split = sets.Split(**vars(split) | {"train": split.train.head(CMP_WAFERS)})
    timed = split.profile()
    timed["columns"]["time"] = "start_time"
    jobs = {
        "1,500 CMP wafers": (train, split.train, split.profile()),
        "The same with their times": (train, split.train, timed),
        "2,000 inputs on 300 wafers": (train, *wide(2000, 1)),
        "3,000 sites on 300 wafers": (train, *wide(20, 3000)),
        "`demo`": (demo,),
    }
    peer, _ = cpu_seconds(seven_lightgbm_fits, split)
    rows = []
    for name, job in jobs.items():
        seconds, quality = cpu_seconds(*job)
        errors = {"error": quality.error, "baseline": quality.baseline_error}
        rows.append({"job": name, "CPU seconds": seconds, "÷ LightGBM": seconds / peer, **errors})
    print(f"Seven LightGBM fits: {peer:.1f} s\n\n{markdown(pl.DataFrame(rows))}")


if __name__ == "__main__":
    main()
