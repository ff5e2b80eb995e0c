"""Night after night with a history: false blind spots, the cost of a night and of `lots`, and its size.

python benchmarks/nights.py [--nights 365] [--seeds 1] [--data DIR]

The simulated fab is drafted with `init` from its raw tables. With --data, real streams are replayed too.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
from tables import markdown

import hcm_monitor

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulated_fab.fab import simulate_fab

TRAINING_DAYS = 20
QUICK = {"steps": 300}  # neither blind spots nor the cost of a night depend on how long a model trained
REPEATS = 5
EARLY_NIGHT = 10


def sources(root):
    return {"logs": root / "logs", "metrology": root / "metrology"}


def score(root, night, **options):
    folders = {"model": root / "model", "history": root / "history", "out": root / "runs" / str(night)}
    return hcm_monitor.score(**sources(root), **folders, capacity=60, **options)


def command_seconds(root):
    """CPU time of one night as cron runs it, with its report. The history is put back afterwards."""
    history = root / "history"
    before = set(history.glob("*/*"))
    words = ["score", root / "logs", "--metrology", root / "metrology", "--model", root / "model"]
    words += ["--history", history, "--out", root / "timed", "--overwrite", "--capacity", "60"]
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "hcm_monitor", *words], check=True, capture_output=True)
    now = resource.getrusage(resource.RUSAGE_CHILDREN)
    undo(history, before)
    return now.ru_utime + now.ru_stime - used.ru_utime - used.ru_stime


def call_seconds(root):
    """The same from Python, so without the cost of starting."""
    history = root / "history"
    before = set(history.glob("*/*"))
    start = time.process_time()
    score(root, "timed", overwrite=True)
    seconds = time.process_time() - start
    undo(history, before)
    return seconds


def undo(history, before):
    for path in set(history.glob("*/*")) - before:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def run_line(root, nights, seed):
    """The summaries of so many nights. The next night's files are left waiting."""
    fab = simulate_fab(TRAINING_DAYS + nights + 1, seed)
    for day in range(TRAINING_DAYS):
        fab.write_day(day, root)
    profile = hcm_monitor.init(target=["thk_*", "bow", "warp"], **sources(root)).profile.model_dump()
    profile["training"] |= QUICK
    profile["measurements"]["thk"]["spec"] = {"lower": 773, "upper": 776.5}
    hcm_monitor.train(profile=profile, model=root / "model", **sources(root))
    score(root, 0, report=False)  # the backlog, which is the training wafers and is named so

    results = []
    for night in range(1, nights + 1):
        fab.write_day(TRAINING_DAYS + night - 1, root)
        results.append(score(root, night, report=False).record)
        shutil.rmtree(root / "runs")
    fab.write_day(TRAINING_DAYS + nights, root)
    return results


def simulated(root, nights, seed):
    results = run_line(root, nights, seed)
    kinds = Counter(spot.kind for result in results for spot in result.blind_spots)
    print(
        f"Simulated fab, seed {seed}: {nights} nights, {sum(r.counts.wafers for r in results):,} wafers, "
        f"{sum(r.counts.unscored for r in results)} unscored, "
        f"{sum(r.outcome in ('failed', 'empty') for r in results)} nights failed or empty, "
        f"{sum(bool(r.blind_spots) for r in results)} with a blind spot {dict(kinds)}. "
        f"History: {megabytes(root / 'history'):.0f} MB, beside {megabytes(root / 'logs'):.0f} MB of logs."
    )


def costs(roots):
    """The nights take turns, so that a busy moment falls on both. Each figure is the least of several."""
    times = [[(command_seconds(root), call_seconds(root)) for root in roots.values()] for _ in range(REPEATS)]
    table = pl.DataFrame(np.min(times, axis=0), ["command s", "call s"], orient="row")
    ratios = (pl.all() / pl.all().first()).name.suffix(" ÷ first")
    print(markdown(table.with_columns(ratios).insert_column(0, pl.Series("night", list(roots)))))


def wall_seconds(*words):
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], check=True, capture_output=True)
    return time.perf_counter() - start


def cost_of_lots(root):
    """Against importing polars, in turns: as the year left it, and with one lot in seven on hold."""
    history = root / "history"
    command = ["-m", "hcm_monitor", "lots", "--history", history]
    cases = [["-c", "import polars"], command, [*command, "--out", root / "open.csv"]]

    def row():
        polars, printed, written = np.min(
            [[wall_seconds(*case) for case in cases] for _ in range(15)], axis=0
        )
        open_lots = len(hcm_monitor.lots(history=history))
        return {"open lots": open_lots, "lots ÷ import": printed / polars, "--out ÷ import": written / polars}

    rows = [row()]
    lots = pl.read_parquet(history / "runs/*/lots.parquet")["lot"].unique().sort().gather_every(7).to_list()
    hcm_monitor.hold(lots, history=history, note="for the benchmark")
    score(root, "after the holds", report=False)
    print(markdown(pl.DataFrame([*rows, row()])))


def real(root, path):
    """Train on the first half, then score a day at a time, with a fifth of the results a day late."""
    rows = pl.read_parquet(path).sort("time")
    targets = [name for name in rows.columns if name.startswith("y")]
    context = [name for name in rows.columns if name == "context"]
    profile = {
        "columns": {"lot": "lot", "wafer": "wafer", "time": "time", "context": context},
        "inputs": ["x_*"],
        "measurements": {"y": {"columns": targets}},
        "training": QUICK,
    }
    days = rows.with_columns(day=pl.col("time").min().over("lot").dt.date())
    middle = days["day"].sort()[rows.height // 2]
    hcm_monitor.train(rows.filter(days["day"] < middle), profile=profile, model=root / "model")
    days = days.filter(pl.col("day") >= middle)
    measured = days.gather_every(5).select("lot", "wafer", *targets, day=pl.col("day") + timedelta(days=1))
    nights = days["day"].unique().sort()
    texts = {}
    blind = Counter()
    for night in nights:
        result = hcm_monitor.score(
            days.filter(day=night).drop("day", *targets),
            metrology=measured.filter(pl.col("day") <= night).drop("day"),
            model=root / "model",
            history=root / "history",
            out=root / "run",
            overwrite=True,
            report=False,
        )
        measured = measured.filter(pl.col("day") > night)
        blind.update(
            {spot.kind for spot in result.record.blind_spots}
            | ({"any"} if result.record.blind_spots else set())
        )
        texts |= {spot.text: night for spot in result.record.blind_spots}
    print(f"{path.stem}: {len(nights)} nights; with a blind spot: {dict(blind)}")
    for text, night in list(texts.items())[:12]:
        print(f"  {night}: {text}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(args.seeds):
            simulated(Path(scratch, str(seed)), args.nights - 1, seed)
        if args.seeds:
            run_line(Path(scratch, "young"), EARLY_NIGHT - 1, seed=0)
            costs({EARLY_NIGHT: Path(scratch, "young"), args.nights: Path(scratch, "0")})
            cost_of_lots(Path(scratch, "0"))
    for path in sorted(args.data.glob("streams/*.parquet")) if args.data else []:
        with tempfile.TemporaryDirectory() as root:
            real(Path(root), path)


if __name__ == "__main__":
    main()
