"""Whole commands beside the least that they could cost, in CPU time, on 100 inputs and 17 sites.

python benchmarks/floor.py [large] [sites] [files] [recorded] [predict] [--keep DIR]

The two sides of a ratio take turns, and each figure is the least of several. Models in --keep are used again.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from tables import markdown
from wide_line import COMMAND, PROFILE, SITES, wide_line, write_line

import hcm_monitor
from hcm_monitor.sample import line as sample

LATER = 10**6  # the number of the first wafer to score
# With the same libraries' fastest defaults. Fetching what it writes is left out.
READ_AND_WRITE = """
import sys, time, pathlib, polars as pl
logs, run, out = map(pathlib.Path, sys.argv[1:])
pl.read_parquet(logs)
for path in [*run.glob("*.parquet"), *run.glob("*.csv")]:
    start = time.process_time()
    if path.suffix == ".parquet":
        table = pl.read_parquet(path)
    else:
        table = pl.read_csv(path, infer_schema_length=None, null_values="").cast({pl.Float64: pl.Float32})
    print(time.process_time() - start)
    table.write_parquet(out / path.name) if path.suffix == ".parquet" else table.write_csv(out / path.name)
"""


def command_seconds(*words):
    """Less the seconds that the command prints, one on a line, if it is the floor."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([str(word) for word in words], check=True, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    left_out = sum(map(float, done.stdout.split())) if READ_AND_WRITE in words else 0
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime - left_out


def call_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def ratio(name, ours, floor, repeats=3):
    first, second = np.min([(ours(), floor()) for _ in range(repeats)], axis=0)
    return {"case": name, "seconds": first, "against": second, "ratio": first / second}


def score(root, logs, *options):
    words = ["score", logs, "--model", root / "model", "--out", root / "run", "--overwrite", *options]
    return command_seconds(*COMMAND, *words)


def large(root):
    for measured in (0, 0.2):
        logs = write_line(root / f"large{measured}", 300_000, LATER, measured)
        floor = [sys.executable, "-c", READ_AND_WRITE, logs, root / "run", root]
        yield ratio(
            f"300,000 wafers, {measured:.0%} measured ÷ reading and writing",
            lambda logs=logs: score(root, logs),
            lambda floor=floor: command_seconds(*floor),
        )


def maps(wafers, sites, first=0, measured=1.0):
    """Three of twenty inputs set a wafer's level, bowl and tilt."""
    rng = np.random.default_rng(first)
    x = rng.normal(size=(wafers, 20))
    place = np.linspace(-1, 1, sites)
    y = 775 + 0.3 * x[:, :3] @ [place**0, place**2, place] + 0.1 * rng.normal(size=(wafers, sites))
    y[rng.random(wafers) >= measured] = np.nan
    names = [f"x_{i}" for i in range(20)] + [f"y_{i}" for i in range(sites)]
    number = first + pl.int_range(wafers)
    table = pl.DataFrame(np.hstack([x, y]), names, orient="row", nan_to_null=True)
    return table.with_columns(lot=number // 25, wafer=number % 25)


def sites(root):
    thickness = {"columns": ["y_*"], "spec": {"lower": 773.5, "upper": 776.5}}
    profile = {
        "columns": {"lot": "lot", "wafer": "wafer"},
        "inputs": ["x_*"],
        "measurements": {"thickness": thickness, "ttv": {"range_of": "thickness", "spec": {"upper": 3}}},
    }
    many, few = root / "10000", root / "1000"
    for folder in (many, few):
        hcm_monitor.train(maps(300, int(folder.name)), profile=profile, model=folder / "model")
        maps(50, int(folder.name), first=300, measured=0.2).write_parquet(folder / "night.parquet")
    yield ratio(
        "50 wafers of 10,000 sites ÷ of 1,000",
        lambda: score(many, many / "night.parquet"),
        lambda: score(few, few / "night.parquet"),
    )


def write_files(table, folder, count, kind):
    folder.mkdir(exist_ok=True)
    for rows in table.iter_slices(table.height // count):
        name = f"{rows['lot'][0]}_{rows['wafer'][0]}.{kind}"
        getattr(rows, f"write_{kind}")(folder / name)
    return folder


def files(root):
    wafers = wide_line(10_000, LATER, measured=0.2)
    for kind in ("parquet", "csv"):
        many, one = (write_files(wafers, root / f"{count}{kind}", count, kind) for count in (400, 1))
        yield ratio(
            f"10,000 wafers in 400 {kind} files ÷ in one",
            lambda many=many: score(root, many),
            lambda one=one: score(root, one),
        )


def recorded(root):
    """Both histories have the same 20,000 wafers. One line has moved their files away."""
    logs = write_files(wide_line(20_000, LATER, measured=0.2), root / "all", 20_000, "csv")
    history = root / "history"
    score(root, logs, "--history", history, "--no-report")
    tonight = wide_line(500, LATER + 20_000, measured=0.2)

    def night(folder):
        write_files(tonight, folder, 20, "csv")
        seconds = score(root, folder, "--history", history)
        shutil.rmtree(history / "runs/000002")
        (history / "receipts/000002").unlink()
        return seconds

    yield ratio(
        "A night beside 20,000 recorded files ÷ without", lambda: night(logs), lambda: night(root / "new")
    )


def predict(root):
    lots = {
        "100 inputs": (root / "model", wide_line(25, 50_000).drop(SITES)),
        "the sample": (root / "sample", sample.simulate(1, first_lot=240, measured=0).logs),
    }
    for name, (model, lot) in lots.items():
        predictor = hcm_monitor.load(model)
        yield ratio(
            f"predict on one lot of {name} ÷ a warm score",
            lambda predictor=predictor, lot=lot: call_seconds(lambda: predictor.predict(lot)),
            lambda model=model, lot=lot: call_seconds(
                lambda: hcm_monitor.score(lot, model=model, out=root / "run", overwrite=True)
            ),
            repeats=40,
        )


def main():
    cases = {case.__name__: case for case in (large, sites, files, recorded, predict)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        kept = args.keep or root
        if not (kept / "model").exists():
            hcm_monitor.train(wide_line(50_000), profile=PROFILE, model=kept / "model")
            hcm_monitor.calibrate(model=kept / "model")
        if not (kept / "sample").exists():
            hcm_monitor.train(sample.simulate(240).logs, profile=sample.PROFILE, model=kept / "sample")
            hcm_monitor.calibrate(model=kept / "sample")
        for name in ("model", "sample") if args.keep else ():
            shutil.copytree(kept / name, root / name)
        print(markdown(pl.DataFrame(row for name in args.cases or cases for row in cases[name](root))))


if __name__ == "__main__":
    main()
