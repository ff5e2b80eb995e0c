"""A line that trains in a second or two: ten wafers a lot, twenty lots a day, two tools and two gauges."""

import json
from datetime import datetime, timedelta

import numpy as np
import polars as pl

import hcm_monitor

START = datetime(2026, 1, 1)
NOISE = 0.2
PAST = range(5)  # the days of training
DAY = (pl.col("time") - START).dt.total_days()
PROFILE = {
    "columns": {"lot": "lot", "wafer": "wafer", "time": "time", "context": ["tool"], "gauge": "gauge"},
    "inputs": ["a", "b", "c"],
    "measurements": {"y": {"columns": ["y"], "unit": "µm", "spec": {"lower": -20, "upper": 20}}},
    "training": {"steps": 300, "width": 32},
}


def on(day):
    return START + timedelta(days=day)


def days(numbers, effect_of_b=0.5):
    """Every wafer is measured."""
    return pl.concat(_day(number, effect_of_b) for number in numbers)


def _day(number, effect_of_b):
    rng = np.random.default_rng(number)
    wafer = 200 * number + np.arange(200)
    lot = wafer // 10
    a, b, c, noise = rng.normal(size=(4, 200))
    return pl.DataFrame(
        {
            "lot": [f"L{each:04}" for each in lot],
            "wafer": wafer % 10,
            "time": np.datetime64(START, "us") + wafer * np.timedelta64(432, "s"),
            "tool": np.array(["T1", "T2"])[lot % 2],
            "gauge": np.array(["G1", "G2"])[lot // 2 % 2],
            **{"a": a, "b": b, "c": c},
            "y": a + effect_of_b * b + 0.5 * (lot % 2) + NOISE * noise,
        }
    )


def changed_days(numbers):
    return days(numbers, effect_of_b=-0.5)


def trained(logs, folder, **options):
    hcm_monitor.train(logs, profile=PROFILE, model=folder, **options)
    return folder


def score(root, logs):
    """One night with a history. Half of each lot is measured."""
    logs = logs.with_columns(pl.when(pl.col("wafer") < 5).then("y").alias("y"))
    folders = {name: root / name for name in ("model", "history")}
    return hcm_monitor.score(logs, out=root / "run", overwrite=True, report=False, **folders)


def error_of(model, logs, out):
    """With no measurement to help."""
    run = hcm_monitor.score(logs.drop("y"), model=model, out=out, overwrite=True, report=False)
    both = run.wafers().join(logs.cast({"wafer": pl.String}), ["lot", "wafer"])
    return (both["pred_y"] - both["y"]).pow(2).mean() ** 0.5


def stored(folder, name):
    return json.loads((folder / name).read_bytes())


def id_of(model):
    return stored(model, "model.json")["weights_hash"][:12]
