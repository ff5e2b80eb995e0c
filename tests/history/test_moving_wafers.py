"""Wafers that pass several steps, change lots, are reworked, or share their ids with last year's."""

from datetime import timedelta

import polars as pl
import pytest
from lines import IDS, TARGETS, changed, quick_profile, run
from nights import Fab, blind_spots, result_of

import hcm_monitor
from hcm_monitor.profile.loading import load_profile
from hcm_monitor.wafers import read_logs

SAW = ["incoming_thickness", "incoming_bow"]
TIME = pl.col("processed_at")


def later(logs, days):
    return logs.with_columns(TIME + timedelta(days=days))


def with_unique_ids(logs):
    return logs.with_columns(wafer_id=pl.col("lot_id") + "-" + pl.col("wafer_id"))


def with_settings(model, **columns):
    profile = quick_profile()
    profile["columns"] |= columns
    hcm_monitor.calibrate(model=model, profile=profile)
    return model


@pytest.mark.parametrize("first", ["saw", "polish"])
def test_tables_that_come_on_different_nights_give_the_predictions_of_one_run(fab, logs, first):
    tables = {"saw": logs.select(*IDS, *SAW), "polish": logs.drop(SAW)}
    fab.put(f"logs/{first}", tables.pop(first))
    fab.score()
    (fab.root / f"logs/{first}.parquet").unlink()  # the history alone has it now
    fab.put("logs/second", *tables.values())
    second = fab.score()
    whole = hcm_monitor.score(logs, model=fab.model, out=fab.root / "whole", report=False).wafers()
    issued = fab.issued().unique(["lot", "wafer"], keep="last").sort("lot", "wafer")
    assert issued["pred_bow"].to_list() == pytest.approx(whole["pred_bow"].to_list(), abs=1e-5)
    assert blind_spots(second) == {}


def test_a_wafer_waits_for_its_last_step_and_is_named_when_overdue(fab, logs):
    fab.put("logs/saw", logs.select(*IDS, *SAW))
    first = run(*fab.words("first"), "--strict")
    assert (first.exit_code, "200 waiting" in first.stdout) == (4, True)

    fab.put("logs/polish", logs.drop(SAW).head(100))
    second = fab.score()
    counts = second.record.counts
    assert (counts.wafers, counts.unscored, counts.waiting, blind_spots(second)) == (100, 0, 100, {})

    fab.put("logs/polish_2", later(logs.drop(SAW)[100:175], 9))
    third = fab.score()
    assert third.record.counts.waiting == 25
    assert "25 waiting wafers, such as L00068 01" in blind_spots(third)["overdue_wafers"]


def test_without_a_history_a_waiting_wafer_is_counted_and_has_no_row(model, logs, tmp_path):
    result = hcm_monitor.score(
        [logs.select(*IDS, *SAW), logs.drop(SAW).head(50)], model=model, out=tmp_path / "run"
    )
    assert (result.wafers().height, result.record.counts.waiting) == (50, 150)
    assert "150 waiting for their last step" in result.report.read_text(encoding="utf-8")


def test_where_every_table_has_the_time_training_finds_the_last_step(past):
    saw = later(past.select(*IDS, "processed_at", *SAW), -2)
    _, resolved, _ = read_logs([past.drop(SAW), saw], load_profile(quick_profile()))
    wafers, _, account = read_logs([saw, past.drop(SAW).head(25)], resolved, scoring=True)
    assert wafers.ids["time"].to_list() == past["processed_at"].head(25).to_list()
    assert account.waiting == past.height - 25


def test_a_wafer_that_is_measured_while_it_waits_is_not_forgotten(fab, logs):
    fab.put("logs/saw", logs.select(*IDS, *SAW))
    fab.put("metrology/a", result_of(logs, 3, bow=40.0))
    assert "L00061 04" in blind_spots(fab.score())["unmatched_metrology"]
    fab.put("logs/polish", logs.drop(SAW))
    assert "out_of_spec:bow" in fab.score().wafers()["reasons"][3]


def test_an_old_row_in_a_growing_file_does_not_clear_a_flag(own_model, logs, tmp_path):
    fab = Fab(tmp_path, with_settings(own_model, measured_at="measured_at", gauge="gauge"))
    time = logs["processed_at"].max()
    good = result_of(logs, 3, bow=0.0, measured_at=time, gauge=pl.lit("A"))
    fab.put("logs/a", logs)
    fab.put("metrology/gauge_a", good)
    fab.put(
        "metrology/gauge_b",
        good.with_columns(bow=40.0, measured_at=time + timedelta(hours=1), gauge=pl.lit("B")),
    )
    assert fab.score().wafers().select("measured_bow", "measured_by_bow").row(3) == (40, "B")
    fab.put(
        "metrology/gauge_a",
        pl.concat([good, result_of(logs, 4, bow=40.0, measured_at=time, gauge=pl.lit("A"))]),
    )
    result = fab.score()
    assert result.wafers().drop_nulls("measured_bow").select("wafer", "status").rows() == [("05", "flagged")]
    first_lot = result.lots().filter(lot=logs["lot_id"][0])
    assert first_lot["flagged_wafers"].item() == 25  # the two that were measured, and so the rest


def test_a_growing_log_undoes_neither_a_rework_nor_the_metrology(fab, logs):
    first = changed(logs.with_columns(bow=pl.lit(None, pl.Float64)), 3, bow=0.0)
    fab.put("logs/a", first.head(100))
    fab.put("logs/b", later(changed(first, 7, dsp_slurry_flow=1.0)[7:8], 1))
    fab.put("metrology/a", result_of(logs, 3, bow=40.0))
    assert {"04", "08"} <= set(fab.score().wafers().filter(lot="L00061", status="flagged")["wafer"])
    fab.put("logs/a", first)
    assert fab.score().record.counts.updated == 0


def test_a_corrected_file_replaces_its_own_row(fab, logs):
    fab.put("logs/a", logs)
    for bow, status in [(40.0, "flagged"), (None, "unflagged"), (40.0, "flagged")]:
        fab.put(
            "metrology/a",
            result_of(logs, 3, bow=pl.lit(bow, pl.Float64), processed_at=logs["processed_at"].max()),
        )
        assert fab.score().wafers().filter(lot="L00061", wafer="04")["status"].item() == status


@pytest.mark.parametrize("has_lot", [True, False])
def test_a_scrap_wafer_is_followed_through_a_split(own_model, logs, tmp_path, has_lot):
    logs = with_unique_ids(logs)
    scrap = result_of(logs, 3, thk_01=760.0, lot_id=pl.lit("L00061.1"))
    fab = Fab(tmp_path / "by wafer", with_settings(own_model, join="wafer"))
    fab.put("logs/a", logs)
    fab.score()
    fab.put("metrology/a", scrap if has_lot else scrap.drop("lot_id"))
    result = fab.score()
    assert result.wafers().select("lot", "wafer").rows() == [("L00061", "L00061-04")]
    assert "out_of_spec:thickness" in result.lots()["reasons"][0]


def test_without_the_join_a_split_lots_result_is_a_blind_spot_that_suggests_it(fab, logs):
    fab.put("logs/a", logs)
    fab.put("metrology/a", result_of(logs, 3, thk_01=760.0, lot_id=pl.lit("L00061.1")))
    text = blind_spots(fab.score())["unmatched_metrology"]
    assert "L00061.1 04" in text
    assert "columns.join: wafer" in text


def test_a_measurement_stays_with_the_pass_before_it(own_model, logs, tmp_path):
    fab = Fab(tmp_path, with_settings(own_model, measured_at="measured_at"))
    time = logs["processed_at"][3]
    fab.put("logs/a", logs)
    fab.put("metrology/a", result_of(logs, 3, thk_01=781.0, measured_at=time + timedelta(hours=1)))
    assert "out_of_spec:thickness" in fab.score().wafers()["reasons"][3]
    fab.put("logs/b", later(logs[3:4], 1))
    assert fab.score().wafers().select("wafer", "status", "measured_thk_01").rows() == [
        ("04", "unflagged", None)
    ]
    fab.put("metrology/b", result_of(logs, 3, thk_01=760.0, measured_at=(time + timedelta(days=1)).date()))
    assert fab.score().wafers().select("status", "measured_thk_01").drop_nulls().rows() == [("flagged", 760)]
    assert fab.score(history=None).wafers()["measured_thk_01"].drop_nulls().to_list() == [760]


@pytest.mark.parametrize("same_file", [False, True])
def test_ids_that_come_round_again_are_new_wafers(fab, logs, same_file):
    fab.put("logs/a", logs)
    fab.put("metrology/a", result_of(logs, 3, bow=40.0))
    fab.score()
    again = later(logs, 365)
    fab.put("logs/a" if same_file else "logs/b", pl.concat([logs, again]) if same_file else again)
    result = fab.score()
    counts = result.record.counts
    assert (counts.wafers, counts.updated, counts.measured) == (200, 0, 0)
    assert set(result.lots()["wafers"]) == {25}
    fab.put("metrology/b", result_of(logs, 4, bow=40.0))
    assert fab.score().wafers().select("wafer", "time").rows() == [("05", again["processed_at"][4])]


def test_a_renamed_column_is_named_and_an_alias_mends_it_without_training(own_model, night, tmp_path):
    fab = Fab(tmp_path, own_model)
    night = night.filter(pl.col("dsp_platen_temp") > 0)  # a wafer with no reading keeps its flag
    fab.put("logs/a", night.rename({"dsp_platen_temp": "dsp_platen_temp_c", "bow": "bow_um"}))
    broken = fab.score()
    assert "dsp_platen_temp: [dsp_platen_temp_c]" in blind_spots(broken)["absent_column"]
    assert "bow: [bow_um]" in blind_spots(broken)["absent_measurement"]
    assert broken.record.counts.flagged == night.height

    aliases = {"dsp_platen_temp": ["dsp_platen_temp_c"], "bow": ["bow_um"]}
    hcm_monitor.calibrate(model=own_model, profile=quick_profile() | {"aliases": aliases})
    mended = fab.score()  # reads the same file again
    expected = hcm_monitor.score(night, model=own_model, out=tmp_path / "whole", report=False).wafers()
    assert blind_spots(mended) == {}
    shown = ["lot", "wafer", "status", "measured_bow"]
    assert (
        fab.reported()
        .unique(shown[:2], keep="last")
        .sort(shown[:2])
        .select(shown[:3])
        .equals(expected.select(shown[:3]))
    )
    assert mended.wafers().select(shown).join(expected, shown, how="anti", nulls_equal=True).is_empty()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_export_across_a_rename_has_both_names(night, tmp_path, suffix):
    halves = [night.head(90), night.tail(110).rename({"dsp_pressure": "Pressure", "wafer_id": "slot"})]
    getattr(pl.concat(halves, how="diagonal"), f"write_{suffix}")(tmp_path / f"a.{suffix}")
    profile = quick_profile() | {"aliases": {"dsp_pressure": "pressure", "wafer_id": "slot"}}
    wafers, _, _ = read_logs(tmp_path, load_profile(profile))
    assert wafers.column("dsp_pressure").to_list() == night["dsp_pressure"].to_list()
    assert wafers.ids["wafer"].to_list() == night["wafer_id"].to_list()


def test_a_gauges_table_among_the_logs_is_metrology(own_model, night, tmp_path):
    results = night.select(*IDS, *TARGETS, measured_at=TIME + timedelta(hours=1))
    model = with_settings(own_model, measured_at="measured_at")
    result = hcm_monitor.score(
        [night.drop(TARGETS).head(100), results], model=model, out=tmp_path / "run", report=False
    )
    assert result.wafers()["measured_bow"].to_list() == night["bow"].head(100).to_list()
