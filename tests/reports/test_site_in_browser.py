"""The site in a real Chromium, from a copy in another folder, as on a shared drive."""

import time

import numpy as np
import polars as pl
import pytest
from chromium import OUT_OF_SIGHT, cells, opened, search, tab_to
from report_fixtures import BAD_CONTEXT, BAD_LOT, BAD_MEASUREMENT, BAD_TOOL, MARKUP, out_of_sight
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
            assert page.locator("img, body script").count() == 2
            assert BAD_TOOL in page.inner_text("main")
            links = page.eval_on_selector_all("a", "all => all.map(each => each.getAttribute('href'))")
            assert all((site / link.partition("#")[0]).exists() for link in links)


def test_the_first_page_has_the_work_the_incident_the_escape_and_each_night(browser, site, width):
    with opened(browser, site / "index.html", width) as page:
        verdict = page.inner_text(".verdict")
        assert page.inner_text("h1").startswith("16 lots on hold")
        assert f"tool {BAD_TOOL}: thickness is low" in page.inner_text("[data-test=news]")
        assert page.locator("#hold").bounding_box()["y"] < 800
        assert "L00123" in page.inner_text("[data-test=escaped]")
        assert cells(page.locator("[data-test=by-month]"))[0][:3] == ["2026-03", "100", "2,500"]
        assert "1 outlier left out" in page.inner_text("[data-test=errors]")
        assert not page.is_visible("#stale")
        nights = cells(page.locator("[data-test=nights]"))
        assert [row[0] for row in nights[-2:]] == ["2026-03-07", "2026-03-06 no report"]
        tab_to(page, "Nights", most=6)
        tab_to(page, "2026-03-10", most=8)
        page.wait_for_url("**/000005.html")
        assert page.inner_text(".verdict") == verdict


def test_a_lot_of_any_night_is_found_with_its_late_result(browser, site, width):
    with opened(browser, site / "measurement-2.html", width) as page:
        answer = search(page, "L00123/5")
        assert answer.locator("[aria-pressed=true]").inner_text().startswith(BAD_MEASUREMENT)
        assert cells(answer.locator(".wafers table"))[0][5:] == [
            "31.0",
            "100%, as measured",
            f"{BAD_MEASUREMENT} measured out of spec; {BAD_MEASUREMENT} measured far from its prediction",
        ]
        assert "from “unflagged” to" in answer.locator("[data-test=events]").inner_text()
        assert answer.locator("[data-run]").first.get_attribute("href") == "nights/000002.html#lot=L00123"
        assert len(cells(search(page, BAD_LOT).locator(".wafers table"))) == 25
        assert page.evaluate(OUT_OF_SIGHT) == []
        search(page, "DSP-1").get_by_role("link", name="tool DSP-1: chart of thickness").click()
        assert "tool DSP-1" in page.inner_text(":target")


def test_an_incident_opens_with_its_chart_its_shape_and_its_lots(browser, site, width):
    with opened(browser, site / "index.html", width) as page:
        tab_to(page, "thickness is low")
        page.wait_for_selector("#view h2:focus")
        assert "usual" in page.inner_text("[data-test=incident-text]")
        assert (
            page.locator("#view .chart").count() >= 1 and page.locator("#view [data-test=map]").count() == 1
        )
        assert page.evaluate(OUT_OF_SIGHT) == []
        page.locator("[data-test=incident-lots] a").first.click()
        page.wait_for_selector("#view h2 .action.hold")


def test_a_long_table_says_that_it_has_more_and_its_filter_finds_them(browser, site, width):
    with opened(browser, site / "log.html", width) as page:
        rows = page.locator("[data-test=decisions] tbody tr:visible")
        assert rows.count() == 12
        page.fill("#decisions input", "l00123")
        assert [text for text in rows.all_inner_texts() if "L00123" not in text] == []
        assert f"{rows.count()} of the " in page.inner_text("#decisions .filter") and rows.count() > 0
        page.fill("#decisions input", "")
        promised = int(page.inner_text("#decisions .more").split()[2])
        page.click("#decisions .more")
        assert rows.count() == promised > 15


def test_a_control_chart_has_its_lots_limits_and_events(browser, site):
    with opened(browser, site / "measurement-1.html") as page:

        def legend(title):
            return page.locator("figure.chart", has_text=title).first.locator(".legend").text_content()

        for words in ("predicted lot", "measured lot", "control limits", "spec", "new model"):
            assert words in legend("tool DSP-1")
        assert "maintenance" in legend("tool DSP-1") and "wafers changed" not in legend("tool DSP-1")
        assert "maintenance" not in legend(BAD_TOOL) and "wafers changed" in legend(BAD_TOOL)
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
        assert search(page, "117").locator(".tabs button").count() == 14
        page.go_back()
        assert out_of_sight(page) == []
        assert not page.locator(".verdict.unflagged").count()
        assert "with no warning" not in page.inner_text("main")  # there is no spec
