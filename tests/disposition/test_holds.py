"""A lot keeps its action until a measurement or a person ends it."""

import json
import shutil
from pathlib import Path

import chromium
import polars as pl
import pytest
from lines import TARGETS, changed
from lot_line import FAILING_WARP, Line, later, lots_numbered, name, settings, wafer
from page_text import text_of

import hcm_monitor
from hcm_monitor.sample.line import SITE_NAMES, simulate

FORMATS = Path(__file__).parents[1] / "formats"
FIRST, SECOND, THIRD = map(name, range(3))


@pytest.fixture
def line(lenient_model, tmp_path):
    return Line(tmp_path, shutil.copytree(lenient_model, tmp_path / "model"))


def test_holds_of_several_nights_are_listed_until_they_end_and_no_night_reads_as_all_clear(line):
    line.fail(0)
    line.log(lots_numbered(1))
    line.measure(wafer(1, 2), bow=-40.0)
    assert line.score().record.verdict.startswith("2 lots on hold. Latest run: hold 1 of ")
    line.log(lots_numbered(2))
    quiet = line.command(
        *("score", line.root / "logs", "--model", line.model, "--out", line.root / "quiet", "--fail-on-flag")
    )
    assert (quiet.exit_code, "Nothing flagged" in quiet.stdout) == (0, False)
    assert quiet.stdout.startswith("2 lots on hold. Latest run: no new flag in 1 lot.")
    page = (line.root / "quiet/report.html").read_text(encoding="utf-8")
    assert ('class="verdict flagged"' in page, "Nothing flagged" in page) == (True, False)

    line.command("lots", "--out", line.root / "now.csv")
    assert (line.root / "now.csv").read_bytes() == (line.root / "quiet/open_lots.csv").read_bytes()
    listed = pl.read_csv(line.root / "now.csv", infer_schema=False)
    assert listed.columns == ["lot", "action", "since", "why", "ends_when", "wafers_to_measure", "incidents"]
    assert listed.select("lot", "why", "wafers_to_measure").rows() == [
        (FIRST, "Wafer 02: warp measured out of spec.", "02"),
        (SECOND, "Wafer 02: bow measured out of spec.", "02"),
    ]

    line.decide("release", FIRST)
    assert line.actions() == {SECOND: "hold"}
    summary = line.score().record
    assert (summary.open_lots["hold"], summary.closed_lots.released) == (1, [FIRST])
    assert line.score().record.closed_lots.released == []


def test_a_failed_wafer_stays_held_through_rework_until_it_passes(line):
    line.put(
        "logs/with its result",
        changed(lots_numbered(0).drop(TARGETS).with_columns(warp=None), 1, warp=FAILING_WARP),
    )
    line.score()
    reworked = later(wafer(0, 2), hours=5)
    line.log(reworked)
    again = line.score(capacity=1)
    assert again.lots().select("action", "reasons").rows() == [("hold", ["on_hold"])]
    assert pl.read_csv(again.out / "measure_next.csv")["wafer"].to_list() == [2]

    line.measure(reworked, ["bow"])
    line.score()
    assert line.actions() == {FIRST: "hold"}
    line.measure(reworked, ["warp"])
    assert line.score().record.closed_lots.released == [FIRST]
    last = line.entries("verdict")[-1]
    assert (last.old, last.new, last.by, last.wafers) == ("hold", "none", "measurement", ["02"])


def test_only_the_sites_that_failed_can_pass_a_reworked_wafer(line):
    line.log(lots_numbered(0))
    line.measure(wafer(0, 2), thk_13=771.5)
    line.score()
    reworked = later(wafer(0, 2), hours=5)
    line.log(reworked)
    line.measure(reworked, ["thk_01"])
    line.score()
    assert "thickness (at thk_13) and ttv of wafer 02." in line.open_lots()[FIRST].ends_when
    line.measure(reworked)
    line.score()
    assert line.actions() == {}


def test_a_failed_wafer_takes_its_hold_into_another_lot(line):
    line.calibrate(settings(columns={"join": "wafer"}))
    lot = lots_numbered(0).with_columns(wafer_id="W" + pl.col("wafer_id"))
    line.log(lot)
    line.measure(lot[1:2], warp=FAILING_WARP)
    line.score()
    split = later(lot[1:2], hours=5).with_columns(lot_id=pl.lit("CHILD"))
    line.log(split)
    line.score()
    assert line.actions() == {FIRST: "hold", "CHILD": "hold"}
    for measured in (split, lot[:1]):  # the second has the old lot judged again, with its failing result
        line.measure(measured, bow=pl.col("bow") + 6)
        line.score()
        assert "hold" not in line.actions().values()


def test_a_wafer_that_a_person_held_or_scrapped_does_not_get_away_in_another_lot(line):
    line.calibrate(settings(columns={"join": "wafer"}))
    lots = lots_numbered(0, 1).with_columns(wafer_id=pl.col("lot_id") + "-" + pl.col("wafer_id"))
    line.log(lots)
    line.score()
    line.decide("hold", FIRST, note="dropped cassette")
    line.decide("scrap", f"{SECOND}-01")
    moved = later(lots.gather_every(5), hours=5).with_columns(pl.col("lot_id") + ".1")
    line.log(moved)
    line.score()
    assert [line.open_lots()[f"{lot}.1"].why for lot in (FIRST, SECOND)] == [
        f"Wafer {FIRST}-01 held by ana: dropped cassette (in lot {FIRST}).",
        f"Wafer {SECOND}-01 held: it was scrapped in lot {SECOND}.",
    ]
    line.decide("release", f"{FIRST}.1", f"{SECOND}.1")
    line.log(later(moved, hours=1))
    line.score()
    assert line.actions() == {FIRST: "hold"}


def test_a_wafer_that_merges_back_brings_what_was_found_or_decided_meanwhile(line):
    line.calibrate(settings(columns={"join": "wafer"}))
    lots = lots_numbered(0, 1).with_columns(wafer_id=pl.col("lot_id") + "-" + pl.col("wafer_id"))
    line.log(lots)
    line.measure(lots[:1], ["warp"], warp=FAILING_WARP)
    line.score()
    line.decide("release", FIRST)
    away = later(lots.gather_every(5), hours=2).with_columns(lot_id=pl.lit("REWORK"))
    line.log(away)
    line.measure(away[:1], ["warp"], warp=FAILING_WARP + 1)
    line.score()
    assert {entry.subject for entry in line.decide("hold", f"{SECOND}/{SECOND}-01").entries} == {
        SECOND,
        "REWORK",
    }
    line.decide("release", SECOND)
    line.log(later(lots.gather_every(5), hours=4))
    line.score()
    assert line.actions() == dict.fromkeys([FIRST, SECOND, "REWORK"], "hold")


def test_neither_an_older_reading_that_comes_back_nor_an_impossible_one_ends_a_hold(line):
    line.log(lots_numbered(0))
    line.measure(wafer(0, 2))
    line.score()
    line.put("logs/failing", wafer(0, 2).with_columns(warp=FAILING_WARP))
    line.score()
    line.log(later(wafer(0, 2), minutes=1))
    line.score()
    assert line.actions() == {FIRST: "hold"}
    line.measure(wafer(0, 2), ["warp"], warp=-5.0)
    line.score()
    assert line.actions() == {FIRST: "hold"}


def test_a_failing_row_with_no_wafer_id_holds_its_lot(line):
    line.put("logs/a", changed(lots_numbered(0), 1, wafer_id=None, warp=FAILING_WARP))
    line.score()
    assert line.actions() == {FIRST: "hold"}


def test_a_lot_that_is_scrapped_whole_is_not_called_released_and_a_dated_folder_follows_decisions(line):
    line.log(lots_numbered(0))
    line.measure(wafer(0, 2), warp=FAILING_WARP)
    folder = line.score("{date}").out
    line.decide("scrap", FIRST)
    assert line.score("{date}", overwrite=True).record.closed_lots.lines == [f"Scrapped: {FIRST}."]
    assert pl.read_csv(folder / "open_lots.csv").is_empty()


def test_a_lost_decision_is_named(line):
    line.fail(0)
    line.decide("release", FIRST)
    line.score()
    (line.history / "decisions/000001.json").unlink()
    assert "000001.json: The history is damaged" in line.command("log").stderr


def test_one_wafer_is_scrapped_and_the_others_go_but_it_stays_in_the_yield(line):
    line.fail(0)
    assert line.decide("scrap", f"{FIRST}/2").open_lots == {"hold": 0, "measure": 0, "review": 0}
    line.decide("release", FIRST, note="the other four are good")
    line.measure(wafer(0, 2), warp=FAILING_WARP + 1)
    assert line.score().lots()["action"].to_list() == ["none"]
    assert [(each.kind, each.wafers) for each in line.entries("scrap", "release")] == [
        ("scrap", ["02"]),
        ("release", []),
    ]
    site = hcm_monitor.trends(history=line.history, out=line.root / "site").index
    assert "2026-03 1 5 20% 1 0 0 " in text_of(site)

    line.decide("hold", f"{FIRST}/02", note="the wrong wafer was scrapped")
    assert "warp measured out of spec" in line.open_lots()[FIRST].why


def test_the_log_says_that_a_released_lot_may_move_on_and_never_a_scrapped_one(line):
    line.fail(0)
    line.fail(1)
    line.decide("release", FIRST)
    line.decide("scrap", SECOND)
    released, scrapped = (text.partition("UTC  ")[2] for text in line.command("log").stdout.splitlines()[-2:])
    assert (
        released == f"Lot {FIRST}: released by ana. The lot was on hold, and may now move on. Note: checked"
    )
    assert scrapped == f"Lot {SECOND}: scrapped by ana. The lot is closed. Note: checked"


def test_why_a_lot_is_open_has_every_reason(line):
    line.log(lots_numbered(0))
    line.measure(wafer(0, 1), ["warp"], warp=FAILING_WARP)
    line.measure(wafer(0, 2), ["bow"], bow=20.0)
    line.measure(wafer(0, 3), ["bow"], bow=21.0)
    line.measure(wafer(0, 4), thk_13=790.0)
    line.score()
    assert line.open_lots()[FIRST].why == line.entries("verdict")[-1].note
    assert "Wafer 04: thickness and ttv measured out of spec." in line.open_lots()[FIRST].why


def test_a_release_covers_only_what_was_known(line):
    line.fail(0)
    line.decide("release", FIRST)
    line.measure(wafer(0, 1))
    line.measure(wafer(0, 2), ["bow"], bow=1.0)
    line.log(later(wafer(0, 2), seconds=1))
    line.score()
    assert line.actions() == {}
    for slot in (3, 2):  # another wafer fails; and then the same one, anew
        line.measure(wafer(0, slot), warp=FAILING_WARP + slot)
        line.score()
        assert line.open_lots()[FIRST].why.startswith(f"Wafer 0{slot}: warp measured out of spec.")
        line.decide("release", FIRST)


def test_no_measurement_ends_a_persons_hold(line):
    line.log(lots_numbered(0, 1))
    line.score()
    line.decide("hold", FIRST, f"{SECOND}/03", note="dropped cassette")
    line.measure(lots_numbered(0, 1))
    line.score()
    assert [lot.why for lot in line.open_lots().values()] == [
        "Held by ana: dropped cassette.",
        "Wafer 03 held by ana: dropped cassette.",
    ]
    line.decide("release", FIRST, f"{SECOND}/03")
    assert line.actions() == {}


@pytest.mark.parametrize("fails_anew", [False, True])
@pytest.mark.parametrize("moment", ["scoring", "writing"])
def test_a_decision_during_a_run_is_neither_blocked_nor_lost_and_covers_nothing_that_the_run_finds(
    line, monkeypatch, moment, fails_anew
):
    line.fail(0)
    line.log(lots_numbered(1))
    line.measure(wafer(0, 3), **{"warp": FAILING_WARP} if fails_anew else {})
    if moment == "scoring":
        run = line.score(progress=lambda stage, *_: stage == "Scoring" and line.decide("release", FIRST))
        assert run.record.held_lots == [FIRST] * fails_anew
    else:
        monkeypatch.setattr("hcm_monitor.api.scoring.write_report", lambda *_: line.decide("release", FIRST))
        line.score(report=True)
    expected = {FIRST: "hold"} if fails_anew else {}
    assert line.actions() == expected
    line.score()
    assert line.actions() == expected
    assert line.entries("verdict", "release")[-1].new == expected.get(FIRST, "none")


def test_the_list_to_measure_has_every_wafer_that_would_end_a_hold(line):
    line.log(lots_numbered(0).with_columns(pl.col("incoming_thickness") + 3))
    line.calibrate(settings() | {"measurements": _with_thickness_under(773)})
    line.score()
    line.calibrate(settings())
    line.log(lots_numbered(1, 2, 3))
    listed = pl.read_csv(line.score(capacity=8).out / "measure_next.csv", infer_schema=False)
    wanted = line.open_lots()[FIRST].wafers_to_measure
    assert (line.actions()[FIRST], len(wanted)) == ("hold", 5)
    assert set(listed.filter(lot=FIRST)["wafer"]) == set(wanted)

    line.measure(lots_numbered(0), SITE_NAMES)
    line.score()
    assert line.actions().get(FIRST) != "hold"


def _with_thickness_under(limit):
    measurements = settings()["measurements"]
    measurements["thickness"]["spec"] = {"upper": limit}
    return measurements


def test_a_request_that_nobody_follows_lapses_on_record_and_a_hold_does_not(line):
    line.calibrate(settings(route={"requests_lapse_after": "2d"}))
    line.log(lots_numbered(1).with_columns(tool=pl.lit("DSP-9")))
    line.fail(0)
    assert line.actions() == {FIRST: "hold", SECOND: "measure"}
    assert "expires on 2026-03-06" in line.open_lots()[SECOND].ends_when
    line.log(later(lots_numbered(5), days=30))  # a tool with a wrong date
    line.score()
    assert line.actions()[SECOND] == "measure"
    line.log(later(lots_numbered(2, 3, 4), days=3))
    summary = line.score().record
    assert (line.actions(), summary.closed_lots.lapsed) == ({FIRST: "hold"}, [SECOND])
    assert summary.closed_lots.lines[0].startswith("Let go unmeasured")
    assert "Let go unmeasured" in line.command("lot", SECOND).stdout


def test_a_few_runs_with_a_wrong_date_let_no_request_lapse(line):
    line.log(lots_numbered(*range(8)))
    line.log(lots_numbered(8).with_columns(pl.col("dsp_coolant_setpoint") + 2))
    line.score()
    for number in range(9, 15):
        line.log(later(simulate(1, first_lot=60 + number).logs, days=30))
        line.score()
    assert line.actions()[name(8)] == "measure"


def test_a_tightened_spec_brings_back_the_recent_lots_that_fail_it(line):
    line.log(lots_numbered(0, 1))
    line.measure(wafer(0, 1), ["warp"], warp=19.5)
    line.measure(wafer(1, 1), ["warp", "bow"], warp=19.5, bow=-40.0)
    line.score()
    assert line.actions() == {SECOND: "hold"}
    line.decide("release", SECOND, note="its bow is accepted")
    line.calibrate(settings(warp=19))
    line.score()
    assert ["warp measured out of spec" in line.open_lots()[lot].why for lot in (FIRST, SECOND)] == [
        True,
        True,
    ]


def test_a_widened_spec_is_on_record_ends_no_hold_and_leaves_the_past_as_it_was_judged(line, tmp_path):
    line.log(lots_numbered(0, 1))
    line.score()
    line.measure(wafer(0, 2), warp=FAILING_WARP)
    assert line.score().record.risk.check.found == 1

    changes = line.calibrate(settings(warp=50), by="omar", note="customer waiver 12").changes
    assert (changes[0].setting, changes[0].old, changes[0].new) == (
        "spec of warp",
        "at most 30 µm",
        "at most 50 µm",
    )
    hcm_monitor.calibrate(model=line.model, by="cron")
    line.log(lots_numbered(2))
    assert line.score().record.risk.check.found == 1
    line.measure(wafer(0, 2), ["bow"], bow=1.0)
    line.log(later(wafer(0, 2), minutes=1))  # its old reading goes with it, and would now pass
    line.score()
    assert line.actions() == {FIRST: "hold"}
    spec = line.entries("spec")[-1]
    assert (spec.old, spec.new, spec.by, spec.note) == (
        changes[0].old,
        changes[0].new,
        "omar",
        "customer waiver 12",
    )
    site = hcm_monitor.trends(history=line.history, out=tmp_path / "site").index
    assert f"with a bad wafer that had no warning: {FIRST}" in text_of(site)


def test_lot_says_why_a_lot_left_unmeasured_and_on_whose_word(line):
    line.log(lots_numbered(1))
    model = line.fail(0).record.model.id
    line.decide("release", FIRST, note="customer accepts", by="omar")
    line.calibrate(settings(warp=50))
    line.log(lots_numbered(2))
    line.score()
    unflagged = line.command("lot", SECOND).stdout
    for words in (
        "No wafer was flagged",
        f"Model {model}",
        "by ines",
        "warp: at most 30",
        "Unmeasured: 5 of 5",
    ):
        assert words in unflagged
    assert "Highest risk among them" in unflagged
    assert (
        "by omar. The lot was on hold, and may now move on. Note: customer"
        in line.command("lot", FIRST).stdout
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["release", "L99999", "--note", "x"], "No lot or wafer 'L99999'"),
        (["scrap", f"{FIRST}/77", "--note", "x"], "has no wafer '77'"),
        (["release", FIRST, SECOND, "--note", "x"], f"Lot {SECOND} is not held"),
        (["release", f"{FIRST}/01", "--note", "x"], "Wafer 01 is not what keeps"),
        (["hold", "02", "--note", "x"], "may mean"),
        (["hold", FIRST, "--note", " "], "needs a reason"),
        (["scrap", FIRST], "--note"),
    ],
)
def test_a_slip_gets_a_message_and_changes_nothing(held_history, words, message):
    before = hcm_monitor.log(history=held_history.history)
    result = held_history.command(*words)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert hcm_monitor.log(history=held_history.history) == before


@pytest.fixture(scope="module")
def held_history(lenient_model, tmp_path_factory):
    line = Line(tmp_path_factory.mktemp("held"), lenient_model)
    line.log(lots_numbered(1))
    line.fail(0)
    return line


def test_a_scrap_does_not_carry_over_to_a_later_lot_with_the_same_id(line):
    line.fail(0)
    line.decide("scrap", f"{FIRST}/02")
    line.put("logs/again", later(lots_numbered(0), days=120).with_columns(warp=FAILING_WARP).slice(1, 1))
    line.score()
    assert line.actions() == {FIRST: "hold"}


def test_a_note_stays_text_and_the_site_shows_a_decision_before_any_run(line, browser, width):
    note = "=1+1 <script>alert(1)</script>\x1b[2J"
    line.log(lots_numbered(1))
    line.fail(0)
    line.decide("hold", SECOND, note=note)
    line.decide("release", FIRST)
    assert "\x1b" not in line.command("lots").stdout + line.command("log").stdout
    line.command("log", "--out", line.root / "log.csv")
    assert pl.read_csv(line.root / "log.csv").filter(kind="hold")["note"].item() == f"'{note}"

    site = hcm_monitor.trends(history=line.history, out=line.root / "site").index
    with chromium.opened(browser, site, width) as page:
        assert page.inner_text("h1") == "1 lot on hold"
        assert "<script>" in chromium.cells(page.locator("[data-test=open]"))[0][1]
        assert page.inner_text("[data-test=closed]") == f"No longer held: {FIRST}."
        actions = [chromium.search(page, lot).locator("h2 .action").inner_text() for lot in (FIRST, SECOND)]
        assert [action.lower() for action in actions] == ["may move on", "hold"]
        assert page.evaluate(chromium.OUT_OF_SIGHT) == []


def test_a_history_of_an_earlier_format_brings_its_holds_along(tmp_path):
    old = shutil.copytree(FORMATS / "2/eventful", tmp_path / "old")
    history = old / "history"
    verdicts = pl.concat(
        map(pl.read_parquet, sorted(history.glob("runs/*/lot_verdicts.parquet"))), how="diagonal"
    )
    held = set(verdicts.unique("lot", keep="last").filter(action="hold")["lot"])
    first, *others = hcm_monitor.lots(history=history, action="hold")
    assert {first.lot, *(lot.lot for lot in others)} == held

    hcm_monitor.release(first.lot, history=history, note="reworked and gone")
    hcm_monitor.score(old / "next_night.parquet", model=old / "model", history=history, out=old / "next")
    for carried in history.glob("runs/*/carried"):
        shutil.rmtree(carried)
    assert {lot.lot for lot in hcm_monitor.lots(history=history, action="hold")} == held - {first.lot} | {
        "L00073"
    }


def test_a_failure_that_an_earlier_release_forgot_after_a_rework_comes_along(line):
    line.put("logs/a", changed(lots_numbered(0), 1, warp=FAILING_WARP))
    line.score()
    line.log(later(wafer(0, 2), hours=5))
    line.score()
    for run in line.history.glob("runs/*"):  # as 0.4.0 left it
        (run / "carried/standing.json").unlink()
        state, record = (json.loads((run / name).read_bytes()) for name in ("state.json", "run.json"))
        record["sizes"]["state.json"] = (run / "state.json").write_text(
            json.dumps(state | {"standing": None})
        )
        (run / "run.json").write_text(json.dumps(record))
    assert line.open_lots()[FIRST].why.startswith("Wafer 02: warp measured out of spec.")


def test_a_hold_of_format_1_comes_along_too(tmp_path):
    old = shutil.copytree(FORMATS / "1", tmp_path / "old")
    results = old / "history/runs/000001/measurements.parquet"
    pl.read_parquet(results).with_columns(measured_bow=pl.lit(99.0)).write_parquet(results)
    hcm_monitor.score([], model=old / "model", history=old / "history", out=old / "next")
    (lot,) = hcm_monitor.lots(history=old / "history")
    assert (lot.action, "bow measured out of spec" in lot.why) == ("hold", True)
