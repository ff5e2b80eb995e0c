import numpy as np
import polars as pl
import pytest
from lines import changed, quick_profile

import hcm_monitor
from hcm_monitor import HcmError
from hcm_monitor.model.saved import load_model
from hcm_monitor.sample.line import simulate
from hcm_monitor.training import preparation


def fit(logs, folder, profile=None, **options):
    return hcm_monitor.train(logs, profile=profile or quick_profile(["bow"]), model=folder, **options)


def scored(logs, folder):
    return hcm_monitor.score(logs, model=folder, out=folder.parent / "run", report=False, overwrite=True)


@pytest.fixture(scope="module")
def small():
    return simulate(20, seed=2, measured=1).logs


def test_a_seed_repeats_exactly_whatever_the_row_order(small, tmp_path):
    first = fit(small, tmp_path / "a", seed=3).model_id
    assert fit(small.reverse(), tmp_path / "b", seed=3).model_id == first
    assert fit(small, tmp_path / "c", seed=4).model_id != first


def test_three_lots_and_sixty_wafers_are_enough(tmp_path):
    logs = simulate(3, measured=1).logs.filter(pl.col("wafer_id") <= "20")
    calibration = fit(logs, tmp_path, quick_profile(["thickness"]) | {"calibration": {}}).calibration
    assert calibration.percentile == 75
    assert "95 needs 19 lots" in calibration.notes[0]


def test_two_lots_are_refused_with_the_number_needed(small, tmp_path):
    with pytest.raises(HcmError, match="in 2 lots; training needs 20 in 3"):
        fit(small.head(50), tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_of_too_many_wafers_the_measured_lots_are_kept(small, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "MOST_WAFERS", 150)
    logs = small.with_columns(bow=pl.when(pl.col("lot_id") > "L00015").then("bow"))
    assert fit(logs, tmp_path / "model").quality["bow"].lots == 5


def test_outliers_are_listed_and_not_learned(small, tmp_path):
    result = fit(changed(small, 30, bow=4000.0), tmp_path / "model")
    assert result.wild == [{"lot": "L00002", "wafer": "06", "measurement": "bow", "value": 4000.0}]
    assert result.quality["bow"].error < 1.2


def test_a_rare_product_far_from_the_rest_is_no_outlier(small, tmp_path):
    rare = pl.col("lot_id") == "L00007"
    logs = small.with_columns(
        product=pl.when(rare).then(pl.lit("P9")).otherwise("product"), bow=pl.col("bow") + 500 * rare
    )
    assert fit(logs, tmp_path / "model").wild == []


def test_large_targets_and_no_context_lose_nothing(small, tmp_path):
    profile = quick_profile() | {"columns": {"lot": "lot_id", "wafer": "wafer_id"}}
    profile["measurements"] = {"bow": {"columns": ["bow"]}}
    plain = fit(small, tmp_path / "a", profile).quality["bow"].error
    assert fit(small.with_columns(pl.col("bow") + 1e9), tmp_path / "b", profile).quality[
        "bow"
    ].error == pytest.approx(plain, rel=0.05)


def test_an_unpredictable_measurement_is_called_so_everywhere(small, night, tmp_path):
    noise = np.random.default_rng(0).normal(size=small.height)
    quality = fit(small.with_columns(bow=noise), tmp_path / "model").quality["bow"]
    assert not quality.beats_baseline
    assert not quality.u_ranks_errors
    page = hcm_monitor.score(night, model=tmp_path / "model", out=tmp_path / "run").report.read_text()
    assert "the model cannot predict bow" in page
    assert "no better than" in (tmp_path / "model/card.html").read_text()


@pytest.mark.parametrize(
    ("origin", "training"),
    [
        ("zero", {}),
        ("mean", {"loss": "huber"}),
        ("learned", {"loss": "smooth_l1"}),
        ("mean", {"mixup": 0.4, "lambda_norm": 0.01}),
        ("learned", {"loss": "power", "power": 3}),
    ],
)
@pytest.mark.slow
def test_every_origin_and_loss_learns(past, tmp_path, origin, training):
    profile = quick_profile(["warp"], steps=300 if origin == "learned" else 600, **training)
    profile["measurements"]["warp"] = {"columns": ["bow"], "origin": origin}
    quality = fit(past, tmp_path / "model", profile).quality["warp"]
    assert quality.error < 0.6 * quality.baseline_error


def test_a_collapsed_u_is_an_error_and_no_model(small, tmp_path):
    profile = quick_profile(["bow"], lambda_norm=1e4, steps=1000)
    with pytest.raises(HcmError, match=r"u collapsed for bow.*lambda_norm"):
        fit(small, tmp_path / "model", profile)
    assert not (tmp_path / "model").exists()


def test_diverged_training_is_an_error_and_no_model(small, tmp_path):
    profile = quick_profile(["bow"], loss="power", power=8, lambda_norm=1e300)
    with pytest.raises(HcmError, match="diverged for bow"):
        fit(small, tmp_path / "model", profile)
    assert not (tmp_path / "model").exists()


def test_a_fabs_own_prediction_gains_u(tmp_path):
    line = simulate(100, seed=5, measured=1)
    logs = line.logs.with_columns(legacy=line.truth["best_bow"])
    profile = quick_profile(["bow"], steps=800)
    profile["measurements"]["bow"]["origin"] = {"column": "legacy"}
    fit(logs.head(2000), tmp_path / "model", profile)
    wafers = scored(changed(logs.tail(500), 499, legacy=None), tmp_path / "model").wafers()
    assert np.corrcoef(wafers["u_bow"][:-1], line.truth["noise_bow"][-500:-1])[0, 1] > 0.8
    assert (wafers["pred_bow"] - logs["legacy"][-500:]).abs().max() < 1e-9
    assert wafers.select("status", "note").row(-1) == ("unscored", "the origin of bow is missing")


def test_an_origin_that_no_measured_wafer_has_is_refused(small, tmp_path):
    profile = quick_profile(["bow"])
    profile["measurements"]["bow"]["origin"] = {"column": "legacy"}
    with pytest.raises(HcmError, match="bow has 0 measured wafers"):
        fit(small.with_columns(legacy=pl.lit(None, pl.Float64)), tmp_path / "model", profile)


def test_under_hcm_mix_a_class_takes_the_authors_score_and_finds_its_mistakes(small, tmp_path):
    grade = pl.when(pl.col("bow") > 1).then(pl.lit("high")).otherwise(pl.lit("low"))
    profile = quick_profile(steps=400, mixup=1)
    profile["measurements"] = {"grade": {"columns": ["grade"], "kind": "class", "origin": "zero"}}
    assert fit(small.with_columns(grade=grade), tmp_path / "model", profile).quality["grade"].spearman > 0.25
    assert load_model(tmp_path / "model").model.network.heads["grade"].mixed_classes


def test_classes_beside_geometry_with_a_rare_and_a_new_one(small, night, tmp_path):
    grade = pl.when(pl.col("bow") > 1).then(pl.lit("high")).when(pl.col("bow") <= 1).then(pl.lit("low"))
    profile = quick_profile(["warp"], steps=400)
    profile["measurements"]["grade"] = {"columns": ["grade"], "kind": "class"}
    quality = fit(
        changed(small.with_columns(grade=grade), 3, grade="rare"), tmp_path / "model", profile
    ).quality["grade"]
    assert quality.error < 0.5 * quality.baseline_error
    assert quality.u_ranks_errors
    result = hcm_monitor.score(
        changed(night.with_columns(grade=grade), 0, grade="new"),
        model=tmp_path / "model",
        out=tmp_path / "run",
    )
    assert set(result.wafers()["pred_grade"]) == {"high", "low"}
    assert "mispredicted:grade" in result.wafers()["reasons"][0]
    assert result.report.exists()


def test_awkward_names_work_from_training_to_the_backtest(past, tmp_path):
    names = {
        "tool": "^T$",
        "product": "status",
        "bow": "^휨 [µm]$",
        "incoming_bow": "^in$",
        "dsp_vibration": "row",
    }
    profile = {
        "columns": {
            "lot": "lot_id",
            "wafer": "wafer_id",
            "time": "processed_at",
            "context": ["^T$", "status"],
        },
        "inputs": ["^in$", "row"],
        "measurements": {
            "^b:w$": {"columns": [names["bow"]], "spec": {"by": "status", "values": {"P1": {"upper": 3}}}}
        },
        "training": {"steps": 100},
    }
    logs = past.rename(names)
    assert (
        hcm_monitor.backtest(logs, profile=profile, out=tmp_path / "b").summary["escapes"]["bad_wafers"] > 0
    )
    wafers = hcm_monitor.score(logs.tail(100), model=tmp_path / "b/model", out=tmp_path / "run").wafers()
    assert wafers.columns[3:6] == ["context_^T$", "context_status", "status"]
    assert "out_of_spec:^b:w$" in wafers["reasons"].explode()
