import polars as pl
import pytest
from lines import quick_profile, run

import hcm_monitor
from hcm_monitor import HcmError
from hcm_monitor.sample.line import simulate


def test_a_promise_that_the_lots_cannot_keep_gives_the_number_and_the_alternatives(own_model):
    result = run("calibrate", "--model", own_model, "--percentile", 99)
    assert result.exit_code == 1
    assert "needs 99 calibration lots, and there are 60" in result.stderr
    assert "--percentile 98" in result.stderr
    assert "--per wafer" in result.stderr


def test_per_wafer_is_the_plain_percentile(own_model):
    calibration = hcm_monitor.calibrate(model=own_model, percentile=90, per="wafer").calibration
    u = pl.read_parquet(own_model / "unseen.parquet")["u_bow"]
    assert (u > calibration.measurements["bow"].threshold).mean() == pytest.approx(0.1, abs=0.005)


def test_wafers_from_training_are_refused(own_model, past):
    with pytest.raises(HcmError, match="trained on 25 of these wafers"):
        hcm_monitor.calibrate(past.head(25), model=own_model)


def test_too_few_measured_wafers_give_no_interval(own_model):
    with pytest.raises(HcmError, match="90% intervals need 9 measured wafers"):
        hcm_monitor.calibrate(simulate(20, first_lot=100, measured=0.005).logs, model=own_model)


def test_a_past_excursion_is_listed_and_can_be_left_out(own_model):
    logs = simulate(25, first_lot=100, excursions={4: "dsp_slurry_flow"}).logs
    blind = hcm_monitor.calibrate(logs, model=own_model).calibration
    assert blind.setting_lots[0]["lot"] == "L00105"
    sharp = hcm_monitor.calibrate(logs, model=own_model, exclude_lots="L00105").calibration
    assert sharp.novelty_limit < 0.7 * blind.novelty_limit


@pytest.mark.parametrize(
    "option",
    [
        "--tolerance=0.3",
        "--tolerance=tkh=0.3",
        "--tolerance=bow=x",
        "--tolerance=bow=-1",
        "--percentile=100",
        "--exclude-lot=none",
    ],
)
def test_a_wrong_option_is_wrong_usage_and_keeps_the_calibration(own_model, option):
    before = (own_model / "calibration.json").read_bytes()
    assert run("calibrate", "--model", own_model, option).exit_code == 2
    assert (own_model / "calibration.json").read_bytes() == before


def test_specs_and_tolerances_by_product_need_no_training_and_stay(own_model, night, tmp_path):
    profile = quick_profile()
    profile["measurements"]["bow"] |= {
        "tolerance": {"by": "product", "values": {"P1": 0.01}},
        "spec": {"by": "product", "values": {"P1": {"upper": -50}}},
    }
    hcm_monitor.calibrate(model=own_model, profile=profile)
    hcm_monitor.calibrate(model=own_model)
    result = hcm_monitor.score(night, model=own_model, out=tmp_path / "run", report=False)
    found = (
        result.wafers()
        .group_by("product")
        .agg(pl.col("reasons").list.contains(r).mean().alias(r) for r in ("uncertain:bow", "out_of_spec:bow"))
    )
    assert found.sort("product").rows() == [("P1", 1, 1), ("P2", pytest.approx(0, abs=0.05), 0)]
    assert result.summary["unchecked"] == ["bow on product P2"]


@pytest.mark.parametrize("fault", [0.7, 40])
def test_one_lots_novelty_leaves_the_limits_on_u_alone_and_is_named(own_model, fault):
    healthy = simulate(25, first_lot=100).logs
    logs = healthy.with_columns(pl.col("dsp_motor_current") + fault * (pl.col("lot_id") == "L00105"))
    before = hcm_monitor.calibrate(healthy, model=own_model).calibration
    after = hcm_monitor.calibrate(logs, model=own_model).calibration
    for name in ("ttv", "bow", "warp"):
        assert after.measurements[name].threshold < 1.35 * before.measurements[name].threshold
    assert after.setting_lots[0].items() >= {"lot": "L00105", "score": "novelty"}.items()
    assert any("novelty" in note and "--exclude-lot L00105" in note for note in after.notes)
    assert not any("L00105" in note for note in before.notes)


def test_each_measurement_counts_only_the_wafers_that_it_flags(own_model):
    unseen = pl.read_parquet(own_model / "unseen.parquet").drop_nulls("baseline_bow")
    tolerance = {"bow": unseen["u_bow"].quantile(0.7), "warp": 100, "thickness": 0.1}
    found = hcm_monitor.calibrate(model=own_model, tolerance=tolerance).calibration.measurements
    error = (unseen["measured_bow"] - unseen["pred_bow"]).abs()
    error_share = error.filter(unseen["u_bow"] > tolerance["bow"]).sum() / error.sum()
    assert found["bow"].outcome.flagged_share == pytest.approx(0.3, abs=0.005)
    assert found["bow"].outcome.flagged_error_share == pytest.approx(error_share)
    assert (found["warp"].outcome.flagged_share, found["warp"].outcome.flagged_error_share) == (0, 0)
