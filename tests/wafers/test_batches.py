"""Tables with a row for each lot or run, beside one with a row for each wafer."""

from datetime import datetime, timedelta

import polars as pl
import pytest

import hcm_monitor
from hcm_monitor.profile.loading import load_profile
from hcm_monitor.wafers import read_logs

START = datetime(2026, 3, 2, 8)
WAFERS = pl.DataFrame(
    {"lot": ["A", "A", "B", "B"], "wafer": ["1", "2", "1", "2"], "incoming": [1.0, 2, 3, 4]}
)
WAFERS = WAFERS.with_columns(thk=775 + pl.col("incoming"))


def hours(*counts):
    return [START + timedelta(hours=count) for count in counts]


def read(*tables, scoring=False, metrology=None, route=None, **columns):
    profile = {
        "columns": {"lot": "lot", "wafer": "wafer", **columns},
        "inputs": ["*"],
        "route": route or {},
        "measurements": {"thk": {"columns": ["thk"]}},
    }
    wafers, resolved, account = read_logs(
        list(tables), load_profile(profile), scoring=scoring, metrology=metrology
    )
    assert account.rows_read == account.rows_used + sum(account.set_aside.values())
    return wafers.ids.hstack(wafers.values), resolved, account


def test_a_lots_row_goes_to_each_of_its_wafers_also_from_a_file_as_people_save_it(tmp_path):
    (tmp_path / "saw.csv").write_text(
        "Saw report\n\nLot;Tension;Saw\nB;26,5;S2\nA;24,5;S1\nC;1,5;S1\nMean;25,5;\n"
    )
    table, _, account = read(WAFERS, tmp_path / "saw.csv", context=["saw"])
    assert table["lot", "Tension", "saw"].rows() == [("A", 24.5, "S1")] * 2 + [("B", 26.5, "S2")] * 2
    assert account.set_aside == {"totals row": 1}


def test_runs_join_by_their_id_through_the_wafer_or_through_the_lot():
    wafers = WAFERS.with_columns(dsp_run=pl.Series([7, 8, 8, 9]))
    lots = pl.DataFrame({"lot": ["A", "B"], "saw_run": ["S2", "S1"]})
    saw = pl.DataFrame({"saw_run": ["S1", "S2"], "tension": [24.0, 26.0]})
    polisher = pl.DataFrame({"dsp_run": ["9", "8", "7"], "pressure": [9.0, 8.0, 7.0]})
    table, _, account = read(saw, polisher, lots, wafers, batch=["saw_run", "dsp_run"])
    assert table["tension", "pressure"].rows() == [(26, 7), (26, 8), (24, 8), (24, 9)]
    assert account.notes == []


def test_runs_that_are_numbered_within_each_lot_are_told_apart():
    wafers = WAFERS.with_columns(run=pl.Series([1, 2, 1, 2]))
    polisher = wafers.select("lot", "run", pressure=10 * pl.col("incoming"))
    assert read(wafers, polisher, batch="run")[0]["pressure"].to_list() == [10, 20, 30, 40]


def test_another_lots_run_of_the_same_number_is_not_taken_but_one_with_an_id_of_its_own_is():
    polisher = pl.DataFrame({"lot": "A", "run": ["1", "R77"], "pressure": [1.0, 2.0]})
    table, *_ = read(WAFERS.with_columns(run=pl.Series(["1", "R77"] * 2)), polisher, batch="run")
    assert table["pressure"].to_list() == [1, 2, None, 2]


def test_a_wafer_with_no_time_waits_if_its_runs_id_has_come_round_again():
    polisher = pl.DataFrame(
        {"run": ["R1", "R1", "R2"], "at": hours(0, 24 * 7, 1), "pressure": [1.0, 2.0, 3.0]}
    )
    table, _, account = read(
        WAFERS.with_columns(run=pl.Series(["R1", "R1", "R2", "R2"])), polisher, batch="run", time="at"
    )
    assert (table["lot"].to_list(), account.waiting) == (["B", "B"], 2)


def test_a_wafer_whose_run_is_absent_or_unknown_lacks_those_inputs_and_is_named():
    wafers = WAFERS.with_columns(run=pl.Series(["R1", "R2", None, "R3"]))
    polisher = pl.DataFrame({"lot": ["A", "B", "B"], "run": ["R1", "R3", "R4"], "pressure": [1.0, 3.0, 4.0]})
    table, _, account = read(wafers, polisher, batch="run")
    assert table["pressure"].to_list() == [1, None, None, 3]
    assert account.notes == [
        "The table with pressure has no row, or no single one, for a blank run, run R2. "
        "So those inputs are missing for 2 wafers, such as A 2, B 1. Check that table's export."
    ]


def test_a_run_can_be_the_last_step_which_gives_the_time_and_is_waited_for():
    wafers = WAFERS.drop("thk").with_columns(run=pl.Series(["R1", "R1", "R2", "R3"]), at=START)
    polisher = pl.DataFrame({"run": ["R1", "R2"], "at": hours(5, 6), "pressure": [1.0, 2.0]})
    results = WAFERS.select("lot", "wafer", "thk", at=pl.Series(hours(7, 4, 7, 7)))
    table, profile, account = read(wafers, polisher, metrology=results, batch="run", time="at")
    assert table["time", "thk"].rows() == list(zip(hours(5, 5, 6), [776, None, 778], strict=True))
    assert (account.waiting, "pressure" in profile.route.last_step) == (1, True)


def test_the_latest_row_of_a_run_stands_but_an_id_may_come_round_again():
    times = hours(1, 1, 24 * 200, 24 * 200)
    wafers = WAFERS.with_columns(run=pl.lit("R1"), at=pl.Series(times))
    saw = pl.DataFrame({"run": "R1", "at": hours(-2, -1, 24 * 199), "tension": [1.0, 2.0, 3.0]})
    table, _, account = read(wafers, saw, batch="run", time="at")
    assert table["time", "tension"].rows() == list(zip(times, [2, 2, 3, 3], strict=True))
    assert account.set_aside == {"replaced by a later pass (rework)": 1}


def test_a_counter_that_starts_again_each_day_gives_each_day_its_own_run():
    runs = pl.DataFrame({"run": [1, 2] * 30, "at": hours(*(11.9 * each for each in range(60)))})
    runs = runs.with_columns(pressure=1.0 * pl.int_range(60))
    wafers = runs.select(
        "run", lot="pressure", wafer=1, at=pl.col("at") + timedelta(hours=1), thk=775.0, flow=1
    )
    assert read(wafers, runs, batch="run", time="at")[0]["pressure"].to_list() == list(range(60))


def test_two_tools_with_the_same_run_number_each_give_their_own_row():
    wafers = WAFERS.with_columns(run=501, tool=pl.Series(["P1", "P1", "P2", "P2"]))
    runs = pl.DataFrame({"run": 501, "tool": ["P1", "P2"], "pressure": [1.0, 2.0]})
    table, _, account = read(wafers, runs, batch="run", context="tool")
    assert account.notes == []
    assert table["tool", "pressure"].rows() == [("P1", 1)] * 2 + [("P2", 2)] * 2


def test_an_upstream_run_never_comes_after_the_wafers_last_step():
    wafers = WAFERS.with_columns(run=pl.lit("R1"), at=pl.Series(hours(96, 96, 264, 264)))
    saw = pl.DataFrame({"run": "R1", "at": hours(0, 168), "tension": [1.0, 2.0]})
    table, *_ = read(wafers, saw, batch="run", time="at", route={"last_step": ["incoming"]})
    assert table["tension"].to_list() == [1, 1, 2, 2]


def test_a_wafer_with_no_run_is_not_given_the_nearest_of_its_lots_runs():
    wafers = WAFERS.with_columns(run=pl.Series(["R1", None, "R3", "R3"]), at=START + timedelta(hours=80))
    runs = pl.DataFrame(
        {"lot": [*"AAB"], "run": ["R1", "R2", "R3"], "at": hours(0, 30, 1), "flow": [1.0, 2, 3]}
    )
    assert read(wafers, runs, batch="run", time="at")[0]["flow"].to_list() == [1, None, 3, 3]


@pytest.mark.parametrize(
    "tables",
    [
        [pl.concat([WAFERS] * 2).drop("thk").rename({"wafer": "slot"})],
        [WAFERS.head(1).drop("wafer", "thk")],
        [WAFERS, WAFERS.head(1).drop("wafer", "thk")],
        [WAFERS, pl.DataFrame({"run": ["R1"], "pressure": [1.0]})],
        [WAFERS.with_columns(tool=pl.lit("T1")), pl.DataFrame({"lot": ["A"], "tool": "T1", "at": START})],
    ],
)
def test_a_table_that_has_lost_its_wafer_id_is_not_taken_for_one_of_lots(tables):
    with pytest.raises(hcm_monitor.HcmError, match="There is no column 'wafer'"):
        read(*tables, scoring=True, context="tool", time="at")
