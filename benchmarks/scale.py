"""How cost grows: from 100,000 to a million wafers, and from the 10th night to the 365th.

python benchmarks/scale.py [wafers] [nights]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import polars as pl
from tables import markdown
from wide_line import COMMAND, PROFILE, SITES, measure, wide_line, write_line

import hcm_monitor


def wafers(folder):
    (folder / "profile.yaml").write_text(json.dumps(PROFILE))
    model, rows = folder / "model", []
    past = write_line(folder / "past", 10**6, 0, measured=1.0)
    rows.append(
        (
            "train",
            10**6,
            *measure(*COMMAND, "train", past, "--profile", folder / "profile.yaml", "--model", model),
        )
    )
    hcm_monitor.calibrate(model=model)
    shutil.rmtree(past)
    for size in (10**5, 10**6):
        logs = write_line(folder / f"logs{size}", size, 10**6, measured=0.2)
        rows.append(
            (
                "score",
                size,
                *measure(*COMMAND, "score", logs, "--model", model, "--out", folder / f"run{size}"),
            )
        )
    return pl.DataFrame(rows, ["command", "wafers", "seconds", "peak MB"], orient="row")


def nights(folder):
    """500 wafers a night, a fifth of them measured a day late. Each timed night is the best of three."""
    paths = {name: folder / name for name in ("model", "history", "metrology")}
    hcm_monitor.train(wide_line(2500), profile=PROFILE, model=paths["model"])
    hcm_monitor.calibrate(model=paths["model"])
    logs, out, rows = folder / "logs", folder / "run", []
    logs.mkdir()
    paths["metrology"].mkdir()
    words = [
        *COMMAND,
        "score",
        logs,
        "--out",
        out,
        "--overwrite",
        "--capacity=100",
        *(f"--{k}={v}" for k, v in paths.items()),
    ]
    for night in range(1, 366):
        line = wide_line(500, 10_000 + 500 * night)
        line.drop(SITES).write_parquet(logs / f"{night}.parquet")
        if night in (10, 365):
            trials = []
            for _ in range(3):
                trials.append(measure(*words))
                shutil.rmtree(max((paths["history"] / "runs").iterdir()))
            rows.append((night, *min(trials)))
        hcm_monitor.score(logs, out=out, overwrite=True, capacity=100, report=False, **paths)
        line.gather_every(5).select("lot", "wafer", *SITES).write_parquet(
            paths["metrology"] / f"{night}.parquet"
        )
    return pl.DataFrame(rows, ["night", "seconds", "peak MB"], orient="row")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["wafers", "nights"]:
        with tempfile.TemporaryDirectory() as scratch:
            print(
                markdown({"wafers": wafers, "nights": nights}[name](Path(scratch)), ".4g"),
                end="\n\n",
                flush=True,
            )
