import errno
import itertools
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import polars as pl
import pytest
from lines import IDS, TARGETS, changed, quick_profile, run
from nights import Fab, result_of
from pyarrow.parquet import ParquetWriter

import hcm_monitor
from hcm_monitor import HcmError
from hcm_monitor.history.runs import open_history
from hcm_monitor.sample.line import SITE_NAMES, simulate
from hcm_monitor.storage import atomic


def test_only_new_wafers_are_scored_and_unchanged_files_stay_closed(fab, logs):
    fab.put("logs/a", logs.head(100))
    assert fab.score().summary["counts"]["wafers"] == 100
    old = fab.root / "logs/a.parquet"
    stat = old.stat()
    old.write_bytes(b"x" * stat.st_size)
    os.utime(old, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    fab.put("logs/b", logs.tail(150))
    result = fab.score()
    assert (result.summary["counts"]["wafers"], result.summary["logs"]["incomplete"]) == (100, [])
    assert fab.issued().select("lot", "wafer").rows() == logs.select(IDS).rows()


def test_nothing_new_exits_4_and_keeps_the_report(fab, logs):
    fab.put("logs/a", logs)
    assert run(*fab.words("{date}")).exit_code == 0
    again = run(*fab.words("{date}"))
    assert (again.exit_code, "No new wafers" in again.stdout) == (4, True)
    assert fab.reported().height == 200


def test_a_second_run_of_a_night_keeps_the_first_runs_wafers(fab, logs):
    fab.put("logs/a", logs.head(90))
    fab.score("{date}")
    fab.put("logs/b", logs.tail(110))
    with pytest.raises(HcmError, match="--overwrite"):
        fab.score("{date}")
    assert (
        fab.score("{date}", overwrite=True).wafers().select("lot", "wafer").rows() == logs.select(IDS).rows()
    )
    assert fab.issued().height == 200


def test_a_late_measurement_returns_its_wafer_only_if_the_verdict_changes(fab, logs):
    fab.put("logs/a", logs.head(100))
    first = fab.score().wafers()
    fab.put(
        "metrology/a", pl.concat([result_of(logs, 3, bow=40.0), result_of(logs, 4, bow=first["pred_bow"][4])])
    )
    fab.put("logs/b", logs.tail(100))
    result = fab.score()
    assert result.wafers()["updated"].to_list() == [False] * 100 + [True]
    late = result.wafers().row(-1, named=True)
    assert (late["wafer"], late["pred_bow"], late["measured_bow"]) == ("04", first["pred_bow"][3], 40)
    assert result.lots().filter(lot="L00061").select("status", "wafers", "measured_wafers").row(0) == (
        "flagged",
        25,
        2,
    )
    assert fab.issued().height == 200


def test_a_late_measurement_counts_once_and_only_for_what_was_measured(fab, logs):
    fab.put("logs/a", logs.head(50))
    fab.score()
    fab.put("metrology/a", result_of(logs, 3, bow=40.0))
    fab.put("logs/b", logs[50:100])
    first = fab.score("{date}").record
    assert (first.counts.measured, first.metrics["bow"].wafers, first.metrics["warp"]) == (1, 1, None)

    fab.put("metrology/b", result_of(logs, 60, bow=1.0))
    fab.put("logs/c", logs[100:150])
    assert fab.score("{date}", overwrite=True).record.metrics["bow"].wafers == 2  # both runs of the night

    fab.put("metrology/c", result_of(logs, 3, warp=12.0))
    fab.put("logs/d", logs[150:])
    last = fab.score().record
    assert (last.counts.measured, last.metrics["bow"], last.metrics["warp"].wafers) == (1, None, 1)


def test_a_measurement_may_arrive_before_its_log(fab, logs):
    fab.put("metrology/a", result_of(logs, 3, bow=40.0))
    assert fab.score().outcome == "empty"
    fab.put("logs/a", logs)
    assert "out_of_spec:bow" in fab.score().wafers()["reasons"][3]


def test_a_lot_that_spans_nights_is_judged_whole(fab, logs):
    fab.put("logs/a", changed(logs.head(10), 0, dsp_slurry_flow=1.0))
    fab.score()
    fab.put("logs/b", logs[10:25])
    assert fab.score().lots().select("status", "wafers").rows() == [("flagged", 25)]


def test_an_unscored_wafer_is_retried_when_its_data_changes(fab, logs):
    broken = changed(
        changed(logs, 7, **dict.fromkeys(c for c in logs.columns if c.startswith("dsp_"))), 8, wafer_id=None
    )
    fab.put("logs/a", broken)
    assert fab.score().summary["counts"]["unscored"] == 2
    fab.put("logs/a", broken)
    assert fab.score().outcome == "empty"
    fab.put("logs/a", changed(logs, 8, wafer_id=None))
    assert fab.score().wafers().select("wafer", "updated", pl.col("pred_bow").is_not_null()).rows() == [
        ("08", True, True)
    ]


def test_a_file_still_being_written_is_named_and_left(fab, logs):
    fab.put("logs/a", logs.head(100))
    fab.put("logs/b", logs.tail(100))
    whole = (fab.root / "logs/b.parquet").read_bytes()
    (fab.root / "logs/b.parquet").write_bytes(whole[:2000])
    assert "b.parquet" in fab.score().summary["logs"]["notes"][0]
    (fab.root / "logs/b.parquet").write_bytes(whole)
    assert fab.score().summary["counts"]["wafers"] == 100


def test_the_history_outlives_a_change_of_model(fab, logs, past):
    fab.put("logs/a", logs.head(100))
    old = fab.score().summary["model"]["id"]
    fab.model = fab.root / "new"
    new = hcm_monitor.train(
        past, profile=quick_profile(["bow"]) | {"inputs": ["incoming_*"]}, model=fab.model
    ).model_id
    fab.put("logs/a", logs)
    fab.put("metrology/a", result_of(logs, 3, bow=40.0))
    result = fab.score()
    assert result.summary["counts"]["wafers"] == 100
    assert result.wafers().filter("updated", measured_bow=40.0)["out_as_measured"].to_list() == [["bow"]]
    assert [
        pl.read_parquet(p)["model"].unique().item() for p in sorted(fab.root.glob("history/runs/*/pred*"))
    ] == [old, new]


def test_a_trace_that_continues_in_a_later_file_is_summarised_whole(tmp_path, past, night):
    def trace(table):
        return pl.concat(
            table.select(*IDS, t=step, signal=pl.col("incoming_bow") + swing)
            for step, swing in enumerate([5, 5, -5, -5])
        )

    profile = {
        "columns": {"lot": "lot_id", "wafer": "wafer_id"},
        "inputs": ["signal_mean"],
        "traces": {"signals": ["signal"], "clock": "t"},
    }
    profile |= {"measurements": {"bow": {"columns": ["bow"]}}, "training": {"steps": 100}}
    fab = Fab(tmp_path, tmp_path / "model")
    hcm_monitor.train(trace(past), metrology=past.select(*IDS, "bow"), profile=profile, model=fab.model)
    for name, half in zip("ab", trace(night).iter_slices(400), strict=True):
        fab.put(f"logs/{name}", half)
        fab.score()
    whole = fab.score(history=None).wafers()["pred_bow"]
    assert fab.issued().tail(200)["pred_bow"].to_list() == pytest.approx(whole.to_list(), abs=1e-4)


def replay(fab, nights, alter=lambda truth: truth):
    """Twenty lots a night; the fifth that the list asks for is measured a day late."""
    for day in nights:
        line = simulate(20, seed=9, first_lot=100 + 20 * day)
        fab.put(f"logs/{day}", line.logs.drop(TARGETS))
        result = fab.score(capacity=100)
        asked = pl.read_csv(result.out / "measure_next.csv", infer_schema=False).select(
            lot_id="lot", wafer_id="wafer"
        )
        fab.put(f"metrology/{day}", alter(line.truth).join(asked, IDS).select(*IDS, *TARGETS))
    return result


def test_a_step_in_one_tool_is_named_within_three_nights(fab):
    health = replay(fab, range(3)).summary["health"]
    assert (health["verdict"], health["measurements"]["bow"]["weighted"]) == ("healthy", True)
    step = 2 * pl.col("noise_thickness") * (pl.col("tool") == "DSP-3")
    summary = replay(fab, range(3, 6), lambda truth: truth.with_columns(pl.col(SITE_NAMES) + step)).record
    assert [each.text[:27] for each in summary.incidents] == ["On tool DSP-3, thickness is"]
    assert summary.health.verdict == "healthy"


def test_intervals_follow_recent_errors_and_only_a_real_bias_is_corrected(fab):
    def worse(truth):
        return truth.with_columns(bow=pl.col("bow") + 2, warp=2 * pl.col("warp") - pl.col("best_warp"))

    result = replay(fab, range(5), worse)
    assert any(each.text.startswith("On the whole line, bow") for each in result.record.incidents)
    wafers = result.wafers()
    assert wafers["widen_warp"].mean() == pytest.approx(2, abs=0.5)
    assert wafers["shift_bow"].mean() == pytest.approx(2, abs=0.7)
    every_night = fab.issued()  # chance moves the others by up to a fifth of a sigma, and bow's bias is three
    for name in ("warp", "thickness"):
        assert every_night[f"shift_{name}"].abs().median() < 0.3 * every_night[f"sigma_{name}"].median()


# Every step by which bytes reach the disk, or a file or folder takes its final name.
WRITES = [(pl.DataFrame, "write_parquet"), (pl.DataFrame, "write_csv"), (ParquetWriter, "write_table")]
WRITES += [(Path, "write_text"), (Path, "rename"), (Path, "replace"), (atomic, "_swap"), (shutil, "rmtree")]


def before_each_write(patch, hook):
    """Have `hook` called with each write's number."""
    calls = itertools.count()

    def guarded(write):
        def call(*args, **kwargs):
            hook(next(calls))
            return write(*args, **kwargs)

        return call

    for owner, name in WRITES:
        patch.setattr(owner, name, guarded(getattr(owner, name)))


def disks_at_each_write(monkeypatch, folder, command):
    """Copy the folder as a kill would leave it, before each write of the command."""
    copies = []

    def copy(number):
        copies.append(shutil.copytree(folder, folder.with_name(f"killed at {number}")))

    with monkeypatch.context() as patch:
        before_each_write(patch, copy)
        command()
    return copies


@pytest.fixture(scope="module")
def small_model(past, tmp_path_factory):
    """With one measurement and few inputs, so that a night is quick."""
    folder = tmp_path_factory.mktemp("small") / "model"
    hcm_monitor.train(
        past, profile=quick_profile(["bow"], steps=20) | {"inputs": ["incoming_*"]}, model=folder
    )
    return folder


@pytest.fixture
def second_run(small_model, logs, tmp_path):
    """A fab that is about to make its second run of one night."""
    fab = Fab(tmp_path / "fab", small_model)
    fab.put("logs/a", logs.head(30))
    fab.score("{date}")
    fab.put("logs/b", logs[30:60])
    return fab


def put_back(fab, disk):
    shutil.rmtree(fab.root)
    shutil.copytree(disk, fab.root)


def assert_that_the_next_run_makes_it_whole(fab, logs):
    assert fab.reported().height in (30, 60)
    fab.score("{date}", overwrite=True)
    for table in (fab.issued(), fab.reported()):
        assert table.select("lot", "wafer").rows() == logs.head(60).select(IDS).rows()


def test_after_a_kill_at_any_write_no_wafer_is_lost_or_doubled(second_run, logs, monkeypatch):
    fab = second_run
    disks = disks_at_each_write(monkeypatch, fab.root, partial(fab.score, "{date}", overwrite=True))
    assert len(disks) > 10
    for disk in disks:
        print(disk.name)
        put_back(fab, disk)
        assert_that_the_next_run_makes_it_whole(fab, logs)


@pytest.mark.slow
def test_after_a_full_disk_at_any_write_no_wafer_is_lost_or_doubled(second_run, logs, tmp_path, monkeypatch):
    """Most such runs leave the files exactly as they found them, and the next run is then tried only once."""
    fab = second_run
    start = shutil.copytree(fab.root, tmp_path / "start")
    failures = []
    tried = []

    def fill_disk(at, number):
        if number == at:
            failures.append(at)
            raise OSError(errno.ENOSPC, "No space left on device")

    for at in itertools.count():
        print("full at", at)
        put_back(fab, start)
        with monkeypatch.context() as patch:
            before_each_write(patch, partial(fill_disk, at))
            result = run(*fab.words("{date}"), "--overwrite")
        if at not in failures:
            break
        assert (result.exit_code, "No space left" in result.stderr) == (1, True)
        left = {path: path.is_file() and path.read_bytes() for path in fab.root.rglob("*")}
        if left not in tried:
            tried.append(left)
            assert_that_the_next_run_makes_it_whole(fab, logs)
    assert at > 10


def test_after_a_kill_at_any_write_of_its_upgrade_a_history_of_format_1_opens_whole(tmp_path, monkeypatch):
    def tables(folder):
        with open_history(folder) as history:
            paths = sorted(path for run in history.runs for path in history.path(run).glob("*.parquet"))
            return {path.name: pl.read_parquet(path).rows() for path in paths}

    stored = Path(__file__).parents[1] / "formats/1/history"
    expected = tables(shutil.copytree(stored, tmp_path / "whole"))
    folder = shutil.copytree(stored, tmp_path / "history")
    disks = disks_at_each_write(monkeypatch, folder, partial(tables, folder))
    assert len(disks) > 3
    for disk in disks:
        assert tables(disk) == expected, disk.name


def test_a_process_killed_just_after_its_commit_is_finished_by_the_next(fab, logs):
    fab.put("logs/a", changed(logs, 0, tool="DSP-9"))
    code = "import os, hcm_monitor.history.commit as h\n"
    code += "h._put_in_place = lambda *_: os.kill(os.getpid(), 9)\n"
    code += "from hcm_monitor.cli import main; main()"
    assert subprocess.run([sys.executable, "-c", code, *fab.words("first")]).returncode == -9
    assert run(*fab.words("second"), "--fail-on-flag").exit_code == 3
    assert fab.table("runs/first/wafers.parquet").height == fab.issued().height == 200


def test_of_two_runs_at_once_one_waits_for_the_other_up_to_a_limit(fab, logs, monkeypatch):
    monkeypatch.setattr("hcm_monitor.nightly.command.MOST_WAIT", 0.1)
    fab.put("logs/a", logs)
    commands = [[sys.executable, "-m", "hcm_monitor", *fab.words(out)] for out in "ab"]
    with open_history(fab.root / "history"):
        assert "Another run is writing here" in run(*fab.words("a")).stderr
    codes = sorted(process.wait() for process in [subprocess.Popen(command) for command in commands])
    assert codes == [0, 4]
    assert fab.issued().height == fab.reported().height == 200


@pytest.mark.slow
def test_a_backtest_replays_with_the_budget_and_beats_chance(tmp_path):
    logs = simulate(120, seed=3, measured=1).logs
    without_specs = quick_profile(["thickness"], steps=600)
    without_specs["measurements"]["thickness"] |= {"spec": None, "zones": {}}
    result = hcm_monitor.backtest(
        logs,
        profile=without_specs,
        out=tmp_path / "b",
        train_share=0.5,
        measure_share=0.1,
    )
    summary = result.summary
    assert (summary["trained_on"]["lots"], summary["lots"], summary["measured_share"]) == (60, 60, 0.1)
    assert 0.85 < summary["measurements"]["thickness"]["coverage"] < 0.95
    assert summary["large_errors"][0]["ours"] > 0.3
    assert [night["measured"] for night in summary["nights"]] == [0, 50, 50]
    assert result.report.stat().st_size > 1000


@pytest.mark.parametrize("room", [0, 2000, 60_000])
def test_a_write_that_the_system_refuses_loses_nothing(fab, logs, room):
    """The file size limit makes real writes fail, inside polars and pyarrow too."""
    fab.put("logs/a", logs)
    code = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))\n"
    code += "from hcm_monitor.cli import main; main()"
    failed = subprocess.run(
        [sys.executable, "-B", "-c", code, *fab.words("a")], capture_output=True, text=True
    )
    assert (failed.returncode, failed.stderr[:6], failed.stderr.count("\n")) == (1, "Error:", 1)
    assert run(*fab.words("a")).exit_code == 0
    assert fab.issued().height == fab.reported().height == 200
