"""What is found, held and told does not depend on how often `score` runs."""

import json
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import polars as pl
import pytest
from alert_line import EDGE, IS_SAMPLED, ON_TOOL, WatchedFab, days, lots_of, moved, on, spots, trained
from lines import changed

TIME = pl.col("processed_at")
KILLED_AS_IT_NOTIFIES = """
import os, signal, apprise
from hcm_monitor.cli import main
apprise.Apprise.notify = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
main()
"""


@pytest.fixture
def fab(tmp_path, tmp_path_factory):
    return WatchedFab(tmp_path, trained(tmp_path_factory.getbasetemp()))


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.got.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["message"])
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.got = []
    server.url = f"json://127.0.0.1:{server.server_port}/hook"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def during(since, until):
    return TIME.is_between(on(since), on(until), closed="left")


@pytest.mark.slow
def test_a_shift_with_late_results_is_held_whether_runs_are_nightly_or_after_every_lot(fab):
    line = days(range(4), moved(EDGE, -1.2, since=1)).head(4 * 68)
    arrival = TIME + timedelta(hours=40)

    def held_by(fab, runs):
        last_run = on(0)
        for logs in runs:
            now = logs["processed_at"].max()
            fab.measure(line.filter(IS_SAMPLED, arrival > last_run, arrival <= now))
            fab.run(logs, measured=False)
            last_run = now
        return fab.lots_to("hold")

    thin = lots_of(line.filter(ON_TOOL, during(1, 4)))
    nightly = WatchedFab(fab.root / "nightly", fab.model)
    assert held_by(nightly, line.iter_slices(4 * 20)) == thin
    assert held_by(fab, [line.head(4 * 20), *line[4 * 20 :].iter_slices(4)]) == thin
    assert [each.value for each in fab.incidents("process_shift")] == ["DSP-1"]


@pytest.mark.slow
def test_a_real_shift_stays_open_while_its_tool_is_down_for_many_runs(fab):
    thin = moved(EDGE, -0.8, since=0, until=2.5)
    (shift,) = fab.run(days([0], thin)).record.incidents
    fab.answer(shift, "real")
    for logs in days([1, 2]).filter(~ON_TOOL).head(2 * 32).iter_slices(2):
        fab.run(logs)
    assert [each.state for each in fab.incidents("process_shift")] == ["real"]

    unmended = days([2], thin).filter(during(2.1, 2.5))
    fab.run(unmended, measured=False)
    assert fab.lots_to("hold") == {*shift.lots, *lots_of(unmended.filter(ON_TOOL))}

    fab.run(days([3]))
    assert [each.state for each in fab.incidents("process_shift")] == ["ended"]


@pytest.mark.slow
def test_a_lot_is_still_held_when_another_result_comes_ninety_runs_after_its_incident(fab):
    first = days([0], moved(EDGE, -0.8, since=0))
    (shift,) = fab.run(first).record.incidents
    fab.run(days([1]))
    assert [each.state for each in fab.incidents("process_shift")] == ["ended"]
    for half_day in days(range(2, 48), wafers=1).iter_slices(10):
        fab.run(half_day.head(4))

    fab.measure(first.filter(~IS_SAMPLED, lot_id=shift.lots[0]), ["bow"])
    fab.run(days([48], wafers=1).head(4))
    assert fab.lots_to("hold") == set(shift.lots)


def test_a_shift_of_three_days_is_found_when_three_weeks_are_caught_up_in_one_run(fab):
    line = days(range(21), moved(EDGE, -0.8, since=9, until=12))
    fab.run(line)
    thin = lots_of(line.filter(ON_TOOL, during(9, 12)))
    shifts = fab.incidents("process_shift")
    assert [(each.value, each.subject, each.state) for each in shifts] == [("DSP-1", "thickness", "ended")]
    assert fab.lots_to("hold") == thin

    healthy = WatchedFab(fab.root / "healthy", fab.model)
    assert (healthy.run(days(range(21))).record.incidents, healthy.lots_to("hold")) == ([], set())


def test_a_frozen_sensor_is_seen_in_runs_of_eight_wafers(fab):
    line = days([0], wafers=8)
    frozen = line.head(8 * 6).with_columns(dsp_vibration=1.02)
    at_once = WatchedFab(fab.root / "at_once", fab.model).run(frozen)
    assert [spot.subjects for spot in spots(at_once, "frozen_sensor")] == [("dsp_vibration",)]

    for logs in frozen.iter_slices(8):
        result = fab.run(logs)
    assert [spot.subjects for spot in spots(result, "frozen_sensor")] == [("dsp_vibration",)]
    assert [each.state for each in fab.incidents("data_gap")] == ["open"]

    assert spots(fab.run(line[8 * 6 :]), "frozen_sensor") == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_the_holds_of_a_run_killed_before_it_could_notify_are_told_by_the_next_run(fab, webhook):
    bad, good, later = days([0]).head(12).iter_slices(4)
    (lot,) = lots_of(bad)
    fab.put("logs/bad", changed(bad, 0, warp=45.0))
    command = [sys.executable, "-c", KILLED_AS_IT_NOTIFIES, *fab.words("killed"), "--notify", webhook.url]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    assert webhook.got == []

    fab.run(good, notify=webhook.url)
    assert lot in " ".join(webhook.got)

    webhook.got.clear()
    fab.run(later, notify=webhook.url)
    assert webhook.got == []


def test_two_runs_into_one_days_folder_leave_its_list_to_measure_and_its_blind_spots_current(fab):
    def score():
        result = fab.score("{date}", overwrite=True, capacity=4)
        listed = pl.read_csv(result.out / "measure_next.csv", infer_schema=False)
        return result, listed.select("lot", "wafer").rows()

    morning, evening = days([0]).iter_slices(40)
    fab.log(morning)
    (fab.root / "logs/evening.parquet").touch()
    first, asked = score()
    assert (len(asked), len(spots(first, "incomplete_file"))) == (4, 1)

    (lot, wafer), *unmeasured = asked
    fab.measure(morning.filter(lot_id=lot, wafer_id=wafer))
    fab.put("logs/evening", evening.select(pl.read_parquet_schema(fab.root / "logs/0.parquet").keys()))
    second, listed = score()
    if second.out != first.out:
        pytest.skip("midnight came between the runs")
    assert set(listed) & set(asked) == set(unmeasured)
    assert {lot for lot, _ in listed} & lots_of(evening)
    assert len(set(listed)) == len(listed)
    assert spots(second, "incomplete_file") == []


def test_damage_to_the_messages_owed_stops_no_run_and_is_told(fab, webhook):
    fab.run(days([0]))
    (fab.history / "runs/000001/owed.json").write_text("{")
    assert fab.run(days([1]), notify=webhook.url).record.counts.wafers == 80
    assert "were lost before they were sent" in " ".join(webhook.got)
