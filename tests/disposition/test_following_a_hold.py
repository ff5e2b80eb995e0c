"""One hold in a real Chromium, from the night that it begins, through a rework, to its release."""

import shutil

import polars.selectors as cs
import pytest
from chromium import OUT_OF_SIGHT, cells, opened, search, tab_to
from lines import IDS
from lot_line import WILD_WARP, Line, later, lots_numbered, name, settings, wafer
from page_text import plain, site_file, text_of, views_in

import hcm_monitor

HELD = name(0)


@pytest.fixture(scope="module")
def line(lenient_model, tmp_path_factory):
    """Each night's report is in runs/, and the site is copied while the lot is held."""
    root = tmp_path_factory.mktemp("hold")
    line = Line(root, shutil.copytree(lenient_model, root / "model"))
    line.log(lots_numbered(0))
    line.score("first", report=True)
    line.log(lots_numbered(1))
    line.measure(wafer(0, 2), warp=45.0)
    line.measure(wafer(0, 4), warp=41.0)
    line.score("held", report=True)
    line.log(later(wafer(0, 2), days=1))
    line.put("metrology/again", later(wafer(0, 2), days=1, hours=1).select(*IDS, "processed_at", warp=12.0))
    line.score("reworked", report=True)
    line.score("empty", report=True)
    line.calibrate(settings(warp=29), by="ana")
    line.log(later(lots_numbered(2), days=2))
    line.score("quiet", report=True)
    hcm_monitor.trends(history=line.history, out=root / "site")
    shutil.copytree(root / "site", root / "site while held")
    line.decide("release", HELD, note="The customer accepts wafer 04")
    hcm_monitor.trends(history=line.history, out=root / "site")
    line.log(later(lots_numbered(3), days=2).with_columns(cs.starts_with("dsp_", "incoming_") * None))
    line.score("failed", report=True)
    return line


def report(browser, line, night, width):
    return opened(browser, line.root / "runs" / night / "report.html", width, within=line.root)


def test_the_night_of_the_hold_shows_the_whole_lot_by_keyboard(browser, line, width):
    with report(browser, line, "held", width) as page:
        assert page.inner_text("h1") == "1 lot on hold"
        tab_to(page, HELD, most=8)
        page.wait_for_selector("#view h2:focus")
        assert page.url.endswith(f"#lot={HELD}")
        first = page.inner_text("[data-test=findings] li")
        assert first.startswith("warp measured out of spec, on 2 wafers. Wafer 02 measured 45.0 µm")
        assert "Risk in warp" in page.text_content(".wafers thead")
        assert [row[0] for row in cells(page.locator(".wafers table"))] == ["01", "02", "03", "04", "05"]
        assert "It ends when new results are in spec for warp of wafers 01, 02" in page.inner_text(
            "[data-test=ends]"
        )
        assert page.evaluate(OUT_OF_SIGHT) == []

        page.go_back()
        page.wait_for_selector("#hold a:focus")
        assert "from “unflagged” to “warp measured out of spec" in page.inner_text("[data-test=changed]")


def test_a_later_night_has_it_in_one_line_and_leads_to_the_report_that_held_it(browser, line, width):
    with report(browser, line, "quiet", width) as page:
        assert page.inner_text("h1") == "1 lot on hold" and page.is_visible(".verdict.flagged")
        assert not page.is_visible("[data-test=open]")
        tab_to(page, "From earlier runs", most=8)
        tab_to(page, HELD, most=1)
        page.wait_for_selector("#view h2:focus")
        assert "on 1 wafer. Wafer 04 measured 41.0 µm" in page.inner_text("[data-test=findings]")
        events = page.inner_text("[data-test=events]")
        assert "Rework: the logs of another pass came for wafer 02." in events
        assert "warp 45.0 µm. A later result or a rework replaced that." in events

        page.locator("[data-test=events] tr", has=page.locator(".action.hold")).locator("a").first.click()
        page.wait_for_url(f"**/held/report.html#lot={HELD}")
        assert "on 2 wafers" in page.inner_text("[data-test=findings]")


def test_the_site_gives_the_reports_verdict_until_a_person_releases_the_lot(browser, line, width):
    with report(browser, line, "quiet", width) as page:
        verdict = page.inner_text(".verdict")
    with opened(browser, line.root / "site while held/index.html", width) as page:
        assert page.inner_text(".verdict") == verdict
        assert search(page, HELD).locator("h2").inner_text() == f"Lot {HELD} hold"
        assert "The specs have changed since" in page.inner_text("#view")
    with opened(browser, line.root / "site/index.html", width) as page:
        assert "hold" not in page.inner_text("h1")
        assert page.inner_text("[data-test=closed]") == f"No longer held: {HELD}."
        assert search(page, HELD).locator("h2").inner_text() == f"Lot {HELD} may move on"
        assert "released by ana" in cells(page.locator("[data-test=events]"))[-1][2]
        page.reload()  # as a colleague would open its address
        assert "The customer accepts wafer 04" in page.inner_text("[data-test=events]")
        page.locator("[data-run]").first.click()
        page.wait_for_url(f"**/nights/000001.html#lot={HELD}")
        assert page.inner_text("#view h2") == f"Lot {HELD} may move on"
        page.goto((line.root / "site/log.html").as_uri())
        assert "29 µm" in page.text_content("[data-test=decisions]")


@pytest.mark.parametrize(
    ("night", "title", "tone"),
    [
        ("empty", "No new wafers: nothing was checked", "flagged"),
        ("failed", "Could not score 5 of 5 wafers", "failed"),
    ],
)
def test_a_night_with_no_data_or_one_that_failed_says_so_first(browser, line, width, night, title, tone):
    with report(browser, line, night, width) as page:
        assert page.inner_text(f".verdict.{tone} h1") == title
        assert ("Open lots: 1 lot on hold." in page.inner_text(".verdict")) == (night == "empty")
        assert "healthy" not in page.inner_text("main")
        assert page.evaluate(OUT_OF_SIGHT) == []


def test_a_wafer_that_was_reworked_and_not_measured_again_leads_its_lots_view(lenient_model, tmp_path):
    line = Line(tmp_path, lenient_model)
    line.log(lots_numbered(0))
    line.measure(later(wafer(0, 2), hours=1), ["processed_at", "warp"], warp=WILD_WARP)
    line.score()
    line.log(later(wafer(0, 2), days=1))
    (view,) = views_in(line.score(report=True).report)["lots"][HELD]
    assert "What is wrong Still held for an earlier verdict, on 1 wafer." in plain(view["html"])
    assert "Wafer 02 measured" in view["html"] and view["flagged"][0] == "warp"
    assert view["verdict"][1].startswith("still held")

    line.decide("scrap", f"{HELD}/02")
    hcm_monitor.trends(history=line.history, out=tmp_path / "site")
    (view,) = site_file(tmp_path / "site", "1-0")["lots"][HELD]
    assert view["verdict"][1].startswith("scrapped") and "scrapped by ana" in plain(view["html"])[:200]


def test_after_a_spec_is_tightened_the_report_says_so_and_has_the_new_risks(lenient_model, tmp_path):
    line = Line(tmp_path, shutil.copytree(lenient_model, tmp_path / "model"))
    line.log(lots_numbered(0))
    line.measure(wafer(0, 1))
    line.score()
    line.calibrate(settings(warp=3))
    line.log(lots_numbered(1))
    report = line.score(report=True).report
    assert "recent lots were judged again. They were: warp at most 30 µm." in text_of(report)
    (view,) = views_in(report)["lots"][HELD]
    assert set(view["figures"][-1]["risk"]) == {"100%, as measured", "over 99%"}
