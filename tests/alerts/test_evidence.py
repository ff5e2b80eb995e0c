"""An alert begins and ends on evidence, and what is no evidence is named and not learned."""

import json
import shutil

import polars as pl
import pytest
from alert_line import (
    EDGE,
    IS_SAMPLED,
    NUMBER,
    ON_TOOL,
    WatchedFab,
    days,
    lots_of,
    moved,
    on,
    open_gaps,
    profile,
    spots,
    stuck,
    trained,
)
from lines import TARGETS, run

import hcm_monitor
from hcm_monitor.sample.line import SITE_NAMES, Event


@pytest.fixture
def fab(tmp_path, tmp_path_factory):
    return WatchedFab(tmp_path, trained(tmp_path_factory.getbasetemp()))


def with_tool_on_g2(table):
    return table.with_columns(gauge=pl.when(ON_TOOL).then(pl.lit("G2")).otherwise("gauge"))


def states(fab):
    return [each.state for each in fab.incidents("process_shift")]


def test_only_results_from_the_edge_end_an_incident_about_the_edge(fab):
    thin = moved(EDGE, -0.8, since=0)
    (shift,) = fab.run(days([0], thin)).record.incidents
    second, third = days([1], thin), days([2], thin)
    fab.measure(second.filter(ON_TOOL), SITE_NAMES[:5])
    fab.run(second, measured=IS_SAMPLED & ~ON_TOOL)
    fab.run(third, measured=IS_SAMPLED & ~ON_TOOL)
    assert states(fab) == ["open"]
    assert fab.lots_to("hold") == {*shift.lots, *lots_of(pl.concat([second, third]).filter(ON_TOOL))}

    fab.run(days([3]))
    assert states(fab) == ["ended"]


def test_a_stuck_gauge_is_named_and_its_readings_end_no_incident(fab):
    warped = moved(("warp",), 8, since=0)
    (shift,) = fab.run(days([0], warped)).record.incidents
    line = stuck(with_tool_on_g2(days([1, 2], warped)), "G2")
    for logs in line.iter_slices(80):
        result = fab.run(logs)
    named = spots(result, "stuck_gauge")
    assert [(spot.subjects, spot.column, spot.values) for spot in named] == [(("warp",), "gauge", ("G2",))]
    assert named[0].incident in open_gaps(result)
    assert fab.lots_with("suspect_reading:warp") == lots_of(line.filter(gauge="G2"))
    assert states(fab) == ["open"]
    assert fab.lots_to("hold") == {*shift.lots, *lots_of(line.filter(ON_TOOL))}

    assert spots(fab.run(days([3])), "stuck_gauge") == []
    assert states(fab) == ["ended"]


def test_a_stuck_gauge_that_is_not_named_is_seen_among_three_sound_ones(fab):
    line = days(range(4)).with_columns(
        gauge=pl.lit(None, pl.String), warp=pl.when(ON_TOOL).then(15.5).otherwise("warp")
    )
    fab.run(line, measured=pl.col("wafer_id") == "01")
    assert fab.lots_with("suspect_reading:warp") == lots_of(line.filter(ON_TOOL))


def test_a_stuck_reading_with_a_blank_site_clears_no_wafer(fab):
    line = days([0], moved(EDGE, -0.8, since=0))
    fab.run(line)
    usual = days([0]).select(SITE_NAMES).row(0, named=True)
    again = line.filter(ON_TOOL, ~IS_SAMPLED).with_columns(gauge=pl.lit("G2"), **usual)
    fab.measure(again.with_columns(thk_03=pl.when(NUMBER.max() > NUMBER).then("thk_03")))
    assert spots(fab.score(), "stuck_gauge")
    assert fab.lots_to("hold") == lots_of(again)


def test_a_gauge_that_begins_to_round_is_not_called_stuck(fab):
    assert fab.run(days(range(6)).with_columns(pl.col("warp", "bow").round(0))).record.incidents == []


@pytest.mark.parametrize("evidence", ["a stuck gauge", "the centre alone"])
def test_a_new_tool_earns_no_trust_from_results_that_cannot_show_its_fault(fab, evidence):
    is_stuck = evidence == "a stuck gauge"
    fault = moved(("warp",), 16, since=0) if is_stuck else moved(EDGE, -3, since=0)
    line = with_tool_on_g2(days(range(3), fault, wafers=8)).with_columns(
        pl.col("tool").replace("DSP-1", "DSP-5")
    )
    is_new_tool = pl.col("tool") == "DSP-5"
    read = line.filter(is_new_tool, IS_SAMPLED, pl.col("processed_at") < on(2))
    if is_stuck:
        fab.measure(stuck(read, "G2"))
    else:
        fab.measure(read, [column for column in TARGETS if column not in EDGE])
    fab.run(line, measured=IS_SAMPLED & (pl.col("gauge") == "G1"))
    assert lots_of(line.filter(is_new_tool)).isdisjoint(fab.lots_to("none"))


def test_a_gauge_that_stops_is_a_blind_spot_and_so_is_the_tool_that_it_served(fab):
    before = fab.run(with_tool_on_g2(days([0, 1])))
    assert (before.record.health.verdict, before.record.blind_spots) == ("healthy", [])

    for day in range(2, 14, 3):
        logs = days(range(day, day + 3)).with_columns(gauge=pl.lit("G1"))
        result = fab.run(logs, measured=IS_SAMPLED & ~ON_TOOL)
    named = result.record.blind_spots
    assert sorted((spot.kind, spot.column, spot.values) for spot in named) == [
        ("quiet_gauge", "gauge", ("G2",)),
        ("unmeasured_context", "tool", ("DSP-1",)),
    ]
    assert {spot.incident for spot in named} == open_gaps(result)
    assert result.record.health.verdict != "healthy"

    after = fab.run(with_tool_on_g2(days([14])))
    assert (after.record.health.verdict, after.record.blind_spots) == ("healthy", [])


def test_lots_that_follow_a_bad_one_on_its_tool_are_to_be_measured_until_one_is_fine(fab):
    fab.run(days([0]))
    line = days([1], moved(("warp",), 12, since=1, until=1.05))
    bad, following, later = line[:4], line[4:48], line[48:]
    fab.run(bad, measured=pl.col("wafer_id") != "04")
    result = fab.run(following, measured=False, capacity=2)
    assert pl.read_csv(result.out / "measure_next.csv")["reason"].to_list() == ["follows_bad_lot:warp"] * 2
    in_doubt = lots_of(following.filter(ON_TOOL))
    assert fab.lots_with("follows_bad_lot:warp") == in_doubt
    assert fab.lots_to("measure") & lots_of(following) == in_doubt
    assert result.record.incidents == []

    fab.run(later)
    assert fab.lots_with("follows_bad_lot:warp") == set()
    assert lots_of(following) - fab.lots_with("uncertain:bow") <= fab.lots_to(
        "none"
    )  # one in 20 is, by chance


def test_a_good_wafer_of_the_bad_lot_itself_does_not_lift_the_doubt(fab):
    fab.run(days([0]))
    line = days([1], moved(("warp",), 12, since=1))
    fab.run(line, measured=IS_SAMPLED & (NUMBER.min() == NUMBER))
    fab.measure(line[2:4].with_columns(pl.col("warp") - pl.Series([0.0, 11.0])))
    fab.score()
    assert fab.lots_with("follows_bad_lot:warp") == lots_of(line[4:].filter(ON_TOOL))


def test_far_more_bad_wafers_than_the_risks_expected_are_an_alert_unless_an_incident_has_them(fab):
    def strictly(fab, line):
        fab.log(line)
        fab.measure(line.filter(IS_SAMPLED))
        told = run(*fab.words("strict"), "--metrology", fab.root / "metrology", "--strict")
        return told.exit_code, json.loads((fab.root / "runs/strict/summary.json").read_bytes())

    is_spoilt = (NUMBER % 7 == 0) & (pl.col("wafer_id") == "01")
    line = days(range(3)).with_columns(warp=pl.when(is_spoilt).then(31.0).otherwise("warp"))
    code, summary = strictly(fab, line)
    assert (summary["risk"]["check"]["found"] >= 8, summary["incidents"]) == (True, [])
    assert (summary["health"]["verdict"] != "healthy", code) == (True, 5)
    assert "out of spec" in " ".join(summary["health"]["findings"])

    explained = WatchedFab(fab.root / "explained", fab.model)
    line = days(range(3), moved(("warp",), 18, since=1))
    explained.run(line, measured=False)
    explained.measure(line.filter(IS_SAMPLED))
    result = explained.run(days([3]).filter(~ON_TOOL))
    assert (states(explained), result.record.health.findings) == (["open"], [])


def test_a_healthy_new_product_that_is_answered_fine_leaves_the_model_healthy(fab):
    def renamed(numbers):
        return days(numbers).with_columns(pl.col("product").replace("P2", "P3"))

    (product,) = fab.run(renamed([0, 1])).record.incidents
    assert (product.kind, product.value) == ("new_context", "P3")
    fab.answer(product, "fine")
    health = fab.run(renamed([2])).record.health
    assert (health.verdict, health.findings) == ("healthy", [])


def test_train_and_calibrate_leave_out_and_correct_what_retrain_does(fab):
    high = Event(what="gauge misreads", columns=("bow",), size=6, where=("gauge", "G2"), since=on(1))
    healthy = days([0])
    faulty = stuck(days(range(1, 5), moved(EDGE, -0.8, since=1), high), "G1")
    for logs in (healthy, faulty):
        fab.run(logs, measured=True)
    (shift,), (gauge,) = fab.incidents("process_shift"), fab.incidents("gauge_shift")
    assert (set(shift.lots), gauge.value) == (lots_of(faulty.filter(ON_TOOL)), "G2")

    line = pl.concat([healthy, faulty])
    fit = faulty.filter(~ON_TOOL)

    def readings(name, of_faulty):
        return healthy[name].count() + of_faulty[name].count()

    def calibrated():
        model = shutil.copytree(fab.model, fab.root / "copy", dirs_exist_ok=True)
        calibration = hcm_monitor.calibrate(line, model=model, history=fab.history).calibration
        assert shift.lots[0] in " ".join(calibration.notes)
        return {name: limits.quality for name, limits in calibration.measurements.items()}

    unanswered = calibrated()
    assert unanswered["thickness"].wafers == healthy.height + fit.height
    assert unanswered["bow"].wafers == readings("bow", fit.filter(gauge="G1"))
    assert unanswered["warp"].wafers == readings("warp", fit.filter(gauge="G2"))

    fab.answer(gauge, "fine")
    new = hcm_monitor.train(line, profile=profile(), model=fab.root / "new", history=fab.history)
    assert shift.lots[0] in " ".join(new.notes)
    for quality in (new.quality, calibrated()):
        assert quality["thickness"].wafers == healthy.height + fit.height
        assert quality["warp"].wafers == readings("warp", fit.filter(gauge="G2"))
        assert quality["bow"].wafers == readings("bow", fit)
        assert quality["bow"].error < 1.5

    hcm_monitor.calibrate(model=new.model)
    truth = days([5])
    predicted = hcm_monitor.score(truth.drop(TARGETS), model=new.model, out=fab.root / "after", report=False)
    bias = predicted.wafers().select(
        "tool", bow=pl.col("pred_bow") - truth["bow"], edge=pl.col("pred_thk_06") - truth["thk_06"]
    )
    assert bias["bow"].mean() == pytest.approx(0, abs=0.6)
    assert bias.filter(ON_TOOL)["edge"].mean() == pytest.approx(0, abs=0.25)


@pytest.mark.parametrize("is_known_first", [True, False])
def test_a_stuck_gauge_passes_no_wafer_that_a_sound_one_failed(fab, is_known_first):
    wafer = days([0]).filter(gauge="G1", wafer_id="03").tail(1)
    fab.measure(wafer.with_columns(warp=45.0))
    fab.run(days([0]))
    steps = [
        lambda: fab.run(stuck(days([1, 2]), "G2")),
        lambda: fab.measure(stuck(wafer.with_columns(gauge=pl.lit("G2")), "G2")),
    ]
    for step in steps if is_known_first else reversed(steps):
        step()
        fab.score()
    assert wafer["lot_id"].item() in {lot.lot for lot in hcm_monitor.lots(history=fab.history, action="hold")}
