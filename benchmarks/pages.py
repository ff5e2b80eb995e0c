"""The pages of a simulated line: their sizes, the cost of a refresh, and Cpk against the simulator's truth.

python benchmarks/pages.py [--nights 365] [--keep DIR]

A night has 500 wafers. A fifth are measured, and their results come a night late.
"""

from datetime import timedelta

import polars as pl
import yaml

import hcm_monitor
from hcm_monitor.sample.events import Event, in_logs
from hcm_monitor.sample.line import LOTS_PER_DAY, PROFILE, SITE_NAMES, START, simulate

TRAINING_DAYS = 12
TARGETS = [*SITE_NAMES, "bow", "warp"]
TIMED_NIGHTS = 5


def day(night):
    return START + timedelta(days=TRAINING_DAYS + night)


def events_of(nights):
    """A shift that a maintenance ends, and one that goes on."""
    thin_edge = {"columns": tuple(SITE_NAMES[5:]), "size": -0.5, "where": ("tool", "DSP-1")}
    return [
        Event(what="wafers move", **thin_edge, since=day(nights - 25), until=day(nights - 18)),
        Event(what="wafers move", columns=("bow",), size=3, where=("tool", "DSP-3"), since=day(nights - 5)),
    ]


def train(root, seed):
    profile = yaml.safe_load(PROFILE.read_text(encoding="utf-8")) | {"training": {"steps": 600}}
    logs = simulate(TRAINING_DAYS * LOTS_PER_DAY, seed).logs
    hcm_monitor.train(logs, profile=profile, model=root / "model", overwrite=True)
    hcm_monitor.calibrate(model=root / "model")


def write_night(root, night, events):
    first_lot = (TRAINING_DAYS + night) * LOTS_PER_DAY
    logs = in_logs(simulate(LOTS_PER_DAY, first_lot=first_lot, measured=0.2).logs, events)
    results = logs.select("lot_id", "wafer_id", *TARGETS).filter(pl.col("warp").is_not_null())
    logs.drop(TARGETS).write_parquet(root / "logs" / f"{night}.parquet")
    if (root / "late.parquet").exists():
        (root / "late.parquet").rename(root / "metrology" / f"{night}.parquet")
    results.write_parquet(root / "late.parquet")


def run_nights(root, nights):
    for name in ("logs", "metrology"):
        (root / name).mkdir(parents=True)
    train(root, seed=0)
    events = events_of(nights)
    folders = {name: root / name for name in ("metrology", "model", "history")}
    for night in range(nights):
        write_night(root, night, events)
        if night == nights - 12:
            train(root, seed=1)
        hcm_monitor.score(root / "logs", **folders, out=root / "runs" / str(night))
        if night == nights - 18:
            hcm_monitor.maintenance(
                history=root / "history", where="tool=DSP-1", at=day(night), note="New pad"
            )
