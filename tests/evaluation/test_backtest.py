"""The backtest's answer, and whether its own table bears it out."""

import json

import numpy as np
import polars as pl
import pytest
from lines import run

import hcm_monitor


def line(lot_noise, lots=120):
    """Ten wafers a lot, and twelve lots a day."""
    rng = np.random.default_rng(0)
    number = np.arange(10 * lots)
    x = rng.normal(size=len(number))
    y = x + lot_noise * rng.normal(size=lots)[number // 10] + 0.1 * rng.normal(size=len(number))
    time = np.datetime64("2026-01-01", "us") + number * np.timedelta64(12, "m")
    return pl.DataFrame({"lot": number // 10, "wafer": number % 10, "time": time, "x": x, "y": y})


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


def test_the_sentence_is_borne_out_by_the_table(tmp_path):
    logs = line(lot_noise=0)
    said, summary = command(logs, {"upper": 1.5}, tmp_path)
    escapes = summary["escapes"]
    rows = {row["share"]: row for row in escapes["rows"]}
    bad_by_lot = logs.filter(pl.col("lot") >= 72, pl.col("y") > 1.5).group_by("lot").len()["len"].to_numpy()
    assert escapes["wafers"] == bad_by_lot.sum()
    assert rows[0.2]["random"] == pytest.approx((bad_by_lot * 0.8**bad_by_lot).sum(), abs=0.05)
    assert rows[1.0] == {"share": 1, "ours": 0, "random": 0, "fixed_slots": 0}

    match = escapes["match"]
    today = min(rows[0.2]["random"], rows[0.2]["fixed_slots"])
    assert match["share"] == min(share for share, row in rows.items() if row["ours"] <= today)
    assert match["low"] <= match["share"] <= match["high"] < 0.2
    assert f"has to measure {match['share']:.0%} of the wafers" in said
    ours = rows[match["share"]]["ours"]
    assert (
        f"of {escapes['wafers']} out-of-spec wafers, {ours} would then escape, against {today:g} today."
        in said
    )
    assert f"{match['share']:.0%} would have done as well as 20%" in (tmp_path / "b/report.html").read_text(
        "utf-8"
    )
    errors = summary["measurements"]["y"]
    assert (errors["error"], errors["ewma_error"]) == pytest.approx((0.1, 1), rel=0.3)


def test_a_model_that_knows_nothing_claims_no_saving(tmp_path):
    logs = line(lot_noise=0)
    _, summary = command(logs.with_columns(pl.col("x").shuffle(0)), {"upper": 1.5}, tmp_path)
    assert summary["escapes"]["match"]["high"] >= 0.2
    assert "did not clearly save metrology" in (tmp_path / "b/report.html").read_text("utf-8")


@pytest.mark.parametrize(("spec", "cause"), [(None, "has no spec"), ({"upper": 9}, "0 wafers in 0 lots")])
def test_with_too_few_bad_wafers_it_says_what_it_counts_instead(tmp_path, spec, cause):
    said, summary = command(line(lot_noise=0), spec, tmp_path, "--measure-share", 0.02)
    assert cause in said
    assert "the model's own large errors, which are not bad wafers" in said
    assert "out-of-spec wafers" not in said
    assert (summary["escapes"]["counted"], summary["escapes"]["wafers"]) == ("large_errors", 24)
    assert "Too few bad wafers" in (tmp_path / "b/report.html").read_text("utf-8")


def test_a_delay_of_0_has_the_results_in_by_the_same_night(tmp_path):
    errors = {}
    for delay in ("0", "1d"):
        options = {"profile": profile(None), "out": tmp_path / delay, "measure_share": 0.3}
        result = hcm_monitor.backtest(line(lot_noise=0.5), delay=delay, **options).record
        assert result.nights[0].measured == (36 if delay == "0" else 0)
        errors[delay] = result.measurements["y"].error
    assert errors["0"] < 0.7 * errors["1d"]


def test_no_escape_so_far_is_no_proof_that_full_metrology_can_go(tmp_path):
    _, summary = command(line(lot_noise=0), {"upper": 1.5}, tmp_path, "--measure-share", 1)
    match = summary["escapes"]["match"]
    assert match["share"] < match["high"] == 1
