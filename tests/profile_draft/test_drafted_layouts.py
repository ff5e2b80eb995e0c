"""`init` doubts coordinates that are not about the centre, and offers layouts that work."""

import re
from datetime import datetime

import numpy as np
import polars as pl
import pytest
import yaml

from hcm_monitor import init, validate
from hcm_monitor.errors import HcmError

ROW = pl.int_range(pl.len())
START = datetime(2026, 4, 2)
WAFERS = pl.DataFrame({"wafer_id": [f"W{n}" for n in range(12)], "force": np.sin(range(12))})
GAUGE = WAFERS.select("wafer_id", removal=ROW.cos())
GRID = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)])
RING = np.array([(np.cos(turn), np.sin(turn)) for turn in np.arange(16) * np.pi / 8])
RADIUS = np.array([(0, y) for y in range(0, 150, 20)])
PATTERNS = {
    "five": (GRID[[1, 3, 4, 5, 7]] * 20, None),
    "forty-nine": (np.vstack([(0, 0), RING * 49, RING * 98, RING * 147]).round(1), None),
    "diameter in µm": (np.vstack([RADIUS, -RADIUS[1:]]) * 1000, None),
    "radius": (RADIUS, None),
    "two radii": (np.vstack([RADIUS, RADIUS[1:, ::-1]]), None),
    "corner": (GRID * 60 + 100, "origin is not"),
    "first site": (GRID * 95 + 95, "origin is not"),
    "notch": (GRID * 30 + (0, 50), "origin is not"),
    "diameter from the notch": (RADIUS * 2 + (0, 5), "origin is not"),
    "dies": (GRID * 5 + 8, "die indices"),
    "dies about the centre": (GRID * 4, "die indices"),
    "cm": (GRID * 9.5, "too small"),
}


def by_site(points):
    sites = pl.DataFrame(points.astype(float), ["x", "y"], orient="row")
    return WAFERS.select("wafer_id").join(sites, how="cross").with_columns(thk=ROW.sin())


@pytest.mark.parametrize("pattern", PATTERNS)
def test_coordinates_must_be_mm_from_the_centre(pattern):
    points, doubt = PATTERNS[pattern]
    result = init(WAFERS, "thk", metrology=by_site(points))
    notes = [note for note in result.notes if "x runs from" in note]
    assert [doubt in note for note in notes] == ([True] if doubt else [])
    assert ("radius: {" in result.text) == (doubt is None)


@pytest.mark.parametrize(("points", "doubt"), [(GRID * 95 + 150, "origin"), (GRID * 95000, "too large")])
def test_so_must_those_in_the_names_of_columns(points, doubt):
    rows = WAFERS.with_columns(**{f"thk_x{x}_y{y}": (ROW * x + y).sin() for x, y in points})
    result = init(rows, "thk_*")
    assert doubt in result.notes[-1] and "radius: {" not in result.text


def test_a_zone_by_radius_is_refused_until_the_sites_are_about_the_centre():
    thk = {"columns": ["thk_*"], "zones": {"edge": {"radius": {"lower": 120}}}}
    profile = {"columns": {"wafer": "wafer_id"}, "inputs": ["force"], "measurements": {"thk": thk}}
    profile["long"] = {"sites": {"x": "x", "y": "y", "values": ["thk"]}}
    gauge = by_site(GRID * 95 + 150)
    with pytest.raises(HcmError, match=r"edge\.radius .* about x 150, y 150"):
        validate(WAFERS, profile, metrology=gauge)
    thk["sites"] = {f"thk_x{x + 150}_y{y + 150}": [x, y] for x, y in (GRID * 95).tolist()}
    assert validate(WAFERS, profile, metrology=gauge).measured["thk"].sites == 9


def repeated(**columns):
    """Four rows for each wafer, in the order of the rounds."""
    rows = pl.concat([WAFERS.select("wafer_id")] * 4)
    return rows.with_columns(energy=(ROW * ROW).sin(), **columns)


def test_a_few_events_for_each_wafer_are_a_trace_but_passes_on_other_days_are_not():
    rework = repeated(at=START + pl.duration(hours=ROW))
    assert init(rework, "removal", metrology=GAUGE).layouts[0] == "one row per wafer"
    pulses = rework.sort("wafer_id").with_columns(at=START + pl.duration(minutes=7 * ROW))
    result = init(pulses, "removal", metrology=GAUGE)
    found = validate(pulses, result.profile, metrology=GAUGE)
    assert (found.wafers, found.account.set_aside, found.inputs[0]) == (12, {}, "energy_max")


def follow(result, meaning):
    """Do as the offer says."""
    (offer,) = [each for each in result.answers + result.notes if meaning in each]
    profile = yaml.safe_load(result.text.replace("# wafer:", "wafer:"))
    keys = yaml.safe_load("\n".join(re.findall(r"`(\w+: [^`]+)`", offer)))
    return profile | ({"columns": profile["columns"] | keys} if "wafer" in keys else keys)


HEAD = pl.format("h{}", ROW // 12)


@pytest.mark.parametrize(
    ("columns", "meaning", "column"),
    [
        ({"at": START + pl.duration(minutes=ROW)}, "an event", "energy_std"),
        ({"shot": ROW // 12}, "an event", "energy_std"),
        ({"shot": ROW // 12}, "a site", "energy_3"),
        ({"kopf": HEAD}, "a site", "energy_h3"),
        ({"kopf": HEAD}, "a parameter", "h3"),
    ],
)
def test_each_layout_that_is_offered_uses_every_row(columns, meaning, column):
    rows = repeated(**columns)
    profile = follow(init(rows, "removal", metrology=GAUGE), meaning)
    found = validate(rows, profile, metrology=GAUGE)
    assert (found.wafers, found.account.set_aside) == (12, {}) and column in found.inputs


def test_offers_cover_the_target_and_the_metrology():
    rows = repeated(kopf=HEAD)
    profile = follow(init(WAFERS, "energy", metrology=rows), "a site")
    assert validate(WAFERS, profile, metrology=rows).measured["energy"].sites == 4
    rows = repeated(lot=pl.lit("L1"), force=ROW.cos())
    assert validate(rows, follow(init(rows, "energy"), "different wafers")).wafers == 48


@pytest.mark.parametrize(
    ("saw", "polish"),
    [
        ({"t": ROW % 6}, {"elapsed": ROW % 6}),
        ({"t": ROW % 6}, {"at": START + pl.duration(seconds=ROW)}),
        ({"cut_at": START + pl.duration(seconds=ROW)}, {"at": START + pl.duration(days=1, seconds=ROW)}),
        ({"t": ROW % 6, "step": ROW % 6 // 3}, {"elapsed": ROW % 6, "phase": ROW % 6 // 2}),
        ({"t": ROW % 6, "step": ROW % 6 // 3}, {"t": ROW % 6}),
    ],
)
def test_the_traces_of_two_steps_may_name_their_clocks_differently(saw, polish):
    rows = pl.concat([WAFERS.select("wafer_id")] * 6).sort("wafer_id")
    logs = [rows.with_columns(feed=ROW.sin(), **saw), rows.with_columns(load=ROW.cos(), **polish)]
    found = validate(logs, init(logs, "removal", metrology=GAUGE).profile, metrology=GAUGE)
    assert (found.wafers, found.account.set_aside) == (12, {})
    assert {"feed_mean", "load_mean"} <= set(found.inputs)


def test_rows_that_would_be_set_aside_as_rework_get_the_same_offers():
    rows = repeated(kopf=HEAD).with_columns(energy=ROW % 12 + ROW.sin() / 20)
    result = init(rows, "removal", metrology=GAUGE)
    assert result.question is None
    assert "energy_h0" in validate(rows, follow(result, "a site"), metrology=GAUGE).inputs
