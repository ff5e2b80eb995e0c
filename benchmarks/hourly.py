"""What a run costs when `score` runs every hour: an early run against a late one.

python benchmarks/hourly.py [--runs 5000]

Each run brings one lot of the simulated line, and three results of the lot from a day before. The files
stay in their folders. The costs are those of `nights.py`.
"""

import argparse
import tempfile
from datetime import timedelta
from pathlib import Path

import nights
import polars as pl
import yaml

import hcm_monitor
from hcm_monitor.sample import line

TRAINING_LOTS = 240
EARLY_RUN = 100
DELAY = 24  # runs
IDS = ["lot_id", "wafer_id"]
TARGETS = [*line.SITE_NAMES, "bow", "warp"]


def hourly_lots(count):
    table = line.simulate(count, measured=1).logs
    start = pl.col("processed_at").min()
    hours = (pl.col("lot_id").rank("dense") - 1).cast(pl.Int64) * timedelta(hours=1)
    within_lot = (pl.col("processed_at") - start.over("lot_id")) / 2
    return table.with_columns(processed_at=start + hours + within_lot).partition_by("lot_id")


def deliver(root, lots, run):
    """Write a run's files, and give them as `score` takes them."""
    files = {name: folder / f"{run:05}.parquet" for name, folder in nights.sources(root).items()}
    lots[run].drop(TARGETS).write_parquet(files["logs"])
    if run < DELAY:
        return {"logs": files["logs"]}
    results = lots[run - DELAY].filter(pl.col("wafer_id").is_in(["03", "13", "23"]))
    results.select(*IDS, *TARGETS).write_parquet(files["metrology"])
    return files


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the two lines")
    args = parser.parse_args()
    lots = hourly_lots(TRAINING_LOTS + max(args.runs, EARLY_RUN))
    past, lots = pl.concat(lots[:TRAINING_LOTS]), lots[TRAINING_LOTS:]
    profile = yaml.safe_load(line.PROFILE.read_text(encoding="utf-8")) | {"training": nights.QUICK}
    with tempfile.TemporaryDirectory() as scratch:
        roots = {count: Path(args.keep or scratch, str(count)) for count in (EARLY_RUN, args.runs)}
        for count, root in roots.items():
            for folder in nights.sources(root).values():
                folder.mkdir(parents=True)
            hcm_monitor.train(past, profile=profile, model=root / "model")
            for run in range(count - 1):
                folders = {name: root / name for name in ("model", "history", "out")}
                hcm_monitor.score(**deliver(root, lots, run), **folders, overwrite=True, report=False)
            deliver(root, lots, count - 1)
            incidents = hcm_monitor.incidents(history=root / "history", all=True)
            print(
                f"{count} runs: {len(incidents)} incidents, {nights.megabytes(root / 'history'):.0f} MB.",
                flush=True,
            )
        nights.costs(roots)


if __name__ == "__main__":
    main()
