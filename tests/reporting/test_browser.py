"""The pages in a real Chromium."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from report_fixtures import BAD_CONTEXT, BAD_INPUT, BAD_LOT, BAD_MEASUREMENT, BAD_TOOL, backtest, night

sync_api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        names = ("chromium", "chromium-browser", "google-chrome")
        path = next(filter(None, map(shutil.which, names)), playwright.chromium.executable_path)
        if not Path(path).is_file():
            pytest.skip("there is no Chromium on PATH, and playwright has not installed its own")
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def pages(browser, tmp_path_factory):
    folder = backtest(tmp_path_factory.getbasetemp())
    report = night(tmp_path_factory.getbasetemp()) / "report.html"
    return {"report": report, "card": folder / "model" / "card.html", "backtest": folder / "report.html"}


@contextmanager
def opened(browser, path, **options):
    """Fails on any request but that for the page, and on any console message, error or dialog."""
    page, trouble = browser.new_page(**options), []
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, trouble.append)
    page.goto(path.as_uri())
    yield page
    page.close()
    assert not trouble


@pytest.mark.parametrize("name", ["report", "card", "backtest"])
def test_a_page_loads_offline_fits_a_phone_and_keeps_markup_as_text(browser, pages, name):
    with opened(browser, pages[name], viewport={"width": 375, "height": 700}) as page:
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.locator("img, body script").count() == 1  # our own script
        assert BAD_MEASUREMENT in page.inner_text("main")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert page.locator("h1").bounding_box()["y"] < 200


def test_markup_in_a_lot_tool_or_column_name_stays_text(browser, pages):
    with opened(browser, pages["report"]) as page:
        text = page.inner_text("[data-test=flagged]")
        assert all(name in text for name in (BAD_LOT, BAD_TOOL, BAD_INPUT, BAD_CONTEXT))


def test_a_table_sorts_numbers_as_numbers(browser, pages):
    with opened(browser, pages["report"]) as page:
        table = page.locator("[data-test=flagged]")
        orders = []
        for _ in range(2):
            table.get_by_role("button", name="Wafers flagged").click()
            orders.append(
                [int(text.split()[0]) for text in table.locator("td.n:not(.expected)").all_inner_texts()]
            )
        assert orders[0] == sorted(orders[0]) == orders[1][::-1] != orders[1]


def test_a_table_filters_and_says_how_much_it_hides(browser, pages):
    with opened(browser, pages["report"]) as page:
        rows = page.locator("[data-test=flagged] tbody tr:visible")
        before = rows.count()
        page.fill("#flagged input", "l00105")
        assert [text.split()[0] for text in rows.all_inner_texts()] == ["L00105"]
        assert f"1 of the {before} rows" in page.inner_text("#flagged .filter")
        page.fill("#flagged input", "")
        assert rows.count() == before


def test_a_click_on_a_lot_opens_its_slots_hints_and_maps(browser, pages):
    with opened(browser, pages["report"]) as page:
        lot = page.locator("[data-test=lot]", has_text="L00105")
        assert not lot.locator("[data-test=strip]").is_visible()
        page.locator("[data-test=flagged]").get_by_role("link", name="L00105").click()
        assert lot.locator("[data-test=strip] .flagged:visible").count() == 25
        assert "dsp_coolant_setpoint" in lot.locator("[data-test=hints]").inner_text()
        assert lot.locator("[data-test=map]:visible").count() == 3


def test_everything_is_readable_with_scripts_off(browser, pages):
    with opened(browser, pages["report"], java_script_enabled=False) as page:
        assert "Hold 1 of 12 lots" in page.inner_text("h1")
        assert page.locator("[data-test=measurement] figure:visible").count() >= 8
        lot = page.locator("[data-test=lot]", has_text="L00105")
        lot.locator("summary").click()
        assert lot.locator("[data-test=strip]").is_visible()


def test_print_shows_the_folded_lots(browser, pages):
    with opened(browser, pages["report"]) as page:
        page.emulate_media(media="print")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        assert (
            page.locator("[data-test=strip]:visible").count() == page.locator("[data-test=lot]").count() > 1
        )
        assert not page.locator("input:visible").count()
