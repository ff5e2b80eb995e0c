"""Deciding with the buttons, in a real Chromium."""

import shutil
from contextlib import contextmanager

import polars as pl
import pytest
from chromium import OUT_OF_SIGHT, search
from lines import IDS
from lot_line import WILD_WARP, Line, lots_numbered, name, wafer
from server import PASSWORD, serving

import hcm_monitor

ODD = '=L/1 "<img src=x onerror=alert(1)>?#%'
NOTE = "<script>alert(1)</script> 'seen'"


@pytest.fixture(scope="module")
def night(lenient_model, tmp_path_factory):
    """Two lots that are held for one wafer each, and an incident in a sensor."""
    line = Line(tmp_path_factory.mktemp("deciding"), lenient_model)
    lots = lots_numbered(*range(16)).with_columns(
        pl.col("lot_id").replace(name(1), ODD), pl.col("dsp_rinse_flow") + 3 * (pl.col("tool") == "DSP-4")
    )
    line.log(lots)
    line.measure(
        lots.filter(pl.col("lot_id").is_in([name(0), ODD])),
        warp=pl.when(wafer_id="02").then(WILD_WARP).otherwise("warp"),
    )
    line.score(report=True)
    return line


@pytest.fixture
def server(night, tmp_path):
    with serving(night.model, shutil.copytree(night.history, tmp_path / "history")) as server:
        yield server


@contextmanager
def logged_in(browser, server, width=1280):
    login = {"username": "ana", "password": PASSWORD}
    page = browser.new_page(viewport={"width": width, "height": 800}, http_credentials=login)
    trouble = []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, trouble.append)
    page.goto(server.url)
    yield page
    page.close()
    assert not trouble


def decide(page, button):
    assert page.evaluate(OUT_OF_SIGHT) == [] and page.locator("#view code").count() == 0
    page.get_by_label("Reason").fill(NOTE)
    with page.expect_event("load"):
        page.get_by_role("button", name=button, exact=True).click()


def test_a_user_releases_a_lot_scraps_a_wafer_and_answers_an_incident(browser, server, tmp_path, width):
    with logged_in(browser, server, width) as page:
        assert page.inner_text("h1").startswith("2 lots on hold")
        page.locator("#hold").get_by_role("link", name=name(0)).click()
        page.get_by_role("button", name="Release").click()  # with no reason, which does nothing
        decide(page, "Release")
        assert page.inner_text("#view h2") == f"Lot {name(0)} may move on"
        assert page.inner_text("h1").startswith("1 lot on hold")
        assert NOTE in page.inner_text("[data-test=events]")

        search(page, ODD).get_by_label("For").select_option("02")
        decide(page, "Scrap")
        assert "wafer 02: scrapped by ana" in page.inner_text("[data-test=events]")

        search(page, "I1-1")
        decide(page, "It is fine")
        assert "answered as fine" in page.inner_text("#view article")
    entries = [each for each in hcm_monitor.log(history=tmp_path / "history") if each.by == "ana"]
    assert [(each.kind, each.subject, each.wafers, each.note) for each in entries] == [
        ("release", name(0), [], NOTE),
        ("scrap", ODD, ["02"], NOTE),
        ("answer", "I1-1", [], NOTE),
    ]


def test_a_page_that_is_out_of_date_releases_nothing(browser, server):
    with logged_in(browser, server) as page:
        page.goto(f"{server.url}nights/000001.html#lot={name(0)}")
        page.get_by_label("Reason").fill("wafer 02 is only a little over")
        server.post(metrology=wafer(0, 3).select(*IDS, bow=60.0))
        page.get_by_role("button", name="Release").click()
        page.wait_for_selector("[role=alert]:has-text('has changed')")
        page.goto(f"{server.url}#lot={name(0)}")
        assert "bow measured out of spec" in page.inner_text("[data-test=findings]")
        assert page.inner_text("#view h2") == f"Lot {name(0)} hold"
