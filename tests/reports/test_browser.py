"""The pages in a real Chromium."""

import numpy as np
import polars as pl
import pytest
from chromium import OUT_OF_SIGHT, cells, opened, search
from report_fixtures import (
    BAD_CLASS,
    BAD_CONTEXT,
    BAD_INPUT,
    BAD_LOT,
    BAD_MEASUREMENT,
    BAD_TOOL,
    backtest,
    night,
    out_of_sight,
)


@pytest.fixture(scope="module")
def pages(browser, tmp_path_factory):
    folder = backtest(tmp_path_factory.getbasetemp())
    report = night(tmp_path_factory.getbasetemp()) / "report.html"
    return {"report": report, "card": folder / "model" / "card.html", "backtest": folder / "report.html"}


@pytest.mark.parametrize("name", ["report", "card", "backtest"])
def test_a_page_loads_offline_hides_no_column_and_keeps_markup_as_text(browser, pages, name):
    with opened(browser, pages[name]) as page:
        assert out_of_sight(page) == []
        assert page.locator("img, body script").count() == 1  # our own script
        assert BAD_MEASUREMENT in page.inner_text("main")


def test_an_unflagged_lot_is_found_from_the_top_with_each_wafers_figures(browser, pages, width):
    wafers = pl.read_parquet(pages["report"].with_name("wafers.parquet")).filter(lot="L00103")
    with opened(browser, pages["report"], width) as page:
        assert page.locator("#search input").bounding_box()["y"] < 400
        answer = search(page, "l00103")
        answer.get_by_role("button", name="bow (µm)").click()
        table = answer.locator(".wafers table")
        wafer, _, predicted, u, interval, measured, _, verdict = zip(*cells(table), strict=True)
        assert list(wafer) == wafers["wafer"].to_list()
        assert set(verdict) == {"unflagged"}
        shown = [[*values, *ends.split(" to ")] for *values, ends in zip(predicted, u, interval, strict=True)]
        expected = wafers.select("pred_bow", "u_bow", "lower_bow", "upper_bow").to_numpy()
        assert np.array(shown, dtype=float) == pytest.approx(expected, abs=0.006)
        assert [value != "–" for value in measured] == wafers["measured_bow"].is_not_null().to_list()
        assert answer.locator("[data-of]:visible h3").inner_text().startswith("Why bow is predicted at")
        assert "no proof" in answer.inner_text()

        answer.get_by_role("button", name="grade").click()
        assert [row[2] for row in cells(table)] == wafers["pred_grade"].to_list()
        assert BAD_CLASS in answer.inner_text()
        assert page.evaluate(OUT_OF_SIGHT) == []


def test_the_search_takes_a_wafer_a_tool_a_piece_of_a_name_and_markup(browser, pages):
    with opened(browser, pages["report"]) as page:
        assert "thickness measured out of spec" in search(page, "L00108/03").locator(".chosen").inner_text()
        assert sorted(search(page, "0011").locator("li a").all_inner_texts()) == [
            "L00110",
            "L00111",
            "L00112",
        ]
        on_tool = search(page, "연마기").locator("li a").all_inner_texts()
        assert f"{BAD_LOT}, on tool {BAD_TOOL}" in on_tool and len(on_tool) == 3
        page.locator("#view").get_by_role("link", name=BAD_LOT).click()
        assert BAD_TOOL in page.inner_text("[data-test=route]")
        assert page.locator("img").count() == 0
        page.go_back()
        page.wait_for_selector(".matches")
        assert page.input_value("#search input") == "연마기"
        assert "Nothing named “<b>x” is here" in search(page, "<b>x").inner_text()


def test_the_search_works_by_keyboard_alone(browser, pages):
    with opened(browser, pages["report"]) as page:
        page.focus("#search input")
        page.keyboard.type("L00108")
        page.wait_for_selector("#view h2")
        page.keyboard.press("Enter")
        assert page.inner_text("#view h2:focus") == "Lot L00108 hold"


def test_a_dot_tells_its_values_to_the_pointer_and_to_the_keyboard(browser, pages, width):
    with opened(browser, pages["report"], width) as page:
        page.click("#line summary")
        plot = page.locator("#line .plot").first
        plot.press("Home")
        page.wait_for_selector(".tip:has-text('lot L00101, wafer 01')")
        first = page.inner_text(".tip")
        spot = page.locator(".spot").bounding_box()
        plot.press("ArrowRight")
        page.wait_for_function("text => document.querySelector('.tip').textContent != text", arg=first)
        page.mouse.move(spot["x"] + spot["width"] / 2, spot["y"] + spot["height"] / 2)
        page.wait_for_selector(".tip:has-text('lot L00101')")
        assert "2026-03-06 00:00" in first and "%" in first
        page.mouse.down()
        page.mouse.up()
        assert page.inner_text("#view h2").startswith("Lot L00101")


def test_markup_in_a_lot_tool_or_column_name_stays_text(browser, pages):
    with opened(browser, pages["report"]) as page:
        assert all(name in page.inner_text("#measure") for name in (BAD_LOT, BAD_INPUT))
        text = search(page, BAD_LOT).inner_text()
        assert all(name in text for name in (BAD_LOT, BAD_TOOL, BAD_INPUT, BAD_CONTEXT))


def test_a_table_sorts_numbers_as_numbers_and_gets_its_order_back(browser, pages):
    with opened(browser, pages["report"]) as page:
        page.evaluate(OUT_OF_SIGHT)
        table = page.locator("[data-test=lots]")
        texts = ["0.1", "under 0.1", "1,200", "0.02", "unknown", "over 0.1"]
        table.evaluate(
            "(table, all) => all.forEach((text, i) => (table.rows[i + 1].cells[7].textContent = text))", texts
        )
        worst_first = cells(table)
        orders = []
        for _ in range(2):
            table.get_by_role("button", name="Expected out of spec").click()
            orders.append([row[7] for row in cells(table) if row in worst_first[: len(texts)]])
        assert orders[0] == ["0.02", "under 0.1", "0.1", "over 0.1", "1,200", "unknown"]
        assert orders[1] == [*orders[0][-2::-1], "unknown"]
        page.get_by_role("button", name="Restore the order").click()
        assert cells(table) == worst_first


def test_a_click_on_a_lot_opens_what_is_wrong_where_to_look_and_its_map(browser, pages):
    with opened(browser, pages["report"]) as page:
        page.locator("#measure").get_by_role("link", name="L00105").click()
        assert "process data unlike the training data, on 25 wafers" in page.inner_text(
            "[data-test=findings]"
        )
        assert "On 25 of 25 wafers, dsp_coolant_setpoint is 16.12 °C" in page.inner_text("[data-test=hints]")
        assert page.locator("[data-test=map]:visible").count() == 1
        assert not page.is_visible("#measure")


def test_the_work_is_readable_with_scripts_off(browser, pages):
    with opened(browser, pages["report"], java_script_enabled=False) as page:
        assert "Hold 1 of 12 lots" in page.inner_text("h1")
        assert "L00108" in page.inner_text("#hold") and "measured out of spec" in page.inner_text("#hold")
        assert page.locator("[data-test=measurement] figure:visible").count() >= 4


def test_print_shows_what_is_folded(browser, pages):
    with opened(browser, pages["report"]) as page:
        page.emulate_media(media="print")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        assert page.locator("[data-test=lots] tbody tr:visible").count() == 12
        assert not page.locator("input:visible").count()
        styles = page.eval_on_selector_all("thead", "all => all.map(each => getComputedStyle(each).display)")
        assert set(styles) == {"table-header-group"}  # which a browser repeats on each sheet
