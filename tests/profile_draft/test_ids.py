"""`init` never makes one wafer of several on a guess. All the data are made up."""

from datetime import datetime

import numpy as np
import polars as pl
import pytest
from lines import run

from hcm_monitor import init, validate

ROW = pl.int_range(pl.len())
START = datetime(2026, 4, 2)
LOTS = 4
SLOTS = 5
WAFERS = LOTS * SLOTS


def wafers(lot="box", seed=0):
    force, width = np.random.default_rng(seed).normal(10, 1, size=(2, WAFERS)).round(2)
    rows = pl.DataFrame({"force": force, "width": width})
    return rows.with_columns((ROW // SLOTS + 70).alias(lot), slot=ROW % SLOTS + 1)


def by_site(rows):
    sites = rows.join(pl.DataFrame({"site": [1, 2, 3]}), how="cross", maintain_order="left_right")
    return sites.with_columns(pl.col("width") + ROW.sin() / 20)


def traced(rows):
    seconds = pl.DataFrame({"second": range(8)})
    trace = rows.with_columns(number=ROW).join(seconds, how="cross", maintain_order="left_right")
    at = START + pl.duration(minutes=5 * pl.col("number"), seconds="second")
    return trace.with_columns(pl.col("force") + ROW.sin() / 20, at=at).drop("number", "second")


@pytest.mark.parametrize("shape", [pl.DataFrame.clone, by_site, traced])
@pytest.mark.parametrize("lot", ["cassette", "Kiste"])
def test_slots_of_different_cassettes_are_different_wafers(shape, lot):
    rows = shape(wafers(lot))
    result = init(rows, "width")
    assert (result.columns["lot"], result.columns["wafer"]) == (lot, "slot")
    found = validate(rows, result.profile)
    assert (found.wafers, found.lots) == (WAFERS, LOTS)


def test_a_file_for_each_lot_stands_in_for_the_lot(tmp_path):
    for (box,), rows in by_site(wafers()).group_by("box"):
        rows.drop("box").write_csv(tmp_path / f"{box}.csv")
    result = init(tmp_path, "width")
    assert (result.columns["lot"], result.wafers) == ("(file)", WAFERS)


def test_a_lot_of_two_cassettes_needs_the_cassette_in_the_id():
    result = init(by_site(wafers("cassette").with_columns(lot=pl.col("cassette") // 2)), "width")
    assert (result.columns["wafer"], result.wafers) == (["slot", "cassette"], WAFERS)


def test_slots_that_come_round_with_no_lot_are_a_wafer_for_each_row():
    result = init(wafers().drop("box"), "width")
    assert (result.columns["wafer"], result.wafers) == ("(row)", WAFERS)


@pytest.mark.parametrize("shape", [by_site, traced])
def test_with_nothing_to_tell_wafers_apart_it_asks_and_the_draft_waits_for_the_answer(shape, tmp_path):
    logs, path = tmp_path / "log.csv", tmp_path / "profile.yaml"
    shape(wafers()).drop("box").rename({"force": "pre_width"}).write_csv(logs)
    asked = run("init", logs, "--target", "width", "--out", path)
    assert f"one wafer or several? In {logs}, the rows of slot 1 hold 4 sets" in asked.output
    assert "Next:" not in asked.output
    assert "is required" in run("validate", logs, "--profile", path).output
    path.write_text(path.read_text(encoding="utf-8").replace("# wafer:", "wafer:"), encoding="utf-8")
    assert validate(logs, path).wafers == SLOTS


def test_it_asks_if_only_the_gauge_lacks_the_lot():
    rows = wafers("lot")
    result = init(rows.drop("width"), "width", metrology=rows.select("slot", "width"))
    assert result.question and result.profile is None


def test_repeated_runs_of_the_same_wafers_stay_together():
    once = by_site(wafers().head(SLOTS)).drop("box")
    runs = pl.concat(once.with_columns(pl.col("width") + number / 50, run=number) for number in range(3))
    result = init(runs, "width")
    assert (result.wafers, result.question) == (SLOTS, None)


def test_rework_is_no_reason_to_ask():
    result = init([wafers("lot"), wafers("lot", seed=1).head(SLOTS)], "width")
    assert (result.wafers, result.question) == (WAFERS, None)


@pytest.mark.parametrize(
    "columns",
    [
        {"at": START + pl.duration(seconds=ROW // 2 * 4)},
        {"t": ROW * 3},
        {"lot": ROW // 20, "at": START + pl.duration(hours=ROW // 20)},
    ],
)
def test_quick_rows_with_a_result_each_are_parts_and_not_a_trace(columns, tmp_path):
    left, right = np.random.default_rng(0).normal(900, 20, size=(2, 60)).round()
    pl.DataFrame({"left": left, "right": right}).with_columns(**columns).write_csv(tmp_path / "parts.csv")
    result = init(tmp_path, "right")
    assert (result.wafers, result.inputs[0]) == (60, "left")


def test_wafers_that_share_a_slot_are_told_apart_though_their_rows_follow_each_other():
    rows = by_site(wafers("Kiste").sort("slot"))
    assert init(rows, "width").wafers == WAFERS
    assert "hold 4 sets" in init(rows.drop("Kiste"), "width").question


def test_an_id_that_was_never_read_does_not_make_a_trace_of_a_lot():
    rows = wafers("lot").with_columns(wafer_id=pl.lit("NOREAD"), at=START + pl.duration(minutes=ROW))
    assert init(rows, "width").wafers == WAFERS
    assert "wafer_id NOREAD" in init(rows.drop("slot"), "width").question


def test_an_id_that_was_not_read_now_and_then_is_no_rework():
    rows = pl.concat(wafers("lot", seed) for seed in range(2)).drop("slot")
    unread = pl.when(ROW % 4 == 0).then(pl.lit("NOREAD")).otherwise(pl.format("W{}", ROW))
    assert "wafer_id NOREAD" in init(rows.with_columns(wafer_id=unread), "width").question


def test_ids_that_return_after_a_year_are_no_reason_to_ask():
    rows = pl.concat(
        wafers("lot", seed).with_columns(at=START.replace(year=2024 + seed)) for seed in range(2)
    )
    result = init(rows, "width")
    assert (result.wafers, result.question) == (2 * WAFERS, None)


def test_repeats_of_a_result_stay_one_wafer_beside_noisy_columns_and_it_says_what_train_needs():
    width = wafers()["width"]
    rows = pl.concat(
        wafers("lot", seed).with_columns(width + seed / 50, fit=(ROW * seed).sin()) for seed in range(3)
    )
    result = init(rows, "width")
    assert (result.wafers, result.question) == (WAFERS, None)
    assert "export only the last or the mean" in " ".join(result.notes)


def test_a_signal_as_the_target_stays_a_trace_unless_it_jumps_from_row_to_row(tmp_path):
    rows = pl.select(at=START + pl.duration(seconds=pl.int_range(60))).with_columns(heat=ROW / 9)
    rows.with_columns(width=(ROW / 20).sin()).write_csv(tmp_path / "log.csv")
    smooth = init(tmp_path, "width")
    assert (smooth.layouts, smooth.question) == (["sensor traces"], None)
    rows.with_columns(width=(ROW * 2).sin()).write_csv(tmp_path / "log.csv")
    assert "hold 60 sets" in init(tmp_path, "width").question
