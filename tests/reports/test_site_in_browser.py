"""The site in a real Chromium, from a copy in another folder, as on a shared drive."""

import time

import numpy as np
import polars as pl
import pytest
from chromium import OUT_OF_SIGHT, cells, opened, search
from report_fixtures import BAD_CONTEXT, BAD_LOT, BAD_TOOL, MARKUP, out_of_sight
from weeks_fixtures import copy_of

import hcm_monitor


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    return copy_of(tmp_path_factory.getbasetemp(), tmp_path_factory.mktemp("drive #1 é"), "site")[0]


def test_every_page_loads_offline_hides_no_column_and_keeps_markup_as_text(browser, site):
    pages = sorted(site.glob("*.html"))
    assert len(pages) == 6
    for path in pages:
        with opened(browser, path) as page:
            assert out_of_sight(page) == []
            assert page.locator("img, body script").count() == 1
            assert BAD_TOOL in page.inner_text("main")
            links = page.eval_on_selector_all("a", "all => all.map(each => each.getAttribute('href'))")
            assert all((site / link.partition("#")[0]).is_file() for link in links)


def test_the_first_page_has_the_incident_the_escape_and_each_night(browser, site, width):
    with opened(browser, site / "index.html", width) as page:
        assert page.inner_text("h1").startswith("Open now: 16 lots on hold")
        assert page.inner_text(".verdict p").startswith("Night of 2026-03-10: Hold")
        assert f"On tool {BAD_TOOL}, thickness is" in page.inner_text("[data-test=incident]")
        assert "L00123" in page.inner_text("[data-test=escapes]")
        assert "1 outlier left out" in page.inner_text("[data-test=errors]")
        assert not page.is_visible("#stale")
        nights = cells(page.locator("[data-test=nights]"))
        assert [row[0] for row in nights[-2:]] == ["2026-03-07", "2026-03-06 no report"]
        page.locator("[data-test=nights] a").first.click()
        assert page.inner_text("h1").startswith(f"{nights[0][1]} Open in all: {nights[0][2]} lots on hold")
        earlier = page.get_by_role("link", name="the report of 2026-03-09").first
        assert earlier.get_attribute("href") == "000004.html"


def test_a_lot_of_any_night_is_found_with_its_late_result(browser, site, width):
    with opened(browser, site / "measurement-2.html", width) as page:
        answer = search(page, "L00123/5")
        assert "measured out of spec" in answer.inner_text()
        assert cells(answer.locator("table"))[2][3] == "31.0"
        assert answer.get_by_role("link").get_attribute("href") == "nights/000002.html"
        assert len(cells(search(page, BAD_LOT).locator("table"))) == 25
        assert page.evaluate(OUT_OF_SIGHT) == []


def test_a_control_chart_has_its_lots_limits_and_events(browser, site):
    with opened(browser, site / "measurement-1.html") as page:

        def legend(title):
            return page.locator("figure.chart", has_text=title).first.locator(".legend").inner_text()

        for words in ("predicted lot", "measured lot", "control limits", "spec", "new model"):
            assert words in legend("tool DSP-1")
        assert "maintenance" in legend("tool DSP-1") and "shift" not in legend("tool DSP-1")
        assert "maintenance" not in legend(BAD_TOOL) and "shift" in legend(BAD_TOOL)
        assert "control limits" in legend(f"{BAD_CONTEXT} P2")
        assert page.locator("[data-test=map]", has_text="tool").count() == 4
        assert "with 2 wafers measured" in legend("tool DSP-1")
        assert page.locator("#model .chart").count() == 2
        page.locator(".plot").first.press("Home")
        page.wait_for_selector(".tip:has-text('lot L00101, 2 of 25 measured')")
    with opened(browser, site / "measurement-4.html") as page:
        assert "share of “low”, by day" in page.inner_text("main")
    with opened(browser, site / "log.html") as page:
        assert cells(page.locator("[data-test=maintenance]"))[0][:3] == [
            "2026-03-09 12:00",
            "tool DSP-1",
            MARKUP,
        ]


def test_pages_that_are_no_longer_refreshed_say_so(browser, site):
    with opened(browser, site / "index.html") as page:
        page.clock.set_fixed_time(time.time() + 5.5 * 86400)
        page.reload()
        assert "scored 5 days ago" in page.inner_text("#stale")


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Fourteen measurements that no input explains, with no lots, times or specs."""
    root = tmp_path_factory.mktemp("noise")
    names = [f"result {number}" for number in range(14)]
    table = pl.DataFrame(np.random.default_rng(0).normal(size=(140, 16)), ["a", "b", *names]).with_row_index(
        "id"
    )
    profile = {"columns": {"wafer": "id"}, "inputs": ["a", "b"], "training": {"steps": 20, "width": 16}}
    profile["measurements"] = {name: {"columns": [name]} for name in names}
    hcm_monitor.train(table[:100], profile=profile, model=root / "model")
    hcm_monitor.score(table[100:], model=root / "model", history=root / "history", out=root / "run")
    hcm_monitor.trends(history=root / "history", out=root / "site")
    return root


@pytest.mark.parametrize("name", ["run/report.html", "site/index.html", "site/measurement-14.html"])
def test_a_weak_model_of_many_measurements_has_pages_that_fit_and_no_all_clear(browser, noise, name):
    with opened(browser, noise / name) as page:
        assert len(cells(search(page, "117").locator("table"))) == 14
        assert out_of_sight(page) == []
        assert not page.locator(".verdict.unflagged").count()
        assert "Found with no warning" not in page.inner_text("main")  # there is no spec
