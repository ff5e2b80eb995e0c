"""Write the example of today's format, from the simulated line. An example is never written over.

python tests/formats/freeze.py
"""

import os
from datetime import datetime
from pathlib import Path

import polars as pl

import hcm_monitor
from hcm_monitor.sample.line import Event, in_logs, simulate
from hcm_monitor.storage.documents import FORMAT_VERSION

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
# A second line, for what only comes with time: an incident, answers, late results and a promotion.
SITES = ["thk_01", "thk_06"]
EVENTFUL_PROFILE = {
    "columns": {"lot": "lot_id", "wafer": "wafer_id", "time": "processed_at", "context": ["tool"]},
    "inputs": ["incoming_thickness", "dsp_polish_time", "dsp_pressure"],
    "missing": {"*": [-999]},
    "measurements": {
        "thickness": {
            "columns": SITES,
            "spec": {"lower": 770, "upper": 780},
            "zones": {"edge": {"sites": ["thk_06"], "spec": {"lower": 769, "upper": 781}}},
        },
        "ttv": {"range_of": "thickness"},
    },
    "training": {"width": 8, "steps": 300},
}
SHIFT = Event(
    what="wafers move", columns=tuple(SITES), size=6, where=("tool", "DSP-1"), since=datetime(2026, 3, 3, 12)
)


def logs(lots, first_lot):
    line = simulate(lots, first_lot=first_lot, measured=1)
    grade = pl.when(pl.col("bow") > 0).then(pl.lit("A")).otherwise(pl.lit("B"))
    table = line.logs.with_columns(grade=grade, legacy=line.truth["best_warp"])
    ids = ["lot_id", "wafer_id", "processed_at", "product"]
    return table.select(*ids, *PROFILE["inputs"], "thk_01", "thk_02", "bow", "warp", "grade", "legacy")


def eventful_logs(lots, first_lot):
    table = in_logs(simulate(lots, first_lot=first_lot, measured=1).logs, [SHIFT])
    table = table.filter(pl.col("wafer_id") <= "08")
    return table.select("lot_id", "wafer_id", "processed_at", "tool", *EVENTFUL_PROFILE["inputs"], *SITES)


def freeze_first_night():
    hcm_monitor.train(logs(6, first_lot=0), profile=PROFILE, model="model")
    hcm_monitor.calibrate(model="model")
    night = logs(1, first_lot=6).head(6)
    night.write_parquet("night.parquet")
    hcm_monitor.score(night, model="model", out="run", history="history", report=False)


def freeze_eventful_line():
    """The model has never seen DSP-4, which earns a promotion. The shift begins after that."""
    model = Path("eventful/model")
    history = Path("eventful/history")

    def score(logs, **options):
        return hcm_monitor.score(
            logs, model=model, history=history, out="eventful/run", overwrite=True, report=False, **options
        )

    past = eventful_logs(30, first_lot=0).filter(pl.col("tool") != "DSP-4")
    hcm_monitor.train(past, profile=EVENTFUL_PROFILE, model=model)
    hcm_monitor.calibrate(model=model, escapes="1%")
    score(eventful_logs(20, first_lot=30), capacity=5)
    hcm_monitor.maintenance(history=history, where="tool=DSP-2", note="New pad", by="engineer")
    assert hcm_monitor.retrain(model=model, history=history, by="cron").promoted

    shifted = eventful_logs(20, first_lot=50)
    score(shifted.drop(SITES))
    results = shifted.filter(pl.col("wafer_id") <= "02").select("lot_id", "wafer_id", *SITES)
    (incident,) = score([], metrology=results).record.incidents
    hcm_monitor.ack(incident.id, history=history, as_="real", note="Worn carrier", by="engineer")
    eventful_logs(4, first_lot=70).drop(SITES).write_parquet("eventful/next_night.parquet")


def freeze(folder):
    """Paths are relative, so that the files name no machine."""
    folder.mkdir()
    os.chdir(folder)
    freeze_first_night()
    freeze_eventful_line()
    for record in Path().rglob("*.json"):
        record.write_text(record.read_text(encoding="utf-8").replace(f"{Path.cwd()}/", ""), encoding="utf-8")
    for leftover in [*Path().rglob("*.html"), *Path().rglob(".lock")]:
        leftover.unlink()


if __name__ == "__main__":
    freeze(Path(__file__).resolve().parent / str(FORMAT_VERSION))
