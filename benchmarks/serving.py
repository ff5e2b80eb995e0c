"""The server beside a simulated year: what a posted lot costs, and its memory over many requests.

python benchmarks/serving.py YEAR [--lots 1000]

YEAR is a folder that `pages.py --keep` has filled, and is left as it is. Each lot takes five requests.
The memory is read from /proc, so this needs Linux.
"""

import argparse
import re
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl
from pages import TARGETS, line_of
from tables import markdown

import hcm_monitor

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from server import as_rows, serving

LATE = 20  # lots: the results come a day after their logs
PREDICT = "A bare `predict`"


def megabytes(process):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1000


def measure(year, history, count):
    lots = line_of(len(list(year.glob("logs/*"))), count).logs.partition_by("lot_id")
    predictor = hcm_monitor.load(year / "model")
    seconds = defaultdict(list)
    memory = []

    def timed(name, call, *arguments, **options):
        start = time.perf_counter()
        answer = call(*arguments, **options)
        seconds[name].append(time.perf_counter() - start)
        assert getattr(answer, "is_success", True), answer.text

    with serving(year / "model", history) as server:
        get, post = server.client.get, server.client.post
        for number, lot in enumerate(lots):
            logs = lot.drop(TARGETS)
            body = {"logs": as_rows(logs)}
            timed(PREDICT, predictor.predict, logs)
            timed("A new lot", post, "api/score", json=body)
            timed("The same lot again", post, "api/score", json=body)
            timed("`GET /api/lots/ID`", get, f"api/lots/{lot['lot_id'][0]}")
            timed("`GET /api/lots?action=hold`", get, "api/lots?action=hold")
            results = lots[max(number - LATE, 0)].select("lot_id", "wafer_id", *TARGETS).drop_nulls("warp")
            if number % 5 == 0 and results.height:
                timed("A lot's results", post, "api/score", json={"metrology": as_rows(results)})
            else:
                timed("`GET /api/health`", get, "api/health")
            memory.append(megabytes(server.process))
        timed("The first page after a start", get, "", timeout=900)
        timed("A hold", post, f"api/lots/{lot['lot_id'][0]}/hold", json={"note": "a benchmark"})
        timed("The first page after that", get, "", timeout=900)

    medians = {name: np.median(each) for name, each in seconds.items()}
    rows = [
        [name, f"{1000 * each:,.0f}", f"{each / medians[PREDICT]:,.1f}"] for name, each in medians.items()
    ]
    print(markdown(pl.DataFrame(rows, ["Request", "Median, in ms", "÷ `predict`"], orient="row")))
    fifths = ", ".join(f"{np.median(each):.0f}" for each in np.array_split(memory, 5))
    print(f"Memory in each fifth of {5 * count:,} requests: {fifths} MB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("year", type=Path)
    parser.add_argument("--lots", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        history = shutil.copytree(options.year / "history", Path(scratch, "history"))
        measure(options.year, history, options.lots)


if __name__ == "__main__":
    main()
