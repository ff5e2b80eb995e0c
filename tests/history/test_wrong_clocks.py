"""A wrong date is named, can be corrected, and leaves no check switched off."""

from datetime import timedelta

import polars as pl
import pytest
from lines import IDS, TARGETS
from nights import blind_spots, result_of

from hcm_monitor.sample.line import simulate

TIME = pl.col("processed_at")
SAW = ["incoming_thickness", "incoming_bow"]


@pytest.fixture(scope="module")
def day():
    """Eight lots that were run so many days after the first night's."""
    lots = simulate(8, seed=1, first_lot=60, measured=0.2).logs

    def lots_of(number, shift=0):
        moved = TIME + timedelta(days=number + shift)
        return lots.with_columns(moved, lot_id=pl.col("lot_id") + f"-{number}")

    return lots_of


def run_night(fab, name, logs):
    fab.put(f"logs/{name}", logs)
    return blind_spots(fab.score())


@pytest.mark.parametrize(("shift", "words"), [(60, "times jump"), (365, "times jump"), (-365, "far earlier")])
def test_one_night_with_a_wrong_date_is_named_and_switches_no_check_off(fab, day, shift, words):
    assert run_night(fab, 0, day(0)) == {}
    assert words in run_night(fab, 1, day(1, shift))["implausible_time"]
    assert run_night(fab, 2, day(2)) == {}
    on_one_tool = pl.concat(day(number) for number in range(3, 12)).filter(tool="DSP-1")
    assert {"quiet_context", "quiet_metrology"} <= set(run_night(fab, 3, on_one_tool.drop(TARGETS)))


def test_a_short_run_after_one_of_many_days_finds_no_silence(fab, day):
    few_wafers = pl.int_range(pl.len()).over("lot_id") < 3
    ten_days = pl.concat(day(number) for number in range(10)).filter(few_wafers)
    assert run_night(fab, 0, ten_days) == {}
    fab.put("metrology/late", result_of(ten_days, -2, bow=1.0))
    fab.score()
    assert run_night(fab, 1, day(10).head(3).drop(TARGETS)) == {}


def test_upstream_rows_that_came_while_the_clock_was_wrong_still_meet_their_wafers(fab, day):
    fab.put("logs/saw_0", day(0).select(*IDS, *SAW))
    run_night(fab, 0, day(0).drop(SAW))
    fab.put("logs/saw_1", pl.concat([day(1), day(2)]).select(*IDS, *SAW))
    run_night(fab, 1, day(1, shift=365).drop(SAW))
    fab.put("logs/2", day(2).drop(SAW))
    result = fab.score()
    assert (result.record.counts.scored, blind_spots(result)) == (200, {})


def test_a_backlog_is_no_jump_and_a_stoppage_is_named_once(fab, day):
    run_night(fab, 0, day(0))
    backlog = pl.concat(day(number) for number in range(1, 41, 2))
    assert "implausible_time" not in run_night(fab, 1, backlog)
    assert "was not stopped" in run_night(fab, 2, day(60))["implausible_time"]
    assert "implausible_time" not in run_night(fab, 3, day(61))


def test_a_date_that_is_corrected_in_its_file_takes_effect(fab, day):
    logs = day(0).drop(TARGETS)
    run_night(fab, 0, logs.with_columns(TIME + timedelta(days=10)))
    fab.put("logs/0", logs)
    fab.put("metrology/0", result_of(logs, 0, bow=99.0, processed_at=logs["processed_at"][0]))
    (wafer,) = fab.score().wafers().filter(measured_bow=99).iter_rows(named=True)
    assert "out_of_spec:bow" in wafer["reasons"]


def test_a_result_from_the_future_is_named_and_again_when_it_hides_another(fab, day):
    logs = day(0).drop(TARGETS)
    processed = logs["processed_at"][0]

    def result(bow, days):
        return result_of(logs, 0, bow=bow, processed_at=processed + timedelta(days=days))

    fab.put("metrology/0", result(0.0, days=30))
    assert "gauge's clock" in run_night(fab, 0, logs)["implausible_time"]
    fab.put("metrology/1", result(99.0, days=1))
    assert "dated in the future" in run_night(fab, 1, day(1))["implausible_time"]
    fab.put("metrology/0", result(0.0, days=0.5))
    assert fab.score().wafers().filter("updated")["measured_bow"].to_list() == [99]


def test_a_result_with_no_time_beside_one_with_a_time_is_named(fab, day):
    logs = day(0).drop(TARGETS)
    fab.put("metrology/0", result_of(logs, 0, bow=0.0, processed_at=logs["processed_at"][0]))
    fab.put("metrology/1", result_of(logs, 0, bow=99.0))
    assert "not known which is newer" in run_night(fab, 0, logs)["missing_time"]


def test_an_export_in_another_time_zone_is_not_silently_taken_for_rework(fab, day):
    run_night(fab, 0, day(0))
    again = day(0).with_columns(TIME + timedelta(hours=9))
    assert "200 wafers" in run_night(fab, 1, again)["repeated_ids"]
