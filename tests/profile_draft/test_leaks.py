"""Leaks are found by their numbers, and honest inputs stay however strong. All the data are made up."""

import numpy as np
import polars as pl
import pytest

from hcm_monitor import init

WAFERS = 80
RNG = np.random.default_rng(0)
SITES = RNG.normal(600, 2, size=(WAFERS, 1)) + RNG.normal(0, 0.4, size=(WAFERS, 7))
HIGHEST = SITES.max(axis=1)
LOWEST = SITES.min(axis=1)
MEAN = SITES.mean(axis=1)
SPAN = HIGHEST - LOWEST
GAUGE = {"g_a": HIGHEST, "g_b": LOWEST, "g_c": MEAN, "g_d": SITES.std(axis=1, ddof=1)}
MINUTES = RNG.normal(30, 2, WAFERS).round(1)
INCOMING = RNG.normal(620, 2, WAFERS).round(2)
REMOVED = (0.6 * MINUTES + RNG.normal(0, 0.5, WAFERS)).round(2)
NOISE = RNG.normal(0, 0.1, WAFERS)
ACROSS, ALONG = RNG.normal(1, 3, size=(2, WAFERS)).round(2)
NOMINAL = 100.0 * (np.arange(WAFERS) % 3)


def draft(result, columns, decimals=2, **labels):
    rows = {name: values.round(2) for name, values in columns.items()} | labels
    rows["pressure"] = np.random.default_rng(1).normal(9, 1, WAFERS).round(2)
    return init(pl.DataFrame(rows | {"result_um": result.round(decimals)}), "result_um")


@pytest.mark.parametrize(
    ("result", "columns"),
    [
        pytest.param(SPAN, GAUGE, id="range"),
        pytest.param(50 * SPAN / MEAN, GAUGE, id="non-uniformity"),
        pytest.param(100 * SPAN / (HIGHEST + LOWEST), {"g_a": HIGHEST, "g_b": LOWEST}, id="of two extremes"),
        pytest.param(MEAN, {"g_a": HIGHEST, "g_b": LOWEST}, id="between its extremes"),
        pytest.param(SPAN, dict(zip("abcdefg", SITES.T, strict=True)), id="range of sites"),
        pytest.param(np.exp(10 * NOISE), {"logarithm": 1000 * NOISE}, id="another scale"),
        pytest.param(GAUGE["g_d"], {"result_um_max": HIGHEST}, id="by name"),
        pytest.param(np.hypot(ACROSS, ALONG), {"across": ACROSS, "along": ALONG}, id="length"),
        pytest.param(np.maximum(ACROSS, ALONG), {"across": ACROSS, "along": ALONG}, id="the worse of two"),
        pytest.param(abs(ACROSS) + abs(ALONG), {"across": ACROSS, "along": ALONG}, id="sum of two sizes"),
        pytest.param(abs(SITES[:, 0] - SITES[:, 1]), {"g_a": SITES[:, 0], "g_b": SITES[:, 1]}, id="taper"),
        pytest.param(np.abs(ACROSS), {"signed": ACROSS}, id="size of a column"),
        pytest.param(ACROSS, {"unsigned": np.abs(ACROSS)}, id="its own size"),
    ],
)
def test_what_gives_the_result_away_is_no_input_whatever_it_is_called(result, columns):
    drafted = draft(result, columns, decimals=4)
    assert drafted.inputs == ["pressure"]
    assert all(name in drafted.text for name in columns) or "g_*" in drafted.text


def test_a_formula_is_found_among_more_columns_than_wafers_despite_gaps_and_a_typing_error():
    sensors = {f"s{number}": RNG.normal(number, 1, WAFERS) for number in range(100)}
    mistyped = np.where(np.arange(WAFERS) == 5, 140, SPAN)
    with_gaps = np.where(np.arange(WAFERS) % 9 == 0, np.nan, HIGHEST)
    drafted = draft(mistyped, sensors | {"high": with_gaps, "low": LOWEST})
    assert drafted.left_out == dict.fromkeys(
        ["high", "low"], "leaks the target: together they give result_um"
    )
    assert len(drafted.inputs) == 101


@pytest.mark.parametrize("result", [INCOMING - REMOVED, REMOVED / MINUTES])
def test_the_known_terms_of_a_formula_stay(result):
    drafted = draft(result, {"incoming": INCOMING, "polish_time": MINUTES, "delta": REMOVED}, decimals=4)
    assert drafted.inputs == ["incoming", "polish_time", "pressure"]
    assert drafted.left_out["delta"].startswith("leaks the target: with ")


@pytest.mark.parametrize(
    ("before", "minutes"),
    [(INCOMING, MINUTES), (INCOMING + NOMINAL, MINUTES), (INCOMING, MINUTES.round())],
    ids=["one product", "several products", "whole minutes"],
)
def test_honest_inputs_stay_though_they_explain_nearly_everything(before, minutes):
    drafted = draft(before - minutes + NOISE, {"x1": before, "x2": minutes})
    assert drafted.inputs == ["x1", "x2", "pressure"]


@pytest.mark.parametrize(
    ("name", "before", "decimals"), [("x1", INCOMING + NOMINAL, 2), ("incoming", INCOMING, 0)]
)
def test_an_incoming_thickness_stays_though_it_alone_follows_the_result(name, before, decimals):
    assert draft(before - 20 + NOISE, {name: before}, decimals).inputs == [name, "pressure"]


def test_a_process_time_stays_an_input_beside_a_date_and_a_result_that_follows_it():
    seconds = RNG.choice([120.0, 130, 145], WAFERS)
    dates = [f"2026-03-{1 + row // 10:02}" for row in range(WAFERS)]
    drafted = draft(seconds / 2 + NOISE, {}, Date=dates, Time=seconds)
    assert (drafted.columns["time"], drafted.inputs) == ("Date", ["Time", "pressure"])


def test_a_range_is_found_on_few_wafers():
    rows = pl.DataFrame({"high": HIGHEST, "low": LOWEST, "force": NOISE, "span": SPAN}).head(12)
    assert init(rows.select(pl.all().round(2)), "span").inputs == ["force"]


def test_the_deviation_from_a_products_nominal_is_a_leak_and_the_product_is_not():
    drafted = draft(NOMINAL + ACROSS, {"off": ACROSS}, Sorte=[f"S{nominal:.0f}" for nominal in NOMINAL])
    assert (drafted.inputs, drafted.columns["context"]) == (["pressure"], ["Sorte"])


def test_a_grade_of_the_result_is_no_context():
    drafted = draft(ACROSS, {}, Klasse=np.array(["low", "fair", "high"])[np.digitize(ACROSS, [-1, 3])])
    assert "context" not in drafted.columns and "grades result_um" in drafted.left_out["Klasse"]


def test_a_verdict_does_not_get_the_number_that_it_was_read_from_but_keeps_a_telling_sensor():
    is_bad = np.abs(ACROSS) > 4
    drafted = draft(is_bad * 1.0, {"across": ACROSS, "current": is_bad + NOISE})
    assert drafted.inputs == ["current", "pressure"]
