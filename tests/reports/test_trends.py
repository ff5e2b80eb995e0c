import json
import re
import shutil
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from lines import TARGETS, quick_profile, run
from nights import result_of
from page_text import site_file, text_of
from polars.testing import assert_frame_equal
from weeks_fixtures import NIGHTS, copy_of, line

import hcm_monitor
from hcm_monitor.sample.line import SITE_NAMES, simulate


@pytest.fixture
def base(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def files_of(site):
    found = [*site.glob("lots/*.js"), *site.glob("*.html")]
    return {
        path.name: re.sub(r'data-edition="\d+"|views\.js\?\d+', "", path.read_text(encoding="utf-8"))
        for path in found
    }


def row_of(result, measurement, where="whole line"):
    return next(row for row in result.capability if (row.measurement, row.where) == (measurement, where))


def test_a_site_that_is_refreshed_every_night_is_one_made_at_once(base, tmp_path):
    result = run("trends", "--history", line(base) / "history", "--out", tmp_path / "site")
    assert result.stdout.startswith(f"The pages cover {NIGHTS} nights ({NIGHTS} new) and 100 lots")
    assert files_of(tmp_path / "site") == files_of(line(base) / "site")
    assert_frame_equal(*(pl.read_csv(root / "site/capability.csv") for root in (tmp_path, line(base))))


@pytest.mark.parametrize("lost", ["lots/2-0.js", ".digest/zones.parquet", "index.html"])
def test_a_refresh_keeps_what_has_not_changed_and_mends_what_is_lost(base, tmp_path, lost):
    (site,) = copy_of(base, tmp_path, "site")
    (site / lost).unlink()
    result = hcm_monitor.trends(history=line(base) / "history", out=site)
    assert files_of(site) == files_of(line(base) / "site")
    assert (result.new_nights, result.reports) == (NIGHTS if lost.startswith(".digest") else 0, NIGHTS - 1)


def test_a_site_of_an_earlier_layout_is_built_again_and_keeps_its_reports(base, tmp_path, monkeypatch):
    (site,) = copy_of(base, tmp_path, "site")
    history = line(base) / "history"
    with monkeypatch.context() as patch:
        patch.setattr("hcm_monitor.reports.site_folder.LAYOUT", 1)
        hcm_monitor.trends(history=history, out=site)
    zones = site / ".digest/zones.parquet"
    pl.read_parquet(zones).drop("started").write_parquet(zones)
    (site / "nights/000001.html").write_text("the only copy")
    hcm_monitor.trends(history=history, out=site)
    assert_frame_equal(*(pl.read_csv(folder / "capability.csv") for folder in (site, line(base) / "site")))
    assert (site / "nights/000001.html").read_text() == "the only copy"


def test_a_history_that_was_restored_takes_its_later_nights_out_of_the_site(base, tmp_path):
    site, history = copy_of(base, tmp_path, "site", "history")
    shutil.rmtree(history / "runs/000005")
    (history / "receipts/000005").unlink()
    assert hcm_monitor.trends(history=history, out=site).lots == 80
    assert [path.name for path in site.glob("nights/000005*")] == ["000005-withdrawn-2026-03-10.html"]


def test_the_pages_of_another_history_are_refused(base, fab, logs):
    (site,) = copy_of(base, fab.root, "site")
    fab.put("logs/night", logs)
    fab.score()
    with pytest.raises(hcm_monitor.HcmError, match="another history"):
        hcm_monitor.trends(history=fab.root / "history", out=site)
    assert files_of(site) == files_of(line(base) / "site")


def refreshed(fab):
    result = hcm_monitor.trends(history=fab.root / "history", out=fab.root / "site")
    return result, text_of(result.index)


def test_a_wafer_that_was_out_of_spec_still_counts_after_its_rework(fab, logs):
    fab.put("logs/first", logs)
    fab.score()
    fab.put("metrology/first", result_of(logs, 30, warp=31.0, processed_at=logs["processed_at"][40]))
    fab.score()
    fab.put("logs/rework", logs[30:31].with_columns(pl.col("processed_at") + timedelta(days=1)))
    fab.score()
    assert re.search(r"2026-03 8 200 \S+ 1 1 0 ", refreshed(fab)[1])


def test_lots_with_no_date_a_wrong_one_or_a_large_shift_stay_in_the_figures(fab, logs):
    time = pl.col("processed_at")
    misdated = (
        pl.when(lot_id="L00063").then(time.dt.offset_by("1y")).when(pl.col("lot_id") != "L00064").then(time)
    )
    shifted = pl.when(pl.col("lot_id").is_in(["L00063", "L00064"])).then(90.0).otherwise(15.0)
    fab.put("logs/night", logs.with_columns(processed_at=misdated, warp=shifted))
    fab.score()
    result, text = refreshed(fab)
    assert (result.charted_lots, "2026-03 8 200 100% 50 " in text) == (8, True)
    assert row_of(result, "warp").measured.capability.ppk < 0


def test_after_a_change_of_profile_the_old_risks_stand_and_the_search_says_so(fab, logs, past):
    fab.put("logs/first", logs[:100])
    before = fab.score().wafers()
    profile = quick_profile(only=["bow"], steps=10)
    profile["measurements"]["bow"]["spec"] = {"upper": 1}
    fab.model = fab.root / "other"
    hcm_monitor.train(past[:500], profile=profile, model=fab.model)
    fab.put("metrology/first", result_of(logs, 0, bow=0.0))
    fab.put("logs/first", logs[:1].clear())
    fab.score()
    refreshed(fab)
    (view,) = site_file(fab.root / "site", "1-0")["lots"]["L00061"]
    assert "The specs have changed since" in view["html"]
    assert before["risk"].min() > 0 and not any(
        "as measured" in risk for risk in view["figures"][0]["risk"][1:]
    )


def test_a_shift_and_an_outlier_do_not_widen_the_control_limits(base, tmp_path):
    (site,) = copy_of(base, tmp_path, "site")
    result = hcm_monitor.trends(history=line(base) / "history", out=site)
    incidents = hcm_monitor.incidents(history=line(base) / "history", all=True)
    shifted = [lot for each in incidents if each.kind == "process_shift" for lot in each.lots]
    results = pl.read_parquet(line(base) / "metrology/[0-3].parquet")
    steady = results.filter(~pl.col("lot_id").is_in(shifted))
    means = steady.unpivot(SITE_NAMES, index="lot_id").group_by("lot_id").agg(pl.col("value").mean())
    centre = row_of(result, "thickness", "whole line").limits.centre
    assert centre == pytest.approx(means["value"].mean(), abs=0.01)  # the shift moves one lot in 8 by 0.6
    assert all(
        row.measured.capability.overall_sd < 5 for row in result.capability if row.measurement == "bow"
    )


def test_limits_and_indices_match_those_worked_by_hand(fab, own_model, night):
    profile = quick_profile(steps=400)
    del profile["measurements"]["warp"]["minimum"]  # with which it would be taken as skewed
    hcm_monitor.calibrate(model=own_model, profile=profile)
    fab.model = own_model
    warps = [10.0, 12, 11, 13, 9, 10, 12, 10]  # their mean step is 2, and 3 × 2 ÷ 1.128 is 5.319
    results = pl.DataFrame({"lot_id": night["lot_id"].unique().sort(), "wafer_id": "01", "warp": warps})
    fab.put("logs/night", night.drop(TARGETS))
    fab.put("metrology/night", results)
    fab.score()
    row = row_of(hcm_monitor.trends(history=fab.root / "history", out=fab.root / "site"), "warp")
    assert (row.limits.lower, row.limits.upper) == pytest.approx((5.556, 16.194), abs=1e-3)
    table = pl.read_csv(fab.root / "site/capability.csv").filter(measurement="warp", where="whole line")
    assert table.select("from", "wafers").rows() == [("measured", 8), ("all", 200)]
    # The spec is at most 30. The squares about the mean of 10.875 add up to 12.875.
    indices = (19.125 / (3 * 2 / 1.128), 19.125 / (3 * (12.875 / 7) ** 0.5))
    assert table.select("cpk", "ppk").row(0) == pytest.approx(indices, rel=1e-5)


def test_capability_from_all_wafers_is_near_the_truth_where_predictions_alone_are_not(fab):
    simulated = simulate(120, seed=7, first_lot=60, measured=0.05)
    fab.put("logs/week", simulated.logs)
    wafers = fab.score().wafers()
    result = hcm_monitor.trends(history=fab.root / "history", out=fab.root / "site")
    for name in ("thickness", "ttv", "warp"):
        found = row_of(result, name).all.capability
        lots = simulated.truth[found.cpk_site].to_numpy().reshape(120, -1)
        short_term = np.hypot(
            np.abs(np.diff(lots.mean(axis=1))).mean() / 1.128, lots.var(axis=1).mean() ** 0.5
        )
        overall = simulated.truth[found.ppk_site].std()
        assert (found.short_term_sd, found.overall_sd) == pytest.approx((short_term, overall), rel=0.1)
        assert found.cpk_site_mean == pytest.approx(lots.mean(), abs=0.3 * short_term)
    assert wafers["pred_warp"].std() < 0.9 * simulated.truth["warp"].std()


def test_the_charts_cover_the_last_weeks_and_products_far_apart_get_their_own(fab):
    lots = simulate(40, seed=2, first_lot=60, measured=1).logs
    days = (pl.int_range(pl.len()) // 25).cast(pl.Int64) * timedelta(days=1)
    fab.put(
        "logs/all",
        lots.with_columns(pl.col("processed_at") + days, pl.col("warp") + 9 * (pl.col("product") == "P2")),
    )
    fab.score()
    folders = {"history": fab.root / "history", "out": fab.root / "site"}
    assert hcm_monitor.trends(**folders, weeks=2).charted_lots == 14
    places = [row.where for row in hcm_monitor.trends(**folders).capability if row.measurement == "warp"]
    assert "product P2, tool DSP-1" in places and "whole line" not in places


def test_a_history_with_no_scored_wafer_is_no_all_clear(fab, night):
    fab.put("metrology/early", night.select("lot_id", "wafer_id", *TARGETS))
    fab.put("logs/none", night.clear())
    fab.score()
    index = hcm_monitor.trends(history=fab.root / "history", out=fab.root / "site").index
    assert "nothing was checked That is not an all clear" in text_of(index).replace(".", "")


@pytest.mark.parametrize("has_run_folder", [True, False])
def test_format_1_nights_show_what_was_recorded(request, tmp_path, has_run_folder):
    frozen = shutil.copytree(request.path.parents[1] / "formats/1", tmp_path / "frozen")
    ties = {
        "history/runs/000001/run.json": {"out": str(frozen / "run")},
        "run/summary.json": {"history_run": 1},
    }
    for name, tie in ties.items() if has_run_folder else ():
        (frozen / name).write_text(json.dumps(json.loads((frozen / name).read_bytes()) | tie))
    result = hcm_monitor.trends(history=frozen / "history", out=tmp_path / "site")
    assert (result.lots, row_of(result, "warp").all.wafers) == (1, 6)
    assert ("No verdict is on record" in text_of(result.index)) != has_run_folder
    said = run("lot", "L00007/02", "--history", frozen / "history").stdout
    assert "recorded no route or verdict" in said and "predicted" in said and "measured" in said

    late = pl.DataFrame({"lot_id": ["L00007"], "wafer_id": ["02"], "bow": [14.0]})
    hcm_monitor.score(
        [], metrology=late, model=frozen / "model", history=frozen / "history", out=frozen / "late"
    )
    assert hcm_monitor.trends(history=frozen / "history", out=tmp_path / "site").nights == 2
    (story,) = hcm_monitor.lot("L00007/02", history=frozen / "history").lots
    assert story.wafers[0].results[-1].values["bow"].value == 14


def test_a_folder_that_is_not_ours_is_left_alone(base, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    for out, message in ((tmp_path, "not a trends folder"), (line(base) / "history/site", "in the history")):
        result = run("trends", "--history", line(base) / "history", "--out", out)
        assert result.exit_code and message in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
