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


def costs(folder):
    profile = folder / "profile.yaml"
    profile.write_text(json.dumps(PROFILE))
    model = folder / "model"
    past = write_line(folder / "past", 10**6, 0, measured=1.0)
    yield "train", 10**6, *measure(*COMMAND, "train", past, "--profile", profile, "--model", model)
    shutil.rmtree(past)
    for size in (10**5, 10**6):
        logs = write_line(folder / f"logs{size}", size, 10**6, measured=0.2)
        out = folder / f"run{size}"
        yield "score", size, *measure(*COMMAND, "score", logs, "--model", model, "--out", out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(costs(Path(scratch)))
    print(markdown(pl.DataFrame(rows, ["command", "wafers", "seconds", "peak MB"], orient="row"), ".4g"))
