"""What the tracker, health and the verdicts make of measured errors."""

import json
import re
import shutil

import polars as pl
import pytest
from lines import TARGETS, changed, quick_profile
from page_text import text_of

import hcm_monitor
from hcm_monitor.sample.line import SITE_NAMES, simulate


def noisy(lots, first_lot, factor=1.8):
    """Every wafer is measured, and the noise in warp has grown by `factor`."""
    line = simulate(lots, seed=5, first_lot=first_lot, measured=1)
    best = line.truth["best_warp"]
    return line.logs.with_columns(warp=best + factor * (line.truth["warp"] - best))


def coverage(result, logs):
    wafers = result.wafers()
    return logs["warp"].is_between(wafers["lower_warp"], wafers["upper_warp"]).mean()


@pytest.fixture
def score(own_model, tmp_path):
    folders = {"model": own_model, "out": tmp_path / "run", "history": tmp_path / "history"}
    return lambda logs, **options: hcm_monitor.score(
        logs, **folders | {"report": False, "overwrite": True} | options
    )


def as_format_1(history):
    (run,) = history.glob("runs/*")
    path = run / "predictions.parquet"
    pl.read_parquet(path).select(pl.exclude(r"^(raw_|risk|\().*$")).write_parquet(path)
    for path in (history / "history.json", run / "run.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format_version": 1}))
    shutil.rmtree(run / "carried")


def test_calibrating_again_does_not_widen_twice_and_clears_the_verdict(score, own_model):
    measured = noisy(100, 100)
    assert score(measured).record.health.verdict == "recalibrate"
    hcm_monitor.calibrate(measured, model=own_model)
    logs = noisy(20, 200)
    result = score(logs.drop(TARGETS))
    assert coverage(result, logs) == pytest.approx(0.9, abs=0.04)
    assert result.record.health.verdict == "healthy"


def test_a_calibration_that_only_changes_specs_keeps_the_widening(score, own_model):
    score(noisy(20, 100))
    before = score(noisy(8, 200).drop(TARGETS)).wafers()["widen_warp"].mean()
    profile = quick_profile()
    profile["measurements"]["warp"]["spec"] = {"upper": 40}
    hcm_monitor.calibrate(model=own_model, profile=profile)
    renamed = noisy(8, 200).drop(TARGETS).with_columns(pl.col("lot_id") + "b")
    assert before > 1.4
    assert score(renamed).wafers()["widen_warp"].mean() == pytest.approx(before)


def test_the_results_of_format_1_are_tracked_and_counted(score, tmp_path):
    score(noisy(100, 100))
    as_format_1(tmp_path / "history")
    result = score(noisy(4, 200).drop(TARGETS))
    assert result.wafers()["widen_warp"].mean() > 1.4
    assert result.record.health.measurements["warp"].overall.wafers == 2500


@pytest.mark.parametrize("measured_a_lot", [25, 3, 1])
@pytest.mark.parametrize(("factor", "is_healthy"), [(1, True), (2.1, False)])
def test_a_hundred_lots_with_twice_the_error_are_not_healthy(score, measured_a_lot, factor, is_healthy):
    logs = noisy(100, 100, factor).filter(pl.col("wafer_id").cast(int) <= measured_a_lot)
    health = score(logs, history=None).record.health
    assert (health.verdict == "healthy") == is_healthy


def test_one_site_far_outside_its_interval_is_mispredicted_and_named(score, own_model, night):
    """Among many sites the RMS hides it. With 13, a lax limit on the RMS does the same."""
    path = own_model / "calibration.json"
    calibration = json.loads(path.read_bytes())
    calibration["measurements"]["thickness"]["error_ratio"] = 100
    path.write_text(json.dumps(calibration))

    logs = night.head(25).with_columns(pl.lit(None, pl.Float64).alias(name) for name in TARGETS)
    issued = score(logs, history=None).wafers()
    wafer = issued.row(1, named=True)
    for half_widths, mispredicted in {3: [], 5: [1]}.items():
        values = {name: wafer[f"pred_{name}"] for name in SITE_NAMES}
        values["thk_07"] -= half_widths * (wafer["upper_thk_07"] - wafer["pred_thk_07"])
        result = score(changed(logs, 1, **values), history=None, report=True)
        reasons = result.wafers()["reasons"]
        assert reasons.list.contains("mispredicted:thickness").arg_true().to_list() == mispredicted
    sentence = r"Wafer 02 measured \S+ µm at thk_07\. The model expected \S+ to \S+ µm\."
    assert re.search(sentence, text_of(result.report))
