"""Full scans, all simulated: the time and memory that reading takes, and how often intervals cover a figure.

python benchmarks/scans.py speed [--scans 500] [--keep DIR]
python benchmarks/scans.py coverage [--seeds 3]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from cores import every_trial
from tables import markdown

import hcm_monitor

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulated_fab import batch_line, scans

PROFILE = {
    "columns": {"lot": "lot", "wafer": "wafer"},
    "inputs": ["pressure"],
    "maps": {"thk": scans.MAP},
    "measurements": scans.measurements(),
}
LOT = 25
# Each side runs in a process of its own, and prints its seconds after the imports and its peak memory.
TIMED = """
import json, re, sys, time, polars as pl
from hcm_monitor import validate
side, folder, suffix, profile = sys.argv[1:]
start = time.perf_counter()
scan = (pl.scan_csv if suffix == "csv" else pl.scan_parquet)(f"{folder}/scans/*")
if side == "polars":
    scan.collect()
elif side == "streaming":
    scan.group_by("lot", "wafer").mean().collect(engine="streaming")
else:
    found = validate(f"{folder}/logs.parquet", json.loads(profile), metrology=f"{folder}/scans")
    assert found.measured["sfqr"].wafers == found.wafers
print(time.perf_counter() - start)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1e6)
"""


def write_scans(folder, count, pitch, per_file, suffix):
    if (folder / "logs.parquet").exists():
        return
    (folder / "scans").mkdir(parents=True)
    rng = np.random.default_rng(0)
    ids = [(f"L{number // LOT:03}", f"W{number % LOT:02}") for number in range(count)]
    for start in range(0, count, per_file):
        table = pl.concat(scans.scan(*each, rng, pitch) for each in ids[start : start + per_file])
        table = table.with_columns(pl.col("X", "Y").round(3), pl.col("thickness_um").round(5))
        path = folder / "scans" / f"{start:04}.{suffix}"
        table.write_csv(path) if suffix == "csv" else table.write_parquet(path)
    logs = pl.DataFrame(ids, ["lot", "wafer"], orient="row").with_columns(pressure=rng.normal(size=count))
    logs.write_parquet(folder / "logs.parquet")


def timed(side, folder, suffix):
    words = [sys.executable, "-c", TIMED, side, str(folder), suffix, json.dumps(PROFILE)]
    return [float(each) for each in subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout.split()]


def speed(root, count):
    cases = {
        "Parquet, a file a lot": (count, 1, LOT, "parquet"),
        "Parquet, a file a wafer": (count, 1, 1, "parquet"),
        "CSV, a file a wafer": (count, 1, 1, "csv"),
        "Parquet, a tenth of the scans": (count // 10, 1, LOT, "parquet"),
        "Those with ten times the points": (count // 10, 0.1**0.5, LOT, "parquet"),
    }
    for name, case in cases.items():
        folder = root / "-".join(map(str, case))
        write_scans(folder, *case)
        turns = [
            [timed(side, folder, case[-1]) for side in ("ours", "polars", "streaming")] for _ in range(3)
        ]
        (seconds, memory), (whole, _), (streaming, _) = np.min(turns, axis=0)
        yield {
            "case": name,
            "seconds": seconds,
            "÷ polars": seconds / whole,
            "÷ streaming": seconds / streaming,
            "GB": memory,
        }


def covered(root, seed):
    """Train on 120 lots and predict the next 300 with none of their results."""
    model = root / f"model{seed}"
    past = batch_line.simulate(range(120), seed, measured=0.4)
    hcm_monitor.train(past.logs, profile=batch_line.profile(), metrology=past.points, model=model)
    later = batch_line.simulate(range(120, 420), seed, measured=0.2)
    predictor = hcm_monitor.load(model)
    predicted = predictor.predict(later.logs)
    measured = predictor.predict(later.logs, metrology=later.points)
    shares = {}
    for name in scans.measurements():
        sites = predictor.profile.targets(name)
        y = measured.select(f"measured_{site}" for site in sites).to_numpy()
        lower, upper = (
            predicted[[f"{end}_{site}" for site in sites]].to_numpy() for end in ("lower", "upper")
        )
        shares[name] = 100 * np.mean(((lower <= y) & (y <= upper))[~np.isnan(y)])
    return shares


def coverage(root, seeds):
    for shares in pl.DataFrame(every_trial(covered, [root], range(seeds))):
        yield {"figure": shares.name, "covered %": shares.mean(), "least": shares.min(), "most": shares.max()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "coverage"])
    parser.add_argument("--scans", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = options.keep or Path(temporary)
        rows = speed(root, options.scans) if options.what == "speed" else coverage(root, options.seeds)
        print(markdown(pl.DataFrame(list(rows))))
