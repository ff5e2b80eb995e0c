"""Which of a wafer's results stands: the later one, or where that cannot be known, the one that fails."""

import shutil
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from nights import Fab, blind_spots

import hcm_monitor

PROFILE = {
    "columns": {"lot": "lot", "wafer": "wafer", "time": "at", "measured_at": "read_at", "gauge": "gauge"},
    "inputs": ["load"],
    "files": {"time_zone": "Europe/Berlin"},
    "long": {"sites": {"name": "site", "values": ["thk"]}},
    "measurements": {
        "warp": {"columns": ["warp"], "spec": {"upper": 30}},
        "thickness": {"columns": ["thk_a", "thk_b"]},
        "ttv": {"range_of": "thickness", "spec": {"upper": 3}},
    },
    "training": {"steps": 10, "width": 8},
}
LOG = "lot,wafer,at,load\nN1,W1,2026-10-24 09:00,5.0\nN1,W2,2026-10-24 09:05,5.1\n"
CONFLICT = "conflicting_metrology"


@pytest.fixture(scope="module")
def gauged_model(tmp_path_factory):
    rng = np.random.default_rng(0)
    past = pl.DataFrame(
        {
            "lot": [f"L{number // 5}" for number in range(40)],
            "wafer": [f"W{number % 5}" for number in range(40)],
            "at": [datetime(2026, 10, 22) + timedelta(hours=number) for number in range(40)],
            "load": rng.normal(5, 0.3, 40),
            "warp": rng.normal(15, 2, 40),
            "thk_a": rng.normal(700, 0.2, 40),
            "thk_b": rng.normal(700, 0.2, 40),
        }
    )
    folder = tmp_path_factory.mktemp("gauged") / "model"
    hcm_monitor.train(past, profile=PROFILE, model=folder)
    return folder


@pytest.fixture(scope="module")
def model_without_700(gauged_model, tmp_path_factory):
    """The same, with a setting that has every file read again."""
    folder = shutil.copytree(gauged_model, tmp_path_factory.mktemp("reread") / "model")
    hcm_monitor.calibrate(model=folder, profile=PROFILE | {"missing": {"thk_a": [700]}})
    return folder


@pytest.fixture
def line(gauged_model, tmp_path):
    """Takes a night's files by name, and gives the first wafer's results and the night's blind spots."""
    fab = Fab(tmp_path, gauged_model)
    (tmp_path / "logs/log.csv").write_text(LOG)

    def night(files, model=gauged_model, **options):
        fab.model = model
        for name, text in files.items():
            (tmp_path / (name if "/" in name else f"metrology/{name}")).write_text(text + "\n")
        result = fab.score(**options)
        wafers = result.wafers() if "history" in options else fab.table("history/runs/*/measurements.parquet")
        return wafers.filter(wafer="W1").row(-1, named=True), set(blind_spots(result)) - {"no_new_wafers"}

    return night


def warps(*values):
    return "\n".join(["lot,wafer,warp", *(f"N1,W1,{value}" for value in values)])


def timed(*rows):
    """None stands for an empty line."""
    return "\n".join(["lot,wafer,read_at,warp", *(f"N1,W1,{row}" if row else "" for row in rows)])


def logged(*values):
    return "\n".join(["lot,wafer,at,load,warp", *(f"N1,W1,2026-10-24 09:00,5,{value}" for value in values)])


@pytest.mark.parametrize(("first", "second"), [(15, 45), (45, 15)])
def test_a_result_that_arrives_later_stands_whatever_its_file_is_called(line, first, second):
    line({"30-09-2026.csv": warps(first)})
    wafer, spots = line({"01-10-2026.csv": warps(second)})
    assert (wafer["measured_warp"], spots) == (second, set())


@pytest.mark.parametrize("history", [{}, {"history": None}], ids=["history", "no history"])
@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": warps(45), "b.csv": warps(15)},
        {"a.csv": warps(14), "b.csv": warps(45), "c.csv": warps(15)},
        {"a.csv": warps(45) + "\nN1,W2,12\n\nN1,W1,16.5"},
        {"logs/log.csv": logged(45) + "\n\nN1,W1,2026-10-24 09:00,5,16.5"},
        {"logs/log.csv": logged(45, "")},
        {"logs/log.csv": logged(45), "a.csv": warps(15)},
        {
            "a.csv": "lot,wafer,read_at,warp\nN1,W1,2026-10-24 18:00,45",
            "b.csv": "lot,wafer,read_at,warp\nN1,W1,2026-10-24,15",
        },
        {"a.csv": "lot,wafer,read_at,warp\nN1,W1,2026-10-25 02:10,45\nN1,W1,2026-10-25 02:50,15"},
        {"a.csv": timed("2026-10-24 18:00,45", None, "2026-10-24 19:00,16.5")},
        {"logs/log.csv": logged(45) + "\n,,,,\nN1,W1,2026-10-24 10:00,5,16.5"},
    ],
    ids=[
        "names",
        "three",
        "stray row",
        "stray log row",
        "blank",
        "log",
        "date alone",
        "repeated hour",
        "gap",
        "blank row",
    ],
)
def test_where_the_order_cannot_be_known_the_failing_result_stands_and_that_is_said(line, files, history):
    wafer, spots = line(files, **history)
    assert (wafer["measured_warp"], spots) == (45, {CONFLICT})


def test_a_conflict_is_named_once_and_a_later_result_settles_it(line):
    assert line({"a.csv": warps(45, 15)})[1] == {CONFLICT}
    wafer, spots = line({"a.csv": warps(45, 15) + "\nN1,W2,14"})
    assert (wafer["measured_warp"], spots) == (45, set())
    wafer, spots = line({"a.csv": warps(45, 15, 16)})
    assert (wafer["measured_warp"], spots) == (16, set())


def test_removing_the_wrong_row_settles_a_conflict(line):
    line({"a.csv": warps(45, 15)})
    wafer, spots = line({"a.csv": warps(15)})
    assert (wafer["measured_warp"], spots) == (15, set())


def test_a_row_that_appears_below_the_table_on_a_later_night_clears_nothing(line):
    line({"a.csv": warps(45)})
    wafer, spots = line({"a.csv": warps(45) + "\n\nN1,W1,16.5"})
    assert (wafer["measured_warp"], spots) == (45, {CONFLICT})
    assert line({"b.csv": warps(17)})[0]["measured_warp"] == 17


def test_empty_lines_all_through_a_table_do_not_end_it(line):
    rows = [
        row
        for hour, warp in enumerate([44, 45, 46, 15], 10)
        for row in (f"2026-10-24 {hour}:00,{warp}", None)
    ]
    wafer, spots = line({"a.csv": timed(*rows)})
    assert (wafer["measured_warp"], spots) == (15, set())


@pytest.mark.parametrize("time", ["2026-10-24 18:00", "2026-10-24 10:00", ""])
def test_an_overwritten_file_withdraws_no_result_by_a_blank_even_when_it_is_read_again(
    line, model_without_700, time
):
    header = "lot,wafer,read_at,warp,thk_a,thk_b\n"
    line({"today.csv": f"{header}N1,W1,{time and '2026-10-24 18:00'},45,,"})
    wafer, _ = line({"today.csv": f"{header}N1,W1,{time},,700,700"})
    assert (wafer["measured_warp"], wafer["measured_thk_a"]) == (45, 700)
    wafer, _ = line({}, model=model_without_700)
    assert (wafer["measured_warp"], wafer["measured_thk_a"]) == (45, None)


def test_an_older_result_in_an_overwritten_file_is_no_correction(line):
    line({"today.csv": timed("2026-10-24 18:00,45")})
    assert line({"today.csv": timed("2026-10-24 10:00,15")})[0]["measured_warp"] == 45


@pytest.mark.parametrize(
    ("time", "warp"), [("2026-10-24 12:00", 45), ("2026-10-24 00:00:00", 45), ("2026-10-24 11:00", None)]
)
def test_a_result_that_has_lost_its_seconds_or_its_hour_may_be_of_the_rework(line, time, warp):
    files = {"logs/log.csv": LOG + "N1,W1,2026-10-24 12:00:30,5.2", "a.csv": timed(f"{time},45")}
    wafer, spots = line(files, history=None)
    assert (wafer["measured_warp"], spots) == (warp, set())


@pytest.mark.parametrize("history", [{}, {"history": None}], ids=["history", "no history"])
@pytest.mark.parametrize(("hour", "warp"), [(10, 45), (20, 15)])
def test_a_logs_own_failing_result_gives_way_only_to_a_later_one(line, hour, warp, history):
    log = "lot,wafer,at,read_at,load,warp\nN1,W1,2026-10-24 09:00,2026-10-24 18:00,5,45"
    wafer, _ = line({"logs/log.csv": log, "a.csv": timed(f"2026-10-24 {hour}:00,15")}, **history)
    assert wafer["measured_warp"] == warp


def test_a_time_that_never_was_clears_nothing(line):
    log = "lot,wafer,at,load\nN1,W1,2027-03-27 09:00,5"
    results = timed("2027-03-28 02:30,15", "2027-03-28 03:10,45")
    assert line({"logs/log.csv": log, "a.csv": results}, history=None)[0]["measured_warp"] == 45


def test_results_that_agree_on_the_spec_raise_nothing(line):
    wafer, spots = line({"a.csv": warps(14, 15)})
    assert (wafer["measured_warp"], spots) == (15, set())


def test_an_old_file_that_comes_again_under_another_name_clears_nothing(line):
    line({"monday.csv": warps(15)})
    line({"tuesday.csv": warps(45)})
    assert line({"z copy of monday.csv": warps(15)})[0]["measured_warp"] == 45


def test_overlapping_exports_do_not_bring_a_failed_result_back(line):
    line({"1.csv": warps(45)})
    for name in ("2.csv", "3.csv"):
        wafer, spots = line({name: warps(15, 45)})
        assert (wafer["measured_warp"], spots) == (15, set())


def test_a_file_that_is_overwritten_may_return_to_an_earlier_value(line):
    for value in (45, 15, 45, 15):
        assert line({"today.csv": warps(value)})[0]["measured_warp"] == value


@pytest.mark.parametrize(("first", "second"), [(15, 45), (45, 15)])
@pytest.mark.parametrize("nights", [1, 2])
def test_results_go_by_the_instant_when_the_clocks_go_back(line, first, second, nights):
    files = {
        "b.csv": f"lot,wafer,read_at,warp\nN1,W1,2026-10-25T02:10:00+01:00,{second}",
        "a.csv": f"lot,wafer,read_at,warp\nN1,W1,2026-10-25T02:50:00+02:00,{first}",
    }
    if nights == 2:
        line({"b.csv": files.pop("b.csv")})
    wafer, spots = line(files)
    assert (wafer["measured_warp"], spots) == (second, set())


def test_a_result_taken_just_after_the_clocks_go_back_belongs_to_the_pass_just_before(line):
    log = "lot,wafer,at,load\nN1,W1,2026-10-25T02:45:00+02:00,5"
    result = "lot,wafer,read_at,warp\nN1,W1,2026-10-25T02:05:00+01:00,45"
    wafer, spots = line({"logs/log.csv": log, "a.csv": result}, history=None)
    assert (wafer["measured_warp"], wafer["time"], spots) == (45, datetime(2026, 10, 25, 2, 45), set())


@pytest.mark.parametrize("layout", ["long", "wide"])
def test_the_visit_that_fails_a_derived_figure_stands_whole_with_its_gauge(line, layout):
    failing = "lot,wafer,gauge,site,thk\nN1,W1,G1,a,698\nN1,W1,G1,b,702"
    passing = {
        "long": "lot,wafer,gauge,site,thk\nN1,W1,G2,a,700.1\nN1,W1,G2,b,700.2",
        "wide": "lot,wafer,gauge,thk_a,thk_b\nN1,W1,G2,700.1,700.2",
    }
    wafer, spots = line({"a.csv": failing, "b.csv": passing[layout]}, history=None)
    found = (wafer["measured_ttv"], wafer["measured_by_thickness"], wafer["out_as_measured"])
    assert (found, spots) == ((4, "G1", ["ttv"]), {CONFLICT})


def test_predict_keeps_the_failing_result_too(gauged_model):
    log = pl.read_csv(LOG.encode())
    wafers = hcm_monitor.load(gauged_model).predict(log, metrology=pl.read_csv(warps(45, 15).encode()))
    assert wafers["measured_warp"].to_list() == [45, None]


def test_a_new_unreadable_result_in_an_overwritten_file_is_named_too(line):
    for wafer in ("W1", "W2"):
        text = f"lot,wafer,warp,thk_a,thk_b\nN1,W1,14,700,700\nN1,W2,14,700,700\nN1,{wafer},>99,,"
        assert line({"today.csv": text})[1] == {"unreadable_metrology"}
