"""`POST /api/score`, as an MES would use it."""

import io
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import httpx
import polars as pl
import pytest
from lines import IDS, TARGETS, changed
from lot_line import WILD_WARP, Line, healthy, lots_numbered, name, settings, wafer
from page_text import text_of
from server import Server, as_rows, serving, write_users
from simulated_fab import batch_line

import hcm_monitor
from hcm_monitor.history.runs import open_history
from hcm_monitor.retraining.promotion import Promotion, Promotions, put_in_force
from hcm_monitor.sample.line import SITE_NAMES, Event, in_logs


@pytest.fixture(scope="module")
def shared(lenient_model, tmp_path_factory):
    """One server for the tests below, each of which has lots of its own."""
    root = tmp_path_factory.mktemp("posting")
    line = Line(root, shutil.copytree(lenient_model, root / "model"))
    with serving(line.model, line.history) as server:
        assert "Nothing has been scored" in server.client.get("").text
        assert server.client.get("api/lots").json() == []
        yield line, server


def logs_of(*numbers):
    return lots_numbered(*numbers).drop(TARGETS)


def failure_in(number):
    return wafer(number, 2).select(*IDS, warp=WILD_WARP)


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("runs/**/*")}


def actions_in(answer):
    return {each["lot"]: each["action"] for each in answer["lots"]}


def test_a_lot_gets_its_decision_and_the_same_rows_again_change_nothing(shared):
    line, server = shared
    assert actions_in(server.post(logs=logs_of(0))) == {name(0): "none"}
    tables = {"logs": logs_of(1), "metrology": failure_in(1)}
    answer = server.post(**tables)
    (lot,) = answer["lots"]
    assert (lot["action"], lot) == ("hold", server.client.get(f"api/lots/{name(1)}").json())
    assert "Wafer 02: warp measured out of spec" in lot["why"]
    assert {"lot": name(1), "wafer": "02"} in answer["measure_next"]
    assert lot["why"] in [each["why"] for each in server.client.get("api/lots?action=hold").json()]

    before = files_in(line.history)
    assert server.post(**tables) == server.post(**tables | {"logs": logs_of(1).reverse()}) == answer
    assert files_in(line.history) == before


def test_an_old_message_that_is_sent_again_gets_the_present_decision(shared):
    line, server = shared
    assert actions_in(server.post(logs=logs_of(2))) == {name(2): "none"}
    line.decide("hold", name(2))
    assert actions_in(server.post(logs=logs_of(2))) == {name(2): "hold"}
    line.decide("scrap", name(2))
    assert actions_in(server.post(logs=logs_of(2))) == {name(2): "scrapped"}


def test_a_lot_that_was_never_scored_is_not_let_go(shared):
    _, server = shared
    answer = server.post(metrology=wafer(3, 1).select(*IDS, *TARGETS))
    assert actions_in(answer) == {name(3): "unscored"}
    blank = logs_of(4).with_columns(pl.col("^(dsp|incoming)_.*$") * None)
    assert actions_in(server.post(logs=blank)) == {name(4): "measure"}
    server.post(logs=logs_of(5))
    for unknown in ("L99999", name(5).lower(), "01"):
        assert server.client.get(f"api/lots/{unknown}").status_code == 404


def test_parquet_and_text_give_what_numbers_do(shared):
    line, server = shared

    def post_parquet(table, which):
        body = io.BytesIO()
        table.write_parquet(body)
        return server.client.post("api/score", params={"table": which}, content=body.getvalue()).json()

    answer = post_parquet(logs_of(6), "logs")
    before = files_in(line.history)
    assert server.post(logs=logs_of(6)) == server.post(logs=logs_of(6).cast(pl.String)) == answer
    assert files_in(line.history) == before
    assert actions_in(post_parquet(failure_in(6), "metrology")) == {name(6): "hold"}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"json": {}}, "There are no rows"),
        ({"json": {"log": []}}, "log: Extra inputs"),
        ({"json": {"logs": [{"lot_id": ["L1"]}]}}, "logs.0.lot_id: "),
        ({"json": {"logs": [{"colour": "red"}]}}, "There is no column 'wafer_id'"),
        ({"json": {"logs": as_rows(changed(logs_of(7), 0, wafer_id=None))}}, "There is no wafer id in 1 row"),
        ({"content": b"lot,wafer"}, "Invalid JSON"),
        ({"content": b"PAR1 and no more"}, "not a whole Parquet file"),
    ],
)
def test_bad_rows_get_a_message_and_record_nothing(shared, body, words):
    line, server = shared
    before = files_in(line.history)
    answer = server.client.post("api/score", **body)
    assert (answer.status_code, files_in(line.history)) == (400, before)
    assert words in answer.json()["detail"]


def test_a_bad_decision_gets_the_commands_message(shared):
    line, server = shared
    server.post(logs=logs_of(8))
    for lot, note, status in [(name(8), "", 400), (name(8), "fine", 400), ("L7", "fine", 404)]:
        answer = server.client.post(f"api/lots/{lot}/release", json={"note": note})
        assert answer.status_code == status
        assert answer.json()["detail"] in line.command("release", lot, "--note", note).stderr


def test_a_post_waits_for_a_run_while_decisions_and_lookups_go_on(shared):
    line, server = shared
    server.post(logs=logs_of(9))
    with ThreadPoolExecutor() as pool:
        with open_history(line.history):
            posting = pool.submit(server.post, logs=logs_of(10))
            assert server.client.post(f"api/lots/{name(9)}/hold", json={"note": "dropped"}).is_success
            assert server.client.get("api/health").json()["runs"] > 0
            assert not posting.done()
        assert actions_in(posting.result()) == {name(10): "none"}


def test_the_next_report_tells_of_a_hold_that_a_post_raised(shared):
    line, server = shared
    server.post(logs=logs_of(11), metrology=failure_in(11))
    line.log(lots_numbered(12))
    night = line.score(report=True)
    assert name(11) in night.record.held_lots
    assert name(11) in text_of(night.report).partition("Stop these lots")[2].partition("From earlier runs")[0]
    assert "posted by ana" in server.client.get("log.html").text


def test_a_failing_result_that_comes_again_after_its_correction_holds_the_lot(shared):
    _, server = shared
    server.post(logs=logs_of(13))
    good = wafer(13, 2).select(*IDS, "warp")
    answers = [server.post(metrology=results) for results in (failure_in(13), good, failure_in(13), good)]
    assert [actions_in(each)[name(13)] for each in answers] == ["hold", "none", "hold", "hold"]
    assert answers[1]["warnings"] == []


@pytest.mark.parametrize(
    "fault",
    [
        {"warp": "OVER"},
        {"wafer_id": "2O"},
        {"processed_at": "2026-03-01 00:00"},
        {"warp": None, "warp_um": 99},
    ],
    ids=str,
)
def test_a_result_that_cannot_count_is_refused_and_not_answered_as_clear(shared, fault):
    _, server = shared
    server.post(logs=logs_of(14))
    row = {name: value for name, value in (as_rows(failure_in(14))[0] | fault).items() if value}
    for _ in range(2):
        assert server.client.post("api/score", json={"metrology": [row]}).status_code == 400
    assert actions_in(server.post(metrology=wafer(14, 1).select(*IDS, "warp"))) == {name(14): "none"}


def test_a_release_that_is_sent_again_does_not_end_a_newer_hold(shared):
    _, server = shared
    (lot,) = server.post(logs=logs_of(15), metrology=failure_in(15))["lots"]
    release = {"url": f"api/lots/{name(15)}/release", "json": {"note": "seen", "version": lot["version"]}}
    assert server.client.post(**release).is_success
    assert "released" in server.client.get(f"api/lots/{name(15)}").json()["why"]
    server.post(metrology=wafer(15, 3).select(*IDS, bow=WILD_WARP))
    assert server.client.post(**release).status_code == 409
    assert server.client.get(f"api/lots/{name(15)}").json()["action"] == "hold"


def test_a_lot_is_clear_only_once_all_of_its_runs_have_come(tmp_path):
    past = batch_line.simulate(range(24), measured=0.2, pitch=10)
    profile = batch_line.profile("gbir", steps=10)
    profile["measurements"]["gbir"] |= {"spec": {"upper": 100}, "tolerance": 100}
    hcm_monitor.train(past.logs, profile=profile, metrology=past.points, model=tmp_path / "model")
    made = batch_line.simulate([5], measured=0)
    with serving(tmp_path / "model", tmp_path / "history") as server:
        earlier_steps = {"logs": [*as_rows(made.wafers), *as_rows(made.saw)]}
        assert actions_in(server.client.post("api/score", json=earlier_steps).json()) == {"L0005": "unscored"}
        first = server.post(logs=made.polisher.head(1))
        assert first["lots"][0]["action"] == "partial" and first["lots"][0]["waiting"]
        assert server.post(logs=made.polisher.head(1)) == first
        assert actions_in(server.post(logs=made.polisher)) == {"L0005": "none"}


def test_it_follows_a_new_calibration_a_promotion_and_a_rollback(lenient_model, past, tmp_path):
    line = Line(tmp_path, shutil.copytree(lenient_model, tmp_path / "model"))

    def model_of(number):
        server.post(logs=logs_of(number))
        return hcm_monitor.lot(name(number), history=line.history).lots[0].basis.models

    with serving(line.model, line.history) as server:
        first = model_of(0)
        line.calibrate(settings(warp=5))
        assert actions_in(server.post(logs=logs_of(1))) == {name(1): "hold"}
        quick = settings(training={"steps": 20})
        other = hcm_monitor.train(past.head(500), profile=quick, model=tmp_path / "other")
        ids = {"replaced": first[0], "model": other.model_id}
        entry = Promotion(number=1, action="promotion", by="ana", at=datetime.now(UTC), reasons=[], **ids)
        put_in_force(line.model, other.model, Promotions(), entry)  # as `retrain` does
        assert model_of(2) == [other.model_id] != first
        hcm_monitor.rollback(model=line.model)
        assert model_of(3) == first


@pytest.mark.parametrize(
    "sampling", [pytest.param({}, marks=pytest.mark.slow), {"escapes": 0.002}], ids=["flags", "escape target"]
)
def test_a_week_posted_lot_by_lot_gives_the_decisions_of_the_same_week_from_files(
    lenient_model, tmp_path, sampling
):
    """Three lots a day, each with its results a day late. On the third day, one tool starts to fail."""
    line = Line(tmp_path, shutil.copytree(lenient_model, tmp_path / "model"))
    line.calibrate(settings(sampling=sampling))
    start = healthy()["processed_at"].min()
    week = lots_numbered(*range(21)).with_columns(processed_at=start + (pl.col("processed_at") - start) * 6.6)
    shift = {"where": ("tool", "DSP-2"), "since": start + timedelta(days=2)}
    week = in_logs(week, [Event(what="wafers move", columns=tuple(SITE_NAMES), size=-2, **shift)])
    lots = week.partition_by("lot_id")
    with serving(line.model, tmp_path / "posted") as server:
        for number, lot in enumerate(lots):
            results = lots[number - 3].head(2) if number >= 3 else lot.clear()
            answer = server.post(logs=lot.drop(TARGETS), metrology=results.select(*IDS, *TARGETS))
            line.log(lot)
            if results.height:
                line.measure(results)
            run = line.score()
            assert hcm_monitor.lots(history=tmp_path / "posted") == hcm_monitor.lots(history=line.history)
            assert actions_in(answer)[name(number)] == line.actions().get(name(number), "none")
            if sampling:
                listed = pl.read_csv(run.out / "measure_next.csv", infer_schema=False)
                assert answer["measure_next"] == listed["lot", "wafer"].to_dicts()
    assert {"hold"} < {line.actions().get(name(number), "none") for number in range(21)}
    assert (
        hcm_monitor.incidents(history=tmp_path / "posted")
        == hcm_monitor.incidents(history=line.history)
        != []
    )


@pytest.mark.parametrize(("lots", "kills"), [(16, 2), pytest.param(56, 15, marks=pytest.mark.slow)])
def test_eight_clients_cron_and_kills_lose_no_confirmed_write_and_double_none(
    lenient_model, tmp_path, lots, kills
):
    line = Line(tmp_path, lenient_model)
    line.log(lots_numbered(56, 57, 58, 59))
    start = [line.model, line.history, "--users", write_users(tmp_path / "users", "ana")]
    servers = [Server(*start)]
    confirmed = []

    def post(path, body):
        """Give None if the server died, in which case it may or may not have recorded the request."""
        with suppress(httpx.TransportError):
            return servers[-1].client.post(path, json=body).raise_for_status()

    def client(numbers):
        for number in numbers:
            while not post("api/score", {"logs": as_rows(logs_of(number))}):
                time.sleep(0.05)
            if post(f"api/lots/{name(number)}/hold", {"note": "by a client"}):
                confirmed.append(name(number))

    try:
        with ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(client, range(first, lots, 8)) for first in range(8)]
            cron = subprocess.Popen([sys.executable, "-m", "hcm_monitor", *line.words("night")])
            for pause in random.Random(0).choices(range(400, 1500), k=kills):
                time.sleep(pause / 1000)
                servers[-1].process.kill()
                servers[-1].process.communicate()
                servers.append(Server(*start))
            for each in clients:
                each.result()
        assert cron.wait() == 0
    finally:
        assert servers[-1].stop() == 0
    expected = lots_numbered(*range(lots), 56, 57, 58, 59).select(IDS).rows()
    for table in ("predictions", "facts_0"):
        stored = pl.read_parquet(line.history / f"runs/*/{table}.parquet", columns=["lot", "wafer"])
        assert sorted(stored.rows()) == expected
    held = [entry.subject for entry in line.entries("hold")]
    assert set(confirmed) <= set(held) and len(held) == len(set(held)) and confirmed
