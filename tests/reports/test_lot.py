import json
import re
import shutil
from datetime import timedelta

import polars as pl
import pytest
from lines import IDS, TARGETS, quick_profile, run
from report_fixtures import BAD_LOT, BAD_TOOL
from weeks_fixtures import line

import hcm_monitor


@pytest.fixture
def history(tmp_path_factory):
    return line(tmp_path_factory.getbasetemp()) / "history"


def test_a_lot_has_its_route_verdicts_and_incidents(history):
    (story,) = hcm_monitor.lot("l00154", history=history).lots
    processed, measured = story.route
    assert (processed.wafers, processed.context["tool"], processed.run) == (25, BAD_TOOL, 3)
    assert (measured.is_metrology, measured.wafers, measured.run) == (True, 2, 4)
    assert [each.subject for each in story.incidents] == ["thickness"]
    assert (story.verdicts[-1].action, story.verdicts[-1].day) == ("hold", "2026-03-09")
    said = run("lot", "L00154", "--history", history).stdout
    assert all(words in said for words in ("Route", "First predicted", story.incidents[0].id, "report.html"))


def test_a_wafer_has_its_prediction_as_first_issued_and_as_revised(fab, logs):
    fab.put("logs/night", logs)
    issued = fab.score().wafers().filter(lot="L00063", wafer="20").row(0, named=True)
    fab.put("metrology/late", logs.filter(lot_id="L00063")[:8].select(*IDS, warp=32.0))
    revised = fab.score().wafers().filter(lot="L00063", wafer="20").row(0, named=True)
    words = ["lot", "L00063/20", "--history", fab.root / "history"]
    (story,) = json.loads(run(*words, "--json").stdout)["lots"]
    found = [
        (each["run"], each["is_revision"], each["values"]["warp"]["value"])
        for each in story["wafers"][0]["predictions"]
    ]
    assert found == [(1, False, issued["pred_warp"]), (2, True, revised["pred_warp"])]
    assert re.search(r"warp \(µm\) +\S+ +predicted.*\n +\S+ +corrected", run(*words).stdout)


def test_a_late_result_changes_a_wafers_verdict(history):
    (wafer,) = hcm_monitor.lot("L00123/5", history=history).lots[0].wafers
    assert [each.status for each in wafer.verdicts] == ["unflagged", "flagged"]
    assert ("measured out of spec" in wafer.verdict, wafer.risk) == (True, 1)
    assert hcm_monitor.lot(BAD_LOT, history=history).lots[0].lot == BAD_LOT


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("L0015", "Similar lots: L00150"),
        ("05", "100 lots have a wafer '05'"),
        ("L00150/77", "It has 01, 02"),
        ("", "Give the id"),
    ],
)
def test_an_id_that_is_unknown_or_unclear_gets_a_remedy(history, name, message):
    result = run("lot", name, "--history", history)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_an_id_that_is_used_again_is_two_lots(fab, logs):
    fab.put("logs/spring", logs[:25])
    fab.score()
    later = pl.col("processed_at") + timedelta(days=200)
    fab.put("logs/autumn", logs[25:35].with_columns(later, lot_id=pl.lit("L00061")))
    fab.score()
    stories = hcm_monitor.lot("L00061", history=fab.root / "history").lots
    assert [(len(each.wafers), len(each.route), len(each.verdicts)) for each in stories] == [
        (25, 1, 1),
        (10, 1, 1),
    ]


def test_a_wafer_with_an_id_of_its_own_is_followed_into_another_lot(fab, night, model):
    profile = quick_profile(steps=400)
    profile["columns"]["join"] = "wafer"
    fab.model = shutil.copytree(model, fab.root / "model")
    hcm_monitor.calibrate(model=fab.model, profile=profile)
    wafers = night[:25].with_columns(wafer_id=pl.format("S-{}", "wafer_id"), warp=12.0)
    fab.put("logs/night", wafers.drop(TARGETS))
    fab.put("metrology/night", wafers[:3].select(*IDS, "warp").with_columns(lot_id=pl.lit("SPLIT.1")))
    fab.score()
    (story,) = hcm_monitor.lot("s-02", history=fab.root / "history").lots
    assert [step.lot for step in story.route] == ["L00061", "SPLIT.1"]
    assert story.wafers[0].results[0].values["warp"].value == 12
    assert "Look up L00061" in run("lot", "SPLIT.1", "--history", fab.root / "history").stdout
