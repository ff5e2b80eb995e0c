"""A small line, and ways to compare what was read from it."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

from hcm_monitor.profile.loading import load_profile
from hcm_monitor.wafers import read_logs

BASE = {
    "columns": {"lot": "lot", "wafer": "wafer", "time": "at", "context": ["tool"]},
    "inputs": ["s_*"],
    "measurements": {"thk": {"columns": ["thk_*"]}},
}
TRACED = {
    "traces": {"step": "step", "signals": ["power", "flow"]},
    "long": {"sites": {"x": "x", "y": "y", "values": ["thk"]}},
    "inputs": ["power_*", "flow_*", "duration*"],
}
START = datetime(2026, 3, 14, 8, 30)


def profile(**changes):
    return load_profile(BASE | changes)


def line(lots=3, wafers=4, seed=0):
    rng = np.random.default_rng(seed)
    count = lots * wafers
    return pl.DataFrame(
        {
            "lot": [f"L{at // wafers:02}" for at in range(count)],
            "wafer": [f"{at % wafers + 1:02}" for at in range(count)],
            "at": [START + timedelta(hours=at) for at in range(count)],
            "tool": [f"T{at // wafers % 2}" for at in range(count)],
            "s_1": rng.normal(1500, 10, count).round(2),
            "s_2": rng.normal(0, 1, count).round(4),
            "thk_1": rng.normal(775, 1, count).round(2),
            "thk_2": rng.normal(775, 1, count).round(2),
        }
    )


def traces(lots=3, wafers=4, seconds=12, seed=0):
    """The sensor rows, and the metrology with one row per site."""
    rng = np.random.default_rng(seed)
    table = line(lots, wafers, seed)
    rows = table.select("lot", "wafer", "at", "tool").join(pl.DataFrame({"t": range(seconds)}), how="cross")
    rows = rows.sort("at", "t").with_columns(
        at=pl.col("at") + pl.duration(seconds="t"),
        step=pl.when(pl.col("t") < 4).then(pl.lit("ramp")).otherwise(pl.lit("main")),
        power=rng.normal(100, 5, rows.height),
        flow=pl.col("t") * 2.0,
    )
    sites = [table.select("lot", "wafer", x=x, y=0, thk=name) for x, name in ((0, "thk_1"), (-70, "thk_2"))]
    return rows.drop("t"), pl.concat(sites)


def read(sources, stated=None, **options):
    """Ids and values side by side, and the account, which must always balance."""
    wafers, _, account = read_logs(sources, stated or profile(), **options)
    assert account.rows_read == account.rows_used + sum(account.set_aside.values())
    return wafers.ids.drop("row").hstack(wafers.values), account


def assert_reads_as(sources, clean, stated=None, **options):
    assert_frame_equal(read(sources, stated, **options)[0], read(clean)[0], check_exact=True)
