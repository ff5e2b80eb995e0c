import json
import os
import shutil
import subprocess
import sys

import polars as pl
import pytest
from lines import IDS, TARGETS, changed, run
from polars.testing import assert_frame_equal

import hcm_monitor
from hcm_monitor.sample.line import SITE_NAMES, simulate


@pytest.fixture
def score(model, tmp_path):
    return lambda logs, **options: hcm_monitor.score(
        logs, model=model, out=tmp_path / "run", report=False, overwrite=True, **options
    )


@pytest.fixture
def command(model, tmp_path):
    def call(logs, *options):
        logs.write_parquet(tmp_path / "night.parquet")
        return run("score", tmp_path / "night.parquet", "--model", model, "--out", tmp_path / "run", *options)

    return call


def test_every_wafer_comes_out_in_input_order(score, night):
    inputs = dict.fromkeys(c for c in night.columns if c.startswith("dsp_"))
    logs = changed(changed(night.reverse(), 5, **inputs), 9, wafer_id=None)
    result = score(logs)
    wafers = result.wafers()
    assert wafers["lot"].to_list() == logs["lot_id"].to_list()
    assert wafers.with_row_index().filter(status="unscored")["index"].to_list() == [5, 9]
    assert wafers.select("reasons", "note", "pred_bow").row(5) == (
        ["bad_data"],
        "over half of its inputs have no reading",
        None,
    )
    assert result.lots().filter(lot=logs["lot_id"][5])["status"].item() == "flagged"


def test_column_order_does_not_change_predictions(score, night):
    predicted = pl.col("^(pred|u)_.*$")
    expected = score(night).wafers().select(predicted)
    assert_frame_equal(score(night.select(reversed(night.columns))).wafers().select(predicted), expected)


@pytest.mark.parametrize(
    ("values", "reason", "note"),
    [
        ({"tool": "DSP-9"}, "unfamiliar", "tool DSP-9 is new to the model"),
        (
            {"dsp_coolant_setpoint": 14.7},
            "unfamiliar",
            "dsp_coolant_setpoint changed, and was constant in training",
        ),
        ({"dsp_pressure": None}, "unfamiliar", "dsp_pressure has no reading, and always had one in training"),
        ({"dsp_pressure": 1e9}, "unfamiliar", None),
        ({"dsp_vibration": 2.0, "dsp_pad_hours": 200.0}, "uncertain:warp", None),
        ({"bow": 40.0}, "out_of_spec:bow", None),
        ({"bow": 11.0}, "mispredicted:bow", None),
    ],
)
def test_each_reason_is_given(score, night, values, reason, note):
    wafer = score(changed(night, 0, **values)).wafers().row(0, named=True)
    assert (wafer["status"], wafer["note"]) == ("flagged", note)
    assert reason in wafer["reasons"]


def test_an_interval_across_a_limit_is_near_spec_until_measured(own_model, night, tmp_path):
    def first(logs):
        return (
            hcm_monitor.score(logs, model=own_model, out=tmp_path / "run", report=False, overwrite=True)
            .wafers()
            .row(0, named=True)
        )

    wafer, profile = first(night.drop(TARGETS)), json.loads((own_model / "model.json").read_text())["profile"]
    profile["measurements"]["warp"]["spec"] = {"upper": wafer["pred_warp"] + 0.01}
    hcm_monitor.calibrate(model=own_model, profile=profile)
    assert "near_spec:warp" in first(night.drop(TARGETS))["reasons"]
    assert "near_spec:warp" not in first(changed(night, 0, warp=wafer["pred_warp"]))["reasons"]


def test_a_partly_measured_wafer_uses_the_sites_present(score, night):
    wafer = (
        score(changed(night, 0, **dict.fromkeys(SITE_NAMES[1:]), thk_01=775.0)).wafers().row(0, named=True)
    )
    assert wafer["error_thickness"] == pytest.approx(abs(775 - wafer["pred_thk_01"]))
    assert wafer["measured_ttv"] is None


@pytest.mark.parametrize(
    "lose", [lambda logs: logs.drop("dsp_slurry_ph"), lambda logs: logs.with_columns(dsp_slurry_ph=-999.0)]
)
def test_a_sensor_that_is_silent_all_night_is_no_all_clear(score, night, lose):
    wafers = score(lose(night)).wafers()
    assert set(wafers["status"]) == {"flagged"}
    assert "dsp_slurry_ph has no reading" in wafers["note"][0]


def test_the_input_that_raises_u_is_named(score, night):
    assert score(changed(night, 0, dsp_vibration=1.8)).wafers()["raises_u"][0][0]["input"] == "dsp_vibration"


def test_the_summary_is_the_files_dict_and_its_record_agrees(score, night):
    result = score(night)
    stored = json.loads((result.out / "summary.json").read_bytes())
    assert {
        "format": "hcm-monitor run",
        "format_version": stored["format_version"],
    } | result.summary == stored
    assert result.record.counts.scored == result.summary["counts"]["scored"] == 200


def test_exit_codes(command, night):
    flagged = changed(night, 0, tool="DSP-9")
    assert command(night.head(0)).exit_code == 4
    assert command(flagged).exit_code == 0
    assert command(flagged).exit_code == 1
    assert command(flagged, "--overwrite", "--fail-on-flag").exit_code == 3
    assert command(flagged, "--capacity", 0).exit_code == 2


def test_a_night_mostly_unscored_fails_but_is_written(command, night, tmp_path):
    result = command(
        night.with_columns(pl.when(pl.col("wafer_id") > "06").then(pl.col("^dsp_.*$"))), "--json"
    )
    assert result.exit_code == 1
    assert json.loads(result.stdout)["summary"]["counts"]["unscored"] == 48
    assert (tmp_path / "run" / "report.html").exists()


def test_an_empty_night_never_replaces_a_report(command, night, tmp_path):
    command(night)
    before = (tmp_path / "run" / "report.html").read_bytes()
    assert command(night.head(0), "--overwrite").exit_code == 4
    assert (tmp_path / "run" / "report.html").read_bytes() == before


def test_a_folder_that_is_not_ours_is_never_replaced(command, night, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "summary.json").write_text('{"mine": 1}')
    assert "not a run folder" in command(night, "--overwrite").stderr
    assert (tmp_path / "run" / "summary.json").read_text() == '{"mine": 1}'


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("calibration.json", "hcm-monitor calibrate --model"),
        ("weights.safetensors", "train again"),
        ("model.json", "hcm-monitor train"),
    ],
)
def test_an_incomplete_model_names_the_remedy(own_model, tmp_path, name, remedy):
    (own_model / name).unlink()
    result = run("score", tmp_path, "--model", own_model, "--out", tmp_path / "run")
    assert result.exit_code == 1
    assert remedy in result.stderr


def test_users_text_stays_text_in_csv_and_terminal(command, night, tmp_path):
    lot = "=1+1 [red]\x1b[2J"
    result = command(night.head(25).with_columns(lot_id=pl.lit(lot), tool=pl.lit("@new")), "--capacity", 2)
    assert r"=1+1 [red]\x1b[2J" in result.stdout
    assert pl.read_csv(tmp_path / "run" / "flagged_lots.csv").select("lot", "tool").row(0) == (
        f"'{lot}",
        "'@new",
    )
    assert pl.read_csv(tmp_path / "run" / "measure_next.csv")["lot"][0] == f"'{lot}"


def test_the_measurement_list_is_spread_marked_and_skips_what_is_measured(score, night):
    result = score(changed(night, 1, **dict.fromkeys(TARGETS), dsp_slurry_flow=2.0), capacity=20)
    chosen = pl.read_csv(result.out / "measure_next.csv", schema_overrides={"wafer": pl.String})
    assert chosen["rank"].to_list() == list(range(1, 21))
    assert chosen["random"].sum() == 5
    assert chosen["lot"].n_unique() >= 4
    assert ("L00061", "02") in chosen.select("lot", "wafer").head(3).rows()
    assert chosen.join(night.drop_nulls(["bow", "warp"]), left_on=["lot", "wafer"], right_on=IDS).is_empty()


def test_a_night_without_a_report_and_a_lookup_import_nothing_slow(model, night, tmp_path):
    night.write_parquet(tmp_path / "night.parquet")
    code = """
import sys, hcm_monitor
run = hcm_monitor.score("night.parquet", model=sys.argv[1], history="history", out="run", report=False)
hcm_monitor.lot(run.lots()["lot"][0], history="history")
print(*{"pandas", "scipy", "jinja2", "PIL", "rich"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code, model], cwd=tmp_path).split() == []


def test_the_nightly_job_needs_no_torch_display_or_home(model, night, tmp_path):
    night.write_parquet(tmp_path / "night.parquet")
    code = (
        "import sys; sys.modules.update(torch=None, sklearn=None); from hcm_monitor.cli import main; main()"
    )
    words = ["score", "night.parquet", "--model", model, "--out", "runs/{date}"]
    bare = {"PATH": os.environ["PATH"], "HOME": os.devnull, "LC_ALL": "C"}
    done = subprocess.run([sys.executable, "-c", code, *words], cwd=tmp_path, env=bare, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    (page,) = tmp_path.glob("runs/20??-??-??/report.html")
    moved = shutil.move(page.parent, tmp_path / "elsewhere")
    assert (
        hcm_monitor.report(moved, out=tmp_path / "again.html").read_bytes()
        == (moved / "report.html").read_bytes()
    )


def test_a_cluster_gives_the_serial_result_even_if_a_worker_dies(score, tmp_path):
    distributed = pytest.importorskip("distributed")
    logs = simulate(60, first_lot=100, measured=0.2).logs.sample(fraction=1, shuffle=True, seed=0)
    (tmp_path / "logs").mkdir()
    for i, rows in enumerate(logs.iter_slices(300)):  # every lot spans files
        rows.write_parquet(tmp_path / "logs" / f"{i}.parquet")

    def outputs(**options):
        result = score(tmp_path / "logs", capacity=30, **options)
        return result.wafers(), result.lots(), pl.read_csv(result.out / "measure_next.csv")

    serial, killed = outputs(), []
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:

        def kill_one(stage, done, total):
            if stage == "Scoring" and done < total and not killed:
                killed.append(cluster.workers[0].pid)
                os.kill(killed[0], 9)

        for ours, expected in zip(
            outputs(scheduler=cluster.scheduler_address, progress=kill_one), serial, strict=True
        ):
            assert_frame_equal(ours, expected, rel_tol=1e-4, abs_tol=1e-5)
    assert killed
