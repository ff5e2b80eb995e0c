"""What one wafer's measurement does to the predictions of others."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from lines import IDS, TARGETS, quick_profile
from page_text import text_of
from polars.testing import assert_frame_equal

import hcm_monitor
from hcm_monitor.sample.line import SITE_NAMES, simulate

SIGMA = 0.17  # µm: about the shared model's error in thickness
SAMPLED = pl.col("wafer_id").is_in(["03", "13", "23"])
LOT = pl.col("lot_id").rank("dense") - 1
REPORTED = pl.col("^(pred|lower|upper|u|sigma)_.*$")
LINE = simulate(24, seed=1, first_lot=60)
LOGS = LINE.logs.drop(TARGETS)


def results(shift=0, sites=SITE_NAMES, rows=SAMPLED):
    truth = LINE.truth.with_columns(pl.col(sites) + SIGMA * shift)
    return truth.filter(rows).select(*IDS, *TARGETS)


def where(condition):
    return LOGS.select(condition).to_series().to_numpy()


def moves(wafers, healthy):
    """(wafers, sites), in σ."""
    predicted = [f"pred_{site}" for site in SITE_NAMES]
    return (wafers[predicted].to_numpy() - healthy[predicted].to_numpy()) / SIGMA


def widening(wafers, healthy, condition):
    return (wafers["sigma_thickness"] / healthy["sigma_thickness"]).filter(where(condition)).mean()


def has(wafers, reason):
    return wafers["reasons"].list.contains(reason).to_numpy()


@pytest.fixture
def score(model, tmp_path):
    def run(metrology, logs=LOGS, **options):
        folders = {"model": model, "out": tmp_path / "run", "overwrite": True, "report": False}
        return hcm_monitor.score(logs, metrology=metrology, **folders | options)

    return run


@pytest.fixture(scope="module")
def healthy(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("healthy") / "run"
    return hcm_monitor.score(LOGS, metrology=results(), model=model, out=out, report=False).wafers()


@pytest.mark.parametrize("shift", [2, -8, 1e4])
def test_no_prediction_depends_on_its_own_wafers_measurement(score, shift):
    in_a_step = 5 * (LOT >= 20)
    own = (LOT == 21) & (pl.col("wafer_id") == "13")
    before = score(results(in_a_step)).wafers().select(REPORTED)
    after = score(results(in_a_step + shift * own)).wafers().select(REPORTED)
    rounding = 1e-6 if shift < 100 else 2e-2  # a faulty record makes room for another neighbour
    assert_frame_equal(after.filter(where(own)), before.filter(where(own)), rel_tol=rounding)
    assert not after.filter(where(~own)).equals(before.filter(where(~own)))


def test_a_reworked_wafer_does_not_see_the_measurement_of_its_first_pass(score, tmp_path):
    own = (LOT == 23) & (pl.col("wafer_id") == "13")
    again = LOGS.filter(own).with_columns(pl.col("processed_at") + pl.duration(hours=5))
    predictions = []
    for shift in (0, 2):
        history = tmp_path / f"history {shift}"
        score(results(shift * own), history=history)
        score(None, again, history=history)
        predictions.append(pl.read_parquet(history / "runs/000002/predictions.parquet").select(REPORTED))
    assert predictions[0].height == 1
    assert_frame_equal(*predictions, rel_tol=1e-6)


def test_three_wafers_that_agree_move_their_lot_and_flag_it_but_leave_other_tools_alone(score, healthy):
    result = score(results(7 * (LOT == 22)), report=True)
    wafers = result.wafers()
    assert moves(wafers, healthy)[where(LOT == 22)].mean() == pytest.approx(7, abs=1.5)
    assert has(wafers, "mispredicted:thickness")[where((LOT == 22) & SAMPLED)].any()
    assert "a change that begins in this lot" in text_of(result.report)

    other_tools = pl.col("tool") != pl.col("tool").filter(LOT == 22).first()
    assert np.abs(moves(wafers, healthy)[where(other_tools)]).max() < 0.3
    assert widening(wafers, healthy, other_tools) < 1.1


@pytest.mark.parametrize(("shift", "has_dead_site"), [(30, False), (150, False), (30, True)])
def test_a_lots_unmeasured_wafers_are_flagged_when_its_sample_is_out_of_spec(score, shift, has_dead_site):
    readings = results(shift * (LOT == 10))
    wafers = score(
        readings.with_columns(thk_03=pl.col("thk_03") * (~(LOT == 10) | (not has_dead_site)))
    ).wafers()
    assert has(wafers, "out_of_spec:thickness")[where(LOT == 10)].all()
    assert not has(wafers, "out_of_spec:thickness")[where(LOT != 10)].any()


def test_a_step_in_one_tool_reaches_its_next_lot_which_nobody_measured(score, healthy):
    stepped = (pl.col("tool") == "DSP-4") & (LOT >= 8)
    wafers = score(results(5 * stepped, rows=SAMPLED & (LOT < 23))).wafers()
    assert moves(wafers, healthy)[where(LOT == 23)].mean() == pytest.approx(5, abs=1)
    assert np.abs(moves(wafers, healthy)[where(LOT == 22)]).mean() < 0.3


def test_a_step_that_is_followed_well_does_not_keep_u_high(score, healthy):
    wafers = score(results(5 * (pl.col("tool") == "DSP-4"))).wafers()
    assert (wafers["u_thickness"] / healthy["u_thickness"]).filter(where(LOT == 23)).mean() < 1.2


def test_one_tools_noise_widens_its_intervals_alone(score, healthy):
    noisy = pl.col("tool") == "DSP-4"
    truth = LINE.truth.with_columns(
        pl.col(s) + 2 * (pl.col(s) - pl.col(f"best_{s}")) * noisy for s in SITE_NAMES
    )
    wafers = score(truth.filter(SAMPLED).select(*IDS, *TARGETS)).wafers()
    assert widening(wafers, healthy, noisy) > 1.7
    assert widening(wafers, healthy, ~noisy) < 1.15


def test_a_fault_at_the_edge_moves_the_edge_alone(score, healthy):
    moved = moves(score(results(6 * (LOT == 23), SITE_NAMES[5:])).wafers(), healthy)[where(LOT == 23)]
    assert moved[:, 5:].mean() == pytest.approx(6, abs=1.5)
    assert np.abs(moved[:, :5].mean()) < 1


def test_one_bad_reading_moves_nothing(score, healthy):
    bad = (LOT == 23) & (pl.col("wafer_id") == "13")
    wafers = score(results(12 * bad)).wafers()
    assert np.abs(moves(wafers, healthy)).max() < 0.7
    assert has(wafers, "mispredicted:thickness")[where(bad)].all()


def test_a_bad_reading_that_is_the_only_evidence_flags_no_other_wafer(score):
    bad = (LOT == 12) & (pl.col("wafer_id") == "13")
    statuses = [score(each).wafers()["status"] for each in (None, results(60, rows=bad))]
    assert (statuses[0] != statuses[1]).filter(where(~bad)).mean() < 0.005


@pytest.fixture
def with_gauges(own_model):
    profile = quick_profile()
    profile["columns"]["gauge"] = "gauge"
    return hcm_monitor.calibrate(model=own_model, profile=profile).model


def test_a_gauge_is_not_blamed_for_a_step_while_the_other_one_is_idle(score, with_gauges, healthy):
    gauge = pl.when(LOT < 6, LOT % 2 == 0).then(pl.lit("A")).otherwise(pl.lit("B"))
    wafers = score(results(10 * (LOT >= 16)).with_columns(gauge=gauge), model=with_gauges).wafers()
    assert moves(wafers, healthy)[where(LOT >= 16)].mean() == pytest.approx(10, abs=1)


@pytest.mark.parametrize("on_b", [LOT % 3 == 0, pl.col("wafer_id") == "13"], ids=["by lot", "by wafer"])
def test_a_gauges_offset_stays_out_of_the_predictions(score, with_gauges, healthy, on_b):
    gauge = pl.when(on_b).then(pl.lit("B")).otherwise(pl.lit("A"))
    readings = results(5 * (on_b & (LOT >= 9))).with_columns(gauge=gauge)
    wafers = score(readings, model=with_gauges).wafers()
    assert np.abs(moves(wafers, healthy).mean(1)).max() < 1
    assert widening(wafers, healthy, LOT >= 9) < 1.2


def test_a_new_product_leaves_the_others_intervals_alone(score, healthy):
    new = (LOT == 22) & (pl.col("wafer_id") <= "12")
    logs = LOGS.with_columns(product=pl.when(new).then(pl.lit("P3")).otherwise("product"))
    wafers = score(results(40 * new, rows=SAMPLED | new), logs).wafers()
    assert widening(wafers, healthy, LOT != 22) < 1.1


def test_on_a_steady_line_tracking_costs_nothing_and_keeps_the_coverage(score, healthy):
    truth = LINE.truth[SITE_NAMES].to_numpy()

    def error(wafers):
        return np.sqrt(np.mean((wafers[[f"pred_{site}" for site in SITE_NAMES]].to_numpy() - truth) ** 2))

    assert error(healthy) < 1.02 * error(score(None).wafers())
    lower, upper = (
        healthy[[f"{end}_{site}" for site in SITE_NAMES]].to_numpy() for end in ("lower", "upper")
    )
    assert np.mean((lower <= truth) & (truth <= upper)) == pytest.approx(0.9, abs=0.05)


def test_the_order_of_rows_and_the_cut_into_parts_change_nothing(score, healthy, monkeypatch):
    monkeypatch.setattr("hcm_monitor.wafers.first_pass.BUCKET_CELLS", 3000)
    shuffled = score(results().reverse(), LOGS.sample(fraction=1, shuffle=True, seed=0)).wafers()
    shuffled = shuffled.sort("lot", "wafer")
    assert_frame_equal(shuffled.select(REPORTED), healthy.select(REPORTED), rel_tol=1e-4, abs_tol=1e-5)


def test_without_times_a_lot_still_follows_its_sample(past, score, tmp_path):
    profile = quick_profile(["bow"])
    del profile["columns"]["time"]
    hcm_monitor.train(past, profile=profile, model=tmp_path / "model")
    readings = results(6 / SIGMA * (LOT == 5), ["bow"])
    shift = score(readings, model=tmp_path / "model").wafers()["shift_bow"].to_numpy()
    assert shift[where(LOT == 5)].mean() == pytest.approx(6, abs=1.5)
    assert np.abs(shift[where(LOT != 5)]).max() < 1.5


def test_a_model_of_format_1_is_tracked_with_a_history_and_only_then(tmp_path):
    frozen = shutil.copytree(Path(__file__).parents[1] / "formats/1", tmp_path / "frozen")
    night = pl.read_parquet(frozen / "night.parquet")
    options = {"model": frozen / "model", "out": tmp_path / "run", "overwrite": True, "report": False}
    predicted = hcm_monitor.score(night, **options).wafers()["pred_bow"]
    night = night.with_columns(bow=pl.when(pl.int_range(pl.len()) < 4).then(predicted + 15))
    assert set(hcm_monitor.score(night, **options).wafers()["shift_bow"]) == {0}
    tracked = hcm_monitor.score(night, history=tmp_path / "history", **options).wafers()
    assert tracked["shift_bow"].tail(2).mean() == pytest.approx(15, abs=4)


@pytest.fixture(scope="module")
def drifting(tmp_path_factory):
    """A model of a line whose bow wanders where no sensor sees it, its claims, and the lots that follow."""
    logs = simulate(90, seed=6, measured=1).logs
    logs = logs.with_columns(pl.col("bow") + 4 * np.sin(np.arange(logs.height) / 70))
    folder = tmp_path_factory.mktemp("drifting") / "model"
    profile = quick_profile(["bow"], steps=300) | {"earlier_metrology": {"delay": 0, "share": 0.12}}
    quality = hcm_monitor.train(logs.head(1500), profile=profile, model=folder).quality["bow"]
    return folder, quality, logs.tail(750)


def test_the_errors_quoted_with_and_without_measurements_are_those_that_later_lots_get(score, drifting):
    folder, quality, later = drifting

    def error(metrology):
        wafers = score(metrology, later.drop(TARGETS), model=folder).wafers()
        return np.sqrt(((wafers["pred_bow"] - later["bow"]) ** 2).mean())

    assert quality.tracked_error < quality.error / 2
    assert error(later.filter(SAMPLED).select(*IDS, "bow")) == pytest.approx(quality.tracked_error, rel=0.2)
    assert error(None) == pytest.approx(quality.error, rel=0.25)


def test_u_grows_as_the_last_measurement_gets_stale_and_stays_honest(score, drifting):
    folder, _, later = drifting
    metrology = later.filter(SAMPLED, LOT < 15).select(*IDS, "bow")
    wafers = score(metrology, later.drop(TARGETS), model=folder).wafers()
    wafers = wafers.with_columns(error=(pl.col("pred_bow") - later["bow"]).abs())
    fresh, stale = wafers.head(15 * 25), wafers.tail(8 * 25)
    assert stale["u_bow"].mean() > 1.8 * fresh["u_bow"].mean()
    assert fresh["u_bow"].mean() == pytest.approx(fresh["error"].mean(), rel=0.3)
