"""Summarise simulated sensor traces in one process, then on a local Dask cluster, and compare.

    python benchmarks/traces.py [--wafers 80000] [--workers 2]

polars uses every core by itself, so the serial run is timed twice: on one thread, which shows what
more workers add, and on all, which shows what a cluster on this one machine adds. The serial part is the
CPU time of the client and the scheduler, as a share of the one-thread run.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl

from hcm_monitor.cluster import Runner, connect, serial
from hcm_monitor.profile.loading import load_profile
from hcm_monitor.wafers import read_logs

SIGNALS, SECONDS, WAFERS_PER_FILE = 20, 300, 250
PROFILE = {
    "columns": {"lot": "lot", "wafer": "wafer"},
    "traces": {"clock": "t", "step": "step", "signals": ["sensor_*"]},
    "inputs": ["sensor_*", "duration*"],
    "measurements": {"thickness": {"columns": ["thickness"]}},
}


def write_traces(folder: Path, wafers: int) -> None:
    rng = np.random.default_rng(0)
    for first in range(0, wafers, WAFERS_PER_FILE):
        wafer, t = np.divmod(
            np.arange(first * SECONDS, min(first + WAFERS_PER_FILE, wafers) * SECONDS), SECONDS
        )
        ids = {"lot": wafer // 25, "wafer": wafer % 25, "t": t, "step": t * 3 // SECONDS}
        sensors = {f"sensor_{at}": rng.normal(100, 5, len(t)).round(3) for at in range(SIGNALS)}
        pl.DataFrame(ids | sensors).write_parquet(folder / f"{first}.parquet")


def timed(folder: Path, repeats: int, runner: Runner = serial) -> tuple[float, float, pl.DataFrame]:
    """The best time after a warm-up, the CPU time of this process in that run, and the summaries."""
    profile, runs = load_profile(PROFILE), []
    read_logs(folder / "0.parquet", profile, scoring=True, runner=runner)
    for _ in range(repeats):
        start, cpu = time.perf_counter(), time.process_time()
        wafers, _, _ = read_logs(folder, profile, scoring=True, runner=runner)
        runs.append((time.perf_counter() - start, time.process_time() - cpu))
    return *min(runs), wafers.ids.hstack(wafers.values)


def idle_share(seconds: int = 20) -> float:
    """Of a core, what heartbeats and monitors take with no job at all. No worker waits for them."""
    start = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - start) / seconds


def main() -> None:
    from dask.distributed import LocalCluster

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wafers", type=int, default=80_000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_traces(folder, options.wafers)
        every_core, _, expected = timed(folder, options.repeats)
        os.environ["POLARS_MAX_THREADS"] = "1"  # for the processes started below
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            one_thread, _, _ = pool.submit(timed, folder, options.repeats).result()
        with (
            LocalCluster(n_workers=options.workers, threads_per_worker=1, **local) as cluster,
            connect(cluster.scheduler_address) as runner,
        ):
            shared, central, table = timed(folder, options.repeats, runner)
            idle = idle_share() * shared
    rows = options.wafers * SECONDS
    print(f"{options.wafers:,} wafers, {rows:,} rows, {SIGNALS} signals, {os.cpu_count()} cores\n")
    print("| Run | Seconds | Rows per second | Speed-up |\n|---|---|---|---|")
    runs = {"Serial, one thread": one_thread, "Serial, all cores": every_core}
    for label, seconds in (runs | {f"Dask, {options.workers} workers": shared}).items():
        print(f"| {label} | {seconds:.2f} | {rows / seconds:,.0f} | {one_thread / seconds:.2f} |")
    print(f"\nDask equals serial, bit for bit: {table.equals(expected)}")
    print(f"Client and scheduler: {central:.2f} s of CPU, {central / one_thread:.2%} of one thread's time.")
    print(f"Less the {idle:.2f} s that they take when idle for as long: {(central - idle) / one_thread:.2%}.")
    if not table.equals(expected):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
