import base64
import gzip
import json
import re
import shlex
import shutil
from dataclasses import replace
from datetime import datetime, timedelta

import polars as pl
import pytest
from lines import IDS, TARGETS, quick_profile, run
from nights import Fab

import hcm_monitor
from hcm_monitor.sample.line import SITE_NAMES, Event, in_logs, simulate

FIRST = datetime(2026, 3, 6)  # lot 100
ONE = ("tool", "DSP-1")
EDGE = Event(
    what="wafers move", columns=tuple(SITE_NAMES[5:]), size=-0.7, where=ONE, since=FIRST + timedelta(0.5)
)
METER = Event(what="sensor misreads", columns=("dsp_slurry_flow",), size=1.6, where=ONE, since=FIRST)
GAUGE = Event(
    what="gauge misreads", columns=("bow",), size=14, where=("gauge", "G2"), since=FIRST + timedelta(0.4)
)


@pytest.fixture(scope="module")
def gauged(model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("gauged") / "model")
    profile = quick_profile(steps=400)
    profile["columns"]["gauge"] = "gauge"
    hcm_monitor.calibrate(model=folder, profile=profile)
    return folder


@pytest.fixture
def fab(gauged, tmp_path):
    return Fab(tmp_path, gauged)


def day_of(day, *events, alter=lambda table: table):
    """Twenty lots, of which two wafers each are measured. The gauges take turns on every tool."""
    table = simulate(20, seed=4, first_lot=100 + 20 * day, measured=1).logs
    turn = pl.col("lot_id").str.tail(3).cast(int)
    table = table.with_columns(gauge=pl.format("G{}", 1 + (turn // 4 + turn) % 2))
    table = alter(in_logs(table, events))
    results = table.filter(pl.col("wafer_id").is_in(["05", "20"])).select(*IDS, "gauge", *TARGETS)
    return table.drop("gauge", *TARGETS), results


def night(fab, day, *events, late=False, alter=lambda table: table, **options):
    logs, results = day_of(day, *events, alter=alter)
    fab.put(f"logs/{day}", logs)
    if not late:
        fab.put(f"metrology/{day}", results)
    result = fab.score(**options)
    if late:
        fab.put(f"metrology/{day}", results)
    return result


def only(result):
    (incident,) = result.record.incidents
    return incident


def view_of(result):
    """The view of the only incident, which the report keeps packed."""
    packed = re.search('data-part="([^"]*)"', result.report.read_text(encoding="utf-8"))[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))["incidents"][only(result).id]


def to_hold(result):
    return set(result.lots().filter(action="hold")["lot"])


def lots_with(result, reason):
    has = pl.col("reasons").list.eval(pl.element().str.starts_with(reason)).list.any()
    return set(result.lots().filter(has)["lot"])


def ack(fab, incident, judgement, *words):
    return run("ack", incident.id, "--history", fab.root / "history", "--as", judgement, *words)


def test_a_healthy_line_has_no_incident_and_an_empty_table_of_them(fab):
    result = night(fab, 0)
    assert (result.record.incidents, result.record.needs_attention) == ([], False)
    table = pl.read_csv(result.out / "incidents.csv")
    wanted = ["id", "kind", "column", "value", "subject", "since", "size", "state", "lots", "action"]
    assert (table.height, table.columns[:10]) == (0, wanted)


def test_a_shift_on_one_tool_holds_its_lots_back_to_the_last_good_one_and_ends_with_its_evidence(fab):
    event = replace(EDGE, until=FIRST + timedelta(1.5))
    assert night(fab, 0, event, late=True).record.incidents == []
    found = night(fab, 1, event, late=True, report=True)
    incident = only(found)
    assert (incident.kind, incident.column, incident.value) == ("process_shift", *ONE)
    assert (incident.subject, incident.size) == ("thickness", pytest.approx(-0.7, abs=0.2))
    assert re.match(
        r"On tool DSP-1, thickness is 0\.\d+ µm low at the edge since Fri 2026-03-06 14:24", incident.text
    )
    assert incident.title == "tool DSP-1: thickness is low at the edge"
    present, usual = re.search(
        r"at the edge is ([\d.]+) µm, against its usual ([\d.]+)\.", incident.text
    ).groups()
    assert (float(usual), float(present) - float(usual)) == pytest.approx((775, -0.7), abs=0.5)
    lots = [f"L{number:05}" for number in range(113, 141, 4)]  # two of last night, and five of this one
    assert incident.lots == lots
    assert to_hold(found) == set(lots)
    assert found.lots().filter(action="hold")["incidents"].to_list() == [[incident.id]] * 7
    assert "7 of its lots are on hold" in view_of(found)
    assert re.findall('href="#lot=(.*?)"', view_of(found)) == lots[::-1]
    assert re.findall('role="img" aria-label="(.*?)"', view_of(found)) == [
        "thickness at the edge, measured less predicted",
        "thickness (µm)",
    ]
    assert found.record.health.findings == []

    over = night(fab, 2, event, late=True)
    ended = only(over)
    assert (ended.id, ended.state, ended.change, ended.lots) == (incident.id, "ended", "ended", lots[:5])
    assert lots_with(over, "shifted") <= set(lots[:5])
    assert set(over.lots().filter(pl.col("lot").is_in(lots[5:]))["action"]) <= {"none", "measure", "review"}
    assert over.lots().filter(pl.col("lot").is_in(lots[5:])).height == 2
    assert night(fab, 3).record.incidents == []
    assert hcm_monitor.incidents(history=fab.root / "history") == []
    assert incident.id in run("incidents", "--history", fab.root / "history", "--all").stdout


def test_a_shift_is_named_without_a_history_or_times(past, tmp_path):
    profile = quick_profile(only=["bow"])
    del profile["columns"]["time"]
    hcm_monitor.train(past, profile=profile, model=tmp_path / "model")
    logs, results = day_of(0, replace(EDGE, columns=("bow",), size=5, since=FIRST))
    result = hcm_monitor.score(logs, metrology=results, model=tmp_path / "model", out=tmp_path / "run")
    assert (only(result).value, len(to_hold(result))) == ("DSP-1", 5)
    errors = result.record.evidence[only(result).id].trends[0]
    assert "lots, in order" in view_of(result)
    assert errors.there.values == pytest.approx([5] * 5, abs=1.5)
    assert errors.elsewhere.values == pytest.approx([0] * 15, abs=1.5)


def test_a_gauge_is_blamed_once_and_its_readings_condemn_no_wafer(fab, past):
    result = night(fab, 0, GAUGE, report=True)
    incident = only(result)
    assert (incident.kind, incident.column, incident.value) == ("gauge_shift", "gauge", "G2")
    assert incident.size == pytest.approx(14, abs=1)
    assert to_hold(result) == lots_with(result, "out_of_spec") == set()
    suspect = result.lots().filter(pl.col("lot").is_in(lots_with(result, "suspect_reading")))
    assert set(suspect["action"]) == {"measure"}
    assert result.wafers()["measured_bow"].max() > 15
    read = result.wafers().filter(pl.col("lot").is_in(incident.lots), measured_by_bow="G2")
    out = read.filter(pl.col("measured_bow") > pl.when(product="P1").then(12).otherwise(15)).height
    counts = (
        f"{read.height} wafers read on G2; bow is out of spec on {out} with the offset, and 0 without it."
    )
    assert (incident.title, incident.text.endswith(counts)) == ("gauge G2: bow reads high", True)
    assert result.wafers()["shift_bow"].abs().max() < 1
    assert result.record.health.findings == []

    logs, results = day_of(0, GAUGE)
    hcm_monitor.calibrate(
        logs,
        metrology=results,
        percentile=90,
        model=shutil.copytree(fab.model, fab.root / "copy"),
        history=fab.root / "history",
    )
    calibration = json.loads((fab.root / "copy/calibration.json").read_text(encoding="utf-8"))
    assert f"Left out 5 lots of {incident.id}" in calibration["notes"][-1]
    assert calibration["measurements"]["bow"]["quality"]["error"] < 1


def test_a_small_offset_of_a_gauge_says_that_no_wafer_is_bad(fab):
    incident = only(night(fab, 0, replace(GAUGE, size=3)))
    assert incident.text.endswith("10 wafers read on G2; all in spec with or without the offset.")


def test_a_tool_with_a_gauge_of_its_own_gets_the_blame_and_the_gauge_is_named_too(fab):
    logs, results = day_of(0, EDGE)
    of_tool = logs.filter(tool="DSP-1")["lot_id"].implode()
    own = pl.when(pl.col("lot_id").is_in(of_tool)).then(pl.lit("G9")).otherwise("gauge")
    incident = only(
        hcm_monitor.score(
            logs, metrology=results.with_columns(gauge=own), model=fab.model, out=fab.root / "a"
        )
    )
    assert (incident.kind, incident.value, incident.rivals) == ("process_shift", "DSP-1", ["gauge G9"])
    assert "cannot tell" in incident.text


def test_an_accepted_sensor_stops_flagging_and_a_real_fault_on_its_tool_is_still_found(fab):
    before = night(fab, 0, METER, late=True)
    incident = only(before)
    assert (incident.kind, incident.value, incident.subject) == ("input_shift", "DSP-1", "dsp_slurry_flow")
    assert incident.size == pytest.approx(1.6, abs=0.3)
    assert set(incident.lots) <= lots_with(before, "unfamiliar")
    assert before.record.needs_attention
    reasons = before.record.evidence[incident.id].reasons
    assert reasons.measurement == "thickness" and reasons.which.startswith("the mean of 5 lots")
    assert (reasons.causes[0].name, reasons.causes[0].effect < 0) == ("dsp_slurry_flow", True)
    usual, predicted = (float(each.removesuffix(" µm")) for each in (reasons.usual, reasons.predicted))
    assert usual + sum(each.effect for each in reasons.causes) == pytest.approx(predicted, abs=0.011)

    assert ack(fab, incident, "fine", "--note", "<b>new</b> meter", "--by", "night shift").exit_code == 0
    after = night(fab, 1, METER, report=True)
    assert (only(after).id, only(after).state, after.record.needs_attention) == (incident.id, "fine", False)
    on_tool = after.wafers().filter(tool="DSP-1", updated=False)
    assert not on_tool["reasons"].list.contains("unfamiliar").any()
    assert on_tool.filter(status="flagged")["lot"].n_unique() <= 2  # of five, by chance
    assert re.search("fine by night shift on .*: &lt;b&gt;new", view_of(after))

    further = replace(METER, columns=("dsp_rinse_flow",), size=2, since=FIRST + timedelta(2))
    later = night(fab, 2, METER, further, late=True)
    assert [(each.subject, each.state) for each in later.record.incidents] == [
        ("dsp_rinse_flow", "open"),
        ("dsp_slurry_flow", "fine"),
    ]
    assert later.lots().filter(tool="DSP-1", status="unflagged").height == 0
    fault = night(fab, 3, METER, replace(EDGE, since=FIRST + timedelta(3.3)))
    assert [each.value for each in fault.record.incidents if each.kind == "process_shift"] == ["DSP-1"]


def test_an_accepted_shift_lets_its_lots_go_until_the_answer_lapses_or_the_shift_grows(fab):
    first = night(fab, 0, EDGE)
    assert ack(fab, only(first), "fine", "--until", "2026-03-08 12:00").exit_code == 0
    accepted = night(fab, 1, EDGE)
    assert to_hold(accepted) == set()
    assert set(only(first).lots) <= set(accepted.wafers().filter("updated")["lot"])
    on_tool = accepted.wafers().filter(~pl.col("updated"), tool="DSP-1")
    assert on_tool["shift_thickness"].mean() == pytest.approx(-0.7 * 8 / 13, abs=0.12)

    lapsed = night(fab, 2, EDGE)
    assert (only(lapsed).state, to_hold(lapsed)) == ("open", {"L00153", "L00157"})
    ack(fab, only(first), "fine")
    grown = night(fab, 3, EDGE, replace(EDGE, since=FIRST + timedelta(3)))
    assert [each.state for each in grown.record.incidents] == ["open", "fine"]
    assert len(to_hold(grown)) == 5


def test_a_real_incident_goes_on_holding_passes_strict_and_is_left_out_of_training(fab, past):
    incident = only(night(fab, 0, EDGE))
    fab.put("logs/1", day_of(1)[0].head(250))
    words = ["--metrology", fab.root / "metrology", "--strict"]
    told = run(*fab.words("a"), *words)
    assert told.exit_code == 5
    assert f"\nContinuing incident {incident.id}: On tool DSP-1" in told.stdout
    command = shlex.split(re.search("It is real: hcm-monitor (.*)", told.stdout)[1])
    assert run(*command).exit_code == 0
    fab.put("logs/2", day_of(1)[0].tail(250))
    assert run(*fab.words("b"), *words).exit_code == 0
    assert "hold" in pl.read_parquet(fab.root / "runs/b/lots.parquet")["action"]

    logs = pl.concat([past.head(250), in_logs(simulate(20, seed=4, first_lot=100).logs, [EDGE])])
    profile = quick_profile(only=["bow"])
    trained = hcm_monitor.train(logs, profile=profile, model=fab.root / "new", history=fab.root / "history")
    assert (trained.lots, "L00113, L00117" in trained.notes[-1]) == (28, True)


def test_a_step_at_a_maintenance_is_expected_but_a_fault_before_one_is_not(fab):
    night(fab, 0)
    history = fab.root / "history"
    assert run("maintenance", "--history", history, "--where", "tool=dsp-1", "--note", "pad").exit_code == 0
    hcm_monitor.maintenance(history=history, where="tool=DSP-2", at="2026-03-07 09:00")
    step = replace(EDGE, since=FIRST + timedelta(1))
    unmeasured = night(fab, 1, step, replace(step, where=("tool", "DSP-2")), late=True).wafers()
    widen = dict(unmeasured.group_by("tool").agg(pl.col("widen_thickness").median()).iter_rows())
    assert widen["DSP-1"] > 1.3 * widen["DSP-3"]
    result = night(fab, 2, step, replace(step, where=("tool", "DSP-2")), late=True)
    assert {each.value: each.state for each in result.record.incidents} == {"DSP-1": "fine", "DSP-2": "open"}
    assert set(result.lots().filter(action="hold")["tool"]) == {"DSP-2"}


def test_after_a_maintenance_one_wafer_is_enough_to_follow_a_step(fab, tmp_path_factory):
    night(fab, 0)
    twin = Fab(tmp_path_factory.mktemp("twin"), fab.model)
    shutil.copytree(fab.root, twin.root, dirs_exist_ok=True)
    hcm_monitor.maintenance(history=twin.root / "history", where="tool=DSP-1")
    logs, results = day_of(1, replace(EDGE, columns=("bow",), size=5))
    shifts = []
    for each in (fab, twin):
        wafers = hcm_monitor.score(
            logs,
            metrology=results.head(1),
            model=fab.model,
            history=each.root / "history",
            out=each.root / "x",
        ).wafers()
        shifts.append(wafers.filter(lot="L00125")["shift_bow"].mean())
    assert shifts[0] < 1.5
    assert shifts[1] > 3.5


def test_a_new_product_is_one_incident_and_can_be_accepted(fab):
    def renamed(table):
        is_new = pl.col("product") == "P2"
        return table.with_columns(pl.col("product").replace("P2", "=P3"), pl.col("warp") + 5 * is_new)

    first = night(fab, 0, alter=renamed)
    incident = only(first)
    assert (incident.kind, incident.column, incident.value) == ("new_context", "product", "=P3")
    assert set(incident.lots) == set(first.lots().filter(product="=P3")["lot"])
    assert pl.read_csv(first.out / "incidents.csv")["value"].to_list() == ["'=P3"]
    assert first.record.health.findings == []
    ack(fab, incident, "fine")
    logs, _ = day_of(1, alter=renamed)
    fab.put("logs/1", logs)
    assert len(lots_with(fab.score(), "unfamiliar")) <= 2


def test_an_answer_for_several_new_products_does_not_cover_one_that_comes_later(fab):
    number = pl.col("lot_id").str.tail(3).cast(int)
    first = night(fab, 0, alter=lambda table: table.with_columns(product=pl.format("N{}", number % 7)))
    (shared,) = [each for each in first.record.incidents if each.kind == "new_context" and not each.value]
    assert first.lots().filter(pl.col("lot").is_in(shared.lots))["product"].n_unique() == 2
    ack(fab, shared, "fine")
    (accepted, *_) = first.lots().filter(lot=shared.lots[0])["product"]
    later = pl.when(number % 2 == 0).then(pl.lit(accepted)).otherwise(pl.lit("N9"))
    fab.put("logs/1", day_of(1)[0].with_columns(product=later))
    second = fab.score()
    (new,) = [each for each in second.record.incidents if each.change == "new" and each.kind == "new_context"]
    lots = set(second.lots().filter(product="N9")["lot"])
    assert ("N9" in new.text, set(new.lots)) == (True, lots)
    assert lots <= lots_with(second, "unfamiliar") != set(second.lots()["lot"])


def test_a_blind_spot_is_one_incident_while_it_lasts_and_can_be_accepted(fab):
    blank = replace(METER, what="sensor goes blank", columns=("dsp_vibration",))
    first = night(fab, 0, blank)
    incident = only(first)
    assert (incident.kind, incident.value, incident.subject) == ("data_gap", "DSP-1", "dsp_vibration")
    assert incident.title == "tool DSP-1: blank sensor (dsp_vibration)"
    assert (len(incident.lots), first.record.blind_spots[0].incident) == (5, incident.id)
    ack(fab, incident, "fine")
    accepted = night(fab, 1, blank)
    assert (only(accepted).id, accepted.record.needs_attention) == (incident.id, False)
    assert len(lots_with(accepted, "unfamiliar")) <= 2
    elsewhere = night(fab, 2, replace(blank, where=("tool", "DSP-2")))
    assert [(each.value, each.state) for each in elsewhere.record.incidents] == [
        ("DSP-2", "open"),
        ("DSP-1", "ended"),
    ]


def test_errors_that_have_grown_everywhere_are_the_models_and_no_incident(fab):
    def reversed_effect(table):
        return table.with_columns(pl.col("bow") - 1.4 * pl.col("incoming_bow"))

    for day in range(2):
        result = night(fab, day, alter=reversed_effect)
    assert (result.record.health.verdict, result.record.incidents) == ("retrain", [])


def test_an_answer_does_not_cover_what_the_wafers_do_afterwards(fab):
    unmeasured = only(night(fab, 0, METER, late=True))
    assert "once their results are in" in unmeasured.action
    ack(fab, unmeasured, "fine")
    (fab.root / "metrology/0.parquet").unlink()
    result = night(fab, 1, METER, replace(EDGE, since=FIRST + timedelta(1)))
    fault, meter = result.record.incidents
    assert (fault.kind, fault.size, meter.state) == ("process_shift", pytest.approx(-0.7, abs=0.25), "fine")
    assert f"beyond what was accepted in {meter.id}." in fault.text


def test_wafers_that_move_with_an_input_as_the_model_does_not_expect_are_held(fab):
    result = night(fab, 0, METER, replace(EDGE, since=FIRST))
    assert (only(result).kind, len(to_hold(result))) == ("input_shift", 5)


@pytest.mark.parametrize(("at", "size"), [("2026-03-03 00:00", -0.7), ("2026-03-06 11:00", -4)])
def test_a_maintenance_excuses_no_late_shift_and_none_that_spoils_wafers(fab, at, size):
    logs, results = day_of(0, replace(EDGE, size=size))
    fab.put("logs/a", logs.head(250))
    fab.score()
    hcm_monitor.maintenance(history=fab.root / "history", where="tool=DSP-1", at=at)
    fab.put("logs/b", logs.tail(250))
    fab.put("metrology/b", results.tail(20))
    assert only(fab.score()).state == "open"


def test_a_faulty_gauge_still_condemns_a_gross_failure_and_hides_none(fab):
    def spoilt(table):
        readings = {"L00118": 60.0, "L00119": 60.0, "L00120": 60.0}
        bow = pl.when(wafer_id="05").then(pl.col("lot_id").replace_strict(readings, default=None))
        return table.with_columns(bow=pl.coalesce(bow, "bow"))

    wafers = night(fab, 0, GAUGE, alter=spoilt).wafers().filter(measured_bow=60, measured_by_bow="G2")
    assert wafers.height
    assert wafers["risk"].min() == 1


def test_wrong_dates_and_idle_runs_neither_end_an_incident_nor_let_its_lots_go(fab):
    def misdated(table):
        years = pl.col("lot_id").replace_strict({"L00113": "-1y", "L00117": "1y"}, default="0d")
        return table.with_columns(pl.col("processed_at").dt.offset_by(years))

    night(fab, -1)
    first = night(fab, 0, replace(EDGE, since=FIRST), alter=misdated)
    shift = first.record.incidents[0]
    assert (shift.since, len(to_hold(first))) == (FIRST, 5)
    for _ in range(2):
        assert (shift.id, "open") in [(each.id, each.state) for each in fab.score().record.incidents]


@pytest.fixture(scope="module")
def other(past, tmp_path_factory):
    folder = tmp_path_factory.mktemp("other") / "model"
    hcm_monitor.train(past, profile=quick_profile(only=["bow"]), model=folder)
    return folder


def test_an_accepted_shift_that_another_model_has_not_learned_comes_back_at_once(fab, other):
    ack(fab, only(night(fab, 0, replace(EDGE, columns=("bow",), size=5))), "fine")
    for name in ("logs", "metrology"):
        (fab.root / name / "0.parquet").unlink()
    fab.model = other
    result = night(fab, 1, late=True)
    by_change = {each.change: each for each in result.record.incidents}
    assert "The model was replaced" in by_change["ended"].text
    assert (by_change["new"].value, by_change["new"].size) == ("DSP-1", pytest.approx(5, abs=1))
    assert result.wafers()["shift_bow"].abs().max() < 6.5  # the tracker's, with nothing on top


def test_a_shift_that_is_over_does_not_come_back_with_another_model(fab, other):
    event = replace(EDGE, columns=("bow",), size=5, since=FIRST, until=FIRST + timedelta(3))
    for day in range(3):
        night(fab, day, event)
    assert only(night(fab, 3)).state == "ended"
    fab.model = other
    result = night(fab, 4)
    assert (result.record.incidents, lots_with(result, "shifted")) == ([], set())
    assert len(hcm_monitor.incidents(history=fab.root / "history", all=True)) == 1


@pytest.fixture(scope="module")
def history(gauged, tmp_path_factory):
    fab = Fab(tmp_path_factory.mktemp("answered"), gauged)
    night(fab, 0, EDGE)
    return fab.root / "history"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ack", "I9-9", "--as", "fine"], "There is no incident 'I9-9'"),
        (["ack", "I1-1", "--as", "fine", "--until", "soon"], "is not a time"),
        (["ack", "I1-1", "--as", "fine", "--until", "2020-01-01"], "Give a later time"),
        (["maintenance", "--where", "DSP-1"], "like tool=DSP-1"),
        (["maintenance", "--where", "tol=DSP-1"], "There are: tool, product, gauge"),
        (["maintenance", "--where", "tool=DSP-7"], "'DSP-7' is not a tool on record"),
    ],
)
def test_a_wrong_answer_is_refused_and_not_recorded(history, words, message):
    result = run(*words, "--history", history)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert not (history / "answers").exists()


def test_a_history_that_is_not_there_is_not_made_by_looking(tmp_path):
    result = run("incidents", "--history", tmp_path / "typo")
    assert (result.exit_code, "no history here" in result.stderr) == (1, True)
    assert not (tmp_path / "typo").exists()


def test_an_input_that_tilts_wafers_is_told_by_the_spec_that_fails_until_its_lots_are_dealt_with(fab):
    load = replace(METER, columns=("dsp_dresser_load",), size=-20, since=FIRST, until=FIRST + timedelta(1))
    tilt = [
        replace(load, what="wafers move", columns=(site,), size=size)
        for site, size in [("thk_06", 1.5), ("thk_08", -1.5)]
    ]
    night(fab, -1)
    first = night(fab, 0, load, *tilt)
    incident = only(first)
    assert incident.title == "tool DSP-1: dsp_dresser_load is low"
    present, usual = re.search(r"load is ([\d.]+) N, against its usual ([\d.]+),", incident.text).groups()
    assert (float(present), float(usual)) == pytest.approx((60, 80), abs=3)
    assert incident.text.endswith("ttv is out of spec on 10 of 10 wafers measured, and on 0 of 29 others.")
    assert incident.action.startswith(
        "5 of its lots are on hold. Check tool DSP-1: its wafers fail the spec of ttv."
    )
    assert pl.read_csv(first.out / "incidents.csv")["title"].to_list() == [incident.title]

    evidence = first.record.evidence[incident.id]
    inputs, ttv = evidence.trends
    assert inputs.there.lots[-5:] == ttv.there.lots[-5:] == incident.lots
    assert max(inputs.there.values[-5:]) < min(inputs.there.values[:-5] + inputs.elsewhere.values)
    assert max(ttv.elsewhere.values[-15:]) < ttv.limits[0] < min(ttv.there.values[-5:])
    assert evidence.shapes["thickness"] == pytest.approx([0] * 5 + [1.5, 0, -1.5] + [0] * 5, abs=0.3)

    over = night(fab, 1, report=True)
    assert (only(over).state, only(over).title) == ("ended", incident.title.replace(" is ", " was "))
    assert "<b>5 of its lots are on hold. Measure, rework, release or scrap" in view_of(over)
    history = fab.root / "history"
    hcm_monitor.release(incident.lots[:4], history=history, note="reground")
    (held,) = hcm_monitor.incidents(history=history, all=True)
    assert held.action.startswith("1 of its lots is on hold. Measure, rework, release or scrap")
    hcm_monitor.scrap(incident.lots[4:], history=history, note="tilted")
    assert hcm_monitor.incidents(history=history, all=True)[0].action == "None: the incident is over."
