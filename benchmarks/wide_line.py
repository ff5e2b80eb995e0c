"""A simulated line with 100 inputs and 17 sites, and the timing of commands on it."""

import os
import subprocess
import sys
import time
from datetime import datetime

import numpy as np
import polars as pl

INPUTS, SITES = [f"s{i:03}" for i in range(100)], [f"thk_{i:02}" for i in range(17)]
PROFILE = {
    "columns": {"lot": "lot", "wafer": "wafer", "time": "time", "context": ["tool"]},
    "inputs": INPUTS,
    "measurements": {"thickness": {"columns": SITES, "unit": "µm", "spec": {"lower": 769, "upper": 781}}},
}
COMMAND = [sys.executable, "-m", "hcm_monitor"]


def wide_line(wafers, first=0, measured=1.0):
    """Correlated sensors, a dozen of which shape the wafer; one sets the noise."""
    line, rng = np.random.default_rng(0), np.random.default_rng(first + 1)
    row = first + np.arange(wafers)
    lot = row // 25
    factors = rng.normal(size=(wafers, 20)) + rng.normal(size=(wafers // 25 + 1, 20))[lot - lot[0]]
    x = factors @ line.normal(size=(20, 100)) / 9 + 0.7 * rng.normal(size=(wafers, 100))
    drives = x[:, :12] @ line.normal(size=(12, 4)) / 3
    modes = np.column_stack(
        [drives[:, 0], np.tanh(2 * drives[:, 1]), 0.5 * drives[:, 2] * drives[:, 3], 0.2 * (lot % 4)]
    )
    y = (
        775
        + modes @ line.normal(size=(4, 17)) / 3
        + 0.12 * np.exp(0.35 * x[:, 20:21]) * rng.normal(size=(wafers, 17))
    )
    y[rng.random(wafers) >= measured] = np.nan
    ids = pl.DataFrame({"row": row}).select(
        lot=pl.format("L{}", pl.col("row") // 25),
        wafer=(pl.col("row") % 25 + 1).cast(pl.String),
        time=datetime(2026, 1, 1) + pl.duration(seconds=17 * pl.col("row")),
        tool=pl.format("T{}", pl.col("row") // 25 % 4),
    )
    return ids.hstack(pl.DataFrame(np.hstack([x, y]).round(4), INPUTS + SITES, nan_to_null=True))


def write_line(folder, wafers, first, measured):
    folder.mkdir()
    for start in range(0, wafers, 25_000):
        wide_line(min(25_000, wafers - start), first + start, measured).write_parquet(
            folder / f"{start:08}.parquet"
        )
    return folder


def best_of(repeats, work):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def run(*words):
    subprocess.run([str(word) for word in words], check=True, capture_output=True)


def measure(*words):
    """Seconds and peak MB of a command. A small parent starts it, since a child inherits the peak."""
    code = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
    code += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    start = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", code, *map(os.fspath, words)])
    return time.perf_counter() - start, int(peak) / 1024
