"""A line's state outlasts a change of model, an upgrade, and damage to the files that only sum it up."""

import json
import shutil
import subprocess
import sys
from functools import partial

import polars as pl
import pytest
from alert_line import EDGE, NUMBER, ON_TOOL, WatchedFab, days, lots_of, moved, profile, stuck, trained

import hcm_monitor


@pytest.fixture
def fab(tmp_path, tmp_path_factory):
    return WatchedFab(tmp_path, trained(tmp_path_factory.getbasetemp()))


def other_model(folder, settings):
    settings["training"]["steps"] = 100
    hcm_monitor.train(days(range(-5, 0)), profile=settings, model=folder)
    return folder


@pytest.fixture(scope="module")
def narrow_model(tmp_path_factory):
    inputs = [name for name in days([0]).columns if name.startswith("dsp_")]
    settings = profile() | {"inputs": inputs}
    return other_model(tmp_path_factory.mktemp("narrow") / "model", settings)


def test_a_run_with_a_model_that_lacks_columns_costs_an_incident_none_of_its_lots(fab):
    settings = profile()
    settings["columns"]["context"] = ["product"]
    del settings["measurements"]["thickness"]
    thin = moved(EDGE, -0.8, since=0)
    first, later = days([0], thin), days([2], thin)
    fab.run(first)
    right, fab.model = fab.model, other_model(fab.root / "other", settings)
    fab.run(days([1], thin))
    fab.model = right
    fab.run(later)
    (incident,) = [each for each in fab.incidents("process_shift") if each.state == "open"]
    assert lots_of(pl.concat([first, later]).filter(ON_TOOL)) <= set(incident.lots)


@pytest.mark.parametrize("are_files_kept", [True, False])
def test_a_model_with_more_inputs_learns_nothing_from_wafers_that_were_read_without_them(
    fab, narrow_model, are_files_kept
):
    right, fab.model = fab.model, narrow_model
    fab.run(days([0, 1]))
    if not are_files_kept:
        for path in fab.root.glob("logs/*"):
            path.unlink()
    fab.model = right
    alike = WatchedFab(fab.root / "alike", right)
    if are_files_kept:
        alike.run(days([0, 1]))
    for each in (fab, alike):
        each.run(days([2]))
    found, expected = (
        each.run(days([3]), measured=False).wafers().filter(~pl.col("updated")) for each in (fab, alike)
    )
    for column in ("u_thickness", "shift_thickness"):
        assert found[column].to_numpy() == pytest.approx(expected[column].to_numpy(), abs=0.002)


def test_without_what_the_last_run_carried_the_next_one_decides_the_same(fab, tmp_path):
    thin = moved(EDGE, -0.8, since=1)
    for day in (0, 1):
        fab.run(days([day], thin))
    bare = shutil.copytree(fab.history, tmp_path / "bare", ignore=shutil.ignore_patterns("carried"))
    one, other = fab.run(days([2], thin)), fab.score(history=bare)
    assert one.record.incidents == other.record.incidents != []
    assert one.wafers().equals(other.wafers())


def test_incidents_and_their_answers_are_listed_the_same_without_what_was_carried(fab, tmp_path):
    thin = moved(EDGE, -0.8, since=1)
    for day in (0, 1):
        fab.run(days([day], thin))
    (incident,) = fab.incidents("process_shift")
    for until, state in (("2100-01-01", "fine"), (days([2])["processed_at"].min(), "open")):
        hcm_monitor.ack(incident.id, history=fab.history, as_="fine", until=until)
        if state == "open":
            fab.run(days([2], thin))
        bare = shutil.copytree(fab.history, tmp_path / state, ignore=shutil.ignore_patterns("carried"))
        listed = hcm_monitor.incidents(history=fab.history)
        assert listed == hcm_monitor.incidents(history=bare)
        assert [each.state for each in listed if each.id == incident.id] == [state]


@pytest.mark.parametrize("command", ["lots", "incidents"])
def test_the_lists_that_an_mes_polls_start_without_polars(fab, command):
    fab.run(days([0, 1], moved(EDGE, -0.8, since=1)))
    code = "import sys; sys.modules.update(polars=None); from hcm_monitor.cli import main; main()"
    words = [sys.executable, "-c", code, command, "--history", fab.history]
    assert "I1-1" in subprocess.check_output(words, text=True)


@pytest.mark.parametrize("are_files_kept", [True, False])
def test_giving_up_the_last_run_frees_no_lot_in_silence(fab, are_files_kept):
    thin = moved(EDGE, -0.8, since=1)
    for day in (0, 1):
        fab.run(days([day], thin))
    held = {each.lot for each in hcm_monitor.lots(history=fab.history, action="hold")}
    (fab.history / "runs/000002/predictions.parquet").unlink()
    with pytest.raises(hcm_monitor.HcmError, match="LOST"):
        hcm_monitor.incidents(history=fab.history)
    (fab.history / "runs/000002/LOST").touch()
    for look_up in (hcm_monitor.lots, hcm_monitor.incidents, partial(hcm_monitor.lot, min(held))):
        with pytest.raises(hcm_monitor.HcmError, match="given up"):
            look_up(history=fab.history)

    for path in () if are_files_kept else [*fab.root.glob("logs/*"), *fab.root.glob("metrology/*")]:
        path.unlink()
    assert "lost_run" in [spot.kind for spot in fab.run(days([2], thin)).record.blind_spots]
    assert (held <= {each.lot for each in hcm_monitor.lots(history=fab.history)}) == are_files_kept
    assert "lost_run" not in [spot.kind for spot in fab.run(days([3], thin)).record.blind_spots]


def test_an_answer_cannot_expire_before_the_newest_wafer(fab):
    logs = days([0, 1], moved(EDGE, -0.8, since=1))
    fab.run(logs)
    with pytest.raises(hcm_monitor.UsageError, match=f"{logs['processed_at'].max():%H:%M}"):
        hcm_monitor.ack("I1-1", history=fab.history, as_="fine", until=logs["processed_at"].max())


def test_an_incident_that_ended_in_a_run_that_is_given_up_stays_ended(fab):
    for logs in (stuck(days([0]), "G2"), days([1]), days([2])):
        fab.run(logs)
    (fab.history / "runs/000002/LOST").touch()
    assert [each.state for each in fab.incidents("data_gap")] == ["ended"]


def test_lots_that_an_earlier_release_doubted_still_count_for_the_models_health(fab):
    odd = days([0]).with_columns(pl.col("dsp_pressure") + 3 * (NUMBER % 7 == 0) * (-1) ** NUMBER)
    before = fab.run(odd).record.health.flag_rate
    for run in fab.history.glob("runs/*"):
        shutil.rmtree(run / "carried")
        stays = run / "stays.parquet"
        pl.read_parquet(stays).drop("(doubted)", "(scored by)").write_parquet(stays)
        record = json.loads((run / "run.json").read_text())
        record["sizes"]["stays.parquet"] = stays.stat().st_size
        (run / "run.json").write_text(json.dumps(record))
    after = fab.run(days([1])).record.health.flag_rate
    assert after.lots == before.lots + len(lots_of(days([1])))
    assert after.observed * after.lots >= before.observed * before.lots > 0


def test_results_in_the_logs_folder_under_another_name_are_never_read_as_logs(fab):
    (fab.root / "metrology").rmdir()
    (fab.root / "logs/results").mkdir()
    (fab.root / "metrology").symlink_to("logs/results")
    fab.run(days([0]))
    assert len(fab.run(days([1])).record.logs.files) == 2
