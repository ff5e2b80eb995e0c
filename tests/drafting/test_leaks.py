"""Leaks are found by their numbers, and honest inputs stay however strong. All the data are made up."""

import numpy as np
import polars as pl
import pytest

from hcm_monitor.api.onboarding import init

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


def draft(result, columns, decimals=2):
    rows = {name: values.round(2) for name, values in columns.items()}
    rows["pressure"] = np.random.default_rng(1).normal(9, 1, WAFERS).round(2)
    return init(pl.DataFrame(rows | {"result_um": result.round(decimals)}), "result_um")


@pytest.mark.parametrize(
    ("result", "columns"),
    [
        pytest.param(SPAN, GAUGE, id="range"),
        pytest.param(50 * SPAN / MEAN, GAUGE, id="non-uniformity"),
        pytest.param(MEAN, {"g_a": HIGHEST, "g_b": LOWEST}, id="between its extremes"),
        pytest.param(SPAN, dict(zip("abcdefg", SITES.T, strict=True)), id="range of sites"),
        pytest.param(np.exp(10 * NOISE), {"logarithm": 1000 * NOISE}, id="another scale"),
        pytest.param(GAUGE["g_d"], {"result_um_max": HIGHEST}, id="by name"),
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
    [(INCOMING, MINUTES), (INCOMING + 100 * (np.arange(WAFERS) % 3), MINUTES), (INCOMING, MINUTES.round())],
    ids=["one product", "several products", "whole minutes"],
)
def test_honest_inputs_stay_though_they_explain_nearly_everything(before, minutes):
    drafted = draft(before - minutes + NOISE, {"x1": before, "x2": minutes})
    assert drafted.inputs == ["x1", "x2", "pressure"]
