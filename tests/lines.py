"""Profiles and commands that the tests share."""

import polars as pl
import yaml
from typer.testing import CliRunner

from hcm_monitor.cli import app
from hcm_monitor.sample.line import PROFILE, SITE_NAMES

TARGETS = [*SITE_NAMES, "bow", "warp"]
IDS = ["lot_id", "wafer_id"]


def lenient_profile():
    """The sample's, with no zones, and with specs that no healthy wafer comes near."""
    profile = yaml.safe_load(PROFILE.read_text(encoding="utf-8"))
    found = profile["measurements"]
    del found["thickness"]["zones"], found["roll_off"]
    found["thickness"]["spec"] = {"lower": 772, "upper": 778}
    found["ttv"]["spec"] = {"upper": 2}
    return profile


def quick_profile(only=None, **training):
    profile = lenient_profile()
    if only:
        profile["measurements"] = {name: profile["measurements"][name] for name in only}
    return profile | {"training": {"steps": 100} | training}


def run(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


def changed(logs, row, **values):
    """The logs with these values in one row."""
    here = pl.int_range(pl.len()) == row
    return logs.with_columns(
        pl.when(here).then(pl.lit(v)).otherwise(name).alias(name) for name, v in values.items()
    )
