"""The list of wafers to measure."""

import polars as pl
import pytest
from lines import TARGETS, run

import hcm_monitor
from hcm_monitor.sample.line import simulate

LOT = pl.col("lot_id").rank("dense") - 1


@pytest.fixture(scope="module")
def faulty():
    """Twenty lots, of which the last eight are ever further out."""
    logs = simulate(20, seed=1, first_lot=60).logs.drop(TARGETS)
    return logs.with_columns(pl.col("dsp_rinse_flow") + 3 * (LOT - 11.0).clip(0))


def listed(logs, model, tmp_path, **options):
    result = hcm_monitor.score(logs, model=model, out=tmp_path / "run", report=False, **options)
    return pl.read_csv(result.out / "measure_next.csv"), result.lots()


def test_the_worst_lots_come_first_and_each_flagged_lot_gets_a_wafer_before_any_gets_two(
    faulty, model, tmp_path
):
    chosen, lots = listed(faulty, model, tmp_path, capacity=8)
    assert chosen.filter(~pl.col("random"))["lot"].to_list() == lots["lot"].head(6).to_list()
    assert {"L00079", "L00080"} <= set(chosen["lot"])


@pytest.mark.parametrize("max_lots", [1, 3, 8])
def test_max_lots_limits_the_lots_that_travel_and_keeps_the_worst(faulty, model, tmp_path, max_lots):
    chosen, lots = listed(faulty, model, tmp_path, capacity=24, max_lots=max_lots)
    assert chosen.height == 24
    assert chosen["lot"].n_unique() <= max_lots
    assert chosen["lot"][0] == lots["lot"][0]
    assert chosen["chance"].null_count() == 24  # most wafers had none, so health must not weigh by it


def test_max_lots_needs_a_list(model, tmp_path):
    result = run("score", tmp_path, "--model", model, "--out", tmp_path / "run", "--max-lots", 3)
    assert result.exit_code == 2
    assert "--capacity" in result.output
