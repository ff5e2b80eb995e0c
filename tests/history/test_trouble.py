"""A new model, another line, a damaged history, and a run folder that cannot be replaced."""

import errno
import shutil
from pathlib import Path

import polars as pl
import pytest
from lines import TARGETS, changed, quick_profile, run
from nights import Fab, blind_spots, result_of
from page_text import text_of

import hcm_monitor
from hcm_monitor import HcmError
from hcm_monitor.history import commit
from hcm_monitor.history.runs import open_history
from hcm_monitor.sample.line import simulate


@pytest.fixture(scope="module")
def other_model(past, tmp_path_factory):
    folder = tmp_path_factory.mktemp("other") / "model"
    hcm_monitor.train(past, profile=quick_profile(["warp"], steps=20, seed=1), model=folder)
    return folder


def test_a_known_lot_that_returns_with_wild_inputs_is_scored_by_the_new_model(fab, logs, other_model):
    fab.put("logs/a", logs)
    fab.score()
    fab.model = other_model
    fab.put("logs/b", pl.concat([logs.head(25).with_columns(pl.col("dsp_pressure") + 9), logs.tail(50)]))
    wafers = fab.score().wafers()
    assert (wafers.height, set(wafers["lot"]), set(wafers["status"])) == (25, {"L00061"}, {"flagged"})
    assert fab.issued().height == 225


def test_a_flag_that_the_new_model_cannot_judge_stands(fab, logs, other_model):
    fab.put("logs/a", logs)
    fab.put("metrology/a", result_of(logs, 3, bow=40.0))
    fab.score()
    fab.model = other_model
    fab.put("metrology/b", result_of(logs, 3, warp=99.0))
    result = fab.score(report=True)
    assert {"out_of_spec:bow", "out_of_spec:warp"} <= set(result.wafers()["reasons"].item())
    assert "An earlier model raised this" in text_of(result.report)
    assert result.record.metrics["warp"] is None  # the prediction was not this model's


@pytest.mark.parametrize("name", ["Simulated polishing line", "Line B"])
def test_a_second_line_is_refused_and_leaves_no_trace(fab, logs, other_model, tmp_path, name):
    fab.put("logs/a", logs)
    fab.score()
    second = Fab(tmp_path / "second", shutil.copytree(other_model, tmp_path / "second model"))
    hcm_monitor.calibrate(model=second.model, profile=quick_profile(["warp"]) | {"name": name})
    second.put("logs/a", simulate(8, seed=2, first_lot=60).logs)
    with pytest.raises(HcmError, match="a --history of its own"):
        second.score(history=fab.root / "history")
    assert fab.issued().height == 200


def test_a_second_line_whose_times_are_earlier_is_refused(fab, logs, tmp_path):
    fab.put("logs/a", logs)
    fab.score()
    second = Fab(tmp_path / "second", fab.model)
    earlier = pl.col("processed_at").dt.offset_by("-47m")
    second.put("logs/a", logs.with_columns(earlier, pl.col("dsp_pressure").reverse()))
    with pytest.raises(HcmError, match="a --history of its own"):
        second.score(history=fab.root / "history")


def test_a_line_whose_logs_move_carries_on_with_a_new_model(fab, logs, other_model, tmp_path):
    fab.put("logs/a", logs.head(150))
    fab.score()
    moved = Fab(tmp_path / "moved", other_model)
    moved.put("logs/a", logs)
    counts = moved.score(history=fab.root / "history").record.counts
    assert (counts.wafers, counts.updated) == (50, 0)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:100])


def garble(path):
    size = path.stat().st_size
    path.write_bytes(b"PAR1" + b"x" * (size - 8) + b"PAR1")


@pytest.fixture(scope="module")
def three_nights(model, logs, tmp_path_factory):
    fab = Fab(tmp_path_factory.mktemp("three nights"), model)
    for night in range(3):
        fab.put(f"logs/{night}", logs[50 * night : 50 * night + 50])
        fab.score()
    return fab


@pytest.mark.parametrize(
    ("place", "harm"),
    [
        ("000001/predictions.parquet", cut_short),
        ("000001/predictions.parquet", garble),
        ("000001/facts_0.parquet", garble),
        ("000001/lots.parquet", cut_short),
        ("000002/predictions.parquet", Path.unlink),
        ("000002/run.json", cut_short),
        ("000003/state.json", garble),
        ("000001", shutil.rmtree),
        ("000003", shutil.rmtree),
    ],
)
def test_damage_is_named_and_its_remedy_works(three_nights, logs, tmp_path, place, harm):
    fab = Fab(tmp_path, three_nights.model)
    shutil.copytree(three_nights.root / "history", fab.root / "history")
    harm(fab.root / "history/runs" / place)
    fab.put("logs/again", logs.head(10))
    fab.put("logs/new", logs.tail(50))
    failed = run(*fab.words("a"))
    assert (failed.exit_code, f"{place}: The history is damaged" in failed.stderr) == (1, True)
    mark = Path(failed.stderr.strip().rpartition("an empty file ")[2].removesuffix("."))
    mark.parent.mkdir(exist_ok=True)
    mark.touch()
    assert fab.score().record.counts.wafers == (60 if place.startswith("000001") else 50)


def test_the_history_alone_has_the_rows_the_verdicts_and_the_calibration(own_model, night, tmp_path):
    fab = Fab(tmp_path, own_model)
    fab.put("logs/a", night.head(100))
    fab.score()
    fab.put("logs/a", night.head(150))
    fab.score()
    hcm_monitor.calibrate(model=own_model, percentile=80)
    fab.put("logs/a", night)
    fab.score()
    facts = fab.table("history/runs/*/facts_*.parquet")
    assert facts["value_dsp_pressure"].to_list() == night["dsp_pressure"].to_list()  # each once
    assert set(facts["source"]) == {str(tmp_path / "logs/a.parquet")}
    verdicts = fab.table("history/runs/*/verdicts.parquet")
    assert verdicts.select("lot", "wafer", "reasons").equals(fab.reported().select("lot", "wafer", "reasons"))
    assert fab.table("history/runs/*/lot_verdicts.parquet")["lot"].n_unique() == 8
    with open_history(tmp_path / "history") as history:
        assert [history.calibration(run).percentile for run in (1, 2, 3)] == [95, 95, 80]
    assert len(list(tmp_path.glob("history/runs/*/calibration.json"))) == 2


def test_a_run_folder_that_is_held_open_spoils_only_its_own_night(fab, logs, monkeypatch):
    publish = commit.publish

    def refuse_monday(draft, folder):
        if folder.name == "monday":
            raise PermissionError(errno.EACCES, "The file is in use")
        publish(draft, folder)

    monkeypatch.setattr(commit, "publish", refuse_monday)
    fab.put("logs/a", changed(logs.head(50), 0, tool="DSP-9"))
    with pytest.raises(HcmError, match="recorded, but its run folder cannot be put in place"):
        fab.score("monday")
    fab.put("logs/b", logs[50:100])
    assert "monday.run1" in blind_spots(fab.score("tuesday"))["misplaced_run"]
    fab.put("logs/c", logs[100:])
    assert blind_spots(fab.score("wednesday")) == {}
    assert fab.reported().height == 200


def test_a_mount_point_is_filled_in_place(fab, logs, monkeypatch):
    out = fab.root / "runs/mounted"
    out.mkdir(parents=True)
    identity = out.stat().st_ino
    monkeypatch.setattr(Path, "is_mount", lambda path: path == out)
    for night, capacity in enumerate([5, None]):
        fab.put(f"logs/{night}", logs[50 * night : 50 * night + 50])
        result = fab.score("mounted", overwrite=True, capacity=capacity)
    assert (out.stat().st_ino, result.wafers()["lot"][0]) == (identity, "L00063")
    assert not (out / "measure_next.csv").exists()


def test_two_runs_of_one_night_count_each_result_once(fab, night):
    measured = night["bow"].count()
    fab.put("logs/a", night.drop("bow").head(150))
    fab.score("{date}")
    fab.put("metrology/a", night.select("lot_id", "wafer_id", "bow"))
    fab.put("logs/b", night.drop(TARGETS).tail(50))
    record = fab.score("{date}", overwrite=True).record
    assert record.metrics["bow"].wafers == record.counts.measured == measured
    assert record.metrics["warp"].wafers == night["warp"].head(150).count()


def test_a_wafer_whose_verdict_changes_later_in_its_night_is_still_of_that_night(fab, night):
    fab.put("logs/a", night.drop("bow").head(150))
    fab.score("{date}")
    failing = night.drop_nulls("warp").head(1).select("lot_id", "wafer_id", bow=99.0)
    fab.put("metrology/a", failing)
    record = fab.score("{date}", overwrite=True).record
    assert (record.counts.wafers, record.counts.updated) == (150, 0)
    assert (record.metrics["warp"].wafers, record.metrics["bow"].wafers) == (
        night["warp"].head(150).count(),
        1,
    )
