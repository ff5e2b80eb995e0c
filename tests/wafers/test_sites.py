"""Sites that a long table places by their coordinates, and readings that fit none of the model's."""

import shutil

import numpy as np
import polars as pl
import pytest
from nights import blind_spots

import hcm_monitor

GRID = [(0.0, 0.0), *((x, y) for x in (-60.0, 60.0) for y in (-45.5, 45.5))]
PROFILE = {
    "columns": {"lot": "lot", "wafer": "wafer"},
    "inputs": ["load"],
    "long": {
        "sites": {"x": "x", "y": "y", "values": ["thk"]},
        "parameters": {"name": "item", "value": "value"},
    },
    "measurements": {"thickness": {"columns": ["thk_*"], "spec": {"lower": 699, "upper": 701}}},
    "training": {"steps": 10, "width": 8},
}


def wafers(count, name="L"):
    load = np.random.default_rng(0).normal(5, 0.3, count)
    return pl.DataFrame(
        {"lot": [f"{name}{at // 5}" for at in range(count)], "wafer": range(count), "load": load}
    )


def scans(logs, points=GRID, wander=0.0, level=700.0):
    rng = np.random.default_rng(1)
    rows = logs.drop("load").join(pl.DataFrame(points, ["x", "y"], orient="row"), how="cross")
    return rows.with_columns(
        x=pl.col("x") + rng.normal(0, wander, rows.height),
        y=pl.col("y") + rng.normal(0, wander, rows.height),
        thk=rng.normal(level, 0.1, rows.height),
    )


def as_parameters(rows):
    return rows.rename({"thk": "value"}).with_columns(item=pl.lit("thk"))


def trained(folder, metrology, profile=PROFILE):
    hcm_monitor.train(wafers(40), metrology=metrology, profile=profile, model=folder)
    return folder


@pytest.fixture(scope="module")
def mapped_model(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("mapped") / "model", scans(wafers(40), wander=0.06))


@pytest.fixture
def score(mapped_model, tmp_path):
    def scored(results, among_logs=False, **options):
        logs = wafers(10, "N")
        sources = {"logs": [logs, results]} if among_logs else {"logs": logs, "metrology": results}
        options = {"model": mapped_model, "out": tmp_path / "run", "overwrite": True} | options
        return hcm_monitor.score(**sources, **options, report=False)

    return scored


@pytest.mark.parametrize("among_logs", [False, True])
@pytest.mark.parametrize("layout", [lambda rows: rows, as_parameters], ids=["sites", "parameters"])
def test_a_grid_that_has_moved_a_little_still_finds_thin_wafers(score, layout, among_logs):
    thin = scans(wafers(10, "N"), level=698).with_columns(pl.col("x") + 0.1, pl.col("y").round())
    result = score(layout(thin), among_logs)
    assert result.wafers()["out_as_measured"].to_list() == [["thickness"]] * 10
    assert blind_spots(result) == {}


@pytest.mark.parametrize("seed", range(5))
def test_a_stage_that_wanders_gives_each_site_once(seed):
    rng = np.random.default_rng(seed)
    points = [(x, y) for x in rng.choice(2000, 3, replace=False) / 10 + [0, 5, 10] for y in (-70.05, 0, 80)]
    drafted = hcm_monitor.init(wafers(12), metrology=scans(wafers(12), points, wander=0.08), target="thk")
    assert len(drafted.targets["thk"]) == 9
    checked = hcm_monitor.validate(wafers(12), drafted.profile, metrology=scans(wafers(12), points, 0.08))
    assert (checked.account.missing, checked.account.set_aside) == ({}, {})


def test_the_points_of_a_fine_scan_stay_apart_and_one_that_is_left_out_replaces_none(tmp_path):
    edge = [(147 + step / 5, 0.0) for step in range(6)]
    assert hcm_monitor.validate(wafers(40), PROFILE, metrology=scans(wafers(40), edge)).measured[
        "thickness"
    ].sites == len(edge)
    profile = PROFILE | {"measurements": {"thickness": {"columns": ["thk_x147_y0", "thk_x148_y0"]}}}
    model = trained(tmp_path / "model", scans(wafers(40), edge), profile)
    hcm_monitor.calibrate(model=model, profile=profile)
    results = scans(wafers(5, "N"), edge)
    result = hcm_monitor.score(
        wafers(5, "N"), metrology=results, model=model, out=tmp_path / "r", report=False
    )
    assert result.wafers()["measured_thk_x147_y0"].equals(results.filter(x=147)["thk"])
    assert blind_spots(result) == {}


ONE_LOT = pl.col("lot") == "N1"
DROPPED = {
    "one lot's grid": (lambda t: t.with_columns(pl.col("x") + 3 * ONE_LOT), "as read in lot N1"),
    "one more site": (lambda t: pl.concat([t, t.head(1).with_columns(x=99.0)]), "no thk_x99_y0"),
    "parameter": (lambda t: as_parameters(t).with_columns(pl.col("x") + 3 * ONE_LOT), "no thk_x"),
    "no coordinate": (lambda t: t.with_columns(x=pl.when(~ONE_LOT).then("x")), "no thk_(no site)"),
    "text": (lambda t: t.with_columns(thk=pl.when(ONE_LOT).then(pl.lit("<690")).otherwise("thk")), "number"),
    "text for a parameter": (
        lambda t: as_parameters(t.with_columns(thk=pl.when(ONE_LOT).then(pl.lit("low")).otherwise("thk"))),
        "not a number: 25",
    ),
}


@pytest.mark.parametrize("among_logs", [False, True])
@pytest.mark.parametrize(("breaks", "words"), DROPPED.values(), ids=DROPPED)
def test_a_reading_that_is_dropped_for_any_cause_is_a_blind_spot(score, breaks, words, among_logs):
    assert words in " ".join(blind_spots(score(breaks(scans(wafers(10, "N"))), among_logs)).values())


def test_a_moved_grid_is_named_once_and_its_remedy_brings_the_readings_back(score, mapped_model, tmp_path):
    model = shutil.copytree(mapped_model, tmp_path / "model")
    thin = scans(wafers(10, "N"), level=698).with_columns(pl.col("x") + 2)
    thin.write_csv(tmp_path / "gauge.csv")
    options = {"model": model, "history": tmp_path / "history"}
    assert "long.max_offset" in blind_spots(score(tmp_path / "gauge.csv", **options))["absent_measurement"]
    hcm_monitor.calibrate(model=model, profile=PROFILE | {"long": PROFILE["long"] | {"max_offset": 2.5}})
    assert score(tmp_path / "gauge.csv", **options).lots()["action"].to_list() == ["hold", "hold"]


def test_a_second_recipes_sites_are_kept_and_a_stray_wafers_are_not_excused(tmp_path):
    logs = wafers(40)
    stray = 1.2 * (pl.col("wafer") == 0) * (pl.col("x") == 0)
    other_recipe = 1.0 * (pl.col("wafer") >= 30) * (pl.col("x") == 60)
    model = trained(tmp_path / "model", scans(logs).with_columns(pl.col("x") + stray + other_recipe))
    assert len(hcm_monitor.load(model).profile.targets("thickness")) == len(GRID) + 2
    night = wafers(5, "N")
    thin = scans(night, [(61.0, 45.5), (1.2, 0.0)], level=698)
    result = hcm_monitor.score(night, metrology=thin, model=model, out=tmp_path / "run", report=False)
    assert result.lots()["action"].to_list() == ["hold"]
    assert "no thk_x1.2_y0" in blind_spots(result)["absent_measurement"]


def test_rows_that_training_left_out_too_are_no_blind_spot(tmp_path):
    def with_means(rows):
        return pl.concat([rows, rows.unique("wafer").with_columns(x=None, y=None)], how="vertical_relaxed")

    model = trained(tmp_path / "model", with_means(scans(wafers(40))))
    results = with_means(scans(wafers(5, "N")))
    unrelated = as_parameters(results).with_columns(item=pl.lit("thkout"))
    result = hcm_monitor.score(
        [wafers(5, "N"), unrelated], metrology=results, model=model, out=tmp_path / "run", report=False
    )
    assert blind_spots(result) == {}
