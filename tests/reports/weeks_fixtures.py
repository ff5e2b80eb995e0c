"""Five nights of a line with hostile names, a class, late results, a shift, a maintenance and two models."""

import shutil
from datetime import datetime
from functools import cache

import polars as pl
from lines import IDS
from nights import Fab
from report_fixtures import BAD_TOOL, MARKUP, backtest, logs, profile

import hcm_monitor
from hcm_monitor.sample.line import SITE_NAMES, Event, in_logs

RESULTS = [*SITE_NAMES, "bow", "warp", "grade"]
SHIFT = Event(
    what="wafers move",
    columns=tuple(SITE_NAMES[5:]),
    size=-1,
    where=("tool", BAD_TOOL),
    since=datetime(2026, 3, 8),
)
ESCAPE = (pl.col("lot_id") == "L00123") & (pl.col("wafer_id") == "05")
OUTLIERS = (pl.col("lot_id") == "L00127") & (pl.col("wafer_id") == "05")
NIGHTS = 5


def day_of(day):
    """Twenty lots. Two wafers are measured in each, but for every fifth lot."""
    table = in_logs(logs(20, 100 + 20 * day, measured=1), [SHIFT])
    table = table.with_columns(
        warp=pl.when(ESCAPE).then(31).otherwise("warp"), bow=pl.when(OUTLIERS).then(9999).otherwise("bow")
    )
    is_sampled = pl.col("wafer_id").is_in(["05", "20"]) & ~pl.col("lot_id").str.contains("[05]$")
    return table.drop(RESULTS), table.filter(is_sampled).select(*IDS, *RESULTS)


@cache
def line(base):
    """`site` was refreshed every night."""
    fab = Fab(base / "weeks", backtest(base) / "model")
    folders = {"history": fab.root / "history"}
    for day in range(NIGHTS):
        tonight, results = day_of(day)
        fab.put(f"logs/{day}", tonight)
        if day == NIGHTS - 1:
            fab.model = fab.root / "model"
            hcm_monitor.train(logs(20, 20), profile=profile(), model=fab.model)
            hcm_monitor.maintenance(**folders, where="tool=DSP-1", at="2026-03-09 12:00", note=MARKUP)
        fab.score(report=day > 0)
        fab.put(f"metrology/{day}", results)
        hcm_monitor.trends(**folders, out=fab.root / "site")
    return fab.root


def copy_of(base, folder, *names):
    return [shutil.copytree(line(base) / name, folder / name) for name in names]
