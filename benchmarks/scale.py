"""How cost grows from 100,000 to a million wafers.

python benchmarks/scale.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import polars as pl
from tables import markdown
from wide_line import COMMAND, PROFILE, measure, write_line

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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(markdown(wafers(Path(scratch)), ".4g"))
