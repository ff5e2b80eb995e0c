"""Metrology, repeats, long tables and traces."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from logs_fixtures import BASE, TRACED, assert_reads_as, line, profile, read, traces

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import Profile
from hcm_monitor.wafers import open_logs, read_logs

SENSORS = ["lot", "wafer", "at", "tool", "s_1", "s_2"]
MEASURED = ["lot", "wafer", "thk_1", "thk_2"]
WAFER = pl.col("wafer")
LATER = pl.col("at") + timedelta(days=2)


@pytest.mark.parametrize(
    "spelled", [WAFER.cast(pl.Float64), WAFER.cast(pl.Decimal(9, 2)), pl.format("{}.0", WAFER)]
)
def test_metrology_joins_whatever_type_the_ids_have(spelled):
    clean = line().with_columns(pl.col("wafer").cast(pl.Int64))
    metrology = clean.select(MEASURED).with_columns(wafer=spelled).reverse()
    assert_reads_as(clean.select(SENSORS), clean, metrology=metrology)


def test_unmatched_metrology_is_reported_or_kept_last():
    logs = line().select(SENSORS).tail(10)
    metrology = line().select(MEASURED)
    table, account = read(logs, metrology=metrology)
    assert (table.height, account.metrology_matched, account.metrology_unmatched) == (10, 10, 2)
    assert "L00 01, L00 02" in account.notes[0]
    table, _ = read(logs, metrology=metrology, keep_unmatched=True)
    assert table["logged"].to_list() == [True] * 10 + [False] * 2
    _, resolved, _ = read_logs(line(), profile())
    alone, _ = read([], resolved, metrology=metrology, keep_unmatched=True, scoring=True)
    assert alone["thk_1"].equals(line()["thk_1"]) and not alone["logged"].any()


def test_metrology_in_the_logs_folder_is_not_read_as_a_log(tmp_path):
    line().select(SENSORS).write_parquet(tmp_path / "sensors.parquet")
    line().select(MEASURED).write_csv(tmp_path / "gauge.csv")
    assert_reads_as(tmp_path, line(), metrology=tmp_path / "gauge.csv")


def test_tables_with_different_columns_are_joined_side_by_side():
    clean = line()
    gauges = [clean.select("lot", "wafer", name) for name in ("thk_1", "thk_2")]
    logs = [clean.select(SENSORS).drop("s_2"), clean.select("lot", "wafer", "s_2")]
    assert_reads_as(logs, clean, metrology=gauges)


def test_a_duplicate_counts_once_and_a_rework_replaces_the_whole_row():
    reworked = line().head(1).with_columns(LATER, s_1=1.0, thk_1=None)
    table, account = read([reworked, line(), line().tail(2)])
    assert table.height == 12
    assert table.select("s_1", "thk_1").row(0) == (1.0, None)
    assert account.set_aside == {"exact duplicate": 2, "replaced by a later pass (rework)": 1}


def test_the_latest_measurement_of_each_column_stands():
    first = line().select(*MEASURED, "at")
    again = first.head(1).with_columns(LATER, thk_1=1.0, thk_2=pl.lit(None, pl.Float64))
    metrology = pl.concat([again, first]).rename({"at": "gauged"})
    stated = profile(columns=BASE["columns"] | {"measured_at": "gauged"})
    table, account = read(line().select(SENSORS), stated, metrology=metrology)
    assert table.select("thk_1", "thk_2").row(0) == (1.0, first["thk_2"][0])
    assert account.set_aside == {"replaced by a later measurement": 1}


def test_ids_that_do_not_tell_wafers_apart_are_refused():
    with pytest.raises(HcmError, match=r"columns\.lot"):
        read(line(10), profile(columns={"wafer": "wafer"}))


def test_an_unusable_row_comes_out_with_its_problem():
    rows = line(1, 3).with_columns(
        wafer=pl.Series(["1", None, "3"]), s_1=pl.Series([1.0, 2.0, None]), s_2=None
    )
    assert read(rows)[0]["problem"].to_list() == [None, "no wafer id", "no input has a reading"]


def by_site():
    rows = line().select(MEASURED).rename({"thk_1": "1", "thk_2": "2"})
    return rows.unpivot(index=["lot", "wafer"], variable_name="site", value_name="thk")


def test_named_sites_become_columns():
    long = {"sites": {"name": "site", "values": ["thk"]}}
    assert_reads_as(line().select(SENSORS), line(), profile(long=long), metrology=by_site())
    with pytest.raises(HcmError, match=r'"thk_\*"'):
        read(
            line().select(SENSORS),
            profile(long=long, measurements={"m": {"columns": "thk"}}),
            metrology=by_site(),
        )


def test_repeated_readings_can_be_averaged():
    stated = profile(
        long={"sites": {"name": "site", "values": "thk"}, "repeats": "mean"}, missing={"thk_1": -9}
    )
    readings = [by_site().with_columns(thk=value) for value in (1.0, 1.0, 4.0, -9.0)]
    table, _ = read(line().select(SENSORS), stated, metrology=readings)
    assert table.select("thk_1", "thk_2").row(0) == (2.0, -0.75)


def test_parameter_rows_become_numbers_and_context(tmp_path):
    rows = line().with_columns(operator=pl.lit("Kim")).unpivot(index=["lot", "wafer", "at"])
    rows.write_csv(tmp_path / "a.csv")
    stated = profile(long={"parameters": {"name": "variable", "value": "value"}})
    assert_reads_as(tmp_path, line(), stated)
    assert read(tmp_path, stated)[1].set_aside == {"site or parameter not in the profile": 12}


def test_coordinates_name_and_place_the_sites():
    rows, sites = traces()
    jittered = sites.with_columns(x=pl.col("x") * 1000 + pl.int_range(pl.len()) - 9)
    long = {"sites": {"x": "x", "y": "y", "unit": "µm", "values": ["thk"]}}
    _, resolved, _ = read_logs(rows, profile(**TRACED | {"long": long}), metrology=jittered)
    assert resolved.measurements["thk"].sites == {"thk_x0_y0": (0, 0), "thk_x-70_y0": (-70, 0)}


def test_a_trace_is_summarised_per_wafer_and_step():
    rows, sites = traces()
    statistics = ["mean", "std", "min", "max", "median", "first", "last", "slope"]
    stated = profile(**TRACED | {"traces": TRACED["traces"] | {"statistics": statistics}})
    table, _ = read(rows.sample(fraction=1, shuffle=True, seed=0), stated, metrology=sites)
    wafer = table.sort("time").row(0, named=True)
    main = rows["power"][4:12].to_numpy()
    expected = [main.mean(), main.std(), main.min(), main.max(), np.median(main), main[0], main[-1]]
    assert [wafer[f"power_main_{name}"] for name in statistics[:-1]] == pytest.approx(expected)
    assert wafer["power_mean"] == pytest.approx(rows["power"][:12].mean())
    assert [wafer[name] for name in ("flow_slope", "duration", "duration_ramp")] == [2, 11, 4]
    assert (wafer["time"], wafer["tool"]) == (rows["at"][0], "T0")


def test_a_trace_may_span_files_and_the_files_lots_are_known(tmp_path):
    rows, sites = traces()
    rows.head(55).write_csv(tmp_path / "a.csv")
    rows.slice(50).write_parquet(tmp_path / "b.parquet")
    stated = profile(**TRACED)
    assert read(tmp_path, stated, metrology=sites)[0].equals(read(rows, stated, metrology=sites)[0])
    with open_logs(tmp_path, stated, metrology=sites) as logs:
        assert list(logs.lots_by_file.values()) == [["L00", "L01"], ["L01", "L02"]]
        assert logs.account.set_aside == {"exact duplicate": 5}


def test_a_reworked_step_replaces_the_first_pass():
    rows, sites = traces(1, 1)
    again = rows.filter(step="main").with_columns(LATER, power=14.62)
    table, account = read([rows, again], profile(**TRACED), metrology=sites)
    assert table.select("power_main_mean", "power_main_std", "duration").row(0) == (14.62, 0, 11)
    assert account.set_aside == {"replaced by a later pass (rework)": 8}


def test_a_result_from_before_a_traced_rework_belongs_to_the_first_pass():
    rows, sites = traces(1, 1)
    measured = sites.with_columns(at=rows["at"][0] + timedelta(days=1))
    table, account = read([rows.with_columns(LATER), rows], profile(**TRACED), metrology=measured)
    assert (table.height, table["thk_x0_y0"][0], table["duration"][0]) == (1, None, 11)
    assert account.set_aside == {"measured before a rework": 2, "replaced by a later pass (rework)": 12}


def test_groups_make_steps_and_context():
    rows, sites = traces(1, 1)
    derived = {
        "step": {"column": "flow", "groups": {"low": {"upper": 4}, "high": {"lower": 10}}},
        "side": {"column": "tool", "groups": {"left": ["T0", "T2"]}},
    }
    stated = profile(**TRACED, derived=derived, columns=BASE["columns"] | {"context": ["side"]})
    table, _ = read(rows, stated, metrology=sites)
    assert table.select("side", "flow_low_max", "flow_high_min").row(0) == ("left", 2, 10)


def test_a_single_precision_value_on_a_groups_limit_is_in_the_upper_group():
    derived = {"band": {"column": "s_2", "groups": {"low": {"upper": 0.7}, "high": {"lower": 0.7}}}}
    stated = profile(derived=derived, columns=BASE["columns"] | {"context": ["band"]})
    rows = line(1, 2).with_columns(s_2=pl.Series([0.7, 0.69], dtype=pl.Float32))
    assert read(rows, stated)[0]["band"].to_list() == ["high", "low"]


def test_a_night_has_the_columns_of_training_whatever_steps_it_has():
    rows, sites = traces()
    trained, resolved, _ = read_logs(rows, profile(**TRACED), metrology=sites)
    stored = Profile.model_validate_json(resolved.model_dump_json())
    renamed = rows.with_columns(pl.col("step").replace("ramp", "new"))
    night, again, account = read_logs(renamed, stored, scoring=True)
    assert (night.values.schema, again) == (trained.values.schema, resolved)
    assert "power_ramp_mean" in account.absent
