"""One tiny model of the simulated line, with hostile names and a class, and the runs that it scores."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

import polars as pl
from chromium import OUT_OF_SIGHT, WIDTHS
from lines import lenient_profile

import hcm_monitor
from hcm_monitor.sample.line import simulate
from hcm_monitor.storage.documents import read_json, write_json

MARKUP = "<img src=x onerror=alert(1)>"
BAD_LOT, BAD_TOOL, BAD_INPUT = f'=L"{MARKUP}', f"연마기 研磨{MARKUP}", f"dsp_temp</svg>{MARKUP}"
BAD_CONTEXT, BAD_MEASUREMENT, BAD_CLASS = "#product<script>", "warp{{7*7}}</title><b>", f"high{MARKUP}"


def logs(lots, first_lot=0, **options):
    table = simulate(lots, first_lot=first_lot, **options).logs
    grade = pl.when(pl.col("bow") > 1).then(pl.lit(BAD_CLASS)).when(pl.col("bow") <= 1).then(pl.lit("low"))
    return table.with_columns(
        pl.col("tool").replace("DSP-2", BAD_TOOL), pl.col("lot_id").replace("L00102", BAD_LOT), grade=grade
    ).rename({"dsp_slurry_temp": BAD_INPUT, "product": BAD_CONTEXT})


def profile():
    settings = lenient_profile()
    found = settings["measurements"]
    found["bow"]["spec"] = {"by": BAD_CONTEXT, "values": {"P1": {"lower": -12, "upper": 12}}, "default": {}}
    found["bow"]["tolerance"] = {"by": BAD_CONTEXT, "values": {"P1": 3}, "default": 4}
    settings["measurements"] = {
        "thickness": found["thickness"] | {"tolerance": 0.9},
        "bow": found["bow"],
        BAD_MEASUREMENT: found["warp"],
        "grade": {"columns": ["grade"], "kind": "class"},
    }
    settings["columns"]["context"] = ["tool", BAD_CONTEXT]
    return settings | {"training": {"steps": 60, "width": 32}}


@cache
def backtest(base):
    """Trained once per session. The model in it serves every other test."""
    folder = Path(tempfile.mkdtemp(dir=base)) / "backtest"
    hcm_monitor.backtest(logs(40), profile=profile(), out=folder, train_share=0.5)
    return folder


def score(base, table, **options):
    out = Path(tempfile.mkdtemp(dir=base)) / "run"
    hcm_monitor.score(table, model=backtest(base) / "model", out=out, **options)
    return out


def _faulty():
    """Twelve lots: two with a faulty sensor, and one with a wafer measured out of spec."""
    table = logs(12, 100, measured=0.3, excursions={1: "dsp_slurry_temp", 4: "dsp_coolant_setpoint"})
    first = pl.col("lot_id").eq("L00108") & pl.col("wafer_id").eq("03")
    thick = pl.when(first).then(781.234567).otherwise("thk_07").alias("thk_07")
    return table.with_columns(thick)


@cache
def night(base):
    return score(base, _faulty(), capacity=12)


@cache
def quiet(base):
    """The wafers of `night` that stay unflagged when they are scored by themselves."""
    names = {"left_on": ["lot_id", "wafer_id"], "right_on": ["lot", "wafer"]}
    run = night(base)
    while "flagged" in (wafers := pl.read_parquet(run / "wafers.parquet"))["status"]:
        run = score(base, _faulty().join(wafers.filter(status="unflagged"), how="semi", **names))
    return run


def out_of_sight(page):
    """What a page in the browser hides at any width. Resizing costs far less than loading it again."""
    hidden = []
    for width in WIDTHS.values():
        page.set_viewport_size({"width": width, "height": 800})
        hidden += page.evaluate(OUT_OF_SIGHT)
        assert page.locator("h1").bounding_box()["y"] + page.evaluate("scrollY") < 200
    return hidden


def edited(run: Path, folder: Path, edit):
    """A copy of a run folder whose summary was changed by `edit`, with its report written again."""
    shutil.copytree(run, folder)
    edit(summary := read_json(folder / "summary.json", "run"))
    write_json(folder / "summary.json", "run", summary)
    return hcm_monitor.report(folder)
