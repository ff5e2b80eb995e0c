"""What the simulated fab claims about itself."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from simulated_fab.fab import GAUGE_OFFSETS, TOO_THICK, simulate_fab
from simulated_fab.travel import LotChanges

from hcm_monitor.profile.loading import load_profile
from hcm_monitor.sample.line import SITE_NAMES, START

DAYS = 30
DAY = timedelta(days=1)


@pytest.fixture(scope="module")
def fab():
    return simulate_fab(DAYS)


def first_passes(fab):
    truth = fab.truth.filter(polish_pass=1)
    return truth.join(fab.lap, on="wafer_id", suffix="_lap").join(fab.saw, on="wafer_id", suffix="_saw")


def measured_passes(fab):
    return fab.metrology.join_asof(
        fab.truth,
        left_on="measured_at",
        right_on="polished_at",
        by="wafer_id",
        suffix="_true",
        check_sortedness=False,
    )


def test_every_wafer_passes_the_steps_one_to_three_days_apart(fab):
    wafers = first_passes(fab)
    assert wafers.height == wafers["wafer_id"].n_unique() == fab.polish["wafer_id"].n_unique()
    assert (wafers["lapped_at"] - wafers["sawn_at"]).is_between(DAY, 3 * DAY).all()
    assert (wafers["polished_at"] - wafers["lapped_at"]).is_between(DAY, 3 * DAY).all()
    unpolished = fab.saw.join(fab.polish, on="wafer_id", how="anti")
    assert unpolished["sawn_at"].min() >= START + (DAYS - 6) * DAY


def test_the_line_is_full_on_the_first_day(fab):
    assert all(export.rows.height for export in fab.exports(0))
    assert fab.polish.filter(pl.col("polished_at") < START + DAY)["lot_id"].n_unique() > 10


def test_some_lots_split_merge_and_are_renamed_on_every_move(fab):
    wafers = first_passes(fab)
    for before, after in (("lot_id_saw", "lot_id_lap"), ("lot_id_lap", "lot_id")):
        assert 0 < (wafers[before] != wafers[after]).mean() < 0.1
    assert (wafers["lot_id"] == wafers["lot_id_saw"] + ".1").any()
    assert wafers["lot_id"].str.starts_with("R").any()
    assert wafers.group_by("lot_id").agg(pl.col("lot_id_saw").n_unique())["lot_id_saw"].max() > 1
    assert wafers.group_by("lot_id").agg(pl.col("product").n_unique())["product"].max() == 1
    measured = measured_passes(fab)
    assert (measured["lot_id"] == measured["lot_id_true"] + ".1").any()


def test_lots_can_be_kept_whole():
    wafers = first_passes(simulate_fab(5, changes=LotChanges(0, 0, 0)))
    assert (wafers["lot_id"] == wafers["lot_id_saw"]).all()


def test_three_wafers_a_lot_are_measured_late_on_gauges_that_differ(fab):
    measured = measured_passes(fab)
    assert (measured["measured_at"] - measured["polished_at"]).is_between(timedelta(0), 3 * DAY).all()
    lots = measured.filter(polish_pass=1).group_by("lot_id").agg(pl.len(), pl.col("measured_at").min())
    assert set(lots.filter(pl.col("measured_at") < START + (DAYS - 1) * DAY)["len"]) == {3}
    offsets = measured.group_by("gauge_id").agg((pl.col("thk_01") - pl.col("thk_01_true")).mean())
    assert offsets.sort("gauge_id")["thk_01"].to_numpy() == pytest.approx(GAUGE_OFFSETS, abs=1e-4)


def test_wafers_that_measure_too_thick_are_polished_thinner_and_measured_again(fab):
    assert load_profile(fab.profile).measurements["thickness"].spec.upper == TOO_THICK
    measured = measured_passes(fab).with_columns(mean=pl.mean_horizontal(SITE_NAMES))
    too_thick = measured.filter(pl.max_horizontal(SITE_NAMES) > TOO_THICK, polish_pass=1)
    assert set(fab.truth.filter(polish_pass=2)["wafer_id"]) <= set(too_thick["wafer_id"])
    both = too_thick.join(measured.filter(polish_pass=2), on="wafer_id", suffix="_again")
    assert too_thick.height / 2 < both.height < 0.05 * measured.height
    assert (both["polished_at_again"] > both["measured_at"]).all()
    assert (both["mean_again"] < both["mean"]).all()


@pytest.mark.parametrize(("column", "noise"), [("thk_07", "thickness"), ("bow", "bow"), ("ttv", "ttv")])
def test_the_stated_noise_is_the_true_noise(fab, column, noise):
    assert_frame_equal(fab.truth.select(fab.polish.columns[:5]), fab.polish[:, :5])
    z = (fab.truth[column] - fab.truth[f"best_{column}"]) / fab.truth[f"noise_{noise}"]
    assert (z.mean(), z.std()) == pytest.approx((0, 1), abs=0.05)


@pytest.mark.parametrize(
    ("sensor", "column"), [("saw_wire_tension", "bow"), ("saw_feed_rate", "thk_01"), ("lap_load", "thk_01")]
)
def test_upstream_sensors_matter(fab, sensor, column):
    wafers = first_passes(fab)
    assert abs(np.corrcoef(wafers[sensor], wafers[column])[0, 1]) > 0.2


def test_the_daily_files_add_up_to_the_tables_of_the_same_seed(tmp_path):
    written = simulate_fab(4, seed=3, lots_per_day=2)
    for day in range(4):
        assert len(written.write_day(day, tmp_path)) == 4
    fab = simulate_fab(4, seed=3, lots_per_day=2)
    tables = {"logs/saw": fab.saw, "logs/lap": fab.lap, "logs/polish": fab.polish, "metrology": fab.metrology}
    for folder, table in tables.items():
        assert_frame_equal(pl.read_parquet(tmp_path / folder), table)
    with pytest.raises(ValueError, match="0 to 3"):
        fab.write_day(4, tmp_path)
