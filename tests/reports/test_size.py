"""A page stays small, and says what it leaves out, however large the run."""

import re
import subprocess
import sys

import polars as pl
import pytest
from page_text import catalogue_in, text_of, views_in
from report_big_runs import repeated
from report_fixtures import BAD_INPUT, logs, night, quiet, score

import hcm_monitor


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    hot = logs(200, 100, measured=1).with_columns(pl.col(BAD_INPUT) + 9)
    return {
        "all": score(tmp_path_factory.getbasetemp(), hot, capacity=1000),
        "none": quiet(tmp_path_factory.getbasetemp()),
    }


def test_five_thousand_flagged_wafers_are_all_in_a_page_of_under_one_and_a_half_megabytes(runs):
    assert (runs["all"] / "report.html").stat().st_size < 1.5e6
    text = text_of(runs["all"] / "report.html")
    assert (
        sum(len(view["wafer"]) for (view,) in views_in(runs["all"] / "report.html")["lots"].values()) == 5000
    )
    assert text.startswith("Review 200 of 200 lots")
    assert "These are the first 100 of these lots. All are in flagged_lots.csv." in text


@pytest.mark.parametrize("flagged", ["all", "none"])
def test_the_page_stops_growing_with_the_run(runs, tmp_path, flagged):
    page = hcm_monitor.report(repeated(runs[flagged], tmp_path / "run", 50_000))
    assert page.stat().st_size < 1.5e6
    assert "sampled separately" in text_of(page)
    assert re.search(
        r"too large for one page.*Every wafer is in wafers\.csv", catalogue_in(page)["elsewhere"]
    )


def test_one_huge_lot_shows_its_worst_wafers_and_says_so(runs, tmp_path):
    page = hcm_monitor.report(repeated(runs["all"], tmp_path / "run", 10_000, one_lot=True))
    assert page.stat().st_size < 1.5e6
    assert "This report lacks its other wafers. See wafers.csv" in text_of(page)


def test_a_report_needs_neither_torch_nor_a_home(tmp_path_factory, tmp_path):
    code = (
        "import sys, hcm_monitor; hcm_monitor.report(sys.argv[1], out=sys.argv[2]);"
        "assert not {'torch', 'matplotlib'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", code, night(tmp_path_factory.getbasetemp()), tmp_path / "page.html"]
    subprocess.run(command, check=True, env={"HOME": str(tmp_path / "absent")})
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]
