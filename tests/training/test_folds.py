from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from hcm_monitor.training.folds import assign_folds, lots_by_run

START = datetime(2026, 1, 1)


def folds(lot, hours=None, measured=None, product=None):
    times = [
        None if hour is None else START + timedelta(hours=int(hour)) for hour in hours or [None] * len(lot)
    ]
    ids = pl.DataFrame({"lot": [f"L{each}" for each in lot], "time": pl.Series(times, dtype=pl.Datetime)})
    measured = np.ones((len(lot), 1), dtype=bool) if measured is None else measured
    levels = np.empty((len(lot), 0)) if product is None else np.eye(2)[product]
    return assign_folds(ids, measured, levels, seed=0)


@pytest.mark.parametrize("timed", [False, True])
def test_lots_are_never_split_across_folds(timed):
    lot = np.random.default_rng(0).integers(17, size=500)
    fold = folds(lot, list(range(500)) if timed else None)
    assert all(len(set(fold[lot == each])) == 1 for each in range(17))
    assert set(fold) == set(range(5))


def test_folds_are_blocks_of_time_whatever_the_lots_are_called():
    lot = np.random.default_rng(0).permutation(50)
    assert folds(lot, list(range(50))).tolist() == np.repeat(range(5), 10).tolist()


def test_blocks_share_the_measured_lots_evenly():
    measured = np.arange(50)[:, None] >= 40
    assert folds(range(50), list(range(50)), measured)[40:].tolist() == np.repeat(range(5), 2).tolist()


def test_a_measurement_or_a_product_of_one_short_period_is_in_every_fold():
    is_late = np.arange(50) >= 44
    measured = np.column_stack([np.ones(50, dtype=bool), is_late])
    assert set(folds(range(50), list(range(50)), measured)[is_late]) == set(range(5))
    assert set(folds(range(50), list(range(50)), product=is_late.astype(int))[is_late]) == set(range(5))


def test_a_measurement_that_straddles_two_blocks_is_in_every_fold():
    is_measured = (np.arange(50) >= 35) & (np.arange(50) < 45)
    measured = np.column_stack([np.ones(50, dtype=bool), is_measured])
    assert set(folds(range(50), list(range(50)), measured)[is_measured]) == set(range(5))


def test_a_few_lots_without_a_time_leave_the_blocks_alone():
    hours = [None if hour in (0, 23) else hour for hour in range(50)]
    assert folds(range(100, 150), hours).tolist() == np.repeat(range(5), 10).tolist()


def test_lots_that_share_a_run_count_as_one_unless_the_runs_chain_most_lots_together():
    wafer = pl.int_range(200, eager=True)
    lots = "L" + (100 + wafer // 10).cast(pl.String)
    runs = {"saw": wafer // 20, "polisher": (wafer + 2) // 5, "etcher": pl.repeat(None, 200, eager=True)}
    groups, passed_over = lots_by_run(lots, runs, np.ones((200, 1), dtype=bool))
    assert groups.unique().sort().to_list() == [f"L{number}" for number in range(100, 120, 2)]
    assert passed_over == ["polisher"]
