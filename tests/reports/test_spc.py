"""Control charts and Cpk of simulated lots whose true spread is known, through `score` and `trends`."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from page_text import text_of

import hcm_monitor

SITES = ["centre", "middle", "edge"]
ROLL_OFF = np.array([0, 0, -0.6])
PROFILE = {
    "columns": {"lot": "lot", "wafer": "wafer", "time": "time", "context": ["chamber"]},
    "inputs": ["force"],
    "measurements": {
        "thickness": {"columns": SITES, "spec": {"lower": 773.9, "upper": 776}},
        "ttv": {"range_of": "thickness"},
        "warp": {"columns": ["warp"], "minimum": 0},
    },
    "training": {"steps": 20, "width": 16},
}


def lots_with(sizes, between=0.0, within=0.1, first=0, seed=0):
    """A lot starts every hour, and its wafers take turns in four chambers."""
    random = np.random.default_rng(seed)
    lot = np.repeat(np.arange(len(sizes)), sizes)
    slot = np.concatenate([np.arange(size) for size in sizes])
    of_lot = between * random.normal(size=(len(sizes), 1))
    thickness = 775 + ROLL_OFF + of_lot[lot] + within * random.normal(size=(len(lot), 3))
    return pl.DataFrame(thickness, SITES).with_columns(
        lot=pl.Series(first + lot).cast(pl.String),
        wafer=slot,
        time=datetime(2026, 5, 1) + pl.Series(60 * (first + lot) + slot) * timedelta(minutes=1),
        chamber=pl.Series(np.array(list("ABCD"))[slot % 4]),
        force=random.normal(size=len(lot)),
        warp=random.exponential(size=len(lot)),
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spc") / "model"
    hcm_monitor.train(lots_with([4] * 40, between=0.1, first=-40, seed=1), profile=PROFILE, model=folder)
    return folder


def whole_line(fab, *nights):
    for number, night in enumerate(nights):
        fab.put(f"logs/{number}", night)
        fab.score()
    result = hcm_monitor.trends(history=fab.root / "history", out=fab.root / "site", weeks=20)
    return {row.measurement: row for row in result.capability if row.where == "whole line"}


def share_beyond(row, lots):
    return np.isin(lots, np.array(row.limits.beyond, dtype=int)).mean()


def test_a_lot_in_four_chambers_and_two_nights_is_one_dot(fab):
    logs = lots_with([4] * 25, between=0.3, within=0.03)
    row = whole_line(fab, logs.filter(pl.col("wafer") < 2), logs.filter(pl.col("wafer") >= 2))["thickness"]
    means = logs.select(SITES).to_numpy().reshape(25, -1).mean(axis=1)
    reach = 3 * np.abs(np.diff(means)).mean() / 1.128
    by_hand = (means.mean() - reach, means.mean() + reach)
    assert (row.limits.lower, row.limits.upper) == pytest.approx(by_hand, abs=1e-4)
    assert (row.measured.lots, row.limits.wafers, row.limits.beyond) == (25, 4, [])
    edge = logs["edge"].to_numpy().reshape(25, 4)
    short_term = np.hypot(np.abs(np.diff(edge.mean(axis=1))).mean() / 1.128, edge.var(axis=1).mean() ** 0.5)
    assert row.measured.capability.cpk == pytest.approx((edge.mean() - 773.9) / (3 * short_term), rel=0.03)


def test_two_lots_with_one_id_are_two_dots(fab):
    later = lots_with([2] * 5, seed=2).with_columns(pl.col("time") + timedelta(days=100))
    assert whole_line(fab, lots_with([2] * 5), later)["thickness"].measured.lots == 10


@pytest.mark.parametrize("choices", [[1], [3], [25], [1, 3, 25]], ids=str)
def test_under_one_percent_of_healthy_lots_cross_the_limits_and_a_shifted_one_does(fab, choices):
    sizes = np.tile(choices, 600)
    last = len(sizes) - 1
    # Limits rest on results alone. With no input there is nothing to predict, which is most of the work.
    logs = lots_with(sizes, between=0.02).with_columns(pl.col("force") * None)
    rows = whole_line(fab, logs.with_columns(pl.col(SITES) + 0.4 * (pl.col("lot") == str(last))))
    for row in rows.values():
        assert row.measured.lots == len(sizes)
        for size in choices:
            assert share_beyond(row, np.flatnonzero(sizes[:last] == size)) < 0.01
    assert str(last) in rows["thickness"].limits.beyond


def test_a_lot_that_is_measured_at_the_centre_only_does_not_read_thick(fab):
    logs = lots_with([3] * 200, between=0.02)
    is_whole = pl.col("lot").cast(pl.Int64) % 10 > 0
    row = whole_line(fab, logs.with_columns(pl.when(is_whole).then(pl.col("middle", "edge"))))["thickness"]
    assert row.limits.upper < 775  # which is what the centre reads
    assert share_beyond(row, np.arange(0, 200, 10)) == 0


def test_a_steady_roll_off_is_not_noise_and_the_pages_name_the_kind_of_cpk(fab):
    whole_line(fab, lots_with([5] * 100))
    table = pl.read_csv(fab.root / "site/capability.csv")
    line = table.filter(measurement="thickness", where="whole line").row(0, named=True)
    assert (line["cpk_kind"], line["cpk_site"]) == ("between/within, worst site", "edge")
    assert (line["cpk"], line["ppk"]) == pytest.approx((0.5 / 0.3, 0.5 / 0.3), rel=0.1)
    assert line["cpk"] == pytest.approx((line["cpk_site_mean"] - 773.9) / 3 / line["short_term_sd"], rel=1e-3)
    text = text_of(fab.root / "site/index.html")
    assert "between/within Cpk" in text and "worst site edge" in text
    assert f"{line['cpk_lower']:.2f} to {line['cpk_upper']:.2f}" in text


def test_many_wafers_of_few_lots_give_no_index(fab):
    found = whole_line(fab, lots_with([25] * 7))["thickness"].measured.capability
    assert (found.cpk, found.ppk, found.mean) == (None, None, pytest.approx(774.8, abs=0.02))


def test_no_control_limit_is_below_a_measurements_minimum(fab):
    flat = lots_with([1] * 30).with_columns(pl.col("edge") + 0.6)
    rows = whole_line(fab, flat)
    for name in ("ttv", "warp"):
        assert rows[name].limits.centre < 3 * rows[name].measured.capability.short_term_sd
        assert rows[name].limits.lower == 0
