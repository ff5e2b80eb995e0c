"""Write the example of today's format, from the simulated line. Never run it for a released format.

python tests/formats/freeze.py
"""

import os
import shutil
from pathlib import Path

import polars as pl

import hcm_monitor
from hcm_monitor.sample.line import simulate
from hcm_monitor.storage.migrations import FORMAT_VERSION

# Tiny, but with every kind of part that a model can have.
PROFILE = {
    "columns": {"lot": "lot_id", "wafer": "wafer_id", "time": "processed_at", "context": ["product"]},
    "inputs": ["incoming_bow", "dsp_pressure", "dsp_exhaust", "dsp_coolant_setpoint"],
    "missing": {"*": [-999]},
    "measurements": {
        "thickness": {"columns": ["thk_01", "thk_02"], "tolerance": 2, "origin": "mean"},
        "bow": {
            "columns": ["bow"],
            "spec": {"by": "product", "values": {"P1": {"upper": 20}}, "default": {"upper": 30}},
        },
        "warp": {"columns": ["warp"], "origin": {"column": "legacy"}},
        "grade": {"columns": ["grade"], "kind": "class"},
    },
    "training": {"width": 8, "steps": 300},
    "earlier_metrology": {"delay": 0, "share": 1},
}


def logs(lots, first_lot):
    line = simulate(lots, first_lot=first_lot, measured=1)
    grade = pl.when(pl.col("bow") > 0).then(pl.lit("A")).otherwise(pl.lit("B"))
    table = line.logs.with_columns(grade=grade, legacy=line.truth["best_warp"])
    ids = ["lot_id", "wafer_id", "processed_at", "product"]
    return table.select(*ids, *PROFILE["inputs"], "thk_01", "thk_02", "bow", "warp", "grade", "legacy")


def freeze(folder):
    """Paths are relative, so that the files name no machine."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.chdir(folder)
    hcm_monitor.train(logs(6, first_lot=0), profile=PROFILE, model="model")
    hcm_monitor.calibrate(model="model")
    night = logs(1, first_lot=6).head(6)
    night.write_parquet("night.parquet")
    hcm_monitor.score(night, model="model", out="run", history="history", report=False)
    record = Path("history/runs/000001/run.json")
    record.write_text(record.read_text(encoding="utf-8").replace(f"{Path.cwd()}/", ""), encoding="utf-8")
    for leftover in ("model/card.html", "model/.lock", "history/.lock"):
        Path(leftover).unlink(missing_ok=True)


if __name__ == "__main__":
    freeze(Path(__file__).resolve().parent / str(FORMAT_VERSION))
