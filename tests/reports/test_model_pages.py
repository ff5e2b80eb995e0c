"""What the pages say of the model and of the tools, on a line whose law is known."""

import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from chromium import OUT_OF_SIGHT, cells, opened
from page_text import text_of
from report_fixtures import BAD_TOOL

import hcm_monitor
from hcm_monitor.sample.line import simulate

SITES = {"centre": [0, 0], "left": [-140, 0], "right": [140, 0]}
PROFILE = {
    "columns": {"lot": "lot", "wafer": "wafer", "time": "time", "context": ["tool"], "gauge": "gauge"},
    "inputs": ["force", "wear"],
    "measurements": {"thk": {"columns": list(SITES), "sites": SITES, "spec": {"lower": -4, "upper": 6}}},
    "training": {"steps": 200, "width": 32},
}
LOT = pl.col("lot").cast(pl.Int64)


def lots(first, count):
    """Six lots of five wafers a day. T1 is thin. The noise grows with wear, on T3 and on the right."""
    random = np.random.default_rng(first)
    number = np.arange(5 * first, 5 * (first + count))
    lot = number // 5
    force, wear = random.uniform(-1, 1, size=(2, len(lot)))
    noise = 0.05 * np.exp(wear / 2) * np.where(lot % 3 == 2, 3, 1)
    errors = noise[:, None] * random.normal(0, [1, 1, 2], (len(lot), 3))
    thickness = (force - (lot % 3 == 0))[:, None] + errors
    return pl.DataFrame(thickness, list(SITES)).with_columns(
        lot=pl.Series(lot).cast(pl.String),
        wafer=number % 5,
        time=datetime(2026, 5, 1) + pl.Series(number) * timedelta(minutes=48),
        tool=pl.Series([f"T{each % 3 + 1}" for each in lot]),
        gauge=pl.Series([f"G{each % 2 + 1}" for each in lot]),
        force=force,
        wear=wear,
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("known law") / "model"
    hcm_monitor.train(lots(0, 120), profile=PROFILE, model=folder)
    return folder


def report_of(fab, night):
    fab.put(f"logs/{night['lot'][0]}", night)
    return text_of(fab.score(report=True).report)


def test_u_is_checked_on_the_nights_results_or_else_on_recent_ones(fab):
    first = report_of(fab, lots(120, 4))
    assert "It takes more results to tell whether u works" in first
    assert "From 20 measured wafers in 4 lots" in first
    for night, results in (
        (lots(124, 70), "350 measured wafers in 70"),
        (lots(194, 2), "380 measured wafers in 76"),
    ):
        text = report_of(fab, night)
        assert "u works: " in text and f"From {results} lots" in text
        low, high = re.search(r"goes from (\S+) at low u to (\S+) at high u", text).groups()
        assert float(high) > 3 * float(low)


def test_errors_that_no_longer_follow_u_are_told_though_they_did_in_training(fab):
    night = lots(120, 300)
    errors = 0.3 * np.random.default_rng(0).normal(size=(3, night.height))
    truth = pl.col("force") - (pl.col("tool") == "T1")
    night = night.with_columns(**{site: truth + error for site, error in zip(SITES, errors, strict=True)})
    assert "u does not tell large errors from small ones here" in report_of(fab, night)


def test_the_card_says_what_was_learned_and_where_the_model_does_worst(browser, model, width):
    with opened(browser, model / "card.html", width) as page:
        assert cells(page.locator("[data-test=learned]")) == [
            [f"tool T{n}", "200", "200", "40"] for n in "123"
        ]
        marked = dict(text.split(": ") for text in page.locator("[data-test=quality] .low").all_inner_texts())
        assert float(marked["tool T3"]) == pytest.approx(0.23, rel=0.15)
        assert "site right" in page.inner_text("[data-test=quality]")
        assert page.evaluate(OUT_OF_SIGHT) == []


def test_the_site_points_to_the_tool_with_a_new_edge_fault_and_not_to_a_thin_one_or_a_gauge(browser, fab):
    is_worn = (pl.col("tool") == "T2") & (LOT >= 276)  # the last two weeks, of six
    is_misread = (pl.col("gauge") == "G2") & LOT.is_between(170, 210)
    weeks = lots(120, 240).with_columns(pl.col("left", "right") - 0.9 * is_worn)
    weeks = weeks.with_columns(pl.col(list(SITES)) + 0.6 * is_misread)
    for night in weeks.iter_slices(300):
        fab.put(f"logs/{night['lot'][0]}", night)
        fab.score()
    site = hcm_monitor.trends(history=fab.root / "history", out=fab.root / "site").index
    with opened(browser, site.with_name("measurement-1.html"), 390) as page:
        for tool, shape in {"T1": [0, 0, 0], "T2": [0.6, -0.3, -0.3], "T3": [0, 0, 0]}.items():
            labels = page.locator("[data-test=map]", has_text=tool).locator("text").all_text_contents()
            assert list(map(float, labels)) == pytest.approx(shape, abs=0.06)
            legend = page.locator(".chart", has_text=f"tool {tool}").locator(".legend").inner_text()
            assert ("the wafers changed" in legend) == (tool == "T2")
            assert "read on a faulty gauge" in legend and "a gauge read wrong" not in legend
        assert "a gauge read wrong" in page.locator(".legend").first.inner_text()
        page.goto(site.as_uri())
        worst = page.locator("[data-test=capability] tr", has_text="the worst place")
        worst.get_by_role("link", name="tool T1").click()
        assert page.locator(":target h4").inner_text() == "tool T1: thk"


def test_the_comparison_fits_and_has_the_figures_of_its_file(browser, tmp_path):
    models = [Path(__file__).parents[1] / "weeks/models" / name for name in ("first", "second")]
    logs = simulate(12, first_lot=2000, measured=0.3).logs
    logs = logs.with_columns(pl.col("tool").replace("DSP-2", BAD_TOOL))
    result = hcm_monitor.compare(logs, model=models, out=tmp_path / "out")
    error = result.comparison.overall.measurements["thickness"].error
    for width in (1280, 390):
        with opened(browser, result.report, width) as page:
            row = cells(page.locator("[data-test=overall]"))[0]
            assert row[:3] == ["thickness: error", f"{error.first:.3g} µm", f"{error.second:.3g} µm"]
            assert page.evaluate(OUT_OF_SIGHT) == []
            assert BAD_TOOL in page.inner_text("main")
