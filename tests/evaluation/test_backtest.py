"""The backtest's answer, and whether its own table bears it out."""

import json

import numpy as np
import polars as pl
import pytest
from lines import run

import hcm_monitor
from hcm_monitor.backtesting.escapes import guard_bands
from hcm_monitor.profile.loading import load_profile


def line(lot_noise, lots=120, slots=10):
    """120 wafers a day."""
    rng = np.random.default_rng(0)
    number = np.arange(slots * lots)
    x = rng.normal(size=len(number))
    y = x + lot_noise * rng.normal(size=lots)[number // slots] + 0.1 * rng.normal(size=len(number))
    time = np.datetime64("2026-01-01", "us") + number * np.timedelta64(12, "m")
    return pl.DataFrame({"lot": number // slots, "wafer": number % slots, "time": time, "x": x, "y": y})


def profile(spec):
    return {
        "columns": {"lot": "lot", "wafer": "wafer", "time": "time"},
        "inputs": ["x"],
        "measurements": {"y": {"columns": ["y"], "spec": spec}},
        "training": {"steps": 150},
    }


def command(logs, spec, folder, *options):
    logs.write_parquet(folder / "logs.parquet")
    (folder / "p.yaml").write_text(json.dumps(profile(spec)))
    result = run(
        "backtest", folder / "logs.parquet", "--profile", folder / "p.yaml", "--out", folder / "b", *options
    )
    return " ".join(result.stdout.split()), json.loads((folder / "b/backtest.json").read_bytes())


def rows_of(summary):
    return {row["plan"]: row for row in summary["escapes"]["rows"]}


def test_the_headline_is_the_share_for_the_target_and_the_rows_are_comparable(tmp_path):
    logs = line(lot_noise=0)
    said, summary = command(logs, {"upper": 1.5}, tmp_path, "--escapes", "1%", "--measure-share", 0.02)
    escapes, rows = summary["escapes"], rows_of(summary)
    assert escapes["bad_wafers"] == logs.filter(pl.col("lot") >= 72, pl.col("y") > 1.5).height
    assert (rows["today"]["share"], rows["today"]["ppm"]) == (1, 0)
    assert all(rows[plan]["ppm"] <= 10_001 for plan in ("target", "guard_band", "fixed_slots"))
    assert rows["guard_band_as_safe"]["ppm"] <= rows["target"]["ppm"] < rows["fixed_slots_as_few"]["ppm"]
    assert rows["fixed_slots_as_few"]["share"] == rows["target"]["share"]
    assert rows["capacity"]["share"] == pytest.approx(0.02, abs=0.002)
    ours, theirs = escapes["share"], escapes["guard_band"]
    assert ours["low"] < ours["share"] < ours["high"] < theirs["low"] < theirs["share"] < theirs["high"]

    title = f"under 10,000 ppm, measure {ours['share']:.0%}; a guard band needs {theirs['share']:.0%}"
    assert title in said
    assert title in (tmp_path / "b/report.html").read_text("utf-8")
    assert "a clear saving" in said
    assert "The model beats a moving average in y." in said
    assert "far worse" not in said
    errors = summary["measurements"]["y"]
    assert (errors["error"], errors["ewma_error"]) == pytest.approx((0.1, 1), rel=0.3)
    assert "720 rows read" in (tmp_path / "b/model/card.html").read_text("utf-8")


def test_a_model_that_knows_nothing_says_that_it_loses(tmp_path):
    logs = line(lot_noise=0).with_columns(pl.col("x").shuffle(0))
    said, summary = command(logs, {"upper": 1.5}, tmp_path)
    assert summary["escapes"]["chance_of_saving"] < 0.5
    assert "the guard band, tuned in hindsight, measures less than we do" in said
    assert "No escape target was given" in said
    assert "The model is no better than a moving average in y." in said


def test_a_line_that_changes_after_training_is_far_worse_than_the_card_and_the_moving_average(tmp_path):
    logs = line(lot_noise=0).with_columns(x=pl.when(pl.col("lot") < 72).then("x").otherwise(-pl.col("x")))
    said, summary = command(logs, None, tmp_path)
    error = summary["measurements"]["y"]["error"]
    top = (tmp_path / "b/report.html").read_text("utf-8").partition("<section")[0]
    for text in (said, top):
        assert f"card claims: its error was {error:.3g}, against 0.1" in text
        assert "The model loses to a moving average in y." in text


def test_on_a_line_that_measured_3_of_25_today_is_what_it_really_measured(tmp_path):
    logs = line(lot_noise=0, lots=200, slots=25)
    sampled = logs.with_columns(pl.when(pl.col("wafer").is_in([0, 12, 24])).then("y"))
    said, summary = command(sampled, {"upper": 1.5}, tmp_path, "--escapes", "1%")
    rows = rows_of(summary)
    assert (summary["all_wafers"], summary["wafers"], rows["today"]["share"]) == (2000, 240, 0.12)
    is_bad = pl.col("y") > 1.5
    is_held = (is_bad & pl.col("wafer").is_in([0, 12, 24])).any().over("lot")
    truly_escaped = logs.filter(pl.col("lot") >= 120).select((is_bad & ~is_held).mean()).item()
    assert rows["today"]["ppm"] == pytest.approx(1e6 * truly_escaped, rel=0.4)
    assert rows["target"]["share"] > 0.067  # of all wafers, so at least the share that is bad
    assert "You measured 12% of the 2,000 later wafers. Whether the others were good is not on record" in said


@pytest.mark.parametrize(("spec", "cause"), [(None, "has no spec"), ({"upper": 9}, "there were 0 in 0")])
def test_with_too_few_bad_wafers_it_claims_nothing(tmp_path, spec, cause):
    said, summary = command(line(lot_noise=0), spec, tmp_path)
    assert cause in said
    assert "clear saving" not in said
    assert summary["large_errors"][0]["events"] == 24
    assert 'class="verdict doubtful"' in (tmp_path / "b/report.html").read_text("utf-8")


def test_the_guard_band_measures_around_a_sample_that_is_near_a_limit():
    values = np.zeros(15)
    values[5] = 0.85  # 7.5% of the spec's width from its limit
    table = pl.DataFrame({"measured_y": values})
    plans = guard_bands(table, load_profile(profile({"lower": -1, "upper": 1})))
    measured = {tuple(np.flatnonzero(first)) for first, *_ in plans}
    assert {(0, 5, 10), tuple(range(11))} <= measured


def test_a_delay_of_0_has_the_results_in_by_the_same_night(tmp_path):
    errors = {}
    for delay in ("0", "1d"):
        options = {"profile": profile(None), "out": tmp_path / delay, "measure_share": 0.3}
        result = hcm_monitor.backtest(line(lot_noise=0.5), delay=delay, **options).record
        assert result.nights[0].measured == (36 if delay == "0" else 0)
        errors[delay] = result.measurements["y"].error
    assert errors["0"] < 0.7 * errors["1d"]
