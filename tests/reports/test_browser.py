"""The pages in a real Chromium."""

import re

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
        wafer, predicted, interval, measured, _, verdict = zip(*cells(answer.locator("table")), strict=True)
        assert list(wafer) == wafers["wafer"].to_list()
        assert set(verdict) == {"unflagged"}
        shown = [[value, *ends.split(" to ")] for value, ends in zip(predicted, interval, strict=True)]
        expected = wafers.select("pred_bow", "lower_bow", "upper_bow").to_numpy()
        assert np.array(shown, dtype=float) == pytest.approx(expected, abs=0.006)
        assert [value != "–" for value in measured] == wafers["measured_bow"].is_not_null().to_list()

        answer.get_by_role("button", name="grade").click()
        assert [row[1] for row in cells(answer.locator("table"))] == wafers["pred_grade"].to_list()
        assert BAD_CLASS in answer.inner_text()
        assert page.evaluate(OUT_OF_SIGHT) == []


def test_the_search_takes_a_wafer_a_piece_of_a_name_and_markup(browser, pages):
    with opened(browser, pages["report"]) as page:
        assert "Wafer 03: thickness measured out of spec" in search(page, "L00108/03").inner_text()
        assert set(search(page, "0011").get_by_role("button").all_inner_texts()) == {
            "L00110",
            "L00111",
            "L00112",
        }
        assert BAD_TOOL in search(page, BAD_LOT).inner_text()
        assert "No lot or wafer “<b>x” is here" in search(page, "<b>x").inner_text()


def test_a_dot_tells_its_values_to_the_pointer_and_to_the_keyboard(browser, pages, width):
    with opened(browser, pages["report"], width) as page:
        plot = page.locator("#line .plot").first
        plot.press("Home")
        page.wait_for_selector(".tip:has-text('lot L00101, wafer 01')")
        first = page.inner_text(".tip")
        spot = page.locator(".spot").bounding_box()
        plot.press("ArrowRight")
        page.wait_for_function("text => document.querySelector('.tip').textContent != text", arg=first)
        page.mouse.move(spot["x"] + spot["width"] / 2, spot["y"] + spot["height"] / 2)
        page.wait_for_selector(".tip:has-text('lot L00101')")
        assert "2026-03-06 00:00" in first and first.endswith("%")


def test_markup_in_a_lot_tool_or_column_name_stays_text(browser, pages):
    with opened(browser, pages["report"]) as page:
        text = page.inner_text("[data-test=flagged]")
        assert all(name in text for name in (BAD_LOT, BAD_TOOL, BAD_INPUT, BAD_CONTEXT))


def test_a_table_sorts_numbers_as_numbers_says_so_and_gets_its_order_back(browser, pages):
    with opened(browser, pages["report"]) as page:
        table = page.locator("[data-test=flagged]")
        worst_first = cells(table)
        orders = []
        for _ in range(2):
            table.get_by_role("button", name="Wafers flagged").click()
            orders.append([int(row[4].split()[0]) for row in cells(table)])
        assert orders[0] == sorted(orders[0]) == orders[1][::-1] != orders[1]
        assert page.inner_text("#flagged h2").endswith("sorted by “Wafers flagged”")
        page.locator("#flagged").get_by_role("button", name="Restore the order").click()
        assert cells(table) == worst_first
        assert page.inner_text("#flagged h2").endswith("worst first")


def test_a_filter_for_flagged_lots_leaves_out_the_unflagged(browser, pages):
    with opened(browser, pages["report"]) as page:
        page.evaluate(OUT_OF_SIGHT)
        table = page.locator("[data-test=lots]")
        table.locator("xpath=../preceding-sibling::p[@class='filter'][1]/input").fill("flagged")
        assert table.locator("tbody tr:visible").count() == 3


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
        assert lot.locator("[data-test=map]:visible").count() == 1
        advice = page.locator("[data-test=flagged] tr", has_text="L00105").inner_text()
        first = re.search(r"Measure wafers (\d+)", advice)[1]
        assert set(re.findall(r"[Ww]afer (\d+)", lot.inner_text())) == {first}


def test_everything_is_readable_with_scripts_off(browser, pages):
    with opened(browser, pages["report"], java_script_enabled=False) as page:
        assert "Hold 1 of 12 lots" in page.inner_text("h1")
        assert (
            page.locator("[data-test=measurement] figure:visible").count() == 5
        )  # one each, and the classes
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
        styles = page.eval_on_selector_all("thead", "all => all.map(each => getComputedStyle(each).display)")
        assert set(styles) == {"table-header-group"}  # which a browser repeats on each sheet
