"""`compare`, `retrain` and `rollback`, and the window of `train`."""

import errno
import json
import os
import shutil
from pathlib import Path

import polars as pl
import pytest
from formats import freeze
from lines import run
from page_text import text_of
from small_line import (
    DAY,
    NOISE,
    PAST,
    PROFILE,
    changed_days,
    days,
    error_of,
    id_of,
    on,
    score,
    stored,
    trained,
)

import hcm_monitor
from hcm_monitor.api import retraining as replacing
from hcm_monitor.api import training as learning
from hcm_monitor.calibration.record import load_calibrated
from hcm_monitor.retraining import promotion as promoting
from hcm_monitor.retraining.attempt import Outcome
from hcm_monitor.retraining.promotion import Decision


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return trained(days(PAST), tmp_path_factory.mktemp("first") / "model")


@pytest.fixture
def root(first, tmp_path):
    shutil.copytree(first, tmp_path / "model")
    return tmp_path


@pytest.fixture(scope="module")
def promoted(first, tmp_path_factory):
    """Three nights after b has changed its sign, and then the weekly command, with what it printed."""
    root = tmp_path_factory.mktemp("promoted")
    shutil.copytree(first, root / "model")
    hcm_monitor.calibrate(model=root / "model", percentile=90, tolerance=0.7)
    for day in (5, 6, 7):
        health = score(root, changed_days([day])).record.health
    assert health.verdict == "retrain"
    said = run("retrain", "--model", root / "model", "--history", root / "history", "--by", "night shift")
    assert said.exit_code == 0
    return root, " ".join(said.stdout.split())


@pytest.fixture
def after(promoted, tmp_path):
    return shutil.copytree(promoted[0], tmp_path / "after")


def retrain(root, **options):
    return hcm_monitor.retrain(model=root / "model", history=root / "history", **options)


def learned(root):
    return pl.read_parquet(root / "model/wafers.parquet")


def test_train_keeps_to_its_window_and_leaves_out_the_lots_named(tmp_path):
    days(range(3)).write_parquet(tmp_path / "logs.parquet")
    (tmp_path / "p.yaml").write_text(json.dumps(PROFILE))
    words = [
        "train",
        tmp_path / "logs.parquet",
        "--profile",
        tmp_path / "p.yaml",
        "--model",
        tmp_path / "model",
    ]
    for options, cause in {
        ("--exclude-lot", "L25"): "no lot 'L25'",
        ("--since", "Tuesday"): "not a time",
        ("--since", "2027-01-01"): "No wafer is left",
    }.items():
        assert cause in run(*words, *options).stderr
    assert (
        run(*words, "--since", "2026-01-02", "--until", "2026-01-03", "--exclude-lot", "L0025").exit_code == 0
    )
    assert set(learned(tmp_path)["lot"]) == set(days([1])["lot"]) - {"L0025"}


def test_after_a_change_the_candidate_is_promoted_and_errs_as_little_as_the_noise(promoted, first, tmp_path):
    root, said = promoted
    model = root / "model"
    assert f"Promoted model {id_of(model)} in the place of {id_of(first)}." in said
    assert error_of(first, changed_days([9, 10]), tmp_path / "run") > 4 * NOISE
    assert error_of(model, changed_days([9, 10]), tmp_path / "run") < 1.15 * NOISE
    assert "L0159" in learned(root)["lot"]  # which was held out
    (entry,) = stored(model, "promotions.json")["entries"]
    assert (entry["by"], entry["replaced"], entry["model"]) == ("night shift", id_of(first), id_of(model))
    assert entry["evidence"]["measurements"]["y"]["error"]["high"] < 0.5
    assert "The second model is better" in (model / "comparison.html").read_text("utf-8")
    profile = load_calibrated(model).profile
    assert (profile.calibration.percentile, profile.measurements["y"].tolerance) == (90, 0.7)


def test_health_has_no_blind_night_after_a_promotion_or_a_rollback(after):
    night = score(after, changed_days([8]).with_columns(y=None))
    assert night.record.health.verdict == "healthy"
    hcm_monitor.rollback(model=after / "model")
    assert score(after, changed_days([9]).with_columns(y=None)).record.health.verdict == "retrain"


def test_a_second_retrain_waits_for_new_lots(after):
    result = retrain(after)
    assert (result.promoted, result.comparison) == (False, None)
    assert "new to the model" in result.reasons[0]


def test_a_dry_run_says_what_it_would_do_and_changes_nothing(root):
    before = {path: path.read_bytes() for path in (root / "model").iterdir()}
    result = hcm_monitor.retrain(changed_days([5, 6]), model=root / "model", dry_run=True)
    assert (result.would_promote, result.promoted) == (True, False)
    assert {path: path.read_bytes() for path in (root / "model").iterdir()} == before


def test_on_a_steady_line_the_model_is_kept(root):
    result = hcm_monitor.retrain(days([5, 6]), model=root / "model")
    assert not result.promoted
    assert "not clearly better in any measurement" in result.reasons[0]


@pytest.mark.slow
def test_results_on_the_wrong_wafers_promote_nothing_though_they_make_the_model_look_worse(root):
    logs = days([5, 6, 7]).with_columns(pl.col("y").shuffle(0))
    result = hcm_monitor.retrain(logs, model=root / "model")
    assert result.comparison.overall.measurements["y"].error.change < 0.9
    assert not result.promoted
    assert "each result has the right wafer id" in " ".join(result.reasons)


@pytest.mark.slow
def test_a_gauge_that_loses_its_gain_promotes_nothing_without_the_users_word(root):
    logs = days([5, 6, 7]).with_columns(y=0.25 + 0.5 * (pl.col("y") - 0.25))
    result = hcm_monitor.retrain(logs, model=root / "model")
    assert not result.promoted
    assert "vary only" in " ".join(result.reasons)
    assert hcm_monitor.retrain(logs, model=root / "model", since=on(5), dry_run=True).would_promote


@pytest.mark.parametrize("gauges", [["G2"], ["G1", "G2"]])
def test_the_readings_of_a_stuck_gauge_are_left_out(root, gauges):
    is_stuck = pl.col("gauge").is_in(gauges)
    logs = days([5, 6, 7]).with_columns(y=pl.when(is_stuck).then(0.25).otherwise("y"))
    result = hcm_monitor.retrain(logs, model=root / "model")
    assert not result.promoted
    assert {lot for each in result.left_out for lot in each.lots} == set(logs.filter(is_stuck)["lot"])


@pytest.mark.slow
def test_a_seldom_taken_measurement_does_not_hold_all_lots_out_and_named_lots_are_not_learned(tmp_path):
    def with_z(logs):
        return logs.with_columns(z=pl.when(pl.col("lot").str.tail(1) == "0").then(pl.col("c").round(0)))

    profile = PROFILE | {"measurements": PROFILE["measurements"] | {"z": {"columns": ["z"]}}}
    model = tmp_path / "model"
    hcm_monitor.train(with_z(days(range(8))), profile=profile, model=model)
    assert "z has 2" in hcm_monitor.retrain(with_z(days([8])), model=model).reasons[0]
    logs = with_z(changed_days(range(8, 13)))
    with pytest.raises(hcm_monitor.HcmError, match="no lot 'L7'"):
        hcm_monitor.retrain(logs, model=model, exclude_lots=["L7"])
    found = hcm_monitor.retrain(logs, model=model, exclude_lots=["L0259"], dry_run=True).comparison
    assert found.overall.measurements["y"].error.second < 1.2 * NOISE
    assert found.overall.measurements["z"].lots == 8
    assert found.period.last < str(logs.filter(lot="L0259")["time"][0]).replace(" ", "T")


@pytest.mark.slow
def test_a_tool_that_pauses_during_a_change_is_not_forgotten(root):
    result = hcm_monitor.retrain(changed_days(range(5, 10)).filter(tool="T1"), model=root / "model")
    assert (result.promoted, result.learned_since, result.notes) == (True, {}, [])
    assert list(result.restated_before) == ["y"]
    assert error_of(root / "model", changed_days([11]).filter(tool="T2"), root / "run") < 1.5 * NOISE


def test_a_new_tool_is_taken_in_while_faults_are_left_out_and_incidents_and_tracker_carry_on(root):
    is_new = pl.col("lot").str.tail(1).is_in(["2", "6"])
    logs = days(range(5, 10)).with_columns(tool=pl.when(is_new).then(pl.lit("T3")).otherwise("tool"))
    is_misread = (pl.col("gauge") == "G2") & (DAY >= 6)
    is_spoilt = (pl.col("tool") == "T2") & (DAY >= 8)
    logs = logs.with_columns(pl.col("y") + 2.0 * is_misread - 3.0 * is_spoilt)
    for day in range(5, 9):
        incidents = {each.kind: each.id for each in score(root, logs.filter(day == DAY)).record.incidents}
    hcm_monitor.ack(incidents["process_shift"], history=root / "history", as_="real")

    result = retrain(root)
    assert result.promoted
    assert "knows tool T3" in " ".join(result.reasons)
    assert {each.incident for each in result.left_out} == {
        incidents["process_shift"],
        incidents["gauge_shift"],
    }
    taught = set(learned(root).drop_nulls("value_y")["lot"])
    assert not taught & set(logs.filter(is_misread | is_spoilt)["lot"])

    night = score(root, logs.filter(DAY == 9).with_columns(y=None))
    tonight = night.wafers().filter(~pl.col("updated"))
    assert tonight.filter(tool="T2")["shift_y"].median() == pytest.approx(-3, abs=0.4)
    assert {each.id: each.change for each in night.record.incidents} == {
        incidents["process_shift"]: "continuing",
        incidents["gauge_shift"]: "continuing",
        incidents["new_context"]: "ended",
    }
    assert set(logs.filter(DAY == 9, is_spoilt)["lot"]) <= set(night.lots().filter(action="hold")["lot"])


def test_a_gain_in_something_else_does_not_end_the_hold_of_an_unanswered_shift(root):
    (incident,) = score(root, changed_days([5, 6]).with_columns(pl.col("y") + 2)).record.incidents
    result = retrain(root)
    assert not result.promoted
    assert f"treats incident {incident.id} as normal" in " ".join(result.reasons)


@pytest.mark.slow
def test_a_shift_of_the_whole_line_is_learned_only_once_it_is_accepted(root):
    """With one gauge, it could as well be the gauge's."""
    logs = days(range(5, 10)).with_columns(pl.col("y") + 1.5 * (DAY >= 5), gauge=pl.lit("G1"))
    for day in (5, 6, 7):
        (incident,) = score(root, logs.filter(day == DAY)).record.incidents
    result = retrain(root)
    assert not result.promoted
    assert incident.id in result.reasons[-1]
    hcm_monitor.ack(incident.id, history=root / "history", as_="fine")
    assert retrain(root).promoted
    assert error_of(root / "model", logs.filter(DAY >= 8), root / "later") < 1.15 * NOISE
    assert [each.change for each in score(root, logs.filter(DAY == 8)).record.incidents] == ["ended"]


def test_rollback_restores_the_last_model_under_todays_specs_and_only_once(after, first):
    model = after / "model"
    tighter = {"y": PROFILE["measurements"]["y"] | {"spec": {"upper": 3}}}
    hcm_monitor.calibrate(model=model, profile=PROFILE | {"measurements": tighter})
    assert f"Restored model {id_of(first)}" in run("rollback", "--model", model, "--note", "too soon").stdout
    assert load_calibrated(model).profile.measurements["y"].spec.upper == 3
    assert not (model / "comparison.html").exists()
    last = stored(model, "promotions.json")["entries"][-1]
    assert (last["action"], last["reasons"]) == ("rollback", ["too soon"])
    again = run("rollback", "--model", model)
    assert (again.exit_code, "no earlier model" in again.stderr) == (1, True)


def test_rollback_replaces_a_damaged_model_and_makes_no_folder_where_there_is_none(after, first):
    (after / "model/weights.safetensors").unlink()
    assert "damaged" in hcm_monitor.rollback(model=after / "model").notes[0]
    assert load_calibrated(after / "model").saved.id == id_of(first)
    assert "no model here" in run("rollback", "--model", after / "typo").stderr
    assert not (after / "typo").exists()


@pytest.fixture
def promote(first, promoted, tmp_path, monkeypatch):
    """`retrain`, but with a candidate that is trained already."""

    def attempt(self, wafers, into):
        for name in promoting.MODEL_FILES:
            shutil.copy(promoted[0] / "model" / name, into)
        return Outcome(decision=Decision(True, ["better"]), comparison=comparison)

    models = [first, promoted[0] / "model"]
    comparison = hcm_monitor.compare(changed_days([8]), model=models, out=tmp_path / "evidence").comparison
    monkeypatch.setattr(replacing.Attempt, "run", attempt)
    monkeypatch.setattr(replacing, "alerts_for_learning", lambda *_: [])
    return lambda model: hcm_monitor.retrain(days([5]).head(10), model=model)


def test_only_the_last_few_models_are_kept(root, promote):
    for _ in range(promoting.KEPT_MODELS + 2):
        promote(root / "model")
    assert len(list((root / "model/earlier").iterdir())) == promoting.KEPT_MODELS
    assert len(stored(root / "model", "promotions.json")["entries"]) == promoting.KEPT_MODELS + 2


@pytest.mark.parametrize("verb", ["retrain", "rollback"])
def test_a_kill_or_a_full_disk_at_any_write_leaves_one_whole_model(
    verb, root, promoted, promote, monkeypatch
):
    """A kill leaves the disk as it was at that moment, which is also what a `score` would find then."""
    start = shutil.copytree(root / "model" if verb == "retrain" else promoted[0] / "model", root / "start")
    act = promote if verb == "retrain" else lambda model: hcm_monitor.rollback(model=model)
    both = [id_of(root / "model"), id_of(promoted[0] / "model")][:: 1 if verb == "retrain" else -1]
    writes = 0

    def failing(real):
        def write(*arguments, **options):
            nonlocal writes
            writes += 1
            if writes == limit:
                shutil.copytree(model, root / f"killed {limit}")
            if writes >= limit:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments, **options)

        return write

    found = []
    for limit in range(1, 200):
        model, writes = shutil.copytree(start, root / f"full {limit}"), 0
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "fsync"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                act(model)
                is_done = True
            except hcm_monitor.HcmError as error:
                is_done = False
                assert "space" in str(error)
        assert load_calibrated(model).saved.id == both[is_done]
        if writes < limit:
            break
        found.append(load_calibrated(root / f"killed {limit}").saved.id)
    assert found == sorted(found, key=both.index)
    assert set(found) == set(both)

    half_done = root / f"killed {found.index(both[1]) + 3}"
    assert error_of(half_done, days([9]), root / "run") == error_of(model, days([9]), root / "run")
    hcm_monitor.calibrate(model=half_done)
    assert (id_of(half_done), (half_done / "incoming").exists()) == (both[1], False)


def test_a_score_that_a_promotion_overtakes_uses_one_model_throughout(root, first, promote):
    def overtake(stage, done, total):
        if id_of(root / "model") == id_of(first):
            promote(root / "model")

    logs = days([9]).drop("y")
    night = hcm_monitor.score(logs, model=root / "model", out=root / "a", progress=overtake)
    assert night.record.model.id == id_of(first) != id_of(root / "model")
    assert night.wafers().equals(hcm_monitor.score(logs, model=first, out=root / "b", report=False).wafers())


def test_a_calibration_that_a_promotion_overtakes_is_not_written(root, promote, monkeypatch):
    real = learning.calibrate_table

    def overtaken(*arguments, **options):
        promote(root / "model")
        return real(*arguments, **options)

    monkeypatch.setattr(learning, "calibrate_table", overtaken)
    with pytest.raises(hcm_monitor.HcmError, match="replaced meanwhile"):
        hcm_monitor.calibrate(model=root / "model")
    assert load_calibrated(root / "model").profile.calibration.percentile == 90


def test_a_model_of_format_1_asks_for_logs_and_is_replaced_with_them(tmp_path):
    root = shutil.copytree(Path(freeze.__file__).parent / "1", tmp_path / "frozen")
    with pytest.raises(hcm_monitor.HcmError, match=r"format 1 .* Name their logs"):
        retrain(root)
    old = id_of(root / "model")
    result = retrain(root, logs=freeze.logs(60, first_lot=0))
    assert result.promoted, result.reasons
    folders = {name: root / name for name in ("model", "history")}
    assert (
        hcm_monitor.score(freeze.logs(2, first_lot=60), out=root / "next", **folders).record.counts.wafers
        == 50
    )
    assert hcm_monitor.rollback(model=root / "model").model_id == old


def test_compare_tells_better_from_worse_overall_and_by_tool(after, first):
    for day in (8, 9):
        score(after, changed_days([day]))
    models = ["--model", first, "--model", after / "model"]
    said = run("compare", "--history", after / "history", *models, "--out", after / "c").stdout
    assert said.startswith("Better.")
    assert "Left out, since a model was trained on them: 60 lots" in " ".join(said.split())
    found = stored(after / "c", "comparison.json")
    assert (found["overall"]["lots"], found["overall"]["measurements"]["y"]["wafers"]) == (40, 200)
    assert [(each["value"], each["measurements"]["y"]["verdict"]) for each in found["by_context"]] == [
        ("T1", "better"),
        ("T2", "better"),
    ]
    assert hcm_monitor.compare(days([8]), model=[first, after / "model"], out=after / "d").verdict == "worse"


def test_compare_cannot_tell_two_seeds_apart_and_refuses_lots_that_either_has_seen(first, tmp_path):
    models = [first, trained(days(PAST), tmp_path / "other", seed=5)]
    verdicts = [
        hcm_monitor.compare(days([day]), model=models, out=tmp_path / str(day)).verdict
        for day in range(5, 15)
    ]
    assert verdicts.count("cannot tell") >= 9
    with pytest.raises(hcm_monitor.HcmError, match=r"trained on 20 of these lots.* --since '2026-01-05 23:5"):
        hcm_monitor.compare(days([4, 5]), model=models, out=tmp_path / "c")
    result = hcm_monitor.compare(days([4, 5]), model=models, out=tmp_path / "c", since=on(5))
    assert (result.comparison.overall.lots, result.comparison.notes) == (20, [])


def test_compare_says_when_the_specs_differ(root, first):
    tighter = {"y": PROFILE["measurements"]["y"] | {"spec": {"upper": 3}}}
    hcm_monitor.calibrate(model=root / "model", profile=PROFILE | {"measurements": tighter})
    result = hcm_monitor.compare(days([5]), model=[first, root / "model"], out=root / "c")
    assert "different specs for y" in text_of(result.report)


@pytest.mark.slow
def test_a_backtest_shows_what_a_schedule_would_have_gained(tmp_path):
    pl.concat([days(range(3)), changed_days(range(3, 9))]).write_parquet(tmp_path / "logs.parquet")
    (tmp_path / "p.yaml").write_text(json.dumps(PROFILE))
    words = ["backtest", tmp_path / "logs.parquet", "--profile", tmp_path / "p.yaml", "--out", tmp_path / "b"]
    assert run(*words, "--retrain-every", "12h").exit_code == 2
    said = run(*words, "--train-share", "0.34", "--measure-share", "0.5", "--retrain-every", "4d").stdout
    assert "Retraining every 4 days replaced the model in 1 of 1 attempt." in " ".join(said.split())
    error = stored(tmp_path / "b", "backtest.json")["retraining"]["comparison"]["overall"]["measurements"][
        "y"
    ]["error"]
    assert error["second"] < 1.3 * NOISE < 4 * NOISE < error["first"]
    assert "What retraining would have gained" in (tmp_path / "b/report.html").read_text("utf-8")
