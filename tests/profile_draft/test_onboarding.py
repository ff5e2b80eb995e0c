"""From a folder to a profile that works, and what `validate` says about it."""

import polars as pl
import pytest
import yaml
from lines import run
from logs_fixtures import BASE, line, profile, traces

from hcm_monitor import init, validate
from hcm_monitor.errors import HcmError

NUMBER = pl.int_range(pl.len())


def printed(*words):
    return " ".join(run(*words).output.split())


def test_a_wide_table_gets_a_profile_that_needs_no_edit(tmp_path):
    measured = NUMBER % 3 > 0
    rows = line(20).with_columns(
        s_2=pl.when(NUMBER % 9 == 0).then(-999).otherwise("s_2"),
        setpoint=14.62,
        counter=NUMBER,
        average=((pl.col("thk_1") + pl.col("thk_2")) * 500).round(),
        bow=pl.col("s_2") ** 2,
        incoming_bow=pl.col("s_2") ** 3,
        gauge=pl.when(measured).then(pl.col("s_1").sin()),
        **{name: pl.when(measured).then(name) for name in ("thk_1", "thk_2")},
    )
    rows.write_csv(tmp_path / "a.csv", separator=";", decimal_comma=True, datetime_format="%d/%m/%Y %H:%M")
    result = init(tmp_path, "thk_*", out=tmp_path / "profile.yaml")
    assert result.columns == {"lot": "lot", "wafer": "wafer", "time": "at", "context": ["tool"]}
    assert result.inputs == ["s_1", "s_2", "incoming_bow", "position_in_lot"]
    assert result.commented_out == ["bow", "gauge"]
    assert result.left_out.keys() == {"setpoint", "counter", "average"}
    assert "mean of thk's sites" in result.left_out["average"] and "# - bow" in result.text
    assert (result.profile.missing, result.profile.files.date_order) == ({"*": (-999,)}, "day_first")
    assert validate(tmp_path, result.path).inputs == result.inputs
    assert "Next:" in printed("init", tmp_path, "--target", "thk_*", "--out", tmp_path / "again.yaml")
    with pytest.raises(HcmError, match="exists"):
        init(tmp_path, "thk_*", out=result.path)


def test_the_position_stays_an_input_and_another_map_does_not():
    rows = line(10).rename({"wafer": "wafer_number", "thk_1": "si_x0_y0", "thk_2": "si_x-19_y38"})
    rows = rows.with_columns(run_key=pl.format("r{}", NUMBER), ox_x0_y0=pl.col("s_1").sin())
    result = init(rows, "si_*")
    assert result.profile.inputs == ("wafer_number", "s_1", "s_2")
    assert result.profile.measurements["si"].sites["si_x-19_y38"] == (-19, 38)


def test_a_wafer_with_two_stages_needs_both_in_its_id():
    rows = line(20, 2).drop("wafer").rename({"lot": "WaferID"})
    rows = rows.with_columns(stage=pl.format("s{}", NUMBER % 2))
    assert init(rows, "thk_1").profile.columns.wafer == ("WaferID", "stage")


def test_traces_and_site_rows_are_recognised():
    rows, sites = traces(6)
    result = init(rows, "thk", metrology=sites)
    assert result.layouts == ["sensor traces by step", "metrology with one row per site"]
    assert result.targets == {"thk": ["thk_x0_y0", "thk_x-70_y0"]}
    assert "power_ramp_std" in validate(rows, result.profile, metrology=sites).inputs


def test_parameter_rows_are_recognised():
    result = init(line(6).unpivot(index=["lot", "wafer", "at", "tool"], variable_name="parameter"), "thk_*")
    assert result.layouts == ["one row per parameter"]
    assert (result.inputs[:2], result.targets) == (["s_1", "s_2"], {"thk": ["thk_1", "thk_2"]})


def test_a_recording_with_titles_and_no_id_is_one_wafer(tmp_path):
    rows = traces(1, 1, seconds=30)[0].select("at", "power", "flow")
    (tmp_path / "w1.csv").write_text("Name,User\nRun 4,Admin\n\n" + rows.write_csv())
    result = init(tmp_path, "power")
    assert (result.rows, result.wafers, result.columns["wafer"]) == (30, 1, "(file)")


def test_measurements_alone_get_the_options_explained(tmp_path):
    traces()[1].with_columns(fit=pl.col("thk").sin()).write_parquet(tmp_path / "gauge.parquet")
    result = init(tmp_path, "thk")
    assert result.profile is None and result.commented_out == ["fit_*"]
    assert "--metrology" in result.text
    assert "with --metrology" in printed("init", tmp_path, "--target", "thk", "--out", tmp_path / "p.yaml")


def test_awkward_names_survive_the_draft():
    names = {"s_1": 'Druck [mbar]: "µ" #1', "s_2": "^P$", "thk_1": "두께 (nm)"}
    result = init(line(6).rename(names).drop("thk_2"), "두께*")
    assert result.profile.inputs[:2] == tuple(names.values())[:2]
    assert result.profile.measurements["두께"].unit == "nm"


def test_a_mistyped_target_gets_a_suggestion():
    with pytest.raises(HcmError, match="nearest: thk_"):
        init(line(), "thk1")


@pytest.mark.parametrize(("lots", "enough"), [(18, False), (19, True)])
def test_validate_counts_wafers_and_lots(lots, enough, tmp_path):
    rows = line(lots).with_columns(
        s_1=pl.when(NUMBER > 2).then("s_1"), wafer=pl.when(NUMBER > 0).then("wafer")
    )
    result = validate([rows, rows.tail(1)], profile())
    assert (result.wafers, result.lots, result.enough_lots) == (4 * lots - 1, lots, enough)
    assert (result.period, result.problems) == ((rows["at"][1], rows["at"][-1]), {"no wafer id": 1})
    pl.concat([rows, rows.tail(1)]).write_parquet(tmp_path / "log.parquet")
    (tmp_path / "p.yaml").write_text(yaml.safe_dump(BASE))
    shown = printed("validate", tmp_path, "--profile", tmp_path / "p.yaml")
    assert "s_1 (2 wafers)" in shown and "exact duplicate (1)" in shown
